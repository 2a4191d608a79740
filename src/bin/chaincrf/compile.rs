//! `chaincrf compile`, and the flags that it shares with `train`.

use std::path::{Path, PathBuf};

use chaincrf::corpus::{Corpus, ReadOptions};
use chaincrf::{FileKind, MemoryLimit, OutputFile};

use crate::args::compute::{make_thread_count_parser, start_thread_pool};
use crate::args::optimiser::parse_byte_size;
use crate::args::reader::ReaderArgs;
use crate::args::template::TemplateArgs;
use crate::error::{CliError, CliResult, print_to_stderr};
use crate::train::progress::format_count;

/// The approximate memory that reading a corpus needs at the minimum block size.
pub const MIN_MEMORY_BYTES: u64 = 16 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Labelled text, plain or compressed; `-` or no file reads standard input
    #[arg(value_name = "DATA", default_value = "-", hide_default_value = true)]
    data: Vec<PathBuf>,
    /// The output path of the corpus. Temporary files are created in its directory
    #[arg(short, long, value_name = "CORPUS")]
    output: PathBuf,
    /// The memory limit, such as 512M or 8G [default: the machine's or the container's]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    memory: Option<u64>,
    /// The number of CPU threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = make_thread_count_parser())]
    threads: Option<u16>,
    /// Suppress the summary
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    expansion_args: ExpansionArgs,
}

/// The flags that control how input text is expanded into a corpus.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Data")]
pub struct ExpansionArgs {
    #[command(flatten)]
    pub template_args: TemplateArgs,
    /// Drop attributes that occur fewer than N times [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    min_count: Option<u32>,
    /// Interpret the label `?` as any label, and `A|B` as either A or B
    #[arg(long)]
    partial_labels: bool,
    #[command(flatten)]
    reader_args: ReaderArgs,
}

impl ExpansionArgs {
    /// Returns `(role, path)` for each file in `data` and for the template and the lexicons.
    pub fn list_input_files<'a>(&'a self, data: &'a [PathBuf]) -> Vec<(&'static str, &'a Path)> {
        let template_files =
            self.template_args.iter_files().map(|(role, path)| (role, path.as_path()));
        data.iter().map(|path| ("data", path.as_path())).chain(template_files).collect()
    }

    pub fn to_read_options(&self) -> CliResult<ReadOptions> {
        self.template_args.load_into(ReadOptions {
            min_count: self.min_count.map_or(0, |count| count as usize),
            partial_labels: self.partial_labels,
            ..self.reader_args.to_read_options()
        })
    }
}

/// Returns a limit of `limit_bytes` whose spill directory is the parent of `output_path`, because
/// the system's temporary directory is often backed by memory.
pub fn make_memory_limit(limit_bytes: Option<u64>, output_path: Option<&Path>) -> MemoryLimit {
    let mut memory_limit = MemoryLimit::default();
    memory_limit.bytes = limit_bytes.unwrap_or(memory_limit.bytes);
    if let Some(output_path) = output_path
        && let Ok(output_path) =
            output_path.canonicalize().or_else(|_| std::path::absolute(output_path))
        && (output_path.is_file() || !output_path.exists())
        && let Some(directory) = output_path.parent()
    {
        memory_limit.spill_directory = directory.into();
    }
    memory_limit
}

pub fn run_command(args: &Args) -> CliResult {
    if args.memory.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
        let message = format!("the limit must be {}M or more", MIN_MEMORY_BYTES >> 20);
        return Err(CliError::from_invalid_flag("memory", message));
    }
    start_thread_pool(args.threads.map(usize::from))?;
    let output = OutputFile::new(
        &args.output,
        FileKind::Corpus,
        args.data.iter().chain(args.expansion_args.template_args.iter_paths()),
    )?;
    let (options, memory_limit) = (
        args.expansion_args.to_read_options()?,
        make_memory_limit(args.memory, Some(&args.output)),
    );
    let Corpus { sequences, vocabulary } =
        Corpus::compile(&args.data, &options, &memory_limit, &output)?;
    if !args.quiet {
        let attribute_count = vocabulary.nodes.len() + vocabulary.edges.len();
        let [sequences, tokens, labels, attributes] = [
            format_count(sequences.len(), "sequence"),
            format_count(sequences.get_token_count(), "token"),
            format_count(vocabulary.labels.len(), "label"),
            format_count(attribute_count, "attribute"),
        ];
        print_to_stderr(format_args!(
            "saved {sequences}, {tokens}, {labels} and {attributes} to {}",
            args.output.display()
        ));
    }
    Ok(())
}
