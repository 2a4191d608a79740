//! Times training: single iterations, and full runs to a target objective that all backends share.

use std::ops::ControlFlow;
use std::time::Instant;

use serde::Serialize;

use super::timer::{Timer, TimingStatistics};
use super::{Plan, Workload, format_significant};
use crate::backend::{DistributedBackend, Penalty, TrainingBackend};
use crate::train::{Algorithm, Iteration, Options, Problem, Reason, Solution, minimise};
use crate::{Communicator, Result};

/// The relative margin of the target objective above the reference run's final objective.
const OBJECTIVE_MARGIN: f64 = 1e-4;

/// The time limit of a run is this multiple of the reference run's duration, or the plan's limit if
/// that is larger.
const TIME_LIMIT_FACTOR: f64 = 1.5;

/// The number of L-BFGS iterations per repeat: enough that most run with a full history.
const ITERATIONS_PER_REPEAT: usize = 15;

/// The objective that every backend must reach. Reports call it the common objective.
#[derive(Debug, Clone, Serialize)]
pub struct TargetObjective {
    /// The training algorithm.
    pub algorithm: Algorithm,
    /// The L1 and L2 penalties.
    #[serde(flatten)]
    pub penalty: Penalty,
    /// The final objective of the reference run on the CPU backend.
    #[serde(rename = "lowest")]
    pub best_objective: f64,
    /// Whether the reference run converged within its time limit.
    #[serde(rename = "converged")]
    pub has_converged: bool,
    /// The number of passes over the corpus in the reference run.
    #[serde(rename = "passes")]
    pub pass_count: usize,
    /// The target value, 0.01% above `best_objective`.
    pub objective: f64,
    /// The time limit of a run to the target.
    pub limit_seconds: f64,
}

/// The result of a backend's training runs to the target objective.
#[derive(Debug, Clone, Serialize)]
pub struct TrainingResult {
    /// The run durations, including setup but excluding opening the device. `None` unless every run
    /// reached the target.
    pub seconds: Option<TimingStatistics>,
    /// Whether the last run exceeded the time limit.
    #[serde(rename = "cut_short")]
    pub timed_out: bool,
    /// The final objective of the last run.
    pub objective: f64,
    /// `[elapsed seconds, objective]` after each iteration of the last run.
    pub curve: Vec<[f64; 2]>,
}

/// Returns whether to stop, given the elapsed seconds and the state after each iteration so far.
type StopPredicate<'a> = dyn Fn(&[(f64, Iteration)]) -> bool + 'a;

/// One training run, with the elapsed seconds and the state after each iteration.
struct TimedRun {
    solution: Solution,
    steps: Vec<(f64, Iteration)>,
    seconds: f64,
}

impl TimedRun {
    fn train_until(
        backend: &(impl TrainingBackend + Clone),
        workload: &Workload,
        options: &Options,
        should_stop: &StopPredicate<'_>,
    ) -> Result<Self> {
        let Workload { layout, sequences, .. } = workload;
        let (problem, start_time) =
            (Problem { layout, sequences, initial_weights: None }, Instant::now());
        // The trainer uses this wrapper too, so the two share their instances of the optimisers.
        let backend =
            &DistributedBackend { backend: backend.clone(), communicator: Communicator::default() };
        let mut steps = Vec::new();
        let mut solution = minimise(backend, problem, options, |progress| {
            steps.push((start_time.elapsed().as_secs_f64(), progress.metrics));
            Ok(match should_stop(&steps) {
                true => ControlFlow::Break(Reason::Interrupted),
                false => ControlFlow::Continue(()),
            })
        })?;
        let seconds = steps.last().map_or(start_time.elapsed().as_secs_f64(), |step| step.0);
        solution.device_error.take().map_or(Ok(Self { solution, steps, seconds }), Err)
    }
}

/// Returns `false` after an SGD epoch, whose objective is only an estimate and cannot be compared
/// with the target.
fn has_exact_objective(state: &Iteration) -> bool {
    state.gradient_norm.is_some()
}

