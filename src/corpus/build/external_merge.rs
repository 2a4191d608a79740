//! External merge of attribute counters that exceeded the memory limit.
//!
//! A thread whose counter is full spills it to disk, sorted by name hash, and starts an empty one.
//! The merge reads one narrow hash range at a time from every counter, so only the names in that
//! range are in memory. The result is identical to that of the in-memory `merge_counters`.

use std::ops::Range;

use rayon::prelude::*;
use twox_hash::XxHash3_64;

use super::attribute_counter::{AttributeCounter, Occurrences, make_attribute_limit_error};
use crate::corpus::{Dictionary, UNKNOWN};
use crate::support::limits::MAX_ATTRIBUTES;
use crate::support::memory_limit::SpillBuffer;
use crate::{Array, MemoryLimit, Result};

/// Maximum size of the entries merged per hash range, so that their hash table fits in the cache.
const MAX_HASH_RANGE_BYTES: usize = 4 << 20;

/// Returns the low 32 bits of the hash of `name`. A counter's hash table is indexed by the high 32
/// bits: a narrow range of those would cluster in a few slots and take quadratic time.
fn compute_sort_hash(name: &[u8]) -> u32 {
    XxHash3_64::oneshot(name) as u32
}

/// The header that precedes each attribute name in the spill file.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct EntryHeader {
    sort_hash: u32,
    /// The attribute's local id in its counter.
    id: u32,
    name_length: u32,
    occurrences: Occurrences,
}

/// An iterator over the serialised headers and names of one counter.
#[derive(Clone)]
struct EntryReader<'a>(&'a [u8]);

impl<'a> EntryReader<'a> {
    /// Consumes and returns the next entry if its `sort_hash` is below `hash_limit`.
    fn read_entry_below(&mut self, hash_limit: u64) -> Option<(EntryHeader, &'a [u8])> {
        let (header_bytes, rest) = self.0.split_at_checked(size_of::<EntryHeader>())?;
        let header: EntryHeader = bytemuck::pod_read_unaligned(header_bytes);
        let (name, rest) = rest.split_at(header.name_length as usize);
        (u64::from(header.sort_hash) < hash_limit).then(|| {
            self.0 = rest;
            (header, name)
        })
    }
}

impl<'a> Iterator for EntryReader<'a> {
    type Item = (EntryHeader, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        self.read_entry_below(u64::MAX)
    }
}

/// The spilled counters of one attribute kind (node or edge), indexed by counter id.
pub(super) struct SpilledCounters {
    entries: SpillBuffer<u8>,
    /// The byte range of each counter in `entries`.
    counter_ranges: Vec<Range<usize>>,
}

/// A counter with its spill order.
pub(super) struct SortedCounter {
    counter: AttributeCounter,
    /// `sort_hash << 32 | id` for each attribute, in ascending order.
    order: Vec<u64>,
}

impl SortedCounter {
    pub fn new(counter: AttributeCounter) -> Self {
        let make_key =
            |id: u32| u64::from(compute_sort_hash(counter.get_entry(id).0)) << 32 | u64::from(id);
        let mut order = Vec::from_iter((0..counter.len() as u32).map(make_key));
        order.sort_unstable();
        Self { counter, order }
    }
}

