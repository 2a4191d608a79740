//! Copies between the host and the device, through reused staging buffers.
//!
//! `wgpu::Queue::write_buffer` creates a staging buffer for each call, and loses the device if that
//! fails. Without Resizable BAR those buffers share a window of about 250 MiB, so uploads here go
//! through pools of a bounded size.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use rayon::prelude::*;
use wgpu::BufferUsages;

use super::device::{Completion, Device};
use super::memory::Buffer;
use super::split_range;
use crate::Result;
use crate::support::sync::lock_ignoring_poison;

/// The number of words in a staging buffer, for each size class.
pub(super) const SMALL_STAGING_WORDS: usize = 1 << 13;
pub(super) const LARGE_STAGING_WORDS: usize = 1 << 19;
/// The maximum number of upload buffers in each size class: 50 MiB in total.
const MAX_UPLOAD_BUFFERS: [usize; 2] = [64, 24];
/// Upload buffers can lie in device memory, and take at most this fraction of it.
const UPLOAD_MEMORY_DIVISOR: u64 = 32;

/// Words to upload, as a list of parts that are concatenated only in the staging buffers.
#[derive(Debug, Default)]
pub struct Words<'a> {
    /// Each part, after the offset of its end.
    parts: Vec<(usize, Cow<'a, [u32]>)>,
}

impl<'a> Words<'a> {
    pub fn new(words: impl Into<Cow<'a, [u32]>>) -> Self {
        let mut result = Self::default();
        result.push(words);
        result
    }

    pub fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.0)
    }

    /// Appends `words`, and returns their offset.
    pub fn push(&mut self, words: impl Into<Cow<'a, [u32]>>) -> u32 {
        self.push_all([words])
    }

    /// Appends `parts`, and returns the offset of the first.
    pub fn push_all(&mut self, parts: impl IntoIterator<Item: Into<Cow<'a, [u32]>>>) -> u32 {
        let offset = self.len();
        for part in parts.into_iter().map(Into::into) {
            self.parts.push((self.len() + part.len(), part));
        }
        offset as u32
    }

    fn get_slices(&self, range: Range<usize>) -> impl Iterator<Item = &[u32]> {
        let first = self.parts.partition_point(|part| part.0 <= range.start);
        self.parts[first..].iter().map_while(move |(end, part)| {
            let start = end - part.len();
            let is_inside = start < range.end;
            is_inside.then(|| &part[range.start.saturating_sub(start)..range.end.min(*end) - start])
        })
    }
}

#[derive(Debug, Default)]
struct UploadPool {
    /// The buffers that no thread is filling, oldest first. Each flag is set once it is mapped.
    returned: VecDeque<(wgpu::Buffer, Completion)>,
    buffer_count: usize,
    /// Whether the driver has failed to allocate another buffer.
    is_at_capacity: bool,
}

/// The pools of each size class.
#[derive(Debug, Default)]
pub(super) struct StagingPools {
    upload: [Mutex<UploadPool>; 2],
    readback: [Mutex<Vec<wgpu::Buffer>>; 2],
}

/// The index of the size class for `word_count` words, and the bytes of its buffers.
fn get_size_class(word_count: usize) -> (usize, u64) {
    let class = usize::from(word_count > SMALL_STAGING_WORDS);
    (class, 4 * [SMALL_STAGING_WORDS, LARGE_STAGING_WORDS][class] as u64)
}

fn start_mapping(buffer: &wgpu::Buffer, mode: wgpu::MapMode) -> Completion {
    let is_mapped = Completion::default();
    let flag = is_mapped.clone();
    // If mapping fails, `get_mapped_range` reports it.
    buffer.map_async(mode, .., move |_| flag.set());
    is_mapped
}

/// Words that a submission copies to the host.
#[derive(Debug, Default)]
pub struct Readback {
    /// Each staging buffer and its word count. All but the last hold [`LARGE_STAGING_WORDS`].
    buffers: Vec<(wgpu::Buffer, usize)>,
    mappings: Vec<Completion>,
}

