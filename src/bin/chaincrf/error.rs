//! The error type of the command, with its messages and exit codes.

use std::io::{self, Write};
use std::process::ExitCode;

use chaincrf::{Error, ParameterFormatter};

use crate::args::flag_names::format_flag;

/// The result type of a subcommand.
pub type CliResult<T = ()> = Result<T, CliError>;

/// The exit code of an MPI rank that stopped because another rank received a signal.
const INTERRUPTED_EXIT_CODE: u8 = 130;

/// An error that terminates a subcommand.
#[derive(Debug)]
pub enum CliError {
    Library(Error),
    /// A flag is invalid. `flag` has no leading dashes.
    Usage {
        flag: &'static str,
        message: String,
    },
    /// A write to standard output failed. `?` converts any `io::Error` to this variant, so wrap
    /// errors on named files with [`Error::io`].
    Output(io::Error),
    /// The user interrupted the command, which has already reported what it saved.
    Interrupted,
}

impl From<Error> for CliError {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<io::Error> for CliError {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

impl CliError {
    /// Creates a usage error for `--flag`.
    pub fn from_invalid_flag(flag: &'static str, message: impl Into<String>) -> Self {
        Self::Usage { flag, message: message.into() }
    }

    /// Returns whether the error is in the arguments, which gives exit code 2.
    pub fn is_usage_error(&self) -> bool {
        matches!(self, Self::Usage { .. } | Self::Library(Error::Setting { .. }))
    }

    /// Prints the error message, if any, and returns the exit code.
    pub fn report_error(self) -> ExitCode {
        self.report_error_with(format_flag)
    }

    /// Like [`Self::report_error`], but `format_parameter` names the library's parameters.
    pub fn report_error_with(self, format_parameter: ParameterFormatter) -> ExitCode {
        let exit_code = if self.is_usage_error() { 2 } else { 1 };
        let message = match self {
            Self::Interrupted => return INTERRUPTED_EXIT_CODE.into(),
            // The downstream process, such as `head`, closed the pipe, which is not an error.
            Self::Output(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return ExitCode::SUCCESS;
            }
            Self::Output(error) => format!("cannot write the output: {error}"),
            Self::Usage { flag, message } => format!("--{flag}: {message}"),
            Self::Library(error) => error.to_message().render(format_parameter),
        };
        print_to_stderr(format_args!("error: {message}"));
        exit_code.into()
    }
}

/// Returns the first error of `results`, and prints the others. It is for independent outputs, all
/// of which are attempted.
pub fn combine_results(results: impl IntoIterator<Item = CliResult>) -> CliResult {
    let is_closed_pipe = |error: &CliError| matches!(error, CliError::Output(error) if error.kind() == io::ErrorKind::BrokenPipe);
    let mut errors = results.into_iter().filter_map(Result::err).filter(|it| !is_closed_pipe(it));
    let first_error = errors.next();
    errors.for_each(|error| _ = error.report_error());
    first_error.map_or(Ok(()), Err)
}

/// Prints `message` and a newline to standard error. Unlike `eprintln!`, it does not panic if the
/// stream is closed. Messages contain file names, so control characters other than newline and tab
/// are escaped.
pub fn print_to_stderr(message: impl std::fmt::Display) {
    let mut escaped = String::new();
    for character in message.to_string().chars() {
        let needs_escape = character.is_control() && !matches!(character, '\n' | '\t');
        if needs_escape {
            escaped.extend(character.escape_debug())
        } else {
            escaped.push(character)
        }
    }
    let _ = writeln!(io::stderr(), "{escaped}");
}
