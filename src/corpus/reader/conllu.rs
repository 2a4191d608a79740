//! Reads CoNLL-U.

use std::path::Path;

use super::RowFormat;
use super::batch::CompactRange;
use super::column_selection::{ColumnNames, ColumnSelection};
use super::parse::{Parser, reject_empty_cell, split_fields, split_row};
use crate::corpus::{Format, ReadOptions, Schema, Separator, Vocabulary};
use crate::support::error::{Diagnostic, escape_for_display, format_count};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// The fields of a line.
pub(super) const FIELD_NAMES: [&str; 10] =
    ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"];
const UPOS_FIELD: usize = 3;
pub(super) const MISC_FIELD: usize = 9;

const MISC_PREFIX: &str = "misc:";

/// The label of a word whose MISC field lacks the label's key.
const ABSENT_KEY_LABEL: &[u8] = b"O";

/// The key for the labels of a model that was not trained on CoNLL-U, unless they are [`UPOS_TAGS`].
const DEFAULT_MISC_KEY: &str = "Label";
const UPOS_TAGS: &str =
    "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X";

/// The field of a CoNLL-U line that has the label, or a key of its MISC field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConlluLabel {
    /// An index of [`FIELD_NAMES`].
    pub(super) field: usize,
    pub(super) misc_key: Option<String>,
}

impl Default for ConlluLabel {
    fn default() -> Self {
        Self { field: UPOS_FIELD, misc_key: None }
    }
}

fn find_field(name: &str) -> Option<usize> {
    let field = FIELD_NAMES.iter().position(|field| field.eq_ignore_ascii_case(name));
    field.or_else(|| name.parse().ok())
}

/// Returns the value of `entry`, a part of a MISC field, if it has `key`.
pub(super) fn strip_key<'a>(entry: &'a [u8], key: &str) -> Option<&'a [u8]> {
    entry.strip_prefix(key.as_bytes())?.strip_prefix(b"=")
}

impl ConlluLabel {
    /// Parses the name or number of a field, or a MISC key with or without [`MISC_PREFIX`].
    fn parse(name: &str) -> Result<Self> {
        let has_prefix =
            name.get(..MISC_PREFIX.len()).is_some_and(|it| it.eq_ignore_ascii_case(MISC_PREFIX));
        let key = if has_prefix { &name[MISC_PREFIX.len()..] } else { name };
        let is_key =
            !key.is_empty() && !key.contains(|it: char| it.is_whitespace() || "|=".contains(it));
        match find_field(name) {
            Some(field @ 2..=MISC_FIELD) => Ok(Self { field, misc_key: None }),
            None if is_key => Ok(Self { field: MISC_FIELD, misc_key: Some(key.into()) }),
            _ => Err(Error::setting(
                Parameter::LabelColumn,
                format!(
                    "`{name}` is not one of {} or {MISC_PREFIX}KEY",
                    FIELD_NAMES[2..].join(", ")
                ),
            )),
        }
    }

    fn get_name(&self) -> String {
        let format_key = |key| format!("{MISC_PREFIX}{key}");
        self.misc_key.as_ref().map_or_else(|| FIELD_NAMES[self.field].into(), format_key)
    }

    /// Returns whether `text`, which is whole lines, may have a label in this field.
    pub(super) fn may_occur_in(&self, text: &[u8]) -> bool {
        let Some(key) = &self.misc_key else { return true };
        memchr::memmem::find_iter(text, &format!("{key}="))
            .any(|offset| text[..offset].last().is_some_and(|byte| b"\t|".contains(byte)))
    }

    /// Returns the error for the file at `path`, in which the key of this label does not occur.
    pub(super) fn make_absent_key_error(&self, path: &Path) -> Error {
        let message = format!(
            "no word of {} has a label at `{}`; select the field, or the key as {MISC_PREFIX}KEY",
            path.display(),
            self.get_name()
        );
        Error::setting(Parameter::LabelColumn, message)
    }
}

/// Rejects `lines` to score if their UPOS field does not have the labels of the model.
pub(super) fn reject_unknown_upos<'a>(
    lines: impl Iterator<Item = &'a [u8]>,
    vocabulary: &Vocabulary,
) -> Result<(), Diagnostic> {
    let is_label = |text: &[u8]| vocabulary.labels.find(text).is_some();
    let words = lines.filter(|line| line[0] != b'#').map(|line| split_row(line, Separator::Tab));
    let words = Vec::from_iter(words.filter(|fields| fields.len() == FIELD_NAMES.len()));
    if 10 * words.iter().filter(|fields| is_label(fields[UPOS_FIELD])).count() >= words.len() {
        return Ok(());
    }
    let entries = words.iter().flat_map(|fields| fields[MISC_FIELD].split(|&byte| byte == b'|'));
    let key = entries
        .filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='))
        .find_map(|(key, value)| is_label(value.as_bytes()).then_some(key));
    let key = escape_for_display(key.unwrap_or("KEY").as_bytes());
    let help = message![
        "pass ",
        Parameter::LabelColumn.with_value(format!("{MISC_PREFIX}{key}")),
        ", or a field such as xpos; if UPOS is the label, pass ",
        Parameter::LabelColumn.with_value("upos")
    ];
    Err(Diagnostic::new(
        "the UPOS field would be scored, but does not have the model's labels",
        help,
    ))
}

