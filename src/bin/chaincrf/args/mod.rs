//! Groups of flags that several subcommands share.

pub mod compute;
pub mod flag_names;
pub mod optimiser;
pub mod reader;
pub mod tagging;
pub mod template;

use std::path::Path;

use chaincrf::OutputFile;

use crate::error::{CliError, CliResult};

/// Checks that standard output is none of `inputs` and none of `outputs`, which are `(flag, path)`
/// pairs, so that scores can be printed to it.
pub fn reserve_standard_output<'a>(
    inputs: impl IntoIterator<Item: AsRef<Path>>,
    outputs: impl IntoIterator<Item = (&'static str, &'a Path)>,
) -> CliResult {
    let standard_output = OutputFile::from_stdout(inputs)?;
    let is_standard_output =
        |path| path != Path::new("/dev/null") && standard_output.is_same_file(path);
    match outputs.into_iter().find(|(_, path)| is_standard_output(*path)) {
        Some((flag, _)) => Err(CliError::from_invalid_flag(
            flag,
            "standard output is reserved for the score table; give a file path",
        )),
        None => Ok(()),
    }
}
