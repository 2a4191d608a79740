//! Matrix products for dense attributes: those that every token has, such as the elements of an
//! embedding.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch, for_each_tile};
use crate::backend::cpu::simd::matmul::{LeftOperand, compute_tile};

/// The number of tokens per block, chosen so that their values fit in the cache.
const BLOCK_TOKENS: usize = 48;

/// Returns whether a register tile can have six rows instead of three.
#[inline(always)]
fn is_narrow<L: Lanes>(lanes: L) -> bool {
    lanes.get_stride() <= 2 * L::LEN
}

/// The values of attributes `0..column_count`, for consecutive tokens.
#[derive(Debug, Clone, Copy)]
pub(super) struct DenseMatrix<'a> {
    pub(crate) values: &'a [f32],
    /// The offset of each token's values in `values`.
    pub(crate) starts: &'a [u64],
    pub(super) column_count: usize,
}

impl DenseMatrix<'_> {
    /// `scores[t] += scale * sum_k values[t, k] * weights[k]`
    pub(super) fn add_scores(
        self,
        shape: RowShape,
        weights: &[f32],
        scale: f32,
        scores: &mut [f32],
    ) {
        dispatch!(any shape, dense_scores_kernel(self, weights, scale, scores));
    }

    /// `sums[k] += sum_t values[t, k] * residuals[t]`, with `values²` if `squared`.
    pub(crate) fn add_gradient(
        self,
        shape: RowShape,
        residuals: &[f32],
        squared: bool,
        sums: &mut [f32],
    ) {
        let mut packed = Vec::with_capacity(BLOCK_TOKENS * self.column_count);
        for (starts, residuals) in
            self.starts.chunks(BLOCK_TOKENS).zip(residuals.chunks(BLOCK_TOKENS * shape.stride))
        {
            packed.clear();
            starts.iter().for_each(|&start| {
                packed.extend_from_slice(&self.values[start as usize..][..self.column_count])
            });
            if squared {
                packed.iter_mut().for_each(|x| *x *= *x);
            }
            dispatch!(any shape, dense_gradient_kernel(
                &packed,
                starts.len(),
                residuals,
                &mut sums[..self.column_count * shape.stride],
            ));
        }
    }
}

/// Adds `scale * tile` to `output` at `column`. Tile rows past the end of `output` are ignored.
#[inline(always)]
fn add_tile<L: Lanes, const R: usize, const W: usize>(
    lanes: L,
    tile: [[L::V; W]; R],
    scale: f32,
    output: &mut [f32],
    column: usize,
) {
    for (sums, output) in tile.into_iter().zip(output.chunks_exact_mut(lanes.get_stride())) {
        for (index, sum) in sums.into_iter().enumerate() {
            let offset = column + index * L::LEN;
            lanes.store(
                sum.mul_add(lanes.splat(scale), lanes.load(output, offset)),
                output,
                offset,
            );
        }
    }
}

#[simd]
fn dense_scores_kernel<L: Lanes>(
    lanes: L,
    matrix: DenseMatrix<'_>,
    weights: &[f32],
    scale: f32,
    scores: &mut [f32],
) {
    let scores = &mut scores[..matrix.starts.len() * lanes.get_stride()];
    match is_narrow(lanes) {
        true => add_score_tiles::<L, 6>(lanes, matrix, weights, scale, scores),
        false => add_score_tiles::<L, 3>(lanes, matrix, weights, scale, scores),
    }
}

#[inline(always)]
fn add_score_tiles<L: Lanes, const R: usize>(
    lanes: L,
    matrix: DenseMatrix<'_>,
    weights: &[f32],
    scale: f32,
    scores: &mut [f32],
) {
    for (starts, scores) in matrix.starts.chunks(R).zip(scores.chunks_mut(R * lanes.get_stride())) {
        // A partial last tile is filled by repeating its last row; `add_tile` ignores the
        // duplicates.
        let starts = std::array::from_fn(|row| starts[row.min(starts.len() - 1)] as usize);
        let left = LeftOperand { values: matrix.values, starts, step: 1 };
        for_each_tile!(lanes, 3, |W, column| {
            add_tile(
                lanes,
                compute_tile::<L, R, W, false>(
                    lanes,
                    left,
                    &weights[column..],
                    lanes.get_stride(),
                    matrix.column_count,
                ),
                scale,
                scores,
                column,
            );
        });
    }
}

#[simd]
fn dense_gradient_kernel<L: Lanes>(
    lanes: L,
    values: &[f32],
    token_count: usize,
    residuals: &[f32],
    sums: &mut [f32],
) {
    match is_narrow(lanes) {
        true => add_gradient_tiles::<L, 6>(lanes, values, token_count, residuals, sums),
        false => add_gradient_tiles::<L, 3>(lanes, values, token_count, residuals, sums),
    }
}

#[inline(always)]
fn add_gradient_tiles<L: Lanes, const R: usize>(
    lanes: L,
    values: &[f32],
    token_count: usize,
    residuals: &[f32],
    sums: &mut [f32],
) {
    let column_count = values.len() / token_count;
    for (sums, first) in sums.chunks_mut(R * lanes.get_stride()).zip((0..).step_by(R)) {
        let left = LeftOperand {
            values,
            starts: std::array::from_fn(|row| (first + row).min(column_count - 1)),
            step: column_count,
        };
        for_each_tile!(lanes, 3, |W, column| {
            add_tile(
                lanes,
                compute_tile::<L, R, W, false>(
                    lanes,
                    left,
                    &residuals[column..],
                    lanes.get_stride(),
                    token_count,
                ),
                1.0,
                sums,
                column,
            );
        });
    }
}
