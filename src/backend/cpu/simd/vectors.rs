//! `axpy` and `dot`, and the fixed partition of a vector into chunks for parallel processing.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use rayon::prelude::*;

use super::lanes::{Lanes, RowShape, dispatch};

/// The number of products accumulated in f32 before they are added to an f64 sum. A few arrays of
/// this length fit in the L1 cache.
pub(crate) const BLOCK_LEN: usize = 1024;

/// The number of elements in one parallel task. Partial sums are per chunk, not per thread, so
/// results are independent of the thread count.
pub(crate) const CHUNK_LEN: usize = 32 * BLOCK_LEN;

pub(crate) fn axpy(shape: RowShape, a: f32, x: &[f32], y: &mut [f32]) {
    let chunks = y.par_chunks_mut(CHUNK_LEN).zip(x.par_chunks(CHUNK_LEN));
    chunks.for_each(|(y, x)| add_scaled(shape, a, x, y));
}

pub(crate) fn dot(shape: RowShape, x: &[f32], y: &[f32]) -> f64 {
    let chunks = x.par_chunks(CHUNK_LEN).zip(y.par_chunks(CHUNK_LEN));
    let sums: Vec<f64> = chunks.map(|(x, y)| dispatch!(any shape, dot_kernel(x, y))).collect();
    sums.iter().sum()
}

/// `y += a * x` on the calling thread. A trailing partial SIMD vector is ignored.
pub(crate) fn add_scaled(shape: RowShape, a: f32, x: &[f32], y: &mut [f32]) {
    dispatch!(any shape, axpy_kernel(a, x, y));
}

/// `y += x` on the calling thread, converting `x` to f64.
pub(crate) fn add_widened(shape: RowShape, x: &[f32], y: &mut [f64]) {
    dispatch!(any shape, add_widened_kernel(x, y));
}

/// Zeroes the SIMD vectors of `x` at `offsets`.
pub(crate) fn clear_vectors(shape: RowShape, offsets: &[u32], x: &mut [f32]) {
    dispatch!(any shape, clear_vectors_kernel(offsets, x));
}

/// Copies the SIMD vectors of `x` at `offsets` to consecutive vectors of `y`.
pub(crate) fn gather_vectors(shape: RowShape, offsets: &[u32], x: &[f32], y: &mut [f32]) {
    dispatch!(any shape, gather_vectors_kernel(offsets, x, y));
}

#[simd]
fn clear_vectors_kernel<L: Lanes>(lanes: L, offsets: &[u32], x: &mut [f32]) {
    for &offset in offsets {
        lanes.store(lanes.splat(0.0), x, offset as usize);
    }
}

#[simd]
fn gather_vectors_kernel<L: Lanes>(lanes: L, offsets: &[u32], x: &[f32], y: &mut [f32]) {
    for (&offset, y) in offsets.iter().zip(y.chunks_exact_mut(L::LEN)) {
        lanes.store(lanes.load(x, offset as usize), y, 0);
    }
}

#[simd]
fn add_widened_kernel<L: Lanes>(_: L, x: &[f32], y: &mut [f64]) {
    for (y, &x) in y.iter_mut().zip(x) {
        *y += f64::from(x);
    }
}

#[simd]
fn axpy_kernel<L: Lanes>(lanes: L, a: f32, x: &[f32], y: &mut [f32]) {
    for (y, x) in y.chunks_exact_mut(L::LEN).zip(x.chunks_exact(L::LEN)) {
        lanes.store(lanes.load(x, 0).mul_add(lanes.splat(a), lanes.load(y, 0)), y, 0);
    }
}

#[simd]
fn dot_kernel<L: Lanes>(lanes: L, x: &[f32], y: &[f32]) -> f64 {
    let mut total = 0.0;
    for (x, y) in x.chunks(BLOCK_LEN).zip(y.chunks(BLOCK_LEN)) {
        let mut sums = [lanes.splat(0.0); 4];
        let (x, y) = (x.chunks_exact(4 * L::LEN), y.chunks_exact(4 * L::LEN));
        for (x, y) in x.remainder().chunks_exact(L::LEN).zip(y.remainder().chunks_exact(L::LEN)) {
            sums[0] = lanes.load(x, 0).mul_add(lanes.load(y, 0), sums[0]);
        }
        for (x, y) in x.zip(y) {
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = lanes.load(x, index * L::LEN).mul_add(lanes.load(y, index * L::LEN), *sum);
            }
        }
        total += f64::from(((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum());
    }
    total
}
