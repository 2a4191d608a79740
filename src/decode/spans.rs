//! The spans of a path, and the exact probability of each.
//!
//! A span's probability is the total probability of the paths that have a span with the same start,
//! end and type. With edge[t, p, y] = exp(arc score) and node[t, y] = exp(node score):
//!
//!   incoming[t, y] = sum_p alpha[t-1, p] * edge[t, p, y]
//!   alpha[t, y]    = incoming[t, y] * node[t, y] / c[t],   where c[t] normalises the row
//!   gamma[t-1, p]  = alpha[t-1, p] * sum_y edge[t, p, y] * gamma[t, y] / incoming[t, y]
//!
//! `gamma` is the marginal, starting from gamma[T-1] = alpha[T-1]. Restricting the last sum to the
//! pairs (p, y) that agree with a span, from its end to its start, gives that span's probability.
//! The spans of a path are disjoint, so one backward sweep serves all of them, in O(T Y²).
//!
//! The arithmetic is f64. If a factor or an alpha is small enough to underflow in a product, the
//! sequence is recomputed with logarithms.

use std::ops::Range;

use serde::Serialize;

use crate::backend::cpu::inference::LatticeView;
use crate::eval::format_name;
use crate::labels::SpanEncoding;

/// A labelled range of tokens.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Span {
    /// The index of the first token.
    pub start: usize,
    /// The index after the last token.
    pub end: usize,
    /// The entity type, such as `PER` for `B-PER I-PER`. Bytes that are not UTF-8 are escaped.
    pub label: String,
    /// The total probability of the allowed paths that have a span with this start, end and label.
    pub probability: f64,
}

/// The memory of [`SpanLattice`], as a multiple of the size of the node scores.
pub(super) const SPAN_MEMORY_FACTOR: usize = 4;

/// A representation of non-negative numbers in an `f64`.
trait Domain {
    const ZERO: f64;
    const ONE: f64;
    fn from_log(x: f64) -> f64;
    fn to_linear(x: f64) -> f64;
    fn add(a: f64, b: f64) -> f64;
    fn multiply(a: f64, b: f64) -> f64;
    /// Divides `a` by `b`, where `a` is zero if `b` is.
    fn divide(a: f64, b: f64) -> f64;
    /// Returns whether a product of three numbers such as `x` could underflow.
    fn is_too_small(x: f64) -> bool;

    fn sum(terms: impl Iterator<Item = f64>) -> f64 {
        terms.fold(Self::ZERO, Self::add)
    }
}

struct Linear;

impl Domain for Linear {
    const ZERO: f64 = 0.0;
    const ONE: f64 = 1.0;

    fn from_log(x: f64) -> f64 {
        // Only −∞ maps to zero, so `is_too_small` detects every underflow.
        if x == f64::NEG_INFINITY { 0.0 } else { x.max(-700.0).exp() }
    }
    fn to_linear(x: f64) -> f64 {
        x
    }
    fn add(a: f64, b: f64) -> f64 {
        a + b
    }
    fn multiply(a: f64, b: f64) -> f64 {
        a * b
    }
    fn divide(a: f64, b: f64) -> f64 {
        a / b.max(f64::MIN_POSITIVE)
    }
    fn is_too_small(x: f64) -> bool {
        (x > 0.0) & (x < 1e-100)
    }
}

struct Logarithmic;

impl Domain for Logarithmic {
    const ZERO: f64 = f64::NEG_INFINITY;
    const ONE: f64 = 0.0;

    fn from_log(x: f64) -> f64 {
        x
    }
    fn to_linear(x: f64) -> f64 {
        x.exp()
    }
    fn add(a: f64, b: f64) -> f64 {
        let (min, max) = (a.min(b), a.max(b));
        if min == Self::ZERO { max } else { max + (min - max).exp().ln_1p() }
    }
    fn multiply(a: f64, b: f64) -> f64 {
        a + b
    }
    fn divide(a: f64, b: f64) -> f64 {
        a - b.max(f64::MIN)
    }
    fn is_too_small(_: f64) -> bool {
        false
    }
}

