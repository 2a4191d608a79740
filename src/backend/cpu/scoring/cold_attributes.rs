//! Sparse products for cold attributes, whose rows are accessed directly in the weight vector.
//!
//! The rows are prefetched. Most sparse rows have only a few weights, so the exit branch of a loop
//! over one row would usually be mispredicted. Such rows are first flattened, with fixed-width
//! stores, into a list of individual weights, which a single loop then processes. Scoring makes that
//! list, and the gradient reuses it.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::padded_weights::get_padded_index;
use super::postings::Postings;
use crate::backend::cpu::simd::buffer::CACHE_LINE_FLOATS;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};
use crate::model::Table;
use crate::support::memory::prefetch;

/// The prefetch distance, in postings.
const PREFETCH_DISTANCE: usize = 48;
const LONG_ROW_PREFETCH_DISTANCE: usize = 4;

/// The number of rows flattened at a time. Each is at most one SIMD vector long.
const FLATTEN_ROWS: usize = 64;

/// The occurrences of the cold attributes of one kind.
#[derive(Debug, Clone, Default)]
pub(crate) struct ColdPostings {
    /// The postings whose rows are processed whole.
    pub(crate) rows: Postings,
    /// The weights of the other postings. An id is an index among the sparse weights, and a row is
    /// a padded index in the tokens' rows.
    weights: Postings,
    /// Whether a gradient follows the scores. Otherwise `weights` holds only one chunk at a time.
    pub(crate) keeps_weights: bool,
}

impl ColdPostings {
    pub(crate) fn clear(&mut self) {
        self.rows.clear();
        self.weights.clear();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.weights.is_empty()
    }

    pub(crate) fn square_values(&mut self) {
        self.rows.square_values();
        self.weights.square_values();
    }

    /// Replaces the contents with the part of `source` that has the attributes `ids` of `table`.
    pub(crate) fn assign_filtered(
        &mut self,
        source: &Self,
        table: ColdRows<'_>,
        ids: Range<usize>,
    ) {
        let get_start = |id: usize| table.starts[id.saturating_sub(table.dense_row_count)] as usize;
        let indices = get_start(ids.start)..get_start(ids.end);
        self.weights.assign_filtered(table.shape, &source.weights, indices);
        self.rows.assign_filtered(table.shape, &source.rows, ids);
    }
}

/// The cold rows of one table.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ColdRows<'a> {
    shape: RowShape,
    /// The number of padded rows per token.
    rows_per_token: usize,
    width: usize,
    dense_row_count: usize,
    /// The offsets of the dense and of the sparse rows in the `weights` slice.
    offsets: (usize, usize),
    starts: &'a [u32],
    cells: &'a [u32],
}

/// An operation applied to each weight of each posting.
trait WeightOperation {
    /// Applies the operation to the weight at `index` and the token cell at `padded_index`. `value`
    /// is the posting's attribute value.
    fn apply_scalar(&mut self, index: usize, padded_index: usize, value: f32);

    /// Like [`Self::apply_scalar`], for a SIMD vector of consecutive weights and cells.
    fn apply_vector<L: Lanes>(&mut self, lanes: L, index: usize, padded_index: usize, value: L::V);

    /// Like [`Self::apply_scalar`], for the consecutive weights from `index` and the cells at
    /// `cells`, which are relative to `row_start`.
    fn apply_row(&mut self, index: usize, row_start: usize, cells: &[u32], value: f32);

    fn get_weights(&self) -> &[f32];

    /// Calls [`Self::apply_scalar`] for the entries of `list` from `start`, whose indices are
    /// relative to `offset`, with their values times `factor`.
    #[inline(never)]
    fn apply_list<const PREFETCH: bool>(
        &mut self,
        list: &Postings,
        start: usize,
        offset: usize,
        factor: f32,
    ) {
        let (indices, padded_indices, values) = list.get_arrays();
        let entries = indices[start..].iter().zip(&padded_indices[start..]).zip(&values[start..]);
        for (((&index, &padded_index), &value), position) in entries.zip(start..) {
            if PREFETCH && let Some(&upcoming) = indices.get(position + PREFETCH_DISTANCE) {
                prefetch(self.get_weights(), offset.wrapping_add(upcoming as usize));
            }
            let index = offset.wrapping_add(index as usize);
            self.apply_scalar(index, padded_index as usize, factor * value);
        }
    }
}

