//! The corpus and model that a benchmark runs on.

use std::borrow::Cow;

use serde::Serialize;

use crate::corpus::{Corpus, Sequences};
use crate::model::{Layout, Pairs, Space};
use crate::support::message::message;
use crate::support::random::Random;
use crate::synthetic::{SyntheticConfig, SyntheticCorpus};
use crate::{Error, MemoryLimit, Parameter, Result};

/// The maximum number of weight-sized vectors that a trainer allocates, including its history.
const MAX_VECTOR_COUNT: usize = 32;

/// The input of a benchmark: labelled sequences, a model layout and weights.
#[derive(Debug, Clone)]
pub struct Workload {
    /// The labelled sequences.
    pub sequences: Sequences,
    /// The model layout.
    pub layout: Layout,
    /// The model weights. They are initialised randomly, at about the magnitude of trained weights,
    /// because zero weights would give all paths equal scores.
    pub weights: Vec<f32>,
    pub(super) features: Pairs,
    is_synthetic: bool,
}

/// The size of a [`Workload`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct WorkloadSize {
    /// Whether the corpus was generated.
    #[serde(rename = "generated")]
    pub is_synthetic: bool,
    /// The number of sequences.
    #[serde(rename = "sequences")]
    pub sequence_count: usize,
    /// The number of tokens.
    #[serde(rename = "tokens")]
    pub token_count: usize,
    /// The number of distinct labels.
    #[serde(rename = "labels")]
    pub label_count: usize,
    /// The number of distinct node and edge attributes.
    #[serde(rename = "attributes")]
    pub attribute_count: usize,
    /// Which attribute-label pairs have a weight.
    pub features: Pairs,
    /// The number of trainable weights.
    #[serde(rename = "weights")]
    pub weight_count: usize,
}

impl Workload {
    /// Creates a CRF workload for a corpus. Its transitions, if any, are [`Pairs::All`].
    pub fn new(Corpus { sequences, vocabulary }: Corpus, features: Pairs) -> Result<Self> {
        let transitions = vocabulary.has_transitions().then_some(Pairs::All);
        let (label_count, node_count, edge_count) =
            (vocabulary.labels.len(), vocabulary.nodes.len(), vocabulary.edges.len());
        let space = Space { features, transitions, ..Space::default() };
        Self::from_sequences(sequences, space, label_count, node_count, edge_count, false)
    }

    /// Creates a CRF workload for the synthetic corpus that `config` describes.
    pub fn generate(config: &SyntheticConfig, features: Pairs) -> Result<Self> {
        let SyntheticCorpus { sequences, label_count, node_count, edge_count } =
            config.generate_corpus()?;
        let space = Space { features, ..Space::default() };
        Self::from_sequences(sequences, space, label_count, node_count, edge_count, true)
    }

    fn from_sequences(
        sequences: Sequences,
        space: Space,
        label_count: usize,
        node_count: usize,
        edge_count: usize,
        is_synthetic: bool,
    ) -> Result<Self> {
        let layout = space.build_layout(&sequences, label_count, node_count, edge_count)?;
        check_memory_limit(&layout, size_of::<f32>())?;
        let mut random = Random::new(0, 0);
        let weights = (0..layout.get_weight_count())
            .map(|_| (2.0 * random.next_f64() - 1.0) as f32)
            .collect();
        Ok(Self { sequences, layout, weights, features: space.features, is_synthetic })
    }

    /// Returns the dimensions of the corpus and the model.
    pub fn get_size(&self) -> WorkloadSize {
        WorkloadSize {
            is_synthetic: self.is_synthetic,
            sequence_count: self.sequences.len(),
            token_count: self.sequences.get_token_count(),
            label_count: self.layout.get_label_count(),
            attribute_count: self.layout.get_node_table().get_row_count()
                + self.layout.get_edge_table().get_row_count(),
            features: self.features,
            weight_count: self.layout.get_weight_count(),
        }
    }

    /// Returns evenly spaced sequences that total about `token_count` tokens, or the whole corpus
    /// if it has fewer than twice that many.
    pub(super) fn sample_sequences(&self, token_count: usize) -> Cow<'_, Sequences> {
        let sequences = &self.sequences;
        let non_empty_indices =
            (0..sequences.len()).filter(|&index| !sequences.get_token_range(index).is_empty());
        match sequences.get_token_count() / token_count.max(1) {
            0 | 1 => Cow::Borrowed(sequences),
            stride => {
                Cow::Owned(sequences.select(&Vec::from_iter(non_empty_indices.step_by(stride))))
            }
        }
    }

    /// Returns the configuration of a synthetic corpus of `token_count` tokens, with this corpus's
    /// label count, mean sequence length and attributes per token.
    pub(super) fn make_synthetic_config(&self, token_count: usize) -> SyntheticConfig {
        let Sequences { nodes, edges, .. } = &self.sequences;
        let average_per_token =
            |id_count: usize| id_count.div_ceil(self.sequences.get_token_count().max(1)).min(4096);
        let mean_length = self.sequences.get_token_count() / self.sequences.len().max(1);
        SyntheticConfig {
            token_count,
            label_count: self.layout.get_label_count(),
            length_range: (mean_length / 4).max(1)..=(mean_length * 7 / 4).max(1),
            attributes_per_token: average_per_token(nodes.ids.len()).max(1),
            edge_attributes_per_token: edges
                .as_ref()
                .map_or(0, |edges| average_per_token(edges.ids.len())),
            has_values: nodes.values.is_some(),
            ..SyntheticConfig::default()
        }
    }
}

/// Returns an error if training `layout` with floats of `element_bytes` bytes could exceed the
/// available memory.
pub(super) fn check_memory_limit(layout: &Layout, element_bytes: usize) -> Result<()> {
    let (required_bytes, memory_limit) = (
        layout.get_weight_count() as u64 * (MAX_VECTOR_COUNT * element_bytes) as u64,
        MemoryLimit::default(),
    );
    if required_bytes <= memory_limit.bytes {
        return Ok(());
    }
    let cause = format!(
        "{} weights need up to {}M of memory, but {}M is available",
        layout.get_weight_count(),
        required_bytes >> 20,
        memory_limit.bytes >> 20
    );
    Err(Error::OutOfMemory(message![
        cause,
        "; try ",
        Parameter::Features.with_value("seen"),
        ", or a smaller corpus"
    ]))
}
