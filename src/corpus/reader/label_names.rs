//! Replaces integer labels, as Hugging Face datasets store them, with their names.

use super::RowFormat;
use super::batch::{Batch, CompactRange};
use crate::corpus::{ReadOptions, Schema};
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// Returns the label names of `options`, or else those of `schema`.
pub(super) fn select_label_names(
    options: &ReadOptions,
    schema: Option<&Schema>,
) -> Result<Vec<String>> {
    let is_invalid = |name: &&String| {
        name.is_empty() || name.trim() != *name || name.contains(['\t', '\r', '\n'])
    };
    if let Some(name) = options.label_names.iter().find(is_invalid) {
        let name = escape_for_display(name.as_bytes());
        let message = format!(
            "the name `{name}` is empty, has a space at an end, or has a tab or a line break"
        );
        return Err(Error::setting(Parameter::LabelNames, message));
    }
    let remembered = schema.filter(|_| options.label_names.is_empty());
    Ok(remembered.map_or(&options.label_names, |schema| &schema.label_names).clone())
}

impl Batch {
    /// Replaces each integer label with its name. The error has the offset of the token's line.
    pub(super) fn apply_label_names(
        &mut self,
        row_format: &RowFormat,
    ) -> Result<(), (usize, Diagnostic)> {
        let names = row_format.label_names.iter();
        let names = Vec::from_iter(names.map(|name| self.append_text(name.as_bytes())));
        let replace_label = |label: &mut CompactRange, line: CompactRange| {
            let text = str::from_utf8(&self.text[label.to_range()]).unwrap_or_default();
            let Ok(number) = text.parse::<i64>() else { return Ok(()) };
            match usize::try_from(number).ok().and_then(|index| names.get(index)) {
                Some(&name) => *label = name,
                None if row_format.requires_labels => {
                    let message = format!(
                        "the label {number} has no name; the names are for 0 to {}",
                        names.len() - 1
                    );
                    let help = message!["list the name of every label in ", Parameter::LabelNames];
                    return Err((line.start as usize, Diagnostic::new(message, help)));
                }
                None => {}
            }
            Ok(())
        };
        for token in &mut self.tokens {
            if let Some(label) = &mut token.gold {
                replace_label(label, token.line)?;
            }
        }
        for (token, members) in &self.label_sets {
            for label in &mut self.label_set_members[members.clone()] {
                replace_label(label, self.tokens[*token].line)?;
            }
        }
        Ok(())
    }
}
