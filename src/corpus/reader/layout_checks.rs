//! Heuristics that detect files whose layout contradicts the default columns.
//!
//! Each [`Refusal`] has the settings that read such a file, and the options that it sets override
//! the check.

use std::collections::HashSet;

use super::column_selection::{ColumnSelection, FileColumns};
use super::conllu::FIELD_NAMES;
use super::format_checks::{has_running_text, is_model_label, suggest_text_format};
use super::header_names::{has_column_names, is_label_name, is_token_name};
use super::parse::split_row;
use super::running_text::split_tagged_word;
use super::table::{has_delimiter, is_delimiter};
use crate::corpus::{Format, ReadOptions, Schema, Separator, Vocabulary};
use crate::labels::{Notation, SpanLabel, is_outside_name, is_span_label_set};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::message::message;
use crate::{Message, Parameter};

/// The types of syntactic chunks. They are a usual input of entity recognition, as in CoNLL-2003.
const CHUNK_TYPES: [&str; 15] = [
    "NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC",
    "PC", "AP",
];

/// The minimum number of rows from which the number of distinct values identifies a column.
const MIN_DISTRIBUTION_ROWS: usize = 30;

/// The number of initial lines of a table that are searched for a header.
const MAX_TITLE_LINE_COUNT: usize = 6;

/// A value for one of the [`ReadOptions`].
#[derive(Clone)]
pub(super) enum Setting {
    Format(Format),
    Comments,
    LabelColumn(usize),
    InputColumns(Vec<usize>),
    SequenceColumn(usize),
}

impl Setting {
    pub fn apply(&self, options: &mut ReadOptions) {
        match self {
            Self::Format(format) => options.format = Some(*format),
            Self::Comments => options.comments = true,
            Self::LabelColumn(column) => options.label_column = Some(column.to_string()),
            Self::InputColumns(columns) => {
                options.input_columns = columns.iter().map(usize::to_string).collect();
            }
            Self::SequenceColumn(column) => options.sequence_column = Some(column.to_string()),
        }
    }

    pub fn to_message(&self) -> Message {
        match self {
            Self::Format(format) => Parameter::Format.with_value(format),
            Self::Comments => Parameter::Comments.into(),
            Self::LabelColumn(column) => Parameter::LabelColumn.with_value(column),
            Self::InputColumns(columns) => Parameter::InputColumns
                .with_value(Vec::from_iter(columns.iter().map(usize::to_string)).join(",")),
            Self::SequenceColumn(column) => Parameter::SequenceColumn.with_value(column),
        }
    }
}

/// The reason to reject a file's first rows.
pub(super) struct Refusal {
    pub diagnostic: Box<Diagnostic>,
    /// The settings that read the file. If there are any, the diagnostic's help is the alternative.
    pub settings: Vec<Setting>,
}

impl Refusal {
    /// `overriding_setting` reads the file if the check is wrong about it.
    fn new(
        message: impl Into<Message>,
        settings: Vec<Setting>,
        overriding_setting: &Setting,
    ) -> Self {
        let help = message!["if that is wrong, pass ", overriding_setting.to_message()];
        Self { diagnostic: Diagnostic::new(message, help).into(), settings }
    }

    fn from_format_check(message: &str, setting: Setting) -> Self {
        Self::new(message, vec![setting], &Setting::Format(Format::Columns))
    }
}

impl From<Diagnostic> for Refusal {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { diagnostic: diagnostic.into(), settings: Vec::new() }
    }
}

/// One of the first rows of a file.
pub(super) struct SampleRow<T> {
    pub content: T,
    /// Whether the row is the first of the file, or follows a blank line.
    pub opens_sequence: bool,
}

/// The first non-blank lines of a file, trimmed. There is at least one.
pub(super) struct LineSample<'a> {
    pub lines: &'a [SampleRow<&'a [u8]>],
    /// The vocabulary of the model that the file is read for; `None` in training.
    pub vocabulary: Option<&'a Vocabulary>,
}

/// Splits `line` at tabs if it has any, and otherwise at blanks.
fn split_line(line: &[u8]) -> Vec<&[u8]> {
    split_row(line, if line.contains(&b'\t') { Separator::Tab } else { Separator::Blank })
}

