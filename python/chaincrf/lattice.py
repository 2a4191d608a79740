"""Inference over label scores that another model, such as a neural network, has computed."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._extra import require_extra

with require_extra("chaincrf.Lattice"):
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


def _convert_scores(name: str, values: ArrayLike, shape: tuple[int | str, ...]) -> NDArray[Any]:
    """Returns `values` as a contiguous float32 array. A string in `shape` matches any size."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must contain real numbers, but its dtype is {array.dtype}")
    if array.ndim != len(shape) or any(
        isinstance(expected, int) and expected != actual
        for expected, actual in zip(shape, array.shape, strict=True)
    ):
        expected_shape = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have the shape [{expected_shape}], not {list(array.shape)}")
    # A value below the float32 range becomes -inf, which is valid. The decoder rejects +inf.
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def _convert_integers(name: str, values: Any, expected_count: int, limit: int) -> list[int]:
    """Returns `values` as a list of `expected_count` integers from 0 to `limit`."""
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must contain integers, but its dtype is {array.dtype}")
    if array.shape != (expected_count,):
        raise ValueError(f"{name} must have the shape [{expected_count}], not {list(array.shape)}")
    integers: list[int] = array.tolist()
    if integers and not 0 <= min(integers) <= max(integers) <= limit:
        value = next(value for value in integers if not 0 <= value <= limit)
        raise ValueError(f"{name} contains {value}, expected values from 0 to {limit}")
    return integers


class Lattice:
    """The transition layer of a linear-chain CRF. It is picklable, and threads may share it.

    Every method takes `scores[batch, time, label]` and `lengths[batch]`. Scores past a sequence's
    length are ignored; `lengths=None` uses all of them. A score of -inf, here or in the
    parameters, forbids its label or transition. Paths consist of label indices.

    Parameters
    ----------
    transitions
        `[label, label]`: `transitions[i, j]` scores label `j` after label `i`.
    start, end
        `[label]`: the scores of the first and of the last label. The default is zeros.
    labels
        The name of each label, which `scheme` needs.
    scheme
        "bio", "bioes", "bmes" or "grobid", to allow only well-formed spans.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        start: ArrayLike | None = None,
        end: ArrayLike | None = None,
        labels: Iterable[str] | None = None,
        scheme: str | None = None,
    ) -> None:
        label_count = len(_convert_scores("transitions", transitions, ("label", "label")))
        weights = [_convert_scores("transitions", transitions, (label_count, label_count)).copy()]
        for name, values in [("start", start), ("end", end)]:
            values = np.zeros(label_count) if values is None else values
            weights.append(_convert_scores(name, values, (label_count,)).copy())
        names = None if labels is None else list(labels)
        if names is not None and len(names) != label_count:
            raise ValueError(f"found {len(names)} labels, but transitions has {label_count} rows")
        if scheme is not None and names is None:
            raise ValueError(f"scheme={scheme!r} needs the names of the labels; pass labels")
        self._label_count, self._arguments = label_count, (*weights, names, scheme)
        self._decoder = _native.ScoreDecoder(
            weights[0], weights[1], weights[2], names or [], scheme
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _convert_batch(
        self, scores: ArrayLike, lengths: ArrayLike | None
    ) -> tuple[NDArray[np.float32], list[int]]:
        array = _convert_scores("scores", scores, ("batch", "time", self._label_count))
        sequence_count, max_length, _ = array.shape
        if lengths is None:
            return array, [max_length] * sequence_count
        return array, _convert_integers("lengths", lengths, sequence_count, max_length)

    def viterbi(self, scores: ArrayLike, lengths: ArrayLike | None = None) -> list[list[int]]:
        """Returns the best path of each sequence."""
        return self._decoder.find_best_paths(*self._convert_batch(scores, lengths))

    def nbest(
        self, scores: ArrayLike, lengths: ArrayLike | None = None, n: int = 5
    ) -> list[list[tuple[list[int], float]]]:
        """Returns up to `n` pairs of a path and its log probability per sequence, best first."""
        if n < 1:
            raise ValueError(f"n must be 1 or more, not {n}")
        return self._decoder.find_nbest_paths(*self._convert_batch(scores, lengths), n)

    def marginals(self, scores: ArrayLike, lengths: ArrayLike | None = None) -> NDArray[np.float32]:
        """Returns each label's probability as `[batch, time, label]`, and zeros past `lengths`."""
        array, length_list = self._convert_batch(scores, lengths)
        data = self._decoder.compute_marginals(array, length_list)
        return np.frombuffer(data, np.float32).reshape(array.shape)

    def log_likelihood(
        self, scores: ArrayLike, lengths: ArrayLike | None, paths: Iterable[ArrayLike]
    ) -> NDArray[np.float64]:
        """Returns the log probability of each of `paths`, which is -inf for a forbidden path.

        `paths` is `[batch, time]`, or a list of paths. Values past `lengths` are ignored.
        """
        array, length_list = self._convert_batch(scores, lengths)
        rows = list(map(np.atleast_1d, paths))
        if len(rows) != len(array):
            raise ValueError(f"found {len(rows)} paths, but scores has {len(array)} sequences")
        path_lists = [
            _convert_integers(f"paths[{index}]", row[:length], length, self._label_count - 1)
            for index, (row, length) in enumerate(zip(rows, length_list, strict=True))
        ]
        return np.array(self._decoder.compute_log_probabilities(array, length_list, path_lists))
