//! Maps between byte strings and ids, using three flat arrays.
//!
//! String `id` is `bytes[starts[id]..starts[id + 1]]`. The hash table uses open addressing with
//! linear probing. A slot is 0 if empty, and otherwise `tag << 32 | id + 1`, where `tag` is the
//! high 32 bits of the string's XXH3 hash. Probing starts at `tag * slot_count >> 32`, so the table
//! can have any size and can grow without rehashing the strings.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use twox_hash::XxHash3_64;

use super::short_string;
use crate::corpus::UNKNOWN;
use crate::support::container::{Container, Writer};
use crate::support::memory::{self, prefetch};
use crate::support::parallel::{TASK_ITEMS, map_tasks, split_into_tasks, split_with_offsets};
use crate::{Array, MemoryLimit};

/// The number of lookups whose cache misses are overlapped by prefetching.
const PREFETCH_BATCH_SIZE: usize = 32;

/// An immutable set of byte strings with ids from 0. Clones share the storage.
#[derive(Clone, PartialEq)]
pub struct Dictionary(Arc<DictionaryArrays>);

#[derive(PartialEq)]
struct DictionaryArrays {
    bytes: Array<u8>,
    starts: Array<u64>,
    table: Array<u64>,
}

impl Dictionary {
    /// Returns the number of strings.
    pub fn len(&self) -> usize {
        self.0.starts.len() - 1
    }

    /// Returns whether the dictionary has no strings.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the string with `id`, which must be below [`Self::len`].
    #[inline]
    pub fn get(&self, id: u32) -> &[u8] {
        get_string(&self.0.bytes, &self.0.starts, id)
    }

    /// Returns the id of `key`.
    #[inline]
    pub fn find(&self, key: &[u8]) -> Option<u32> {
        probe_table(&self.0.table, compute_tag(key), |id| self.get(id) == key).ok()
    }

