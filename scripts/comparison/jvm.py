"""Calls chaincrf's libwapiti in a JVM, through `grobid/java/Driver.java`."""

import base64
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .measurement import Command, EngineError
from .workspace import ROOT

LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"


def encode_value(value: object) -> bytes:
    if value is None:
        return b"null"
    return base64.b64encode(str(value).encode("utf-16-be", "surrogatepass"))


@dataclass
class Jvm:
    process: subprocess.Popen[bytes]

    def call_method(self, name: str, *arguments: object) -> str | None:
        """Returns the result of a method of the driver, as a string."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b" ".join([name.encode(), *map(encode_value, arguments)]) + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        if not line:
            raise EngineError(f"the JVM exited with status {self.process.wait()} in {name}")
        if line == b"null\n":
            return None
        return base64.b64decode(line.strip(), validate=True).decode("utf-16-be", "surrogatepass")


def compile_driver(class_directory: Path) -> None:
    sources = sorted((ROOT / "grobid" / "java").rglob("*.java"))
    subprocess.run(["javac", "-d", class_directory, *sources], check=True)


@contextmanager
def start_jvm(class_directory: Path, library_directory: Path, *options: str) -> Iterator[Jvm]:
    library_path = (library_directory / f"libwapiti{LIBRARY_SUFFIX}").resolve()
    command: Command = ["java", *options, "-cp", class_directory, "Driver", library_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Jvm(process)
