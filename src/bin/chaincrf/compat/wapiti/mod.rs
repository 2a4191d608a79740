//! `wapiti label`, `dump` and `update`.

pub mod train;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use chaincrf::Error;
use chaincrf::corpus::{Format, Gold, ReadOptions};
use chaincrf::decode::{Forcing, Printer, Request, Scorer, Sink, TaggedSequence, Tagger};
use chaincrf::eval::Scores;
use chaincrf::interop::wapiti::ModelFile;
use chaincrf::interop::{ModelFormat, read_model_as};
use chaincrf::model::{Model, ModelKind};

use super::io::{
    OutputDestination, ScoringPrinter, make_read_options, open_model_output, tag_file,
    write_fixed_point, write_parts,
};
use crate::error::{CliResult, print_to_stderr};
use crate::forced_labels::warn_about_unknown_labels;

#[derive(Debug, clap::Subcommand)]
pub enum Mode {
    /// Train a model
    #[command(alias = "t")]
    Train(Box<train::Args>),
    /// Label data
    #[command(alias = "l")]
    Label(LabelArgs),
    /// Print a model's weights
    #[command(alias = "d")]
    Dump(DumpArgs),
    /// Update a model's weights from a patch file
    #[command(alias = "u")]
    Update(UpdateArgs),
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct FileArgs {
    /// The input file [default: standard input]
    #[arg(default_value = "-", hide_default_value = true)]
    pub input: PathBuf,
    /// The output file [default: standard output]
    pub output: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct LabelArgs {
    /// The model file
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
    /// Print the labels without the input's lines
    #[arg(short, long)]
    label: bool,
    /// Evaluate the predictions against the labels in the last column
    #[arg(short, long)]
    check: bool,
    /// Print the scores of paths and of tokens
    #[arg(short, long)]
    score: bool,
    /// Use posterior decoding
    #[arg(short, long)]
    post: bool,
    /// Print the best N paths
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    nbest: usize,
    /// Treat each line as a separate sequence
    #[arg(long)]
    me: bool,
    /// Constrain decoding to the labels in the last column; a label that is not in the model leaves
    /// its token unconstrained
    #[arg(long, conflicts_with = "check")]
    force: bool,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(Debug, clap::Args)]
pub struct DumpArgs {
    /// The number of decimal places
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    prec: u16,
    /// Print zero weights too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(Debug, clap::Args)]
pub struct UpdateArgs {
    /// The model to update
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
    /// Drop the attributes whose weights are all zero
    #[arg(short, long)]
    compact: bool,
    #[command(flatten)]
    files: FileArgs,
}

impl Mode {
    /// Returns the requested number of threads; 0 means one per core.
    pub fn get_thread_count(&self) -> u16 {
        if let Self::Train(args) = self { args.nthread } else { 0 }
    }
}

/// Runs `mode` on the current rayon pool.
pub fn run_command(mode: &Mode) -> CliResult {
    match mode {
        Mode::Train(args) => train::run_command(args),
        Mode::Label(args) => label_file(args),
        Mode::Dump(DumpArgs { prec, all, files: FileArgs { input, output } }) => {
            let (output, bytes) = (
                OutputDestination::new(output.as_ref(), [input])?,
                read_model_as(input, ModelFormat::Wapiti)?,
            );
            let contents = ModelFile::parse(input, &bytes)?;
            output.write(|writer| Ok(contents.write_dump(*prec, *all, writer)?))
        }
        Mode::Update(UpdateArgs { model, compact, files: FileArgs { input, output } }) => {
            let (output, bytes) = (
                open_model_output(output.as_ref(), [input])?,
                read_model_as(model, ModelFormat::Wapiti)?,
            );
            let mut contents = ModelFile::parse(model, &bytes)?;
            match input == "-" {
                true => contents.apply_patch("<stdin>".as_ref(), io::stdin())?,
                false => {
                    contents.apply_patch(input, File::open(input).map_err(Error::io(input))?)?
                }
            }
            if *compact {
                contents.remove_zero_attributes();
            }
            Ok(output.write(|writer| contents.write(writer))?)
        }
    }
}

fn label_file(args: &LabelArgs) -> CliResult {
    let FileArgs { input, output } = &args.files;
    let output = OutputDestination::new(output.as_ref(), [input, &args.model])?;
    print_to_stderr("* Load model");
    let model = match args.me {
        false => Model::open(&args.model)?,
        true => {
            let bytes = read_model_as(&args.model, ModelFormat::Wapiti)?;
            let mut contents = ModelFile::parse(&args.model, &bytes)?;
            contents.set_isolated();
            contents.to_model(&args.model)?
        }
    };
    let (tagger, is_memm) =
        (Tagger::new(&model)?, model.get_layout().get_kind() == ModelKind::Memm);
    let gold = if args.check || args.force { Gold::Required } else { Gold::Ignored };
    let options: ReadOptions = make_read_options(Format::Columns, gold);
    let request = Request {
        paths: args.nbest.max(1),
        posterior: args.post && !is_memm,
        forcing: if args.force { Forcing::PathsOnly } else { Forcing::Free },
        scores: args.score,
        ..Request::default()
    };
    print_to_stderr("* Label sequences");
    let printer = ScoringPrinter {
        printer: WapitiPrinter { args, has_log_probabilities: args.post || is_memm },
        scorer: args.check.then(|| Scorer::new(&model)),
    };
    let printers =
        output.write(|writer| tag_file(&tagger, input, &options, &request, printer, writer))?;
    if args.check {
        let report = Scorer::build_report(printers.iter().flat_map(|printer| &printer.scorer));
        let to_error_percent =
            |accuracy: f64| if report.token_count == 0 { 0.0 } else { 100.0 * (1.0 - accuracy) };
        print_to_stderr(format_args!("    Nb sequences  : {}", report.sequence_count));
        print_to_stderr(format_args!(
            "    Token error   : {:5.2}%",
            to_error_percent(report.token_accuracy)
        ));
        print_to_stderr(format_args!(
            "    Sequence error: {:5.2}%",
            to_error_percent(report.sequence_accuracy)
        ));
        print_to_stderr("* Per label statistics");
        for (name, scores) in report.get_scores_by_label(&model.get_vocabulary().labels) {
            let Scores { precision, recall, f1, support, predicted_count, matched_count } = scores;
            // Wapiti computes 0 / 0 here, which C's `printf` prints as `-nan`.
            let [precision, recall, f1] =
                [(precision, predicted_count), (recall, support), (f1, matched_count)].map(
                    |(score, count)| {
                        if count == 0 { "-nan".into() } else { format!("{score:.2}") }
                    },
                );
            print_to_stderr(format_args!("    {name:6}  Pr={precision}  Rc={recall}  F1={f1}"));
        }
    }
    print_to_stderr("* Done");
    Ok(())
}

#[derive(Clone, Copy)]
struct WapitiPrinter<'a> {
    args: &'a LabelArgs,
    /// Whether the scores are log probabilities, which Wapiti prints as probabilities.
    has_log_probabilities: bool,
}

impl Printer for WapitiPrinter<'_> {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        writer: &mut Sink<'_>,
    ) -> io::Result<()> {
        if self.args.force {
            warn_about_unknown_labels(tagged, false);
        }
        let convert_score =
            |score: f64| if self.has_log_probabilities { score.exp() } else { score };
        for (rank, path) in tagged.decoded.paths().enumerate() {
            if self.args.score {
                write!(writer, "# {rank}")?;
                write_fixed_point(writer, b" ", convert_score(path.score))?;
                writer.write_all(b"\n")?;
            }
            for (token_index, &label) in path.labels.iter().enumerate() {
                if !self.args.label {
                    write_parts(writer, [tagged.get_line(token_index), b"\t"])?;
                }
                writer.write_all(tagged.get_label_name(label))?;
                if let Some(&score) = path.token_scores.get(token_index) {
                    write_parts(writer, [b"\t", tagged.get_label_name(label)])?;
                    write_fixed_point(writer, b"/", convert_score(score.into()))?;
                }
                writer.write_all(b"\n")?;
            }
            writer.write_all(b"\n")?;
        }
        Ok(())
    }
}
