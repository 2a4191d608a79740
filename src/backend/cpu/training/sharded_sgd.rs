//! SGD on several shards of an epoch at once, as the warm start of a batch method.
//!
//! In each round every shard starts from the same weights and takes every n-th mini-batch. The
//! changes `d` of a weight are then merged as `sum(|d| d) / sum(|d|)`, so a weight that one shard
//! updated keeps its whole change, and one that all updated gets about their mean. This is the
//! per-weight average of Agarwal et al., "A reliable effective terascale linear learning system"
//! (2014), with the size of the change in place of an AdaGrad accumulator. The shards depend only
//! on the data and are merged in order, so the result does not depend on the thread count.

use rayon::prelude::*;

use super::batch::Batch;
use super::sgd::SgdWorker;
use crate::backend::SgdEpoch;
use crate::backend::cpu::scoring::hot_attributes::SHORT_STRIDE;
use crate::backend::cpu::scoring::padded_weights::AttributeKind;
use crate::backend::cpu::scoring::scores::PreparedWeights;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::vectors::CHUNK_LEN;
use crate::backend::step_scales::StepScales;

/// Each entry is a token count, and the number of shards of a corpus of at least that size.
const SHARD_COUNTS: [(usize, usize); 4] =
    [(5_000_000, 16), (1_000_000, 8), (300_000, 4), (50_000, 2)];

/// A shard has at least this many tokens in a round, and one for every `WEIGHTS_PER_TOKEN` weights,
/// which amortises the merge.
const MIN_ROUND_TOKENS: usize = 1 << 13;
const WEIGHTS_PER_TOKEN: usize = 32;

/// With short rows a worker has a padded copy of every weight. This many workers need no more
/// memory than the batch method.
const MAX_SHORT_ROW_WORKERS: usize = 4;

