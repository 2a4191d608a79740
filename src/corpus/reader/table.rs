//! Splits the records of a table, which is CSV or TSV with a header, into cells.
//!
//! Quoting follows RFC 4180. Many files are written without any quoting, though, and have `"` as a
//! token; such a line is recognised by having the header's number of cells as it stands.

use csv_core::{ReadRecordResult, ReaderBuilder, Terminator};

use super::RowFormat;
use super::batch::CompactRange;
use super::parse::{Parser, iter_line_ranges, split_fields};
use crate::corpus::storage::short_string::find_byte_offsets;
use crate::corpus::text::trim_blanks;
use crate::corpus::{Format, Separator};
use crate::support::error::{Diagnostic, format_count};

/// The delimiters of a table other than blanks, in rising order of preference.
const DELIMITERS: [u8; 3] = *b"|;,";

pub(super) fn is_delimiter(byte: &u8) -> bool {
    DELIMITERS.contains(byte)
}

/// Returns whether a delimiter other than blanks separates the cells of `header`.
pub(super) fn has_delimiter(header: &[u8]) -> bool {
    // A row of columns can have `|` in its label, as in `dog Case=Nom|Number=Sing`.
    let is_label_byte = |byte: &u8| *byte == b'|' && header.contains(&b' ');
    !header.contains(&b'\t') && header.iter().any(|it| is_delimiter(it) && !is_label_byte(it))
}

/// Returns the delimiter of the table with this `header`, or `None` if blanks separate its cells.
pub(super) fn detect_delimiter(header: &[u8]) -> Option<u8> {
    let unquoted = || header.split(|&byte| byte == b'"').step_by(2).flatten();
    let count_bytes = |delimiter: &u8| unquoted().filter(|&byte| byte == delimiter).count();
    // With one column any delimiter will do, and a comma enables quoting.
    let has_blanks = || trim_blanks(&Vec::from_iter(unquoted().copied())).contains(&b' ');
    match DELIMITERS.into_iter().max_by_key(count_bytes) {
        _ if count_bytes(&b'\t') > 0 => Some(b'\t'),
        Some(delimiter) if count_bytes(&delimiter) > 0 || !has_blanks() => Some(delimiter),
        _ => None,
    }
}

/// Splits records, and holds the cells of the last one. Without a delimiter in the row format, it
/// splits lines of columns.
pub(super) struct RecordSplitter<'a> {
    row_format: &'a RowFormat,
    /// Built on first use.
    csv_reader: Option<Box<csv_core::Reader>>,
    /// Ranges of `unquoted` if `is_quoted`, and otherwise of the text.
    cells: Vec<CompactRange>,
    is_quoted: bool,
    unquoted: Vec<u8>,
    cell_ends: Vec<usize>,
}

impl<'a> RecordSplitter<'a> {
    pub fn new(row_format: &'a RowFormat) -> Self {
        let (cells, unquoted, cell_ends) = Default::default();
        Self { row_format, csv_reader: None, cells, is_quoted: false, unquoted, cell_ends }
    }

    /// Returns whether the quotes in `line` are text rather than quoting.
    fn has_literal_quotes(&self, line: &[u8], delimiter: u8) -> bool {
        let is_quoted = |cell: &[u8]| match cell {
            [b'"', inner @ .., b'"'] => {
                inner.chunk_by(u8::eq).all(|run| run[0] != b'"' || run.len() % 2 == 0)
            }
            _ => false,
        };
        let cells = line.split(|&byte| byte == delimiter);
        let mut unbalanced = cells.clone().filter(|cell| cell.contains(&b'"') && !is_quoted(cell));
        self.row_format.allowed_column_counts.contains(&cells.count())
            && self.row_format.is_detected
            && !line.ends_with(&[b'"', delimiter])
            && unbalanced.clone().next().is_some()
            && unbalanced.all(|cell| delimiter == b'\t' || cell == b"\"" || cell[0] != b'"')
    }

