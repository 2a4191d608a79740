//! Translates a template and its attribute names to another dialect.
//!
//! Dialects differ in the first byte of a line, and in the boundary tokens that a macro reads
//! outside the sequence. The text of a boundary token may also occur in a real token, and an
//! attribute name does not record which it was, so the name gets one translation per
//! interpretation.

use std::borrow::Cow;

use memchr::memmem;

use super::function::Operation;
use super::{Dialect, Line, Macro, Position, Template};
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::support::error::escape_for_display;

/// Maximum number of translations of one attribute name.
const MAX_TRANSLATIONS: usize = 1 << 12;

/// Why a translation is impossible, as a phrase to follow the target tool's name in an error
/// message.
type UnsupportedFeature = String;

/// A translated template, and the rules for translating its attribute names.
pub(crate) struct DialectTranslation {
    /// The template lines in the target dialect.
    pub lines: Vec<Vec<u8>>,
    dialect: Dialect,
    /// Whether the original first byte is kept after the target dialect's. This is required if two
    /// different first bytes would otherwise translate to the same one.
    keeps_first_byte: bool,
    /// Each boundary token that the template reads, in the source and in the target dialect.
    boundaries: Vec<(String, String)>,
}

/// Iterates over the distances outside a sequence at which `macro_call` can read.
fn iter_boundary_distances(macro_call: &Macro) -> impl Iterator<Item = isize> {
    let max_distance = match macro_call.position {
        Position::Relative(row) => row,
        Position::Absolute(0) => -1,
        Position::Absolute(position) => position - position.signum(),
    };
    (max_distance.min(0)..=max_distance.max(0)).filter(|&distance| distance != 0)
}

fn count_whitespace(text: &[u8]) -> usize {
    text.iter().filter(|byte| matches!(byte, b' ' | b'\t')).count()
}

impl Line {
    /// Returns whether this line might generate `name` from tokens without whitespace.
    fn may_generate(&self, name: &[u8]) -> bool {
        let literals = self.literals.concat();
        match self.macros.is_empty() {
            true => name == literals,
            false => {
                name.starts_with(&self.literals[0])
                    && name.len() >= literals.len()
                    && count_whitespace(name) == count_whitespace(&literals)
            }
        }
    }

    /// Returns the text after the first byte. If all macros are identity macros, they are rewritten
    /// in the syntax common to all dialects.
    fn translate_suffix(&self) -> Vec<u8> {
        if !self.macros.iter().all(|macro_call| macro_call.function.is_identity()) {
            return self.text[1..].to_vec();
        }
        let mut text = self.literals[0][1..].to_vec();
        for (Macro { position, column, .. }, literal) in self.macros.iter().zip(&self.literals[1..])
        {
            text.extend(match position {
                Position::Relative(row) => format!("%x[{row},{column}]").into_bytes(),
                Position::Absolute(row) => format!("%x[@{row},{column}]").into_bytes(),
            });
            text.extend(literal);
        }
        text
    }

    /// Returns whether this line in `dialects[0]` computes the same values as `other` in
    /// `dialects[1]`.
    fn is_equivalent_to(&self, other: &Self, dialects: [Dialect; 2]) -> bool {
        self.macros.iter().zip(&other.macros).all(|(source, target)| {
            let is_unit_independent = match &source.function.operation {
                Operation::Match(pattern) | Operation::OverrunningMatch(pattern)
                    if pattern.can_overrun() =>
                {
                    false
                }
                Operation::Test(pattern) | Operation::Match(pattern) => {
                    let has_quantifier = self.text.iter().any(|byte| matches!(byte, b'?' | b'*'));
                    pattern.is_literal() && (self.text.is_ascii() || !has_quantifier)
                }
                _ => true,
            };
            let is_equal_at = |distance| {
                let mut results = [Vec::new(), Vec::new()];
                for ((macro_call, dialect), output) in
                    [source, target].iter().zip(dialects).zip(&mut results)
                {
                    macro_call
                        .function
                        .apply(dialect.format_boundary_token(distance).as_bytes(), output);
                }
                results[0] == results[1]
            };
            source.position == target.position
                && source.function.lowercase.is_none()
                && is_unit_independent
                && (source.function.is_identity()
                    || iter_boundary_distances(source).all(is_equal_at))
        })
    }
}

impl Template {
    /// Counts the lines that might generate `name` from tokens without whitespace.
    pub(crate) fn count_generating_lines(&self, name: &[u8]) -> usize {
        self.lines.iter().filter(|line| line.may_generate(name)).count()
    }

    /// Returns a predicate for attribute names that have more `whitespace` than any line's
    /// literals, and so were generated from a token that contains it.
    pub(crate) fn make_whitespace_predicate(
        &self,
        whitespace: &'static [u8],
    ) -> impl Fn(&[u8]) -> bool + use<> {
        let count_whitespace =
            move |text: &[u8]| text.iter().filter(|byte| whitespace.contains(byte)).count();
        let max_whitespace_count = self
            .lines
            .iter()
            .map(|line| count_whitespace(&line.literals.concat()))
            .max()
            .unwrap_or(0);
        move |name| count_whitespace(name) > max_whitespace_count
    }