impl<'a> ColdRows<'a> {
    /// The `weights` slice passed to the other methods must start at weight index `first_weight`.
    pub(crate) fn new(shape: RowShape, table: &'a Table, first_weight: usize) -> Self {
        Self {
            shape,
            rows_per_token: table.get_width() / shape.label_count,
            width: table.get_width(),
            dense_row_count: table.get_dense_row_count(),
            offsets: (
                table.get_weight_range().start.wrapping_sub(first_weight),
                table.get_sparse_offset().wrapping_sub(first_weight),
            ),
            starts: table.get_row_starts(),
            cells: table.get_cells(),
        }
    }

    /// `scores[row] += scale * value * weights[id]`. It first flattens the short rows of `postings`.
    pub(super) fn add_scores(
        self,
        postings: &mut ColdPostings,
        weights: &[f32],
        scale: f32,
        scores: &mut [f32],
    ) {
        let can_flatten = self.rows_per_token == 1 && u32::try_from(scores.len()).is_ok();
        let mut operation = AddScores { weights, scores };
        if can_flatten && !self.cells.is_empty() {
            dispatch!(any self.shape, flatten_rows(self, postings, scale, &mut operation));
        }
        self.visit_rows(&postings.rows, scale, operation);
    }

    /// `weights[id] += factor * value * residuals[row]`. Returns the change in `|weights|²` if
    /// `TRACK_NORM`, and otherwise 0.
    pub(crate) fn add_gradient<const TRACK_NORM: bool>(
        self,
        postings: &ColdPostings,
        residuals: &[f32],
        factor: f32,
        weights: &mut [f32],
    ) -> f64 {
        let mut operation =
            AddGradient::<TRACK_NORM> { weights, residuals, squared_norm_change: 0.0 };
        operation.apply_list::<true>(&postings.weights, 0, self.offsets.1, factor);
        f64::from(self.visit_rows(&postings.rows, factor, operation).squared_norm_change)
    }
}

struct AddScores<'a> {
    weights: &'a [f32],
    scores: &'a mut [f32],
}

impl WeightOperation for AddScores<'_> {
    #[inline(always)]
    fn apply_scalar(&mut self, index: usize, padded_index: usize, value: f32) {
        self.scores[padded_index] += value * self.weights[index];
    }

    #[inline(always)]
    fn apply_row(&mut self, index: usize, row_start: usize, cells: &[u32], value: f32) {
        let scores = &mut self.scores[row_start..];
        for (&weight, &cell) in self.weights[index..].iter().zip(cells) {
            scores[cell as usize] += value * weight;
        }
    }

    #[inline(always)]
    fn apply_vector<L: Lanes>(&mut self, lanes: L, index: usize, padded_index: usize, value: L::V) {
        lanes.store(
            lanes
                .load_clipped(self.weights, index)
                .mul_add(value, lanes.load(self.scores, padded_index)),
            self.scores,
            padded_index,
        );
    }

    #[inline(always)]
    fn get_weights(&self) -> &[f32] {
        self.weights
    }
}

struct AddGradient<'a, const TRACK_NORM: bool> {
    weights: &'a mut [f32],
    residuals: &'a [f32],
    squared_norm_change: f32,
}

