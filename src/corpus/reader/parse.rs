//! Parses the lines of a block into tokens, and implements the column and item formats.

use std::collections::HashMap;
use std::sync::Arc;

use super::batch::{Batch, CompactRange, Token};
use super::jsonl::JsonRecord;
use super::{Block, RowFormat};
use crate::corpus::normalisation::to_nfc;
use crate::corpus::storage::short_string;
use crate::corpus::text::{BOM, check_transcoded_text, is_blank};
use crate::corpus::{Format, Separator};
use crate::support::error::{Diagnostic, escape_for_display, format_count};
use crate::support::limits::{MAX_VALUE, describe_invalid_value, is_valid_value};
use crate::support::memory;
use crate::support::message::message;
use crate::{Parameter, Result};

pub(super) const DOCSTART: &[u8] = b"-DOCSTART-";

/// A block above this size has a very long sequence.
const LARGE_BLOCK_BYTES: usize = 1 << 20;

/// Iterates over the line ranges of `text`, excluding terminators and any leading byte-order mark.
/// In concatenated files, any line can start with one, but U+FEFF before a separator is a token.
pub(super) fn iter_line_ranges(text: &[u8]) -> impl Iterator<Item = CompactRange> {
    let mut next_start = 0;
    let unterminated_end = text.last().is_some_and(|&byte| byte != b'\n').then_some(text.len());
    short_string::find_byte_offsets(text, 0..text.len(), *b"\n").chain(unterminated_end).map(
        move |mut end| {
            let start = std::mem::replace(&mut next_start, end + 1);
            while end > start && text[end - 1] == b'\r' {
                end -= 1;
            }
            let has_bom = text[start..end]
                .strip_prefix(BOM)
                .is_some_and(|rest| rest.iter().all(is_blank) || !is_blank(&rest[0]));
            CompactRange::new(start + if has_bom { BOM.len() } else { 0 }, end)
        },
    )
}

/// Appends the fields of `line` to `fields`, trimming the whitespace around each.
#[inline]
pub(super) fn split_fields(
    text: &[u8],
    line: CompactRange,
    separator: Separator,
    fields: &mut Vec<CompactRange>,
) {
    // The current field begins at `start`, and `end` is where its trailing whitespace begins.
    let (mut start, mut end, mut previous_whitespace) = (line.start as usize, 0, usize::MAX);
    let mut handle_whitespace = |offset: usize, is_separator: bool| {
        if offset != previous_whitespace.wrapping_add(1) {
            end = offset;
        }
        previous_whitespace = offset;
        if start == offset {
            start += 1;
        } else if is_separator {
            fields.push(CompactRange::new(start, end));
            start = offset + 1;
        }
    };
    for offset in short_string::find_byte_offsets(text, line.to_range(), *b" \t\r") {
        handle_whitespace(offset, separator == Separator::Blank || text[offset] == b'\t');
    }
    handle_whitespace(line.end as usize, true);
}

/// Rejects a run of tabs between two of `fields`, which would hide an empty cell.
#[inline]
pub(super) fn reject_empty_cell(text: &[u8], fields: &[CompactRange]) -> Result<(), Diagnostic> {
    let has_empty_cell = |[left, right]: &[CompactRange; 2]| {
        let gap = &text[left.end as usize..right.start as usize];
        gap.len() > 1 && gap.iter().filter(|&&byte| byte == b'\t').count() > 1
    };
    let Some(previous_column) = fields.array_windows().position(has_empty_cell) else {
        return Ok(());
    };
    let help = message![
        "write _ in an empty cell; if the tabs only align the columns, pass ",
        Parameter::Separator.with_value("blank")
    ];
    Err(Diagnostic::new(format!("column {} is empty, counting from 0", previous_column + 1), help))
}

