//! Java strings, as UTF-16 code units.
//!
//! JNI's modified UTF-8 is not used: it encodes NUL and the characters beyond U+FFFF differently
//! from the training files, so their attributes would not be found.

use jni_sys::{JNIEnv, jstring};

use crate::Result;

/// Copies the code units of `string`. Fails if it is `null`.
///
/// # Safety
///
/// `env` must belong to the current thread, and `string` must be null or a live `String` reference.
pub unsafe fn read_string(env: *mut JNIEnv, string: jstring) -> Result<Vec<u16>> {
    if string.is_null() {
        return Err("the string argument is null".into());
    }
    // SAFETY: the caller guarantees `env` and `string`. `GetStringRegion` initialises `length` code
    // units, for which `units` has the capacity.
    unsafe {
        let functions = &(**env).v1_2;
        let length = (functions.GetStringLength)(env, string);
        let mut units = Vec::new();
        units.try_reserve_exact(length as usize)?;
        (functions.GetStringRegion)(env, string, 0, length, units.as_mut_ptr());
        units.set_len(length as usize);
        Ok(units)
    }
}

/// Creates a `String`. If the JVM is out of memory, the result is null and an exception is pending.
///
/// # Safety
///
/// `env` must belong to the current thread.
pub unsafe fn create_string(env: *mut JNIEnv, units: &[u16]) -> Result<jstring> {
    let length = units.len().try_into().map_err(|_| "the result is too long for a Java string")?;
    // SAFETY: the caller guarantees `env`, and `units` has `length` elements.
    Ok(unsafe { ((**env).v1_2.NewString)(env, units.as_ptr(), length) })
}

/// Encodes `units` as Java's UTF-8 writer does for a training file: an unpaired surrogate becomes
/// `?`. GROBID's prefix and suffix columns contain those, since it counts code units.
pub fn encode_utf8(units: &[u16]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(units.len());
    let mut remaining = units;
    while !remaining.is_empty() {
        let (ascii, rest) = remaining.split_at(find_unit(remaining, |unit| unit >= 0x80));
        bytes.extend(ascii.iter().map(|&unit| unit as u8));
        let (non_ascii, rest) = rest.split_at(find_unit(rest, |unit| unit < 0x80));
        for character in char::decode_utf16(non_ascii.iter().copied()) {
            bytes.extend_from_slice(character.unwrap_or('?').encode_utf8(&mut [0; 4]).as_bytes());
        }
        remaining = rest;
    }
    bytes
}

/// Returns the index of the first code unit that satisfies `predicate`, or the length of `units`.
#[inline]
pub fn find_unit(units: &[u16], predicate: impl Fn(u16) -> bool) -> usize {
    const CHUNK_LEN: usize = 16;
    // Without an early exit, the test of a chunk is vectorised.
    let is_skipped = |chunk: &&[u16; CHUNK_LEN]| {
        !chunk.iter().fold(false, |has_match, &unit| has_match | predicate(unit))
    };
    let start = CHUNK_LEN * units.as_chunks().0.iter().take_while(is_skipped).count();
    start + units[start..].iter().take_while(|&&unit| !predicate(unit)).count()
}
