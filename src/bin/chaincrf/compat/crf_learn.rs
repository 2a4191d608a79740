//! `crf_learn`

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use chaincrf::compat::crfpp::{CrfppRule, compute_relative_change};
use chaincrf::compat::make_trainer;
use chaincrf::corpus::{Corpus, Dialect, Dictionary, Format, Gold, ReadOptions, Template};
use chaincrf::eval::Report;
use chaincrf::interop::crfpp::ModelFile;
use chaincrf::model::{Model, ModelKind};
use chaincrf::train::{Algorithm, Options, Progress, Reason, StartInfo};
use chaincrf::{FileKind, OutputFile, Parameter};

use super::io::{make_read_options, report_saved_path};
use super::monitor::{TrainingLog, train_with_log};
use super::start_tool_thread_pool;
use crate::error::{CliError, CliResult, combine_results};

/// The parameters for which CRF++ has a different flag.
pub const TOOL_FLAGS: &[(Parameter, &str)] = &[
    (Parameter::L1, "cost"),
    (Parameter::L2, "cost"),
    (Parameter::MaxIterations, "maxiter"),
    (Parameter::MinCount, "freq"),
    (Parameter::Shrinking, "shrinking-size"),
];

#[derive(Debug, clap::Args)]
#[command(disable_version_flag = true)]
pub struct Args {
    /// Drop the attributes that occur fewer than N times
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    freq: usize,
    /// The maximum number of iterations
    #[arg(short, long, value_name = "N", default_value_t = 100_000)]
    maxiter: usize,
    /// The inverse of the regularisation coefficient
    #[arg(short, long, value_name = "X", default_value_t = 1.0)]
    cost: f64,
    /// Stop when the relative change of the objective is below X in three consecutive iterations
    #[arg(short, long, value_name = "X", default_value_t = 0.0001)]
    eta: f64,
    /// The training algorithm
    #[arg(short, long, value_name = "NAME", default_value = "CRF", ignore_case = true, value_parser = ["CRF", "CRF-L2", "CRF-L1", "MIRA"])]
    algorithm: String,
    /// The number of threads; 0 for all cores
    #[arg(short = 'p', long, value_name = "N", default_value_t = 0)]
    thread: u16,
    /// MIRA: skip a sequence after N consecutive correct predictions
    #[arg(short = 'H', long, value_name = "N", default_value_t = 20)]
    shrinking_size: usize,
    /// Also write the model as text, to MODEL.txt
    #[arg(short, long)]
    textmodel: bool,
    /// Convert a text model to a binary model; FILES is then TEXTMODEL MODEL
    #[arg(short = 'C', long)]
    convert: bool,
    /// Print version
    #[arg(short, long, action = clap::ArgAction::Version)]
    version: (),
    /// TEMPLATE TRAIN MODEL
    #[arg(required = true, value_name = "FILES")]
    files: Vec<PathBuf>,
}

impl Args {
    fn to_options(&self) -> CliResult<Options> {
        if !(self.cost > 0.0 && self.cost.is_finite()) {
            return Err(CliError::from_invalid_flag(
                "cost",
                format!("found {}; expected a finite number greater than 0", self.cost),
            ));
        }
        let base_options = Options { max_iterations: Some(self.maxiter), ..Options::default() };
        let options = match &*self.algorithm.to_uppercase() {
            "MIRA" => Options {
                algorithm: Algorithm::Mira,
                cost: Some(self.cost),
                shrinking: Some(self.shrinking_size),
                ..base_options
            },
            "CRF-L1" => {
                Options { l1: Some(self.cost.recip()), tolerance: Some(0.0), ..base_options }
            }
            _ => Options { l2: Some(self.cost.recip()), tolerance: Some(0.0), ..base_options },
        };
        options.validate()?;
        Ok(options)
    }
}

/// Prints `line`, ignoring write errors so that a closed standard output does not abort training.
fn print_log_line(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// CRF++'s progress output.
struct CrfppLog<'a> {
    args: &'a Args,
    /// The objective of the previous iteration.
    previous_objective: Option<f64>,
}

