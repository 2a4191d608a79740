//! AdaGrad with proximal penalties (Duchi, Hazan and Singer, 2011).
//!
//! Each weight has the learning rate `eta0 / sqrt(sum of its squared gradients)`. The penalties of
//! the `n` updates since a row was last used are applied in one step before it is read:
//! `w = soft_threshold(w, n rate l1 / N) / (1 + n rate l2 / N)`.

use super::online::UpdateRule;
use crate::Result;
use crate::backend::cpu::{OnlineModel, WeightRow};
use crate::backend::soft_threshold;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{MemoryUsage, Problem};

/// The `squared_gradient_sums`.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(1);

pub(crate) struct Adagrad {
    initial_rate: f32,
    /// The L1 and L2 penalties per sequence.
    l1: f32,
    l2: f32,
    squared_gradient_sums: Vec<f32>,
    /// For each row, the number of updates whose penalties have been applied.
    penalised_update_counts: Vec<usize>,
}

impl Adagrad {
    pub(crate) fn new(problem: &Problem<'_>, options: &Options) -> Self {
        let (penalty, sequence_count) = (options.get_penalty(), problem.sequences.len() as f64);
        Self {
            initial_rate: options.eta.unwrap_or(0.2) as f32,
            l1: (penalty.l1 / sequence_count) as f32,
            l2: (penalty.l2 / sequence_count) as f32,
            // The initial value accounts for the penalty's gradient, and bounds the rate of an
            // unused weight.
            squared_gradient_sums: vec![0.01; problem.layout.get_weight_count()],
            penalised_update_counts: vec![0; OnlineModel::get_row_count(problem.layout)],
        }
    }

    fn apply_pending_penalty(&mut self, row: WeightRow<'_>, update_count: usize) {
        let pending_rate = update_count.saturating_sub(std::mem::replace(
            &mut self.penalised_update_counts[row.row_index],
            update_count,
        )) as f32
            * self.initial_rate;
        for (w, squared_sum) in
            row.weights.iter_mut().zip(&self.squared_gradient_sums[row.first_weight..])
        {
            let rate = pending_rate / squared_sum.sqrt();
            *w = soft_threshold(*w, rate * self.l1) / (1.0 + rate * self.l2);
        }
    }
}

impl UpdateRule for Adagrad {
    fn update_weights(
        &mut self,
        model: &mut OnlineModel<'_>,
        sequence: usize,
        update_count: usize,
    ) -> f64 {
        model.select_sequence(sequence);
        model.update_selected_rows(|row| self.apply_pending_penalty(row, update_count));
        model.apply_gradient(|row| {
            for ((w, squared_sum), g) in row
                .weights
                .iter_mut()
                .zip(&mut self.squared_gradient_sums[row.first_weight..])
                .zip(row.gradient)
            {
                *squared_sum += g * g;
                *w -= self.initial_rate * g / squared_sum.sqrt();
            }
        })
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_slice(keys::SQUARED_GRADIENT_SUMS, &mut self.squared_gradient_sums)?;
        visitor.visit_slice(keys::PENALISED_UPDATE_COUNTS, &mut self.penalised_update_counts)
    }

    fn flush_lazy_updates(&mut self, model: &mut OnlineModel<'_>, update_count: usize) {
        model.update_all_rows(|row| self.apply_pending_penalty(row, update_count));
    }
}
