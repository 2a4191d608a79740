//! Checks the fused optimiser passes against their definitions in
//! `backend/traits/optimiser_passes.rs`.
//!
//! Weights are multiples of ¼ and gradients are multiples of ⅛, with magnitude at most 2. Every s
//! and y then has at most six significant bits and is exact in bfloat16, and every element of a
//! direction or a trial point is exact in f32. Vectors must therefore match exactly, and no sign
//! depends on rounding.

use chaincrf::backend::{
    DirectionRequest, HistoryUpdate, InnerProducts, Orthant, Penalty, Point, TrainingBackend,
    TrialStatistics,
};
use chaincrf::random::Random;

use crate::outputs::{allocate_nonzero, assert_all_near, download_f64, upload_f64};
use crate::vectors::{FULL_PRECISION_STEP, LENGTHS, assert_sum, sample_vector};

type HostPoint = Point<Vec<f64>>;

/// A pair (s, y).
type Pair = [Vec<f64>; 2];

#[derive(Debug, Clone, Copy)]
struct PassConfig {
    len: usize,
    penalty: Penalty,
    orthant: Orthant,
    scaled: bool,
    slot_count: usize,
}

pub fn upload_point<B: TrainingBackend>(backend: &B, point: &HostPoint) -> Point<B::Vector> {
    Point {
        weights: upload_f64(backend, &point.weights),
        gradient: upload_f64(backend, &point.gradient),
    }
}

pub fn make_full_precision_point(stream: u64, len: usize) -> HostPoint {
    let random = &mut Random::new(7, stream);
    Point {
        weights: sample_vector(random, len, FULL_PRECISION_STEP),
        gradient: sample_vector(random, len, FULL_PRECISION_STEP),
    }
}

/// Half of the weights are zero, as under an L1 penalty.
fn make_low_precision_point(random: &mut Random, len: usize) -> HostPoint {
    let weights =
        sample_vector(random, len, 0.25).iter().map(|w| w * random.next_below(2) as f64).collect();
    Point { weights, gradient: sample_vector(random, len, 0.125) }
}

fn compute_pseudo_gradient(point: &HostPoint, Penalty { l1, l2 }: Penalty) -> Vec<f64> {
    let get_element = |(&w, &g): (&f64, &f64)| match w {
        0.0 => g - g.clamp(-l1, l1),
        _ => g + l2 * w + l1.copysign(w),
    };
    point.weights.iter().zip(&point.gradient).map(get_element).collect()
}

fn compute_pair(point: &HostPoint, previous: &HostPoint, config: PassConfig) -> Pair {
    let relaxed = config.penalty.l1 > 0.0 && config.orthant == Orthant::Relaxed;
    let s: Vec<_> =
        (0..config.len).map(|index| point.weights[index] - previous.weights[index]).collect();
    let y = |index: usize| match s[index] {
        0.0 if relaxed => 0.0,
        s => point.gradient[index] - previous.gradient[index] + config.penalty.l2 * s,
    };
    let y = (0..config.len).map(y).collect();
    [s, y]
}

fn check_products(context: &str, actual: &InnerProducts, pairs: &[Pair], v: &[f64], scale: &[f64]) {
    let ones = vec![1.0; v.len()];
    let check_product =
        |description: &str, actual, left: &[f64], diagonal: &[f64], right: &[f64]| {
            assert_sum(
                &format!("{context}: {description}"),
                actual,
                (0..left.len()).map(|index| left[index] * diagonal[index] * right[index]),
            );
        };
    check_product("v·v", actual.v_v, v, &ones, v);
    assert_eq!(actual.pairs.len(), pairs.len(), "{context}");
    for (actual, [s, y]) in actual.pairs.iter().zip(pairs) {
        let newest = &pairs[pairs.len() - 1][1];
        check_product("s·newest", actual.s_newest, s, &ones, newest);
        check_product("y·D newest", actual.y_newest, y, scale, newest);
        check_product("s·v", actual.s_v, s, &ones, v);
        check_product("y·Dv", actual.y_v, y, scale, v);
    }
}

/// Checks the trial point and its statistics after the update `step * d`.
fn check_step(
    context: &str,
    actual: (TrialStatistics, &[f64]),
    origin: &HostPoint,
    d: &[f64],
    step: f64,
    penalty: Penalty,
) {
    let (w, v) = (&origin.weights, compute_pseudo_gradient(origin, penalty));
    let get_element = |index: usize| {
        let (unprojected, sign) =
            (w[index] + step * d[index], if w[index] == 0.0 { -v[index] } else { w[index] });
        if penalty.l1 == 0.0 || unprojected * sign > 0.0 { unprojected } else { 0.0 }
    };
    let trial: Vec<_> = (0..d.len()).map(get_element).collect();
    let (statistics, actual) = actual;
    assert_all_near(format_args!("{context}: trial"), actual, &trial, |_| 0.0);
    assert_sum(
        &format!("{context}: predicted change"),
        statistics.predicted_change,
        (0..d.len()).map(|index| v[index] * (trial[index] - w[index])),
    );
    assert_sum(&format!("{context}: L1 norm"), statistics.l1_norm, trial.iter().map(|x| x.abs()));
    assert_sum(
        &format!("{context}: squared norm"),
        statistics.squared_norm,
        trial.iter().map(|x| x * x),
    );
    assert_eq!(
        statistics.nonzero_count,
        trial.iter().filter(|&&x| x != 0.0).count(),
        "{context}: nonzero count"
    );
}

