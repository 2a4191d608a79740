//! The gradient of a whole batch, with a summation order that is independent of the thread count.
//!
//! Tasks are processed in rounds of one task per thread. Each round has two phases:
//!
//! 1. One thread computes a task's residuals, and accumulates those of the frequent attributes in
//!    the task's own padded partial gradient. These short sums also limit f32 rounding error. It
//!    then partitions the remaining postings by shard, so that no thread reads those of another.
//! 2. Each thread takes a shard of the weights, and adds the tasks' partial gradients (in f64) and
//!    remaining postings to it, in task order. This overlaps with phase 1 of the next round.
//!
//! Each weight therefore receives its terms in a fixed order, with no atomics, no inverted index,
//! and scratch memory that is independent of the corpus size.

use std::ops::Range;

use rayon::prelude::*;

use super::batch::{Batch, MAX_TASK_TOKENS};
use super::residuals::Residuals;
use crate::backend::cpu::lattice::forward_backward::Moment;
use crate::backend::cpu::scoring::cold_attributes::{ColdPostings, ColdRows};
use crate::backend::cpu::scoring::hot_attributes::scatter_hot_gradient;
use crate::backend::cpu::scoring::padded_weights::AttributeKind;
use crate::backend::cpu::scoring::scores::{ScoringContext, iter_token_runs};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::{CHUNK_LEN, add_scaled, add_widened, gather_vectors};
use crate::model::Table;

/// The maximum number of tokens in one f32 sum. A longer run of tokens, caused by a long sequence,
/// is summed in chunks of `LONG_RUN_CHUNK_TOKENS`.
const MAX_RUN_TOKENS: usize = MAX_TASK_TOKENS + MAX_TASK_TOKENS / 4;
const LONG_RUN_CHUNK_TOKENS: usize = 4096;

/// A task scans its postings once for each shard of the cold weights, which limits their number.
const MAX_COLD_SHARDS: usize = 16;

/// The scratch buffers of [`Batch::accumulate_gradient`].
#[derive(Debug, Default)]
pub(super) struct GradientWorkspace {
    /// Double buffer: the results of the round in each phase.
    task_results: [Vec<TaskResult>; 2],
    /// The sum of the tasks' partial gradients.
    totals: Vec<f64>,
    /// The gradient of the padded weights, in the same layout.
    padded_gradient: Scratch,
}

/// The output of phase 1 for one task.
#[derive(Debug, Clone, Default)]
struct TaskResult {
    residuals: Residuals,
    /// The partial gradient: the vectors of the head that have weights, and then a prefix of the
    /// remaining padded weights.
    padded_gradient: Scratch,
    /// The postings of each rare shard, if there are several threads.
    shard_postings: Vec<ColdPostings>,
    /// The partial gradient of one chunk of a very long run of tokens.
    chunk_gradient: Scratch,
}

/// The attributes of a rare shard.
#[derive(Clone)]
struct RareRange<'a> {
    kind: AttributeKind,
    ids: Range<usize>,
    rows: ColdRows<'a>,
}

/// One thread's work item in phase 2.
enum Shard<'a> {
    Frequent {
        start: usize,
        totals: &'a mut [f64],
    },
    Rare {
        /// Its position among the rare shards.
        index: usize,
        range: RareRange<'a>,
        gradient: &'a mut [f32],
    },
}

