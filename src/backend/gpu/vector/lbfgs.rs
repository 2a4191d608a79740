//! The fused passes of L-BFGS. Each function records dispatches, and returns the index of the first
//! total that holds their results.

use super::history::History;
use super::partial_sums::PartialSums;
use super::{Vector, check_lengths, make_params};
use crate::backend::gpu::runtime::kernels::{Kernel, Shader};
use crate::backend::gpu::runtime::params::{
    MAX_PAIRS, OVERWRITE, PRECONDITIONED, RELAXED_ORTHANT, STEP, STORE, VectorParams, select_flag,
};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::split_range;
use crate::backend::{
    DirectionRequest, HistoryUpdate, InnerProducts, Orthant, PairProducts, Penalty, Point,
    TrialStatistics,
};
use crate::{Error, Result};

/// The kernels of an iteration.
pub fn list_lbfgs_kernels() -> [Kernel; 6] {
    [
        Shader::LbfgsUpdate,
        Shader::LbfgsDirection,
        Shader::LbfgsGather,
        Shader::LbfgsScatter,
        Shader::Dot,
        Shader::Transform,
    ]
    .map(|shader| Kernel::for_vectors(shader, 0))
}

/// `base`, with a penalty and up to [`MAX_PAIRS`] slots.
fn add_pairs(base: VectorParams, penalty: Penalty, slots: &[usize], flags: u32) -> VectorParams {
    // The kernels load four pairs at a time, so the unused entries repeat a slot that is cached.
    let get_slot = |i: usize| slots.get(i).or(slots.last()).map_or(0, |&slot| slot as u32);
    VectorParams {
        flags,
        pair_count: slots.len() as u32,
        l1: penalty.l1 as f32,
        l2: penalty.l2 as f32,
        slots: std::array::from_fn(get_slot),
        ..base
    }
}

fn get_flags(has_scale: bool, penalty: Penalty, orthant: Orthant) -> u32 {
    select_flag(has_scale, PRECONDITIONED)
        | select_flag(penalty.l1 > 0.0 && orthant == Orthant::Relaxed, RELAXED_ORTHANT)
}

/// [`decode_products`] reads the result.
pub fn record_update(
    recorder: &mut Recorder,
    sums: &mut PartialSums,
    history: &History,
    update: &HistoryUpdate<'_, Vector>,
) -> Result<usize> {
    let HistoryUpdate { point, slots, penalty, .. } = *update;
    let previous = update.previous.unwrap_or(point);
    let scale = update.scale.unwrap_or(&point.weights);
    let inputs = [&point.weights, &point.gradient, &previous.weights, &previous.gradient, scale];
    check_lengths(history.len, inputs)?;
    history.check_slots(slots)?;

    // The norms, the pairs, and a total that discards the norms of later dispatches.
    let first_total = sums.add_totals(slots.len() + 2);
    let flags = get_flags(update.scale.is_some(), penalty, update.orthant);
    let kernel = Kernel::for_vectors(Shader::LbfgsUpdate, 0);
    let newest_slot = slots.last().map_or(0, |&slot| slot as u32);
    for strip in &history.strips {
        let buffers =
            [&inputs.map(|vector| &vector.parts[strip.part])[..], &[&strip.buffer]].concat();
        let base = VectorParams { newest_slot, ..make_params(strip.words.clone()) };
        for pairs in split_range(slots.len(), MAX_PAIRS as usize) {
            let stores = pairs.start == 0 && !pairs.is_empty() && update.previous.is_some();
            let flags = flags | select_flag(stores, STORE);
            let params = add_pairs(base, penalty, &slots[pairs.clone()], flags);
            let norms = if pairs.start == 0 { 0 } else { slots.len() + 1 };
            let totals = std::iter::once(norms).chain(pairs.map(|pair| pair + 1));
            let totals = Vec::from_iter(totals.map(|total| first_total + total));
            sums.dispatch(recorder, kernel, params, &buffers, &totals)?;
        }
    }
    if let Some(subset) = &history.subset {
        subset.record_gather(recorder, sums, &point.weights, &point.gradient)?;
    }
    Ok(first_total)
}

