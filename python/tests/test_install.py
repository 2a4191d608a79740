"""Tests `chaincrf.install()` and the optional extra. Each script runs in a new interpreter."""

import json
import pickle
import subprocess
import sys
import textwrap

import pytest
import sklearn_crfsuite
from helpers import compute_agreement

INSTALL = "import chaincrf; chaincrf.install()\n"
# Makes these imports fail as they do where the extra is not installed.
BLOCK_EXTRA = "import sys; sys.modules.update(numpy=None, sklearn=None)\n"


def run_script(prologue, script, *arguments):
    """Returns the value of the script's variable `result`."""
    source = f"import json, sys\n{prologue}{textwrap.dedent(script)}\nprint(json.dumps(result))"
    command = [sys.executable, "-c", source, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_replaced_modules_have_chaincrf_classes():
    script = """
        chaincrf.install()
        import pycrfsuite
        is_lazy = "sklearn" not in sys.modules and "numpy" not in sys.modules
        import sklearn_crfsuite.metrics
        from sklearn_crfsuite import CRF, scorers
        from sklearn_crfsuite.utils import flatten
        result = [
            is_lazy,
            pycrfsuite.Tagger is chaincrf.pycrfsuite.Tagger,
            pycrfsuite._pycrfsuite.ItemSequence is chaincrf.pycrfsuite.ItemSequence,
            CRF is chaincrf.CRF,
            sklearn_crfsuite.metrics.flat_f1_score is chaincrf.metrics.flat_f1_score,
            scorers.flat_accuracy is chaincrf.scorers.flat_accuracy,
            flatten is chaincrf.utils.flatten,
        ]
    """
    assert run_script(INSTALL, script) == [True] * 7


def test_late_install_replaces_module_and_warns():
    script = """
        import pycrfsuite, warnings, chaincrf
        with warnings.catch_warnings(record=True) as caught:
            chaincrf.install()
        import pycrfsuite
        result = [pycrfsuite.Tagger.__module__, str(caught[0].message)]
    """
    module_name, message = run_script("", script)
    assert module_name == "chaincrf.pycrfsuite"
    assert message.startswith("pycrfsuite was imported before chaincrf.install()")


def test_usaddress_runs_without_extra():
    script = """
        import usaddress
        addresses = ["12 N. Elm St. Apt 4½, Springfield, IL 62704", "PO Box 7 Nome AK", "Oak & 5th"]
        result = [type(usaddress.TAGGER).__module__, list(map(usaddress.tag, addresses))]
    """
    _, expected = run_script("", script)
    assert run_script(BLOCK_EXTRA + INSTALL, script) == ["chaincrf.pycrfsuite", expected]


def test_nltk_tagger_trains_and_shares_models_with_peer(word_data, tmp_path):
    script = """
        import nltk
        from nltk.tag import CRFTagger
        directory, output_name, *input_names = sys.argv[1:]
        nltk.data.path.append(directory)
        X, y, X_test = json.load(open(f"{directory}/data.json"))
        tagger = CRFTagger(training_opt={"c2": 0.5})
        tagger.train([list(zip(*pair)) for pair in zip(X, y)], f"{directory}/{output_name}")
        result = [type(tagger._tagger).__module__]
        for name in [output_name, *input_names]:
            tagger.set_model_file(f"{directory}/{name}")
            result.append([[label for _, label in pairs] for pairs in tagger.tag_sents(X_test)])
    """
    (tmp_path / "data.json").write_text(json.dumps([part[:40] for part in word_data[:3]]))
    _, expected = run_script("", script, tmp_path, "peer")
    module_name, retrained, reloaded = run_script(INSTALL, script, tmp_path, "chaincrf", "peer")
    assert (module_name, reloaded) == ("chaincrf.pycrfsuite", expected)
    # Both trainers stop near the same optimum.
    assert compute_agreement(retrained, expected) > 0.99


def test_peer_pickles_predict_explain_and_refit(feature_data, tmp_path):
    script = """
        import pickle, eli5, sklearn.base
        (crf, named_crf, unfitted_crf), X, y = pickle.load(open(sys.argv[1], "rb"))
        explanation = eli5.explain_weights(crf, top=None)
        result = {
            "module": type(crf).__module__,
            "labels": [list(map(list, it.predict(X))) for it in (crf, named_crf)],
            "reloaded": list(map(list, pickle.loads(pickle.dumps(crf)).predict(X))),
            "features": {
                it.target: sorted(weight.feature for weight in it.feature_weights.pos
                                  if weight.weight > 0.01)
                for it in explanation.targets
            },
            "transitions": explanation.transition_features.coef.ravel().tolist(),
            "has_html": "<table" in eli5.format_as_html(explanation),
            "loss": crf.training_log_.last_iteration["loss"],
            "c1": sklearn.base.clone(crf).c1,
            "classes": [unfitted_crf.classes_, sorted(unfitted_crf.fit(X, y).classes_)],
        }
    """
    X, y, X_test, y_test = (part[:30] for part in feature_data)
    crfs = [
        sklearn_crfsuite.CRF(c1=0.1, max_iterations=10, model_filename=filename)
        for filename in (None, str(tmp_path / "named.crfsuite"), None)
    ]
    for crf in crfs[:2]:
        crf.fit(X, y, X_test, y_test)
    (tmp_path / "pickle").write_bytes(pickle.dumps((crfs, X_test, y_test)))
    expected, actual = (run_script(it, script, tmp_path / "pickle") for it in ("", INSTALL))
    # The peer rounds weights to six decimals.
    transitions = pytest.approx(expected["transitions"], abs=1e-6)
    assert actual == expected | {"module": "chaincrf.estimator", "transitions": transitions}


def test_missing_extra_raises_import_error_that_names_it():
    script = """
        import chaincrf
        result = []
        for name in ["CRF", "load", "Lattice", "metrics", "scorers", "split_rows"]:
            try:
                getattr(chaincrf, name)
            except ImportError as error:
                result.append("pip install 'chaincrf[sklearn]'" in str(error))
    """
    assert run_script(BLOCK_EXTRA, script) == [True] * 6
