//! L-BFGS (Liu and Nocedal, 1989) and, under an L1 penalty, OWL-QN (Andrew and Gao, 2007).
//!
//! An iteration has three steps: a fused pass that computes the direction and the first trial
//! point, the gradient at that point, and a fused pass that stores the new correction pair. The
//! `gram` module runs the two-loop recursion on scalars.
//!
//! The optional preconditioner is the inverse of a damped estimate of the Hessian: the
//! [`blocks`](super::blocks) for the weights with the most curvature, and the diagonal for the rest.
//! The `curvature` module decides when to estimate it, and verifies convergence with it.

mod curvature;
mod gap;
mod gram;
mod line_search;

use self::curvature::Schedule;
use self::gap::estimate_gap;
use self::gram::Gram;
use self::line_search::LineSearchOutcome;
use super::blocks::{Blocks, estimate_block_bytes};
use crate::Result;
use crate::backend::{FloatSliceMut, HistoryUpdate, Orthant, Penalty, Point, TrainingBackend};
use crate::optimiser::core::options::{MAX_HISTORY, Options};
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, MemoryUsage, Optimiser, Problem};

/// The default number of correction pairs for `lbfgs` and `owlqn`.
pub(crate) const DEFAULT_HISTORY_SIZE: usize = 6;

/// The rounding error of an objective summed from f32 terms, relative to its value at zero weights.
const RELATIVE_ROUNDING_ERROR: f64 = 2e-7;

/// The settings that distinguish the quasi-Newton algorithms.
#[derive(Clone, Copy)]
pub(crate) struct LbfgsConfig<'a> {
    pub(crate) statistics: &'a ScaleStatistics,
    /// Whether the first iteration is preconditioned. Otherwise the preconditioner is used only
    /// after it has refuted an estimate of the gap.
    pub(crate) starts_preconditioned: bool,
    /// The number of correction pairs if `Options::history` is unset.
    pub(crate) default_history_size: usize,
}

/// Returns the usage of two points, the direction, the diagonal preconditioner, the result, the
/// history and the blocks.
pub(crate) fn get_memory_usage(problem: &Problem<'_>, history_size: usize) -> MemoryUsage {
    let mut usage = MemoryUsage::from_vector_count(7);
    (usage.vectors.pair_count, usage.fixed_bytes) = (history_size, estimate_block_bytes(problem));
    usage
}

pub(crate) struct Lbfgs<'a, B: TrainingBackend> {
    backend: &'a B,
    batch: B::Batch<'a>,
    problem: Problem<'a>,
    config: LbfgsConfig<'a>,
    penalty: Penalty,
    /// The maximum number of correction pairs.
    history_size: usize,
    max_trials: usize,
    /// The relative gap at which to stop, unless that test is disabled.
    target_gap: Option<f64>,
    /// Changes of the objective up to this size are rounding error.
    rounding_error: f64,
    /// Decreases up to this size are negligible. This is `rounding_error`, capped at its value for
    /// unit sequence weights.
    absolute_tolerance: f64,
    /// The last accepted point.
    point: Point<B::Vector>,
    trial: Point<B::Vector>,
    direction: B::Vector,
    history: B::History,
    gram: Gram,
    /// The diagonal preconditioner `D`, which is zero on the blocks; the identity if `None`.
    scale: Option<B::Vector>,
    blocks: Blocks,
    schedule: Schedule,
    /// `v·v` at `point`, where `v` is the pseudo-gradient of the objective.
    squared_gradient_norm: f64,
    /// The objective after each iteration.
    objectives: Vec<f64>,
    metrics: Iteration,
}