fn is_placeholder(cell: &[u8]) -> bool {
    matches!(cell, b"_" | b"-" | b"")
}

fn is_typed_span_label(label: &[u8]) -> bool {
    SpanLabel::parse(label).is_some_and(|label| !label.entity_type.is_empty())
}

impl<'a> LineSample<'a> {
    fn iter_lines(&self) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.lines.iter().map(|line| line.content)
    }

    pub fn reject_conllu(&self) -> Result<(), Refusal> {
        let mut rows = self.iter_lines().filter(|line| line[0] != b'#').peekable();
        let starts_with_first_word =
            rows.peek().is_some_and(|row| matches!(row, [b'1', b'\t' | b'-', ..]));
        let is_word = |row: &[u8]| {
            row[0].is_ascii_digit() && split_row(row, Separator::Tab).len() == FIELD_NAMES.len()
        };
        if starts_with_first_word && rows.all(is_word) {
            let message = "this looks like CoNLL-U, not columns with the label last";
            return Err(Refusal::from_format_check(message, Setting::Format(Format::Conllu)));
        }
        Ok(())
    }

    pub fn reject_tagged_sentences(&self) -> Result<(), Refusal> {
        let is_tagged = |word: &&[u8]| {
            split_tagged_word(word).is_some_and(|(_, tag)| !tag.iter().all(u8::is_ascii_digit))
        };
        let rows = Vec::from_iter(self.iter_lines().map(|line| split_row(line, Separator::Blank)));
        let ends_in_label =
            |row: &[&[u8]]| row.last().is_some_and(|it| is_model_label(self.vocabulary, it));
        let tagged_count =
            rows.iter().filter(|row| row.iter().all(is_tagged) && !ends_in_label(row)).count();
        let has_equal_widths = rows.len() >= MIN_DISTRIBUTION_ROWS
            && self.lines[1..].iter().any(|line| line.opens_sequence)
            && rows.iter().all(|row| row.len() == rows[0].len());
        if 2 * tagged_count > rows.len()
            && !has_equal_widths
            && rows.iter().any(|row| row.len() > 1)
        {
            let message = "this looks like one sentence a line, written as word/TAG";
            return Err(Refusal::from_format_check(message, Setting::Format(Format::Text)));
        }
        Ok(())
    }

    /// Rejects sequences that open with lines such as `# id = 1`, if those cannot be rows.
    pub fn reject_comments(&self) -> Result<(), Refusal> {
        let rows = Vec::from_iter(self.iter_lines().filter(|line| line[0] != b'#'));
        let Some(first_row) = rows.first() else { return Ok(()) };
        let has_tabs = first_row.contains(&b'\t') && !first_row.contains(&b' ');
        let split = |row| split_row(row, if has_tabs { Separator::Tab } else { Separator::Blank });
        let labels = HashSet::<_>::from_iter(rows.iter().filter_map(|row| split(row).pop()));
        let opening_lines = self.lines.iter().filter(|line| line.opens_sequence);
        let always_opens = opening_lines.clone().count() >= 3
            && opening_lines.clone().all(|line| line.content.starts_with(b"# "));
        let is_comment = |line: &'a [u8]| {
            let (cells, label) = (split(line), split(line).pop().unwrap_or_default());
            let has_label = labels.contains(label)
                || is_model_label(self.vocabulary, label)
                || SpanLabel::parse(label).is_some();
            cells.len() != split(first_row).len()
                || !has_label && (always_opens || line.starts_with(b"# ") && line.contains(&b'='))
        };
        if opening_lines.map(|line| line.content).any(|line| line[0] == b'#' && is_comment(line)) {
            let message = "sequences open with lines that start with # and look like comments";
            return Err(Refusal::from_format_check(message, Setting::Comments));
        }
        Ok(())
    }

    /// Rejects a first row of column names.
    pub fn reject_header(&self) -> Result<(), Refusal> {
        let first_line = self.lines[0].content;
        let is_delimited = has_delimiter(first_line);
        let split = |line| match is_delimited {
            true => Vec::from_iter(<[u8]>::split(line, is_delimiter).map(<[u8]>::trim_ascii)),
            false => split_line(line),
        };
        let (header, rows) =
            (split(first_line), Vec::from_iter(self.iter_lines().skip(1).map(split)));
        let is_label_header = |(column, &name): (usize, &&[u8])| {
            let cells = Vec::from_iter(rows.iter().filter_map(|row| row.get(column).copied()));
            let has_names = is_label_name(name) && header.iter().any(|cell| is_token_name(cell));
            let precedes_span_labels = self.vocabulary.is_none()
                && cells.len() >= 4
                && SpanLabel::parse(name).is_none()
                && cells.iter().any(|cell| is_typed_span_label(cell))
                && is_span_label_set(cells.iter().copied())
                && !name.eq_ignore_ascii_case(b"other");
            (has_names || precedes_span_labels)
                && !cells.contains(&name)
                && !is_model_label(self.vocabulary, name)
        };
        if header.len() > 1 && !rows.is_empty() && header.iter().enumerate().any(is_label_header) {
            let message = "the first row looks like a header";
            return Err(Refusal::from_format_check(message, Setting::Format(Format::Table)));
        }
        Ok(())
    }

    /// Rejects a table in which a title or comments precede the header.
    pub fn reject_lines_before_header(&self) -> Result<(), Refusal> {
        let Some(index @ 1..) =
            self.iter_lines().take(MAX_TITLE_LINE_COUNT).position(has_column_names)
        else {
            return Ok(());
        };
        let message = "a later row looks like the table's header, but the header must come first";
        let mut refusal =
            Refusal::from(Diagnostic::new(message, "remove the lines above the header"));
        if self.iter_lines().take(index).all(|line| line[0] == b'#') {
            refusal.settings.push(Setting::Comments);
            refusal.diagnostic.help = "or remove the lines above the header".into();
        }
        Err(refusal)
    }

    /// Rejects rows of columns in a file that would be read as running text.
    pub fn reject_labelled_rows(&self) -> Result<(), Refusal> {
        let ends_in_label = |line: &&[u8]| matches!(split_line(line)[..], [_, .., last] if is_model_label(self.vocabulary, last));
        if 2 * self.iter_lines().filter(ends_in_label).count() > self.lines.len() {
            let message = "this looks like one token and its label a line, not running text";
            let settings = vec![Setting::Format(Format::Columns)];
            return Err(Refusal::new(message, settings, &Setting::Format(Format::Text)));
        }
        Ok(())
    }
}

