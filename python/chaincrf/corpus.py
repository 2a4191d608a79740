"""Reads data files with the readers of the command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._types import Path

if TYPE_CHECKING:
    from .estimator import CRF

# A number from 0, a name in a table's header, a JSON key or a CoNLL-U field.
Column = int | str


def read_corpus(
    path: Path,
    *,
    format: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    label_column: Column | None = None,
    input_columns: Column | Sequence[Column] = (),
    sequence_column: Column | None = None,
    label_names: Sequence[str] = (),
    comments: bool = False,
    tokenizer: str | None = None,
    partial_labels: bool = False,
    model: "CRF | None" = None,
    return_weights: bool = False,
) -> tuple[list[Any], ...]:
    """Reads a labelled file, and returns `(X, y)` for `CRF.fit`.

    A token is a list of its input columns or, in CRFsuite's item format, a dict of its attributes.
    The options from `format` to `partial_labels` are the command's flags of those names.

    With a fitted `model`, the file is read as `chaincrf tag` reads it: the model supplies the
    defaults, and a token without a label has None in `y`. With `return_weights`, a third list has
    the weight of each sequence.
    """
    if isinstance(input_columns, int | str):
        input_columns = [input_columns]
    arguments = {
        "format": format,
        "separator": separator,
        "encoding": encoding,
        "label_column": None if label_column is None else str(label_column),
        "input_columns": [str(column) for column in input_columns],
        "sequence_column": None if sequence_column is None else str(sequence_column),
        "label_names": label_names,
        "comments": comments,
        "tokenizer": tokenizer,
        "partial_labels": partial_labels,
    }
    native_model = None if model is None else model._require_fitted().model
    X, y, weights = _native.read_corpus(path, arguments, native_model)
    if return_weights:
        return X, y, weights
    if any(weight != 1 for weight in weights):
        raise ValueError(
            f"{path} has sequence weights; pass return_weights=True, and give them to fit as "
            "sample_weight"
        )
    return X, y
