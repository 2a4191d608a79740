//! A block-diagonal preconditioner for the weights with the most curvature.
//!
//! A diagonal scale cannot detect that attributes repeat each other, are offset from zero, or
//! differ only slightly. Each block is an estimate `H` of the Hessian on a few hundred weights, and
//! L-BFGS starts from `(H + l2 + damping)⁻¹` there. The blocks' part of the point and of the
//! history stays on the host in f64, while the backend handles all other weights. Without damping,
//! the blocks also predict the decrease that remains, which verifies convergence.

mod block;
mod cholesky;
mod hessian;
mod sample;

use rayon::prelude::*;

use self::block::Block;
pub(super) use self::block::DirectionCoefficients;
use self::cholesky::get_row_offset;
pub(super) use self::hessian::has_joint_block;
use self::hessian::{BlockHessian, choose_block_shape, estimate_blocks};
use self::sample::{Sample, count_labels, estimate_sample_bytes};
use crate::backend::{PairProducts, Penalty, TrainingBackend};
use crate::optimiser::core::Problem;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::{Communicator, Result};

/// Estimates the host memory of the blocks and their factors, or of the blocks and their sample.
pub(crate) fn estimate_block_bytes(problem: &Problem<'_>) -> usize {
    let (len, block_count) = choose_block_shape(problem);
    let cell_bytes = size_of::<f64>() * block_count * get_row_offset(len);
    cell_bytes + cell_bytes.max(estimate_sample_bytes(problem) as usize)
}

/// The decrease of the objective that the blocks predict.
#[derive(Debug)]
pub(super) struct PredictedDecrease {
    pub(super) total: f64,
    /// For each label, the decrease due to its weights and its weighted token count.
    pub(super) by_label: Vec<(f64, f64)>,
}

#[derive(Debug, Default)]
pub(super) struct Blocks {
    blocks: Vec<Block>,
    /// The weight indices of all blocks, ascending.
    indices: Vec<usize>,
    /// The weighted token count of each label. It is empty after a checkpoint is restored.
    label_counts: Vec<f64>,
    /// Whether one block has the curvature of every weight and every sampled token.
    pub(super) is_complete: bool,
}

/// Replaces `values` with those of the root rank.
fn broadcast_vec<T: bytemuck::Pod>(communicator: Communicator, values: &mut Vec<T>) {
    values.resize(communicator.broadcast_from_root(values.len()), T::zeroed());
    communicator.broadcast_slice(0, values);
}

impl Blocks {
    /// Estimates the blocks at `weights`. `batch` holds the sequences of `problem`, and
    /// `sample_index` selects the random sample. With several ranks, all use the root's estimate.
    /// The tokens that have an outlier by `outlier_statistics` are ignored.
    pub(super) fn estimate<B: TrainingBackend>(
        backend: &B,
        batch: &mut B::Batch<'_>,
        problem: &Problem<'_>,
        weights: &B::Vector,
        sample_index: usize,
        outlier_statistics: Option<&ScaleStatistics>,
    ) -> Result<Self> {
        let (communicator, mut label_counts) = (backend.get_communicator(), count_labels(problem));
        let (mut hessians, mut has_outliers) = (Vec::new(), false);
        if communicator.get_rank() == 0 {
            let mut sample =
                Sample::draw(backend, batch, problem, weights, &label_counts, sample_index)?;
            if let Some(statistics) = outlier_statistics {
                has_outliers = sample.remove_outliers(statistics, problem.layout.get_label_count());
            }
            hessians = estimate_blocks(problem, &sample);
        }
        hessians.resize(communicator.broadcast_from_root(hessians.len()), BlockHessian::default());
        for BlockHessian { indices, labels, units, cells } in &mut hessians {
            [indices, labels].into_iter().for_each(|values| broadcast_vec(communicator, values));
            [units, cells].into_iter().for_each(|values| broadcast_vec(communicator, values));
        }
        label_counts.iter_mut().for_each(|count| *count = communicator.all_reduce_sum(*count));
        let is_complete = !communicator.all_reduce_any(has_outliers) && has_joint_block(problem);
        Ok(Self { label_counts, is_complete, ..Self::from_hessians(hessians) })
    }

    fn from_hessians(hessians: Vec<BlockHessian>) -> Self {
        let mut indices = Vec::from_iter(hessians.iter().flat_map(|it| it.indices.iter().copied()));
        indices.sort_unstable();
        let make_block = |hessian: BlockHessian| {
            let find_position = |index: &usize| indices.partition_point(|other| other < index);
            let positions = hessian.indices.iter().map(find_position).collect();
            Block::new(hessian, positions)
        };
        let blocks = hessians.into_iter().map(make_block).collect();
        Self { blocks, indices, ..Self::default() }
    }

    pub(super) fn get_indices(&self) -> &[usize] {
        &self.indices
    }

    /// Moves to the point that has `values`, which are `(w, g)` for each of [`Self::get_indices`].
    pub(super) fn set_point(&mut self, values: &[[f64; 2]]) {
        self.blocks.iter_mut().for_each(|block| block.point = block.select_point(values));
    }

