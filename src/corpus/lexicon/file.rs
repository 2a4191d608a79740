//! Reads a lexicon from a text file.

use std::borrow::Cow;
use std::path::Path;

use super::{Lexicon, LexiconBuilder, is_name_character, split_entry};
use crate::corpus::text::read_text_file;
use crate::support::error::{Diagnostic, format_count};
use crate::support::limits::MAX_LEXICON_BYTES;
use crate::{Error, Result};

/// A file with this many categories may have fewer phrases, since a phrase can be ambiguous.
const MAX_UNCHECKED_CATEGORIES: usize = 3;

impl Lexicon {
    /// Reads a file that has one entry a line, as [`Self::new`] takes them. The lexicon's name is
    /// the file's name up to its first dot, with `_` for each character that a name cannot contain.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes =
            read_text_file(path, "lexicon", MAX_LEXICON_BYTES, Diagnostic::into_line_error)?;
        let terminator = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines = (1..).zip(bytes.split(|&byte| byte == terminator));
        let lines = lines.filter(|(_, line)| !line.trim_ascii().is_empty());
        let mut builder = LexiconBuilder::default();
        for (line_number, line) in lines.clone() {
            let make_error = |it: Diagnostic| it.into_line_error(path, line_number, line);
            let Some(entry) = str::from_utf8(line).ok().filter(|it| !it.contains('\0')) else {
                let message = "the line is not valid UTF-8, or contains a NUL";
                return Err(make_error(Diagnostic::new(message, "save the lexicon as UTF-8")));
            };
            let (phrase, category) = split_entry(entry);
            builder
                .add_entry(&unquote_cell(phrase), &unquote_cell(category))
                .map_err(make_error)?;
        }
        if let Some((line_number, line)) = lines.clone().last()
            && let Some(layout) = describe_foreign_layout(lines.map(|(_, line)| line.trim_ascii()))
        {
            let help = "write one phrase a line, optionally followed by a tab and a category; put \
                        a phrase in double quotes if it contains such a separator";
            let diagnostic = Diagnostic::new(format!("the lexicon looks like {layout}"), help);
            return Err(diagnostic.into_line_error(path, line_number, line));
        }
        let stem = path.file_prefix().unwrap_or_default().to_string_lossy();
        let category_count = builder.categories.as_strings().len();
        let lexicon = builder.finish(stem.replace(|it| !is_name_character(it), "_"));
        let lexicon = lexicon.ok_or_else(|| Error::file(path, "the lexicon has no entries"))?;
        if category_count > lexicon.get_phrase_count().max(MAX_UNCHECKED_CATEGORIES) {
            let message = format!(
                "the lexicon has {category_count} categories for only {}, so its columns look \
                 swapped; write the phrase before the tab, and the category after it",
                format_count(lexicon.get_phrase_count(), "phrase")
            );
            return Err(Error::file(path, message));
        }
        Ok(lexicon)
    }
}

/// Removes the double quotes in which a spreadsheet saves a cell.
fn unquote_cell(cell: &str) -> Cow<'_, str> {
    match cell.strip_circumfix('"', '"') {
        Some(text) => text.replace("\"\"", "\"").into(),
        None => cell.into(),
    }
}

/// Names the format of `lines` if it is one whose lines would be read as phrases that never match.
fn describe_foreign_layout<'a>(
    lines: impl Iterator<Item = &'a [u8]> + Clone,
) -> Option<&'static str> {
    let is_majority = |predicate: &dyn Fn(&[u8]) -> bool| {
        2 * lines.clone().filter(|line| predicate(line)).count() > lines.clone().count()
    };
    let has_delimiter = |line: &[u8], delimiter: u8| {
        let mut is_quoted = false;
        !line.contains(&b'\t')
            && line.iter().enumerate().any(|(offset, &byte)| {
                is_quoted ^= byte == b'"';
                // In a phrase such as `Paris, France`, a space follows the comma.
                byte == delimiter
                    && !is_quoted
                    && (delimiter != b',' || line.get(offset + 1) != Some(&b' '))
            })
    };
    let (first_line, last_line) = (lines.clone().next()?, lines.clone().last()?);
    if matches!(first_line, [b'[' | b'{'] | [b'[' | b'{', b'"' | b'{', ..])
        && matches!(last_line.last(), Some(b']' | b'}'))
    {
        return Some("JSON");
    }
    let layouts = [
        (b',', "comma-separated values"),
        (b';', "semicolon-separated values"),
        (b'|', "values separated by `|`"),
    ];
    let layout = layouts.into_iter().find(|it| is_majority(&|line| has_delimiter(line, it.0)));
    layout.map(|(_, description)| description)
}
