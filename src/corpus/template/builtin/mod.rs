//! The built-in template.

#[cfg(feature = "train")]
mod version_1;

use crate::Result;
use crate::corpus::lexicon::Lexicon;
use crate::corpus::template::{Dialect, Template};
use crate::support::limits::MAX_TEMPLATE_MACROS;

/// Later columns are ignored, to stay within [`MAX_TEMPLATE_MACROS`].
const MAX_COLUMNS: usize = MAX_TEMPLATE_MACROS / 4;

/// The rows of the lines for column 1. It is usually a part-of-speech or similar tag, whose n-grams
/// are the most informative features.
const TAG_WINDOWS: [&[i32]; 12] = [
    &[-1],
    &[0],
    &[1],
    &[-2, -1],
    &[-1, 0],
    &[0, 1],
    &[1, 2],
    &[-2, -1, 0],
    &[-1, 0, 1],
    &[0, 1, 2],
    &[-2, -1, 0, 1],
    &[-1, 0, 1, 2],
];

const WORD_AND_TAG_LINES: &str = "Uw-1c0:%lower[-1,0]/%x[0,1]\nUw0c+1:%lower[0,0]/%x[1,1]\n";

/// The rows of the lines for any other column.
const DEFAULT_WINDOWS: [&[i32]; 3] = [&[-1], &[0], &[1]];

/// What an input column contains.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ColumnKind {
    Text,
    /// Single characters, which have no affixes.
    Character,
    /// Real numbers, too varied to be categories.
    Real,
}

fn format_window_lines(column: usize, windows: &[&[i32]]) -> String {
    String::from_iter(windows.iter().enumerate().map(|(window_index, rows)| {
        let macros = Vec::from_iter(rows.iter().map(|row| format!("%x[{row},{column}]")));
        format!("Uc{column}.{window_index}:{}\n", macros.join("/"))
    }))
}

/// Returns the lines for the real columns. Adjacent columns share a line.
fn format_value_lines(column_kinds: &[ColumnKind]) -> String {
    let (mut text, mut first) = (String::new(), 0);
    for run in column_kinds.chunk_by(PartialEq::eq) {
        let last = first + run.len() - 1;
        if run[0] == ColumnKind::Real {
            text.extend(
                ["-1", "0", "+1"].map(|row| format!("Uv{row}:%value[{row},{first}-{last}]\n")),
            );
        }
        first = last + 1;
    }
    text
}

fn format_lexicon_lines(lexicon: &Lexicon) -> String {
    let name = lexicon.get_name();
    let [previous, current, next] = [-1, 0, 1].map(|row| format!("%lexicon[{row},0,\"{name}\"]"));
    format!(
        "Ulex.{name}:{current}\nUlex.{name}.-1:{previous}\nUlex.{name}.+1:{next}\n\
         Ulex.{name}.shape:{current}/%shape[0,0]\n"
    )
}

impl Template {
    /// Creates the built-in template for `column_count` columns of text, of which the first is the
    /// word.
    pub fn make_builtin(column_count: usize) -> Self {
        Self::make_builtin_for(&vec![ColumnKind::Text; column_count.min(MAX_COLUMNS)], &[])
            .expect("the built-in template is well formed")
    }

    /// Creates the built-in template for `column_kinds`, with lines for each of `lexicons`. It does
    /// not bind them.
    pub(crate) fn make_builtin_for(
        column_kinds: &[ColumnKind],
        lexicons: &[Lexicon],
    ) -> Result<Self> {
        let column_kinds = &column_kinds[..column_kinds.len().min(MAX_COLUMNS)];
        let mut text = String::from(match column_kinds.first() {
            None | Some(ColumnKind::Text) => include_str!("words.txt"),
            Some(ColumnKind::Character) => include_str!("characters.txt"),
            Some(ColumnKind::Real) => "Ubias\nB\n",
        });
        for (column, &kind) in column_kinds.iter().enumerate().skip(1) {
            match kind {
                ColumnKind::Real => {}
                _ if column == 1 && column_kinds[0] != ColumnKind::Real => {
                    text += &(format_window_lines(column, &TAG_WINDOWS) + WORD_AND_TAG_LINES);
                }
                _ => text += &format_window_lines(column, &DEFAULT_WINDOWS),
            }
        }
        text += &format_value_lines(column_kinds);
        text.extend(lexicons.iter().map(format_lexicon_lines));
        Self::parse(text, Dialect::Native)
    }
}
