//! Scaled forward-backward over a group of sequences, processed in lockstep.
//!
//! With `e[t] = exp(nodes[t] - its maximum)` and `M = exp(arcs - their maximum)`:
//!
//! ```text
//! alpha[t] = (alpha[t-1] M) * e[t] / c[t]           c[t] makes the row sum to one
//! r[t]     = e[t] * beta[t] / c[t],                 beta[t-1] = M r[t],   beta[T-1] = 1
//! P[t, j]  = alpha[t, j] * beta[t, j],              P[t, i, j] = alpha[t-1, i] M[i, j] r[t, j]
//! ```
//!
//! and log Z is the sum of every `log c[t]` and every subtracted maximum. Processing sequences in
//! lockstep turns the Y × Y step into a matrix product and hides its latency.
//!
//! An entry that underflows is below `e^-86 / c[t]`, and `beta` is at most `e^R`, where R is the
//! maximum arc score minus the minimum. Underflow in f32 is therefore negligible while
//! `R - log c[t]` is well below 86. The forward pass checks this bound, and a group that violates
//! it is recomputed in f64.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::sparse_transitions::Direction;
use super::transitions::{Transitions, exponentiate_matrix};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};
use crate::backend::cpu::simd::matmul::{InputRows, add_outer_products, multiply_rows};
use crate::backend::scalar::lattice::Lattice;
use crate::model::ModelKind;

/// The largest `R - log c[t]` at which underflow loses less than 1e-8 of the probability mass.
pub(crate) const MAX_LOG_RANGE: f32 = 67.0;

/// The corresponding limit for [`Moment::Variance`], which squares `r`.
const MAX_VARIANCE_LOG_RANGE: f32 = 38.0;

/// The rows and the weight of one sequence in a group.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowRange {
    /// The index of the first row.
    pub(crate) start: usize,
    pub(crate) len: usize,
    /// The sequence weight, which multiplies its marginals.
    pub(crate) weight: f32,
}

impl RowRange {
    pub(crate) fn to_range(self) -> std::ops::Range<usize> {
        self.start..self.start + self.len
    }
}

/// The function of the marginal `P` that overwrites each score.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moment {
    /// `P`
    Mean,
    /// `P (1 - P)`
    Variance,
}

impl Moment {
    /// Returns `weight` times this moment, given `weighted_marginal = weight * P`.
    #[inline]
    pub(crate) fn compute_weighted(self, weighted_marginal: f32, weight: f32) -> f32 {
        match self {
            Self::Variance if weight != 0.0 => {
                weighted_marginal * (1.0 - weighted_marginal / weight)
            }
            _ => weighted_marginal,
        }
    }
}

/// The scores of a group of sequences, which [`ForwardBackward::compute_marginals`] overwrites with
/// weighted marginals.
#[derive(Debug)]
pub(crate) struct SequenceGroup<'a> {
    pub(crate) shape: RowShape,
    pub(crate) transitions: &'a Transitions,
    /// One range per sequence. The ranges are contiguous and cover all rows.
    pub(crate) row_ranges: &'a [RowRange],
    /// `[rows, stride]`, with −∞ in the padding.
    pub(crate) nodes: &'a mut [f32],
    /// `[rows, Y, stride]`, or empty when all positions share the transitions.
    pub(crate) arcs: &'a mut [f32],
    /// `[Y, stride]`: accumulates the marginals of the shared transitions. Ignored if empty.
    pub(crate) transition_sums: &'a mut [f32],
}

