"""Benchmarks the Python package against sklearn-crfsuite, on the same lists of dicts.

Install chaincrf and sklearn-crfsuite first. CORPUS is a directory with train.txt and test.txt,
whose lines contain a word, a tag and a label, such as conll2000. Each time is the best of three,
unless the first run takes over five seconds.
"""

import argparse
import copy
import gc
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import sklearn_crfsuite

import chaincrf
from chaincrf.utils import flatten

T = TypeVar("T")
Rows = list[list[str]]
# The peer's seconds, chaincrf's seconds, and a summary showing that their results agree.
Comparison = tuple[float, float, str]

TARGET_SPEEDUPS = {"fit": 10, "predict": 5, "marginals": 3, "tag": 3, "template": 30, "dense": 30}
SETTINGS: dict[str, Any] = {
    "c1": 0.1,
    "c2": 0.1,
    "max_iterations": 100,
    "all_possible_transitions": True,
}
# With dense features, the peer trains on this many sequences in under a minute.
DENSE_SEQUENCE_COUNT = 500

# The template equivalent of `extract_features`.
WINDOW_LINES = r"""
U{0}word:%X[{0},0]
U{0}upper:%t[{0},0,"^\u\u*$"]
U{0}title:%t[{0},0,"^\u\l*$"]
U{0}tag:%x[{0},1]
U{0}class:%m[{0},1,"^.?.?"]
"""
CURRENT_TOKEN_LINES = r"""
Ubias
Uend3:%m[0,0,".?.?.?$"]
Uend2:%m[0,0,".?.?$"]
Udigit:%t[0,0,"^\d\d*$"]
B
"""
TEMPLATE = "".join(map(WINDOW_LINES.format, (-1, 0, 1))) + CURRENT_TOKEN_LINES


def extract_features(rows: Rows) -> list[dict[str, Any]]:
    """Returns typical tagger features: the word, its suffixes, shape, tag and neighbours."""
    tokens = []
    for index, (word, tag) in enumerate(rows):
        token = {
            "bias": 1.0,
            "word": word.lower(),
            "end3": word[-3:],
            "end2": word[-2:],
            "upper": word.isupper(),
            "title": word.istitle(),
            "digit": word.isdigit(),
            "tag": tag,
            "class": tag[:2],
        }
        if index > 0:
            word, tag = rows[index - 1]
            token["-1:word"], token["-1:tag"], token["-1:class"] = word.lower(), tag, tag[:2]
            token["-1:upper"], token["-1:title"] = word.isupper(), word.istitle()
        else:
            token["first"] = True
        if index + 1 < len(rows):
            word, tag = rows[index + 1]
            token["+1:word"], token["+1:tag"], token["+1:class"] = word.lower(), tag, tag[:2]
            token["+1:upper"], token["+1:title"] = word.isupper(), word.istitle()
        else:
            token["last"] = True
        tokens.append(token)
    return tokens


def read_corpus(path: Path) -> tuple[list[Rows], Rows]:
    blocks = path.read_text(encoding="utf-8").strip().split("\n\n")
    lines = [[line.split() for line in block.split("\n")] for block in blocks]
    return [[row[:2] for row in rows] for rows in lines], [
        [row[-1] for row in rows] for rows in lines
    ]


def time_best_run(function: Callable[[], T]) -> tuple[float, T]:
    runs: list[tuple[float, T]] = []
    while not runs or (len(runs) < 3 and runs[0][0] < 5):
        # Exclude the corpus from garbage collection, so that traversing it is not timed.
        gc.freeze()
        start_time = time.perf_counter()
        result = function()
        runs.append((time.perf_counter() - start_time, result))
    return min(runs, key=lambda run: run[0])


def format_agreement(expected: Any, actual: Any) -> str:
    agreement = np.mean(np.array(flatten(expected)) == np.array(flatten(actual)))
    return f"{agreement:.2%} of labels equal"


def compare_fit_times(
    thread_count: int, peer_X: Any, chaincrf_X: Any, y: Rows, **extra_settings: Any
) -> Comparison:
    peer_seconds, peer_crf = time_best_run(
        lambda: sklearn_crfsuite.CRF(**SETTINGS, **extra_settings).fit(peer_X, y)
    )
    chaincrf_seconds, chaincrf_crf = time_best_run(
        lambda: chaincrf.CRF(**SETTINGS, **extra_settings, n_jobs=thread_count).fit(chaincrf_X, y)
    )
    logs: list[Any] = [peer_crf.training_log_, chaincrf_crf.training_log_]
    final_objectives = ("{loss:.1f} after {num}".format(**log.last_iteration) for log in logs)
    return peer_seconds, chaincrf_seconds, "objective {}, ours {}".format(*final_objectives)


