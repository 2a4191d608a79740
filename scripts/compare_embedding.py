"""Times the interfaces for other programs beside their peers, on one thread.

Install chaincrf and the peers of the rows that you select: fastaddress (addresses), torch and
pytorch-crf (lattice), libwapiti and a JDK (grobid). The rows `c` and `grobid` need
`cargo build --release -p chaincrf-c -p chaincrf-grobid --lib --examples`.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import chaincrf
from comparison.column_text import read_sequences
from comparison.jvm import compile_driver, start_jvm
from comparison.measurement import EngineError, capture_output, run_command
from comparison.workspace import RELEASE_BINARY, ROOT, Workspace

ROW_NAMES = ["startup", "addresses", "lattice", "grobid", "c"]
# `ru_maxrss` would include the memory of this process, which the child inherits until `exec`.
PRINT_PEAK_KIB = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


@dataclass
class Comparison:
    work: str
    baseline_name: str
    baseline_seconds: float
    seconds: float
    check: str


def time_call(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def time_best_call(function: Callable[[], object], repeat_count: int = 15) -> float:
    return min(time_call(function) for _ in range(repeat_count))


def time_each_input(function: Callable[[str], object], inputs: list[str]) -> float:
    """Returns the mean CPU seconds of a call, in one pass over `inputs`."""
    return time_call(partial(all, map(function, inputs))) / len(inputs)


def measure_process(script: str) -> tuple[float, float, float]:
    """Returns the wall seconds, the CPU seconds and the peak megabytes of a Python process."""
    usage_before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", f"{script}\n{PRINT_PEAK_KIB}"])
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(usage_before[:2])
    return wall_seconds, cpu_seconds, int(output) * 1024 / 1e6


@dataclass
class Benchmarks:
    """Has a `compare_ROW` method for each of `ROW_NAMES`."""

    workspace: Workspace
    library_directory: Path
    grobid_inputs: list[list[Path]]

    def read_addresses(self, split: str) -> tuple[list[str], list[list[str]]]:
        sequences = list(read_sequences(self.workspace.prepare_split("usaddress", split)))
        texts = [" ".join(row[0] for row in rows) for rows in sequences]
        return texts, [[row[-1] for row in rows] for rows in sequences]

    @cached_property
    def addresses(self) -> list[str]:
        return list(dict.fromkeys(self.read_addresses("train")[0] + self.read_addresses("test")[0]))

    @cached_property
    def model_path(self) -> Path:
        """A model of the addresses, with the default template and penalties."""
        path = self.workspace.scratch_directory / "addresses.model"
        data_path = self.workspace.prepare_split("usaddress", "train")
        command = [sys.executable, "-m", "chaincrf", "train", "--tokenizer", "blanks"]
        run_command([*command, data_path, "-o", path])
        return path

    def compare_startup(self) -> Iterator[Comparison]:
        call = f"chaincrf.Tagger({str(self.model_path)!r}).tag({self.addresses[0]!r})"
        (_, empty_seconds, empty_megabytes), (wall_seconds, cpu_seconds, megabytes) = (
            map(min, zip(*(measure_process(script) for _ in range(15)), strict=True))
            for script in ("", f"import chaincrf; {call}")
        )
        check = (
            f"wall {wall_seconds * 1e3:.0f} ms; {megabytes:.1f} MB against {empty_megabytes:.1f}"
        )
        yield Comparison("A new process", "An empty script", empty_seconds, cpu_seconds, check)

    def compare_addresses(self) -> Iterator[Comparison]:
        import fastaddress

        tagger, addresses = chaincrf.Tagger(self.model_path), self.addresses
        texts, gold_paths = self.read_addresses("test")
        peer_paths = [[label for _, label in fastaddress.parse(text)] for text in texts]
        peer_count, count = (
            sum(path == gold for path, gold in zip(paths, gold_paths, strict=True))
            for paths in (peer_paths, list(map(tagger.tag, texts)))
        )
        check = f"{count} of {len(texts)} test addresses right against {peer_count}"
        # A tagger caches the tokens that it has seen, so a new one is slower.
        passes = [
            [
                time_each_input(function, addresses)
                for function in (
                    fastaddress.parse,
                    tagger.tag,
                    chaincrf.Tagger(self.model_path).tag,
                )
            ]
            for _ in range(15)
        ]
        peer_seconds, warm_seconds, cold_seconds = map(min, zip(*passes, strict=True))
        for work, seconds in [("seen before", warm_seconds), ("a new tagger", cold_seconds)]:
            yield Comparison(f"An address, {work}", "fastaddress", peer_seconds, seconds, check)

    def compare_lattice(self) -> Iterator[Comparison]:
        import torch
        import torchcrf

        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        peer, scores = torchcrf.CRF(20, batch_first=True), torch.randn(32, 128, 20)
        parameters = (peer.transitions, peer.start_transitions, peer.end_transitions)
        lattice = chaincrf.Lattice(*(parameter.detach().numpy() for parameter in parameters))
        decoders = [partial(peer.decode, scores), partial(lattice.viterbi, scores.numpy())]
        if decoders[0]() != decoders[1]():
            raise EngineError("Lattice.viterbi and pytorch-crf return different paths")
        peer_seconds, seconds = map(time_best_call, decoders)
        yield Comparison("Viterbi, 32 × 128 × 20", "pytorch-crf", peer_seconds, seconds, "equal")

    def compare_grobid(self) -> Iterator[Comparison]:
        """Wapiti is called from Python, so its time has no conversion of Java strings."""
        import wapiti

        compile_driver(self.workspace.scratch_directory)
        for model_path, input_path in self.grobid_inputs:
            blocks = input_path.read_text("utf-8").strip("\n").split("\n\n")
            inputs = [f"{block}\n" for block in blocks]
            peer = partial(wapiti.Model(model=str(model_path)).label_sequence, include_input=True)
            peer_seconds = min(time_each_input(peer, inputs) for _ in range(5))
            with start_jvm(self.workspace.scratch_directory, self.library_directory) as jvm:
                seconds = []
                # Each model is new for its first pass. The JVM compiles the loop meanwhile.
                for _ in range(10):
                    handle = jvm.call_method("loadModel", f"label -m {model_path}")
                    passes = (jvm.call_method("timeLabelling", handle, *inputs) for _ in range(2))
                    seconds.append([float(str(result)) / len(inputs) for result in passes])
                for rows in inputs:
                    if (
                        jvm.call_method("labelFromModel", handle, rows)
                        != f"{peer(rows).decode()}\n"
                    ):
                        raise EngineError(f"Wapiti's output for {input_path} differs")
            cold_seconds, warm_seconds = map(min, zip(*seconds, strict=True))
            for work, best in [("seen before", warm_seconds), ("a new handle", cold_seconds)]:
                name = f"{input_path.parent.name}, {work}"
                yield Comparison(name, "Wapiti", peer_seconds, best, "equal")

    def compare_c(self) -> Iterator[Comparison]:
        libraries, c_program = self.library_directory.resolve(), self.model_path.with_name("c")
        flags = [f"-I{ROOT / 'c' / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        source_path = ROOT / "c" / "benches" / "tag_rows.c"
        run_command(["cc", "-O2", source_path, *flags, "-lchaincrf", "-lm", "-o", c_program])
        addresses, programs = self.addresses[:200], [libraries / "examples" / "tag_rows", c_program]
        outputs = [
            [capture_output([program, self.model_path, *addresses]).split() for program in programs]
            for _ in range(5)
        ]
        if len({checksum for pair in outputs for _, checksum in pair}) != 1:
            raise EngineError("the C and Rust programs return different labels")
        rust_seconds, c_seconds = (
            min(float(seconds) for seconds, _ in runs) / len(addresses)
            for runs in zip(*outputs, strict=True)
        )
        yield Comparison("An address, from C", "From Rust", rust_seconds, c_seconds, "equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="has usaddress/train.txt and test.txt")
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES)
    parser.add_argument("--libraries", type=Path, default=RELEASE_BINARY.parent)
    parser.add_argument(
        "--grobid",
        nargs=2,
        type=Path,
        action="append",
        default=[],
        metavar=("MODEL", "ROWS"),
        help="a Wapiti model and its input, of which each sequence is one call; repeatable",
    )
    arguments = parser.parse_args()
    print("| Work | Baseline | Its µs | chaincrf, µs | Ratio | Check |\n|---|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(arguments.corpora, Path(directory), repeat_count=1)
        benchmarks = Benchmarks(workspace, arguments.libraries, arguments.grobid)
        for row_name in arguments.rows:
            for row in getattr(benchmarks, f"compare_{row_name}")():
                times = f"{row.baseline_seconds * 1e6:,.2f} | {row.seconds * 1e6:,.2f}"
                ratio = f"{row.baseline_seconds / row.seconds:.2f}"
                print(f"| {row.work} | {row.baseline_name} | {times} | {ratio} | {row.check} |")


if __name__ == "__main__":
    main()
