"""The tests of libchaincrf and libwapiti. `scripts/test-python` builds both and runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts"))


@pytest.fixture(scope="session")
def library_directory():
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"


@pytest.fixture(scope="session")
def run_chaincrf():
    """Returns a function that runs the command and returns its standard output."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "chaincrf", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.decode()

    return run_command