/// Scratch buffers for [`ForwardBackward::compute_marginals`].
#[derive(Debug, Clone, Default)]
pub(crate) struct ForwardBackward {
    /// `[rows, stride]`
    alpha: Scratch,
    /// `[rows, stride]`: `e` in the forward pass, overwritten with `r` in the backward pass.
    factors: Scratch,
    /// `[rows, Y, stride]`: `M`, if it differs between positions.
    arc_factors: Scratch,
    /// `[rows]`: the maxima subtracted at each position.
    shifts: Vec<f32>,
    /// `[rows]`: `1 / c`.
    scales: Vec<f32>,
    /// The non-empty sequences by descending length. `starts` has their first rows.
    order: Vec<RowRange>,
    starts: Vec<usize>,
    /// Temporary values of [`Self::add_transition_marginals`].
    transition_scratch: Scratch,
    /// log Z of each sequence, set by [`ForwardBackward::compute_marginals`].
    pub(crate) log_z: Vec<f64>,
}

impl ForwardBackward {
    /// Overwrites the scores in `group` with the weighted `moment` of their marginals. Returns
    /// false if it had to fall back to f64.
    pub(crate) fn compute_marginals(
        &mut self,
        group: &mut SequenceGroup<'_>,
        moment: Moment,
    ) -> bool {
        let shape = group.shape;
        let max_log_range =
            if moment == Moment::Mean { MAX_LOG_RANGE } else { MAX_VARIANCE_LOG_RANGE };
        if !self.run_forward(group, max_log_range) {
            self.log_z = group
                .row_ranges
                .iter()
                .map(|&row_range| compute_marginals_f64(group, row_range, moment))
                .collect();
            return false;
        }
        dispatch!(shape, backward_kernel(self, group));
        self.add_transition_marginals(group, false);
        if moment == Moment::Variance {
            self.convert_to_variance(group);
        }
        true
    }

    /// Runs the forward pass and fills `log_z`. Returns false if `R - log c[t]` exceeds
    /// `max_log_range` at any position.
    pub(crate) fn run_forward(&mut self, group: &SequenceGroup<'_>, max_log_range: f32) -> bool {
        let shape = group.shape;
        self.order.clear();
        self.order.extend(group.row_ranges.iter().filter(|row_range| row_range.len > 0));
        self.order.sort_by_key(|row_range| std::cmp::Reverse(row_range.len));
        self.starts.clear();
        self.starts.extend(self.order.iter().map(|row_range| row_range.start));
        self.alpha.resize_and_borrow(group.nodes.len());
        self.scales.resize(group.nodes.len() / shape.stride, 0.0);
        self.shifts.resize(self.scales.len(), 0.0);
        exponentiate_rows(
            shape,
            group.nodes,
            self.factors.resize_and_borrow(group.nodes.len()),
            &mut self.shifts,
        );

        let (mut shared_shift, mut spread) = (0.0, 0.0f32);
        if group.arcs.is_empty() {
            let range = group.transitions.get_factors().range;
            (shared_shift, spread) = (f64::from(range.shift), range.spread);
        } else {
            let (matrix_len, factors) =
                (shape.get_matrix_len(), self.arc_factors.resize_and_borrow(group.arcs.len()));
            for row in group.row_ranges.iter().flat_map(|row_range| row_range.to_range().skip(1)) {
                let range = exponentiate_matrix(
                    shape,
                    &group.arcs[row * matrix_len..][..matrix_len],
                    &mut factors[row * matrix_len..],
                );
                self.shifts[row] += range.shift;
                spread = spread.max(range.spread);
            }
        }
        if spread.is_nan() || spread > max_log_range {
            return false;
        }
        dispatch!(shape, forward_kernel(self, group));
        let limit = (max_log_range - spread).exp();
        if !self.scales.iter().fold(true, |safe, &scale| safe & (scale <= limit)) {
            return false;
        }
        self.log_z.clear();
        self.log_z.extend(group.row_ranges.iter().map(|row_range| {
            let shifts: f64 =
                self.shifts[row_range.to_range()].iter().map(|&shift| f64::from(shift)).sum();
            shifts + shared_shift * row_range.len.saturating_sub(1) as f64
                - compute_log_product(&self.scales[row_range.to_range()])
        }));
        true
    }

