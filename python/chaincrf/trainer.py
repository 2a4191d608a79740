"""The progress output of `CRF(verbose=True)`: plain lines, suitable for notebooks and log files."""

from typing import Any

from .pycrfsuite import Trainer

_COLUMN_FORMATS = {
    "num": "Iter {:<4}",
    "time": "time={:<6.2f}",
    "loss": "loss={:<10.2f}",
    "active_features": "active={:<8}",
    "feature_norm": "feature_norm={:<8.2f}",
    "avg_f1": "F1={:.3f}",
    "item_accuracy_float": "tokens={:.3f}",
    "instance_accuracy_float": "sequences={:.3f}",
}


class LinePerIterationTrainer(Trainer):
    """Prints a line for each iteration and, at the end, each label's held-out scores."""

    def on_iteration(self, log: str, info: dict[str, Any]) -> None:
        cells = (
            column_format.format(info[key])
            for key, column_format in _COLUMN_FORMATS.items()
            if key in info
        )
        self._print_log(" ".join(cells).rstrip() + "\n")

    def on_optimization_end(self, log: str) -> None:
        last_iteration = (self.logparser and self.logparser.last_iteration) or {}
        if scores := last_iteration.get("scores"):
            display_names = {
                label: label if label.isprintable() else repr(label) for label in sorted(scores)
            }
            width = max(map(len, ["Label", *display_names.values()]))
            self._print_log(f"\n{'Label':{width}}  Precision     Recall         F1    Support\n")
            for label, display_name in display_names.items():
                ratios = "".join(f"{ratio or 0:11.3f}" for ratio in scores[label][3:])
                self._print_log(f"{display_name:{width}}{ratios}{scores[label].ref:11}\n")
            self._print_log("\n")
        self._print_log(log)
