//! The transition and boundary scores, in the forms that the recursions read.

use std::sync::{Mutex, OnceLock};

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::sparse_transitions::{Direction, SparseMatrix, SparsityPattern};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};
use crate::backend::cpu::simd::matmul::{InputRows, multiply_rows};

/// The range of a score matrix, recorded when it is exponentiated.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ScoreRange {
    /// An upper bound on the scores, which is subtracted before exponentiation.
    pub(crate) shift: f32,
    /// `shift` minus the minimum score.
    pub(super) spread: f32,
}

/// `exp(scores - shift)`.
#[derive(Debug, Default)]
pub(crate) struct Factors {
    pub(crate) range: ScoreRange,
    /// `[Y, stride]`, indexed by previous label.
    pub(crate) forward: Scratch,
}

/// A lazily computed value that reuses the allocation of the last invalidated value.
#[derive(Debug, Default)]
struct Cached<T> {
    current: OnceLock<T>,
    stale: Mutex<Option<T>>,
}

impl<T: Default> Cached<T> {
    fn get_or_compute(&self, compute: impl FnOnce(&mut T)) -> &T {
        self.current.get_or_init(|| {
            let mut value =
                self.stale.lock().ok().and_then(|mut guard| guard.take()).unwrap_or_default();
            compute(&mut value);
            value
        })
    }

    fn invalidate(&mut self) {
        if let Some(value) = self.current.take() {
            self.stale = Mutex::new(Some(value));
        }
    }
}

/// Scores that every position shares.
#[derive(Debug)]
pub(crate) struct Transitions {
    shape: RowShape,
    /// `[Y + 2, stride]`: the transitions by previous label, then the start and end scores.
    scores: Scratch,
    /// The cells that can be non-zero, if they are few.
    pattern: Option<SparsityPattern>,
    /// The offset of each SIMD vector of `scores` that can be non-zero, ascending.
    vector_offsets: Vec<u32>,
    factors: Cached<Factors>,
    backward: Cached<Scratch>,
    /// Indexed by [`Direction`].
    sparse: [Cached<SparseMatrix>; 2],
    incoming: Cached<Scratch>,
    max_gains: Cached<Vec<OnceLock<Vec<f32>>>>,
}

impl Transitions {
    /// `head` is the transitions and boundaries of the padded weights.
    pub(crate) fn new(shape: RowShape, head: &[f32]) -> Self {
        let (pattern, factors, backward, sparse, incoming, max_gains) = Default::default();
        let mut scores = Scratch::default();
        scores.assign(head);
        let lane_count = shape.instruction_set.get_lane_count();
        let vector_offsets = (0..head.len() as u32).step_by(lane_count).collect();
        Self {
            shape,
            scores,
            pattern,
            vector_offsets,
            factors,
            backward,
            sparse,
            incoming,
            max_gains,
        }
    }

    /// Declares that only the transitions at `padded_indices`, which are ascending, can be non-zero
    /// or need a gradient.
    pub(crate) fn set_pattern(&mut self, padded_indices: &[u32]) {
        let Some(pattern) = SparsityPattern::new(self.shape, padded_indices) else { return };
        let matrix_len = self.shape.get_matrix_len() as u32;
        let end = self.vector_offsets.partition_point(|&offset| offset < matrix_len);
        self.vector_offsets.splice(..end, pattern.list_vector_offsets());
        self.vector_offsets.shrink_to_fit();
        (self.pattern, self.factors, self.sparse) =
            (Some(pattern), Cached::default(), Default::default());
    }

    /// Sets the pattern to the current non-zero scores, which must not change afterwards.
    pub(crate) fn infer_pattern(&mut self) {
        let cells = self.get_scores().iter().zip(0..).filter(|cell| *cell.0 != 0.0);
        if SparsityPattern::is_applicable(self.shape, cells.clone().count()) {
            self.set_pattern(&Vec::from_iter(cells.map(|cell| cell.1)));
        }
    }

