"""Tests that all input formats train the same model, and that errors locate invalid input."""

import pickle
import re
import weakref

import numpy as np
import pytest
import scipy.sparse
from helpers import generate_embeddings, get_final_loss

import chaincrf
from chaincrf import CRF, pycrfsuite


def assert_models_equivalent(actual, X_actual, expected, X_expected):
    assert get_final_loss(actual) == pytest.approx(get_final_loss(expected), rel=1e-4)
    assert actual.state_features_ == pytest.approx(expected.state_features_, abs=0.02)
    assert actual.predict(X_actual).tolist() == expected.predict(X_expected).tolist()


def test_template_matches_explicit_attributes(word_data, tmp_path):
    X, y = word_data[:2]
    template_text = "U0:%x[0,0]\nU1:%x[-1,0]\nB\n"
    expanded = [
        [
            [f"U0:{word}", f"U1:{previous}"]
            for word, previous in zip(words, ["_B-1", *words], strict=False)
        ]
        for words in X
    ]
    expected = CRF().fit(expanded, y)
    (tmp_path / "template").write_text(template_text)
    for template, X_input in [
        (template_text, X),
        (tmp_path / "template", [[(word,) for word in words] for words in X]),
    ]:
        crf = CRF(template=template, c2=1.0).fit(X_input, y)
        assert crf.state_features_ == expected.state_features_
        assert crf.predict(X_input).tolist() == expected.predict(expanded).tolist()
    assert crf.tagger_.tag(X[0]) == expected.predict_single(expanded[0])
    assert CRF(template="builtin").fit(X, y).score(*word_data[2:]) > 0.85


def test_matrices_match_dicts_keyed_by_column_index():
    X, y = generate_embeddings(300, 24)
    dicts = [
        [{str(column): value for column, value in enumerate(row)} for row in matrix] for matrix in X
    ]
    expected = CRF(delta=1e-8).fit(dicts, y)
    lengths, concatenated = list(map(len, y)), np.concatenate(X)
    for X_input in [
        X,
        [np.asfortranarray(matrix, dtype=">f4") for matrix in X],
        [list(matrix) for matrix in X],
        [scipy.sparse.csc_matrix(matrix) for matrix in X],
        chaincrf.split_rows(concatenated, lengths),
        chaincrf.split_rows(scipy.sparse.csr_array(concatenated), lengths),
    ]:
        assert_models_equivalent(CRF(delta=1e-8).fit(X_input, y), X_input, expected, dicts)


def test_data_frame_is_read_by_rows():
    class FakeDataFrame:
        def __iter__(self):
            return iter(["word", "tag"])

        def __array__(self, dtype=None, copy=None):
            return np.array([["a", "x"], ["b", "y"], ["c", "z"]], dtype=object)

    crf = CRF(template="U:%x[0,1]").fit([FakeDataFrame()], [["A", "B", "C"]])
    assert crf.attributes_ == ["U:x", "U:y", "U:z"]


def test_sparse_matrix_supports_large_column_indices():
    columns = [0, 5_000_000, 2**31 - 2]
    matrix = scipy.sparse.csr_array(([1, 1, 1], columns, range(4)), shape=(3, 2**31 - 1))
    crf = CRF().fit([matrix], [["A", "B", "C"]])
    assert crf.attributes_ == list(map(str, columns))
    assert crf.predict_single(matrix) == ["A", "B", "C"]


def test_vector_in_feature_dict_matches_nested_dict():
    X, y = generate_embeddings(100, 20)
    mixed = [[{"t": str(index), "e": row} for index, row in enumerate(sequence)] for sequence in X]
    row_dicts = [
        {str(column): value for column, value in enumerate(row)}
        for sequence in X
        for row in sequence
    ]
    expanded = [[{**token, "e": row_dicts.pop(0)} for token in sequence] for sequence in mixed]
    assert_models_equivalent(
        CRF(delta=1e-8).fit(mixed, y), mixed, CRF(delta=1e-8).fit(expanded, y), expanded
    )


def test_generators_are_read_once_and_not_retained(crf, feature_data):
    class Tokens(list):
        pass

    def generate_sequences(X):
        weak_references = []
        for tokens in map(Tokens, X):
            assert sum(reference() is not None for reference in weak_references) <= 2
            weak_references.append(weakref.ref(tokens))
            yield tokens

    X, y = feature_data[:2]
    fitted = CRF(**crf.get_params()).fit(generate_sequences(X), map(iter, y))
    assert fitted.state_features_ == crf.state_features_
    assert crf.predict(generate_sequences(X)).tolist() == list(map(crf.predict_single, X))


