//! Computes node scores from text, with one lookup for each group of a [`MergePlan`].
//!
//! Tokens are scored in tiles that span several sequences, so that the cache misses of the lookups
//! overlap. The rows of a key are summed when it first occurs, and kept in a cache of bounded size.
//! A token's score depends neither on the contents of the cache nor on the tile's bounds.

mod cache_permit;
mod rows;

use std::fmt;
use std::sync::Arc;

use self::cache_permit::CachePermit;
use self::rows::{BLOCK_TOKENS, MAX_STORE_BYTES, MergedRows, RowTerm, SparseTerm};
use crate::backend::Cpu;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::add_scaled;
use crate::corpus::{Batch, KeyCache, MergePlan, Segment, Vocabulary};
use crate::model::Model;

/// The size in bytes above which a scorer clears its cache.
const MAX_CACHE_BYTES: usize = 64 << 20;

/// The corresponding size without a [`CachePermit`].
const MIN_CACHE_BYTES: usize = 6 << 20;

/// With more labels, a word's rows for the neighbouring tokens take longer to sum and to fetch than
/// the shared rows of its shape and affixes.
const MAX_LABELS_FOR_FOLDING: usize = 64;

/// A tile has about this many scores, within the bounds on its positions.
const TILE_SCORES: usize = 1 << 15;
const MIN_TILE_POSITIONS: usize = 32;
const MAX_TILE_POSITIONS: usize = 512;

/// A model with its merge plan. Clones share the data.
#[derive(Clone)]
pub(crate) struct MergedModel {
    model: Model,
    plan: Arc<MergePlan>,
    shape: RowShape,
    /// A tile takes no more tokens once it has this many positions, without its last context.
    tile_positions: usize,
}

impl MergedModel {
    /// Returns `None` if `model` has no template line to merge, or so many that the records of one
    /// tile could exceed the cache.
    pub fn new(cpu: Cpu, model: &Model) -> Option<Self> {
        let shape = RowShape::new(cpu.instruction_set, model.get_layout().get_label_count());
        let folds_neighbours = shape.label_count <= MAX_LABELS_FOR_FOLDING;
        let merged = Self {
            model: model.clone(),
            plan: Arc::new(MergePlan::new(model.get_vocabulary(), folds_neighbours)?),
            shape,
            tile_positions: (TILE_SCORES / shape.label_count)
                .clamp(MIN_TILE_POSITIONS, MAX_TILE_POSITIONS),
        };
        // Alignment can double the size of a record.
        const { assert!(3 * MAX_CACHE_BYTES < MAX_STORE_BYTES) };
        let row_count = merged.get_position_capacity() * merged.plan.get_row_count();
        (1..=MAX_CACHE_BYTES / size_of::<f32>() / shape.stride)
            .contains(&row_count)
            .then_some(merged)
    }

    /// Returns the vocabulary for encoding the attributes that a [`MergedScorer`] does not score.
    pub fn get_residual_vocabulary(&self) -> &Vocabulary {
        &self.plan.residual_vocabulary
    }

    /// Returns a bound on the positions that the kernels access in a tile.
    fn get_position_capacity(&self) -> usize {
        self.tile_positions + self.plan.left_context + self.plan.right_context + BLOCK_TOKENS
    }
}

/// One thread's cache and buffers.
pub(crate) struct MergedScorer {
    merged: MergedModel,
    keys: KeyCache,
    rows: MergedRows,
    /// The size of each group's records in `rows`.
    group_bytes: Vec<usize>,
    cache_limit_bytes: usize,
    cache_permit: Option<CachePermit>,
    terms: Vec<RowTerm>,
    /// The current tile: one segment for each sequence from `first_sequence_index`.
    segments: Vec<Segment>,
    first_sequence_index: usize,
    /// `[groups, position capacity]`: the start of the dense record of each key.
    record_starts: Vec<u32>,
    sparse_terms: Vec<SparseTerm>,
    /// `[right context + position capacity + left context, stride]`: the scores of each position.
    /// The margins receive the parts of sparse records that are outside the tile.
    scores: Scratch,
}

impl fmt::Debug for MergedScorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MergedScorer").finish_non_exhaustive()
    }
}

impl MergedScorer {
    pub fn new(merged: &MergedModel) -> Self {
        let (MergedModel { model, plan, shape, .. }, capacity) =
            (merged, merged.get_position_capacity());
        let terms = plan.groups.iter().enumerate().flat_map(|(group_index, group)| {
            group.row_offsets.iter().enumerate().map(move |(row_index, &offset)| RowTerm {
                start_index: group_index * capacity + plan.left_context.wrapping_add_signed(offset),
                row_start: row_index * shape.stride,
            })
        });
        let mut scores = Scratch::default();
        scores.resize_and_zero((capacity + plan.left_context + plan.right_context) * shape.stride);
        Self {
            merged: merged.clone(),
            keys: KeyCache::new(plan),
            rows: MergedRows::new(model, plan, *shape),
            group_bytes: vec![0; plan.groups.len()],
            cache_limit_bytes: MIN_CACHE_BYTES,
            cache_permit: None,
            terms: terms.collect(),
            segments: Vec::new(),
            first_sequence_index: 0,
            record_starts: vec![0; plan.groups.len() * capacity],
            sparse_terms: vec![(0, 0); plan.groups.len() * capacity],
            scores,
        }
    }

