//! Heuristics that detect files that would parse, but in the wrong format.
//!
//! The checks only reject input; they never change how it is parsed. Those for column data are
//! skipped if the format is set explicitly.

use std::collections::HashSet;

use super::parse::split_row;
use crate::corpus::storage::sequences::NODES;
use crate::corpus::{Separator, Vocabulary};
use crate::labels::SpanLabel;
use crate::support::error::Diagnostic;
use crate::support::message::message;
use crate::{Message, Parameter};

/// Returns a clause that suggests reading running text, if the model takes `column_count` = 1.
pub(super) fn suggest_text_format(column_count: usize) -> Message {
    match column_count {
        1 => message!["; for one sequence a line, pass ", Parameter::Format.with_value("text")],
        _ => Message::default(),
    }
}

/// Returns whether there is a model, and `text` is one of its labels.
pub(super) fn is_model_label(vocabulary: Option<&Vocabulary>, text: &[u8]) -> bool {
    vocabulary.is_some_and(|vocabulary| vocabulary.labels.find(text).is_some())
}

/// Returns whether most of `tokens` have several spaces, unlike the model's training tokens.
pub(super) fn has_running_text<'a>(
    vocabulary: &Vocabulary,
    tokens: impl Iterator<Item = &'a [u8]>,
) -> bool {
    let count_spaces = |text: &[u8]| memchr::memchr_iter(b' ', text).count();
    let mut phrases = Vec::from_iter(tokens);
    let token_count = phrases.len();
    phrases.retain(|token| !token.contains(&b'\t') && count_spaces(token) >= 2);
    if 2 * phrases.len() <= token_count {
        return false;
    }
    // The model does not store its tokens, but its attributes contain them.
    let lines = vocabulary.template.iter().flat_map(|template| template.get_parsed_lines());
    let literal_space_count =
        lines.map(|line| count_spaces(&line.literals.concat())).max().unwrap_or(0);
    let attributes = Vec::from_iter(
        vocabulary.nodes.iter().filter(|name| count_spaces(name) >= literal_space_count + 2),
    );
    let is_known = |phrase: &&&[u8]| {
        attributes.iter().any(|name| {
            name[name.len().saturating_sub(phrase.len())..].eq_ignore_ascii_case(phrase)
        })
    };
    20 * attributes.len() <= vocabulary.nodes.len()
        && 2 * phrases.iter().filter(|phrase| !is_known(phrase)).count() > token_count
}

/// The first rows of a file, trimmed. There is at least one, and none is empty.
pub(super) struct RowSample<'a> {
    pub rows: &'a [&'a [u8]],
    /// The vocabulary of the model that the file is read for; `None` in training.
    pub vocabulary: Option<&'a Vocabulary>,
}