/// Runs iterations until the history has wrapped around, checking every pass.
fn check_iterations<B: TrainingBackend>(backend: &B, config: PassConfig) {
    let PassConfig { len, penalty, orthant, .. } = config;
    let random = &mut Random::new(len as u64, 0);
    let factor = |_| if config.scaled { [0.5, 0.75, 1.0, 2.0][random.next_below(4)] } else { 1.0 };
    let mut scale: Vec<_> = (0..len).map(factor).collect();
    let mut device_scale = config.scaled.then(|| upload_f64(backend, &scale));
    let mut history = backend.allocate_history(len, config.slot_count).unwrap();
    let subset = Vec::from_iter((0..len).filter(|_| config.scaled && random.next_below(5) == 0));
    assert!(backend.set_subset(&mut history, &[len]).is_err());
    backend.set_subset(&mut history, &subset).unwrap();
    if let Some(device_scale) = &mut device_scale {
        backend.clear_subset(&history, device_scale).unwrap();
        subset.iter().for_each(|&index| scale[index] = 0.0);
        assert_eq!(download_f64(backend, device_scale), scale);
    }
    let (mut slots, mut pairs) = (Vec::new(), Vec::new());
    let mut last: Option<(HostPoint, Point<B::Vector>)> = None;
    let (mut direction, mut trial) =
        (allocate_nonzero(backend, len), allocate_nonzero(backend, len));

    for iteration in 0..config.slot_count + 2 {
        let context = format!("{}, iteration {iteration}, {config:?}", backend.describe_device());
        let host_point = make_low_precision_point(random, len);
        let (point, v) =
            (upload_point(backend, &host_point), compute_pseudo_gradient(&host_point, penalty));
        if let Some((previous, _)) = &last {
            if slots.len() == config.slot_count {
                slots.remove(0);
                pairs.remove(0);
            }
            slots.push(iteration % config.slot_count);
            let mut pair = compute_pair(&host_point, previous, config);
            subset.iter().for_each(|&index| (pair[0][index], pair[1][index]) = (0.0, 0.0));
            pairs.push(pair);
        }
        let (slots, device_scale) = (&slots[..], device_scale.as_ref());
        // The second call stores no pair, and must return the same inner products.
        for previous in [last.as_ref().map(|last| &last.1), None] {
            let update = HistoryUpdate {
                point: &point,
                previous,
                slots,
                scale: device_scale,
                penalty,
                orthant,
            };
            let products = backend.update_history(&mut history, &update).unwrap();
            check_products(&context, &products, &pairs, &v, &scale);
            let get_values =
                |&index: &usize| [host_point.weights[index], host_point.gradient[index]];
            assert_eq!(products.subset, Vec::from_iter(subset.iter().map(get_values)), "{context}");
        }

        let [s_factors, y_factors] = [0; 2].map(|_| sample_vector(random, slots.len(), 0.125));
        let subset_direction = sample_vector(random, subset.len(), 0.25);
        let request = DirectionRequest {
            origin: &point,
            slots,
            s_factors: &s_factors,
            y_factors: &y_factors,
            v_factor: -0.75,
            subset_direction: &subset_direction,
            scale: device_scale,
            penalty,
            orthant,
            step_size: 0.5,
        };
        let get_element = |index: usize| {
            let combine_pairs = |factors: &[f64], component: usize| -> f64 {
                factors
                    .iter()
                    .zip(&pairs)
                    .map(|(factor, pair)| factor * pair[component][index])
                    .sum()
            };
            let d = combine_pairs(&s_factors, 0)
                + scale[index] * (request.v_factor * v[index] + combine_pairs(&y_factors, 1));
            let d = subset.binary_search(&index).map_or(d, |position| subset_direction[position]);
            let is_constrained = penalty.l1 > 0.0
                && (orthant == Orthant::Strict || host_point.weights[index] == 0.0);
            if is_constrained && d * v[index] >= 0.0 { 0.0 } else { d }
        };
        let d: Vec<_> = (0..len).map(get_element).collect();
        let statistics =
            backend.compute_direction(&history, &request, &mut direction, &mut trial).unwrap();
        let actual = download_f64(backend, &direction);
        assert_all_near(format_args!("{context}: direction"), &actual, &d, |_| 0.0);
        check_step(
            &context,
            (statistics, &download_f64(backend, &trial)),
            &host_point,
            &d,
            request.step_size,
            penalty,
        );

        // Test `compute_trial_point` separately, with a direction that has no orthant constraint.
        let d = sample_vector(random, len, 0.25);
        let statistics = backend
            .compute_trial_point(&point, &upload_f64(backend, &d), 2.0, penalty, &mut trial)
            .unwrap();
        check_step(
            &context,
            (statistics, &download_f64(backend, &trial)),
            &host_point,
            &d,
            2.0,
            penalty,
        );
        last = Some((host_point, point));
    }
}

