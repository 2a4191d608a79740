//! The match length that Wapiti's `%m` reports, which can exceed the length of the match.
//!
//! Wapiti adds 1 to the length for each atom that it tries, and subtracts only 1 when the branch of
//! a `?` fails. So `\d?\d\d` on `10th` has the length 4. With f(i, p) = (whether atoms i.. match at
//! byte p, the change of the length), and f(end, p) = (true, 0):
//!
//! ```text
//! x    x matches at p:  1 + f(i+1, p+1)              otherwise (false, 1)
//! x*   f(i+1, p) if that matches;  else as x, but with 1 + f(i, p+1)
//! x?   x matches at p:  1 + f(i+1, p+1) if that matches;  else its change + f(i+1, p)
//!      otherwise f(i+1, p)
//! ```
//!
//! The table is filled from the last byte backwards, so the time is atoms × bytes.

use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Quantifier {
    One,
    Optional,
    Lazy,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum ByteClass {
    Any,
    Literal(u8),
    /// The letter after the backslash. Upper case is the complement.
    Named(u8),
}

impl ByteClass {
    fn contains(self, byte: u8) -> bool {
        let letter = match self {
            Self::Any => return true,
            Self::Literal(literal) => return byte == literal,
            Self::Named(letter) => letter,
        };
        let is_member = match letter.to_ascii_lowercase() {
            b'a' => byte.is_ascii_alphabetic(),
            b'd' => byte.is_ascii_digit(),
            b'l' => byte.is_ascii_lowercase(),
            b'u' => byte.is_ascii_uppercase(),
            b'w' => byte.is_ascii_alphanumeric(),
            b'p' => byte.is_ascii_punctuation(),
            _ => byte.is_ascii_whitespace() || byte == 0x0b,
        };
        is_member == letter.is_ascii_lowercase()
    }
}

/// A regex as a list of atoms.
#[derive(Debug, Clone, Default)]
pub(super) struct AtomPattern {
    pub atoms: Vec<(ByteClass, Quantifier)>,
    pub is_start_anchored: bool,
    pub is_end_anchored: bool,
}

impl AtomPattern {
    /// Returns whether the reported length can differ from the length of the match.
    pub fn can_overrun(&self) -> bool {
        let quantifiers = self.atoms.iter().map(|atom| atom.1);
        quantifiers
            .skip_while(|&it| it != Quantifier::Optional)
            .any(|it| it != Quantifier::Optional)
    }

    /// Returns the range that Wapiti copies from `field`, which may extend past its end.
    pub fn find_reported_range(&self, field: &[u8]) -> Option<Range<usize>> {
        let atom_count = self.atoms.len();
        let mut current = vec![(false, 0usize); atom_count + 1];
        let (mut next, mut found) = (current.clone(), None);
        let add_length = |(is_match, length): (bool, usize), more: usize| {
            (is_match, length.saturating_add(more))
        };
        for position in (0..=field.len()).rev() {
            current[atom_count] = (!self.is_end_anchored || position == field.len(), 0);
            for (index, &(class, quantifier)) in self.atoms.iter().enumerate().rev() {
                let can_consume = field.get(position).is_some_and(|&byte| class.contains(byte));
                let (skipped, consumed) = (current[index + 1], next[index + 1]);
                current[index] = match (quantifier, can_consume) {
                    (Quantifier::Lazy, _) if skipped.0 => skipped,
                    (Quantifier::Lazy, true) => add_length(next[index], 1),
                    (Quantifier::Optional, false) => skipped,
                    (Quantifier::Optional, true) if !consumed.0 => add_length(skipped, consumed.1),
                    (_, true) => add_length(consumed, 1),
                    (_, false) => (false, 1),
                };
            }
            if let (true, length) = current[0]
                && (position == 0 || !self.is_start_anchored)
            {
                found = Some(position..position.saturating_add(length));
            }
            std::mem::swap(&mut current, &mut next);
        }
        found
    }
}
