"""The data and model files that all engines share, and the scoring of tagger output."""

import hashlib
import lzma
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .column_text import compute_scores, read_sequences
from .measurement import Command, EngineError, Measurement, run_command
from .workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
RELEASE_BINARY = ROOT / "target" / "release" / "chaincrf"


@dataclass(frozen=True)
class CorpusSize:
    token_count: int
    label_count: int


@cache
def get_corpus_size(path: Path) -> CorpusSize:
    token_count, labels = 0, set()
    with path.open("rb") as lines:
        for line in lines:
            if not line.isspace():
                token_count += 1
                labels.add(line.rsplit(None, 1)[-1])
    return CorpusSize(token_count, len(labels))


def list_corpus_names(corpora_directory: Path) -> list[str]:
    paths = [*corpora_directory.glob("*/train.txt"), *corpora_directory.glob("*/train.txt.xz")]
    return sorted({path.parent.name for path in paths})


@dataclass(frozen=True)
class Workspace:
    """Each `prepare_*` method returns a path, and creates the file on first use if necessary."""

    corpora_directory: Path
    scratch_directory: Path
    repeat_count: int

    @property
    def tagged_path(self) -> Path:
        """The output file of every tagger."""
        return self.scratch_directory / "tagged.txt"

    def prepare_split(self, corpus: str, split: str) -> Path:
        """Decompresses `split` ("train" or "test") in advance, so that it is not timed."""
        plain_path = self.corpora_directory / corpus / f"{split}.txt"
        compressed_path = plain_path.with_suffix(".txt.xz")
        if plain_path.exists() or not compressed_path.exists():
            return plain_path
        path = self.scratch_directory / f"{corpus}-{split}.txt"
        if not path.exists():
            with lzma.open(compressed_path) as source, path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
        return path

    def prepare_training_data(self, workload: Workload) -> Path:
        full_path = self.prepare_split(workload.corpus, "train")
        prefix_length, cover_all_labels = workload.prefix_length, workload.cover_all_labels
        if prefix_length is None:
            return full_path
        path = self.scratch_directory / f"{workload.corpus}-{prefix_length}-{cover_all_labels}.txt"
        if not path.exists():
            seen_labels: set[str] = set()
            with path.open("w", encoding="utf-8") as file:
                for index, rows in enumerate(read_sequences(full_path)):
                    labels = {row[-1] for row in rows}
                    if index >= prefix_length and not cover_all_labels:
                        break
                    if index < prefix_length or not labels <= seen_labels:
                        file.write("".join(" ".join(row) + "\n" for row in rows) + "\n")
                    seen_labels |= labels
        return path

    def compute_cache_key(self, workload: Workload) -> str:
        """Identifies `workload`, its template and its data size, independently of their paths.

        Result files store the key, which depends on the order of the fields of `Workload`.
        """
        digest = hashlib.sha256(workload.template.read_bytes())
        digest.update(str(self.prepare_training_data(workload).stat().st_size).encode())
        fields = vars(workload) | {"template": digest.hexdigest()[:8]}
        return "-".join(str(value) for value in fields.values())

    def get_model_path(self, workload: Workload, engine: str) -> Path:
        return self.scratch_directory / f"{self.compute_cache_key(workload)}.{engine}"

    def prepare_copies(self, source: Path, copy_count: int) -> Path:
        """Concatenates `copy_count` copies of `source`."""
        path = self.scratch_directory / f"{source.parent.name}-{source.stem}-x{copy_count}.txt"
        if not path.exists():
            with path.open("wb") as file:
                file.writelines([source.read_bytes().rstrip(b"\n") + b"\n\n"] * copy_count)
        return path

    def prepare_tagging_input(self, workload: Workload) -> Path:
        """Repeats the test split to about a million tokens, or fewer if a peer would need 10 s."""
        test_path = self.prepare_split(workload.corpus, "test")
        label_count = get_corpus_size(self.prepare_training_data(workload)).label_count
        token_count = min(1e6, (5e8 if workload.features == "all" else 6e9) / label_count**2)
        copy_count = max(1, round(token_count / get_corpus_size(test_path).token_count))
        return self.prepare_copies(test_path, copy_count)

    def check_tagged_token_count(self, input_path: Path) -> None:
        # Bypass the cache, because every tagger overwrites `tagged_path`.
        actual = get_corpus_size.__wrapped__(self.tagged_path).token_count
        expected = get_corpus_size(input_path).token_count
        if actual != expected:
            raise EngineError(f"{actual} of {expected} tokens were tagged")

    def record_scores(self, result: Measurement, tag_command: Command, workload: Workload) -> None:
        """Tags the test split, if it exists, and stores the scores in `result`."""
        test_path = self.prepare_split(workload.corpus, "test")
        if test_path.exists():
            run_command([*tag_command, test_path], self.tagged_path)
            self.check_tagged_token_count(test_path)
            result.token_accuracy, result.entity_f1 = compute_scores(self.tagged_path)
