//! Averaged SGD (Polyak and Juditsky, 1992), with the schedule of Xu (2011) and Bottou.
//!
//! The learning rate is `eta0 (1 + lambda eta0 k)^-0.75`, and the result is the mean of the
//! iterates from the second epoch on. Weight decay is lazy: the weights are `scale * stored`, and
//! the sum of the iterates is `offset + scale_sum * stored`. Adding `delta` to `stored` subtracts
//! `scale_sum * delta` from `offset`, so an update touches only the rows of its sequence.

use super::online::{UpdateRule, choose_initial_rate};
use super::sgd::Schedule;
use crate::Result;
use crate::backend::Cpu;
use crate::backend::cpu::OnlineModel;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{MemoryUsage, Problem};

/// When `scale` is below this, it is folded into the stored weights to avoid losing f32 precision.
const MIN_SCALE: f64 = 1e-2;

/// The f64 `offset`, and the average that it gives.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_online_vector_count(3);

pub(crate) struct Asgd {
    initial_rate: f64,
    lambda: f64,
    /// The number of sequences processed before averaging starts.
    averaging_start: usize,
    scale: f64,
    scale_sum: f64,
    offset: Vec<f64>,
    averaged_count: usize,
}

impl Asgd {
    pub(crate) fn new(cpu: Cpu, problem: &Problem<'_>, options: &Options) -> Result<Self> {
        let sequence_count = problem.sequences.len();
        let lambda = options.get_penalty().l2 / sequence_count as f64;
        Schedule::validate_rate(options, lambda)?;
        let initial_rate = choose_initial_rate(cpu, problem, options)?;
        Ok(Self {
            initial_rate,
            lambda,
            averaging_start: sequence_count,
            scale: 1.0,
            scale_sum: 0.0,
            offset: vec![0.0; problem.layout.get_weight_count()],
            averaged_count: 0,
        })
    }
}

impl UpdateRule for Asgd {
    fn update_weights(
        &mut self,
        model: &mut OnlineModel<'_>,
        sequence: usize,
        update_count: usize,
    ) -> f64 {
        let rate = self.initial_rate
            * (1.0 + self.lambda * self.initial_rate * update_count as f64).powf(-0.75);
        self.scale *= 1.0 - rate * self.lambda;
        let step = (-rate / self.scale) as f32;
        model.select_sequence(sequence);
        let loss = model.apply_gradient(|row| {
            for ((w, offset), g) in
                row.weights.iter_mut().zip(&mut self.offset[row.first_weight..]).zip(row.gradient)
            {
                *w += step * g;
                *offset -= self.scale_sum * f64::from(step * g);
            }
        });
        model.set_scale(self.scale as f32);
        if update_count >= self.averaging_start {
            self.scale_sum += self.scale;
            self.averaged_count += 1;
        }
        if self.scale < MIN_SCALE {
            self.flush_lazy_updates(model, update_count);
        }
        loss
    }

    fn flush_lazy_updates(&mut self, model: &mut OnlineModel<'_>, _: usize) {
        model.update_all_rows(|row| {
            for (w, offset) in row.weights.iter_mut().zip(&mut self.offset[row.first_weight..]) {
                *offset += self.scale_sum * f64::from(*w);
                *w *= self.scale as f32;
            }
        });
        (self.scale, self.scale_sum) = (1.0, 0.0);
        model.set_scale(1.0);
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_f64(keys::INITIAL_RATE, &mut self.initial_rate)?;
        visitor.visit_slice(keys::ITERATE_SUM_OFFSETS, &mut self.offset)?;
        visitor.visit_count(keys::AVERAGED_ITERATE_COUNT, &mut self.averaged_count)
    }

    fn copy_weights(&self, model: &OnlineModel<'_>) -> Vec<f32> {
        match self.averaged_count {
            0 => model.get_weights().to_vec(),
            count => self.offset.iter().map(|sum| (sum / count as f64) as f32).collect(),
        }
    }
}
