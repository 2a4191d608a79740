//! Sequences that are split from running text, and the offsets of their tokens.

use std::ops::Range;

use super::batch::{Batch, CompactRange, Token};
use super::parse::Parser;
use crate::corpus::Tokenizer;
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::limits::{MAX_SEQUENCE_BYTES, MAX_SEQUENCE_TOKENS};
use crate::support::message::message;
use crate::{Parameter, Result};

impl Batch {
    /// Adds a sequence of the tokens that `tokenizer` finds in `text`. Each token has one column.
    pub fn push_text(&mut self, text: &str, tokenizer: Tokenizer) -> Result<()> {
        drop(self.begin_rows()?);
        let has_too_many_tokens = || tokenizer.split(text).nth(MAX_SEQUENCE_TOKENS).is_some();
        if self.text.len() + text.len() > MAX_SEQUENCE_BYTES
            || text.len() > MAX_SEQUENCE_TOKENS && has_too_many_tokens()
        {
            let message = format!(
                "the text exceeds the limit of {MAX_SEQUENCE_TOKENS} tokens, or the batch that of \
                 {MAX_SEQUENCE_BYTES} bytes"
            );
            return Err(self.make_sequence_error(self.len(), message));
        }
        let start = self.append_text(text.as_bytes()).start as usize;
        self.push_stored_text(text, start, tokenizer, CompactRange::default());
        Ok(())
    }

    /// Like [`Self::push_text`], for `text` that is stored at offset `start` of [`Self::text`] and
    /// was read from `line`.
    pub(super) fn push_stored_text(
        &mut self,
        text: &str,
        start: usize,
        tokenizer: Tokenizer,
        line: CompactRange,
    ) {
        self.char_ranges.resize(self.tokens.len(), CompactRange::default());
        for token in tokenizer.split(text) {
            let (bytes, chars) = (token.byte_range, token.char_range);
            let fields = CompactRange::new(self.fields.len(), self.fields.len() + 1);
            self.fields.push(CompactRange::new(start + bytes.start, start + bytes.end));
            self.char_ranges.push(CompactRange::new(chars.start, chars.end));
            self.tokens.push(Token { line, fields, gold: None });
        }
        self.running_texts.push((self.len(), CompactRange::new(start, start + text.len())));
        self.sequences.push((self.tokens.len(), 1.0));
    }

    /// Returns the text that `sequence` was split from, or `None` if it was given as tokens.
    pub fn get_running_text(&self, sequence: usize) -> Option<&str> {
        str::from_utf8(self.get_text(self.find_running_text(sequence)?)).ok()
    }

    fn find_running_text(&self, sequence: usize) -> Option<CompactRange> {
        let index = self.running_texts.binary_search_by_key(&sequence, |entry| entry.0).ok()?;
        Some(self.running_texts[index].1)
    }

    /// Returns the code point offsets and the text that the non-empty `token_range` of `sequence`
    /// covers, or `None` if the sequence was given as tokens.
    pub(crate) fn locate_in_running_text(
        &self,
        sequence: usize,
        token_range: Range<usize>,
    ) -> Option<(Range<usize>, &[u8])> {
        self.find_running_text(sequence)?;
        let [first, last] = [token_range.start, token_range.end - 1];
        let get_field = |token: usize| self.fields[self.tokens[token].fields.start as usize];
        let bytes = CompactRange { start: get_field(first).start, end: get_field(last).end };
        let chars = self.char_ranges[first].start as usize..self.char_ranges[last].end as usize;
        Some((chars, self.get_text(bytes)))
    }
}

/// Splits `word/TAG` at its last slash.
pub(super) fn split_tagged_word(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let slash = memchr::memrchr(b'/', text).filter(|&slash| slash > 0 && slash + 1 < text.len())?;
    Some((&text[..slash], &text[slash + 1..]))
}

impl Parser<'_> {
    /// Parses a line of [`Format::Text`](crate::corpus::Format::Text).
    pub(super) fn parse_text_line(&mut self, line: CompactRange) -> Result<(), Diagnostic> {
        let text = self.get_utf8_line(line)?;
        if !self.row_format.has_labels() {
            self.batch.push_stored_text(text, line.start as usize, self.row_format.tokenizer, line);
            return Ok(());
        }
        for tagged_word in text.split([' ', '\t']).filter(|word| !word.is_empty()) {
            let (word, tag) = split_tagged_word(tagged_word.as_bytes()).ok_or_else(|| {
                let message =
                    format!("`{}` has no label", escape_for_display(tagged_word.as_bytes()));
                let help = message![
                    "write labelled text as word/TAG; for one token a line pass ",
                    Parameter::Format.with_value("columns"),
                    ", and for spans ",
                    Parameter::Format.with_value("jsonl")
                ];
                Diagnostic::new(message, help)
            })?;
            let [word, tag] = [word, tag].map(|part| CompactRange::from_subslice(self.text, part));
            self.batch.fields.push(word);
            self.push_token(line, self.batch.fields.len() - 1, Some(tag))?;
        }
        self.end_sequence();
        Ok(())
    }
}
