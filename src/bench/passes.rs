//! Measures the speed and the numerical error of a backend's gradient and Viterbi passes.

use std::borrow::Cow;
use std::time::Instant;

use serde::Serialize;

use super::timer::{Timer, TimingStatistics, time_once};
use super::workload::{Workload, check_memory_limit};
use crate::Result;
use crate::backend::{Decoding, Scalar, TrainingBackend};
use crate::corpus::Sequences;

/// The token count of the first trial sample, and its growth factor between trials.
const INITIAL_SAMPLE_TOKEN_COUNT: usize = 256;
pub(super) const SAMPLE_GROWTH_FACTOR: usize = 8;

/// The timings of the gradient (sum) and Viterbi (max) reductions over a set of sequences.
#[derive(Debug, Clone, Serialize)]
pub struct PassTimings {
    /// The number of tokens in the sequences.
    #[serde(rename = "tokens")]
    pub token_count: usize,
    /// The number of labels, Y.
    #[serde(rename = "labels")]
    pub label_count: usize,
    /// The time to upload the sequences and the weights, plus the one-time cost of the first
    /// gradient, such as kernel compilation.
    pub setup_seconds: f64,
    /// The time to compute the objective and its gradient.
    pub gradient_seconds: TimingStatistics,
    /// The time to compute the best paths.
    pub viterbi_seconds: TimingStatistics,
    /// `token_count` divided by the median of `gradient_seconds`.
    pub gradient_tokens_per_second: f64,
    /// `token_count` divided by the median of `viterbi_seconds`.
    pub viterbi_tokens_per_second: f64,
}

/// A backend with the batch, weights and gradient buffer that a pass needs.
pub(super) struct PreparedPass<'a, B: TrainingBackend> {
    backend: &'a B,
    batch: B::Batch<'a>,
    weights: B::Vector,
    gradient: B::Vector,
    token_count: usize,
    label_count: usize,
    pub setup_seconds: f64,
    /// The duration of the second gradient evaluation.
    pub pass_seconds: f64,
}

impl<'a, B: TrainingBackend> PreparedPass<'a, B> {
    pub fn new(backend: &'a B, workload: &'a Workload, sequences: &'a Sequences) -> Result<Self> {
        check_memory_limit(&workload.layout, backend.get_capabilities().element_bytes)?;
        let start_time = Instant::now();
        let mut batch = backend.prepare_batch(&workload.layout, sequences)?;
        let weights = backend.upload_vector(&workload.weights)?;
        let mut gradient = backend.allocate_vector(workload.weights.len())?;
        backend.wait_for_device()?;
        let prepare_seconds = start_time.elapsed().as_secs_f64();
        let mut time_pass =
            || time_once(backend, || backend.compute_gradient(&mut batch, &weights, &mut gradient));
        let (first_pass_seconds, pass_seconds) = (time_pass()?, time_pass()?);
        let setup_seconds = prepare_seconds + (first_pass_seconds - pass_seconds).max(0.0);
        let (token_count, label_count) =
            (sequences.get_token_count(), workload.layout.get_label_count());
        Ok(Self {
            backend,
            batch,
            weights,
            gradient,
            token_count,
            label_count,
            setup_seconds,
            pass_seconds,
        })
    }

    /// Times the gradient and Viterbi passes, each with the full limit of `timer`.
    pub fn time_reductions(self, timer: Timer) -> Result<PassTimings> {
        let Self { backend, mut batch, weights, mut gradient, token_count, .. } = self;
        let gradient_seconds = timer.time_operation(backend, || {
            backend.compute_gradient(&mut batch, &weights, &mut gradient)
        })?;
        let viterbi_seconds = timer.warm_up_and_time(backend, || {
            backend.run_viterbi(&mut batch, &weights, Decoding::Free)
        })?;
        Ok(PassTimings {
            token_count,
            label_count: self.label_count,
            setup_seconds: self.setup_seconds,
            gradient_seconds,
            viterbi_seconds,
            gradient_tokens_per_second: token_count as f64 / gradient_seconds.median,
            viterbi_tokens_per_second: token_count as f64 / viterbi_seconds.median,
        })
    }
}

