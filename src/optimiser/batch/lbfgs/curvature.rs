//! When to estimate the curvature, and how it verifies convergence.
//!
//! The preconditioner is `(H + l2 + damping)⁻¹`. Damping gives all rare weights about the same
//! scale, so their steps stay near the span of the data, which contains the optimum. A new estimate
//! of `H` costs about two passes and the history, so it is made only when the old one is outdated.
//!
//! The objective also levels off along a direction that L-BFGS has yet to find. So when the
//! estimated gap reaches its target, fresh blocks without damping must agree that little decrease
//! remains, both in total and for each label. Otherwise they become the preconditioner, with less
//! damping.

use super::Lbfgs;
use crate::Result;
use crate::backend::TrainingBackend;
use crate::optimiser::batch::blocks::{Blocks, has_joint_block};
use crate::optimiser::core::Reason;
use crate::optimiser::core::options::STRICT_GAP;
use crate::optimiser::core::preconditioner::invert_curvature;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};

/// The damping of an attribute with values of 1 or more. From 1 to 8 is about equally good on text.
const INITIAL_DAMPING: f64 = 3.0;
const MIN_DAMPING: f64 = 1e-8;
const MAX_DAMPING: f64 = 48.0;

/// The multipliers of the damping when an old estimate is replaced. On sparse data the error that
/// remains is outside the span of the data, and more damping removes it sooner. A small or
/// ill-conditioned problem instead needs long steps where the curvature is low.
const SPARSE_DAMPING_GROWTH: f64 = 4.0;
const DENSE_DAMPING_DECAY: f64 = 0.1;

/// Above this gap the weights are still growing, and more damping would slow them.
const MAX_GAP_FOR_GROWTH: f64 = 0.1;

/// The minimum damping of the diagonal, which bounds the step of a weight without curvature.
const MIN_DIAGONAL_DAMPING: f64 = 0.05;

/// The multiplier of the damping after a failed verification.
const DAMPING_DECAY: f64 = 0.03;

/// The minimum number of iterations between estimates of the curvature.
const MIN_ITERATIONS_PER_ESTIMATE: usize = 7;

/// An estimate is outdated when the iteration count has doubled and grown by this much, when the
/// objective has fallen to this fraction, or when the line searches have made this many retries.
const MAX_EARLY_ITERATIONS: usize = 30;
const MAX_EARLY_JOINT_ITERATIONS: usize = 10;
const MIN_OBJECTIVE_RATIO: f64 = 0.2;
const MAX_RETRY_COUNT: u64 = 6;

/// A label is learnt when its predicted decrease is at most a constant plus this much for each of
/// its tokens. In a noisy corpus the whole loss of a rare label can be less than the gap.
const MAX_LABEL_DECREASE: f64 = 1.0;
const MAX_LABEL_DECREASE_PER_TOKEN: f64 = 0.05;

/// Iterations that gain less than this fraction of the allowed decrease have made no progress.
const MIN_PROGRESS_RATIO: f64 = 0.1;
const MIN_JOINT_PROGRESS_RATIO: f64 = 1e-3;

/// The decrease that remains can be this multiple of the joint block's prediction, because the
/// curvature falls as the weights grow. At `STRICT_GAP` the margin would be below f32 precision.
const JOINT_SAFETY_MARGIN: f64 = 3.0;

/// The state that decides when the curvature is next estimated.
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Schedule {
    pub(super) damping: f64,
    /// The objective and the iteration count at the last estimate.
    estimate_objective: f64,
    estimate_iteration: u64,
    /// The objective and the iteration count at the last failed verification. The objective is
    /// infinite if none has failed.
    failure_objective: f64,
    failure_iteration: u64,
    /// The number of trials since the last estimate that were not the first of their line search.
    pub(super) retry_count: u64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            damping: INITIAL_DAMPING,
            estimate_objective: 0.0,
            estimate_iteration: 0,
            failure_objective: f64::INFINITY,
            failure_iteration: 0,
            retry_count: 0,
        }
    }
}

