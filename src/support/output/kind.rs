//! The kinds of output file, and how an existing file of each kind is recognised.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::support::container::detect_container_kind;

/// The number of leading bytes that identify a file.
const PREFIX_BYTES: u64 = 1024;

/// The kind of an output file. A non-empty file is replaced only by a file of its own kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A model of chaincrf, Wapiti, CRFsuite or CRF++.
    Model,
    /// A compiled corpus.
    Corpus,
    /// A training checkpoint.
    Checkpoint,
    /// A training log in JSON Lines.
    Log,
    /// An HTML report.
    Report,
    /// Text of no other kind, such as tagged data.
    Text,
}

impl FileKind {
    /// Detects the kind of the file at `path`. Returns `None` for an unknown binary format.
    pub(super) fn detect(path: &Path) -> io::Result<Option<Self>> {
        let mut prefix = Vec::new();
        File::open(path)?.take(PREFIX_BYTES).read_to_end(&mut prefix)?;
        let prefix = prefix.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&prefix);
        let contains = |text: &str| memchr::memmem::find(prefix, text.as_bytes()).is_some();
        let is_foreign_model = prefix.starts_with(b"#mdl#")
            || prefix.starts_with(b"lCRF") && contains("FOMC")
            || prefix.starts_with(b"version:") && contains("\ncost-factor:")
            // A binary CRF++ model starts with its version and its type, each of 32 bits.
            || matches!(prefix, [100..200, 0, 0, 0, 0, 0, 0, 0, ..]);
        Ok(match detect_container_kind(prefix) {
            Some("corpus") => Some(Self::Corpus),
            Some("checkpoint") => Some(Self::Checkpoint),
            Some(_) => Some(Self::Model),
            None if is_foreign_model => Some(Self::Model),
            None if prefix.starts_with(b"{\"event\":") => Some(Self::Log),
            None if prefix.starts_with(b"<!DOCTYPE") && contains("<title>chaincrf ") => {
                Some(Self::Report)
            }
            None => (!prefix.contains(&0)).then_some(Self::Text),
        })
    }

    pub(super) fn get_name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Corpus => "compiled corpus",
            Self::Checkpoint => "checkpoint",
            Self::Log => "training log",
            Self::Report => "report",
            Self::Text => "text file",
        }
    }
}
