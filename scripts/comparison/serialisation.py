"""Converts the dataclasses to and from the JSON of `--json` and `--peer-results`."""

from dataclasses import asdict
from typing import Any

from .measurement import Measurement
from .results import Result

# The JSON key of each dataclass field that is not stored under its own name.
JSON_KEYS = {
    "stop_reason": "cut",
    "weight_count": "weights",
    "token_count": "tokens",
    "label_count": "labels",
    "peer_runs": "peers",
    "chaincrf_run": "own",
    "thread_count": "threads",
    "path_count": "paths",
    "prefix_length": "head",
    "cover_all_labels": "every_label",
    "peer_algorithm": "trainer",
    "peer_max_iterations": "iterations",
}
FIELD_NAMES = {key: name for name, key in JSON_KEYS.items()}


def to_json(instance: Measurement | Result) -> dict[str, Any]:
    def build_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {JSON_KEYS.get(name, name): value for name, value in fields}

    return asdict(instance, dict_factory=build_object)


def parse_measurement(json_object: dict[str, Any]) -> Measurement:
    return Measurement(**{FIELD_NAMES.get(key, key): value for key, value in json_object.items()})
