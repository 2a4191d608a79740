"""A command-line wrapper that runs python-crfsuite on column text.

    crfsuite.py train SETTINGS_JSON TEMPLATE DATA MODEL
    crfsuite.py tag TEMPLATE MODEL DATA

Sequences are passed one at a time, so the peak memory is only CRFsuite's plus the
interpreter's. The last line on standard error gives the time spent inside CRFsuite.
"""

import json
import sys
import time
from pathlib import Path

import pycrfsuite

from comparison.column_text import Template, read_sequences


class Trainer(pycrfsuite.BaseTrainer):  # type: ignore[misc]
    """Prints each event immediately for wall-clock timing. CRFsuite's log has only CPU times."""

    def __init__(self, algorithm: str, parameters: dict[str, float]) -> None:
        super().__init__(algorithm, parameters, verbose=False)
        self.stage = "features"
        # During a probe run: the end time and the line search trial count of each iteration.
        self.probe_samples: list[tuple[float, int]] | None = None

    def message(self, message: str) -> None:
        name, _, value = message.strip().partition(": ")
        if self.probe_samples is not None:
            if name == "Line search trials":
                self.probe_samples.append((time.perf_counter(), int(value)))
        elif name.startswith("*****"):
            self.stage = "iteration"
        elif name == "Number of features":
            self.stage = "calibration"
            print(f"weights {value}", flush=True)
        elif self.stage == "calibration":
            # Each "start" line resets the timer, so that CRFsuite's setup time is excluded.
            print("start", flush=True)
        elif name == "Loss" and self.stage == "iteration":
            self.stage = "between"
            print(f"obj={value}", flush=True)
        elif "maximum number of iterations" in name and name.startswith("L-BFGS"):
            print("out of iterations", flush=True)

    def set_time_limit(self, seconds: float) -> None:
        """Lowers `max_iterations` to fit in `seconds`, because a killed run saves no model."""
        self.probe_samples, max_iterations = [], self.get("max_iterations")
        self.set("max_iterations", 2)
        self.train("")
        if len(self.probe_samples) == 2:
            (first_time, _), (second_time, trial_count) = self.probe_samples
            max_iterations = min(
                max_iterations, max(2, int(seconds * trial_count / (second_time - first_time)))
            )
        self.set("max_iterations", max_iterations)
        self.probe_samples = None


def train_model(settings_json: str, template_path: str, data_path: str, model_path: str) -> float:
    settings, expand = json.loads(settings_json), Template(Path(template_path)).expand
    trainer = Trainer(settings["algorithm"], settings["parameters"])
    for rows in read_sequences(Path(data_path)):
        trainer.append(expand(rows), [row[-1] for row in rows])
    if settings.get("seconds"):
        trainer.set_time_limit(settings["seconds"])
    start_time = time.perf_counter()
    trainer.train(model_path)
    return time.perf_counter() - start_time


def tag_file(template_path: str, model_path: str, data_path: str) -> float:
    tagger, expand, seconds = pycrfsuite.Tagger(), Template(Path(template_path)).expand, 0.0
    tagger.open(model_path)
    for rows in read_sequences(Path(data_path)):
        items = pycrfsuite.ItemSequence(expand(rows))
        start_time = time.perf_counter()
        labels = tagger.tag(items)
        seconds += time.perf_counter() - start_time
        print("".join(f"{row[-1]}\t{label}\n" for row, label in zip(rows, labels, strict=True)))
    return seconds


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    crfsuite_seconds = train_model(*arguments) if mode == "train" else tag_file(*arguments)
    print(f"seconds {crfsuite_seconds}", file=sys.stderr)
