//! Tests of available memory, and hints to the allocator and the kernel. They never affect results.

use super::error::Diagnostic;
use crate::{Error, MemoryLimit, Result};

/// Returns whether an allocation of `allocated_bytes` can grow to `required_bytes`. A failed
/// allocation would abort the process, so a large increase is first tested with a fallible `mmap`.
pub(crate) fn can_allocate(required_bytes: usize, allocated_bytes: usize) -> bool {
    const MIN_TESTED_BYTES: usize = 16 << 20;
    let additional_bytes = required_bytes.saturating_sub(allocated_bytes);
    additional_bytes < MIN_TESTED_BYTES
        || required_bytes as u64 <= MemoryLimit::default().bytes
            && memmap2::MmapMut::map_anon(additional_bytes).is_ok()
}

/// Like [`can_allocate`], for the buffers of a sequence of `token_count` tokens.
#[inline]
pub(crate) fn check_sequence_memory(
    required_bytes: usize,
    allocated_bytes: usize,
    token_count: usize,
) -> Result<(), Diagnostic> {
    if can_allocate(required_bytes, allocated_bytes) {
        return Ok(());
    }
    let message = format!(
        "cannot allocate {} MiB of memory for a sequence of {token_count} tokens",
        required_bytes >> 20
    );
    let help = "leave a blank line after each sequence";
    Err(Diagnostic { is_out_of_memory: true, ..Diagnostic::new(message, help) })
}

/// Fails unless `additional_bytes` more can be allocated, with a margin for small allocations. Call
/// it before a step whose allocations grow with the input, and would abort the process on failure.
pub fn check_available_memory(additional_bytes: usize) -> Result<()> {
    const MARGIN_BYTES: usize = 2 << 20;
    let byte_count = additional_bytes.saturating_add(MARGIN_BYTES);
    memmap2::MmapMut::map_anon(byte_count).map(drop).map_err(|_| {
        Error::OutOfMemory(
            format!("cannot allocate {} MiB more of memory", byte_count >> 20).into(),
        )
    })
}

/// Like `Vec::reserve`, but a failed allocation is an error.
#[inline]
pub(crate) fn try_reserve<T>(vector: &mut Vec<T>, additional: usize) -> Result<()> {
    vector
        .try_reserve(additional)
        .map_err(|_| Error::OutOfMemory("cannot allocate memory for the sequence".into()))
}

/// Reserves capacity for `additional` elements, using huge pages where available. With small pages,
/// page faults take half of the time to read a corpus.
#[inline]
pub(crate) fn reserve<T>(vector: &mut Vec<T>, additional: usize) {
    if vector.capacity() - vector.len() < additional {
        vector.reserve(additional);
        advise_huge_pages(vector.as_mut_ptr().cast(), vector.capacity() * size_of::<T>());
    }
}

/// Creates an empty vector with `capacity` reserved by [`reserve`].
pub(crate) fn with_capacity<T>(capacity: usize) -> Vec<T> {
    let mut vector = Vec::new();
    reserve(&mut vector, capacity);
    vector
}

/// Creates a vector of `length` zeros without touching its pages, so that the threads that fill it
/// share the page faults.
pub(crate) fn allocate_zeroed<T: bytemuck::Zeroable>(length: usize) -> Vec<T> {
    let mut vector: Vec<T> = bytemuck::zeroed_vec(length);
    advise_huge_pages(vector.as_mut_ptr().cast(), length * size_of::<T>());
    vector
}

/// Creates a vector of `length` copies of `value`. Unlike `vec![0; length]`, it writes every page,
/// so a table that is read before it is written takes one page fault per page instead of two.
pub(crate) fn allocate_filled<T: Clone>(value: T, length: usize) -> Vec<T> {
    let mut vector = with_capacity(length);
    vector.resize(length, value);
    vector
}

#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, bytes: usize) {
    const PAGE_BYTES: usize = 4 << 10;
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    if bytes >= HUGE_PAGE_BYTES {
        // Advising only the inner pages would split the mapping, and `realloc` would then copy.
        let page_offset = start.addr() % PAGE_BYTES;
        // SAFETY: this advice changes neither the contents nor the validity of any memory.
        unsafe {
            libc::madvise(
                start.wrapping_sub(page_offset).cast(),
                page_offset + bytes,
                libc::MADV_HUGEPAGE,
            )
        };
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_huge_pages(_: *mut u8, _: usize) {}

/// Returns freed memory to the operating system. By default glibc releases only the top of a heap.
pub(crate) fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes no pointer, is thread-safe, and touches only freed memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Prefetches `slice[index]` into the cache. `index` may be out of bounds.
#[inline]
pub(crate) fn prefetch<T>(slice: &[T], index: usize) {
    let address = slice.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and every x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
