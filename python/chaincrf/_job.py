"""The inputs of one training run, and helpers that build them."""

import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import repeat, zip_longest
from typing import Any

from ._native import CORE_COUNT, Model
from ._types import Path

# Far above any real core count. It rejects a mistyped `n_jobs` before any thread is started.
MAX_THREADS = 4096

_MISSING = object()

# A sequence, its labels and its weight.
Example = tuple[Any, Any, float]

# A lexicon's path, or its name with its path or its entries.
LexiconSource = Path | tuple[str, Path | list[str]]
Lexicons = Path | Sequence[Path] | Mapping[str, Path | Collection[str]]


def list_lexicons(lexicons: Lexicons | None) -> list[LexiconSource]:
    """Converts the `lexicons` parameter to one source for each lexicon."""
    if lexicons is None:
        return []
    if isinstance(lexicons, str | os.PathLike):
        return [lexicons]
    if not isinstance(lexicons, Mapping):
        return [os.fspath(path) for path in lexicons]
    sources: list[LexiconSource] = []
    for name, source in lexicons.items():
        if isinstance(source, str | os.PathLike):
            sources.append((name, source))
        elif isinstance(source, Collection) and all(isinstance(entry, str) for entry in source):
            sources.append((name, sorted(source) if isinstance(source, Set) else list(source)))
        else:
            raise TypeError(f"lexicons[{name!r}] must be a path or a collection of strings")
    return sources


def resolve_thread_count(n_jobs: int | None = None) -> int:
    """Converts `n_jobs` to a thread count. As in joblib, -1 is all cores and -2 all but one."""
    count = -1 if n_jobs is None else operator.index(n_jobs)
    if count == 0 or count > MAX_THREADS:
        raise ValueError(f"n_jobs must be None, negative, or from 1 to {MAX_THREADS}, not {count}")
    return count if count > 0 else max(1, CORE_COUNT + 1 + count)


def zip_arguments(**arguments: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """Like `zip(strict=True)`, but the error names the argument that is too short."""
    for index, values in enumerate(zip_longest(*arguments.values(), fillvalue=_MISSING)):
        for name, value in zip(arguments, values, strict=True):
            if value is _MISSING:
                names = " and ".join(arguments)
                raise ValueError(
                    f"sequence {index}: missing from {name}; {names} must have the same length"
                )
        yield values


def zip_examples(
    weights: Iterable[float] | None = None, **arguments: Iterable[Any]
) -> Iterator[Example]:
    """Zips the sequences and labels in `arguments` with `weights`, which default to 1."""
    if weights is None:
        return map(operator.add, zip_arguments(**arguments), repeat((1.0,)))
    return zip_arguments(**arguments, sample_weight=weights)


@dataclass
class PenaltySearch:
    """The grid of `CRF.tune`, in the units of the command."""

    l1: list[float] | None
    l2: list[float] | None
    fold_count: int | None
    is_grid_fixed: bool


# The model, the interrupt that ended training early, and the result of the search as JSON.
JobResult = tuple[Model, KeyboardInterrupt | None, str | None]


@dataclass
class TrainingJob:
    """The input of `_native.train_model`, which extracts the fields by name."""

    examples: Iterable[Example]
    # Examples that are evaluated but not trained on, and their group number in the log.
    holdout_examples: Iterable[Example] | None = None
    holdout_group: int = 1
    # The path at which to write the model in CRFsuite's format.
    output_path: Path | None = None
    template: Path | None = None
    lexicons: list[LexiconSource] = field(default_factory=list)
    # A JSON object of the command's training flags. None selects CRFsuite's defaults.
    settings: str | None = None
    patience: int | None = None
    search: PenaltySearch | None = None
    partial_labels: bool = False
    scheme: str | None = None
    backend: str = "auto"
    device: int | None = None
    thread_count: int = field(default_factory=resolve_thread_count)
    seed: int = 0
    # The model for a warm start.
    initial_model: Model | None = None
    init_as: str = "prior"
    gap: float | None = None
    # Whether messages use CRFsuite's parameter names, rather than the estimator's.
    uses_crfsuite_names: bool = False
