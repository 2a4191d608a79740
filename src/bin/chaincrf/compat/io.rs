//! Input and output functions that the compatibility commands share.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use chaincrf::corpus::{Format, Gold, ReadOptions, Separator};
use chaincrf::decode::{Printer, Request, Scorer, Sink, TaggedSequence, Tagger};
use chaincrf::{FileKind, OutputFile};

use crate::args::tagging::convert_stream_error;
use crate::error::{CliResult, print_to_stderr};

/// Returns read options that match the original tools, which infer the format from neither the file
/// name nor the first rows.
pub fn make_read_options(format: Format, gold: Gold) -> ReadOptions {
    let separator = Some(if format == Format::Items { Separator::Tab } else { Separator::Blank });
    ReadOptions { format: Some(format), separator, gold, lenient: true, ..ReadOptions::default() }
}

/// A text file that is replaced atomically, or standard output (`None`).
pub struct OutputDestination(Option<OutputFile>);

impl OutputDestination {
    /// Checks that `path` is writable and is not one of `inputs`.
    pub fn new<'a>(
        path: Option<&PathBuf>,
        inputs: impl IntoIterator<Item = &'a PathBuf>,
    ) -> CliResult<Self> {
        let path = path.map_or(Path::new(OutputFile::STDIO_PATH), PathBuf::as_path);
        let output = OutputFile::new(path, FileKind::Text, inputs)?;
        Ok(Self((!output.is_stdout()).then_some(output)))
    }

    /// Calls `write_contents`. A destination file is replaced only if that call succeeds.
    pub fn write<T>(
        &self,
        write_contents: impl FnOnce(&mut (dyn Write + Send)) -> CliResult<T>,
    ) -> CliResult<T> {
        let Some(output) = &self.0 else {
            let mut writer = BufWriter::with_capacity(1 << 16, io::stdout());
            let value = write_contents(&mut writer)?;
            writer.flush()?;
            return Ok(value);
        };
        let mut contents_result = None;
        let write_result =
            output.write(|writer| match contents_result.insert(write_contents(writer)) {
                Ok(_) => Ok(()),
                Err(_) => Err(io::ErrorKind::Other.into()),
            });
        let value = contents_result.transpose()?;
        write_result?;
        Ok(value.expect("a successful write has called `write_contents`"))
    }
}

/// Validates the output for a model, which is standard output if there is no `path`.
pub fn open_model_output<'a>(
    path: Option<&PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> CliResult<OutputFile> {
    let path = path.map_or(Path::new(OutputFile::STDIO_PATH), PathBuf::as_path);
    Ok(OutputFile::new(path, FileKind::Model, inputs)?)
}

/// Returns whether a model was saved at the path of `output`. Otherwise, prints `saved_path`.
pub fn report_saved_path(output: &OutputFile, saved_path: &Path) -> bool {
    let is_requested_path = saved_path == output.get_path();
    if !is_requested_path {
        print_to_stderr(format_args!("saved the last accepted point to {}", saved_path.display()));
    }
    is_requested_path
}

/// Tags the file `input`, and prints the results to `writer`. Returns the workers' clones of
/// `printer`.
pub fn tag_file<P: Printer>(
    tagger: &Tagger,
    input: &Path,
    options: &ReadOptions,
    request: &Request,
    printer: P,
    writer: &mut (dyn Write + Send),
) -> CliResult<Vec<P>> {
    tagger
        .stream(tagger.open_reader(input, options)?, request, printer, writer)
        .map_err(convert_stream_error)
}

/// Wraps `printer`, and also evaluates each best path if `scorer` is set.
#[derive(Clone)]
pub struct ScoringPrinter<P> {
    pub printer: P,
    pub scorer: Option<Scorer>,
}

impl<P: Printer> Printer for ScoringPrinter<P> {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        self.scorer.iter_mut().try_for_each(|scorer| scorer.print_sequence(tagged, writer))?;
        self.printer.print_sequence(tagged, writer)
    }
}

/// Writes each of `parts`.
#[inline]
pub fn write_parts<const N: usize>(writer: &mut Sink<'_>, parts: [&[u8]; N]) -> io::Result<()> {
    parts.into_iter().try_for_each(|part| writer.write_all(part))
}

/// Writes `prefix`, then `value` in the format of C's `%f`. Several times faster than `{:.6}`.
pub fn write_fixed_point(
    writer: &mut Sink<'_>,
    prefix: &[u8],
    value: impl Into<f64>,
) -> io::Result<()> {
    let value: f64 = value.into();
    writer.write_all(prefix)?;
    if !(-1e9..1e9).contains(&value) {
        return write!(writer, "{value:.6}");
    }
    let (mut digits, mut millionths) = ([b'.'; 17], (value.abs() * 1e6 + 0.5) as u64);
    let (point_index, mut index) = (digits.len() - 7, digits.len());
    while index >= point_index || millionths > 0 {
        index -= 1;
        if index != point_index {
            (digits[index], millionths) = (b'0' + (millionths % 10) as u8, millionths / 10);
        }
    }
    write_parts(writer, [if value < 0.0 { b"-" } else { b"" }, &digits[index..]])
}

/// For each label, writes a tab, the label, `separator` and the label's marginal at `token_index`.
pub fn write_all_marginals(
    writer: &mut Sink<'_>,
    tagged: &TaggedSequence<'_>,
    token_index: usize,
    separator: &[u8],
) -> io::Result<()> {
    (0..).zip(tagged.decoded.get_marginals(token_index)).try_for_each(|(label, &probability)| {
        write_parts(writer, [b"\t", tagged.get_label_name(label)])?;
        write_fixed_point(writer, separator, probability)
    })
}
