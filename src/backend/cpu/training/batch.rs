//! Partitions a corpus into tasks and selects its hot attributes. Both depend only on the data, not
//! on the thread count.

use std::ops::Range;

use rayon::prelude::*;

use super::gradient::GradientWorkspace;
use super::residuals::Residuals;
use crate::backend::cpu::scoring::hot_attributes::SHORT_STRIDE;
use crate::backend::cpu::scoring::padded_weights::{AttributeKind, PaddedLayout};
use crate::backend::cpu::scoring::scores::{PreparedWeights, ScoringContext};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::{InstructionSet, RowShape};
use crate::corpus::{Rows, Sequences};
use crate::model::{Layout, Table};

/// The maximum target size of a task, in tokens and in floats of residuals.
pub(super) const MAX_TASK_TOKENS: usize = 8192;
const MAX_TASK_FLOATS: usize = 1 << 20;

/// A small corpus is split into about this many tasks, each of at least `MIN_TASK_TOKENS` tokens.
const TARGET_TASK_COUNT: usize = 32;
const MIN_TASK_TOKENS: usize = 256;

/// With at least this many labels, the matrix product dominates the run time, and it is fastest on
/// sequences of equal length. Sequences are then sorted by length, in chunks of
/// `SORT_CHUNK_SEQUENCES`.
const MIN_LABELS_FOR_SORTING: usize = 33;
const SORT_CHUNK_SEQUENCES: usize = 8192;

/// The maximum number of histogram bins. Each bin counts a range of consecutive attribute ids.
const MAX_BINS: usize = 1 << 14;

/// The histogram samples about `SAMPLE_COUNT` ranges of `SAMPLE_TOKENS` consecutive tokens.
const SAMPLE_COUNT: usize = 256;
const SAMPLE_TOKENS: usize = 256;

/// The maximum size of the hot rows of one attribute kind in each task's partial gradient.
pub(super) const MAX_HOT_FLOATS: usize = 1 << 19;

/// An attribute that occurs once in this many tokens is hot, however sparse its row: its gradient
/// needs short sums, and SGD scales its steps.
const ALWAYS_HOT_TOKENS: usize = 100;

/// A sparse row takes the time of its weights and this many more. A padded row processes this many
/// floats in the time of one such weight.
const SPARSE_ROW_COST: usize = 12;
const PADDED_FLOATS_PER_WEIGHT: f64 = 6.0;

/// With a stride of at most [`SHORT_STRIDE`], all node attributes are hot if there are at most this
/// many, which keeps padded indices within `u32`.
const MAX_SHORT_ROWS: usize = 1 << 29;

/// The minimum number of dense attributes for which a matrix product is faster.
const MIN_DENSE_ATTRIBUTES: usize = 8;