    /// Iterates over the strings in id order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len() as u32).map(|id| self.get(id))
    }

    /// Appends the id of each key, or [`UNKNOWN`], to `ids`.
    pub(crate) fn find_all<'a>(&self, keys: impl Iterator<Item = &'a [u8]>, ids: &mut Vec<u32>) {
        let (bytes, starts, table) = (&*self.0.bytes, &*self.0.starts, &*self.0.table);
        let mut keys = keys.fuse();
        let mut key_batch = [(&[][..], 0); PREFETCH_BATCH_SIZE];
        // A lookup reads a slot, an offset and a string. Each pass prefetches the next pass's data.
        while let key_batch @ [_, ..] = prefetch_next_keys(&mut keys, table, &mut key_batch) {
            let batch_start = ids.len();
            ids.extend(key_batch.iter().map(|&(_, tag)| {
                let candidate = probe_table(table, tag, |_| true);
                candidate.inspect(|&id| prefetch(starts, id as usize)).unwrap_or(UNKNOWN)
            }));
            for start in ids[batch_start..].iter().filter_map(|&id| starts.get(id as usize)) {
                prefetch(bytes, *start as usize);
            }
            for (id, &(key, _)) in ids[batch_start..].iter_mut().zip(key_batch) {
                if *id != UNKNOWN && get_string(bytes, starts, *id) != key {
                    *id = self.find(key).unwrap_or(UNKNOWN);
                }
            }
        }
    }

    pub(crate) fn write(&self, file: &mut Writer<'_>, name: &str) -> io::Result<()> {
        file.write_array(&format!("{name}.bytes"), &self.0.bytes)?;
        file.write_array(&format!("{name}.starts"), &self.0.starts)?;
        file.write_array(&format!("{name}.table"), &self.0.table)
    }

    /// Maps a stored dictionary, after validating that every lookup stays in bounds and terminates.
    pub(crate) fn read(file: &Container, name: &str) -> crate::Result<Self> {
        let bytes = file.get_array(&format!("{name}.bytes"))?;
        let starts = file.get_array::<u64>(&format!("{name}.starts"))?;
        let table = file.get_array::<u64>(&format!("{name}.table"))?;
        let string_count = starts.len().saturating_sub(1) as u32;
        let is_slot_valid =
            |slot: u64| (slot == 0) | ((slot as u32).wrapping_sub(1) < string_count);
        let is_valid = starts.first() == Some(&0)
            && starts.last() == Some(&(bytes.len() as u64))
            && starts.is_sorted()
            && u32::try_from(starts.len().max(table.len())).is_ok()
            && table.contains(&0)
            && table.iter().fold(true, |is_valid, &slot| is_valid & is_slot_valid(slot));
        if !is_valid {
            return Err(file.make_corruption_error(format!(
                "the dictionary of {name} has an offset or id out of range"
            )));
        }
        Ok(Self(Arc::new(DictionaryArrays { bytes, starts, table })))
    }

    /// Builds the dictionary of `names`; `None` if they contain a duplicate.
    pub(crate) fn try_from_names(names: &[&[u8]]) -> Option<Self> {
        let table = memory::allocate_filled(0, 2 * names.len() + 1);
        let (mut interner, mut lookahead) = (
            Interner { strings: StringArena::default(), table },
            names.iter().skip(PREFETCH_BATCH_SIZE),
        );
        let keys = names.iter().copied().inspect(|_| {
            lookahead.next().into_iter().for_each(|name| prefetch(name, 0));
        });
        interner.intern_all(keys, &mut Vec::with_capacity(names.len()));
        let Interner { strings, table } = interner;
        (strings.len() == names.len()).then(|| Self::from_parts(strings, table))
    }

    /// Builds the dictionary of `strings`, which must be distinct.
    pub(crate) fn from_distinct(strings: StringArena) -> Self {
        let mut table = memory::allocate_zeroed(2 * strings.len() + 1);
        fill_table(&strings.bytes, &strings.starts, &mut table);
        Self::from_parts(strings, table)
    }

    fn from_parts(mut strings: StringArena, table: Vec<u64>) -> Self {
        strings.bytes.shrink_to_fit();
        strings.starts.shrink_to_fit();
        let StringArena { bytes, starts } = strings;
        Self(Arc::new(DictionaryArrays {
            bytes: bytes.into(),
            starts: starts.into(),
            table: table.into(),
        }))
    }

    /// Like [`Self::from_distinct`], but spills to disk if `memory_limit` requires it.
    pub(crate) fn from_distinct_with_memory_limit<'a>(
        strings: impl Iterator<Item = &'a [u8]>,
        memory_limit: &MemoryLimit,
    ) -> crate::Result<Self> {
        let (mut bytes, mut starts, mut table) = (
            memory_limit.create_spill_buffer(),
            memory_limit.create_spill_buffer(),
            memory_limit.create_spill_buffer(),
        );
        starts.write(&[0])?;
        for string in strings {
            bytes.write(string)?;
            starts.write(&[bytes.len() as u64])?;
        }
        table.pad_to_len(2 * starts.len() - 1, 0)?;
        let (bytes, starts, mut table) = (bytes.finish()?, starts.finish()?, table.finish()?);
        fill_table(&bytes, &starts, table.make_mut_slice());
        Ok(Self(Arc::new(DictionaryArrays { bytes, starts, table })))
    }

    /// Returns the concatenated strings and their start offsets.
    pub(crate) fn as_arrays(&self) -> (&[u8], &[u64]) {
        (&self.0.bytes, &self.0.starts)
    }

    /// Returns the size of the heap-allocated arrays in bytes.
    pub(crate) fn get_resident_bytes(&self) -> usize {
        self.0.bytes.get_resident_bytes()
            + self.0.starts.get_resident_bytes()
            + self.0.table.get_resident_bytes()
    }

    /// Returns a dictionary of the strings with the distinct `ids`, renumbered in that order.
    pub(crate) fn select(&self, ids: &[u32]) -> Self {
        if ids.iter().copied().eq(0..self.len() as u32) {
            return self.clone();
        }
        let (bytes, starts) = self.as_arrays();
        Self::from_distinct(StringArena::gather(ids, |id| get_string(bytes, starts, id)))
    }
}

impl Default for Dictionary {
    fn default() -> Self {
        Self::from_distinct(StringArena::default())
    }
}

/// Assigns ids in order of first occurrence.
impl<S: AsRef<[u8]>> FromIterator<S> for Dictionary {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut interner = Interner::default();
        for string in strings {
            interner.intern(string.as_ref());
        }
        Self::from_distinct(interner.into_strings())
    }
}

impl fmt::Debug for Dictionary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(String::from_utf8_lossy)).finish()
    }
}

/// An append-only list of byte strings in one buffer.
pub(crate) struct StringArena {
    bytes: Vec<u8>,
    starts: Vec<u64>,
}

impl Default for StringArena {
    fn default() -> Self {
        Self { bytes: Vec::new(), starts: vec![0] }
    }
}

