//! `crfsuite tag` and `dump`.

mod learn;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use chaincrf::corpus::{Format, Gold};
use chaincrf::decode::{Printer, Request, Scorer, Sink, TaggedSequence, Tagger};
use chaincrf::interop::crfsuite::{ModelFile, Performance};
use chaincrf::interop::{ModelFormat, read_model_as};
use chaincrf::model::Model;

use super::io::{
    OutputDestination, ScoringPrinter, make_read_options, tag_file, write_all_marginals,
    write_fixed_point, write_parts,
};
use super::start_tool_thread_pool;
use crate::error::CliResult;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Train a model
    Learn(learn::Args),
    /// Label items
    Tag(TagArgs),
    /// Print a model as text
    Dump {
        /// The model file
        model: PathBuf,
    },
}

#[derive(Debug, clap::Args)]
pub struct TagArgs {
    /// The model file
    #[arg(short, long, value_name = "MODEL")]
    model: PathBuf,
    /// Evaluate the predictions against the input's labels
    #[arg(short, long)]
    test: bool,
    /// Print the reference label before each predicted label
    #[arg(short, long)]
    reference: bool,
    /// Print each path's score and probability
    #[arg(short, long)]
    probability: bool,
    /// Print the marginal probability of each predicted label
    #[arg(short = 'i', long)]
    marginal: bool,
    /// Print the marginal probability of every label
    #[arg(short = 'l', long)]
    marginal_all: bool,
    /// Suppress the predicted labels
    #[arg(short, long)]
    quiet: bool,
    /// The input file, in the items format [default: standard input]
    #[arg(default_value = "-", hide_default_value = true)]
    data: PathBuf,
}

pub fn run_command(command: &Command) -> CliResult {
    match command {
        Command::Learn(args) => learn::run_command(args),
        Command::Tag(args) => OutputDestination::new(None, [&args.data, &args.model])?
            .write(|writer| tag_items(args, writer)),
        Command::Dump { model } => {
            let output = OutputDestination::new(None, [model])?;
            let bytes = read_model_as(model, ModelFormat::Crfsuite)?;
            output.write(|writer| Ok(ModelFile::parse(model, &bytes)?.write_dump(writer)?))
        }
    }
}

fn tag_items(args: &TagArgs, writer: &mut (dyn Write + Send)) -> CliResult {
    start_tool_thread_pool(0)?;
    let model = Model::open(&args.model)?;
    let (tagger, start_time) = (Tagger::new(&model)?, Instant::now());
    let request = Request {
        probabilities: args.probability && !args.quiet,
        marginals: (args.marginal || args.marginal_all) && !args.quiet,
        ..Request::default()
    };
    let printer = ScoringPrinter { printer: args, scorer: args.test.then(|| Scorer::new(&model)) };
    let printers = tag_file(
        &tagger,
        &args.data,
        &make_read_options(Format::Items, Gold::Required),
        &request,
        printer,
        writer,
    )?;
    if args.test {
        let report = Scorer::build_report(printers.iter().flat_map(|printer| &printer.scorer));
        let seconds = start_time.elapsed().as_secs_f64();
        let table = Performance::from_report(&report, &model.get_vocabulary().labels)
            .format_lines()
            .concat();
        let sequences_per_second = report.sequence_count as f64 / seconds;
        writeln!(
            writer,
            "{table}Elapsed time: {seconds:.6} [sec] ({sequences_per_second:.1} [instance/sec])"
        )?;
    }
    Ok(())
}

impl Printer for &TagArgs {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        let (decoded, path) = (tagged.decoded, tagged.decoded.get_best_path());
        if self.quiet {
            return Ok(());
        }
        if self.probability {
            write_fixed_point(writer, b"@score\t", path.score)?;
            write_fixed_point(writer, b"\t", decoded.get_log_z().unwrap_or_default())?;
            write_fixed_point(writer, b"\n@probability\t", path.probability.unwrap_or_default())?;
            writer.write_all(b"\n")?;
        }
        for (token_index, &label) in path.labels.iter().enumerate() {
            if self.reference {
                write_parts(
                    writer,
                    [tagged.get_gold_label(token_index).unwrap_or_default(), b"\t"],
                )?;
            }
            writer.write_all(tagged.get_label_name(label))?;
            if self.marginal {
                write_fixed_point(
                    writer,
                    b":",
                    decoded.get_marginals(token_index)[label as usize],
                )?;
            }
            if self.marginal_all {
                write_all_marginals(writer, tagged, token_index, b":")?;
            }
            writer.write_all(b"\n")?;
        }
        writer.write_all(b"\n")
    }
}
