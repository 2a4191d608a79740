"""Metrics for label sequences. The `flat_*` functions apply scikit-learn's to all tokens."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._extra import require_extra

with require_extra(__name__):
    from sklearn import metrics as _sklearn_metrics

from . import _native
from ._job import zip_arguments
from ._log import emit_warning
from .utils import flatten

Sequences = Iterable[Iterable[str]]


def _zip_label_sequences(
    y_true: Sequences, y_pred: Sequences
) -> Iterator[tuple[list[str], list[str]]]:
    for index, pair in enumerate(zip_arguments(y_true=y_true, y_pred=y_pred)):
        # One argument may spell labels of one character as a string, such as "BMES".
        if all(isinstance(labels, str | bytes) for labels in pair) or not all(
            isinstance(labels, Iterable) for labels in pair
        ):
            raise TypeError(
                f"sequence {index}: expected a list of labels for each sequence in y_true and "
                f"y_pred, found {pair[0]!r} and {pair[1]!r}; wrap a single sequence in a list"
            )
        true, predicted = map(list, pair)
        if len(true) != len(predicted):
            raise ValueError(
                f"sequence {index}: y_true has {len(true)} labels, but y_pred has {len(predicted)}"
            )
        yield true, predicted


def _compute_flat_metric(
    metric: Callable[..., Any], y_true: Sequences, y_pred: Sequences, **options: Any
) -> Any:
    pairs = list(_zip_label_sequences(y_true, y_pred))
    flat_true = flatten(true for true, _ in pairs)
    flat_predicted = flatten(predicted for _, predicted in pairs)
    return metric(flat_true, flat_predicted, **options)


def flat_accuracy_score(
    y_true: Sequences, y_pred: Sequences, sample_weight: Iterable[float] | None = None
) -> float:
    """Returns the token accuracy. Each token has the `sample_weight` of its sequence."""
    if sample_weight is not None:
        pairs = list(_zip_label_sequences(y_true, y_pred))
        y_true, y_pred = [true for true, _ in pairs], [predicted for _, predicted in pairs]
        weighted = zip_arguments(y_true=y_true, sample_weight=sample_weight)
        sample_weight = [weight for labels, weight in weighted for _ in labels]
    return float(
        _compute_flat_metric(
            _sklearn_metrics.accuracy_score, y_true, y_pred, sample_weight=sample_weight
        )
    )


def flat_precision_score(y_true: Sequences, y_pred: Sequences, **kwargs: Any) -> Any:
    """`sklearn.metrics.precision_score` over all tokens."""
    return _compute_flat_metric(_sklearn_metrics.precision_score, y_true, y_pred, **kwargs)


def flat_recall_score(y_true: Sequences, y_pred: Sequences, **kwargs: Any) -> Any:
    """`sklearn.metrics.recall_score` over all tokens."""
    return _compute_flat_metric(_sklearn_metrics.recall_score, y_true, y_pred, **kwargs)


def flat_f1_score(y_true: Sequences, y_pred: Sequences, **kwargs: Any) -> Any:
    """`sklearn.metrics.f1_score` over all tokens."""
    return _compute_flat_metric(_sklearn_metrics.f1_score, y_true, y_pred, **kwargs)


def flat_fbeta_score(y_true: Sequences, y_pred: Sequences, beta: float, **kwargs: Any) -> Any:
    """`sklearn.metrics.fbeta_score` over all tokens."""
    return _compute_flat_metric(_sklearn_metrics.fbeta_score, y_true, y_pred, beta=beta, **kwargs)


def flat_classification_report(
    y_true: Sequences, y_pred: Sequences, labels: Iterable[str] | None = None, **kwargs: Any
) -> Any:
    """`sklearn.metrics.classification_report` over all tokens."""
    return _compute_flat_metric(
        _sklearn_metrics.classification_report, y_true, y_pred, labels=labels, **kwargs
    )


def sequence_accuracy_score(y_true: Sequences, y_pred: Sequences) -> float:
    """Returns the fraction of sequences whose labels are all correct, or 0 for empty input."""
    is_correct = [true == predicted for true, predicted in _zip_label_sequences(y_true, y_pred)]
    return sum(is_correct) / max(len(is_correct), 1)


def entity_scores(y_true: Sequences, y_pred: Sequences) -> dict[str, Any]:
    """Returns entity-level `precision`, `recall`, `f1` and `support`, and per type in `types`.

    As in conlleval, an entity is correct if its start, end and type all match. The labels may
    follow BIO, IOB1, BIOES, BILOU or BMES, written as B-X, B_X or X-B, or be GROBID's. Any other
    label is outside every entity, with a warning unless it is O or OTHER.
    """
    scores, non_span_labels, has_spans = _native.score_entities(
        _zip_label_sequences(y_true, y_pred)
    )
    result: dict[str, Any] = json.loads(scores)
    if not has_spans and (non_span_labels or result["types"]):
        raise ValueError("the labels do not mark entities: expected the form B-X, I-X or O")
    if non_span_labels:
        emit_warning(
            f"the labels {non_span_labels[:10]} do not have the form B-X, I-X or O, so they are "
            "scored as outside any entity",
            UserWarning,
        )
    return result


def entity_f1_score(y_true: Sequences, y_pred: Sequences) -> float:
    """Returns the `f1` of `entity_scores`."""
    return float(entity_scores(y_true, y_pred)["f1"])
