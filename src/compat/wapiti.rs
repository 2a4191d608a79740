//! Wapiti's stopping rule.

use super::{IterationSample, StoppingRule};
use crate::train::Iteration;

/// L-BFGS stops when the gradient norm is at most this fraction of the weight norm.
const GRADIENT_TOLERANCE: f64 = 1e-5;

/// Stops when the token error rate is stable or, for L-BFGS, when the objective is stable or the
/// gradient is small.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WapitiRule {
    /// `stopwin`: the number of iterations over which the error rate is tested; 0 disables the test.
    pub error_window: usize,
    /// `objwin`: the number of iterations over which the objective is tested; 0 disables the test.
    pub objective_window: usize,
    /// `stopeps`: the bound on the range of the error rate, in percentage points, and on the
    /// relative change of the objective.
    pub tolerance: f64,
    /// Whether the algorithm is Wapiti's `l-bfgs`.
    pub is_lbfgs: bool,
}

impl StoppingRule for WapitiRule {
    fn should_stop(&mut self, metrics: &Iteration, history: &[IterationSample]) -> bool {
        let get_window = |len: usize| {
            history.len().checked_sub(len).filter(|_| len > 0).map(|start| &history[start..])
        };
        let is_error_stable = get_window(self.error_window).is_some_and(|window| {
            let percentages = window.iter().map(|sample| 100.0 * sample.token_error_rate);
            percentages.clone().fold(0.0, f64::max) - percentages.fold(100.0, f64::min)
                < self.tolerance
        });
        let is_objective_stable = get_window(self.objective_window).is_some_and(|window| {
            (window[0].objective - metrics.objective).abs() < self.tolerance * window[0].objective
        });
        let is_gradient_small = metrics
            .gradient_norm
            .is_some_and(|norm| norm <= GRADIENT_TOLERANCE * metrics.weight_norm.max(1.0));
        is_error_stable || (self.is_lbfgs && (is_objective_stable || is_gradient_small))
    }
}