impl Batch<'_> {
    fn choose_shard_count(&self) -> usize {
        let entry = SHARD_COUNTS.iter().find(|entry| self.sequences.get_token_count() >= entry.0);
        entry.map_or(1, |entry| entry.1)
    }

    /// Makes later SGD epochs sharded and scaled, and returns their initial learning rate.
    pub(super) fn enable_sharded_sgd(&mut self, batch_size: usize) -> f64 {
        let padded_layout = &self.prepared.padded_layout;
        let (shape, mut mask) = (padded_layout.shape, padded_layout.build_weight_mask());
        let scales = StepScales::estimate(
            self.sequences,
            shape.label_count,
            self.frequent_counts,
            batch_size,
        );
        scales.scale_head(&mut mask[..padded_layout.get_head_len()], shape.stride);
        for (kind, scales) in AttributeKind::ALL.into_iter().zip(&scales.attributes) {
            let row_len = kind.get_rows_per_attribute(shape) * shape.stride;
            let rows = mask[padded_layout.get_row_range(kind)].chunks_mut(row_len);
            rows.zip(scales).for_each(|(row, scale)| row.iter_mut().for_each(|it| *it *= scale));
        }
        self.sharded_sgd_mask = Some(mask);
        // Merging averages the noise of the shards.
        (self.choose_shard_count() as f64).powf(0.2) * scales.learning_rate
    }

    pub(super) fn run_sharded_sgd_epoch(
        &mut self,
        mask: &Scratch,
        weights: &mut [f32],
        epoch: &SgdEpoch<'_>,
    ) -> f64 {
        let (layout, sequences, shard_count) =
            (self.layout, self.sequences, self.choose_shard_count());
        let Self { prepared, chunk_residuals, .. } = self;
        // The learning rate cannot diverge, so the weights need no projection.
        let epoch = &SgdEpoch { radius: None, ..*epoch };
        if shard_count == 1 {
            return SgdWorker { layout, sequences, mask, prepared, chunk_residuals }
                .run_epoch(weights, epoch);
        }
        let has_short_rows = prepared.padded_layout.shape.stride <= SHORT_STRIDE;
        let worker_count = rayon::current_num_threads().min(shard_count).min(if has_short_rows {
            MAX_SHORT_ROW_WORKERS
        } else {
            shard_count
        });
        let copy_prepared = |_| {
            let mut copy = PreparedWeights::new(prepared.padded_layout.clone());
            copy.approximate = prepared.approximate;
            copy
        };
        let mut copies: Vec<_> = (1..worker_count).into_par_iter().map(copy_prepared).collect();
        let make_replica = |prepared| (prepared, Vec::new(), vec![0.0; weights.len()]);
        let mut replicas =
            Vec::from_iter(std::iter::once(prepared).chain(&mut copies).map(make_replica));

        let get_length = |&sequence: &u32| sequences.get_token_range(sequence as usize).len();
        let token_count: usize = epoch.order.iter().map(get_length).sum();
        let round_tokens = shard_count * MIN_ROUND_TOKENS.max(weights.len() / WEIGHTS_PER_TOKEN);
        let round_count = (token_count as f64 / round_tokens as f64).round().max(1.0) as usize;
        let round_len = epoch.steps.len().div_ceil(round_count).max(1);
        // For each weight, the sums of `|d| d` and of `|d|`.
        let (mut sums, mut loss) = (vec![[0f32; 2]; weights.len()], 0.0);
        let orders = epoch.order.chunks(round_len * epoch.batch_size);
        for (order, steps) in orders.zip(epoch.steps.chunks(round_len)) {
            let mut round_decay = 1.0;
            for first_shard in (0..shard_count).step_by(worker_count) {
                let shards = replicas.par_iter_mut().zip(first_shard..shard_count).with_max_len(1);
                let run_shard = |((prepared, chunk_residuals, replica), shard): (
                    &mut (&mut PreparedWeights, Vec<_>, Vec<f32>),
                    usize,
                )| {
                    let mini_batches =
                        order.chunks(epoch.batch_size).skip(shard).step_by(shard_count);
                    let order = &Vec::from_iter(mini_batches.flatten().copied());
                    let steps =
                        &Vec::from_iter(steps.iter().copied().skip(shard).step_by(shard_count));
                    replica.copy_from_slice(weights);
                    let mut worker =
                        SgdWorker { layout, sequences, mask, prepared, chunk_residuals };
                    let loss = worker.run_epoch(replica, &SgdEpoch { order, steps, ..*epoch });
                    (loss, steps.iter().map(|step| step.decay).product::<f64>() as f32)
                };
                let results: Vec<_> = shards.map(run_shard).collect();
                for ((.., replica), (shard_loss, decay)) in replicas.iter().zip(results) {
                    add_changes(weights, decay, replica, &mut sums);
                    (loss, round_decay) = (loss + shard_loss, round_decay * decay);
                }
            }
            apply_changes(&mut sums, round_decay, weights);
        }
        loss
    }
}

/// Adds to `sums` the change of each weight from `decay * weights` to `replica`.
fn add_changes(weights: &[f32], decay: f32, replica: &[f32], sums: &mut [[f32; 2]]) {
    let chunks = (
        sums.par_chunks_mut(CHUNK_LEN),
        weights.par_chunks(CHUNK_LEN),
        replica.par_chunks(CHUNK_LEN),
    );
    chunks.into_par_iter().for_each(|(sums, weights, replica)| {
        for ((sums, weight), updated) in sums.iter_mut().zip(weights).zip(replica) {
            let change = updated - decay * weight;
            *sums = [sums[0] + change.abs() * change, sums[1] + change.abs()];
        }
    });
}

/// Decays `weights`, adds the merged changes, and resets `sums`.
fn apply_changes(sums: &mut [[f32; 2]], decay: f32, weights: &mut [f32]) {
    weights.par_chunks_mut(CHUNK_LEN).zip(sums.par_chunks_mut(CHUNK_LEN)).for_each(
        |(weights, sums)| {
            for (weight, sums) in weights.iter_mut().zip(sums) {
                let [weighted_sum, magnitude_sum] = std::mem::take(sums);
                *weight = decay * *weight + weighted_sum / magnitude_sum.max(f32::MIN_POSITIVE);
            }
        },
    );
}
