"""Fast linear-chain conditional random fields."""

# This module imports only what the interpreter has already loaded. `typing` alone takes longer to
# import than opening a small model and tagging with it.
import os
import sys

from ._native import VERSION, Tagger

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import metrics, pycrfsuite, scorers, trainer, utils
    from ._aliases import install
    from ._log import TrainingWarning
    from .corpus import read_corpus
    from .estimator import CRF, load
    from .lattice import Lattice
    from .utils import split_rows

__version__ = VERSION
__all__ = [
    "CRF",
    "Lattice",
    "Tagger",
    "TrainingWarning",
    "install",
    "load",
    "metrics",
    "pycrfsuite",
    "read_corpus",
    "scorers",
    "split_rows",
    "trainer",
    "utils",
]

# Without a desktop session, Mesa's device selection layer prints "error:" even on success.
if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
    os.environ.setdefault("NODEVICE_SELECT", "1")

_DEFINING_MODULES = {
    "CRF": "estimator",
    "Lattice": "lattice",
    "TrainingWarning": "_log",
    "install": "_aliases",
    "load": "estimator",
    "read_corpus": "corpus",
    "split_rows": "utils",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Import lazily: NumPy and scikit-learn are optional, and take a second to load.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        module = import_module(f".{_DEFINING_MODULES.get(name, name)}", __name__)
        return getattr(module, name) if name in _DEFINING_MODULES else module


def __dir__() -> list[str]:
    # `help` reads every name, and would fail on those that need a missing extra.
    from importlib.util import find_spec

    has_extra = find_spec("sklearn") is not None
    return [*(__all__ if has_extra else ["Tagger", "install"]), "__version__"]
