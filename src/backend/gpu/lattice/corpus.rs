//! Packs sequences into one array of words with 32-bit offsets, which `corpus.wgsl` reads.

use std::ops::Range;

use rayon::prelude::*;

use crate::backend::gpu::runtime::params::{
    LABEL_BITS, LatticeParams, NONE, REAL_VALUES, SEQUENCE_END, SEQUENCE_START, UNLABELLED,
    select_flag,
};
use crate::backend::gpu::runtime::transfer::Words;
use crate::corpus::{Rows, Sequences, UNKNOWN};

/// The number of sequences that a thread packs at a time.
const TASK_SEQUENCES: usize = 4096;

/// The node attributes (side 0) and, if there are any, the edge attributes (side 1).
pub fn list_sides(sequences: &Sequences) -> impl Iterator<Item = &Rows> {
    std::iter::once(&sequences.nodes).chain(&sequences.edges)
}

/// The range of the postings of `tokens`.
pub fn get_posting_range(rows: &Rows, tokens: &Range<usize>) -> Range<usize> {
    rows.starts[tokens.start] as usize..rows.starts[tokens.end] as usize
}

/// A sequence or, if its lattice is too large for the device, a slice of one.
#[derive(Debug, Clone)]
pub struct SequenceRange {
    pub sequence: usize,
    pub tokens: Range<usize>,
    pub slice: Option<Slice>,
}

impl SequenceRange {
    pub fn from_sequence(sequences: &Sequences, sequence: usize) -> Self {
        Self { sequence, tokens: sequences.get_token_range(sequence), slice: None }
    }
}

/// The position of a slice in its sequence; see `join_slices.wgsl`.
#[derive(Debug, Clone, Copy)]
pub struct Slice {
    pub index: usize,
    pub is_last: bool,
}

/// The offsets of lists of postings.
#[derive(Debug, Clone, Copy)]
pub struct PostingOffsets {
    pub ids: u32,
    pub values: u32,
}

impl PostingOffsets {
    pub fn add_params(self, base: LatticeParams) -> LatticeParams {
        let flags = base.flags | select_flag(self.values != NONE, REAL_VALUES);
        LatticeParams { flags, ids_offset: self.ids, values_offset: self.values, ..base }
    }
}

/// The node or edge attributes of each token.
#[derive(Debug, Clone)]
pub struct PackedRows {
    starts_offset: u32,
    postings: PostingOffsets,
    /// The largest number of postings of one token.
    pub max_posting_count: usize,
}

impl PackedRows {
    fn pack<'a>(rows: &'a Rows, ranges: &[SequenceRange], words: &mut Words<'a>) -> Self {
        let mut runs = Vec::<Range<usize>>::new();
        let mut first_postings = Vec::new();
        let mut posting_count = 0;
        for task in ranges.chunks(TASK_SEQUENCES) {
            first_postings.push(posting_count);
            for postings in task.iter().map(|range| get_posting_range(rows, &range.tokens)) {
                posting_count += postings.len() as u32;
                match runs.last_mut() {
                    Some(run) if run.end == postings.start => run.end = postings.end,
                    _ => runs.push(postings),
                }
            }
        }
        let list_ends = |(task, mut end): (&[SequenceRange], u32)| {
            let (mut ends, mut max_count) = (Vec::new(), 0);
            for SequenceRange { tokens, .. } in task {
                ends.extend(rows.starts[tokens.start..=tokens.end].windows(2).map(|pair| {
                    let count = (pair[1] - pair[0]) as u32;
                    (end, max_count) = (end + count, max_count.max(count));
                    end
                }));
            }
            (ends, max_count)
        };
        let (ends, max_counts): (Vec<_>, Vec<_>) =
            ranges.par_chunks(TASK_SEQUENCES).zip(first_postings).map(list_ends).unzip();
        let starts_offset = words.push_all(std::iter::once(vec![0]).chain(ends));
        let mut push_runs =
            |all: &'a [u32]| words.push_all(runs.iter().map(|run| &all[run.clone()]));
        let ids = push_runs(&rows.ids);
        let values = rows.values.as_deref().map_or(NONE, |it| push_runs(bytemuck::cast_slice(it)));
        let max_posting_count = max_counts.into_iter().max().unwrap_or(0) as usize;
        Self { starts_offset, postings: PostingOffsets { ids, values }, max_posting_count }
    }

    pub fn add_params(&self, base: LatticeParams) -> LatticeParams {
        self.postings.add_params(LatticeParams { starts_offset: self.starts_offset, ..base })
    }
}

