//! All outputs of a backend for one case, and the tolerances for comparing them with reference
//! values.

use std::fmt::Display;

use chaincrf::backend::{Decoding, Scalar, TrainingBackend};
use chaincrf::model::ModelKind;
use chaincrf::{Error, Result};

use crate::case::{Case, to_f32};

#[derive(Debug, Default, PartialEq)]
pub struct Decoded {
    pub log_z: Vec<f64>,
    pub probabilities: Vec<f64>,
    pub labels: Vec<usize>,
    pub scores: Vec<f64>,
}

#[derive(Debug, PartialEq)]
pub struct BackendOutputs {
    pub loss: f64,
    pub gradient: Vec<f64>,
    pub hessian_diagonal: Vec<f64>,
    /// The results of free and of forced decoding, in that order.
    pub decoded: [Decoded; 2],
}

pub fn to_f64(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

pub fn upload_f64<B: TrainingBackend>(backend: &B, values: &[f64]) -> B::Vector {
    backend.upload_vector(&to_f32(values)).unwrap()
}

pub fn download_f64<B: TrainingBackend>(backend: &B, vector: &B::Vector) -> Vec<f64> {
    to_f64(&backend.download_vector(vector).unwrap())
}

/// Returns a vector of nonzero values, to detect a call that does not overwrite its output.
pub fn allocate_nonzero<B: TrainingBackend>(backend: &B, len: usize) -> B::Vector {
    upload_f64(backend, &vec![7.0; len])
}

/// Asserts that `actual` is within `tolerance` of `expected`. NaN always fails.
#[track_caller]
pub fn assert_near(description: impl Display, actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= tolerance,
        "{description}: actual {actual}, expected {expected} ± {tolerance:.1e}"
    );
}

#[track_caller]
pub fn assert_all_near(
    description: impl Display,
    actual: &[f64],
    expected: &[f64],
    tolerance: impl Fn(usize) -> f64,
) {
    assert_eq!(actual.len(), expected.len(), "{description}: length");
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        assert_near(format_args!("{description}[{index}]"), actual, expected, tolerance(index));
    }
}

/// Unwraps `result`, or returns `None` if the GPU backend reports that it does not support a MEMM.
pub fn unwrap_or_skip_unsupported<T>(
    backend: &impl TrainingBackend,
    case: &Case,
    result: Result<T>,
) -> Option<T> {
    match result {
        Err(Error::Unsupported(_))
            if case.config.kind == ModelKind::Memm && backend.get_name() == "gpu" =>
        {
            None
        }
        result => Some(result.unwrap_or_else(|error| panic!("{:?}: {error}", case.config))),
    }
}

/// Returns the tolerance for one probability or one token's score. The other tolerances derive from
/// it.
///
/// `Scalar` only rounds its results to f32. The other backends compute in f32, where a probability
/// accumulates hundreds of rounding errors of 6e-8. In addition, an exponent's error is the f32
/// spacing at its magnitude, which is a few times `node_offset` or `arc_offset`.
pub fn get_base_tolerance(backend: &impl TrainingBackend, case: &Case) -> f64 {
    let max_exponent = 4.0 * case.config.node_offset.max(case.config.arc_offset);
    if backend.get_capabilities().element_bytes == size_of::<f64>() {
        2e-7
    } else {
        2e-5 + max_exponent * f64::from(f32::EPSILON)
    }
}

/// Returns the tolerance for a sum of `token_count` logarithms. Their errors mostly cancel, and
/// partial sums may be accumulated in f32.
pub fn get_log_tolerance(base_tolerance: f64, token_count: usize, total: f64) -> f64 {
    base_tolerance * (1.0 + token_count as f64 / 8.0)
        + (base_tolerance / 20.0).min(1e-6) * total.abs()
}

impl BackendOutputs {
    pub fn from_backend<B: TrainingBackend>(backend: &B, case: &Case) -> Result<Self> {
        let len = case.weights.len();
        let batch = &mut backend.prepare_batch(&case.layout, &case.sequences)?;
        let [mut gradient, mut hessian_diagonal] = [0; 2].map(|_| allocate_nonzero(backend, len));
        if case.sequences.get_token_count() < 100 {
            // State that the batch caches from other weights must not affect the results.
            backend.compute_gradient(batch, &hessian_diagonal, &mut gradient)?;
        }
        let weights = upload_f64(backend, &case.weights);
        let mut decode = |decoding| -> Result<Decoded> {
            let paths = backend.run_viterbi(batch, &weights, decoding)?;
            let marginals = backend.compute_marginals(batch, &weights, decoding)?;
            Ok(Decoded {
                log_z: marginals.log_z,
                probabilities: to_f64(&marginals.probabilities),
                labels: paths.labels.iter().map(|&label| label as usize).collect(),
                scores: to_f64(&paths.scores),
            })
        };
        let decoded = [decode(Decoding::Free)?, decode(Decoding::Forced)?];
        backend.compute_hessian_diagonal(batch, &weights, &mut hessian_diagonal)?;
        let loss = backend.compute_gradient(batch, &weights, &mut gradient)?;
        let [gradient, hessian_diagonal] =
            [gradient, hessian_diagonal].map(|x| download_f64(backend, &x));
        Ok(Self { loss, gradient, hessian_diagonal, decoded })
    }

