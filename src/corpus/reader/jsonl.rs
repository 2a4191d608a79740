//! Reads JSON Lines. A record is one sequence: lists of tokens and labels, or text with spans.
//!
//! The keys are selected once, from the first records. After that the other keys are skipped, and
//! a string without escapes is not copied.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::RowFormat;
use super::batch::{Batch, CompactRange};
use super::character_spans::CharacterSpan;
use super::column_selection::ColumnNames;
use super::parse::Parser;
use super::table::trim_range;
use crate::support::error::{Diagnostic, escape_for_display, format_count};

pub(super) const RECORD_HELP: &str = "write one record a line, such as {\"tokens\":[\"Ana\"],\"tags\":[\"B-PER\"]} or \
                           {\"text\":\"Ana\",\"label\":[[0,3,\"PER\"]]}";

pub(super) fn diagnose_json_error(error: &serde_json::Error) -> Diagnostic {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |parts| parts.0);
    let cause = escape_for_display(cause.as_bytes());
    Diagnostic::new(format!("invalid JSON record at byte {}: {cause}", error.column()), RECORD_HELP)
}

/// The values of one record's selected keys. The buffers are reused between records.
#[derive(Default)]
pub(super) struct JsonRecord {
    /// For each input key and then the label key: whether the record has it, and its list.
    lists: Vec<(bool, Vec<CompactRange>)>,
    text: String,
    spans: Vec<Value>,
}

/// Deserialises a record of `block_text` into `record`.
struct RecordVisitor<'a> {
    row_format: &'a RowFormat,
    block_text: &'a [u8],
    batch: &'a mut Batch,
    record: &'a mut JsonRecord,
}

impl<'de> Visitor<'de> for &mut RecordVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key_index) = map.next_key_seed(KeySeed(&self.row_format.column_names))? {
            match key_index {
                None => drop(map.next_value::<IgnoredAny>()?),
                Some(index) if std::mem::replace(&mut self.record.lists[index].0, true) => {
                    return Err(de::Error::custom("a key occurs twice"));
                }
                Some(0) if self.row_format.has_character_spans => {
                    self.record.text = map.next_value()?
                }
                Some(_) if self.row_format.has_character_spans => {
                    self.record.spans = map.next_value::<Option<_>>()?.unwrap_or_default()
                }
                Some(index) => map.next_value_seed(ListSeed {
                    scalar: ScalarSeed { block_text: self.block_text, batch: self.batch },
                    list: &mut self.record.lists[index].1,
                })?,
            }
        }
        Ok(())
    }

    /// Reads spaCy's pair of a text and an object.
    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<(), A::Error> {
        if !self.row_format.has_character_spans || self.record.lists[0].0 {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        }
        let make_length_error = || de::Error::custom("expected a text and an object");
        self.record.text = pair.next_element()?.ok_or_else(make_length_error)?;
        self.record.lists[0].0 = true;
        pair.next_element_seed(self)?.ok_or_else(make_length_error)
    }
}

impl<'de> DeserializeSeed<'de> for &mut RecordVisitor<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Deserialises a key to its index in [`JsonRecord::lists`], if it is selected.
struct KeySeed<'a>(&'a ColumnNames);

impl<'de> DeserializeSeed<'de> for KeySeed<'_> {
    type Value = Option<usize>;

    fn deserialize<D: de::Deserializer<'de>>(
        self,
        deserializer: D,
    ) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for KeySeed<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(self.0.inputs.iter().chain(&self.0.label).position(|name| name == key))
    }
}

/// Deserialises a list of scalars into `list`.
struct ListSeed<'a> {
    scalar: ScalarSeed<'a>,
    list: &'a mut Vec<CompactRange>,
}

impl<'de> DeserializeSeed<'de> for ListSeed<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for ListSeed<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(range) = elements.next_element_seed(&mut self.scalar)? {
            self.list.push(range);
        }
        Ok(())
    }
}

/// Deserialises a scalar to a range of the batch's text, which starts with `block_text`. `null` is
/// the empty string.
struct ScalarSeed<'a> {
    block_text: &'a [u8],
    batch: &'a mut Batch,
}

impl<'de> DeserializeSeed<'de> for &mut ScalarSeed<'_> {
    type Value = CompactRange;

    #[inline]
    fn deserialize<D: de::Deserializer<'de>>(
        self,
        deserializer: D,
    ) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut ScalarSeed<'_> {
    type Value = CompactRange;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    #[inline]
    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(CompactRange::from_subslice(self.block_text, text.as_bytes()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(self.batch.append_text(text.as_bytes()))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        self.visit_str(number.format_into(&mut fmt::NumBuffer::new()))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        self.visit_str(number.format_into(&mut fmt::NumBuffer::new()))
    }

    /// Data frames write the integer 1 as `1.0`, so an integral value is written as an integer.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        let text = format!("{number:?}");
        self.visit_str(text.strip_suffix(".0").unwrap_or(&text))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
        self.visit_str(if value { "true" } else { "false" })
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(CompactRange::default())
    }
}

impl Parser<'_> {
    pub(super) fn parse_json_line(
        &mut self,
        line: CompactRange,
        record: &mut JsonRecord,
    ) -> Result<(), Diagnostic> {
        let (row_format, names) = (self.row_format, &self.row_format.column_names);
        let keys = || names.inputs.iter().chain(&names.label);
        record.lists.resize_with(keys().count(), Default::default);
        for (is_present, list) in &mut record.lists {
            *is_present = false;
            list.clear();
        }
        record.spans.clear();
        let mut deserializer = serde_json::Deserializer::from_str(self.get_utf8_line(line)?);
        RecordVisitor { row_format, block_text: self.text, batch: self.batch, record }
            .deserialize(&mut deserializer)
            .and_then(|()| deserializer.end())
            .map_err(|error| diagnose_json_error(&error))?;
        let required_count = names.inputs.len() + usize::from(row_format.requires_labels);
        if let Some((key, _)) =
            keys().zip(&record.lists).take(required_count).find(|(_, list)| !list.0)
        {
            let help = "give every record the keys of the first; write [] for a text without spans";
            return Err(Diagnostic::new(format!("the record has no key `{key}`"), help));
        }
        let (inputs, labels) = record.lists.split_at(names.inputs.len());
        let labels = labels.first().filter(|list| list.0).map(|list| &list.1);
        if row_format.has_character_spans {
            let spans = record.spans.iter().map(CharacterSpan::from_json);
            let spans = labels.map(|_| spans.collect()).transpose()?;
            return self.push_annotated_text(line, &record.text, spans);
        }
        let token_count = inputs[0].1.len();
        if let Some((key, (_, list))) =
            keys().zip(&record.lists).find(|(_, it)| it.0 && it.1.len() != token_count)
        {
            let [expected, found] = [token_count, list.len()].map(|it| format_count(it, "element"));
            let message = format!("`{}` has {expected}, but `{key}` has {found}", names.inputs[0]);
            return Err(Diagnostic::new(message, "give each list one element for each token"));
        }
        for token in 0..token_count {
            let first_field = self.batch.fields.len();
            self.batch.fields.extend(inputs.iter().map(|list| list.1[token]));
            let gold = labels.map(|it| {
                trim_range(&self.batch.text, it[token].start as usize, it[token].end as usize)
            });
            let gold = gold.map_or(Ok(None), |label| self.validate_label(label))?;
            self.push_token(line, first_field, gold)?;
        }
        if token_count == 0 && !row_format.requires_labels {
            self.batch.sequences.push((self.batch.tokens.len(), 1.0));
        }
        self.end_sequence();
        Ok(())
    }
}
