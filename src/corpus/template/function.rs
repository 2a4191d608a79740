//! The string functions that a macro applies to its field.

use std::fmt::Write;

use regex::bytes::{Regex, RegexBuilder};

use super::standard_regex::StandardRegex;
use super::wapiti_match::{AtomPattern, ByteClass, Quantifier};
use crate::support::error::Diagnostic;

/// A function of one field.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Function {
    pub operation: Operation,
    /// The character unit for lowercasing the result; `None` preserves its case.
    pub lowercase: Option<CharacterUnit>,
}

/// Whether text is processed as bytes or as Unicode characters.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum CharacterUnit {
    Byte,
    Character,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Operation {
    Copy,
    Test(Pattern),
    Match(Pattern),
    /// `%m` in Wapiti's dialect, for a pattern whose reported length can exceed its match. A result
    /// that extends past the field ends in NUL, at which Wapiti truncates the attribute.
    OverrunningMatch(Pattern),
    StandardTest(StandardRegex),
    StandardMatch(StandardRegex),
    Prefix(usize),
    Suffix(usize),
    /// The word shape, in which runs of one class are cut to this length.
    Shape(usize),
}

impl Function {
    pub fn is_identity(&self) -> bool {
        self.operation == Operation::Copy && self.lowercase.is_none()
    }

    /// Replaces `output` with the result of the function on `field`.
    pub fn apply(&self, field: &[u8], output: &mut Vec<u8>) {
        output.clear();
        let mut character_starts = (0..field.len()).filter(|&offset| field[offset] & 0xc0 != 0x80);
        let mut is_past_end = false;
        output.extend_from_slice(match &self.operation {
            Operation::Copy => field,
            Operation::Test(pattern) if pattern.regex.is_match(field) => b"true",
            Operation::StandardTest(regex) if regex.is_match(field) => b"true",
            Operation::Test(_) | Operation::StandardTest(_) => b"false",
            Operation::StandardMatch(regex) => regex.find(field).unwrap_or_default(),
            Operation::Match(pattern) => {
                pattern.regex.find(field).map_or(&[], |found| found.as_bytes())
            }
            Operation::OverrunningMatch(pattern) => {
                let range = pattern.atoms.find_reported_range(field).unwrap_or_default();
                is_past_end = range.end > field.len();
                &field[range.start..range.end.min(field.len())]
            }
            Operation::Prefix(count) => {
                &field[..character_starts.nth(*count).unwrap_or(field.len())]
            }
            Operation::Suffix(count) => &field[character_starts.nth_back(count - 1).unwrap_or(0)..],
            Operation::Shape(_) => b"",
        });
        output.extend(is_past_end.then_some(0));
        if let Operation::Shape(max_run_length) = self.operation {
            write_word_shape(field, max_run_length, output);
        }
        match self.lowercase {
            Some(CharacterUnit::Character) if !output.is_ascii() => {
                for chunk in std::mem::take(output).utf8_chunks() {
                    output.extend_from_slice(chunk.valid().to_lowercase().as_bytes());
                    output.extend_from_slice(chunk.invalid());
                }
            }
            Some(_) => output.make_ascii_lowercase(),
            None => {}
        }
    }
}

