//! Approximate forward-backward in O(Y) instead of O(Y²) per token, by a particle filter (Fearnhead
//! and Clifford, 2003). It is used only where approximate marginals are sufficient, such as the SGD
//! warm-up.
//!
//! After each forward step, a label with normalised mass `alpha >= RESAMPLE_THRESHOLD` survives
//! unchanged. Any other label survives with probability `alpha / RESAMPLE_THRESHOLD`, and then has
//! mass `RESAMPLE_THRESHOLD`, so that the estimate of Z is unbiased. The gold label always
//! survives. The backward pass visits only the survivors:
//!
//! ```text
//! predicted[t] = mass[t-1] M
//! P[t, i, j]   = P[t, j] mass[t-1, i] M[i, j] / predicted[t, j],      P[t-1, i] = sum_j P[t, i, j]
//! ```

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::forward_backward::{
    Moment, RowRange, SequenceGroup, compute_log_product, exponentiate_rows,
};
use super::transitions::Factors;
use crate::backend::cpu::simd::buffer::{CACHE_LINE_FLOATS, Scratch};
use crate::backend::cpu::simd::lanes::{Lanes, dispatch, for_each_tile};
use crate::support::limits::MAX_LABELS;
use crate::support::random::Random;

/// With fewer labels, exact forward-backward is as fast.
const MIN_LABELS: usize = 40;

/// At most about `1 / RESAMPLE_THRESHOLD` labels survive at each token.
const RESAMPLE_THRESHOLD: f32 = 1.0 / 32.0;

/// Lower bounds on a label's predicted mass and on the gold label's mass, which keep all
/// intermediate values within the range of f32.
const MIN_PREDICTED_MASS: f32 = 1e-20;
const MIN_GOLD_MASS: f32 = 1e-12;

/// The number of start offsets into `RANDOM_THRESHOLDS`.
const THRESHOLD_OFFSET_COUNT: usize = 1 << 10;
/// Uniform random values in (0, `RESAMPLE_THRESHOLD`]. Each token compares the masses of its labels
/// with a contiguous slice of them.
static RANDOM_THRESHOLDS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut random = Random::new(0, 0);
    let thresholds = (0..THRESHOLD_OFFSET_COUNT + MAX_LABELS + CACHE_LINE_FLOATS)
        .map(|_| (1.0 - random.next_f64()) as f32 * RESAMPLE_THRESHOLD);
    thresholds.collect()
});

/// A label that survived resampling at one token.
#[derive(Debug, Clone, Copy)]
struct Particle {
    label: usize,
    mass: f32,
    predicted: f32,
    marginal: f32,
}

/// Scratch buffers for [`ParticleFilter::estimate_marginals`].
#[derive(Debug, Clone, Default)]
pub(crate) struct ParticleFilter {
    /// `[T, stride]`: `exp(score - shift)`. `shifts` is `[T]`.
    factors: Scratch,
    shifts: Scratch,
    /// `[T]`: the normaliser of each token's masses.
    totals: Scratch,
    /// `[stride]`
    predicted: Scratch,
    survivors: Vec<Particle>,
    /// `[T + 1]`: the offset of each token's particles in `survivors`.
    starts: Vec<usize>,
}

impl ParticleFilter {
    /// Returns whether [`Self::estimate_marginals`] supports `group` and is faster than exact
    /// forward-backward.
    pub(crate) fn is_applicable(group: &SequenceGroup<'_>) -> bool {
        (MIN_LABELS..=MAX_LABELS).contains(&group.shape.label_count) && group.arcs.is_empty()
    }