    fn convert_to_variance(&mut self, group: &mut SequenceGroup<'_>) {
        let shape = group.shape;
        for row_range in group.row_ranges {
            let get_range = |row_stride: usize| {
                row_range.start * row_stride..(row_range.start + row_range.len) * row_stride
            };
            let arcs = group.arcs.get_mut(get_range(shape.get_matrix_len())).unwrap_or_default();
            for marginal in group.nodes[get_range(shape.stride)].iter_mut().chain(arcs) {
                *marginal = Moment::Variance.compute_weighted(*marginal, row_range.weight);
            }
            let inverse_weight = if row_range.weight == 0.0 { 0.0 } else { 1.0 / row_range.weight };
            self.factors[get_range(shape.stride)]
                .iter_mut()
                .for_each(|r| *r *= -*r * inverse_weight);
        }
        // The squared arc marginals are also a sum of outer products.
        self.alpha.iter_mut().for_each(|alpha| *alpha *= *alpha);
        self.add_transition_marginals(group, true);
    }

    /// `transition_sums += M * sum_t outer(alpha[t-1], r[t])`, with `M²` if `squared`.
    fn add_transition_marginals(&mut self, group: &mut SequenceGroup<'_>, squared: bool) {
        if !group.arcs.is_empty() || group.transition_sums.is_empty() || self.factors.is_empty() {
            return;
        }
        let (scratch, sums) = (&mut self.transition_scratch, &mut *group.transition_sums);
        let (left, right) = (&*self.alpha, &self.factors[group.shape.stride..]);
        let mut matrix = &*group.transitions.get_factors().forward;
        if let Some(pattern) = group.transitions.get_pattern() {
            return pattern.add_outer_products(left, right, matrix, squared, scratch, sums);
        }
        if squared {
            scratch.assign(matrix).iter_mut().for_each(|factor| *factor *= *factor);
            matrix = scratch;
        }
        dispatch!(any group.shape, outer_products_kernel(left, right, matrix, sums));
    }
}

/// Returns the log of the product of `factors`, each within `e^±MAX_LOG_RANGE`. Takes a logarithm
/// only when the running product approaches the limits of f64.
pub(crate) fn compute_log_product(factors: &[f32]) -> f64 {
    let (mut log, mut product) = (0.0, 1.0f64);
    for chunk in factors.chunks(4) {
        product *= chunk.iter().map(|&factor| f64::from(factor)).product::<f64>();
        if !(1e-150..1e150).contains(&product) {
            (log, product) = (log + product.ln(), 1.0);
        }
    }
    log + product.ln()
}

/// Builds the f64 lattice from the scores in `row_range`.
pub(crate) fn build_f64_lattice(
    group: &SequenceGroup<'_>,
    row_range: RowRange,
    kind: ModelKind,
) -> Lattice {
    let RowShape { label_count, stride, .. } = group.shape;
    let remove_padding = |rows: &[f32]| {
        rows.chunks_exact(stride)
            .flat_map(|row| &row[..label_count])
            .map(|&x| f64::from(x))
            .collect()
    };
    let get_range = |row_stride: usize| {
        row_range.start * row_stride..(row_range.start + row_range.len) * row_stride
    };
    let arcs = if group.arcs.is_empty() {
        group.transitions.get_scores()
    } else {
        &group.arcs[get_range(label_count * stride)]
    };
    Lattice::new(
        kind,
        label_count,
        remove_padding(&group.nodes[get_range(stride)]),
        remove_padding(arcs),
    )
}

/// Zeroes the rows in `row_range`, so that [`add_f64_marginals`] can accumulate into them.
pub(crate) fn clear_rows(group: &mut SequenceGroup<'_>, row_range: RowRange) {
    let get_range = |row_stride: usize| {
        row_range.start * row_stride..(row_range.start + row_range.len) * row_stride
    };
    group.nodes[get_range(group.shape.stride)].fill(0.0);
    group.arcs.get_mut(get_range(group.shape.get_matrix_len())).unwrap_or_default().fill(0.0);
}

