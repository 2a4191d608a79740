"""Tests that models tag identically in chaincrf and in Wapiti, CRFsuite and CRF++.

    pip install pytest -r scripts/peers.txt
    cargo build
    pytest tests/peers

Set the environment variable CHAINCRF to the path of the binary to test another build.
"""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pycrfsuite
import pytest

ROOT = Path(__file__).resolve().parents[2]
CHAINCRF = [os.environ.get("CHAINCRF", ROOT / "target" / "debug" / "chaincrf")]
WAPITI = [sys.executable, ROOT / "scripts" / "comparison" / "wapiti.py"]
CRF_LEARN, CRF_TEST = ([Path(sys.executable).with_name(name)] for name in ("crf_learn", "crf_test"))

TEMPLATES = {
    "plain": "U0:%x[0,0]\nU1:%x[-1,0]/%x[1,0]\nU2:%x[-5,0]\nU3:%x[2,0]\nB\n",
    "edges": "U0:%x[0,0]\nU1:%x[-1,0]\nB\nB1:%x[0,0]\n",
    "mixed": "U0:%x[0,0]\nu0:%x[-1,0]\n*:%x[1,0]\nB\nB\n",
    "regex": 'u:%X[0,0]\n*:%m[-1,0,".?.?$"]\nu:%t[@-1,0,"\\p"]\nu9:%x[-7,0]\nb\nb%m[0,0,"^\\d"]\n',
}


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr
    return process


def run_chaincrf(arguments):
    return run_command(*CHAINCRF, *arguments.split())


def run_program(program, arguments):
    return run_command(*program, *arguments.split())


def assert_output_close(actual, expected):
    """Asserts equal text, with a tolerance on the scores, which chaincrf sums in f32."""
    score_pattern = r"(-?\d+\.\d{5,6})"
    actual, expected = re.split(score_pattern, actual), re.split(score_pattern, expected)
    assert len(expected) > 100
    assert actual[::2] == expected[::2]
    expected_scores = pytest.approx([float(text) for text in expected[1::2]], rel=1e-4, abs=2e-5)
    assert [float(text) for text in actual[1::2]] == expected_scores


def parse_labels(text):
    return [line.split()[-1] for line in text.splitlines() if line]


def read_items(path):
    """Yields each sequence's real-valued attributes, whose names need escaping, and its labels."""
    for block in Path(path).read_text().strip().split("\n\n"):
        rows = [line.split() for line in block.splitlines()]
        words = ["^"] + [row[0] for row in rows]
        pairs = zip(words, words[1:], strict=False)
        attributes = [
            {f"w:{word}": 1.0, f"p\\{previous}": 1.0, "length": len(word) / 4}
            for previous, word in pairs
        ]
        yield attributes, [row[-1] for row in rows]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, sequence_count in (("train", 60), ("test", 15)):
        blocks = (ROOT / "datasets" / "references" / f"{split}.txt").read_text().split("\n\n")
        text = "\n\n".join(blocks[:sequence_count]) + "\n\n"
        # A literal token that equals the padding token `_B-1` must behave the same after export.
        Path(split).write_text(re.sub(r"^(and|of)(?=\s)", "_B-1", text, flags=re.MULTILINE))
        with Path(f"{split}.items").open("w") as file:
            for attributes, gold in read_items(split):
                for token, label in zip(attributes, gold, strict=True):
                    names = (re.sub(r"([:\\])", r"\\\1", name) for name in token)
                    fields = map("{}:{}".format, names, token.values())
                    print(label, *fields, sep="\t", file=file)
                print(file=file)
    for name, text in TEMPLATES.items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "flags",
    [
        "-t plain",
        "-t plain --scheme none",
        "-t edges --scheme none",
        "-t mixed --scheme none",
        "-t regex --dialect wapiti --scheme none",
        "-t edges --kind memm",
    ],
)
def test_exported_model_tags_identically_in_wapiti(flags):
    run_chaincrf(f"train train -o model {flags}")
    run_chaincrf("convert model -o exported --to wapiti")
    expected = parse_labels(run_chaincrf("tag -m model test").stdout)
    assert parse_labels(run_program(WAPITI, "label -m exported test").stdout) == expected
    marginals_command = "label -p -s test -m"
    # Under the default scheme, posterior decoding keeps spans well formed, and Wapiti's does not.
    model_path = "exported" if flags == "-t plain" else "model"
    assert_output_close(
        run_chaincrf(f"wapiti {marginals_command} {model_path}").stdout,
        run_program(WAPITI, f"{marginals_command} exported").stdout,
    )