pub fn fused_passes(backends: &[impl TrainingBackend]) {
    let mut variants = Vec::new();
    for (l1, l2) in [(0.375, 0.5), (0.0, 0.5), (0.375, 0.0)] {
        for orthant in [Orthant::Relaxed, Orthant::Strict] {
            variants.extend([true, false].map(|scaled| (Penalty { l1, l2 }, orthant, scaled)));
        }
    }
    for backend in backends {
        for (length_index, len) in LENGTHS.into_iter().enumerate() {
            // Test every variant at two lengths, and one variant at each other length.
            let count = if [17, 1023].contains(&len) { variants.len() } else { 1 };
            for &(penalty, orthant, scaled) in
                variants.iter().cycle().skip(length_index).take(count)
            {
                let slot_count = match len {
                    7 => 1,
                    65 => 7,
                    257 => 21,
                    _ => 2,
                };
                check_iterations(backend, PassConfig { len, penalty, orthant, scaled, slot_count });
            }
        }
    }
}

/// If a backend rounds the pairs, it must compute the inner products from the rounded values;
/// otherwise they are inconsistent with the direction that it computes.
pub fn inner_products_use_rounded_pairs(backends: &[impl TrainingBackend]) {
    let (len, penalty, orthant) = (101, Penalty::default(), Orthant::Strict);
    let points = [0, 1].map(|stream| make_full_precision_point(stream, len));
    let exact = compute_pair(
        &points[1],
        &points[0],
        PassConfig { len, penalty, orthant, scaled: false, slot_count: 1 },
    );
    for backend in backends {
        let [before, point] = &points.each_ref().map(|point| upload_point(backend, point));
        let (mut history, slots) = (backend.allocate_history(len, 1).unwrap(), &[0]);
        let update =
            HistoryUpdate { point, previous: Some(before), slots, scale: None, penalty, orthant };
        let products = backend.update_history(&mut history, &update).unwrap();
        let stored = [[1.0, 0.0], [0.0, 1.0]].map(|factors| {
            let (s_factors, y_factors) = factors.split_at(1);
            let request = DirectionRequest {
                origin: point,
                slots,
                s_factors,
                y_factors,
                v_factor: 0.0,
                subset_direction: &[],
                scale: None,
                penalty,
                orthant,
                step_size: 1.0,
            };
            let (mut direction, mut trial) =
                (allocate_nonzero(backend, len), allocate_nonzero(backend, len));
            backend.compute_direction(&history, &request, &mut direction, &mut trial).unwrap();
            download_f64(backend, &direction)
        });
        let context = backend.describe_device();
        for (stored, exact) in stored.iter().zip(&exact) {
            // Rounding to the nearest bfloat16 has a relative error of at most 1/256.
            assert_all_near(&context, stored, exact, |index| exact[index].abs() / 255.0);
        }
        check_products(&context, &products, &[stored], &points[1].gradient, &vec![1.0; len]);
    }
}

/// The product of two values of 2^-90 underflows f32, so signs must be compared without
/// multiplying.
pub fn orthant_projection_preserves_signs_of_tiny_values(backends: &[impl TrainingBackend]) {
    let tiny = 0.5_f64.powi(90);
    let host_point =
        Point { weights: vec![tiny, -tiny, 0.0], gradient: vec![0.0, 0.0, 2.0 * tiny] };
    for backend in backends {
        let request = DirectionRequest {
            origin: &upload_point(backend, &host_point),
            slots: &[],
            s_factors: &[],
            y_factors: &[],
            v_factor: -1.0,
            subset_direction: &[],
            scale: None,
            penalty: Penalty { l1: tiny, l2: 0.0 },
            orthant: Orthant::Strict,
            step_size: 0.5,
        };
        let (mut direction, mut trial) =
            (allocate_nonzero(backend, 3), allocate_nonzero(backend, 3));
        let history = backend.allocate_history(3, 1).unwrap();
        backend.compute_direction(&history, &request, &mut direction, &mut trial).unwrap();
        let expected = [0.5 * tiny, -0.5 * tiny, -0.5 * tiny];
        assert_eq!(download_f64(backend, &trial), expected, "{}", backend.describe_device());
    }
}
