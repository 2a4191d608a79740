//! Maps the key of each [`LineGroup`] at each position of a tile to a handle.
//!
//! The attribute names of a key are formatted and looked up only when it first occurs. The caller
//! then sums their weights, and chooses the handle by which it finds the sums again.

use super::key_names::NameFormatter;
use super::merge_plan::{LineGroup, MAX_KEY_PARTS, MergePlan};
use super::text_source::{Segment, TextSource};
use crate::corpus::Batch;
use crate::corpus::storage::fixed_key_map::FixedKeyMap;

/// Handles are below this. It is added to the index of a new key until the key has a handle.
const PENDING: u32 = 1 << 31;

/// A larger map is unlikely to be in the CPU cache, so it is prefetched.
const PREFETCH_THRESHOLD_BYTES: usize = 128 << 10;

/// The number of positions between a prefetch and its lookup.
const PREFETCH_DISTANCE: usize = 24;

/// Stores the summed weights of keys.
pub(crate) trait KeyStore {
    /// Appends the handle of each of some new keys to `handles`. `attribute_ids` is
    /// `[keys, lines of group]`, and may contain `UNKNOWN`. A handle must be below 2^31.
    fn store_keys(&mut self, group: &LineGroup, attribute_ids: &[u32], handles: &mut Vec<u32>);
}

/// The handles of one group's keys, which are tuples of text ids.
enum KeyMap {
    /// Indexed by text id.
    Single(Vec<u32>),
    Pair(FixedKeyMap<2>),
    Tuple(FixedKeyMap<MAX_KEY_PARTS>),
}

/// The handles of the keys that have occurred. Valid for one plan and one [`KeyStore`] only.
pub(crate) struct KeyCache {
    sources: Vec<TextSource>,
    maps: Vec<KeyMap>,
    resolver: KeyResolver,
}

/// Converts new keys to handles.
#[derive(Default)]
struct KeyResolver {
    /// The text ids of each new key of one group, and their handles once they are resolved.
    keys: Vec<[u32; MAX_KEY_PARTS]>,
    handles: Vec<u32>,
    formatter: NameFormatter,
    attribute_ids: Vec<u32>,
}

impl KeyCache {
    pub fn new(plan: &MergePlan) -> Self {
        let make_map = |group: &LineGroup| match group.parts.len() {
            1 => KeyMap::Single(Vec::new()),
            2 => KeyMap::Pair(FixedKeyMap::default()),
            _ => KeyMap::Tuple(FixedKeyMap::default()),
        };
        Self {
            sources: plan.sources.iter().map(|source| TextSource::new(plan, source)).collect(),
            maps: plan.groups.iter().map(make_map).collect(),
            resolver: KeyResolver::default(),
        }
    }

    /// Returns the approximate size of the cache.
    pub fn get_size_bytes(&self) -> usize {
        let map_sizes = self.maps.iter().map(|map| match map {
            KeyMap::Single(handles) => size_of_val(&handles[..]),
            KeyMap::Pair(map) => map.get_size_bytes(),
            KeyMap::Tuple(map) => map.get_size_bytes(),
        });
        map_sizes.chain(self.sources.iter().map(TextSource::get_size_bytes)).sum()
    }

    /// Makes `segments` the current tile. Every token must have the columns that `plan` reads.
    pub fn read_tile(&mut self, plan: &MergePlan, batch: &Batch, segments: &[Segment]) {
        for index in 0..self.sources.len() {
            let (earlier_sources, sources) = self.sources.split_at_mut(index);
            sources[0].compute_ids(plan, earlier_sources, batch, segments);
        }
    }

