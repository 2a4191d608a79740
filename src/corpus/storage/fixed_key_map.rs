//! A hash map from fixed-size keys of a few `u32` words to ids.
//!
//! These tables exceed the CPU cache and are searched for every token. Unlike a general-purpose
//! hash map, this one stores each key next to its id and can prefetch a slot before the lookup.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use crate::corpus::UNKNOWN;
use crate::support::memory::{self, prefetch};

/// The number of keys to prefetch before the first of them is looked up.
pub(crate) const PREFETCH_BATCH_SIZE: usize = 32;

/// Open addressing with linear probing and a load factor of at most 1/2. `N` is 2 or 4.
pub(crate) struct FixedKeyMap<const N: usize> {
    /// `(key, id)` pairs. The length is a power of two, and the id [`UNKNOWN`] marks an empty slot.
    slots: Vec<([u32; N], u32)>,
    len: usize,
    hasher: RandomState,
}

#[inline(always)]
fn pack_words<const N: usize>(key: [u32; N]) -> u128 {
    key.iter().rev().fold(0, |packed, &word| packed << 32 | u128::from(word))
}

impl<const N: usize> Default for FixedKeyMap<N> {
    fn default() -> Self {
        Self { slots: vec![([0; N], UNKNOWN); 4], len: 0, hasher: RandomState::default() }
    }
}

impl<const N: usize> FixedKeyMap<N> {
    #[inline]
    fn get_initial_slot(&self, key: [u32; N]) -> usize {
        // The high bits are the best mixed, and keep their order when the table doubles.
        ((u128::from(self.hasher.hash_one(pack_words(key))) * self.slots.len() as u128) >> 64)
            as usize
    }

    /// Prefetches the initial probe slot of `key` into the CPU cache.
    #[inline]
    pub fn prefetch(&self, key: [u32; N]) {
        prefetch(&self.slots, self.get_initial_slot(key));
    }

    /// Returns the index of the slot that contains `key`, or of the empty slot to insert it in.
    #[inline]
    fn find_slot(&self, key: [u32; N]) -> usize {
        let mut slot_index = self.get_initial_slot(key);
        // Words are compared in registers. A vector comparison would load `key` from the stack.
        while pack_words(self.slots[slot_index].0) != pack_words(key)
            && self.slots[slot_index].1 != UNKNOWN
        {
            slot_index = (slot_index + 1) & (self.slots.len() - 1);
        }
        slot_index
    }

    /// Returns the id of `key`, calling `resolve_id` if it is absent. A result of [`UNKNOWN`] is
    /// not stored, because the number of unknown keys is unbounded.
    #[inline(always)]
    pub fn get_or_insert_with(&mut self, key: [u32; N], resolve_id: impl FnOnce() -> u32) -> u32 {
        let slot_index = self.find_slot(key);
        match self.slots[slot_index].1 {
            UNKNOWN => self.insert(slot_index, key, resolve_id()),
            id => id,
        }
    }

    /// Changes the id of `key`, which must be present.
    #[inline]
    pub fn replace(&mut self, key: [u32; N], id: u32) {
        let slot_index = self.find_slot(key);
        self.slots[slot_index].1 = id;
    }

    pub fn get_size_bytes(&self) -> usize {
        size_of_val(&self.slots[..])
    }

    fn insert(&mut self, slot_index: usize, key: [u32; N], id: u32) -> u32 {
        self.slots[slot_index] = (key, id);
        self.len += usize::from(id != UNKNOWN);
        if 2 * self.len > self.slots.len() {
            let new_slots = memory::allocate_filled(([0; N], UNKNOWN), 2 * self.slots.len());
            for slot in std::mem::replace(&mut self.slots, new_slots) {
                if slot.1 != UNKNOWN {
                    let slot_index = self.find_slot(slot.0);
                    self.slots[slot_index] = slot;
                }
            }
        }
        id
    }
}
