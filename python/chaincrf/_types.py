"""Type aliases for the arguments of the public API."""

import os
from collections.abc import Iterable, Set
from typing import Any, Protocol, TypeAlias, TypedDict

from ._native import ItemSequence


class SparseMatrix(Protocol):
    """A SciPy sparse matrix, or a row range of one from `split_rows`."""

    def tocsr(self) -> Any: ...


class Span(TypedDict):
    """A labelled range of tokens or of characters. `end` is exclusive."""

    start: int
    end: int
    label: str
    # None if the tokens are features rather than text.
    text: str | None
    probability: float


Path: TypeAlias = str | os.PathLike[str]
# One sequence: dicts, lists of attributes, rows for a template, or the rows of a matrix.
Tokens: TypeAlias = Iterable[Any] | ItemSequence | SparseMatrix
Labels: TypeAlias = Iterable[str | bytes]
# Per token: a label, a set of labels, or None for any label.
AllowedLabels: TypeAlias = Iterable[str | bytes | Set[str] | None]
