"""Runs an engine in a subprocess, and measures its time and peak memory."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Command = list[str | Path]

# The target objective exceeds the peers' lowest objective by this fraction.
TARGET_TOLERANCE = 1e-4
# Runs shorter than this are noisy, so they are repeated.
SHORT_RUN_SECONDS = 5.0

# Why a run was stopped early. Result files store these values.
#   target   it reached the target objective
#   limit    it reached its time limit
#   behind   another peer was faster
#   unready  it timed out before its first iteration
#   failed   it raised an EngineError
StopReason = Literal["target", "limit", "behind", "unready", "failed"]


class EngineError(Exception):
    """An engine failed, or its output does not match the workload."""


@dataclass
class Measurement:
    # Wall time of the whole process, minus any overhead that is not counted for the engine.
    seconds: float = 0.0
    peak_bytes: int = 0
    # `[elapsed_seconds, objective]` at the end of each iteration.
    curve: list[list[float]] = field(default_factory=list)
    stop_reason: StopReason | None = None
    weight_count: int | None = None
    token_accuracy: float | None = None
    entity_f1: float | None = None
    # The peer's version, or chaincrf's device.
    engine: str = ""

    @property
    def min_objective(self) -> float:
        return min(objective for _, objective in self.curve)

    @property
    def iteration_seconds(self) -> float:
        """The mean iteration time, excluding the first iteration, which has a long line search."""
        first, last = self.curve[0][0], self.curve[-1][0]
        return (last - first) / (len(self.curve) - 1) if len(self.curve) > 1 else first

    def get_seconds_to(self, target: float) -> float | None:
        """Returns the elapsed time of the first iteration whose objective is at most `target`."""
        return next((seconds for seconds, objective in self.curve if objective <= target), None)


# The measurement of each engine, by engine name.
Runs = dict[str, Measurement]


def compute_target_objective(peer_runs: Runs) -> float:
    lowest = min(run.min_objective for run in peer_runs.values() if run.curve)
    return lowest * (1 + TARGET_TOLERANCE)


class OutputMonitor:
    """Receives a process's output lines, and can stop it. The base class keeps the last lines."""

    def __init__(
        self, timeout_seconds: float | None = None, timeout_reason: StopReason = "behind"
    ) -> None:
        """The process is killed after `timeout_seconds`, unless `timer` is cancelled."""
        self.result, self.pid = Measurement(), 0
        self.recent_lines: deque[str] = deque(maxlen=20)
        self.timer = threading.Timer(
            timeout_seconds or threading.TIMEOUT_MAX, self.stop_process, [timeout_reason]
        )

    def handle_line(self, line: str) -> None:
        self.recent_lines.append(line)

    def stop_process(
        self, reason: StopReason, stop_signal: signal.Signals = signal.SIGKILL
    ) -> None:
        if self.result.stop_reason is None:
            self.result.stop_reason = reason
            os.kill(self.pid, stop_signal)

    @property
    def recent_output(self) -> str:
        return "".join(self.recent_lines)


def run_command(
    command: Command, output_path: Path | None = None, monitor: OutputMonitor | None = None
) -> Measurement:
    """Measures `command`. `monitor` receives stderr, and stdout unless `output_path` is set."""
    monitor = monitor or OutputMonitor()
    read_descriptor, write_descriptor = os.pipe()
    with ExitStack() as stack:
        lines = stack.enter_context(os.fdopen(read_descriptor, errors="replace"))
        pipe = stack.enter_context(os.fdopen(write_descriptor, "wb"))
        stdout = stack.enter_context(output_path.open("wb")) if output_path else pipe
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=pipe)
        stack.callback(process.kill)
        pipe.close()
        monitor.pid = process.pid
        monitor.timer.start()
        try:
            for line in lines:
                monitor.handle_line(line)
        finally:
            monitor.timer.cancel()
        _, status, usage = os.wait4(process.pid, 0)
        monitor.result.seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0 and monitor.result.stop_reason is None:
        raise EngineError(
            f"{command[0]} exited with status {process.returncode}:\n{monitor.recent_output}"
        )
    monitor.result.peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return monitor.result


def capture_output(command: Command) -> str:
    monitor = OutputMonitor()
    run_command(command, monitor=monitor)
    return monitor.recent_output.strip()


def measure_best_of(
    repeat_count: int,
    measure: Callable[[], Measurement],
    key: Callable[[Measurement], float] = lambda run: run.seconds,
) -> Measurement:
    """Returns the run with the lowest `key`. Repeats only if the first run is short."""
    runs = [measure()]
    if runs[0].seconds < SHORT_RUN_SECONDS:
        runs += [measure() for _ in range(repeat_count - 1)]
    return min(runs, key=key)
