//! SIMD implementation of the fused optimiser passes defined in
//! `backend/traits/optimiser_passes.rs`.
//!
//! The passes are bound by memory bandwidth, so the history is compact and contiguous: `s` and `y`
//! are each rounded to bfloat16 and packed into one 32-bit word, and all slots of a block are
//! adjacent. The pairs affect only the search direction, and their inner products are computed
//! after rounding, so the optimum is unchanged.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use rayon::prelude::*;

use crate::Result;
use crate::backend::cpu::simd::buffer::Vector;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};
use crate::backend::cpu::simd::vectors::{BLOCK_LEN, CHUNK_LEN};
use crate::backend::{
    DirectionRequest, HistoryUpdate, InnerProducts, Orthant, PairProducts, Penalty, Point,
    TrialStatistics,
};

/// The correction pairs of a quasi-Newton method, as `[blocks, slots, BLOCK_LEN]` packed words.
#[derive(Debug)]
pub struct History {
    pub(crate) words: Vector,
    pub(super) len: usize,
    slot_count: usize,
    /// The ascending indices of the weights whose pairs the caller keeps.
    pub(super) subset: Vec<usize>,
}

impl History {
    pub(crate) fn new(len: usize, slot_count: usize) -> Result<Self> {
        let slot_count = slot_count.max(1);
        let words =
            Vector::allocate_zeroed(len.next_multiple_of(BLOCK_LEN).saturating_mul(slot_count))?;
        Ok(Self { words, len, slot_count, subset: Vec::new() })
    }
}

#[repr(align(64))]
struct Block([f32; BLOCK_LEN]);

/// Returns up to `BLOCK_LEN` elements of `x`, beginning at `start`.
#[inline(always)]
fn get_block(x: &Vector, start: usize) -> &[f32] {
    let rest = &x.as_padded()[start..];
    &rest[..rest.len().min(BLOCK_LEN)]
}

/// Returns the range of `slot` within the history words of one block of weights.
#[inline(always)]
fn get_slot_range(slot: usize) -> std::ops::Range<usize> {
    slot * BLOCK_LEN..(slot + 1) * BLOCK_LEN
}

#[inline(always)]
fn store_pair<L: Lanes>(lanes: L, s: L::V, y: L::V, words: &mut [f32], offset: usize) {
    let word = ((s.to_bits() + 0x8000u32) & 0xffff_0000u32) | ((y.to_bits() + 0x8000u32) >> 16u32);
    lanes.store(L::V::from_bits(word), words, offset);
}

#[inline(always)]
fn load_pair<L: Lanes>(lanes: L, words: &[f32], offset: usize) -> (L::V, L::V) {
    let word = lanes.load(words, offset);
    (L::V::from_bits(word.to_bits() & 0xffff_0000u32), L::V::from_bits(word.to_bits() << 16u32))
}

#[inline(always)]
fn compute_pseudo_gradient<L: Lanes>(lanes: L, w: L::V, g: L::V, penalty: Penalty) -> L::V {
    let smooth = w.mul_add(lanes.splat(penalty.l2 as f32), g);
    if penalty.l1 == 0.0 {
        return smooth;
    }
    let l1 = lanes.splat(penalty.l1 as f32);
    w.simd_eq(lanes.splat(0.0)).select(g - g.max(-l1).min(l1), smooth + l1.copysign(w))
}

/// Returns `x` where it has the same sign as a nonzero `sign`, and 0 elsewhere.
#[inline(always)]
fn project_onto_orthant<L: Lanes>(lanes: L, x: L::V, sign: L::V) -> L::V {
    let zero = lanes.splat(0.0);
    ((x.simd_gt(zero) & sign.simd_gt(zero)) | (x.simd_lt(zero) & sign.simd_lt(zero)))
        .select(x, zero)
}

#[inline(always)]
fn apply_scale<L: Lanes>(lanes: L, x: L::V, scale: Option<&[f32]>, offset: usize) -> L::V {
    match scale {
        Some(scale) => x * lanes.load(scale, offset),
        None => x,
    }
}

