//! The scales of the steps of a warm start by SGD, and its learning rate.
//!
//! The frequent weights limit the learning rate and cause most of the noise, so their steps are
//! scaled down. The rate then follows from the attributes of a token, without calibration.

use foldhash::HashMap;

use crate::corpus::Sequences;

/// An attribute that occurs on more than this fraction of the sampled tokens, and on more than this
/// many, has its steps scaled by the square root of the ratio.
const MAX_UNSCALED_FREQUENCY: f64 = 0.01;
const MAX_UNSCALED_COUNT: f64 = 20.0;

/// The terms of a mini-batch are summed, so the steps of a weight that is expected to occur in it
/// more often than this are scaled by the ratio. From 5 to 15 is about equally good, and the
/// lower values oscillate less on noisy data.
const MAX_BATCH_OCCURRENCES: f64 = 6.0;

/// The change of a token's score by one update with a residual of 1. Values from 2 to 4 are best on
/// sentences.
const SCORE_CHANGE: f64 = 2.8;
const MAX_LEARNING_RATE: f64 = 0.6;

/// The number of tokens from which the frequencies are estimated.
const SAMPLE_TOKENS: usize = 1 << 14;

pub(crate) struct StepScales {
    /// The scale of each leading node attribute and edge attribute. That of the others is 1.
    pub(crate) attributes: [Vec<f32>; 2],
    /// The previous label, the label and the scale of each transition whose scale is below 1.
    pub(crate) transitions: Vec<(usize, usize, f32)>,
    /// The scale of the start and end weights.
    pub(crate) boundaries: f32,
    pub(crate) learning_rate: f64,
}

impl StepScales {
    /// Estimates the scales for mini-batches of `batch_size` sequences. `attribute_counts` has the
    /// number of leading node attributes and edge attributes that may be scaled.
    pub(crate) fn estimate(
        sequences: &Sequences,
        label_count: usize,
        attribute_counts: [usize; 2],
        batch_size: usize,
    ) -> Self {
        let token_count = sequences.get_token_count();
        let tokens = (0..token_count).step_by((token_count / SAMPLE_TOKENS) | 1);
        let max_unscaled_count =
            (MAX_UNSCALED_FREQUENCY * tokens.len() as f64).max(MAX_UNSCALED_COUNT);
        // The count in the sample that amounts to `MAX_BATCH_OCCURRENCES` in a mini-batch.
        let max_batch_count = MAX_BATCH_OCCURRENCES * (tokens.len() * sequences.len()) as f64
            / (batch_size * token_count) as f64;

        let (mut attributes, mut squared_norm) = (<[Vec<f32>; 2]>::default(), 0.0);
        let sides = std::iter::once(&sequences.nodes).chain(&sequences.edges);
        for ((rows, attribute_count), scales) in sides.zip(attribute_counts).zip(&mut attributes) {
            // The count and the sum of squares of each leading attribute, and then of all others.
            let mut sums = vec![[0.0; 2]; attribute_count + 1];
            for (id, value) in tokens.clone().flat_map(|token| rows.iter_row(token)) {
                let [count, square] = &mut sums[id.min(attribute_count)];
                (*count, *square) = (*count + 1.0, *square + f64::from(value).powi(2));
            }
            squared_norm += sums[attribute_count][1];
            for &[count, square] in &sums[..attribute_count] {
                let scale = (max_unscaled_count / count).sqrt().min(max_batch_count / count);
                let scale = scale.min(1.0) / (square / count).max(1.0);
                scales.push(scale as f32);
                squared_norm += scale * square;
            }
        }

        let mut pair_counts = HashMap::<[u32; 2], f64>::default();
        for pair in tokens.clone().filter_map(|token| sequences.labels.get(token..)?.first_chunk())
        {
            if pair.iter().all(|&label| (label as usize) < label_count) {
                *pair_counts.entry(*pair).or_default() += 1.0;
            }
        }
        let scale_transition = |([previous, label], count): ([u32; 2], f64)| {
            let scale = (max_batch_count / count) as f32;
            (scale < 1.0).then_some((previous as usize, label as usize, scale))
        };
        let weights = sequences.weights.as_deref().unwrap_or(&[1.0]);
        let max_weight = f64::from(weights.iter().copied().fold(f32::MIN_POSITIVE, f32::max));
        let learning_rate = SCORE_CHANGE * tokens.len() as f64 / squared_norm;
        Self {
            attributes,
            transitions: pair_counts.into_iter().filter_map(scale_transition).collect(),
            boundaries: (MAX_BATCH_OCCURRENCES / batch_size as f64).min(1.0) as f32,
            learning_rate: learning_rate.min(MAX_LEARNING_RATE) / max_weight,
        }
    }

    /// Multiplies `head` by the scales. It is `[row_count + 2, stride]`: the transitions by previous
    /// label, then the start and end weights.
    pub(crate) fn scale_head(&self, head: &mut [f32], stride: usize) {
        for &(previous, label, scale) in &self.transitions {
            head[previous * stride + label] *= scale;
        }
        head.iter_mut().rev().take(2 * stride).for_each(|cell| *cell *= self.boundaries);
    }
}
