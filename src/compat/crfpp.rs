//! CRF++'s stopping rule.

use super::{IterationSample, StoppingRule};
use crate::train::Iteration;

/// The number of consecutive small changes of the objective that stops training.
const REQUIRED_SMALL_CHANGE_COUNT: usize = 3;

/// Stops when the [relative change](compute_relative_change) of the objective is below a tolerance
/// in three consecutive iterations.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CrfppRule {
    tolerance: f64,
    previous_objective: Option<f64>,
    small_change_count: usize,
}

impl CrfppRule {
    /// Creates the rule for `tolerance`, which CRF++ calls `eta`. A tolerance of 0 disables it.
    pub fn new(tolerance: f64) -> Self {
        Self { tolerance, previous_objective: None, small_change_count: 0 }
    }
}

/// Returns the change from `previous` to `objective`, as the `diff` of CRF++'s log.
pub fn compute_relative_change(previous: Option<f64>, objective: f64) -> f64 {
    previous
        .filter(|&previous| previous > 0.0)
        .map_or(1.0, |previous| (previous - objective).abs() / previous)
}

impl StoppingRule for CrfppRule {
    fn should_stop(&mut self, metrics: &Iteration, history: &[IterationSample]) -> bool {
        let previous = self.previous_objective.replace(metrics.objective);
        let is_small = compute_relative_change(previous, metrics.objective) < self.tolerance
            && history.len() > 1;
        self.small_change_count = if is_small { self.small_change_count + 1 } else { 0 };
        self.small_change_count == REQUIRED_SMALL_CHANGE_COUNT
    }
}
