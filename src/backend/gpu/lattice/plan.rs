//! Splits a corpus into blocks that fit the device, and selects the shape of each.

use std::cmp::Reverse;
use std::ops::{Add, Range};

use rayon::prelude::*;

use super::corpus::{PackedCorpus, SequenceRange, Slice, get_posting_range, list_sides};
use super::index::FAN_IN;
use crate::backend::gpu::runtime::adapter::Shape;
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::params::{NONE, SEGMENT_STEPS};
use crate::backend::gpu::runtime::specialisation::Geometry;
use crate::backend::gpu::runtime::transfer::Words;
use crate::corpus::Sequences;

/// The maximum number of multiply-adds of one kernel on one block: a fraction of a second on a slow
/// GPU, and so below the watchdog timeout of desktop drivers.
pub const MAX_BLOCK_OPERATIONS: u64 = 1 << 35;
/// With a few dozen labels, the residuals of this many tokens stay in a large card's cache.
const BLOCK_TOKENS: usize = 1 << 18;
const MAX_SCRATCH_BYTES: u64 = 1 << 30;
/// The largest stride for [`Shape::Segments`].
const MAX_SEGMENT_STRIDE: usize = 64;
/// The jobs per lane group under [`Shape::Product`], unless more would still fill the device.
pub const MIN_PRODUCT_ROWS: usize = 4;

/// What some sequences require of the device.
#[derive(Debug, Clone, Copy, Default)]
pub struct ResourceUsage {
    pub token_count: usize,
    /// Of node attributes and of edge attributes.
    pub posting_counts: [usize; 2],
    /// An upper bound on the words that they pack into, with their index and their jobs.
    pub word_count: usize,
    /// The number of segments, in the sequences that have several.
    pub segment_count: usize,
    /// For a slice, its index plus 1. A slice does not share the lattice.
    pub slice_count: usize,
}

impl ResourceUsage {
    fn combine(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            token_count: combine(self.token_count, other.token_count),
            posting_counts: [0, 1]
                .map(|k| combine(self.posting_counts[k], other.posting_counts[k])),
            word_count: combine(self.word_count, other.word_count),
            segment_count: combine(self.segment_count, other.segment_count),
            slice_count: combine(self.slice_count, other.slice_count),
        }
    }

    pub fn max(self, other: Self) -> Self {
        self.combine(other, usize::max)
    }

    /// Whether buffers that were allocated for `capacity` can hold this.
    pub fn fits_in(self, capacity: Self) -> bool {
        self.token_count <= capacity.token_count
            && self.word_count <= capacity.word_count
            && self.segment_count <= capacity.segment_count
    }
}

impl Add for ResourceUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, usize::add)
    }
}

/// A range of a list, and the total usage of its elements.
pub type Run = (Range<usize>, ResourceUsage);

/// Splits a list into runs whose total usage satisfies `fits`, or that have one element.
pub fn split_into_runs(
    usages: impl IntoIterator<Item = ResourceUsage>,
    fits: impl Fn(ResourceUsage) -> bool,
) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for (index, usage) in usages.into_iter().enumerate() {
        match runs.last_mut() {
            Some((run, total)) if fits(*total + usage) => {
                (run.end, *total) = (index + 1, *total + usage)
            }
            _ => runs.push((index..index + 1, usage)),
        }
    }
    runs
}

/// One step of a pass over runs of sequences.
#[derive(Debug, Clone, Copy)]
pub struct ScheduledRun {
    pub run: usize,
    /// Whether the run is a slice that only passes its messages to the next, and has no results.
    pub is_forward_only: bool,
}

/// The order in which to visit `runs` of `ranges`. The slices of a sequence are first visited
/// forward, to propagate the messages to the last, and then backward.
pub fn schedule_runs(ranges: &[SequenceRange], runs: &[Run]) -> Vec<ScheduledRun> {
    let mut visits = Vec::new();
    let visit_fully = |run| ScheduledRun { run, is_forward_only: false };
    for (run, (indices, _)) in runs.iter().enumerate() {
        match ranges[indices.start].slice {
            None => visits.push(visit_fully(run)),
            Some(Slice { is_last: false, .. }) => {
                visits.push(ScheduledRun { run, is_forward_only: true })
            }
            Some(Slice { index, .. }) => visits.extend((run - index..=run).rev().map(visit_fully)),
        }
    }
    visits
}

/// Sequences that share the lattice, longest first, and the offsets that `plan.wgsl` reads.
#[derive(Debug, Clone)]
pub struct LatticeBatch {
    pub shape: Shape,
    pub token_count: usize,
    /// For each sequence, its length minus 1.
    pub step_counts: Vec<u32>,
    /// The jobs that are whole sequences.
    pub sequences_offset: u32,
    /// The jobs that are segments.
    pub segments_offset: u32,
    pub segment_count: usize,
    /// The number of leading segments, which belong to sequences that have several.
    pub joined_segment_count: usize,
    pub origins_offset: u32,
    /// Whether every token has one label.
    pub is_gold: bool,
    pub slice: Option<Slice>,
}

