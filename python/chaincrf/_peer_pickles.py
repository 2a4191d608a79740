"""Reads the pickles of sklearn-crfsuite's estimator."""

from typing import Any

from ._fitted import Fitted
from ._native import Model

_PEER_ONLY_ATTRIBUTES = ("modelfile", "_tagger", "_info_cached")


class FileResource:
    """Receives the pickled attributes of sklearn-crfsuite's class of this name."""

    # The estimator's `model_filename`, unless `auto`.
    name: str | None
    # Whether the model file was temporary. The pickle then has its contents.
    auto: bool
    keep_tempfiles: bool


def convert_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Converts the pickled attributes of a `sklearn_crfsuite.CRF` to those of a `chaincrf.CRF`."""
    resource: FileResource = state["modelfile"]
    model_bytes = vars(resource).get("__FILE_RESOURCE_DATA__")
    return {
        # Releases before 0.4 store these two parameters only in `modelfile`.
        "model_filename": None if resource.auto else resource.name,
        "keep_tempfiles": resource.keep_tempfiles,
        **{name: value for name, value in state.items() if name not in _PEER_ONLY_ATTRIBUTES},
        "_fitted": Fitted(Model(model_bytes)) if model_bytes else None,
    }
