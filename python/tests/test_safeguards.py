"""Tests that the package neither loses a model nor gives a wrong result silently."""

import os
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score

import chaincrf
from chaincrf import CRF, TrainingWarning, metrics, pycrfsuite

X = [[{"word": "new"}, {"word": "york"}], [{"word": "in"}, {"word": "new"}, {"word": "york"}]]
Y = [["B-LOC", "I-LOC"], ["O", "B-LOC", "I-LOC"]]


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_file_of_another_kind_is_not_replaced(tmp_path):
    path, crf = tmp_path / "notes.txt", CRF().fit(X, Y)
    path.write_text("notes")
    trainer = pycrfsuite.Trainer(verbose=False)
    trainer.append(X[0], Y[0])
    for write in (crf.save, trainer.train, lambda path: CRF(model_filename=path).fit(X, Y)):
        with pytest.raises(FileExistsError, match="refusing to replace"):
            write(path)
    assert path.read_text() == "notes"


@pytest.mark.skipif(sys.platform != "linux", reason="open files are detected only on Linux")
def test_model_can_be_read_from_open_temporary_file():
    with tempfile.NamedTemporaryFile() as file:
        for count in (1, 2):
            crf = CRF(model_filename=file.name, warm_start=True).fit(X[:count], Y[:count])
            file.seek(0)
            tagger = pycrfsuite.Tagger()
            tagger.open_inmemory(file.read())
            assert tagger.labels() == crf.classes_


def test_interrupted_fit_keeps_existing_model(tmp_path):
    class InterruptingTrainer(pycrfsuite.Trainer):
        def on_iteration(self, log, info):
            if info["num"] == 1:
                raise KeyboardInterrupt

    path = tmp_path / "model"
    CRF(model_filename=path).fit(X, Y)
    original = path.read_bytes()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        CRF(model_filename=path, verbose=True, trainer_cls=InterruptingTrainer).fit(X[:1], Y[:1])
    assert path.read_bytes() == original
    assert interrupt.value.__notes__[0].endswith("model.partial")
    assert chaincrf.load(tmp_path / "model.partial").classes_ == Y[0]


def test_cross_validation_neither_reads_nor_replaces_model_file(tmp_path):
    rng, path = random.Random(0), tmp_path / "model"
    X = [[{"id": str(index)}] for index in range(200)]
    y = [[rng.choice("AB")] for _ in X]
    crf = CRF(warm_start=True, model_filename=path, c2=0.01)
    assert cross_val_score(crf, X, y).mean() < 0.65
    crf.fit(X, y)
    original = path.read_bytes()
    for estimator in (crf, CRF(warm_start=True, model_filename=path)):
        with pytest.warns(TrainingWarning, match="does not replace"):
            assert cross_val_score(estimator, X, y).mean() < 0.65
    assert path.read_bytes() == original


def test_search_saves_its_refitted_model(tmp_path):
    search = GridSearchCV(CRF(model_filename=tmp_path / "model"), {"c2": [0.1, 1]}, cv=2)
    expected = search.fit(X * 2, Y * 2).best_estimator_.state_features_
    assert chaincrf.load(tmp_path / "model").state_features_ == expected


@pytest.mark.parametrize("settings", [{}, {"algorithm": "l2sgd"}, {"min_freq": 2}])
def test_warm_start_retains_what_the_model_has_learnt(feature_data, settings):
    X, y, X_test, y_test = feature_data
    crf = CRF(warm_start=True, max_iterations=30, **settings).fit(X, y)
    initial_score = crf.score(X_test, y_test)
    assert crf.fit(X[:2], y[:2]).score(X_test, y_test) > initial_score - 0.1
    crf.set_params(init_as="start")
    assert crf.fit(X[:2], y[:2]).score(X_test, y_test) < initial_score - 0.1


def test_empty_model_is_an_error_or_a_warning():
    with pytest.raises(ValueError, match="min_freq: 9 removes every attribute"):
        CRF(min_freq=9).fit(X, Y)
    with pytest.warns(TrainingWarning, match="c1 is so high"):
        CRF(c1=10).fit(X, Y)


def test_wrong_kind_of_input_is_rejected():
    words, matrix = [["new", "york"]], np.eye(2)
    dict_model, matrix_model = CRF().fit(X, Y), CRF().fit([matrix], Y[:1])
    for call, expected in [
        (lambda: CRF().fit(words, Y[:1]), "without a template"),
        (lambda: dict_model.predict(words), "a dict of features"),
        (lambda: dict_model.predict([matrix]), "a dict for each token"),
        (lambda: dict_model.predict_single(list(matrix)), "a dict for each token"),
        (lambda: matrix_model.predict(X), "a row of numbers"),
        (lambda: metrics.flat_f1_score(["AB", "CD"], ["AB", "CE"]), "a list of labels"),
        (lambda: metrics.flat_accuracy_score(["O"], ["O"], [1]), "a list of labels"),
    ]:
        with pytest.raises(TypeError, match=expected):
            call()
    with pytest.raises(ValueError, match="found 2 columns, but the model takes 1"):
        CRF(template="builtin").fit(words, Y[:1]).predict([words])


