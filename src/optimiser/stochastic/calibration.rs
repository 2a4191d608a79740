//! Calibration of the initial SGD learning rate by trials on a sample, as in Bottou's `sgd`.
//!
//! A trial is one pass over the sample from zero weights. Starting at an initial estimate, the
//! search increases the rate while the loss decreases. If the first increase does not help, it
//! decreases the rate instead, until the loss stops decreasing.

use super::sgd::Schedule;
use crate::Result;
use crate::backend::{SgdEpoch, TrainingBackend};
use crate::optimiser::core::Problem;
use crate::optimiser::core::options::Options;

/// The random stream that draws the sample. Epochs use the streams from 0 upwards.
const SAMPLE_STREAM: usize = u32::MAX as usize;

/// With fewer updates than this, the losses computed before each update are uninformative, so the
/// loss is recomputed after the pass.
const MIN_INFORMATIVE_UPDATES: usize = 8;

/// The same holds if the best of those losses is above this fraction of the loss at zero weights:
/// the sequences of the sample then have too little in common.
const MAX_INFORMATIVE_LOSS_RATIO: f64 = 0.8;

/// Estimates a learning rate for `sample`: 2 divided by the mean squared norm of a token's
/// attribute vector, and at most 0.4.
fn estimate_initial_rate(problem: &Problem<'_>, sample: &[u32]) -> f64 {
    let sequences = problem.sequences;
    let (mut squared_norm_sum, mut token_count) = (0.0, 0.0);
    for sequence in sample.iter().map(|&sequence| sequence as usize) {
        let values =
            sequences.get_token_range(sequence).flat_map(|token| sequences.nodes.iter_row(token));
        squared_norm_sum += f64::from(sequences.get_weight(sequence))
            * values.map(|(_, value)| f64::from(value).powi(2)).sum::<f64>();
        token_count += sequences.get_token_range(sequence).len() as f64;
    }
    (2.0 * token_count / squared_norm_sum).min(0.4)
}

/// Returns `options.eta` if it is set, otherwise the best learning rate on about `sample_count`
/// sequences.
pub(crate) fn calibrate_learning_rate<B: TrainingBackend>(
    backend: &B,
    batch: &mut B::Batch<'_>,
    problem: &Problem<'_>,
    options: &Options,
    sample_count: usize,
    schedule: Schedule,
) -> Result<f64> {
    if let Some(rate) = options.eta {
        return Ok(rate);
    }
    let (communicator, sample_count) =
        (backend.get_communicator(), options.calibration_samples.unwrap_or(sample_count));
    let sample =
        Vec::from_iter(problem.shuffle_sequences(options.seed, SAMPLE_STREAM).take(sample_count));
    let baseline_loss = communicator.all_reduce_sum(
        problem.compute_uniform_loss(sample.iter().map(|&sequence| sequence as usize)),
    );
    let total_sample_count = communicator.all_reduce_sum(sample.len()) as f64;
    let max_rate = schedule.get_max_rate();
    let has_few_updates = communicator.all_reduce_any(
        sample.len() < MIN_INFORMATIVE_UPDATES * schedule.batch_size.min(sample.len()),
    );
    let weight_count = problem.layout.get_weight_count();
    let (zeros, mut weights) =
        (backend.allocate_vector(weight_count)?, backend.allocate_vector(weight_count)?);
    backend.allow_estimates(batch, true);
    let mut run_trial = |rate: f64, recomputes_loss: bool| -> Result<f64> {
        backend.copy_vector(&zeros, &mut weights)?;
        let mut run_pass = |rate: f64| {
            let steps = schedule.build_steps(sample.len(), &|_| rate);
            backend.run_sgd_epoch(
                batch,
                &mut weights,
                &SgdEpoch {
                    order: &sample,
                    batch_size: schedule.batch_size,
                    steps: &steps,
                    radius: None,
                },
            )
        };
        let mut loss = run_pass(rate)?;
        if recomputes_loss {
            loss = run_pass(0.0)?;
        }
        let loss =
            loss + 0.5 * schedule.lambda * total_sample_count * backend.dot(&weights, &weights)?;
        Ok(if loss < baseline_loss { loss } else { f64::INFINITY })
    };

    let initial_rate = options
        .calibration_eta
        .unwrap_or_else(|| {
            communicator.broadcast_from_root(estimate_initial_rate(problem, &sample))
        })
        .min(max_rate);
    let mut search = |recomputes_loss| {
        search_rates(options, initial_rate, max_rate, &mut |rate| run_trial(rate, recomputes_loss))
    };
    let (mut best_rate, best_loss) = search(has_few_updates)?;
    if !has_few_updates && best_loss > MAX_INFORMATIVE_LOSS_RATIO * baseline_loss {
        (best_rate, _) = search(true)?;
    }
    backend.allow_estimates(batch, false);
    Ok(best_rate)
}

/// Returns the best learning rate up to `max_rate`, and its loss. `run_trial` returns the loss of a
/// rate, or infinity if that is no better than zero weights.
fn search_rates(
    options: &Options,
    initial_rate: f64,
    max_rate: f64,
    run_trial: &mut dyn FnMut(f64) -> Result<f64>,
) -> Result<(f64, f64)> {
    let mut ratio = options.calibration_rate.unwrap_or(2.0);
    let (mut best_rate, mut best_loss) = (initial_rate, run_trial(initial_rate)?);
    let mut candidate_count = usize::from(best_loss.is_finite());
    if candidate_count == 0 {
        ratio = ratio.recip();
    }
    for _ in 1..options.calibration_max_trials.unwrap_or(20) {
        if candidate_count >= options.calibration_candidates.unwrap_or(10) {
            break;
        }
        let rate = best_rate * ratio;
        let loss = if rate <= max_rate { run_trial(rate)? } else { f64::INFINITY };
        candidate_count += usize::from(loss.is_finite());
        if loss < best_loss || best_loss.is_infinite() {
            (best_rate, best_loss) = (rate, loss);
        } else if best_rate == initial_rate && ratio > 1.0 {
            ratio = ratio.recip();
        } else {
            break;
        }
    }
    Ok((best_rate, best_loss))
}
