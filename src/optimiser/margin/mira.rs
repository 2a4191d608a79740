//! One-best MIRA (Crammer and Singer, 2003), with the step bound and shrinking heuristic of CRF++.
//!
//! The step is `(M + D) / |Δ|²` in the notation of [`Misprediction`], and the steps of one sequence
//! sum to at most C. A sequence without an update in `shrinking` consecutive epochs is skipped
//! until an epoch makes no update at all. Training ends if the next epoch, over all sequences, also
//! makes none.

use super::{MarginRule, Misprediction};
use crate::Result;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{MemoryUsage, Problem};

/// The value scales, and two numbers per sequence.
pub(crate) const MEMORY_USAGE: MemoryUsage =
    MemoryUsage { bytes_per_sequence: 16, ..MemoryUsage::from_online_vector_count(1) };

pub(crate) struct Mira {
    shrinking: usize,
    /// For each sequence, C times its weight, minus the sum of its steps so far.
    remaining_step_totals: Vec<f64>,
    /// For each sequence, the number of visits since its last update.
    visits_since_update: Vec<usize>,
    epoch_has_update: bool,
    epochs_without_update: usize,
}

impl Mira {
    pub(crate) fn new(problem: &Problem<'_>, options: &Options) -> Self {
        let (sequences, cost) = (problem.sequences, options.cost.unwrap_or(1.0));
        Self {
            shrinking: options.shrinking.unwrap_or(20),
            remaining_step_totals: (0..sequences.len())
                .map(|sequence| cost * f64::from(sequences.get_weight(sequence)))
                .collect(),
            visits_since_update: vec![0; sequences.len()],
            epoch_has_update: false,
            epochs_without_update: 0,
        }
    }
}

impl MarginRule for Mira {
    fn compute_update(&mut self, misprediction: &mut Misprediction<'_>) -> (f64, f64) {
        let (loss, remaining) = (
            misprediction.margin + misprediction.error_count,
            &mut self.remaining_step_totals[misprediction.sequence],
        );
        let step = if misprediction.squared_norm > 0.0 {
            remaining.min(loss / misprediction.squared_norm)
        } else {
            0.0
        };
        *remaining -= step;
        if step > 0.0 {
            (self.visits_since_update[misprediction.sequence], self.epoch_has_update) = (0, true);
        }
        (misprediction.weight * loss, step)
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_slice(keys::REMAINING_STEP_TOTALS, &mut self.remaining_step_totals)?;
        visitor.visit_slice(keys::VISITS_SINCE_UPDATE, &mut self.visits_since_update)?;
        visitor.visit_count(keys::EPOCHS_WITHOUT_UPDATE, &mut self.epochs_without_update)
    }

    fn should_decode(&mut self, sequence: usize) -> bool {
        self.visits_since_update[sequence] += 1;
        self.visits_since_update[sequence] <= self.shrinking
    }

    fn check_convergence(&mut self, _: f64, _: f64) -> bool {
        if std::mem::take(&mut self.epoch_has_update) {
            self.epochs_without_update = 0;
        } else {
            self.epochs_without_update += 1;
            self.visits_since_update.fill(0);
        }
        self.epochs_without_update >= 2
    }
}