/// The lengths of the buffers whose size depends on the block, in the order of `Workspace`.
pub type LatticeLengths = [usize; 8];

/// The properties of a model, a corpus and a device that determine sizes and shapes.
#[derive(Debug, Clone, Copy)]
pub struct Planner<'a, 'd> {
    pub device: &'d Device,
    pub sequences: &'a Sequences,
    pub stride: usize,
}

impl Planner<'_, '_> {
    pub fn measure_usage(&self, range: &SequenceRange) -> ResourceUsage {
        let token_count = range.tokens.len();
        let segment_count = token_count.saturating_sub(1).div_ceil(SEGMENT_STEPS as usize);
        let token_words = 1 + PackedCorpus::count_token_words(self.sequences, self.stride);
        let mut usage = ResourceUsage {
            token_count,
            posting_counts: [0; 2],
            word_count: token_count * token_words + 10 + 4 * segment_count,
            segment_count: if segment_count > 1 { segment_count } else { 0 },
            slice_count: range.slice.map_or(0, |slice| slice.index + 1),
        };
        for (count, rows) in usage.posting_counts.iter_mut().zip(list_sides(self.sequences)) {
            *count = get_posting_range(rows, &range.tokens).len();
            // A posting is listed by token and by attribute, and can be a task of its own.
            usage.word_count += *count * if rows.values.is_some() { 7 } else { 5 };
        }
        usage
    }

    pub fn has_edges(&self) -> bool {
        self.sequences.edges.is_some()
    }

    pub fn compute_lattice_lengths(&self, usage: ResourceUsage) -> LatticeLengths {
        let stride = self.stride;
        let arc_count = if self.has_edges() { stride * stride } else { 0 };
        // Each level of an attribute's tree has at most 2 / FAN_IN as many sums as the one below.
        let count_rows =
            |side: usize| usage.token_count + 2 * usage.posting_counts[side] / (FAN_IN - 2);
        let segment_words = stride * if stride <= MAX_SEGMENT_STRIDE { stride + 6 } else { 1 };
        let node_words = usage.token_count * stride;
        [
            node_words,
            node_words,
            node_words,
            count_rows(0) * stride,
            usage.token_count * arc_count,
            count_rows(1) * arc_count,
            usage.segment_count * segment_words,
            4 * usage.token_count,
        ]
    }

    pub fn get_scratch_limit(&self) -> u64 {
        (self.device.get_memory_capacity() / 8).min(MAX_SCRATCH_BYTES)
    }

    /// Whether `usage` is within the limits on memory, and on the work of summing its attributes.
    fn is_within_limits(&self, usage: ResourceUsage) -> bool {
        let (lengths, stride) = (self.compute_lattice_lengths(usage), self.stride as u64);
        let [nodes, edges] = usage.posting_counts.map(|count| count as u64);
        stride * (nodes + stride * edges) <= MAX_BLOCK_OPERATIONS
            && 4 * (lengths.iter().sum::<usize>() + usage.word_count) as u64
                <= self.get_scratch_limit()
            && lengths.iter().chain([&usage.word_count]).all(|&it| it <= self.device.binding_words)
    }

    /// Appends `whole` or, if it is too large, slices of it that are as long as possible.
    fn push_slices(&self, whole: SequenceRange, ranges: &mut Vec<SequenceRange>) {
        let fits =
            |tokens| self.is_within_limits(self.measure_usage(&SequenceRange { tokens, ..whole }));
        let Range { mut start, end } = whole.tokens;
        if end - start <= 2 || fits(start..end) {
            return ranges.push(whole);
        }
        for index in 0.. {
            let mut slice_end = start + 2;
            for increment in (0..=(end - start).ilog2()).rev().map(|bit| 1 << bit) {
                if slice_end + increment <= end && fits(start..slice_end + increment) {
                    slice_end += increment;
                }
            }
            let slice = Some(Slice { index, is_last: slice_end == end });
            ranges.push(SequenceRange { tokens: start..slice_end, slice, ..whole });
            if slice_end == end {
                break;
            }
            start = slice_end - 1;
        }
    }

