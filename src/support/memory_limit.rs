//! The memory limit of a job, and buffers that spill to disk to stay within it.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use bytemuck::Pod;
use memmap2::MmapMut;
use sysinfo::System;

use super::cgroup;
use crate::{Array, Communicator, Error, Result};

/// The size of a [`SpillBuffer`]'s write buffer after it has spilled to disk.
const WRITE_BUFFER_BYTES: usize = 128 << 10;

/// A limit on the writable memory that a job allocates. Mapped files are not counted, because the
/// operating system can evict their pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The limit in bytes. Defaults to the minimum of the physical memory, the cgroup limit and the
    /// process limit.
    pub bytes: u64,
    /// The directory for data that exceeds the limit. Its files are anonymous, so they are deleted
    /// when the process exits.
    pub spill_directory: PathBuf,
}

impl Default for MemoryLimit {
    fn default() -> Self {
        static SYSTEM_LIMIT: LazyLock<u64> =
            LazyLock::new(|| MemoryLimit::get_default_bytes(Communicator::default()));
        Self { bytes: *SYSTEM_LIMIT, spill_directory: std::env::temp_dir() }
    }
}

fn get_machine_limit() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let limits = [cgroup::read_memory_limit("/".as_ref()), Some(system.total_memory())];
    limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()
}

/// Returns `RLIMIT_DATA` (`ulimit -d`), which Linux applies to all private writable memory.
#[cfg(target_os = "linux")]
fn get_process_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer refers to a live `rlimit`, which a failed call leaves unchanged.
    unsafe { libc::getrlimit(libc::RLIMIT_DATA, &raw mut limit) };
    limit.rlim_cur as _
}

#[cfg(not(target_os = "linux"))]
fn get_process_limit() -> u64 {
    u64::MAX
}

impl MemoryLimit {
    /// Returns the default limit for one rank of `communicator`. The ranks on a machine share its
    /// memory and its cgroup limit, but each has its own process limit.
    pub fn get_default_bytes(communicator: Communicator) -> u64 {
        let local_rank_count = communicator.get_local_rank_and_count().1 as u64;
        get_machine_limit()
            .map_or(u64::MAX, |bytes| bytes / local_rank_count)
            .min(get_process_limit())
    }

    pub(crate) fn unlimited() -> Self {
        Self { bytes: u64::MAX, spill_directory: PathBuf::new() }
    }

    /// Returns the limit divided by `divisor`, in bytes.
    pub(crate) fn get_fraction_bytes(&self, divisor: usize) -> usize {
        usize::try_from(self.bytes).unwrap_or(usize::MAX) / divisor
    }

    /// Creates a buffer that spills to disk when it exceeds 1/128 of the limit.
    pub(crate) fn create_spill_buffer<T>(&self) -> SpillBuffer<T> {
        let spill_directory = self.spill_directory.clone();
        SpillBuffer {
            buffer: Vec::new(),
            capacity_bytes: self.get_fraction_bytes(128),
            file: None,
            len: 0,
            spill_directory,
        }
    }
}

/// An append-only array that starts in memory and spills to a temporary file.
pub(crate) struct SpillBuffer<T> {
    buffer: Vec<T>,
    /// The maximum size of `buffer` in bytes.
    capacity_bytes: usize,
    file: Option<File>,
    len: usize,
    spill_directory: PathBuf,
}

impl<T: Pod> SpillBuffer<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn write(&mut self, elements: &[T]) -> Result<()> {
        self.len += elements.len();
        if size_of_val(&self.buffer[..]) + size_of_val(elements) > self.capacity_bytes {
            return self.flush(elements).map_err(|error| self.make_write_error(error));
        }
        self.buffer.extend_from_slice(elements);
        Ok(())
    }

    pub fn extend(&mut self, elements: impl IntoIterator<Item = T>) -> Result<()> {
        elements.into_iter().try_for_each(|element| self.write(&[element]))
    }

    /// Appends copies of `value` until the length is at least `len`.
    pub fn pad_to_len(&mut self, len: usize, value: T) -> Result<()> {
        self.extend(std::iter::repeat_n(value, len.saturating_sub(self.len)))
    }

    pub fn finish(mut self) -> Result<Array<T>> {
        if self.file.is_some() {
            self.flush(&[]).map_err(|error| self.make_write_error(error))?;
        }
        let Some(file) = &self.file else {
            self.buffer.shrink_to_fit();
            return Ok(self.buffer.into());
        };
        // SAFETY: the file is anonymous and this is the last use of its handle, so nothing else can
        // modify it.
        let map = unsafe { MmapMut::map_mut(file) };
        map.map(Array::from_spill_file).map_err(|error| self.make_write_error(error))
    }

    #[cold]
    fn flush(&mut self, extra_elements: &[T]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.spill_directory)?),
        };
        file.write_all(bytemuck::cast_slice(&self.buffer))?;
        file.write_all(bytemuck::cast_slice(extra_elements))?;
        self.buffer.clear();
        if std::mem::replace(&mut self.capacity_bytes, WRITE_BUFFER_BYTES) != WRITE_BUFFER_BYTES {
            self.buffer = Vec::with_capacity(WRITE_BUFFER_BYTES / size_of::<T>());
        }
        Ok(())
    }

    fn make_write_error(&self, error: io::Error) -> Error {
        let error = io::Error::new(error.kind(), format!("cannot write a temporary file: {error}"));
        Error::io(&self.spill_directory)(error)
    }
}
