"""Renders the results and the machine description as Markdown."""

import os
import platform
import re
from pathlib import Path

from .measurement import Measurement
from .peer_runner import MAX_SLOWDOWN
from .results import Result, Target, build_targets, filter_by_prefix

BEGIN_MARKER, END_MARKER = "<!-- begin scripts/compare.py -->", "<!-- end scripts/compare.py -->"
TEXT_COLUMNS = {"Workload", "Engine", "Measure", "Over", "Met", "Peer", "Quickest peer"}
FOOTNOTES = {
    "†": "Stopped at the time limit, after the iterations shown. The lowest objective of any peer"
    " is the target. A peer that had to be killed left no model to score.",
    "‡": "Stopped as slower: it exceeded the fastest peer's time or, after a third of that time,"
    f" had taken over {MAX_SLOWDOWN} times as long to reach its current objective.",
}


def describe_machine() -> dict[str, str | int | None]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "processor": model[1] if model else platform.processor(),
        "cores": get_core_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": platform.system(),
    }


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def format_duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.{0 if seconds >= 100 else 1 if seconds >= 10 else 2}f} s"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 1 else 2}f}×"


def format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.2f}"


def escape_markdown(text: str) -> str:
    """Escapes Markdown syntax and collapses whitespace, for user-supplied corpus names."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def render_table(title: str, rows: list[dict[str, str]]) -> str:
    """Renders a section with a table, omitting empty columns and appending the footnotes used."""
    if not rows:
        return ""
    columns = [column for column in rows[0] if any(row.get(column) for row in rows)]
    lines = [columns, ["---" if column in TEXT_COLUMNS else "--:" for column in columns]]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    notes = "".join(f"\n{mark} {note}\n" for mark, note in FOOTNOTES.items() if mark in body)
    return f"### {title}\n\n{body}{notes}\n"


def format_run_time(result: Result, run: Measurement) -> str:
    seconds, mark = result.get_seconds(run), " †" if run.stop_reason == "limit" else ""
    if seconds is not None:
        return format_duration(seconds) + (" an epoch" if result.row.kind == "epoch" else mark)
    if run.stop_reason == "unready":
        return f"not begun after {format_duration(run.seconds)}"
    if run.stop_reason in ("behind", "limit"):
        return (
            f"over {format_duration(run.curve[-1][0] if run.curve else run.seconds)}{mark or ' ‡'}"
        )
    return "failed" if run.stop_reason == "failed" else "not reached"


def build_engine_rows(results: list[Result]) -> list[dict[str, str]]:
    """Returns a table row for each engine of each result."""
    lines = []
    for result in results:
        row = result.row
        chaincrf_name = "chaincrf"
        if row.algorithm != "auto":
            chaincrf_name += f" `{row.algorithm}`, {row.thread_count} thread"
            chaincrf_name += "s" * (row.thread_count > 1)
        for index, (name, run) in enumerate(
            [*result.peer_runs.items(), (chaincrf_name, result.chaincrf_run)]
        ):
            show_convergence = bool(run.curve) and row.kind == "objective"
            workload_cells = {
                "Workload": escape_markdown(row.workload.title),
                "Tokens": f"{result.size.token_count:,}",
                "Labels": str(result.size.label_count),
                "Weights": f"{result.chaincrf_run.weight_count:,}"
                if result.chaincrf_run.weight_count
                else "",
            }
            cells = {
                "Engine": name,
                "Time": format_run_time(result, run),
                "Ratio": f"**{format_ratio(result.speedup)}**"
                if run is result.chaincrf_run
                else "",
                "Iterations": str(len(run.curve)) if show_convergence else "",
                "Objective": f"{run.min_objective:.2f}" if show_convergence else "",
                "Accuracy": format_percentage(run.token_accuracy),
                "F1": format_percentage(run.entity_f1),
                "Peak MB": f"{run.peak_bytes / 1e6:,.0f}" if run.peak_bytes else "",
            }
            lines.append(cells if index else workload_cells | cells)
    return lines


def build_lbfgs_row(result: Result) -> dict[str, str]:
    iteration_seconds, peer = result.fastest_peer_iteration
    return {
        "Workload": escape_markdown(result.row.workload.title),
        "Threads": str(result.row.thread_count),
        "To the objective": format_run_time(result, result.chaincrf_run),
        "Ratio": format_ratio(result.speedup),
        "An iteration": format_duration(result.chaincrf_run.iteration_seconds),
        "Quickest peer": f"{peer}, {format_duration(iteration_seconds)}",
        "Iteration ratio": format_ratio(result.iteration_speedup),
        "Peak MB": f"{result.chaincrf_run.peak_bytes / 1e6:,.0f}",
    }


def build_self_comparison_row(result: Result) -> dict[str, str]:
    row, baseline = result.row, result.peer_runs[result.fastest_peer]
    descriptions = {"nbest": f"{row.path_count}-best, text to labels", "tune": "`tune`"}
    return {
        "Measure": descriptions.get(row.kind, f"An iteration on {row.thread_count} threads"),
        "Workload": escape_markdown(row.workload.title),
        "Time": format_run_time(result, result.chaincrf_run),
        "Against": f"{result.fastest_peer}, {format_run_time(result, baseline)}",
    }


def build_target_row(target: Target) -> dict[str, str]:
    cells = {
        "Measure": target.title,
        "Target": f"{'≤' if target.is_upper_bound else '≥'} {target.threshold}×",
    }
    if not target.row_values:
        return cells | {"Result": "not measured", "Met": "", "Over": ""}
    row_count, scope = len(target.row_values), escape_markdown(target.worst_row)
    if row_count > 1:
        scope = (
            f"geometric mean of {row_count}"
            if target.use_geometric_mean
            else f"worst of {row_count}: {scope}"
        )
    met = "yes" if target.is_met else "**no**"
    return cells | {"Result": format_ratio(target.value), "Met": met, "Over": scope}


def render_markdown(results: list[Result], version: str) -> str:
    self_comparisons = filter_by_prefix(results, "nbest", "tune", "scaling")
    other_trainers = filter_by_prefix(results, "sgd", "perceptron", "pa", "arow")
    runs = [
        run
        for result in results
        if result not in self_comparisons
        for run in result.peer_runs.values()
    ]
    versions = ", ".join([version, *sorted({run.engine for run in runs if run.engine})])
    processor = describe_machine()["processor"]
    auto, lbfgs, tag, viterbi, small = (
        filter_by_prefix(results, prefix) for prefix in ("auto", "lbfgs", "tag", "viterbi", "small")
    )
    tables = {
        "Targets": list(map(build_target_row, build_targets(results))),
        "Default training to equal objective": build_engine_rows(auto),
        "Textbook L-BFGS and OWL-QN": list(map(build_lbfgs_row, lbfgs)),
        "Other trainers": build_engine_rows(other_trainers),
        "Tagging, text to text, one thread": build_engine_rows(tag),
        "Viterbi with many labels, one thread": build_engine_rows(viterbi),
        "A small corpus, with each tool's defaults": build_engine_rows(small),
        "chaincrf against itself": list(map(build_self_comparison_row, self_comparisons)),
    }
    header = f"Measured on {get_core_count()} cores of {processor}, with {versions}.\n\n"
    return header + "".join(render_table(title, rows) for title, rows in tables.items())


def read_page_context(page: Path) -> tuple[str, str]:
    """Returns the text of `page` before and after the generated tables, markers included."""
    before, begin, rest = page.read_text(encoding="utf-8").partition(BEGIN_MARKER)
    _, end, after = rest.partition(END_MARKER)
    if not end:
        raise ValueError(f"{page} must contain the lines {BEGIN_MARKER} and {END_MARKER}")
    return f"{before}{begin}\n\n", end + after
