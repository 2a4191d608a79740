"""Tests threading, forking, Ctrl-C, the installed command and the example script."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT

import chaincrf
from chaincrf import CRF, pycrfsuite

REFERENCES = ROOT / "datasets" / "references"
# The averaged perceptron never converges on contradictory labels.
NON_CONVERGING_SETTINGS = {"algorithm": "ap", "max_iterations": 10**9}


def add_contradictory_examples(feature_data):
    return feature_data[0] + [[{"a": 1}]] * 2, feature_data[1] + [["A"], ["B"]]


def test_threads_can_share_model(crf, feature_data):
    X, tagger = feature_data[2], crf.tagger_

    def predict_all(tokens):
        return tagger.tag(tokens), tagger.marginal("O", 0), crf.predict([tokens] * 70).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict_all, X[:40])) == list(map(predict_all, X[:40]))


def test_tagging_releases_gil(crf, feature_data):
    items, completions, start_event = (
        pycrfsuite.ItemSequence(feature_data[2][0] * 3000),
        [],
        threading.Event(),
    )
    other_thread = threading.Thread(target=lambda: completions.append(start_event.wait()))
    switch_interval = sys.getswitchinterval()
    # Disable preemption, so that another thread runs only when the GIL is explicitly released.
    sys.setswitchinterval(1000)
    try:
        other_thread.start()
        start_event.set()
        assert any(crf.predict_single(items) and completions for _ in range(100))
    finally:
        sys.setswitchinterval(switch_interval)
        other_thread.join()


def fit_and_predict(feature_data):
    return CRF(max_iterations=5, n_jobs=2).fit(*feature_data[:2]).predict(feature_data[2]).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="fork is a standard start method only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_train_and_tag(feature_data):
    expected = fit_and_predict(feature_data)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fit_and_predict, (feature_data,)).get(timeout=120) == expected


def test_keyboard_interrupt_keeps_partially_trained_model(feature_data):
    # A background job inherits SIGINT as ignored, so training would never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    started = threading.Event()

    class SignallingTrainer(pycrfsuite.Trainer):
        def on_iteration(self, log, info):
            if info["num"] == 5:
                started.set()

    threading.Thread(
        target=lambda: started.wait(120) and signal.raise_signal(signal.SIGINT)
    ).start()
    crf = CRF(**NON_CONVERGING_SETTINGS, verbose=True, trainer_cls=SignallingTrainer)
    with pytest.raises(KeyboardInterrupt):
        crf.fit(*add_contradictory_examples(feature_data))
    assert crf.score(*feature_data[2:]) > 0.8


def test_callback_exception_stops_training_and_preserves_output_file(feature_data, tmp_path):
    class FailingTrainer(pycrfsuite.Trainer):
        def on_iteration(self, log, info):
            raise ZeroDivisionError

    trainer = FailingTrainer("ap", {"max_iterations": 10**9})
    for example in zip(*add_contradictory_examples(feature_data), strict=True):
        trainer.append(*example)
    (tmp_path / "model").write_text("#mdl#before")
    with pytest.raises(ZeroDivisionError):
        trainer.train(tmp_path / "model")
    assert fit_and_predict(feature_data)
    assert (tmp_path / "model").read_text() == "#mdl#before"


def run_command(*arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, check=False, **options)


def test_installed_command_trains_model_that_package_loads(word_data, tmp_path):
    command, model = Path(sys.executable).with_name("chaincrf"), tmp_path / "model"
    data_path, template = REFERENCES / "test.txt", REFERENCES / "template.txt"
    assert run_command(command, "train", data_path, "-t", template, "-o", model).returncode == 0
    lines = run_command(command, "tag", "-m", model, data_path).stdout.splitlines()
    predicted = chaincrf.utils.flatten(chaincrf.load(model).predict(word_data[2]))
    assert [line.split()[-1] for line in lines if line] == predicted
    assert run_command(command, "tag", "-m", tmp_path / "absent", data_path).returncode == 1
    assert run_command(command, "--version").stdout.split() == ["chaincrf", chaincrf.__version__]


def test_entities_example_runs(tmp_path):
    process = run_command(sys.executable, ROOT / "examples" / "entities.py", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "Lisbon" in process.stdout
    assert float(process.stdout.split("entity F1: ")[1].split()[0]) > 0.9
