//! Resolves the label, input and sequence columns of a file, from the options and from the schema
//! of the training data.

use super::header_names::ColumnRole;
use crate::Parameter;
use crate::corpus::{Format, ReadOptions, Schema};
use crate::support::error::{Diagnostic, escape_for_display, format_count};
use crate::support::message::message;

/// The label, input and sequence columns, each unset or named as in
/// [`ReadOptions::label_column`].
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct ColumnNames {
    pub label: Option<String>,
    pub inputs: Vec<String>,
    pub sequence: Option<String>,
}

impl ColumnNames {
    pub fn from_options(options: &ReadOptions) -> Self {
        Self {
            label: options.label_column.clone(),
            inputs: options.input_columns.clone(),
            sequence: options.sequence_column.clone(),
        }
    }

    pub fn from_schema(schema: &Schema) -> Self {
        Self {
            label: schema.label_column.clone(),
            inputs: schema.input_columns.clone(),
            sequence: schema.sequence_column.clone(),
        }
    }

    /// Returns the columns that `schema` remembers for files in `format`.
    pub fn from_schema_in_format(schema: Option<&Schema>, format: Format) -> Self {
        schema.filter(|it| it.format == format).map(Self::from_schema).unwrap_or_default()
    }

    pub fn iter_names(&self) -> impl Iterator<Item = &String> {
        self.label.iter().chain(&self.inputs).chain(&self.sequence)
    }

    /// Returns each parameter with its names, separated by commas.
    pub fn list_by_parameter(self) -> [(Parameter, String); 3] {
        [
            (Parameter::LabelColumn, self.label.unwrap_or_default()),
            (Parameter::InputColumns, self.inputs.join(",")),
            (Parameter::SequenceColumn, self.sequence.unwrap_or_default()),
        ]
    }

    pub fn is_empty(&self) -> bool {
        self.iter_names().next().is_none()
    }

    /// Returns whether each column that is set equals that of `other`.
    pub fn is_subset_of(&self, other: &Self) -> bool {
        (self.label.is_none() || self.label == other.label)
            && (self.inputs.is_empty() || self.inputs == other.inputs)
            && (self.sequence.is_none() || self.sequence == other.sequence)
    }
}

/// The indices of the label, input and sequence columns in a row.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct ColumnSelection {
    pub label: Option<usize>,
    pub inputs: Vec<usize>,
    pub sequence: Option<usize>,
    /// A column in which a new value starts a sequence too, since sequence ids can restart.
    pub document: Option<usize>,
}

impl ColumnSelection {
    fn iter_columns(&self) -> impl Iterator<Item = usize> {
        self.label.into_iter().chain(self.inputs.iter().copied()).chain(self.sequence)
    }

    pub fn contains(&self, column: usize) -> bool {
        self.iter_columns().any(|selected| selected == column)
    }

    /// Sets each unset column to that of `defaults`, unless it is selected for something else.
    fn fill_from(&mut self, defaults: Self) {
        self.sequence = self.sequence.or(defaults.sequence.filter(|&it| !self.contains(it)));
        if self.inputs.is_empty() && !defaults.inputs.iter().any(|&it| self.contains(it)) {
            self.inputs = defaults.inputs;
        }
        self.label = self.label.or(defaults.label.filter(|&it| !self.contains(it)));
    }

    /// Returns whether the inputs are all of `column_count` columns but a final label.
    pub fn is_default(&self, column_count: usize) -> bool {
        self.inputs.iter().copied().chain(self.label).eq(0..column_count)
    }
}

/// The columns of a file.
pub(super) struct FileColumns {
    pub column_count: usize,
    /// The cells of a table's header; empty for other formats.
    pub header: Vec<String>,
}

impl FileColumns {
    fn find_name(&self, name: &str) -> Option<usize> {
        let header = || self.header.iter();
        header()
            .position(|cell| cell == name)
            .or_else(|| header().position(|cell| cell.eq_ignore_ascii_case(name)))
            .or_else(|| name.parse().ok().filter(|&column| column < self.column_count))
    }

    fn resolve_name(&self, name: &str, parameter: Parameter) -> Result<usize, Diagnostic> {
        self.find_name(name).ok_or_else(|| {
            let name = escape_for_display(name.as_bytes());
            let found = format_count(self.column_count, "column");
            let names = match self.header.is_empty() {
                true => {
                    message!["; names need a header and ", Parameter::Format.with_value("table")]
                }
                false => {
                    format!(", or one of {}", escape_for_display(self.header.join(", ").as_bytes()))
                        .into()
                }
            };
            Diagnostic::new(
                format!("found {found}, and none is column `{name}`"),
                message!["pass ", parameter, " with a number from 0", names],
            )
        })
    }

    /// Returns the name that finds `column`: its header if that is unambiguous, or its number.
    pub fn get_name(&self, column: usize) -> String {
        let is_unique = |name: &&String| !name.is_empty() && self.find_name(name) == Some(column);
        self.header.get(column).filter(is_unique).cloned().unwrap_or_else(|| column.to_string())
    }

    pub fn get_names(&self, selection: &ColumnSelection) -> ColumnNames {
        ColumnNames {
            label: selection.label.map(|column| self.get_name(column)),
            inputs: selection.inputs.iter().map(|&column| self.get_name(column)).collect(),
            sequence: selection.sequence.map(|column| self.get_name(column)),
        }
    }

