#!/usr/bin/env python3
"""Measure compiling, memory-limited training, checkpoints and MPI, and print a Markdown table.

    cargo build --release --features mpi
    python3 scripts/scale.py --rows compile start --scratch /big/disk

It needs Linux, an idle machine with two cores, MPICH for the rows `ranks` and `costs`, and 11 GB
of disk for the row `large`. The corpus is generated: copies of 500,000 tokens with 22 labels, in
which 3% of the words are new in each copy. It is expanded by the window template, and
except in the row `compile`, --min-count 2 drops the new words, so every size has the same
weights. Memory is the peak of RssAnon, read every 10 ms.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEMPLATE = ROOT / "datasets" / "templates" / "window.txt"
TOKENS_PER_COPY = 500_000
LABEL_COUNT, TAG_COUNT, WORD_COUNT = 22, 44, 30_000
MPIRUN = ["mpirun.mpich", "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
# The default checkpoint interval is the larger of `CHECKPOINT_INTERVAL_SECONDS` and
# `CHECKPOINT_COST_MULTIPLE` times the time to write a checkpoint.
CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_COST_MULTIPLE = 30, 50

# Each row has a description, the measured result and the target.
TableRows = Iterator[tuple[str, str, str]]


@dataclass
class Measurement:
    seconds: float
    peak_mib: float


@dataclass
class TrainingMeasurement(Measurement):
    weight_count: int
    objective: float
    # The time of one pass over the corpus, including the optimiser's update.
    pass_seconds: float
    # The time before the first iteration starts.
    startup_seconds: float


def read_anonymous_rss_kib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def run_command(*command: object) -> Measurement:
    start_time, peak_kib, arguments = time.perf_counter(), 0, [str(word) for word in command]
    environment = os.environ | {"UCX_TLS": "self,sm"}
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            peak_kib = max(peak_kib, read_anonymous_rss_kib(process.pid))
            time.sleep(0.01)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(arguments)} exited with status {process.returncode}")
    return Measurement(time.perf_counter() - start_time, peak_kib / 1024)


@dataclass
class Workspace:
    chaincrf: Path
    directory: Path
    sample_path: Path | None

    @cached_property
    def base_lines(self) -> list[str]:
        """The lines of one copy of the corpus. `@` is a placeholder for the copy's index."""
        rng = random.Random(1)
        zipf_weights = list(accumulate(1 / rank for rank in range(1, WORD_COUNT + 1)))
        lines, label = [], 0
        for token_index, word in enumerate(
            rng.choices(range(WORD_COUNT), cum_weights=zipf_weights, k=TOKENS_PER_COPY)
        ):
            tag = (word + (rng.random() < 0.1)) % TAG_COUNT
            label = (tag // 2 + label % 2 + (rng.random() < 0.05)) % LABEL_COUNT
            name = f"n{token_index}-@" if rng.random() < 0.03 else f"w{word}"
            separator = "\n" if rng.random() < 1 / 24 or token_index + 1 == TOKENS_PER_COPY else ""
            lines.append(f"{name} T{tag} L{label}\n{separator}")
        return lines

    def prepare_text(self, token_count: int) -> Path:
        path = self.directory / f"{token_count}.txt"
        if not path.exists():
            base_text = "".join(self.base_lines[:token_count]).encode()
            with path.open("wb") as file:
                for copy_index in range(max(1, token_count // TOKENS_PER_COPY)):
                    file.write(base_text.replace(b"@", b"%d" % copy_index))
        return path

    def prepare_texts(self, token_count: int) -> Iterator[tuple[str, Path, int]]:
        """Yields `(description, path, actual_token_count)` for each source of text."""
        yield "generated text", self.prepare_text(token_count), token_count
        if self.sample_path:
            base_text = self.sample_path.read_bytes().rstrip() + b"\n\n"
            base_token_count = sum(bool(line.strip()) for line in base_text.splitlines())
            copy_count, path = -(-token_count // base_token_count), self.directory / "copies.txt"
            path.write_bytes(base_text * copy_count)
            yield "copies of `--text`", path, base_token_count * copy_count

    def compile_corpus(self, token_count: int) -> tuple[Path, Measurement]:
        path = self.directory / f"{token_count}.bin"
        flags = ["-t", TEMPLATE, "--min-count", 2, "--memory", "1G", "--threads", 2, "-q"]
        return path, run_command(
            self.chaincrf, "compile", self.prepare_text(token_count), "-o", path, *flags
        )

    def prepare_corpus(self, token_count: int) -> Path:
        path = self.directory / f"{token_count}.bin"
        return path if path.exists() else self.compile_corpus(token_count)[0]

    def run_training(
        self,
        data_path: Path,
        *flags: object,
        algorithm: str = "lbfgs",
        features: str = "seen",
        max_iterations: int = 4,
        thread_count: int = 2,
        rank_count: int = 0,
    ) -> TrainingMeasurement:
        log_path = self.directory / "log"
        measurement = run_command(
            *([*MPIRUN, "-n", rank_count] if rank_count else []),
            *[self.chaincrf, "train", data_path, "-o", self.directory / "model"],
            *["--log-json", log_path, "-q"],
            *["--backend", "cpu", "--memory", "1G", "--threads", thread_count, "--tolerance", 0],
            *["--algorithm", algorithm, "--features", features, "--max-iterations", max_iterations],
            *flags,
            *(["--mpi"] if rank_count else []),
        )
        start_event, first_event, *_, last_event, done_event = [
            json.loads(line) for line in log_path.read_text().splitlines()
        ]
        pass_seconds = (last_event["seconds"] - first_event["seconds"]) / (
            last_event["evaluations"] - first_event["evaluations"]
        )
        # L-BFGS makes one pass before its first iteration, which counts as startup time.
        startup_seconds = first_event["seconds"] - pass_seconds * max(
            1, first_event["evaluations"] - 1
        )
        statistics = (start_event["weights"], done_event["objective"])
        return TrainingMeasurement(
            measurement.seconds, measurement.peak_mib, *statistics, pass_seconds, startup_seconds
        )


def measure_large_corpus(workspace: Workspace) -> TableRows:
    baseline = workspace.run_training(workspace.prepare_corpus(5_000_000))
    path, compiled = workspace.compile_corpus(50_000_000)
    trained = workspace.run_training(path, max_iterations=3)
    description = f"50M tokens under `--memory 1G` ({path.stat().st_size / 1e9:.1f} GB)"
    path.unlink()
    result = f"{compiled.peak_mib:.0f} MiB, {compiled.seconds:.1f} s"
    yield f"{description}: compile", result, "1,024 MiB"
    result = f"{trained.peak_mib:.0f} MiB"
    yield f"Train its {trained.weight_count:,} weights", result, "1,024 MiB"
    ratio = trained.pass_seconds / 10 / baseline.pass_seconds
    result = f"{ratio:.2f}× ({trained.pass_seconds:.2f} s and {baseline.pass_seconds:.2f} s a pass)"
    yield "Its time per token, against 5M tokens", result, "1.3×"


def measure_compile_throughput(workspace: Workspace) -> TableRows:
    for name, path, token_count in workspace.prepare_texts(10_000_000):
        output, seconds = workspace.directory / "compiled.bin", []
        for _ in range(3):
            flags = ["-o", output, "-t", TEMPLATE, "--threads", 2, "-q"]
            seconds.append(run_command(workspace.chaincrf, "compile", path, *flags).seconds)
            output.unlink()
        result = f"{token_count / min(seconds) / 1e6:.1f}M tokens/s"
        yield f"`compile`, 10M tokens of {name}, best of 3", result, "3M tokens/s"


def measure_startup(workspace: Workspace) -> TableRows:
    for algorithm in ("lbfgs", "auto"):
        trained = workspace.run_training(
            workspace.prepare_corpus(10_000_000), algorithm=algorithm, max_iterations=3
        )
        pass_count = trained.startup_seconds / trained.pass_seconds
        result = f"{pass_count:.1f} passes' time ({trained.startup_seconds:.2f} s)"
        yield f"Start of the first iteration, 10M tokens, `{algorithm}`", result, "2"


def measure_tagging_memory(workspace: Workspace) -> TableRows:
    workspace.run_training(workspace.prepare_corpus(1_000_000), max_iterations=2)
    for command in ("tag", "eval"):
        model_path = workspace.directory / "model"
        arguments = [workspace.chaincrf, command, "-m", model_path, "--threads", 2]
        peaks = [
            run_command(*arguments, workspace.prepare_text(token_count)).peak_mib
            for token_count in (1_000_000, 10_000_000)
        ]
        yield (
            f"`{command}` on 1M and 10M tokens",
            "{:.0f} and {:.0f} MiB".format(*peaks),
            "the same",
        )


def measure_mpi_scaling(workspace: Workspace) -> TableRows:
    """Also measures two threads, which need no MPI communication, as a baseline for scaling."""
    corpus, configurations = workspace.directory / "shared.bin", [(1, 1), (2, 1), (1, 2)]
    for name, path, _ in workspace.prepare_texts(2_000_000):
        flags = ["-o", corpus, "-t", TEMPLATE, "--min-count", 2, "-q"]
        run_command(workspace.chaincrf, "compile", path, *flags)
        repetitions = [
            [
                workspace.run_training(
                    corpus, max_iterations=6, rank_count=rank_count, thread_count=thread_count
                )
                for rank_count, thread_count in configurations
            ]
            for _ in range(3)
        ]
        one_rank_seconds, two_rank_seconds, two_thread_seconds = (
            min(training.pass_seconds for training in runs)
            for runs in zip(*repetitions, strict=True)
        )
        relative_difference = abs(repetitions[0][1].objective / repetitions[0][0].objective - 1)
        rank_speedup = one_rank_seconds / two_rank_seconds
        thread_speedup = one_rank_seconds / two_thread_seconds
        result = f"{rank_speedup:.2f}× one rank (2 threads: {thread_speedup:.2f}×)"
        description = f"2 ranks of 1 thread, 2M tokens of {name}, best of 3"
        yield description, f"{result}; the objectives differ by {relative_difference:.0e}", "1.7×"


def measure_checkpoint_overhead(workspace: Workspace) -> TableRows:
    corpus, path = workspace.prepare_corpus(1_000_000), workspace.directory / "checkpoint"
    path.unlink(missing_ok=True)
    baseline = workspace.run_training(corpus, max_iterations=11)
    checkpointed = workspace.run_training(
        corpus, "--checkpoint", path, "--checkpoint-every", 1, max_iterations=11
    )
    write_seconds = (checkpointed.seconds - baseline.seconds) / 11
    overhead = write_seconds / (
        write_seconds + max(CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_COST_MULTIPLE * write_seconds)
    )
    result = f"{write_seconds:.2f} s each, so {overhead:.1%} of a run at the default interval"
    yield f"Checkpoints of {path.stat().st_size / 1e6:.0f} MB", result, "3%"


def measure_unit_costs(workspace: Workspace) -> TableRows:
    """Solves `pass_seconds = token_seconds * token_count + weight_seconds * weight_count`.

    The two equations come from a corpus with many tokens and from one with many weights.
    """
    large_token_count, small_token_count = 5_000_000, 50_000
    many_tokens = workspace.run_training(
        workspace.prepare_corpus(large_token_count), thread_count=1, rank_count=1
    )
    many_weights, distributed = (
        workspace.run_training(
            workspace.prepare_text(small_token_count),
            "-t",
            TEMPLATE,
            features="all",
            max_iterations=15,
            thread_count=1,
            rank_count=count,
        )
        for count in (1, 2)
    )
    determinant = (
        large_token_count * many_weights.weight_count - small_token_count * many_tokens.weight_count
    )
    token_seconds = (
        many_tokens.pass_seconds * many_weights.weight_count
        - many_weights.pass_seconds * many_tokens.weight_count
    ) / determinant
    weight_seconds = (
        many_weights.pass_seconds * large_token_count - many_tokens.pass_seconds * small_token_count
    ) / determinant
    exchange_seconds = (
        distributed.pass_seconds - many_weights.pass_seconds + token_seconds * small_token_count / 2
    ) / many_weights.weight_count
    yield "A pass on one thread, for each token", f"{token_seconds * 1e9:.0f} ns", ""
    yield "For each weight", f"{weight_seconds * 1e9:.1f} ns", ""
    yield (
        "More for each weight, with 2 ranks on one machine",
        f"{exchange_seconds * 1e9:.1f} ns",
        "",
    )


ROWS: dict[str, Callable[[Workspace], TableRows]] = {
    "compile": measure_compile_throughput,
    "start": measure_startup,
    "tag": measure_tagging_memory,
    "ranks": measure_mpi_scaling,
    "checkpoint": measure_checkpoint_overhead,
    "costs": measure_unit_costs,
    "large": measure_large_corpus,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    release_binary = ROOT / "target" / "release" / "chaincrf"
    add_argument(
        "--chaincrf",
        type=Path,
        default=release_binary,
        metavar="FILE",
        help="default: the release build",
    )
    add_argument(
        "--scratch", type=Path, default=ROOT / "target", metavar="DIR", help="default: target"
    )
    add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="an additional corpus of words, tags and labels, for the rows compile and ranks",
    )
    options = parser.parse_args()
    if not options.chaincrf.is_file():
        parser.error(f"{options.chaincrf} is missing; run cargo build --release --features mpi")
    print("| Work | Measured | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
        workspace = Workspace(options.chaincrf.resolve(), Path(directory), options.text)
        for row in options.rows:
            start_time = time.perf_counter()
            for line in ROWS[row](workspace):
                print("|", " | ".join(line), "|", flush=True)
            print(f"{row} took {time.perf_counter() - start_time:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
