"""A drop-in replacement for python-crfsuite: `from chaincrf import pycrfsuite`."""

import math
import os
import pathlib
import sys
import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from . import _native
from ._job import Example, JobResult, TrainingJob
from ._log import LogEvent, TrainLogParser, emit_warning
from ._native import ItemSequence
from ._types import Labels, Path, Tokens

__all__ = ["BaseTrainer", "CRFSuiteError", "ItemSequence", "ParsedDump", "Tagger", "Trainer"]

# The CRFsuite release whose file format, parameters and log this module reproduces.
CRFSUITE_VERSION = "0.12.2"

Value = bool | int | float | str


class CRFSuiteError(ValueError):
    """Training has failed."""


class _NotFoundError(ValueError, RuntimeError):
    """An unknown label or an out-of-range position. python-crfsuite raises RuntimeError."""


class BaseTrainer:
    """Collects labelled sequences, and trains on them with one of CRFsuite's algorithms."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Subclasses written for python-crfsuite need not call `__init__`.
        self = super().__new__(cls)
        self._parameters = _native.Parameters("lbfgs")
        self._examples = []
        return self

    _parameters: _native.Parameters
    # Each example with its group.
    _examples: list[tuple[Example, int]]
    verbose = False

    def __init__(
        self,
        algorithm: str | None = None,
        params: Mapping[str, Value] | None = None,
        verbose: bool = True,
    ) -> None:
        if algorithm is not None:
            self.select(algorithm)
        self.set_params(params or {})
        self.verbose = verbose

    def message(self, message: str) -> None:
        """Receives each log message, and prints it if `verbose`."""
        if self.verbose:
            print(message, end="", flush=True)

    def append(self, xseq: Tokens, yseq: Labels, group: int = 0) -> None:
        """Adds a sequence and its labels. `train` can hold out one group."""
        example = _native.convert_example(xseq, yseq, len(self._examples))
        self._examples.append(((*example, 1.0), group))

    def clear(self) -> None:
        """Removes all appended sequences."""
        self._examples = []

    def select(self, algorithm: str, type: str = "crf1d") -> None:
        """Selects lbfgs, l2sgd, ap, pa or arow, and resets the parameters to its defaults."""
        if type not in ("crf1d", "1d"):
            raise ValueError(f"type must be 'crf1d', not {type!r}")
        self._parameters = _native.Parameters(str(algorithm).lower())

    def train(self, model: Path | bytes, holdout: int = -1) -> None:
        """Trains, and writes a CRFsuite model file unless `model` is empty.

        The group `holdout` is evaluated after each iteration, and not trained on. Ctrl-C writes
        the partially trained model, with the suffix `.partial` if `model` exists, and raises
        KeyboardInterrupt.
        """
        job = TrainingJob(
            [example for example, group in self._examples if holdout < 0 or group != holdout],
            uses_crfsuite_names=True,
        )
        job.output_path = os.fsdecode(model) or None
        if holdout >= 0:
            job.holdout_group = holdout
            job.holdout_examples = [
                example for example, group in self._examples if group == holdout
            ]
        try:
            _, interrupt, _ = self._run_job(job)
        except ValueError as error:
            # Do not wrap a ValueError subclass, which a callback may raise to stop training.
            if type(error) is not ValueError:
                raise
            raise CRFSuiteError(*error.args) from error
        if interrupt:
            raise interrupt

    def _run_job(self, job: TrainingJob) -> JobResult:
        return _native.train_model(self._parameters, job, self._handle_log, emit_warning)

    def _handle_log(self, message: str, event: LogEvent | None) -> None:
        self.message(message)

    def params(self) -> list[str]:
        """Returns the names of the algorithm's parameters."""
        return self._parameters.get_names()

    def get(self, name: str) -> Value:
        """Returns the value of a parameter."""
        return self._parameters.get(name)

    def set(self, name: str, value: Value) -> None:
        """Sets a parameter."""
        self._parameters.set(name, {"True": "1", "False": "0"}.get(str(value), str(value)))

    def get_params(self) -> dict[str, Value]:
        """Returns the value of every parameter."""
        return {name: self.get(name) for name in self.params()}

    def set_params(self, params: Mapping[str, Value]) -> None:
        """Sets several parameters."""
        for name, value in params.items():
            self.set(name, value)

    def help(self, name: str) -> str:
        """Returns the description of a parameter."""
        return self._parameters.get_help(name)


class Trainer(BaseTrainer):
    """A trainer that records its log in `logparser` and, if `verbose`, calls the `on_` methods."""

    logparser: TrainLogParser | None = None

    def _run_job(self, job: TrainingJob) -> JobResult:
        self.logparser = TrainLogParser()
        return super()._run_job(job)

    def _handle_log(self, message: str, event: LogEvent | None) -> None:
        if self.logparser:
            self.logparser._pending_event = event
        self.message(message)

    def message(self, message: str) -> None:
        if (parser := self.logparser) and (event := parser.feed(message)) and self.verbose:
            extra_arguments: dict[str, list[object]] = {
                "featgen_progress": [parser.featgen_percent],
                "iteration": [parser.last_iteration],
            }
            getattr(self, f"on_{event}")(parser.last_log, *extra_arguments.get(event, ()))

    def _print_log(self, log: str) -> None:
        """Prints the log text of an event."""
        super().message(log)

    on_start = on_featgen_end = on_prepared = on_prepare_error = _print_log
    on_optimization_end = on_end = _print_log

    def on_featgen_progress(self, log: str, percent: int) -> None:
        """Prints one step of the progress bar."""
        self._print_log(log)

    def on_iteration(self, log: str, info: dict[str, Any]) -> None:
        """Prints the log text of an iteration. `info` contains its metrics."""
        self._print_log(log)


