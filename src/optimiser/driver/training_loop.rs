//! The training loop, which handles stopping, progress and checkpoints for all algorithms.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::checkpoint::CheckpointManager;
use super::convergence::ToleranceTest;
use super::dyn_backend::DynBackend;
use super::factory::create_optimiser;
use crate::backend::{Cpu, DistributedBackend};
use crate::optimiser::auto;
use crate::optimiser::core::options::{Algorithm, Options};
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, Optimiser, Problem, Reason};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// The interval between host snapshots of the GPU's weights, as a multiple of the duration of the
/// last download.
const SNAPSHOT_INTERVAL_MULTIPLIER: u32 = 50;
const MIN_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(30);

/// The argument of the [`minimise`](crate::train::minimise) callback after each iteration.
pub struct Progress<'a> {
    /// The 1-based iteration number.
    pub iteration: usize,
    /// The objective and other metrics of the iteration.
    pub metrics: Iteration,
    optimiser: &'a dyn Optimiser,
}

impl Progress<'_> {
    /// Returns a copy of the weights that would be the result if training ended now.
    pub fn copy_weights(&self) -> Result<Vec<f32>> {
        self.optimiser.copy_weights()
    }

    /// Renumbers the iteration for a run that continues after `completed_iterations` earlier ones.
    pub(crate) fn with_offset(&self, completed_iterations: usize) -> Self {
        Self { iteration: completed_iterations + self.iteration, ..*self }
    }
}

/// The result of an optimisation.
#[derive(Debug)]
pub struct Solution {
    /// The last accepted point, or the best point for an algorithm whose objective can increase.
    pub weights: Vec<f32>,
    /// The reason for termination.
    pub reason: Reason,
    /// The number of completed iterations.
    pub iteration_count: usize,
    /// The objective at `weights`.
    pub objective: f64,
    /// The estimated distance of `objective` from its minimum, as a fraction of `objective`.
    pub gap: Option<f64>,
    /// The device error, if `reason` is [`Reason::DeviceLost`].
    pub device_error: Option<Error>,
}

/// The caller's side of the loop: it receives each iteration, and may stop the run.
pub(crate) trait IterationObserver {
    /// Handles a completed iteration. `Break` ends the run with that reason.
    fn handle_iteration(&mut self, progress: &Progress<'_>) -> Result<ControlFlow<Reason>>;

    /// Saves or restores the observer's part of a checkpoint after `iteration_count` iterations.
    fn visit_state(
        &mut self,
        _iteration_count: usize,
        _visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns whether early stopping ends the run after `iteration`.
    fn should_stop_early(&self, _iteration: usize) -> bool {
        false
    }
}

impl<F: FnMut(&Progress<'_>) -> Result<ControlFlow<Reason>>> IterationObserver for F {
    fn handle_iteration(&mut self, progress: &Progress<'_>) -> Result<ControlFlow<Reason>> {
        self(progress)
    }
}

/// The observer of all phases of a run.
pub(super) struct RunContext<'a> {
    pub(super) observer: &'a mut dyn IterationObserver,
    /// The number of iterations before the current phase.
    pub(super) completed_iterations: usize,
    /// Whether `observer` has stopped the run.
    pub(super) is_stopped: bool,
}

/// An optimiser and the state of the loop that drives it.
struct Run<'a> {
    backend_name: &'static str,
    optimiser: Box<dyn Optimiser + 'a>,
    tolerance_test: ToleranceTest,
    iteration_count: usize,
    is_tolerance_reached: bool,
}

impl Run<'_> {
    fn visit_state(
        &mut self,
        observer: &mut dyn IterationObserver,
        visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        visitor.visit_setting(keys::BACKEND, Parameter::Backend.into(), self.backend_name)?;
        visitor.visit_count(keys::ITERATION_COUNT, &mut self.iteration_count)?;
        visitor.visit_bool(keys::TOLERANCE_REACHED, &mut self.is_tolerance_reached)?;
        self.tolerance_test.visit_state(visitor)?;
        observer.visit_state(self.iteration_count, visitor)?;
        self.optimiser.visit_state(visitor)
    }

    fn get_stop_reason(&self, options: &Options) -> Option<Reason> {
        let is_at_limit = options.get_iteration_limit() == Some(self.iteration_count);
        self.is_tolerance_reached
            .then_some(Reason::ToleranceReached)
            .or(is_at_limit.then_some(Reason::MaxIterations))
    }

    /// Restores the checkpoint, if there is one. Returns the reason for termination if the restored
    /// run needs no more iterations.
    fn resume(
        &mut self,
        checkpoint_manager: &mut CheckpointManager<'_>,
        observer: &mut dyn IterationObserver,
        options: &Options,
    ) -> Result<Option<Reason>> {
        if !checkpoint_manager.restore(|visitor| self.visit_state(observer, visitor))? {
            return Ok(None);
        }
        if options.get_iteration_limit().is_some_and(|limit| limit < self.iteration_count) {
            let message = format!(
                "must be at least {}, the iteration count of the checkpoint",
                self.iteration_count
            );
            return Err(Error::setting(Parameter::MaxIterations, message));
        }
        let early_stop =
            observer.should_stop_early(self.iteration_count).then_some(Reason::EarlyStopping);
        Ok(early_stop.or(self.get_stop_reason(options)))
    }
}

