//! Seeded synthetic corpora of any size, for benchmarks.
//!
//! Labels follow a Markov chain. Each token has one attribute in each of several slots, which model
//! the lines of a template. The attribute's frequency rank within its slot is sampled from a Zipf
//! distribution. Rank `r` of slot `k` is a cue for (is correlated with) label `(r - k) mod Y`: some
//! samples are replaced by a nearby rank that is a cue for the token's label, which makes the
//! labels learnable but noisy. This mapping is independent of the seed and the corpus size, so a
//! different seed gives test data for the same model.
//!
//! ```
//! use chaincrf::model::Space;
//! use chaincrf::synthetic::{SyntheticConfig, SyntheticCorpus};
//!
//! let config = SyntheticConfig { token_count: 1000, label_count: 5, ..Default::default() };
//! let SyntheticCorpus { sequences, label_count, node_count, edge_count } =
//!     config.generate_corpus()?;
//! let layout = Space::default().build_layout(&sequences, label_count, node_count, edge_count)?;
//! assert_eq!((sequences.get_token_count(), layout.get_label_count()), (1000, 5));
//! # Ok::<(), chaincrf::Error>(())
//! ```

use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rayon::prelude::*;

use crate::corpus::{Rows, Sequences};
use crate::support::random::Random;
use crate::{Error, Result};

/// The number of tokens per random stream. It is constant, so the result does not depend on the
/// thread count.
const BLOCK_TOKENS: usize = 4096;

/// The number of ranks in an edge attribute slot: about the size of a part-of-speech tag set.
const EDGE_RANK_COUNT: usize = 48;

/// The parameters of a synthetic corpus. The default approximates CoNLL-2000 with a window
/// template.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyntheticConfig {
    /// The random seed. Equal configurations give equal corpora on any number of threads.
    pub seed: u64,
    /// The total number of tokens.
    pub token_count: usize,
    /// Y, the number of labels, from 1 to 65,536.
    pub label_count: usize,
    /// Sequence lengths are uniform over this range, but the last sequence may be truncated.
    pub length_range: RangeInclusive<usize>,
    /// The number of node attributes per token, from 1 to 4,096.
    pub attributes_per_token: usize,
    /// The maximum number of distinct node attributes. Below this limit, the number grows with the
    /// corpus: 10 million tokens with 19 attributes each have about 7 million.
    pub max_node_count: Option<usize>,
    /// The number of edge attributes per token, up to 4,096.
    pub edge_attributes_per_token: usize,
    /// Whether attributes have real values, between ¼ and 1¾.
    pub has_values: bool,
}

impl Default for SyntheticConfig {
    fn default() -> Self {
        Self {
            seed: 0,
            token_count: 200_000,
            label_count: 22,
            length_range: 3..=45,
            attributes_per_token: 19,
            max_node_count: None,
            edge_attributes_per_token: 0,
            has_values: false,
        }
    }
}

/// A synthetic corpus, with the counts that
/// [`Space::build_layout`](crate::model::Space::build_layout) takes.
#[derive(Debug, Clone, PartialEq)]
pub struct SyntheticCorpus {
    /// The labelled sequences. Attribute ids are in approximately descending order of frequency.
    pub sequences: Sequences,
    /// Y, the number of labels.
    pub label_count: usize,
    /// The number of node attributes, all of which occur.
    pub node_count: usize,
    /// The number of edge attributes, all of which occur.
    pub edge_count: usize,
}

/// A distribution over `0..rank_count` in which the probability of rank `r` is approximately
/// proportional to 1 / (r + 1).
#[derive(Debug, Clone, Copy)]
struct Zipf {
    rank_count: usize,
    log_range: f64,
}

impl Zipf {
    fn new(rank_count: usize) -> Self {
        Self { rank_count, log_range: (rank_count as f64).ln_1p() }
    }

    fn sample_rank(self, random: &mut Random) -> usize {
        ((random.next_f64() * self.log_range).exp() as usize - 1).min(self.rank_count - 1)
    }
}

/// Generates either the node attributes or the edge attributes of a corpus.
struct AttributeGenerator<'a> {
    config: &'a SyntheticConfig,
    slot_count: usize,
    ranks: Zipf,
    /// The id of the random stream of block 0. Each block uses the next id.
    first_stream_id: u64,
}