/// Returns the fields of `row`. It allocates, so it is not for the hot path.
pub(super) fn split_row(row: &[u8], separator: Separator) -> Vec<&[u8]> {
    let mut ranges = Vec::new();
    split_fields(row, CompactRange::new(0, row.len()), separator, &mut ranges);
    ranges.iter().map(|range| &row[range.to_range()]).collect()
}

/// Appends the non-empty tab-separated fields of `line` to `fields`, without trimming spaces.
fn split_verbatim(text: &[u8], line: CompactRange, fields: &mut Vec<CompactRange>) {
    let mut start = line.start as usize;
    let mut end_field = |end: usize| {
        fields.extend((start < end).then_some(CompactRange::new(start, end)));
        start = end + 1;
    };
    for offset in short_string::find_byte_offsets(text, line.to_range(), *b"\t") {
        end_field(offset);
    }
    end_field(line.end as usize);
}

/// Rejects text with a wrong encoding or line terminator. The error has the offset of the offending
/// byte.
pub(super) fn check_text(text: &[u8], row_format: &RowFormat) -> Result<(), (usize, Diagnostic)> {
    check_transcoded_text(text, row_format.encoding)?;
    if row_format.lenient {
        return Ok(());
    }
    for offset in memchr::memchr2_iter(0, b'\r', text) {
        if text[offset] == 0 {
            let help = message![
                "for UTF-16 without a byte-order mark, pass ",
                Parameter::Encoding.with_value("utf-16le"),
                " or utf-16be"
            ];
            return Err((offset, Diagnostic::new("the line contains a NUL byte", help)));
        }
        if !matches!(text.get(offset + 1), None | Some(b'\n' | b'\r')) {
            let help = "save the file with LF or CRLF line endings";
            return Err((
                offset,
                Diagnostic::new("the line contains a carriage return before its end", help),
            ));
        }
    }
    match encoding_rs::Encoding::utf8_valid_up_to(text) {
        offset if offset < text.len() => Err((offset, diagnose_invalid_utf8())),
        _ => Ok(()),
    }
}

fn diagnose_invalid_utf8() -> Diagnostic {
    let help = message![
        "specify the file's encoding with ",
        Parameter::Encoding,
        ", such as ",
        Parameter::Encoding.with_value("windows-1252")
    ];
    Diagnostic::new("the line is not valid UTF-8", help)
}

/// Rejects a label that could not be printed in a column.
#[inline]
pub(super) fn reject_multiline_label(label: &[u8]) -> Result<(), Diagnostic> {
    if label.iter().any(|byte| matches!(byte, b'\t' | b'\r' | b'\n')) {
        let message =
            format!("the label `{}` has a tab or a line break", escape_for_display(label));
        return Err(Diagnostic::new(message, "remove that character"));
    }
    Ok(())
}

impl Batch {
    /// Replaces the batch with the sequences of `block`.
    pub fn parse(&mut self, block: &Block) -> Result<()> {
        let row_format = &*block.row_format;
        let text = &*row_format.normalise_whitespace(&block.text);
        self.clear();
        if text.len() > LARGE_BLOCK_BYTES {
            self.reserve_for_block(block)?;
        }
        self.text.extend_from_slice(&block.text);
        self.has_items = row_format.format == Format::Items;
        self.source_location = Some((row_format.path.clone(), block.first_line_number));
        check_text(text, row_format)
            .map_err(|(offset, diagnostic)| block.make_line_error(offset, diagnostic))?;
        self.row_format = Some(Arc::clone(&block.row_format));
        let (cells, sequence_ids) = Default::default();
        let mut parser = Parser { batch: self, text, row_format, weight: 1.0, cells, sequence_ids };
        let mut result = match row_format.format {
            Format::Table => parser.parse_table(block.has_header),
            _ => parser.parse_lines(),
        };
        parser.end_sequence();
        if result.is_ok() && !row_format.label_names.is_empty() {
            result = self.apply_label_names(row_format);
        }
        if let Err((offset, diagnostic)) = result {
            self.clear();
            return Err(block.make_line_error(offset, diagnostic));
        }
        if !row_format.label_spellings.is_empty() {
            self.respell_labels(&row_format.label_spellings);
        }
        Ok(())
    }