/// The cells of the first rows of a file, of which each has all of `columns`.
pub(super) struct CellSample<'a> {
    pub rows: Vec<SampleRow<Vec<Vec<u8>>>>,
    pub columns: &'a FileColumns,
}

impl<'a> CellSample<'a> {
    /// Collects the `rows` that have all of `columns`; the parser reports the others.
    pub fn new(
        rows: impl Iterator<Item = SampleRow<Vec<Vec<u8>>>>,
        columns: &'a FileColumns,
    ) -> Self {
        Self {
            rows: rows.filter(|row| row.content.len() == columns.column_count).collect(),
            columns,
        }
    }

    pub fn iter_column(&self, column: usize) -> impl Iterator<Item = &[u8]> + Clone {
        self.rows.iter().map(move |row| &row.content[column][..])
    }

    fn count_distinct(&self, column: usize) -> usize {
        HashSet::<_>::from_iter(self.iter_column(column)).len()
    }

    fn describe_column(&self, column: usize) -> String {
        match self.columns.header.get(column) {
            Some(name) => format!("column {column} (`{}`)", escape_for_display(name.as_bytes())),
            None => format!("column {column}"),
        }
    }

    /// Returns the fraction of the rows that continue a sequence for which `predicate` holds, given
    /// the previous and the current cell of `column`; 0 if there is no such row.
    fn compute_pair_fraction(
        &self,
        column: usize,
        predicate: impl Fn(&[u8], &[u8]) -> bool,
    ) -> f64 {
        let pairs = self.rows.array_windows().filter(|[_, row]| !row.opens_sequence);
        let matches =
            pairs.clone().filter(|[a, b]| predicate(&a.content[column], &b.content[column]));
        matches.count() as f64 / pairs.count().max(1) as f64
    }

