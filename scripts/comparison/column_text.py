"""Reads column text, expands templates and scores tagger output.

This module is independent of chaincrf, so matching weight counts and objectives also validate
chaincrf's reader.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

Sequence = list[list[str]]

MACRO_PATTERN = re.compile(r"%x\[(-?\d+),(\d+)\]")


def read_sequences(path: Path) -> Iterator[Sequence]:
    """Yields the rows of each sequence. Only ASCII whitespace separates columns."""
    with path.open("rb") as lines:
        for is_sequence, rows in groupby(map(bytes.split, lines), key=bool):
            if is_sequence:
                yield [[cell.decode() for cell in row] for row in rows]


class Template:
    """A CRF++ template that has only `U` lines with `%x` macros, and a plain `B`."""

    def __init__(self, path: Path) -> None:
        self.lines: list[tuple[str, list[tuple[int, int]]]] = []
        for line in path.read_text(encoding="utf-8").splitlines():
            if line in ("", "B") or line.startswith("#"):
                continue
            if not line.startswith("U") or "%" in MACRO_PATTERN.sub("", line):
                raise ValueError(f"{path}: the line {line!r} is not supported for CRFsuite")
            macros = [(int(offset), int(column)) for offset, column in MACRO_PATTERN.findall(line)]
            self.lines.append((MACRO_PATTERN.sub("%s", line), macros))

    def expand(self, rows: Sequence) -> list[tuple[str, ...]]:
        """Returns the attributes of each token."""
        max_offset = max(
            (abs(offset) for _, macros in self.lines for offset, _ in macros), default=0
        )
        start_padding = [f"_B{index}" for index in range(-max_offset, 0)]
        end_padding = [f"_B+{index + 1}" for index in range(max_offset)]
        padded = [[*start_padding, *column, *end_padding] for column in zip(*rows, strict=True)]
        attributes = []
        for line_format, macros in self.lines:
            shifted = [
                padded[column][max_offset + offset :][: len(rows)] for offset, column in macros
            ]
            values = zip(*shifted, strict=True) if macros else [()] * len(rows)
            attributes.append([line_format % value for value in values])
        return list(zip(*attributes, strict=True))


def extract_spans(labels: list[str]) -> set[tuple[int, int, str]]:
    """Returns the start, end and type of each span, by conlleval's rules."""
    spans: list[tuple[int, int, str]] = []
    previous = "O"
    for index, label in enumerate(labels):
        if label[0] in "IME" and previous[0] in "BIM" and label[2:] == previous[2:]:
            spans[-1] = (spans[-1][0], index + 1, label[2:])
        elif label != "O":
            spans.append((index, index + 1, label[2:]))
        previous = label
    return set(spans)


def compute_scores(tagged_path: Path) -> tuple[float, float | None]:
    """Returns the token accuracy, and the entity F1 if the labels mark spans.

    The last two columns of `tagged_path` are the gold and the predicted label.
    """
    token_count = correct_count = span_count = matched_count = 0
    gold_labels: set[str] = set()
    for rows in read_sequences(tagged_path):
        gold, predicted = [row[-2] for row in rows], [row[-1] for row in rows]
        gold_labels.update(gold)
        token_count += len(gold)
        correct_count += sum(
            expected == actual for expected, actual in zip(gold, predicted, strict=True)
        )
        gold_spans, predicted_spans = extract_spans(gold), extract_spans(predicted)
        span_count += len(gold_spans) + len(predicted_spans)
        matched_count += len(gold_spans & predicted_spans)
    has_span_labels = all(re.fullmatch(r"O|[BIMES](-.*)?", label) for label in gold_labels)
    return (
        correct_count / token_count,
        2 * matched_count / span_count if has_span_labels and span_count else None,
    )