@pytest.mark.parametrize("flags", ["-t plain", "-t edges", "-t mixed", "-t plain --kind maxent"])
def test_exported_model_tags_identically_in_crfpp(flags):
    run_chaincrf(f"train train -o model {flags}")
    run_chaincrf("convert model -o exported --to crfpp")
    expected = run_chaincrf("crf_test -v2 -m model test").stdout
    assert_output_close(run_program(CRF_TEST, "-v2 -m exported test").stdout, expected)


@pytest.mark.parametrize("trainer", [WAPITI, [*CHAINCRF, "wapiti"]], ids=["wapiti", "chaincrf"])
@pytest.mark.parametrize(
    "flags", ["-p regex", "-p mixed -c", "-p plain -T memm", "-p plain -T maxent", "-p plain --me"]
)
def test_wapiti_command_output_matches_wapiti(trainer, flags):
    run_program(trainer, f"train -i 12 -1 0.05 {flags} train model")
    for command in ("label -s -m model test", "label -p -s -m model test", "dump model"):
        assert_output_close(
            run_chaincrf(f"wapiti {command}").stdout, run_program(WAPITI, command).stdout
        )
    check_command = "label -c -m model train"
    report_pattern = re.compile(r" +Nb sequences.*", re.DOTALL)
    assert (
        report_pattern.search(run_chaincrf(f"wapiti {check_command}").stderr)[0]
        == report_pattern.search(run_program(WAPITI, check_command).stderr)[0]
    )


def test_raw_mode_forced_decoding_and_update_match_wapiti():
    rows = (line.split() for line in Path("train").read_text().splitlines())
    Path("raw").write_text(
        "\n".join(f"u{row[0]} *{len(row[0])} b {row[-1]}" if row else "" for row in rows)
    )
    run_chaincrf("wapiti train raw model")
    Path("patch").write_text(
        re.sub(r"\S+\n", "0.3\n", run_chaincrf("wapiti dump model").stdout, count=9)
    )
    for command in ("label -s --force -m model raw", "label -c -s -m model raw"):
        assert_output_close(
            run_chaincrf(f"wapiti {command}").stdout, run_program(WAPITI, command).stdout
        )
    update_command = "update -c -m model patch"
    assert (
        run_chaincrf(f"wapiti {update_command}").stdout
        == run_program(WAPITI, update_command).stdout
    )


@pytest.mark.parametrize(
    "trainer", [CRF_LEARN, [*CHAINCRF, "crf_learn"]], ids=["crfpp", "chaincrf"]
)
def test_crf_test_output_matches_crfpp(trainer):
    run_program(trainer, "-t -m 15 -f 2 edges train model")
    run_program(CRF_LEARN, "-C model.txt converted")
    for flags in ("-v2", "-v1 -c 0.5"):
        expected = run_program(CRF_TEST, f"{flags} -m model test").stdout
        assert_output_close(run_program(CRF_TEST, f"{flags} -m converted test").stdout, expected)
        for model in ("model", "model.txt"):
            assert_output_close(run_chaincrf(f"crf_test {flags} -m {model} test").stdout, expected)


def find_last_number(pattern, log):
    return float(re.findall(pattern, log)[-1])


def test_regularised_objective_matches_wapiti_and_crfpp():
    flags = "train -1 0.2 -2 0.5 -e 0.00001 -w 0 -i 300 -p plain train model"
    expected = find_last_number(r"obj=(\S+)", run_program(WAPITI, flags).stderr)
    assert find_last_number(r"obj=(\S+)", run_chaincrf(f"wapiti {flags}").stderr) == pytest.approx(
        expected, rel=1e-3
    )
    # Under CRF-L1, CRF++ reports a penalty of 1 / C but steps as if it were C.
    for flags in ("-c 3", "-c 1 -a CRF-L1"):
        flags += " -e 0.00001 plain train model"
        expected = find_last_number(r"obj=(\S+)", run_program(CRF_LEARN, flags).stdout)
        actual = find_last_number(r"obj=(\S+)", run_chaincrf(f"crf_learn {flags}").stdout)
        assert actual == pytest.approx(expected, rel=1e-3)