    /// Returns whether `column` counts the tokens of each sequence.
    pub fn is_token_index(&self, column: usize) -> bool {
        let parse_number = |cell: &[u8]| fast_float2::parse::<f64, _>(cell).unwrap_or(f64::NAN);
        let is_successor =
            |previous: &[u8], cell: &[u8]| parse_number(cell) - parse_number(previous) == 1.0;
        self.compute_pair_fraction(column, is_successor) >= 0.75
    }

    /// Rejects rows that have words where the training data of `schema` had a token index. The rows
    /// have the columns of that data, with or without the label.
    pub fn reject_missing_index(&self, schema: &Schema) -> Result<(), Diagnostic> {
        let Some(mut column) = schema.index_column else { return Ok(()) };
        if schema.file_column_count != Some(self.columns.column_count) {
            let label = schema.label_column.as_ref().and_then(|name| name.parse::<usize>().ok());
            column -= usize::from(label.is_some_and(|label| label < column));
        }
        let has_number = |row: &&SampleRow<Vec<Vec<u8>>>| {
            row.content.get(column).is_some_and(|it| it.first().is_some_and(u8::is_ascii_digit))
        };
        if 2 * self.rows.iter().filter(has_number).count() > self.rows.len() {
            return Ok(());
        }
        Err(Diagnostic::new(
            format!("column {column} was a token index in the training data, but is not one here"),
            message![
                "use the columns of the training data, or select the inputs with ",
                Parameter::InputColumns,
                suggest_text_format(schema.column_count)
            ],
        ))
    }

    /// Returns the number of leading inputs that only locate the token: a column that counts
    /// tokens, after any that are constant within a sequence, such as a document's name.
    pub fn count_index_columns(&self, selection: &ColumnSelection) -> usize {
        let inputs = &selection.inputs;
        let is_constant = |column| self.compute_pair_fraction(column, <[u8]>::eq) == 1.0;
        let position = inputs.iter().position(|&column| !is_constant(column));
        let is_index = |&position: &usize| {
            position + 1 < inputs.len() && self.is_token_index(inputs[position])
        };
        position.filter(is_index).map_or(0, |position| position + 1)
    }

    /// Rejects rows without blank lines, if a sequence's id is in a column that is not selected, or
    /// in the first input if `checks_first_input`.
    pub fn reject_sequence_ids(
        &self,
        selection: &ColumnSelection,
        checks_first_input: bool,
    ) -> Result<(), Refusal> {
        if selection.sequence.is_some() || self.rows.iter().skip(1).any(|row| row.opens_sequence) {
            return Ok(());
        }
        let has_ids = |&column: &usize| {
            let mut ids = Vec::from_iter(self.iter_column(column).filter(|id| !id.is_empty()));
            ids.dedup();
            (2..=self.rows.len() / 2).contains(&ids.len())
                && ids.iter().all(|id| id.iter().any(u8::is_ascii_digit))
                && HashSet::<_>::from_iter(&ids).len() == ids.len()
        };
        let inputs = &selection.inputs;
        let first_input =
            inputs.first().copied().filter(|_| checks_first_input && inputs.len() > 1);
        let unselected = (0..self.columns.column_count).filter(|&it| !selection.contains(it));
        let Some(column) = first_input.into_iter().chain(unselected).find(has_ids) else {
            return Ok(());
        };
        let message = format!(
            "no blank line ends a sequence, and {} looks like the sequence's id",
            self.describe_column(column)
        );
        // An explicit input is not checked, so listing the column overrides the check.
        let added_input = (!selection.contains(column)).then_some(column);
        let inputs = Setting::InputColumns(inputs.iter().copied().chain(added_input).collect());
        Err(Refusal::new(message, vec![Setting::SequenceColumn(column)], &inputs))
    }