impl TrainingLog for CrfppLog<'_> {
    const CONVERGENCE_FLAGS: &'static str = "-e 0.00001";

    fn print_start(&mut self, start: &StartInfo) {
        let StartInfo { sequence_count, weight_count, .. } = start;
        let (Args { freq, eta, cost, shrinking_size, .. }, thread_count) =
            (self.args, rayon::current_num_threads());
        print_log_line(format_args!(
            "Number of sentences: {sequence_count}\nNumber of features:  {weight_count}\n\
             Number of thread(s): {thread_count}\nFreq:                {freq}\n\
             eta:                 {eta:.5}\nC:                   {cost:.5}\n\
             shrinking size:      {shrinking_size}"
        ));
    }

    fn print_iteration(&mut self, progress: &Progress<'_>, report: &Report) {
        let (token_error_rate, sequence_error_rate) =
            (1.0 - report.token_accuracy, 1.0 - report.sequence_accuracy);
        let (iteration_index, nonzero_count, objective) =
            (progress.iteration - 1, progress.metrics.nonzero_count, progress.metrics.objective);
        let relative_change =
            compute_relative_change(self.previous_objective.replace(objective), objective);
        print_log_line(format_args!(
            "iter={iteration_index} terr={token_error_rate:.5} serr={sequence_error_rate:.5} \
             act={nonzero_count} obj={objective:.5} diff={relative_change:.5}"
        ));
    }
}

/// Renumbers the labels in bytewise order, which is the order that `crf_test -v2` prints.
fn sort_labels(corpus: &mut Corpus) {
    let unsorted_labels = corpus.vocabulary.labels.clone();
    let mut names = Vec::from_iter(unsorted_labels.iter());
    names.sort_unstable();
    let new_ids = Vec::from_iter(
        unsorted_labels.iter().map(|name| names.partition_point(|other| *other < name) as u32),
    );
    corpus.sequences.labels.to_mut().iter_mut().for_each(|label| *label = new_ids[*label as usize]);
    corpus.vocabulary.labels = Dictionary::from_iter(names);
}

pub fn run_command(args: &Args) -> CliResult {
    let (template, data, model_path) = match (&args.files[..], args.convert) {
        ([text_path, binary_path], true) => {
            let (output, model) = (
                OutputFile::new(binary_path, FileKind::Model, [text_path])?,
                Model::open(text_path)?,
            );
            let contents = ModelFile::from_model(&model)?;
            return Ok(output.write(|writer| contents.write(writer))?);
        }
        ([template, data, model], false) => (template, data, model),
        _ => {
            return Err(chaincrf::Error::data(format!(
                "found {} file arguments; expected TEMPLATE TRAIN MODEL, or -C TEXTMODEL MODEL",
                args.files.len()
            ))
            .into());
        }
    };
    let (options, start_time) = (args.to_options()?, Instant::now());
    OutputFile::from_stdout([template, data])?;
    let output = OutputFile::new(model_path, FileKind::Model, [template, data])?;
    let text_output = args
        .textmodel
        .then(|| {
            OutputFile::new(
                model_path.with_added_extension("txt"),
                FileKind::Model,
                [template, data],
            )
        })
        .transpose()?;
    start_tool_thread_pool(args.thread)?;
    let template = Some(Template::open(template, Dialect::Crfpp)?.share_repeated_transitions());
    let mut corpus = Corpus::read(
        [data],
        &ReadOptions {
            template,
            min_count: args.freq,
            ..make_read_options(Format::Columns, Gold::Required)
        },
    )?;
    sort_labels(&mut corpus);
    let version = env!("CARGO_PKG_VERSION");
    print_log_line(format_args!(
        "chaincrf {version}, as CRF++\n\nreading training data: \nDone!{:.2} s\n",
        start_time.elapsed().as_secs_f64()
    ));

    // MIRA has its own convergence test.
    let rule = CrfppRule::new(if options.algorithm == Algorithm::Mira { 0.0 } else { args.eta });
    let trainer = make_trainer(&mut corpus, ModelKind::Crf, options, None)?;
    let trained =
        train_with_log(trainer, &corpus, rule, CrfppLog { args, previous_objective: None })?;
    let contents = ModelFile::from_model(&trained.model)?;
    let outputs = [
        (Some(output), ModelFile::write as fn(_, &mut dyn Write) -> _),
        (text_output, ModelFile::write_text),
    ];
    combine_results(outputs.map(|(output, write_contents)| {
        let Some(output) = output else { return Ok(()) };
        let saved_path = output.write_trained_model(trained.is_partial(), &|writer| {
            write_contents(&contents, writer)
        })?;
        report_saved_path(&output, &saved_path);
        Ok(())
    }))?;
    print_log_line(format_args!("\nDone!{:.2} s\n", start_time.elapsed().as_secs_f64()));
    if trained.reason == Reason::Interrupted { Err(CliError::Interrupted) } else { Ok(()) }
}
