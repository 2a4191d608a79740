"""From a data file to spans: the readers, settings, lexicons, early stopping and tuning."""

import json
import math
import pickle
import subprocess
import sys

import pytest
from helpers import ROOT, enumerate_paths
from sklearn.base import clone

import chaincrf
from chaincrf import CRF

CASES = ROOT / "tests" / "cases"
TEMPLATE = "U0:%x[0,0]\nU1:%x[-1,0]\nB\n"


def run_command(directory, arguments):
    command = [sys.executable, "-m", "chaincrf", *arguments.split()]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout


def get_weights(crf):
    return dict(crf.state_features_), dict(crf.transition_features_)


@pytest.fixture
def directory(word_data, tmp_path):
    """A directory with 16 labelled references in `data`, a template and a lexicon."""
    blocks = [
        "".join(f"{word} {label}\n" for word, label in zip(words, labels, strict=True))
        for words, labels in zip(word_data[0][:16], word_data[1][:16], strict=True)
    ]
    (tmp_path / "data").write_text("\n".join(blocks))
    (tmp_path / "template").write_text(TEMPLATE)
    (tmp_path / "words.txt").write_text("Journal of\nPress\n")
    return tmp_path


@pytest.fixture
def data(directory):
    return chaincrf.read_corpus(directory / "data")


def test_read_corpus_reads_each_format(tmp_path):
    X, y = chaincrf.read_corpus(CASES / "json-lines" / "spans.jsonl")
    assert (X[0][:3], y[0][:3]) == ([["Zoë"], ["Brandt"], ["flew"]], ["B-PER", "I-PER", "O"])
    X, y = chaincrf.read_corpus(
        CASES / "sheet-with-header" / "train.csv",
        format="table",
        sequence_column="Sentence #",
        input_columns=["POS", 1],
    )
    assert (len(X), X[0][:2], y[0][:2]) == (2, [["NNP", "Ana"], [",", ","]], ["B-PER", "O"])
    (tmp_path / "a.items").write_text("@weight:2\nA|B\tx:0.5\tx\n?\ty\nA\ty\n")
    assert chaincrf.read_corpus(tmp_path / "a.items", partial_labels=True, return_weights=True) == (
        [[{"x": 1.5}, {"y": 1.0}, {"y": 1.0}]],
        [[{"A", "B"}, None, "A"]],
        [2.0],
    )
    with pytest.raises(ValueError, match="return_weights"):
        chaincrf.read_corpus(tmp_path / "a.items")


def test_read_corpus_errors_name_its_arguments(tmp_path):
    with pytest.raises(ValueError, match="label_column=0"):
        chaincrf.read_corpus(CASES / "label-first" / "train.txt")
    with pytest.raises(ValueError, match="format: unknown variant"):
        chaincrf.read_corpus(CASES / "label-first" / "train.txt", format="xml")
    with pytest.raises(FileNotFoundError):
        chaincrf.read_corpus(tmp_path / "missing")


def test_read_corpus_reads_unlabelled_text_for_a_model(tmp_path):
    crf = CRF(template="builtin").fit(*chaincrf.read_corpus(CASES / "json-lines" / "spans.jsonl"))
    (tmp_path / "text").write_text("Zoë Brandt flew.\n")
    X, y = chaincrf.read_corpus(tmp_path / "text", format="text", model=crf)
    assert y == [[None] * 4]
    ((span,),) = crf.predict_spans(X)
    assert (span["start"], span["end"], span["label"], span["text"]) == (0, 2, "PER", "Zoë Brandt")


def test_template_without_a_penalty_trains_the_model_of_the_command(directory, data):
    run_command(directory, "train data -t template -o model")
    expected, crf = chaincrf.load(directory / "model"), CRF(template=TEMPLATE).fit(*data)
    assert get_weights(crf) == get_weights(expected)
    assert crf.predict_spans(data[0]) == expected.predict_spans(data[0])
    assert get_weights(CRF(template=TEMPLATE, c2=0.05).fit(*data)) != get_weights(crf)
    assert get_weights(CRF(template=TEMPLATE, c2=0.05, settings={}).fit(*data)) == get_weights(crf)


@pytest.mark.parametrize(
    "flags",
    [
        "--lexicon words.txt --min-count 2 --max-iterations 8",
        "-t template --l1 0.2 --l2 0.5 --history 3 --gap 0.1 --seed 5 --scheme none",
        "-t template --algorithm rprop --step-max 2 --max-iterations 5 --boundaries off",
        "-t template --dialect wapiti --algorithm sgd --eta 0.1 --max-iterations 3 --kind memm",
        "-t template --algorithm pa --cost 0.1 --max-iterations 3 --transitions seen",
        "-t template --algorithm mira --max-iterations 3",
        "-t template --kind maxent --features seen --partial-labels --max-iterations 5",
    ],
)
def test_loaded_model_of_the_command_is_reproduced(directory, data, flags):
    run_command(directory, f"train data -o model {flags}")
    loaded = chaincrf.load(directory / "model")
    refitted = clone(loaded).fit(*data)
    assert get_weights(refitted) == get_weights(loaded)
    refitted.save(directory / "refitted")
    assert chaincrf.load(directory / "refitted").get_params() == loaded.get_params()


