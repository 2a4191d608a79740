import os
from pathlib import Path

import pytest
from helpers import ROOT, extract_features, read_corpus

import chaincrf


@pytest.fixture(scope="session")
def word_data():
    """`(X, y, X_test, y_test)` with words as tokens: 200 training and 150 test references."""
    directory = ROOT / "datasets" / "references"
    (X, y), test_split = read_corpus(directory / "train.txt"), read_corpus(directory / "test.txt")
    return X[:200], y[:200], *test_split


@pytest.fixture(scope="session")
def feature_data(word_data):
    """`word_data` with feature dicts as tokens."""
    X, y, X_test, y_test = word_data
    return list(map(extract_features, X)), y, list(map(extract_features, X_test)), y_test


@pytest.fixture(scope="session")
def crf(feature_data):
    return chaincrf.CRF(c1=0.1, c2=0.1, max_iterations=30).fit(*feature_data[:2])


@pytest.fixture
def shared_directory():
    if "CHAINCRF_SHARED" not in os.environ:
        pytest.skip("CHAINCRF_SHARED is not set")
    return Path(os.environ["CHAINCRF_SHARED"])