impl RowSample<'_> {
    fn is_label_or_placeholder(&self, text: &[u8]) -> bool {
        matches!(text, b"_" | b"?" | b"-" | b"X") || is_model_label(self.vocabulary, text)
    }

    fn count_rows(&self, predicate: impl Fn(&[u8]) -> bool) -> usize {
        self.rows.iter().filter(|row| predicate(row)).count()
    }

    fn matches_majority(&self, predicate: impl Fn(&[u8]) -> bool) -> bool {
        2 * self.count_rows(predicate) > self.rows.len()
    }

    /// Rejects sentences that would each be one token, because only tabs separate the columns.
    pub fn reject_running_text(&self) -> Result<(), Diagnostic> {
        let vocabulary = self.vocabulary.filter(|it| it.schema.column_count == 1);
        if vocabulary.is_some_and(|it| has_running_text(it, self.rows.iter().copied())) {
            let help = message![
                "pass ",
                Parameter::Format.with_value("text"),
                "; if each line is one token, pass ",
                Parameter::Format.with_value("columns")
            ];
            let message = "this looks like running text, but each line would be read as one token";
            return Err(Diagnostic::new(message, help));
        }
        Ok(())
    }

    /// Rejects comma- or semicolon-separated rows, such as `dog,NOUN` and `dog, NOUN`.
    pub fn reject_csv(&self) -> Result<(), Diagnostic> {
        for (delimiter, name) in [(b',', "commas"), (b';', "semicolons")] {
            let is_delimited_without_spaces = |row: &[u8]| {
                let Some(offset) = memchr::memrchr(delimiter, row) else { return false };
                let cell = &row[offset + 1..];
                let label = cell.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
                offset > 0
                    && !row.iter().any(u8::is_ascii_whitespace)
                    && (self.vocabulary.is_none()
                        || is_model_label(self.vocabulary, label.unwrap_or(cell)))
            };
            let is_delimited_with_spaces = |row: &[u8]| {
                let ends_with_delimiter =
                    |word: &&[u8]| word.len() > 1 && word.ends_with(&[delimiter]);
                let fields = split_row(row, Separator::Blank);
                let [cells @ .., _] = &fields[..] else { return false };
                !cells.is_empty() && cells.iter().all(ends_with_delimiter)
            };
            // Most tokens in an author list end in a comma, so the form with spaces must match
            // every row.
            if self.matches_majority(is_delimited_without_spaces)
                || self.count_rows(is_delimited_with_spaces) >= self.rows.len().max(5)
            {
                let help = message![
                    "start the file with a header, and pass ",
                    Parameter::Format.with_value("table"),
                    "; if blanks do separate the columns, pass ",
                    Parameter::Format.with_value("columns")
                ];
                return Err(Diagnostic::new(format!("{name} seem to separate the columns"), help));
            }
        }
        Ok(())
    }

    /// Rejects rows of quoted cells, such as `"dog"⇥"NOUN"`. Spreadsheets may leave numbers
    /// unquoted, so a majority of rows is sufficient.
    pub fn reject_quoted_cells(&self, help: impl Into<Message>) -> Result<(), Diagnostic> {
        let is_quoted = |cell: &&[u8]| {
            matches!(cell, [b'"', _, .., b'"']) && !is_model_label(self.vocabulary, cell)
        };
        let is_row_quoted = |row: &[u8]| {
            let has_tab = row.contains(&b'\t');
            split_row(row, if has_tab { Separator::Tab } else { Separator::Blank })
                .iter()
                .all(is_quoted)
        };
        if self.matches_majority(is_row_quoted) {
            return Err(Diagnostic::new(
                "every cell is in double quotes, which would be read as text",
                help,
            ));
        }
        Ok(())
    }

    /// Rejects item data that parses as columns because every item has the same attribute count.
    pub fn reject_item_format(&self) -> Result<(), Diagnostic> {
        let is_attribute = |field: &&[u8]| {
            let has_numeric_value =
                |offset: usize| fast_float2::parse::<f32, _>(&field[offset + 1..]).is_ok();
            let colon = memchr::memrchr(b':', field);
            let has_attribute_syntax = field[1..].contains(&b'=')
                || matches!(*field, b"__BOS__" | b"__EOS__")
                || colon.is_some_and(|offset| {
                    has_numeric_value(offset) || field[..offset].ends_with(b"\\")
                });
            has_attribute_syntax && !is_model_label(self.vocabulary, field)
        };
        let rows_end_in_attribute = self.matches_majority(|row| {
            split_row(row, Separator::Tab)[1..].last().is_some_and(is_attribute)
        });
        let rows_have_only_attributes = self
            .matches_majority(|row| split_row(row, Separator::Tab)[1..].iter().all(is_attribute));
        // Labels such as `Case=Nom` resemble attributes, but have fewer distinct values than words.
        let rows: Vec<_> = self.rows.iter().map(|row| split_row(row, Separator::Tab)).collect();
        let distinct_first_count = rows.iter().map(|row| row[0]).collect::<HashSet<_>>().len();
        let distinct_rest_count = rows.iter().map(|row| &row[1..]).collect::<HashSet<_>>().len();
        let has_item_distribution = if rows_have_only_attributes {
            distinct_first_count <= distinct_rest_count
        } else {
            2 * distinct_first_count <= distinct_rest_count
        };
        if self.rows[0].starts_with(b"@weight:") || (rows_end_in_attribute && has_item_distribution)
        {
            let help = message![
                "pass ",
                Parameter::Format.with_value("items"),
                ", or ",
                Parameter::Format.with_value("columns"),
                " if the label does come last"
            ];
            return Err(Diagnostic::new("this looks like a CRFsuite item file, not columns", help));
        }
        Ok(())
    }

    /// Rejects rows that lack an input column, so that the label would be read as the last input.
    pub fn reject_missing_input_column(&self, separator: Separator) -> Result<(), Diagnostic> {
        let Some(Vocabulary { nodes, template: Some(template), schema, .. }) = self.vocabulary
        else {
            return Ok(());
        };
        let Some(last_column @ 1..) = schema.column_count.checked_sub(1) else { return Ok(()) };
        let lines = template.get_parsed_lines().iter().filter(|line| {
            let [macro_call] = &line.macros[..] else { return false };
            line.has_kind[NODES]
                && macro_call.column == last_column
                && macro_call.function.is_identity()
        });
        let is_input = |field: &[u8]| {
            lines.clone().any(|line| nodes.find(&line.literals.join(field)).is_some())
        };
        let has_label_as_input = |row: &[u8]| {
            let fields = split_row(row, separator);
            fields.len() == schema.column_count
                && is_model_label(self.vocabulary, fields[last_column])
                && !is_input(fields[last_column])
        };
        if lines.clone().next().is_some() && self.matches_majority(has_label_as_input) {
            let message =
                format!("column {last_column} contains labels, but the model takes it as input");
            let help = message![
                "add the missing column; if none is missing, pass ",
                Parameter::Format.with_value("columns")
            ];
            return Err(Diagnostic::new(message, help));
        }
        Ok(())
    }

    /// Rejects rows of `column_count` columns, if `label_column` contains neither labels nor a
    /// placeholder. A sentence on one line looks like that.
    pub fn reject_extra_input_column(
        &self,
        separator: Separator,
        column_count: usize,
        label_column: usize,
    ) -> Result<(), Diagnostic> {
        let Some(Vocabulary { schema, .. }) = self.vocabulary else { return Ok(()) };
        let get_extra_field = |row| {
            let fields = split_row(row, separator);
            (fields.len() == column_count).then(|| fields[label_column])
        };
        let fields: Option<Vec<_>> = self.rows.iter().copied().map(get_extra_field).collect();
        let Some(fields) = fields else { return Ok(()) };
        let has_label = |field: &&[u8]| {
            field
                .split(|&byte| byte == b'|')
                .chain([*field])
                .any(|part| is_model_label(self.vocabulary, part))
        };
        let resembles_label = |field: &&&[u8]| {
            self.is_label_or_placeholder(field)
                || SpanLabel::parse(field).is_some_and(|label| !label.entity_type.is_empty())
        };
        let is_constant = fields.len() > 1 && fields.iter().all(|field| *field == fields[0]);
        if is_constant
            || fields.iter().any(has_label)
            || 2 * fields.iter().filter(resembles_label).count() >= fields.len()
        {
            return Ok(());
        }
        let message = format!(
            "column {} is not an input of the model, and contains none of its labels; this looks \
             like running text or the columns of another model",
            label_column
        );
        let help = message![
            "put each token on its own line, with the columns of the training data",
            suggest_text_format(schema.column_count),
            "; if that column does hold labels, pass ",
            Parameter::Format.with_value("columns")
        ];
        Err(Diagnostic::new(message, help))
    }

    /// Rejects rows that have neither the labels nor any of the attributes of a model of items.
    pub fn reject_unknown_items(&self) -> Result<(), Diagnostic> {
        let Some(Vocabulary { nodes, .. }) = self.vocabulary else { return Ok(()) };
        let is_attribute = |field: &&[u8]| {
            // An escape sequence occurs only in items.
            field.contains(&b'\\')
                || field
                    .split(|&byte| byte == b':')
                    .next()
                    .is_some_and(|it| nodes.find(it).is_some())
        };
        let has_attribute =
            |row: &[u8]| split_row(row, Separator::Tab)[1..].iter().any(is_attribute);
        let has_label = |row: &[u8]| {
            row.starts_with(b"@weight:")
                || self.is_label_or_placeholder(split_row(row, Separator::Tab)[0])
        };
        if self.count_rows(has_attribute) > 0 || self.matches_majority(has_label) {
            return Ok(());
        }
        let help = message![
            "start each line with a label or _, followed by its tab-separated attributes; if it \
             does, pass ",
            Parameter::Format.with_value("items")
        ];
        let message = "this looks like words or columns, but the model was trained on items, and \
                       the first lines have none of its attributes";
        Err(Diagnostic::new(message, help))
    }

    /// Rejects unlabelled items, whose first attribute would be read as the label.
    pub fn reject_unlabelled_items(&self) -> Result<(), Diagnostic> {
        let is_unlabelled = |row: &[u8]| {
            let first_field = split_row(row, Separator::Tab)[0];
            let name = first_field.split(|&byte| byte == b':').next().unwrap_or(first_field);
            let is_attribute =
                self.vocabulary.is_some_and(|vocabulary| vocabulary.nodes.find(name).is_some());
            is_attribute && !is_model_label(self.vocabulary, first_field) && first_field != b"_"
        };
        if self.matches_majority(is_unlabelled) {
            let help = "start each item with a label; when tagging, use _ as a placeholder";
            return Err(Diagnostic::new("the first field is an attribute, not a label", help));
        }
        Ok(())
    }
}
