"""The scikit-learn estimator."""

import json
import numbers
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from ._extra import require_extra

with require_extra("chaincrf.CRF"):
    import numpy as np
    from numpy.typing import NDArray
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError
    from sklearn.utils import check_random_state

from . import _native
from ._fitted import Fitted, ModelFile
from ._job import (
    Lexicons,
    PenaltySearch,
    TrainingJob,
    list_lexicons,
    resolve_thread_count,
    zip_examples,
)
from ._log import TrainLogParser, emit_warning
from ._peer_pickles import convert_estimator_state
from ._settings import collect_parameters, convert_penalties, encode_settings, scale_penalties
from ._types import AllowedLabels, Path, Tokens
from .metrics import flat_accuracy_score
from .pycrfsuite import Tagger, Trainer
from .trainer import LinePerIterationTrainer

# Maps each estimator parameter to its name in CRFsuite.
_CRFSUITE_PARAMETER_NAMES = {
    "min_freq": "feature.minfreq",
    "all_possible_states": "feature.possible_states",
    "all_possible_transitions": "feature.possible_transitions",
    "pa_type": "type",
    **{
        f"calibration_{name}": f"calibration.{name}"
        for name in ("eta", "rate", "samples", "candidates", "max_trials")
    },
    **{
        name: name
        for name in (
            *("c1", "c2", "max_iterations", "num_memories", "epsilon", "period", "delta"),
            *("linesearch", "max_linesearch", "c", "error_sensitive", "averaging"),
            *("variance", "gamma"),
        )
    },
}


def _validate_sequences(X: Iterable[Tokens]) -> Iterable[Tokens]:
    """Returns `X`. Rejects a sparse matrix, whose rows would be read as one-token sequences."""
    if hasattr(X, "tocsr"):
        raise TypeError(
            "X must contain one matrix per sequence, but is a single sparse matrix; "
            "split it with chaincrf.split_rows"
        )
    return X


def _has_contents(path: Path) -> bool:
    """Returns whether `path` exists, and is neither an empty file nor a character device."""
    file = pathlib.Path(path)
    if file.is_char_device():
        return False
    return file.exists() and not (file.is_file() and file.stat().st_size == 0)


def _to_object_array(results: list[list[Any]]) -> NDArray[np.object_]:
    """Like `np.array(answers, dtype=object)`, but skips its slow shape inference."""
    if len(set(map(len, results))) == 1:
        return np.array(results, dtype=object)
    return np.fromiter(results, dtype=object, count=len(results))


