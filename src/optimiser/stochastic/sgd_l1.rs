//! SGD with a cumulative L1 penalty (Tsuruoka, Tsujii and Ananiadou, 2009).
//!
//! The learning rate is `eta0 * decay^(k / N)`. `cumulative_penalty` is the total penalty that any
//! weight could have received so far, and `applied_penalties` is the signed total that each weight
//! did receive. After its gradient step, a weight is shrunk by the difference, without crossing
//! zero. At the end of an epoch the pending penalty is applied to every weight.

use super::online::{UpdateRule, choose_initial_rate};
use crate::Result;
use crate::backend::Cpu;
use crate::backend::cpu::OnlineModel;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{MemoryUsage, Problem};

/// The multiplier of the calibrated learning rate. Without an L2 penalty the optimum is far from
/// zero, so the calibrated rate is too low.
const LEARNING_RATE_MULTIPLIER: f64 = 5.0;

/// The default decay is chosen so that the penalty can move a weight by this much over the whole
/// run. A faster decay, such as Wapiti's 0.85, stalls with the objective about 10% above the
/// optimum.
const TARGET_CUMULATIVE_PENALTY: f64 = 5.0;

/// The f64 `applied_penalties`.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(2);

pub(crate) struct SgdL1 {
    initial_rate: f64,
    decay: f64,
    l1: f64,
    sequence_count: f64,
    cumulative_penalty: f64,
    applied_penalties: Vec<f64>,
}

impl SgdL1 {
    pub(crate) fn new(cpu: Cpu, problem: &Problem<'_>, options: &Options) -> Result<Self> {
        let (initial_rate, l1) =
            (choose_initial_rate(cpu, problem, options)?, options.get_penalty().l1);
        let initial_rate = options.eta.unwrap_or(LEARNING_RATE_MULTIPLIER * initial_rate);
        Ok(Self {
            initial_rate,
            decay: options
                .decay
                .unwrap_or(1.0 - (initial_rate * l1 / TARGET_CUMULATIVE_PENALTY).clamp(0.015, 0.1)),
            l1,
            sequence_count: problem.sequences.len() as f64,
            cumulative_penalty: 0.0,
            applied_penalties: vec![0.0; problem.layout.get_weight_count()],
        })
    }
}

#[inline]
fn apply_pending_penalty(weight: f32, cumulative_penalty: f64, applied: &mut f64) -> f32 {
    let unpenalised = f64::from(weight);
    // Since `|applied| <= cumulative_penalty`, at most one of the two terms of `w` is nonzero.
    let (positive_part, negative_part) = (
        unpenalised - (cumulative_penalty + *applied),
        unpenalised + (cumulative_penalty - *applied),
    );
    let w = if positive_part > 0.0 { positive_part } else { 0.0 }
        + if negative_part < 0.0 { negative_part } else { 0.0 };
    *applied += w - unpenalised;
    w as f32
}

impl UpdateRule for SgdL1 {
    fn update_weights(
        &mut self,
        model: &mut OnlineModel<'_>,
        sequence: usize,
        update_count: usize,
    ) -> f64 {
        let rate = self.initial_rate * self.decay.powf(update_count as f64 / self.sequence_count);
        self.cumulative_penalty += rate * self.l1 / self.sequence_count;
        model.select_sequence(sequence);
        let cumulative_penalty = self.cumulative_penalty;
        model.apply_gradient(|row| {
            for ((w, applied), g) in row
                .weights
                .iter_mut()
                .zip(&mut self.applied_penalties[row.first_weight..])
                .zip(row.gradient)
            {
                *w = apply_pending_penalty(*w - rate as f32 * g, cumulative_penalty, applied);
            }
        })
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_f64(keys::INITIAL_RATE, &mut self.initial_rate)?;
        visitor.visit_f64(keys::RATE_DECAY, &mut self.decay)?;
        visitor.visit_f64(keys::CUMULATIVE_PENALTY, &mut self.cumulative_penalty)?;
        visitor.visit_slice(keys::APPLIED_PENALTIES, &mut self.applied_penalties)
    }

    fn flush_lazy_updates(&mut self, model: &mut OnlineModel<'_>, _: usize) {
        model.update_all_rows(|row| {
            for (w, applied) in
                row.weights.iter_mut().zip(&mut self.applied_penalties[row.first_weight..])
            {
                *w = apply_pending_penalty(*w, self.cumulative_penalty, applied);
            }
        });
    }
}