    pub fn from_scalar(case: &Case) -> Self {
        Self::from_backend(&Scalar, case).unwrap()
    }

    /// Asserts that the outputs of every backend match `self`.
    pub fn assert_backends_match(&self, backends: &[impl TrainingBackend], case: &Case) {
        let uniform_counts = compute_uniform_counts(case);
        for backend in backends {
            let Some(actual) =
                unwrap_or_skip_unsupported(backend, case, Self::from_backend(backend, case))
            else {
                continue;
            };
            let (base_tolerance, token_count) =
                (get_base_tolerance(backend, case), case.sequences.get_token_count());
            let context =
                format!("{}, {token_count} tokens, {:?}", backend.describe_device(), case.config);
            for (mode_index, mode) in ["free", "forced"].iter().enumerate() {
                self.decoded[mode_index].assert_matches(
                    &actual.decoded[mode_index],
                    case,
                    base_tolerance,
                    &format!("{context}: {mode}"),
                );
            }
            // The loss is a weighted sum of differences of two log Z values.
            let sequences = case.data.iter().zip(&self.decoded[0].log_z);
            let tolerance = sequences.map(|(sequence, &log_z)| {
                2.0 * sequence.weight
                    * get_log_tolerance(base_tolerance, sequence.tokens.len(), log_z)
            });
            assert_near(format_args!("{context}: loss"), actual.loss, self.loss, tolerance.sum());
            // The error of a sum of probabilities minus label counts is proportional to its terms.
            for (description, actual, expected) in [
                ("gradient", &actual.gradient, &self.gradient),
                ("curvature", &actual.hessian_diagonal, &self.hessian_diagonal),
            ] {
                let tolerance = |index: usize| {
                    base_tolerance * (2.0 + expected[index].abs() + 2.0 * uniform_counts[index])
                };
                assert_all_near(
                    format_args!("{context}: {description}"),
                    actual,
                    expected,
                    tolerance,
                );
            }
        }
    }
}

/// Returns each weight's expected count under a uniform distribution over labels.
pub fn compute_uniform_counts(case: &Case) -> Vec<f64> {
    let mut rows = std::collections::BTreeMap::new();
    for sequence in &case.data {
        for term in (0..sequence.tokens.len()).flat_map(|t| case.get_occurrences(sequence, t)) {
            let Some(&(_, first_weight)) = term.entries.first() else { continue };
            let width = case.config.label_count.pow(1 + u32::from(term.on_arcs));
            *rows.entry((first_weight, term.entries.len())).or_insert(0.0) +=
                sequence.weight * term.value.abs() / width as f64;
        }
    }
    let mut uniform_counts = vec![0.0; case.weights.len()];
    rows.into_iter()
        .for_each(|((first_weight, len), count)| uniform_counts[first_weight..][..len].fill(count));
    uniform_counts
}

impl Decoded {
    fn assert_matches(&self, actual: &Self, case: &Case, base_tolerance: f64, context: &str) {
        let tolerance = |sequence_index: usize| {
            get_log_tolerance(
                base_tolerance,
                case.data[sequence_index].tokens.len(),
                self.log_z[sequence_index],
            )
        };
        assert_all_near(format_args!("{context} log Z"), &actual.log_z, &self.log_z, tolerance);
        let (actual_marginals, expected_marginals) = (&actual.probabilities, &self.probabilities);
        assert_all_near(
            format_args!("{context} marginals"),
            actual_marginals,
            expected_marginals,
            |_| base_tolerance,
        );

        assert_eq!(
            [actual.labels.len(), actual.scores.len()],
            [self.labels.len(); 2],
            "{context} tokens"
        );
        for sequence_index in 0..case.data.len() {
            let token_range = case.sequences.get_token_range(sequence_index);
            let (actual_scores, scores) =
                (&actual.scores[token_range.clone()], &self.scores[token_range.clone()]);
            let Some(t) = token_range.clone().find(|&t| actual.labels[t] != self.labels[t]) else {
                let tolerance = |t: usize| base_tolerance * (1.0 + scores[t].abs());
                assert_all_near(
                    format_args!("{context} scores of sequence {sequence_index}"),
                    actual_scores,
                    scores,
                    tolerance,
                );
                continue;
            };
            // Only a MEMM's scores are inexact, so only its ties may resolve differently.
            assert_eq!(
                case.config.kind,
                ModelKind::Memm,
                "{context} path {sequence_index} differs at token {t}"
            );
            let [actual, expected] = [actual_scores, scores].map(|scores| scores.iter().sum());
            assert_near(
                format_args!("{context} path {sequence_index}"),
                actual,
                expected,
                base_tolerance * token_range.len() as f64,
            );
        }
    }
}
