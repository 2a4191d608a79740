"""Tests the extensions of `chaincrf.CRF` over sklearn-crfsuite, and its scikit-learn support."""

import copy
import gc
import math
import os
import pickle
from pathlib import Path

import pytest
from helpers import enumerate_paths, extract_features, get_final_loss
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import chaincrf
from chaincrf import CRF, metrics, scorers

X = [[{"a": 1, "b": 0.5}, {"b": 2}, {"c": 1}], [{"c": 1}, {"a": -1}], [{"b": 1}, {"a": 1}]]
Y = [["B-X", "I-X", "O"], ["O", "B-X"], ["B-X", "I-X"]]
TOKENS = [{"b": 3}, {"a": 0.3, "c": 0.2}, {"b": 1.1}, {"c": 0.7}]


def test_nbest_marginals_and_allowed_labels_match_enumeration():
    crf = CRF(c2=0.1).fit(X, Y)
    for allowed in (None, [None, "O", {"B-X", "O"}, None]):
        allowed_sets = [
            {entry} if isinstance(entry, str) else entry for entry in allowed or [None] * 4
        ]
        expected = {
            path: probability
            for path, probability in enumerate_paths(crf, TOKENS).items()
            if all(
                label_set is None or label in label_set
                for label, label_set in zip(path, allowed_sets, strict=True)
            )
        }
        expected = {
            path: probability / sum(expected.values()) for path, probability in expected.items()
        }
        (nbest,) = crf.predict_nbest([TOKENS], 1000, allowed and [allowed])
        assert {tuple(path): probability for path, probability in nbest} == pytest.approx(
            expected, abs=1e-5
        )
        assert [probability for _, probability in nbest] == sorted(
            (probability for _, probability in nbest), reverse=True
        )
        assert crf.predict_single(TOKENS, allowed) == list(max(expected, key=expected.get))
        for index, marginals in enumerate(crf.predict_marginals_single(TOKENS, allowed)):
            expected_marginals = {
                label: sum(
                    probability for path, probability in expected.items() if path[index] == label
                )
                for label in crf.classes_
            }
            assert marginals == pytest.approx(expected_marginals, abs=1e-5)


def test_bio_scheme_forbids_inside_label_without_begin(tmp_path):
    tokens = [[{"c": 9}, {"b": 9}]]
    assert CRF(c2=0.01).fit(X, Y).predict(tokens).tolist() == [["O", "I-X"]]
    CRF(c2=0.01, scheme="bio").fit(X, Y).save(tmp_path / "model")
    (nbest,) = chaincrf.load(tmp_path / "model").predict_nbest(tokens, 9)
    assert len(nbest) == 5
    assert not any(path[0] == "I-X" or path == ["O", "I-X"] for path, _ in nbest)


def test_sample_weight_equals_duplicating_sequences():
    weighted = CRF(delta=0).fit(X, Y, sample_weight=[3, 1, 2])
    duplicated = CRF(delta=0).fit(
        *([sequences[index] for index in (0, 0, 0, 1, 2, 2)] for sequences in (X, Y))
    )
    assert weighted.state_features_ == pytest.approx(duplicated.state_features_, abs=1e-3)


def test_partial_label_loss_sums_over_allowed_paths():
    tokens, labels = TOKENS[:3], ["B-X", None, {"O", "I-X"}]
    crf = CRF(partial_labels=True).fit([*X, tokens], [*Y, labels])
    weights = [*crf.state_features_.values(), *crf.transition_features_.values()]
    likelihood = sum(
        probability
        for y, probability in enumerate_paths(crf, tokens).items()
        if y[0] == "B-X" and y[2] != "B-X"
    )
    for x, y in zip(X, Y, strict=True):
        likelihood *= enumerate_paths(crf, x)[tuple(y)]
    assert get_final_loss(crf) == pytest.approx(
        sum(weight * weight for weight in weights) - math.log(likelihood), rel=1e-4
    )


def test_warm_start_continues_training_and_adds_new_labels(feature_data):
    crf = CRF(warm_start=True, init_as="start").fit(*feature_data[:2])
    optimum = get_final_loss(crf)
    assert get_final_loss(crf.set_params(max_iterations=1).fit(*feature_data[:2])) == pytest.approx(
        optimum, rel=1e-4
    )
    labels = crf.classes_
    crf.set_params(max_iterations=20).fit([[{"new": 5}]] * 9, [["NEW"]] * 9)
    assert set(crf.classes_) == {*labels, "NEW"}
    assert crf.predict_single([{"new": 5}]) == ["NEW"]