    /// Translates the template to `dialect`, which must be [`Dialect::Wapiti`] or
    /// [`Dialect::Crfpp`].
    pub(crate) fn translate_dialect(
        &self,
        dialect: Dialect,
    ) -> Result<DialectTranslation, UnsupportedFeature> {
        let has_first_byte = |byte: u8| self.lines.iter().any(|line| line.text[0] == byte);
        let has_collision = |first_bytes: &[u8; 2]| {
            let has_combined_line = dialect == Dialect::Crfpp && has_first_byte(b'*');
            first_bytes.iter().filter(|&&byte| has_first_byte(byte)).count()
                + usize::from(has_combined_line)
                > 1
        };
        let keeps_first_byte = has_collision(b"Uu") || has_collision(b"Bb");
        let mut translation = DialectTranslation {
            lines: Vec::new(),
            dialect,
            keeps_first_byte,
            boundaries: Vec::new(),
        };
        for line in self.lines.iter() {
            if !line.is_field_local() {
                let feature = if line.value.is_some() { "real values" } else { "lexicons" };
                let text = escape_for_display(&line.text);
                return Err(format!("does not support the {feature} of the line `{text}`"));
            }
            let is_edge = line.has_kind[EDGES] || line.is_transition_line;
            let kinds = [(line.has_kind[NODES], false), (is_edge, true)]
                .into_iter()
                .filter(|&(is_generated, _)| is_generated);
            let mut prefixes = Vec::from_iter(
                kinds.map(|(_, is_edge)| translation.translate_first_byte(line.text[0], is_edge)),
            );
            prefixes.dedup();
            for text in
                prefixes.into_iter().map(|prefix| [prefix, line.translate_suffix()].concat())
            {
                let is_equivalent = Self::from_lines([&text], dialect).is_ok_and(|parsed| {
                    dialect == self.dialect
                        || line.is_equivalent_to(&parsed.lines[0], [self.dialect, dialect])
                });
                if !is_equivalent {
                    return Err(format!(
                        "has other rules for the line `{}`",
                        escape_for_display(&line.text)
                    ));
                }
                translation.lines.push(text);
            }
            let identity_macros =
                line.macros.iter().filter(|macro_call| macro_call.function.is_identity());
            let pairs = identity_macros.flat_map(iter_boundary_distances).map(|distance| {
                (
                    self.dialect.format_boundary_token(distance),
                    dialect.format_boundary_token(distance),
                )
            });
            for pair in pairs.filter(|pair| pair.0 != pair.1) {
                match translation.boundaries.iter().find(|existing| existing.1 == pair.1) {
                    None => translation.boundaries.push(pair),
                    Some(existing) if existing.0 == pair.0 => {}
                    Some(existing) => {
                        return Err(format!(
                            "reads both {} and {} as {}",
                            existing.0, pair.0, pair.1
                        ));
                    }
                }
            }
        }
        Ok(translation)
    }
}

impl DialectTranslation {
    /// Returns the replacement for `first_byte` in a node attribute, or in an edge attribute if
    /// `is_edge`.
    fn translate_first_byte(&self, first_byte: u8, is_edge: bool) -> Vec<u8> {
        let target_byte = match (self.dialect, is_edge) {
            (Dialect::Wapiti, _) if first_byte == b'*' => return vec![first_byte],
            (Dialect::Wapiti, false) => b'u',
            (Dialect::Wapiti, true) => b'b',
            (_, false) => b'U',
            (_, true) => b'B',
        };
        if self.keeps_first_byte { vec![target_byte, first_byte] } else { vec![target_byte] }
    }

    /// Returns `name` with its first byte translated to the target dialect.
    pub fn translate_prefix<'a>(&self, name: &'a [u8], is_edge: bool) -> Cow<'a, [u8]> {
        match name
            .split_first()
            .map(|(&first_byte, rest)| (self.translate_first_byte(first_byte, is_edge), rest))
        {
            Some((prefix, rest)) if prefix != name[..1] => [&prefix, rest].concat().into(),
            _ => name.into(),
        }
    }

    /// Replaces `translations` with every possible form of `name` in the target dialect.
    pub fn translate_attribute<'a>(
        &self,
        name: &'a [u8],
        is_edge: bool,
        translations: &mut Vec<Cow<'a, [u8]>>,
    ) -> Result<(), UnsupportedFeature> {
        translations.clear();
        translations.push(self.translate_prefix(name, is_edge));
        if !name.contains(&b'_') {
            return Ok(());
        }
        let prefix_growth = translations[0].len() - name.len();
        for (source, target) in &self.boundaries {
            if memmem::find(name, target.as_bytes()).is_some() {
                return Err(format!(
                    "would interpret part of `{}` as a boundary token",
                    escape_for_display(name)
                ));
            }
            // A boundary token that both dialects can read has the same length in both.
            for offset in
                memmem::find_iter(name, source.as_bytes()).map(|offset| offset + prefix_growth)
            {
                let candidates = translations
                    .iter()
                    .filter(|translation| translation[offset..].starts_with(source.as_bytes()));
                let replace_boundary = |old: &Cow<'_, [u8]>| {
                    [&old[..offset], target.as_bytes(), &old[offset + source.len()..]].concat()
                };
                let replaced = Vec::from_iter(candidates.map(replace_boundary));
                translations.extend(replaced.into_iter().map(Cow::Owned));
                if translations.len() > MAX_TRANSLATIONS {
                    return Err(format!(
                        "would need more than {MAX_TRANSLATIONS} names for the attribute `{}`",
                        escape_for_display(name)
                    ));
                }
            }
        }
        Ok(())
    }
}
