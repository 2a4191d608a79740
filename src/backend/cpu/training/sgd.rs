//! One epoch of mini-batch SGD with lazy decay.
//!
//! The effective weights are `scale` times the stored weights, so that decay and projection change
//! only `scale`, and an update touches only the attributes of its mini-batch. The hot weights stay
//! in the padded buffer for the whole epoch, and a mask limits updates to the cells that have a
//! weight. A large mini-batch is split, independently of the thread count, into chunks whose
//! residuals are computed in parallel.

use rayon::prelude::*;

use super::batch::{Batch, partition_by_tokens};
use super::residuals::Residuals;
use crate::backend::SgdEpoch;
use crate::backend::cpu::lattice::forward_backward::Moment;
use crate::backend::cpu::scoring::cold_attributes::ColdRows;
use crate::backend::cpu::scoring::hot_attributes::{update_head_weights, update_hot_weights};
use crate::backend::cpu::scoring::padded_weights::AttributeKind;
use crate::backend::cpu::scoring::scores::{PreparedWeights, ScoringContext, iter_token_runs};
use crate::backend::cpu::simd::buffer::CACHE_LINE_FLOATS;
use crate::backend::cpu::simd::vectors::CHUNK_LEN;
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::memory::prefetch;

/// The minimum number of tokens in a chunk of a mini-batch. Less work does not amortise waking a
/// thread.
const MIN_CHUNK_TOKENS: usize = 192;

/// When `scale` falls below this, it is multiplied into the stored weights, before they grow enough
/// to lose f32 precision.
const MIN_SCALE: f64 = 1e-4;

/// Returns the squared norm of `weights`, or 0 if `epoch` has no projection.
fn compute_squared_norm(weights: &[f32], epoch: &SgdEpoch<'_>) -> f64 {
    epoch.radius.map_or(0.0, |_| {
        let sum_squares = |chunk: &[f32]| chunk.iter().map(|&w| f64::from(w * w)).sum::<f64>();
        weights.par_chunks(CHUNK_LEN).map(sum_squares).collect::<Vec<_>>().iter().sum()
    })
}

impl Batch<'_> {
    pub(crate) fn run_sgd_epoch(&mut self, weights: &mut [f32], epoch: &SgdEpoch<'_>) -> f64 {
        if let Some(mask) = self.sharded_sgd_mask.take() {
            let loss = self.run_sharded_sgd_epoch(&mask, weights, epoch);
            self.sharded_sgd_mask = Some(mask);
            return loss;
        }
        let Self { layout, sequences, prepared, chunk_residuals, weight_mask, .. } = self;
        let mask = weight_mask.get_or_insert_with(|| prepared.padded_layout.build_weight_mask());
        SgdWorker { layout, sequences, mask, prepared, chunk_residuals }.run_epoch(weights, epoch)
    }
}

/// The inputs and the scratch buffers of one series of updates.
pub(super) struct SgdWorker<'a> {
    pub(super) layout: &'a Layout,
    pub(super) sequences: &'a Sequences,
    /// The multiplier of the step at each padded index, which is 0 where there is no weight.
    pub(super) mask: &'a [f32],
    pub(super) prepared: &'a mut PreparedWeights,
    /// The residuals of each chunk of a mini-batch.
    pub(super) chunk_residuals: &'a mut Vec<Residuals>,
}