/// The contents of a [`Readback`].
pub struct MappedWords<'a>(Vec<&'a [u32]>);

impl MappedWords<'_> {
    /// Fills `output` with the words from `start`.
    pub fn copy_to<T: bytemuck::Pod>(&self, mut start: usize, output: &mut [T]) {
        let mut output: &mut [u32] = bytemuck::cast_slice_mut(output);
        while !output.is_empty() {
            let source = &self.0[start / LARGE_STAGING_WORDS][start % LARGE_STAGING_WORDS..];
            let (head, tail) = output.split_at_mut(source.len().min(output.len()));
            head.copy_from_slice(&source[..head.len()]);
            (start, output) = (start + head.len(), tail);
        }
    }
}

impl Device {
    fn acquire_upload_buffer(&self, word_count: usize) -> Result<wgpu::Buffer> {
        let (class, size) = get_size_class(word_count);
        let pool = &self.staging.upload[class];
        let fitting_count =
            self.adapter.memory_bytes.unwrap_or(u64::MAX) / UPLOAD_MEMORY_DIVISOR / size;
        let max_count = fitting_count.clamp(1, MAX_UPLOAD_BUFFERS[class] as u64) as usize;
        let (mut reused, mut earlier_count, mut attempt_count) = (None, 0, 0);
        self.wait_until(|| {
            let mut pool = lock_ignoring_poison(pool);
            reused = pool.returned.pop_front_if(|(_, is_mapped)| is_mapped.is_set());
            (earlier_count, attempt_count) = (pool.buffer_count, attempt_count + 1);
            let max_count = if pool.is_at_capacity { 1 } else { max_count };
            // The pool grows only if a poll has not made a buffer available.
            let grows = reused.is_none() && attempt_count > 1 && earlier_count < max_count;
            pool.buffer_count += usize::from(grows);
            grows || reused.is_some()
        })?;
        if let Some((buffer, _)) = reused {
            return Ok(buffer);
        }
        // Only the first buffer is necessary, so only it may evict others.
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let created = match earlier_count {
            0 => self.create_buffer(size, usage).map(Some),
            _ => Ok(self.try_create_buffer(size, usage)),
        };
        if !matches!(created, Ok(Some(_))) {
            let mut pool = lock_ignoring_poison(pool);
            (pool.buffer_count, pool.is_at_capacity) = (pool.buffer_count - 1, true);
        }
        created?.map_or_else(|| self.acquire_upload_buffer(word_count), Ok)
    }

    /// Makes one submission that copies `range` of `words` to word `offset` of `destination`, and
    /// then runs the commands that `encode` adds. The range holds at most [`LARGE_STAGING_WORDS`].
    pub(super) fn submit_upload(
        &self,
        words: &Words,
        range: Range<usize>,
        destination: &wgpu::Buffer,
        offset: usize,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        let mut encoder = self.raw.create_command_encoder(&Default::default());
        if range.is_empty() {
            encode(&mut encoder);
            return self.submit(encoder);
        }
        let staging = self.acquire_upload_buffer(range.len())?;
        let byte_count = 4 * range.len() as u64;
        let view = staging.get_mapped_range_mut(..byte_count);
        let mut view = view.map_err(|error| self.record_error(error))?;
        let mut position = 0;
        for slice in words.get_slices(range.clone()).map(bytemuck::cast_slice::<u32, u8>) {
            view.slice(position..position + slice.len()).copy_from_slice(slice);
            position += slice.len();
        }
        drop(view);
        staging.unmap();
        encoder.copy_buffer_to_buffer(&staging, 0, destination, 4 * offset as u64, byte_count);
        encode(&mut encoder);
        self.submit(encoder)?;
        let is_mapped = start_mapping(&staging, wgpu::MapMode::Write);
        let pool = &self.staging.upload[get_size_class(range.len()).0];
        lock_ignoring_poison(pool).returned.push_back((staging, is_mapped));
        Ok(())
    }

