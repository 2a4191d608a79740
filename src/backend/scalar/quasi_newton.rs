//! Element-wise implementation of the fused optimiser passes defined in
//! `backend/traits/optimiser_passes.rs`.

use crate::backend::{
    DirectionRequest, HistoryUpdate, InnerProducts, Orthant, PairProducts, Penalty, Point,
    TrialStatistics,
};

/// A correction pair: the change in the weights `s`, and the resulting change in the gradient `y`.
#[derive(Debug, Clone)]
pub struct Pair {
    pub(super) s: Vec<f64>,
    pub(super) y: Vec<f64>,
}

impl Pair {
    pub(super) fn new_zeroed(len: usize) -> Self {
        Self { s: vec![0.0; len], y: vec![0.0; len] }
    }
}

/// The correction pairs, by slot, and the indices of the weights that they exclude.
#[derive(Debug)]
pub struct History {
    pub(super) pairs: Vec<Pair>,
    pub(super) len: usize,
    pub(super) subset: Vec<usize>,
}

fn compute_pseudo_gradient(point: &Point<Vec<f64>>, index: usize, penalty: Penalty) -> f64 {
    penalty.compute_pseudo_gradient(point.weights[index], point.gradient[index])
}

pub(super) fn update_history(
    History { pairs: history, subset, .. }: &mut History,
    update: &HistoryUpdate<'_, Vec<f64>>,
) -> InnerProducts {
    let HistoryUpdate { point, slots, penalty, .. } = *update;
    let is_relaxed = penalty.l1 > 0.0 && update.orthant == Orthant::Relaxed;
    let mut products = InnerProducts {
        pairs: vec![PairProducts::default(); slots.len()],
        v_v: 0.0,
        subset: subset.iter().map(|&index| [point.weights[index], point.gradient[index]]).collect(),
    };
    for index in 0..point.weights.len() {
        let v = compute_pseudo_gradient(point, index, penalty);
        let scale = update.scale.map_or(1.0, |scale| scale[index]);
        products.v_v += v * v;
        let Some(&newest_slot) = slots.last() else { continue };
        if let Some(previous) = update.previous {
            let s = point.weights[index] - previous.weights[index];
            let y = point.gradient[index] - previous.gradient[index] + penalty.l2 * s;
            history[newest_slot].s[index] = if scale == 0.0 { 0.0 } else { s };
            history[newest_slot].y[index] =
                if scale == 0.0 || is_relaxed && s == 0.0 { 0.0 } else { y };
        }
        let newest = history[newest_slot].y[index];
        for (sums, &slot) in products.pairs.iter_mut().zip(slots) {
            let (s, y) = (history[slot].s[index], history[slot].y[index]);
            sums.s_newest += s * newest;
            sums.y_newest += y * scale * newest;
            sums.s_v += s * v;
            sums.y_v += y * scale * v;
        }
    }
    products
}

pub(super) fn compute_direction(
    History { pairs: history, subset, .. }: &History,
    request: &DirectionRequest<'_, Vec<f64>>,
    direction: &mut [f64],
) {
    for (index, d) in direction.iter_mut().enumerate() {
        let v = compute_pseudo_gradient(request.origin, index, request.penalty);
        let (mut s_terms, mut y_terms) = (0.0, request.v_factor * v);
        for (i, &slot) in request.slots.iter().enumerate() {
            s_terms += request.s_factors[i] * history[slot].s[index];
            y_terms += request.y_factors[i] * history[slot].y[index];
        }
        *d = s_terms + request.scale.map_or(1.0, |scale| scale[index]) * y_terms;
        if let Ok(position) = subset.binary_search(&index) {
            *d = request.subset_direction[position];
        }
        let is_constrained =
            request.orthant == Orthant::Strict || request.origin.weights[index] == 0.0;
        if request.penalty.l1 > 0.0 && is_constrained && *d * v >= 0.0 {
            *d = 0.0;
        }
    }
}

pub(super) fn compute_trial_point(
    origin: &Point<Vec<f64>>,
    direction: &[f64],
    step_size: f64,
    penalty: Penalty,
    trial: &mut [f64],
) -> TrialStatistics {
    let mut statistics = TrialStatistics::default();
    for (index, next) in trial.iter_mut().enumerate() {
        let (w, v) = (origin.weights[index], compute_pseudo_gradient(origin, index, penalty));
        *next = w + step_size * direction[index];
        let orthant = if w == 0.0 { -v } else { w };
        if penalty.l1 > 0.0 && *next * orthant <= 0.0 {
            *next = 0.0;
        }
        statistics.predicted_change += v * (*next - w);
        statistics.l1_norm += next.abs();
        statistics.squared_norm += *next * *next;
        statistics.nonzero_count += usize::from(*next != 0.0);
    }
    statistics
}
