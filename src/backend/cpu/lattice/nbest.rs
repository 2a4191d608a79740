//! The N best paths, from the `delta` of one Viterbi pass.
//!
//! Given the label at `t + 1`, sort the labels at `t` by `delta[t, i] + arcs[t + 1, i, next]`. The
//! best path takes the first label at every position. Any other path is the child of exactly one
//! parent: at some `t` it takes the next label in that order, after `t` it equals the parent, and
//! before `t` it takes the first label again. Its score is the parent's minus the *gap* between the
//! two labels. A path has children only at or before the position where it diverged from its own
//! parent.
//!
//! A heap holds the best unvisited child of every path found so far, so each path costs a copy of
//! its parent, two scans of the gaps, and O(Y) for each of the few tokens where the two differ.
//! This is the sidetrack formulation of Eppstein's k shortest paths, without its persistent heaps.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::viterbi::{LatticeView, argmax_of_sum, find_first_at_least};
use crate::backend::cpu::simd::buffer::{CACHE_LINE_FLOATS, Scratch};
use crate::backend::cpu::simd::lanes::{Lanes, dispatch};

/// The sign bit, set on a gap whose child is queued, so that its bits compare greater than those of
/// infinity.
const QUEUED_BIT: u32 = 1 << 31;

/// Scratch buffers for [`NBestSearch::append_paths`].
#[derive(Debug, Clone, Default)]
pub(crate) struct NBestSearch {
    /// For each path, its deficit: the best score minus its score.
    deficits: Vec<f64>,
    /// Each path's gaps as `f32` bits, which sort like the non-negative gaps. `starts` has each
    /// path's offset.
    gaps: Vec<u32>,
    starts: Vec<usize>,
    /// Entries are (bits of the child's deficit, parent index, position of divergence).
    heap: BinaryHeap<Reverse<(u64, u32, u32)>>,
    alternatives: Scratch,
    /// A row of zeros: the arcs out of the last token.
    zeros: Scratch,
    scratch: Vec<f32>,
}

impl NBestSearch {
    /// `paths` must contain the best path. Appends the next-best paths up to a total of
    /// `path_count`, or until none remain, and returns the deficit of each.
    pub(crate) fn append_paths(
        &mut self,
        lattice: LatticeView<'_>,
        delta: &[f32],
        path_count: usize,
        paths: &mut Vec<u32>,
    ) -> &[f64] {
        self.deficits.clear();
        self.deficits.push(0.0);
        if path_count > 1 && !paths.is_empty() {
            self.gaps.clear();
            self.starts.clear();
            self.heap.clear();
            self.scratch.clear();
            self.alternatives.resize_and_borrow(lattice.shape.stride);
            self.zeros.resize_and_zero(lattice.shape.stride);
            dispatch!(lattice.shape, nbest_kernel(self, lattice, delta, path_count, paths));
        }
        &self.deficits
    }
}

