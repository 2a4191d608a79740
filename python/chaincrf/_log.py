"""The record of a training run: its CRFsuite-format log, its metrics and its warnings."""

import pathlib
import sys
import warnings
from fractions import Fraction
from typing import Any, NamedTuple

# The name of an event, followed by its values. `python/src/log_events.rs` builds it.
LogEvent = tuple[Any, ...]


class TrainingWarning(UserWarning):
    """The training data or the parameters are valid, but probably not what was intended."""


def emit_warning(message: str, category: type[Warning] = TrainingWarning) -> None:
    """Warns at the closest caller outside this package."""
    package_directory, frame, stack_level = pathlib.Path(__file__).parent, sys._getframe(), 1
    while frame.f_back and pathlib.Path(frame.f_code.co_filename).parent == package_directory:
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


class LabelScore(NamedTuple):
    """The scores of one label on the holdout data.

    `match`, `model` and `ref` count the correct, predicted and gold tokens. `precision`, `recall`
    and `f1` are None if `ref` is 0.
    """

    match: int
    model: int
    ref: int
    precision: float | None
    recall: float | None
    f1: float | None


def _convert_performance(
    label_scores: list[tuple[str, tuple[int, int, int], tuple[float, float, float]]],
    macro_averages: list[float],
    token_counts: tuple[int, int],
    sequence_counts: tuple[int, int],
) -> dict[str, Any]:
    """Returns the scores on the holdout data, by python-crfsuite's keys."""
    info: dict[str, Any] = {
        "scores": {
            label: LabelScore(*counts, *(ratios if counts[2] else (None, None, None)))
            for label, counts, ratios in label_scores
        }
    }
    info.update(zip(("avg_precision", "avg_recall", "avg_f1"), macro_averages, strict=True))
    for key, (correct_count, count) in [
        ("item_accuracy", token_counts),
        ("instance_accuracy", sequence_counts),
    ]:
        accuracy = Fraction(correct_count, count or 1)
        info.update({key: accuracy, f"{key}_float": float(accuracy)})
    return info


class TrainLogParser:
    """Accumulates the log and the metrics of a training run. Pickles store its attributes.

    It has the name and interface of python-crfsuite's class, but takes its values from the
    library's events rather than from the text.
    """

    # The event that the next message marks. The trainer sets it before it passes the message on.
    _pending_event: LogEvent | None = None

    def __init__(self) -> None:
        self.log: list[str] = []
        self.iterations: list[dict[str, Any]] = []
        self.last_iteration: dict[str, Any] | None = None
        self.featgen_percent = -2
        self.featgen_num_features: int | None = None
        self.featgen_seconds: float | None = None
        self.training_seconds: float | None = None
        self.storing_seconds: float | None = None
        # The name of each event, and its start and end indices in `log`.
        self.events: list[tuple[str, int, int]] = []

    @property
    def last_log(self) -> str:
        """The text of the latest event."""
        return "".join(self.log[slice(*self.events[-1][1:])])

    def feed(self, line: str) -> str | None:
        """Records the next log message, and returns the name of the event that it completes."""
        self.log.append(line)
        event, self._pending_event = self._pending_event, None
        match event:
            case None:
                return None
            case ("trained", seconds):
                # python-crfsuite has no event here.
                self.training_seconds = seconds
                return None
            case ("featgen_progress", percent):
                self.featgen_percent = percent
            case ("featgen_end", feature_count, seconds):
                self.featgen_num_features, self.featgen_seconds = feature_count, seconds
            case ("iteration", metrics, performance):
                scores = _convert_performance(*performance) if performance else {"scores": {}}
                self.last_iteration = {**metrics, **scores}
                self.iterations.append(self.last_iteration)
            case ("end", seconds):
                self.storing_seconds = seconds
        name: str = event[0]
        # These two events mark the first line of the next event, so exclude it.
        end = len(self.log) - (name in ("prepared", "optimization_end"))
        self.events.append((name, self.events[-1][2] if self.events else 0, end))
        return name