    /// The ranges of those of `sequences` that have tokens, longest first, so that the jobs of a
    /// workgroup have similar lengths.
    pub fn list_ranges(&self, sequences: impl Iterator<Item = usize>) -> Vec<SequenceRange> {
        let keys = sequences.map(|n| (Reverse(self.sequences.get_token_range(n).len()), n));
        let mut keys = Vec::from_iter(keys.filter(|key| key.0.0 > 0));
        keys.par_sort_unstable();
        let list_task = |keys: &[(_, usize)]| {
            let mut ranges = Vec::with_capacity(keys.len());
            for &(_, n) in keys {
                self.push_slices(SequenceRange::from_sequence(self.sequences, n), &mut ranges);
            }
            ranges
        };
        keys.par_chunks(4096).flat_map_iter(list_task).collect()
    }

    /// Splits `ranges` into blocks. The result depends on the data, the adapter and the memory
    /// limit, and never on the memory that is free.
    pub fn split_into_blocks(&self, ranges: &[SequenceRange]) -> Vec<Run> {
        // The longest sequence sets a block's run time. To keep the device occupied, a block of
        // long sequences holds more tokens.
        let longest = ranges.first().map_or(0, |range| range.tokens.len());
        let max_tokens = self.device.limits.block_tokens.unwrap_or(BLOCK_TOKENS.max(512 * longest));
        let max_tokens =
            max_tokens.min((MAX_BLOCK_OPERATIONS / self.stride.pow(2) as u64) as usize);
        let usages: Vec<_> =
            ranges.par_iter().with_min_len(4096).map(|it| self.measure_usage(it)).collect();
        split_into_runs(usages, |usage| {
            usage.slice_count == 0
                && usage.token_count <= max_tokens
                && self.is_within_limits(usage)
        })
    }

    fn select_shape(&self, step_counts: &[u32]) -> Shape {
        let (stride, segment_steps) = (self.stride, SEGMENT_STEPS as usize);
        let longest = step_counts.first().map_or(0, |&count| count as usize);
        let long_counts =
            step_counts.iter().map(|&it| it as usize).take_while(|&it| it > segment_steps);
        // Segments take S times the arithmetic, which costs no time only while the device is idle.
        let full_workgroup_count = self.device.adapter.estimate_full_workgroup_count();
        let lane_count = 64 * full_workgroup_count;
        let is_idle = long_counts.sum::<usize>() * stride * stride <= lane_count * longest;
        let workgroup_jobs = MIN_PRODUCT_ROWS * Geometry::for_recursion(stride).group_count;
        let fills_device = 2 * step_counts.len() >= full_workgroup_count * workgroup_jobs / 4;
        let shape = self.device.limits.shape.unwrap_or(if longest > 4 * segment_steps && is_idle {
            Shape::Segments
        } else if stride > 32 && fills_device {
            Shape::Product
        } else {
            Shape::Sequences
        });
        let is_supported = match shape {
            Shape::Sequences => true,
            Shape::Product => !self.has_edges(),
            Shape::Segments => stride <= MAX_SEGMENT_STRIDE,
        };
        if is_supported { shape } else { Shape::Sequences }
    }

    /// Appends the jobs for `ranges` to `words`. `origins` gives the index of each range's first
    /// token in the packed corpus. Without it, that corpus holds exactly these ranges, in order.
    pub fn pack_batch(
        &self,
        ranges: &[SequenceRange],
        origins: Option<&mut dyn Iterator<Item = usize>>,
        words: &mut Words,
    ) -> LatticeBatch {
        let step_counts = Vec::from_iter(ranges.iter().map(|range| range.tokens.len() as u32 - 1));
        let (mut sequences, mut segments, mut token_count) = (Vec::new(), Vec::new(), 0);
        for &step_count in &step_counts {
            sequences.push([token_count, step_count, 0, 0]);
            let count = step_count.div_ceil(SEGMENT_STEPS).max(1);
            segments.extend((0..count).map(|k| {
                let start = k * SEGMENT_STEPS;
                [token_count + start, (step_count - start).min(SEGMENT_STEPS), k, count - 1 - k]
            }));
            token_count += step_count + 1;
        }
        let origins_offset = origins.map_or(NONE, |origins| {
            let mut tokens = Vec::with_capacity(token_count as usize);
            for (&step_count, first) in step_counts.iter().zip(origins) {
                tokens.extend(first as u32..first as u32 + step_count + 1);
            }
            words.push(tokens)
        });
        // A slice is judged by its whole sequence, since all must take the same code path.
        let is_gold =
            ranges.iter().all(|range| self.sequences.get_gold_labels(range.sequence).is_some());
        LatticeBatch {
            shape: self.select_shape(&step_counts),
            token_count: token_count as usize,
            segment_count: segments.len(),
            joined_segment_count: segments.partition_point(|job| job[2] + job[3] > 0),
            sequences_offset: words.push(sequences.into_flattened()),
            segments_offset: words.push(segments.into_flattened()),
            origins_offset,
            is_gold,
            slice: ranges.first().and_then(|range| range.slice),
            step_counts,
        }
    }
}