/// Sequences prepared for the CPU backend.
#[derive(Debug)]
pub struct Batch<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) sequences: &'a Sequences,
    pub(crate) prepared: PreparedWeights,
    /// The sequence indices in summation order. Each entry of `tasks` is a range of `order`.
    pub(crate) order: Vec<u32>,
    pub(super) tasks: Vec<Range<usize>>,
    /// Indexed by [`AttributeKind`].
    pub(super) histograms: [AttributeHistogram; 2],
    /// Indexed by [`AttributeKind`]: the number of leading attributes that each task accumulates in
    /// its own partial gradient.
    pub(super) frequent_counts: [usize; 2],
    pub(super) gradient_workspace: GradientWorkspace,
    /// The residuals of each chunk of an SGD mini-batch.
    pub(super) chunk_residuals: Vec<Residuals>,
    /// Cached between SGD epochs: 1 at each padded index that has a weight, and 0 elsewhere.
    pub(super) weight_mask: Option<Scratch>,
    /// If SGD is sharded, `weight_mask` times the scale of each weight's steps.
    pub(super) sharded_sgd_mask: Option<Scratch>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(
        instruction_set: InstructionSet,
        layout: &'a Layout,
        sequences: &'a Sequences,
    ) -> Self {
        let shape = RowShape::new(instruction_set, layout.get_label_count());
        let floats_per_token =
            if sequences.edges.is_some() { shape.get_matrix_len() } else { shape.stride };
        let task_tokens = choose_task_tokens(sequences, floats_per_token);
        let mut order = Vec::from_iter(0..sequences.len() as u32);
        if shape.label_count >= MIN_LABELS_FOR_SORTING {
            let sort_key = |&sequence_index: &u32| {
                std::cmp::Reverse(sequences.get_token_range(sequence_index as usize).len())
            };
            order
                .par_chunks_mut(SORT_CHUNK_SEQUENCES)
                .for_each(|order| order.sort_by_key(sort_key));
        }
        let get_len = |index: usize| sequences.get_token_range(order[index] as usize).len();
        let mut tasks = partition_by_tokens(order.len(), task_tokens, get_len);
        // The tasks of a round wait for each other, so those with long documents run together.
        tasks.sort_by_cached_key(|task| {
            std::cmp::Reverse(4 * task.clone().map(get_len).sum::<usize>() / task_tokens)
        });

        let histograms =
            AttributeKind::ALL.map(|kind| AttributeHistogram::new(kind, layout, sequences));
        // A row in the partial gradient costs every task one pass over it, and saves time on each
        // of its postings, so only attributes that occur in most tasks get one.
        let frequent_counts = AttributeKind::ALL.map(|kind| {
            let max_rows = MAX_HOT_FLOATS / (kind.get_rows_per_attribute(shape) * shape.stride);
            let (histogram, table) = (&histograms[kind as usize], kind.get_table(layout));
            let candidate_count = histogram
                .count_frequent(task_tokens + task_tokens / 2)
                .min(max_rows)
                .min(table.get_row_count());
            let min_count = histogram.count_frequent(ALWAYS_HOT_TOKENS).min(candidate_count);
            match kind {
                AttributeKind::Nodes => {
                    choose_padded_count(table, shape.stride, min_count..candidate_count)
                }
                AttributeKind::Edges => candidate_count,
            }
        });
        let has_short_rows = shape.stride <= SHORT_STRIDE
            && layout.get_node_table().get_row_count() <= MAX_SHORT_ROWS;
        let mut padded_layout = PaddedLayout::new(shape, layout, |kind| {
            if has_short_rows && kind == AttributeKind::Nodes {
                usize::MAX
            } else {
                frequent_counts[kind as usize]
            }
        });
        padded_layout.dense_count =
            find_dense_prefix_len(&sequences.nodes, frequent_counts[AttributeKind::Nodes as usize]);
        Self {
            layout,
            sequences,
            prepared: PreparedWeights::new(padded_layout),
            order,
            tasks,
            histograms,
            frequent_counts,
            gradient_workspace: GradientWorkspace::default(),
            chunk_residuals: Vec::new(),
            weight_mask: None,
            sharded_sgd_mask: None,
        }
    }

    /// Returns the inputs of scoring. `prepared` must already be loaded from `weights`.
    pub(super) fn get_context<'s>(&'s self, weights: &'s [f32]) -> ScoringContext<'s> {
        ScoringContext {
            layout: self.layout,
            prepared: &self.prepared,
            weights,
            sequences: self.sequences,
        }
    }
}

/// Returns the target number of tokens in a task.
pub(super) fn choose_task_tokens(sequences: &Sequences, floats_per_token: usize) -> usize {
    (sequences.get_token_count() / TARGET_TASK_COUNT)
        .clamp(MIN_TASK_TOKENS, MAX_TASK_TOKENS)
        .min(MAX_TASK_FLOATS.div_ceil(floats_per_token))
}

/// Returns the number of leading rows of `table`, from `counts.start` to `counts.end`, for which
/// padded rows of `row_len` floats save the most time. A wide row with few weights is faster sparse.
fn choose_padded_count(table: &Table, row_len: usize, counts: Range<usize>) -> usize {
    let (mut best, mut saving) = ((0.0, counts.start), 0.0);
    for row in counts {
        let sparse_cost = table.get_row(row).weight_range.len() + SPARSE_ROW_COST;
        // Attribute ids are ranks by frequency, which is about inversely proportional to the rank.
        saving +=
            (sparse_cost as f64 - row_len as f64 / PADDED_FLOATS_PER_WEIGHT) / (row + 1) as f64;
        if saving >= best.0 {
            best = (saving, row + 1);
        }
    }
    best.1
}