fn has_underflow_risk<D: Domain>(values: &[f64]) -> bool {
    values.iter().fold(false, |has_risk, &x| has_risk | D::is_too_small(x))
}

/// Overwrites `factors` with the exponentials of the `[rows, stride]` `scores` minus their maximum,
/// without the padding.
fn exponentiate_scores<D: Domain>(view: LatticeView<'_>, scores: &[f32], factors: &mut Vec<f64>) {
    factors.clear();
    for row in scores.chunks_exact(view.shape.stride) {
        factors.extend(row[..view.shape.label_count].iter().map(|&score| f64::from(score)));
    }
    let max_score = factors.iter().copied().fold(f64::MIN, f64::max);
    factors.iter_mut().for_each(|factor| *factor = D::from_log(*factor - max_score));
}

/// The forward pass over one sequence, and the buffers of the backward pass.
#[derive(Debug, Default)]
pub(super) struct SpanLattice {
    is_logarithmic: bool,
    /// `[T, Y]`
    alpha: Vec<f64>,
    /// `[T, Y]`
    incoming: Vec<f64>,
    /// `[Y, Y]`: the factors of the arcs into the current token.
    edges: Vec<f64>,
    /// `[Y]`
    rows: [Vec<f64>; 3],
}

impl SpanLattice {
    /// Runs the forward pass. The probabilities are normalised over the paths that `view` allows.
    pub fn run_forward(&mut self, view: LatticeView<'_>) {
        self.is_logarithmic = !self.try_run_forward::<Linear>(view);
        if self.is_logarithmic {
            self.try_run_forward::<Logarithmic>(view);
        }
    }

    /// Returns `false` if `D` could underflow.
    fn try_run_forward<D: Domain>(&mut self, view: LatticeView<'_>) -> bool {
        let Self { alpha, incoming, edges, rows: [nodes, ..], .. } = self;
        let label_count = view.shape.label_count;
        alpha.clear();
        incoming.clear();
        for values in [&mut *alpha, &mut *incoming] {
            values.reserve_exact(view.nodes.len() / view.shape.stride * label_count);
        }
        for (t, scores) in view.nodes.chunks_exact(view.shape.stride).enumerate() {
            if t == 1 || t > 1 && !view.arcs.is_empty() {
                exponentiate_scores::<D>(view, view.get_arcs(t), edges);
                if has_underflow_risk::<D>(edges) {
                    return false;
                }
            }
            incoming.resize((t + 1) * label_count, if t == 0 { D::ONE } else { D::ZERO });
            let sums = &mut incoming[t * label_count..];
            let previous_alpha = &alpha[t.saturating_sub(1) * label_count..];
            for (&weight, row) in previous_alpha.iter().zip(edges.chunks_exact(label_count)) {
                for (sum, &edge) in sums.iter_mut().zip(row) {
                    *sum = D::add(*sum, D::multiply(weight, edge));
                }
            }
            exponentiate_scores::<D>(view, scores, nodes);
            alpha.extend(sums.iter().zip(&*nodes).map(|(&sum, &node)| D::multiply(sum, node)));
            let row = &mut alpha[t * label_count..];
            let total = D::sum(row.iter().copied());
            row.iter_mut().for_each(|x| *x = D::divide(*x, total));
            if has_underflow_risk::<D>(nodes) || has_underflow_risk::<D>(row) {
                return false;
            }
        }
        true
    }

    /// After [`Self::run_forward`], overwrites `spans` with the spans of `path`.
    pub fn find_spans(
        &mut self,
        view: LatticeView<'_>,
        encoding: &SpanEncoding,
        path: &[u32],
        spans: &mut Vec<Span>,
    ) {
        spans.clear();
        spans.extend(encoding.iter_spans(path).map(|(Range { start, end }, type_id)| {
            let label = format_name(encoding.get_type_name(type_id));
            Span { start, end, label, probability: 0.0 }
        }));
        if self.is_logarithmic {
            self.run_backward::<Logarithmic>(view, encoding, path, spans);
        } else {
            self.run_backward::<Linear>(view, encoding, path, spans);
        }
    }

