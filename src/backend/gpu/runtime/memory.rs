//! Device memory: the memory limit, evictable buffers, and the bind groups that refer to buffers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use wgpu::BufferUsages;

use super::device::Device;
use super::kernels::Kernel;
use super::transfer::Words;
use crate::support::message::message;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Parameter, Result};

/// Formats a size for a message.
pub fn format_size(bytes: u64) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20)];
    let (name, unit) = units.into_iter().find(|unit| bytes >= unit.1).unwrap_or(("KiB", 1 << 10));
    format!("{:.1} {name}", bytes as f64 / unit as f64)
}

/// Bind groups by their kernel and the ids of their buffers.
type BindGroupCache = HashMap<(Kernel, Vec<u64>), wgpu::BindGroup, foldhash::fast::RandomState>;

/// The state that dropping a buffer updates.
#[derive(Debug, Default)]
struct Registry {
    allocated_bytes: AtomicU64,
    bind_groups: Mutex<BindGroupCache>,
}

/// Counts a buffer against the memory limit until it is dropped.
#[derive(Debug)]
struct AllocationGuard {
    registry: Arc<Registry>,
    id: u64,
    bytes: u64,
}

impl Drop for AllocationGuard {
    fn drop(&mut self) {
        self.registry.allocated_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        // A cached bind group would keep the buffer's memory allocated.
        lock_ignoring_poison(&self.registry.bind_groups)
            .retain(|(_, ids), _| !ids.contains(&self.id));
    }
}

/// Device memory, in 32-bit words that are initially zero. Clones share the memory.
#[derive(Debug, Clone)]
pub struct Buffer {
    pub(super) raw: wgpu::Buffer,
    guard: Arc<AllocationGuard>,
}

impl Buffer {
    pub fn get_word_count(&self) -> usize {
        (self.raw.size() / 4) as usize
    }
}

/// A buffer that the allocator frees when another allocation needs the memory.
#[derive(Debug, Default)]
pub struct EvictableBuffer(Arc<Mutex<Option<Buffer>>>);

impl EvictableBuffer {
    pub fn get(&self) -> Option<Buffer> {
        lock_ignoring_poison(&self.0).clone()
    }
}

#[derive(Debug)]
pub struct Allocator {
    /// The maximum number of bytes to allocate.
    pub memory_limit: Option<u64>,
    registry: Arc<Registry>,
    next_id: AtomicU64,
    peak_bytes: AtomicU64,
    /// The most recent buffer is evicted first.
    evictable: Mutex<Vec<Weak<Mutex<Option<Buffer>>>>>,
}

impl Allocator {
    pub(super) fn new(memory_limit: Option<u64>) -> Self {
        Self {
            memory_limit,
            registry: Arc::default(),
            next_id: AtomicU64::new(0),
            peak_bytes: AtomicU64::new(0),
            evictable: Mutex::default(),
        }
    }

    pub fn get_peak_bytes(&self) -> u64 {
        self.peak_bytes.load(Ordering::Relaxed)
    }

    /// The cached bind group of `kernel` over `buffers`, or else the one that `create` returns.
    pub(super) fn get_bind_group(
        &self,
        kernel: Kernel,
        buffers: &[Buffer],
        create: impl FnOnce() -> wgpu::BindGroup,
    ) -> wgpu::BindGroup {
        let key = (kernel, buffers.iter().map(|buffer| buffer.guard.id).collect());
        lock_ignoring_poison(&self.registry.bind_groups).entry(key).or_insert_with(create).clone()
    }

    fn make_guard(&self, bytes: u64) -> (AllocationGuard, u64) {
        let total = self.registry.allocated_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        (AllocationGuard { registry: Arc::clone(&self.registry), id, bytes }, total)
    }

    fn make_out_of_memory_error(&self, purpose: &str, missing_bytes: u64) -> Error {
        let required_bytes = self.registry.allocated_bytes.load(Ordering::Relaxed) + missing_bytes;
        let available = match self.memory_limit.filter(|&limit| required_bytes > limit) {
            Some(limit) => message![Parameter::MemoryLimit, " allows ", format_size(limit)],
            None => "the device has less free memory".into(),
        };
        let required = format_size(required_bytes);
        Error::Device(message![
            format!(
                "cannot allocate {purpose}: at least {required} of device memory is required, but "
            ),
            available,
            ". ",
            Parameter::Features.with_value("seen"),
            " or a higher ",
            Parameter::MinCount,
            " gives fewer weights, and a lower ",
            Parameter::History,
            " stores fewer copies of them"
        ])
    }
}

const STORAGE_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

impl Device {
    /// Returns `None` if the driver has no free memory.
    pub(super) fn try_create_buffer(&self, size: u64, usage: BufferUsages) -> Option<wgpu::Buffer> {
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
        let buffer = self.raw.create_buffer(&descriptor);
        pollster::block_on(scope.pop()).is_none().then_some(buffer)
    }

