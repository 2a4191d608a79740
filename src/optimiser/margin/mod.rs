//! The epoch loop of the margin trainers: decode each sequence, and update the weights on an error.
//!
//! These algorithms do not optimise a likelihood, so their models' probabilities are uncalibrated.
//!
//! An update is proportional to the attribute values, so a value of 1e6 would dominate all others.
//! Attributes with very large or very small values are therefore normalised during training.

pub(super) mod arow;
pub(super) mod mira;
pub(super) mod passive_aggressive;
pub(super) mod perceptron;

use super::core::options::Options;
use super::core::preconditioner::ScaleStatistics;
use super::core::state_visitor::{StateVisitor, keys};
use super::core::{Iteration, IterationOutcome, Optimiser, Problem, Reason};
use crate::backend::cpu::OnlineModel;
use crate::backend::{Cpu, Penalty};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// When values are normalised, each element of Δ is clipped to this magnitude per token.
const MAX_NORMALISED_VALUE: f32 = 10.0;

/// A sequence whose best path differs from its gold labels.
#[derive(Debug)]
pub(super) struct Misprediction<'a> {
    pub(crate) sequence: usize,
    /// The sequence weight.
    pub(crate) weight: f64,
    pub(crate) token_count: usize,
    /// D: the number of incorrect labels.
    pub(super) error_count: f64,
    /// M: the score of the best path minus the score of the gold path.
    pub(crate) margin: f64,
    /// Δ: the features of the gold path minus those of the best path, as (weight index, value)
    /// pairs.
    pub(super) difference: &'a mut [(usize, f32)],
    /// `|Δ|²`, which is 0 if no weight distinguishes the two paths.
    pub(super) squared_norm: f64,
}

/// A rule that updates the weights from a misprediction.
pub(super) trait MarginRule {
    /// Returns the loss and a step size. The caller adds the step size times
    /// `misprediction.difference` to the weights; the rule may rescale that difference first.
    fn compute_update(&mut self, misprediction: &mut Misprediction<'_>) -> (f64, f64);

    /// Saves or restores the rule's state.
    fn visit_state(&mut self, _: &mut StateVisitor<'_, '_>) -> Result<()> {
        Ok(())
    }

    /// Returns whether to decode `sequence` in this epoch. Called once per sequence and epoch.
    fn should_decode(&mut self, _sequence: usize) -> bool {
        true
    }

    /// Returns whether to stop after an epoch with the loss `mean_loss`. Called once per epoch.
    fn check_convergence(&mut self, mean_loss: f64, tolerance: f64) -> bool {
        mean_loss <= tolerance
    }
}

pub(super) struct MarginOptimiser<'a, R> {
    model: OnlineModel<'a>,
    problem: Problem<'a>,
    rule: R,
    seed: u64,
    tolerance: f64,
    /// With averaging: for each weight, the sum of its updates, each multiplied by its step number.
    /// The mean of the iterates is `w - weighted_update_sums / step_count`.
    weighted_update_sums: Option<Vec<f64>>,
    /// For each weight, the factor that normalises its attribute's values; `None` on well-scaled
    /// data.
    value_scales: Option<Vec<f32>>,
    epoch_count: usize,
    converged: bool,
}

impl<'a, R> MarginOptimiser<'a, R> {
    pub(crate) fn new(
        cpu: Cpu,
        problem: Problem<'a>,
        options: &Options,
        statistics: &ScaleStatistics,
        averaging: bool,
        rule: R,
    ) -> Result<Self> {
        if (0..problem.sequences.len())
            .any(|sequence| problem.sequences.get_gold_labels(sequence).is_none())
        {
            let message = message![
                Parameter::Algorithm.with_value(options.algorithm),
                " requires exactly one label on every token"
            ];
            return Err(Error::setting(Parameter::PartialLabels, message));
        }
        Ok(Self {
            model: OnlineModel::new(
                cpu,
                problem.layout,
                problem.sequences,
                problem.initial_weights,
            )?,
            problem,
            rule,
            seed: options.seed,
            tolerance: options.get_tolerance(),
            weighted_update_sums: averaging.then(|| vec![0.0; problem.layout.get_weight_count()]),
            value_scales: statistics.compute_margin_scales(&problem),
            epoch_count: 0,
            converged: false,
        })
    }
}

