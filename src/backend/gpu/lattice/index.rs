//! The inverted index of a block: the tokens of each attribute, as tasks for `gather.wgsl`.
//!
//! The postings are sorted by attribute in two steps, both parallel. A counting sort distributes
//! them into buckets: one for each of the first attributes, which are usually the most frequent,
//! and one for each run of 2^shift later attributes. Those later buckets are then sorted in cache.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use rayon::prelude::*;

use super::corpus::{PostingOffsets, SequenceRange, get_posting_range};
use super::layout::Window;
use crate::backend::gpu::runtime::params::{LatticeParams, NONE};
use crate::backend::gpu::runtime::transfer::Words;
use crate::corpus::Rows;
use crate::support::memory;

/// The maximum number of terms in one sum. A more frequent attribute is summed as a tree.
pub const FAN_IN: usize = 64;
/// The maximum number of buckets of each kind. Their write positions must stay in the cache.
const MAX_BUCKETS: usize = 1 << 12;
/// The number of tokens that a thread distributes at a time.
const TASK_TOKENS: usize = 1 << 15;

/// An attribute or the residual row of a partial sum, and the range of its postings.
type Task = [u32; 3];

/// Maps attributes to buckets. A posting's key is its token, below the low bits of its attribute.
#[derive(Debug, Clone, Copy)]
struct Buckets {
    /// The number of attributes that have their own bucket.
    single_count: u32,
    shift: u32,
    token_bits: u32,
    count: usize,
}

impl Buckets {
    fn new(row_count: usize, token_count: usize, posting_count: usize) -> Self {
        let target_count = (posting_count / 16).clamp(1, MAX_BUCKETS);
        let single_count = row_count.min(target_count);
        let token_bits = token_count.next_power_of_two().ilog2();
        let run_length = (row_count - single_count).div_ceil(target_count).next_power_of_two();
        let shift = run_length.ilog2().min(32 - token_bits);
        let count = single_count + (row_count - single_count).div_ceil(1 << shift);
        Self { single_count: single_count as u32, shift, token_bits, count }
    }

    fn get_bucket(self, id: u32) -> usize {
        (id.min(self.single_count) + (id.saturating_sub(self.single_count) >> self.shift)) as usize
    }

    fn make_key(self, id: u32, token: u32) -> u32 {
        (id.saturating_sub(self.single_count) & ((1 << self.shift) - 1)) << self.token_bits | token
    }

    /// Sorts the postings of `bucket`, which start at `start`, and turns their keys into tokens.
    /// Returns a task for each attribute.
    fn sort_bucket(
        self,
        bucket: u32,
        mut start: u32,
        keys: &mut [u32],
        values: &mut [u32],
    ) -> Vec<Task> {
        if bucket < self.single_count {
            return Vec::from_iter(
                (!keys.is_empty()).then(|| [bucket, start, start + keys.len() as u32]),
            );
        }
        if values.is_empty() {
            keys.sort_unstable();
        } else {
            let mut postings = Vec::from_iter(keys.iter().copied().zip(values.iter().copied()));
            postings.sort_unstable();
            for ((key, value), posting) in keys.iter_mut().zip(values).zip(postings) {
                (*key, *value) = posting;
            }
        }
        let first_id = self.single_count + ((bucket - self.single_count) << self.shift);
        let make_task = |run: &mut [u32]| {
            let task = [first_id + (run[0] >> self.token_bits), start, start + run.len() as u32];
            run.iter_mut().for_each(|key| *key &= (1 << self.token_bits) - 1);
            start = task[2];
            task
        };
        keys.chunk_by_mut(|a, b| (a ^ b) >> self.token_bits == 0).map(make_task).collect()
    }
}

/// Postings in the order of their attributes.
struct SortedPostings {
    tokens: Vec<u32>,
    /// Empty if the attributes have no values.
    values: Vec<u32>,
    /// One for each attribute that occurs, in ascending order.
    tasks: Vec<Task>,
}

/// Splits `ranges` into runs of about [`TASK_TOKENS`], each with the index of its first token.
fn split_into_tasks(ranges: &[SequenceRange]) -> Vec<(u32, &[SequenceRange])> {
    let (mut tasks, mut start, mut first_token, mut end_token) = (Vec::new(), 0, 0, 0);
    for (index, range) in ranges.iter().enumerate() {
        end_token += range.tokens.len();
        if end_token - first_token >= TASK_TOKENS || index + 1 == ranges.len() {
            tasks.push((first_token as u32, &ranges[start..=index]));
            (start, first_token) = (index + 1, end_token);
        }
    }
    tasks
}