@dataclass
class ParsedDump:
    """The contents of a CRFsuite model file. Ids are strings, and weights have six decimals."""

    header: dict[str, str]
    labels: dict[str, str]
    attributes: dict[str, str]
    transitions: dict[tuple[str, str], float]
    state_features: dict[tuple[str, str], float]


class _ThreadState(threading.local):
    """The current sequence of one thread, and its lazily computed marginals."""

    sequence: Tokens = ()
    marginals: list[dict[str, float]] | None = None


class Tagger:
    """Labels sequences with a model. Threads may share one; each has its own current sequence."""

    # Pickles store these attribute names.
    _model: _native.Model | None
    # The contents of the model file, if it was in CRFsuite's format.
    _file: bytes | None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        self._set_model(None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread_state"}

    def _set_model(
        self, model: _native.Model | None, file_bytes: bytes | None = None
    ) -> closing[Self]:
        self._model, self._file, self._thread_state = model, file_bytes, _ThreadState()
        return closing(self)

    def _require_model(self) -> _native.Model:
        if self._model is None:
            raise ValueError("the tagger has no model; call open() first")
        return self._model

    def open(self, name: Path | bytes) -> closing[Self]:
        """Opens a model file. The result can be used in a `with` statement."""
        # Read the file instead of memory-mapping it, because it may be overwritten while in use.
        path = pathlib.Path(os.fsdecode(name))
        return self._load_model(path.read_bytes(), path)

    def open_inmemory(self, value: bytes) -> closing[Self]:
        """Opens a model from the contents of a model file."""
        return self._load_model(value)

    def _load_model(self, data: bytes, path: Path | None = None) -> closing[Self]:
        return self._set_model(_native.Model(data, path), data if data[:4] == b"lCRF" else None)

    def close(self) -> None:
        """Releases the model."""
        self._set_model(None)

    def labels(self) -> list[str]:
        """Returns the model's labels."""
        return self._require_model().get_labels()

    def set(self, xseq: Tokens) -> None:
        """Sets the current sequence, which `tag`, `probability` and `marginal` operate on."""
        state = self._thread_state
        state.sequence, state.marginals = self._require_model().convert_sequence(xseq), None

    def _set_unconverted(self, xseq: Tokens) -> None:
        """Like `set`, but defers the conversion until the sequence is used."""
        self._thread_state.sequence, self._thread_state.marginals = xseq, None

    def tag(self, xseq: Tokens | None = None) -> list[str]:
        """Returns the best labels for `xseq`, which becomes the current sequence."""
        if xseq is not None:
            self.set(xseq)
        return self._require_model().decode_sequence(self._thread_state.sequence)

    def probability(self, yseq: Labels) -> float:
        """Returns the probability that the current sequence has the labels `yseq`."""
        model = self._require_model()
        try:
            return math.exp(model.compute_log_probability(self._thread_state.sequence, yseq))
        except ValueError as error:
            raise _NotFoundError(*error.args) from None

    def marginal(self, y: str | bytes, pos: int) -> float:
        """Returns the probability that token `pos` of the current sequence has the label `y`."""
        state, y = self._thread_state, y.decode() if isinstance(y, bytes) else y
        if state.marginals is None:
            state.marginals = self._require_model().decode_sequence(state.sequence, marginals=True)
        if not 0 <= pos < len(state.marginals):
            raise _NotFoundError(f"pos {pos} is out of range for {len(state.marginals)} tokens")
        if y not in state.marginals[pos]:
            raise _NotFoundError(f"the model has no label {y!r}")
        return state.marginals[pos][y]

    def _to_crfsuite_bytes(self) -> bytes:
        return self._file or self._require_model().export("crfsuite")

    def dump(self, filename: Path | None = None) -> None:
        """Writes the model as text, to a file or to standard output."""
        text = _native.dump_crfsuite_model(self._to_crfsuite_bytes())
        if filename is None:
            sys.stdout.write(text.decode(errors="backslashreplace"))
        else:
            _native.write_text_file(filename, text)

    def info(self) -> ParsedDump:
        """Returns the model's header, labels, attributes and weights."""
        header, labels, attributes, transitions, states = _native.parse_crfsuite_model(
            self._to_crfsuite_bytes()
        )
        return ParsedDump(
            dict(header),
            {name: str(index) for index, name in enumerate(labels)},
            {name: str(index) for index, name in enumerate(attributes)},
            {
                (labels[source], labels[target]): round(weight, 6)
                for source, target, weight in transitions
            },
            {
                (attributes[source], labels[target]): round(weight, 6)
                for source, target, weight in states
            },
        )
