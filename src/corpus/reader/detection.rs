//! Completes the row format of a file from its first lines.

use super::RowFormat;
use super::batch::CompactRange;
use super::column_selection::{ColumnNames, ColumnSelection, FileColumns};
use super::conllu::reject_unknown_upos;
use super::format_checks::{RowSample, is_model_label, suggest_text_format};
use super::layout_checks::{CellSample, LineSample, Refusal, SampleRow, Setting};
use super::parse::{DOCSTART, iter_line_ranges, split_row};
use super::row_format::TableHeader;
use super::running_text::split_tagged_word;
use super::table::{RecordSplitter, is_delimiter};
use crate::corpus::text::{is_blank, trim_blanks};
use crate::corpus::{Dialect, Format, Gold, ReadOptions, Schema, Separator, Template, Vocabulary};
use crate::support::error::{Diagnostic, format_count};
use crate::support::message::message;
use crate::{Message, Parameter};

/// The sample is the lines among the first `SAMPLE_LINE_COUNT` that start within `SAMPLE_BYTES` of
/// the first row.
pub(super) const SAMPLE_LINE_COUNT: usize = 1000;
pub(super) const SAMPLE_BYTES: usize = 32 << 10;

/// The number of initial rows that are checked for a format mismatch.
const FORMAT_CHECK_ROW_COUNT: usize = 50;

/// The maximum number of refusals whose settings are combined into one message.
const MAX_REFUSAL_COUNT: usize = 5;

#[derive(Clone, Copy)]
pub(super) struct Detector<'a> {
    pub options: &'a ReadOptions,
    /// The vocabulary of the model that the file is read for; `None` in training.
    pub vocabulary: Option<&'a Vocabulary>,
    pub requires_forced_labels: bool,
    /// The file's first block that has a row.
    pub text: &'a [u8],
}

impl<'a> Detector<'a> {
    /// Returns `base` completed for the file, or `None` if the text has no row. The error has the
    /// offset of the first row.
    pub fn detect_row_format(
        self,
        base: &RowFormat,
    ) -> Result<Option<RowFormat>, (usize, Diagnostic)> {
        let lines = self.collect_lines(base);
        let Some(first_line) = lines.first() else { return Ok(None) };
        let offset = CompactRange::from_subslice(self.text, first_line.content).start as usize;
        match self.detect_from_lines(base.clone(), &lines) {
            Ok(row_format) => Ok(Some(row_format)),
            Err(refusal) => Err((offset, self.complete_refusal(base, refusal))),
        }
    }

    /// Adds to `refusal` the settings of the refusals that would follow it, so that one attempt
    /// reads the file.
    fn complete_refusal(
        self,
        base: &RowFormat,
        Refusal { diagnostic, mut settings }: Refusal,
    ) -> Diagnostic {
        if settings.is_empty() {
            return *diagnostic;
        }
        for _ in 1..MAX_REFUSAL_COUNT {
            let (mut options, mut base) = (self.options.clone(), base.clone());
            settings.iter().for_each(|setting| setting.apply(&mut options));
            base.format = options.format.unwrap_or(base.format);
            base.comments |= options.comments;
            let detector = Detector { options: &options, ..self };
            let lines = detector.collect_lines(&base);
            match (!lines.is_empty()).then(|| detector.detect_from_lines(base, &lines)) {
                Some(Err(next)) => settings.extend(next.settings),
                _ => break,
            }
        }
        let settings = Message::join(settings.iter().map(Setting::to_message).collect(), " ");
        Diagnostic { help: message!["pass ", settings, "; ", diagnostic.help], ..*diagnostic }
    }

