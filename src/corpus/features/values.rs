//! The real values of the attributes that `%value` macros generate.

use crate::Result;
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::corpus::{Batch, Sequences, Template};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::limits::{describe_invalid_value, is_valid_value};

/// Consecutive attributes of a token whose values are consecutive parsed columns of one token.
struct ValueRun {
    /// The index of the first attribute in the token's row.
    first_attribute: usize,
    /// The offset of the token that has the values.
    row: isize,
    /// The index of the first column in [`ValueReader::columns`].
    first_slot: usize,
    length: usize,
}

/// Parses each numeric field once, and copies it to every attribute that reads it.
pub(super) struct ValueReader {
    /// The distinct columns that are read, in ascending order.
    columns: Vec<usize>,
    /// Indexed by attribute kind.
    runs: [Vec<ValueRun>; 2],
    /// `[token_count, columns.len()]`
    parsed: Vec<f32>,
}

impl ValueReader {
    /// Returns `None` if `template` has no `%value` macro.
    pub fn from_template(template: &Template) -> Option<Self> {
        let lines = template.get_parsed_lines();
        let mut columns = Vec::from_iter(lines.iter().filter_map(|line| Some(line.value?.column)));
        columns.sort_unstable();
        columns.dedup();
        let runs = [NODES, EDGES].map(|kind| {
            let mut runs = Vec::<ValueRun>::new();
            for (index, line) in lines.iter().filter(|line| line.has_kind[kind]).enumerate() {
                let Some(value) = line.value else { continue };
                let slot = columns.partition_point(|&column| column < value.column);
                match runs.last_mut() {
                    Some(run)
                        if (
                            run.first_attribute + run.length,
                            run.row,
                            run.first_slot + run.length,
                        ) == (index, value.row, slot) =>
                    {
                        run.length += 1;
                    }
                    _ => runs.push(ValueRun {
                        first_attribute: index,
                        row: value.row,
                        first_slot: slot,
                        length: 1,
                    }),
                }
            }
            runs
        });
        (!columns.is_empty()).then_some(Self { columns, runs, parsed: Vec::new() })
    }

    /// Sets the values in `output`, whose rows the template has generated from `batch`. A value
    /// outside the sequence is 0.
    pub fn fill_values(&mut self, batch: &Batch, output: &mut Sequences) -> Result<()> {
        self.parse_columns(batch)?;
        let rows_by_kind = std::iter::once(&mut output.nodes).chain(&mut output.edges);
        for (rows, runs) in rows_by_kind.zip(&self.runs).filter(|(_, runs)| !runs.is_empty()) {
            let mut values = vec![1.0; rows.ids.len()];
            for sequence in (0..batch.len()).map(|index| batch.get_token_range(index)) {
                for token in sequence.clone() {
                    // The first token of a sequence has no edge attributes.
                    let row @ [_, ..] = &mut values[rows.get_id_range(token)] else { continue };
                    for run in runs {
                        let target = &mut row[run.first_attribute..][..run.length];
                        match token.checked_add_signed(run.row).filter(|it| sequence.contains(it)) {
                            Some(source_token) => {
                                let start = source_token * self.columns.len() + run.first_slot;
                                target.copy_from_slice(&self.parsed[start..][..run.length]);
                            }
                            None => target.fill(0.0),
                        }
                    }
                }
            }
            rows.values = Some(values.into());
        }
        Ok(())
    }

    fn parse_columns(&mut self, batch: &Batch) -> Result<()> {
        self.parsed.clear();
        for (token_index, token) in batch.tokens.iter().enumerate() {
            let fields = &batch.fields[token.fields.to_range()];
            for &column in &self.columns {
                let field = batch.get_text(fields[column]);
                match fast_float2::parse::<f32, _>(field.trim_ascii()).ok() {
                    Some(value) if is_valid_value(value) => self.parsed.push(value),
                    invalid_value => {
                        let diagnostic = diagnose_invalid_field(field, column, invalid_value);
                        return Err(batch.make_token_error(token_index, diagnostic));
                    }
                }
            }
        }
        Ok(())
    }
}

#[cold]
fn diagnose_invalid_field(field: &[u8], column: usize, value: Option<f32>) -> Diagnostic {
    let message = format!(
        "the template reads column {column} with %value, but `{}` is {}",
        escape_for_display(field),
        value.map_or("not a number".into(), describe_invalid_value)
    );
    Diagnostic::new(message, "write a number such as -0.25 or 1e-3, and 0 for a missing value")
}