impl<'a, B: TrainingBackend> Lbfgs<'a, B> {
    /// Starts at `point.weights`. `evaluation_count` is the number of earlier passes over the
    /// corpus.
    pub(crate) fn new(
        backend: &'a B,
        batch: B::Batch<'a>,
        problem: Problem<'a>,
        options: &Options,
        config: LbfgsConfig<'a>,
        point: Point<B::Vector>,
        evaluation_count: usize,
    ) -> Result<Self> {
        let (weight_count, communicator) =
            (problem.layout.get_weight_count(), backend.get_communicator());
        let history_size = options.history.unwrap_or(config.default_history_size);
        let rounding_error =
            RELATIVE_ROUNDING_ERROR * problem.compute_zero_weight_loss(communicator);
        let token_count = communicator.all_reduce_sum(problem.sequences.get_token_count()) as f64;
        let mut lbfgs = Self {
            backend,
            batch,
            problem,
            config,
            penalty: options.get_penalty(),
            history_size,
            max_trials: options.max_linesearch.unwrap_or(20),
            target_gap: options.get_target_gap(),
            rounding_error,
            absolute_tolerance: rounding_error.min(
                RELATIVE_ROUNDING_ERROR
                    * token_count
                    * (problem.layout.get_label_count() as f64).ln(),
            ),
            point,
            trial: Point {
                weights: backend.allocate_vector(weight_count)?,
                gradient: backend.allocate_vector(weight_count)?,
            },
            direction: backend.allocate_vector(weight_count)?,
            history: backend.allocate_history(weight_count, history_size)?,
            gram: Gram::default(),
            scale: None,
            blocks: Blocks::default(),
            schedule: Schedule::default(),
            squared_gradient_norm: 0.0,
            objectives: Vec::new(),
            metrics: Iteration { evaluation_count, ..Iteration::default() },
        };
        lbfgs.evaluate_point().map(|()| lbfgs)
    }

    /// Moves to zero weights if their objective is lower. At a worse point the marginals are
    /// saturated, and the curvature there is no guide. It must precede the first iteration.
    pub(crate) fn discard_poor_start(&mut self) -> Result<()> {
        if self.metrics.objective
            <= self.problem.compute_zero_weight_loss(self.backend.get_communicator())
        {
            return Ok(());
        }
        // The direction is still zero.
        self.backend.copy_vector(&self.direction, &mut self.point.weights)?;
        self.evaluate_point()
    }

    /// Computes the gradient and the objective at `point.weights`.
    fn evaluate_point(&mut self) -> Result<()> {
        let Self { backend, batch, point, direction, penalty, trial, .. } = self;
        let loss = backend.compute_gradient(batch, &point.weights, &mut point.gradient)?;
        let norms =
            backend.compute_trial_point(point, direction, 0.0, *penalty, &mut trial.weights)?;
        self.metrics.objective = loss + penalty.compute_value(norms.l1_norm, norms.squared_norm);
        self.metrics.evaluation_count += 1;
        self.squared_gradient_norm = self.load_block_point()?;
        Ok(())
    }

    /// Makes the blocks' weights the subset of the history, and copies their part of `point` to
    /// them. Returns `v·v`.
    fn load_block_point(&mut self) -> Result<f64> {
        self.backend.set_subset(&mut self.history, self.blocks.get_indices())?;
        let update = HistoryUpdate {
            point: &self.point,
            previous: None,
            slots: &[],
            scale: None,
            penalty: self.penalty,
            orthant: Orthant::Strict,
        };
        let products = self.backend.update_history(&mut self.history, &update)?;
        self.blocks.set_point(&products.subset);
        Ok(products.v_v)
    }

    /// A preconditioned step moves correlated weights in opposite directions, which the strict rule
    /// would prevent.
    fn get_orthant(&self) -> Orthant {
        if self.scale.is_some() { Orthant::Relaxed } else { Orthant::Strict }
    }

    /// Returns a proven bound on the distance of the objective from its minimum. The objective is
    /// non-negative, and with an L2 penalty the distance is at most `v·v / (2 l2)`.
    fn get_distance_bound(&self) -> f64 {
        if self.squared_gradient_norm == 0.0 {
            return 0.0;
        }
        (0.5 * self.squared_gradient_norm / self.penalty.l2).min(self.metrics.objective.max(0.0))
    }

    /// Returns `distance` relative to the objective, or 0 if the objective is rounding error.
    fn convert_to_gap(&self, distance: f64) -> f64 {
        let objective = self.metrics.objective;
        if objective > self.absolute_tolerance { distance / objective } else { 0.0 }
    }

    /// Sets the estimates of `metrics` from `objectives`.
    fn update_gap(&mut self) {
        let (estimate, bound) = (estimate_gap(&self.objectives), self.get_distance_bound());
        let gap = self.convert_to_gap(estimate.map_or(bound, |it| it.distance.min(bound)));
        self.metrics.gap = (estimate.is_some() || gap < 1.0).then_some(gap);
        self.metrics.remaining_iterations =
            estimate.zip(self.target_gap).map(|(estimate, target)| {
                (estimate.decay_iterations * (gap / target).ln()).ceil() as usize
            });
    }