/// `totals` starts at the index that [`record_update`] returned, and ends with its totals.
pub fn decode_products(totals: &[[f64; 4]], pair_count: usize) -> InnerProducts {
    let decode_pair =
        |&[s_newest, y_newest, s_v, y_v]: &[f64; 4]| PairProducts { s_newest, y_newest, s_v, y_v };
    let pairs = totals[1..=pair_count].iter().map(decode_pair).collect();
    let subset = totals[pair_count + 2..].iter().map(|&[w, g, ..]| [w, g]).collect();
    InnerProducts { pairs, v_v: totals[0][0], subset }
}

/// Reads the total of [`record_direction`] or [`record_step`].
pub fn decode_trial([predicted_change, l1_norm, squared_norm, count]: [f64; 4]) -> TrialStatistics {
    TrialStatistics { predicted_change, l1_norm, squared_norm, nonzero_count: count as usize }
}

pub fn record_direction(
    recorder: &mut Recorder,
    sums: &mut PartialSums,
    history: &History,
    request: &DirectionRequest<'_, Vector>,
    direction: &Vector,
    trial: &Vector,
) -> Result<usize> {
    let DirectionRequest { origin, slots, penalty, .. } = *request;
    let scale = request.scale.unwrap_or(&origin.weights);
    let vectors = [&origin.weights, &origin.gradient, scale, direction, trial];
    check_lengths(history.len, vectors)?;
    history.check_slots(slots)?;
    if request.s_factors.len().min(request.y_factors.len()) < slots.len() {
        return Err(Error::data("a direction has fewer factors than pairs"));
    }

    if let Some(subset) = &history.subset {
        subset.record_scatter(recorder, request.subset_direction, direction)?;
    }
    let total = sums.add_totals(1);
    let flags = STORE | get_flags(request.scale.is_some(), penalty, request.orthant);
    let kernel = Kernel::for_vectors(Shader::LbfgsDirection, 0);
    for strip in &history.strips {
        let [w, g, scale, direction, trial] = vectors.map(|vector| &vector.parts[strip.part]);
        for pairs in split_range(slots.len(), MAX_PAIRS as usize) {
            let (is_first, is_last) = (pairs.start == 0, pairs.end == slots.len());
            let flags = flags | select_flag(is_first, OVERWRITE) | select_flag(is_last, STEP);
            let select_factors = |factors: &[f64]| {
                std::array::from_fn(|i| factors[pairs.clone()].get(i).map_or(0.0, |&x| x as f32))
            };
            let base = VectorParams {
                factor: if is_first { request.v_factor as f32 } else { 0.0 },
                step: request.step_size as f32,
                s_factors: select_factors(request.s_factors),
                y_factors: select_factors(request.y_factors),
                ..make_params(strip.words.clone())
            };
            let params = add_pairs(base, penalty, &slots[pairs], flags);
            let buffers = [w, g, scale, &strip.buffer, direction, trial];
            sums.dispatch(recorder, kernel, params, &buffers, &[total])?;
        }
    }
    Ok(total)
}

pub fn record_step(
    recorder: &mut Recorder,
    sums: &mut PartialSums,
    origin: &Point<Vector>,
    direction: &Vector,
    step: f64,
    penalty: Penalty,
    trial: &Vector,
) -> Result<usize> {
    let vectors = [&origin.weights, &origin.gradient, direction, trial];
    check_lengths(trial.len, vectors)?;
    let (total, placeholder) = (sums.add_totals(1), recorder.get_placeholder()?);
    let kernel = Kernel::for_vectors(Shader::LbfgsDirection, 0);
    for (part, base) in trial.list_passes() {
        let [w, g, direction, trial] = vectors.map(|vector| &vector.parts[part]);
        let params = add_pairs(VectorParams { step: step as f32, ..base }, penalty, &[], STEP);
        sums.dispatch(
            recorder,
            kernel,
            params,
            &[w, g, w, direction, placeholder, trial],
            &[total],
        )?;
    }
    Ok(total)
}
