//! The structured perceptron (Collins, 2002): `w += Δ`, in the notation of [`Misprediction`]. The
//! loss is the fraction of incorrect labels.

use super::{MarginRule, Misprediction};
use crate::optimiser::core::MemoryUsage;

/// The f64 sums for averaging.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(2);

pub(crate) struct Perceptron;

impl MarginRule for Perceptron {
    fn compute_update(&mut self, misprediction: &mut Misprediction<'_>) -> (f64, f64) {
        (
            misprediction.weight * misprediction.error_count / misprediction.token_count as f64,
            misprediction.weight,
        )
    }
}