def train_crfsuite(parameters):
    trainer = pycrfsuite.Trainer("lbfgs", parameters, verbose=False)
    for attributes, gold in read_items("train"):
        trainer.append(attributes, gold)
    trainer.train("model")
    return trainer.logparser


@pytest.mark.parametrize("trainer", ["crfsuite", "drop-in", "train"])
def test_crfsuite_command_output_matches_crfsuite(trainer):
    if trainer == "crfsuite":
        train_crfsuite({"c1": 0.1, "max_iterations": 30})
    elif trainer == "drop-in":
        run_chaincrf("crfsuite learn -p c1=0.1 -m model train.items")
    else:
        run_chaincrf("train train.items -o native --boundaries off")
        run_chaincrf("convert native -o model --to crfsuite")
    tagger, expected = pycrfsuite.Tagger(), ""
    tagger.open("model")
    for attributes, _ in read_items("test"):
        path = tagger.tag(attributes)
        expected += f"@probability\t{tagger.probability(path):.6f}\n"
        expected += (
            "".join(
                f"{label}:{tagger.marginal(label, index):.6f}\n" for index, label in enumerate(path)
            )
            + "\n"
        )
    actual = run_chaincrf(
        f"crfsuite tag -pi -m {'native' if trainer == 'train' else 'model'} test.items"
    )
    assert_output_close(re.sub(r"@score.*\n", "", actual.stdout), expected)
    tagger.dump("dump")
    assert run_chaincrf("crfsuite dump model").stdout == Path("dump").read_text()


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"c1": 0.3, "c2": 0.1, "feature.possible_transitions": 1},
        {"feature.possible_states": 1},
        {"max_iterations": 10},
    ],
)
def test_crfsuite_learn_has_same_feature_count_and_at_most_peer_loss(parameters):
    expected = train_crfsuite(parameters)
    flags = " ".join(f"-p {name}={value}" for name, value in parameters.items())
    log = run_chaincrf(f"crfsuite learn {flags} train.items").stdout
    assert find_last_number(r"Number of features: (\d+)", log) == expected.featgen_num_features
    actual, loss = find_last_number(r"Loss: (\S+)", log), expected.last_iteration["loss"]
    assert actual <= loss * 1.0001
    assert "max_iterations" in parameters or actual >= loss * 0.999


def generate_pattern(rng):
    atoms = [r"\d", r"\a", r"\D", ".", "a", "1"]
    body = "".join(
        rng.choice(atoms) + rng.choice(["", "", "?", "?", "*"]) for _ in range(rng.randint(1, 5))
    )
    return rng.choice(["", "^"]) + body + rng.choice(["", "", "$"])


def test_generated_patterns_match_as_in_wapiti():
    rng = random.Random(0)
    lines = (f'u{index}:%m[0,0,"{generate_pattern(rng)}"]/%x[0,1]\n' for index in range(300))
    Path("generated").write_text("".join(lines))
    words = ("".join(rng.choices("ab12-", k=rng.randint(1, 7))) for _ in range(150))
    rows = (f"{word} {index} {rng.choice('AB')}\n" for index, word in enumerate(words))
    Path("words").write_text("".join(rows))
    run_program(WAPITI, "train -i 3 -1 0 -p generated words model")
    run_chaincrf("train words -t generated --dialect wapiti --max-iterations 3 -o native")
    run_chaincrf("convert native -o exported --to wapiti")
    for model in ("model", "exported"):
        command = f"label -s -m {model} words"
        assert_output_close(
            run_chaincrf(f"wapiti {command}").stdout, run_program(WAPITI, command).stdout
        )
    assert_output_close(
        run_chaincrf("wapiti label -p -s -m native words").stdout,
        run_program(WAPITI, "label -p -s -m exported words").stdout,
    )


def test_appended_patterns_give_the_objective_of_wapiti():
    Path("words").write_text("a A\nb B\n\nb B\na A\na B\n")
    Path("template").write_text("U:%x[0,0]\nB\n")
    run_program(WAPITI, "train -1 0 -2 1 -p template words old")
    flags = "train -1 0 -2 1 -e 0.00001 -w 0 -i 50 -m old -p template words new"
    actual, expected = run_chaincrf(f"wapiti {flags}").stderr, run_program(WAPITI, flags).stderr
    for pattern in (r"nb features: +(\d+)", r"obj=(\S+)"):
        assert find_last_number(pattern, actual) == find_last_number(pattern, expected)