    /// Rejects rows whose label column has the words, and whose first input has the labels.
    pub fn reject_label_first(&self, selection: &ColumnSelection) -> Result<(), Refusal> {
        let (Some(label), Some(&first)) = (selection.label, selection.inputs.first()) else {
            return Ok(());
        };
        let has_spans = |column| is_span_label_set(self.iter_column(column));
        let (first_count, label_count) = (self.count_distinct(first), self.count_distinct(label));
        let has_word_distribution = self.rows.len() >= MIN_DISTRIBUTION_ROWS
            && 4 * label_count >= self.rows.len()
            && (2..=label_count / 3).contains(&first_count)
            && selection.inputs.iter().all(|&column| self.count_distinct(column) < label_count);
        if !has_spans(label) && (has_word_distribution || has_spans(first) && first_count > 1) {
            let message = format!(
                "the label seems to come first: {} looks like labels, and {} like tokens",
                self.describe_column(first),
                self.describe_column(label)
            );
            return Err(Refusal::new(
                message,
                vec![Setting::LabelColumn(first)],
                &Setting::LabelColumn(label),
            ));
        }
        Ok(())
    }

    /// Rejects rows that each have a whole sequence in one cell, and its labels in another.
    pub fn reject_label_lists(&self, selection: &ColumnSelection) -> Result<(), Refusal> {
        let (Some(label), Some(&first)) = (selection.label, selection.inputs.first()) else {
            return Ok(());
        };
        let count_words = |cell| split_row(cell, Separator::Blank).len();
        let counts =
            self.iter_column(first).map(count_words).zip(self.iter_column(label).map(count_words));
        if 2 * counts.filter(|&(words, labels)| words == labels && words > 1).count()
            > self.rows.len()
        {
            let message =
                "each row seems to hold a whole sequence, with a list of labels in one cell";
            let help = message![
                "write one token a row, or JSON Lines with the lists `tokens` and `tags`; if a \
                 label does contain spaces, pass ",
                Setting::LabelColumn(label).to_message()
            ];
            return Err(Diagnostic::new(message, help).into());
        }
        Ok(())
    }

    /// Returns the entity types of `column` if it holds span labels. A tenth of its cells may be
    /// mistyped.
    fn find_span_types(&self, column: usize) -> Option<HashSet<&[u8]>> {
        let cells = Vec::from_iter(self.iter_column(column).filter(|it| !is_placeholder(it)));
        let distinct = Vec::from_iter(HashSet::<_>::from_iter(cells.iter().copied()));
        let notation = Notation::detect(&distinct, None);
        if matches!(notation, Notation::Runs | Notation::Grobid) {
            return None;
        }
        let is_invalid =
            |cell: &&&[u8]| notation.parse_label(cell).is_none() && !is_outside_name(cell);
        let labels = distinct.into_iter().filter_map(|cell| notation.parse_label(cell));
        (10 * cells.iter().filter(is_invalid).count() <= cells.len())
            .then(|| labels.map(|it| it.entity_type).filter(|it| !it.is_empty()).collect())
    }

    /// Rejects a label column without span labels, if a later column has them.
    pub fn reject_later_span_column(
        &self,
        selection: &ColumnSelection,
        are_inputs_given: bool,
    ) -> Result<(), Refusal> {
        let has_spans = |&column: &usize| self.find_span_types(column).is_some();
        let Some(label) = selection.label.filter(|it| !has_spans(it)) else { return Ok(()) };
        let is_free = |column: &usize| !are_inputs_given || !selection.inputs.contains(column);
        let Some(column) = (label + 1..self.columns.column_count).filter(is_free).find(has_spans)
        else {
            return Ok(());
        };
        let message = format!(
            "{} holds span labels, but {} would be read as the label",
            self.describe_column(column),
            self.describe_column(label)
        );
        Err(Refusal::new(message, vec![Setting::LabelColumn(column)], &Setting::LabelColumn(label)))
    }