    pub(crate) fn get_pattern(&self) -> Option<&SparsityPattern> {
        self.pattern.as_ref()
    }

    /// Returns the offsets of the SIMD vectors of the head that have weights. Visiting only these
    /// avoids a cost of Y² for each update of sparse transitions.
    pub(crate) fn get_vector_offsets(&self) -> &[u32] {
        &self.vector_offsets
    }

    /// Sets the scores to `head * scale`, and invalidates the derived values.
    pub(crate) fn assign(&mut self, head: &[f32], scale: f32) {
        let (offsets, scores) = (&self.vector_offsets, &mut *self.scores);
        dispatch!(any self.shape, scale_vectors_kernel(offsets, head, scale, scores));
        self.factors.invalidate();
        self.backward.invalidate();
        self.sparse.iter_mut().for_each(Cached::invalidate);
        self.incoming.invalidate();
        self.max_gains.invalidate();
    }

    /// `[Y, stride]`, indexed by previous label.
    pub(crate) fn get_scores(&self) -> &[f32] {
        &self.scores[..self.shape.get_matrix_len()]
    }

    /// Returns the row of start scores and the row of end scores.
    pub(crate) fn get_boundaries(&self) -> (&[f32], &[f32]) {
        self.scores[self.shape.get_matrix_len()..].split_at(self.shape.stride)
    }

    /// `[Y, stride]`: the scores, indexed by next label.
    pub(super) fn get_incoming(&self) -> &[f32] {
        self.incoming
            .get_or_compute(|incoming| transpose_matrix(self.shape, self.get_scores(), incoming))
    }

    pub(crate) fn get_factors(&self) -> &Factors {
        self.factors.get_or_compute(|factors| {
            let scores = self.get_scores();
            if self.pattern.is_none() {
                let forward = factors.forward.resize_and_borrow(scores.len());
                return factors.range = exponentiate_matrix(self.shape, scores, forward);
            }
            let end = self.vector_offsets.partition_point(|&it| (it as usize) < scores.len());
            let offsets = &self.vector_offsets[..end];
            dispatch!(any self.shape, exponentiate_vectors_kernel(offsets, scores, factors));
        })
    }

    /// Computes one step of the forward or backward recursion; see [`multiply_rows`].
    #[inline(always)]
    pub(super) fn multiply_rows<L: Lanes>(
        &self,
        lanes: L,
        direction: Direction,
        rows: &[usize],
        input: InputRows<'_>,
        output: &mut [f32],
        output_shift: usize,
    ) {
        if let Some(pattern) = &self.pattern {
            return self.sparse[direction as usize]
                .get_or_compute(|matrix| matrix.assign(pattern, direction, self.get_factors()))
                .multiply_rows(self.shape, rows, input, output, output_shift);
        }
        let matrix = match direction {
            Direction::Forward => &self.get_factors().forward,
            Direction::Backward => self.get_backward_factors(),
        };
        multiply_rows(lanes, rows, input, matrix, output, output_shift);
    }

    /// `[Y, stride]`: the factors, indexed by next label.
    fn get_backward_factors(&self) -> &[f32] {
        self.backward.get_or_compute(|backward| {
            transpose_matrix(self.shape, &self.get_factors().forward, backward)
        })
    }

    /// `[stride]`: for each label `i`, `max_j (scores[i, j] - scores[best_label, j])` plus a
    /// rounding margin, and at least 0.
    pub(super) fn get_max_gains(&self, best_label: usize) -> &[f32] {
        let max_gains = self
            .max_gains
            .get_or_compute(|max_gains| *max_gains = vec![OnceLock::new(); self.shape.label_count]);
        max_gains[best_label].get_or_init(
            || dispatch!(any self.shape, compute_max_gains(self.get_scores(), best_label)),
        )
    }
}

