//! The search direction and the line search.
//!
//! The line search accepts a trial that decreases the objective by `1e-4` of the linear prediction
//! (the Armijo condition). Otherwise it shortens the step by quadratic interpolation. Without an L1
//! penalty, it lengthens a step that fails the Wolfe curvature condition. If the change of the
//! objective is within its rounding error, the trial is tested with the directional derivatives at
//! both ends of the step instead, as in Hager and Zhang (2005).

use super::Lbfgs;
use crate::Result;
use crate::backend::{
    DirectionRequest, HistoryUpdate, InnerProducts, Point, TrainingBackend, TrialEvaluation,
    TrialStatistics,
};
use crate::optimiser::core::Iteration;

const ARMIJO_COEFFICIENT: f64 = 1e-4;
const WOLFE_COEFFICIENT: f64 = 0.9;

/// The line search ends when the predicted change is at most this fraction of the objective.
const MIN_RELATIVE_CHANGE: f64 = 1e-10;

/// The minimum of `s·y / |s·v|` for a pair to be kept, which guarantees descent directions. `s·y`
/// is a difference of terms the size of `s·v`, so smaller values are dominated by cancellation.
const MIN_RELATIVE_CURVATURE: f64 = 1e-6;

/// The fraction of the preconditioned gradient that is tried when the history is empty. The
/// preconditioner omits the correlations between its blocks, so a whole step overshoots.
const INITIAL_PRECONDITIONED_STEP: f64 = 0.25;

/// That step is shortened until its predicted decrease is at most this fraction of the objective,
/// which cannot fall below zero.
const MAX_FIRST_RELATIVE_CHANGE: f64 = 0.5;

/// The first trial of a line search.
struct FirstTrial {
    step_size: f64,
    statistics: TrialStatistics,
    /// The slots of the history, with the one for the new pair last.
    slots: Vec<usize>,
    /// The loss and the inner products, if the backend has already computed them.
    evaluation: Option<(f64, InnerProducts)>,
}

/// The outcome of a line search.
pub(super) enum LineSearchOutcome {
    Accepted,
    /// No trial was accepted. Contains the predicted decrease of the first trial.
    Failed(f64),
}

