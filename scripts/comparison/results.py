"""The results of the benchmark rows, their speed-ups, and the performance targets."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from .measurement import Measurement, Runs, compute_target_objective
from .workloads import Row
from .workspace import CorpusSize


@dataclass(frozen=True)
class Result:
    row: Row
    # The number of tokens that were trained on or tagged, and the model's label count.
    size: CorpusSize
    peer_runs: Runs
    chaincrf_run: Measurement

    def get_seconds(self, run: Measurement) -> float | None:
        """Returns the time that `row.kind` compares, or None if `run` did not complete."""
        match self.row.kind:
            case "objective":
                return run.get_seconds_to(compute_target_objective(self.peer_runs))
            case "epoch":
                return run.curve[-1][0] / len(run.curve)
            case "scaling":
                return run.iteration_seconds
        return None if run.stop_reason else run.seconds

    @property
    def fastest_peer(self) -> str:
        return min(
            self.peer_runs, key=lambda name: self.get_seconds(self.peer_runs[name]) or math.inf
        )

    @property
    def speedup(self) -> float:
        """The fastest peer's time divided by chaincrf's, or 0 if chaincrf did not complete."""
        peer_seconds = self.get_seconds(self.peer_runs[self.fastest_peer])
        chaincrf_seconds = self.get_seconds(self.chaincrf_run)
        return peer_seconds / chaincrf_seconds if peer_seconds and chaincrf_seconds else 0.0

    @property
    def fastest_peer_iteration(self) -> tuple[float, str]:
        return min(
            (run.iteration_seconds, name) for name, run in self.peer_runs.items() if run.curve
        )

    @property
    def iteration_speedup(self) -> float:
        return self.fastest_peer_iteration[0] / self.chaincrf_run.iteration_seconds

    @property
    def min_peer_peak_bytes(self) -> int:
        """The lowest peak memory among the peers that completed an iteration or the whole run."""
        return min(
            run.peak_bytes for run in self.peer_runs.values() if run.curve or not run.stop_reason
        )


@dataclass(frozen=True)
class Target:
    title: str
    threshold: float
    # The measured value of each row, by row name.
    row_values: dict[str, float]
    # Whether `threshold` applies to the geometric mean, rather than to the worst value.
    use_geometric_mean: bool = False
    is_upper_bound: bool = False

    @property
    def worst_row(self) -> str:
        return (max if self.is_upper_bound else min)(
            self.row_values, key=self.row_values.__getitem__
        )

    @property
    def value(self) -> float:
        worst = self.row_values[self.worst_row]
        return (
            geometric_mean(self.row_values.values()) if self.use_geometric_mean and worst else worst
        )

    @property
    def is_met(self) -> bool:
        return self.value <= self.threshold if self.is_upper_bound else self.value >= self.threshold


def filter_by_prefix(results: list[Result], *prefixes: str) -> list[Result]:
    return [result for result in results if result.row.name.partition("/")[0] in prefixes]


def build_targets(results: list[Result]) -> list[Target]:
    def get_speedups(selected: list[Result]) -> dict[str, float]:
        return {result.row.name: result.speedup for result in selected}

    def get_time_ratios(name: str) -> dict[str, float]:
        return {
            result.row.name: 1 / result.speedup for result in results if result.row.name == name
        }

    auto_results = filter_by_prefix(results, "auto")
    large_corpus_speedups = get_speedups(
        [result for result in auto_results if result.size.token_count >= 100_000]
    )
    many_label_speedups = get_speedups(
        [result for result in auto_results if result.size.label_count >= 300]
    )
    iteration_speedups = {
        result.row.name: result.iteration_speedup
        for result in filter_by_prefix(results, "lbfgs")
        if result.row.thread_count == 2
    }
    viterbi_speedups = get_speedups(
        [
            result
            for result in filter_by_prefix(results, "viterbi")
            if result.size.label_count >= 300
        ]
    )
    high_memory_results = [
        result
        for result in filter_by_prefix(results, "auto", "tag")
        if result.min_peer_peak_bytes > 100e6
    ]
    memory_ratios = {
        result.row.name: result.chaincrf_run.peak_bytes / result.min_peer_peak_bytes
        for result in high_memory_results
    }
    return [
        Target(
            "Default training to equal objective",
            50,
            get_speedups(auto_results),
            use_geometric_mean=True,
        ),
        Target("The same, on 100,000 tokens or more", 20, large_corpus_speedups),
        Target("The same, with 300 labels or more", 80, many_label_speedups),
        Target("One `lbfgs` iteration", 18, iteration_speedups, use_geometric_mean=True),
        Target("Viterbi with 300 labels or more, one thread", 20, viterbi_speedups),
        Target(
            "Tagging, text to text, one thread",
            15,
            get_speedups(filter_by_prefix(results, "tag")),
            use_geometric_mean=True,
        ),
        Target(
            "Peak memory, where the leanest peer's is over 100 MB",
            0.5,
            memory_ratios,
            is_upper_bound=True,
        ),
        Target(
            "Training on 100 sequences, the whole command",
            1,
            get_speedups(filter_by_prefix(results, "small")),
        ),
        Target(
            "An `lbfgs` iteration, 16 threads against 1",
            10,
            get_speedups(filter_by_prefix(results, "scaling")),
        ),
        Target(
            "Time of 10-best, against the best path's",
            3,
            get_time_ratios("nbest/10"),
            is_upper_bound=True,
        ),
        Target(
            "Time of 100-best, against the best path's",
            20,
            get_time_ratios("nbest/100"),
            is_upper_bound=True,
        ),
        Target(
            "Time of `tune` over 12 points, in trainings",
            5,
            get_time_ratios("tune/conll"),
            is_upper_bound=True,
        ),
    ]
