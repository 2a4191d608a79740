//! The label and attribute names of a corpus or a model, and the schema of its training data.

mod format;
mod name_encoding;
mod tokenizer;

use std::io;

use serde::{Deserialize, Serialize};

pub use self::format::{Format, Separator};
pub(crate) use self::name_encoding::{NameEncoding, diagnose_legacy_text};
pub use self::tokenizer::{TextToken, Tokenizer};
use super::{Dialect, Dictionary, Lexicon, Template};
use crate::Result;
use crate::support::container::{Container, Writer};

/// The labels and attributes of a corpus or a model. Clones share the storage.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Vocabulary {
    /// The labels, in order of first occurrence.
    pub labels: Dictionary,
    /// The attributes that score a label, by descending frequency.
    pub nodes: Dictionary,
    /// The attributes that score a transition, by descending frequency.
    pub edges: Dictionary,
    /// The template that generates attributes from columns; `None` if the data lists its
    /// attributes.
    pub template: Option<Template>,
    /// The schema of the training data.
    pub schema: Schema,
}

/// The format parameters of the training data. Data to tag is expected to match them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// The file format.
    pub format: Format,
    /// The column separator.
    pub separator: Separator,
    /// The number of input columns; 0 without a template.
    #[serde(rename = "columns")]
    pub column_count: usize,
    /// As in [`ReadOptions::label_column`](super::ReadOptions::label_column).
    pub label_column: Option<String>,
    /// As in [`ReadOptions::input_columns`](super::ReadOptions::input_columns).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub input_columns: Vec<String>,
    /// As in [`ReadOptions::sequence_column`](super::ReadOptions::sequence_column).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence_column: Option<String>,
    /// The number of columns in a row of [`Format::Columns`], if the fields above select from them.
    #[serde(default, rename = "file_columns", skip_serializing_if = "Option::is_none")]
    pub file_column_count: Option<usize>,
    /// The column among those that counted the tokens, and was skipped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index_column: Option<usize>,
    /// As in [`ReadOptions::label_names`](super::ReadOptions::label_names).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub label_names: Vec<String>,
    /// As in [`ReadOptions::comments`](super::ReadOptions::comments).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub comments: bool,
    /// As in [`ReadOptions::lenient`](super::ReadOptions::lenient).
    pub lenient: bool,
    /// As in [`ReadOptions::isolated`](super::ReadOptions::isolated).
    pub isolated: bool,
    /// As in [`ReadOptions::partial_labels`](super::ReadOptions::partial_labels).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial_labels: bool,
    /// The name of the encoding, if one other than UTF-8 was specified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    /// Whether `format` was specified for data that would otherwise be misread or rejected.
    #[serde(default, rename = "forced_format", skip_serializing_if = "std::ops::Not::not")]
    pub is_format_forced: bool,
    /// [`ReadOptions::min_count`](super::ReadOptions::min_count), if it is above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_count: Option<usize>,
    /// The tokenizer, if one was specified or the training data was running text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Tokenizer>,
    /// Whether the training data was running text with character spans.
    #[serde(default, rename = "character_spans", skip_serializing_if = "std::ops::Not::not")]
    pub has_character_spans: bool,
    /// Whether input is converted to NFC before its attributes are generated or looked up.
    #[serde(default, rename = "nfc", skip_serializing_if = "std::ops::Not::not")]
    pub is_normalised: bool,
}

impl Schema {
    /// Returns the tokenizer that splits running text for this model.
    pub fn get_tokenizer(&self) -> Tokenizer {
        self.tokenizer.unwrap_or_default()
    }
}

/// The non-array fields of a stored vocabulary.
#[derive(Serialize, Deserialize)]
pub(crate) struct VocabularyHeader {
    /// `None` without a template.
    dialect: Option<Dialect>,
    #[serde(default, rename = "lexicons", skip_serializing_if = "Vec::is_empty")]
    lexicon_names: Vec<String>,
    schema: Schema,
}

impl Vocabulary {
    pub(crate) fn write(&self, file: &mut Writer<'_>) -> io::Result<VocabularyHeader> {
        let lines = Vec::from_iter(self.template.iter().flat_map(Template::iter_lines));
        file.write_array("template", &lines.join(&b'\n'))?;
        self.labels.write(file, "labels")?;
        self.nodes.write(file, "nodes")?;
        self.edges.write(file, "edges")?;
        let dialect = self.template.as_ref().map(Template::get_dialect);
        let lexicons = self.template.as_ref().map_or(&[][..], Template::get_lexicons);
        lexicons.iter().try_for_each(|lexicon| lexicon.write(file))?;
        let lexicon_names = lexicons.iter().map(|lexicon| lexicon.get_name().into()).collect();
        Ok(VocabularyHeader { dialect, lexicon_names, schema: self.schema.clone() })
    }

    pub(crate) fn read(file: &Container, header: VocabularyHeader) -> Result<Self> {
        let text = file.get_array::<u8>("template")?;
        let lexicons = header.lexicon_names.into_iter().map(|name| Lexicon::read(file, name));
        let lexicons = lexicons.collect::<Result<Vec<_>>>()?;
        let parse_template = |dialect| {
            Template::from_lines(text.split(|&byte| byte == b'\n'), dialect)?
                .bind_lexicons(&lexicons)
        };
        Ok(Self {
            labels: Dictionary::read(file, "labels")?,
            nodes: Dictionary::read(file, "nodes")?,
            edges: Dictionary::read(file, "edges")?,
            template: header
                .dialect
                .map(parse_template)
                .transpose()
                .map_err(|error| file.make_corruption_error(error))?,
            schema: header.schema,
        })
    }

    /// Returns whether the model has label-to-label transition weights. A template enables them
    /// with a `B` line without macros, and item data always has them. In Wapiti's raw mode every
    /// `b` field is an edge attribute instead.
    pub fn has_transitions(&self) -> bool {
        self.template.as_ref().map_or(self.schema.format != Format::Raw, Template::has_transitions)
    }
}
