//! Selects the input and label keys of JSON Lines from the first records.

use serde_json::{Map, Value};

use super::RowFormat;
use super::column_selection::ColumnNames;
use super::jsonl::{RECORD_HELP, diagnose_json_error};
use crate::Parameter;
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::message::message;

/// The default keys, each in order of preference.
const TOKEN_KEYS: [&str; 3] = ["tokens", "words", "text"];
const LABEL_KEYS: [&str; 6] = ["ner_tags", "tags", "labels", "label", "ner", "ner_labels"];
const TEXT_KEYS: [&str; 2] = ["text", "data"];
const SPAN_KEYS: [&str; 5] = ["label", "labels", "entities", "spans", "ents"];

/// Parses a record of the sample. spaCy's pair `[text, {…}]` becomes an object.
fn parse_sample_record(line: &[u8]) -> Result<Map<String, Value>, Diagnostic> {
    let value = serde_json::from_slice(line);
    if let Ok(Value::Array(values)) = &value
        && let [text @ Value::String(_), Value::Object(annotations)] = &values[..]
    {
        return Ok(annotations
            .clone()
            .into_iter()
            .chain([("text".into(), text.clone())])
            .collect());
    }
    match value {
        Ok(Value::Object(record)) => Ok(record),
        _ if line.starts_with(b"[") => Err(Diagnostic::new(
            "this looks like one JSON array, not JSON Lines",
            "write each record on a line of its own, as jq -c '.[]' does",
        )),
        Ok(_) => Err(Diagnostic::new("the line is not a JSON object", RECORD_HELP)),
        Err(error) => Err(diagnose_json_error(&error)),
    }
}