impl RowFormat {
    /// Selects the label and the input fields, from `options` or else from `schema`, and checks that
    /// the template reads only inputs.
    pub(super) fn select_conllu_fields(
        &mut self,
        options: &ReadOptions,
        schema: Option<&Schema>,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<()> {
        let remembered = ColumnNames::from_schema_in_format(schema, Format::Conllu);
        let label_name = options.label_column.as_ref().or(remembered.label.as_ref());
        let is_upos_tag = |label: &[u8]| UPOS_TAGS.split(' ').any(|tag| tag.as_bytes() == label);
        let has_other_labels = |vocabulary: &Vocabulary| {
            vocabulary.schema.format != Format::Conllu && !vocabulary.labels.iter().all(is_upos_tag)
        };
        self.conllu_label = match label_name {
            Some(name) => ConlluLabel::parse(name)?,
            None if !self.requires_labels && vocabulary.is_some_and(has_other_labels) => {
                ConlluLabel::parse(DEFAULT_MISC_KEY)?
            }
            None => ConlluLabel::default(),
        };
        let label_field = self.conllu_label.field;
        let find_input = |name: &String| {
            find_field(name)
                .filter(|&field| field <= MISC_FIELD && field != label_field)
                .ok_or_else(|| {
                    let message = format!(
                        "`{name}` has the label, or is not one of {}",
                        FIELD_NAMES.join(", ")
                    );
                    Error::setting(Parameter::InputColumns, message)
                })
        };
        let names = if options.input_columns.is_empty() {
            &remembered.inputs
        } else {
            &options.input_columns
        };
        let inputs = names.iter().map(find_input).collect::<Result<Vec<_>>>()?;
        self.input_column_count = inputs.len().max(1);
        self.column_names = ColumnNames {
            label: label_name.map(|_| self.conllu_label.get_name()),
            inputs: inputs.iter().map(|&field| FIELD_NAMES[field].into()).collect(),
            sequence: None,
        };
        // By default a template sees every field from FORM on, but may not read the label.
        let (inputs, label_column) = match inputs.is_empty() {
            true => (Vec::from_iter(1..FIELD_NAMES.len()), Some(label_field - 1)),
            false => (inputs, None),
        };
        if let Some(template) = &options.template {
            template.validate_columns(inputs.len(), label_column)?;
        }
        self.selection = Some(ColumnSelection { inputs, ..ColumnSelection::default() });
        Ok(())
    }
}

/// Rejects training `labels` that show that no word had the MISC key that `schema` names.
pub(crate) fn reject_absent_misc_key<'a>(
    schema: &Schema,
    mut labels: impl Iterator<Item = &'a [u8]>,
) -> Result<()> {
    let key = schema.label_column.as_ref().and_then(|name| name.strip_prefix(MISC_PREFIX));
    match key.filter(|_| schema.format == Format::Conllu && labels.all(|it| it == ABSENT_KEY_LABEL))
    {
        Some(key) => Err(Error::setting(
            Parameter::LabelColumn,
            format!(
                "`{key}` is not one of {}, and no word has a label under that key in its MISC field",
                FIELD_NAMES[2..].join(", ")
            ),
        )),
        None => Ok(()),
    }
}

impl Parser<'_> {
    pub(super) fn parse_conllu_line(&mut self, line: CompactRange) -> Result<(), Diagnostic> {
        let (text, fields) = (self.text, &mut self.cells);
        if text[line.to_range()].trim_ascii_start().starts_with(b"#") {
            self.push_marker(line, false);
            return Ok(());
        }
        fields.clear();
        split_fields(text, line, Separator::Tab, fields);
        reject_empty_cell(text, fields).map_err(|diagnostic| Diagnostic {
            help: "write _ in an empty field".into(),
            ..diagnostic
        })?;
        if fields.len() != FIELD_NAMES.len() {
            let message =
                format!("found {}, but CoNLL-U has 10", format_count(fields.len(), "field"));
            let help = message![
                "separate fields with tabs, and write _ for an empty one; for one token a line pass ",
                Parameter::Format.with_value("columns"),
                ", and for running text ",
                Parameter::Format.with_value("text")
            ];
            return Err(Diagnostic::new(message, help));
        }
        let id = &text[fields[0].to_range()];
        if !id.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'.')) {
            let message = format!("`{}` is not a CoNLL-U word index", escape_for_display(id));
            let help = message![
                "start a comment with #, or pass ",
                Parameter::Format.with_value("columns")
            ];
            return Err(Diagnostic::new(message, help));
        }
        if !id.iter().all(u8::is_ascii_digit) {
            self.push_marker(line, false);
            return Ok(());
        }
        let gold = self.find_conllu_label()?.filter(|_| self.row_format.has_labels());
        let first_field = self.push_selected_inputs();
        self.push_token(line, first_field, gold)
    }

    /// Returns the label among the fields in `self.cells`.
    fn find_conllu_label(&mut self) -> Result<Option<CompactRange>, Diagnostic> {
        let ConlluLabel { field, misc_key } = &self.row_format.conllu_label;
        let (range, name) = (self.cells[*field], FIELD_NAMES[*field]);
        let value = &self.text[range.to_range()];
        if let Some(key) = misc_key {
            let label = value.split(|&byte| byte == b'|').find_map(|entry| strip_key(entry, key));
            return Ok(match label.filter(|label| !label.is_empty()) {
                Some(label) => Some(CompactRange::from_subslice(self.text, label)),
                None if self.row_format.requires_labels && !self.row_format.partial_labels => {
                    Some(self.batch.append_text(ABSENT_KEY_LABEL))
                }
                None => self.accept_missing_label(|| unreachable!("no label is required"))?,
            });
        }
        // In the other fields `_` can be a value: an empty list, or a literal underscore.
        if value == b"_" && !matches!(name, "lemma" | "feats" | "misc") {
            self.accept_missing_label(|| format!("the {} field is `_`", name.to_uppercase()))?;
        }
        Ok(Some(range))
    }
}
