"""Compiles C programs against libchaincrf, and runs them."""

import json
import os
import subprocess

import pytest

from comparison.workspace import ROOT

C_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT / 'c' / 'include'}"]
PEOPLE = "Ana N B-PER\nLopez N I-PER\nsings V O\n\n"


def compile_program(source_path, output_path, *link_arguments):
    compiler = os.environ.get("CC", "cc")
    command = [compiler, *C_FLAGS, source_path, *link_arguments, "-pthread", "-lm"]
    subprocess.run([*command, "-o", output_path], check=True)
    return output_path


@pytest.fixture
def train_model(run_chaincrf, tmp_path):
    def train_on_text(file_name, text, *flags):
        (tmp_path / file_name).write_text(text, "utf-8")
        run_chaincrf("train", tmp_path / file_name, "-o", tmp_path / f"{file_name}.model", *flags)
        return tmp_path / f"{file_name}.model"

    return train_on_text


def test_example_matches_command(library_directory, run_chaincrf, train_model, tmp_path):
    link_arguments = [f"-L{library_directory}", f"-Wl,-rpath,{library_directory}", "-lchaincrf"]
    program = compile_program(ROOT / "c" / "examples" / "tag.c", tmp_path / "tag", *link_arguments)
    model_path = train_model("people.txt", "Zoë B-PER\nBrandt I-PER\nsings O\n\n" * 3)
    text = "Zoë  Brandt sings, Zoë sings"
    output = subprocess.check_output([program, model_path, text], encoding="utf-8")
    rows = [line.split("\t") for line in output.splitlines()]

    (tmp_path / "text").write_text(text, "utf-8")
    arguments = ["tag", "-m", model_path, "--format", "text", tmp_path / "text"]
    path = json.loads(run_chaincrf(*arguments, "--json", "--marginals"))
    spans = json.loads(run_chaincrf(*arguments, "--spans"))["spans"]
    tokens = zip(text.replace(",", " ,").split(), path["labels"], path["marginals"], strict=True)
    expected = [
        ["path", path["probability"]],
        *(["token", word, label, marginals[label]] for word, label, marginals in tokens),
        *(["span", span["text"], span["label"], span["probability"]] for span in spans),
    ]
    assert spans[0]["text"] == "Zoë  Brandt"
    assert [row[:-1] for row in rows] == [row[:-1] for row in expected]
    assert [float(row[-1]) for row in rows] == pytest.approx(
        [row[-1] for row in expected], abs=2e-6
    )


def test_static_library_follows_header_contract(library_directory, train_model, tmp_path):
    source_path = ROOT / "tests" / "embedding" / "check_interface.c"
    program = compile_program(source_path, tmp_path / "check", library_directory / "libchaincrf.a")
    (tmp_path / "template").write_text("U0:%x[0,0]\nU1:%x[0,1]\nB\n")
    rows_model = train_model("people.txt", PEOPLE * 3, "-t", tmp_path / "template")
    items_model = train_model("levels.items", "low\tx:-1\n\nhigh\tx:1\n\n" * 3)
    subprocess.run([program, rows_model, items_model], check=True, cwd=tmp_path)