pub(crate) fn update_history(
    shape: RowShape,
    history: &mut History,
    update: &HistoryUpdate<'_, Vector>,
) -> InnerProducts {
    let slot_count = history.slot_count;
    let chunks = history.words.par_chunks_mut(CHUNK_LEN * slot_count).enumerate();
    let partial_sums: Vec<InnerProducts> = chunks
        .map(|(chunk_index, words)| {
            dispatch!(
                any shape,
                update_history_kernel(words, slot_count, chunk_index * CHUNK_LEN, update)
            )
        })
        .collect();
    let Point { weights, gradient } = update.point;
    let get_values = |&index: &usize| [weights[index], gradient[index]].map(f64::from);
    let mut total = InnerProducts {
        pairs: vec![PairProducts::default(); update.slots.len()],
        v_v: 0.0,
        subset: history.subset.iter().map(get_values).collect(),
    };
    for partial in partial_sums {
        total.v_v += partial.v_v;
        total.pairs.iter_mut().zip(partial.pairs).for_each(|(total, partial)| *total += partial);
    }
    total
}

#[simd]
fn update_history_kernel<L: Lanes>(
    lanes: L,
    words: &mut [f32],
    slot_count: usize,
    chunk_start: usize,
    update: &HistoryUpdate<'_, Vector>,
) -> InnerProducts {
    let zero = lanes.splat(0.0);
    let penalty = update.penalty;
    let is_relaxed = penalty.l1 > 0.0 && update.orthant == Orthant::Relaxed;
    let mut sums = InnerProducts {
        pairs: vec![PairProducts::default(); update.slots.len()],
        ..InnerProducts::default()
    };
    let mut blocks = [const { Block([0.0; BLOCK_LEN]) }; 4];
    let [Block(v_block), Block(scaled_v_block), Block(y_block), Block(scaled_y_block)] =
        &mut blocks;
    for (words, start) in
        words.chunks_exact_mut(slot_count * BLOCK_LEN).zip((chunk_start..).step_by(BLOCK_LEN))
    {
        let (w_block, g_block) =
            (get_block(&update.point.weights, start), get_block(&update.point.gradient, start));
        let previous = update
            .previous
            .map(|point| (get_block(&point.weights, start), get_block(&point.gradient, start)));
        let scale = update.scale.map(|scale| get_block(scale, start));
        let newest = &mut words[get_slot_range(update.slots.last().copied().unwrap_or(0))];
        let mut v_v = zero;
        for offset in (0..w_block.len() / L::LEN).map(|index| index * L::LEN) {
            let (w, g) = (lanes.load(w_block, offset), lanes.load(g_block, offset));
            let v = compute_pseudo_gradient(lanes, w, g, penalty);
            let scaled_v = apply_scale(lanes, v, scale, offset);
            v_v = v.mul_add(v, v_v);
            if let Some((w_block, g_block)) = previous {
                let s = w - lanes.load(w_block, offset);
                let y = s.mul_add(lanes.splat(penalty.l2 as f32), g - lanes.load(g_block, offset));
                let y = if is_relaxed { s.simd_eq(zero).select(zero, y) } else { y };
                let is_excluded = apply_scale(lanes, lanes.splat(1.0), scale, offset).simd_eq(zero);
                store_pair(
                    lanes,
                    is_excluded.select(zero, s),
                    is_excluded.select(zero, y),
                    newest,
                    offset,
                );
            }
            let (_, y) = load_pair(lanes, newest, offset);
            lanes.store(v, v_block, offset);
            lanes.store(scaled_v, scaled_v_block, offset);
            lanes.store(y, y_block, offset);
            lanes.store(apply_scale(lanes, y, scale, offset), scaled_y_block, offset);
        }
        sums.v_v += f64::from(v_v.reduce_sum());
        for (pair, slot) in sums.pairs.iter_mut().zip(update.slots) {
            let words = &words[get_slot_range(*slot)];
            let [mut s_newest, mut y_newest, mut s_v, mut y_v] = [zero; 4];
            for offset in (0..w_block.len() / L::LEN).map(|index| index * L::LEN) {
                let (s, y) = load_pair(lanes, words, offset);
                s_newest = s.mul_add(lanes.load(y_block, offset), s_newest);
                y_newest = y.mul_add(lanes.load(scaled_y_block, offset), y_newest);
                s_v = s.mul_add(lanes.load(v_block, offset), s_v);
                y_v = y.mul_add(lanes.load(scaled_v_block, offset), y_v);
            }
            pair.s_newest += f64::from(s_newest.reduce_sum());
            pair.y_newest += f64::from(y_newest.reduce_sum());
            pair.s_v += f64::from(s_v.reduce_sum());
            pair.y_v += f64::from(y_v.reduce_sum());
        }
    }
    sums
}

