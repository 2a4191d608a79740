//! A whole run: the chosen algorithm, any continuation by `auto`, and the reason that is reported.
//!
//! The first-order algorithms stop when the objective levels off, which may be far from the
//! optimum. A few iterations of `auto` from their result measure that gap. On ill-conditioned data
//! they always stall, so there `auto` continues the run.

use std::ops::ControlFlow;

use super::checkpoint::CheckpointManager;
use super::dyn_backend::DynBackend;
use super::training_loop::{IterationObserver, Progress, RunContext, Solution, run_optimiser};
use crate::backend::{Cpu, DistributedBackend, TrainingBackend};
use crate::optimiser::core::options::Options;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{Problem, Reason};
use crate::{Error, Result};

/// Below this token count `auto` has the default gap of `lbfgs`. Single weights then decide
/// predictions, and the extra passes take no noticeable time.
const SMALL_CORPUS_TOKENS: usize = 2000;

/// The gap within which a first-order algorithm has converged, and a distance that is negligible
/// however small the objective is.
const FIRST_ORDER_GAP: f64 = 0.05;
const NEGLIGIBLE_DISTANCE: f64 = 0.01;

/// The iteration limit and the history size of the run that measures that gap.
const MEASUREMENT_ITERATIONS: usize = 15;
const MEASUREMENT_HISTORY_SIZE: usize = 3;

/// A continuation gets at least the default iteration limit divided by this.
const CONTINUATION_LIMIT_DIVISOR: usize = 5;

/// An objective may exceed that of zero weights by this fraction without having diverged.
const DIVERGENCE_MARGIN: f64 = 1e-3;