impl Batch<'_> {
    /// Overwrites `gradient` with the gradient ([`Moment::Mean`]) or the Hessian diagonal
    /// ([`Moment::Variance`]), and returns the loss.
    pub(crate) fn accumulate_gradient(
        &mut self,
        weights: &[f32],
        moment: Moment,
        gradient: &mut [f32],
    ) -> f64 {
        (self.weight_mask, self.sharded_sgd_mask) = (None, None);
        self.prepared.load_weights(weights);
        let mut workspace = std::mem::take(&mut self.gradient_workspace);
        let GradientWorkspace { task_results: [completed, pending], totals, padded_gradient } =
            &mut workspace;
        let (context, padded_layout) = (self.get_context(weights), &self.prepared.padded_layout);
        let (shape, thread_count) = (padded_layout.shape, rayon::current_num_threads());
        let frequent_len = padded_layout.get_row_range(AttributeKind::Nodes).start
            + self.frequent_counts[AttributeKind::Nodes as usize] * shape.stride;
        let (head_len, compact_head_len) =
            (padded_layout.get_head_len(), get_compact_head_len(context));
        totals.clear();
        totals.resize(frequent_len - head_len + compact_head_len, 0.0);
        let (padded_frequent, padded_rare) =
            padded_gradient.resize_and_borrow(padded_layout.len()).split_at_mut(frequent_len);

        // Rare attributes accumulate directly in `gradient` or, if they have padded rows, in those.
        let nodes = self.layout.get_node_table();
        let padded_table = Table::new_dense(nodes.get_row_count(), shape.stride);
        let (edge_gradient, node_gradient) = gradient.split_at_mut(nodes.get_weight_range().start);
        let mut shards = Vec::new();
        self.add_rare_shards(
            AttributeKind::Edges,
            shape,
            self.layout.get_edge_table(),
            0,
            edge_gradient,
            &mut shards,
        );
        if padded_layout.get_hot_count(AttributeKind::Nodes) == nodes.get_row_count() {
            let first_weight = self.frequent_counts[AttributeKind::Nodes as usize] * shape.stride;
            self.add_rare_shards(
                AttributeKind::Nodes,
                RowShape { label_count: shape.stride, ..shape },
                &padded_table,
                first_weight,
                padded_rare,
                &mut shards,
            );
        } else {
            self.add_rare_shards(
                AttributeKind::Nodes,
                shape,
                nodes,
                nodes.get_weight_range().start,
                node_gradient,
                &mut shards,
            );
        }
        let mut rare_ranges = Vec::new();
        for shard in shards.iter().filter(|_| thread_count > 1) {
            if let Shard::Rare { range, .. } = shard {
                rare_ranges.push(range.clone());
            }
        }
        let shard_len = totals.len().div_ceil(thread_count);
        shards.extend(
            totals
                .chunks_mut(shard_len)
                .zip((0..).step_by(shard_len))
                .map(|(totals, start)| Shard::Frequent { start, totals }),
        );

        let (mut loss, mut completed_count) = (0.0, 0);
        for tasks in self.tasks.chunks(thread_count).chain([&[][..]]) {
            pending.resize_with(pending.len().max(tasks.len()), TaskResult::default);
            let run_task = |(task_result, task): (&mut TaskResult, &Range<usize>)| {
                task_result.compute_task(
                    context,
                    self.frequent_counts,
                    &self.order[task.clone()],
                    moment,
                );
                task_result.partition_postings(&rare_ranges);
            };
            let mut run_first_phase =
                || pending.par_iter_mut().zip(tasks).with_max_len(1).for_each(run_task);
            let mut run_second_phase = || {
                shards.par_iter_mut().with_max_len(1).for_each(|shard| {
                    shard.add_task_results(context, &completed[..completed_count])
                })
            };
            if thread_count == 1 {
                // With one thread, run phase 2 while the task's results are still in the cache.
                run_second_phase();
                completed.resize_with(1, TaskResult::default);
                completed.iter_mut().zip(tasks).for_each(run_task);
            } else {
                rayon::join(&mut run_first_phase, &mut run_second_phase);
                std::mem::swap(completed, pending);
            }
            completed_count = tasks.len();
            completed[..completed_count]
                .iter()
                .for_each(|task_result| loss += task_result.residuals.loss);
        }
        drop(shards);
        let narrow = |output: &mut [f32], totals: &[f64]| {
            output.iter_mut().zip(totals).for_each(|(output, &total)| *output = total as f32);
        };
        let head_totals = totals.chunks(shape.instruction_set.get_lane_count());
        for (&offset, totals) in
            self.prepared.transitions.get_vector_offsets().iter().zip(head_totals)
        {
            narrow(&mut padded_frequent[offset as usize..], totals);
        }
        narrow(&mut padded_frequent[head_len..], &totals[compact_head_len..]);
        padded_layout.gather_weights(padded_gradient, gradient);
        self.gradient_workspace = workspace;
        loss
    }

    /// Zeroes the gradient of the rare rows of `table`, splits it, and appends the parts to
    /// `shards`. `gradient` starts at weight index `first_weight`.
    fn add_rare_shards<'s>(
        &self,
        kind: AttributeKind,
        shape: RowShape,
        table: &'s Table,
        first_weight: usize,
        mut gradient: &'s mut [f32],
        shards: &mut Vec<Shard<'s>>,
    ) {
        let frequent_count = self.frequent_counts[kind as usize];
        let mut end = table.get_row_count();
        for id in self.histograms[kind as usize]
            .split_into_shards(frequent_count, rayon::current_num_threads().min(MAX_COLD_SHARDS))
            .into_iter()
            .rev()
        {
            let ids = id.max(frequent_count)..end;
            if !ids.is_empty() {
                let start = table.get_row(ids.start).weight_range.start;
                let shard_gradient;
                (gradient, shard_gradient) = gradient.split_at_mut(start - first_weight);
                shard_gradient
                    .par_chunks_mut(4 * CHUNK_LEN)
                    .for_each(|gradient| gradient.fill(0.0));
                end = ids.start;
                let rows = ColdRows::new(shape, table, start);
                let (index, range) = (shards.len(), RareRange { kind, ids, rows });
                shards.push(Shard::Rare { index, range, gradient: shard_gradient });
            }
        }
    }
}

