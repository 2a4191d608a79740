//! Fixed-width copying, searching and hashing of short strings.
//!
//! Most tokens are a few bytes long, with lengths that defeat branch prediction. Loading a fixed
//! number of bytes and masking the excess is several times faster than a loop or a library call.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::u8x16;

use super::fixed_key_map::FixedKeyMap;

/// Loads `N` bytes of `text` from `start`, zero-padded past the end of `text`.
#[inline]
fn load_padded<const N: usize>(text: &[u8], start: usize) -> [u8; N] {
    let rest = &text[start..];
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    })
}

/// Appends `text[range]` to `output`.
#[inline]
pub(crate) fn append_range(text: &[u8], range: Range<usize>, output: &mut Vec<u8>) {
    let length = range.end - range.start;
    match text[range.start..].first_chunk::<16>() {
        Some(chunk) if length <= 16 => {
            let end = output.len() + length;
            output.extend_from_slice(chunk);
            output.truncate(end);
        }
        _ => output.extend_from_slice(&text[range]),
    }
}

/// The number of bytes per match mask.
const MASK_BYTES: usize = 32;

/// Returns a mask in which bit `i` is set if `text[start + i]` is in `needles`, for
/// `i < MASK_BYTES`.
#[inline(always)]
fn compute_match_mask<const N: usize>(text: &[u8], start: usize, needles: [u8; N]) -> u64 {
    // Use the target's baseline SIMD: runtime dispatch would cost more than the comparison.
    #[cfg(target_arch = "x86_64")]
    let simd = fearless_simd::Level::baseline().as_sse2().expect("every x86-64 has SSE2");
    #[cfg(target_arch = "aarch64")]
    let simd = fearless_simd::Level::baseline().as_neon().expect("every AArch64 has NEON");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let simd = fearless_simd::Fallback::new();
    let mut mask = 0;
    for (half_index, half) in
        load_padded::<MASK_BYTES>(text, start).as_chunks::<16>().0.iter().enumerate()
    {
        let half = u8x16::from_slice(simd, half);
        let equal = needles.map(|byte| half.simd_eq(u8x16::splat(simd, byte)));
        mask |= equal.into_iter().fold(equal[0], |any, equal| any | equal).to_bitmask()
            << (16 * half_index);
    }
    mask
}

/// Iterates over the offsets of `needles` in `text[range]`. Matches are usually too close together
/// for `memchr` to be efficient.
#[inline(always)]
pub(crate) fn find_byte_offsets<const N: usize>(
    text: &[u8],
    range: Range<usize>,
    needles: [u8; N],
) -> impl Iterator<Item = usize> {
    let (mut next_start, mut mask) = (range.start, 0u64);
    std::iter::from_fn(
        #[inline(always)]
        move || {
            while mask == 0 {
                let remaining =
                    range.end.checked_sub(next_start).filter(|&remaining| remaining > 0)?;
                mask = compute_match_mask(text, next_start, needles)
                    & ((1 << remaining.min(MASK_BYTES)) - 1);
                next_start += MASK_BYTES;
            }
            let offset = next_start - MASK_BYTES + mask.trailing_zeros() as usize;
            mask &= mask - 1;
            Some(offset)
        },
    )
}

/// The length of the longest string that a [`ShortStringMap`] stores.
pub(crate) const MAX_SHORT_BYTES: usize = 15;

/// Maps strings of up to [`MAX_SHORT_BYTES`] to ids. The key packs the bytes and the length.
#[derive(Default)]
pub(crate) struct ShortStringMap(FixedKeyMap<4>);

#[inline]
fn pack_key(text: &[u8], range: Range<usize>) -> Option<[u32; 4]> {
    let length = Some(range.end - range.start).filter(|&length| length <= MAX_SHORT_BYTES)?;
    // A load is cheaper than a variable shift of 128 bits.
    const MASKS: [u128; MAX_SHORT_BYTES + 1] = {
        let (mut masks, mut length) = ([0; _], 0);
        while length <= MAX_SHORT_BYTES {
            masks[length] = (1 << (8 * length)) - 1;
            length += 1;
        }
        masks
    };
    let bytes = u128::from_le_bytes(load_padded(text, range.start)) & MASKS[length];
    Some(bytemuck::cast(bytes | (length as u128) << 120))
}

impl ShortStringMap {
    /// See [`FixedKeyMap::prefetch`].
    #[inline]
    pub fn prefetch(&self, text: &[u8], range: Range<usize>) {
        pack_key(text, range).into_iter().for_each(|key| self.0.prefetch(key));
    }

    /// Returns the id of `text[range]`. Short strings are cached as by
    /// [`FixedKeyMap::get_or_insert_with`]; for longer ones `resolve_id` is called every time.
    #[inline(always)]
    pub fn get_or_insert_with(
        &mut self,
        text: &[u8],
        range: Range<usize>,
        resolve_id: impl FnOnce(&[u8]) -> u32,
    ) -> u32 {
        match pack_key(text, range.clone()) {
            Some(key) => self.0.get_or_insert_with(key, || resolve_id(&text[range])),
            None => resolve_id(&text[range]),
        }
    }
}