impl StringArena {
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn get_size_bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn get(&self, id: u32) -> &[u8] {
        get_string(&self.bytes, &self.starts, id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.starts.windows(2).map(|bounds| &self.bytes[bounds[0] as usize..bounds[1] as usize])
    }

    /// Returns the concatenated strings, then the current string, and their start offsets.
    pub fn as_arrays(&self) -> (&[u8], &[u64]) {
        (&self.bytes, &self.starts)
    }

    /// Appends `part` to the current string, which [`Self::end_string`] completes.
    #[inline]
    pub fn append_part(&mut self, part: &[u8]) {
        self.bytes.extend_from_slice(part);
    }

    /// Like [`Self::append_part`], with string `id` of `other` as the part.
    #[inline]
    pub fn append_part_from(&mut self, other: &Self, id: u32) {
        let range = other.starts[id as usize] as usize..other.starts[id as usize + 1] as usize;
        short_string::append_range(&other.bytes, range, &mut self.bytes);
    }

    /// Appends a complete string.
    #[inline]
    pub fn push(&mut self, string: &[u8]) {
        memory::reserve(&mut self.bytes, string.len());
        memory::reserve(&mut self.starts, 1);
        self.append_part(string);
        self.end_string();
    }

    #[inline]
    pub fn end_string(&mut self) {
        self.starts.push(self.bytes.len() as u64);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.starts.truncate(1);
    }

    /// Copies the string that `get_source` returns for each of `ids`, in that order, in parallel.
    pub fn gather<'a>(ids: &[u32], get_source: impl Fn(u32) -> &'a [u8] + Sync) -> Self {
        let count_bytes = |ids: &[u32]| ids.iter().map(|&id| get_source(id).len()).sum::<usize>();
        let byte_counts = map_tasks(ids.chunks(TASK_ITEMS), count_bytes);
        let mut bytes = memory::allocate_zeroed(byte_counts.iter().sum());
        let mut starts = memory::allocate_zeroed(ids.len() + 1);
        let outputs =
            split_with_offsets(&mut bytes, byte_counts).zip(starts[1..].chunks_mut(TASK_ITEMS));
        map_tasks(ids.chunks(TASK_ITEMS).zip(outputs), |(ids, ((offset, bytes), ends))| {
            let mut position = 0;
            for (string, end) in ids.iter().map(|&id| get_source(id)).zip(ends) {
                bytes[position..][..string.len()].copy_from_slice(string);
                position += string.len();
                *end = (offset + position) as u64;
            }
        });
        Self { bytes, starts }
    }
}

/// A mutable dictionary that assigns ids in order of insertion.
pub(crate) struct Interner {
    strings: StringArena,
    table: Vec<u64>,
}

impl Default for Interner {
    fn default() -> Self {
        Self { strings: StringArena::default(), table: vec![0; 16] }
    }
}

impl Interner {
    pub fn as_strings(&self) -> &StringArena {
        &self.strings
    }

    /// Returns the allocated size in bytes.
    pub fn get_resident_bytes(&self) -> usize {
        let StringArena { bytes, starts } = &self.strings;
        bytes.capacity() + size_of::<u64>() * (starts.capacity() + self.table.capacity())
    }

    pub fn into_strings(self) -> StringArena {
        self.strings
    }

    /// Returns the strings, and `hash << 32 | id` for each of them, nearly sorted by hash.
    pub fn into_hashed_strings(self) -> (StringArena, Vec<u64>) {
        let Self { strings, mut table } = self;
        let mut kept_count = 0;
        for index in 0..table.len() {
            let slot = table[index];
            table[kept_count] = slot.wrapping_sub(1);
            kept_count += usize::from(slot != 0);
        }
        table.truncate(kept_count);
        table.shrink_to_fit();
        (strings, table)
    }

    /// Returns the id of `key`, assigning the next id if it is new.
    #[inline]
    pub fn intern(&mut self, key: &[u8]) -> u32 {
        self.intern_tagged(key, compute_tag(key))
    }

    /// Appends the id of each key to `ids`.
    pub fn intern_all<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>, ids: &mut Vec<u32>) {
        let (mut keys, mut key_batch) = (keys.fuse(), [(&[][..], 0); PREFETCH_BATCH_SIZE]);
        while let key_batch @ [_, ..] = prefetch_next_keys(&mut keys, &self.table, &mut key_batch) {
            ids.extend(key_batch.iter().map(|&(key, tag)| self.intern_tagged(key, tag)));
        }
    }

    #[inline]
    fn intern_tagged(&mut self, key: &[u8], tag: u32) -> u32 {
        probe_table(&self.table, tag, |id| self.strings.get(id) == key)
            .unwrap_or_else(|empty_slot| self.insert(key, tag, empty_slot))
    }

    fn insert(&mut self, key: &[u8], tag: u32, empty_slot: usize) -> u32 {
        let id = self.strings.len() as u32;
        self.strings.push(key);
        self.table[empty_slot] = pack_slot(tag, id);
        if 4 * self.strings.len() > 3 * self.table.len() {
            let new_table = memory::allocate_filled(0, 2 * self.table.len());
            let old_table = std::mem::replace(&mut self.table, new_table);
            old_table
                .into_iter()
                .filter(|&slot| slot != 0)
                .for_each(|slot| insert_slot(&mut self.table, slot));
        }
        id
    }
}