    /// Approximates
    /// [`compute_marginals`](super::forward_backward::ForwardBackward::compute_marginals) for one
    /// sequence. Returns log Z.
    pub(crate) fn estimate_marginals(
        &mut self,
        group: &mut SequenceGroup<'_>,
        row_range: RowRange,
        gold: &[u32],
        moment: Moment,
    ) -> f64 {
        let (stride, transitions) = (group.shape.stride, group.transitions.get_factors());
        let nodes = &mut group.nodes[row_range.start * stride..][..row_range.len * stride];
        let (factors, shifts) = (
            self.factors.resize_and_borrow(nodes.len()),
            self.shifts.resize_and_borrow(row_range.len),
        );
        exponentiate_rows(group.shape, nodes, factors, shifts);
        dispatch!(any group.shape, forward_kernel(self, transitions, gold));
        nodes.fill(0.0);
        for t in (0..row_range.len).rev() {
            let (earlier, rest) = self.survivors.split_at_mut(self.starts[t]);
            let current = &mut rest[..self.starts[t + 1] - self.starts[t]];
            for target in &mut *current {
                nodes[t * stride + target.label] =
                    row_range.weight * moment.compute_weighted(target.marginal, 1.0);
                target.predicted = target.marginal / target.predicted;
            }
            for source in &mut earlier[self.starts[t.saturating_sub(1)]..] {
                let factors = &transitions.forward[source.label * stride..][..stride];
                let sums = &mut group.transition_sums[source.label * stride..][..stride];
                let mut marginal = 0.0;
                for target in &*current {
                    let arc_marginal = source.mass * factors[target.label] * target.predicted;
                    sums[target.label] +=
                        row_range.weight * moment.compute_weighted(arc_marginal, 1.0);
                    marginal += arc_marginal;
                }
                source.marginal = marginal;
            }
        }
        let shifts: f64 = self.shifts.iter().map(|&shift| f64::from(shift)).sum();
        let arc_count = row_range.len.saturating_sub(1) as f64;
        shifts + arc_count * f64::from(transitions.range.shift) + compute_log_product(&self.totals)
    }
}

#[simd]
fn forward_kernel<L: Lanes>(
    lanes: L,
    particle_filter: &mut ParticleFilter,
    transitions: &Factors,
    gold: &[u32],
) {
    let ParticleFilter { factors, shifts, totals, predicted, survivors, starts } = particle_filter;
    let (predicted, totals) =
        (predicted.resize_and_borrow(lanes.get_stride()), totals.resize_and_borrow(gold.len()));
    let (matrix, all_thresholds) = (&*transitions.forward, &RANDOM_THRESHOLDS[..]);
    predicted.fill(1.0);
    survivors.clear();
    starts.clear();
    for (t, (factors, &gold)) in factors.chunks_exact(lanes.get_stride()).zip(gold).enumerate() {
        if let Some(&start) = starts.last() {
            for_each_tile!(lanes, 4, |W, column| {
                let mut sums = [lanes.splat(MIN_PREDICTED_MASS); W];
                for source in &survivors[start..] {
                    let row = &matrix[source.label * lanes.get_stride() + column..][..W * L::LEN];
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum =
                            lanes.load(row, index * L::LEN).mul_add(lanes.splat(source.mass), *sum);
                    }
                }
                for (index, sum) in sums.into_iter().enumerate() {
                    lanes.store(sum, predicted, column + index * L::LEN);
                }
            });
        }
        let mut total = lanes.splat(0.0);
        for offset in lanes.iter_offsets() {
            total = lanes.load(predicted, offset).mul_add(lanes.load(factors, offset), total);
        }
        let (total, start, gold) = (total.reduce_sum(), survivors.len(), gold as usize);
        let make_particle = |label: usize, min_mass: f32| {
            let mass = (predicted[label] * factors[label]).max(min_mass * total);
            Particle { label, mass, predicted: predicted[label], marginal: 0.0 }
        };
        starts.push(start);
        survivors.push(make_particle(gold, MIN_GOLD_MASS));
        // The low bits of the scores change with every update, so they are used as the seed.
        let seed = (shifts[t].to_bits() ^ t as u32).wrapping_mul(0x9e37_79b1);
        let thresholds =
            &all_thresholds[(seed >> (32 - THRESHOLD_OFFSET_COUNT.ilog2())) as usize..];
        for first in (0..lanes.get_stride()).step_by(64) {
            let mut survivor_bits = 0u64;
            for offset in (first..lanes.get_stride().min(first + 64)).step_by(L::LEN) {
                let masses = lanes.load(predicted, offset) * lanes.load(factors, offset);
                survivor_bits |= masses
                    .simd_gt(lanes.load(thresholds, offset) * lanes.splat(total))
                    .to_bitmask()
                    << (offset - first);
            }
            survivor_bits &= !(u64::from(gold / 64 == first / 64) << (gold % 64));
            while survivor_bits != 0 {
                survivors.push(make_particle(
                    first + survivor_bits.trailing_zeros() as usize,
                    RESAMPLE_THRESHOLD,
                ));
                survivor_bits &= survivor_bits - 1;
            }
        }
        totals[t] = survivors[start..].iter().map(|particle| particle.mass).sum();
        for particle in &mut survivors[start..] {
            particle.mass /= totals[t];
            particle.marginal = particle.mass;
        }
    }
    starts.push(survivors.len());
}
