//! Bounds the total size of the large caches of all models and threads in the process.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::MemoryLimit;
use crate::support::memory::can_allocate;

/// The large caches together take at most the memory limit divided by this.
const MEMORY_DIVISOR: usize = 16;

static PERMITTED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The permission to cache a number of bytes. Dropping it returns them to the budget.
pub(super) struct CachePermit {
    pub(super) byte_count: usize,
}

impl CachePermit {
    /// Returns `None` if the budget is spent, or if the process could not allocate twice the total.
    pub(super) fn acquire(byte_count: usize) -> Option<Self> {
        let total_bytes = PERMITTED_BYTES.fetch_add(byte_count, Ordering::Relaxed) + byte_count;
        let permit = Self { byte_count };
        let max_bytes = MemoryLimit::default().get_fraction_bytes(MEMORY_DIVISOR);
        (total_bytes <= max_bytes && can_allocate(2 * total_bytes, 0)).then_some(permit)
    }
}

impl Drop for CachePermit {
    fn drop(&mut self) {
        PERMITTED_BYTES.fetch_sub(self.byte_count, Ordering::Relaxed);
    }
}
