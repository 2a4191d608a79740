//! Conversion of text to Unicode Normalization Form C (NFC).

use std::borrow::Cow;

use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc, is_nfc_quick};

/// The number of bytes that are tested together, without a branch.
const CHUNK_BYTES: usize = 32;

/// Returns whether `byte` starts a UTF-8 character that may take part in normalisation. That
/// excludes everything below U+0300, U+0400 to U+047F (Cyrillic) and U+4000 to U+9FFF (Han).
#[inline]
fn needs_lookup(byte: u8) -> bool {
    (byte >= 0xcc) & (byte & 0xfe != 0xd0) & (byte.wrapping_sub(0xe4) > 5)
}

/// Returns `true` only if every substring of `text` is in NFC. Bytes that are not UTF-8 are ignored.
pub(crate) fn is_stable_under_nfc(text: &[u8]) -> bool {
    let is_stable_at = |offset: usize| {
        let bytes = &text[offset..text.len().min(offset + text[offset].leading_ones() as usize)];
        str::from_utf8(bytes).unwrap_or_default().chars().all(|character| {
            canonical_combining_class(character) == 0
                && is_nfc_quick(std::iter::once(character)) == IsNormalized::Yes
        })
    };
    text.is_ascii()
        || text.chunks(CHUNK_BYTES).zip((0..).step_by(CHUNK_BYTES)).all(|(chunk, start)| {
            !chunk.iter().fold(false, |found, &byte| found | needs_lookup(byte))
                || (start..).zip(chunk).all(|(at, &byte)| !needs_lookup(byte) || is_stable_at(at))
        })
}

/// Converts `text` to NFC. The result is borrowed if `text` is in NFC already, or is not UTF-8.
pub(crate) fn to_nfc(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().any(|&byte| needs_lookup(byte))
        && let Ok(text) = str::from_utf8(text)
        && !is_nfc(text)
    {
        return text.nfc().collect::<String>().into_bytes().into();
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_that_skip_the_lookup_are_stable() {
        for character in '\0'..='\u{ffff}' {
            if !needs_lookup(character.encode_utf8(&mut [0; 4]).as_bytes()[0]) {
                assert_eq!(is_nfc_quick(std::iter::once(character)), IsNormalized::Yes);
                assert_eq!(canonical_combining_class(character), 0);
            }
        }
    }

    #[test]
    fn decomposed_text_is_detected_at_any_offset() {
        for padding_bytes in 0..2 * CHUNK_BYTES {
            for (decomposed, composed) in [("e\u{308}", "ë"), ("\u{1112}\u{1161}", "하")] {
                let [decomposed, composed] =
                    [decomposed, composed].map(|text| " ".repeat(padding_bytes) + text);
                assert!(!is_stable_under_nfc(decomposed.as_bytes()));
                assert!(is_stable_under_nfc(composed.as_bytes()));
                assert_eq!(to_nfc(decomposed.as_bytes()), composed.as_bytes());
            }
        }
        assert!(is_stable_under_nfc(b"\xff\xe3\x80"));
    }
}
