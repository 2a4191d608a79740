"""The error for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager

_DISTRIBUTION_NAMES = {"numpy": "NumPy", "sklearn": "scikit-learn"}


@contextmanager
def require_extra(feature_name: str) -> Iterator[None]:
    """Makes a failed import of NumPy or scikit-learn name the extra that `feature_name` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        distribution_name = _DISTRIBUTION_NAMES.get(str(error.name).partition(".")[0])
        if distribution_name is None:
            raise
        raise ModuleNotFoundError(
            f"{feature_name} needs {distribution_name}, which is in the extra `sklearn`: "
            "pip install 'chaincrf[sklearn]'",
            name=error.name,
        ) from None