pub(crate) fn compute_direction(
    shape: RowShape,
    history: &History,
    request: &DirectionRequest<'_, Vector>,
    direction: &mut Vector,
    trial: &mut Vector,
) -> TrialStatistics {
    let chunks = direction
        .as_padded_mut()
        .par_chunks_mut(CHUNK_LEN)
        .zip(trial.as_padded_mut().par_chunks_mut(CHUNK_LEN));
    sum_trial_statistics(chunks.enumerate().map(|(chunk_index, (direction, trial))| {
        let chunk_start = chunk_index * CHUNK_LEN;
        dispatch!(any shape, direction_kernel(history, request, chunk_start, direction));
        write_subset_direction(&history.subset, request, chunk_start, direction);
        dispatch!(any shape, trial_point_kernel(
            request.origin,
            chunk_start,
            direction,
            request.step_size as f32,
            request.penalty,
            trial,
        ))
    }))
}

/// Overwrites the elements of `subset` in `direction`, which starts at index `chunk_start`.
fn write_subset_direction(
    subset: &[usize],
    request: &DirectionRequest<'_, Vector>,
    chunk_start: usize,
    direction: &mut [f32],
) {
    let (first, l1) = (subset.partition_point(|&index| index < chunk_start), request.penalty.l1);
    for (&index, &d) in subset.iter().zip(request.subset_direction).skip(first) {
        let Some(output) = direction.get_mut(index - chunk_start) else { break };
        let [w, g] = [request.origin.weights[index], request.origin.gradient[index]].map(f64::from);
        let v = request.penalty.compute_pseudo_gradient(w, g);
        let is_constrained = l1 > 0.0 && (request.orthant == Orthant::Strict || w == 0.0);
        *output = if is_constrained && d * v >= 0.0 { 0.0 } else { d as f32 };
    }
}

pub(crate) fn compute_trial_point(
    shape: RowShape,
    origin: &Point<Vector>,
    direction: &Vector,
    step_size: f64,
    penalty: Penalty,
    trial: &mut Vector,
) -> TrialStatistics {
    let chunks = direction
        .as_padded()
        .par_chunks(CHUNK_LEN)
        .zip(trial.as_padded_mut().par_chunks_mut(CHUNK_LEN));
    sum_trial_statistics(chunks.enumerate().map(|(chunk_index, (direction, trial))| {
        dispatch!(any shape, trial_point_kernel(
            origin,
            chunk_index * CHUNK_LEN,
            direction,
            step_size as f32,
            penalty,
            trial,
        ))
    }))
}

fn sum_trial_statistics(
    partial_sums: impl IndexedParallelIterator<Item = TrialStatistics>,
) -> TrialStatistics {
    partial_sums.collect::<Vec<_>>().into_iter().fold(
        TrialStatistics::default(),
        |total, partial| TrialStatistics {
            predicted_change: total.predicted_change + partial.predicted_change,
            l1_norm: total.l1_norm + partial.l1_norm,
            squared_norm: total.squared_norm + partial.squared_norm,
            nonzero_count: total.nonzero_count + partial.nonzero_count,
        },
    )
}