    /// Replaces each label whose NFC form is a key of `spellings` with that key's value.
    fn respell_labels(&mut self, spellings: &HashMap<Vec<u8>, Vec<u8>>) {
        let golds = self.tokens.iter_mut().filter_map(|token| token.gold.as_mut());
        for label in golds.chain(&mut self.label_set_members) {
            let text = &self.text[label.to_range()];
            if !text.is_ascii()
                && let Some(spelling) = spellings.get(&*to_nfc(text)).filter(|it| *it != text)
            {
                *label = CompactRange::new(self.text.len(), self.text.len() + spelling.len());
                self.text.extend_from_slice(spelling);
            }
        }
    }

    /// Reserves the buffers for `block` at once, since doubling them could take twice the memory.
    #[cold]
    fn reserve_for_block(&mut self, block: &Block) -> Result<()> {
        let line_count = memchr::memchr_iter(b'\n', &block.text).count() + 1;
        let field_count = line_count + memchr::memchr2_iter(b' ', b'\t', &block.text).count();
        let required_bytes = block.text.len()
            + line_count * size_of::<Token>()
            + field_count * (size_of::<CompactRange>() + size_of::<f32>());
        memory::check_sequence_memory(required_bytes, self.text.capacity(), line_count - 1)
            .map_err(|diagnostic| block.make_line_error(0, diagnostic))?;
        self.tokens.reserve_exact(line_count);
        self.fields.reserve_exact(field_count);
        Ok(())
    }
}

pub(super) struct Parser<'a> {
    pub batch: &'a mut Batch,
    /// The text of the block, with which the batch's text starts.
    pub text: &'a [u8],
    pub row_format: &'a RowFormat,
    /// The cells of the current row, if only some of them become fields.
    pub cells: Vec<CompactRange>,
    /// The weight of the current sequence, and its first cells in the sequence and document columns.
    weight: f32,
    sequence_ids: [CompactRange; 2],
}

impl<'a> Parser<'a> {
    /// Parses a format whose records are lines. The error has the offset of the line.
    fn parse_lines(&mut self) -> Result<(), (usize, Diagnostic)> {
        let mut json_record = JsonRecord::default();
        for line in iter_line_ranges(self.text) {
            let result = match self.row_format.format {
                Format::Text => self.parse_text_line(line),
                _ if self.text[line.to_range()].iter().all(is_blank) => {
                    self.end_sequence();
                    Ok(())
                }
                Format::Columns | Format::Raw | Format::Table => self.parse_row(line),
                Format::Items => self.parse_item(line),
                Format::Conllu => self.parse_conllu_line(line),
                Format::Jsonl => self.parse_json_line(line, &mut json_record),
            };
            result.map_err(|diagnostic| (line.start as usize, diagnostic))?;
        }
        Ok(())
    }