/// Runs `options.algorithm` until it terminates.
pub(super) fn run_optimiser(
    backend: &dyn DynBackend,
    problem: Problem<'_>,
    options: &Options,
    statistics: &ScaleStatistics,
    mut checkpoint_manager: Option<CheckpointManager<'_>>,
    context: &mut RunContext<'_>,
) -> Result<Solution> {
    let chunks = (options.algorithm == Algorithm::Auto)
        .then(|| auto::split_long_sequences(problem.sequences))
        .flatten();
    let mut run = Run {
        backend_name: backend.get_name(),
        optimiser: create_optimiser(backend, problem, chunks.as_ref(), options, statistics)?,
        tolerance_test: ToleranceTest::new(options),
        iteration_count: 0,
        is_tolerance_reached: false,
    };
    let restored_reason = checkpoint_manager
        .as_mut()
        .map(|checkpoint_manager| run.resume(checkpoint_manager, context.observer, options))
        .transpose()?
        .flatten();
    let (communicator, mut host_snapshot, mut next_snapshot_time) =
        (backend.get_communicator(), None, Instant::now());
    let mut iterate = || loop {
        let metrics;
        (metrics, run.is_tolerance_reached) = match run.optimiser.run_iteration()? {
            IterationOutcome::Completed(metrics) => {
                (metrics, run.tolerance_test.check_objective(metrics.objective))
            }
            IterationOutcome::CompletedUnchecked(metrics) => (metrics, false),
            IterationOutcome::Terminated(reason) => return Ok(reason),
        };
        if !metrics.objective.is_finite() {
            return Err(make_divergence_error(options));
        }
        run.iteration_count += 1;
        // With several ranks a lost device aborts the job, so no snapshot is needed.
        if backend.get_capabilities().can_lose_device
            && communicator.get_rank_count() == 1
            && Instant::now() >= next_snapshot_time
        {
            let start_time = Instant::now();
            host_snapshot = Some((run.optimiser.copy_weights()?, run.iteration_count));
            next_snapshot_time = Instant::now()
                + (start_time.elapsed() * SNAPSHOT_INTERVAL_MULTIPLIER).max(MIN_SNAPSHOT_INTERVAL);
        }
        let iteration = context.completed_iterations + run.iteration_count;
        let flow = context.observer.handle_iteration(&Progress {
            iteration,
            metrics,
            optimiser: &*run.optimiser,
        })?;
        context.is_stopped = flow.is_break();
        let stop_reason = flow.break_value().or(run.get_stop_reason(options));
        let is_resumable = matches!(stop_reason, Some(Reason::Interrupted | Reason::MaxIterations));
        if let Some(checkpoint_manager) = checkpoint_manager
            .as_mut()
            .filter(|manager| is_resumable || manager.is_due(run.iteration_count))
        {
            checkpoint_manager.save(|visitor| run.visit_state(context.observer, visitor))?;
        }
        if let Some(reason) = stop_reason {
            return Ok(reason);
        }
    };
    let result = restored_reason.map_or_else(&mut iterate, Ok);
    let Run { optimiser, mut iteration_count, .. } = run;
    let (known_objective, mut gap) = (optimiser.get_objective(), optimiser.get_gap());
    let result = result.and_then(|reason| Ok((reason, optimiser.into_weights()?)));
    let (reason, weights, objective, device_error) = match (result, host_snapshot) {
        (Ok((reason, weights)), _) => (reason, weights, known_objective, None),
        (Err(device_error @ Error::Device(_)), Some((weights, snapshot_iteration))) => {
            (iteration_count, gap) = (snapshot_iteration, None);
            (Reason::DeviceLost, weights, None, Some(device_error))
        }
        (Err(error), _) => return Err(error),
    };
    let objective = match objective {
        Some(objective) => objective,
        None => compute_objective(backend, &problem, options, &weights).or_else(|_| {
            compute_objective(
                &DistributedBackend { backend: Cpu::new(), communicator },
                &problem,
                options,
                &weights,
            )
        })?,
    };
    if !objective.is_finite() {
        return Err(make_divergence_error(options));
    }
    Ok(Solution { weights, reason, iteration_count, objective, gap, device_error })
}

/// Computes the objective at `weights`.
pub(crate) fn compute_objective(
    backend: &dyn DynBackend,
    problem: &Problem<'_>,
    options: &Options,
    weights: &[f32],
) -> Result<f64> {
    let loss = backend.compute_loss(problem, weights)?;
    Ok(Iteration::from_weights(weights, loss, options.get_penalty(), 0).objective)
}

fn make_divergence_error(options: &Options) -> Error {
    let advice = if options.eta.is_some() {
        message!["lower ", Parameter::Eta]
    } else {
        "scale down the attribute values".into()
    };
    Error::Diverged(message![
        Parameter::Algorithm.with_value(options.algorithm),
        " diverged: the objective is not finite; ",
        advice
    ])
}
