//! Trains a model on a worker thread pool.
//!
//! The calling thread converts Python objects to batches. One task on the pool builds the corpus
//! from those batches and then trains. It sends its log back to the calling thread, which is the
//! only thread that runs Python code.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, OnceLock};

use chaincrf::compat::crfsuite;
use chaincrf::compat::crfsuite::{CrfsuiteTrainer, LogMessage};
use chaincrf::corpus::{Batch, Corpus, CorpusBuilder, Lexicon, ReadOptions, Template};
use chaincrf::decode::Tagger;
use chaincrf::train::{DeviceConfig, Grid, InitAs, Options, Trainer, WarmStart};
use chaincrf::{Error, OutputFile, check_available_memory, model};
use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};
use pyo3::prelude::*;

use crate::batch_reader::{BatchReader, LabelMode};
use crate::convert::InputFormat;
use crate::crfsuite::Parameters;
use crate::error::{IntoPyResult, mark_as_holdout, to_py_error_with};
use crate::log_events::convert_log_event;
use crate::model::{MATRIX_COLUMNS_KEY, Model, estimate_conversion_bytes, prepare_output_file};
use crate::parameter_names::{format_estimator_parameter, format_trainer_parameter};
use crate::settings::{EPSILON_KEY, Settings};
use crate::thread_pool::{PoolLease, receive_interruptibly};

/// The capacity of the channel to the corpus builder.
const MAX_QUEUED_BATCHES: usize = 4;

/// The fields of `chaincrf._job.TrainingJob`, extracted by name.
#[derive(FromPyObject)]
pub struct TrainingJob<'py> {
    examples: Bound<'py, PyAny>,
    holdout_examples: Option<Bound<'py, PyAny>>,
    holdout_group: i32,
    output_path: Option<PathBuf>,
    template: Option<Bound<'py, PyAny>>,
    lexicons: Vec<LexiconSource>,
    settings: Option<String>,
    patience: Option<usize>,
    search: Option<PenaltySearch>,
    partial_labels: bool,
    scheme: Option<String>,
    backend: String,
    device: Option<usize>,
    thread_count: usize,
    gap: Option<f64>,
    seed: u64,
    initial_model: Option<Bound<'py, Model>>,
    init_as: String,
    uses_crfsuite_names: bool,
}

/// A lexicon's path, or its name and its entries.
#[derive(FromPyObject)]
enum LexiconSource {
    Entries(String, Vec<String>),
    NamedFile(String, PathBuf),
    File(PathBuf),
}

impl LexiconSource {
    fn load_lexicon(&self) -> chaincrf::Result<Lexicon> {
        match self {
            Self::Entries(name, entries) => Lexicon::new(name, entries),
            Self::NamedFile(name, path) => Lexicon::new(name, Lexicon::open(path)?.iter_entries()),
            Self::File(path) => Lexicon::open(path),
        }
    }
}

/// The fields of `chaincrf._job.PenaltySearch`.
#[derive(FromPyObject)]
struct PenaltySearch {
    l1: Option<Vec<f64>>,
    l2: Option<Vec<f64>>,
    fold_count: Option<usize>,
    is_grid_fixed: bool,
}

impl PenaltySearch {
    fn build_grid(self, options: &Options) -> chaincrf::Result<Grid> {
        let mut grid = Grid::new(options.algorithm, self.l1, self.l2);
        grid.fold_count = self.fold_count;
        if self.is_grid_fixed {
            grid.max_extension_count = 0;
        }
        grid.build_points(options)?;
        Ok(grid)
    }
}