#[simd]
fn direction_kernel<L: Lanes>(
    lanes: L,
    history: &History,
    request: &DirectionRequest<'_, Vector>,
    chunk_start: usize,
    direction: &mut [f32],
) {
    let zero = lanes.splat(0.0);
    let penalty = request.penalty;
    let factors = request.s_factors.iter().zip(request.y_factors);
    let terms: Vec<_> = request
        .slots
        .iter()
        .zip(factors)
        .map(|(slot, (&s, &y))| (get_slot_range(*slot).start, s as f32, y as f32))
        .collect();
    for (d_block, start) in direction.chunks_mut(BLOCK_LEN).zip((chunk_start..).step_by(BLOCK_LEN))
    {
        let (w_block, g_block) =
            (get_block(&request.origin.weights, start), get_block(&request.origin.gradient, start));
        let scale = request.scale.map(|scale| get_block(scale, start));
        let words = &history.words[start * history.slot_count..][..history.slot_count * BLOCK_LEN];
        for offset in (0..d_block.len() / L::LEN).map(|index| index * L::LEN) {
            let w = lanes.load(w_block, offset);
            let v = compute_pseudo_gradient(lanes, w, lanes.load(g_block, offset), penalty);
            let (mut s_terms, mut y_terms) = (zero, v * lanes.splat(request.v_factor as f32));
            for &(slot, s_factor, y_factor) in &terms {
                let (s, y) = load_pair(lanes, words, slot + offset);
                (s_terms, y_terms) = (
                    s.mul_add(lanes.splat(s_factor), s_terms),
                    y.mul_add(lanes.splat(y_factor), y_terms),
                );
            }
            let mut d = s_terms + apply_scale(lanes, y_terms, scale, offset);
            if penalty.l1 > 0.0 {
                d = match request.orthant {
                    Orthant::Strict => project_onto_orthant(lanes, d, -v),
                    Orthant::Relaxed => {
                        w.simd_eq(zero).select(project_onto_orthant(lanes, d, -v), d)
                    }
                };
            }
            lanes.store(d, d_block, offset);
        }
    }
}

#[simd]
fn trial_point_kernel<L: Lanes>(
    lanes: L,
    origin: &Point<Vector>,
    chunk_start: usize,
    direction: &[f32],
    step_size: f32,
    penalty: Penalty,
    trial: &mut [f32],
) -> TrialStatistics {
    let zero = lanes.splat(0.0);
    let mut statistics = TrialStatistics::default();
    for ((trial, d_block), start) in trial
        .chunks_mut(BLOCK_LEN)
        .zip(direction.chunks(BLOCK_LEN))
        .zip((chunk_start..).step_by(BLOCK_LEN))
    {
        let (w_block, g_block) =
            (get_block(&origin.weights, start), get_block(&origin.gradient, start));
        let [mut predicted_change, mut l1_norm, mut squared_norm, mut nonzero_count] = [zero; 4];
        for offset in (0..d_block.len() / L::LEN).map(|index| index * L::LEN) {
            let w = lanes.load(w_block, offset);
            let v = compute_pseudo_gradient(lanes, w, lanes.load(g_block, offset), penalty);
            let mut next = lanes.load(d_block, offset).mul_add(lanes.splat(step_size), w);
            if penalty.l1 > 0.0 {
                next = project_onto_orthant(lanes, next, w.simd_eq(zero).select(-v, w));
            }
            lanes.store(next, trial, offset);
            predicted_change = v.mul_add(next - w, predicted_change);
            l1_norm += next.abs();
            squared_norm = next.mul_add(next, squared_norm);
            nonzero_count += next.simd_eq(zero).select(zero, lanes.splat(1.0));
        }
        statistics.predicted_change += f64::from(predicted_change.reduce_sum());
        statistics.l1_norm += f64::from(l1_norm.reduce_sum());
        statistics.squared_norm += f64::from(squared_norm.reduce_sum());
        statistics.nonzero_count += nonzero_count.reduce_sum() as usize;
    }
    statistics
}
