//! Viterbi decoding of one sequence.
//!
//! ```text
//! delta[t, j] = max_i(delta[t-1, i] + arcs[t, i, j]) + nodes[t, j] - max_i delta[t-1, i]
//! ```
//!
//! The last term keeps `delta` small on long sequences. With more than four labels no backpointers
//! are stored: backtracking recomputes one argmax per position.
//!
//! With many labels, most predecessors score so far below the best one that no transition can
//! compensate, and they are pruned. The bound is exact, so pruning does not change the path.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::transitions::Transitions;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch, for_each_tile};
use crate::backend::cpu::simd::matmul::compute_row_tile;

/// The minimum label count at which pruning saves more time than its branches cost.
const MIN_LABELS_FOR_PRUNING: usize = 33;

/// The scores of one sequence, laid out as in a
/// [`SequenceGroup`](super::forward_backward::SequenceGroup).
#[derive(Debug, Clone, Copy)]
pub(crate) struct LatticeView<'a> {
    pub(crate) shape: RowShape,
    pub(crate) transitions: &'a Transitions,
    pub(crate) nodes: &'a [f32],
    pub(crate) arcs: &'a [f32],
}

impl<'a> LatticeView<'a> {
    /// `[Y, stride]`: the arcs into position `t`.
    #[inline(always)]
    pub(crate) fn get_arcs(self, t: usize) -> &'a [f32] {
        let matrix_len = self.shape.get_matrix_len();
        self.arcs.get(t * matrix_len..(t + 1) * matrix_len).unwrap_or(self.transitions.get_scores())
    }

    /// `[stride]`: the arcs into `label` at position `t`. Per-position arcs are gathered into
    /// `scratch`.
    #[inline(always)]
    pub(super) fn get_incoming<'s>(
        self,
        t: usize,
        label: usize,
        scratch: &'s mut Vec<f32>,
    ) -> &'s [f32]
    where
        'a: 's,
    {
        let stride = self.shape.stride;
        if self.arcs.is_empty() {
            return &self.transitions.get_incoming()[label * stride..][..stride];
        }
        scratch.resize(stride, 0.0);
        for (output, row) in scratch.iter_mut().zip(self.get_arcs(t).chunks_exact(stride)) {
            *output = row[label];
        }
        scratch
    }
}

/// Fills `delta` (`[T, stride]`) and `path`. Ties resolve to the lowest label index.
pub(crate) fn run_viterbi(lattice: LatticeView<'_>, delta: &mut [f32], path: &mut [u32]) {
    if !path.is_empty() {
        dispatch!(lattice.shape, viterbi_kernel(lattice, delta, path));
    }
}

/// Like [`run_viterbi`], but stores only the row of `delta` at which each segment of
/// `segment_tokens` starts, and recomputes a segment to backtrack through it. Returns `false` if no
/// path is allowed.
pub(crate) fn run_segmented_viterbi(
    lattice: LatticeView<'_>,
    segment_tokens: usize,
    path: &mut [u32],
) -> bool {
    let (stride, last_token) = (lattice.shape.stride, path.len() - 1);
    let (mut nodes, mut delta) = (Scratch::default(), Scratch::default());
    // Consecutive segments share a token. Returns the last row of `delta`.
    let mut run_segment = |start: usize, first_row: &[f32], keeps_last_label: bool| {
        let end = last_token.min(start + segment_tokens);
        let nodes = nodes.assign(&lattice.nodes[start * stride..(end + 1) * stride]);
        nodes[..stride].copy_from_slice(first_row);
        let last_row = (end - start) * stride..;
        if keeps_last_label {
            nodes[last_row.clone()].fill(f32::NEG_INFINITY);
            nodes[last_row.start + path[end] as usize] = 0.0;
        }
        let arcs = lattice.arcs.get(start * lattice.shape.get_matrix_len()..).unwrap_or_default();
        let delta = delta.resize_and_borrow(nodes.len());
        run_viterbi(LatticeView { nodes, arcs, ..lattice }, delta, &mut path[start..=end]);
        delta[last_row].to_vec()
    };
    let (mut first_rows, mut row) = (Vec::new(), lattice.nodes[..stride].to_vec());
    for start in (0..last_token).step_by(segment_tokens) {
        let next_row = run_segment(start, &row, false);
        first_rows.push((start, std::mem::replace(&mut row, next_row)));
    }
    // The last segment already has its final labels.
    for (start, first_row) in first_rows.iter().rev().skip(1) {
        run_segment(*start, first_row, true);
    }
    row.iter().any(|score| score.is_finite())
}

