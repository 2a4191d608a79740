"""Test data, and reference computations that do not depend on chaincrf's decoder."""

import itertools
import lzma
import math
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]


def read_corpus(path):
    """Returns the word sequences (first column) and the label sequences (last column)."""
    text = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    blocks = [block.split("\n") for block in text.decode().strip().split("\n\n")]
    return [[[line.split(" ")[column] for line in block] for block in blocks] for column in (0, -1)]


def extract_features(words):
    return [
        {
            "bias": 1.0,
            "word": word.lower(),
            "title": word.istitle(),
            "length": len(word) / 10,
            "ends": [word[-2:], word[-3:]],
            "near": {
                "before": words[index - 1] if index else "",
                "after": "".join(words[index + 1 : index + 2]),
            },
        }
        for index, word in enumerate(words)
    ]


def generate_embeddings(sequence_count, column_count, seed=0):
    """Returns matrices and labels. The rows form one Gaussian cluster for each of three labels."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(3, column_count)) * 0.3
    label_ids = [rng.integers(3, size=rng.integers(1, 9)) for _ in range(sequence_count)]
    X = [centres[ids] + rng.normal(size=(len(ids), column_count)) for ids in label_ids]
    return X, [["ABC"[label_id] for label_id in ids] for ids in label_ids]


def enumerate_paths(crf, tokens):
    """Returns `{path: probability}` by brute force. `tokens` are dicts of numbers."""
    states, transitions = crf.state_features_, crf.transition_features_
    weights = {
        path: math.exp(
            sum(transitions.get(pair, 0) for pair in itertools.pairwise(path))
            + sum(
                value * states.get((name, label), 0)
                for token, label in zip(tokens, path, strict=True)
                for name, value in token.items()
            )
        )
        for path in itertools.product(crf.classes_, repeat=len(tokens))
    }
    total = sum(weights.values())
    return {path: weight / total for path, weight in weights.items()}


def get_final_loss(crf):
    return crf.training_log_.last_iteration["loss"]


def compute_agreement(actual, expected):
    """Returns the fraction of tokens that have the same label in both arguments."""
    return np.mean(
        [
            left == right
            for actual_labels, expected_labels in zip(actual, expected, strict=True)
            for left, right in zip(actual_labels, expected_labels, strict=True)
        ]
    )