/// Adds `weight` times the `moment` of one position's unpadded marginals to the group.
pub(crate) fn add_f64_marginals(
    group: &mut SequenceGroup<'_>,
    row: usize,
    nodes: &[f64],
    arcs: &[f64],
    weight: f32,
    moment: Moment,
) {
    let shape = group.shape;
    let add = |output: &mut [f32], input: &[f64]| {
        for (output, input) in
            output.chunks_exact_mut(shape.stride).zip(input.chunks_exact(shape.label_count))
        {
            output.iter_mut().zip(input).for_each(|(output, &marginal)| {
                *output += weight * moment.compute_weighted(marginal as f32, 1.0)
            });
        }
    };
    add(&mut group.nodes[row * shape.stride..], nodes);
    add(
        if group.arcs.is_empty() {
            group.transition_sums
        } else {
            &mut group.arcs[row * shape.get_matrix_len()..]
        },
        arcs,
    );
}

fn compute_marginals_f64(
    group: &mut SequenceGroup<'_>,
    row_range: RowRange,
    moment: Moment,
) -> f64 {
    let lattice = build_f64_lattice(group, row_range, ModelKind::Crf);
    clear_rows(group, row_range);
    lattice.compute_marginals(&mut |t, nodes, arcs| {
        add_f64_marginals(group, row_range.start + t, nodes, arcs, row_range.weight, moment)
    })
}

/// `factors[t] = exp(scores[t] - shifts[t])`, where `shifts[t]` is the row's maximum.
pub(crate) fn exponentiate_rows(
    shape: RowShape,
    scores: &[f32],
    factors: &mut [f32],
    shifts: &mut [f32],
) {
    dispatch!(shape, exponentiate_rows_kernel(scores, factors, shifts));
}

#[simd]
fn exponentiate_rows_kernel<L: Lanes>(
    lanes: L,
    scores: &[f32],
    factors: &mut [f32],
    shifts: &mut [f32],
) {
    for (scores, shift) in scores.chunks_exact(lanes.get_stride()).zip(&mut *shifts) {
        *shift = lanes.find_max(scores);
    }
    for ((scores, factors), shift) in scores
        .chunks_exact(lanes.get_stride())
        .zip(factors.chunks_exact_mut(lanes.get_stride()))
        .zip(shifts)
    {
        for offset in lanes.iter_offsets() {
            lanes.store(
                lanes.exp(lanes.load(scores, offset) - lanes.splat(*shift)),
                factors,
                offset,
            );
        }
    }
}

#[simd]
fn forward_kernel<L: Lanes>(lanes: L, workspace: &mut ForwardBackward, group: &SequenceGroup<'_>) {
    let (alpha, factors, scales) =
        (&mut *workspace.alpha, &*workspace.factors, &mut workspace.scales[..]);
    let matrix_len = lanes.get_label_count() * lanes.get_stride();
    let mut active_count = workspace.order.len();
    for t in 0..workspace.order.first().map_or(0, |row_range| row_range.len) {
        while workspace.order[active_count - 1].len <= t {
            active_count -= 1;
        }
        let starts = &workspace.starts[..active_count];
        if t == 0 {
            for &start in starts {
                lanes.get_row_mut(alpha, start).fill(1.0);
            }
        } else if group.arcs.is_empty() {
            let input = InputRows { values: None, shift: t - 1 };
            group.transitions.multiply_rows(lanes, Direction::Forward, starts, input, alpha, t);
        } else {
            for &start in starts {
                multiply_rows(
                    lanes,
                    &[start],
                    InputRows { values: None, shift: t - 1 },
                    &workspace.arc_factors[(start + t) * matrix_len..],
                    alpha,
                    t,
                );
            }
        }
        for row in starts.iter().map(|start| start + t) {
            let (alpha, factors) = (lanes.get_row_mut(alpha, row), lanes.get_row(factors, row));
            let mut sum = lanes.splat(0.0);
            for offset in lanes.iter_offsets() {
                sum = lanes.load(alpha, offset).mul_add(lanes.load(factors, offset), sum);
            }
            let scale = 1.0 / sum.reduce_sum();
            for offset in lanes.iter_offsets() {
                lanes.store(
                    lanes.load(alpha, offset) * lanes.load(factors, offset) * lanes.splat(scale),
                    alpha,
                    offset,
                );
            }
            scales[row] = scale;
        }
    }
}