#[simd]
fn viterbi_kernel<L: Lanes>(
    lanes: L,
    lattice: LatticeView<'_>,
    delta: &mut [f32],
    path: &mut [u32],
) {
    let LatticeView { transitions, nodes, arcs, .. } = lattice;
    if L::LEN == 4 && lanes.get_stride() == 4 && arcs.is_empty() {
        return run_four_labels(lanes, transitions.get_scores(), nodes, delta, path);
    }
    lanes.get_row_mut(delta, 0).copy_from_slice(lanes.get_row(nodes, 0));
    if (MIN_LABELS_FOR_PRUNING..=usize::from(u16::MAX)).contains(&lanes.get_stride())
        && arcs.is_empty()
    {
        return run_pruned(lanes, transitions, nodes, delta, path);
    }
    for t in 1..path.len() {
        let (previous, next) = delta[(t - 1) * lanes.get_stride()..][..2 * lanes.get_stride()]
            .split_at_mut(lanes.get_stride());
        let (max_score, nodes) = (lanes.find_max(previous), lanes.get_row(nodes, t));
        let matrix = lattice.get_arcs(t);
        for_each_tile!(lanes, 4, |W, column| {
            store_step(
                lanes,
                compute_row_tile::<L, W, true>(lanes, previous, matrix, column),
                max_score,
                nodes,
                next,
                column,
            );
        });
    }

    let last = lanes.get_row(delta, path.len() - 1);
    let mut label = find_first_at_least(lanes, last, lanes.find_max(last));
    let mut scratch = Vec::new();
    for t in (1..path.len()).rev() {
        path[t] = label as u32;
        label = argmax_of_sum(
            lanes,
            lanes.get_row(delta, t - 1),
            lattice.get_incoming(t, label, &mut scratch),
        );
    }
    path[0] = label as u32;
}

/// Viterbi for rows of one vector of four lanes. Both passes are bound by latency, so `delta` stays
/// in a register, and `path` holds the backpointers until it is overwritten: for each label `j`,
/// bit `j` and bit `4 + j`.
#[inline(always)]
fn run_four_labels<L: Lanes>(
    lanes: L,
    transitions: &[f32],
    nodes: &[f32],
    delta: &mut [f32],
    path: &mut [u32],
) {
    let mut arcs = [lanes.splat(0.0); 4];
    for (arcs, row) in arcs.iter_mut().zip(transitions.chunks_exact(L::LEN)) {
        *arcs = lanes.load(row, 0);
    }
    let mut row = lanes.load(nodes, 0);
    lanes.store(row, delta, 0);
    let rows = nodes.chunks_exact(L::LEN).zip(delta.chunks_exact_mut(L::LEN));
    for ((nodes, delta), backpointers) in rows.zip(&mut *path).skip(1) {
        let previous =
            [lanes.splat(row[0]), lanes.splat(row[1]), lanes.splat(row[2]), lanes.splat(row[3])];
        let sums = [
            previous[0] + arcs[0],
            previous[1] + arcs[1],
            previous[2] + arcs[2],
            previous[3] + arcs[3],
        ];
        let (low, high) = (sums[0].max(sums[1]), sums[2].max(sums[3]));
        let max_score = previous[0]
            .max(previous[1])
            .max(previous[2].max(previous[3]))
            .max(lanes.splat(f32::MIN));
        row = low.max(high) - max_score + lanes.load(nodes, 0);
        lanes.store(row, delta, 0);
        let is_high = high.simd_gt(low);
        let is_odd = is_high.select(sums[3], sums[1]).simd_gt(is_high.select(sums[2], sums[0]));
        *backpointers = (is_odd.to_bitmask() | is_high.to_bitmask() << 4) as u32;
    }
    let last = lanes.get_row(delta, path.len() - 1);
    let mut label = find_first_at_least(lanes, last, lanes.find_max(last)) as u32;
    for entry in path.iter_mut().rev() {
        let bits = std::mem::replace(entry, label) >> label;
        label = (bits & 1) | (bits >> 3 & 2);
    }
}

/// `next = best - max_score + nodes`, for `W` vectors at `column`. Returns their maximum.
#[inline(always)]
fn store_step<L: Lanes, const W: usize>(
    lanes: L,
    best: [L::V; W],
    max_score: f32,
    nodes: &[f32],
    next: &mut [f32],
    column: usize,
) -> L::V {
    let (nodes, next) = (&nodes[column..][..W * L::LEN], &mut next[column..][..W * L::LEN]);
    let mut maximum = lanes.splat(f32::MIN);
    for (index, best) in best.into_iter().enumerate() {
        let scores = best - lanes.splat(max_score) + lanes.load(nodes, index * L::LEN);
        lanes.store(scores, next, index * L::LEN);
        maximum = maximum.max(scores);
    }
    maximum
}

