#!/usr/bin/env python3
"""Benchmark chaincrf against its peers (CRFsuite, Wapiti and CRF++), and print Markdown tables.

    pip install -r scripts/peers.txt
    cargo build --release
    python scripts/compare.py CORPORA --json results.json --write
    python scripts/compare.py CORPORA --peer-results results.json --rows 'auto/*'

Training. Every peer that can minimise a workload's objective runs it, with the same data,
attributes, weights and penalties; a row fails if the weight counts differ. Wapiti, CRF++ and
chaincrf have two threads; CRFsuite can use only one. The target is the lowest objective of any
peer, plus 0.01%. chaincrf is timed from the start of its process to its first iteration at or
below the target, which includes reading and calibration. A peer's time includes only its
iterations. The ratio is the fastest peer's time divided by chaincrf's.

Tagging. Each engine opens its own model and labels copies of the test text, from text to text,
on one thread. CRFsuite cannot read column text, so it runs only in the Viterbi rows, where its
time includes only tagging attributes that are already in its memory.

Python's startup time is excluded for the peers. Runs of under five seconds are repeated, and the
fastest is reported. Peak memory is never reported below this script's own, about 35 MB, because a
child process inherits ru_maxrss. Use an idle machine.
"""

import argparse
import json
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from comparison import plot, report, workloads
from comparison.chaincrf_runner import ChaincrfRunner
from comparison.measurement import EngineError, Runs, capture_output
from comparison.peer_runner import PeerRunner
from comparison.results import Result
from comparison.serialisation import parse_measurement, to_json
from comparison.workloads import GROBID, Row
from comparison.workspace import (
    RELEASE_BINARY,
    ROOT,
    CorpusSize,
    Workspace,
    get_corpus_size,
    list_corpus_names,
)

RESULT_FORMAT_VERSION = 2


def parse_arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add_option(
        name: str, value_type: type, metavar: str, help_text: str, default: object = None
    ) -> None:
        parser.add_argument(name, type=value_type, metavar=metavar, help=help_text, default=default)

    add_option(
        "corpora", Path, "CORPORA", "directory with NAME/train.txt and NAME/test.txt, or .txt.xz"
    )
    parser.add_argument(
        "--rows", nargs="+", default=["*"], metavar="NAME", help="rows to run; * matches any text"
    )
    parser.add_argument("--list", action="store_true", help="list the rows and exit")
    parser.add_argument(
        "--template",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help=f"the template for a custom corpus (default: words.txt) or for {GROBID}"
        " (default: template.txt in its directory)",
    )
    add_option(
        "--chaincrf",
        Path,
        "FILE",
        "the binary to measure; default: the release build",
        RELEASE_BINARY,
    )
    add_option("--backend", str, "NAME", "chaincrf's backend; default: cpu", "cpu")
    add_option("--repeats", int, "N", "the number of repetitions of a short run; default: 3", 3)
    add_option(
        "--peer-seconds", float, "S", "stop a peer's training after this long; default: 600", 600
    )
    add_option("--json", Path, "FILE", "write all measurements to FILE, updating it after each row")
    add_option("--peer-results", Path, "FILE", "reuse the peers' runs from a --json file")
    parser.add_argument("--peer-only", action="store_true", help="do not run chaincrf")
    parser.add_argument(
        "--write",
        nargs="?",
        type=Path,
        const=ROOT / "docs" / "performance.md",
        metavar="PAGE",
        help="write the tables into PAGE and the plot next to it; default: docs/performance.md",
    )
    options = parser.parse_args()

    names = list_corpus_names(options.corpora)
    templates = {
        name: Path(file) for name, _, file in (item.partition("=") for item in options.template)
    }
    for name, file in templates.items():
        if name not in names or not file.is_file():
            parser.error(f"--template {name}={file} must name an existing corpus and file")
    if (default_template := options.corpora / GROBID / "template.txt").exists():
        templates.setdefault(GROBID, default_template)
    if GROBID in names and GROBID not in templates:
        print(f"skipping {GROBID}: it requires --template {GROBID}=FILE", file=sys.stderr)
    rows = [row for row in workloads.build_rows(names, templates) if has_enough_cores(row)]
    if not rows:
        parser.error(f"{options.corpora} contains no NAME/train.txt")
    for pattern in options.rows:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            parser.error(f"no row matches {pattern}; use --list to see the row names")
    if not (options.peer_only or options.list or options.chaincrf.is_file()):
        parser.error(f"{options.chaincrf} is missing; run cargo build --release")
    try:
        if options.write:
            report.read_page_context(options.write)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return options, [
        row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in options.rows)
    ]


