"""The fitted state of an estimator: a model, and values that are lazily derived from it."""

import json
import os
import pathlib
import tempfile
import weakref
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

from ._native import GpuTagger, Model
from ._types import Path
from .pycrfsuite import Tagger


class ModelFile(NamedTuple):
    name: Path | None


class ReadOnlyWeights(dict[tuple[str, str], float]):
    """A dict of weights that cannot be modified, since that would not change the model."""

    def _reject_modification(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("the weights of a fitted model are read-only; copy them with dict()")

    __setitem__ = __delitem__ = __ior__ = _reject_modification
    clear = pop = popitem = setdefault = update = _reject_modification

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _remove_temporary_file(path: pathlib.Path, owner_pid: int) -> None:
    # A forked child must not delete its parent's file.
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)


class Fitted:
    """A trained model. Pickles store the name of this class and of its module."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._temporary_file: ModelFile | None = None
        self._gpu_taggers: dict[int | None, GpuTagger] = {}

    @classmethod
    def from_file(cls, path: Path) -> Self:
        tagger = Tagger()
        tagger.open(path)
        return cls(tagger._require_model())

    def __reduce__(self) -> tuple[Any, ...]:
        return Fitted, (self.model,)

    @property
    def file_format(self) -> str:
        """The default file format: CRFsuite's, unless it cannot store a part of the model."""
        settings = json.loads(self.model.get_settings())
        has_plain_layout = settings["kind"] == "crf" and not settings.get("boundaries")
        is_plain = has_plain_layout and not (self.model.takes_rows() or self.model.get_scheme())
        return "crfsuite" if is_plain else "chaincrf"

    @cached_property
    def file_size(self) -> int:
        try:
            return len(self.model.export(self.file_format))
        except ValueError:
            return len(self.model.export("chaincrf"))

    @cached_property
    def tagger(self) -> Tagger:
        tagger = Tagger()
        tagger._set_model(self.model)
        return tagger

    @cached_property
    def state_weights(self) -> dict[tuple[str, str], float]:
        return ReadOnlyWeights(self.model.get_state_weights())

    @cached_property
    def transition_weights(self) -> dict[tuple[str, str], float]:
        return ReadOnlyWeights(self.model.get_transition_weights())

    def get_gpu_tagger(self, device: int | None) -> GpuTagger:
        """Uploads the model to the adapter `device` on first use."""
        if device not in self._gpu_taggers:
            self._gpu_taggers[device] = GpuTagger(self.model, device)
        return self._gpu_taggers[device]

    def get_temporary_file(self, keep_file: bool) -> ModelFile:
        """Writes the file on first use. Unless `keep_file`, the file is deleted with `self`."""
        if self._temporary_file is None:
            data = self.model.export(self.file_format)
            with tempfile.NamedTemporaryFile(suffix=f".{self.file_format}", delete=False) as file:
                if not keep_file:
                    weakref.finalize(
                        self, _remove_temporary_file, pathlib.Path(file.name), os.getpid()
                    )
                file.write(data)
            self._temporary_file = ModelFile(file.name)
        return self._temporary_file