impl SgdWorker<'_> {
    pub(super) fn run_epoch(&mut self, weights: &mut [f32], epoch: &SgdEpoch<'_>) -> f64 {
        self.prepared.load_weights(weights);
        let (mut loss, mut scale, mut squared_norm) =
            (0.0, 1.0, compute_squared_norm(weights, epoch));
        let mut upcoming = epoch.order.iter().skip(epoch.batch_size);
        for (sequence_indices, step) in epoch.order.chunks(epoch.batch_size).zip(epoch.steps) {
            upcoming
                .by_ref()
                .take(sequence_indices.len())
                .for_each(|&sequence_index| self.prefetch_sequence(sequence_index as usize));
            let chunk_count = self.compute_chunk_residuals(weights, sequence_indices);
            scale *= step.decay;
            let factor = (-step.learning_rate / scale) as f32;
            for chunk_index in 0..chunk_count {
                loss += self.chunk_residuals[chunk_index].loss;
                squared_norm += self.apply_chunk_gradient(chunk_index, factor, epoch, weights);
            }
            if let Some(radius) = epoch.radius {
                scale = scale.min(radius / squared_norm.sqrt());
            }
            if scale < MIN_SCALE {
                self.apply_scale(scale, weights);
                self.prepared.load_weights(weights);
                (scale, squared_norm) = (1.0, compute_squared_norm(weights, epoch));
            }
            self.prepared.refresh_transitions(scale as f32);
        }
        self.apply_scale(scale, weights);
        loss
    }

    /// Prefetches the start of a sequence. After shuffling, consecutive sequences are far apart in
    /// memory.
    fn prefetch_sequence(&self, sequence_index: usize) {
        let Sequences { nodes, labels, .. } = self.sequences;
        let tokens = self.sequences.get_token_range(sequence_index);
        let (start, end) = (nodes.starts[tokens.start] as usize, nodes.starts[tokens.end] as usize);
        (start..end)
            .step_by(CACHE_LINE_FLOATS)
            .take(32)
            .for_each(|offset| prefetch(&nodes.ids, offset));
        prefetch(labels, tokens.start);
        prefetch(&nodes.starts, tokens.start + 8);
    }

    /// Computes the residuals of `sequence_indices` into the leading entries of `chunk_residuals`,
    /// and returns the number of entries used.
    fn compute_chunk_residuals(&mut self, weights: &[f32], sequence_indices: &[u32]) -> usize {
        let context = ScoringContext {
            layout: self.layout,
            prepared: self.prepared,
            weights,
            sequences: self.sequences,
        };
        let chunks = partition_by_tokens(sequence_indices.len(), MIN_CHUNK_TOKENS, |index| {
            context.sequences.get_token_range(sequence_indices[index] as usize).len()
        });
        let len = self.chunk_residuals.len().max(chunks.len());
        self.chunk_residuals.resize_with(len, Residuals::default);
        let compute_chunk = |(residuals, chunk): (&mut Residuals, &std::ops::Range<usize>)| {
            residuals.compute_residuals(
                context,
                sequence_indices[chunk.clone()]
                    .iter()
                    .map(|&sequence_index| sequence_index as usize),
                Moment::Mean,
            );
        };
        if chunks.len() > 1 {
            self.chunk_residuals.par_iter_mut().zip(&chunks).for_each(compute_chunk);
        } else {
            self.chunk_residuals.iter_mut().zip(&chunks).for_each(compute_chunk);
        }
        chunks.len()
    }

    /// Adds `factor` times the gradient of chunk `chunk_index` to the weights. Returns the change
    /// in their squared norm, which is incomplete if `epoch` has no projection.
    fn apply_chunk_gradient(
        &mut self,
        chunk_index: usize,
        factor: f32,
        epoch: &SgdEpoch<'_>,
        weights: &mut [f32],
    ) -> f64 {
        let mask = self.mask;
        let (padded_layout, padded_weights) =
            (&self.prepared.padded_layout, &mut *self.prepared.padded_weights);
        let (shape, residuals) = (padded_layout.shape, &self.chunk_residuals[chunk_index]);
        let offsets = self.prepared.transitions.get_vector_offsets();
        let mut squared_norm_change =
            update_head_weights(shape, offsets, &residuals.head, factor, mask, padded_weights);
        for kind in AttributeKind::ALL {
            let (stacked_shape, hot) = (
                shape.stack_rows(kind.get_rows_per_attribute(shape)),
                padded_layout.get_row_range(kind),
            );
            let values = &residuals.scores.values[kind as usize];
            for (tokens, row) in iter_token_runs(
                self.sequences,
                padded_layout,
                kind,
                &residuals.scores.sequence_indices,
            ) {
                squared_norm_change += update_hot_weights(
                    stacked_shape,
                    tokens,
                    padded_layout.get_hot_count(kind),
                    &values[row * stacked_shape.stride..],
                    factor,
                    &mask[hot.clone()],
                    &mut padded_weights[hot.clone()],
                );
            }
            let postings = &residuals.scores.cold[kind as usize];
            let rows = ColdRows::new(shape, kind.get_table(self.layout), 0);
            squared_norm_change += match epoch.radius {
                _ if postings.is_empty() => 0.0,
                Some(_) => rows.add_gradient::<true>(postings, values, factor, weights),
                None => rows.add_gradient::<false>(postings, values, factor, weights),
            };
        }
        squared_norm_change
    }

    /// Copies the padded weights back to `weights`, and multiplies `weights` by `scale`.
    fn apply_scale(&self, scale: f64, weights: &mut [f32]) {
        self.prepared.padded_layout.gather_weights(&self.prepared.padded_weights, weights);
        let chunks = weights.par_chunks_mut(CHUNK_LEN);
        chunks.for_each(|chunk| chunk.iter_mut().for_each(|w| *w *= scale as f32));
    }
}