def has_enough_cores(row: Row) -> bool:
    return row.kind != "scaling" or report.get_core_count() >= row.thread_count


def load_peer_runs(path: Path) -> dict[str, Runs]:
    saved = json.loads(path.read_text(encoding="utf-8"))
    if saved.get("version") != RESULT_FORMAT_VERSION:
        sys.exit(f"{path} was not written by this version of the script")
    if saved["machine"]["processor"] != report.describe_machine()["processor"]:
        sys.exit(f"{path} was measured on another processor, so its times are not comparable")
    return {
        key: {name: parse_measurement(run) for name, run in runs.items() if run["cut"] != "failed"}
        for key, runs in saved["peers"].items()
    }


def write_atomically(path: Path, text: str) -> None:
    """Writes and then renames, because `path` may contain hours of peer measurements."""
    temporary_path = path.with_name(path.name + ".part")
    temporary_path.write_text(text, encoding="utf-8")
    temporary_path.replace(path)


def run_comparison(options: argparse.Namespace, rows: list[Row], workspace: Workspace) -> bool:
    """Returns whether every run succeeded. A failed row is reported, and the other rows run."""
    run_cache = load_peer_runs(options.peer_results) if options.peer_results else {}
    peer_runner = PeerRunner(workspace, options.peer_seconds)
    chaincrf_runner = ChaincrfRunner(workspace, options.chaincrf.resolve(), options.backend)
    version = "" if options.peer_only else capture_output([chaincrf_runner.executable, "-V"])
    header = {
        "version": RESULT_FORMAT_VERSION,
        "machine": report.describe_machine(),
        "chaincrf": version,
        "arguments": sys.argv[1:],
        "reused_peers": list(run_cache),
    }
    results: list[Result] = []
    is_successful, start_time = True, time.perf_counter()
    for row in rows:
        outcome = "done"
        try:
            runs = peer_runner.measure_row(row, run_cache)
            is_successful &= all(run.stop_reason != "failed" for run in runs.values())
            if not options.peer_only:
                chaincrf_run, runs = chaincrf_runner.measure_row(row, runs)
                corpus_size = get_corpus_size(workspace.prepare_training_data(row.workload))
                if row.kind in ("tag", "viterbi"):
                    input_size = get_corpus_size(workspace.prepare_tagging_input(row.workload))
                    corpus_size = CorpusSize(input_size.token_count, corpus_size.label_count)
                results.append(Result(row, corpus_size, runs, chaincrf_run))
                outcome = report.format_ratio(results[-1].speedup)
                is_successful &= results[-1].speedup > 0
        except (EngineError, OSError, UnicodeError) as error:
            is_successful, outcome = False, f"failed: {error}"
        print(f"{time.perf_counter() - start_time:5.0f} s  {row.name}: {outcome}", file=sys.stderr)
        if options.json:
            record = {
                "peers": {
                    key: {name: to_json(run) for name, run in runs.items()}
                    for key, runs in run_cache.items()
                },
                "rows": [{**to_json(result), "ratio": result.speedup} for result in results],
            }
            write_atomically(options.json, json.dumps(header | record, default=str) + "\n")
    if results:
        tables = report.render_markdown(results, version)
        print(tables, end="")
        if options.write:
            write_atomically(options.write, tables.join(report.read_page_context(options.write)))
            write_atomically(options.write.with_suffix(".svg"), plot.render_svg(results))
    return is_successful


def main() -> int:
    options, rows = parse_arguments()
    if options.list:
        print("\n".join(f"{row.name:24}{row.workload.title}" for row in rows))
        return 0
    with tempfile.TemporaryDirectory() as scratch_directory:
        workspace = Workspace(options.corpora, Path(scratch_directory), options.repeats)
        return 0 if run_comparison(options, rows, workspace) else 1


if __name__ == "__main__":
    sys.exit(main())