    /// Writes `words` from word `offset` of `buffer`, after every earlier submission.
    pub fn write(&self, buffer: &Buffer, offset: usize, words: &Words) -> Result<()> {
        let ranges = Vec::from_iter(split_range(words.len(), LARGE_STAGING_WORDS));
        ranges.into_par_iter().filter(|range| !range.is_empty()).try_for_each(|range| {
            self.submit_upload(words, range.clone(), &buffer.raw, offset + range.start, |_| ())
        })?;
        self.check_status()
    }

    /// Acquires the staging buffers for reading `word_count` words.
    pub(super) fn create_readback(&self, word_count: usize) -> Result<Readback> {
        let acquire = |range: Range<usize>| {
            let (class, size) = get_size_class(range.len());
            let reused = lock_ignoring_poison(&self.staging.readback[class]).pop();
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            Ok((reused.map_or_else(|| self.create_buffer(size, usage), Ok)?, range.len()))
        };
        let buffers = split_range(word_count, LARGE_STAGING_WORDS).map(acquire);
        Ok(Readback { buffers: buffers.collect::<Result<_>>()?, mappings: Vec::new() })
    }

    /// Waits for `readback`, and passes its words to `consume`.
    pub fn receive<T>(
        &self,
        readback: Readback,
        consume: impl FnOnce(&MappedWords) -> T,
    ) -> Result<T> {
        self.wait_until(|| readback.mappings.iter().all(Completion::is_set))?;
        let map = |(buffer, _): &(wgpu::Buffer, usize)| {
            buffer.get_mapped_range(..).map_err(|error| self.record_error(error))
        };
        let views = readback.buffers.iter().map(map).collect::<Result<Vec<_>>>()?;
        let slices = views.iter().map(|view| bytemuck::cast_slice(view));
        let result = consume(&MappedWords(slices.collect()));
        drop(views);
        for (buffer, word_count) in readback.buffers {
            buffer.unmap();
            lock_ignoring_poison(&self.staging.readback[get_size_class(word_count).0]).push(buffer);
        }
        Ok(result)
    }

    /// Fills `output` from word `offset` of `buffer`, after every earlier submission.
    pub fn read<T: bytemuck::Pod + Send>(
        &self,
        buffer: &Buffer,
        offset: usize,
        output: &mut [T],
    ) -> Result<()> {
        let output: &mut [u32] = bytemuck::cast_slice_mut(output);
        output.par_chunks_mut(LARGE_STAGING_WORDS).enumerate().try_for_each(|(k, chunk)| {
            let mut readback = self.create_readback(chunk.len())?;
            let mut encoder = self.raw.create_command_encoder(&Default::default());
            readback.encode_copies(&mut encoder, &buffer.raw, offset + k * LARGE_STAGING_WORDS);
            self.submit(encoder)?;
            readback.start_mapping();
            self.receive(readback, |words| words.copy_to(0, chunk))
        })?;
        self.check_status()
    }
}

impl Readback {
    /// Encodes the copies from word `offset` of `source`.
    pub(super) fn encode_copies(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        source: &wgpu::Buffer,
        offset: usize,
    ) {
        for (k, (buffer, word_count)) in self.buffers.iter().enumerate() {
            let start = 4 * (offset + k * LARGE_STAGING_WORDS) as u64;
            encoder.copy_buffer_to_buffer(source, start, buffer, 0, 4 * *word_count as u64);
        }
    }

    /// Must be called after the copies have been submitted.
    pub(super) fn start_mapping(&mut self) {
        let map = |(buffer, _): &(wgpu::Buffer, usize)| start_mapping(buffer, wgpu::MapMode::Read);
        self.mappings = self.buffers.iter().map(map).collect();
    }
}
