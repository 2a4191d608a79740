//! The error type of the library.

use std::fmt;
use std::path::{Path, PathBuf};

use super::message::{Message, message};
use super::parameter::Parameter;

/// A `Result` whose default error type is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error returned by the library. `Display` uses the parameter names of the Rust API; a front
/// end renders [`Self::to_message`] with its own.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    Io {
        /// The path of the file.
        path: PathBuf,
        /// The underlying I/O error.
        source: std::io::Error,
    },
    /// A file is invalid, and the error is not specific to one line.
    File {
        /// The path of the file.
        path: PathBuf,
        /// A description of the error.
        message: Message,
    },
    /// A line of a data file or a template is invalid or ambiguous.
    Line(Box<LineError>),
    /// An in-memory sequence, or one of its tokens, is invalid.
    Sequence {
        /// The 0-based index of the sequence.
        sequence_index: usize,
        /// The 0-based index of the token within the sequence.
        token_index: Option<usize>,
        /// A description of the error.
        message: Message,
    },
    /// A parameter is out of range, or conflicts with another parameter.
    Setting {
        /// The invalid parameter.
        parameter: Parameter,
        /// A description of the error.
        message: Message,
    },
    /// In-memory data is inconsistent or exceeds a limit.
    Data(Message),
    /// A host allocation failed, or would exceed the memory limit.
    OutOfMemory(Message),
    /// The training objective is not finite.
    Diverged(Message),
    /// The selected backend does not support the operation; the CPU backend does.
    Unsupported(Message),
    /// The GPU is unavailable, has insufficient resources, or was lost.
    Device(Message),
}

impl Error {
    /// Returns a function for `map_err` that attaches `path` to an I/O error.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    /// Creates an [`Error::File`] for `path`.
    pub fn file(path: &Path, message: impl Into<Message>) -> Self {
        Self::File { path: path.to_owned(), message: message.into() }
    }

    /// Creates an [`Error::Sequence`].
    pub fn sequence(
        sequence_index: usize,
        token_index: Option<usize>,
        message: impl Into<Message>,
    ) -> Self {
        Self::Sequence { sequence_index, token_index, message: message.into() }
    }

    /// Creates an [`Error::Setting`] for `parameter`.
    pub fn setting(parameter: Parameter, message: impl Into<Message>) -> Self {
        Self::Setting { parameter, message: message.into() }
    }

    /// Creates an [`Error::Data`].
    pub fn data(message: impl Into<Message>) -> Self {
        Self::Data(message.into())
    }

    /// Returns the complete text of the error, including its location.
    pub fn to_message(&self) -> Message {
        match self {
            Self::Io { path, source } => format!("{}: {source}", path.display()).into(),
            Self::File { path, message } => {
                message![format!("{}: ", path.display()), message.clone()]
            }
            Self::Line(error) => error.to_message(),
            Self::Sequence { sequence_index, token_index, message } => {
                let token = token_index.map(|index| format!(", token {index}")).unwrap_or_default();
                message![format!("sequence {sequence_index}{token}: "), message.clone()]
            }
            Self::Setting { parameter, message } => message![*parameter, ": ", message.clone()],
            Self::Data(message)
            | Self::OutOfMemory(message)
            | Self::Diverged(message)
            | Self::Unsupported(message) => message.clone(),
            Self::Device(message) => message!["GPU: ", message.clone()],
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_message().fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Io { source, .. } = self { Some(source) } else { None }
    }
}

impl From<Error> for Message {
    fn from(error: Error) -> Self {
        error.to_message()
    }
}

/// The location and description of an invalid line of text, with a suggested fix.
#[derive(Debug)]
pub struct LineError {
    /// The path of the file.
    pub path: PathBuf,
    /// The 1-based line number.
    pub line: u64,
    /// Whether the line belongs to a template, rather than to data.
    pub is_template: bool,
    /// A description of the error.
    pub message: Message,
    /// The start of the line, with control characters and invalid UTF-8 escaped.
    pub text: String,
    /// A suggested fix.
    pub help: Message,
}

impl LineError {
    fn to_message(&self) -> Message {
        let Self { path, line, message, text, help, .. } = self;
        message![
            format!("{}:{line}: ", path.display()),
            message.clone(),
            format!("\n  {line} | {text}\n  help: "),
            help.clone()
        ]
    }
}

impl fmt::Display for LineError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_message().fmt(f)
    }
}

/// An error message and a suggested fix, without a location. The caller that knows the location
/// converts it to an [`Error`].
#[derive(Debug)]
pub(crate) struct Diagnostic {
    pub message: Message,
    pub help: Message,
    /// Whether the input is valid, but too large for the available memory.
    pub is_out_of_memory: bool,
}

impl Diagnostic {
    pub fn new(message: impl Into<Message>, help: impl Into<Message>) -> Self {
        Self { message: message.into(), help: help.into(), is_out_of_memory: false }
    }

    pub fn into_line_error(self, path: &Path, line: u64, text: &[u8]) -> Error {
        let Self { message, help, is_out_of_memory } = self;
        let (path, text) = (path.to_owned(), escape_for_display(text.trim_ascii_end()));
        let error = LineError { path, line, is_template: false, message, text, help };
        if is_out_of_memory {
            Error::OutOfMemory(error.to_message())
        } else {
            Error::Line(Box::new(error))
        }
    }

    pub fn into_template_error(self, path: &Path, line: u64, text: &[u8]) -> Error {
        let mut error = self.into_line_error(path, line, text);
        if let Error::Line(line_error) = &mut error {
            line_error.is_template = true;
        }
        error
    }

    pub fn into_token_error(self, sequence_index: usize, token_index: usize) -> Error {
        let error = Error::sequence(sequence_index, Some(token_index), self.message);
        if self.is_out_of_memory { Error::OutOfMemory(error.into()) } else { error }
    }
}

/// Returns the first 120 characters of `bytes`, with control characters (except tab) and invalid
/// UTF-8 escaped.
pub(crate) fn escape_for_display(bytes: &[u8]) -> String {
    const MAX_CHARS: usize = 120;
    let mut text = String::new();
    for chunk in bytes[..bytes.len().min(8 * MAX_CHARS)].utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() && character != '\t' {
                text.extend(character.escape_debug())
            } else {
                text.push(character)
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if let Some((end, _)) = text.char_indices().nth(MAX_CHARS) {
        text.replace_range(end.., "…");
    }
    text
}

/// Formats `count` with the singular or plural of `noun`: "1 column", "2 columns".
pub(crate) fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
