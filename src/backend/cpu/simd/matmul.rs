//! The Y × Y step as a matrix product, in the sum-product or max-plus semiring.
//!
//! The forward and backward recursions (the rows of a few sequences times the transition matrix),
//! the transition gradient (a sum of outer products) and Viterbi all use the same register-tiled
//! kernel.

use fearless_simd::prelude::*;

use super::lanes::{Lanes, for_each_tile};

/// A left operand: element `k` of row `r` is `values[starts[r] + k * step]`.
#[derive(Clone, Copy)]
pub(crate) struct LeftOperand<'a, const R: usize> {
    pub(crate) values: &'a [f32],
    pub(crate) starts: [usize; R],
    pub(crate) step: usize,
}

/// `tile[r][w] = sum_k left[r][k] * right[k][w]` for `k < depth`, where the rows of `right` are
/// `row_stride` apart. With `MAX`, maximum replaces the sum and addition replaces the product.
#[inline(always)]
pub(crate) fn compute_tile<L: Lanes, const R: usize, const W: usize, const MAX: bool>(
    lanes: L,
    left: LeftOperand<'_, R>,
    right: &[f32],
    row_stride: usize,
    depth: usize,
) -> [[L::V; W]; R] {
    let mut sums = [[lanes.splat(if MAX { f32::NEG_INFINITY } else { 0.0 }); W]; R];
    let Some(last) = depth.checked_sub(1) else { return sums };
    assert!(last * row_stride + W * L::LEN <= right.len());
    for start in left.starts {
        assert!(start + last * left.step < left.values.len());
    }
    for k in 0..depth {
        // SAFETY: `k <= last`, and the first assertion covers the row of `last`.
        let row = unsafe { right.get_unchecked(k * row_stride..k * row_stride + W * L::LEN) };
        let mut right_vectors = [lanes.splat(0.0); W];
        for (w, y) in right_vectors.iter_mut().enumerate() {
            *y = lanes.load(row, w * L::LEN);
        }
        for (sums, start) in sums.iter_mut().zip(left.starts) {
            // SAFETY: `k <= last`, and the second assertion covers element `last` of every row.
            let x = lanes.splat(unsafe { *left.values.get_unchecked(start + k * left.step) });
            for w in 0..W {
                sums[w] = if MAX {
                    sums[w].max(x + right_vectors[w])
                } else {
                    x.mul_add(right_vectors[w], sums[w])
                };
            }
        }
    }
    sums
}

/// Computes `W` vectors at `column` of `row` times the `[Y, stride]` `matrix`. The two halves of
/// the sum use independent accumulators, because a single row is bound by addition latency.
#[inline(always)]
pub(crate) fn compute_row_tile<L: Lanes, const W: usize, const MAX: bool>(
    lanes: L,
    row: &[f32],
    matrix: &[f32],
    column: usize,
) -> [L::V; W] {
    let half = lanes.get_label_count() / 2;
    let left = |start| LeftOperand { values: row, starts: [start], step: 1 };
    let [mut low] =
        compute_tile::<L, 1, W, MAX>(lanes, left(0), &matrix[column..], lanes.get_stride(), half);
    let [high] = compute_tile::<L, 1, W, MAX>(
        lanes,
        left(half),
        &matrix[half * lanes.get_stride() + column..],
        lanes.get_stride(),
        lanes.get_label_count() - half,
    );
    for w in 0..W {
        low[w] = if MAX { low[w].max(high[w]) } else { low[w] + high[w] };
    }
    low
}

#[inline(always)]
fn store_tile<L: Lanes, const W: usize>(
    lanes: L,
    tile: [L::V; W],
    output: &mut [f32],
    offset: usize,
) {
    let output = &mut output[offset..][..W * L::LEN];
    for (w, x) in tile.into_iter().enumerate() {
        lanes.store(x, output, w * L::LEN);
    }
}

/// The left operand of [`multiply_rows`].
#[derive(Clone, Copy)]
pub(crate) struct InputRows<'a> {
    /// The rows; `None` to read them from the output.
    pub(crate) values: Option<&'a [f32]>,
    /// The offset that is added to each row index.
    pub(crate) shift: usize,
}

