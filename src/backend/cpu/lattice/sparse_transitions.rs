//! The exact Y × Y step for a model in which few pairs of labels have a weight.
//!
//! Every other pair has score 0, and so the same factor `c`. With `M` the matrix of factors:
//!
//! ```text
//! (x M)[j] = c * sum_i x[i] + sum_i x[i] * (M[i, j] - c)
//! ```
//!
//! `M - c` is stored in blocks of one SIMD vector of a row, and only blocks that contain a weight
//! are kept. The two sums cancel where `M[i, j]` is far below `c`. A row with such an entry is
//! therefore stored dense, as `M[i, j]`, and left out of the first sum.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::transitions::Factors;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};
use crate::backend::cpu::simd::matmul::InputRows;

/// With fewer labels, the dense product is as fast.
const MIN_LABELS: usize = 64;

/// A row that has a factor below this multiple of `c` is stored dense. Cancellation then amplifies
/// rounding errors by at most its inverse.
const MIN_FACTOR_RATIO: f32 = 1.0 / 16.0;

/// The number of rows that share each load of a block.
pub(crate) const TILE_ROWS: usize = 8;

/// The blocks of each column of a [`SparseMatrix`] are padded to a multiple of this, so that a
/// single row can use independent accumulators.
const UNROLL_BLOCKS: usize = 4;

/// The maximum number of outer products in one f32 sum.
const MAX_SUM_ROWS: usize = 2048;

/// A list of blocks, by column.
#[derive(Debug, Clone, Default)]
struct BlockIndex {
    /// For each vector of a row, its range in `rows`.
    columns: Vec<Range<usize>>,
    /// The row of each block.
    rows: Vec<u32>,
}

impl BlockIndex {
    /// Lists the blocks that contain `cells`, which are `(row, label)` pairs.
    fn new(shape: RowShape, cells: impl Iterator<Item = (u32, u32)>) -> Self {
        let lane_count = shape.instruction_set.get_lane_count();
        let mut columns = vec![Vec::new(); shape.stride / lane_count];
        cells.for_each(|(row, label)| columns[label as usize / lane_count].push(row));
        let mut index = Self::default();
        for mut rows in columns {
            rows.sort_unstable();
            rows.dedup();
            index.push_column(rows);
        }
        index
    }

    fn push_column(&mut self, rows: impl IntoIterator<Item = u32>) {
        let start = self.rows.len();
        self.rows.extend(rows);
        self.columns.push(start..self.rows.len());
    }
}

/// Whether a product multiplies by the matrix, as the forward pass does, or by its transpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Forward,
    Backward,
}

/// The pairs of labels that have a weight.
#[derive(Debug, Clone)]
pub(crate) struct SparsityPattern {
    shape: RowShape,
    /// `(previous label, label)`
    pairs: Vec<(u32, u32)>,
    /// The padded index of a cell without a weight.
    background_index: usize,
    /// Indexed by [`Direction`].
    blocks: [BlockIndex; 2],
}

impl SparsityPattern {
    /// Returns whether a pattern of `pair_count` pairs can be faster than the dense product.
    pub(super) fn is_applicable(shape: RowShape, pair_count: usize) -> bool {
        shape.label_count >= MIN_LABELS && 2 * pair_count <= shape.get_matrix_len()
    }

    /// `padded_indices` are the weights' indices in a `[Y, stride]` matrix, ascending. Returns
    /// `None` if the dense product is faster.
    pub(crate) fn new(shape: RowShape, padded_indices: &[u32]) -> Option<Self> {
        if !Self::is_applicable(shape, padded_indices.len()) {
            return None;
        }
        assert!(padded_indices.iter().all(|&index| (index as usize) < shape.get_matrix_len()));
        let stride = shape.stride as u32;
        let pairs = Vec::from_iter(padded_indices.iter().map(|i| (i / stride, i % stride)));
        let blocks = [
            BlockIndex::new(shape, pairs.iter().copied()),
            BlockIndex::new(shape, pairs.iter().map(|&(previous, label)| (label, previous))),
        ];
        let stored_len = blocks[0].rows.len() * shape.instruction_set.get_lane_count();
        let background_index =
            padded_indices.iter().zip(0..).take_while(|&(&index, rank)| index == rank).count();
        let pattern = Self { shape, pairs, background_index, blocks };
        (2 * stored_len <= shape.get_matrix_len()).then_some(pattern)
    }

    /// Returns the padded index of each SIMD vector that contains a weight, ascending.
    pub(super) fn list_vector_offsets(&self) -> Vec<u32> {
        let (stride, lane_count) =
            (self.shape.stride as u32, self.shape.instruction_set.get_lane_count() as u32);
        let get_offset =
            |&(previous, label): &(u32, u32)| previous * stride + label - label % lane_count;
        let mut offsets = Vec::from_iter(self.pairs.iter().map(get_offset));
        offsets.dedup();
        offsets
    }

