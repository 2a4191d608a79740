//! The observer of one fit: it evaluates the development data, applies early stopping, and passes
//! events to the caller.

use std::ops::ControlFlow;
use std::time::Instant;

use super::curve::CurvePoint;
use super::event::{Event, EventHandler, Warning};
use super::trainer::Job;
use crate::corpus::LabelledCorpus;
use crate::eval::Report;
use crate::optimiser::core::Reason;
use crate::optimiser::core::state_visitor::{StateVisitor, VisitMode, keys};
use crate::optimiser::driver::checkpoint::{CheckpointFile, INITIAL_MODEL_KEY};
use crate::optimiser::driver::training_loop::{IterationObserver, Progress};
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Result};

/// By default, the interval between evaluations of the development data is this multiple of the
/// duration of the last evaluation.
const EVALUATION_INTERVAL_MULTIPLIER: u32 = 10;

/// The optional array of a checkpoint that holds the learning curve.
const CURVE_KEY: &str = "curve";

/// The iteration with the best development score. `iteration` is 0 before the first evaluation.
#[derive(Default)]
pub(super) struct BestIteration {
    score: f64,
    pub(super) iteration: usize,
    pub(super) weights: Vec<f32>,
}

pub(super) struct Monitor<'a, 'h> {
    pub(super) job: &'a Job<'a>,
    handler: &'a mut EventHandler<'h>,
    /// The data to evaluate. Early stopping is disabled without it.
    dev: Option<&'a LabelledCorpus>,
    next_evaluation_time: Instant,
    pub(super) best: BestIteration,
    /// The number of iterations that ran on a device that was then lost.
    pub(super) completed_iterations: usize,
    pub(super) checkpoint_file: Option<&'a CheckpointFile<'a>>,
    has_reported_save_error: bool,
    /// Every iteration so far, including those before a resume. Empty without a checkpoint file.
    pub(super) curve: Vec<CurvePoint>,
}

impl<'a, 'h> Monitor<'a, 'h> {
    pub(super) fn new(
        job: &'a Job<'a>,
        dev: Option<&'a LabelledCorpus>,
        handler: &'a mut EventHandler<'h>,
    ) -> Self {
        Self {
            job,
            handler,
            dev,
            next_evaluation_time: Instant::now(),
            best: BestIteration::default(),
            completed_iterations: 0,
            checkpoint_file: None,
            has_reported_save_error: false,
            curve: Vec::new(),
        }
    }

    /// Reports an event that cannot stop training.
    pub(super) fn report_event(&mut self, event: Event<'_>) -> Result<()> {
        (self.handler)(event).map(drop)
    }

    /// Evaluates the development data if that is due, and records the best iteration.
    fn evaluate_if_due(&mut self, progress: &Progress<'_>) -> Result<Option<Report>> {
        let (trainer, start_time) = (self.job.trainer, Instant::now());
        let is_due = trainer.evaluates_every_iteration
            || trainer.patience.is_some()
            || start_time >= self.next_evaluation_time;
        let Some(dev) = self.dev.filter(|_| is_due) else { return Ok(None) };
        let weights = progress.copy_weights()?;
        let report = self.job.evaluate_weights(&weights, dev)?;
        self.next_evaluation_time =
            Instant::now() + start_time.elapsed() * EVALUATION_INTERVAL_MULTIPLIER;
        if trainer.patience.is_some() {
            let score =
                trainer.hardware.communicator.broadcast_from_root(report.get_primary_score());
            if self.best.iteration == 0 || score > self.best.score {
                self.best = BestIteration { score, iteration: progress.iteration, weights };
            }
        }
        Ok(Some(report))
    }
}

impl IterationObserver for Monitor<'_, '_> {
    fn handle_iteration(&mut self, progress: &Progress<'_>) -> Result<ControlFlow<Reason>> {
        let progress = &progress.with_offset(self.completed_iterations);
        let report = self.evaluate_if_due(progress)?;
        if let Some(checkpoint_file) = self.checkpoint_file {
            self.curve.push(CurvePoint::new(progress, report.as_ref()));
            if lock_ignoring_poison(&checkpoint_file.save_error).is_some()
                && !std::mem::replace(&mut self.has_reported_save_error, true)
            {
                self.report_event(Event::Warning(&Warning::CheckpointNotSaved))?;
            }
        }
        let reason = (self.handler)(Event::Iteration(progress, report.as_ref()))?.break_value();
        Ok(if self.job.trainer.hardware.communicator.all_reduce_any(reason.is_some()) {
            ControlFlow::Break(reason.unwrap_or(Reason::Interrupted))
        } else if self.should_stop_early(progress.iteration) {
            ControlFlow::Break(Reason::EarlyStopping)
        } else {
            ControlFlow::Continue(())
        })
    }

    fn visit_state(
        &mut self,
        iteration_count: usize,
        visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        let init = self.job.trainer.init.as_ref();
        if let VisitMode::Save(file) = &mut visitor.mode
            && let Some(bytes) = init.and_then(|init| init.model_bytes.as_ref())
        {
            file.write_array(INITIAL_MODEL_KEY, bytes).map_err(Error::io(visitor.path))?;
        }
        if !matches!(visitor.mode, VisitMode::Restore(file) if !file.has_array(CURVE_KEY)) {
            visitor.visit_vec(CURVE_KEY, &mut self.curve)?;
        }
        let BestIteration { score, iteration, weights } = &mut self.best;
        visitor.visit_f64(keys::BEST_DEV_SCORE, score)?;
        visitor.visit_count(keys::BEST_DEV_ITERATION, iteration)?;
        visitor.visit_vec(keys::BEST_DEV_WEIGHTS, weights)?;
        let expected_len = if *iteration == 0 { 0 } else { self.job.layout.get_weight_count() };
        visitor.validate_restored(
            *iteration <= iteration_count && weights.len() == expected_len,
            keys::BEST_DEV_WEIGHTS,
        )
    }

    fn should_stop_early(&self, iteration: usize) -> bool {
        let patience = self.dev.and(self.job.trainer.patience);
        patience.is_some_and(|patience| iteration - self.best.iteration >= patience)
    }
}