impl TrainingJob<'_> {
    /// Determines how to read the examples. A warm start inherits the options of `initial_model`.
    fn resolve_input_options(&self, settings: &Settings) -> PyResult<(ReadOptions, InputFormat)> {
        let initial_model = self.initial_model.as_ref().map(Bound::get);
        let dialect = settings.dialect.unwrap_or_default();
        // `Some(None)` is the built-in template.
        let mut template = None;
        if let Some(source) = &self.template {
            let parsed = match source.extract::<&str>() {
                Ok("builtin") => None,
                Ok(text) if text.contains(['%', '\n']) => Some(Template::parse(text, dialect)),
                _ => Some(Template::open(source.extract::<PathBuf>()?, dialect)),
            };
            template = Some(parsed.transpose().into_py_result()?);
        }
        let lexicons = self.lexicons.iter().map(LexiconSource::load_lexicon);
        let mut options = ReadOptions {
            template: template.clone().flatten(),
            lexicons: lexicons.collect::<Result<_, _>>().into_py_result()?,
            partial_labels: self.partial_labels,
            min_count: settings.min_count.unwrap_or(0),
            tokenizer: settings.tokenizer,
            skip_normalisation: settings.nfc == Some(false),
            ..ReadOptions::default()
        };
        if let Some(model) = initial_model {
            options = WarmStart::inherit_read_options(model.as_inner(), options);
        }
        options.template = template.unwrap_or(options.template);
        if self.template.is_none() && options.template.is_none() && !options.lexicons.is_empty() {
            return Err(PyValueError::new_err(
                "lexicons require a template, such as template='builtin'",
            ));
        }
        let format = InputFormat {
            has_rows: self.template.is_some() || options.template.is_some(),
            matrix_column_count: initial_model.and_then(|model| model.format.matrix_column_count),
            ..InputFormat::default()
        };
        Ok((options, format))
    }
}

/// A message from the calling thread to the training task. A channel that disconnects before
/// `End` means that converting the input failed.
enum InputMessage {
    Batch { batch: Box<Batch>, is_holdout: bool },
    End { matrix_column_count: Option<usize> },
}

/// An error of the training task.
struct TaskError {
    error: Error,
    /// Whether `error` arose from the holdout sequences.
    is_holdout: bool,
}

impl From<Error> for TaskError {
    fn from(error: Error) -> Self {
        Self { error, is_holdout: false }
    }
}

/// A request to stop training after the current iteration.
#[derive(PartialEq)]
enum StopRequest {
    SaveModel,
    DiscardModel,
}

/// The settings of a [`TrainingJob`] without Python objects, so that a worker thread can own them.
struct TrainingTask {
    parameters: crfsuite::Parameters,
    read_options: ReadOptions,
    holdout_group: Option<i32>,
    output_file: Option<OutputFile>,
    settings: Settings,
    /// The penalties to search before the final fit.
    grid: Option<Grid>,
    patience: Option<usize>,
    device_config: DeviceConfig,
    initial_model: Option<model::Model>,
    init_as: InitAs,
    matrix_column_count: Option<usize>,
    stop_request: Arc<OnceLock<StopRequest>>,
}

/// The result of a [`TrainingTask`].
struct TaskOutput {
    tagger: Tagger,
    saved_path: Option<PathBuf>,
    /// The result of the penalty search, as JSON.
    search: Option<String>,
}

impl TrainingTask {
    /// Builds the corpus from `input_receiver`, and returns it with the group of each sequence.
    /// Sends empty batches to `recycle_sender` for reuse.
    fn build_corpus(
        &mut self,
        input_receiver: Receiver<InputMessage>,
        recycle_sender: Sender<Box<Batch>>,
    ) -> Result<(Corpus, Vec<i32>), TaskError> {
        let (mut builder, mut groups) = (CorpusBuilder::new(&self.read_options), Vec::new());
        let holdout_group = self.holdout_group.unwrap_or(0);
        let mut training_token_count = 0;
        let make_cancelled_error = |_| Error::data("reading the input was cancelled");
        self.matrix_column_count = loop {
            let (mut batch, is_holdout) =
                match input_receiver.recv().map_err(make_cancelled_error)? {
                    InputMessage::Batch { batch, is_holdout } => (batch, is_holdout),
                    InputMessage::End { matrix_column_count } => break matrix_column_count,
                };
            // Training sequences may have any group other than `holdout_group`.
            let group = if is_holdout { holdout_group } else { !holdout_group };
            groups.resize(groups.len() + batch.len(), group);
            training_token_count += if is_holdout { 0 } else { batch.get_token_count() };
            let swap_batch = |empty_batch: &mut Batch| {
                std::mem::swap(empty_batch, &mut batch);
                Ok(())
            };
            builder.push_with(swap_batch).map_err(|error| TaskError { error, is_holdout })?;
            let _ = recycle_sender.send(batch);
        };
        if training_token_count == 0 {
            return Err(Error::data("the training set is empty").into());
        }
        Ok((builder.finish()?, groups))
    }