/// Returns the largest K <= `max_count` for which every token starts with the attributes `0..K`
/// with explicit values, as with an embedding. Returns 0 if K is below `MIN_DENSE_ATTRIBUTES`.
fn find_dense_prefix_len(rows: &Rows, max_count: usize) -> usize {
    let (ids, expected) = (&*rows.ids, Vec::from_iter(0..max_count as u32));
    let mut dense_count = if rows.values.is_some() { max_count } else { 0 };
    for bounds in rows.starts.windows(2) {
        let ids = &ids[bounds[0] as usize..bounds[1] as usize];
        if !ids.starts_with(&expected[..dense_count]) {
            dense_count =
                ids.iter().zip(&expected).take_while(|(id, expected)| id == expected).count();
        }
        if dense_count < MIN_DENSE_ATTRIBUTES {
            return 0;
        }
    }
    dense_count
}

/// Occurrence counts of the attributes of one kind, in a sample of the tokens.
#[derive(Debug, Default)]
pub(super) struct AttributeHistogram {
    /// Each bin covers `1 << shift` attribute ids.
    shift: u32,
    bins: Vec<u32>,
    token_count: usize,
}

impl AttributeHistogram {
    fn new(kind: AttributeKind, layout: &Layout, sequences: &Sequences) -> Self {
        let Some(rows) = kind.get_attributes(sequences) else { return Self::default() };
        let attribute_count = kind.get_table(layout).get_row_count();
        let shift = attribute_count.div_ceil(MAX_BINS).next_power_of_two().ilog2();
        let mut histogram =
            Self { shift, bins: vec![0; attribute_count.div_ceil(1 << shift)], token_count: 0 };
        for start in (0..sequences.get_token_count())
            .step_by((sequences.get_token_count() / SAMPLE_COUNT).max(SAMPLE_TOKENS))
        {
            let tokens = start..sequences.get_token_count().min(start + SAMPLE_TOKENS);
            histogram.token_count += tokens.len();
            for id in
                &rows.ids[rows.starts[tokens.start] as usize..rows.starts[tokens.end] as usize]
            {
                let bin = &mut histogram.bins[(id >> shift) as usize];
                *bin = bin.saturating_add(1);
            }
        }
        histogram
    }

    /// Returns the number of leading attributes that occur at least once per `token_count` tokens
    /// on average.
    fn count_frequent(&self, token_count: usize) -> usize {
        let min_count = (self.token_count << self.shift).div_ceil(token_count).max(1);
        self.bins.iter().filter(|&&count| count as usize >= min_count).count() << self.shift
    }

    /// Splits the attribute ids into at most `shard_count` ranges with similar numbers of cold
    /// postings. Returns the first id of each range.
    pub(super) fn split_into_shards(&self, hot_count: usize, shard_count: usize) -> Vec<usize> {
        let cold = self
            .bins
            .iter()
            .enumerate()
            .skip(hot_count >> self.shift)
            .map(|(bin, &count)| (bin, count as usize));
        let total: usize = cold.clone().map(|(_, count)| count).sum();
        let (mut starts, mut cumulative_count) = (vec![0], 0);
        for (bin, count) in cold {
            if count > 0 && cumulative_count * shard_count >= total * starts.len() {
                starts.push(bin << self.shift);
            }
            cumulative_count += count;
        }
        starts
    }
}

/// Splits `0..count` into ranges of at least `min_tokens` tokens; the last may have fewer.
/// `get_len` returns the token count of an item.
pub(super) fn partition_by_tokens(
    count: usize,
    min_tokens: usize,
    get_len: impl Fn(usize) -> usize,
) -> Vec<Range<usize>> {
    let (mut ranges, mut start, mut token_count) = (Vec::new(), 0, 0);
    for index in 0..count {
        token_count += get_len(index);
        if token_count >= min_tokens || index + 1 == count {
            ranges.push(start..index + 1);
            (start, token_count) = (index + 1, 0);
        }
    }
    ranges
}