/// The offsets of the arrays of some packed sequences.
#[derive(Debug, Clone)]
pub struct PackedCorpus {
    token_info_offset: u32,
    weights_offset: u32,
    allowed_offset: u32,
    /// In the order of [`list_sides`].
    pub sides: Vec<PackedRows>,
}

/// Appends what `fill` produces for each of `ranges`, and returns its offset.
fn push_array(
    ranges: &[SequenceRange],
    words: &mut Words,
    fill: impl Fn(&SequenceRange, &mut Vec<u32>) + Sync,
) -> u32 {
    let fill_task = |task: &[SequenceRange]| {
        let mut part = Vec::with_capacity(task.iter().map(|range| range.tokens.len()).sum());
        task.iter().for_each(|range| fill(range, &mut part));
        part
    };
    words.push_all(ranges.par_chunks(TASK_SEQUENCES).map(fill_task).collect::<Vec<_>>())
}

impl PackedCorpus {
    /// An upper bound on the words for each token, apart from its postings.
    pub fn count_token_words(sequences: &Sequences, stride: usize) -> usize {
        let mask_words = sequences.allowed.as_ref().map_or(0, |_| stride.div_ceil(32));
        1 + usize::from(sequences.weights.is_some()) + list_sides(sequences).count() + mask_words
    }

    /// Appends the tokens of `ranges` to `words`, in that order.
    pub fn pack<'a>(
        sequences: &'a Sequences,
        stride: usize,
        ranges: &[SequenceRange],
        words: &mut Words<'a>,
    ) -> Self {
        let labels: &[u32] = &sequences.labels;
        let token_info_offset = push_array(ranges, words, |range, part| {
            let (sequence, mut previous) = (sequences.get_token_range(range.sequence), UNLABELLED);
            part.extend(range.tokens.clone().map(|token| {
                let label = labels.get(token).map_or(UNKNOWN, |&label| label).min(UNLABELLED);
                label
                    | std::mem::replace(&mut previous, label) << LABEL_BITS
                    | select_flag(token == sequence.start, SEQUENCE_START)
                    | select_flag(token + 1 == sequence.end, SEQUENCE_END)
            }));
        });
        let weights_offset = sequences.weights.as_ref().map_or(NONE, |weights| {
            push_array(ranges, words, |range, part| {
                part.extend(range.tokens.clone().map(|_| weights[range.sequence].to_bits()));
            })
        });
        let allowed_offset = sequences.allowed.as_ref().map_or(NONE, |_| {
            push_array(ranges, words, |range, part| {
                for candidates in
                    range.tokens.clone().map(|token| sequences.get_candidate_labels(token))
                {
                    let start = part.len();
                    part.resize(
                        start + stride.div_ceil(32),
                        select_flag(candidates.is_empty(), !0),
                    );
                    candidates.iter().for_each(|&y| part[start + y as usize / 32] |= 1 << (y % 32));
                }
            })
        });
        let sides =
            list_sides(sequences).map(|rows| PackedRows::pack(rows, ranges, words)).collect();
        Self { token_info_offset, weights_offset, allowed_offset, sides }
    }

    pub fn add_params(&self, base: LatticeParams) -> LatticeParams {
        let Self { token_info_offset, weights_offset, allowed_offset, .. } = *self;
        LatticeParams { token_info_offset, weights_offset, allowed_offset, ..base }
    }
}