    fn get_schema(self) -> Option<&'a Schema> {
        self.vocabulary.map(|it| &it.schema).or(self.options.inherited_schema.as_ref())
    }

    /// Returns the sample's lines, trimmed, without blank lines, markers and comments.
    fn collect_lines(self, row_format: &RowFormat) -> Vec<SampleRow<&'a [u8]>> {
        let is_row = |line: &[u8]| {
            let is_empty_row = row_format.format == Format::Table && line.iter().all(is_delimiter);
            !line.is_empty()
                && !is_empty_row
                && (row_format.lenient
                    || row_format.format != Format::Columns
                    || !line.starts_with(DOCSTART))
        };
        let get_line = |range: &CompactRange| trim_blanks(&self.text[range.to_range()]);
        // A sequence from a pipe must be tagged at once, even if it has only tokens such as `#tag`.
        let keeps_hashtags = self.vocabulary.is_some()
            && row_format.format == Format::Columns
            && iter_line_ranges(self.text).all(|range| matches!(get_line(&range), [] | [b'#', ..]));
        let is_comment = |line: &[u8]| {
            let is_hashtag = line.get(1).is_some_and(|it| !is_blank(it)) && !line.contains(&b'=');
            row_format.comments && line.starts_with(b"#") && !(keeps_hashtags && is_hashtag)
        };
        let mut ranges = iter_line_ranges(self.text)
            .skip_while(|range| !is_row(get_line(range)) || is_comment(get_line(range)))
            .peekable();
        let end = ranges.peek().map_or(0, |first| first.start as usize + SAMPLE_BYTES);
        let (mut lines, mut opens_sequence) = (Vec::new(), true);
        for range in ranges.take(SAMPLE_LINE_COUNT).take_while(|range| (range.start as usize) < end)
        {
            match get_line(&range) {
                line if is_comment(line) => {}
                line if is_row(line) => lines.push(SampleRow {
                    content: line,
                    opens_sequence: std::mem::take(&mut opens_sequence),
                }),
                _ => opens_sequence = true,
            }
        }
        lines
    }

    fn detect_from_lines(
        self,
        mut row_format: RowFormat,
        lines: &[SampleRow<&[u8]>],
    ) -> Result<RowFormat, Refusal> {
        let rows =
            Vec::from_iter(lines.iter().take(FORMAT_CHECK_ROW_COUNT).map(|line| line.content));
        let row_sample = RowSample { rows: &rows, vocabulary: self.vocabulary };
        let line_sample = LineSample { lines, vocabulary: self.vocabulary };
        let is_format_given = self.options.format.or(Format::from_path(&row_format.path)).is_some();
        match row_format.format {
            Format::Columns => self.detect_columns(&mut row_format, &row_sample, &line_sample)?,
            Format::Table => self.detect_table(&mut row_format, &line_sample)?,
            Format::Items => {
                if !row_format.lenient {
                    row_sample.reject_quoted_cells("save the file without quotes")?;
                    row_sample.reject_unlabelled_items()?;
                }
                if !is_format_given {
                    row_sample.reject_unknown_items()?;
                }
            }
            Format::Jsonl => {
                let needs_labels = row_format.requires_labels || self.requires_forced_labels;
                row_format.select_json_keys(
                    lines.iter().map(|line| line.content),
                    ColumnNames::from_options(self.options),
                    ColumnNames::from_schema_in_format(self.get_schema(), Format::Jsonl),
                    needs_labels,
                )?;
                self.check_input_count(row_format.input_column_count)?;
            }
            Format::Text => {
                let is_tagged = |word: &&[u8]| {
                    split_tagged_word(word).is_some_and(|it| is_model_label(self.vocabulary, it.1))
                };
                let words =
                    Vec::from_iter(rows.iter().flat_map(|row| split_row(row, Separator::Blank)));
                let has_tags = self.options.gold == Gold::Optional
                    && 4 * words.iter().filter(|it| is_tagged(it)).count() > 3 * words.len();
                row_format.set_has_labels(row_format.requires_labels || has_tags);
                if self.options.format.is_none() {
                    line_sample.reject_labelled_rows()?;
                }
            }
            Format::Conllu => {
                if let Some(vocabulary) = self.vocabulary
                    && vocabulary.schema.format != Format::Conllu
                    && row_format.requires_labels
                    && self.options.label_column.is_none()
                    && !row_format.partial_labels
                {
                    reject_unknown_upos(lines.iter().map(|line| line.content), vocabulary)?;
                }
            }
            Format::Raw => {}
        }
        if self.requires_forced_labels
            && rows.iter().all(|row| {
                split_row(row, row_format.separator).len() < row_format.min_labelled_column_count
            })
        {
            row_format.set_has_labels(false);
        }
        row_format.is_detected = true;
        Ok(row_format)
    }

    fn detect_columns(
        self,
        row_format: &mut RowFormat,
        rows: &RowSample<'_>,
        lines: &LineSample<'_>,
    ) -> Result<(), Refusal> {
        let (options, first_row) = (self.options, rows.rows[0]);
        row_format.separator =
            options.separator.unwrap_or_else(|| self.detect_separator(first_row));
        row_format.has_mixed_whitespace = first_row.contains(&b'\t') && first_row.contains(&b' ');
        let (separator, is_checked) = (row_format.separator, !row_format.lenient);
        let columns =
            FileColumns { column_count: split_row(first_row, separator).len(), header: Vec::new() };
        let remembered = self.get_schema().filter(|schema| schema.file_column_count.is_some());
        let has_selection = remembered.is_some() || !ColumnNames::from_options(options).is_empty();
        // An explicit format overrides these checks, and the model remembers that it did.
        let mut is_overridden = false;
        let mut apply_format_check = |result: Result<(), Refusal>| {
            is_overridden |= result.is_err();
            if options.format.is_none() { result } else { Ok(()) }
        };
        if is_checked {
            let has_other_reading = match self.vocabulary {
                Some(vocabulary) => {
                    vocabulary.schema.column_count + 1 >= columns.column_count.max(9)
                }
                None => options.template.is_some(),
            };
            if !has_selection && !has_other_reading {
                apply_format_check(lines.reject_conllu())?;
            }
            apply_format_check(lines.reject_comments())?;
            apply_format_check(lines.reject_header())?;
            apply_format_check(lines.reject_tagged_sentences())?;
            apply_format_check(self.check_delimiters(rows, has_selection).map_err(Refusal::from))?;
            if separator == Separator::Tab && options.separator.is_none() {
                apply_format_check(rows.reject_running_text().map_err(Refusal::from))?;
            }
        }
        let cells = lines.lines.iter().map(|line| SampleRow {
            content: split_row(line.content, separator).into_iter().map(Vec::from).collect(),
            opens_sequence: line.opens_sequence,
        });
        let sample = CellSample::new(cells, &columns);
        let (mut selection, is_inherited) = self.select_numbered_columns(&sample, remembered)?;
        let is_implicit = selection == ColumnSelection::default();
        self.complete_selection(&mut selection, is_inherited, &sample, is_checked)?;
        if !selection.is_default(columns.column_count) || !is_implicit && self.vocabulary.is_some()
        {
            if is_checked
                && options.gold == Gold::Optional
                && !self.requires_forced_labels
                && ColumnNames::from_options(options).is_empty()
                && let Some(label) = selection.label
            {
                let result = rows.reject_extra_input_column(separator, columns.column_count, label);
                apply_format_check(result.map_err(Refusal::from))?;
            }
            row_format.index_column = (0..columns.column_count)
                .find(|&column| !selection.contains(column) && sample.is_token_index(column));
            self.store_selection(row_format, selection, &sample)?;
        } else {
            if is_checked && options.gold == Gold::Optional {
                apply_format_check(
                    rows.reject_missing_input_column(separator).map_err(Refusal::from),
                )?;
                if let Some(vocabulary) = self.vocabulary.filter(|_| !self.requires_forced_labels) {
                    let label = vocabulary.schema.column_count;
                    let result = rows.reject_extra_input_column(separator, label + 1, label);
                    apply_format_check(result.map_err(Refusal::from))?;
                }
            }
            self.store_column_count(row_format, columns.column_count)?;
        }
        row_format.is_format_forced |= is_overridden;
        self.store_known_labels(row_format, &sample);
        Ok(())
    }

    fn check_delimiters(self, rows: &RowSample<'_>, has_selection: bool) -> Result<(), Diagnostic> {
        rows.reject_csv()?;
        rows.reject_quoted_cells(message![
            "save the file without quotes; if they are text, pass ",
            Parameter::Format.with_value("columns")
        ])?;
        if has_selection { Ok(()) } else { rows.reject_item_format() }
    }

    /// Returns the columns that the options or the `remembered` schema select, and whether the
    /// schema applied.
    fn select_numbered_columns(
        self,
        sample: &CellSample<'_>,
        remembered: Option<&Schema>,
    ) -> Result<(ColumnSelection, bool), Diagnostic> {
        let (columns, given) = (sample.columns, ColumnNames::from_options(self.options));
        let Some(schema) = remembered else { return Ok((columns.resolve_names(&given)?, false)) };
        // The training columns without the label can be as many as the inputs with a label.
        let label_count = sample
            .iter_column(columns.column_count - 1)
            .filter(|it| is_model_label(self.vocabulary, it))
            .count();
        let ends_in_label =
            columns.column_count == schema.column_count + 1 && 2 * label_count > sample.rows.len();
        let may_lack_label = self.options.gold != Gold::Required && !ends_in_label;
        let index_check = match given.inputs.is_empty() {
            true => sample.reject_missing_index(schema),
            false => Ok(()),
        };
        let may_lack_label = may_lack_label && index_check.is_ok();
        if schema.file_column_count == Some(columns.column_count) {
            index_check?;
        }
        let mut selection = ColumnSelection::default();
        if given.is_subset_of(&ColumnNames::from_schema(schema))
            && columns.inherit_numbers(&mut selection, schema, may_lack_label)
        {
            return Ok((selection, true));
        }
        selection = columns.resolve_names(&given)?;
        let is_inherited = columns.inherit_numbers(&mut selection, schema, false);
        Ok((selection, is_inherited))
    }

    fn detect_table(
        self,
        row_format: &mut RowFormat,
        lines: &LineSample<'_>,
    ) -> Result<(), Refusal> {
        if self.options.separator.is_none() && !row_format.comments {
            lines.reject_lines_before_header()?;
        }
        let first_offset = CompactRange::from_subslice(self.text, lines.lines[0].content).start;
        let last_offset =
            CompactRange::from_subslice(self.text, lines.lines[lines.lines.len() - 1].content)
                .start;
        let header =
            iter_line_ranges(self.text).find(|line| line.end > first_offset).unwrap_or_default();
        row_format.select_delimiter(self.options.separator, &self.text[header.to_range()]);
        let mut splitter = RecordSplitter::new(row_format);
        splitter.split_record(self.text, header)?;
        let names = Vec::from_iter(
            splitter.iter_cells(self.text).map(|it| String::from_utf8_lossy(it).into_owned()),
        );
        let columns = FileColumns { column_count: names.len(), header: names };
        row_format.allowed_column_counts = columns.column_count..=columns.column_count;
        row_format.header = Some(TableHeader {
            start: header.start,
            end: header.end,
            text: self.text[header.to_range()].into(),
        });
        row_format.is_detected = true;

        let mut splitter = RecordSplitter::new(row_format);
        let records =
            splitter.iter_records(self.text).skip_while(|record| record.start <= header.start);
        let records = Vec::from_iter(records.take_while(|record| record.start <= last_offset));
        let mut opens_sequence = true;
        let cells = records.into_iter().filter_map(|record| {
            let line = &self.text[record.to_range()];
            splitter.split_record(self.text, record).ok()?;
            if splitter.is_blank() || row_format.is_repeated_header(line) {
                opens_sequence = true;
                return None;
            }
            (!row_format.comments || !line.starts_with(b"#")).then(|| SampleRow {
                content: splitter.iter_cells(self.text).map(Vec::from).collect(),
                opens_sequence: std::mem::take(&mut opens_sequence),
            })
        });
        let sample = CellSample::new(cells, &columns);
        let mut given = ColumnNames::from_options(self.options);
        let remembered = self.get_schema().filter(|schema| schema.format == Format::Table);
        // A file to tag may lack the label column, even if the flags of training are repeated.
        given.label.take_if(|name| {
            remembered.is_some_and(|schema| schema.label_column.as_ref() == Some(name))
        });
        let mut selection = columns.resolve_names(&given)?;
        if let Some(schema) = remembered {
            columns.inherit_names(&mut selection, schema, row_format.requires_labels)?;
        }
        self.complete_selection(&mut selection, remembered.is_some(), &sample, true)?;
        if let Some(vocabulary) = self.vocabulary
            && (vocabulary.schema.has_character_spans || self.options.format.is_none())
        {
            sample.reject_text_cells(&selection, vocabulary)?;
        }
        sample.reject_missing_header(&selection, self.vocabulary)?;
        columns.select_document_column(&mut selection);
        self.store_selection(row_format, selection, &sample)?;
        self.store_known_labels(row_format, &sample);
        Ok(())
    }

    /// Gives the unset columns of `selection` their defaults, and if `is_checked`, checks those
    /// against `sample`. `is_inherited` means that the training data's columns were selected.
    fn complete_selection(
        self,
        selection: &mut ColumnSelection,
        is_inherited: bool,
        sample: &CellSample<'_>,
        is_checked: bool,
    ) -> Result<(), Refusal> {
        let (has_label, has_inputs) = (selection.label.is_some(), !selection.inputs.is_empty());
        let is_label_optional = self.options.gold != Gold::Required;
        let model_column_count = self.vocabulary.map(|vocabulary| vocabulary.schema.column_count);
        sample
            .columns
            .complete_selection(selection, model_column_count.filter(|_| is_label_optional));
        selection.label.take_if(|_| is_inherited && is_label_optional && !has_label);
        if !is_checked {
            return Ok(());
        }
        if let Some(vocabulary) = self.vocabulary {
            if !has_inputs && selection.inputs.len() > vocabulary.schema.column_count {
                sample.columns.restrict_to_named_inputs(selection);
            }
            return match self.options.label_column {
                None => sample.reject_misplaced_labels(selection, vocabulary),
                Some(_) => Ok(()),
            };
        }
        // A template is written for the columns of its data.
        let has_default_inputs = !has_inputs && self.options.template.is_none();
        if has_default_inputs {
            selection.inputs.drain(..sample.count_index_columns(selection));
        }
        let is_table = !sample.columns.header.is_empty();
        sample.reject_sequence_ids(selection, has_default_inputs || is_table && !has_inputs)?;
        if has_default_inputs {
            sample.columns.restrict_to_named_inputs(selection);
        }
        if !has_label {
            sample.reject_later_span_column(selection, has_inputs)?;
            sample.reject_label_lists(selection)?;
            if !has_inputs {
                sample.reject_label_first(selection)?;
            }
        }
        if has_default_inputs { sample.reject_span_inputs(selection, has_label) } else { Ok(()) }
    }

    /// Checks that the model takes `input_count` columns.
    fn check_input_count(self, input_count: usize) -> Result<(), Diagnostic> {
        let Some(Vocabulary { schema, template, .. }) = self.vocabulary else { return Ok(()) };
        let template_column_count = template.as_ref().map_or(0, Template::get_column_count);
        // Fewer columns than in training are enough if the template reads no more.
        if input_count >= template_column_count
            && (schema.lenient || input_count <= schema.column_count)
        {
            return Ok(());
        }
        Err(Diagnostic::new(
            format!(
                "found {}, but the model takes {}",
                format_count(input_count, "input column"),
                schema.column_count
            ),
            message!["select the model's inputs with ", Parameter::InputColumns],
        ))
    }

    fn store_selection(
        self,
        row_format: &mut RowFormat,
        mut selection: ColumnSelection,
        sample: &CellSample<'_>,
    ) -> Result<(), Diagnostic> {
        let columns = sample.columns;
        if selection.inputs.is_empty() || selection.label.is_none() && row_format.requires_labels {
            let (missing, parameter) = match selection.inputs.is_empty() {
                true => ("the token", Parameter::InputColumns),
                false => ("the label", Parameter::LabelColumn),
            };
            let message = format!(
                "found {}, and none is left for {missing}",
                format_count(columns.column_count, "column")
            );
            return Err(Diagnostic::new(
                message,
                message!["add that column, or select it with ", parameter],
            ));
        }
        self.check_input_count(selection.inputs.len())?;
        selection.label.take_if(|_| self.options.gold == Gold::Ignored);
        row_format.set_has_labels(selection.label.is_some());
        row_format.allowed_column_counts = columns.column_count..=columns.column_count;
        row_format.input_column_count = selection.inputs.len();
        row_format.column_names = columns.get_names(&selection);
        row_format.selection = Some(selection);
        Ok(())
    }

    fn store_known_labels(self, row_format: &mut RowFormat, sample: &CellSample<'_>) {
        if row_format.comments {
            let selected = row_format.selection.as_ref().and_then(|selection| selection.label);
            let column = selected.unwrap_or(sample.columns.column_count - 1);
            row_format.known_labels = match self.vocabulary {
                Some(vocabulary) => vocabulary.labels.iter().map(Vec::from).collect(),
                None => sample.iter_column(column).map(Vec::from).collect(),
            };
        }
    }

    /// Sets the valid column counts for rows of inputs and then a label, of which the first has
    /// `column_count` columns.
    fn store_column_count(
        self,
        row_format: &mut RowFormat,
        column_count: usize,
    ) -> Result<(), Diagnostic> {
        let options = self.options;
        let model_column_count = self.vocabulary.map(|vocabulary| vocabulary.schema.column_count);
        let is_label_required = options.gold == Gold::Required;
        row_format.input_column_count = column_count - 1;
        if let (Some(model_column_count), Gold::Optional) = (model_column_count, options.gold) {
            let template_column_count =
                options.template.as_ref().map_or(0, Template::get_column_count);
            row_format.min_labelled_column_count =
                model_column_count.max(template_column_count).saturating_add(1);
        }
        // CRF++ requires equal column counts in training, which detects a missing label.
        let allows_ragged_rows = |template: &&Template| {
            model_column_count.is_some() || template.get_dialect() != Dialect::Crfpp
        };
        if let (true, Some(template)) =
            (row_format.lenient, options.template.as_ref().filter(allows_ragged_rows))
        {
            row_format.allowed_column_counts =
                template.get_column_count() + usize::from(is_label_required)..=usize::MAX;
            return Ok(());
        }
        row_format.allowed_column_counts = column_count..=column_count;
        let found = format_count(column_count, "column");
        match model_column_count {
            None if column_count == 1 => Err(Diagnostic::new(
                "found 1 column, but training needs a token and a label",
                "put each token on its own line, with a space or a tab before its label",
            )),
            Some(expected) if is_label_required && column_count - 1 != expected => {
                Err(Diagnostic::new(
                    format!("found {found}, but the model takes {expected} and then a label"),
                    message![
                        "use the same columns as the training data, including the label, or select them with ",
                        Parameter::InputColumns
                    ],
                ))
            }
            Some(expected) if column_count != expected && column_count - 1 != expected => {
                Err(Diagnostic::new(
                    format!(
                        "found {found}, but the model takes {expected}, with or without a label"
                    ),
                    message![
                        "put each token on its own line, with the same columns as the training data",
                        suggest_text_format(expected)
                    ],
                ))
            }
            _ => Ok(()),
        }
    }

    fn detect_separator(self, row: &[u8]) -> Separator {
        let (has_tab, has_space) = (row.contains(&b'\t'), row.contains(&b' '));
        let Some(vocabulary) = self.vocabulary else {
            return if has_tab && !has_space && !self.options.lenient {
                Separator::Tab
            } else {
                Separator::Blank
            };
        };
        // For a tab-separated model, split a row without tabs on whitespace, unless the row could
        // be a single token that contains a space.
        let has_label = || {
            split_row(row, Separator::Blank)
                .last()
                .is_some_and(|label| vocabulary.labels.find(label).is_some())
        };
        let expects_multiple_columns =
            vocabulary.schema.column_count > 1 || self.options.gold == Gold::Required;
        if has_space && !has_tab && (expects_multiple_columns || has_label()) {
            Separator::Blank
        } else {
            vocabulary.schema.separator
        }
    }
}
