//! Resilient propagation (Riedmiller and Braun, 1993): full-batch updates with a step size per
//! weight.
//!
//! A step size grows while its weight's gradient `v` keeps its sign, and shrinks when the sign
//! changes. RPROP+ then also reverts the last update and resets the stored `v` to 0; RPROP− does
//! neither. With an L1 penalty, `v` is the OWL-QN pseudo-gradient, and an update that would cross
//! zero is clipped to zero.

use rayon::prelude::*;

use crate::backend::cpu::Vector;
use crate::backend::soft_threshold;
use crate::backend::{
    Cpu, DistributedBackend, InferenceBackend, Penalty, TrainingBackend, TrainingBatch,
};
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, MemoryUsage, Optimiser, Problem};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// The state of one weight. Checkpoints store this layout.
#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct WeightState {
    step: f32,
    /// The value of `v` in the last update.
    previous_v: f32,
    /// The weight before the last update.
    previous_weight: f32,
}

/// Three vectors, the three floats of a `WeightState`, and the result.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_vector_count(7);

pub(crate) struct Rprop<'a> {
    cpu: DistributedBackend<Cpu>,
    batch: TrainingBatch<'a, Cpu>,
    penalty: Penalty,
    min_step: f32,
    max_step: f32,
    decrease_factor: f32,
    increase_factor: f32,
    backtrack: bool,
    weights: Vector,
    gradient: Vector,
    weight_states: Vec<WeightState>,
    /// The objective can increase, so the best point is stored separately.
    best_weights: Vec<f32>,
    best_objective: f64,
    evaluation_count: usize,
}

impl<'a> Rprop<'a> {
    pub(crate) fn new(
        cpu: DistributedBackend<Cpu>,
        problem: Problem<'a>,
        options: &Options,
    ) -> Result<Self> {
        let (min_step, max_step) =
            (options.step_min.unwrap_or(1e-8) as f32, options.step_max.unwrap_or(50.0) as f32);
        if min_step > max_step {
            return Err(Error::setting(
                Parameter::StepMin,
                message![
                    "must not exceed ",
                    Parameter::StepMax,
                    format!(" ({max_step}), but is {min_step}")
                ],
            ));
        }
        let mut batch = cpu.prepare_batch(problem.layout, problem.sequences)?;
        let (weights, mut gradient) = (
            problem.allocate_initial_weights(&cpu)?,
            cpu.allocate_vector(problem.layout.get_weight_count())?,
        );
        let loss = cpu.compute_gradient(&mut batch, &weights, &mut gradient)?;
        Ok(Self {
            cpu,
            batch,
            penalty: options.get_penalty(),
            min_step,
            max_step,
            decrease_factor: options.step_decrease.unwrap_or(0.5) as f32,
            increase_factor: options.step_increase.unwrap_or(1.2) as f32,
            backtrack: options.backtrack.unwrap_or(true),
            weight_states: vec![
                WeightState {
                    step: 0.1f32.clamp(min_step, max_step),
                    previous_v: 0.0,
                    previous_weight: 0.0
                };
                weights.len()
            ],
            best_weights: weights.to_vec(),
            best_objective: Iteration::from_weights(&weights, loss, options.get_penalty(), 1)
                .objective,
            weights,
            gradient,
            evaluation_count: 1,
        })
    }
}

impl Optimiser for Rprop<'_> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        let (l1, l2) = (self.penalty.l1 as f32, self.penalty.l2 as f32);
        let Self { min_step, max_step, decrease_factor, increase_factor, backtrack, .. } = *self;
        (&mut self.weights[..], &self.gradient[..], &mut self.weight_states)
            .into_par_iter()
            .with_min_len(1 << 14)
            .for_each(|(w, &g, weight_state)| {
                let v =
                    if *w == 0.0 { soft_threshold(g, l1) } else { g + l2 * *w + l1.copysign(*w) };
                let (has_both_signs, sign_changed) = (
                    v != 0.0 && weight_state.previous_v != 0.0,
                    (v > 0.0) != (weight_state.previous_v > 0.0),
                );
                if has_both_signs {
                    weight_state.step = (weight_state.step
                        * if sign_changed { decrease_factor } else { increase_factor })
                    .clamp(min_step, max_step);
                }
                if has_both_signs && sign_changed && backtrack {
                    (*w, weight_state.previous_v) = (weight_state.previous_weight, 0.0);
                    return;
                }
                (weight_state.previous_weight, weight_state.previous_v) = (*w, v);
                let updated = if v == 0.0 { *w } else { *w - weight_state.step.copysign(v) };
                *w = if l1 > 0.0 && updated * *w < 0.0 { 0.0 } else { updated };
            });
        let loss = self.cpu.compute_gradient(&mut self.batch, &self.weights, &mut self.gradient)?;
        self.evaluation_count += 1;
        let metrics =
            Iteration::from_weights(&self.weights, loss, self.penalty, self.evaluation_count);
        if metrics.objective < self.best_objective {
            self.best_objective = metrics.objective;
            self.best_weights.copy_from_slice(&self.weights);
        }
        Ok(IterationOutcome::Completed(metrics))
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        Ok(self.best_weights.clone())
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_slice(keys::WEIGHTS, &mut self.weights)?;
        visitor.visit_slice(keys::GRADIENT, &mut self.gradient)?;
        visitor.visit_slice(keys::WEIGHT_STATES, &mut self.weight_states)?;
        visitor.visit_slice(keys::BEST_WEIGHTS, &mut self.best_weights)?;
        visitor.visit_f64(keys::BEST_OBJECTIVE, &mut self.best_objective)?;
        visitor.visit_count(keys::EVALUATION_COUNT, &mut self.evaluation_count)
    }

    fn get_objective(&self) -> Option<f64> {
        Some(self.best_objective)
    }
}