def test_gap_stops_training_near_the_optimum(feature_data):
    strict, loose = (CRF(gap=gap).fit(*feature_data[:2]) for gap in (None, 0.03))
    assert len(loose.training_log_.iterations) < len(strict.training_log_.iterations)
    assert get_final_loss(loose) == pytest.approx(get_final_loss(strict), rel=0.06)


def test_weights_depend_on_random_state_but_not_on_n_jobs(feature_data):
    def fit_weights(**settings):
        return CRF(max_iterations=10, **settings).fit(*feature_data[:2]).state_features_

    assert (
        fit_weights()
        == fit_weights(n_jobs=1)
        == fit_weights(n_jobs=3)
        != fit_weights(random_state=1)
    )


@pytest.mark.parametrize("backend", ["scalar", "gpu"])
def test_backend_converges_to_cpu_loss(backend):
    try:
        crf = CRF(backend=backend).fit(X, Y)
    except RuntimeError as error:
        if "CHAINCRF_REQUIRE_GPU" in os.environ:
            raise
        pytest.skip(str(error))
    assert get_final_loss(crf) == pytest.approx(
        get_final_loss(CRF(backend="cpu").fit(X, Y)), rel=1e-4
    )


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_gpu_prediction_matches_cpu(feature_data, n_jobs):
    crf = CRF(max_iterations=10, scheme="bio", n_jobs=n_jobs).fit(*feature_data[:2])
    sequences = list(feature_data[2]) * 3
    expected_labels = [list(labels) for labels in crf.predict(sequences)]
    expected_marginals = crf.predict_marginals(sequences[:1])[0][0]
    try:
        labels = crf.set_params(predict_backend="gpu").predict(sequences)
    except RuntimeError as error:
        if "CHAINCRF_REQUIRE_GPU" in os.environ:
            raise
        pytest.skip(str(error))
    assert [list(row) for row in labels] == expected_labels
    assert crf.predict_marginals(sequences[:1])[0][0] == pytest.approx(expected_marginals, abs=1e-4)
    assert len(crf.predict_nbest(sequences[:1], 2)[0]) == 2
    with pytest.raises(RuntimeError, match="no adapter 99"):
        crf.set_params(device=99).predict(sequences)
    with pytest.raises(RuntimeError, match="no adapter 99"):
        CRF(backend="gpu", device=99).fit(X, Y)


def test_dev_data_is_evaluated_but_not_trained_on(feature_data, capsys):
    crf = CRF(verbose=True).fit(*feature_data)
    assert get_final_loss(crf) == pytest.approx(
        get_final_loss(CRF().fit(*feature_data[:2])), rel=1e-4
    )
    assert crf.training_log_.last_iteration["item_accuracy_float"] == crf.score(*feature_data[2:])
    captured = capsys.readouterr()
    assert captured.out.count("\nIter ") == len(crf.training_log_.iterations)
    assert "B-author" in captured.out


def test_estimator_supports_grid_search_pipeline_and_cross_validation(word_data, feature_data):
    X, y = feature_data[0][:60], feature_data[1][:60]
    crf = CRF(max_iterations=10)
    search = GridSearchCV(crf, {"c2": [1000, 0.1]}, cv=2, scoring=scorers.entity_f1, n_jobs=2)
    assert search.fit(X, y).best_params_ == {"c2": 0.1}
    pipeline = make_pipeline(FunctionTransformer(lambda X: list(map(extract_features, X))), crf)
    scores = cross_val_score(pipeline, word_data[0][:60], y, cv=2, error_score="raise")
    assert list(scores) == list(cross_val_score(crf, X, y, cv=2, scoring=scorers.flat_accuracy))
    assert min(scores) > 0.5
    unfitted = clone(search.best_estimator_)
    assert (unfitted.c2, unfitted.classes_, unfitted.tagger_, unfitted.training_log_) == (
        0.1,
        None,
        None,
        None,
    )
    with pytest.raises(NotFittedError):
        unfitted.predict(X)


def test_pickle_contains_model(crf, feature_data, tmp_path):
    expected = crf.predict(feature_data[2]).tolist()
    assert Path(crf.modelfile.name).exists()
    assert pickle.loads(pickle.dumps(crf.tagger_)).tag(feature_data[2][0]) == expected[0]
    for restored in (pickle.loads(pickle.dumps(crf)), copy.deepcopy(crf)):
        assert restored.predict(feature_data[2]).tolist() == expected
    file_backed = CRF(model_filename=tmp_path / "model").fit(X, Y)
    pickled = pickle.dumps(file_backed)
    (tmp_path / "model").unlink()
    assert pickle.loads(pickled).state_features_ == file_backed.state_features_


def test_temporary_file_is_deleted_with_model():
    crf = CRF().fit(X, Y)
    path = Path(crf.modelfile.name)
    assert path.stat().st_size == crf.size_
    del crf
    gc.collect()
    assert not path.exists()


