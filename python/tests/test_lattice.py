"""Tests `chaincrf.Lattice` against the enumeration of all paths, in double precision."""

import itertools
import pickle

import numpy as np
import pytest

from chaincrf import Lattice

BIO_LABELS = ["O", "B-X", "I-X", "B-Y", "I-Y"]


def generate_parameters(label_count, sequence_count=5, max_length=4, seed=0):
    """Returns transitions, start, end and scores."""
    rng = np.random.default_rng(seed)
    shapes = [(label_count,) * 2, label_count, label_count]
    shapes.append((sequence_count, max_length, label_count))
    return [rng.normal(scale=2, size=shape).astype(np.float32) for shape in shapes]


def is_valid_bio(path):
    names = ["O", *(BIO_LABELS[label] for label in path)]
    return all(new[0] != "I" or old[2:] == new[2:] for old, new in itertools.pairwise(names))


def enumerate_log_probabilities(transitions, start, end, scores, is_allowed):
    """Returns `{path: log probability}` for the allowed paths, best first."""
    totals = {}
    for path in filter(is_allowed, itertools.product(range(len(start)), repeat=len(scores))):
        terms = [scores[time, label] for time, label in enumerate(path)]
        terms += [transitions[pair] for pair in itertools.pairwise(path)]
        terms += [start[path[0]], end[path[-1]]] if path else []
        if min(terms, default=0) > -1e16:
            totals[path] = sum(map(float, terms))
    log_z = np.logaddexp.reduce(list(totals.values()))
    return {path: totals[path] - log_z for path in sorted(totals, key=totals.get, reverse=True)}


