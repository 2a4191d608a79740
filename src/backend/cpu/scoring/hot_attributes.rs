//! Sparse products for hot attributes: attributes times weights give the scores, and attributes
//! times residuals give the gradient. The kernels process one token at a time, and keep that
//! token's row in registers.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::dense_attributes::DenseMatrix;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch, for_each_tile};
use crate::corpus::Rows;
use crate::support::memory::prefetch;

/// Up to this stride, a padded row is little larger than a sparse row and much faster to process.
pub(crate) const SHORT_STRIDE: usize = 4;

/// From this stride on, skipping a cold attribute or a tile of zero residuals repays a branch.
const MIN_WIDE_STRIDE: usize = 40;

/// With short rows, the padded weights also include the rare attributes. Rows are prefetched if the
/// padded weights have more floats than this.
const PREFETCH_THRESHOLD_FLOATS: usize = 1 << 18;
/// The prefetch distance, in attribute occurrences.
const PREFETCH_DISTANCE: usize = 96;

/// The attributes of consecutive tokens.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TokenAttributes<'a> {
    starts: &'a [u64],
    pub(crate) ids: &'a [u32],
    pub(crate) values: Option<&'a [f32]>,
    /// The number of leading attributes of each token that [`DenseMatrix`] processes.
    dense_count: usize,
}

impl<'a> TokenAttributes<'a> {
    pub(crate) fn new(rows: &'a Rows, tokens: Range<usize>, dense_count: usize) -> Self {
        Self {
            starts: &rows.starts[tokens.start..=tokens.end],
            ids: &rows.ids,
            values: rows.values.as_deref(),
            dense_count,
        }
    }

    pub(crate) fn len(self) -> usize {
        self.starts.len() - 1
    }

    /// Splits the tokens into chunks of at most `len` tokens.
    pub(crate) fn chunks(self, len: usize) -> impl Iterator<Item = Self> {
        let token_count = self.len();
        (0..token_count).step_by(len).map(move |first| Self {
            starts: &self.starts[first..=token_count.min(first + len)],
            ..self
        })
    }

    pub(super) fn get_posting_count(self) -> usize {
        (self.starts[self.starts.len() - 1] - self.starts[0]) as usize
    }

    /// Iterates over each token's range in `ids` and `values`, excluding the dense attributes.
    #[inline(always)]
    pub(super) fn iter_id_ranges(self) -> impl Iterator<Item = Range<usize>> {
        self.starts
            .windows(2)
            .map(move |id_range| id_range[0] as usize + self.dense_count..id_range[1] as usize)
    }

    /// Returns the values of the dense attributes, if there are any.
    fn get_dense_matrix(self) -> Option<DenseMatrix<'a>> {
        let values = self.values.filter(|_| self.dense_count > 0)?;
        Some(DenseMatrix {
            values,
            starts: &self.starts[..self.starts.len() - 1],
            column_count: self.dense_count,
        })
    }
}

/// A buffer for the hot attributes of one token.
#[derive(Default)]
struct HotSelection {
    ids: Vec<u32>,
    values: Vec<f32>,
}

impl HotSelection {
    /// Returns the ids and values in `id_range`. With wide rows, it omits the cold attributes.
    #[inline(always)]
    fn select<'a, L: Lanes>(
        &'a mut self,
        lanes: L,
        tokens: TokenAttributes<'a>,
        id_range: Range<usize>,
        hot_count: usize,
    ) -> (&'a [u32], Option<&'a [f32]>) {
        let (ids, values) = (&tokens.ids[id_range.clone()], tokens.values.map(|it| &it[id_range]));
        if lanes.get_stride() < MIN_WIDE_STRIDE {
            return (ids, values);
        }
        self.copy_hot(ids, values, hot_count);
        (&self.ids, values.map(|_| &self.values[..]))
    }

    fn copy_hot(&mut self, ids: &[u32], values: Option<&[f32]>, hot_count: usize) {
        self.ids.resize(ids.len(), 0);
        self.values.resize(ids.len(), 0.0);
        let mut len = 0;
        for (index, &id) in ids.iter().enumerate() {
            (self.ids[len], self.values[len]) = (id, values.map_or(1.0, |values| values[index]));
            len += usize::from((id as usize) < hot_count);
        }
        self.ids.truncate(len);
    }
}

/// Returns whether `tile` of a row of residuals can be skipped. Estimated marginals are sparse.
#[inline(always)]
fn is_zero_tile<L: Lanes, const W: usize>(lanes: L, tile: [L::V; W]) -> bool {
    if lanes.get_stride() < MIN_WIDE_STRIDE {
        return false;
    }
    let mut sum = lanes.splat(0.0);
    for vector in tile {
        sum += vector.abs();
    }
    sum.simd_eq(lanes.splat(0.0)).all_true()
}

/// Maps an attribute id to its padded row. Cold attributes map to the dummy rows.
#[derive(Clone, Copy)]
struct RowIndexer {
    hot_count: u32,
    mask: u32,
}

