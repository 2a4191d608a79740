//! K-fold cross-validation of one configuration.

use std::ops::ControlFlow;

use super::event::{Event, EventHandler, Note, Warning};
use super::folds::{FoldCallback, Folds, make_handler, validate_fold_count};
use super::monitor::Monitor;
use super::trainer::{Job, Trainer};
use crate::corpus::{Corpus, LabelledCorpus};
use crate::eval::{Metric, Report};
use crate::optimiser::core::Reason;
use crate::optimiser::core::options::Options;
use crate::optimiser::driver::training_loop::Solution;
use crate::{Error, Parameter, Result};

/// The mean and the spread of a score over folds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Summary {
    /// The arithmetic mean.
    pub mean: f64,
    /// The sample standard deviation; `None` for a single score.
    pub standard_deviation: Option<f64>,
}

impl Summary {
    /// Summarises `scores`, of which there must be at least one.
    pub fn from_scores(scores: impl IntoIterator<Item = f64>) -> Self {
        let scores = Vec::from_iter(scores);
        let count = scores.len() as f64;
        let mean = scores.iter().sum::<f64>() / count;
        let squared_error: f64 = scores.iter().map(|score| (score - mean).powi(2)).sum();
        let standard_deviation = (count > 1.0).then(|| (squared_error / (count - 1.0)).sqrt());
        Self { mean, standard_deviation }
    }
}

/// The result of [`Trainer::cross_validate`].
#[derive(Debug, Clone, PartialEq)]
pub struct CrossValidation {
    /// The scores of each fold, by a model that was trained on the other folds.
    pub folds: Vec<Report>,
    /// Entity F1 if the labels mark spans, and otherwise token accuracy.
    pub metric: Metric,
    /// The mean and the spread of `metric`.
    pub summary: Summary,
}

impl CrossValidation {
    /// Returns the result with the keys of `chaincrf validate --json`.
    pub fn to_json(&self) -> serde_json::Value {
        let folds = Vec::from_iter(self.folds.iter().map(|report| {
            let mut fold = serde_json::json!(report);
            fold["score"] = report.get_score(self.metric).into();
            fold
        }));
        let Summary { mean, standard_deviation } = self.summary;
        serde_json::json!({
            "metric": self.metric, "mean": mean, "spread": standard_deviation, "folds": folds,
        })
    }
}

impl Job<'_> {
    /// Fits the job and evaluates it on `holdout`. Returns `None` if the fit is interrupted.
    pub(super) fn fit_and_evaluate(
        &self,
        options: &Options,
        initial_weights: Option<&[f32]>,
        holdout: &LabelledCorpus,
        handler: &mut EventHandler<'_>,
    ) -> Result<Option<(Solution, Report)>> {
        let monitor = &mut Monitor::new(self, None, handler);
        let mut solution = self.trainer.solve(options, initial_weights, monitor)?;
        if let Some(device_error) = solution.device_error.take() {
            return Err(device_error);
        }
        if solution.reason == Reason::Interrupted {
            return Ok(None);
        }
        let report = self.evaluate_weights(&solution.weights, holdout)?;
        Ok(Some((solution, report)))
    }
}

impl Trainer {
    /// Splits `corpus` at random into `fold_count` folds, and scores each with a model trained on
    /// the others. The seed of [`Self::options`] determines the split. Folds train concurrently, and
    /// `callback` receives the iterations of one at a time. Returns `None` if it stops a fit.
    pub fn cross_validate(
        &self,
        corpus: &Corpus,
        fold_count: usize,
        mut callback: impl FnMut(Event<'_>) -> ControlFlow<()> + Send,
    ) -> Result<Option<CrossValidation>> {
        self.score_folds(corpus, fold_count, &mut callback)
    }

    fn score_folds(
        &self,
        corpus: &Corpus,
        fold_count: usize,
        callback: &mut FoldCallback<'_>,
    ) -> Result<Option<CrossValidation>> {
        validate_fold_count(fold_count)?;
        self.validate_for_folds()?;
        if self.dev.is_some() {
            let message = "not supported by cross-validation, which scores on the folds";
            return Err(Error::setting(Parameter::Dev, message));
        }
        let full_job = self.create_job(&corpus.vocabulary, &corpus.sequences)?;
        self.emit_warnings(&full_job, &mut make_handler(callback))?;
        let folds = Folds::new(corpus, &full_job, &self.options, fold_count)?;
        drop(full_job);
        let reports =
            folds.run_tasks(fold_count, callback, &|fold_index, job, holdout, handler| {
                let initial_weights = job.build_initial_weights();
                let fit = job.fit_and_evaluate(
                    &self.options,
                    initial_weights.as_deref(),
                    holdout,
                    handler,
                );
                let Some((solution, report)) = fit? else { return Ok(None) };
                if let Some(warning) = Warning::from_reason(solution.reason, &self.options) {
                    let _ = handler(Event::Warning(&warning))?;
                }
                let score = report.get_primary_score();
                let _ = handler(Event::Note(Note::FoldScored { fold_index, score }))?;
                Ok(Some(report))
            })?;
        Ok(reports.map(|folds| {
            let metric = Metric::from_reports(&folds);
            let summary = Summary::from_scores(folds.iter().map(|report| report.get_score(metric)));
            CrossValidation { folds, metric, summary }
        }))
    }
}
