"""Trains a named-entity tagger, scores it, saves it and tags a new sentence.

    python entities.py [TRAIN TEST]

The files have a word first and a BIO label last on each line, and a blank line after each
sentence. Without them, the sentences are generated from a few patterns.
"""

import random
import sys
from pathlib import Path

import chaincrf
from chaincrf import metrics

Sentences = list[list[str]]

PATTERNS = [
    "PER moved to LOC last spring .",
    "ORG opened an office in LOC .",
    "PER has worked for ORG since May .",
    "In LOC , PER met the board of ORG .",
    "Shares of ORG fell on Monday , said PER .",
]
SYLLABLES = ["an", "bel", "cor", "da", "el", "fi", "gon", "ha", "is", "lu", "mor", "ne", "ta", "vi"]


def generate_sentences(sentence_count: int, seed: int) -> tuple[Sentences, Sentences]:
    """Returns synthetic sentences about persons, locations and organisations, and their labels."""
    rng = random.Random(seed)

    def generate_name() -> str:
        return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 3))).title()

    def fill_slot(slot: str) -> list[tuple[str, str]]:
        organisation = [generate_name(), rng.choice(["Bank", "Motors", "Ltd"])]
        words = {
            "PER": [generate_name(), generate_name()],
            "LOC": [generate_name()],
            "ORG": organisation,
        }.get(slot)
        if words is None:
            return [(slot, "O")]
        return [(word, f"{'I' if index else 'B'}-{slot}") for index, word in enumerate(words)]

    patterns = rng.choices(PATTERNS, k=sentence_count)
    return split_columns(
        [[pair for slot in pattern.split() for pair in fill_slot(slot)] for pattern in patterns]
    )


def read_sentences(path: str) -> tuple[Sentences, Sentences]:
    rows: list[list[tuple[str, str]]] = [[]]
    for line in Path(path).read_text(encoding="utf-8-sig").split("\n"):
        if fields := line.split():
            rows[-1].append((fields[0], fields[-1]))
        elif rows[-1]:
            rows.append([])
    return split_columns(rows)


def split_columns(rows: list[list[tuple[str, str]]]) -> tuple[Sentences, Sentences]:
    return [[word for word, _ in row] for row in rows], [
        [label for _, label in row] for row in rows
    ]


def extract_features(words: list[str]) -> list[dict[str, object]]:
    padded = ["<start>", *words, "<end>"]
    return [
        {
            "bias": 1.0,
            "word": word.lower(),
            "suffix": word[-3:],
            "capital": word[0].isupper(),
            "before": padded[index].lower(),
            "after": padded[index + 2].lower(),
        }
        for index, word in enumerate(words)
    ]


def main() -> None:
    data = [*map(read_sentences, sys.argv[1:])] or [
        generate_sentences(1000, seed=1),
        generate_sentences(200, seed=2),
    ]
    (train_sentences, train_labels), (test_sentences, test_labels) = data

    crf = chaincrf.CRF(c1=0.1, c2=0.1, max_iterations=100, scheme="bio")
    crf.fit(map(extract_features, train_sentences), train_labels)
    predicted = crf.predict(map(extract_features, test_sentences))
    print(f"entity F1: {metrics.entity_f1_score(test_labels, predicted):.3f}")

    crf.save("entities.model")
    tagger = chaincrf.load("entities.model")
    words = ["Ana", "Silva", "moved", "to", "Lisbon", "last", "spring", "."]
    for word, label in zip(words, tagger.predict_single(extract_features(words)), strict=True):
        print(f"{word:8}{label}")


if __name__ == "__main__":
    main()