impl RowIndexer {
    /// `len` is the buffer length in floats, and its first `hot_count` rows are hot. If
    /// `is_output`, cold attributes are distributed over all dummy rows (a power of two), so that
    /// consecutive additions have no store-to-load dependency.
    #[inline(always)]
    fn new<L: Lanes>(lanes: L, len: usize, hot_count: usize, is_output: bool) -> Self {
        let row_count = len / lanes.get_stride();
        assert!(hot_count < row_count && u32::try_from(row_count).is_ok());
        Self {
            hot_count: hot_count as u32,
            mask: if is_output { (row_count - hot_count - 1) as u32 } else { 0 },
        }
    }

    /// Returns the range of `W` vectors at `column` in the row of `id`. If that tile is within a
    /// row, the range is within the `len` passed to [`Self::new`], because the row index is at most
    /// `hot_count + mask`.
    #[inline(always)]
    fn get_tile_range<L: Lanes, const W: usize>(
        self,
        lanes: L,
        id: u32,
        column: usize,
    ) -> Range<usize> {
        let start =
            id.min(self.hot_count + (id & self.mask)) as usize * lanes.get_stride() + column;
        start..start + W * L::LEN
    }
}

/// `scores[t] = base + scale * sum(value * hot[id])`. Rows from `hot_count` onwards must be zero.
pub(super) fn compute_hot_scores(
    shape: RowShape,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    hot: &[f32],
    base: &[f32],
    scale: f32,
    scores: &mut [f32],
) {
    dispatch!(shape, hot_scores_kernel(tokens, hot_count, hot, base, scale, scores));
    if let Some(matrix) = tokens.get_dense_matrix() {
        matrix.add_scores(shape, hot, scale, scores);
    }
}

#[simd]
fn hot_scores_kernel<L: Lanes>(
    lanes: L,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    hot: &[f32],
    base: &[f32],
    scale: f32,
    scores: &mut [f32],
) {
    let indexer = RowIndexer::new(lanes, hot.len(), hot_count, false);
    let all_ids = &tokens.ids[..tokens.starts[tokens.starts.len() - 1] as usize];
    let should_prefetch =
        lanes.get_stride() <= SHORT_STRIDE && hot.len() > PREFETCH_THRESHOLD_FLOATS;
    let mut selection = HotSelection::default();
    for (id_range, scores) in
        tokens.iter_id_ranges().zip(scores.chunks_exact_mut(lanes.get_stride()))
    {
        let (ids, values) = selection.select(lanes, tokens, id_range.clone(), hot_count);
        if should_prefetch
            && let Some(upcoming_ids) =
                all_ids.get(id_range.start + PREFETCH_DISTANCE..id_range.end + PREFETCH_DISTANCE)
        {
            for &id in upcoming_ids {
                prefetch(hot, id as usize * lanes.get_stride());
            }
        }
        for_each_tile!(lanes, 4, |W, column| {
            let mut sums = [lanes.splat(0.0); W];
            if let Some(values) = values {
                for (&id, &value) in ids.iter().zip(values) {
                    let row = &hot[indexer.get_tile_range::<L, W>(lanes, id, column)];
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = lanes.load(row, index * L::LEN).mul_add(lanes.splat(value), *sum);
                    }
                }
            } else {
                for &id in ids {
                    // SAFETY: `indexer` was built from `hot.len()`, and each tile is within a row.
                    let row = unsafe {
                        hot.get_unchecked(indexer.get_tile_range::<L, W>(lanes, id, column))
                    };
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum += lanes.load(row, index * L::LEN);
                    }
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                let offset = column + index * L::LEN;
                lanes.store(
                    sum.mul_add(lanes.splat(scale), lanes.load(base, offset)),
                    scores,
                    offset,
                );
            }
        });
    }
}

/// `hot[id] += value * residuals[t]`, with `value²` if `squared`. Rows from `hot_count` onwards are
/// dummy rows that receive the terms of cold attributes.
pub(crate) fn scatter_hot_gradient(
    shape: RowShape,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    residuals: &[f32],
    squared: bool,
    hot: &mut [f32],
) {
    dispatch!(shape, hot_gradient_kernel(tokens, hot_count, residuals, squared, hot));
    if let Some(matrix) = tokens.get_dense_matrix() {
        matrix.add_gradient(shape, residuals, squared, hot);
    }
}

