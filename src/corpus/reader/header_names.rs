//! The usual names of the columns in a table's header.

use super::table::is_delimiter;

/// The names, each in lower case, without punctuation, and in the singular.
const TOKEN_NAMES: [&str; 6] = ["word", "token", "form", "text", "char", "character"];
const LABEL_NAMES: [&str; 8] =
    ["tag", "label", "ner", "nertag", "nerlabel", "entity", "bio", "biotag"];
/// These name a label too, but more often an input.
const PART_OF_SPEECH_NAMES: [&str; 3] = ["pos", "postag", "upos"];
const SEQUENCE_NAME_STEMS: [&str; 5] = ["sentence", "sent", "sequence", "seq", "utterance"];
const DOCUMENT_NAME_STEMS: [&str; 2] = ["document", "doc"];
const ID_NAME_SUFFIXES: [&str; 7] = ["", "id", "idx", "index", "no", "num", "number"];

/// What a column holds, according to its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ColumnRole {
    Token,
    Label,
    PartOfSpeech,
    Sequence,
    Document,
}

impl ColumnRole {
    pub fn from_name(name: &[u8]) -> Option<Self> {
        let name = String::from_utf8_lossy(name).to_lowercase();
        let name = name.replace(|character: char| !character.is_alphanumeric(), "");
        let is_in = |names: &[&str]| {
            names.contains(&&*name) || name.strip_suffix('s').is_some_and(|it| names.contains(&it))
        };
        let is_id = |stems: &[&str]| {
            let mut suffixes = stems.iter().filter_map(|stem| name.strip_prefix(stem));
            suffixes.any(|suffix| ID_NAME_SUFFIXES.contains(&suffix))
        };
        let roles = [
            (Self::Token, is_in(&TOKEN_NAMES)),
            (Self::Label, is_in(&LABEL_NAMES)),
            (Self::PartOfSpeech, is_in(&PART_OF_SPEECH_NAMES)),
            (Self::Sequence, is_id(&SEQUENCE_NAME_STEMS)),
            (Self::Document, is_id(&DOCUMENT_NAME_STEMS)),
        ];
        roles.into_iter().find_map(|(role, is_match)| is_match.then_some(role))
    }
}

pub(super) fn is_token_name(name: &[u8]) -> bool {
    ColumnRole::from_name(name) == Some(ColumnRole::Token)
}

pub(super) fn is_label_name(name: &[u8]) -> bool {
    matches!(ColumnRole::from_name(name), Some(ColumnRole::Label | ColumnRole::PartOfSpeech))
}

/// Returns whether `line` has the name of a token column and that of a label column.
pub(super) fn has_column_names(line: &[u8]) -> bool {
    let mut cells = line.split(|byte| is_delimiter(byte) || b"\t ".contains(byte));
    cells.clone().any(is_token_name) && cells.any(is_label_name)
}