    /// Finds the columns that `names` sets.
    pub fn resolve_names(&self, names: &ColumnNames) -> Result<ColumnSelection, Diagnostic> {
        let resolve = |name: &Option<String>, parameter| {
            name.as_ref().map(|name| self.resolve_name(name, parameter)).transpose()
        };
        let inputs = names.inputs.iter().map(|it| self.resolve_name(it, Parameter::InputColumns));
        let selection = ColumnSelection {
            label: resolve(&names.label, Parameter::LabelColumn)?,
            inputs: inputs.collect::<Result<_, _>>()?,
            sequence: resolve(&names.sequence, Parameter::SequenceColumn)?,
            document: None,
        };
        match selection.label {
            Some(label)
                if selection.inputs.contains(&label) || selection.sequence == Some(label) =>
            {
                Err(Diagnostic::new(
                    format!("column {label} is selected as the label and as another column"),
                    message!["select a different column with ", Parameter::LabelColumn],
                ))
            }
            _ => Ok(selection),
        }
    }

    /// Adds to `selection` the columns of a table that `schema` remembers by name. Only the label of
    /// a file to tag, and the sequence column, may be absent.
    pub fn inherit_names(
        &self,
        selection: &mut ColumnSelection,
        schema: &Schema,
        requires_label: bool,
    ) -> Result<(), Diagnostic> {
        let mut names = ColumnNames::from_schema(schema);
        names.label.take_if(|name| {
            selection.label.is_some() || !requires_label && self.find_name(name).is_none()
        });
        names.sequence.take_if(|name| self.find_name(name).is_none());
        if !selection.inputs.is_empty() {
            names.inputs.clear();
        }
        selection.fill_from(self.resolve_names(&names)?);
        Ok(())
    }

    /// Adds to `selection` the columns that `schema` remembers by number, if the file has the
    /// columns of the training data. `may_lack_label` accepts those columns without the label.
    /// Returns whether the file has either form.
    pub fn inherit_numbers(
        &self,
        selection: &mut ColumnSelection,
        schema: &Schema,
        may_lack_label: bool,
    ) -> bool {
        let column_count = schema.file_column_count.unwrap_or_default();
        let training = Self { column_count, header: Vec::new() };
        let Ok(mut remembered) = training.resolve_names(&ColumnNames::from_schema(schema)) else {
            return false;
        };
        if self.column_count != training.column_count {
            let Some(label) = remembered.label.take() else { return false };
            if !may_lack_label || self.column_count + 1 != training.column_count {
                return false;
            }
            for column in remembered.inputs.iter_mut().chain(&mut remembered.sequence) {
                *column -= usize::from(*column > label);
            }
        }
        selection.fill_from(remembered);
        true
    }

    /// Iterates over those of `columns` whose header names `role`.
    fn iter_role_columns(
        &self,
        columns: &[usize],
        role: ColumnRole,
    ) -> impl Iterator<Item = usize> {
        let has_role = move |&column: &usize| {
            self.header.get(column).and_then(|it| ColumnRole::from_name(it.as_bytes()))
                == Some(role)
        };
        columns.iter().copied().filter(has_role)
    }

    /// Selects the column that the header names as a document's id, if there is a sequence column.
    pub fn select_document_column(&self, selection: &mut ColumnSelection) {
        let Some(sequence) = selection.sequence else { return };
        let columns = Vec::from_iter(
            (0..self.column_count).filter(|&it| it != sequence && Some(it) != selection.label),
        );
        selection.document = self.iter_role_columns(&columns, ColumnRole::Document).next();
    }

    /// Restricts the inputs to the column that the header names as the token, and then those between
    /// it and the label. The others are ids and notes.
    pub fn restrict_to_named_inputs(&self, selection: &mut ColumnSelection) {
        let Some(token) = self.iter_role_columns(&selection.inputs, ColumnRole::Token).next()
        else {
            return;
        };
        let label = selection.label.unwrap_or(self.column_count);
        selection.inputs.retain(|column| (token.min(label)..=token.max(label)).contains(column));
        selection.inputs.sort_by_key(|column| column.abs_diff(token));
    }

    /// Gives the unset columns of `selection` their defaults. The label is the column with a label's name, or
    /// else the last, unless there are only `optional_label_after` inputs. A column with an empty header is skipped.
    pub fn complete_selection(
        &self,
        selection: &mut ColumnSelection,
        optional_label_after: Option<usize>,
    ) {
        let is_named = |&column: &usize| self.header.get(column).is_none_or(|it| !it.is_empty());
        let mut unselected = Vec::from_iter(
            (0..self.column_count).filter(|it| is_named(it) && !selection.contains(*it)),
        );
        // The only input is not a sequence column, whatever its name.
        let required_count =
            usize::from(selection.label.is_none() && optional_label_after.is_none())
                + if selection.inputs.is_empty() { optional_label_after.unwrap_or(1) } else { 0 };
        if selection.sequence.is_none() && unselected.len() > required_count {
            selection.sequence = self.iter_role_columns(&unselected, ColumnRole::Sequence).next();
            unselected.retain(|&column| Some(column) != selection.sequence);
        }
        if selection.label.is_none() {
            let named = self.iter_role_columns(&unselected, ColumnRole::Label).last();
            let is_token = |&column: &usize| {
                self.iter_role_columns(&[column], ColumnRole::Token).next().is_some()
            };
            let last = unselected.last().copied();
            let last = last.filter(|it| optional_label_after.is_none() || !is_token(it));
            selection.label = match selection.inputs.iter().max() {
                Some(last_input) => named.or(last.filter(|column| column > last_input)),
                None if optional_label_after.is_some_and(|count| unselected.len() <= count) => None,
                None => named.or(last),
            };
            unselected.retain(|&column| Some(column) != selection.label);
        }
        if selection.inputs.is_empty() {
            selection.inputs = unselected;
        }
    }
}