impl<const TRACK_NORM: bool> WeightOperation for AddGradient<'_, TRACK_NORM> {
    #[inline(always)]
    fn apply_scalar(&mut self, index: usize, padded_index: usize, value: f32) {
        let (old, change) = (self.weights[index], value * self.residuals[padded_index]);
        self.weights[index] = old + change;
        if TRACK_NORM {
            self.squared_norm_change += change * (old + old + change);
        }
    }

    #[inline(always)]
    fn apply_row(&mut self, index: usize, row_start: usize, cells: &[u32], value: f32) {
        let (residuals, mut norm_change) = (&self.residuals[row_start..], 0.0);
        for (weight, &cell) in self.weights[index..].iter_mut().zip(cells) {
            let change = value * residuals[cell as usize];
            norm_change += change * (*weight + *weight + change);
            *weight += change;
        }
        if TRACK_NORM {
            self.squared_norm_change += norm_change;
        }
    }

    #[inline(always)]
    fn apply_vector<L: Lanes>(&mut self, lanes: L, index: usize, padded_index: usize, value: L::V) {
        let (old, change) = (
            lanes.load_clipped(self.weights, index),
            value * lanes.load(self.residuals, padded_index),
        );
        lanes.store_clipped(old + change, self.weights, index);
        if TRACK_NORM {
            self.squared_norm_change += (change * (old + old + change)).reduce_sum();
        }
    }

    #[inline(always)]
    fn get_weights(&self) -> &[f32] {
        self.weights
    }
}

impl ColdRows<'_> {
    /// Applies `operation` to every weight of every posting. The code path for a row depends only
    /// on that row, so each weight's postings are processed in order.
    fn visit_rows<A: WeightOperation>(
        self,
        postings: &Postings,
        factor: f32,
        mut operation: A,
    ) -> A {
        if self.dense_row_count > 0 {
            operation = dispatch!(self.shape, visit_dense(self, postings, factor, operation));
        }
        if !self.cells.is_empty() {
            let (ids, rows, values) = postings.get_arrays();
            for (position, ((&id, &row), &value)) in ids.iter().zip(rows).zip(values).enumerate() {
                if let Some(&upcoming) = ids.get(position + LONG_ROW_PREFETCH_DISTANCE) {
                    self.prefetch_row(self.get_bounds(upcoming)[0], operation.get_weights());
                }
                let [start, end] = self.get_bounds(id).map(|bound| bound as usize);
                if start < end {
                    self.visit_row(start..end, row, value * factor, &mut operation);
                }
            }
        }
        operation
    }

    /// Returns the range of attribute `id` among the sparse weights, which is empty for a dense row.
    #[inline(always)]
    fn get_bounds(&self, id: u32) -> [u32; 2] {
        let starts = self.starts.get((id as usize).wrapping_sub(self.dense_row_count)..);
        starts.and_then(<[u32]>::first_chunk).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn prefetch_row(&self, start: u32, weights: &[f32]) {
        prefetch(self.cells, start as usize);
        prefetch(self.cells, start as usize + 7);
        prefetch(weights, self.offsets.1.wrapping_add(start as usize));
    }

    #[inline(always)]
    fn visit_row<A: WeightOperation>(
        &self,
        entries: Range<usize>,
        row: u32,
        value: f32,
        operation: &mut A,
    ) {
        let row = row as usize * self.rows_per_token * self.shape.stride;
        if self.rows_per_token == 1 {
            let index = self.offsets.1.wrapping_add(entries.start);
            return operation.apply_row(index, row, &self.cells[entries], value);
        }
        for (index, &cell) in entries.clone().zip(&self.cells[entries]) {
            operation.apply_scalar(
                self.offsets.1.wrapping_add(index),
                row + get_padded_index(self.shape, cell as usize),
                value,
            );
        }
    }
}

#[simd]
fn visit_dense<L: Lanes, A: WeightOperation>(
    lanes: L,
    cold: ColdRows<'_>,
    postings: &Postings,
    factor: f32,
    mut operation: A,
) -> A {
    let (ids, rows, values) = postings.get_arrays();
    // Dense rows are not padded, so mask the lanes of the last vector that belong to the next row.
    let mut tail_mask = [0.0; CACHE_LINE_FLOATS];
    tail_mask[..lanes.get_label_count() + L::LEN - lanes.get_stride()].fill(1.0);
    let tail_mask = lanes.load(&tail_mask, 0);
    let get_row_start = |id: u32| cold.offsets.0.wrapping_add(id as usize * cold.width);
    for (posting, ((&id, &row), &value)) in ids.iter().zip(rows).zip(values).enumerate() {
        if id as usize >= cold.dense_row_count {
            continue;
        }
        let prefetch_start = get_row_start(ids[(posting + PREFETCH_DISTANCE).min(ids.len() - 1)]);
        for line in 0..lanes.get_stride().div_ceil(CACHE_LINE_FLOATS).min(8) {
            prefetch(
                operation.get_weights(),
                prefetch_start.wrapping_add(line * CACHE_LINE_FLOATS),
            );
        }
        if lanes.get_stride() > 4 {
            prefetch(
                operation.get_weights(),
                prefetch_start.wrapping_add(lanes.get_label_count() - 1),
            );
        }
        let value = lanes.splat(value * factor);
        if cold.rows_per_token == 1 {
            visit_padded_row(
                lanes,
                get_row_start(id),
                row as usize * lanes.get_stride(),
                value,
                tail_mask,
                &mut operation,
            );
            continue;
        }
        for subrow in 0..cold.rows_per_token {
            let padded_index = (row as usize * cold.rows_per_token + subrow) * lanes.get_stride();
            visit_padded_row(
                lanes,
                get_row_start(id) + subrow * lanes.get_label_count(),
                padded_index,
                value,
                tail_mask,
                &mut operation,
            );
        }
    }
    operation
}