impl RowFormat {
    /// Selects the keys of the records that start with `lines`: those `given` in the options, else
    /// those `remembered` from training if the records have them, else the defaults.
    pub(super) fn select_json_keys<'a>(
        &mut self,
        mut lines: impl Iterator<Item = &'a [u8]>,
        given: ColumnNames,
        remembered: ColumnNames,
        needs_labels: bool,
    ) -> Result<(), Diagnostic> {
        let first = parse_sample_record(lines.next().unwrap_or_default())?;
        let others = Vec::from_iter(lines.filter_map(|line| parse_sample_record(line).ok()));
        let records = || std::iter::once(&first).chain(&others);
        let find_list = |key: &str| {
            records().find_map(|record| record.get(key)?.as_array().filter(|list| !list.is_empty()))
        };
        let has_scalars =
            |key: &str| find_list(key).is_some_and(|it| it[0].is_string() || it[0].is_number());
        let has_spans =
            |key: &str| find_list(key).is_some_and(|it| it[0].is_array() || it[0].is_object());
        let is_list = |key: &str| first.get(key).is_some_and(Value::is_array);
        let is_string = |key: &str| first.get(key).is_some_and(Value::is_string);
        let is_empty_list = |key: &str| is_list(key) && find_list(key).is_none();
        let diagnose_missing = |description: String,
                                parameter: Parameter,
                                is_usable: &dyn Fn(&str) -> bool| {
            let keys = Vec::from_iter(first.keys().map(String::as_str).filter(|it| is_usable(it)));
            let help = match keys.is_empty() {
                true => RECORD_HELP.into(),
                false => {
                    let keys = escape_for_display(keys.join(", ").as_bytes()).to_string();
                    message![
                        "pass ",
                        parameter,
                        format!(" with a key of the record: {keys}; or {RECORD_HELP}")
                    ]
                }
            };
            Diagnostic::new(format!("the JSON record has no {description}"), help)
        };
        // A short list of strings beside nested records, such as the class names, is not tokens.
        let is_input = |key: &str| {
            let count_elements = |value: &Value| value.as_array().map(Vec::len);
            let has_equal_length = |(other, value): (&String, &Value)| {
                other != key
                    && has_scalars(other)
                    && count_elements(value) == count_elements(&first[key])
            };
            is_string(key)
                || has_scalars(key) && (!needs_labels || first.iter().any(has_equal_length))
        };

        let text_key = TEXT_KEYS.into_iter().find(|key| is_string(key));
        let token_key = TOKEN_KEYS.into_iter().find(|key| has_scalars(key) || is_empty_list(key));
        let prefers_text =
            match given.label.as_ref().or(remembered.label.as_ref().filter(|it| is_list(it))) {
                Some(key) => has_spans(key),
                None => {
                    SPAN_KEYS.into_iter().any(has_spans) && !LABEL_KEYS.into_iter().any(has_scalars)
                }
            };
        let default_input =
            if prefers_text { text_key.or(token_key) } else { token_key.or(text_key) };
        let has_remembered_inputs = remembered.inputs.first().is_some_and(|key| {
            has_scalars(key)
                || is_string(key)
                    && (default_input.is_none()
                        || !TEXT_KEYS.contains(&&**key)
                        || text_key == Some(key))
        });
        let inputs = match default_input {
            _ if !given.inputs.is_empty() => given.inputs,
            _ if has_remembered_inputs => remembered.inputs,
            Some(key) => vec![key.into()],
            None => {
                return Err(diagnose_missing(
                    "list `tokens` and no string `text`".into(),
                    Parameter::InputColumns,
                    &is_input,
                ));
            }
        };
        let is_text = matches!(&inputs[..], [key] if is_string(key));
        if let Some(key) = inputs.iter().find(|key| !is_text && !is_list(key)) {
            return Err(diagnose_missing(
                format!("list `{key}`"),
                Parameter::InputColumns,
                &is_input,
            ));
        }

        let default_keys = if is_text { &SPAN_KEYS[..] } else { &LABEL_KEYS };
        let has_labels = |key: &str| if is_text { has_spans(key) } else { has_scalars(key) };
        let is_free = |key: &&str| !inputs.iter().any(|input| input == key);
        let other_keys = Vec::from_iter(
            first
                .keys()
                .map(String::as_str)
                .filter(is_free)
                .filter(|key| !is_text && has_labels(key)),
        );
        let is_label = |key: &str| is_free(&key) && has_labels(key);
        // With lists of tokens, such a key has the annotation in a form that is not supported.
        let token_span_key =
            LABEL_KEYS.into_iter().chain(SPAN_KEYS).find(|key| !is_text && has_spans(key));
        let default_keys_left = || default_keys.iter().copied().filter(is_free);
        let default_label = default_keys_left()
            .find(|key| has_labels(key))
            .or(other_keys
                .first()
                .copied()
                .filter(|_| other_keys.len() == 1 && token_span_key.is_none()))
            .or_else(|| default_keys_left().find(|key| is_empty_list(key)));
        // The default keys are synonyms, but another key names a different annotation.
        let is_synonym = |key: &str| LABEL_KEYS.contains(&key) || SPAN_KEYS.contains(&key);
        let remembered_label = remembered.label.filter(|key| has_labels(key) || !is_synonym(key));
        let label = given.label.or(remembered_label).or(default_label.map(String::from));
        match &label {
            Some(key) if inputs.contains(key) => {
                let help = message!["select a different key with ", Parameter::LabelColumn];
                return Err(Diagnostic::new(
                    format!("`{key}` is selected as the label and as an input"),
                    help,
                ));
            }
            Some(key) if needs_labels && !is_list(key) && !has_labels(key) => {
                return Err(diagnose_missing(
                    format!("list `{key}`"),
                    Parameter::LabelColumn,
                    &is_label,
                ));
            }
            None if needs_labels => {
                let description = match token_span_key {
                    _ if is_text => "list of spans, such as `label`".into(),
                    Some(key) => format!(
                        "list of one label a token; the spans of `{key}` need a string `text` and character offsets"
                    ),
                    None => "list of labels named `tags` or `ner_tags`".into(),
                };
                return Err(diagnose_missing(description, Parameter::LabelColumn, &is_label));
            }
            _ => {}
        }
        // Spans that are not needed may be misaligned, so they are not read.
        let label = label.filter(|_| self.has_labels() && (needs_labels || !is_text));
        self.set_has_labels(label.is_some());
        (self.has_character_spans, self.input_column_count) = (is_text, inputs.len());
        self.column_names = ColumnNames { label, inputs, sequence: None };
        Ok(())
    }
}