/// Viterbi in which both passes visit only the candidate predecessors. Row 0 of `delta` is filled.
#[inline(always)]
fn run_pruned<L: Lanes>(
    lanes: L,
    transitions: &Transitions,
    nodes: &[f32],
    delta: &mut [f32],
    path: &mut [u32],
) {
    let (stride, scores) = (lanes.get_stride(), transitions.get_scores());
    // Until it is overwritten, `path[t]` is the number of candidates for position `t - 1`.
    let mut candidates = Vec::with_capacity(16 * path.len().min(256));
    let mut max_score = lanes.find_max(lanes.get_row(delta, 0));
    for t in 1..path.len() {
        let (previous, next) = delta[(t - 1) * stride..][..2 * stride].split_at_mut(stride);
        let (first_candidate, nodes) = (candidates.len(), lanes.get_row(nodes, t));
        append_candidates(lanes, transitions, previous, max_score, &mut candidates);
        path[t] = (candidates.len() - first_candidate) as u32;
        let mut next_max = lanes.splat(f32::MIN);
        for_each_tile!(lanes, 4, |W, column| {
            let mut best = [lanes.splat(f32::NEG_INFINITY); W];
            for &label in &candidates[first_candidate..] {
                let start = usize::from(label) * stride + column;
                let (row, previous_score) =
                    (&scores[start..start + W * L::LEN], lanes.splat(previous[usize::from(label)]));
                for (index, best) in best.iter_mut().enumerate() {
                    *best = best.max(previous_score + lanes.load(row, index * L::LEN));
                }
            }
            next_max = next_max.max(store_step(lanes, best, max_score, nodes, next, column));
        });
        max_score = next_max.reduce_max();
    }
    let mut label = find_first_at_least(lanes, lanes.get_row(delta, path.len() - 1), max_score);
    for t in (1..path.len()).rev() {
        let candidate_count = std::mem::replace(&mut path[t], label as u32) as usize;
        let (previous, mut best) = (lanes.get_row(delta, t - 1), (f32::NEG_INFINITY, 0));
        for candidate in candidates.drain(candidates.len() - candidate_count..).map(usize::from) {
            let score = previous[candidate] + scores[candidate * stride + label];
            best = std::hint::select_unpredictable(score > best.0, (score, candidate), best);
        }
        label = best.1;
    }
    path[0] = label as u32;
}

/// Appends the labels that can be the best predecessor of some label to `candidates`, in ascending
/// order. `max_score` is the maximum of `previous`.
#[inline(always)]
fn append_candidates<L: Lanes>(
    lanes: L,
    transitions: &Transitions,
    previous: &[f32],
    max_score: f32,
    candidates: &mut Vec<u16>,
) {
    let max_gains = transitions.get_max_gains(find_first_at_least(lanes, previous, max_score));
    let threshold = lanes.splat(max_score - max_score.abs() * 1e-6);
    // One mask for 64 labels takes fewer unpredictable branches than one for each vector.
    for (block, (previous, max_gains)) in previous.chunks(64).zip(max_gains.chunks(64)).enumerate()
    {
        let mut matches = 0;
        let vectors = previous.chunks_exact(L::LEN).zip(max_gains.chunks_exact(L::LEN));
        for (index, (previous, max_gains)) in vectors.enumerate() {
            let bounds = lanes.load(previous, 0) + lanes.load(max_gains, 0);
            matches |= bounds.simd_ge(threshold).to_bitmask() << (index * L::LEN);
        }
        while matches != 0 {
            let label = 64 * block + matches.trailing_zeros() as usize;
            candidates.push(label.min(lanes.get_label_count() - 1) as u16);
            matches &= matches - 1;
        }
    }
}

/// Returns the lowest label whose score in `row` is at least `threshold`, or 0 if there is none.
#[inline(always)]
pub(super) fn find_first_at_least<L: Lanes>(lanes: L, row: &[f32], threshold: f32) -> usize {
    for offset in lanes.iter_offsets() {
        let matches = lanes.load(row, offset).simd_ge(lanes.splat(threshold)).to_bitmask();
        if matches != 0 {
            return (offset + matches.trailing_zeros() as usize).min(lanes.get_label_count() - 1);
        }
    }
    0
}

/// Returns the lowest label that maximises `x + y`.
#[inline(always)]
pub(super) fn argmax_of_sum<L: Lanes>(lanes: L, x: &[f32], y: &[f32]) -> usize {
    let mut max_score = lanes.splat(f32::MIN);
    for offset in lanes.iter_offsets() {
        max_score = max_score.max(lanes.load(x, offset) + lanes.load(y, offset));
    }
    let max_score = lanes.splat(max_score.reduce_max());
    let mut label = 0;
    for offset in (0..lanes.get_stride() / L::LEN).rev().map(|index| index * L::LEN) {
        let matches =
            (lanes.load(x, offset) + lanes.load(y, offset)).simd_ge(max_score).to_bitmask();
        label = std::hint::select_unpredictable(
            matches != 0,
            offset + matches.trailing_zeros() as usize,
            label,
        );
    }
    label.min(lanes.get_label_count() - 1)
}
