//! CRFsuite-compatible training: the same feature set, holdout groups and log output.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use super::log::{IterationRecord, Log, LogEvent, LogMessage};
use super::{Method, Parameters};
use crate::corpus::Corpus;
use crate::interop::crfsuite::{Performance, export_model};
use crate::interop::imported_model::iter_nonzero_weights;
use crate::model::{Model, Table};
use crate::train::{Event, Reason, Trainer};
use crate::{OutputFile, Result, check_available_memory};

/// The configuration of one CRFsuite-compatible training run.
#[derive(Debug)]
pub struct CrfsuiteTrainer<'a> {
    /// The parameters that the log lists. Their `epsilon` also stops `lbfgs`.
    pub parameters: &'a Parameters,
    /// The trainer that runs.
    pub trainer: Trainer,
    /// The group that is held out, counted from 0.
    holdout_group: Option<i32>,
}

/// The result of [`CrfsuiteTrainer::train`].
#[derive(Debug)]
pub struct TrainingResult {
    /// The model.
    pub model: Model,
    /// The reason that training ended; [`Reason::Interrupted`] if the log callback returned
    /// `Break`.
    pub reason: Reason,
    /// The number of trained weights, including those that are zero.
    feature_count: usize,
    /// The number of attributes in the training corpus.
    attribute_count: usize,
}

impl<'a> CrfsuiteTrainer<'a> {
    /// Creates a trainer for `parameters`, with no holdout and automatic backend selection.
    pub fn new(parameters: &'a Parameters) -> Result<Self> {
        let trainer = Trainer {
            options: parameters.to_options()?,
            space: parameters.to_space(),
            min_feature_frequency: parameters.get_min_frequency(),
            ..Trainer::default()
        };
        Ok(Self::with_trainer(parameters, trainer))
    }

    /// Creates a trainer that runs `trainer`, whatever its settings, with CRFsuite's log.
    pub fn with_trainer(parameters: &'a Parameters, trainer: Trainer) -> Self {
        let trainer = Trainer { evaluates_every_iteration: true, ..trainer };
        Self { parameters, trainer, holdout_group: None }
    }

    /// Makes the sequences of `corpus` whose element of `groups` is `group` the development data,
    /// and returns the others.
    pub fn hold_out_group(
        &mut self,
        corpus: &Corpus,
        groups: &[i32],
        group: i32,
    ) -> Result<Corpus> {
        check_available_memory(2 * corpus.sequences.get_resident_bytes())?;
        let (sequences, dev) = corpus.split(|index| groups.get(index) == Some(&group));
        (self.trainer.dev, self.holdout_group) = (Some(dev), Some(group));
        Ok(Corpus { sequences, vocabulary: corpus.vocabulary.clone() })
    }

    /// Trains on `corpus`, and sends CRFsuite's log to `callback`. If `callback` returns `Break`,
    /// training ends after the current iteration. A lost device is an error.
    pub fn train(
        self,
        corpus: &Corpus,
        callback: &mut dyn FnMut(LogMessage) -> ControlFlow<()>,
    ) -> Result<TrainingResult> {
        let Self { parameters, trainer, holdout_group } = self;
        let (mut log, method, vocabulary) =
            (Log::new(callback), parameters.get_method(), &corpus.vocabulary);
        // The tables from which the layout is built, and a margin for the passes over the corpus.
        check_available_memory(
            2 * corpus.sequences.get_resident_bytes()
                + vocabulary.nodes.len() * (32 + vocabulary.labels.len() / 4),
        )?;
        let start_time = Instant::now();
        log.write_start(parameters, holdout_group);

        let epsilon = parameters.get_number("epsilon").filter(|_| method == Method::Lbfgs);
        let (mut feature_count, mut evaluation_count, mut iteration_start) = (None, 0, start_time);
        let trained = trainer.try_train_with(corpus, |event| {
            let mut has_converged = false;
            match event {
                Event::Start(start) if feature_count.is_none() => {
                    feature_count = Some(start.weight_count);
                    log.write_features(
                        parameters,
                        start.weight_count,
                        start_time.elapsed().as_secs_f64(),
                    );
                }
                Event::Iteration(progress, report) => {
                    let metrics = progress.metrics;
                    let record = IterationRecord {
                        method,
                        number: progress.iteration,
                        metrics,
                        trial_count: metrics.evaluation_count.saturating_sub(evaluation_count),
                        seconds: iteration_start.elapsed().as_secs_f64(),
                        performance: report
                            .map(|report| Performance::from_report(report, &vocabulary.labels)),
                    };
                    log.write_iteration(record, corpus.sequences.len());
                    evaluation_count = metrics.evaluation_count;
                    let limit = epsilon.map(|epsilon| epsilon * metrics.weight_norm.max(1.0));
                    has_converged =
                        metrics.gradient_norm.zip(limit).is_some_and(|(norm, limit)| norm <= limit);
                }
                Event::Warning(warning) => log.send_message(LogMessage::Warning(warning.clone())),
                Event::Start(_) | Event::Note(_) => {}
            }
            iteration_start = Instant::now();
            Ok(if log.is_stop_requested {
                ControlFlow::Break(Reason::Interrupted)
            } else if has_converged {
                ControlFlow::Break(Reason::Converged)
            } else {
                ControlFlow::Continue(())
            })
        })?;
        if let Some(error) = trained.device_error {
            return Err(error);
        }
        log.write_termination(
            method,
            trained.reason,
            trained.objective,
            start_time.elapsed().as_secs_f64(),
        );
        Ok(TrainingResult {
            model: trained.model,
            reason: trained.reason,
            feature_count: feature_count.unwrap_or(0),
            attribute_count: vocabulary.nodes.len(),
        })
    }
}

impl TrainingResult {
    /// Writes the model in CRFsuite's format to `output`, if given, and sends the final section of
    /// CRFsuite's log to `callback`. Returns the path of the file, which differs from that of
    /// `output` as [`OutputFile::write_trained_model`] describes.
    pub fn save_model(
        &self,
        output: Option<&OutputFile>,
        callback: &mut dyn FnMut(LogMessage) -> ControlFlow<()>,
    ) -> Result<Option<PathBuf>> {
        let (model, mut log, start_time) = (&self.model, Log::new(callback), Instant::now());
        let count_per_row = |table| {
            (0..Table::get_row_count(table))
                .map(move |row| iter_nonzero_weights(model, table, row).count())
        };
        let (nonzero_count, label_count) = (
            model.get_layout().get_tables().into_iter().flat_map(count_per_row).sum::<usize>(),
            model.get_layout().get_label_count(),
        );
        log.write_event("Storing the model\n", LogEvent::StoringStarted);
        log.write_lines(&format!(
            "Number of active features: {nonzero_count} ({})\n\
             Number of active attributes: {} ({})\n\
             Number of active labels: {label_count} ({label_count})\n\
             Writing labels\nWriting attributes\nWriting feature references for transitions\n\
             Writing feature references for attributes\n",
            self.feature_count,
            model.get_vocabulary().nodes.len(),
            self.attribute_count,
        ));
        let write_file = |output: &OutputFile| {
            let (bytes, is_partial) = (export_model(model)?, self.reason == Reason::Interrupted);
            output.write_trained_model(is_partial, &|writer| writer.write_all(&bytes))
        };
        let saved_path = output.map(write_file).transpose()?;
        let seconds = start_time.elapsed().as_secs_f64();
        log.write_lines(&format!("Seconds required: {seconds:.3}\n"));
        log.write_event("\n", LogEvent::StoringEnded { seconds });
        Ok(saved_path)
    }
}