def test_item_sequence_pickle_sums_repeated_attributes():
    items = pycrfsuite.ItemSequence([["a", "a", "b"]])
    assert pickle.loads(pickle.dumps(items)).items() == [{"a": 2, "b": 1}]


def test_arbitrary_strings_and_empty_sequences_work_but_crfsuite_export_rejects_nul(tmp_path):
    names = ["a:b", "line\n\nbreak", "nul\0", "日本語", "", " ", "\t", "\\"]
    X, y = [[], [{name: name} for name in names], [{}]], [[], names, [""]]
    crf = CRF(c2=0.01).fit(X, y, X, y)
    crf.save(tmp_path / "model")
    for estimator in (crf, pickle.loads(pickle.dumps(crf)), chaincrf.load(tmp_path / "model")):
        assert estimator.predict(X).tolist()[:2] == y[:2]
    assert crf.predict_marginals_single([]) == []
    with pytest.raises(ValueError, match="NUL"):
        crf.save(tmp_path / "other", "crfsuite")
    assert not (tmp_path / "other").exists()


CYCLIC_DICT = {}
CYCLIC_DICT["loop"] = CYCLIC_DICT


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([{}, {"k": float("nan")}], ValueError, ", token 1: the value of `k` is not finite"),
        ([{"a": {"b": 1e300}}], ValueError, ", token 0: the value of `a:b` is not finite"),
        ([{"k": 10**400}], ValueError, ", token 0: the value of `k` is not finite"),
        ([{"k": np.array([1, np.inf])}], ValueError, ", token 0: the value of `k:1` is not"),
        ([{}, {"a": {"k": None}}], TypeError, ', token 1: the value of "a:k" must be a string'),
        ([{"k": (1, 2)}], TypeError, ', token 0: the value of "k" must be a string'),
        ([{"k": [1, 2]}], TypeError, ', token 0: a name under "k" must be a string'),
        ([{"k": "\ud800"}], ValueError, ", token 0: a key or a value contains a lone surrogate"),
        ([{3: 1}], TypeError, ", token 0: the name of an attribute must be a string"),
        ([CYCLIC_DICT], ValueError, ', token 0: "loop" exceeds the nesting limit'),
        ([None], TypeError, ", token 0: a token must be a dict or a list of strings, not None"),
        (None, TypeError, ": expected a list of tokens, found None"),
        ({"k": 1}, TypeError, ": expected a list of tokens"),
        (np.ones(2), ValueError, ": an array must have two axes"),
    ],
)
def test_invalid_sequence_error_reports_location(crf, tokens, error, message):
    X = [[{"a": 1}]] * 5000 + [tokens]
    for call in (crf.predict, lambda X: CRF().fit(X, [["A"]] * len(X))):
        with pytest.raises(error, match="^sequence 5000" + re.escape(message)):
            call(X)


def test_invalid_matrix_value_error_reports_location():
    with pytest.raises(ValueError, match="^sequence 0, token 1: the value of `0` is not finite"):
        CRF().fit([np.array([[0, 1], [np.nan, 0]])], [["A", "B"]])


ONE_TOKEN_X = [[{"a": 1}]]