@pytest.mark.parametrize(
    "parameters",
    [
        {"c1": 0.1, "c2": 0.2, "epsilon": 0.1, "min_freq": 2, "random_state": 3},
        {"algorithm": "arow", "max_iterations": 3, "all_possible_transitions": True},
    ],
)
def test_loaded_model_of_the_estimator_is_reproduced(feature_data, tmp_path, parameters):
    X, y = feature_data[0][:30], feature_data[1][:30]
    crf = CRF(**parameters).fit(X, y)
    crf.save(tmp_path / "model")
    loaded = chaincrf.load(tmp_path / "model")
    assert (loaded.c1, loaded.c2, loaded.algorithm) == (crf.c1, crf.c2, crf.algorithm)
    assert get_weights(clone(loaded).fit(X, y)) == get_weights(crf)


def test_dict_model_with_boundary_weights_is_saved_in_the_native_format(tmp_path):
    X, y = [[{"a": 1.0}, {"a": 1.0}]], [["A", "B"]]
    CRF(settings={}, model_filename=tmp_path / "model").fit(X, y)
    assert CRF(model_filename=tmp_path / "model").predict_single(X[0]) == y[0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"settings": {"histroy": 3}}, "settings: unknown field `histroy`"),
        ({"settings": {"algorithm": "sgd", "history": 3}}, "num_memories"),
        ({"lexicons": {"a": ["b"]}}, "lexicons require a template"),
        ({"patience": 3}, "requires X_dev"),
    ],
)
def test_invalid_parameter_is_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        CRF(**parameters).fit([[{"a": 1.0}]], [["A"]])


def test_lexicon_labels_unseen_entries(tmp_path):
    towns = ["ab", "cd", "ef gh", "ij kl"]
    X = [["ab"], ["mn"], ["cd"], ["op"], ["ef", "gh"], ["qr", "st"]]
    y = [["B-LOC"], ["O"], ["B-LOC"], ["O"], ["B-LOC", "I-LOC"], ["O", "O"]]
    path = tmp_path / "towns.txt"
    path.write_text("\n".join(towns))
    for lexicons in [path, [str(path)], {"towns": path}, {"towns": set(towns)}]:
        crf = pickle.loads(pickle.dumps(CRF(template="builtin", lexicons=lexicons).fit(X, y)))
        assert crf.predict([["ij", "kl"], ["kl", "ij"]]).tolist() == [y[4], y[5]]


def test_patience_keeps_the_best_iteration(word_data, data):
    X_dev, y_dev = word_data[2][:20], word_data[3][:20]
    crf = CRF(template=TEMPLATE, patience=2).fit(*data, X_dev, y_dev)
    iterations = crf.training_log_.iterations
    assert len(iterations) < len(CRF(template=TEMPLATE).fit(*data).training_log_.iterations)
    assert crf.score(X_dev, y_dev) == pytest.approx(iterations[-3]["item_accuracy_float"])


def test_tune_scores_the_candidates_of_the_command(directory, data):
    flags = "--l2 2,20 --folds 2 --max-iterations 12 --json"
    output = run_command(directory, f"tune data -t template -o model {flags}")
    expected = json.loads(output)
    X, y = data
    crf = CRF(template=TEMPLATE, max_iterations=12).tune(iter(X), iter(y), c2=[1, 10], folds=2)
    assert [(2 * it["c2"], it["score"]) for it in crf.tuning_["candidates"]] == [
        (it["l2"], it["score"]) for it in expected["candidates"]
    ]
    assert (crf.c1, 2 * crf.c2, crf.tuning_["metric"]) == (0, expected["best"]["l2"], "entity_f1")
    assert crf.c2 < 1
    assert get_weights(clone(crf).fit(X, y)) == get_weights(crf)


def test_tune_uses_development_data_and_crfsuite_defaults(feature_data):
    X, y, X_dev, y_dev = (part[:10] for part in feature_data)
    crf = CRF(max_iterations=4).tune(X, y, X_dev, y_dev, c1=[0.1, 50], fixed_grid=True)
    assert (crf.c1, crf.c2, crf.settings, crf.tuning_["holdout"]) == (0.1, 0, None, "dev")
    assert get_weights(clone(crf).fit(X, y, X_dev, y_dev)) == get_weights(crf)


@pytest.fixture
def small_crf():
    X = [[{"a": 1.0}, {"b": 1.0}, {"a": 0.5, "b": 0.5}], [{"b": 1.0}, {"a": 1.0}]]
    return CRF(c2=0.1).fit(X, [["B-X", "I-X", "O"], ["O", "B-X"]]), X[0]


def test_span_probability_matches_enumeration(small_crf):
    crf, tokens = small_crf
    ((span,),) = crf.predict_spans([tokens])
    expected = sum(
        probability
        for path, probability in enumerate_paths(crf, tokens).items()
        if path[0] != "O" and path[1] == "I-X" and path[2] != "I-X"
    )
    assert (span["start"], span["end"], span["label"]) == (0, 2, "X")
    assert span["probability"] == pytest.approx(expected, abs=1e-5)


def test_explanation_terms_sum_to_the_log_odds(small_crf):
    crf, tokens = small_crf
    path, probabilities = crf.predict_single(tokens), enumerate_paths(crf, tokens)
    explanations = crf.explain(tokens)
    assert [explanation["label"] for explanation in explanations] == path
    for index, explanation in enumerate(explanations):
        rival_path = (*path[:index], explanation["rival"], *path[index + 1 :])
        odds = probabilities[tuple(path)] / probabilities[rival_path]
        lead = sum(term["lead"] for term in explanation["terms"])
        assert math.exp(lead) == pytest.approx(odds, rel=1e-4)
    assert {"b", "(after B-X)"} <= {term["source"] for term in explanations[1]["terms"]}
