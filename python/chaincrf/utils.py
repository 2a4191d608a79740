"""Conversions between lists of sequences and flat lists of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

from ._extra import require_extra
from ._types import SparseMatrix

with require_extra(__name__):
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


def flatten(y: Iterable[Iterable[T]]) -> list[T]:
    """Concatenates the sequences of `y` into one list."""
    return [element for sequence in y for element in sequence]


@dataclass(eq=False)
class _Rows:
    """A view of a row range of a CSR matrix. It is much faster to create than a SciPy slice."""

    shape: tuple[int, int]
    indptr: NDArray[Any]
    indices: NDArray[Any]
    data: NDArray[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def tocsr(self) -> Self:
        return self


def split_rows(matrix: NDArray[Any] | SparseMatrix, lengths: Iterable[int]) -> list[Any]:
    """Splits a dense or sparse matrix with one row per token into sequences of `lengths`."""
    converted = matrix.tocsr() if hasattr(matrix, "tocsr") else np.asarray(matrix)
    offsets = list(accumulate(lengths, initial=0))
    if offsets != sorted(offsets) or offsets[-1] != converted.shape[0]:
        raise ValueError(
            f"lengths must be non-negative and sum to the matrix's {converted.shape[0]} rows"
        )
    if isinstance(converted, np.ndarray):
        return [converted[start:end] for start, end in pairwise(offsets)]

    def slice_rows(start: int, end: int) -> _Rows:
        indptr = converted.indptr[start : end + 1]
        entry_range = slice(indptr[0], indptr[-1])
        shape = (end - start, converted.shape[1])
        return _Rows(
            shape, indptr - indptr[0], converted.indices[entry_range], converted.data[entry_range]
        )

    return [slice_rows(start, end) for start, end in pairwise(offsets)]
