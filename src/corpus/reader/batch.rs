//! Batches of tokenised sequences, before their attributes and labels are encoded as ids.

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::indexed_attributes::IndexedAttributes;
use super::row_format::{LineLayout, RowFormat};
use crate::corpus::normalisation::{is_stable_under_nfc, to_nfc};
use crate::corpus::storage::sequences::{Rows, Sequences, UNKNOWN};
use crate::corpus::storage::short_string::ShortStringMap;
use crate::support::error::{Diagnostic, format_count};
use crate::support::limits::{
    MAX_LABELS, MAX_SEQUENCE_BYTES, describe_invalid_value, is_valid_value,
};
use crate::support::message::message;
use crate::{Error, Message, Parameter, Result};

/// A range with 32-bit bounds, into [`Batch::text`] unless stated otherwise.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct CompactRange {
    pub start: u32,
    pub end: u32,
}

impl CompactRange {
    #[inline]
    pub fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    /// Returns the range of `part`, which must be a subslice of `text`.
    #[inline]
    pub fn from_subslice(text: &[u8], part: &[u8]) -> Self {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        Self::new(start, start + part.len())
    }

    #[inline]
    pub fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Token {
    pub line: CompactRange,
    /// A range of [`Batch::fields`].
    pub fields: CompactRange,
    pub gold: Option<CompactRange>,
}

/// A non-token line that is copied to the output but excluded from training and scoring: a
/// `-DOCSTART-` line, a comment, a table's header, or a CoNLL-U multiword token or empty node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Marker<'a> {
    /// The index of the token that follows it, or the token count if none follows.
    pub token_index: usize,
    /// The line, without its terminator.
    pub line: &'a [u8],
    /// Whether the line is between sequences.
    pub is_standalone: bool,
    /// The delimiter of the table, if the line is its header.
    pub header_delimiter: Option<u8>,
}

/// The lengths of a batch's buffers, recorded so that an unfinished sequence can be rolled back.
#[derive(Clone, Copy, Default)]
pub(super) struct BatchLengths {
    pub text_bytes: usize,
    pub field_count: usize,
    pub token_count: usize,
}

/// Sequences of tokens with their text, parsed from a [`Block`](crate::corpus::Block) or pushed
/// from memory. Token indices are relative to the batch, not the sequence. Reuse a batch to avoid
/// reallocating its buffers.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub(crate) text: Vec<u8>,
    pub(crate) fields: Vec<CompactRange>,
    /// The value of each field if `has_items`; otherwise empty.
    pub(crate) values: Vec<f32>,
    pub(crate) indexed: IndexedAttributes,
    pub(crate) tokens: Vec<Token>,
    /// The end token index (exclusive) and the weight of each sequence.
    pub(crate) sequences: Vec<(usize, f32)>,
    /// The tokens that have a label set, in ascending order, each with its range of
    /// `label_set_members`.
    pub(super) label_sets: Vec<(usize, Range<usize>)>,
    pub(super) label_set_members: Vec<CompactRange>,
    /// The first fields of each [`Marker`], in declaration order.
    pub(super) markers: Vec<(usize, CompactRange, bool)>,
    /// The index of the marker that is a table's header.
    pub(super) header_marker: Option<usize>,
    /// The format of the block that `text` was parsed from.
    pub(super) row_format: Option<Arc<RowFormat>>,
    /// The sequences that were split from running text, in ascending order, each with that text.
    pub(super) running_texts: Vec<(usize, CompactRange)>,
    /// For each token of those sequences, its code point offsets in the text; indexed by token.
    pub(super) char_ranges: Vec<CompactRange>,
    /// Whether the fields are attributes rather than columns.
    pub(crate) has_items: bool,
    /// The path and first line number of the block that `text` was parsed from.
    pub(crate) source_location: Option<(PathBuf, u64)>,
    /// The index of the first sequence in error messages.
    pub(crate) first_sequence_index: usize,
}

impl Batch {
    /// Returns the number of sequences.
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    /// Returns whether the batch has no sequences.
    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Returns the total number of tokens.
    pub fn get_token_count(&self) -> usize {
        self.tokens.len()
    }

    /// Returns the largest of the text length in bytes, the field count and the indexed attribute
    /// count.
    #[inline]
    pub fn get_size(&self) -> usize {
        self.text.len().max(self.fields.len()).max(self.indexed.indices.len())
    }

