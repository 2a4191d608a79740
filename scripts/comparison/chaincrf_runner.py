"""Measures chaincrf on each benchmark row."""

import json
import math
import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .measurement import (
    SHORT_RUN_SECONDS,
    Command,
    EngineError,
    Measurement,
    OutputMonitor,
    Runs,
    compute_target_objective,
    measure_best_of,
    run_command,
)
from .peers import WAPITI
from .workloads import Row, Workload
from .workspace import Workspace

# A run that must save its model is interrupted only after both of these. By then the L-BFGS
# history is full, so the peak memory equals that of a complete run.
MIN_SECONDS_BEFORE_INTERRUPT, MIN_ITERATIONS_BEFORE_INTERRUPT = 20, 25
# The number of iterations needed to estimate the mean iteration time.
MIN_TIMED_ITERATIONS = 10


class JsonLogMonitor(OutputMonitor):
    """Parses the output of --log-json, and stops training after `target_objective` is reached."""

    def __init__(self, target_objective: float, needs_model: bool) -> None:
        super().__init__()
        self.target_objective, self.needs_model = target_objective, needs_model

    def handle_line(self, line: str) -> None:
        super().handle_line(line)
        event: dict[str, Any] = json.loads(line) if line.startswith("{") else {"event": ""}
        if event["event"] == "start":
            self.result.weight_count, self.result.engine = event["weights"], event["device"]
        elif event["event"] == "iteration":
            self.result.curve.append([event["seconds"], event["objective"]])
            iteration_count = len(self.result.curve)
            if self.result.min_objective > self.target_objective:
                return
            if not self.needs_model and iteration_count >= MIN_TIMED_ITERATIONS:
                self.stop_process("target")
            elif (
                event["seconds"] > MIN_SECONDS_BEFORE_INTERRUPT
                and iteration_count >= MIN_ITERATIONS_BEFORE_INTERRUPT
            ):
                self.stop_process("target", signal.SIGINT)


@dataclass(frozen=True)
class ChaincrfRunner:
    workspace: Workspace
    executable: Path
    backend: str

    def run_training(
        self, row: Row, target_objective: float = -math.inf, model_path: Path | None = None
    ) -> Measurement:
        workload = row.workload
        flags = {
            "template": workload.template,
            "algorithm": row.algorithm,
            "l1": workload.l1 or None,
            "l2": workload.l2 or None,
            "features": workload.features,
            "transitions": "all",
            "boundaries": "off",
            "gap": 2e-5 if row.algorithm == "auto" else None,
            "max-iterations": row.max_iterations,
            "backend": self.backend,
            "threads": row.thread_count,
            "log-json": "-",
            "output": model_path or self.workspace.scratch_directory / "unused.model",
        }
        data_path = self.workspace.prepare_training_data(workload)
        command: Command = [self.executable, "train", "--quiet", data_path]
        command += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        monitor = JsonLogMonitor(target_objective, needs_model=model_path is not None)
        return run_command(command, monitor=monitor)

    def build_tag_command(self, model_path: Path, thread_count: int = 1) -> Command:
        flags = [f"--backend={self.backend}", f"--threads={thread_count}"]
        return [self.executable, "tag", "-m", model_path, *flags]

    def prepare_model(self, workload: Workload) -> Path:
        """Returns the model of an earlier row, or trains one for `MIN_TIMED_ITERATIONS`."""
        model_path = self.workspace.get_model_path(workload, "auto")
        if not model_path.exists():
            row = Row("", workload, max_iterations=MIN_TIMED_ITERATIONS)
            self.run_training(row, model_path=model_path)
        return model_path

    def measure_command(self, command: Command, output_path: Path | None = None) -> Measurement:
        repeat_count = self.workspace.repeat_count
        return measure_best_of(repeat_count, lambda: run_command(command, output_path))

    def measure_training(self, row: Row, peer_runs: Runs) -> Measurement:
        target = compute_target_objective(peer_runs) if row.kind == "objective" else -math.inf
        # lbfgs converges to the same optimum as auto, so its model is not saved or scored.
        model_path = None
        if row.algorithm != "lbfgs":
            model_path = self.workspace.get_model_path(row.workload, row.algorithm)
            # An interrupted run would save its model beside an existing one.
            model_path.unlink(missing_ok=True)

        def get_seconds(run: Measurement) -> float:
            return run.get_seconds_to(target) or run.curve[-1][0]

        result = self.run_training(row, target, model_path)
        for name, peer_run in peer_runs.items():
            # Wapiti also counts the edge weights of a sequence's first token, which are never used.
            may_differ = name == WAPITI.name and row.workload.has_edges
            if peer_run.curve and peer_run.weight_count != result.weight_count and not may_differ:
                raise EngineError(
                    f"chaincrf has {result.weight_count} weights, "
                    f"but {name} has {peer_run.weight_count}"
                )
        is_short = get_seconds(result) < SHORT_RUN_SECONDS
        for _ in range(self.workspace.repeat_count - 1 if is_short else 0):
            rerun = self.run_training(row, target)
            if get_seconds(rerun) < get_seconds(result):
                # Training is deterministic, but `rerun` may stop earlier than the first run.
                result.curve = rerun.curve + result.curve[len(rerun.curve) :]
        if model_path:
            self.workspace.record_scores(result, self.build_tag_command(model_path), row.workload)
        return result

    def measure_tagging(self, row: Row) -> Measurement:
        input_path = self.workspace.prepare_tagging_input(row.workload)
        command = [*self.build_tag_command(self.prepare_model(row.workload)), input_path]
        result = self.measure_command(command, self.workspace.tagged_path)
        self.workspace.check_tagged_token_count(input_path)
        return result

    def measure_with_defaults(
        self, subcommand: str, workload: Workload, *flags: str
    ) -> Measurement:
        model_path = self.workspace.scratch_directory / "default.model"
        data_path = self.workspace.prepare_training_data(workload)
        arguments: Command = [data_path, "-t", workload.template, "-o", model_path, *flags]
        result = self.measure_command([self.executable, subcommand, *arguments])
        self.workspace.record_scores(result, self.build_tag_command(model_path), workload)
        return result

    def measure_nbest(self, row: Row) -> Measurement:
        test_path = self.workspace.prepare_split(row.workload.corpus, "test")
        input_path = self.workspace.prepare_copies(test_path, 5)
        flags = ["--labels-only", *([f"--nbest={row.path_count}"] if row.path_count > 1 else [])]
        command = [*self.build_tag_command(self.prepare_model(row.workload)), *flags, input_path]
        return self.measure_command(command, Path(os.devnull))

    def measure_row(self, row: Row, peer_runs: Runs) -> tuple[Measurement, Runs]:
        """Returns chaincrf's run and its baselines: `peer_runs`, or a simpler chaincrf run."""
        match row.kind:
            case "objective" | "epoch":
                return self.measure_training(row, peer_runs), peer_runs
            case "tag" | "viterbi":
                return self.measure_tagging(row), peer_runs
            case "small":
                return self.measure_with_defaults("train", row.workload), peer_runs
            case "nbest":
                result = self.measure_nbest(row)
                return result, {"the best path": self.measure_nbest(replace(row, path_count=1))}
            case "tune":
                threads_flag = f"--threads={row.thread_count}"
                baseline = self.measure_with_defaults("train", row.workload, threads_flag)
                result = self.measure_with_defaults("tune", row.workload, threads_flag)
                return result, {"one training": baseline}
            case "scaling":
                result = self.run_training(row)
                return result, {"one thread": self.run_training(replace(row, thread_count=1))}
