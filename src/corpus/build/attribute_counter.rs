//! Per-thread attribute counts, and the merge that assigns the final attribute ids.

use std::sync::atomic::{AtomicU32, Ordering};

use rayon::prelude::*;

use crate::corpus::features::expand::AttributeResolver;
use crate::corpus::storage::dictionary::{Interner, StringArena};
use crate::corpus::{Dictionary, UNKNOWN};
use crate::support::limits::MAX_ATTRIBUTES;
use crate::support::memory::{self, prefetch};
use crate::support::parallel::{TASK_ITEMS, map_tasks, split_by_lengths};
use crate::{Error, Result};

pub(super) fn make_attribute_limit_error() -> Error {
    Error::data(format!("the corpus exceeds the limit of {MAX_ATTRIBUTES} attributes"))
}

/// The occurrence count and first position of an attribute.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Occurrences {
    count: u32,
    first_position: [u32; 2],
}

impl Occurrences {
    fn merge(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            first_position: self.first_position.min(other.first_position),
        }
    }

    /// Returns a key that sorts by descending count and then by first position, with `id` in its
    /// low 32 bits. Returns `None` if the count is below `min_count`.
    pub fn to_sort_key(self, id: u32, min_count: usize) -> Option<u128> {
        let parts = [!self.count, self.first_position[0], self.first_position[1], id];
        let key = parts.into_iter().fold(0, |key, part| key << 32 | u128::from(part));
        (self.count as usize >= min_count.max(1)).then_some(key)
    }
}

/// Interns attributes under thread-local ids, and records the count and first position of each.
#[derive(Default)]
pub(super) struct AttributeCounter {
    names: Interner,
    counts: Vec<u32>,
    /// `[block index, offset in the block's ids]` of each attribute's first occurrence.
    first_positions: Vec<[u32; 2]>,
}

impl AttributeResolver for [AttributeCounter; 2] {
    fn resolve<'a>(
        &mut self,
        kind: usize,
        keys: impl Iterator<Item = &'a [u8]>,
        ids: &mut Vec<u32>,
    ) {
        self[kind].names.intern_all(keys, ids);
    }
}

impl AttributeCounter {
    pub fn len(&self) -> usize {
        self.names.as_strings().len()
    }

    /// Returns the allocated size in bytes.
    pub fn get_resident_bytes(&self) -> usize {
        self.names.get_resident_bytes() + self.counts.capacity() * size_of::<Occurrences>()
    }

    pub fn get_name(&self, id: u32) -> &[u8] {
        self.names.as_strings().get(id)
    }

    pub fn get_entry(&self, id: u32) -> (&[u8], Occurrences) {
        let occurrences = Occurrences {
            count: self.counts[id as usize],
            first_position: self.first_positions[id as usize],
        };
        (self.get_name(id), occurrences)
    }

    pub fn add_occurrences(&mut self, name: &[u8], occurrences: Occurrences) {
        let id = self.names.intern(name);
        self.resize_counts();
        let Occurrences { count, first_position } = self.get_entry(id).1.merge(occurrences);
        (self.counts[id as usize], self.first_positions[id as usize]) = (count, first_position);
    }

    fn resize_counts(&mut self) {
        self.counts.resize(self.len(), 0);
        self.first_positions.resize(self.len(), [u32::MAX; 2]);
    }

    /// Counts the `ids` of one block. Calls must be in ascending order of `block_index`.
    pub fn count_block(&mut self, block_index: usize, ids: &[u32]) {
        const PREFETCH_DISTANCE: usize = 128;
        self.resize_counts();
        for (offset, &id) in ids.iter().enumerate() {
            prefetch(
                &self.counts,
                ids.get(offset + PREFETCH_DISTANCE).map_or(0, |&id| id as usize),
            );
            let count = &mut self.counts[id as usize];
            if *count == 0 {
                self.first_positions[id as usize] = [block_index as u32, offset as u32];
            }
            *count = count.saturating_add(1);
        }
    }
}

/// The attributes of several counters, numbered consecutively by global id.
struct ConcatenatedCounters {
    /// For each counter, its first global id, and then the total.
    first_ids: Vec<u32>,
    names: Vec<StringArena>,
    counts: Vec<Vec<u32>>,
    first_positions: Vec<Vec<[u32; 2]>>,
}

impl ConcatenatedCounters {
    /// Also returns `hash << 32 | global id` for each attribute, in ascending order if there are
    /// several counters. Equal names are then in one run of equal hashes.
    fn new(counters: Vec<AttributeCounter>) -> Result<(Self, Vec<u64>)> {
        let mut first_ids = vec![0u32];
        for counter in &counters {
            let end = first_ids[first_ids.len() - 1].checked_add(counter.len() as u32);
            first_ids.push(end.ok_or_else(make_attribute_limit_error)?);
        }
        let is_single = counters.len() == 1;
        let lengths = Vec::from_iter(counters.iter().map(AttributeCounter::len));
        let mut keys = memory::allocate_zeroed(lengths.iter().sum());
        let tasks = counters.into_iter().zip(split_by_lengths(&mut keys, lengths)).zip(&first_ids);
        let parts = map_tasks(tasks, |((counter, keys), &first_id)| {
            let AttributeCounter { names, counts, first_positions } = counter;
            let names = if is_single {
                // No name repeats, so the ids serve as hashes.
                keys.iter_mut().zip(0..).for_each(|(key, id)| *key = id << 32 | id);
                names.into_strings()
            } else {
                let (names, local_keys) = names.into_hashed_strings();
                keys.iter_mut()
                    .zip(local_keys)
                    .for_each(|(key, local)| *key = local + u64::from(first_id));
                names
            };
            (names, counts, first_positions)
        });
        keys.par_sort_unstable();
        let (names, counts, first_positions) = parts.into_iter().collect();
        Ok((Self { first_ids, names, counts, first_positions }, keys))
    }

