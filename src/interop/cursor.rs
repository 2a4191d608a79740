//! Bounds-checked reading of a model file, and writing of little-endian `u32` values.

use super::make_format_error;
use crate::{Error, Result};

/// The unread bytes of a file. A read past the end is an error.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a [u8]);

pub(super) fn make_truncation_error() -> Error {
    make_format_error("the file is truncated, or contains an invalid size")
}

impl<'a> Cursor<'a> {
    pub fn from_offset(bytes: &'a [u8], offset: usize) -> Result<Self> {
        bytes.get(offset..).map(Self).ok_or_else(make_truncation_error)
    }

    pub fn read_bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(make_truncation_error)
    }

    /// Reads `count` records of `N` bytes.
    pub fn read_records<const N: usize>(&mut self, count: usize) -> Result<&'a [[u8; N]]> {
        Ok(self.read_bytes(count.saturating_mul(N))?.as_chunks().0)
    }

    /// Reads `count` little-endian `u32` values.
    pub fn read_u32_list(
        &mut self,
        count: usize,
    ) -> Result<impl ExactSizeIterator<Item = usize> + use<'a>> {
        Ok(self.read_records(count)?.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize))
    }

    /// Reads `N` little-endian `u32` values.
    pub fn read_u32_array<const N: usize>(&mut self) -> Result<[usize; N]> {
        let records = self.read_records(N)?;
        Ok(std::array::from_fn(|index| u32::from_le_bytes(records[index]) as usize))
    }

    /// Reads a line without its newline. Fails if there is no newline.
    #[inline]
    pub fn read_line(&mut self) -> Result<&'a [u8]> {
        let length = memchr::memchr(b'\n', self.0).ok_or_else(make_truncation_error)?;
        Ok(&self.read_bytes(length + 1)?[..length])
    }

    /// Consumes `byte` if it is the next byte, and returns whether it was.
    #[inline]
    pub fn consume_byte(&mut self, byte: u8) -> bool {
        self.0.strip_prefix(&[byte]).map(|rest| self.0 = rest).is_some()
    }

    /// Reads a decimal integer of 1 to 18 digits.
    #[inline]
    pub fn read_decimal(&mut self) -> Option<u64> {
        let (mut number, mut digit_count) = (0_u64, 0);
        while let Some(digit @ b'0'..=b'9') = self.0.get(digit_count) {
            number = number.wrapping_mul(10).wrapping_add((digit - b'0').into());
            digit_count += 1;
        }
        self.0 = &self.0[digit_count..];
        (1..=18).contains(&digit_count).then_some(number)
    }

    /// Reads a decimal integer followed by `terminator`.
    #[inline]
    pub fn read_terminated_decimal(&mut self, terminator: u8) -> Option<u64> {
        self.read_decimal().filter(|_| self.consume_byte(terminator))
    }

    pub fn read_f64(&mut self) -> Result<f64> {
        Ok(f64::from_le_bytes(self.read_records(1)?[0]))
    }
}

/// Appends `values` as little-endian `u32`. Values are truncated, so the caller must check that the
/// final file size is within the format's limit.
pub(super) fn append_u32s(out: &mut Vec<u8>, values: impl IntoIterator<Item = usize>) {
    out.extend(values.into_iter().flat_map(|value| (value as u32).to_le_bytes()));
}

/// Overwrites the bytes at `offset` with `values` as little-endian `u32`.
pub(super) fn overwrite_u32s(
    out: &mut [u8],
    offset: usize,
    values: impl IntoIterator<Item = usize>,
) {
    for (slot, value) in out[offset..].as_chunks_mut().0.iter_mut().zip(values) {
        *slot = (value as u32).to_le_bytes();
    }
}