/// Minimises the objective of `problem` on `backend`, calling `callback` after each iteration.
///
/// This is the layer below [`Trainer`](crate::train::Trainer), and works on ids rather than text.
/// If the device fails after the first iteration, the solution contains the last host snapshot of
/// the weights and the device error.
pub fn minimise<B: TrainingBackend>(
    backend: &B,
    problem: Problem<'_>,
    options: &Options,
    mut callback: impl FnMut(&Progress<'_>) -> Result<ControlFlow<Reason>>,
) -> Result<Solution> {
    problem.layout.validate_sequences(problem.sequences)?;
    let communicator = TrainingBackend::get_communicator(backend);
    let statistics = &ScaleStatistics::from_problem(&problem, options, communicator);
    minimise_with_checkpoints(backend, problem, options, statistics, true, None, &mut callback)
}

/// Returns the options of `auto` for the objective of `options`.
fn make_auto_options(options: &Options) -> Options {
    let penalty = options.get_penalty();
    Options { l1: Some(penalty.l1), l2: Some(penalty.l2), ..Options::default() }
}

/// Returns the options of the run that measures the gap of `options.algorithm`, if it needs one.
pub(crate) fn get_measurement_options(options: &Options) -> Option<Options> {
    let algorithm = options.algorithm;
    (algorithm.is_likelihood_based()
        && !algorithm.is_quasi_newton()
        && !options.has_tolerance_rule())
    .then(|| Options {
        max_iterations: Some(MEASUREMENT_ITERATIONS),
        history: Some(MEASUREMENT_HISTORY_SIZE),
        gap: Some(0.1 * FIRST_ORDER_GAP),
        ..make_auto_options(options)
    })
}

/// Returns the options with which `auto` continues a run, if it does. It runs on the CPU if the
/// data needs f64 and `backend` lacks it.
pub(crate) fn get_continuation_options(
    backend: &dyn DynBackend,
    options: &Options,
    statistics: &ScaleStatistics,
) -> Option<Options> {
    let is_quasi_newton = options.algorithm.is_quasi_newton();
    let lacks_precision = statistics.needs_f64 && !backend.get_capabilities().supports_f64;
    let Options { tolerance, period, history, max_linesearch, .. } = *options;
    let gap = is_quasi_newton.then(|| options.get_target_gap().unwrap_or(0.0));
    (statistics.is_ill_conditioned && (lacks_precision || !is_quasi_newton)).then(|| {
        Options { gap, tolerance, period, history, max_linesearch, ..make_auto_options(options) }
            .with_strict_gap()
    })
}

/// Like [`minimise`], with checkpoints. Unless `may_measure_gap`, a first-order algorithm ends with
/// [`Reason::ToleranceReached`], and allocates nothing for `auto`.
pub(crate) fn minimise_with_checkpoints(
    backend: &dyn DynBackend,
    problem: Problem<'_>,
    options: &Options,
    statistics: &ScaleStatistics,
    may_measure_gap: bool,
    checkpoint_manager: Option<CheckpointManager<'_>>,
    observer: &mut dyn IterationObserver,
) -> Result<Solution> {
    options.validate()?;
    if problem.sequences.get_token_count() == 0 || u32::try_from(problem.sequences.len()).is_err() {
        return Err(Error::data(format!(
            "training requires at least one token and at most {} sequences",
            u32::MAX
        )));
    }
    if let Some(initial_weights) = problem.initial_weights
        && initial_weights.len() != problem.layout.get_weight_count()
    {
        return Err(Error::data(format!(
            "found {} initial weights, but the layout has {}",
            initial_weights.len(),
            problem.layout.get_weight_count()
        )));
    }
    let communicator = backend.get_communicator();
    let options = &match communicator.all_reduce_sum(problem.sequences.get_token_count()) {
        ..SMALL_CORPUS_TOKENS => options.clone().with_strict_gap(),
        _ => options.clone(),
    };
    let context = &mut RunContext { observer, completed_iterations: 0, is_stopped: false };
    let continuation = get_continuation_options(backend, options, statistics);
    // The default iteration limit covers both phases, so the first must not use all of it.
    let max_iterations = match options.get_iteration_limit() {
        Some(limit)
            if continuation.is_some()
                && options.max_iterations.is_none()
                && !options.has_tolerance_rule() =>
        {
            Some(limit - limit / CONTINUATION_LIMIT_DIVISOR)
        }
        _ => options.max_iterations,
    };
    let first_options = &Options { max_iterations, ..options.clone() };
    let mut solution =
        run_optimiser(backend, problem, first_options, statistics, checkpoint_manager, context)?;
    let was_stopped = |context: &RunContext<'_>, solution: &Solution| {
        context.is_stopped || matches!(solution.reason, Reason::EarlyStopping | Reason::DeviceLost)
    };
    if was_stopped(context, &solution) || !options.algorithm.is_likelihood_based() {
        return Ok(solution);
    }
    let max_objective = (1.0 + DIVERGENCE_MARGIN) * problem.compute_zero_weight_loss(communicator)
        + NEGLIGIBLE_DISTANCE;
    let remaining_iterations =
        options.get_iteration_limit().map(|limit| limit - solution.iteration_count);
    if let Some(continuation) = continuation
        && remaining_iterations != Some(0)
    {
        let continuation = Options { max_iterations: remaining_iterations, ..continuation };
        // Above the objective of zero weights the marginals are saturated, and give no curvature.
        let initial_weights =
            (solution.objective <= max_objective).then_some(&solution.weights[..]);
        let cpu = DistributedBackend { backend: Cpu::new(), communicator };
        let lacks_precision = statistics.needs_f64 && !backend.get_capabilities().supports_f64;
        let backend: &dyn DynBackend = if lacks_precision { &cpu } else { backend };
        context.completed_iterations = solution.iteration_count;
        solution = run_optimiser(
            backend,
            Problem { initial_weights, ..problem },
            &continuation,
            statistics,
            None,
            context,
        )?;
        solution.iteration_count += context.completed_iterations;
    } else if solution.objective > max_objective && problem.layout.get_base_weights().is_none() {
        // Initial weights can be worse than zeros, and need more iterations than the limit.
        if problem.initial_weights.is_none() || solution.reason != Reason::MaxIterations {
            solution.reason = Reason::Diverged;
        }
    } else if let Some(measurement) = get_measurement_options(options)
        && may_measure_gap
        && matches!(solution.reason, Reason::ToleranceReached | Reason::Converged)
    {
        measure_gap(backend, problem, &measurement, statistics, &mut solution)?;
    }
    Ok(solution)
}

/// Sets the gap and the reason of `solution` from a run with `options` that starts at its weights.
fn measure_gap(
    backend: &dyn DynBackend,
    problem: Problem<'_>,
    options: &Options,
    statistics: &ScaleStatistics,
    solution: &mut Solution,
) -> Result<()> {
    let (objective, problem) =
        (solution.objective, Problem { initial_weights: Some(&solution.weights), ..problem });
    let observer = &mut |_: &Progress<'_>| Ok(ControlFlow::Continue(()));
    let context = &mut RunContext { observer, completed_iterations: 0, is_stopped: false };
    let reference = match run_optimiser(backend, problem, options, statistics, None, context) {
        // The model is complete, so it is kept with its gap unverified.
        Err(Error::Device(_) | Error::OutOfMemory(_))
        | Ok(Solution { reason: Reason::DeviceLost, .. }) => return Ok(()),
        result => result?,
    };
    let distance =
        (objective - reference.objective * (1.0 - reference.gap.unwrap_or(0.0))).max(0.0);
    let has_converged = distance <= FIRST_ORDER_GAP * objective + NEGLIGIBLE_DISTANCE;
    solution.reason = if has_converged { Reason::Converged } else { Reason::Stalled };
    solution.gap = Some(if distance > 0.0 { distance / objective } else { 0.0 });
    Ok(())
}
