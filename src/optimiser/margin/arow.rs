//! Adaptive regularisation of weights (Crammer, Kulesza and Dredze, 2009), with a diagonal
//! covariance `V`. In the notation of [`Misprediction`]:
//!
//! ```text
//! step = (M + D) / (gamma + sum V Δ²),      w += step V Δ,      1 / V += Δ² / gamma
//! ```

use super::{MarginRule, Misprediction};
use crate::Result;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{MemoryUsage, Problem};

/// The `variances`.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(1);

pub(crate) struct Arow {
    gamma: f64,
    variances: Vec<f32>,
}

impl Arow {
    pub(crate) fn new(problem: &Problem<'_>, options: &Options) -> Self {
        Self {
            gamma: options.gamma.unwrap_or(1.0),
            variances: vec![
                options.variance.unwrap_or(1.0) as f32;
                problem.layout.get_weight_count()
            ],
        }
    }
}

impl MarginRule for Arow {
    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_slice(keys::VARIANCES, &mut self.variances)
    }

    fn compute_update(&mut self, misprediction: &mut Misprediction<'_>) -> (f64, f64) {
        let mut denominator = self.gamma;
        for (index, value) in misprediction.difference.iter_mut() {
            let (x, variance) =
                (misprediction.weight * f64::from(*value), f64::from(self.variances[*index]));
            denominator += variance * x * x;
            *value = (variance * x) as f32;
            self.variances[*index] = (variance / (1.0 + variance * x * x / self.gamma)) as f32;
        }
        let loss = misprediction.margin + misprediction.error_count;
        (misprediction.weight * loss, loss / denominator)
    }
}
