"""Values for the `scoring` argument of scikit-learn's searches and cross-validation."""

from ._extra import require_extra

with require_extra(__name__):
    from sklearn.metrics import make_scorer

from . import metrics

flat_accuracy = make_scorer(metrics.flat_accuracy_score)
sequence_accuracy = make_scorer(metrics.sequence_accuracy_score)
entity_f1 = make_scorer(metrics.entity_f1_score)
