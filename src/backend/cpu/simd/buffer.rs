//! Storage aligned to a cache line, so that no vector load crosses a cache-line boundary.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use crate::{Error, Result};

/// The number of floats in a cache line, which is also the lane count of the widest SIMD vector.
pub(crate) const CACHE_LINE_FLOATS: usize = 16;

/// A vector of the CPU backend: `f32` elements, zero-padded to a whole cache line.
#[derive(Debug)]
pub struct Vector {
    pages: MmapMut,
    len: usize,
}

impl Vector {
    /// Allocates `len` zeros. Pages are committed only when they are first written.
    pub(crate) fn allocate_zeroed(len: usize) -> Result<Self> {
        let byte_count =
            len.div_ceil(CACHE_LINE_FLOATS).saturating_mul(CACHE_LINE_FLOATS * size_of::<f32>());
        let pages = MmapMut::map_anon(byte_count).map_err(|error| {
            Error::OutOfMemory(
                format!("cannot allocate {} MiB of memory: {error}", byte_count >> 20).into(),
            )
        })?;
        // Rows are accessed randomly, so TLB misses are a significant part of their cost.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Self { pages, len })
    }

    pub(crate) fn as_padded(&self) -> &[f32] {
        bytemuck::cast_slice(&self.pages)
    }

    pub(crate) fn as_padded_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.pages)
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.as_padded()[..self.len]
    }
}

impl DerefMut for Vector {
    fn deref_mut(&mut self) -> &mut [f32] {
        let len = self.len;
        &mut self.as_padded_mut()[..len]
    }
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; CACHE_LINE_FLOATS]);

/// A reusable buffer of floats. Its allocation never shrinks.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scratch {
    lines: Vec<CacheLine>,
    len: usize,
}

impl Scratch {
    /// Sets the length to `len` and returns the buffer, without clearing its previous contents.
    pub(crate) fn resize_and_borrow(&mut self, len: usize) -> &mut [f32] {
        if self.lines.len() < len.div_ceil(CACHE_LINE_FLOATS) {
            let additional = len.div_ceil(CACHE_LINE_FLOATS) - self.lines.len();
            crate::support::memory::reserve(&mut self.lines, additional);
            self.lines.resize(len.div_ceil(CACHE_LINE_FLOATS), CacheLine::zeroed());
        }
        self.len = len;
        self
    }

    /// Makes the capacity at least `len`, without touching the new pages.
    pub(crate) fn reserve(&mut self, len: usize) {
        let additional = len.div_ceil(CACHE_LINE_FLOATS).saturating_sub(self.lines.len());
        crate::support::memory::reserve(&mut self.lines, additional);
    }

    pub(crate) fn resize_and_zero(&mut self, len: usize) -> &mut [f32] {
        self.resize_and_borrow(len).fill(0.0);
        self
    }

    pub(crate) fn assign(&mut self, values: &[f32]) -> &mut [f32] {
        self.resize_and_borrow(values.len()).copy_from_slice(values);
        self
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