    /// Writes the handle of the key of group `group_index` at each position of the current tile
    /// to `handles`, and returns the part that it wrote. That excludes the last positions, at
    /// which the key would extend past the tile.
    pub fn find_handles<'h>(
        &mut self,
        plan: &MergePlan,
        group_index: usize,
        store: &mut dyn KeyStore,
        handles: &'h mut [u32],
    ) -> &'h mut [u32] {
        let Self { sources, maps, resolver } = self;
        let group = &plan.groups[group_index];
        let (max_distance, last_source) = group.parts[group.parts.len() - 1];
        let handles = &mut handles[..sources[last_source].ids.len() - max_distance];
        resolver.keys.clear();
        match &mut maps[group_index] {
            KeyMap::Single(known_handles) => {
                let source = &sources[last_source];
                let new_ids = known_handles.len() as u32..source.get_texts().len() as u32;
                resolver.keys.extend(new_ids.map(|id| [id; _]));
                known_handles.extend_from_slice(resolver.resolve(plan, group, sources, store));
                for (handle, &id) in handles.iter_mut().zip(&source.ids) {
                    *handle = known_handles[id as usize];
                }
            }
            KeyMap::Pair(map) => resolver.find_tuples(map, plan, group, sources, store, handles),
            KeyMap::Tuple(map) => resolver.find_tuples(map, plan, group, sources, store, handles),
        }
        handles
    }
}

impl KeyResolver {
    /// Fills `handles` from `map`, and adds the new keys to it. A key with fewer than `N` parts
    /// repeats its last.
    fn find_tuples<const N: usize>(
        &mut self,
        map: &mut FixedKeyMap<N>,
        plan: &MergePlan,
        group: &LineGroup,
        sources: &[TextSource],
        store: &mut dyn KeyStore,
        handles: &mut [u32],
    ) {
        let position_count = handles.len();
        let part_ids: [&[u32]; N] = std::array::from_fn(|index| {
            let (distance, source) = group.parts[index.min(group.parts.len() - 1)];
            &sources[source].ids[distance..][..position_count]
        });
        let get_key = |position: usize| std::array::from_fn(|index| part_ids[index][position]);
        let prefetch_end =
            if map.get_size_bytes() > PREFETCH_THRESHOLD_BYTES { position_count } else { 0 };
        (0..PREFETCH_DISTANCE.min(prefetch_end))
            .for_each(|position| map.prefetch(get_key(position)));
        for (position, handle) in handles.iter_mut().enumerate() {
            if position + PREFETCH_DISTANCE < prefetch_end {
                map.prefetch(get_key(position + PREFETCH_DISTANCE));
            }
            let key = get_key(position);
            *handle = map.get_or_insert_with(key, || {
                self.keys.push(std::array::from_fn(|index| key[index.min(N - 1)]));
                PENDING + (self.keys.len() - 1) as u32
            });
        }
        if self.keys.is_empty() {
            return;
        }
        self.resolve(plan, group, sources, store);
        for (key, &handle) in self.keys.iter().zip(&self.handles) {
            map.replace(std::array::from_fn(|index| key[index]), handle);
        }
        for handle in handles {
            let resolved = self.handles[handle.saturating_sub(PENDING) as usize];
            *handle = std::hint::select_unpredictable(*handle >= PENDING, resolved, *handle);
        }
    }

    /// Passes the attributes of `self.keys` to `store`, and returns their handles.
    fn resolve(
        &mut self,
        plan: &MergePlan,
        group: &LineGroup,
        sources: &[TextSource],
        store: &mut dyn KeyStore,
    ) -> &[u32] {
        let dictionary = &plan.residual_vocabulary.nodes;
        self.handles.clear();
        while self.handles.len() < self.keys.len() {
            let keys = &self.keys[self.handles.len()..];
            self.attribute_ids.clear();
            let names = self.formatter.format_names(plan, group, sources, keys);
            if plan.template.can_generate_nul() {
                let names = names.filter_map(|name| name.split(|&byte| byte == 0).next());
                dictionary.find_all(names, &mut self.attribute_ids);
            } else {
                dictionary.find_all(names, &mut self.attribute_ids);
            }
            store.store_keys(group, &self.attribute_ids, &mut self.handles);
        }
        &self.handles
    }
}