    /// Returns `s·y`, and `s·v` at the point with `values`, for the pair that leads there.
    pub(super) fn measure_step(&self, values: &[[f64; 2]], penalty: Penalty) -> [f64; 2] {
        let terms = self.blocks.iter().map(|it| it.measure_step(&it.select_point(values), penalty));
        terms.fold([0.0; 2], |sums, terms| [sums[0] + terms[0], sums[1] + terms[1]])
    }

    /// Like [`Self::set_point`], and stores the pair that leads there in `slot`.
    pub(super) fn accept_step(&mut self, values: &[[f64; 2]], slot: usize, penalty: Penalty) {
        for block in &mut self.blocks {
            let next = block.select_point(values);
            block.pairs.resize(block.pairs.len().max(slot + 1), Default::default());
            block.pairs[slot] = block.make_pair(&next, penalty);
            block.point = next;
        }
    }

    /// Returns each block's terms of the Gram matrix of the pairs in `slots`, column by column.
    /// `damping` must be the same in every call.
    pub(super) fn compute_products(
        &mut self,
        slots: &[usize],
        penalty: Penalty,
        damping: f64,
    ) -> Vec<Vec<PairProducts>> {
        let blocks = self.blocks.par_iter_mut();
        blocks.map(|block| block.compute_products(slots, penalty, damping)).collect()
    }

    /// Returns the search direction at each of [`Self::get_indices`]. [`Self::compute_products`]
    /// must have run for `slots`.
    pub(super) fn compute_direction(
        &self,
        slots: &[usize],
        coefficients: &DirectionCoefficients,
        penalty: Penalty,
    ) -> Vec<f64> {
        let blocks = self.blocks.par_iter();
        let parts: Vec<_> =
            blocks.map(|it| it.compute_direction(slots, coefficients, penalty)).collect();
        let mut direction = vec![0.0; self.indices.len()];
        parts.into_iter().flatten().for_each(|(position, value)| direction[position] = value);
        direction
    }

    /// Predicts the decrease from minimising the objective over each block.
    pub(super) fn predict_decrease(&self, penalty: Penalty) -> PredictedDecrease {
        let decreases: Vec<_> =
            self.blocks.par_iter().map(|it| it.minimise_model(penalty)).collect();
        let mut by_label = Vec::from_iter(self.label_counts.iter().map(|&count| (0.0, count)));
        for (block, decreases) in self.blocks.iter().zip(decreases) {
            let terms = block.hessian.labels.iter().zip(decreases);
            terms.for_each(|(&label, decrease)| by_label[label].0 += decrease);
        }
        PredictedDecrease { total: by_label.iter().map(|label| label.0).sum(), by_label }
    }

    /// Saves or restores the blocks and their pairs in `slots`. After restoring, the caller must
    /// call [`Self::set_point`].
    pub(super) fn visit_state(
        &mut self,
        problem: &Problem<'_>,
        slots: &[usize],
        visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        let mut lengths = Vec::from_iter(self.blocks.iter().map(|block| block.positions.len()));
        visitor.visit_vec(keys::BLOCK_LENGTHS, &mut lengths)?;
        let (max_len, max_count) = choose_block_shape(problem);
        let is_valid = lengths.len() <= max_count && lengths.iter().all(|&len| len <= max_len);
        visitor.validate_restored(is_valid, keys::BLOCK_LENGTHS)?;

        let mut indices =
            Vec::from_iter(self.blocks.iter().flat_map(|it| it.hessian.indices.clone()));
        indices.resize(lengths.iter().sum(), 0);
        visitor.visit_slice(keys::BLOCK_INDICES, &mut indices)?;
        if visitor.is_restoring() {
            let mut remaining = &indices[..];
            let make_hessian = |&len: &usize| BlockHessian {
                indices: remaining.split_off(..len).unwrap_or_default().to_vec(),
                labels: vec![0; len],
                units: vec![0.0; len],
                cells: vec![0.0; get_row_offset(len)],
            };
            *self = Self::from_hessians(lengths.iter().map(make_hessian).collect());
            let is_valid = self.indices.is_sorted_by(|a, b| a < b)
                && self.indices.last().is_none_or(|&last| last < problem.layout.get_weight_count());
            visitor.validate_restored(is_valid, keys::BLOCK_INDICES)?;
        }

        // One array for all blocks keeps the header of the file small.
        let mut parts = Vec::new();
        for Block { hessian, positions, pairs, .. } in &mut self.blocks {
            let slot_count = slots.iter().map(|slot| slot + 1).fold(pairs.len(), usize::max);
            pairs.resize(slot_count, Default::default());
            parts.extend([&mut hessian.units, &mut hessian.cells]);
            for (_, pair) in pairs.iter_mut().enumerate().filter(|(slot, _)| slots.contains(slot)) {
                pair.s.resize(positions.len(), 0.0);
                pair.y.resize(positions.len(), 0.0);
                parts.extend([&mut pair.s, &mut pair.y]);
            }
        }
        let mut values = Vec::from_iter(parts.iter().flat_map(|part| part.iter().copied()));
        visitor.visit_slice(keys::BLOCK_VALUES, &mut values)?;
        parts.into_iter().flatten().zip(values).for_each(|(element, value)| *element = value);
        Ok(())
    }
}
