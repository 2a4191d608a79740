//! Regroups blocks of lines into blocks of whole sequences, for input in which a sequence can end
//! without a blank line: tables, and columns with a sequence column.
//!
//! This runs on one thread, so it splits only the last records of each block into cells.

use std::sync::Arc;

use super::batch::CompactRange;
use super::table::{RecordSplitter, diagnose_unclosed_quote};
use super::{Block, RowFormat};
use crate::support::error::Diagnostic;
use crate::support::limits::{MAX_LINE_BYTES, MAX_SEQUENCE_BYTES, MAX_SEQUENCE_TOKENS};
use crate::support::message::message;
use crate::{Parameter, Result};

pub(super) struct SequenceChunker {
    row_format: Arc<RowFormat>,
    /// The lines that have not been returned, and the line number of the first.
    pending: Vec<u8>,
    first_line_number: u64,
    /// Whether `pending` contains the table's header.
    has_header: bool,
    /// The byte and record counts of the records in `pending` that have been scanned.
    scanned_bytes: usize,
    scanned_record_count: usize,
    /// The last non-empty cell of the sequence column among those records.
    last_sequence_id: Vec<u8>,
}

impl SequenceChunker {
    /// Creates a chunker whose first input will be `block`.
    pub fn new(block: &Block) -> Self {
        Self {
            row_format: Arc::clone(&block.row_format),
            pending: Vec::new(),
            first_line_number: block.first_line_number,
            has_header: block.has_header,
            scanned_bytes: block.row_format.header.as_ref().map_or(0, |header| header.end as usize),
            scanned_record_count: 0,
            last_sequence_id: Vec::new(),
        }
    }

    /// Appends `lines`, and returns the sequences that are now known to be complete.
    pub fn push_lines(&mut self, lines: &[u8]) -> Result<Option<Block>> {
        self.pending.extend_from_slice(lines);
        let row_format = Arc::clone(&self.row_format);
        // Scanning resumes at the line after the last record.
        let (mut splitter, start) = (RecordSplitter::new(&row_format), self.skip_terminator());
        let text = &self.pending[start..];
        let records = Vec::from_iter(splitter.iter_records(text));
        let boundary = find_last_boundary(
            &mut splitter,
            text,
            &records,
            &row_format,
            &mut self.last_sequence_id,
        );
        self.scanned_bytes =
            records.last().map_or(self.scanned_bytes, |last| start + last.end as usize);
        self.scanned_record_count = boundary
            .map_or(self.scanned_record_count + records.len(), |index| records.len() - index);
        let boundary_offset = boundary.map_or(0, |index| start + records[index].start as usize);
        let unscanned_start = self.skip_terminator();
        let (offset, diagnostic) = if self.pending.len() - unscanned_start > MAX_LINE_BYTES {
            (unscanned_start, diagnose_unclosed_quote())
        } else if self.scanned_record_count > MAX_SEQUENCE_TOKENS
            || self.scanned_bytes - boundary_offset > MAX_SEQUENCE_BYTES
        {
            let message = format!(
                "the sequence is longer than the limit of {MAX_SEQUENCE_TOKENS} tokens or \
                 {MAX_SEQUENCE_BYTES} bytes"
            );
            let help = message![
                "leave an empty row after each sequence, or pass ",
                Parameter::SequenceColumn
            ];
            (boundary_offset, Diagnostic::new(message, help))
        } else {
            return Ok((boundary_offset > 0).then(|| self.take_block(boundary_offset)));
        };
        Err(self.take_block(self.pending.len()).make_line_error(offset, diagnostic))
    }

    /// Returns the remaining lines, at the end of the input.
    pub fn finish(mut self) -> Option<Block> {
        (!self.pending.is_empty()).then(|| self.take_block(self.pending.len()))
    }

    /// Returns the offset of the first line that has not been scanned.
    fn skip_terminator(&self) -> usize {
        if self.scanned_bytes == 0 && self.scanned_record_count == 0 {
            return 0;
        }
        memchr::memchr(b'\n', &self.pending[self.scanned_bytes..])
            .map_or(self.pending.len(), |offset| self.scanned_bytes + offset + 1)
    }

    fn take_block(&mut self, byte_count: usize) -> Block {
        let remainder = self.pending.split_off(byte_count);
        let text = std::mem::replace(&mut self.pending, remainder);
        let first_line_number = self.first_line_number;
        self.first_line_number += memchr::memchr_iter(b'\n', &text).count() as u64;
        self.scanned_bytes = self.scanned_bytes.saturating_sub(byte_count);
        Block {
            text: text.into(),
            first_line_number,
            has_header: std::mem::take(&mut self.has_header),
            row_format: Arc::clone(&self.row_format),
        }
    }
}

/// Returns the index of the last of `records` that is known not to continue a sequence, and updates
/// `last_sequence_id`.
fn find_last_boundary(
    splitter: &mut RecordSplitter<'_>,
    text: &[u8],
    records: &[CompactRange],
    row_format: &RowFormat,
    last_sequence_id: &mut Vec<u8>,
) -> Option<usize> {
    // The last id, and the earliest record seen so far that has it.
    let mut last_run: Option<(Vec<u8>, usize)> = None;
    let (mut separator_index, mut has_other_id) = (None, false);
    // The cell in the document column of the following record, and that record's index.
    let (mut next_document, mut next_index) = (Vec::new(), 0);
    for (index, &record) in records.iter().enumerate().rev() {
        // The parser reports a malformed record.
        if splitter.split_record(text, record).is_err() || splitter.is_comment(text, record) {
            continue;
        }
        if splitter.is_blank() && row_format.ends_sequence_at_blank() {
            separator_index = Some(index);
            break;
        }
        if let Some(column) = row_format.get_document_column() {
            let document = splitter.iter_cells(text).nth(column).unwrap_or_default();
            if !document.is_empty() && !next_document.is_empty() && document != next_document {
                separator_index = Some(next_index);
                break;
            }
            document.clone_into(&mut next_document);
            next_index = index;
        }
        let id = row_format.get_sequence_column().and_then(|it| splitter.iter_cells(text).nth(it));
        match (id, &mut last_run) {
            (None | Some([]), _) => {}
            (Some(id), None) => last_run = Some((id.into(), index)),
            (Some(id), Some((last_id, first_index))) if id == last_id => *first_index = index,
            (Some(_), Some(_)) => {
                has_other_id = true;
                break;
            }
        }
    }
    let Some((id, first_index)) = last_run else { return separator_index };
    let is_new_id = has_other_id || separator_index.is_none() && id != *last_sequence_id;
    *last_sequence_id = id;
    is_new_id.then_some(first_index).or(separator_index)
}