impl TargetObjective {
    /// Performs the reference run within the time limit of `plan`. Also returns the trained
    /// weights.
    pub(super) fn from_reference_run(
        backend: &(impl TrainingBackend + Clone),
        workload: &Workload,
        plan: &Plan,
    ) -> Result<(Self, Vec<f32>)> {
        let TimedRun { solution, steps, seconds } = TimedRun::train_until(
            backend,
            workload,
            &plan.options.clone().with_strict_gap(),
            &|steps| {
                steps.last().is_some_and(|(seconds, state)| {
                    *seconds > plan.time_limit_seconds && has_exact_objective(state)
                })
            },
        )?;
        let target_objective = Self {
            algorithm: plan.options.algorithm,
            penalty: plan.options.get_penalty(),
            best_objective: solution.objective,
            has_converged: solution.reason == Reason::Converged,
            pass_count: steps.last().map_or(1, |step| step.1.evaluation_count),
            objective: solution.objective * (1.0 + OBJECTIVE_MARGIN),
            limit_seconds: plan.time_limit_seconds.max(TIME_LIMIT_FACTOR * seconds),
        };
        Ok((target_objective, solution.weights))
    }

    pub(super) fn time_training(
        &self,
        backend: &(impl TrainingBackend + Clone),
        workload: &Workload,
        plan: &Plan,
    ) -> Result<TrainingResult> {
        let should_stop = |(seconds, state): &(f64, Iteration)| {
            *seconds > self.limit_seconds
                || has_exact_objective(state) && state.objective <= self.objective
        };
        let (mut last_run, mut reached_target) = (None, true);
        let seconds =
            Timer { limit_seconds: self.limit_seconds, max_repeat_count: plan.max_repeat_count }
                .repeat_measurement(|| {
                    let run = TimedRun::train_until(backend, workload, &plan.options, &|steps| {
                        steps.last().is_some_and(should_stop)
                    })?;
                    reached_target &= run.solution.objective <= self.objective;
                    let TimedRun { solution: Solution { objective, reason, .. }, steps, seconds } =
                        run;
                    last_run = Some((objective, reason, steps));
                    Ok(seconds)
                })?;
        let (objective, reason, steps) = last_run.expect("the timer has run at least one repeat");
        Ok(TrainingResult {
            seconds: reached_target.then_some(seconds),
            timed_out: !reached_target && reason == Reason::Interrupted,
            objective,
            curve: steps.iter().map(|(seconds, state)| [*seconds, state.objective]).collect(),
        })
    }
}

impl TrainingResult {
    /// Returns a note if a run did not reach the target.
    pub(super) fn describe_failure(&self) -> Option<String> {
        let [seconds, _] = self.curve.last().copied().unwrap_or_default();
        let status = if self.timed_out { "reached the time limit" } else { "stopped" };
        self.seconds.is_none().then(|| {
            format!(
                "training {status} after iteration {}, at {} s and an objective of {:.3}",
                self.curve.len(),
                format_significant(seconds),
                self.objective
            )
        })
    }
}

/// Runs L-BFGS or OWL-QN for `limit_seconds`, but for at least two iterations. Returns the number
/// of gradient evaluations and the median iteration time. The first iteration includes setup, so it
/// is used only if there is no other.
pub(super) fn run_lbfgs_iterations(
    backend: &(impl TrainingBackend + Clone),
    workload: &Workload,
    options: &Options,
    limit_seconds: f64,
) -> Result<(usize, f64)> {
    let Penalty { l1, l2 } = options.get_penalty();
    let options = Options {
        algorithm: Algorithm::Lbfgs,
        l1: Some(l1),
        l2: Some(l2),
        max_iterations: Some(ITERATIONS_PER_REPEAT),
        tolerance: Some(0.0),
        ..Options::default()
    };
    let is_over_limit =
        |steps: &[(f64, Iteration)]| matches!(steps, [_, .., last] if last.0 > limit_seconds);
    let run = TimedRun::train_until(backend, workload, &options, &is_over_limit)?;
    // Divide by the evaluation count: early line searches take several trials, which would bias a
    // run that stops at the time limit.
    let get_seconds_per_evaluation =
        |[(start_time, start_state), (end_time, end_state)]: &[(f64, Iteration); 2]| {
            (end_time - start_time)
                / (end_state.evaluation_count - start_state.evaluation_count).max(1) as f64
        };
    let times = TimingStatistics::from_samples(
        run.steps.array_windows().map(get_seconds_per_evaluation).collect(),
    );
    let gradient_count = run.steps.last().map_or(1, |(_, state)| state.evaluation_count);
    Ok((gradient_count, times.map_or(run.seconds, |times| times.median)))
}

/// Times one iteration of L-BFGS or OWL-QN.
pub(super) fn time_iteration(
    backend: &(impl TrainingBackend + Clone),
    workload: &Workload,
    options: &Options,
    timer: Timer,
) -> Result<TimingStatistics> {
    timer.repeat_measurement(|| {
        Ok(run_lbfgs_iterations(backend, workload, options, timer.divide_limit(4).limit_seconds)?.1)
    })
}
