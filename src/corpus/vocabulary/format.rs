//! The formats of data files.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The format of a data file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// One token per line, with the label in the last column. A template generates the attributes.
    #[default]
    Columns,
    /// CRFsuite's items: the label, then attributes with optional values.
    Items,
    /// CoNLL-U. Templates see FORM as column 0, LEMMA as column 1, and so on.
    Conllu,
    /// Wapiti's raw mode: precomputed attributes that start with `u`, `b` or `*`, then the label.
    Raw,
    /// JSON Lines: one sequence per line, as lists of tokens and labels, or as text with spans.
    Jsonl,
    /// CSV or TSV with a header, and one token per row.
    Table,
    /// Running text with one sequence per line. Labelled text is written as `word/TAG`.
    Text,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Format {
    /// Infers the format from the extension of `path`, ignoring a compression extension.
    pub(crate) fn from_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "items" => Some(Self::Items),
            "conllu" => Some(Self::Conllu),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            "csv" => Some(Self::Table),
            "gz" | "zst" | "xz" => Self::from_path(Path::new(path.file_stem()?)),
            _ => None,
        }
    }

    /// Returns whether a template generates the attributes, rather than the file listing them.
    pub fn is_templated(self) -> bool {
        !matches!(self, Self::Items | Self::Raw)
    }
}

/// The column separator.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Separator {
    /// Any run of ASCII whitespace.
    #[default]
    Blank,
    /// Tabs only, so that a token may contain spaces.
    Tab,
}
