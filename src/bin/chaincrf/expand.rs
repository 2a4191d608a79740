//! `chaincrf expand`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use chaincrf::corpus::{Corpus, CorpusChunk};
use chaincrf::{Error, OutputFile};

use crate::args::reader::ReaderArgs;
use crate::args::template::TemplateArgs;
use crate::error::{CliResult, print_to_stderr};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Labelled data; `-` or no file reads standard input
    #[arg(value_name = "DATA", default_value = "-", hide_default_value = true)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    template_args: TemplateArgs,
    #[command(flatten)]
    reader_args: ReaderArgs,
}

pub fn run_command(args: &Args) -> CliResult {
    OutputFile::from_stdout(args.data.iter().chain(args.template_args.iter_paths()))?;
    let options = args.template_args.load_into(args.reader_args.to_read_options())?;
    let (mut writer, mut has_warned) =
        (BufWriter::with_capacity(1 << 16, io::stdout().lock()), false);
    Corpus::scan(&args.data, &options, |part| {
        if part.has_edges && !std::mem::replace(&mut has_warned, true) {
            print_to_stderr(
                "note: edge attributes are omitted, because the items format cannot represent them",
            );
        }
        (0..part.sequences.len())
            .try_for_each(|sequence_index| write_sequence(&mut writer, &part, sequence_index))?;
        Ok(writer.flush()?)
    })
}

fn write_sequence(
    writer: &mut impl Write,
    part: &CorpusChunk<'_>,
    sequence_index: usize,
) -> CliResult {
    let sequences = part.sequences;
    if sequences.get_weight(sequence_index) != 1.0 {
        writeln!(writer, "@weight:{}", sequences.get_weight(sequence_index))?;
    }
    for token in sequences.get_token_range(sequence_index) {
        match sequences.get_candidate_labels(token) {
            [] => writer.write_all(b"?")?,
            [first, others @ ..] => {
                write_escaped(writer, (part.get_label_name)(*first))?;
                for &label in others {
                    writer.write_all(b"|")?;
                    write_escaped(writer, (part.get_label_name)(label))?;
                }
            }
        }
        for (id, value) in sequences.nodes.iter_row(token) {
            writer.write_all(b"\t")?;
            write_escaped(writer, (part.get_node_name)(id as u32))?;
            if value != 1.0 {
                write!(writer, ":{value}")?;
            }
        }
        writer.write_all(b"\n")?;
    }
    Ok(writer.write_all(b"\n")?)
}

/// Writes `name` with a backslash before each colon and backslash.
fn write_escaped(writer: &mut impl Write, name: &[u8]) -> CliResult {
    let mut written_length = 0;
    for index in memchr::memchr3_iter(b':', b'\\', b'\t', name) {
        if name[index] == b'\t' {
            let name = String::from_utf8_lossy(name);
            let message = format!("{name:?} contains a tab, the separator of the items format");
            return Err(Error::data(message).into());
        }
        writer.write_all(&name[std::mem::replace(&mut written_length, index)..index])?;
        writer.write_all(b"\\")?;
    }
    Ok(writer.write_all(&name[written_length..])?)
}