    /// Trains on `corpus`, after the penalty search if there is one. Returns `None` if the search is
    /// stopped. Log messages are buffered, and sent to `log_sender` at each blank line.
    fn train_model(
        self,
        mut corpus: Corpus,
        groups: Vec<i32>,
        log_sender: SyncSender<Vec<LogMessage>>,
    ) -> chaincrf::Result<Option<TaskOutput>> {
        let mut log_buffer = Vec::new();
        let poll_stop_request = || {
            self.stop_request.get().map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        };
        let mut write_log = |message: LogMessage| {
            let is_blank_line = matches!(&message, LogMessage::Text(text, _) if text == "\n");
            log_buffer.push(message);
            if is_blank_line {
                let _ = log_sender.send(std::mem::take(&mut log_buffer));
            }
            poll_stop_request()
        };
        if let Some(model) = &self.initial_model {
            check_available_memory(
                estimate_conversion_bytes(model) + 64 * corpus.vocabulary.nodes.len(),
            )?;
        }
        let mut trainer = Trainer {
            hardware: self.device_config,
            patience: self.patience,
            ..self.settings.build_trainer(&mut corpus, self.initial_model.as_ref())?
        };
        trainer.init.iter_mut().for_each(|init| init.init_as = self.init_as);
        let mut learner = CrfsuiteTrainer::with_trainer(&self.parameters, trainer);
        if let Some(group) = self.holdout_group {
            corpus = learner.hold_out_group(&corpus, &groups, group)?;
        }
        let mut search = None;
        if let Some(grid) = &self.grid {
            // Candidates stop by the command's loose rule, whatever the rule of the final fit.
            let options = learner.trainer.options.clone();
            learner.trainer.options = Options { tolerance: None, period: None, ..options.clone() };
            let result =
                learner.trainer.search_penalties(&corpus, grid, |_| poll_stop_request())?;
            let Some(result) = result else { return Ok(None) };
            learner.trainer.options =
                options.with_penalty(result.candidates[result.best_index].penalty);
            search = Some(result.to_json().to_string());
        }
        let parameters =
            self.settings.update_parameters(self.parameters.clone(), &learner.trainer.options);
        learner.parameters = &parameters;
        let mut trained = learner.train(&corpus, &mut write_log)?;
        if let Some(epsilon) = self.settings.epsilon {
            trained.model.set_training_metadata(EPSILON_KEY, epsilon);
        }
        if let Some(column_count) = self.matrix_column_count {
            trained.model.set_training_metadata(MATRIX_COLUMNS_KEY, column_count);
        }
        let mut saved_path = None;
        if self.stop_request.get() != Some(&StopRequest::DiscardModel) {
            if self.output_file.is_some() {
                check_available_memory(estimate_conversion_bytes(&trained.model))?;
            }
            saved_path = trained.save_model(self.output_file.as_ref(), &mut write_log)?;
        }
        Ok(Some(TaskOutput { tagger: Tagger::new(&trained.model)?, saved_path, search }))
    }
}

/// Sends every batch of `reader` to the training task. Returns `false` if the task has failed and
/// closed the channel.
fn send_batches(
    py: Python<'_>,
    reader: &mut BatchReader<'_>,
    is_holdout: bool,
    input_sender: &SyncSender<InputMessage>,
    recycle_receiver: &Receiver<Box<Batch>>,
) -> PyResult<bool> {
    loop {
        let mut batch = recycle_receiver.try_recv().unwrap_or_default();
        let has_more = reader
            .read_batch(&mut batch)
            .map_err(|error| if is_holdout { mark_as_holdout(py, error) } else { error })?;
        let is_sent =
            py.detach(|| input_sender.send(InputMessage::Batch { batch, is_holdout }).is_ok());
        if !(is_sent && has_more) {
            return Ok(is_sent);
        }
    }
}

