"""Makes the module names of python-crfsuite and sklearn-crfsuite import this package's classes."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each replaced module, the module of this package that has its contents. Pickles refer to
# classes by the names of the private modules.
_SOURCE_MODULES = {
    "pycrfsuite": "pycrfsuite",
    "pycrfsuite._dumpparser": "pycrfsuite",
    "pycrfsuite._logparser": "_log",
    "pycrfsuite._pycrfsuite": "pycrfsuite",
    "sklearn_crfsuite": "estimator",
    "sklearn_crfsuite._fileresource": "_peer_pickles",
    "sklearn_crfsuite.compat": "estimator",
    "sklearn_crfsuite.estimator": "estimator",
    "sklearn_crfsuite.metrics": "metrics",
    "sklearn_crfsuite.scorers": "scorers",
    "sklearn_crfsuite.trainer": "trainer",
    "sklearn_crfsuite.utils": "utils",
}

# The submodules that importing the original package makes available as its attributes.
_EAGER_SUBMODULES = {
    "pycrfsuite": ("_dumpparser", "_logparser", "_pycrfsuite"),
    "sklearn_crfsuite": ("estimator", "trainer"),
}


class _AliasImporter:
    """A meta path finder and loader for the keys of `_SOURCE_MODULES`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SOURCE_MODULES:
            return None
        # `importlib.abc.Loader` is not a base class, because its module is slow to import.
        return ModuleSpec(name, self, is_package="." not in name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Selects the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        source = vars(import_module(f".{_SOURCE_MODULES[module.__name__]}", __package__))
        vars(module).update(item for item in source.items() if not item[0].startswith("_"))
        for submodule_name in _EAGER_SUBMODULES.get(module.__name__, ()):
            import_module(f".{submodule_name}", module.__name__)


_IMPORTER = _AliasImporter()


def install() -> None:
    """Makes `import pycrfsuite` and `import sklearn_crfsuite` give this package's classes.

    Call it before importing the packages that use them. It affects only the current process.
    """
    if _IMPORTER in sys.meta_path:
        return
    sys.meta_path.insert(0, _IMPORTER)
    replaced_names = [name for name in _SOURCE_MODULES if sys.modules.pop(name, None)]
    if replaced_names:
        warnings.warn(
            f"{replaced_names[0]} was imported before chaincrf.install(), so the modules that "
            "imported it keep the original classes",
            RuntimeWarning,
            stacklevel=2,
        )