#[simd]
fn hot_gradient_kernel<L: Lanes>(
    lanes: L,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    residuals: &[f32],
    squared: bool,
    hot: &mut [f32],
) {
    let indexer = RowIndexer::new(lanes, hot.len(), hot_count, true);
    let mut selection = HotSelection::default();
    for (id_range, residual) in
        tokens.iter_id_ranges().zip(residuals.chunks_exact(lanes.get_stride()))
    {
        let (ids, values) = selection.select(lanes, tokens, id_range, hot_count);
        for_each_tile!(lanes, 4, |W, column| {
            let mut residual_tile = [lanes.splat(0.0); W];
            for (index, residual_vector) in residual_tile.iter_mut().enumerate() {
                *residual_vector = lanes.load(residual, column + index * L::LEN);
            }
            let ids = if is_zero_tile(lanes, residual_tile) { &[] } else { ids };
            if let Some(values) = values {
                for (&id, &value) in ids.iter().zip(values) {
                    let value = lanes.splat(if squared { value * value } else { value });
                    let row = &mut hot[indexer.get_tile_range::<L, W>(lanes, id, column)];
                    for (index, residual_vector) in residual_tile.into_iter().enumerate() {
                        lanes.store(
                            residual_vector.mul_add(value, lanes.load(row, index * L::LEN)),
                            row,
                            index * L::LEN,
                        );
                    }
                }
            } else {
                for &id in ids {
                    // SAFETY: `indexer` was built from `hot.len()`, and each tile is within a row.
                    let row = unsafe {
                        hot.get_unchecked_mut(indexer.get_tile_range::<L, W>(lanes, id, column))
                    };
                    for (index, residual_vector) in residual_tile.into_iter().enumerate() {
                        lanes.store(
                            residual_vector + lanes.load(row, index * L::LEN),
                            row,
                            index * L::LEN,
                        );
                    }
                }
            }
        });
    }
}

/// `hot[id] += factor * value * residuals[t] * mask[id]`. Returns the change in `|hot|²`.
pub(crate) fn update_hot_weights(
    shape: RowShape,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    residuals: &[f32],
    factor: f32,
    mask: &[f32],
    hot: &mut [f32],
) -> f64 {
    let squared_norm_change =
        dispatch!(shape, hot_update_kernel(tokens, hot_count, residuals, factor, mask, hot));
    let Some(matrix) = tokens.get_dense_matrix() else { return squared_norm_change };
    let mut gradient = vec![0.0; matrix.column_count * shape.stride];
    matrix.add_gradient(shape, residuals, false, &mut gradient);
    let offsets =
        Vec::from_iter((0..gradient.len() as u32).step_by(shape.instruction_set.get_lane_count()));
    squared_norm_change + update_head_weights(shape, &offsets, &gradient, factor, mask, hot)
}

#[simd]
fn hot_update_kernel<L: Lanes>(
    lanes: L,
    tokens: TokenAttributes<'_>,
    hot_count: usize,
    residuals: &[f32],
    factor: f32,
    mask: &[f32],
    hot: &mut [f32],
) -> f64 {
    let indexer = RowIndexer::new(lanes, hot.len(), hot_count, true);
    let (mut squared_norm_change, mut selection) = (lanes.splat(0.0), HotSelection::default());
    for (id_range, residual) in
        tokens.iter_id_ranges().zip(residuals.chunks_exact(lanes.get_stride()))
    {
        let (ids, values) = selection.select(lanes, tokens, id_range, hot_count);
        for_each_tile!(lanes, 4, |W, column| {
            let (mut residual_tile, mut norm_changes) =
                ([lanes.splat(0.0); W], [lanes.splat(0.0); W]);
            for (index, residual_vector) in residual_tile.iter_mut().enumerate() {
                *residual_vector =
                    lanes.load(residual, column + index * L::LEN) * lanes.splat(factor);
            }
            let ids = if is_zero_tile(lanes, residual_tile) { &[] } else { ids };
            for (posting, &id) in ids.iter().enumerate() {
                let tile = indexer.get_tile_range::<L, W>(lanes, id, column);
                let (row, mask) = (&mut hot[tile.clone()], &mask[tile]);
                for index in 0..W {
                    let mut change = residual_tile[index] * lanes.load(mask, index * L::LEN);
                    if let Some(values) = values {
                        change *= lanes.splat(values[posting]);
                    }
                    let old = lanes.load(row, index * L::LEN);
                    let new = old + change;
                    norm_changes[index] = change.mul_add(old + new, norm_changes[index]);
                    lanes.store(new, row, index * L::LEN);
                }
            }
            for norm_change in norm_changes {
                squared_norm_change += norm_change;
            }
        });
    }
    f64::from(squared_norm_change.reduce_sum())
}

/// `padded_weights += factor * head * mask`, for the SIMD vectors at `offsets`. Returns the change
/// in `|padded_weights|²`.
pub(crate) fn update_head_weights(
    shape: RowShape,
    offsets: &[u32],
    head: &[f32],
    factor: f32,
    mask: &[f32],
    padded_weights: &mut [f32],
) -> f64 {
    dispatch!(any shape, head_update_kernel(offsets, head, factor, mask, padded_weights))
}

#[simd]
fn head_update_kernel<L: Lanes>(
    lanes: L,
    offsets: &[u32],
    residuals: &[f32],
    factor: f32,
    mask: &[f32],
    padded_weights: &mut [f32],
) -> f64 {
    let mut squared_norm_change = lanes.splat(0.0);
    for offset in offsets.iter().map(|&offset| offset as usize) {
        let change = lanes.load(residuals, offset) * lanes.load(mask, offset) * lanes.splat(factor);
        let old = lanes.load(padded_weights, offset);
        squared_norm_change += change * (old + old + change);
        lanes.store(old + change, padded_weights, offset);
    }
    f64::from(squared_norm_change.reduce_sum())
}