class CRF(BaseEstimator):  # type: ignore[misc]
    """A linear-chain conditional random field, with the interface of `sklearn_crfsuite.CRF`.

    A sequence is a list of feature dicts, a list of rows for `template`, or a dense or sparse
    matrix with a row for each token.

    Parameters
    ----------
    algorithm
        "lbfgs" (the default), "l2sgd", "ap", "pa" or "arow". The parameters from `min_freq` to
        `gamma` are CRFsuite's; None selects the default. See `pycrfsuite.Trainer.help`.
    verbose
        Print a line for each iteration.
    model_filename
        The path at which `fit` saves the model. An unfitted estimator loads its model from it.
        A clone never trains from that file, and does not replace the model of its original.
    keep_tempfiles
        Never delete the temporary file that `modelfile` creates.
    trainer_cls
        A subclass of `chaincrf.pycrfsuite.Trainer`, to receive the log.
    template
        The template that expands rows of strings to attributes: its text, its path, or "builtin".
        If neither `c1` nor `c2` is given, the defaults are the command's, as with `settings={}`.
    lexicons
        Gazetteers for `template`: a list of paths, or a dict from a name to a path or to entries.
    settings
        A dict of the command's training flags, such as `{"algorithm": "rprop", "min_count": 2}`.
        With it, the defaults are the command's rather than CRFsuite's. A parameter that is not
        None overrides it.
    scheme
        "bio", "bioes", "bmes" or "grobid", to predict only well-formed spans, or "none". With the
        command's defaults, None selects the scheme that the labels follow.
    partial_labels
        Accept a set of candidate labels, or None for any label, as a token's entry in `y`.
    warm_start
        Continue training from the current model, adding the new data's labels and attributes.
    init_as
        "prior" centres the penalties of a warm start on the current weights, which retains what
        the model has learnt. "start" only starts from them.
    gap
        Also stop "lbfgs" when the objective is within this fraction of its minimum. Test scores
        are final at about 0.03. None leaves only CRFsuite's rules.
    patience
        Stop when the score on `X_dev` has not improved for this many iterations, and keep the best
        weights. The score is entity F1 for span labels, and otherwise token accuracy.
    backend
        The training backend: "auto", "cpu", "gpu" or "scalar".
    predict_backend
        "cpu" or "gpu": where `predict`, `predict_marginals` and `score` decode.
    device
        The GPU's index in `chaincrf devices`. The default is `CHAINCRF_DEVICE`, or else the first.
    n_jobs
        The number of threads; None or -1 uses all cores. It does not change the result.
    random_state
        The seed for shuffling the training sequences.
    """

    # Pickles store these attribute names.
    _fitted: Fitted | None = None
    training_log_: TrainLogParser | None = None
    # The result of `tune`.
    tuning_: dict[str, Any] | None = None
    # The value of `scheme` that `_fitted` reflects.
    _applied_scheme: str | None = None
    _is_clone = False
    # For a clone: the model file of its original, which it must not replace.
    _protected_path: Path | None = None
    # A path that had no model when this estimator was first cloned. A file there is a clone's.
    _clone_output_path: Path | None = None
    # The defaults for older pickles.
    init_as = "prior"
    gap: float | None = None
    predict_backend = "cpu"
    device: int | None = None
    lexicons: Lexicons | None = None
    settings: Mapping[str, Any] | None = None
    patience: int | None = None

    def __init__(
        self,
        algorithm: str | None = None,
        min_freq: float | None = None,
        all_possible_states: bool | None = None,
        all_possible_transitions: bool | None = None,
        c1: float | None = None,
        c2: float | None = None,
        max_iterations: int | None = None,
        num_memories: int | None = None,
        epsilon: float | None = None,
        period: int | None = None,
        delta: float | None = None,
        linesearch: str | None = None,
        max_linesearch: int | None = None,
        calibration_eta: float | None = None,
        calibration_rate: float | None = None,
        calibration_samples: int | None = None,
        calibration_candidates: int | None = None,
        calibration_max_trials: int | None = None,
        pa_type: int | None = None,
        c: float | None = None,
        error_sensitive: bool | None = None,
        averaging: bool | None = None,
        variance: float | None = None,
        gamma: float | None = None,
        verbose: bool = False,
        model_filename: Path | None = None,
        keep_tempfiles: bool = False,
        trainer_cls: type[Trainer] | None = None,
        *,
        template: Path | None = None,
        lexicons: Lexicons | None = None,
        settings: Mapping[str, Any] | None = None,
        scheme: str | None = None,
        partial_labels: bool = False,
        warm_start: bool = False,
        init_as: str = "prior",
        gap: float | None = None,
        patience: int | None = None,
        backend: str = "auto",
        predict_backend: str = "cpu",
        device: int | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.algorithm = algorithm
        self.min_freq = min_freq
        self.all_possible_states = all_possible_states
        self.all_possible_transitions = all_possible_transitions
        self.c1 = c1
        self.c2 = c2
        self.max_iterations = max_iterations
        self.num_memories = num_memories
        self.epsilon = epsilon
        self.period = period
        self.delta = delta
        self.linesearch = linesearch
        self.max_linesearch = max_linesearch
        self.calibration_eta = calibration_eta
        self.calibration_rate = calibration_rate
        self.calibration_samples = calibration_samples
        self.calibration_candidates = calibration_candidates
        self.calibration_max_trials = calibration_max_trials
        self.pa_type = pa_type
        self.c = c
        self.error_sensitive = error_sensitive
        self.averaging = averaging
        self.variance = variance
        self.gamma = gamma
        self.verbose = verbose
        self.model_filename = model_filename
        self.keep_tempfiles = keep_tempfiles
        self.trainer_cls = trainer_cls
        self.template = template
        self.lexicons = lexicons
        self.settings = settings
        self.scheme = scheme
        self.partial_labels = partial_labels
        self.warm_start = warm_start
        self.init_as = init_as
        self.gap = gap
        self.patience = patience
        self.backend = backend
        self.predict_backend = predict_backend
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Iterable[Tokens],
        y: Iterable[AllowedLabels],
        X_dev: Iterable[Tokens] | None = None,
        y_dev: Iterable[AllowedLabels] | None = None,
        sample_weight: Iterable[float] | None = None,
    ) -> Self:
        """Trains on the sequences `X`, with the labels `y` and a weight for each sequence.

        `X_dev` and `y_dev` are evaluated after each iteration, and not trained on. Any argument
        may be a generator. Ctrl-C keeps the partially trained model and raises KeyboardInterrupt.
        """
        return self._train_model(X, y, X_dev, y_dev, sample_weight, None)

    def tune(
        self,
        X: Iterable[Tokens],
        y: Iterable[AllowedLabels],
        X_dev: Iterable[Tokens] | None = None,
        y_dev: Iterable[AllowedLabels] | None = None,
        sample_weight: Iterable[float] | None = None,
        *,
        c1: float | Iterable[float] | None = None,
        c2: float | Iterable[float] | None = None,
        folds: int | None = None,
        fixed_grid: bool = False,
    ) -> Self:
        """Searches the penalties as `chaincrf tune` does, sets the best ones, and fits with them.

        `c1` and `c2` list the values to try; if only one is given, the other is 0. Unless
        `fixed_grid`, the search continues beyond a best value that is the highest or the lowest.
        Candidates are scored over `folds` folds, or else on `X_dev`, or else on a part of `X`.
        `tuning_` then has their scores.
        """
        if folds is not None and folds < 2:
            raise ValueError(f"folds must be None or at least 2, not {folds}")
        search = PenaltySearch(scale_penalties(c1, 1), scale_penalties(c2, 2), folds, fixed_grid)
        return self._train_model(X, y, X_dev, y_dev, sample_weight, search)

    def _train_model(
        self,
        X: Iterable[Tokens],
        y: Iterable[AllowedLabels],
        X_dev: Iterable[Tokens] | None,
        y_dev: Iterable[AllowedLabels] | None,
        sample_weight: Iterable[float] | None,
        search: PenaltySearch | None,
    ) -> Self:
        if self.patience is not None and (self.patience < 1 or X_dev is None):
            raise ValueError(f"patience={self.patience} must be at least 1, and requires X_dev")
        job = TrainingJob(
            zip_examples(sample_weight, X=_validate_sequences(X), y=y),
            template=self.template,
            lexicons=list_lexicons(self.lexicons),
            settings=encode_settings(self._resolve_settings()),
            patience=self.patience,
            search=search,
            partial_labels=self.partial_labels,
            scheme=self.scheme,
            backend=self.backend,
            device=self._validate_device(),
            thread_count=resolve_thread_count(self.n_jobs),
            seed=self._resolve_seed(),
            init_as=self.init_as,
            gap=self.gap,
        )
        if X_dev is not None and y_dev is not None:
            job.holdout_examples = zip_examples(X_dev=_validate_sequences(X_dev), y_dev=y_dev)
        elif X_dev is not None or y_dev is not None:
            raise ValueError("X_dev and y_dev must be given together")
        # A clone's file may hold the model of another fold, which was trained on its test data.
        has_clone_file = self._is_clone or (
            self.model_filename is not None and self.model_filename == self._clone_output_path
        )
        has_own_model = not has_clone_file or self.training_log_ is not None
        if self.warm_start and has_own_model and (previous := self._get_fitted()):
            job.initial_model = previous.model
            # Prefer the model's copy of the same template, which also records its dialect.
            if self.template == previous.model.get_template():
                job.template = None
        if (output_path := self._get_output_path()) is not None:
            _native.check_output_path(output_path)
        elif self.model_filename is not None:
            emit_warning(
                f"a clone does not replace {self.model_filename}, the model file of its original "
                "estimator; call save() to write it"
            )
        trainer = self._create_trainer()
        model, interrupt, search_result = trainer._run_job(job)
        self._fitted, self.training_log_ = Fitted(model), trainer.logparser
        self._applied_scheme = self.scheme
        if search_result is not None:
            self._apply_search_result(json.loads(search_result))
        if output_path is not None:
            saved_path = model.save_trained(output_path, self._fitted.file_format, bool(interrupt))
            if interrupt:
                interrupt.add_note(f"saved the last accepted point to {saved_path}")
        if interrupt:
            raise interrupt
        return self

    def _resolve_settings(self) -> Mapping[str, Any] | None:
        """Returns the command's flags to train with, or None for CRFsuite's defaults."""
        has_default_penalty = (
            self.c1 is None and self.c2 is None and self.algorithm in (None, "lbfgs", "l2sgd")
        )
        if self.settings is None and self.template is not None and has_default_penalty:
            return {}
        return self.settings

    def _apply_search_result(self, result: dict[str, Any]) -> None:
        """Sets `tuning_`, and the parameters with which `fit` trains the same model."""
        # Setting a penalty would otherwise select CRFsuite's defaults.
        self.settings = self._resolve_settings()
        algorithm = self.algorithm and str(self.algorithm).lower()
        self.set_params(**convert_penalties(result["best"], algorithm))
        for candidate in [*result["candidates"], result["best"]]:
            candidate |= convert_penalties(candidate, "lbfgs")
        self.tuning_ = result

    def __sklearn_clone__(self) -> Self:
        clone: Self = super().__sklearn_clone__()
        path, clone._is_clone = self.model_filename, True
        if self._is_clone or path is None:
            clone._protected_path = self._protected_path
        elif self._fitted is None and (path == self._clone_output_path or not _has_contents(path)):
            self._clone_output_path = path
        else:
            clone._protected_path = path
        return clone

    def __getstate__(self) -> dict[str, Any]:
        # The file may not exist where the pickle is loaded.
        if not self._is_clone:
            self._get_fitted()
        return dict(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only a pickle of `sklearn_crfsuite.CRF` has this key.
        if "modelfile" in state:
            state = vars(CRF()) | convert_estimator_state(state)
        super().__setstate__(state)

    def _get_output_path(self) -> Path | None:
        """Returns the path at which `fit` saves the model."""
        return None if self.model_filename == self._protected_path else self.model_filename

    def _resolve_seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral) and 0 <= int(self.random_state) < 2**64:
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _validate_device(self) -> int | None:
        if self.device is None or (isinstance(self.device, numbers.Integral) and self.device >= 0):
            return self.device
        raise ValueError(f"device must be None or an adapter index, not {self.device!r}")

    def _create_trainer(self) -> Trainer:
        trainer_class = self.trainer_cls or LinePerIterationTrainer
        if not issubclass(trainer_class, Trainer):
            raise TypeError("trainer_cls must be a subclass of chaincrf.pycrfsuite.Trainer")
        if (trainer_class.append, trainer_class.train) != (Trainer.append, Trainer.train):
            raise TypeError("trainer_cls cannot override append or train, which fit does not call")
        values = {
            crfsuite_name: getattr(self, attribute)
            for attribute, crfsuite_name in _CRFSUITE_PARAMETER_NAMES.items()
        }
        params = {name: value for name, value in values.items() if value is not None}
        return trainer_class(algorithm=self.algorithm, params=params, verbose=self.verbose)

    def _get_fitted(self) -> Fitted | None:
        """Returns the current model, loading it from `model_filename` if there is none yet."""
        path = self.model_filename
        if self._fitted is None and path is not None and _has_contents(path):
            self._fitted = Fitted.from_file(path)
        if self._fitted is not None and self.scheme != self._applied_scheme:
            self._fitted = Fitted(self._fitted.model.with_scheme(self.scheme))
            self._applied_scheme = self.scheme
        return self._fitted

    def _require_fitted(self) -> Fitted:
        if fitted := self._get_fitted():
            return fitted
        file_message = f", and {self.model_filename} does not exist" if self.model_filename else ""
        raise NotFittedError(f"this CRF has no model: fit has not been called{file_message}")

    def __sklearn_is_fitted__(self) -> bool:
        return self._get_fitted() is not None

    def _decode_sequences(
        self,
        X: Iterable[Tokens],
        allowed: Iterable[AllowedLabels] | None,
        marginals: bool = False,
        path_count: int | None = None,
        spans: bool = False,
    ) -> list[list[Any]]:
        fitted, X = self._require_fitted(), _validate_sequences(X)
        method_name = "predict_marginals_single" if marginals else "predict_single"
        method = getattr(self, method_name)
        has_single_method = path_count is None and not spans
        if has_single_method and getattr(method, "__func__", None) is not vars(CRF)[method_name]:
            # An override may have sklearn-crfsuite's signature, which lacks `allowed`.
            if allowed is None:
                return [method(xseq) for xseq in X]
            return [method(xseq, labels) for xseq, labels, _ in zip_examples(X=X, allowed=allowed)]
        examples = X if allowed is None else zip_examples(X=X, allowed=allowed)
        if self.predict_backend not in ("cpu", "gpu"):
            raise ValueError(
                f'predict_backend must be "cpu" or "gpu", not {self.predict_backend!r}'
            )
        uses_gpu = self.predict_backend == "gpu" and has_single_method
        gpu_tagger = fitted.get_gpu_tagger(self._validate_device()) if uses_gpu else None
        thread_count = resolve_thread_count(self.n_jobs)
        results = fitted.model.decode_sequences(
            examples, allowed is not None, marginals, path_count, thread_count, gpu_tagger, spans
        )
        has_last_sequence = results and isinstance(X, Sequence | np.ndarray)
        fitted.tagger._set_unconverted(X[-1] if has_last_sequence else ())  # type: ignore[index]
        return results

    def _decode_sequence(
        self, xseq: Tokens, allowed: AllowedLabels | None, marginals: bool
    ) -> list[Any]:
        """Decodes `xseq`, which becomes the current sequence of `tagger_`."""
        fitted = self._require_fitted()
        items = fitted.model.convert_sequence(xseq)
        fitted.tagger._set_unconverted(items)
        return fitted.model.decode_sequence(items, allowed, marginals)

    def predict(
        self, X: Iterable[Tokens], allowed: Iterable[AllowedLabels] | None = None
    ) -> NDArray[np.object_]:
        """Returns the best labels for each sequence, as a 2-D array if all have the same length.

        `allowed` has the shape of the result. Each entry constrains a token to a label or a set
        of labels; None leaves it unconstrained.
        """
        return _to_object_array(self._decode_sequences(X, allowed))

    def predict_marginals(
        self, X: Iterable[Tokens], allowed: Iterable[AllowedLabels] | None = None
    ) -> NDArray[np.object_]:
        """Like `predict`, but returns a `{label: probability}` dict for each token."""
        return _to_object_array(self._decode_sequences(X, allowed, marginals=True))

    def predict_nbest(
        self, X: Iterable[Tokens], n: int, allowed: Iterable[AllowedLabels] | None = None
    ) -> list[list[tuple[list[str], float]]]:
        """Returns the `n` best `(labels, probability)` pairs for each sequence, best first."""
        if n < 1:
            raise ValueError(f"n must be 1 or more, not {n}")
        return self._decode_sequences(X, allowed, path_count=n)

    def predict_single(self, xseq: Tokens, allowed: AllowedLabels | None = None) -> list[str]:
        """Returns the best labels for one sequence."""
        return self._decode_sequence(xseq, allowed, marginals=False)

    def predict_marginals_single(
        self, xseq: Tokens, allowed: AllowedLabels | None = None
    ) -> list[dict[str, float]]:
        """Returns a `{label: probability}` dict for each token of one sequence."""
        return self._decode_sequence(xseq, allowed, marginals=True)

    def predict_spans(
        self, X: Iterable[Tokens], allowed: Iterable[AllowedLabels] | None = None
    ) -> list[list[dict[str, Any]]]:
        """Returns the spans of the best labels of each sequence.

        A span has the token indices `start` and `end` (exclusive), its `label` and `text`, and the
        `probability` of a span with exactly that start, end and label.
        """
        return self._decode_sequences(X, allowed, spans=True)

    def explain(self, xseq: Tokens) -> list[dict[str, Any]]:
        """Compares each token's predicted `label` with its likeliest `rival`.

        Each of its `terms` has a `source`, what that adds to the scores of the `label` and of the
        `rival`, and their difference, the `lead`. The adjacent tokens keep their labels.
        """
        return _native.explain_sequence(self._require_fitted().model, xseq)

    def score(
        self,
        X: Iterable[Tokens],
        y: Iterable[Iterable[str]],
        sample_weight: Iterable[float] | None = None,
    ) -> float:
        """Returns the token accuracy. Each token has the `sample_weight` of its sequence."""
        return flat_accuracy_score(y, self._decode_sequences(X, None), sample_weight)

    def save(self, path: Path, format: str = "chaincrf") -> None:
        """Writes the model as a "chaincrf", "crfsuite", "wapiti" or "crfpp" file.

        Raises ValueError if the tool that reads `format` would predict different labels.
        """
        self._require_fitted().model.save(path, format)

    @property
    def modelfile(self) -> ModelFile:
        """The model file. Its `name` is `model_filename`, or the path of a temporary file."""
        if self._fitted and self._get_output_path() is None:
            return self._require_fitted().get_temporary_file(self.keep_tempfiles)
        return ModelFile(self.model_filename)

    @property
    def tagger_(self) -> Tagger | None:
        """The model as a `pycrfsuite.Tagger`."""
        return fitted.tagger if (fitted := self._get_fitted()) else None

    @property
    def classes_(self) -> list[str] | None:
        """The labels."""
        return fitted.model.get_labels() if (fitted := self._get_fitted()) else None

    @property
    def size_(self) -> int | None:
        """The size of the model file in bytes."""
        return fitted.file_size if (fitted := self._get_fitted()) else None

    @property
    def attributes_(self) -> list[str] | None:
        """The attributes that have a weight."""
        return fitted.model.get_attributes() if (fitted := self._get_fitted()) else None

    @property
    def num_attributes_(self) -> int | None:
        """The number of attributes that have a weight."""
        return None if (attributes := self.attributes_) is None else len(attributes)

    @property
    def state_features_(self) -> dict[tuple[str, str], float] | None:
        """The nonzero state weights, as `{(attribute, label): weight}`."""
        return fitted.state_weights if (fitted := self._get_fitted()) else None

    @property
    def transition_features_(self) -> dict[tuple[str, str], float] | None:
        """The nonzero transition weights, as `{(label, next_label): weight}`."""
        return fitted.transition_weights if (fitted := self._get_fitted()) else None


def load(path: Path) -> CRF:
    """Loads a fitted estimator from a chaincrf, CRFsuite, Wapiti or CRF++ model file.

    Its parameters are the settings that the file records, so `fit` trains the same model again.
    """
    fitted = Fitted.from_file(path)
    estimator = CRF(**collect_parameters(fitted.model))
    estimator._fitted, estimator._applied_scheme = fitted, estimator.scheme
    return estimator