/// `output[row + output_shift] = input.values[row + input.shift] * matrix` for each of `rows`.
#[inline(always)]
pub(crate) fn multiply_rows<L: Lanes>(
    lanes: L,
    rows: &[usize],
    input: InputRows<'_>,
    matrix: &[f32],
    output: &mut [f32],
    output_shift: usize,
) {
    let mut column = 0;
    if lanes.get_stride() > 8 * L::LEN && rows.len() >= 4 {
        // A panel two vectors wide stays in the L1 cache while it is multiplied by all rows.
        while column + 2 * L::LEN <= lanes.get_stride() {
            multiply_panel::<L, 6, 2>(lanes, rows, input, matrix, output, output_shift, column);
            column += 2 * L::LEN;
        }
        if column < lanes.get_stride() {
            multiply_panel::<L, 6, 1>(lanes, rows, input, matrix, output, output_shift, column);
        }
        return;
    }
    for_each_tile!(lanes, 3, |W, column| {
        // Nine to twelve accumulators hide addition latency and leave registers for the operands.
        if W < 3 {
            multiply_panel::<L, 6, W>(lanes, rows, input, matrix, output, output_shift, column);
        } else {
            multiply_panel::<L, 4, W>(lanes, rows, input, matrix, output, output_shift, column);
        }
    });
}

/// Computes `W` vectors at `column` for all `rows`: in tiles of `R` rows, then of 3, 2 and 1.
#[inline(always)]
fn multiply_panel<L: Lanes, const R: usize, const W: usize>(
    lanes: L,
    rows: &[usize],
    input: InputRows<'_>,
    matrix: &[f32],
    output: &mut [f32],
    output_shift: usize,
    column: usize,
) {
    let (full_tiles, remainder) = rows.as_chunks::<R>();
    let (triples, remainder) = remainder.as_chunks::<3>();
    let (pairs, remainder) = remainder.as_chunks::<2>();
    for rows in full_tiles {
        multiply_tile::<L, R, W>(lanes, rows, input, matrix, output, output_shift, column);
    }
    for rows in triples {
        multiply_tile::<L, 3, W>(lanes, rows, input, matrix, output, output_shift, column);
    }
    for rows in pairs {
        multiply_tile::<L, 2, W>(lanes, rows, input, matrix, output, output_shift, column);
    }
    for row in remainder {
        let sums = compute_row_tile::<L, W, false>(
            lanes,
            lanes.get_row(input.values.unwrap_or(output), row + input.shift),
            matrix,
            column,
        );
        store_tile(lanes, sums, output, (row + output_shift) * lanes.get_stride() + column);
    }
}

#[inline(always)]
fn multiply_tile<L: Lanes, const R: usize, const W: usize>(
    lanes: L,
    rows: &[usize; R],
    input: InputRows<'_>,
    matrix: &[f32],
    output: &mut [f32],
    output_shift: usize,
    column: usize,
) {
    let InputRows { values: input, shift: input_shift } = input;
    let mut left = LeftOperand { values: input.unwrap_or(output), starts: *rows, step: 1 };
    for start in &mut left.starts {
        *start = (*start + input_shift) * lanes.get_stride();
    }
    let sums = compute_tile::<L, R, W, false>(
        lanes,
        left,
        &matrix[column..],
        lanes.get_stride(),
        lanes.get_label_count(),
    );
    for r in 0..R {
        store_tile(lanes, sums[r], output, (rows[r] + output_shift) * lanes.get_stride() + column);
    }
}

/// `sums[i, j] += factors[i, j] * sum_t left[t, i] * right[t, j]`, over the rows of `right`.
#[inline(always)]
pub(crate) fn add_outer_products<L: Lanes>(
    lanes: L,
    left: &[f32],
    right: &[f32],
    factors: &[f32],
    sums: &mut [f32],
) {
    /// This many rows of one tile's columns fit in the L1 cache.
    const BLOCK_ROWS: usize = 128;
    let stride = lanes.get_stride();
    for (left, right) in left.chunks(BLOCK_ROWS * stride).zip(right.chunks(BLOCK_ROWS * stride)) {
        for_each_tile!(lanes, 3, |W, column| {
            // The stride is a multiple of 4, so the last tile may read padding but stays within the
            // row.
            for i in (0..lanes.get_label_count()).step_by(4) {
                let left =
                    LeftOperand { values: left, starts: [i, i + 1, i + 2, i + 3], step: stride };
                let outer = compute_tile::<L, 4, W, false>(
                    lanes,
                    left,
                    &right[column..],
                    stride,
                    right.len() / stride,
                );
                for (r, outer) in outer.into_iter().enumerate() {
                    if i + r < lanes.get_label_count() {
                        for (w, x) in outer.into_iter().enumerate() {
                            let offset = (i + r) * stride + column + w * L::LEN;
                            lanes.store(
                                x.mul_add(lanes.load(factors, offset), lanes.load(sums, offset)),
                                sums,
                                offset,
                            );
                        }
                    }
                }
            }
        });
    }
}