impl Schedule {
    pub(super) fn visit_state(
        &mut self,
        iteration_count: usize,
        visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        visitor.visit_slice(keys::CURVATURE_SCHEDULE, std::slice::from_mut(self))?;
        let is_valid = (MIN_DAMPING..=MAX_DAMPING).contains(&self.damping)
            && self.estimate_iteration.max(self.failure_iteration) <= iteration_count as u64
            && self.retry_count < 1 << 62;
        visitor.validate_restored(is_valid, keys::CURVATURE_SCHEDULE)
    }
}

impl<B: TrainingBackend> Lbfgs<'_, B> {
    /// Verifies convergence or renews the preconditioner, if either is due before the next
    /// iteration. Returns the reason for termination, if any.
    pub(super) fn check_curvature(&mut self) -> Result<Option<Reason>> {
        let (iteration, schedule) = (self.objectives.len(), self.schedule);
        let excess = self
            .metrics
            .gap
            .zip(self.target_gap)
            .map_or(f64::INFINITY, |(gap, target)| gap / target);
        let bound = self.get_distance_bound();
        let is_proven = self.target_gap.is_some_and(|target| self.convert_to_gap(bound) <= target);
        if bound == 0.0 || is_proven && bound <= MAX_LABEL_DECREASE {
            return Ok(Some(Reason::Converged));
        }
        let failure_iteration = schedule.failure_iteration as usize;
        let may_verify = schedule.failure_objective.is_infinite()
            || iteration
                >= failure_iteration + MIN_ITERATIONS_PER_ESTIMATE.max(failure_iteration / 5);
        if excess <= 1.0 && may_verify {
            return self.verify_convergence(None);
        }
        let estimate_iteration = schedule.estimate_iteration as usize;
        let age = iteration - estimate_iteration;
        let is_joint = has_joint_block(&self.problem);
        let is_old = age
            >= estimate_iteration.max(if is_joint {
                MAX_EARLY_JOINT_ITERATIONS
            } else {
                MAX_EARLY_ITERATIONS
            });
        let is_outdated = is_old
            || self.metrics.objective < MIN_OBJECTIVE_RATIO * schedule.estimate_objective
            || schedule.retry_count >= MAX_RETRY_COUNT;
        let is_due = match self.scale {
            None => self.config.starts_preconditioned,
            // Near the end, the history is worth more than a better preconditioner.
            Some(_) => is_outdated && age >= MIN_ITERATIONS_PER_ESTIMATE && excess > 2.0,
        };
        if is_due {
            let is_sparse = !is_joint
                && !self.config.statistics.is_ill_conditioned
                && schedule.failure_objective.is_infinite();
            if is_old && !is_sparse {
                self.reduce_damping(DENSE_DAMPING_DECAY);
            } else if is_old && self.metrics.gap.is_some_and(|gap| gap < MAX_GAP_FOR_GROWTH) {
                self.schedule.damping = (SPARSE_DAMPING_GROWTH * schedule.damping).min(MAX_DAMPING);
            }
            self.estimate_blocks(false)?;
            self.estimate_diagonal()?;
        }
        Ok(None)
    }

    /// Tests the gap against fresh blocks, which become the preconditioner if training continues.
    /// `unreached_decrease` is the predicted decrease of a line search that has just failed.
    pub(super) fn verify_convergence(
        &mut self,
        unreached_decrease: Option<f64>,
    ) -> Result<Option<Reason>> {
        // One huge value can supply nearly all of a weight's curvature, which then vanishes after a
        // short step, so it would hide the decrease that remains.
        self.estimate_blocks(self.config.statistics.is_ill_conditioned)?;
        let (objective, Schedule { damping, failure_objective, .. }) =
            (self.metrics.objective, self.schedule);
        let predicted = self.blocks.predict_decrease(self.penalty);
        let distance =
            predicted.total.max(unreached_decrease.unwrap_or(0.0)).min(self.get_distance_bound());
        let target = self.target_gap.unwrap_or(STRICT_GAP);
        let max_distance = target * objective + self.absolute_tolerance;
        let are_labels_learnt = predicted.by_label.iter().all(|&(decrease, token_count)| {
            decrease <= MAX_LABEL_DECREASE + MAX_LABEL_DECREASE_PER_TOKEN.max(target) * token_count
        });

        let (progress, has_failed) = (failure_objective - objective, unreached_decrease.is_some());
        let series_gap = self.metrics.gap.filter(|_| !has_failed).unwrap_or(0.0);
        self.metrics.gap = Some(
            series_gap.max(self.convert_to_gap((distance - self.absolute_tolerance).max(0.0))),
        );
        // A complete block has nearly the true Hessian, so a lack of progress cannot refute it.
        let is_complete = self.blocks.is_complete;
        let is_first_attempt = !has_failed && failure_objective.is_infinite();
        let margin = if is_complete && is_first_attempt && target > STRICT_GAP {
            JOINT_SAFETY_MARGIN
        } else {
            1.0
        };
        if margin * distance <= max_distance
            && (are_labels_learnt
                || has_failed
                || progress < MIN_PROGRESS_RATIO * MAX_LABEL_DECREASE)
        {
            return Ok(Some(Reason::Converged));
        }
        if damping <= self.penalty.l2.max(MIN_DAMPING)
            && progress <= MIN_PROGRESS_RATIO * max_distance
        {
            if has_failed {
                return Ok(Some(Reason::Stalled));
            }
            // Undamped steps were taken and gained nothing, which refutes the prediction.
            if distance > max_distance && !is_complete {
                self.metrics.gap = Some(series_gap);
                return Ok(Some(Reason::Converged));
            }
            if is_complete && progress <= MIN_JOINT_PROGRESS_RATIO * max_distance {
                return Ok(Some(if distance <= max_distance {
                    Reason::Converged
                } else {
                    Reason::Stalled
                }));
            }
        }
        if self.target_gap.is_none() && self.scale.is_none() {
            return Ok(Some(Reason::Stalled));
        }
        self.reduce_damping(DAMPING_DECAY);
        self.schedule.failure_objective = objective;
        self.schedule.failure_iteration = self.objectives.len() as u64;
        self.estimate_diagonal().map(|()| None)
    }

    /// Multiplies the damping by `decay`, unless the L2 penalty already outweighs it.
    fn reduce_damping(&mut self, decay: f64) {
        if self.schedule.damping > self.penalty.l2 {
            self.schedule.damping = (decay * self.schedule.damping).max(MIN_DAMPING);
        }
    }

    /// Replaces the blocks, which invalidates the history.
    fn estimate_blocks(&mut self, ignores_outliers: bool) -> Result<()> {
        self.gram.clear();
        self.blocks = Blocks::default();
        let statistics = ignores_outliers.then_some(self.config.statistics);
        let Self { backend, batch, problem, point, objectives, .. } = self;
        self.blocks = Blocks::estimate(
            *backend,
            batch,
            problem,
            &point.weights,
            objectives.len(),
            statistics,
        )?;
        self.metrics.evaluation_count += 1;
        self.schedule.estimate_objective = self.metrics.objective;
        self.schedule.estimate_iteration = self.objectives.len() as u64;
        self.schedule.retry_count = 0;
        self.load_block_point().map(drop)
    }

    /// Completes the preconditioner for the current blocks.
    fn estimate_diagonal(&mut self) -> Result<()> {
        let Self { backend, batch, problem, config, .. } = self;
        let scale = match &mut self.scale {
            Some(scale) => scale,
            None => self.scale.insert(backend.allocate_vector(problem.layout.get_weight_count())?),
        };
        backend.allow_estimates(batch, !config.statistics.is_ill_conditioned);
        backend.compute_hessian_diagonal(batch, &self.point.weights, scale)?;
        backend.allow_estimates(batch, false);
        self.metrics.evaluation_count += 1;
        let units = config.statistics.compute_small_units(problem);
        let damping = self.schedule.damping.max(MIN_DIAGONAL_DAMPING);
        invert_curvature(*backend, scale, units.as_deref(), self.penalty.l2, damping)?;
        backend.clear_subset(&self.history, scale)
    }
}