    /// Returns the next record of `text`, which is one of `lines`, or several if a quoted cell has
    /// line breaks. The error is the record's first line, if `lines` ends within the cell.
    #[inline]
    pub fn find_record(
        &self,
        text: &[u8],
        lines: &mut impl Iterator<Item = CompactRange>,
    ) -> Option<Result<CompactRange, CompactRange>> {
        let first = lines.next()?;
        let has_odd_quotes =
            |line: &CompactRange| find_byte_offsets(text, line.to_range(), *b"\"").count() % 2 == 1;
        let line = &text[first.to_range()];
        let is_complete = self.row_format.delimiter.is_none_or(|delimiter| {
            !has_odd_quotes(&first)
                || self.row_format.comments && line.starts_with(b"#")
                || self.has_literal_quotes(line, delimiter)
        });
        Some(match is_complete {
            true => Ok(first),
            false => lines
                .find(has_odd_quotes)
                .map(|last| CompactRange { end: last.end, ..first })
                .ok_or(first),
        })
    }

    /// Iterates over the complete records of `text`.
    pub fn iter_records(&self, text: &[u8]) -> impl Iterator<Item = CompactRange> {
        let mut lines = iter_line_ranges(text);
        std::iter::from_fn(move || self.find_record(text, &mut lines)?.ok())
    }

    /// Splits `record` into cells, without the blanks around each.
    #[inline]
    pub fn split_record(&mut self, text: &[u8], record: CompactRange) -> Result<(), Diagnostic> {
        self.cells.clear();
        let Some(delimiter) = self.row_format.delimiter else {
            split_fields(text, record, self.row_format.separator, &mut self.cells);
            return Ok(());
        };
        let mut remaining_quote_count = find_byte_offsets(text, record.to_range(), *b"\"").count();
        let mut start = record.start as usize;
        let mut push_cell = |end: usize| {
            let start = std::mem::replace(&mut start, end + 1);
            let is_quoted =
                remaining_quote_count > 0 && matches!(text[start..end], [b'"', .., b'"']);
            let padding = usize::from(is_quoted);
            remaining_quote_count -= 2 * padding;
            self.cells.push(trim_range(text, start + padding, end - padding));
        };
        find_byte_offsets(text, record.to_range(), [delimiter]).for_each(&mut push_cell);
        push_cell(record.end as usize);
        // If every quote is at an end of its cell, none hides a delimiter or another quote.
        self.is_quoted = false;
        if remaining_quote_count == 0 {
            return Ok(());
        }
        let bytes = &text[record.to_range()];
        self.is_quoted = !self.has_literal_quotes(bytes, delimiter);
        if self.is_quoted { self.unquote_cells(bytes, delimiter) } else { Ok(()) }
    }

    fn unquote_cells(&mut self, record: &[u8], delimiter: u8) -> Result<(), Diagnostic> {
        let reader = self.csv_reader.get_or_insert_with(|| {
            ReaderBuilder::new()
                .delimiter(delimiter)
                .terminator(Terminator::Any(b'\n'))
                .build()
                .into()
        });
        self.cells.clear();
        // These sizes hold any record, so the reader stops only at the end of one.
        self.unquoted.resize(record.len() + 2, 0);
        self.cell_ends.resize(record.len() + 2, 0);
        reader.reset();
        let (first_result, _, byte_count, first_count) =
            reader.read_record(record, &mut self.unquoted, &mut self.cell_ends);
        let (result, _, _, last_count) = reader.read_record(
            b"\n",
            &mut self.unquoted[byte_count..],
            &mut self.cell_ends[first_count..],
        );
        if (first_result, result) != (ReadRecordResult::InputEmpty, ReadRecordResult::Record) {
            return Err(diagnose_unclosed_quote());
        }
        let mut start = 0;
        for &end in &self.cell_ends[..first_count + last_count] {
            self.cells.push(trim_range(&self.unquoted, std::mem::replace(&mut start, end), end));
        }
        Ok(())
    }

    pub fn iter_cells<'s>(&'s self, text: &'s [u8]) -> impl ExactSizeIterator<Item = &'s [u8]> {
        let buffer = if self.is_quoted { &self.unquoted } else { text };
        self.cells.iter().map(|cell| &buffer[cell.to_range()])
    }