#[simd]
fn nbest_kernel<L: Lanes>(
    lanes: L,
    nbest: &mut NBestSearch,
    lattice: LatticeView<'_>,
    delta: &[f32],
    path_count: usize,
    paths: &mut Vec<u32>,
) {
    let NBestSearch { deficits, gaps, starts, heap, alternatives, zeros, scratch } = nbest;
    let (token_count, alternatives, zeros) = (paths.len(), &mut **alternatives, &**zeros);
    for t in 0..token_count {
        let outgoing = get_outgoing_arcs(lattice, paths, t, zeros, scratch);
        gaps.push(compute_gap(lanes, lanes.get_row(delta, t), outgoing, paths[t], alternatives));
    }
    starts.extend([0, token_count]);
    queue_best_child(heap, 0, 0.0, gaps);

    while deficits.len() < path_count {
        let Some(Reverse((deficit, parent, t))) = heap.pop() else { break };
        let (deficit, parent, t) = (f64::from_bits(deficit), parent as usize, t as usize);
        let (child, gaps_start) = (deficits.len(), gaps.len());
        paths.extend_from_within(parent * token_count..(parent + 1) * token_count);
        gaps.extend_from_within(starts[parent]..=starts[parent] + t);
        let (path, child_gaps) = (&mut paths[child * token_count..], &mut gaps[gaps_start..]);
        for gap in child_gaps.iter_mut() {
            *gap &= !QUEUED_BIT;
        }
        for position in (0..=t).rev() {
            let (row, outgoing) = (
                lanes.get_row(delta, position),
                get_outgoing_arcs(lattice, path, position, zeros, scratch),
            );
            let label = if position == t {
                compute_gap(lanes, row, outgoing, path[t], alternatives);
                find_first_at_least(lanes, alternatives, lanes.find_max(alternatives))
            } else {
                argmax_of_sum(lanes, row, outgoing)
            } as u32;
            child_gaps[position] = compute_gap(lanes, row, outgoing, label, alternatives);
            if std::mem::replace(&mut path[position], label) == label {
                break;
            }
        }
        queue_best_child(heap, child, deficit, child_gaps);
        queue_best_child(
            heap,
            parent,
            deficits[parent],
            &mut gaps[starts[parent]..starts[parent + 1]],
        );
        deficits.push(deficit);
        starts.push(gaps.len());
    }
}

/// Returns the scores of the arcs from each label at `t` to `path[t + 1]`.
#[inline(always)]
fn get_outgoing_arcs<'a>(
    lattice: LatticeView<'a>,
    path: &[u32],
    t: usize,
    zeros: &'a [f32],
    scratch: &'a mut Vec<f32>,
) -> &'a [f32] {
    match path.get(t + 1) {
        Some(&next) => lattice.get_incoming(t + 1, next as usize, scratch),
        None => zeros,
    }
}

/// Writes to `alternatives` the sums `x + y` that rank after that of `label`, and −∞ for the
/// others. Returns the bits of the gap to the best alternative, which is infinite if there is none.
#[inline(always)]
fn compute_gap<L: Lanes>(
    lanes: L,
    x: &[f32],
    y: &[f32],
    label: u32,
    alternatives: &mut [f32],
) -> u32 {
    const LANE_INDICES: [f32; CACHE_LINE_FLOATS] =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let (sum, negative_infinity) =
        (x[label as usize] + y[label as usize], lanes.splat(f32::NEG_INFINITY));
    let mut best = negative_infinity;
    for offset in lanes.iter_offsets() {
        let sums = lanes.load(x, offset) + lanes.load(y, offset);
        let has_higher_label =
            lanes.load(&LANE_INDICES, 0).simd_gt(lanes.splat(label as f32 - offset as f32));
        let ranks_after =
            sums.simd_lt(lanes.splat(sum)) | (sums.simd_eq(lanes.splat(sum)) & has_higher_label);
        let sums = ranks_after.select(sums, negative_infinity);
        lanes.store(sums, alternatives, offset);
        best = best.max(sums);
    }
    (sum - best.reduce_max()).to_bits() & !QUEUED_BIT
}

/// Pushes the best child of `path_index` that is not yet queued onto `heap`, if there is one.
#[inline(always)]
fn queue_best_child(
    heap: &mut BinaryHeap<Reverse<(u64, u32, u32)>>,
    path_index: usize,
    deficit: f64,
    gaps: &mut [u32],
) {
    let mut min_key = u64::MAX;
    for (t, &gap) in gaps.iter().enumerate() {
        min_key = min_key.min(u64::from(gap) << 32 | t as u64);
    }
    let (gap, t) = (f32::from_bits((min_key >> 32) as u32), min_key as u32);
    if gap.to_bits() < f32::INFINITY.to_bits() {
        gaps[t as usize] |= QUEUED_BIT;
        heap.push(Reverse(((deficit + f64::from(gap)).to_bits(), path_index as u32, t)));
    }
}
