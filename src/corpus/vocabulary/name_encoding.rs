//! The character encoding of a model's attribute names.
//!
//! Wapiti, CRFsuite and CRF++ store the bytes of their training data, and not its encoding. Text in
//! another encoding matches none of their non-ASCII attributes.

use encoding_rs::Encoding;

use super::Vocabulary;
use crate::Parameter;
use crate::corpus::text::is_mostly_utf8;
use crate::support::error::Diagnostic;
use crate::support::message::message;

/// The number of non-ASCII names that determine the encoding.
const SAMPLE_NAME_COUNT: usize = 200;

/// The number of non-ASCII words of the input that are looked up in the model.
const SAMPLE_WORD_COUNT: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NameEncoding {
    Ascii,
    Utf8,
    /// An encoding other than UTF-8.
    Legacy,
}

impl Vocabulary {
    /// Returns some non-ASCII attribute names. It skips those that may contain the match of a
    /// regex, which can split a character.
    fn sample_names(&self) -> Vec<&[u8]> {
        let prefixes = Vec::from_iter(self.template.iter().flat_map(|it| it.iter_match_prefixes()));
        let is_sample = |name: &&[u8]| {
            !name.is_ascii() && !prefixes.iter().any(|prefix| name.starts_with(prefix))
        };
        match self.nodes.as_arrays().0.is_ascii() {
            true => Vec::new(),
            false => self.nodes.iter().filter(is_sample).take(SAMPLE_NAME_COUNT).collect(),
        }
    }

    pub(crate) fn detect_name_encoding(&self) -> NameEncoding {
        if !self.schema.lenient {
            return NameEncoding::Utf8;
        }
        match self.sample_names().join(&b' ') {
            text if text.is_empty() => NameEncoding::Ascii,
            text if is_mostly_utf8(&text) => NameEncoding::Utf8,
            _ => NameEncoding::Legacy,
        }
    }

    /// Returns whether most of the non-ASCII attribute names are valid in `encoding`.
    pub(crate) fn are_names_valid_in(&self, encoding: &'static Encoding) -> bool {
        let names = self.sample_names();
        let is_valid = |name: &&&[u8]| !encoding.decode_without_bom_handling(name).1;
        encoding.is_ascii_compatible() && 2 * names.iter().filter(is_valid).count() > names.len()
    }

    /// Rejects UTF-8 `text` for a model whose names are [`NameEncoding::Legacy`]. Short legacy text
    /// can be valid UTF-8, so text is accepted if one of its words occurs in the model.
    pub(crate) fn reject_utf8_text(&self, text: &[u8]) -> Result<(), Diagnostic> {
        let names = self.nodes.as_arrays().0;
        let mut words =
            text.split(u8::is_ascii).filter(|word| !word.is_empty()).take(SAMPLE_WORD_COUNT);
        if text.is_ascii()
            || str::from_utf8(text).is_err()
            || words.any(|word| memchr::memmem::find(names, word).is_some())
        {
            return Ok(());
        }
        Err(Diagnostic::new(
            "the text is UTF-8, but the model was trained on another encoding, so none of its \
             non-ASCII attributes would match",
            "convert the text to the encoding of the model's training data",
        ))
    }
}

/// Describes text in a legacy encoding, for a model whose names are [`NameEncoding::Utf8`].
pub(crate) fn diagnose_legacy_text() -> Diagnostic {
    Diagnostic::new(
        "the text is not UTF-8, but the model was trained on UTF-8",
        message!["specify the file's encoding with ", Parameter::Encoding],
    )
}