    /// Returns `line`, whose encoding has not been validated if the format is lenient.
    pub fn get_utf8_line(&self, line: CompactRange) -> Result<&'a str, Diagnostic> {
        str::from_utf8(&self.text[line.to_range()]).map_err(|_| diagnose_invalid_utf8())
    }

    pub fn end_sequence(&mut self) {
        let (batch, weight) = (&mut *self.batch, std::mem::replace(&mut self.weight, 1.0));
        if batch.tokens.len() > batch.sequences.last().map_or(0, |last| last.0) {
            batch.sequences.push((batch.tokens.len(), weight));
        }
    }

    pub fn push_marker(&mut self, line: CompactRange, standalone: bool) {
        self.batch.markers.push((self.batch.tokens.len(), line, standalone));
    }

    /// Adds the token whose fields start at index `first_field`.
    #[inline]
    pub fn push_token(
        &mut self,
        line: CompactRange,
        first_field: usize,
        gold: Option<CompactRange>,
    ) -> Result<(), Diagnostic> {
        if let Some(label) = gold.filter(|_| self.row_format.partial_labels) {
            self.parse_label_set(label)?;
        }
        let fields = CompactRange::new(first_field, self.batch.fields.len());
        self.batch.tokens.push(Token { line, fields, gold });
        if self.row_format.isolated {
            self.end_sequence();
        }
        Ok(())
    }

    fn parse_label_set(&mut self, label: CompactRange) -> Result<(), Diagnostic> {
        let batch = &mut *self.batch;
        let (text, first_member) = (&batch.text[label.to_range()], batch.label_set_members.len());
        if text.contains(&b'|') {
            let mut start = label.start as usize;
            for member in text.split(|&byte| byte == b'|') {
                if member.is_empty() || member == b"?" {
                    let message = format!("`{}` is not a set of labels", escape_for_display(text));
                    return Err(Diagnostic::new(
                        message,
                        "write A|B for either label, or ? for any",
                    ));
                }
                batch.label_set_members.push(CompactRange::new(start, start + member.len()));
                start += member.len() + 1;
            }
        } else if text != b"?" {
            return Ok(());
        }
        batch.label_sets.push((batch.tokens.len(), first_member..batch.label_set_members.len()));
        Ok(())
    }

    #[inline]
    fn parse_row(&mut self, line: CompactRange) -> Result<(), Diagnostic> {
        let (row_format, fields) = (self.row_format, &mut self.batch.fields);
        let first_field = fields.len();
        split_fields(self.text, line, row_format.separator, fields);
        let field_count = fields.len() - first_field;
        if !row_format.lenient && self.text[fields[first_field].to_range()].starts_with(DOCSTART) {
            fields.truncate(first_field);
            self.end_sequence();
            self.push_marker(line, true);
            return Ok(());
        }
        if row_format.comments {
            let opens_sequence = row_format.get_sequence_column().is_some()
                || self.batch.tokens.len() == self.batch.sequences.last().map_or(0, |last| last.0);
            let cells = fields[first_field..].iter().map(|cell| &self.text[cell.to_range()]);
            if row_format.is_comment(&self.text[line.to_range()], cells, opens_sequence) {
                fields.truncate(first_field);
                self.push_marker(line, false);
                return Ok(());
            }
        }
        if row_format.separator == Separator::Tab && !row_format.lenient {
            reject_empty_cell(self.text, &fields[first_field..])?;
        }
        if !row_format.allowed_column_counts.contains(&field_count) {
            return Err(diagnose_column_count(
                field_count,
                row_format,
                &self.text[line.to_range()],
            ));
        }
        if row_format.selection.is_some() {
            self.cells.clear();
            self.cells.extend(fields.drain(first_field..));
            return self.push_selected_cells(line);
        }
        let gold = fields.pop_if(|_| field_count >= row_format.min_labelled_column_count);
        self.push_token(line, first_field, gold)
    }

    /// Adds the selected inputs among `self.cells` as fields, and returns the index of the first.
    #[inline]
    pub fn push_selected_inputs(&mut self) -> usize {
        let first_field = self.batch.fields.len();
        let inputs = self.row_format.selection.iter().flat_map(|selection| &selection.inputs);
        inputs.for_each(|&column| self.batch.fields.push(self.cells[column]));
        first_field
    }

    /// Adds the token whose row is `self.cells`, after ending the sequence if its id changes.
    #[inline]
    pub fn push_selected_cells(&mut self, line: CompactRange) -> Result<(), Diagnostic> {
        if let Some(column) = self.row_format.get_sequence_column() {
            let document = self.row_format.get_document_column().map(|it| self.cells[it]);
            let ids = [self.cells[column], document.unwrap_or_default()];
            let is_new_id = |index: usize| {
                let id = self.batch.get_text(ids[index]);
                !id.is_empty() && id != self.batch.get_text(self.sequence_ids[index])
            };
            if is_new_id(0) || is_new_id(1) {
                self.sequence_ids = ids;
                self.end_sequence();
            }
        }
        let label_column = self.row_format.selection.as_ref().and_then(|it| it.label);
        let gold = label_column.map_or(Ok(None), |it| self.validate_label(self.cells[it]))?;
        let first_field = self.push_selected_inputs();
        self.push_token(line, first_field, gold)
    }

    /// Returns `label`, or `None` if it is empty and may be missing.
    #[inline]
    pub fn validate_label(
        &mut self,
        label: CompactRange,
    ) -> Result<Option<CompactRange>, Diagnostic> {
        if label.start == label.end {
            return self.accept_missing_label(|| "the label is empty".into());
        }
        reject_multiline_label(self.batch.get_text(label)).map(|()| Some(label))
    }

    /// Allows the next token to have any label, or fails if it must have one.
    pub fn accept_missing_label(
        &mut self,
        describe_cause: impl FnOnce() -> String,
    ) -> Result<Option<CompactRange>, Diagnostic> {
        if self.row_format.partial_labels {
            let member_count = self.batch.label_set_members.len();
            self.batch.label_sets.push((self.batch.tokens.len(), member_count..member_count));
        } else if self.row_format.requires_labels {
            let message = format!("{}, so the token has no label", describe_cause());
            let help = message![
                "annotate the token, or pass ",
                Parameter::PartialLabels,
                " to allow any label"
            ];
            return Err(Diagnostic::new(message, help));
        }
        Ok(None)
    }

    fn parse_item(&mut self, line: CompactRange) -> Result<(), Diagnostic> {
        let (text, lenient) = (self.text, self.row_format.lenient);
        let first_field = self.batch.fields.len();
        if lenient {
            split_verbatim(text, line, &mut self.batch.fields);
        } else {
            split_fields(text, line, Separator::Tab, &mut self.batch.fields);
        }
        let label = self.batch.fields.remove(first_field);
        if text[line.start as usize..label.start as usize].contains(&b'\t') {
            let help = "start each item with a label; when tagging, use _ as a placeholder";
            return Err(Diagnostic::new("the label field is empty", help));
        }
        let is_only_field = self.batch.fields.len() == first_field;
        let label_text = &text[label.to_range()];
        if let Some(weight) = label_text.strip_prefix(b"@weight:") {
            self.weight = parse_value(b"@weight", weight)?;
            if self.weight < 0.0 || !is_only_field {
                let help = "put @weight on its own line, with a value of 0 or more";
                return Err(Diagnostic::new(
                    "the sequence weight is negative or is followed by other fields",
                    help,
                ));
            }
            return Ok(());
        }
        if !lenient && is_only_field && (label_text[0] == b'@' || label_text.contains(&b' ')) {
            let help = message![
                "put a tab after the label and each attribute, or pass ",
                Parameter::Format.with_value("columns")
            ];
            return Err(Diagnostic::new("the line is neither an item nor @weight:NUMBER", help));
        }
        // CRFsuite truncates a label at a colon. That would merge `nmod:poss` with `nmod`, so only
        // lenient mode does it.
        let gold = self.parse_attribute(label, lenient).0;
        for field in first_field..self.batch.fields.len() {
            let (name, value_range) = self.parse_attribute(self.batch.fields[field], true);
            let value_text = &text[value_range.to_range()];
            let value = if value_text.is_empty() {
                1.0
            } else {
                parse_value(self.batch.get_text(name), value_text)?
            };
            self.batch.fields[field] = name;
            self.batch.values.push(value);
        }
        self.push_token(line, first_field, self.row_format.has_labels().then_some(gold))
    }

    /// Returns the ranges of the unescaped name in `field` and of its value text. The value is
    /// empty unless `allows_value`.
    #[inline(always)]
    fn parse_attribute(
        &mut self,
        field: CompactRange,
        allows_value: bool,
    ) -> (CompactRange, CompactRange) {
        let (text, batch_text) = (self.text, &mut self.batch.text);
        let (start, field_end) = (field.start as usize, field.end as usize);
        // The name ends at `end`. The text before `copied_end` has been unescaped into
        // `batch_text`.
        let (name_start, mut copied_end, mut end) = (batch_text.len(), start, field_end);
        for offset in short_string::find_byte_offsets(text, start..field_end, *b":\\") {
            let is_escaped = offset == copied_end && copied_end > start;
            match text[offset..field_end] {
                _ if is_escaped || offset > end => {}
                [b'\\', b':' | b'\\', ..] => {
                    short_string::append_range(text, copied_end..offset, batch_text);
                    copied_end = offset + 1;
                }
                [b':', ..] if allows_value => end = offset,
                _ => {}
            }
        }
        let value = CompactRange::new(field_end.min(end + 1), field_end);
        if copied_end == start {
            return (CompactRange::new(start, end), value);
        }
        short_string::append_range(text, copied_end..end, batch_text);
        (CompactRange::new(name_start, batch_text.len()), value)
    }
}