    /// Returns the counter and the local id of `global_id`.
    fn locate(&self, global_id: u32) -> (usize, usize) {
        let counter = self.first_ids.partition_point(|&first_id| first_id <= global_id) - 1;
        (counter, (global_id - self.first_ids[counter]) as usize)
    }

    fn get_name(&self, global_id: u32) -> &[u8] {
        let (counter, id) = self.locate(global_id);
        self.names[counter].get(id as u32)
    }

    fn get_occurrences(&self, global_id: u32) -> Occurrences {
        let (counter, id) = self.locate(global_id);
        Occurrences {
            count: self.counts[counter][id],
            first_position: self.first_positions[counter][id],
        }
    }

    /// Merges the equal names among `keys`, which hold whole runs of equal hashes. Stores the lowest
    /// global id with each attribute's name in `representatives`, and returns the sort keys of those.
    fn merge_equal_names(
        &self,
        keys: &[u64],
        min_count: usize,
        representatives: &[AtomicU32],
    ) -> Vec<u128> {
        let (mut sort_keys, mut distinct) =
            (Vec::with_capacity(keys.len()), Vec::<(u32, Occurrences)>::new());
        for run in keys.chunk_by(|a, b| a >> 32 == b >> 32) {
            for id in run.iter().map(|&key| key as u32) {
                let occurrences = self.get_occurrences(id);
                let representative =
                    match distinct.iter_mut().find(|it| self.get_name(it.0) == self.get_name(id)) {
                        Some((representative, total)) => {
                            *total = total.merge(occurrences);
                            *representative
                        }
                        None => distinct.push_mut((id, occurrences)).0,
                    };
                representatives[id as usize].store(representative, Ordering::Relaxed);
            }
            sort_keys.extend(
                distinct.drain(..).filter_map(|(id, total)| total.to_sort_key(id, min_count)),
            );
        }
        sort_keys
    }
}

/// Splits `keys` into parts of about [`TASK_ITEMS`] that hold whole runs of equal hashes.
fn split_between_hashes(mut keys: &[u64]) -> impl Iterator<Item = &[u64]> {
    std::iter::from_fn(move || {
        let last_hash = keys.get(TASK_ITEMS).or(keys.last())? >> 32;
        keys.split_off(..keys.partition_point(|key| key >> 32 <= last_hash))
    })
}

/// Assigns final ids to the attributes that occur at least `min_count` times, by descending count
/// and then by first position. Neither depends on which thread read which block. `remap_ids`
/// receives, for each counter, the mapping from its local ids to final ids or [`UNKNOWN`].
pub(super) fn merge_counters(
    counters: Vec<AttributeCounter>,
    min_count: usize,
    remap_ids: impl FnOnce(&[&[u32]]) + Send,
) -> Result<Dictionary> {
    let (mut counters, keys) = ConcatenatedCounters::new(counters)?;
    let mut id_map = memory::allocate_zeroed::<u32>(keys.len());
    let representatives = &*AtomicU32::from_mut_slice(&mut id_map);
    let merge = |keys| counters.merge_equal_names(keys, min_count, representatives);
    let parts = map_tasks(split_between_hashes(&keys), merge);
    drop((
        keys,
        std::mem::take(&mut counters.counts),
        std::mem::take(&mut counters.first_positions),
    ));
    let lengths = Vec::from_iter(parts.iter().map(Vec::len));
    let mut sort_keys = memory::allocate_zeroed(lengths.iter().sum());
    if sort_keys.len() > MAX_ATTRIBUTES {
        return Err(make_attribute_limit_error());
    }
    map_tasks(split_by_lengths(&mut sort_keys, lengths).zip(parts), |(keys, part)| {
        keys.copy_from_slice(&part)
    });
    sort_keys.par_sort_unstable();
    let order: Vec<u32> =
        sort_keys.par_iter().with_min_len(TASK_ITEMS).map(|&key| key as u32).collect();
    drop(sort_keys);

    let (first_ids, order) = (counters.first_ids.clone(), &order);
    let build_dictionary = move || {
        let names = StringArena::gather(order, |id| counters.get_name(id));
        drop(counters);
        Dictionary::from_distinct(names)
    };
    let apply_final_ids = move || {
        // The elements are final ids plus 1, so that a dropped attribute wraps to `UNKNOWN`.
        const _: () = assert!(UNKNOWN == u32::MAX);
        let mut final_ids = memory::allocate_zeroed::<u32>(id_map.len());
        let shared_ids = &*AtomicU32::from_mut_slice(&mut final_ids);
        order.par_iter().with_min_len(TASK_ITEMS).enumerate().for_each(|(final_id, &id)| {
            shared_ids[id as usize].store(final_id as u32 + 1, Ordering::Relaxed);
        });
        id_map
            .par_iter_mut()
            .with_min_len(TASK_ITEMS)
            .for_each(|id| *id = final_ids[*id as usize].wrapping_sub(1));
        drop(final_ids);
        let id_maps = first_ids.windows(2).map(|ends| &id_map[ends[0] as usize..ends[1] as usize]);
        remap_ids(&Vec::from_iter(id_maps));
    };
    Ok(rayon::join(build_dictionary, apply_final_ids).0)
}