/// Returns the whole corpus if one pass of `backend` is estimated to take at most
/// `max_pass_seconds`, and otherwise a sample that meets that limit. Also returns the setup time of
/// the first trial, which includes kernel compilation.
fn select_sample<'a>(
    backend: &impl TrainingBackend,
    workload: &'a Workload,
    max_pass_seconds: f64,
) -> Result<(Cow<'a, Sequences>, f64)> {
    let (mut sample, mut cold_setup_seconds) =
        (workload.sample_sequences(INITIAL_SAMPLE_TOKEN_COUNT), None);
    let mut requested_token_count = INITIAL_SAMPLE_TOKEN_COUNT;
    while let Cow::Owned(sequences) = &sample {
        let PreparedPass { setup_seconds, pass_seconds, token_count, .. } =
            PreparedPass::new(backend, workload, sequences)?;
        cold_setup_seconds.get_or_insert(setup_seconds);
        let max_token_count = (token_count as f64 * max_pass_seconds / pass_seconds) as usize;
        if max_token_count >= workload.sequences.get_token_count() {
            sample = Cow::Borrowed(&workload.sequences);
        } else if pass_seconds > max_pass_seconds / 4.0 {
            break;
        } else {
            requested_token_count = (requested_token_count * SAMPLE_GROWTH_FACTOR)
                .min(max_token_count)
                .max(2 * requested_token_count);
            sample = workload.sample_sequences(requested_token_count);
        }
    }
    Ok((sample, cold_setup_seconds.unwrap_or(0.0)))
}

/// Times the passes on the corpus, or on a sample if one pass would exceed `max_pass_seconds`.
pub(super) fn time_passes(
    backend: &impl TrainingBackend,
    workload: &Workload,
    max_pass_seconds: f64,
    timer: Timer,
) -> Result<PassTimings> {
    let (sequences, cold_setup_seconds) = select_sample(backend, workload, max_pass_seconds)?;
    let mut timings = PreparedPass::new(backend, workload, &sequences)?.time_reductions(timer)?;
    if backend.get_capabilities().compiles_kernels_lazily {
        timings.setup_seconds += cold_setup_seconds;
    }
    Ok(timings)
}

/// The error of a backend's results relative to the f64 backend, at trained weights.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct NumericalError {
    /// The number of tokens compared: the corpus, or a sample within the f64 backend's time limit.
    #[serde(rename = "tokens")]
    pub token_count: usize,
    /// The relative error of the loss.
    pub loss: f64,
    /// The norm of the gradient error, divided by the norm of the reference gradient.
    pub gradient: f64,
    /// The number of tokens whose Viterbi label differs.
    #[serde(rename = "labels")]
    pub label_mismatch_count: usize,
}

struct PassOutput {
    loss: f64,
    gradient: Vec<f32>,
    path: Vec<u32>,
}

impl PassOutput {
    fn from_backend(
        backend: &impl TrainingBackend,
        workload: &Workload,
        sequences: &Sequences,
    ) -> Result<Self> {
        let mut batch = backend.prepare_batch(&workload.layout, sequences)?;
        let weights = backend.upload_vector(&workload.weights)?;
        let mut gradient = backend.allocate_vector(workload.weights.len())?;
        Ok(Self {
            loss: backend.compute_gradient(&mut batch, &weights, &mut gradient)?,
            gradient: backend.download_vector(&gradient)?,
            path: backend.run_viterbi(&mut batch, &weights, Decoding::Free)?.labels,
        })
    }
}

/// The f64 backend's results on the corpus, or on a sample that fits in its time limit.
pub(super) struct ReferenceResults<'a> {
    sequences: Cow<'a, Sequences>,
    expected: PassOutput,
}

impl<'a> ReferenceResults<'a> {
    pub fn new(workload: &'a Workload, timer: Timer) -> Result<Self> {
        let (sequences, _) = select_sample(&Scalar, workload, timer.limit_seconds)?;
        Ok(Self { expected: PassOutput::from_backend(&Scalar, workload, &sequences)?, sequences })
    }

    pub fn measure_error(
        &self,
        backend: &impl TrainingBackend,
        workload: &Workload,
    ) -> Result<NumericalError> {
        let (actual, expected) =
            (PassOutput::from_backend(backend, workload, &self.sequences)?, &self.expected);
        let compute_norm = |values: &mut dyn Iterator<Item = f32>| {
            values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
        };
        // With one label, the loss and its gradient are 0.
        let compute_relative_error =
            |error: f64, magnitude: f64| if magnitude > 0.0 { error / magnitude } else { error };
        let differences = &mut actual.gradient.iter().zip(&expected.gradient).map(|(a, b)| a - b);
        Ok(NumericalError {
            token_count: self.sequences.get_token_count(),
            loss: compute_relative_error((actual.loss - expected.loss).abs(), expected.loss),
            gradient: compute_relative_error(
                compute_norm(differences),
                compute_norm(&mut expected.gradient.iter().copied()),
            ),
            label_mismatch_count: actual
                .path
                .iter()
                .zip(&expected.path)
                .filter(|(a, b)| a != b)
                .count(),
        })
    }
}
