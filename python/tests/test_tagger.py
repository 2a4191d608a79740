"""Tests `chaincrf.Tagger`."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, extract_features

import chaincrf
from chaincrf import CRF, Tagger

TEMPLATE = "U0:%x[0,0]\nU1:%x[-1,0]\nB\n"
PEOPLE = "Zoë B-PER\nBrandt I-PER\nvisits O\n\U00010332a B-LOC\n. O\n\n"
TEXT = " Zoë  Brandt visits \U00010332a."


def run_command(*arguments):
    command = [sys.executable, "-m", "chaincrf", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagger")
    (directory / "train.txt").write_text(PEOPLE * 3, "utf-8")
    run_command("train", directory / "train.txt", "-o", directory / "model")
    return directory / "model"


@pytest.mark.parametrize("file_format", ["chaincrf", "wapiti", "crfpp", "crfsuite"])
def test_every_format_opens_from_path_bytes_and_pickle(word_data, tmp_path, file_format):
    X, y, X_test = (part[:20] for part in word_data[:3])
    template = None if file_format == "crfsuite" else TEMPLATE
    if template is None:
        X, X_test = (list(map(extract_features, part)) for part in (X, X_test))
    crf, path = CRF(template=template, max_iterations=5).fit(X, y), tmp_path / "model"
    crf.save(path, file_format)
    data = path.read_bytes()
    taggers = list(map(Tagger, [path, str(path), data, bytearray(data), memoryview(data)]))
    path.unlink()
    for tagger in [*taggers, pickle.loads(pickle.dumps(taggers[0]))]:
        assert sorted(tagger.labels) == sorted(crf.classes_)
        assert list(map(tagger.tag, X_test)) == list(crf.predict(X_test))


def test_text_has_character_offsets_and_tokens_have_token_offsets(model_path):
    tagger = Tagger(model_path)
    tokens = tagger.tokenize(TEXT)
    assert tokens == ["Zoë", "Brandt", "visits", "\U00010332a", "."]
    assert tagger.tag(TEXT) == tagger.tag(tokens) == ["B-PER", "I-PER", "O", "B-LOC", "O"]
    text_spans, token_spans = tagger.spans(TEXT), tagger.spans(tokens)
    assert [span.pop("probability") for span in text_spans] == [
        span.pop("probability") for span in token_spans
    ]
    assert text_spans == [
        {"start": 1, "end": 12, "label": "PER", "text": "Zoë  Brandt"},
        {"start": 20, "end": 22, "label": "LOC", "text": "\U00010332a"},
    ]
    assert token_spans == [
        {"start": 0, "end": 2, "label": "PER", "text": "Zoë Brandt"},
        {"start": 3, "end": 4, "label": "LOC", "text": "\U00010332a"},
    ]
    assert tagger.tag("") == tagger.spans(" ") == tagger.tag([]) == tagger.spans([]) == []


def test_span_probability_is_sum_over_paths(model_path):
    [paths] = chaincrf.load(model_path).predict_nbest([["Zoë", "Brandt", "x"]], 1000)
    expected = sum(p for path, p in paths if path[:2] == ["B-PER", "I-PER"] and path[2] != "I-PER")
    assert Tagger(model_path).spans("Zoë Brandt x")[0]["probability"] == pytest.approx(expected)


def test_model_of_features_has_spans_without_text(crf, feature_data):
    tagger = Tagger(crf.modelfile.name)
    spans = tagger.spans(feature_data[2][0])
    assert spans and all(span["text"] is None for span in spans)
    with pytest.raises(TypeError, match="no template"):
        tagger.tag("a text")


def test_invalid_arguments_raise_specific_errors(model_path):
    with pytest.raises(FileNotFoundError):
        Tagger(model_path.with_name("missing"))
    for source in [b"", model_path.read_bytes()[:-9], ROOT / "README.md"]:
        with pytest.raises(ValueError):
            Tagger(source)
    with pytest.raises(TypeError, match="path or the bytes"):
        Tagger(None)
    with pytest.raises(UnicodeEncodeError):
        Tagger(model_path).tag("\ud800")
    with pytest.raises(ValueError, match="found 2 columns"):
        Tagger(model_path).tag([["Zoë", "B-PER"]])


def test_threads_can_share_tagger(model_path):
    tagger, texts = Tagger(model_path), [TEXT[index % 20 :] * (index % 7) for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tagger.spans, texts)) == list(map(tagger.spans, texts))


def test_tagging_imports_only_native_module(model_path):
    script = (
        "import os, sys; before = set(sys.modules); import chaincrf\n"
        "chaincrf.Tagger(sys.argv[1]).spans('Zoë')\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, model_path], text=True)
    assert output.split() == ["chaincrf", "chaincrf._native"]
