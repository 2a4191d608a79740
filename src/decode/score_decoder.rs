//! Decoding of label scores that another model, such as a neural network, has computed.

use super::{DecodedSequence, Decoder, Request, Scratch};
use crate::corpus::Sequences;
use crate::labels::Constraints;
use crate::model::{Layout, ModelKind, Table};
use crate::support::limits::{MAX_LABELS, MAX_VALUE};
use crate::{Error, Result};

/// Transition, start and end scores, for decoding sequences whose `[T, Y]` label scores are given.
///
/// Any score below `-`[`MAX_VALUE`], such as −∞ or `f32::MIN`, forbids its label or transition. NaN
/// and scores above `MAX_VALUE` are errors.
///
/// ```
/// use chaincrf::decode::{Request, ScoreDecoder, ScoreScratch};
///
/// let decoder = ScoreDecoder::new(&[0.0, f32::NEG_INFINITY, 0.0, 0.0], &[0.0; 2], &[0.0; 2], None)?;
/// let mut scratch = ScoreScratch::default();
/// let decoded = decoder.decode(&[1.0, 0.0, 0.0, 3.0], &Request::default(), &mut scratch)?;
/// assert_eq!(decoded.get_best_path().labels, [1, 1]);
/// # Ok::<(), chaincrf::Error>(())
/// ```
#[derive(Debug)]
pub struct ScoreDecoder {
    decoder: Decoder<Vec<f32>>,
    label_count: usize,
}

/// The reusable buffers of one thread that calls a [`ScoreDecoder`].
#[derive(Debug, Default)]
pub struct ScoreScratch {
    scratch: Scratch,
    /// One sequence of tokens without attributes.
    sequences: Sequences,
}

/// Returns the index of the first of `scores` that is NaN or above [`MAX_VALUE`].
fn find_invalid_score(scores: &[f32]) -> Option<usize> {
    let is_valid = |score: &f32| *score <= MAX_VALUE;
    // Without an early exit, the loop is vectorised.
    if scores.iter().fold(true, |are_valid, score| are_valid & is_valid(score)) {
        return None;
    }
    scores.iter().position(|score| !is_valid(score))
}

fn describe_invalid_score(score: f32) -> String {
    format!("is {score:e}, expected a number of at most {MAX_VALUE:e}")
}

impl ScoreDecoder {
    /// Creates a decoder. `transitions[i * Y + j]` scores label `j` after label `i`; `start` and
    /// `end` are `[Y]`.
    pub fn new(
        transitions: &[f32],
        start: &[f32],
        end: &[f32],
        constraints: Option<&Constraints>,
    ) -> Result<Self> {
        let label_count = start.len();
        if !(1..=MAX_LABELS).contains(&label_count) {
            let message = format!("found {label_count} labels, expected 1 to {MAX_LABELS}");
            return Err(Error::data(message));
        }
        let pair_count = label_count * label_count;
        let parameters = [
            ("transitions", transitions, pair_count),
            ("start", start, label_count),
            ("end", end, label_count),
        ];
        for (name, scores, expected_count) in parameters {
            if scores.len() != expected_count {
                let message =
                    format!("{name} has {} scores, expected {expected_count}", scores.len());
                return Err(Error::data(message));
            }
            if let Some(index) = find_invalid_score(scores) {
                let problem = describe_invalid_score(scores[index]);
                return Err(Error::data(format!("a score in {name} {problem}")));
            }
        }
        // The weights and the constraints have the same layout. The kernels need finite weights.
        let mut weights = [transitions, start, end].concat();
        let mut constraints = constraints.cloned();
        for (index, weight) in weights.iter_mut().enumerate().filter(|(_, it)| **it < -MAX_VALUE) {
            let constraints =
                constraints.get_or_insert_with(|| Constraints::new(label_count, |_, _| true));
            constraints.allowed.get_mut(index).into_iter().for_each(|allowed| *allowed = false);
            *weight = 0.0;
        }
        let layout = Layout::new(
            ModelKind::Crf,
            Table::new_dense(1, pair_count),
            Table::new_dense(2, label_count),
            Table::new_dense(0, pair_count),
            Table::new_dense(0, label_count),
        )?;
        Ok(Self { decoder: Decoder::new(&layout, weights, constraints.as_ref())?, label_count })
    }

    /// Returns Y, the number of labels.
    pub fn get_label_count(&self) -> usize {
        self.label_count
    }

    /// Decodes the sequence that has the `[T, Y]` `scores`. Fails if no path is allowed.
    pub fn decode<'s>(
        &self,
        scores: &[f32],
        request: &Request,
        ScoreScratch { scratch, sequences }: &'s mut ScoreScratch,
    ) -> Result<&'s DecodedSequence> {
        self.prepare_sequence(scores, sequences)?;
        self.decoder
            .bind_unchecked(sequences, None)
            .with_given_scores(scores)
            .decode(0, request, scratch)
    }

    /// Computes the log probability of `path` under the `[T, Y]` `scores`; −∞ if it is forbidden.
    pub fn compute_log_probability(
        &self,
        scores: &[f32],
        path: &[u32],
        ScoreScratch { scratch, sequences }: &mut ScoreScratch,
    ) -> Result<f64> {
        self.prepare_sequence(scores, sequences)?;
        let lattices = self.decoder.bind_unchecked(sequences, None).with_given_scores(scores);
        lattices.compute_log_probability(0, path, scratch)
    }

    /// Validates `scores`, and gives `sequences` one sequence of as many tokens.
    fn prepare_sequence(&self, scores: &[f32], sequences: &mut Sequences) -> Result<()> {
        let label_count = self.label_count;
        if !scores.len().is_multiple_of(label_count) {
            let message =
                format!("found {} scores, expected {label_count} per token", scores.len());
            return Err(Error::sequence(0, None, message));
        }
        if let Some(index) = find_invalid_score(scores) {
            let problem = describe_invalid_score(scores[index]);
            let message = format!("the score of label {} {problem}", index % label_count);
            return Err(Error::sequence(0, Some(index / label_count), message));
        }
        let token_count = scores.len() / label_count;
        [0, token_count as u64][..].clone_into(sequences.starts.to_mut());
        sequences.nodes.pad_rows(token_count);
        Ok(())
    }
}
