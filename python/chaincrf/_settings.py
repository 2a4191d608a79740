"""Conversions between the estimator's parameters and the settings of the command."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ._native import Model

# Maps a setting to the estimator parameter that has the same value.
_PARAMETER_NAMES = {
    "seed": "random_state",
    **{
        name: name
        for name in ("max_iterations", "gap", "patience", "min_freq", "partial_labels", "init_as")
    },
}

# Maps an algorithm of the command to its name in CRFsuite. "auto" is the default.
_ALGORITHM_NAMES = {"sgd": "l2sgd", "perceptron": "ap", "pa": "pa", "arow": "arow"}


def encode_settings(settings: Mapping[str, Any] | None) -> str | None:
    """Converts the `settings` parameter to JSON. NumPy's scalars become Python's."""

    def convert_scalar(value: Any) -> Any:
        if not hasattr(value, "item"):
            raise TypeError(f"settings: {value!r} is not a number, a string or a bool")
        return value.item()

    if settings is None:
        return None
    return json.dumps(dict(settings), default=convert_scalar, allow_nan=False)


def convert_penalties(penalty: Mapping[str, float], algorithm: str | None) -> dict[str, float]:
    """Converts `l1` and `l2` to those of `c1` and `c2` that CRFsuite's `algorithm` has."""
    names = {None: ("c1", "c2"), "lbfgs": ("c1", "c2"), "l2sgd": ("c2",)}.get(algorithm, ())
    values = {"c1": penalty["l1"], "c2": penalty["l2"] / 2}
    return {name: values[name] for name in names}


def scale_penalties(values: float | Iterable[float] | None, factor: float) -> list[float] | None:
    """Converts one penalty or several to a list, in which each is multiplied by `factor`."""
    if values is None:
        return None
    if isinstance(values, numbers.Real | float):
        return [factor * float(values)]
    return [factor * float(value) for value in values]


def collect_parameters(model: Model) -> dict[str, Any]:
    """Returns the estimator parameters with which `fit` trains `model` again."""
    settings: dict[str, Any] = json.loads(model.get_settings())
    parameters: dict[str, Any] = {
        "template": model.get_template(),
        "lexicons": dict(model.get_lexicons()) or None,
        "scheme": model.get_scheme(),
    }
    if "algorithm" not in settings:
        # Another tool's file records no penalties, so the defaults apply.
        return parameters | {"settings": settings if parameters["template"] else None}
    if settings["algorithm"] in ("auto", *_ALGORITHM_NAMES):
        parameters["algorithm"] = _ALGORITHM_NAMES.get(settings.pop("algorithm"))
    penalty = {name: settings.pop(name, 0.0) for name in ("l1", "l2")}
    parameters |= convert_penalties(penalty, parameters.get("algorithm"))
    for setting, parameter in _PARAMETER_NAMES.items():
        if setting in settings:
            parameters[parameter] = settings.pop(setting)
    return parameters | {"settings": settings}