/// Trains a model, and calls `log_callback` with each message of the CRFsuite-format log and the
/// event that it marks, and `warning_callback` with the text of each warning.
///
/// Returns the model, the `KeyboardInterrupt` that stopped training early, if any, and the result of
/// the penalty search as JSON. A second `KeyboardInterrupt`, or one during the search, is raised.
#[pyfunction]
pub fn train_model(
    parameters: PyRef<'_, Parameters>,
    job: TrainingJob<'_>,
    log_callback: &Bound<'_, PyAny>,
    warning_callback: &Bound<'_, PyAny>,
) -> PyResult<(Model, Option<PyErr>, Option<String>)> {
    let py = log_callback.py();
    let format_parameter =
        if job.uses_crfsuite_names { format_trainer_parameter } else { format_estimator_parameter };
    let convert_error = |error| to_py_error_with(error, format_parameter);
    // The block drops the borrow, so that `log_callback` may modify the parameters.
    let parameters = { parameters }.0.clone();
    if job.gap.is_some_and(|gap| !gap.is_finite()) {
        return Err(PyValueError::new_err("gap must be finite"));
    }
    let overrides = serde_json::json!({ "scheme": job.scheme, "gap": job.gap, "seed": job.seed });
    let settings = Settings::resolve(job.settings.as_deref(), &parameters, overrides)
        .map_err(convert_error)?;
    let (read_options, mut format) = job.resolve_input_options(&settings)?;
    let grid = job.search.map(|search| search.build_grid(&settings.to_options()?));
    let stop_request = Arc::new(OnceLock::new());
    let mut device_config = DeviceConfig::new(job.backend.parse().into_py_result()?);
    device_config.adapter_index = job.device;
    let mut task = TrainingTask {
        parameters,
        read_options,
        holdout_group: job.holdout_examples.as_ref().map(|_| job.holdout_group),
        output_file: job.output_path.map(prepare_output_file).transpose()?,
        settings,
        grid: grid.transpose().map_err(convert_error)?,
        patience: job.patience,
        device_config,
        initial_model: job.initial_model.map(|model| model.get().as_inner().clone()),
        init_as: job.init_as.parse().into_py_result()?,
        matrix_column_count: None,
        stop_request: stop_request.clone(),
    };

    let (input_sender, input_receiver) = sync_channel(MAX_QUEUED_BATCHES);
    let (recycle_sender, recycle_receiver) = channel();
    let (log_sender, mut log_receiver) = sync_channel(0);
    let lease = PoolLease::new(py, job.thread_count)?;
    let handle = lease.spawn(move || {
        let (corpus, groups) = task.build_corpus(input_receiver, recycle_sender)?;
        Ok(task.train_model(corpus, groups, log_sender)?)
    });

    let label_mode = if job.partial_labels { LabelMode::Partial } else { LabelMode::Full };
    let holdout = job.holdout_examples.map(|examples| (examples, true));
    for (examples, is_holdout) in [(job.examples, false)].into_iter().chain(holdout) {
        let mut reader = BatchReader::new(&examples, format, label_mode.clone())?;
        if !send_batches(py, &mut reader, is_holdout, &input_sender, &recycle_receiver)? {
            break;
        }
        format = reader.format;
    }
    let matrix_column_count = format.matrix_column_count;
    let _ = py.detach(|| input_sender.send(InputMessage::End { matrix_column_count }));

    let mut interrupt = None;
    loop {
        let is_running = receive_interruptibly(py, &mut log_receiver).and_then(|messages| {
            let Some(messages) = messages else { return Ok(false) };
            for message in messages {
                match message {
                    LogMessage::Text(text, event) => {
                        let event = event.map(|event| convert_log_event(py, event)).transpose()?;
                        log_callback.call1((text, event))?
                    }
                    LogMessage::Warning(warning) => {
                        warning_callback.call1((warning.to_message().render(format_parameter),))?
                    }
                };
            }
            Ok(true)
        });
        match is_running {
            Ok(true) => {}
            Ok(false) => break,
            Err(error)
                if error.is_instance_of::<PyKeyboardInterrupt>(py)
                    && stop_request.set(StopRequest::SaveModel).is_ok() =>
            {
                interrupt = Some(error);
            }
            Err(error) => {
                let _ = stop_request.set(StopRequest::DiscardModel);
                lease.discard_pool();
                return Err(error);
            }
        }
    }
    let output = handle.join(py)?.map_err(|TaskError { error, is_holdout }| {
        let exception = convert_error(error);
        if is_holdout { mark_as_holdout(py, exception) } else { exception }
    })?;
    let Some(TaskOutput { tagger, saved_path, search }) = output else {
        return Err(interrupt.unwrap_or_else(|| PyKeyboardInterrupt::new_err(())));
    };
    if let (Some(interrupt), Some(path)) = (&interrupt, saved_path) {
        interrupt.add_note(py, format!("saved the last accepted point to {}", path.display()))?;
    }
    Ok((Model::from_tagger(py, tagger), interrupt, search))
}
