//! The stored pairs of a quasi-Newton method; `history.wgsl` defines their layout.

use std::ops::Range;

use super::subset::Subset;
use super::{Vector, check_lengths};
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::memory::{Buffer, format_size};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::split_range;
use crate::backend::gpu::runtime::transfer::Words;
use crate::backend::{FloatSliceMut, HostVisitor, validate_subset};
use crate::{Error, Result};

/// The number of elements in each array of a checkpoint. It is part of the file format.
const CHECKPOINT_ARRAY_LENGTH: usize = 16 << 20;

/// The bits of an f32 that bfloat16 keeps.
const HIGH_HALF: u32 = 0xffff_0000;

/// The pairs (s, y) of a quasi-Newton method.
#[derive(Debug)]
pub struct History {
    pub(super) len: usize,
    slot_count: usize,
    pub(super) subset: Option<Subset>,
    pub(super) strips: Vec<Strip>,
}

/// A range of the elements of every stored vector.
#[derive(Debug)]
pub(super) struct Strip {
    /// The part of a [`Vector`](super::Vector) that holds the elements, and their range in it.
    pub part: usize,
    pub words: Range<usize>,
    pub buffer: Buffer,
}

impl History {
    pub(in crate::backend::gpu) fn allocate(
        device: &Device,
        len: usize,
        slot_count: usize,
    ) -> Result<Self> {
        // The strips are sized for f32, in which a checkpoint stores them.
        let max_strip_words =
            (device.binding_words / slot_count.saturating_mul(8).max(4)).max(1) * 4;
        let split_part = |(part, range): (usize, Range<usize>)| {
            let padded_len = range.len().max(1).next_multiple_of(4);
            split_range(padded_len, max_strip_words).map(move |words| (part, words))
        };
        let parts = split_range(len, device.get_part_words()).enumerate();
        let ranges = Vec::from_iter(parts.flat_map(split_part));
        let lengths = Vec::from_iter(ranges.iter().map(|it| it.1.len().saturating_mul(slot_count)));
        let bytes = (4 * len as u64).saturating_mul(slot_count as u64);
        let purpose = format!("a history of {slot_count} pairs ({})", format_size(bytes));
        let buffers = device.allocate_all(&lengths, &purpose)?;
        let make_strip = |((part, words), buffer)| Strip { part, words, buffer };
        let strips = ranges.into_iter().zip(buffers).map(make_strip).collect();
        Ok(Self { len, slot_count, subset: None, strips })
    }

    pub(in crate::backend::gpu) fn set_subset(
        &mut self,
        device: &Device,
        indices: &[usize],
    ) -> Result<()> {
        validate_subset(indices, self.len)?;
        self.subset = (!indices.is_empty()).then(|| Subset::upload(device, indices)).transpose()?;
        Ok(())
    }

    pub(in crate::backend::gpu) fn record_clear_subset(
        &self,
        recorder: &mut Recorder,
        x: &Vector,
    ) -> Result<()> {
        check_lengths(self.len, [x])?;
        self.subset.iter().try_for_each(|it| it.record_scatter(recorder, &vec![0.0; it.len()], x))
    }

    pub(super) fn check_slots(&self, slots: &[usize]) -> Result<()> {
        slots.iter().find(|&&slot| slot >= self.slot_count).map_or(Ok(()), |slot| {
            Err(Error::data(format!("a history of {} slots has no slot {slot}", self.slot_count)))
        })
    }

    /// Calls `access` for each run of one stored vector within `range` of a strip's elements in
    /// the order `[slots, 2, words]`. It receives the run's position in `range`, the stored words,
    /// and the left shift that moves the element to the high half. If it returns `true`, the
    /// words are written back.
    fn access_words(
        &self,
        device: &Device,
        strip: &Strip,
        range: Range<usize>,
        mut access: impl FnMut(usize, &mut [u32], u32) -> bool,
    ) -> Result<()> {
        let (width, mut start) = (strip.words.len(), range.start);
        while start < range.end {
            let (row, column) = (start / width, start % width);
            let (offset, shift) = (row / 2 * width + column, 16 * (row as u32 % 2));
            let mut words = vec![0; (width - column).min(range.end - start)];
            device.read(&strip.buffer, offset, &mut words)?;
            if access(start - range.start, &mut words, shift) {
                device.write(&strip.buffer, offset, &Words::new(&words))?;
            }
            start += words.len();
        }
        Ok(())
    }

    /// Passes the pairs to `visit` in f32, an array at a time, and stores its changes.
    pub(in crate::backend::gpu) fn map_to_host(
        &mut self,
        device: &Device,
        visit: &mut HostVisitor<'_>,
    ) -> Result<()> {
        for strip in &self.strips {
            let element_count = (2 * self.slot_count * strip.words.len()).max(4);
            for range in split_range(element_count, CHECKPOINT_ARRAY_LENGTH) {
                let mut values = vec![0u32; range.len()];
                self.access_words(device, strip, range.clone(), |position, words, shift| {
                    let decoded = words.iter().map(|word| word << shift & HIGH_HALF);
                    values[position..].iter_mut().zip(decoded).for_each(|(to, from)| *to = from);
                    false
                })?;
                let original = values.clone();
                visit(FloatSliceMut::F32(bytemuck::cast_slice_mut(&mut values)))?;
                if values == original {
                    continue;
                }
                self.access_words(device, strip, range, |position, words, shift| {
                    for (word, value) in words.iter_mut().zip(&values[position..]) {
                        let rounded = value.saturating_add(0x8000) & HIGH_HALF;
                        *word = *word & !(HIGH_HALF >> shift) | rounded >> shift;
                    }
                    true
                })?;
            }
        }
        Ok(())
    }
}
