//! Passive-aggressive learning (Crammer, Dekel, Keshet, Shalev-Shwartz and Singer, 2006).
//!
//! In the notation of [`Misprediction`], the loss is `M + sqrt(D)` if `error_sensitive`, otherwise
//! `M + 1`. The smallest step that reduces it to zero is `loss / |Δ|²`. PA-I caps the step at C,
//! and PA-II adds `1 / 2C` to the denominator.

use super::{MarginRule, Misprediction};
use crate::optimiser::core::MemoryUsage;
use crate::optimiser::core::options::Options;

/// The f64 sums for averaging.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(2);

pub(crate) struct PassiveAggressive {
    pa_type: usize,
    cost: f64,
    error_sensitive: bool,
}

impl PassiveAggressive {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            pa_type: options.pa_type.unwrap_or(1),
            cost: options.cost.unwrap_or(1.0),
            error_sensitive: options.error_sensitive.unwrap_or(true),
        }
    }
}

impl MarginRule for PassiveAggressive {
    fn compute_update(&mut self, misprediction: &mut Misprediction<'_>) -> (f64, f64) {
        let loss = misprediction.margin
            + if self.error_sensitive { misprediction.error_count.sqrt() } else { 1.0 };
        let step = match self.pa_type {
            _ if misprediction.squared_norm == 0.0 => 0.0,
            0 => loss / misprediction.squared_norm,
            1 => self.cost.min(loss / misprediction.squared_norm),
            _ => loss / (misprediction.squared_norm + 0.5 / self.cost),
        };
        (misprediction.weight * loss, misprediction.weight * step)
    }
}
