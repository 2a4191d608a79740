"""Compares chaincrf with its peers, the packages that it replaces, on identical calls."""

import importlib
import inspect
import math
import sys

import numpy as np
import pycrfsuite as peer_pycrfsuite
import pytest
import sklearn_crfsuite
import sklearn_crfsuite.metrics
from helpers import compute_agreement, get_final_loss, read_corpus

import chaincrf
from chaincrf import pycrfsuite as chaincrf_pycrfsuite

ALGORITHMS = ["lbfgs", "l2sgd", "ap", "pa", "arow"]


def compute_peer_objective(crf, X, y):
    """Computes the training objective of `crf` with python-crfsuite's tagger."""
    tagger = peer_pycrfsuite.Tagger()
    tagger.open(crf.modelfile.name)
    total = 0
    for tokens, labels in zip(X, y, strict=True):
        tagger.set(tokens)
        total -= math.log(tagger.probability(labels))
    weights = np.array([*crf.state_features_.values(), *crf.transition_features_.values()])
    return total + (crf.c1 or 0) * abs(weights).sum() + crf.c2 * (weights**2).sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"c2": 1.0},
        {"c1": 0.1, "c2": 0.1, "all_possible_transitions": True},
        {"c2": 0.5, "all_possible_states": True},
    ],
)
def test_converged_loss_matches_peer(feature_data, settings):
    X, y, X_test, _ = feature_data
    actual, expected = (
        module.CRF(delta=1e-7, **settings).fit(X[:100], y[:100])
        for module in (chaincrf, sklearn_crfsuite)
    )
    assert actual.training_log_.featgen_num_features == expected.training_log_.featgen_num_features
    assert get_final_loss(actual) == pytest.approx(get_final_loss(expected), rel=1e-4)
    assert compute_peer_objective(actual, X[:100], y[:100]) == pytest.approx(
        get_final_loss(expected), rel=1e-4
    )
    assert compute_agreement(actual.predict(X_test), expected.predict(X_test)) >= 0.999
    assert actual.classes_ == expected.classes_


@pytest.mark.parametrize("iterations", [1, 2, 5, 20, 100])
@pytest.mark.parametrize("c1", [0, 0.1])
def test_loss_at_max_iterations_is_at_most_peer_loss(feature_data, iterations, c1):
    X, y = feature_data[0][:100], feature_data[1][:100]
    actual, expected = (
        module.CRF(c1=c1, c2=0.1, max_iterations=iterations).fit(X, y)
        for module in (chaincrf, sklearn_crfsuite)
    )
    assert len(actual.training_log_.iterations) <= iterations
    assert compute_peer_objective(actual, X, y) <= get_final_loss(expected) * (1 + 1e-5)


@pytest.mark.parametrize("sequence_count", [1, 2, 5])
@pytest.mark.parametrize(("c1", "c2"), [(0, 1), (0.1, 0.1), (1, 0.001)])
def test_loss_at_max_iterations_is_at_most_peer_loss_on_small_corpus(
    feature_data, sequence_count, c1, c2
):
    X, y = feature_data[0][:sequence_count], feature_data[1][:sequence_count]
    actual, expected = (
        compute_peer_objective(package.CRF(c1=c1, c2=c2, max_iterations=3).fit(X, y), X, y)
        for package in (chaincrf, sklearn_crfsuite)
    )
    assert actual <= expected


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithm_parameters_and_accuracy_match_peer(feature_data, algorithm):
    actual, expected = chaincrf_pycrfsuite.Trainer(algorithm), peer_pycrfsuite.Trainer(algorithm)
    assert (actual.params(), actual.get_params()) == (expected.params(), expected.get_params())
    assert all(actual.help(name) for name in actual.params())
    scores = [
        module.CRF(algorithm, max_iterations=20).fit(*feature_data[:2]).score(*feature_data[2:])
        for module in (chaincrf, sklearn_crfsuite)
    ]
    assert scores[0] > scores[1] - 0.03