/// Returns the length of the vectors of the head that have weights.
fn get_compact_head_len(context: ScoringContext<'_>) -> usize {
    context.prepared.transitions.get_vector_offsets().len()
        * context.get_shape().instruction_set.get_lane_count()
}

impl TaskResult {
    /// Fills `shard_postings`, with one element for each of `ranges`.
    fn partition_postings(&mut self, ranges: &[RareRange<'_>]) {
        self.shard_postings.resize_with(ranges.len(), ColdPostings::default);
        for (postings, range) in self.shard_postings.iter_mut().zip(ranges) {
            let source = &self.residuals.scores.cold[range.kind as usize];
            postings.assign_filtered(source, range.rows, range.ids.clone());
        }
    }

    fn compute_task(
        &mut self,
        context: ScoringContext<'_>,
        frequent_counts: [usize; 2],
        task: &[u32],
        moment: Moment,
    ) {
        let (shape, padded_layout) = (context.get_shape(), &context.prepared.padded_layout);
        let squared = moment == Moment::Variance;
        self.residuals.compute_residuals(
            context,
            task.iter().map(|&sequence_index| sequence_index as usize),
            moment,
        );
        let rare_hot_count = padded_layout.get_hot_count(AttributeKind::Nodes)
            - frequent_counts[AttributeKind::Nodes as usize];
        let omitted_len = padded_layout.get_head_len() - get_compact_head_len(context);
        let padded_gradient = self
            .padded_gradient
            .resize_and_zero(padded_layout.len() - omitted_len - rare_hot_count * shape.stride);
        let offsets = context.prepared.transitions.get_vector_offsets();
        gather_vectors(shape, offsets, &self.residuals.head, padded_gradient);
        let scores = &mut self.residuals.scores;
        for kind in AttributeKind::ALL {
            let (stacked_shape, rows, frequent_count) = (
                shape.stack_rows(kind.get_rows_per_attribute(shape)),
                padded_layout.get_row_range(kind),
                frequent_counts[kind as usize],
            );
            let rows =
                rows.start - omitted_len..(rows.end - omitted_len).min(padded_gradient.len());
            let (sums, rare) = (&mut padded_gradient[rows], &mut scores.cold[kind as usize]);
            for (tokens, row) in
                iter_token_runs(context.sequences, padded_layout, kind, &scores.sequence_indices)
            {
                if frequent_count < padded_layout.get_hot_count(kind) {
                    rare.rows.append_cold(shape, tokens, frequent_count, row);
                }
                let chunk_tokens = if tokens.len() > MAX_RUN_TOKENS {
                    LONG_RUN_CHUNK_TOKENS
                } else {
                    MAX_RUN_TOKENS
                };
                for (chunk_index, tokens) in tokens.chunks(chunk_tokens).enumerate() {
                    let residuals = &scores.values[kind as usize]
                        [(row + chunk_index * chunk_tokens) * stacked_shape.stride..];
                    if chunk_index == 0 {
                        scatter_hot_gradient(
                            stacked_shape,
                            tokens,
                            frequent_count,
                            residuals,
                            squared,
                            sums,
                        );
                    } else {
                        scatter_hot_gradient(
                            stacked_shape,
                            tokens,
                            frequent_count,
                            residuals,
                            squared,
                            self.chunk_gradient.resize_and_zero(sums.len()),
                        );
                        add_scaled(shape, 1.0, &self.chunk_gradient, sums);
                    }
                }
            }
            if squared {
                rare.square_values();
            }
        }
    }
}

impl Shard<'_> {
    fn add_task_results(&mut self, context: ScoringContext<'_>, task_results: &[TaskResult]) {
        match self {
            Self::Frequent { start, totals } => {
                const BLOCK_LEN: usize = 1024;
                for (totals, start) in
                    totals.chunks_mut(BLOCK_LEN).zip((*start..).step_by(BLOCK_LEN))
                {
                    for task_result in task_results {
                        add_widened(
                            context.get_shape(),
                            &task_result.padded_gradient[start..],
                            totals,
                        );
                    }
                }
            }
            Self::Rare { index, range: RareRange { kind, rows, .. }, gradient } => {
                for TaskResult { residuals, shard_postings, .. } in task_results {
                    let all_postings = &residuals.scores.cold[*kind as usize];
                    let postings = shard_postings.get(*index).unwrap_or(all_postings);
                    let values = &residuals.scores.values[*kind as usize];
                    rows.add_gradient::<false>(postings, values, 1.0, gradient);
                }
            }
        }
    }
}