def test_stray_label_is_outside_any_entity():
    with pytest.warns(UserWarning, match="MISC"):
        assert metrics.entity_f1_score([["B-X", "MISC"]], [["B-X", "O"]]) == 1


def test_scheme_applies_after_fit_and_weights_are_read_only():
    crf = CRF(c2=0.01).fit(X, Y)
    assert crf.predict_single(X[0][1:]) == ["I-LOC"]
    assert crf.set_params(scheme="bio").predict_single(X[0][1:]) != ["I-LOC"]
    assert crf.set_params(scheme=None).predict_single(X[0][1:]) == ["I-LOC"]
    for weights in (crf.state_features_, crf.transition_features_):
        with pytest.raises(TypeError, match="read-only"):
            weights["a", "b"] = 1


def test_tagger_uses_the_last_predicted_sequence():
    crf = CRF().fit(X, Y)
    crf.tagger_.set(X[0])
    labels = crf.predict_single(X[1])
    assert crf.tagger_.probability(labels) == pytest.approx(crf.predict_nbest(X[1:], 1)[0][0][1])
    crf.predict(X[::-1])
    assert crf.tagger_.tag() == Y[0]


def test_predict_calls_overridden_predict_single():
    class ConstantCRF(CRF):
        def predict_single(self, xseq):
            return ["O" for _ in super().predict_single(xseq)]

    crf = ConstantCRF().fit(X, Y)
    assert list(crf.predict(X)) == [["O"] * 2, ["O"] * 3]
    assert crf.score(X, Y) == 1 / 5


def test_pickle_contains_model_that_was_not_yet_loaded(tmp_path):
    expected = CRF(model_filename=tmp_path / "model").fit(X, Y).state_features_
    pickled = pickle.dumps(CRF(model_filename=tmp_path / "model"))
    (tmp_path / "model").unlink()
    assert pickle.loads(pickled).state_features_ == expected


def test_frozenset_has_fixed_order():
    names = [f"name{index:02}" for index in range(40)]
    items = pycrfsuite.ItemSequence([frozenset(names), {"key": frozenset(names)}]).items()
    assert [list(item) for item in items] == [names, [f"key:{name}" for name in names]]


def test_search_for_a_gpu_prints_nothing():
    script = """
import contextlib, chaincrf
with contextlib.suppress(RuntimeError):
    chaincrf.CRF(backend="gpu", max_iterations=1).fit([[["a"], ["b"]]], ["AB"])
"""
    excluded = ("XDG_RUNTIME_DIR", "NODEVICE_SELECT")
    environment = {name: value for name, value in os.environ.items() if name not in excluded}
    assert run_python(script, env=environment).stderr == ""


# Runs `sys.argv[1]` in forked children, each with a different amount of free address space.
MEMORY_SCRIPT = """
import os, resource, sys, numpy as np, chaincrf
from chaincrf import pycrfsuite

def generate_dicts(sequence_count, token_count):
    for start in range(0, sequence_count * token_count, token_count):
        indices = range(start, start + token_count)
        yield [{"a": f"word-{index}", "b": str(index % 99), "c": 0.5} for index in indices]

CRF, labels = chaincrf.CRF, [f"L{index}" for index in range(20)]
crf = CRF(max_iterations=2, backend="cpu").fit(generate_dicts(9, 20), [labels] * 9)
row_crf = CRF(template="builtin", max_iterations=2, backend="cpu").fit([labels], [labels])
long_sequence, words = [{"a": "word-1"}] * 200_000, [str(index) for index in range(200_000)]
for free_mib in map(int, sys.argv[2:]):
    if (process_id := os.fork()) == 0:
        with open("/proc/self/statm") as file:
            used_bytes = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (free_mib << 20),) * 2)
        try:
            eval(sys.argv[1])
        except MemoryError:
            os._exit(3)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
@pytest.mark.parametrize(
    "call",
    [
        "crf.fit(generate_dicts(15_000, 20), [labels] * 15_000)",
        "crf.fit([long_sequence], [labels * 10_000])",
        "crf.fit([np.ones((20, 200))] * 2000, [labels] * 2000)",
        "row_crf.fit([words[:50_000]], [labels * 2500])",
        "crf.predict([long_sequence])",
        "crf.predict_marginals_single(long_sequence)",
        "row_crf.predict([words])",
    ],
)
def test_exhausted_memory_raises_memory_error(call):
    process = run_python(MEMORY_SCRIPT, call, 4, 20, 45, 70, 110, 160, 240)
    assert "3" in process.stdout and set(process.stdout.split()) <= {"0", "3"}, process


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is enforced only on Linux")
def test_installed_command_exits_with_status_1_when_out_of_memory(tmp_path):
    script = 'ulimit -d 60000; yes "w A" | head -n 9000000 | "$0" train -o model --threads 1'
    command = ["sh", "-c", script, Path(sys.executable).with_name("chaincrf")]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 1 and "of memory" in process.stderr, process