    /// Frees the most recent evictable buffer. Returns `false` if there is none.
    fn evict_buffer(&self) -> Result<bool> {
        let Some(slot) = lock_ignoring_poison(&self.allocator.evictable).pop() else {
            return Ok(false);
        };
        drop(slot.upgrade().and_then(|slot| lock_ignoring_poison(&slot).take()));
        self.wait_until_idle().map(|()| true)
    }

    /// Creates a small buffer for the runtime's own use, which the memory limit does not count.
    /// An upload buffer is created mapped.
    pub(super) fn create_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        loop {
            self.check_status()?;
            if let Some(buffer) = self.try_create_buffer(size, usage) {
                return Ok(buffer);
            }
            if !self.evict_buffer()? {
                return Err(self.allocator.make_out_of_memory_error("a transfer buffer", size));
            }
        }
    }

    /// As [`Self::create_buffer`], for a buffer that kernels bind.
    pub(super) fn create_storage_buffer(&self, word_count: usize) -> Result<Buffer> {
        let raw = self.create_buffer(4 * word_count as u64, STORAGE_USAGE)?;
        Ok(Buffer { raw, guard: Arc::new(self.allocator.make_guard(0).0) })
    }

    fn try_allocate(&self, word_count: usize) -> Option<Buffer> {
        let bytes = 4 * word_count.max(1).next_multiple_of(4) as u64;
        let (guard, total_bytes) = self.allocator.make_guard(bytes);
        if self.allocator.memory_limit.is_some_and(|limit| total_bytes > limit) {
            return None;
        }
        let raw = self.try_create_buffer(bytes, STORAGE_USAGE)?;
        self.allocator.peak_bytes.fetch_max(total_bytes, Ordering::Relaxed);
        Some(Buffer { raw, guard: Arc::new(guard) })
    }

    /// Allocates buffers of the given lengths, evicting others if necessary. An error names
    /// `purpose`.
    pub fn allocate_all(&self, word_counts: &[usize], purpose: &str) -> Result<Vec<Buffer>> {
        if let Some(&word_count) = word_counts.iter().find(|&&count| count > self.binding_words) {
            let [required, allowed] =
                [word_count, self.binding_words].map(|it| format_size(4 * it as u64));
            return Err(Error::Device(message![
                format!(
                    "{purpose} requires {required} in one buffer, but the adapter allows {allowed}; use "
                ),
                Parameter::Backend.with_value("cpu")
            ]));
        }
        let mut buffers = Vec::with_capacity(word_counts.len());
        let mut has_waited = false;
        while let Some(&word_count) = word_counts.get(buffers.len()) {
            self.check_status()?;
            if let Some(buffer) = self.try_allocate(word_count) {
                buffers.push(buffer);
            } else if !std::mem::replace(&mut has_waited, true) {
                // The driver frees a dropped buffer only after the submissions that use it.
                self.wait_until_idle()?;
            } else if !self.evict_buffer()? {
                let missing_words: usize = word_counts[buffers.len()..].iter().sum();
                let missing_bytes = 4 * missing_words as u64;
                return Err(self.allocator.make_out_of_memory_error(purpose, missing_bytes));
            }
        }
        self.check_status().map(|()| buffers)
    }

    pub fn allocate(&self, word_count: usize, purpose: &str) -> Result<Buffer> {
        Ok(self.allocate_all(&[word_count], purpose)?.remove(0))
    }

    pub fn upload(&self, words: &Words, purpose: &str) -> Result<Buffer> {
        let buffer = self.allocate(words.len(), purpose)?;
        self.write(&buffer, 0, words).map(|()| buffer)
    }

    /// Uploads `words` if there is free memory for them, and otherwise returns an empty buffer.
    pub fn upload_evictable(&self, words: &Words) -> Result<EvictableBuffer> {
        let can_bind = !self.limits.stream && words.len() <= self.binding_words;
        let Some(buffer) = can_bind.then(|| self.try_allocate(words.len())).flatten() else {
            return Ok(EvictableBuffer::default());
        };
        // Buffers that other threads are still filling cannot be evicted, and may leave no memory
        // for a transfer buffer.
        if self.write(&buffer, 0, words).is_err() {
            return self.check_status().map(|()| EvictableBuffer::default());
        }
        let slot = Arc::new(Mutex::new(Some(buffer)));
        let mut evictable = lock_ignoring_poison(&self.allocator.evictable);
        if evictable.len() == evictable.capacity() {
            evictable.retain(|slot| slot.strong_count() > 0);
        }
        evictable.push(Arc::downgrade(&slot));
        Ok(EvictableBuffer(slot))
    }
}