impl AttributeGenerator<'_> {
    /// Fills `ids` and `values`, both `[tokens, slots]`, for the tokens of block `block_index`.
    fn fill_block(
        &self,
        block_index: usize,
        labels: &[u32],
        ids: &mut [u32],
        values: Option<&mut [f32]>,
    ) {
        let random = &mut Random::new(self.config.seed, self.first_stream_id + block_index as u64);
        // About five cues per token leave some labels ambiguous for any number of slots.
        let (cue_probability, label_count) =
            ((5.0 / self.slot_count as f64).min(0.8), self.config.label_count);
        for (row, &label) in ids.chunks_exact_mut(self.slot_count).zip(labels) {
            for (slot, id) in row.iter_mut().enumerate() {
                let mut rank = self.ranks.sample_rank(random);
                if random.next_f64() < cue_probability {
                    let cue_rank =
                        rank - rank % label_count + (label as usize + slot) % label_count;
                    rank = if cue_rank < self.ranks.rank_count { cue_rank } else { rank };
                }
                *id = (rank * self.slot_count + slot) as u32;
            }
        }
        if let Some(values) = values {
            values.fill_with(|| (16 + random.next_below(97)) as f32 / 64.0);
        }
    }

    /// Generates the attributes of every token. Also returns the number of distinct attributes.
    fn generate_rows(&self, labels: &[u32]) -> Result<(Rows, usize)> {
        let (entry_count, block_entry_count) =
            (labels.len() * self.slot_count, BLOCK_TOKENS * self.slot_count);
        let mut ids = allocate_zeroed(entry_count)?;
        let mut values =
            self.config.has_values.then(|| allocate_zeroed(entry_count)).transpose()?;
        let mut value_blocks = values.as_mut().map(|values| values.chunks_mut(block_entry_count));
        let blocks = labels.chunks(BLOCK_TOKENS).zip(ids.chunks_mut(block_entry_count));
        let blocks = blocks.map(|block| (block, value_blocks.as_mut().and_then(Iterator::next)));
        Vec::from_iter(blocks).into_par_iter().enumerate().for_each(
            |(block_index, ((labels, ids), values))| {
                self.fill_block(block_index, labels, ids, values)
            },
        );
        let distinct_count = compact_ids(&mut ids, self.ranks.rank_count * self.slot_count);
        let starts = (0..=labels.len()).map(|token| (token * self.slot_count) as u64).collect();
        Ok((Rows { starts, ids: ids.into(), values: values.map(Into::into) }, distinct_count))
    }
}

fn allocate_zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::OutOfMemory("the generated corpus does not fit in memory".into()))
}

/// Renumbers `ids`, which are below `id_limit`, to consecutive values in the same order. Returns
/// the number of distinct ids.
fn compact_ids(ids: &mut [u32], id_limit: usize) -> usize {
    let used_flags: Vec<_> = (0..id_limit).map(|_| AtomicU32::new(0)).collect();
    // Loading before storing avoids contention on the cache lines of frequent ids.
    let unset_flags =
        ids.par_iter().map(|&id| &used_flags[id as usize]).filter(|flag| flag.load(Relaxed) == 0);
    unset_flags.for_each(|flag| flag.store(1, Relaxed));
    let mut distinct_count = 0;
    let assign_id = |flag: AtomicU32| {
        let new_id = distinct_count;
        distinct_count += flag.into_inner();
        new_id
    };
    let new_ids: Vec<_> = used_flags.into_iter().map(assign_id).collect();
    ids.par_iter_mut().for_each(|id| *id = new_ids[*id as usize]);
    distinct_count as usize
}

impl SyntheticConfig {
    fn validate_parameters(&self) -> Result<()> {
        let requirements = [
            (self.token_count as u64 <= 1 << 40, "at most 2^40 tokens"),
            ((1..=1 << 16).contains(&self.label_count), "1 to 65,536 labels"),
            (
                *self.length_range.start() > 0 && !self.length_range.is_empty(),
                "a nonempty range of sequence lengths, starting at 1 or more",
            ),
            ((1..=4096).contains(&self.attributes_per_token), "1 to 4,096 attributes per token"),
            (self.edge_attributes_per_token <= 4096, "at most 4,096 edge attributes per token"),
            (
                self.max_node_count.is_none_or(|max_count| max_count >= self.attributes_per_token),
                "at least as many distinct attributes as attributes per token",
            ),
        ];
        match requirements.iter().find(|(is_satisfied, _)| !is_satisfied) {
            Some((_, requirement)) => {
                Err(Error::data(format!("a generated corpus must have {requirement}")))
            }
            None => Ok(()),
        }
    }