@pytest.mark.parametrize("format", ["chaincrf", "crfsuite"])
def test_save_and_load_preserve_weights(crf, feature_data, tmp_path, format):
    crf.save(tmp_path / "model", format)
    assert chaincrf.load(tmp_path / "model").state_features_ == crf.state_features_


@pytest.mark.parametrize("format", ["wapiti", "crfpp"])
def test_template_model_round_trips_through_peer_format(word_data, tmp_path, format):
    crf = CRF(template="U0:%x[0,0]\nU1:%x[1,0]\nB\n", max_iterations=20).fit(*word_data[:2])
    crf.save(tmp_path / "model", format)
    loaded = chaincrf.load(tmp_path / "model")
    assert loaded.predict(word_data[2]).tolist() == crf.predict(word_data[2]).tolist()


def test_loaded_model_is_unaffected_by_overwriting_its_file(crf, feature_data, tmp_path):
    crf.save(tmp_path / "model")
    loaded = [chaincrf.load(tmp_path / "model"), CRF(model_filename=tmp_path / "model")]
    assert loaded[1].classes_ == crf.classes_
    (tmp_path / "model").write_bytes(bytes((tmp_path / "model").stat().st_size))
    for estimator in loaded:
        assert estimator.predict(feature_data[2]).tolist() == crf.predict(feature_data[2]).tolist()


@pytest.mark.parametrize("template", ["builtin", "U0:%x[0,0]\nU1:%x[-1,0]\nB\n"])
def test_refitting_loaded_model_uses_its_template(word_data, tmp_path, template):
    crf = CRF(template=template, max_iterations=5).fit(*word_data[:2])
    crf.save(tmp_path / "model")
    refitted = (
        clone(chaincrf.load(tmp_path / "model")).set_params(max_iterations=5).fit(*word_data[:2])
    )
    assert refitted.state_features_ == crf.state_features_


def test_warm_start_preserves_template_dialect(word_data, tmp_path):
    crf = CRF(template="U:%x[-1,0]\nB\n", c2=1.0, max_iterations=5).fit(*word_data[:2])
    crf.save(tmp_path / "model", "wapiti")
    warm_started = chaincrf.load(tmp_path / "model").set_params(
        warm_start=True, init_as="start", c1=1.0, max_iterations=300
    )
    # Only Wapiti's name for the padding token before a sequence, `_x-1`, has a nonzero weight.
    assert {name for name in warm_started.fit(*word_data[:2]).attributes_ if "u:_" in name} == {
        "u:_x-1"
    }


def test_score_applies_sample_weight():
    crf, incorrect_labels = CRF(c2=0.01).fit(X, Y), [["?"] * 3, *Y[1:]]
    assert crf.score(X, incorrect_labels, sample_weight=[2, 1, 0.5]) == pytest.approx(3 / 9)


def test_labels_with_line_breaks_are_scored_on_development_data():
    labels = ["a\nLoss: b", "\n\n"]
    X, y = [[{"a": 1}, {"b": 1}]], [labels]
    last_iteration = CRF().fit(X, y, X, y).training_log_.last_iteration
    assert (list(last_iteration["scores"]), last_iteration["avg_f1"]) == (labels, 1)


@pytest.mark.parametrize("name", ["grobid-date", "wapiti-memm", "crfpp-text"])
def test_imported_model_reproduces_peer_predictions(shared_directory, name):
    def read_sequences(file_name):
        blocks = (shared_directory / "models" / name / file_name).read_text().strip().split("\n\n")
        return [block.split("\n") for block in blocks]

    X = [[line.split() for line in lines] for lines in read_sequences("input.txt")]
    crf = chaincrf.load(shared_directory / "models" / name / "model")
    assert crf.predict(X).tolist() == read_sequences("expected.txt")


def test_entity_scores():
    y_true = [["B-A", "I-A", "O", "B-B"], ["B-A"]]
    scores = metrics.entity_scores(y_true, [["B-A", "O", "O", "B-B"], ["O"]])
    assert (scores["precision"], scores["recall"], scores["f1"]) == (1 / 2, 1 / 3, 0.4)
    assert scores["types"]["B"]["f1"] == 1
    assert metrics.entity_f1_score([["O"]], [["O"]]) == 0
    assert metrics.sequence_accuracy_score([["a", "b"]] * 2, [["a", "b"], ["a", "a"]]) == 0.5
    with pytest.raises(ValueError, match="do not mark entities"):
        metrics.entity_f1_score([["NOUN"]], [["NOUN"]])
    with pytest.raises(ValueError, match="sequence 0: y_true has 4 labels, but y_pred has 1"):
        metrics.flat_accuracy_score(y_true, y_true[::-1])