    /// `sums[i, j] += factors[i, j]^power * sum_t left[t, i] * right[t, j]`, over the rows of
    /// `right`. Only the blocks that contain a weight are updated. `power` is 2 if `squared`, and
    /// otherwise 1.
    pub(super) fn add_outer_products(
        &self,
        left: &[f32],
        right: &[f32],
        factors: &[f32],
        squared: bool,
        scratch: &mut Scratch,
        sums: &mut [f32],
    ) {
        let (shape, index) = (self.shape, &self.blocks[Direction::Forward as usize]);
        let chunk_len = MAX_SUM_ROWS * shape.stride;
        for (left, right) in left.chunks(chunk_len).zip(right.chunks(chunk_len)) {
            let block_sums =
                scratch.resize_and_zero(index.rows.len() * shape.instruction_set.get_lane_count());
            dispatch!(any shape, outer_products_kernel(index, left, right, block_sums));
            dispatch!(any shape, add_blocks_kernel(index, block_sums, factors, squared, sums));
        }
    }
}

/// The factors of one [`Direction`], in the form that the module's documentation describes.
#[derive(Debug, Default)]
pub(super) struct SparseMatrix {
    index: BlockIndex,
    /// `[blocks, lanes]`
    values: Scratch,
    /// `[stride]`: `c`, or 0 for a row that is stored dense.
    backgrounds: Scratch,
}

impl SparseMatrix {
    pub(super) fn assign(
        &mut self,
        pattern: &SparsityPattern,
        direction: Direction,
        factors: &Factors,
    ) {
        let RowShape { label_count, stride, instruction_set } = pattern.shape;
        let (matrix, background) = (&*factors.forward, factors.forward[pattern.background_index]);
        let backgrounds = self.backgrounds.resize_and_zero(stride);
        backgrounds[..label_count].fill(background);
        for &(previous, label) in &pattern.pairs {
            if matrix[previous as usize * stride + label as usize] < MIN_FACTOR_RATIO * background {
                backgrounds[[previous, label][direction as usize] as usize] = 0.0;
            }
        }
        let is_dense = |row: &u32| backgrounds[*row as usize] == 0.0;
        let dense_rows = Vec::from_iter((0..label_count as u32).filter(is_dense));

        let (blocks, lane_count) =
            (&pattern.blocks[direction as usize], instruction_set.get_lane_count());
        let max_block_count =
            blocks.rows.len() + blocks.columns.len() * (dense_rows.len() + UNROLL_BLOCKS);
        let values = self.values.resize_and_zero(max_block_count * lane_count);
        let [row_step, label_step] = [[stride, 1], [1, stride]][direction as usize];
        self.index.columns.clear();
        self.index.rows.clear();
        for (column, first_label) in blocks.columns.iter().zip((0..).step_by(lane_count)) {
            let start = self.index.rows.len();
            let rows = blocks.rows[column.clone()].iter().filter(|row| !is_dense(row));
            self.index.rows.extend(rows.chain(&dense_rows));
            let column_values = values[start * lane_count..].chunks_exact_mut(lane_count);
            for (block, &row) in column_values.zip(&self.index.rows[start..]) {
                let row = row as usize;
                for (value, label) in block.iter_mut().zip(first_label..label_count) {
                    *value = matrix[row * row_step + label * label_step] - backgrounds[row];
                }
            }
            let end = self.index.rows.len().next_multiple_of(UNROLL_BLOCKS);
            self.index.rows.resize(end, 0);
            self.index.columns.push(start..end);
        }
    }

    /// Like [`multiply_rows`](crate::backend::cpu::simd::matmul::multiply_rows).
    pub(super) fn multiply_rows(
        &self,
        shape: RowShape,
        rows: &[usize],
        input: InputRows<'_>,
        output: &mut [f32],
        output_shift: usize,
    ) {
        assert_eq!(shape.stride, self.backgrounds.len());
        dispatch!(any shape, multiply_kernel(self, rows, input, output, output_shift));
    }
}

#[simd]
fn multiply_kernel<L: Lanes>(
    lanes: L,
    matrix: &SparseMatrix,
    rows: &[usize],
    input: InputRows<'_>,
    output: &mut [f32],
    output_shift: usize,
) {
    let (full_tiles, remainder) = rows.as_chunks::<TILE_ROWS>();
    let (quadruples, remainder) = remainder.as_chunks::<4>();
    let (pairs, remainder) = remainder.as_chunks::<2>();
    for &rows in full_tiles {
        multiply_tile::<L, TILE_ROWS, 1>(lanes, matrix, rows, input, output, output_shift);
    }
    for &rows in quadruples {
        multiply_tile::<L, 4, 2>(lanes, matrix, rows, input, output, output_shift);
    }
    for &rows in pairs {
        multiply_tile::<L, 2, UNROLL_BLOCKS>(lanes, matrix, rows, input, output, output_shift);
    }
    for &row in remainder {
        multiply_tile::<L, 1, UNROLL_BLOCKS>(lanes, matrix, [row], input, output, output_shift);
    }
}