fn parse_value(name: &[u8], value_text: &[u8]) -> Result<f32, Diagnostic> {
    match fast_float2::parse::<f32, _>(value_text.trim_ascii()) {
        Ok(value) if is_valid_value(value) => Ok(value),
        Ok(value) => Err(Diagnostic::new(
            format!(
                "the value of `{}` is {}",
                escape_for_display(name),
                describe_invalid_value(value)
            ),
            format!("remove the attribute, or use a value within ±{MAX_VALUE:e}"),
        )),
        Err(_) => Err(Diagnostic::new(
            format!("`{}` after the colon is not a number", escape_for_display(value_text)),
            "write \\: for a colon that is part of the attribute's name",
        )),
    }
}

#[cold]
fn diagnose_column_count(column_count: usize, row_format: &RowFormat, line: &[u8]) -> Diagnostic {
    let (found, expected) =
        (format_count(column_count, "column"), *row_format.allowed_column_counts.start());
    let iter_cells = || line.split(|&byte| byte == b'\t');
    if column_count < expected
        && iter_cells().count() == expected
        && let Some(column) = iter_cells().position(|cell| cell.trim_ascii().is_empty())
    {
        let message = format!("column {column} is empty, counting from 0");
        return Diagnostic::new(message, "write _ in an empty cell");
    }
    if row_format.allowed_column_counts.end() != &expected {
        let help = "each row needs the columns that the template reads and, for training, a label";
        return Diagnostic::new(format!("found {found}, but at least {expected} are needed"), help);
    }
    let has_space = line.trim_ascii().contains(&b' ');
    let help = match row_format.separator {
        _ if line.starts_with(b"#") => {
            message!["if this line is a comment, pass ", Parameter::Comments]
        }
        Separator::Tab if column_count < expected && has_space => {
            message![
                "tabs separate this file's columns; pass ",
                Parameter::Separator.with_value("blank"),
                " if spaces do too"
            ]
        }
        Separator::Blank
            if row_format.has_mixed_whitespace || (has_space && line.contains(&b'\t')) =>
        {
            message![
                "pass ",
                Parameter::Separator.with_value("tab"),
                " if a token may contain a space"
            ]
        }
        _ if column_count < expected => {
            "add the missing column, or leave a blank line to end the sequence".into()
        }
        Separator::Tab => message![
            "remove the extra column; for a CRFsuite item file, pass ",
            Parameter::Format.with_value("items")
        ],
        Separator::Blank => {
            "a token may contain a space only where tabs separate the columns".into()
        }
    };
    Diagnostic::new(format!("found {found}, but earlier lines have {expected}"), help)
}