/// `beta` is stored in `group.nodes`, one step ahead of the marginals that overwrite it. It is
/// initialised to the sequence weight instead of 1, which scales every marginal by that weight.
#[simd]
fn backward_kernel<L: Lanes>(
    lanes: L,
    workspace: &mut ForwardBackward,
    group: &mut SequenceGroup<'_>,
) {
    let (alpha, factors, beta) = (&*workspace.alpha, &mut *workspace.factors, &mut *group.nodes);
    let matrix_len = lanes.get_label_count() * lanes.get_stride();
    let mut active_count = 0;
    for t in (0..workspace.order.first().map_or(0, |row_range| row_range.len)).rev() {
        while let Some(row_range) =
            workspace.order.get(active_count).filter(|row_range| row_range.len > t)
        {
            lanes.get_row_mut(beta, row_range.start + t).fill(row_range.weight);
            active_count += 1;
        }
        let starts = &workspace.starts[..active_count];
        for row in starts.iter().map(|start| start + t) {
            let (alpha, factors, beta) = (
                lanes.get_row(alpha, row),
                lanes.get_row_mut(factors, row),
                lanes.get_row_mut(beta, row),
            );
            // The first token has no incoming arc, so its `r` must be zero in the outer products.
            let scale = lanes.splat(if t > 0 { workspace.scales[row] } else { 0.0 });
            for offset in lanes.iter_offsets() {
                lanes.store(
                    lanes.load(factors, offset) * scale * lanes.load(beta, offset),
                    factors,
                    offset,
                );
                lanes.store(lanes.load(alpha, offset) * lanes.load(beta, offset), beta, offset);
            }
        }
        if group.arcs.is_empty() {
            if t > 0 {
                let input = InputRows { values: Some(factors), shift: t };
                group.transitions.multiply_rows(
                    lanes,
                    Direction::Backward,
                    starts,
                    input,
                    beta,
                    t - 1,
                );
            }
            continue;
        }
        for row in starts.iter().map(|start| start + t) {
            let arcs = &mut group.arcs[row * matrix_len..][..matrix_len];
            if t == 0 {
                arcs.fill(0.0);
                continue;
            }
            let (r, alpha, beta) = (
                lanes.get_row(factors, row),
                lanes.get_row(alpha, row - 1),
                lanes.get_row_mut(beta, row - 1),
            );
            beta[lanes.get_label_count()..].fill(0.0);
            let matrix = workspace.arc_factors[row * matrix_len..].chunks_exact(lanes.get_stride());
            for (i, (arcs, matrix)) in
                arcs.chunks_exact_mut(lanes.get_stride()).zip(matrix).enumerate()
            {
                let mut sum = lanes.splat(0.0);
                for offset in lanes.iter_offsets() {
                    let product = lanes.load(matrix, offset) * lanes.load(r, offset);
                    lanes.store(product * lanes.splat(alpha[i]), arcs, offset);
                    sum += product;
                }
                beta[i] = sum.reduce_sum();
            }
        }
    }
}

#[simd]
fn outer_products_kernel<L: Lanes>(
    lanes: L,
    left: &[f32],
    right: &[f32],
    matrix: &[f32],
    sums: &mut [f32],
) {
    add_outer_products(lanes, left, right, matrix, sums);
}