fn transpose_matrix(shape: RowShape, matrix: &[f32], result: &mut Scratch) {
    for (column, row) in
        result.resize_and_zero(shape.get_matrix_len()).chunks_exact_mut(shape.stride).enumerate()
    {
        row.iter_mut()
            .zip(matrix.chunks_exact(shape.stride))
            .for_each(|(output, input)| *output = input[column]);
    }
}

/// `factors = exp(scores - shift)` for one matrix. Padding lanes count as scores of zero.
pub(super) fn exponentiate_matrix(
    shape: RowShape,
    scores: &[f32],
    factors: &mut [f32],
) -> ScoreRange {
    dispatch!(any shape, exponentiate_matrix_kernel(scores, factors))
}

#[simd]
fn exponentiate_matrix_kernel<L: Lanes>(
    lanes: L,
    scores: &[f32],
    factors: &mut [f32],
) -> ScoreRange {
    let (mut maximum, mut minimum) = (lanes.splat(f32::MIN), lanes.splat(f32::MAX));
    for scores in scores.chunks_exact(L::LEN) {
        (maximum, minimum) =
            (maximum.max(lanes.load(scores, 0)), minimum.min(lanes.load(scores, 0)));
    }
    let shift = maximum.reduce_max();
    for (scores, factors) in scores.chunks_exact(L::LEN).zip(factors.chunks_exact_mut(L::LEN)) {
        lanes.store(lanes.exp(lanes.load(scores, 0) - lanes.splat(shift)), factors, 0);
    }
    ScoreRange { shift, spread: shift - minimum.reduce_min() }
}

#[simd]
fn scale_vectors_kernel<L: Lanes>(
    lanes: L,
    offsets: &[u32],
    input: &[f32],
    scale: f32,
    output: &mut [f32],
) {
    for offset in offsets.iter().map(|&offset| offset as usize) {
        lanes.store(lanes.load(input, offset) * lanes.splat(scale), output, offset);
    }
}

/// Updates `factors` for `scores` that are zero outside the vectors at `offsets`. The shift is an
/// integer, so that the factor of the other cells seldom changes.
#[simd]
fn exponentiate_vectors_kernel<L: Lanes>(
    lanes: L,
    offsets: &[u32],
    scores: &[f32],
    factors: &mut Factors,
) {
    let (mut maximum, mut minimum) = (lanes.splat(0.0), lanes.splat(0.0));
    for &offset in offsets {
        let scores = lanes.load(scores, offset as usize);
        (maximum, minimum) = (maximum.max(scores), minimum.min(scores));
    }
    let shift = maximum.reduce_max().ceil();
    if shift != factors.range.shift || factors.forward.is_empty() {
        factors.forward.resize_and_borrow(scores.len()).fill(lanes.exp(lanes.splat(-shift))[0]);
    }
    let forward = &mut *factors.forward;
    for offset in offsets.iter().map(|&offset| offset as usize) {
        lanes.store(lanes.exp(lanes.load(scores, offset) - lanes.splat(shift)), forward, offset);
    }
    factors.range = ScoreRange { shift, spread: shift - minimum.reduce_min() };
}

#[simd]
fn compute_max_gains<L: Lanes>(lanes: L, scores: &[f32], best_label: usize) -> Vec<f32> {
    let mut max_gains = vec![0.0; lanes.get_stride()];
    for (max_gain, row) in max_gains.iter_mut().zip(scores.chunks_exact(lanes.get_stride())) {
        let mut maximum = lanes.splat(0.0);
        for offset in lanes.iter_offsets() {
            let (score, best_label_score) =
                (lanes.load(row, offset), lanes.load(lanes.get_row(scores, best_label), offset));
            // If `score` is −∞ the gain is NaN, which `max_precise` ignores.
            maximum = maximum.max_precise(
                score - best_label_score
                    + (score.abs() + best_label_score.abs()) * lanes.splat(1e-6),
            );
        }
        *max_gain = maximum.reduce_max();
    }
    max_gains
}