def assert_matches_enumeration(lattice, parameters, lengths, is_allowed=lambda path: True):
    *weights, scores = parameters
    best_paths, marginals = lattice.viterbi(scores, lengths), lattice.marginals(scores, lengths)
    nbest_lists = lattice.nbest(scores, lengths, 7)
    for index, length in enumerate(lengths):
        expected = enumerate_log_probabilities(*weights, scores[index, :length], is_allowed)
        assert tuple(best_paths[index]) == next(iter(expected))
        assert [(tuple(path), value) for path, value in nbest_lists[index]] == [
            (path, pytest.approx(value, 1e-6, 1e-4)) for path, value in list(expected.items())[:7]
        ]
        expected_marginals = np.zeros(scores.shape[1:])
        for path, log_probability in expected.items():
            expected_marginals[range(length), path] += np.exp(log_probability)
        np.testing.assert_allclose(marginals[index], expected_marginals, atol=1e-5)
        paths = list(itertools.product(range(scores.shape[2]), repeat=length))
        actual = lattice.log_likelihood(scores[[index] * len(paths)], [length] * len(paths), paths)
        expected_values = [expected.get(path, -np.inf) for path in paths]
        np.testing.assert_allclose(actual, expected_values, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(("label_count", "max_length"), [(1, 4), (3, 4), (17, 2), (40, 2)])
def test_results_match_enumeration(label_count, max_length):
    parameters = generate_parameters(label_count, max_length=max_length)
    lengths = [max_length, 0, 1, 2, max_length - 1]
    parameters[3][2, 1:] = np.nan
    assert_matches_enumeration(Lattice(*parameters[:3]), parameters, lengths)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_scheme_allows_only_well_formed_paths(offset):
    parameters = generate_parameters(5)
    # `I-X` cannot start a sequence, and its large score must not absorb the other scores.
    parameters[3][:, 0, 2] += offset
    lattice = Lattice(*parameters[:3], labels=BIO_LABELS, scheme="bio")
    assert_matches_enumeration(lattice, parameters, [4, 3, 2, 1, 4], is_valid_bio)


@pytest.mark.parametrize("mask_value", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_masked_scores_forbid_labels_and_transitions(mask_value):
    transitions, start, end, scores = parameters = generate_parameters(4)
    transitions[0, 1:3] = start[3] = end[0] = scores[:, 1, 2] = mask_value
    assert_matches_enumeration(Lattice(transitions, start, end), parameters, [4, 3, 4, 1, 4])


def test_large_common_offset_keeps_probabilities():
    parameters = generate_parameters(3)
    parameters[3] += 1e6
    assert_matches_enumeration(Lattice(*parameters[:3]), parameters, [4, 1, 2, 3, 4])


def test_large_batch_matches_single_sequences():
    *weights, scores = generate_parameters(20, sequence_count=40, max_length=128)
    lattice, lengths = Lattice(*weights), np.arange(40) * 3
    paths = lattice.viterbi(scores, lengths)
    sequences = [scores[None, index, :length] for index, length in enumerate(lengths)]
    assert paths == [lattice.viterbi(sequence)[0] for sequence in sequences]
    np.testing.assert_array_equal(
        lattice.marginals(scores, lengths)[39, :117], lattice.marginals(sequences[39])[0]
    )
    padded_paths = np.array([path + [-100] * (128 - len(path)) for path in paths])
    expected = [pairs[0][1] for pairs in lattice.nbest(scores, lengths, 1)]
    assert lattice.log_likelihood(scores, lengths, padded_paths) == pytest.approx(
        expected, abs=1e-3
    )


def test_dtype_layout_and_pickling_do_not_change_paths():
    transitions, _, _, scores = generate_parameters(5)
    lattice = Lattice(transitions, labels=BIO_LABELS, scheme="bio")
    expected = lattice.viterbi(scores)
    for variant in [np.asfortranarray(scores), scores.astype(">f8"), scores.tolist()]:
        assert lattice.viterbi(variant) == expected
    transitions[:] = 0
    assert pickle.loads(pickle.dumps(lattice)).viterbi(scores) == expected


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2)])
def test_empty_batch_gives_empty_results(shape):
    lattice, scores = Lattice(np.eye(2)), np.zeros(shape)
    assert lattice.viterbi(scores) == [[]] * shape[0]
    assert lattice.marginals(scores).shape == shape
    assert lattice.log_likelihood(scores, None, [[]] * shape[0]).tolist() == [0] * shape[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((2, 3))], r"transitions must have the shape \[2, 2\]"),
        ([np.zeros((0, 0))], "found 0 labels"),
        ([[[np.nan]]], "a score in transitions is NaN"),
        ([np.eye(2), [0]], r"start must have the shape \[2\]"),
        ([np.eye(2), None, [0, np.inf]], "a score in end is inf"),
        ([np.eye(2), None, None, ["O"]], "found 1 labels"),
        ([np.eye(2), None, None, None, "bio"], "pass labels"),
        ([np.eye(2), None, None, ["O", "B-X"], "iob"], "unknown scheme"),
    ],
)
def test_invalid_parameters_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        Lattice(*arguments)


def test_invalid_batch_raises_located_error():
    lattice, scores = Lattice(np.eye(2)), np.zeros((2, 3, 2))
    for lengths, message in [([3], r"shape \[2\]"), ([3, 4], "contains 4"), ([-1, 3], "-1")]:
        with pytest.raises(ValueError, match=message):
            lattice.viterbi(scores, lengths)
    with pytest.raises(TypeError, match="lengths must contain integers"):
        lattice.viterbi(scores, [1.5, 2])
    with pytest.raises(ValueError, match=r"shape \[batch, time, 2\]"):
        lattice.viterbi(scores[0])
    with pytest.raises(ValueError, match=r"paths\[1\] contains 2"):
        lattice.log_likelihood(scores, None, [[0, 0, 0], [0, 2, 0]])
    for value in [np.nan, np.inf, -np.inf]:
        scores[1, 2] = value
        for method in [lattice.viterbi, lattice.marginals, lattice.nbest]:
            with pytest.raises(ValueError, match="sequence 1, token 2"):
                method(scores)
