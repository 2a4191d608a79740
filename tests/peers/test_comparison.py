"""Tests scripts/compare.py on a tiny corpus. Checks its runs and output files, not its timings."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from test_round_trips import CHAINCRF, ROOT

sys.path.insert(0, str(ROOT / "scripts"))

from comparison.measurement import Measurement
from comparison.peer_runner import get_stop_reason
from comparison.report import BEGIN_MARKER, END_MARKER


def run_comparison(*arguments):
    command = [sys.executable, ROOT / "scripts" / "compare.py", "--chaincrf", *CHAINCRF]
    process = subprocess.run([*command, "--repeats=1", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_all_supporting_peers_run_and_page_is_rewritten(tmp_path):
    references = (ROOT / "datasets" / "references" / "train.txt").read_text().split("\n\n")
    lines = "\n\n".join(references[:8]).splitlines()
    text = "".join(
        f"{line.split()[0]} {len(line)} {line.split()[-1]}\n" if line else "\n" for line in lines
    )
    for name in ("conll2000", "mine<1>"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.txt").write_text(text)
    (tmp_path / "conll2000" / "test.txt").write_text(text)
    page, results_path = tmp_path / "page.md", tmp_path / "record.json"
    page.write_text(f"before\n{BEGIN_MARKER}\nstale\n{END_MARKER}\nafter\n")
    row_arguments = ["--rows", "auto/conll-all", "auto/conll-edges", "auto/mine*", "small/*"]

    run_comparison(tmp_path, "--json", results_path, *row_arguments)
    first_results = json.loads(results_path.read_text())
    assert [set(row["peers"]) for row in first_results["rows"]] == [
        {"CRFsuite", "Wapiti", "CRF++"},
        {"Wapiti", "CRF++"},
        {"CRFsuite"},
        {"CRFsuite", "Wapiti", "CRF++"},
    ]
    for row in first_results["rows"][:3]:
        fastest_run = next(iter(row["peers"].values()))
        assert row["own"]["curve"][-1][1] == pytest.approx(fastest_run["curve"][-1][1], rel=2e-4)

    run_comparison(
        tmp_path,
        "--peer-results",
        results_path,
        "--json",
        results_path,
        "--write",
        page,
        *row_arguments,
    )
    assert json.loads(results_path.read_text())["peers"] == first_results["peers"]
    written = page.read_text()
    assert written.startswith(f"before\n{BEGIN_MARKER}\n") and written.endswith(
        f"{END_MARKER}\nafter\n"
    )
    assert "stale" not in written and r"mine\<1\>" in written
    assert "mine<1>, words" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


@pytest.mark.parametrize(
    ("fastest_stop_reason", "seconds", "objective", "expected"),
    [
        (None, 2, 900, None),
        (None, 4, 900, "behind"),
        (None, 4, 250, None),
        (None, 10, 150, "behind"),
        (None, 5, 100, "target"),
        ("limit", 5, 100, None),
        ("limit", 21, 50, "limit"),
    ],
)
def test_peer_is_stopped_once_its_rank_is_known(fastest_stop_reason, seconds, objective, expected):
    fastest_run = Measurement(curve=[[1, 800], [3, 200], [9, 100]], stop_reason=fastest_stop_reason)
    assert (
        get_stop_reason({"fastest": fastest_run}, 20, Measurement(curve=[[seconds, objective]]))
        == expected
    )
