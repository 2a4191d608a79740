//! The file of `--log-json`.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use chaincrf::{Error, OutputFile};
use serde::Serialize;

/// A log that is opened by its first record, so that a run that fails to start leaves an existing
/// log unchanged. An error ends the log, but not training.
pub struct JsonLog {
    output: OutputFile,
    /// Whether the run resumes from a checkpoint, and so appends to the log.
    is_resumed: bool,
    writer: Option<Result<Box<dyn Write + Send>, Error>>,
    /// The last iteration that the log had when it was opened. A killed run has logged iterations
    /// after its checkpoint, which the resumed run repeats.
    last_iteration: usize,
}

/// Removes an incomplete last line from the log at `path`, and returns its last iteration.
fn prepare_to_append(path: &Path) -> io::Result<usize> {
    let text = std::fs::read(path)?;
    let complete_length = memchr::memrchr(b'\n', &text).map_or(0, |offset| offset + 1);
    File::options().write(true).open(path)?.set_len(complete_length as u64)?;
    let parse_iteration =
        |line| serde_json::from_slice::<serde_json::Value>(line).ok()?["iteration"].as_u64();
    let mut lines = text[..complete_length].rsplit(|&byte| byte == b'\n');
    Ok(lines.find_map(parse_iteration).unwrap_or(0) as usize)
}

impl JsonLog {
    pub fn new(output: OutputFile, is_resumed: bool) -> Self {
        Self { output, is_resumed, writer: None, last_iteration: 0 }
    }

    /// Appends `record`, unless it describes an `iteration` that the log already has.
    pub fn write_record(&mut self, record: &impl Serialize, iteration: Option<usize>) {
        let Self { output, is_resumed, writer, last_iteration } = self;
        let path = output.get_display_path();
        let state = writer.get_or_insert_with(|| {
            if *is_resumed && output.has_contents() {
                *last_iteration = prepare_to_append(path).map_err(Error::io(path))?;
            }
            output.open_stream(*is_resumed)
        });
        if let Ok(writer) = state
            && iteration.is_none_or(|iteration| iteration > *last_iteration)
        {
            let line = serde_json::to_string(record).map_err(io::Error::from);
            if let Err(error) = line.and_then(|line| writer.write_all((line + "\n").as_bytes())) {
                *state = Err(Error::io(path)(error));
            }
        }
    }

    /// Closes the log, and returns the error that ended it early, if any.
    pub fn close(self) -> Result<(), Error> {
        match self.writer {
            // The downstream process, such as `head`, may close the pipe, which is not an error.
            Some(Err(Error::Io { source, .. })) if source.kind() == io::ErrorKind::BrokenPipe => {
                Ok(())
            }
            Some(Err(error)) => Err(error),
            _ => Ok(()),
        }
    }
}