@pytest.mark.parametrize(
    ("settings", "arguments", "error", "message"),
    [
        ({}, (ONE_TOKEN_X, [["A", "B"]]), ValueError, "sequence 0: it has 1 token but 2 labels"),
        ({}, (ONE_TOKEN_X * 2, [["A"]]), ValueError, "sequence 1: missing from y"),
        ({}, (ONE_TOKEN_X, [[None]]), TypeError, "sequence 0, token 0: the label must be a string"),
        ({}, (ONE_TOKEN_X, [1]), TypeError, "sequence 0: the labels must be a list"),
        ({}, (ONE_TOKEN_X, ["B-X"]), ValueError, "sequence 0: it has 1 token but 3 labels"),
        ({}, (ONE_TOKEN_X, [["A"]], None, None, [None]), TypeError, "sequence 0: sample_weight"),
        ({}, ([], []), ValueError, "the training set is empty"),
        ({}, ([[]], [[]], ONE_TOKEN_X, [["A"]]), ValueError, "the training set is empty"),
        ({}, (ONE_TOKEN_X, [["A"]], ONE_TOKEN_X, [[1]]), TypeError, "held-out sequence 0, token 0"),
        ({}, (ONE_TOKEN_X, [["A"]], ONE_TOKEN_X), ValueError, "together"),
        ({}, (ONE_TOKEN_X, [["A"]], None, None, [-1]), ValueError, "sequence 0: its weight"),
        (
            {},
            ([np.ones((1, 2)), np.ones((1, 3))], [["A"]] * 2),
            ValueError,
            "3 columns, expected 2",
        ),
        ({"partial_labels": True}, (ONE_TOKEN_X, [[set()]]), ValueError, "set of labels is empty"),
        ({"template": "U:%x[0,0]"}, (ONE_TOKEN_X, [["A"]]), TypeError, "takes rows of strings"),
        ({"template": "U:%x[0,1]"}, ([["w"]], [["A"]]), ValueError, "column 1 does not exist"),
        ({"template": "builtin"}, ([["w", ["w", "x"]]], [["A"] * 2]), ValueError, "token 1"),
        ({"template": "missing.txt"}, ([["w"]], [["A"]]), FileNotFoundError, "missing.txt"),
        ({"algorithm": "ap", "c1": 1}, (ONE_TOKEN_X, [["A"]]), ValueError, "c1"),
        ({"algorithm": "newton"}, (ONE_TOKEN_X, [["A"]]), ValueError, "newton"),
        ({"c2": -1}, (ONE_TOKEN_X, [["A"]]), ValueError, "c2"),
        ({"backend": "tpu"}, (ONE_TOKEN_X, [["A"]]), ValueError, "backend"),
        ({"n_jobs": 0}, (ONE_TOKEN_X, [["A"]]), ValueError, "n_jobs"),
    ],
)
def test_fit_rejects_invalid_arguments(settings, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        CRF(**settings).fit(*arguments)


def test_predict_train_and_load_reject_invalid_input(crf, tmp_path):
    with pytest.raises(ValueError, match='sequence 0, token 0: the model has no label "Z"'):
        crf.predict(ONE_TOKEN_X, allowed=[["Z"]])
    with pytest.raises(ValueError, match="5 columns, expected 4"):
        pickle.loads(pickle.dumps(CRF().fit(*generate_embeddings(9, 4)))).predict(
            generate_embeddings(1, 5)[0]
        )
    CRF().fit(*generate_embeddings(9, 4)).save(tmp_path / "dense")
    with pytest.raises(ValueError, match="3 columns, expected 4"):
        chaincrf.load(tmp_path / "dense").predict(generate_embeddings(1, 3)[0])
    trainer = pycrfsuite.Trainer(verbose=False)
    with pytest.raises(ValueError, match="sequence 0: it has 1 token but 0 labels"):
        trainer.append(ONE_TOKEN_X[0], [])
    with pytest.raises(pycrfsuite.CRFSuiteError, match="empty"):
        trainer.train(tmp_path / "model")
    with pytest.raises(FileNotFoundError):
        chaincrf.load(tmp_path / "model")
    (tmp_path / "model").write_text("not a model")
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / "model"))):
        pycrfsuite.Tagger().open(tmp_path / "model")


def test_errors_use_the_parameter_names_of_their_interface():
    with pytest.raises(ValueError, match=r"^calibration_rate: 1 is out of range"):
        CRF("l2sgd", calibration_rate=1).fit(ONE_TOKEN_X, [["A"]])
    with pytest.raises(ValueError, match=r"^c: not supported by pa_type=0"):
        CRF("pa", pa_type=0).fit(ONE_TOKEN_X, [["A"]])
    with pytest.raises(ValueError, match=r"^c2: must be more than 0 for algorithm='l2sgd'"):
        CRF("l2sgd", c2=0).fit(ONE_TOKEN_X, [["A"]])
    with pytest.raises(pycrfsuite.CRFSuiteError, match=r"^calibration\.rate: 1 is out of range"):
        pycrfsuite.Trainer("l2sgd", {"calibration.rate": 1}).train("")


def test_input_errors_have_sequence_and_token_indices():
    with pytest.raises(TypeError) as caught:
        CRF().fit([[{"a": 1}], [{"a": 1}, {"b": 1}]], [["A"], ["A", 2]])
    assert (caught.value.sequence_index, caught.value.token_index) == (1, 1)


def test_library_warnings_become_python_warnings():
    with pytest.warns(chaincrf.TrainingWarning, match="1 of the training sequences") as caught:
        CRF(scheme="bio").fit([[{"a": 1}, {"b": 1}], [{"c": 1}]], [["O", "I-X"], ["B-X"]])
    assert caught[0].filename == __file__
    with pytest.warns(chaincrf.TrainingWarning, match="no transitions"):
        CRF(template="U:%x[0,0]").fit([["a", "b"]], [["A", "B"]])
