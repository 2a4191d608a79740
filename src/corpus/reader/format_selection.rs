//! Selects the format of a file, and checks that the options apply to it.

use std::path::Path;

use super::column_selection::ColumnNames;
use super::header_names::{has_column_names, is_token_name};
use super::table::{has_delimiter, is_delimiter};
use crate::corpus::{Format, Gold, ReadOptions, Schema, Template, Vocabulary};
use crate::{Error, Parameter, Result};

/// Returns the format that the extension of `path` settles. A `.csv` file may hold columns.
pub(super) fn find_extension_format(path: &Path) -> Option<Format> {
    Format::from_path(path).filter(|&format| format != Format::Table)
}

/// Infers the format of a file from its `first_line`, the options, and the `schema` of the training
/// data. `None` selects the default.
pub(super) fn infer_format(
    path: &Path,
    first_line: &[u8],
    options: &ReadOptions,
    schema: Option<&Schema>,
    has_model: bool,
) -> Option<Format> {
    let training_format = schema.map(|schema| schema.format);
    let names = ColumnNames::from_options(options);
    let is_json = matches!(first_line.first(), Some(b'{' | b'['))
        && first_line.contains(&b':')
        && serde_json::from_slice::<serde::de::IgnoredAny>(first_line).is_ok();
    let is_text_header =
        schema.is_some_and(|it| it.has_character_spans) && is_token_name(first_line);
    let is_csv = Format::from_path(path) == Some(Format::Table)
        && (has_column_names(first_line) || has_delimiter(first_line) || is_text_header);
    let has_training_header = |schema: &Schema| {
        let cells = first_line.split(|byte| is_delimiter(byte) || b"\t\"".contains(byte));
        let mut cells = cells.flat_map(|cell| cell.split(|&byte| byte == b' ').chain([cell]));
        // The line has not been transcoded yet.
        let is_transcoded = schema.encoding.is_some() && !first_line.is_ascii();
        let is_input = |cell: &[u8]| {
            schema.input_columns.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(cell))
        };
        schema.format == Format::Table && (is_transcoded || cells.any(is_input))
    };
    let has_header_names = training_format != Some(Format::Conllu)
        && names.iter_names().any(|name| name.parse::<usize>().is_err());
    let expects_text = has_model
        && options.gold != Gold::Required
        && (options.tokenizer.is_some() || schema.is_some_and(|it| it.has_character_spans));
    if is_json {
        Some(Format::Jsonl)
    } else if is_csv || has_header_names || schema.is_some_and(has_training_header) {
        Some(Format::Table)
    } else if names.is_empty() && (expects_text || training_format == Some(Format::Text)) {
        Some(Format::Text)
    } else {
        training_format.filter(|&format| format == Format::Conllu)
    }
}

/// Selects the format in which to read a file for a model. `requested_format` comes from the
/// options or from the file.
pub(super) fn select_format_for_model(
    vocabulary: &Vocabulary,
    requested_format: Option<Format>,
    options: &ReadOptions,
    path: &Path,
) -> Result<Format> {
    let training_format = vocabulary.schema.format;
    let template_column_count = vocabulary.template.as_ref().map(Template::get_column_count);
    let message = match (requested_format, template_column_count) {
        (None | Some(Format::Columns), None) if training_format == Format::Raw => {
            return Ok(Format::Raw);
        }
        (None | Some(Format::Items), None) => return Ok(Format::Items),
        (Some(Format::Raw), None) => return Ok(Format::Raw),
        (Some(_), None) => "the model has no template, so it reads only items",
        (None, Some(_)) => return Ok(Format::Columns),
        (Some(Format::Conllu), Some(2..))
            if training_format != Format::Conllu && options.input_columns.is_empty() =>
        {
            "the model reads several columns, which do not correspond to CoNLL-U fields"
        }
        (Some(Format::Text), Some(2..)) => {
            "the model reads several columns, but running text has only the tokens"
        }
        (Some(format), Some(_)) if format.is_templated() => return Ok(format),
        (Some(_), Some(_)) => "the model has a template, so it reads columns",
    };
    Err(Error::file(path, message))
}

/// Rejects each option that is set, but does not apply to `format`.
pub(super) fn validate_options(options: &ReadOptions, format: Format) -> Result<()> {
    use Format::{Columns, Conllu, Jsonl, Raw, Table, Text};
    // The compatibility commands, which are lenient, always set a separator.
    let has_separator = options.separator.is_some() && !options.lenient;
    let rules: [(_, _, &[_]); _] = [
        (Parameter::LabelColumn, options.label_column.is_some(), &[Columns, Table, Conllu, Jsonl]),
        (
            Parameter::InputColumns,
            !options.input_columns.is_empty(),
            &[Columns, Table, Conllu, Jsonl],
        ),
        (Parameter::SequenceColumn, options.sequence_column.is_some(), &[Columns, Table]),
        (Parameter::Comments, options.comments, &[Columns, Table, Conllu]),
        (Parameter::Separator, has_separator, &[Columns, Table, Raw]),
        (Parameter::Tokenizer, options.tokenizer.is_some(), &[Columns, Table, Conllu, Jsonl, Text]),
    ];
    for (parameter, is_set, formats) in rules {
        if is_set && !formats.contains(&format) {
            let formats = Vec::from_iter(formats.iter().map(Format::to_string)).join(", ");
            let message =
                format!("applies only to the formats {formats}, but the data is {format}");
            return Err(Error::setting(parameter, message));
        }
    }
    Ok(())
}