#[inline(always)]
fn visit_padded_row<L: Lanes, A: WeightOperation>(
    lanes: L,
    index: usize,
    padded_index: usize,
    value: L::V,
    tail_mask: L::V,
    operation: &mut A,
) {
    for offset in lanes.iter_offsets() {
        operation.apply_vector(
            lanes,
            index + offset,
            padded_index + offset,
            if offset + L::LEN < lanes.get_stride() { value } else { tail_mask * value },
        );
    }
}

/// Moves the short sparse rows from `postings.rows` to `postings.weights`, and adds their scores.
/// It uses several short loops, so that the state of each fits in registers.
#[simd]
fn flatten_rows<L: Lanes>(
    lanes: L,
    cold: ColdRows<'_>,
    postings: &mut ColdPostings,
    factor: f32,
    operation: &mut AddScores<'_>,
) {
    let ColdPostings { rows: source, weights: list, keeps_weights } = postings;
    let (cells, stride) = (bytemuck::cast_slice::<u32, f32>(cold.cells), lanes.get_stride() as u32);
    let lane_indices: <L::V as SimdFloat<L::S>>::Bits =
        SimdBase::from_fn(lanes.token(), |index| index as u32);
    let (ids, rows, values) = source.get_arrays_mut();
    let (mut bounds, mut kept_count) = ([[0; 2]; FLATTEN_ROWS], 0);
    for first in (0..ids.len()).step_by(FLATTEN_ROWS) {
        let end = ids.len().min(first + FLATTEN_ROWS);
        for (bounds, &id) in bounds.iter_mut().zip(&ids[first..end]) {
            *bounds = cold.get_bounds(id);
            cold.prefetch_row(bounds[0], operation.weights);
        }
        for &id in ids[end..].iter().take(FLATTEN_ROWS) {
            prefetch(cold.starts, (id as usize).wrapping_sub(cold.dense_row_count));
        }
        let list_start = if *keeps_weights { list.len() } else { 0 };
        list.set_len(list_start);
        let ([indices, padded_indices, list_values], mut len) =
            (list.reserve_spare::<{ (FLATTEN_ROWS + 1) * CACHE_LINE_FLOATS }>(), 0);
        for (&[start, row_end], posting) in bounds.iter().zip(first..end) {
            let (row, value) = (rows[posting], values[posting]);
            if !(1..=L::LEN as u32).contains(&(row_end - start)) {
                (ids[kept_count], rows[kept_count], values[kept_count]) =
                    (ids[posting], row, value);
                kept_count += 1;
                continue;
            }
            let offset = len % (FLATTEN_ROWS * CACHE_LINE_FLOATS);
            let row_cells =
                lanes.load_clipped(cells, start as usize).to_bits() + row.wrapping_mul(stride);
            lanes.store(L::V::from_bits(lane_indices + start), indices, offset);
            lanes.store(L::V::from_bits(row_cells), padded_indices, offset);
            lanes.store(lanes.splat(value), list_values, offset);
            len += (row_end - start) as usize;
        }
        list.set_len(list_start + len);
        operation.apply_list::<false>(list, list_start, cold.offsets.1, factor);
    }
    source.set_len(kept_count);
}