def test_constructor_signature_extends_peer_signature():
    actual, expected = (
        [
            (parameter.name, parameter.default)
            for parameter in inspect.signature(module.CRF).parameters.values()
        ]
        for module in (chaincrf, sklearn_crfsuite)
    )
    assert actual[: len(expected)] == expected


def test_item_sequence_attributes_match_peer():
    class StrSubclass(str):
        pass

    tokens = [
        {"k": "v", b"b": b"w", "half": 0.5, "three": 3, "yes": True, "no": False, "": ""},
        {"list": ["a", "b"], "set": {"c", "d"}, "deep": {"a": "b", "c": 0.1, "d": {"e": ["f"]}}},
        {"é": "日本", "a:b": "c\\:d\n", StrSubclass("sub"): np.str_("class"), "empty": {}},
        {"f32": np.float32(2), "i64": np.int64(-4), "flag": np.True_, "f64": np.float64(0.25)},
        ["u:2", b"x", "u:2"],
        ("t",),
        {"s"},
        {},
    ]
    actual, expected = (
        chaincrf_pycrfsuite.ItemSequence(iter(tokens)),
        peer_pycrfsuite.ItemSequence(tokens),
    )
    assert (actual.items(), len(actual), repr(actual)) == (
        expected.items(),
        len(expected),
        repr(expected),
    )
    assert chaincrf_pycrfsuite.ItemSequence(actual).items() == expected.items()


def train_with_recorder(module, feature_data, path, **options):
    events = []

    class RecordingTrainer(module.Trainer):
        pass

    for name in filter(lambda name: name.startswith("on_"), dir(peer_pycrfsuite.Trainer)):
        setattr(RecordingTrainer, name, lambda self, *args, name=name: events.append(name))
    trainer = RecordingTrainer(params={"max_iterations": 8, "c1": 0.1})
    for index, (tokens, labels) in enumerate(
        zip(feature_data[0][:40], feature_data[1], strict=False)
    ):
        trainer.append(module.ItemSequence(tokens) if index % 2 else tokens, labels, index % 4)
    trainer.train(str(path), **options)
    return trainer.logparser, events


def test_log_events_and_keys_match_peer(feature_data, tmp_path):
    (actual, events), (expected, expected_events) = (
        train_with_recorder(module, feature_data, tmp_path / "m", holdout=2)
        for module in (chaincrf_pycrfsuite, peer_pycrfsuite)
    )
    assert events == expected_events
    assert actual.featgen_num_features == expected.featgen_num_features
    value_types = [
        {key: type(value) for key, value in log.last_iteration.items()}
        for log in (actual, expected)
    ]
    assert value_types[0] == value_types[1]
    gold_counts = [
        {label: score.ref for label, score in log.last_iteration["scores"].items() if score.ref}
        for log in (actual, expected)
    ]
    assert gold_counts[0] == gold_counts[1]


@pytest.mark.parametrize("writer", [chaincrf_pycrfsuite, peer_pycrfsuite])
def test_tagger_matches_peer_on_model_from_either_trainer(feature_data, tmp_path, writer):
    path = tmp_path / "model"
    train_with_recorder(writer, feature_data, path)
    actual, expected = chaincrf_pycrfsuite.Tagger(), peer_pycrfsuite.Tagger()
    with actual.open_inmemory(path.read_bytes()), expected.open(str(path)):
        assert actual.labels() == expected.labels()
        assert vars(actual.info()) == vars(expected.info())
        actual.dump(tmp_path / "a")
        expected.dump(str(tmp_path / "b"))
        assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
        for tokens in feature_data[2][:30]:
            labels = expected.tag(tokens)
            assert actual.tag(tokens) == labels == actual.tag()
            assert actual.probability(labels) == pytest.approx(
                expected.probability(labels), rel=1e-3
            )
            assert actual.marginal("O", 3) == pytest.approx(expected.marginal("O", 3), abs=1e-5)
        assert actual.tag([]) == []
        with pytest.raises(RuntimeError):
            actual.probability(["no such label"])
    with pytest.raises(ValueError, match="no model"):
        actual.tag([])


