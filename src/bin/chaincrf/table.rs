//! A table of strings and numbers, rendered as text or JSON.

use std::io::{self, Write};

use serde_json::Value;

/// The maximum padded width of a column, so that one long value does not widen every row.
const MAX_COLUMN_WIDTH: usize = 60;

pub struct Table {
    pub columns: &'static [&'static str],
    pub rows: Vec<Vec<Value>>,
}

/// Formats `value` for a terminal. A string that contains control characters is quoted and escaped.
pub fn format_value(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::String(text) if text.contains(char::is_control) => format!("{text:?}"),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(format_value)).join(" "),
        other => other.to_string().replace(char::is_control, "\u{fffd}"),
    }
}

impl Table {
    /// Returns an array with one object per row, keyed by column name.
    pub fn into_json(self) -> Value {
        let make_object = |row| Value::from_iter(self.columns.iter().copied().zip(row));
        self.rows.into_iter().map(make_object).collect()
    }

    /// Writes `title` and the rows, with numeric columns right-aligned. Writes nothing if `rows` is
    /// empty.
    pub fn write_text(&self, title: &str, writer: &mut impl Write) -> io::Result<()> {
        let Some(first_row) = self.rows.first() else { return Ok(()) };
        let format_cell = |value: &Value| {
            value.as_f64().map_or_else(|| format_value(value), |number| format!("{number:.4}"))
        };
        let mut lines = vec![Vec::from_iter(self.columns.iter().map(|&name| name.to_owned()))];
        lines.extend(self.rows.iter().map(|row| row.iter().map(format_cell).collect()));
        let measure_width = |column_index: usize| {
            lines.iter().map(|line| line[column_index].chars().count().min(MAX_COLUMN_WIDTH)).max()
        };
        let column_widths: Vec<_> = (0..self.columns.len()).filter_map(measure_width).collect();
        writeln!(writer, "\n{title}")?;
        for line in &lines {
            let padded = line.iter().zip(&column_widths).zip(first_row).map(
                |((text, &width), first_value)| {
                    if first_value.is_number() {
                        format!("  {text:>width$}")
                    } else {
                        format!("  {text:width$}")
                    }
                },
            );
            writeln!(writer, "{}", String::from_iter(padded).trim_end_matches(' '))?;
        }
        Ok(())
    }
}
