//! The parsing parameters of one file.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use encoding_rs::Encoding;

use super::column_selection::{ColumnNames, ColumnSelection};
use super::conllu::ConlluLabel;
use crate::corpus::text::trim_blanks;
use crate::corpus::{Format, Schema, Separator, Tokenizer};
use crate::labels::SpanLabel;

#[derive(Debug, Clone)]
pub(crate) struct RowFormat {
    pub path: PathBuf,
    pub format: Format,
    pub separator: Separator,
    /// The delimiter of a table, unless blanks separate its cells.
    pub delimiter: Option<u8>,
    pub header: Option<TableHeader>,
    pub encoding: Option<&'static Encoding>,
    /// Whether a row has been read, so that the other fields are final.
    pub is_detected: bool,
    /// The valid column counts of a row.
    pub allowed_column_counts: RangeInclusive<usize>,
    /// A row with at least this many columns ends in a label; `usize::MAX` if none does.
    pub min_labelled_column_count: usize,
    /// The number of input columns in the first row.
    pub input_column_count: usize,
    /// The columns of a row; `None` if they are the inputs and then any label.
    pub selection: Option<ColumnSelection>,
    /// The names of those columns, or the keys of a JSON record.
    pub column_names: ColumnNames,
    /// As in [`Schema::index_column`].
    pub index_column: Option<usize>,
    /// The names of the labels 0, 1 and so on; empty if labels are read as they are.
    pub label_names: Vec<String>,
    pub conllu_label: ConlluLabel,
    /// Whether a JSON record has running text and character spans, rather than lists.
    pub has_character_spans: bool,
    pub tokenizer: Tokenizer,
    pub comments: bool,
    /// With `comments`, the labels of the first rows and of the model.
    pub known_labels: HashSet<Vec<u8>>,
    /// The model's labels that are not ASCII, by their NFC form; empty unless it is normalised.
    pub label_spellings: HashMap<Vec<u8>, Vec<u8>>,
    /// Whether the first row has both tabs and spaces.
    pub has_mixed_whitespace: bool,
    /// Whether a vertical tab and a form feed are whitespace, as in Wapiti.
    pub has_wapiti_whitespace: bool,
    /// As in [`Schema::is_format_forced`].
    pub is_format_forced: bool,
    /// Whether every token must have a label.
    pub requires_labels: bool,
    pub partial_labels: bool,
    pub lenient: bool,
    pub isolated: bool,
}

/// The header of a table, and its offsets in the first block that has a row.
#[derive(Debug, Clone)]
pub(crate) struct TableHeader {
    pub start: u32,
    pub end: u32,
    pub text: Vec<u8>,
}

/// How the input lines of a batch hold its tokens, which determines how to print labels with them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LineLayout<'a> {
    /// Each token has a line of columns or attributes.
    Row,
    /// Each token has a row of a table.
    Table {
        /// The byte between cells.
        delimiter: u8,
        /// Whether a column identifies the sequences, so that no blank line need end them.
        has_sequence_column: bool,
    },
    /// Each token has a line of CoNLL-U, with this field for its label.
    Conllu(&'a ConlluLabel),
    /// No token has a line of its own: the input is JSON Lines or running text, or is in memory.
    Record,
}

impl RowFormat {
    pub fn has_labels(&self) -> bool {
        self.min_labelled_column_count != usize::MAX
    }

    pub fn set_has_labels(&mut self, has_labels: bool) {
        self.min_labelled_column_count = if has_labels { 0 } else { usize::MAX };
    }

    pub fn get_sequence_column(&self) -> Option<usize> {
        self.selection.as_ref()?.sequence
    }

    pub fn get_document_column(&self) -> Option<usize> {
        self.selection.as_ref()?.document
    }

    pub fn get_line_layout(&self) -> LineLayout<'_> {
        match self.format {
            Format::Columns | Format::Items | Format::Raw => LineLayout::Row,
            Format::Table => LineLayout::Table {
                delimiter: self.delimiter.unwrap_or(b' '),
                has_sequence_column: self.get_sequence_column().is_some(),
            },
            Format::Conllu => LineLayout::Conllu(&self.conllu_label),
            Format::Jsonl | Format::Text => LineLayout::Record,
        }
    }

    /// Returns whether `record` repeats the header, as in concatenated tables.
    #[inline]
    pub fn is_repeated_header(&self, record: &[u8]) -> bool {
        *self.allowed_column_counts.start() > 1
            && self.header.as_ref().is_some_and(|header| header.text == record)
    }

    /// Returns whether `line`, which has `cells`, is a comment. A line that starts with `#` is a
    /// token if it has a row's columns, unless it could open a sequence, has no known label, and
    /// reads like `# text` or `#id=1`.
    #[inline]
    pub fn is_comment<'a>(
        &self,
        line: &[u8],
        mut cells: impl ExactSizeIterator<Item = &'a [u8]>,
        may_open_sequence: bool,
    ) -> bool {
        if !self.comments {
            return false;
        }
        let Some(text) = trim_blanks(line).strip_prefix(b"#") else { return false };
        if !self.is_detected || !self.allowed_column_counts.contains(&cells.len()) {
            return true;
        }
        let label = match &self.selection {
            Some(selection) => selection.label.and_then(|column| cells.nth(column)),
            None if cells.len() >= self.min_labelled_column_count => cells.last(),
            None => None,
        };
        let is_known =
            |label| self.known_labels.contains(label) || SpanLabel::parse(label).is_some();
        let has_words = matches!(text, [b' ', next, ..] if !next.is_ascii_punctuation());
        may_open_sequence && !label.is_some_and(is_known) && (has_words || text.contains(&b'='))
    }

    /// Replaces with a space each whitespace character that is not a
    /// [blank](crate::corpus::text::is_blank).
    pub fn normalise_whitespace<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        if !self.has_wapiti_whitespace || memchr::memchr2(0x0b, 0x0c, text).is_none() {
            return text.into();
        }
        text.iter().map(|&byte| if matches!(byte, 0x0b | 0x0c) { b' ' } else { byte }).collect()
    }

    /// Records in `schema` how a training file in this format was read.
    pub fn update_schema(&self, schema: &mut Schema) {
        ColumnNames {
            label: schema.label_column,
            inputs: schema.input_columns,
            sequence: schema.sequence_column,
        } = self.column_names.clone();
        if self.format == Format::Columns && self.selection.is_some() {
            schema.file_column_count = Some(*self.allowed_column_counts.start());
            schema.index_column = self.index_column;
        }
        schema.label_names.clone_from(&self.label_names);
        if self.has_character_spans || self.format == Format::Text {
            schema.tokenizer = Some(self.tokenizer);
        }
        schema.separator = self.separator;
        schema.comments = self.comments;
        schema.has_character_spans = self.has_character_spans;
        schema.is_format_forced = self.is_format_forced;
    }
}
