//! The epoch loop of the CPU-only stochastic algorithms. Each algorithm implements [`UpdateRule`].

use super::calibration::calibrate_learning_rate;
use super::sgd::{DEFAULT_CALIBRATION_SAMPLES, Schedule};
use crate::Result;
use crate::backend::cpu::OnlineModel;
use crate::backend::{Cpu, InferenceBackend, Penalty};
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, Optimiser, Problem};

/// A rule that updates the weights from the gradient of one sequence.
pub(super) trait UpdateRule {
    /// Updates `model` from `sequence`, and returns its loss before the update. `update_count` is
    /// the number of sequences processed so far.
    fn update_weights(
        &mut self,
        model: &mut OnlineModel<'_>,
        sequence: usize,
        update_count: usize,
    ) -> f64;

    /// Applies all deferred updates, after `update_count` sequences have been processed.
    fn flush_lazy_updates(&mut self, model: &mut OnlineModel<'_>, update_count: usize);

    /// Saves or restores the rule's state. Called after [`Self::flush_lazy_updates`].
    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()>;

    /// Returns a copy of the resulting weights. Called after [`Self::flush_lazy_updates`].
    fn copy_weights(&self, model: &OnlineModel<'_>) -> Vec<f32> {
        model.get_weights().to_vec()
    }
}

/// Returns `options.eta` if it is set, otherwise the learning rate calibrated for plain SGD.
pub(super) fn choose_initial_rate(
    cpu: Cpu,
    problem: &Problem<'_>,
    options: &Options,
) -> Result<f64> {
    let lambda = options.get_penalty().l2 / problem.sequences.len() as f64;
    calibrate_learning_rate(
        &cpu,
        &mut cpu.prepare_batch(problem.layout, problem.sequences)?,
        problem,
        options,
        DEFAULT_CALIBRATION_SAMPLES,
        Schedule { lambda, batch_size: 1 },
    )
}

pub(crate) struct OnlineOptimiser<'a, R> {
    model: OnlineModel<'a>,
    problem: Problem<'a>,
    rule: R,
    penalty: Penalty,
    seed: u64,
    epoch_count: usize,
}

impl<'a, R> OnlineOptimiser<'a, R> {
    pub(crate) fn new(cpu: Cpu, problem: Problem<'a>, options: &Options, rule: R) -> Result<Self> {
        let model =
            OnlineModel::new(cpu, problem.layout, problem.sequences, problem.initial_weights)?;
        Ok(Self {
            model,
            problem,
            rule,
            penalty: options.get_penalty(),
            seed: options.seed,
            epoch_count: 0,
        })
    }
}

impl<R: UpdateRule> Optimiser for OnlineOptimiser<'_, R> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        let sequence_count = self.problem.sequences.len();
        let order = self
            .problem
            .shuffle_sequences(self.seed, self.epoch_count)
            .zip(self.epoch_count * sequence_count..);
        let loss = order
            .map(|(sequence, update_count)| {
                self.rule.update_weights(&mut self.model, sequence as usize, update_count)
            })
            .sum();
        self.epoch_count += 1;
        self.rule.flush_lazy_updates(&mut self.model, self.epoch_count * sequence_count);
        Ok(IterationOutcome::Completed(Iteration::from_weights(
            self.model.get_weights(),
            loss,
            self.penalty,
            self.epoch_count,
        )))
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        self.model.modify_weights(|weights| visitor.visit_slice(keys::WEIGHTS, weights))?;
        visitor.visit_epoch_count(&mut self.epoch_count)?;
        self.rule.visit_state(visitor)
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        Ok(self.rule.copy_weights(&self.model))
    }
}
