//! Estimates the gap to the optimum from the recent decreases of the objective, by treating the
//! decreases over the last two windows of iterations as terms of a geometric series.

/// The window length is the iteration count divided by this, and at least `MIN_WINDOW_LEN`.
const WINDOW_DIVISOR: usize = 5;
const MIN_WINDOW_LEN: usize = 3;

/// The bounds on the gap, as multiples of the decrease over the last window. At first the gap falls
/// only as a power of the iteration count, so the lower bound is `EARLY_ITERATIONS` over that count,
/// within this range.
const MIN_GAP_RATIO_RANGE: std::ops::RangeInclusive<f64> = 1.0..=2.2;
const EARLY_ITERATIONS: f64 = 100.0;
const MAX_GAP_RATIO: f64 = 10.0;

#[derive(Debug, Clone, Copy)]
pub(super) struct GapEstimate {
    /// The distance of the objective from its minimum.
    pub(super) distance: f64,
    /// The number of iterations in which `distance` falls by a factor of e.
    pub(super) decay_iterations: f64,
}

/// Returns the estimate after the iterations that had `objectives`, unless they are too few.
pub(super) fn estimate_gap(objectives: &[f64]) -> Option<GapEstimate> {
    let window_len = MIN_WINDOW_LEN.max(objectives.len() / WINDOW_DIVISOR);
    let get_earlier = |window_count: usize| objectives.iter().rev().nth(window_count * window_len);
    let (current, middle, first) = (get_earlier(0)?, get_earlier(1)?, get_earlier(2)?);
    let (last_decrease, previous_decrease) = ((middle - current).max(0.0), first - middle);
    let min_ratio = (EARLY_ITERATIONS / objectives.len() as f64)
        .clamp(*MIN_GAP_RATIO_RANGE.start(), *MIN_GAP_RATIO_RANGE.end());
    let ratio = if last_decrease < previous_decrease {
        (last_decrease / (previous_decrease - last_decrease)).clamp(min_ratio, MAX_GAP_RATIO)
    } else {
        MAX_GAP_RATIO
    };
    let decay_iterations = window_len as f64 / ratio.recip().ln_1p();
    Some(GapEstimate { distance: ratio * last_decrease, decay_iterations })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the true gap when the estimate first falls to `target`.
    fn compute_final_gap(target: f64, get_gap: impl Fn(f64) -> f64) -> f64 {
        let mut objectives = Vec::new();
        while estimate_gap(&objectives).is_none_or(|estimate| estimate.distance > target) {
            objectives.push(1.0 + get_gap(objectives.len() as f64 + 1.0));
        }
        get_gap(objectives.len() as f64)
    }

    #[test]
    fn estimate_is_reached_near_the_target_at_any_convergence_rate() {
        for rate in [0.5f64, 0.8, 0.95, 0.99, 0.999] {
            let gap = compute_final_gap(2e-5, |iteration| rate.powf(iteration));
            assert!((5e-8..2.5e-5).contains(&gap), "rate {rate}: {gap}");
        }
        for exponent in [1.25, 1.5, 2.0, 3.0] {
            let gap = compute_final_gap(1e-2, |iteration| 10.0 * iteration.powf(-exponent));
            assert!((1e-3..2.5e-2).contains(&gap), "exponent {exponent}: {gap}");
        }
    }
}