    /// Returns whether the last record has no text, like a blank line or a spreadsheet's empty row.
    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(|cell| cell.start == cell.end)
    }

    /// Returns whether the last record, which is `record`, is a comment.
    pub fn is_comment(&self, text: &[u8], record: CompactRange) -> bool {
        self.row_format.is_comment(&text[record.to_range()], self.iter_cells(text), true)
    }
}

#[inline]
pub(super) fn trim_range(text: &[u8], start: usize, end: usize) -> CompactRange {
    match &text[start..end] {
        [b'!'..=u8::MAX] | [b'!'..=u8::MAX, .., b'!'..=u8::MAX] => CompactRange::new(start, end),
        cell => CompactRange::from_subslice(text, trim_blanks(cell)),
    }
}

pub(super) fn diagnose_unclosed_quote() -> Diagnostic {
    Diagnostic::new(
        "the double quotes of this row are unbalanced",
        "put a cell that contains a quote in quotes, and double the quote: \"\"\"\"",
    )
}

impl RowFormat {
    /// Returns whether a blank record ends a sequence. In a table with a sequence column it does
    /// not, since spreadsheets have stray empty rows.
    pub(super) fn ends_sequence_at_blank(&self) -> bool {
        self.format != Format::Table || self.get_sequence_column().is_none()
    }

    /// Sets the delimiter of a table from `separator`, or else from its `header`.
    pub(super) fn select_delimiter(&mut self, separator: Option<Separator>, header: &[u8]) {
        self.delimiter = match separator {
            Some(separator) => (separator == Separator::Tab).then_some(b'\t'),
            None => detect_delimiter(header),
        };
        self.separator = if self.delimiter.is_some() { Separator::Tab } else { Separator::Blank };
    }
}

impl Parser<'_> {
    /// Parses the records of a table. The error has the offset of the record.
    pub(super) fn parse_table(&mut self, has_header: bool) -> Result<(), (usize, Diagnostic)> {
        let (text, row_format) = (self.text, self.row_format);
        let Some(header) = &row_format.header else { return Ok(()) };
        let (mut splitter, mut lines) = (RecordSplitter::new(row_format), iter_line_ranges(text));
        while let Some(record) = splitter.find_record(text, &mut lines) {
            let record = record.map_err(|line| (line.start as usize, diagnose_unclosed_quote()))?;
            let result = match has_header.then_some(header) {
                Some(header) if record.start < header.start => Ok(()),
                Some(header) if record.start == header.start => {
                    self.batch.header_marker = Some(self.batch.markers.len());
                    self.push_marker(record, true);
                    Ok(())
                }
                _ => self.parse_table_record(&mut splitter, record),
            };
            result.map_err(|diagnostic| (record.start as usize, diagnostic))?;
        }
        Ok(())
    }

    #[inline]
    fn parse_table_record(
        &mut self,
        splitter: &mut RecordSplitter<'_>,
        record: CompactRange,
    ) -> Result<(), Diagnostic> {
        let (text, row_format) = (self.text, self.row_format);
        let split_result = splitter.split_record(text, record);
        if splitter.is_comment(text, record) {
            self.push_marker(record, false);
            return Ok(());
        }
        split_result?;
        if splitter.is_blank() {
            if row_format.ends_sequence_at_blank() {
                self.end_sequence();
            }
            return Ok(());
        }
        if row_format.is_repeated_header(&text[record.to_range()]) {
            self.end_sequence();
            return Ok(());
        }
        if !row_format.allowed_column_counts.contains(&splitter.cells.len()) {
            let message = format!(
                "found {}, but the header has {}",
                format_count(splitter.cells.len(), "cell"),
                row_format.allowed_column_counts.start()
            );
            let help = "give every row the header's cells, and quote a cell that has the delimiter";
            return Err(Diagnostic::new(message, help));
        }
        let offset = match splitter.is_quoted {
            true => self.batch.append_text(&splitter.unquoted[..record.to_range().len()]).start,
            false => 0,
        };
        let shift = |cell: &CompactRange| CompactRange {
            start: cell.start + offset,
            end: cell.end + offset,
        };
        self.cells.clear();
        self.cells.extend(splitter.cells.iter().map(shift));
        self.push_selected_cells(record)
    }
}