#[inline]
fn get_string<'a>(bytes: &'a [u8], starts: &[u64], id: u32) -> &'a [u8] {
    &bytes[starts[id as usize] as usize..starts[id as usize + 1] as usize]
}

/// Inserts distinct strings into the empty `table`, in parallel.
///
/// A string displaces one with a higher id, which continues probing. The table is then the one that
/// inserting in id order gives, whatever the order of the threads (Shun and Blelloch, 2014).
fn fill_table(bytes: &[u8], starts: &[u64], table: &mut [u64]) {
    let table = &*AtomicU64::from_mut_slice(table);
    map_tasks(split_into_tasks(starts.len() - 1), |ids| {
        for first_id in ids.clone().step_by(PREFETCH_BATCH_SIZE) {
            let mut entries = [0; PREFETCH_BATCH_SIZE];
            let entries = &mut entries[..PREFETCH_BATCH_SIZE.min(ids.end - first_id)];
            for (id, entry) in (first_id as u32..).zip(&mut *entries) {
                let tag = compute_tag(get_string(bytes, starts, id));
                prefetch(table, get_initial_slot(table, tag));
                *entry = pack_slot(tag, id);
            }
            for mut entry in entries.iter().copied() {
                let mut index = get_initial_slot(table, (entry >> 32) as u32);
                while entry != 0 {
                    // An empty slot has the id field 0, which wraps to the lowest priority.
                    let displace = |slot: u64| {
                        ((slot as u32).wrapping_sub(1) >= entry as u32).then_some(entry)
                    };
                    entry = table[index]
                        .try_update(Ordering::Relaxed, Ordering::Relaxed, displace)
                        .unwrap_or(entry);
                    index = if index + 1 == table.len() { 0 } else { index + 1 };
                }
            }
        }
    });
}

#[inline]
fn compute_tag(key: &[u8]) -> u32 {
    (XxHash3_64::oneshot(key) >> 32) as u32
}

#[inline]
fn pack_slot(tag: u32, id: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(id + 1)
}

#[inline]
fn get_initial_slot<T>(table: &[T], tag: u32) -> usize {
    ((u64::from(tag) * table.len() as u64) >> 32) as usize
}

/// Returns the first id with `tag` that satisfies `matches`, or else the index of the empty slot at
/// which probing stopped.
#[inline]
fn probe_table(table: &[u64], tag: u32, matches: impl Fn(u32) -> bool) -> Result<u32, usize> {
    let mut slot_index = get_initial_slot(table, tag);
    loop {
        let slot = table[slot_index];
        if slot == 0 {
            return Err(slot_index);
        }
        if (slot >> 32) as u32 == tag && matches(slot as u32 - 1) {
            return Ok(slot as u32 - 1);
        }
        slot_index = if slot_index + 1 == table.len() { 0 } else { slot_index + 1 };
    }
}

#[inline]
fn insert_slot(table: &mut [u64], slot: u64) {
    if let Err(empty_slot) = probe_table(table, (slot >> 32) as u32, |_| false) {
        table[empty_slot] = slot;
    }
}

/// Fills `key_batch` with the next keys and their tags, and prefetches their initial slots.
#[inline]
fn prefetch_next_keys<'a, 'w>(
    keys: &mut impl Iterator<Item = &'a [u8]>,
    table: &[u64],
    key_batch: &'w mut [(&'a [u8], u32); PREFETCH_BATCH_SIZE],
) -> &'w [(&'a [u8], u32)] {
    let mut key_count = 0;
    for (entry, key) in key_batch.iter_mut().zip(keys) {
        *entry = (key, compute_tag(key));
        prefetch(table, get_initial_slot(table, entry.1));
        key_count += 1;
    }
    &key_batch[..key_count]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parallel_fill_equals_insertion_in_id_order() {
        let dictionary = Dictionary::from_iter((0..3 * TASK_ITEMS).map(|id| id.to_string()));
        let mut expected = vec![0; dictionary.0.table.len()];
        for (id, key) in (0..).zip(dictionary.iter()) {
            insert_slot(&mut expected, pack_slot(compute_tag(key), id));
        }
        assert!(*dictionary.0.table == expected);
    }
}