def test_estimator_matches_peer_on_same_model_file(feature_data, tmp_path):
    path = str(tmp_path / "model")
    chaincrf.CRF(c1=0.1, max_iterations=10, model_filename=path).fit(*feature_data[:2])
    actual, expected = (module.CRF(model_filename=path) for module in (chaincrf, sklearn_crfsuite))
    for X in (
        feature_data[2],
        feature_data[2][:1],
        [tokens[:3] for tokens in feature_data[2]],
        [],
        [[], []],
    ):
        assert actual.predict(X).shape == expected.predict(X).shape
        assert actual.predict(X).tolist() == expected.predict(X).tolist()
    marginals = (
        chaincrf.utils.flatten(crf.predict_marginals(feature_data[2][:5]))
        for crf in (actual, expected)
    )
    for actual_marginals, expected_marginals in zip(*marginals, strict=True):
        assert actual_marginals == pytest.approx(expected_marginals, abs=1e-5)
    assert (actual.size_, actual.num_attributes_) == (expected.size_, expected.num_attributes_)
    assert sorted(actual.attributes_) == sorted(expected.attributes_)
    assert actual.state_features_ == pytest.approx(expected.state_features_, abs=1e-6)
    assert actual.transition_features_ == pytest.approx(expected.transition_features_, abs=1e-6)
    assert actual.score(*feature_data[2:]) == expected.score(*feature_data[2:])


def test_bytes_paths_bytes_labels_and_label_strings_match_peer(tmp_path):
    def compute_probabilities(module):
        path, items = bytes(tmp_path / module.__name__), [["a"], ["b"], ["a", "c"]]
        trainer, tagger = module.Trainer(verbose=False), module.Tagger()
        trainer.append(items, "BES")
        trainer.train(path)
        tagger.open(path)
        assert tagger.tag(items) == ["B", "E", "S"]
        return tagger.marginal(b"E", 1), tagger.probability("BES")

    assert compute_probabilities(chaincrf_pycrfsuite) == pytest.approx(
        compute_probabilities(peer_pycrfsuite), abs=1e-3
    )


def test_flat_metrics_match_peer(crf, feature_data):
    label_arguments = feature_data[3], crf.predict(feature_data[2])
    averaging = {"average": "weighted", "zero_division": 0}
    metric_options = {f"flat_{name}_score": averaging for name in ("precision", "recall", "f1")}
    metric_options |= {"flat_fbeta_score": {"beta": 2, **averaging}, "flat_accuracy_score": {}}
    metric_options |= {
        "flat_classification_report": {"zero_division": 0},
        "sequence_accuracy_score": {},
    }
    for name, options in metric_options.items():
        actual, expected = (
            getattr(module.metrics, name) for module in (chaincrf, sklearn_crfsuite)
        )
        assert actual(*label_arguments, **options) == expected(*label_arguments, **options)


def parse_addresses(module, addresses, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycrfsuite", module)
    monkeypatch.delitem(sys.modules, "usaddress", raising=False)
    usaddress = importlib.import_module("usaddress")
    assert isinstance(usaddress.TAGGER, module.Tagger)
    return list(map(usaddress.parse, addresses))


def test_usaddress_output_matches_peer(monkeypatch):
    addresses = ["12 N. Elm St. Apt 4½, Springfield, IL 62704", "PO Box 7 Nome AK", "Oak & 5th"]
    assert parse_addresses(chaincrf_pycrfsuite, addresses, monkeypatch) == parse_addresses(
        peer_pycrfsuite, addresses, monkeypatch
    )


def test_usaddress_output_matches_peer_on_its_corpus(shared_directory, monkeypatch):
    files = sorted((shared_directory / "corpora" / "usaddress").glob("*.txt.xz"))
    addresses = [" ".join(words) for path in files for words in read_corpus(path)[0]]
    assert len(addresses) > 1000
    assert parse_addresses(chaincrf_pycrfsuite, addresses, monkeypatch) == parse_addresses(
        peer_pycrfsuite, addresses, monkeypatch
    )
