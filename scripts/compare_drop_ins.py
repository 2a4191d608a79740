"""Benchmarks the drop-in commands against Wapiti, CRFsuite and CRF++, on those tools' models.

    pip install -r scripts/peers.txt
    python scripts/compare_drop_ins.py CORPORA [ROW...] [--template FILE]

CORPORA contains conll2000/train.txt and, for the row `train`, grobid-segmentation/train.txt, whose
template is given by --template. Tagging is timed from text to text on one thread, opening the
model included, and a row fails unless both sides give the same labels.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from comparison.measurement import Command, EngineError, Measurement, measure_best_of, run_command
from comparison.peer_runner import PeerRunner
from comparison.peers import CRFPP, CRFSUITE, WAPITI, Peer, PeerLogMonitor, find_executable
from comparison.workloads import CONLL, CONLL_ALL, GROBID, WINDOW_TEMPLATE
from comparison.workspace import RELEASE_BINARY, Workspace

# chaincrf stores weights as f32, which can break a near tie differently.
MAX_MISMATCH_RATE = 1e-4


@dataclass(frozen=True)
class DropInWorkspace(Workspace):
    chaincrf: Path
    template: Path | None

    @property
    def conll_input_path(self) -> Path:
        return self.prepare_copies(self.prepare_training_data(CONLL), 5)

    def prepare_peer_model(self, peer: Peer) -> Path:
        return PeerRunner(self).prepare_model(peer, CONLL if peer is CRFSUITE else CONLL_ALL)

    def measure_single_threaded(self, *arguments: str | Path) -> Measurement:
        command = ["env", "RAYON_NUM_THREADS=1", self.chaincrf, *arguments]
        return measure_best_of(self.repeat_count, lambda: run_command(command, self.tagged_path))

    def read_tagged_labels(self) -> list[bytes]:
        with self.tagged_path.open("rb") as lines:
            return [line.split()[-1] for line in lines if not line.isspace()]

    def compare_with_peer(
        self, peer_run: Measurement, arguments: Command, target_speedup: int
    ) -> str:
        """Runs chaincrf with `arguments`. `tagged_path` must contain the output of `peer_run`."""
        expected = self.read_tagged_labels()
        seconds = self.measure_single_threaded(*arguments).seconds
        actual = self.read_tagged_labels()
        mismatch_count = sum(left != right for left, right in zip(actual, expected, strict=True))
        summary = f"{mismatch_count} of {len(actual)} labels differ"
        if mismatch_count > MAX_MISMATCH_RATE * len(actual):
            raise EngineError(summary)
        return f"{format_speedup(peer_run.seconds, seconds, target_speedup)}; {summary}"

    def measure_peer_tagging(self, peer: Peer, input_path: Path) -> Measurement:
        return peer.measure_command(
            [*peer.build_tag_command(WINDOW_TEMPLATE, self.prepare_peer_model(peer)), input_path],
            self.tagged_path,
            None,
        )


def format_speedup(peer_seconds: float, chaincrf_seconds: float, target_speedup: int) -> str:
    times = f"peer {peer_seconds:.2f} s, chaincrf {chaincrf_seconds:.3f} s"
    return f"{times}, {peer_seconds / chaincrf_seconds:.1f}x (target {target_speedup}x)"


def compare_wapiti_tagging(workspace: DropInWorkspace) -> str:
    arguments: Command = [
        "wapiti",
        "label",
        "-m",
        workspace.prepare_peer_model(WAPITI),
        workspace.conll_input_path,
    ]
    return workspace.compare_with_peer(
        workspace.measure_peer_tagging(WAPITI, workspace.conll_input_path), arguments, 20
    )


def compare_crfpp_tagging(workspace: DropInWorkspace) -> str:
    arguments: Command = [
        "crf_test",
        "-m",
        workspace.prepare_peer_model(CRFPP),
        workspace.conll_input_path,
    ]
    return workspace.compare_with_peer(
        workspace.measure_peer_tagging(CRFPP, workspace.conll_input_path), arguments, 20
    )


def compare_crfsuite_tagging(workspace: DropInWorkspace) -> str:
    """pip installs no `crfsuite` executable. If PATH has none, the peer's time includes only
    tagging items that are already parsed and in its memory."""
    items_path = workspace.scratch_directory / "conll.items"
    run_command(
        [workspace.chaincrf, "expand", "-t", WINDOW_TEMPLATE, workspace.conll_input_path],
        items_path,
    )
    flags: Command = ["tag", "-m", workspace.prepare_peer_model(CRFSUITE), items_path]
    try:
        executable = find_executable("crfsuite")
    except EngineError:
        peer_run = workspace.measure_peer_tagging(CRFSUITE, workspace.conll_input_path)
        return (
            workspace.compare_with_peer(peer_run, ["crfsuite", *flags], 5)
            + "; the peer parsed no text"
        )
    return workspace.compare_with_peer(
        run_command([executable, *flags], workspace.tagged_path), ["crfsuite", *flags], 5
    )


def compare_wapiti_loading(workspace: DropInWorkspace) -> str:
    text_model, native_model = (
        workspace.prepare_peer_model(WAPITI),
        workspace.scratch_directory / "converted.model",
    )
    run_command([workspace.chaincrf, "convert", text_model, "--to", "chaincrf", "-o", native_model])
    one_sequence_path = workspace.prepare_training_data(replace(CONLL, prefix_length=1))
    peer_seconds = measure_best_of(
        workspace.repeat_count, lambda: workspace.measure_peer_tagging(WAPITI, one_sequence_path)
    ).seconds
    text_seconds, native_seconds = (
        workspace.measure_single_threaded("wapiti", "label", "-m", model, one_sequence_path).seconds
        for model in (text_model, native_model)
    )
    return (
        f"{text_model.stat().st_size >> 20} MiB of text: "
        f"{format_speedup(peer_seconds, text_seconds, 3)}\n"
        f"  converted: {format_speedup(peer_seconds, native_seconds, 30)}, and at most 0.020 s"
    )


def compare_wapiti_training(workspace: DropInWorkspace) -> str:
    """Wapiti's time includes only its ten iterations; chaincrf's starts at process launch."""
    if workspace.template is None:
        raise EngineError("this row needs --template")
    data_path = workspace.prepare_split(GROBID, "train")
    flags: Command = [
        "train",
        "-t",
        "2",
        "-i",
        "10",
        "-p",
        workspace.template,
        data_path,
        "/dev/null",
    ]
    peer_run = run_command([*WAPITI.command, *flags], monitor=PeerLogMonitor(WAPITI))
    chaincrf_run = run_command(
        [workspace.chaincrf, "wapiti", *flags], monitor=PeerLogMonitor(WAPITI, include_startup=True)
    )
    seconds = chaincrf_run.get_seconds_to(peer_run.min_objective) or float("inf")
    return (
        f"to {peer_run.min_objective}: {format_speedup(peer_run.curve[-1][0], seconds, 20)}\n"
        f"  peak memory: peer {peer_run.peak_bytes >> 20} MiB,"
        f" chaincrf {chaincrf_run.peak_bytes >> 20} MiB (target: half)\n"
        f"  chaincrf's ten iterations end at {chaincrf_run.min_objective},"
        f" after {chaincrf_run.curve[-1][0]:.1f} s"
    )


ROWS: dict[str, Callable[[DropInWorkspace], str]] = {
    "tag-wapiti": compare_wapiti_tagging,
    "tag-crfpp": compare_crfpp_tagging,
    "tag-crfsuite": compare_crfsuite_tagging,
    "open": compare_wapiti_loading,
    "train": compare_wapiti_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpora", type=Path)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(ROWS)}; by default all")
    parser.add_argument("--template", type=Path, help="GROBID's segmentation template")
    parser.add_argument("--chaincrf", type=Path, default=RELEASE_BINARY)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the peers' models")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()}; expected one of {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = options.keep or Path(temporary_directory)
        scratch_directory.mkdir(exist_ok=True)
        workspace = DropInWorkspace(
            options.corpora, scratch_directory, options.repeats, options.chaincrf, options.template
        )
        for name in options.rows or ROWS:
            try:
                print(f"{name}: {ROWS[name](workspace)}", flush=True)
            except EngineError as error:
                sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main()