class Benchmarks:
    """Has a `compare_ROW` method for each key of `TARGET_SPEEDUPS`."""

    def __init__(self, corpus: Path, thread_count: int) -> None:
        self.thread_count = thread_count
        self.rows, self.y = read_corpus(corpus / "train.txt")
        self.X = list(map(extract_features, self.rows))
        self.X_test = list(map(extract_features, read_corpus(corpus / "test.txt")[0]))

    @cached_property
    def models(self) -> tuple[Any, chaincrf.CRF]:
        """The same model, loaded in sklearn-crfsuite and in chaincrf."""
        crf = chaincrf.CRF(**SETTINGS, n_jobs=self.thread_count).fit(self.X, self.y)
        return sklearn_crfsuite.CRF(model_filename=crf.modelfile.name), crf

    def time_both_models(
        self, function: Callable[[Any], Any], summarise: Callable[[Any, Any], str]
    ) -> Comparison:
        (peer_seconds, expected), (chaincrf_seconds, actual) = (
            time_best_run(partial(function, crf)) for crf in self.models
        )
        return peer_seconds, chaincrf_seconds, summarise(expected, actual)

    def compare_fit(self) -> Comparison:
        return compare_fit_times(self.thread_count, self.X, self.X, self.y)

    def compare_predict(self) -> Comparison:
        return self.time_both_models(lambda crf: crf.predict(self.X_test), format_agreement)

    def compare_marginals(self) -> Comparison:
        def format_max_difference(*results: Any) -> str:
            expected, actual = (
                np.array([[*token.values()] for token in flatten(result)]) for result in results
            )
            return f"largest difference {abs(expected - actual).max():.1e}"

        return self.time_both_models(
            lambda crf: crf.predict_marginals(self.X_test), format_max_difference
        )

    def compare_tag(self) -> Comparison:
        short_sequences = [tokens[:8] for tokens in self.X_test if len(tokens) >= 8]
        peer_seconds, chaincrf_seconds, summary = self.time_both_models(
            lambda crf: list(map(crf.tagger_.tag, short_sequences)), format_agreement
        )
        return peer_seconds / len(short_sequences), chaincrf_seconds / len(short_sequences), summary

    def compare_template(self) -> Comparison:
        """Tags the training file, because the test file takes only a few milliseconds."""
        peer, rows = self.models[0], self.rows
        crf = chaincrf.CRF(**SETTINGS, template=TEMPLATE, n_jobs=self.thread_count)
        crf.fit(self.rows, self.y)
        # A model caches the attribute ids of the words that it has seen, so each run uses a copy.
        models = [copy.deepcopy(crf) for _ in range(3)]
        unused_models = iter(models)
        peer_seconds, expected = time_best_run(
            lambda: peer.predict(list(map(extract_features, rows)))
        )
        chaincrf_seconds, actual = time_best_run(lambda: next(unused_models).predict(rows))
        scores = (
            chaincrf.metrics.flat_accuracy_score(self.y, predicted)
            for predicted in (expected, actual)
        )
        return peer_seconds, chaincrf_seconds, "accuracy {:.2%}, ours {:.2%}".format(*scores)

    def compare_dense(self) -> Comparison:
        """Uses synthetic embeddings: a random vector for each word, plus one for each tag."""
        rows, y = self.rows[:DENSE_SEQUENCE_COUNT], self.y[:DENSE_SEQUENCE_COUNT]
        rng = np.random.default_rng(0)
        vectors = {name: rng.normal(scale=0.1, size=300) for name in flatten(flatten(rows))}
        arrays = [
            np.array([vectors[word] + vectors[tag] for word, tag in sequence]) for sequence in rows
        ]
        names = list(map(str, range(300)))
        dicts = [[dict(zip(names, row, strict=True)) for row in array.tolist()] for array in arrays]
        # By default the peer drops each feature whose attribute values have a negative sum.
        extra_settings: dict[str, Any] = {"min_freq": -1e9}
        peer_seconds, chaincrf_seconds, summary = compare_fit_times(
            self.thread_count, dicts, arrays, y, **extra_settings
        )
        crf = chaincrf.CRF(**SETTINGS, **extra_settings, n_jobs=self.thread_count)
        dict_seconds, _ = time_best_run(lambda: crf.fit(dicts, y))
        return peer_seconds, chaincrf_seconds, f"{summary}; from the dicts {dict_seconds:.3g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--rows", nargs="+", choices=TARGET_SPEEDUPS, default=list(TARGET_SPEEDUPS))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    benchmarks = Benchmarks(arguments.corpus, arguments.threads)
    print("| Work | Peer, s | chaincrf, s | Ratio | Target | Check |\n|---|--:|--:|--:|--:|---|")
    for row in arguments.rows:
        peer_seconds, chaincrf_seconds, summary = getattr(benchmarks, f"compare_{row}")()
        ratios = f"{peer_seconds / chaincrf_seconds:.1f} | {TARGET_SPEEDUPS[row]}"
        times = f"{peer_seconds:.3g} | {chaincrf_seconds:.3g}"
        print(f"| {row} | {times} | {ratios} | {summary} |", flush=True)


if __name__ == "__main__":
    main()
