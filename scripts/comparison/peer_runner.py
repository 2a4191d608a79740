"""Measures the peers on each benchmark row, stopping each peer as soon as its rank is known."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .measurement import (
    EngineError,
    Measurement,
    Runs,
    StopReason,
    compute_target_objective,
    measure_best_of,
    run_command,
)
from .peers import CRFPP, CRFSUITE, WAPITI, Crfsuite, Peer, PeerLogMonitor, get_supporting_peers
from .workloads import Row, Workload
from .workspace import Workspace

# A peer is stopped early if it has run for `MIN_TIME_FRACTION` of the fastest peer's time, and has
# taken over `MAX_SLOWDOWN` times as long as any earlier peer to reach its current objective.
MIN_TIME_FRACTION = 1 / 3
MAX_SLOWDOWN = 1.5

# Measures a peer on a workload, given the runs of the earlier peers.
MeasureFunction = Callable[[Peer, Workload, Runs], Measurement]


def get_stop_reason(
    earlier_runs: Runs, time_limit_seconds: float, current_run: Measurement
) -> StopReason | None:
    """Returns the reason to stop `current_run` after its latest iteration, or None to continue."""
    elapsed_seconds = current_run.curve[-1][0]
    if earlier_runs := {name: run for name, run in earlier_runs.items() if run.curve}:

        def get_best_seconds_to(objective: float) -> float:
            return min(
                filter(None, (run.get_seconds_to(objective) for run in earlier_runs.values()))
            )

        target = compute_target_objective(earlier_runs)
        if current_run.min_objective <= target:
            # If no earlier run has converged, continue, because that lowers the target.
            if any(run.stop_reason is None for run in earlier_runs.values()):
                return "target"
        else:
            seconds_to_target = get_best_seconds_to(target)
            seconds_to_current = get_best_seconds_to(current_run.min_objective)
            if elapsed_seconds > seconds_to_target or (
                elapsed_seconds > MIN_TIME_FRACTION * seconds_to_target
                and elapsed_seconds > MAX_SLOWDOWN * seconds_to_current
            ):
                return "behind"
    return "limit" if elapsed_seconds > time_limit_seconds else None


@dataclass(frozen=True)
class PeerRunner:
    workspace: Workspace
    # The limit on the total time of a peer's iterations.
    time_limit_seconds: float = 600.0

    def measure_training(self, peer: Peer, workload: Workload, earlier_runs: Runs) -> Measurement:
        model_path = self.workspace.get_model_path(workload, peer.name)
        data_path = self.workspace.prepare_training_data(workload)
        command = peer.build_train_command(workload, data_path, model_path, self.time_limit_seconds)
        limits_itself = peer is CRFSUITE and Crfsuite.enforces_time_limit(workload)
        # A peer that enforces the limit itself is killed only if it overruns by a wide margin.
        kill_seconds = self.time_limit_seconds
        if limits_itself:
            kill_seconds = 1.25 * self.time_limit_seconds + 2
        if workload.peer_max_iterations:
            kill_seconds = float("inf")

        def run_once() -> Measurement:
            check_stop = partial(get_stop_reason, earlier_runs, kill_seconds)
            monitor = PeerLogMonitor(peer, check_stop, max(self.time_limit_seconds, 60))
            result = run_command(command, monitor=monitor)
            if result.stop_reason:
                model_path.unlink(missing_ok=True)
            # crf_learn exits with status 0 even when it fails.
            elif not result.curve or not model_path.exists():
                raise EngineError(f"{peer.name} trained no model:\n{monitor.recent_output}")
            elif monitor.reached_max_iterations and limits_itself:
                result.stop_reason = "limit"
            return result

        result = measure_best_of(
            self.workspace.repeat_count,
            run_once,
            key=lambda run: run.iteration_seconds if run.curve else 0,
        )
        result.engine = peer.version
        if model_path.exists():
            tag_command = peer.build_tag_command(workload.template, model_path)
            self.workspace.record_scores(result, tag_command, workload)
        return result

    def prepare_model(self, peer: Peer, workload: Workload) -> Path:
        """Returns the model of an earlier row, or trains one of the same size in two iterations."""
        model_path = self.workspace.get_model_path(workload, peer.name)
        if not model_path.exists():
            data_path = self.workspace.prepare_training_data(workload)
            short_workload, monitor = replace(workload, peer_max_iterations=2), PeerLogMonitor(peer)
            command = peer.build_train_command(short_workload, data_path, model_path, 0)
            run_command(command, monitor=monitor)
            if not model_path.exists():
                raise EngineError(f"{peer.name} trained no model:\n{monitor.recent_output}")
        return model_path

    def measure_tagging(self, peer: Peer, workload: Workload, earlier_runs: Runs) -> Measurement:
        input_path = self.workspace.prepare_tagging_input(workload)
        model_path = self.prepare_model(peer, workload)
        command = [*peer.build_tag_command(workload.template, model_path), input_path]
        timeout_seconds = min(
            (run.seconds for run in earlier_runs.values() if not run.stop_reason), default=None
        )

        def run_once() -> Measurement:
            result = peer.measure_command(command, self.workspace.tagged_path, timeout_seconds)
            if not result.stop_reason:
                self.workspace.check_tagged_token_count(input_path)
            return result

        # The key ranks every completed run before any stopped run.
        return measure_best_of(
            self.workspace.repeat_count,
            run_once,
            key=lambda run: run.seconds + 1e9 * bool(run.stop_reason),
        )

    def measure_with_defaults(
        self, peer: Peer, workload: Workload, earlier_runs: Runs
    ) -> Measurement:
        model_path = self.workspace.scratch_directory / f"small.{peer.name}"
        data_path = self.workspace.prepare_training_data(workload)
        command = peer.build_default_train_command(workload.template, data_path, model_path)
        result = measure_best_of(
            self.workspace.repeat_count, lambda: peer.measure_command(command, None, None)
        )
        tag_command = peer.build_tag_command(workload.template, model_path)
        self.workspace.record_scores(result, tag_command, workload)
        return result

    def measure_row(self, row: Row, run_cache: dict[str, Runs]) -> Runs:
        """Returns the peers' runs for `row`. Runs missing from `run_cache` are added to it."""
        # By row kind: the cache key prefix (stored in result files), the function and the peers.
        jobs: dict[str, tuple[str, MeasureFunction, list[Peer]]] = {
            "objective": ("train", self.measure_training, get_supporting_peers(row.workload)),
            "epoch": ("train", self.measure_training, get_supporting_peers(row.workload)),
            "tag": ("tag", self.measure_tagging, [CRFPP, WAPITI]),
            "viterbi": ("tag", self.measure_tagging, [CRFSUITE]),
            "small": ("small", self.measure_with_defaults, [CRFSUITE, CRFPP, WAPITI]),
        }
        if row.kind not in jobs:
            return {}
        key_prefix, measure, peers = jobs[row.kind]
        cache_key = f"{key_prefix} {self.workspace.compute_cache_key(row.workload)}"
        runs = run_cache.setdefault(cache_key, {})
        for peer in peers:
            if peer.name not in runs:
                try:
                    runs[peer.name] = measure(peer, row.workload, runs)
                except EngineError as error:
                    print(f"{row.name}: {error}", file=sys.stderr)
                    runs[peer.name] = Measurement(stop_reason="failed")
        if all(run.stop_reason in ("failed", "unready") for run in runs.values()):
            raise EngineError("every peer failed, or timed out before its first iteration")
        return runs
