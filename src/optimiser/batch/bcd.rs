//! Block coordinate descent (Sokolovska, Lavergne, Cappé and Yvon, 2010).
//!
//! A block is one row of weights, each with its gradient `g` and curvature `h = sum x² P (1 - P)`.
//! The block's `h + l2` is multiplied by `kappa * max(1, max |g / (h + l2)|)`, which keeps every
//! update below 1, and then `w = soft_threshold(h w - g, l1) / (h + l2)`.
//!
//! The paper recomputes the marginals for each block, which is quadratic in the sequence length.
//! Here the blocks are assigned round-robin to groups, with several groups per attribute of a
//! token, so that blocks of one group rarely occur on the same token. A group is updated at once,
//! after one pass over the corpus. If its blocks interact and overshoot, the update is halved until
//! the objective decreases.
//!
//! Correlated attributes make successive sweeps take small steps in the same direction. Each sweep
//! therefore starts by extrapolating the previous one, as in Nesterov's method.

use std::ops::Range;

use crate::Result;
use crate::backend::cpu::{Batch, Vector};
use crate::backend::soft_threshold;
use crate::backend::{Cpu, InferenceBackend, Penalty, TrainingBackend};
use crate::model::Layout;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, MemoryUsage, Optimiser, Problem};

/// The lower bound on the curvature. Without it, a weight whose label has near-zero probability
/// everywhere would cause unbounded damping of its block.
const MIN_CURVATURE: f32 = 1e-6;

/// The number of groups per attribute of an average token, and the bounds on the group count.
const GROUPS_PER_ATTRIBUTE: usize = 2;
const MIN_GROUP_COUNT: usize = 16;
const MAX_GROUP_COUNT: usize = 128;

/// The curvature changes slowly, so it is recomputed only once per this many groups.
const GROUPS_PER_CURVATURE: usize = 4;

/// An update is discarded after this many halvings.
const MAX_HALVINGS: usize = 6;

/// The relative rounding error of the loss.
const RELATIVE_ROUNDING_ERROR: f64 = 1e-6;

/// Four vectors, the result, and a list of updates that can cover every weight.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_vector_count(10);

pub(crate) struct Bcd<'a> {
    cpu: Cpu,
    batch: Batch<'a>,
    layout: &'a Layout,
    penalty: Penalty,
    kappa: f32,
    group_count: usize,
    weights: Vector,
    /// `gradient` and `loss` are evaluated at `weights`.
    gradient: Vector,
    loss: f64,
    curvature: Vector,
    /// The weights before the last sweep.
    previous_weights: Vec<f32>,
    sweep_count: usize,
    evaluation_count: usize,
}

/// A weight's index, current value and target value.
type WeightUpdate = (usize, f32, f32);

/// Returns the range of weight indices of each block in `group`.
fn iter_blocks(
    layout: &Layout,
    group: usize,
    group_count: usize,
) -> impl Iterator<Item = Range<usize>> {
    let rows = layout
        .get_tables()
        .into_iter()
        .flat_map(|table| (0..table.get_row_count()).map(move |row| (table, row)));
    rows.skip(group).step_by(group_count).map(|(table, row)| table.get_row(row).weight_range)
}

impl<'a> Bcd<'a> {
    pub(crate) fn new(cpu: Cpu, problem: Problem<'a>, options: &Options) -> Result<Self> {
        let Problem { layout, sequences, .. } = problem;
        let mut batch = cpu.prepare_batch(layout, sequences)?;
        let (weights, mut gradient) = (
            problem.allocate_initial_weights(&cpu)?,
            cpu.allocate_vector(layout.get_weight_count())?,
        );
        let attribute_rows = std::iter::once(&sequences.nodes).chain(&sequences.edges);
        let attributes_per_token =
            attribute_rows.map(|rows| rows.ids.len()).sum::<usize>() / sequences.get_token_count();
        Ok(Self {
            cpu,
            loss: cpu.compute_gradient(&mut batch, &weights, &mut gradient)?,
            batch,
            layout,
            penalty: options.get_penalty(),
            kappa: options.kappa.unwrap_or(1.5) as f32,
            group_count: (GROUPS_PER_ATTRIBUTE * attributes_per_token)
                .clamp(MIN_GROUP_COUNT, MAX_GROUP_COUNT),
            previous_weights: weights.to_vec(),
            sweep_count: 0,
            weights,
            gradient,
            curvature: cpu.allocate_vector(layout.get_weight_count())?,
            evaluation_count: 1,
        })
    }

