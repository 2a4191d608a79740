//! Converts spans of running text, whose offsets count code points, to BIO labels of its tokens.

use std::ops::Range;

use serde_json::Value;

use super::batch::CompactRange;
use super::parse::{Parser, reject_multiline_label};
use crate::Parameter;
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::message::message;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CharacterSpan {
    start: usize,
    /// Exclusive.
    end: usize,
    label: String,
}

impl CharacterSpan {
    /// Parses `[start, end, label]`, or an object with the keys of spaCy, doccano or Label Studio.
    pub fn from_json(value: &Value) -> Result<Self, Diagnostic> {
        let find_value = |index: usize, keys: &[&str]| {
            value.get(index).or_else(|| keys.iter().find_map(|key| value.get(key)))
        };
        let find_offset = |index, keys| usize::try_from(find_value(index, keys)?.as_u64()?).ok();
        let find_label = || {
            let label = find_value(2, &["label", "labels", "type"])?;
            match label.as_array().filter(|list| list.len() == 1).map_or(label, |list| &list[0]) {
                Value::String(label) if !label.trim().is_empty() => Some(label.trim().into()),
                Value::Number(number) => Some(number.to_string()),
                _ => None,
            }
        };
        let offsets =
            find_offset(0, &["start", "start_offset"]).zip(find_offset(1, &["end", "end_offset"]));
        let Some(((start, end), label)) = offsets.zip(find_label()) else {
            return Err(Diagnostic::new(
                format!("`{}` is not a span", escape_for_display(value.to_string().as_bytes())),
                "write a span as [0,3,\"PER\"] or {\"start\":0,\"end\":3,\"label\":\"PER\"}",
            ));
        };
        reject_multiline_label(label.as_bytes())?;
        Ok(Self { start, end, label })
    }

    /// Formats the offsets, the label, and the part of `text` that the span covers.
    fn describe(&self, text: &str) -> String {
        let covered = String::from_iter(text.chars().take(self.end).skip(self.start));
        let [label, covered] = [&self.label, &covered].map(|it| escape_for_display(it.as_bytes()));
        format!("[{}, {}, {label}] (`{covered}`)", self.start, self.end)
    }

    /// Returns the tokens that the span covers, given their `offsets` in `text`, which has
    /// `char_count` code points. Whitespace at the ends of a span is ignored.
    fn find_tokens(
        &self,
        text: &str,
        char_count: usize,
        offsets: &[CompactRange],
    ) -> Result<Range<usize>, Diagnostic> {
        const OFFSET_HELP: &str =
            "offsets count code points from 0, not bytes or UTF-16 units, and the end is exclusive";
        let first = offsets.partition_point(|token| token.end as usize <= self.start);
        let end = offsets.partition_point(|token| (token.start as usize) < self.end);
        let make_diagnostic = |cause: String, help| {
            Err(Diagnostic::new(format!("the span {} {cause}", self.describe(text)), help))
        };
        if self.end > char_count {
            return make_diagnostic(
                format!("ends after the text, whose length is {char_count}"),
                OFFSET_HELP.into(),
            );
        }
        if first >= end || self.start >= self.end {
            return make_diagnostic("covers no token".into(), OFFSET_HELP.into());
        }
        let split_token = [offsets[first], offsets[end - 1]].into_iter().find(|token| {
            [self.start, self.end]
                .iter()
                .any(|&it| (token.start as usize + 1..token.end as usize).contains(&it))
        });
        let Some(token) = split_token else { return Ok(first..end) };
        let token =
            String::from_iter(text.chars().take(token.end as usize).skip(token.start as usize));
        make_diagnostic(
            format!(
                "is misaligned: it splits the token `{}`",
                escape_for_display(token.as_bytes())
            ),
            message![
                OFFSET_HELP,
                "; if spans do split words, train with ",
                Parameter::Tokenizer.with_value("characters")
            ],
        )
    }
}

impl Parser<'_> {
    /// Adds the tokens of `text` as a sequence, and labels them if `spans` is given.
    pub(super) fn push_annotated_text(
        &mut self,
        line: CompactRange,
        text: &str,
        spans: Option<Vec<CharacterSpan>>,
    ) -> Result<(), Diagnostic> {
        let (first_token, batch) = (self.batch.tokens.len(), &mut *self.batch);
        if !self.row_format.requires_labels || !text.trim().is_empty() {
            let start = batch.append_text(text.as_bytes()).start as usize;
            batch.push_stored_text(text, start, self.row_format.tokenizer, line);
        }
        let Some(mut spans) = spans else { return Ok(()) };
        spans.sort_unstable();
        spans.dedup();
        let (outside, char_count) = (batch.append_text(b"O"), text.chars().count());
        batch.tokens[first_token..].iter_mut().for_each(|token| token.gold = Some(outside));
        let mut previous: Option<(&CharacterSpan, usize)> = None;
        for span in &spans {
            let offsets = batch.char_ranges.get(first_token..).unwrap_or_default();
            let tokens = span.find_tokens(text, char_count, offsets)?;
            if let Some((other, _)) =
                previous.replace((span, tokens.end)).filter(|it| it.1 > tokens.start)
            {
                let message = format!(
                    "the spans {} and {} overlap",
                    other.describe(text),
                    span.describe(text)
                );
                let help = "a token has one label; keep one span, or train a model for each layer";
                return Err(Diagnostic::new(message, help));
            }
            let [begin, inside] = [b"B-", b"I-"].map(|prefix| CompactRange {
                start: batch.append_text(prefix).start,
                end: batch.append_text(span.label.as_bytes()).end,
            });
            for (index, token) in batch.tokens[first_token..][tokens].iter_mut().enumerate() {
                token.gold = Some(if index == 0 { begin } else { inside });
            }
        }
        Ok(())
    }
}