impl SpilledCounters {
    pub fn new(memory_limit: &MemoryLimit) -> Self {
        Self { entries: memory_limit.create_spill_buffer(), counter_ranges: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.counter_ranges.is_empty()
    }

    pub fn store(&mut self, counter_id: usize, sorted: SortedCounter) -> Result<()> {
        let SortedCounter { counter, order } = sorted;
        let start = self.entries.len();
        for key in order {
            let (sort_hash, id) = ((key >> 32) as u32, key as u32);
            let (name, occurrences) = counter.get_entry(id);
            let header = EntryHeader { sort_hash, id, name_length: name.len() as u32, occurrences };
            self.entries.write(bytemuck::bytes_of(&header))?;
            self.entries.write(name)?;
        }
        self.counter_ranges.resize(self.counter_ranges.len().max(counter_id + 1), 0..0);
        self.counter_ranges[counter_id] = start..self.entries.len();
        Ok(())
    }

    /// Merges the spilled counters, with the same result and `remap_ids` callback as
    /// `merge_counters`.
    pub fn merge(
        self,
        min_count: usize,
        memory_limit: &MemoryLimit,
        remap_ids: impl FnOnce(&[&[u32]]),
    ) -> Result<Dictionary> {
        let entries = self.entries.finish()?;
        let counters = Vec::from_iter(
            self.counter_ranges.into_iter().map(|range| EntryReader(&entries[range])),
        );
        let dictionary =
            RetainedAttributes::from_counters(counters.clone(), min_count, memory_limit)?
                .into_dictionary(memory_limit)?;
        let (mut id_maps, mut ranges) = (memory_limit.create_spill_buffer(), Vec::new());
        for counter_group in counters.chunks(rayon::current_num_threads().min(8)) {
            let build_id_map = |counter: &EntryReader<'_>| {
                let mut ids = Vec::new();
                dictionary.find_all(counter.clone().map(|(_, name)| name), &mut ids);
                let mut id_map = vec![UNKNOWN; ids.len()];
                counter
                    .clone()
                    .zip(ids)
                    .for_each(|((header, _), id)| id_map[header.id as usize] = id);
                id_map
            };
            for id_map in counter_group.par_iter().map(build_id_map).collect::<Vec<_>>() {
                ranges.push(id_maps.len()..id_maps.len() + id_map.len());
                id_maps.write(&id_map)?;
            }
        }
        drop(entries);
        let id_maps = id_maps.finish()?;
        remap_ids(&Vec::from_iter(ranges.into_iter().map(|range| &id_maps[range])));
        Ok(dictionary)
    }
}

/// The names that occur at least `min_count` times, and the [`Occurrences::to_sort_key`] of each.
struct RetainedAttributes {
    bytes: Array<u8>,
    starts: Array<u64>,
    sort_keys: Array<u128>,
}

impl RetainedAttributes {
    fn from_counters(
        mut counters: Vec<EntryReader<'_>>,
        min_count: usize,
        memory_limit: &MemoryLimit,
    ) -> Result<Self> {
        let total_bytes: usize = counters.iter().map(|counter| counter.0.len()).sum();
        let range_count = (total_bytes
            / memory_limit.get_fraction_bytes(16).clamp(1 << 10, MAX_HASH_RANGE_BYTES)
            + 1) as u64;
        let (mut bytes, mut starts, mut sort_keys) = (
            memory_limit.create_spill_buffer(),
            memory_limit.create_spill_buffer(),
            memory_limit.create_spill_buffer(),
        );
        starts.write(&[0])?;
        for range_index in 1..=range_count {
            let (mut merged, hash_limit) =
                (AttributeCounter::default(), (range_index << 32) / range_count);
            for counter in &mut counters {
                while let Some((header, name)) = counter.read_entry_below(hash_limit) {
                    merged.add_occurrences(name, header.occurrences);
                }
            }
            for (name, occurrences) in (0..merged.len() as u32).map(|id| merged.get_entry(id)) {
                let Some(key) = occurrences.to_sort_key(sort_keys.len() as u32, min_count) else {
                    continue;
                };
                sort_keys.write(&[key])?;
                bytes.write(name)?;
                starts.write(&[bytes.len() as u64])?;
            }
            if sort_keys.len() > MAX_ATTRIBUTES {
                return Err(make_attribute_limit_error());
            }
        }
        Ok(Self {
            bytes: bytes.finish()?,
            starts: starts.finish()?,
            sort_keys: sort_keys.finish()?,
        })
    }

    fn into_dictionary(mut self, memory_limit: &MemoryLimit) -> Result<Dictionary> {
        self.sort_keys.make_mut_slice().par_sort_unstable();
        let (bytes, starts) = (&*self.bytes, &*self.starts);
        let get_name = |&key: &u128| {
            let id = key as u32 as usize;
            &bytes[starts[id] as usize..starts[id + 1] as usize]
        };
        Dictionary::from_distinct_with_memory_limit(
            self.sort_keys.iter().map(get_name),
            memory_limit,
        )
    }
}