    /// Resizes the history to the number of pairs that occupy `stored_bytes` in a checkpoint, which
    /// may differ from the current default.
    fn resize_history(&mut self, stored_bytes: usize) -> Result<()> {
        let mut allocated_bytes = 0;
        self.backend.map_history_to_host(&mut self.history, &mut |slice| {
            allocated_bytes += match slice {
                FloatSliceMut::F32(part) => size_of_val(part),
                FloatSliceMut::F64(part) => size_of_val(part),
            };
            Ok(())
        })?;
        let pair_count = stored_bytes * self.history_size / allocated_bytes.max(1);
        if pair_count != self.history_size && (1..=MAX_HISTORY).contains(&pair_count) {
            self.history = self
                .backend
                .allocate_history(self.problem.layout.get_weight_count(), pair_count)?;
            self.history_size = pair_count;
        }
        Ok(())
    }
}

impl<B: TrainingBackend> Optimiser for Lbfgs<'_, B> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        if !self.metrics.objective.is_finite() {
            // The training loop reports this as an error.
            return Ok(IterationOutcome::Completed(self.metrics));
        }
        self.update_gap();
        let mut end_reason = self.check_curvature()?;
        loop {
            if let Some(reason) = end_reason {
                return Ok(IterationOutcome::Terminated(reason));
            }
            let had_history = !self.gram.get_slots().is_empty();
            let LineSearchOutcome::Failed(predicted_decrease) = self.run_line_search()? else {
                self.objectives.push(self.metrics.objective);
                self.update_gap();
                return Ok(IterationOutcome::Completed(self.metrics));
            };
            // The history may have produced a poor direction, so retry without it.
            self.gram.clear();
            if !had_history {
                end_reason = self.verify_convergence(Some(predicted_decrease))?;
            }
        }
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        self.backend.download_vector(&self.point.weights)
    }

    fn into_weights(self: Box<Self>) -> Result<Vec<f32>> {
        drop(self.history);
        self.backend.download_vector(&self.point.weights)
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        let backend = self.backend;
        visitor.visit_backend_vector(keys::WEIGHTS, backend, &mut self.point.weights)?;
        visitor.visit_count(keys::EVALUATION_COUNT, &mut self.metrics.evaluation_count)?;
        let has_schedule = !visitor.is_missing(keys::CURVATURE_SCHEDULE);
        if visitor.get_stored_bytes(keys::PRECONDITIONER).is_some_and(|byte_count| byte_count > 0) {
            // A checkpoint without a schedule has another preconditioner, so its history is unusable.
            if !has_schedule {
                return self.evaluate_point();
            }
            self.scale = Some(backend.allocate_vector(self.problem.layout.get_weight_count())?);
        } else if !has_schedule && self.config.starts_preconditioned {
            return self.evaluate_point();
        }
        visitor.visit_backend_vector(keys::GRADIENT, backend, &mut self.point.gradient)?;
        if let Some(scale) = &mut self.scale {
            visitor.visit_backend_vector(keys::PRECONDITIONER, backend, scale)?;
        }
        if let Some(stored_bytes) = visitor.get_stored_bytes(keys::HISTORY) {
            self.resize_history(stored_bytes)?;
        }
        visitor.visit_parts(keys::HISTORY, |visit| {
            backend.map_history_to_host(&mut self.history, visit)
        })?;
        self.gram.visit_state(self.history_size, visitor)?;
        visitor.visit_f64(keys::SQUARED_GRADIENT_NORM, &mut self.squared_gradient_norm)?;
        visitor.visit_f64(keys::OBJECTIVE, &mut self.metrics.objective)?;
        if has_schedule {
            visitor.visit_vec(keys::OBJECTIVES, &mut self.objectives)?;
            self.schedule.visit_state(self.objectives.len(), visitor)?;
            self.blocks.visit_state(&self.problem, self.gram.get_slots(), visitor)?;
        }
        if visitor.is_restoring() {
            self.load_block_point()?;
        }
        Ok(())
    }

    fn get_objective(&self) -> Option<f64> {
        Some(self.metrics.objective)
    }

    fn get_gap(&self) -> Option<f64> {
        self.metrics.gap
    }
}