impl<B: TrainingBackend> Lbfgs<'_, B> {
    /// Computes the direction and the first trial point, and reserves a slot for the new pair.
    fn start_line_search(&mut self) -> Result<FirstTrial> {
        let (stored_slots, penalty) = (self.gram.get_slots().to_vec(), self.penalty);
        let block_products =
            self.blocks.compute_products(&stored_slots, penalty, self.schedule.damping);
        let mut coefficients = self.gram.compute_coefficients(&block_products);
        let mut step_size = 1.0;
        match (stored_slots.is_empty(), self.scale.is_some()) {
            (true, true) => coefficients.v *= INITIAL_PRECONDITIONED_STEP,
            (true, false) => step_size = self.squared_gradient_norm.sqrt().recip(),
            (false, _) => {}
        }
        let subset_direction = self.blocks.compute_direction(&stored_slots, &coefficients, penalty);
        let slots = self.gram.reserve_slot(self.history_size);
        let request = DirectionRequest {
            origin: &self.point,
            slots: &stored_slots,
            s_factors: &coefficients.s,
            y_factors: &coefficients.y,
            v_factor: coefficients.v,
            subset_direction: &subset_direction,
            scale: self.scale.as_ref(),
            penalty,
            orthant: self.get_orthant(),
            step_size,
        };
        let Self { backend, batch, history, direction, trial, .. } = self;
        let (statistics, evaluation) = match backend
            .evaluate_first_trial(batch, history, &request, direction, trial, &slots)?
        {
            Some(TrialEvaluation { statistics, loss, products }) => {
                (statistics, Some((loss, products)))
            }
            None => {
                (backend.compute_direction(history, &request, direction, &mut trial.weights)?, None)
            }
        };
        Ok(FirstTrial { step_size, statistics, slots, evaluation })
    }

    /// Stores the correction pair from `point` to `trial`, and returns the inner products for
    /// `slots`.
    fn store_pair(&mut self, slots: &[usize]) -> Result<InnerProducts> {
        let update = HistoryUpdate {
            point: &self.trial,
            previous: Some(&self.point),
            slots,
            scale: self.scale.as_ref(),
            penalty: self.penalty,
            orthant: self.get_orthant(),
        };
        self.backend.update_history(&mut self.history, &update)
    }

    pub(super) fn run_line_search(&mut self) -> Result<LineSearchOutcome> {
        let is_first_step = self.gram.get_slots().is_empty();
        let FirstTrial { step_size: mut step, statistics: mut trial, slots, mut evaluation } =
            self.start_line_search()?;
        let max_change = MAX_FIRST_RELATIVE_CHANGE * self.metrics.objective;
        if is_first_step && self.scale.is_some() && -trial.predicted_change > max_change {
            step *= max_change / -trial.predicted_change;
            self.metrics.evaluation_count += usize::from(evaluation.take().is_some());
            trial = self.compute_trial_point(step)?;
        }
        let predicted_decrease = trial.predicted_change.abs();
        let mut may_lengthen = self.penalty.l1 == 0.0;
        for trial_count in 1..=self.max_trials {
            if trial.predicted_change.abs() <= MIN_RELATIVE_CHANGE * self.metrics.objective {
                break;
            }
            // Orthant projection can turn a long step into an ascent step. `trial.predicted_change`
            // shows that without a gradient evaluation.
            let mut objective_change = f64::NAN;
            let (known_loss, known_products) = evaluation.take().unzip();
            if trial.predicted_change < 0.0 {
                let Point { weights, gradient } = &mut self.trial;
                let compute_loss =
                    || self.backend.compute_gradient(&mut self.batch, weights, gradient);
                let loss = known_loss.map_or_else(compute_loss, Ok)?;
                self.metrics.evaluation_count += 1;
                self.schedule.retry_count += u64::from(trial_count > 1 && !is_first_step);
                objective_change = loss
                    + self.penalty.compute_value(trial.l1_norm, trial.squared_norm)
                    - self.metrics.objective;
            }
            let (armijo_bound, is_within_rounding) = (
                ARMIJO_COEFFICIENT * trial.predicted_change,
                objective_change.abs() <= self.rounding_error,
            );
            let mut is_too_short = false;
            if objective_change <= armijo_bound || is_within_rounding {
                let products = known_products.map_or_else(|| self.store_pair(&slots), Ok)?;
                let [s_y, s_v] = self.blocks.measure_step(&products.subset, self.penalty);
                let newest = products.pairs[slots.len() - 1];
                let (curvature, slope) = (newest.s_newest + s_y, newest.s_v + s_v);
                if objective_change <= armijo_bound
                    || 0.5 * (trial.predicted_change + slope) <= armijo_bound
                {
                    is_too_short = may_lengthen
                        && trial_count < self.max_trials
                        && slope < WOLFE_COEFFICIENT * trial.predicted_change;
                    if !is_too_short {
                        let is_pair_usable = curvature > MIN_RELATIVE_CURVATURE * slope.abs()
                            && newest.y_newest.is_finite();
                        self.blocks.accept_step(
                            &products.subset,
                            slots[slots.len() - 1],
                            self.penalty,
                        );
                        self.gram.record_pair(&slots, products.pairs, is_pair_usable);
                        self.accept_trial(step, objective_change, trial, products.v_v);
                        return Ok(LineSearchOutcome::Accepted);
                    }
                }
            }
            let interpolated_ratio =
                0.5 * trial.predicted_change / (trial.predicted_change - objective_change);
            step *= if is_too_short {
                4.0
            } else if interpolated_ratio.is_nan() {
                0.1
            } else {
                interpolated_ratio.clamp(0.1, 0.5)
            };
            may_lengthen = is_too_short;
            trial = self.compute_trial_point(step)?;
        }
        Ok(LineSearchOutcome::Failed(predicted_decrease))
    }

    fn compute_trial_point(&mut self, step: f64) -> Result<TrialStatistics> {
        let Self { backend, point, direction, penalty, trial, .. } = self;
        backend.compute_trial_point(point, direction, step, *penalty, &mut trial.weights)
    }

    fn accept_trial(
        &mut self,
        step: f64,
        objective_change: f64,
        trial: TrialStatistics,
        squared_gradient_norm: f64,
    ) {
        std::mem::swap(&mut self.point, &mut self.trial);
        self.squared_gradient_norm = squared_gradient_norm;
        self.metrics = Iteration {
            objective: self.metrics.objective + objective_change,
            evaluation_count: self.metrics.evaluation_count,
            nonzero_count: trial.nonzero_count,
            weight_norm: trial.squared_norm.sqrt(),
            gradient_norm: Some(squared_gradient_norm.sqrt()),
            step: Some(step),
            ..Iteration::default()
        };
    }
}
