//! A flat array stored on the heap or in a memory-mapped file.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;

/// The number of elements in one parallel validation task. Shorter arrays are validated without the
/// thread pool.
const VALIDATION_CHUNK_LEN: usize = 1 << 21;

/// A read-only slice of `T`, owned or memory-mapped. Clones share the storage. Hot loops should
/// dereference it once, outside the loop.
#[derive(Clone)]
pub struct Array<T> {
    storage: Storage<T>,
    /// The cached result of `compute_cached_max`, so that a corpus is scanned once however often it
    /// is validated. Each element type has only one validation method, so one entry suffices.
    validation_cache: OnceLock<u32>,
}

#[derive(Clone)]
enum Storage<T> {
    Owned(Arc<Vec<T>>),
    Mapped(Arc<Mmap>, Range<usize>),
    /// A byte range of a temporary file, which can be modified in place.
    Spilled(Arc<MmapMut>, Range<usize>),
}

impl<T> Storage<T> {
    fn into_array(self) -> Array<T> {
        Array { storage: self, validation_cache: OnceLock::new() }
    }
}

impl<T: Pod> Array<T> {
    /// Creates a view of the range `bytes` of `map`. Returns `None` if the range is out of bounds,
    /// misaligned, or not a whole number of elements.
    pub(crate) fn from_mapped_range(map: &Arc<Mmap>, bytes: Range<usize>) -> Option<Self> {
        bytemuck::try_cast_slice::<u8, T>(map.get(bytes.clone())?).ok()?;
        Some(Storage::Mapped(Arc::clone(map), bytes).into_array())
    }

    /// Creates a view of all of `map`, whose length must be a multiple of the size of `T`.
    pub(crate) fn from_spill_file(map: MmapMut) -> Self {
        let bytes = 0..map.len();
        Storage::Spilled(Arc::new(map), bytes).into_array()
    }

    /// Returns the elements as a mutable vector, copying them first if they are mapped or shared.
    pub fn to_mut(&mut self) -> &mut Vec<T> {
        if !matches!(self.storage, Storage::Owned(_)) {
            *self = self.to_vec().into();
        }
        self.validation_cache.take();
        match &mut self.storage {
            Storage::Owned(elements) => Arc::make_mut(elements),
            _ => unreachable!("mapped elements were just copied"),
        }
    }

    /// Returns the elements as a mutable slice. An unshared temporary file is modified in place;
    /// other storage is treated as in [`Self::to_mut`].
    pub(crate) fn make_mut_slice(&mut self) -> &mut [T] {
        if !matches!(&self.storage, Storage::Spilled(map, _) if Arc::strong_count(map) == 1) {
            return self.to_mut();
        }
        self.validation_cache.take();
        let Storage::Spilled(map, bytes) = &mut self.storage else {
            unreachable!("the storage variant was checked above")
        };
        let map = Arc::get_mut(map).expect("no clone shares the map");
        bytemuck::cast_slice_mut(&mut map[bytes.clone()])
    }

    /// Keeps the first `len` elements. `len` must not exceed the current length.
    pub(crate) fn truncate(&mut self, len: usize) {
        match self.storage {
            Storage::Owned(_) => self.to_mut().truncate(len),
            _ => *self = self.slice(0..len),
        }
    }

    /// Frees unused heap capacity.
    pub(crate) fn shrink_to_fit(&mut self) {
        if let Storage::Owned(_) = self.storage {
            self.to_mut().shrink_to_fit();
        }
    }

    /// Returns the elements in `range`: a view if they are mapped, otherwise a copy.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let (byte_offset, elements) = (range.start * size_of::<T>(), &self[range]);
        let narrow_range = |bytes: &Range<usize>| {
            bytes.start + byte_offset..bytes.start + byte_offset + size_of_val(elements)
        };
        match &self.storage {
            Storage::Owned(_) => elements.to_vec().into(),
            Storage::Mapped(map, bytes) => {
                Storage::Mapped(Arc::clone(map), narrow_range(bytes)).into_array()
            }
            Storage::Spilled(map, bytes) => {
                Storage::Spilled(Arc::clone(map), narrow_range(bytes)).into_array()
            }
        }
    }

    /// Returns the size of the heap allocation in bytes, which is 0 for a mapped array.
    pub(crate) fn get_resident_bytes(&self) -> usize {
        match &self.storage {
            Storage::Owned(elements) => elements.capacity() * size_of::<T>(),
            _ => 0,
        }
    }
}

impl<T: Pod + Sync> Array<T> {
    /// Returns the maximum of `measure` over chunks that overlap by one element, and caches it.
    fn compute_cached_max(&self, measure: impl Fn(&[T]) -> u32 + Sync) -> u32 {
        // Computing inside `get_or_init` could deadlock if this thread stole a rayon task that
        // validates the same array.
        if let Some(&cached) = self.validation_cache.get() {
            return cached;
        }
        let elements: &[T] = self;
        let measure_chunk = |index: usize| {
            let start = index * VALIDATION_CHUNK_LEN;
            measure(&elements[start..elements.len().min(start + VALIDATION_CHUNK_LEN + 1)])
        };
        let maximum = match elements.len().div_ceil(VALIDATION_CHUNK_LEN) {
            0 | 1 => measure_chunk(0),
            chunk_count => (0..chunk_count).into_par_iter().map(measure_chunk).max().unwrap_or(0),
        };
        *self.validation_cache.get_or_init(|| maximum)
    }
}

impl Array<u32> {
    /// Returns whether every element is less than `bound`.
    pub(crate) fn are_all_below(&self, bound: usize) -> bool {
        let find_max = |ids: &[u32]| ids.iter().fold(0, |max_id, &id| id.max(max_id));
        self.is_empty() || (self.compute_cached_max(find_max) as usize) < bound
    }
}

impl Array<u64> {
    /// Returns whether the elements are offsets that partition `0..total` into consecutive ranges.
    pub(crate) fn is_partition_of(&self, total: usize) -> bool {
        self.first() == Some(&0)
            && self.last() == Some(&(total as u64))
            && self.compute_cached_max(|starts| u32::from(!starts.is_sorted())) == 0
    }
}

impl Array<f32> {
    /// Returns whether every element has a magnitude of at most
    /// [`MAX_VALUE`](super::limits::MAX_VALUE). NaN is invalid.
    pub(crate) fn has_valid_values(&self) -> bool {
        self.compute_cached_max(|values| {
            values.iter().fold(0, |invalid, &value| {
                invalid | u32::from(!super::limits::is_valid_value(value))
            })
        }) == 0
    }
}

impl<T: Pod> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.storage {
            Storage::Owned(elements) => elements,
            Storage::Mapped(map, bytes) => bytemuck::cast_slice(&map[bytes.clone()]),
            Storage::Spilled(map, bytes) => bytemuck::cast_slice(&map[bytes.clone()]),
        }
    }
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T> From<Vec<T>> for Array<T> {
    fn from(elements: Vec<T>) -> Self {
        Storage::Owned(Arc::new(elements)).into_array()
    }
}

impl<T> FromIterator<T> for Array<T> {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Vec::from_iter(elements).into()
    }
}

impl<T: Pod + PartialEq> PartialEq for Array<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