/// Writes the class of each character, cutting runs of one class to `max_run_length`. If that is 1,
/// `McCoy-42` gives `XxXx-d`.
fn write_word_shape(field: &[u8], max_run_length: usize, output: &mut Vec<u8>) {
    let (mut previous_class, mut run_length) = (None, 0);
    for character in String::from_utf8_lossy(field).chars() {
        let class = match character {
            _ if character.is_lowercase() => 'x',
            _ if character.is_uppercase() => 'X',
            _ if character.is_numeric() => 'd',
            _ if character.is_alphabetic() => 'a',
            _ => character,
        };
        run_length = if previous_class.replace(class) == Some(class) { run_length + 1 } else { 1 };
        if run_length <= max_run_length {
            output.extend_from_slice(class.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }
}

/// A regex in Wapiti's syntax, translated for the linear-time `regex` crate, which selects the same
/// match as Wapiti's backtracking matcher.
#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    regex: Regex,
    /// Meaningful only for [`CharacterUnit::Byte`], apart from its quantifiers.
    atoms: AtomPattern,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}

impl Pattern {
    /// Returns whether the pattern has no wildcard or character class. Those match differently on
    /// bytes and on characters.
    pub fn is_literal(&self) -> bool {
        !self.regex.as_str().contains(['.', '['])
    }

    /// Returns whether Wapiti's `%m` can give more text than the pattern matches.
    pub fn can_overrun(&self) -> bool {
        self.atoms.can_overrun()
    }

    pub fn new(source: &[u8], unit: CharacterUnit) -> Result<Self, Diagnostic> {
        let symbols: Vec<char> = match unit {
            CharacterUnit::Byte => source.iter().copied().map(char::from).collect(),
            CharacterUnit::Character => String::from_utf8_lossy(source).chars().collect(),
        };
        let mut symbols = symbols.into_iter().peekable();
        let mut translated = String::from(symbols.next_if_eq(&'^').map_or("", |_| r"\A"));
        let mut atoms =
            AtomPattern { is_start_anchored: !translated.is_empty(), ..AtomPattern::default() };
        while let Some(symbol) = symbols.next() {
            let mut class = ByteClass::Literal(symbol as u8);
            match symbol {
                '$' if symbols.peek().is_none() => {
                    translated.push_str(r"\z");
                    atoms.is_end_anchored = true;
                    break;
                }
                '.' => {
                    translated.push('.');
                    class = ByteClass::Any;
                }
                '*' | '?' => {
                    let message = format!("`{symbol}` in the regex has nothing to repeat");
                    return Err(Diagnostic::new(
                        message,
                        format!("write `\\{symbol}` to match it"),
                    ));
                }
                '\\' => {
                    let escaped = symbols.next().unwrap_or('\\');
                    let set = get_character_class(escaped.to_ascii_lowercase(), unit);
                    class = set.map_or(ByteClass::Literal(escaped as u8), |_| {
                        ByteClass::Named(escaped as u8)
                    });
                    match set {
                        Some(set) if escaped.is_lowercase() => translated += &format!("[{set}]"),
                        Some(set) => translated += &format!("[^{set}]"),
                        None => push_literal(escaped, unit, &mut translated),
                    }
                }
                _ => push_literal(symbol, unit, &mut translated),
            }
            let (suffix, quantifier) = match symbols.next_if(|next| matches!(next, '*' | '?')) {
                Some('*') => ("*?", Quantifier::Lazy),
                Some(_) => ("?", Quantifier::Optional),
                None => ("", Quantifier::One),
            };
            translated.push_str(suffix);
            atoms.atoms.push((class, quantifier));
        }
        let mut builder = RegexBuilder::new(&translated);
        builder
            .unicode(unit == CharacterUnit::Character)
            .dot_matches_new_line(true)
            .size_limit(10 << 20);
        let message = "the regex compiles to more than the limit of 10 MiB";
        let make_size_diagnostic = |_| Diagnostic::new(message, "split it over several lines");
        builder.build().map(|regex| Self { regex, atoms }).map_err(make_size_diagnostic)
    }
}

fn push_literal(symbol: char, unit: CharacterUnit, translated: &mut String) {
    // Writing to a string cannot fail.
    let _ = match unit {
        CharacterUnit::Byte => write!(translated, r"\x{:02x}", u32::from(symbol)),
        CharacterUnit::Character => write!(translated, r"\x{{{:x}}}", u32::from(symbol)),
    };
}

fn get_character_class(letter: char, unit: CharacterUnit) -> Option<&'static str> {
    let (ascii, unicode) = match letter {
        'a' => ("[:alpha:]", r"\p{Alphabetic}"),
        'd' => ("[:digit:]", r"\p{Nd}"),
        'l' => ("[:lower:]", r"\p{Lowercase}"),
        'u' => ("[:upper:]", r"\p{Uppercase}"),
        'w' => ("[:alnum:]", r"\p{Alphabetic}\p{Nd}"),
        'p' => ("[:punct:]", r"\p{P}\p{S}"),
        's' => ("[:space:]", r"\s"),
        _ => return None,
    };
    Some(if unit == CharacterUnit::Byte { ascii } else { unicode })
}
