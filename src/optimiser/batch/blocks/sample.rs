//! The marginals of a bounded sample of the sequences, from which the blocks are estimated.

use std::borrow::Cow;

use crate::Result;
use crate::backend::{Decoding, TrainingBackend};
use crate::corpus::Sequences;
use crate::optimiser::core::Problem;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::support::random::Random;

/// The sample has at least this many tokens and sequences, if memory allows. The tokens of a long
/// sequence are correlated, so a few such sequences are a poor sample.
const MIN_SAMPLE_TOKENS: f64 = 49_152.0;
const MIN_SAMPLE_SEQUENCES: f64 = 256.0;

/// The sample takes a quarter of the memory of the corpus's postings, within this range of words.
const SAMPLE_WORD_RANGE: std::ops::RangeInclusive<usize> = 1 << 22..=1 << 24;

/// The expected number of sampled tokens of a rare label, unless there are very many labels.
const MIN_TOKENS_PER_LABEL: f64 = 16.0;

/// The first of the random streams that draw the samples. Epochs use the streams from 0 upwards.
const FIRST_STREAM: u64 = 1 << 40;

pub(super) struct Sample<'a> {
    pub(super) sequences: Cow<'a, Sequences>,
    /// `[tokens, Y]`
    pub(super) probabilities: Vec<f32>,
    /// For each sequence, the number of sequences of the corpus that it represents.
    pub(super) multiplicities: Vec<f64>,
}

/// Returns the number of tokens with each gold label, each counted with its sequence's weight.
pub(super) fn count_labels(problem: &Problem<'_>) -> Vec<f64> {
    let (sequences, mut counts) = (problem.sequences, vec![0.0; problem.layout.get_label_count()]);
    for sequence in 0..sequences.len() {
        for &label in get_labels(sequences, sequence) {
            if let Some(count) = counts.get_mut(label as usize) {
                *count += f64::from(sequences.get_weight(sequence));
            }
        }
    }
    counts
}

fn get_labels(sequences: &Sequences, sequence: usize) -> &[u32] {
    sequences.labels.get(sequences.get_token_range(sequence)).unwrap_or_default()
}

/// Returns the fraction of the sequences to sample.
fn choose_sampling_rate(problem: &Problem<'_>) -> f64 {
    let (sequences, label_count) = (problem.sequences, problem.layout.get_label_count());
    let (token_count, posting_count) = (sequences.get_token_count(), sequences.nodes.ids.len());
    let (min_words, max_words) = SAMPLE_WORD_RANGE.into_inner();
    let word_limit = (posting_count / 4).clamp(min_words, max_words);
    let rate =
        (MIN_SAMPLE_TOKENS / token_count as f64).max(MIN_SAMPLE_SEQUENCES / sequences.len() as f64);
    // The whole corpus needs memory only for its marginals, and a subset also for its postings.
    if rate >= 0.75 && token_count * label_count <= word_limit {
        return 1.0;
    }
    let posting_words = posting_count << usize::from(sequences.nodes.values.is_some());
    rate.min(word_limit as f64 / (token_count * label_count + posting_words) as f64)
}

/// Estimates the bytes of the largest sample of `problem`.
pub(super) fn estimate_sample_bytes(problem: &Problem<'_>) -> f64 {
    let (sequences, rate) = (problem.sequences, choose_sampling_rate(problem));
    let marginal_count = (sequences.get_token_count() * problem.layout.get_label_count()) as f64;
    let posting_words = sequences.nodes.ids.len() << usize::from(sequences.nodes.values.is_some());
    4.0 * if rate < 1.0 { rate * (marginal_count + posting_words as f64) } else { marginal_count }
}

impl<'a> Sample<'a> {
    /// Draws sample number `sample_index`, and computes its marginals at `weights`. `batch` holds
    /// the sequences of `problem`. A heavy sequence, or one with a rare label, is drawn more often.
    pub(super) fn draw<B: TrainingBackend>(
        backend: &B,
        batch: &mut B::Batch<'_>,
        problem: &Problem<'a>,
        weights: &B::Vector,
        label_counts: &[f64],
        sample_index: usize,
    ) -> Result<Self> {
        let (sequences, rate) = (problem.sequences, choose_sampling_rate(problem));
        let rank_count = backend.get_communicator().get_rank_count() as f64;
        if rate >= 1.0 {
            let marginals = backend.compute_marginals(batch, weights, Decoding::Free)?;
            return Ok(Self {
                sequences: Cow::Borrowed(sequences),
                probabilities: marginals.probabilities,
                multiplicities: vec![rank_count; sequences.len()],
            });
        }
        let (indices, multiplicities) =
            select_sequences(sequences, rate, label_counts, rank_count, sample_index);
        let sample = sequences.select(&indices);
        let mut sample_batch = backend.prepare_batch(problem.layout, &sample)?;
        let marginals = backend.compute_marginals(&mut sample_batch, weights, Decoding::Free)?;
        drop(sample_batch);
        let probabilities = marginals.probabilities;
        Ok(Self { sequences: Cow::Owned(sample), probabilities, multiplicities })
    }

    /// Makes the label of each token with an outlier certain, so that it adds no curvature. Returns
    /// whether there is any.
    pub(super) fn remove_outliers(
        &mut self,
        statistics: &ScaleStatistics,
        label_count: usize,
    ) -> bool {
        let mut has_outliers = false;
        for (token, probabilities) in self.probabilities.chunks_mut(label_count).enumerate() {
            if self
                .sequences
                .nodes
                .iter_row(token)
                .any(|(id, value)| statistics.is_outlier(id, value))
            {
                let label =
                    (0..label_count).max_by(|&a, &b| probabilities[a].total_cmp(&probabilities[b]));
                probabilities.fill(0.0);
                probabilities[label.unwrap_or(0)] = 1.0;
                has_outliers = true;
            }
        }
        has_outliers
    }
}

/// Returns the indices of the sampled sequences, of which there is at least one, and their
/// multiplicities.
fn select_sequences(
    sequences: &Sequences,
    rate: f64,
    label_counts: &[f64],
    rank_count: f64,
    sample_index: usize,
) -> (Vec<usize>, Vec<f64>) {
    let get_weight = |sequence| f64::from(sequences.get_weight(sequence));
    let mean_weight = (0..sequences.len()).map(get_weight).sum::<f64>() / sequences.len() as f64;
    // The rare labels add at most half as many sequences again.
    let tokens_per_label =
        MIN_TOKENS_PER_LABEL.min(0.5 * rate * sequences.len() as f64 / label_counts.len() as f64);
    let label_rates = Vec::from_iter(label_counts.iter().map(|count| tokens_per_label / count));
    let mut random = Random::new(0, FIRST_STREAM + sample_index as u64);
    let draw = |sequence: usize| {
        let labels = get_labels(sequences, sequence).iter();
        let rates = labels.filter_map(|&label| label_rates.get(label as usize).copied());
        let probability =
            (get_weight(sequence) * rates.fold(rate / mean_weight, f64::max)).min(1.0);
        (get_weight(sequence) > 0.0 && random.next_f64() < probability)
            .then(|| (sequence, rank_count / probability))
    };
    let (indices, multiplicities): (Vec<_>, _) = (0..sequences.len()).filter_map(draw).unzip();
    if indices.is_empty() {
        return (vec![sample_index % sequences.len()], vec![rank_count * sequences.len() as f64]);
    }
    (indices, multiplicities)
}