    /// Returns the approximate memory that the contents occupy, in bytes.
    #[inline]
    pub fn get_used_bytes(&self) -> usize {
        self.text.len()
            + size_of_val(&self.fields[..])
            + size_of_val(&self.values[..])
            + size_of_val(&self.tokens[..])
            + size_of_val(&self.indexed.runs[..])
            + 2 * size_of_val(&self.indexed.values[..])
    }

    /// Makes error messages number the sequences from `first_index`, until the batch is cleared.
    pub fn set_first_sequence_index(&mut self, first_index: usize) {
        self.first_sequence_index = first_index;
    }

    /// Returns the range of token indices of `sequence`.
    #[inline]
    pub fn get_token_range(&self, sequence: usize) -> Range<usize> {
        let start = sequence.checked_sub(1).map_or(0, |previous| self.sequences[previous].0);
        start..self.sequences[sequence].0
    }

    /// Returns the token range of the longest sequence.
    pub(crate) fn find_longest_sequence(&self) -> Range<usize> {
        let ranges = (0..self.len()).map(|sequence| self.get_token_range(sequence));
        ranges.max_by_key(Range::len).unwrap_or_default()
    }

    /// Returns the line of `token` without its terminator; empty for a token pushed from memory.
    #[inline]
    pub fn get_line(&self, token: usize) -> &[u8] {
        self.get_text(self.tokens[token].line)
    }