    /// Samples the Markov chain. Yields each token's label, and whether the token ends its
    /// sequence.
    fn sample_labels(&self) -> impl Iterator<Item = (u32, bool)> + '_ {
        let (mut random, prior) = (Random::new(self.seed, 0), Zipf::new(self.label_count));
        let (min_length, max_length) = self.length_range.clone().into_inner();
        let (mut label, mut remaining_count) = (0, 0);
        (1..=self.token_count).map(move |token| {
            let use_successor = remaining_count > 0 && random.next_below(2) == 0;
            label = if use_successor {
                (label + 1) % self.label_count
            } else {
                prior.sample_rank(&mut random)
            };
            if remaining_count == 0 {
                remaining_count = min_length + random.next_below(max_length - min_length + 1);
            }
            remaining_count -= 1;
            (label as u32, remaining_count == 0 || token == self.token_count)
        })
    }

    fn make_node_generator(&self) -> AttributeGenerator<'_> {
        // Heaps' law, fitted to CoNLL-2000's 340,000 attributes and to 7 million at 10M tokens.
        let natural_rank_count =
            ((1.3 * (self.token_count as f64).powf(0.785)) as usize).max(self.label_count);
        let max_node_count = self.max_node_count.unwrap_or(usize::MAX).min(u32::MAX as usize);
        let ranks = Zipf::new(natural_rank_count.min(max_node_count / self.attributes_per_token));
        AttributeGenerator {
            config: self,
            slot_count: self.attributes_per_token,
            ranks,
            first_stream_id: 1 << 32,
        }
    }

    /// Builds the corpus in memory, in parallel.
    pub fn generate_corpus(&self) -> Result<SyntheticCorpus> {
        self.validate_parameters()?;
        let (mut labels, mut starts) = (allocate_zeroed(self.token_count)?, vec![0]);
        for (token, (label, is_last)) in self.sample_labels().enumerate() {
            labels[token] = label;
            starts.extend(is_last.then_some(token as u64 + 1));
        }
        let (node_rows, node_count) = self.make_node_generator().generate_rows(&labels)?;
        let (slot_count, ranks) = (self.edge_attributes_per_token, Zipf::new(EDGE_RANK_COUNT));
        let edge_generator =
            AttributeGenerator { config: self, slot_count, ranks, first_stream_id: 2 << 32 };
        let (edge_rows, edge_count) =
            (slot_count > 0).then(|| edge_generator.generate_rows(&labels)).transpose()?.unzip();
        let sequences = Sequences {
            starts: starts.into(),
            nodes: node_rows,
            edges: edge_rows,
            labels: labels.into(),
            ..Sequences::default()
        };
        Ok(SyntheticCorpus {
            sequences,
            label_count: self.label_count,
            node_count,
            edge_count: edge_count.unwrap_or(0),
        })
    }

    /// Writes the corpus of [`Self::generate_corpus`] as CRFsuite items, with only one block of
    /// tokens in memory at a time. Returns [`io::ErrorKind::InvalidInput`] if a parameter is out of
    /// range, or if there are edge attributes, which the format does not support.
    pub fn write_items(&self, out: impl Write) -> io::Result<()> {
        let make_input_error = |error| io::Error::new(io::ErrorKind::InvalidInput, error);
        self.validate_parameters().map_err(make_input_error)?;
        if self.edge_attributes_per_token > 0 {
            return Err(make_input_error(Error::data(
                "CRFsuite items do not support edge attributes",
            )));
        }
        let (mut out, mut label_stream, generator) =
            (BufWriter::new(out), self.sample_labels(), self.make_node_generator());
        for block_index in 0..self.token_count.div_ceil(BLOCK_TOKENS) {
            let (labels, end_flags): (Vec<_>, Vec<_>) =
                label_stream.by_ref().take(BLOCK_TOKENS).unzip();
            let mut ids = vec![0; labels.len() * generator.slot_count];
            let mut values = self.has_values.then(|| vec![0.0; ids.len()]);
            generator.fill_block(block_index, &labels, &mut ids, values.as_deref_mut());
            for (token, (label, is_last)) in labels.iter().zip(end_flags).enumerate() {
                write!(out, "y{label}")?;
                for index in token * generator.slot_count..(token + 1) * generator.slot_count {
                    match &values {
                        Some(values) => write!(out, "\ta{}:{}", ids[index], values[index])?,
                        None => write!(out, "\ta{}", ids[index])?,
                    }
                }
                out.write_all(if is_last { b"\n\n" } else { b"\n" })?;
            }
        }
        out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Decoding, InferenceBackend, Scalar, SgdEpoch, SgdStep, TrainingBackend};
    use crate::model::{Pairs, Space};

    fn make_small_config() -> SyntheticConfig {
        SyntheticConfig {
            token_count: 10_000,
            label_count: 7,
            length_range: 5..=9,
            ..SyntheticConfig::default()
        }
    }

    #[test]
    fn corpus_shape_matches_config() {
        let config = SyntheticConfig {
            edge_attributes_per_token: 2,
            has_values: true,
            max_node_count: Some(500),
            ..make_small_config()
        };
        let SyntheticCorpus { sequences, label_count, node_count, edge_count } =
            config.generate_corpus().unwrap();
        sequences.validate(label_count, node_count, edge_count).unwrap();
        assert_eq!((sequences.get_token_count(), sequences.nodes.ids.len()), (10_000, 190_000));
        assert_eq!((node_count, edge_count), (500 / 19 * 19, 2 * EDGE_RANK_COUNT));
        assert!(
            (0..sequences.len() - 1)
                .all(|index| (5..=9).contains(&sequences.get_token_range(index).len()))
        );
        assert!(sequences.nodes.values.unwrap().iter().all(|value| (0.25..=1.75).contains(value)));
        assert!(
            SyntheticConfig { token_count: 0, ..make_small_config() }
                .generate_corpus()
                .unwrap()
                .sequences
                .is_empty()
        );
    }

    #[test]
    fn corpus_depends_on_seed_but_not_thread_count() {
        let generate_with = |thread_count, seed| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
            pool.install(|| {
                SyntheticConfig { seed, has_values: true, ..make_small_config() }
                    .generate_corpus()
                    .unwrap()
            })
        };
        assert!(generate_with(1, 0) == generate_with(3, 0));
        assert!(generate_with(1, 0) != generate_with(1, 1));
    }

    #[test]
    fn attributes_all_occur_and_follow_zipfs_law() {
        let corpus = SyntheticConfig::default().generate_corpus().unwrap();
        assert!((300_000..370_000).contains(&corpus.node_count), "{}", corpus.node_count);
        let mut counts = vec![0; corpus.node_count];
        corpus.sequences.nodes.ids.iter().for_each(|&id| counts[id as usize] += 1);
        assert!(!counts.contains(&0));
        // Each decade of ranks has the same number of occurrences.
        let sum_decade = |start: usize| f64::from(counts[start..10 * start].iter().sum::<u32>());
        assert!((sum_decade(1000) / sum_decade(10_000) - 1.0).abs() < 0.1);
    }

    #[test]
    fn labels_are_learnable_but_noisy() {
        let config = SyntheticConfig { max_node_count: Some(400), ..make_small_config() };
        let [train, test] = [0, 1]
            .map(|seed| SyntheticConfig { seed, ..config.clone() }.generate_corpus().unwrap());
        let space = Space { features: Pairs::All, ..Space::default() };
        let layout =
            space.build_layout(&train.sequences, train.label_count, train.node_count, 0).unwrap();
        let order: Vec<_> = (0..train.sequences.len() as u32).collect();
        let steps = vec![SgdStep { learning_rate: 0.05, decay: 1.0 }; order.len()];
        let epoch = SgdEpoch { order: &order, batch_size: 1, steps: &steps, radius: None };
        let mut weights = vec![0.0; layout.get_weight_count()];
        let [mut train_batch, mut test_batch] =
            [&train, &test].map(|corpus| Scalar.prepare_batch(&layout, &corpus.sequences).unwrap());
        Scalar.run_sgd_epoch(&mut train_batch, &mut weights, &epoch).unwrap();
        let paths = Scalar.run_viterbi(&mut test_batch, &weights, Decoding::Free).unwrap();
        let correct_count =
            paths.labels.iter().zip(&*test.sequences.labels).filter(|(a, b)| a == b).count();
        assert!((8000..9900).contains(&correct_count), "{correct_count}");
    }

    #[test]
    fn written_items_match_generated_corpus() {
        let config =
            SyntheticConfig { has_values: true, attributes_per_token: 3, ..make_small_config() };
        let mut text = Vec::new();
        config.write_items(&mut text).unwrap();
        let (mut starts, mut labels, mut ids, mut values) = (vec![0], vec![], vec![], vec![]);
        for line in str::from_utf8(&text).unwrap().lines() {
            let Some((label, items)) = line.split_once('\t') else {
                starts.push(labels.len() as u64);
                continue;
            };
            labels.push(label[1..].parse::<u32>().unwrap());
            for (name, value) in items.split('\t').map(|item| item.split_once(':').unwrap()) {
                ids.push(name[1..].parse().unwrap());
                values.push(value.parse::<f32>().unwrap());
            }
        }
        compact_ids(&mut ids, 1 << 16);
        let Sequences { nodes, starts: expected_starts, labels: expected_labels, .. } =
            config.generate_corpus().unwrap().sequences;
        assert!(starts == *expected_starts && labels == *expected_labels);
        assert!(ids == *nodes.ids && values == *nodes.values.unwrap());
    }

    #[test]
    fn invalid_configs_are_rejected() {
        for config in [
            SyntheticConfig { label_count: 0, ..make_small_config() },
            SyntheticConfig { length_range: 0..=4, ..make_small_config() },
            SyntheticConfig { attributes_per_token: 0, ..make_small_config() },
            SyntheticConfig { max_node_count: Some(18), ..make_small_config() },
            SyntheticConfig { token_count: usize::MAX, ..make_small_config() },
        ] {
            assert!(config.generate_corpus().is_err() && config.write_items(io::sink()).is_err());
        }
        assert!(
            SyntheticConfig { edge_attributes_per_token: 1, ..make_small_config() }
                .write_items(io::sink())
                .is_err()
        );
    }
}
