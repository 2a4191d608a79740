//! The decoding options for a sequence, and the decoding result.

use super::Span;
use crate::support::limits::MAX_PATHS;
use crate::{Error, Parameter, Result};

/// How input labels constrain decoding. A token without a label is always unconstrained.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Forcing {
    /// Ignore the input labels.
    #[default]
    Free,
    /// Force the input labels. Log Z, probabilities and marginals are conditioned on them.
    Conditioned,
    /// Force the input labels, but compute log Z, probabilities and marginals over all paths, as
    /// Wapiti does.
    PathsOnly,
}

/// The decoding options. The default computes the best path and its score.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    /// The number of best paths to find, from 1 to [`MAX_PATHS`].
    pub paths: usize,
    /// Ranks paths by the product of their labels' marginals. Implies `marginals`.
    pub posterior: bool,
    /// How input labels constrain decoding.
    pub forcing: Forcing,
    /// Computes [`Path::token_scores`].
    pub scores: bool,
    /// Computes [`DecodedSequence::get_log_z`], [`Path::probability`] and its logarithm.
    pub probabilities: bool,
    /// Computes [`DecodedSequence::get_marginals`]. Implies `probabilities`.
    pub marginals: bool,
    /// Computes [`DecodedSequence::get_spans`].
    pub spans: bool,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            paths: 1,
            posterior: false,
            forcing: Forcing::Free,
            scores: false,
            probabilities: false,
            marginals: false,
            spans: false,
        }
    }
}

impl Request {
    /// Returns the request with its implied options enabled. Fails if `paths` is out of range.
    pub(super) fn normalise(mut self) -> Result<Self> {
        if !(1..=MAX_PATHS).contains(&self.paths) {
            let message =
                format!("{} is out of range; expected 1 to the limit of {MAX_PATHS}", self.paths);
            return Err(Error::setting(Parameter::Paths, message));
        }
        self.marginals |= self.posterior;
        self.probabilities |= self.marginals;
        Ok(self)
    }
}

/// One label sequence and its scores.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Path<'a> {
    /// `[T]`: the id of each token's label.
    pub labels: &'a [u32],
    /// The ranking score: the sum of the weights along the path. For a MEMM it is the sum of the
    /// local log probabilities, and in posterior decoding the sum of the log marginals.
    pub score: f64,
    /// `[T]`: each token's term of `score`, including the incoming transition and the start or end
    /// weight. Empty unless [`Request::scores`] is set.
    pub token_scores: &'a [f32],
    /// The model's probability of the path, normalised over the allowed paths.
    pub probability: Option<f64>,
    /// The natural logarithm of `probability`. It is finite even if `probability` underflows to 0.
    pub log_probability: Option<f64>,
}

/// The decoding result for one sequence. It has at least one path.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DecodedSequence {
    pub(super) token_count: usize,
    /// `[paths, T]`
    pub(super) labels: Vec<u32>,
    /// `[paths, T]`, or empty if not requested.
    pub(super) token_scores: Vec<f32>,
    /// `[paths]`: the score and the log probability of each path.
    pub(super) path_scores: Vec<(f64, Option<f64>)>,
    pub(super) log_z: Option<f64>,
    /// `[T, Y]`, or empty if not requested.
    pub(super) marginals: Vec<f32>,
    pub(super) spans: Vec<Span>,
}

/// Computes `score - log_z`, clamped to at most 0.
pub(super) fn normalise_score(score: f64, log_z: f64) -> f64 {
    (score - log_z).min(0.0)
}

impl DecodedSequence {
    pub(super) fn reset(&mut self, token_count: usize) {
        (self.token_count, self.log_z) = (token_count, None);
        self.labels.clear();
        self.token_scores.clear();
        self.path_scores.clear();
        self.marginals.clear();
        self.spans.clear();
    }

    fn get_path(&self, rank: usize) -> Path<'_> {
        let token_range = rank * self.token_count..(rank + 1) * self.token_count;
        let (score, log_probability) = self.path_scores.get(rank).copied().unwrap_or_default();
        let token_scores = self.token_scores.get(token_range.clone()).unwrap_or_default();
        let probability = log_probability.map(f64::exp);
        Path {
            labels: &self.labels[token_range],
            score,
            token_scores,
            probability,
            log_probability,
        }
    }

    /// Returns the best path. Ties are broken by the lowest label id, from the last token
    /// backwards.
    pub fn get_best_path(&self) -> Path<'_> {
        self.get_path(0)
    }

    /// Returns the paths in descending order of score: [`Request::paths`] of them, or all paths if
    /// there are fewer.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = Path<'_>> {
        (0..self.path_scores.len()).map(|rank| self.get_path(rank))
    }

    /// Returns the spans of the best path in token order; empty unless [`Request::spans`] is set.
    pub fn get_spans(&self) -> &[Span] {
        &self.spans
    }

    /// Returns the log of the sum of `exp(score)` over all allowed paths, if it was requested.
    pub fn get_log_z(&self) -> Option<f64> {
        self.log_z
    }

    /// Returns the probability of each label at token `t`; shape `[Y]`, or empty if not requested.
    pub fn get_marginals(&self, t: usize) -> &[f32] {
        let label_count = self.marginals.len() / self.token_count.max(1);
        self.marginals.get(t * label_count..(t + 1) * label_count).unwrap_or_default()
    }
}