impl<R: MarginRule> Optimiser for MarginOptimiser<'_, R> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        if self.converged {
            return Ok(IterationOutcome::Terminated(Reason::Converged));
        }
        let (sequences, order) =
            (self.problem.sequences, self.problem.shuffle_sequences(self.seed, self.epoch_count));
        let (mut total_loss, mut difference) = (0.0, Vec::new());
        for (sequence, step_number) in
            order.map(|sequence| sequence as usize).zip(self.epoch_count * sequences.len() + 1..)
        {
            let error_count = if self.rule.should_decode(sequence) {
                self.model.compute_feature_difference(sequence, &mut difference)
            } else {
                0
            };
            if error_count == 0 {
                continue;
            }
            let weights = self.model.get_weights();
            let terms = difference
                .iter()
                .map(|&(index, value)| f64::from(weights[index]) * f64::from(value));
            let (mut margin, token_count) =
                (-terms.sum::<f64>(), sequences.get_token_range(sequence).len());
            if let Some(value_scales) = &self.value_scales {
                let limit = MAX_NORMALISED_VALUE * token_count as f32;
                margin = 0.0;
                for (index, value) in &mut difference {
                    *value = (*value * value_scales[*index]).clamp(-limit, limit);
                    margin -= f64::from(weights[*index]) * f64::from(*value)
                        / f64::from(value_scales[*index]);
                }
                margin = margin.max(0.0);
            }
            let (loss, step) = self.rule.compute_update(&mut Misprediction {
                sequence,
                weight: f64::from(sequences.get_weight(sequence)),
                token_count,
                error_count: error_count as f64,
                margin,
                squared_norm: difference.iter().map(|&(_, value)| f64::from(value).powi(2)).sum(),
                difference: &mut difference,
            });
            total_loss += loss;
            if let Some(value_scales) = &self.value_scales {
                difference.iter_mut().for_each(|(index, value)| *value *= value_scales[*index]);
            }
            self.model.add_sparse_update(step as f32, &difference);
            if let Some(weighted_update_sums) = &mut self.weighted_update_sums {
                difference.iter().for_each(|&(index, value)| {
                    weighted_update_sums[index] += step_number as f64 * step * f64::from(value)
                });
            }
        }
        self.epoch_count += 1;
        self.converged =
            self.rule.check_convergence(total_loss / sequences.len() as f64, self.tolerance);
        Ok(IterationOutcome::CompletedUnchecked(Iteration::from_weights(
            self.model.get_weights(),
            total_loss,
            Penalty::default(),
            self.epoch_count,
        )))
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        self.model.modify_weights(|weights| visitor.visit_slice(keys::WEIGHTS, weights))?;
        visitor.visit_slice(
            keys::WEIGHTED_UPDATE_SUMS,
            self.weighted_update_sums.as_deref_mut().unwrap_or_default(),
        )?;
        visitor.visit_epoch_count(&mut self.epoch_count)?;
        visitor.visit_bool(keys::MARGIN_CONVERGED, &mut self.converged)?;
        self.rule.visit_state(visitor)
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        let weights = self.model.get_weights();
        let Some(weighted_update_sums) = &self.weighted_update_sums else {
            return Ok(weights.to_vec());
        };
        let step_count = (self.epoch_count * self.problem.sequences.len() + 1) as f64;
        Ok(weights
            .iter()
            .zip(weighted_update_sums)
            .map(|(&w, sum)| (f64::from(w) - sum / step_count) as f32)
            .collect())
    }
}