    /// Returns updates that repeat a fraction of the last sweep. With an L1 penalty they are
    /// clipped at zero.
    fn compute_momentum_updates(&mut self) -> Vec<WeightUpdate> {
        let momentum = self.sweep_count as f32 / (self.sweep_count + 3) as f32;
        let make_update = |(index, (&w, previous)): (usize, (&f32, &mut f32))| {
            let target = w + momentum * (w - std::mem::replace(previous, w));
            (index, w, if self.penalty.l1 > 0.0 && target * w <= 0.0 { 0.0 } else { target })
        };
        let updates =
            self.weights.iter().zip(&mut self.previous_weights).enumerate().map(make_update);
        updates.filter(|(_, current, target)| current != target).collect()
    }

    /// Returns the updates for the blocks in `group`.
    fn compute_group_updates(&self, group: usize) -> Vec<WeightUpdate> {
        let (l1, l2) = (self.penalty.l1 as f32, self.penalty.l2 as f32);
        let curvature = |index: usize| self.curvature[index].max(MIN_CURVATURE) + l2;
        let mut updates = Vec::new();
        for block in iter_blocks(self.layout, group, self.group_count) {
            let step_lengths =
                block.clone().map(|index| self.gradient[index].abs() / curvature(index));
            let damping = self.kappa * step_lengths.fold(1.0, f32::max);
            let make_update = |index: usize| {
                let (w, h) = (self.weights[index], damping * curvature(index));
                (index, w, soft_threshold((h - l2) * w - self.gradient[index], l1) / h)
            };
            updates.extend(
                block
                    .map(make_update)
                    .filter(|(_, current, target)| current != target && target.is_finite()),
            );
        }
        updates
    }

    /// Applies `updates`, halving their length until the objective does not increase.
    fn apply_with_backtracking(&mut self, updates: &[WeightUpdate]) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        let penalty = |w: f32| self.penalty.compute_value(f64::from(w.abs()), f64::from(w).powi(2));
        let previous_loss = self.loss;
        for fraction in
            (0..MAX_HALVINGS).map(|halving_count| 0.5f32.powi(halving_count as i32)).chain([0.0])
        {
            let mut penalty_change = 0.0;
            for &(index, current, target) in updates {
                self.weights[index] = fraction * target + (1.0 - fraction) * current;
                penalty_change += penalty(self.weights[index]) - penalty(current);
            }
            self.loss =
                self.cpu.compute_gradient(&mut self.batch, &self.weights, &mut self.gradient)?;
            self.evaluation_count += 1;
            if self.loss - previous_loss + penalty_change <= RELATIVE_ROUNDING_ERROR * previous_loss
            {
                break;
            }
        }
        Ok(())
    }
}

impl Optimiser for Bcd<'_> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        let momentum_updates = self.compute_momentum_updates();
        self.apply_with_backtracking(&momentum_updates)?;
        for group in 0..self.group_count {
            if group % GROUPS_PER_CURVATURE == 0 {
                self.cpu.compute_hessian_diagonal(
                    &mut self.batch,
                    &self.weights,
                    &mut self.curvature,
                )?;
                self.evaluation_count += 1;
            }
            self.apply_with_backtracking(&self.compute_group_updates(group))?;
        }
        self.sweep_count += 1;
        Ok(IterationOutcome::Completed(Iteration::from_weights(
            &self.weights,
            self.loss,
            self.penalty,
            self.evaluation_count,
        )))
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_slice(keys::WEIGHTS, &mut self.weights)?;
        visitor.visit_slice(keys::GRADIENT, &mut self.gradient)?;
        visitor.visit_slice(keys::PREVIOUS_WEIGHTS, &mut self.previous_weights)?;
        visitor.visit_count(keys::SWEEP_COUNT, &mut self.sweep_count)?;
        visitor.visit_f64(keys::LOSS, &mut self.loss)?;
        visitor.visit_count(keys::EVALUATION_COUNT, &mut self.evaluation_count)
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        Ok(self.weights.to_vec())
    }
}
