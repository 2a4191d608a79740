//! Reconciles the character encoding of a file with that of the model that it is read for.

use encoding_rs::{Encoding, ISO_2022_JP, UTF_8};

use super::Block;
use crate::corpus::Vocabulary;
use crate::corpus::text::{TextEncoding, check_transcoded_text, is_mostly_utf8};
use crate::corpus::vocabulary::{NameEncoding, diagnose_legacy_text};
use crate::{Error, Parameter, Result};

pub(super) fn find_encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        Error::setting(
            Parameter::Encoding,
            format!(
                "`{label}` is an unknown encoding; try utf-16le, latin1, shift_jis, euc-jp or gbk"
            ),
        )
    })
}

/// Selects how to decode a file, given the `label` of the requested encoding.
pub(super) fn select_encoding(
    label: Option<&str>,
    vocabulary: Option<&Vocabulary>,
) -> Result<TextEncoding> {
    let Some(encoding) = label.map(find_encoding).transpose()? else {
        let training_label = vocabulary.and_then(|it| it.schema.encoding.as_deref());
        let fallback = training_label.map(find_encoding).transpose()?;
        return Ok(fallback.map_or(TextEncoding::Unspecified, TextEncoding::Fallback));
    };
    match vocabulary.filter(|it| it.detect_name_encoding() == NameEncoding::Legacy) {
        // The model matches the bytes of that encoding, so they are not transcoded.
        Some(vocabulary) if vocabulary.are_names_valid_in(encoding) => {
            Ok(TextEncoding::Unspecified)
        }
        Some(_) if encoding != UTF_8 => Err(Error::setting(
            Parameter::Encoding,
            format!(
                "the model was trained on neither UTF-8 nor {}; convert the text to the encoding \
                 of its training data",
                encoding.name()
            ),
        )),
        _ => Ok(TextEncoding::Specified(encoding)),
    }
}

/// Examines the first block that is not ASCII, and transcodes blocks if that calls for it.
pub(super) enum BlockDecoder {
    /// All blocks so far are ASCII.
    Undecided {
        /// The encoding of the training data, which applies unless the text is UTF-8.
        fallback: Option<&'static Encoding>,
        /// Whether text that is not UTF-8 is accepted for any model.
        accepts_any_bytes: bool,
    },
    Transcode(&'static Encoding),
    PassThrough,
}

impl BlockDecoder {
    pub fn decode_block(&mut self, block: &mut Block, vocabulary: &Vocabulary) -> Result<()> {
        if let Self::Undecided { fallback, accepts_any_bytes } = *self {
            let text = &*block.text;
            let has_escape = fallback == Some(ISO_2022_JP) && text.contains(&0x1b);
            let offset = Encoding::ascii_valid_up_to(text);
            if offset == text.len() && !has_escape {
                return Ok(());
            }
            let is_utf8 = !has_escape && is_mostly_utf8(text);
            *self = fallback.filter(|_| !is_utf8).map_or(Self::PassThrough, Self::Transcode);
            // The parser validates the text for a model that is not lenient.
            let result = match vocabulary.detect_name_encoding() {
                _ if !vocabulary.schema.lenient || fallback.is_some() => Ok(()),
                NameEncoding::Legacy => vocabulary.reject_utf8_text(text),
                NameEncoding::Utf8 if !is_utf8 && !accepts_any_bytes => Err(diagnose_legacy_text()),
                _ => Ok(()),
            };
            result.map_err(|diagnostic| block.make_line_error(offset, diagnostic))?;
        }
        if let Self::Transcode(encoding) = *self {
            let text = encoding.decode_without_bom_handling(&block.text).0.into_owned();
            block.text = text.into_bytes().into();
            check_transcoded_text(&block.text, Some(encoding))
                .map_err(|(offset, diagnostic)| block.make_line_error(offset, diagnostic))?;
        }
        Ok(())
    }
}
