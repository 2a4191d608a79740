//! Incremental construction of a sequence in a batch, one field at a time.

use std::borrow::Cow;

use super::batch::{BatchLengths, CompactRange, Token};
use super::indexed_attributes::{self, IndexedRun};
use crate::corpus::Batch;
use crate::support::error::escape_for_display;
use crate::support::limits::{MAX_SEQUENCE_TOKENS, describe_invalid_value, is_valid_value};
use crate::support::memory::try_reserve;
use crate::{Error, Message, Result};

/// Appends one sequence to a batch. Dropping it without calling [`finish`](Self::finish) rolls the
/// batch back.
///
/// ```
/// use chaincrf::corpus::Batch;
///
/// let mut batch = Batch::default();
/// let mut builder = batch.begin_items()?;
/// builder.push_field(&[b"word:", b"dog"], 1.0)?;
/// builder.push_indexed(b"embedding:", 0.., &[0.5, -0.25])?;
/// builder.end_token()?;
/// builder.finish();
/// assert_eq!(batch.iter_attributes(0).nth(1).unwrap(), (b"embedding:1".into(), -0.25));
/// # Ok::<(), chaincrf::Error>(())
/// ```
pub struct SequenceBuilder<'a> {
    batch: &'a mut Batch,
    /// The lengths that the batch is truncated to on drop.
    rollback_lengths: BatchLengths,
    /// The index of the current token's first field.
    first_field: usize,
}

impl Batch {
    /// Starts a sequence whose tokens are rows of columns, for a template to expand.
    pub fn begin_rows(&mut self) -> Result<SequenceBuilder<'_>> {
        self.begin_sequence(false)
    }

    /// Starts a sequence whose tokens are lists of attributes with their values.
    pub fn begin_items(&mut self) -> Result<SequenceBuilder<'_>> {
        self.begin_sequence(true)
    }

    pub(super) fn begin_sequence(&mut self, has_items: bool) -> Result<SequenceBuilder<'_>> {
        if self.has_items != has_items && !self.is_empty() {
            return Err(self.make_sequence_error(
                self.len(),
                "token rows and attribute lists cannot be mixed",
            ));
        }
        self.has_items = has_items;
        Ok(SequenceBuilder {
            rollback_lengths: self.get_lengths(),
            first_field: self.fields.len(),
            batch: self,
        })
    }

    fn get_lengths(&self) -> BatchLengths {
        BatchLengths {
            text_bytes: self.text.len(),
            field_count: self.fields.len(),
            token_count: self.tokens.len(),
        }
    }

    /// Iterates over the names and values of the attributes of `token`, indexed attributes first.
    pub fn iter_attributes(&self, token: usize) -> impl Iterator<Item = (Cow<'_, [u8]>, f32)> {
        let indexed = self.indexed.iter_token_runs(token).flat_map(move |run| {
            self.indexed.iter_entries(run).map(move |(index, value)| {
                (
                    Cow::Owned(indexed_attributes::format_indexed_name(
                        self.get_text(run.prefix),
                        index,
                    )),
                    value,
                )
            })
        });
        let values = self.values.get(self.tokens[token].fields.to_range()).unwrap_or_default();
        indexed.chain(self.iter_columns(token).map(Cow::Borrowed).zip(values.iter().copied()))
    }
}

impl SequenceBuilder<'_> {
    /// Returns the number of completed tokens.
    pub fn get_token_count(&self) -> usize {
        self.batch.tokens.len() - self.rollback_lengths.token_count
    }

    /// Adds a column or attribute to the current token. Its text is the concatenation of `parts`.
    /// For a column, `value` is validated but not stored.
    #[inline]
    pub fn push_field(&mut self, parts: &[&[u8]], value: f32) -> Result<()> {
        if !is_valid_value(value) {
            return Err(self.make_value_error(&parts.concat(), value));
        }
        let batch = &mut *self.batch;
        let start = batch.text.len();
        try_reserve(&mut batch.text, parts.iter().map(|part| part.len()).sum())?;
        try_reserve(&mut batch.fields, 1)?;
        parts.iter().for_each(|part| batch.text.extend_from_slice(part));
        batch.fields.push(CompactRange::new(start, batch.text.len()));
        if batch.has_items {
            try_reserve(&mut batch.values, 1)?;
            batch.values.push(value);
        }
        Ok(())
    }

    /// Adds one attribute to the current token for each pair from `indices` and `values`, named
    /// `prefix` followed by the index in decimal. Use it for a row of a dense or sparse matrix:
    /// each name is formatted only once per corpus.
    pub fn push_indexed(
        &mut self,
        prefix: &[u8],
        indices: impl IntoIterator<Item = u32>,
        values: &[f32],
    ) -> Result<()> {
        if !self.batch.has_items {
            return Err(self.make_token_error("a row of columns cannot contain indexed attributes"));
        }
        let (token, prefix) = (self.batch.tokens.len(), self.batch.append_text(prefix));
        let indexed = &mut self.batch.indexed;
        let start = indexed.indices.len();
        try_reserve(&mut indexed.indices, values.len())?;
        try_reserve(&mut indexed.values, values.len())?;
        try_reserve(&mut indexed.runs, 1)?;
        indexed.indices.extend(indices.into_iter().take(values.len()));
        indexed.values.extend_from_slice(&values[..indexed.indices.len() - start]);
        let run = IndexedRun { token, prefix, entries: start..indexed.indices.len() };
        // Without an early exit, the loop is vectorised.
        if !values.iter().fold(true, |all_valid, &value| all_valid & is_valid_value(value)) {
            let (index, value) = indexed
                .iter_entries(&run)
                .find(|entry| !is_valid_value(entry.1))
                .unwrap_or((0, f32::NAN));
            indexed.indices.truncate(start);
            indexed.values.truncate(start);
            let name = indexed_attributes::format_indexed_name(self.batch.get_text(prefix), index);
            return Err(self.make_value_error(&name, value));
        }
        indexed.runs.push(run);
        Ok(())
    }

    /// Ends the current token.
    #[inline]
    pub fn end_token(&mut self) -> Result<()> {
        if self.get_token_count() == MAX_SEQUENCE_TOKENS {
            let message = format!("the sequence exceeds the limit of {MAX_SEQUENCE_TOKENS} tokens");
            return Err(self.batch.make_sequence_error(self.batch.len(), message));
        }
        self.batch.check_size(self.batch.len())?;
        let fields = CompactRange::new(self.first_field, self.batch.fields.len());
        try_reserve(&mut self.batch.tokens, 1)?;
        self.batch.tokens.push(Token { fields, ..Token::default() });
        self.first_field = self.batch.fields.len();
        Ok(())
    }

    /// Commits the completed tokens as the batch's last sequence.
    pub fn finish(mut self) {
        self.batch.sequences.push((self.batch.tokens.len(), 1.0));
        self.rollback_lengths =
            BatchLengths { field_count: self.first_field, ..self.batch.get_lengths() };
    }

    /// Creates an error that gives the sequence and token index of the current token.
    pub fn make_token_error(&self, message: impl Into<Message>) -> Error {
        let (sequence_index, token_index) =
            (self.batch.first_sequence_index + self.batch.len(), self.get_token_count());
        Error::sequence(sequence_index, Some(token_index), message)
    }

    #[cold]
    fn make_value_error(&self, name: &[u8], value: f32) -> Error {
        self.make_token_error(format!(
            "the value of `{}` is {}",
            escape_for_display(name),
            describe_invalid_value(value)
        ))
    }
}

impl Drop for SequenceBuilder<'_> {
    fn drop(&mut self) {
        self.batch.truncate(self.rollback_lengths);
    }
}