    /// Returns how the input lines hold the tokens.
    #[inline]
    pub fn get_line_layout(&self) -> LineLayout<'_> {
        self.row_format.as_deref().map_or(LineLayout::Record, RowFormat::get_line_layout)
    }

    /// Iterates over the input columns of `token`, or the names of its attributes.
    #[inline]
    pub fn iter_columns(&self, token: usize) -> impl ExactSizeIterator<Item = &[u8]> {
        self.fields[self.tokens[token].fields.to_range()].iter().map(|&range| self.get_text(range))
    }

    /// Returns the value of each attribute of `token`, or `None` if the batch has columns.
    pub fn get_values(&self, token: usize) -> Option<&[f32]> {
        self.has_items.then(|| &self.values[self.tokens[token].fields.to_range()])
    }

    /// Returns the weight of `sequence`.
    pub fn get_weight(&self, sequence: usize) -> f32 {
        self.sequences[sequence].1
    }

    /// Returns the gold label of `token`, if the input has one.
    #[inline]
    pub fn get_gold_label(&self, token: usize) -> Option<&[u8]> {
        self.tokens[token].gold.map(|range| self.get_text(range))
    }

    /// Returns the allowed labels of `token` if it has a label set. An empty set allows every
    /// label.
    pub fn get_label_set(&self, token: usize) -> Option<impl Iterator<Item = &[u8]>> {
        let set_index = self.label_sets.binary_search_by_key(&token, |set| set.0).ok()?;
        Some(
            self.label_set_members[self.label_sets[set_index].1.clone()]
                .iter()
                .map(|&range| self.get_text(range)),
        )
    }

    /// Iterates over the non-token lines in input order.
    pub fn iter_markers(&self) -> impl ExactSizeIterator<Item = Marker<'_>> {
        let delimiter = match self.get_line_layout() {
            LineLayout::Table { delimiter, .. } => Some(delimiter),
            _ => None,
        };
        let markers = self.markers.iter().enumerate();
        markers.map(move |(index, &(token_index, line, is_standalone))| Marker {
            token_index,
            line: self.get_text(line),
            is_standalone,
            header_delimiter: delimiter.filter(|_| self.header_marker == Some(index)),
        })
    }

    /// Removes every sequence.
    pub fn clear(&mut self) {
        self.truncate(BatchLengths::default());
        self.label_set_members.clear();
        self.markers.clear();
        (self.header_marker, self.row_format) = (None, None);
        self.running_texts.clear();
        self.char_ranges.clear();
        self.sequences.clear();
        self.label_sets.clear();
        (self.source_location, self.first_sequence_index) = (None, 0);
    }

    /// Adds a sequence whose tokens are rows of columns, for a template to expand.
    pub fn push_rows<R>(&mut self, rows: impl IntoIterator<Item = R>) -> Result<()>
    where
        R: IntoIterator<Item: AsRef<[u8]>>,
    {
        self.push_sequence(
            false,
            rows.into_iter().map(|row| row.into_iter().map(|field| (field, 1.0))),
        )
    }

    /// Adds a sequence whose tokens are lists of attributes with their values.
    pub fn push_items<I, K>(&mut self, items: impl IntoIterator<Item = I>) -> Result<()>
    where
        I: IntoIterator<Item = (K, f32)>,
        K: AsRef<[u8]>,
    {
        self.push_sequence(true, items)
    }

    /// Sets the gold label of each token of the last sequence.
    pub fn set_labels(&mut self, labels: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<()> {
        self.set_label_sets(labels.into_iter().map(|label| [label]))
    }

    /// Sets the allowed labels of each token of the last sequence. An empty set allows every label.
    pub fn set_label_sets<S>(&mut self, sets: impl IntoIterator<Item = S>) -> Result<()>
    where
        S: IntoIterator<Item: AsRef<[u8]>>,
    {
        let sequence = self.get_last_sequence_index()?;
        let token_range = self.get_token_range(sequence);
        self.label_sets.truncate(self.label_sets.partition_point(|set| set.0 < token_range.start));
        let mut set_count = 0;
        for set in sets {
            let token = token_range.start + set_count;
            set_count += 1;
            if token < token_range.end {
                let first_member = self.label_set_members.len();
                for label in set {
                    let label_range = self.append_text(label.as_ref());
                    self.label_set_members.push(label_range);
                }
                let is_single_label = self.label_set_members.len() == first_member + 1;
                self.tokens[token].gold = self.label_set_members.pop_if(|_| is_single_label);
                if !is_single_label {
                    self.label_sets.push((token, first_member..self.label_set_members.len()));
                }
            }
        }
        self.check_size(sequence)?;
        if set_count != token_range.len() {
            let (tokens, labels) =
                (format_count(token_range.len(), "token"), format_count(set_count, "label"));
            return Err(self.make_sequence_error(sequence, format!("it has {tokens} but {labels}")));
        }
        Ok(())
    }

    /// Sets the loss multiplier of the last sequence.
    pub fn set_weight(&mut self, weight: f32) -> Result<()> {
        let sequence = self.get_last_sequence_index()?;
        if !is_valid_value(weight) || weight < 0.0 {
            let reason =
                if weight < 0.0 { "negative".into() } else { describe_invalid_value(weight) };
            return Err(
                self.make_sequence_error(sequence, format!("its weight {weight:?} is {reason}"))
            );
        }
        self.sequences[sequence].1 = weight;
        Ok(())
    }

    fn push_sequence<I, K>(
        &mut self,
        has_items: bool,
        tokens: impl IntoIterator<Item = I>,
    ) -> Result<()>
    where
        I: IntoIterator<Item = (K, f32)>,
        K: AsRef<[u8]>,
    {
        let mut builder = self.begin_sequence(has_items)?;
        for token in tokens {
            token
                .into_iter()
                .try_for_each(|(name, value)| builder.push_field(&[name.as_ref()], value))?;
            builder.end_token()?;
        }
        builder.finish();
        Ok(())
    }

    pub(super) fn truncate(&mut self, lengths: BatchLengths) {
        self.text.truncate(lengths.text_bytes);
        self.fields.truncate(lengths.field_count);
        self.values.truncate(lengths.field_count);
        self.tokens.truncate(lengths.token_count);
        self.indexed.truncate(lengths.token_count);
    }

    #[inline]
    pub(super) fn check_size(&self, sequence: usize) -> Result<()> {
        if self.get_size() > MAX_SEQUENCE_BYTES {
            let message = format!("the batch size exceeds the limit of {MAX_SEQUENCE_BYTES} bytes");
            return Err(self.make_sequence_error(sequence, message));
        }
        Ok(())
    }

    fn get_last_sequence_index(&self) -> Result<usize> {
        self.len()
            .checked_sub(1)
            .ok_or_else(|| Error::data("the batch is empty; push a sequence first"))
    }

    pub(super) fn make_sequence_error(
        &self,
        sequence: usize,
        message: impl Into<Message>,
    ) -> Error {
        Error::sequence(self.first_sequence_index + sequence, None, message)
    }

    /// Creates an error located at `token`: by file and line if it was parsed from a file,
    /// otherwise by sequence and token index.
    pub(crate) fn make_token_error(&self, token: usize, diagnostic: Diagnostic) -> Error {
        let line = self.tokens[token].line;
        if self.source_location.is_some() && line.end > 0 {
            return self.make_line_error(line, diagnostic);
        }
        let sequence = self.sequences.partition_point(|&(end, _)| end <= token);
        let (sequence_index, token_index) =
            (self.first_sequence_index + sequence, token - self.get_token_range(sequence).start);
        diagnostic.into_token_error(sequence_index, token_index)
    }

    /// Converts the ascending indices `tokens` to their line numbers in the input file.
    pub(crate) fn iter_line_numbers(
        &self,
        tokens: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = u64> {
        let first_line_number = self.source_location.as_ref().map_or(0, |location| location.1);
        tokens.scan((0, first_line_number), |(offset, line_number), token| {
            let line_start = (self.tokens[token].line.start as usize).max(*offset);
            let skipped_text = &self.text[std::mem::replace(offset, line_start)..line_start];
            *line_number += memchr::memchr_iter(b'\n', skipped_text).count() as u64;
            Some(*line_number)
        })
    }

    pub(crate) fn make_line_error(&self, line: CompactRange, diagnostic: Diagnostic) -> Error {
        let (path, first_line_number) = self.source_location.clone().unwrap_or_default();
        let line_offset = memchr::memchr_iter(b'\n', &self.text[..line.start as usize]).count();
        diagnostic.into_line_error(
            &path,
            first_line_number + line_offset as u64,
            self.get_text(line),
        )
    }

    #[inline]
    pub(crate) fn get_text(&self, range: CompactRange) -> &[u8] {
        &self.text[range.to_range()]
    }

    pub(super) fn append_text(&mut self, bytes: &[u8]) -> CompactRange {
        let start = self.text.len();
        self.text.extend_from_slice(bytes);
        CompactRange::new(start, self.text.len())
    }

    /// If `is_enabled`, returns the batch with its columns and attribute names in NFC. It is copied
    /// only if one of them changes.
    pub(crate) fn normalise_if(&self, is_enabled: bool) -> Result<Cow<'_, Self>> {
        let mut batch = Cow::Borrowed(self);
        if !is_enabled || is_stable_under_nfc(&self.text) {
            return Ok(batch);
        }
        let prefixes = self.indexed.runs.iter().map(|run| &run.prefix);
        for (index, &range) in self.fields.iter().chain(prefixes).enumerate() {
            let Cow::Owned(text) = to_nfc(self.get_text(range)) else { continue };
            let batch = batch.to_mut();
            if u32::try_from(batch.text.len() + text.len()).is_err() {
                return Err(Error::data("the text of the batch exceeds 4 GiB in NFC"));
            }
            let range = batch.append_text(&text);
            match index.checked_sub(self.fields.len()) {
                None => batch.fields[index] = range,
                Some(run_index) => batch.indexed.runs[run_index].prefix = range,
            }
        }
        Ok(batch)
    }

    /// Fills `output.labels` and `output.allowed`. `resolve_label` returns the id of a label or
    /// [`UNKNOWN`], and `label_cache` caches its results.
    pub(crate) fn encode_labels(
        &self,
        output: &mut Sequences,
        label_cache: &mut ShortStringMap,
        mut resolve_label: impl FnMut(&[u8]) -> u32,
    ) -> Result<()> {
        let labels = output.labels.to_mut();
        labels.clear();
        output.allowed = None;
        if self.label_sets.is_empty() && self.tokens.iter().all(|token| token.gold.is_none()) {
            return Ok(());
        }
        let mut get_label_id = |token, range: CompactRange| {
            let id =
                label_cache.get_or_insert_with(&self.text, range.to_range(), &mut resolve_label);
            if id != UNKNOWN && id as usize >= MAX_LABELS {
                let message =
                    format!("this label exceeds the limit of {MAX_LABELS} distinct labels");
                let help =
                    message!["if another column has the labels, pass ", Parameter::LabelColumn];
                return Err(self.make_token_error(token, Diagnostic::new(message, help)));
            }
            Ok(id)
        };
        let mut sets = self.label_sets.iter().peekable();
        for (token_index, token) in self.tokens.iter().enumerate() {
            let Some((_, members)) = sets.next_if(|set| set.0 == token_index) else {
                labels.push(
                    token.gold.map_or(Ok(UNKNOWN), |range| get_label_id(token_index, range))?,
                );
                continue;
            };
            let members = self.label_set_members[members.clone()].iter();
            let mut set = members
                .map(|&range| get_label_id(token_index, range))
                .collect::<Result<Vec<_>>>()?;
            set.retain(|&label| label != UNKNOWN);
            set.sort_unstable();
            set.dedup();
            labels.push(if let [label] = set[..] { label } else { UNKNOWN });
            if set.len() > 1 {
                let allowed: &mut Rows = output.allowed.get_or_insert_default();
                allowed.pad_rows(token_index);
                allowed.ids.to_mut().extend(set);
                allowed.pad_rows(token_index + 1);
            }
        }
        if let Some(allowed) = &mut output.allowed {
            allowed.pad_rows(self.get_token_count());
        }
        Ok(())
    }
}