fn sort_postings(rows: &Rows, row_count: usize, ranges: &[SequenceRange]) -> SortedPostings {
    let get_postings = |range: &SequenceRange| get_posting_range(rows, &range.tokens);
    let posting_count = ranges.iter().map(|range| get_postings(range).len()).sum();
    let token_count = ranges.iter().map(|range| range.tokens.len()).sum();
    let buckets = Buckets::new(row_count, token_count, posting_count);
    let (ids, all_values): (&[u32], _) = (&rows.ids, rows.values.as_deref());

    let tasks = split_into_tasks(ranges);
    let count_postings = |(_, task): &(u32, &[SequenceRange])| {
        let mut counts = vec![0u32; buckets.count];
        for range in *task {
            ids[get_postings(range)].iter().for_each(|&id| counts[buckets.get_bucket(id)] += 1);
        }
        counts
    };
    let mut cursors: Vec<_> = tasks.par_iter().map(count_postings).collect();
    let mut bucket_starts = Vec::with_capacity(buckets.count + 1);
    let mut end = 0;
    for bucket in 0..buckets.count {
        bucket_starts.push(end);
        for cursors in &mut cursors {
            end += std::mem::replace(&mut cursors[bucket], end);
        }
    }
    bucket_starts.push(end);

    let mut tokens = memory::allocate_zeroed(posting_count);
    let mut values = memory::allocate_zeroed(all_values.map_or(0, |_| posting_count));
    // The threads write disjoint elements; the atomics only let them share the slices.
    let [keys, shared_values] =
        [&mut tokens, &mut values].map(|it| &*AtomicU32::from_mut_slice(it));
    tasks.par_iter().zip(cursors).for_each(|(&(first_token, task), mut cursors)| {
        let corpus_tokens = task.iter().flat_map(|range| range.tokens.clone());
        for (token, postings) in
            (first_token..).zip(corpus_tokens.map(|token| rows.get_id_range(token)))
        {
            for (&id, posting) in ids[postings.clone()].iter().zip(postings) {
                let cursor = &mut cursors[buckets.get_bucket(id)];
                keys[*cursor as usize].store(buckets.make_key(id, token), Ordering::Relaxed);
                if let Some(values) = all_values {
                    shared_values[*cursor as usize]
                        .store(values[posting].to_bits(), Ordering::Relaxed);
                }
                *cursor += 1;
            }
        }
    });

    let (mut remaining_keys, mut remaining_values) = (&mut tokens[..], &mut values[..]);
    let split_bucket = |(bucket, ends): (u32, &[u32])| {
        let length = ..(ends[1] - ends[0]) as usize;
        let keys = remaining_keys.split_off_mut(length).unwrap_or_default();
        (bucket, ends[0], keys, remaining_values.split_off_mut(length).unwrap_or_default())
    };
    let tasks = Vec::from_iter((0..).zip(bucket_starts.windows(2)).map(split_bucket))
        .into_par_iter()
        .with_min_len(16)
        .flat_map_iter(|(bucket, start, keys, values)| {
            buckets.sort_bucket(bucket, start, keys, values)
        })
        .collect();
    SortedPostings { tokens, values, tasks }
}

/// The offsets of an inverted index, and the ranges of its tasks.
#[derive(Debug, Clone)]
pub struct InvertedIndex {
    tasks_offset: u32,
    postings: PostingOffsets,
    /// The tasks that compute partial sums, for each level of the trees.
    pub levels: Vec<Range<usize>>,
    /// For each window, the tasks that write its weights.
    pub windows: Vec<Range<usize>>,
}

impl InvertedIndex {
    /// Appends the index of the attributes `rows`, which are below `row_count`, over `ranges`.
    pub fn pack(
        rows: &Rows,
        row_count: usize,
        ranges: &[SequenceRange],
        windows: &[Window],
        words: &mut Words,
    ) -> Self {
        let SortedPostings { tokens, values, mut tasks } = sort_postings(rows, row_count, ranges);
        let token_count: usize = ranges.iter().map(|range| range.tokens.len()).sum();

        // A partial sum is stored as a residual row after the last token, and gets a posting.
        let (mut partial_tasks, mut levels) = (Vec::<Task>::new(), Vec::new());
        let is_long = |task: &&mut Task| (task[2] - task[1]) as usize > FAN_IN;
        let mut long_tasks = Vec::from_iter(tasks.iter_mut().filter(is_long));
        while !long_tasks.is_empty() {
            let level_start = partial_tasks.len();
            for task in &mut long_tasks {
                let [row, start, end] = **task;
                let first_posting = (tokens.len() + partial_tasks.len()) as u32;
                for start in (start..end).step_by(FAN_IN) {
                    let partial_row = (token_count + partial_tasks.len()) as u32;
                    partial_tasks.push([partial_row, start, end.min(start + FAN_IN as u32)]);
                }
                **task = [row, first_posting, (tokens.len() + partial_tasks.len()) as u32];
            }
            levels.push(level_start..partial_tasks.len());
            long_tasks.retain(is_long);
        }
        let partial_rows = Vec::from_iter(partial_tasks.iter().map(|task| task[0]));
        let partial_count = partial_rows.len();

        let find_task =
            |row: usize| partial_count + tasks.partition_point(|it| (it[0] as usize) < row);
        let windows =
            windows.iter().map(|it| find_task(it.rows.start)..find_task(it.rows.end)).collect();
        let tasks_offset = words.push_all([partial_tasks, tasks].map(Vec::into_flattened));
        let ids = words.push_all([tokens, partial_rows]);
        let values = match rows.values {
            Some(_) => words.push_all([values, vec![1f32.to_bits(); partial_count]]),
            None => NONE,
        };
        Self { tasks_offset, postings: PostingOffsets { ids, values }, levels, windows }
    }

    pub fn add_params(&self, base: LatticeParams) -> LatticeParams {
        self.postings.add_params(LatticeParams { tasks_offset: self.tasks_offset, ..base })
    }
}
