//! Subsets of a corpus, for holdout evaluation, cross-validation and MPI sharding.

use std::ops::Range;

use super::spill_buffer::SequenceSpillBuffer;
use crate::corpus::storage::sequences::check_array;
use crate::corpus::{Corpus, LabelledCorpus, Rows, Sequences};
use crate::{Array, Communicator, Error, MemoryLimit, Parameter, Result};

/// The number of tokens to accumulate before each copy.
const COPY_CHUNK_TOKENS: usize = 4096;

/// Subtracts `starts[0]` from every element. `starts` need not be sorted.
fn rebase_offsets(starts: &[u64], memory_limit: &MemoryLimit) -> Result<Array<u64>> {
    let mut rebased = memory_limit.create_spill_buffer();
    rebased.extend(starts.iter().map(|start| start.wrapping_sub(starts[0])))?;
    rebased.finish()
}

/// Returns the start offsets of consecutive ranges with the given `lengths`, then the end offset.
fn compute_offsets(lengths: impl Iterator<Item = usize>) -> Array<u64> {
    let ends = lengths.scan(0, |end, length| {
        *end += length as u64;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

impl Rows {
    /// Returns the rows in `token_range`, out of `token_count` rows. `self` need not be validated.
    fn slice_tokens(
        &self,
        token_range: Range<usize>,
        token_count: usize,
        memory_limit: &MemoryLimit,
    ) -> Result<Self> {
        check_array(
            self.starts.len() == token_count.wrapping_add(1) && token_count < usize::MAX,
            "rows",
        )?;
        let range = self.starts[token_range.start] as usize..self.starts[token_range.end] as usize;
        let has_matching_values =
            self.values.as_ref().is_none_or(|values| values.len() == self.ids.len());
        check_array(has_matching_values && self.ids.get(range.clone()).is_some(), "rows")?;
        Ok(Self {
            starts: rebase_offsets(
                &self.starts[token_range.start..=token_range.end],
                memory_limit,
            )?,
            ids: self.ids.slice(range.clone()),
            values: self.values.as_ref().map(|values| values.slice(range)),
        })
    }

    fn select(&self, tokens: impl Iterator<Item = usize> + Clone) -> Self {
        let ranges = tokens.map(|token| self.get_id_range(token));
        Self {
            starts: compute_offsets(ranges.clone().map(|range| range.len())),
            ids: ranges.clone().flat_map(|range| self.ids[range].iter().copied()).collect(),
            values: self
                .values
                .as_ref()
                .map(|values| ranges.flat_map(|range| values[range].iter().copied()).collect()),
        }
    }
}

impl Sequences {
    /// Returns the contiguous shard of sequences for this rank of `communicator`. Shards have
    /// roughly equal token counts. Memory-mapped attributes stay mapped, and only this shard's are
    /// read.
    pub fn select_shard(
        self,
        communicator: Communicator,
        memory_limit: &MemoryLimit,
    ) -> Result<Self> {
        if communicator.get_rank_count() == 1 {
            return Ok(self);
        }
        let (sequence_count, token_count) = (self.len(), self.get_token_count());
        check_array(self.starts.is_partition_of(token_count), "sequence boundaries")?;
        check_array([0, token_count].contains(&self.labels.len()), "labels")?;
        check_array(
            self.weights.as_ref().is_none_or(|weights| weights.len() == sequence_count),
            "weights",
        )?;
        if sequence_count < communicator.get_rank_count() {
            let message = format!(
                "{} ranks cannot share {sequence_count} sequences",
                communicator.get_rank_count()
            );
            return Err(Error::setting(Parameter::Communicator, message));
        }
        // Each rank gets at least one sequence, however uneven the sequence lengths are.
        let find_shard_start = |rank: usize| {
            (1..=rank).fold(0, |previous_start: usize, rank| {
                let target_offset = (token_count as u128 * rank as u128
                    / communicator.get_rank_count() as u128)
                    as u64;
                let balanced_start = self.starts.partition_point(|&start| start < target_offset);
                balanced_start.clamp(
                    previous_start + 1,
                    sequence_count - (communicator.get_rank_count() - rank),
                )
            })
        };
        let end = if communicator.get_rank() + 1 == communicator.get_rank_count() {
            sequence_count
        } else {
            find_shard_start(communicator.get_rank() + 1)
        };
        let shard_range = find_shard_start(communicator.get_rank())..end;
        let token_range =
            self.starts[shard_range.start] as usize..self.starts[shard_range.end] as usize;
        let [nodes, edges, allowed] = self.get_all_rows().map(|rows| {
            rows.map(|rows| rows.slice_tokens(token_range.clone(), token_count, memory_limit))
                .transpose()
        });
        Ok(Self {
            starts: rebase_offsets(
                &self.starts[shard_range.start..=shard_range.end],
                memory_limit,
            )?,
            nodes: nodes?.unwrap_or_default(),
            edges: edges?,
            labels: self.labels.slice(if self.labels.is_empty() { 0..0 } else { token_range }),
            allowed: allowed?,
            weights: self.weights.as_ref().map(|weights| weights.slice(shard_range)),
        })
    }

    /// Copies the sequences whose index satisfies `predicate`, spilling to disk if `memory_limit`
    /// requires it.
    fn filter(
        &self,
        predicate: impl Fn(usize) -> bool,
        memory_limit: &MemoryLimit,
    ) -> Result<Self> {
        let (mut copy, mut indices, mut token_count) =
            (SequenceSpillBuffer::new(memory_limit), Vec::new(), 0);
        for sequence in (0..self.len()).filter(|&sequence| predicate(sequence)) {
            indices.push(sequence);
            token_count += self.get_token_range(sequence).len();
            if token_count >= COPY_CHUNK_TOKENS {
                copy.append(&self.select(&std::mem::take(&mut indices)))?;
                token_count = 0;
            }
        }
        copy.append(&self.select(&indices))?;
        copy.finish()
    }

    /// Copies the sequences at `indices`, in that order.
    pub fn select(&self, indices: &[usize]) -> Self {
        let tokens = indices.iter().flat_map(|&sequence| self.get_token_range(sequence));
        Self {
            starts: compute_offsets(
                indices.iter().map(|&sequence| self.get_token_range(sequence).len()),
            ),
            nodes: self.nodes.select(tokens.clone()),
            edges: self.edges.as_ref().map(|rows| rows.select(tokens.clone())),
            labels: tokens.clone().filter_map(|token| self.labels.get(token).copied()).collect(),
            allowed: self.allowed.as_ref().map(|rows| rows.select(tokens)),
            weights: self
                .weights
                .as_ref()
                .map(|weights| indices.iter().map(|&sequence| weights[sequence]).collect()),
        }
    }

    /// Splits each sequence into near-equal chunks of at most `max_length` tokens. The per-token
    /// arrays are shared, not copied.
    pub(crate) fn split_into_chunks(&self, max_length: usize) -> Self {
        let iter_chunk_lengths = |sequence: usize| {
            let length = self.get_token_range(sequence).len();
            let chunk_count = length.div_ceil(max_length);
            (0..chunk_count)
                .map(move |chunk| (chunk + 1) * length / chunk_count - chunk * length / chunk_count)
        };
        let collect_weights = || {
            (0..self.len())
                .flat_map(|sequence| {
                    iter_chunk_lengths(sequence).map(move |_| self.get_weight(sequence))
                })
                .collect()
        };
        Self {
            starts: compute_offsets((0..self.len()).flat_map(iter_chunk_lengths)),
            weights: self.weights.is_some().then(collect_weights),
            ..self.clone()
        }
    }
}

impl Corpus {
    /// Returns the training sequences, and the holdout set of those whose index satisfies
    /// `is_holdout`.
    pub fn split(&self, is_holdout: impl Fn(usize) -> bool) -> (Sequences, LabelledCorpus) {
        self.split_with_memory_limit(is_holdout, &MemoryLimit::unlimited())
            .expect("without a memory limit no temporary file is written, so splitting cannot fail")
    }

    /// Like [`Self::split`], but backs the results with temporary files if they would use a large
    /// fraction of `memory_limit`.
    pub fn split_with_memory_limit(
        &self,
        is_holdout: impl Fn(usize) -> bool,
        memory_limit: &MemoryLimit,
    ) -> Result<(Sequences, LabelledCorpus)> {
        let training = self.sequences.filter(|sequence| !is_holdout(sequence), memory_limit)?;
        let sequences = self.sequences.filter(is_holdout, memory_limit)?;
        let gold = sequences.labels.to_vec();
        Ok((training, LabelledCorpus { sequences, labels: self.vocabulary.labels.clone(), gold }))
    }
}