    /// Rejects rows with entity labels in an input column, which text to tag would not have.
    pub fn reject_span_inputs(
        &self,
        selection: &ColumnSelection,
        is_label_given: bool,
    ) -> Result<(), Refusal> {
        let has_entities = |&column: &usize| {
            let is_chunk = |name: &&[u8]| CHUNK_TYPES.iter().any(|it| it.as_bytes() == *name);
            self.find_span_types(column)
                .is_some_and(|it| !it.is_empty() && !it.iter().any(is_chunk))
        };
        let (span_columns, mut inputs): (Vec<_>, Vec<_>) =
            selection.inputs.iter().partition(|it| has_entities(it));
        let (Some(&column), false) = (span_columns.first(), inputs.is_empty()) else {
            return Ok(());
        };
        let message = format!(
            "{} holds span labels, but would be read as input",
            self.describe_column(column)
        );
        let first_input = inputs[0];
        inputs.retain(|&it| it == first_input || !self.iter_column(it).all(is_placeholder));
        let inputs = Setting::InputColumns(inputs);
        let label = (!is_label_given).then_some(Setting::LabelColumn(column));
        let settings = label.into_iter().chain([inputs.clone()]).collect();
        let mut refusal =
            Refusal::new(message, settings, &Setting::InputColumns(selection.inputs.clone()));
        if let Some(label) = selection.label.filter(|it| !is_label_given && has_entities(it)) {
            refusal.diagnostic.help = message![
                format!("if {} is the label, pass only ", self.describe_column(label)),
                inputs.to_message(),
                "; to keep every input, pass ",
                Setting::InputColumns(selection.inputs.clone()).to_message()
            ];
        }
        Err(refusal)
    }

    /// Rejects rows that have the model's labels in an input column, and none in the label column.
    pub fn reject_misplaced_labels(
        &self,
        selection: &ColumnSelection,
        vocabulary: &Vocabulary,
    ) -> Result<(), Refusal> {
        let count_labels = |column| {
            self.iter_column(column).filter(|cell| vocabulary.labels.find(cell).is_some()).count()
        };
        let has_words = |&label: &usize| count_labels(label) == 0 && self.count_distinct(label) > 1;
        let Some(label) = selection.label.filter(has_words) else { return Ok(()) };
        match selection.inputs.iter().find(|&&column| 2 * count_labels(column) > self.rows.len()) {
            Some(&column) => {
                let message = format!(
                    "the model's labels are in {}, but {} would be read as the label",
                    self.describe_column(column),
                    self.describe_column(label)
                );
                Err(Refusal::new(
                    message,
                    vec![Setting::LabelColumn(column)],
                    &Setting::LabelColumn(label),
                ))
            }
            None => Ok(()),
        }
    }

    /// Rejects a table of texts, each of which would be one token.
    pub fn reject_text_cells(
        &self,
        selection: &ColumnSelection,
        vocabulary: &Vocabulary,
    ) -> Result<(), Diagnostic> {
        let has_texts = |&column: &usize| has_running_text(vocabulary, self.iter_column(column));
        let column = selection.inputs.iter().copied().chain(selection.label).find(has_texts);
        let Some(column) = column.filter(|_| vocabulary.schema.column_count == 1) else {
            return Ok(());
        };
        let message = format!(
            "{} looks like running text, but each row of a table is one token",
            self.describe_column(column)
        );
        let alternative = match vocabulary.schema.has_character_spans {
            true => Message::default(),
            false => message![
                "; if each cell is one token, pass ",
                Parameter::Format.with_value("table")
            ],
        };
        let help = message![
            "save the texts as JSON Lines with the key `text`, or one a line for ",
            Parameter::Format.with_value("text"),
            alternative
        ];
        Err(Diagnostic::new(message, help))
    }

    /// Rejects a table whose first row is a token, which would be lost as the header.
    pub fn reject_missing_header(
        &self,
        selection: &ColumnSelection,
        vocabulary: Option<&Vocabulary>,
    ) -> Result<(), Diagnostic> {
        let Some(column) = selection.label else { return Ok(()) };
        let name = self.columns.header[column].as_bytes();
        let is_label = is_typed_span_label(name)
            || self.iter_column(column).any(|cell| cell == name)
            || is_model_label(vocabulary, name);
        if is_label
            && !is_label_name(name)
            && !self.columns.header.iter().any(|it| is_token_name(it.as_bytes()))
        {
            let help = "add a first row that names the columns, such as word,tag";
            return Err(Diagnostic::new(
                "a table needs a header, but its first row has a label",
                help,
            ));
        }
        Ok(())
    }
}