    /// Discards the current tile. Call it before the first sequence of each batch.
    pub fn begin_batch(&mut self) {
        self.segments.clear();
    }

    /// Returns whether the template has lines that this scorer does not score.
    pub fn has_residual_lines(&self) -> bool {
        self.merged.plan.has_residual_lines
    }

    /// Writes the scores of the merged lines to `nodes`, the `[T, stride]` scores of the sequence at
    /// `sequence_index`. With residual lines they are added to `nodes` instead. It is fastest if
    /// sequences are visited in order.
    pub fn score_sequence(&mut self, batch: &Batch, sequence_index: usize, nodes: &mut [f32]) {
        let (sequence, shape) = (batch.get_token_range(sequence_index), self.merged.shape);
        let mut token = sequence.start;
        while token < sequence.end {
            let segment = self.segments.get(sequence_index.wrapping_sub(self.first_sequence_index));
            let Some(segment) = segment.filter(|segment| segment.tokens.start == token) else {
                self.score_tile(batch, sequence_index, token);
                continue;
            };
            let first_row = segment.first_position + self.merged.plan.right_context;
            let scores =
                &self.scores[first_row * shape.stride..][..segment.tokens.len() * shape.stride];
            let nodes = &mut nodes[(token - sequence.start) * shape.stride..][..scores.len()];
            if self.has_residual_lines() {
                add_scaled(shape, 1.0, scores, nodes);
            } else {
                nodes.copy_from_slice(scores);
            }
            token = segment.tokens.end;
        }
    }

    /// Replaces `segments` with the tile that starts at `first_token`.
    fn select_segments(&mut self, batch: &Batch, sequence_index: usize, first_token: usize) {
        let MergedModel { plan, tile_positions, .. } = &self.merged;
        self.segments.clear();
        self.first_sequence_index = sequence_index;
        let mut first_position = plan.left_context;
        for sequence in (sequence_index..batch.len()).map(|index| batch.get_token_range(index)) {
            let start = sequence.start.max(first_token);
            let tokens = start..sequence.end.min(start + tile_positions - first_position);
            self.segments.push(Segment { tokens: tokens.clone(), sequence, first_position });
            if !tokens.is_empty() {
                first_position += tokens.len() + plan.right_context + plan.left_context;
            }
            if first_position >= *tile_positions {
                break;
            }
        }
    }

    /// Clears the cache if it is full and cannot grow.
    fn limit_cache(&mut self) {
        let plan = &self.merged.plan;
        if self.keys.get_size_bytes() + self.rows.get_size_bytes() <= self.cache_limit_bytes {
            return;
        }
        if self.cache_limit_bytes == MIN_CACHE_BYTES
            && let Some(permit) = CachePermit::acquire(MAX_CACHE_BYTES)
        {
            (self.cache_limit_bytes, self.cache_permit) = (permit.byte_count, Some(permit));
        } else {
            self.keys = KeyCache::new(plan);
            self.rows.clear();
            self.group_bytes.fill(0);
        }
    }

    /// Scores the tile that starts at `first_token`, in the sequence at `sequence_index`.
    fn score_tile(&mut self, batch: &Batch, sequence_index: usize, first_token: usize) {
        self.select_segments(batch, sequence_index, first_token);
        self.limit_cache();
        let Self { merged, keys, rows, terms, segments, record_starts, sparse_terms, .. } = self;
        let MergedModel { plan, shape, .. } = &*merged;
        keys.read_tile(plan, batch, segments);
        let mut sparse_count = 0;
        for (group_index, starts) in
            record_starts.chunks_exact_mut(merged.get_position_capacity()).enumerate()
        {
            let previous_bytes = rows.get_size_bytes();
            let handles = keys.find_handles(plan, group_index, rows, starts);
            let group_bytes = &mut self.group_bytes[group_index];
            *group_bytes += rows.get_size_bytes() - previous_bytes;
            rows.prefetch_records(&plan.groups[group_index], *group_bytes, handles);
            sparse_count +=
                MergedRows::partition_handles(handles, &mut sparse_terms[sparse_count..]);
            // The last block of tokens reads past the handles.
            let handle_count = handles.len();
            starts[handle_count..][..BLOCK_TOKENS].fill(0);
        }
        let token_scores =
            &mut self.scores[(plan.right_context + plan.left_context) * shape.stride..];
        rows.sum_dense_rows(terms, record_starts, segments, plan.left_context, token_scores);
        rows.add_sparse_records(&sparse_terms[..sparse_count], &mut self.scores);
    }
}

#[cfg(all(test, feature = "train"))]
mod tests;