    /// Sets the probabilities of `spans`.
    fn run_backward<D: Domain>(
        &mut self,
        view: LatticeView<'_>,
        encoding: &SpanEncoding,
        path: &[u32],
        mut spans: &mut [Span],
    ) {
        let Self { alpha, incoming, edges, rows, .. } = self;
        let label_count = view.shape.label_count;
        rows.iter_mut().for_each(|row| row.resize(label_count, D::ZERO));
        // `gamma / incoming` at token `t + 1`, and the same over the paths that have the rest of
        // the current span. `output` receives either of them for token `t`.
        let [ratios, span_ratios, output] = rows;
        let get_row = |t: usize| t * label_count..(t + 1) * label_count;
        for t in (0..path.len()).rev() {
            let Some(span) = spans.last_mut() else { return };
            let is_last = t + 1 == path.len();
            if !is_last && !view.arcs.is_empty() {
                exponentiate_scores::<D>(view, view.get_arcs(t + 1), edges);
            }
            let (alpha_row, incoming_row) = (&alpha[get_row(t)], &incoming[get_row(t)]);
            // Computes gamma[t, p] from the `ratios` of the labels that continue `p`, or of the
            // other labels.
            let compute_restricted = |p: usize, ratios: &[f64], is_continued: bool| {
                if is_last {
                    return alpha_row[p];
                }
                let terms =
                    (0..).zip(edges[get_row(p)].iter().zip(ratios)).filter(|(y, (_, x))| {
                        **x != D::ZERO && encoding.is_continuation(p as u32, *y) == is_continued
                    });
                let sum = D::sum(terms.map(|(_, (&edge, &ratio))| D::multiply(edge, ratio)));
                D::multiply(alpha_row[p], sum)
            };
            if t + 1 == span.start {
                let terms = (0..label_count).map(|p| compute_restricted(p, span_ratios, false));
                span.probability = D::to_linear(D::sum(terms)).min(1.0);
                spans.split_off_last_mut();
            }
            if let Some(span) = spans.last_mut().filter(|span| t < span.end) {
                let is_continued = t + 1 < span.end;
                let next_ratios = if is_continued { &*span_ratios } else { &*ratios };
                let type_id = encoding.get_type_id(path[t]);
                for (p, output) in output.iter_mut().enumerate() {
                    *output = match encoding.get_type_id(p as u32) == type_id {
                        true => compute_restricted(p, next_ratios, is_continued),
                        false => D::ZERO,
                    };
                }
                if t == 0 {
                    span.probability = D::to_linear(D::sum(output.iter().copied())).min(1.0);
                }
                divide_rows::<D>(output, incoming_row, span_ratios);
            }
            output.copy_from_slice(alpha_row);
            if !is_last {
                for (output, row) in output.iter_mut().zip(edges.chunks_exact(label_count)) {
                    *output = D::multiply(*output, compute_dot_product::<D>(row, ratios));
                }
            }
            divide_rows::<D>(output, incoming_row, ratios);
        }
    }
}

fn divide_rows<D: Domain>(dividends: &[f64], divisors: &[f64], quotients: &mut [f64]) {
    for (quotient, (&a, &b)) in quotients.iter_mut().zip(dividends.iter().zip(divisors)) {
        *quotient = D::divide(a, b);
    }
}

fn compute_dot_product<D: Domain>(a: &[f64], b: &[f64]) -> f64 {
    // Four independent sums allow vectorisation.
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [D::ZERO; 4];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|i| D::add(sums[i], D::multiply(a[i], b[i])));
    }
    D::sum(sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| D::multiply(a, b))))
}