/// Multiplies `R` rows, with `U` accumulators for each.
#[inline(always)]
fn multiply_tile<L: Lanes, const R: usize, const U: usize>(
    lanes: L,
    matrix: &SparseMatrix,
    rows: [usize; R],
    input: InputRows<'_>,
    output: &mut [f32],
    output_shift: usize,
) {
    let (backgrounds, values) = (&*matrix.backgrounds, &*matrix.values);
    let mut background_sums = [lanes.splat(0.0); R];
    for offset in lanes.iter_offsets() {
        for (sum, row) in background_sums.iter_mut().zip(rows) {
            let row = lanes.get_row(input.values.unwrap_or(output), row + input.shift);
            *sum = lanes.load(row, offset).mul_add(lanes.load(backgrounds, offset), *sum);
        }
    }
    let mut background_totals = [0.0; R];
    for (total, sum) in background_totals.iter_mut().zip(background_sums) {
        *total = sum.reduce_sum();
    }
    for (column, offset) in matrix.index.columns.iter().zip(lanes.iter_offsets()) {
        let (mut inputs, mut sums) = ([&[][..]; R], [[lanes.splat(0.0); U]; R]);
        for r in 0..R {
            inputs[r] = lanes.get_row(input.values.unwrap_or(output), rows[r] + input.shift);
            sums[r][0] = lanes.splat(background_totals[r]);
        }
        let (labels, _) = matrix.index.rows[column.clone()].as_chunks::<U>();
        let blocks = values[column.start * L::LEN..].chunks_exact(U * L::LEN);
        for (labels, blocks) in labels.iter().zip(blocks) {
            for (u, &label) in labels.iter().enumerate() {
                let block = lanes.load(blocks, u * L::LEN);
                for r in 0..R {
                    // SAFETY: a block's row is below the pattern's stride, which `multiply_rows`
                    // asserts to be the length of `inputs[r]`.
                    let x = unsafe { *inputs[r].get_unchecked(label as usize) };
                    sums[r][u] = lanes.splat(x).mul_add(block, sums[r][u]);
                }
            }
        }
        for r in 0..R {
            let mut total = sums[r][0];
            for &sum in &sums[r][1..] {
                total += sum;
            }
            lanes.store(total, output, (rows[r] + output_shift) * lanes.get_stride() + offset);
        }
    }
}

#[simd]
fn outer_products_kernel<L: Lanes>(
    lanes: L,
    index: &BlockIndex,
    left: &[f32],
    right: &[f32],
    block_sums: &mut [f32],
) {
    let row_count = right.len() / lanes.get_stride();
    let tiled_count = row_count - row_count % TILE_ROWS;
    for row in (0..tiled_count).step_by(TILE_ROWS) {
        add_outer_product_tile::<L, TILE_ROWS>(lanes, index, left, right, row, block_sums);
    }
    for row in tiled_count..row_count {
        add_outer_product_tile::<L, 1>(lanes, index, left, right, row, block_sums);
    }
}

/// Adds the outer products of the `R` rows from `first_row` to `block_sums`.
#[inline(always)]
fn add_outer_product_tile<L: Lanes, const R: usize>(
    lanes: L,
    index: &BlockIndex,
    left: &[f32],
    right: &[f32],
    first_row: usize,
    block_sums: &mut [f32],
) {
    let mut left_rows = [&[][..]; R];
    for (r, row) in left_rows.iter_mut().enumerate() {
        *row = lanes.get_row(left, first_row + r);
    }
    for (column, offset) in index.columns.iter().zip(lanes.iter_offsets()) {
        let mut right_vectors = [lanes.splat(0.0); R];
        for (r, vector) in right_vectors.iter_mut().enumerate() {
            *vector = lanes.load(right, (first_row + r) * lanes.get_stride() + offset);
        }
        let blocks = block_sums[column.start * L::LEN..].chunks_exact_mut(L::LEN);
        for (&label, block) in index.rows[column.clone()].iter().zip(blocks) {
            // Two accumulators halve the dependency chain.
            let mut sums = [lanes.load(block, 0), lanes.splat(0.0)];
            for r in 0..R {
                let left_value = lanes.splat(left_rows[r][label as usize]);
                sums[r % 2] = left_value.mul_add(right_vectors[r], sums[r % 2]);
            }
            lanes.store(sums[0] + sums[1], block, 0);
        }
    }
}

#[simd]
fn add_blocks_kernel<L: Lanes>(
    lanes: L,
    index: &BlockIndex,
    block_sums: &[f32],
    factors: &[f32],
    squared: bool,
    sums: &mut [f32],
) {
    for (column, offset) in index.columns.iter().zip(lanes.iter_offsets()) {
        for block in column.clone() {
            let cell = index.rows[block] as usize * lanes.get_stride() + offset;
            let factor = lanes.load(factors, cell);
            let factor = if squared { factor * factor } else { factor };
            let sum =
                lanes.load(block_sums, block * L::LEN).mul_add(factor, lanes.load(sums, cell));
            lanes.store(sum, sums, cell);
        }
    }
}
