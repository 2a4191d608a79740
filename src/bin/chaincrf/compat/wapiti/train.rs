//! `wapiti train`

use std::path::PathBuf;
use std::time::Instant;

use chaincrf::Parameter;
use chaincrf::compat::make_trainer;
use chaincrf::compat::wapiti::WapitiRule;
use chaincrf::corpus::{Corpus, Dialect, Format, Gold, LabelledCorpus, ReadOptions, Template};
use chaincrf::eval::Report;
use chaincrf::interop::wapiti::ModelFile;
use chaincrf::interop::{ModelFormat, read_model_as};
use chaincrf::model::{Model, ModelKind};
use chaincrf::train::{Algorithm, MAX_HISTORY, Options, Progress, StartInfo};

use super::FileArgs;
use crate::compat::io::{make_read_options, open_model_output, report_saved_path};
use crate::compat::monitor::{TrainingLog, train_with_log};
use crate::error::{CliError, CliResult, print_to_stderr};
use crate::signals::discard_pending_interrupt;

const MODEL_TYPES: [&str; 4] = ["maxent", "memm", "crf", "list"];
const ALGORITHMS: [&str; 7] = ["l-bfgs", "sgd-l1", "bcd", "rprop", "rprop+", "rprop-", "list"];

/// The parameters for which Wapiti has a different flag.
pub const TOOL_FLAGS: &[(Parameter, &str)] = &[
    (Parameter::L1, "rho1"),
    (Parameter::L2, "rho2"),
    (Parameter::History, "histsz"),
    (Parameter::MaxLinesearch, "maxls"),
    (Parameter::Eta, "eta0"),
    (Parameter::Decay, "alpha"),
    (Parameter::StepMin, "stpmin"),
    (Parameter::StepMax, "stpmax"),
    (Parameter::StepIncrease, "stpinc"),
    (Parameter::StepDecrease, "stpdec"),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model type
    #[arg(short = 'T', long = "type", value_name = "NAME", default_value = "crf", value_parser = MODEL_TYPES)]
    kind: String,
    /// The training algorithm
    #[arg(short, long, value_name = "NAME", default_value = "l-bfgs", value_parser = ALGORITHMS)]
    algo: String,
    /// The template [default: none; the fields are the attributes]
    #[arg(short, long, value_name = "FILE")]
    pattern: Option<PathBuf>,
    /// The development data for the error rates [default: the training data]
    #[arg(short, long, value_name = "FILE")]
    devel: Option<PathBuf>,
    /// The initial model. New attributes are added only with --pattern
    #[arg(short, long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Treat each line as a separate sequence
    #[arg(long)]
    me: bool,
    /// Drop the attributes whose weights are all zero
    #[arg(short, long)]
    compact: bool,
    /// The number of threads
    #[arg(short = 't', long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub nthread: u16,
    /// The maximum number of iterations; 0 for no limit
    #[arg(short = 'i', long, value_name = "N", default_value_t = 0)]
    maxiter: usize,
    /// The L1 penalty
    #[arg(short = '1', long, value_name = "X", default_value_t = 0.5)]
    rho1: f64,
    /// The L2 penalty
    #[arg(short = '2', long, value_name = "X", default_value_t = 0.0001)]
    rho2: f64,
    /// l-bfgs: stop when the relative change of the objective over N iterations is below --stopeps
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    objwin: usize,
    /// Stop when the token error varies by less than --stopeps percentage points over N iterations;
    /// 0 disables this test
    #[arg(short = 'w', long, value_name = "N", default_value_t = 5)]
    stopwin: usize,
    /// The threshold of both stopping criteria
    #[arg(short = 'e', long, value_name = "X", default_value_t = 0.02)]
    stopeps: f64,
    /// l-bfgs: the number of correction pairs
    #[arg(long, value_name = "N", default_value_t = 5)]
    histsz: usize,
    /// l-bfgs: the maximum number of trials per line search
    #[arg(long, value_name = "N", default_value_t = 40)]
    maxls: usize,
    /// sgd-l1: the initial learning rate
    #[arg(long, value_name = "X", default_value_t = 0.8)]
    eta0: f64,
    /// sgd-l1: the learning rate's decay factor per epoch
    #[arg(long, value_name = "X", default_value_t = 0.85)]
    alpha: f64,
    /// bcd: the damping factor of each step
    #[arg(long, value_name = "X", default_value_t = 1.5)]
    kappa: f64,
    /// rprop: the minimum step size
    #[arg(long, value_name = "X", default_value_t = 1e-8)]
    stpmin: f64,
    /// rprop: the maximum step size
    #[arg(long, value_name = "X", default_value_t = 50.0)]
    stpmax: f64,
    /// rprop: the step size factor when the gradient keeps its sign
    #[arg(long, value_name = "X", default_value_t = 1.2)]
    stpinc: f64,
    /// rprop: the step size factor when the gradient changes sign
    #[arg(long, value_name = "X", default_value_t = 0.5)]
    stpdec: f64,
    /// Ignored; accepted for compatibility
    #[arg(short, long)]
    sparse: bool,
    /// Ignored; accepted for compatibility
    #[arg(short, long, value_name = "N")]
    jobsize: Option<usize>,
    /// Ignored; accepted for compatibility
    #[arg(long)]
    clip: bool,
    /// Ignored; accepted for compatibility
    #[arg(long)]
    cutoff: bool,
    #[arg(long, hide = true)]
    rstate: Option<PathBuf>,
    #[arg(long, hide = true)]
    sstate: Option<PathBuf>,
    #[command(flatten)]
    files: FileArgs,
}

impl Args {
    fn to_options(&self) -> CliResult<Options> {
        for (flag, path) in [("rstate", &self.rstate), ("sstate", &self.sstate)] {
            if path.is_some() {
                return Err(CliError::from_invalid_flag(
                    flag,
                    "Wapiti optimiser state files are not supported; pass --model to continue \
                     training",
                ));
            }
        }
        let base_options = Options {
            l1: Some(self.rho1),
            l2: Some(self.rho2),
            max_iterations: Some(self.maxiter).filter(|&limit| limit > 0),
            tolerance: Some(0.0),
            ..Options::default()
        };
        let options = match &*self.algo {
            "l-bfgs" => Options {
                history: Some(self.histsz.min(MAX_HISTORY)),
                max_linesearch: Some(self.maxls),
                ..base_options
            },
            "sgd-l1" => Options {
                algorithm: Algorithm::SgdL1,
                l2: None,
                eta: Some(self.eta0),
                decay: Some(self.alpha),
                ..base_options
            },
            "bcd" => Options { algorithm: Algorithm::Bcd, kappa: Some(self.kappa), ..base_options },
            rprop_variant => Options {
                algorithm: Algorithm::Rprop,
                step_min: Some(self.stpmin),
                step_max: Some(self.stpmax),
                step_increase: Some(self.stpinc),
                step_decrease: Some(self.stpdec),
                backtrack: Some(rprop_variant != "rprop-"),
                ..base_options
            },
        };
        options.validate()?;
        Ok(options)
    }

    /// Returns the read options. The template is the patterns of `initial_model`, followed by those
    /// of `--pattern`.
    fn to_read_options(&self, initial_model: Option<&Model>) -> CliResult<ReadOptions> {
        let vocabulary = initial_model.map(Model::get_vocabulary);
        let added =
            self.pattern.as_ref().map(|path| Template::open(path, Dialect::Wapiti)).transpose()?;
        let template = match (vocabulary.and_then(|vocabulary| vocabulary.template.as_ref()), added)
        {
            (Some(initial), Some(added)) => Some(Template::from_lines(
                initial.iter_lines().chain(added.iter_lines()),
                Dialect::Wapiti,
            )?),
            (initial, added) => added.or(initial.cloned()),
        };
        let template = template.map(Template::share_repeated_transitions);
        let format = if template.is_some() { Format::Columns } else { Format::Raw };
        let isolated = vocabulary.map_or(self.me, |vocabulary| vocabulary.schema.isolated);
        Ok(ReadOptions { template, isolated, ..make_read_options(format, Gold::Required) })
    }
}

/// Wapiti's progress output.
struct WapitiLog<'a> {
    args: &'a Args,
    start_time: Instant,
    iteration_start_time: Instant,
}

impl TrainingLog for WapitiLog<'_> {
    const CONVERGENCE_FLAGS: &'static str = "-e 0.00001 -w 0";

    fn print_start(&mut self, start: &StartInfo) {
        let StartInfo { sequence_count, label_count, attribute_count, weight_count, .. } = start;
        print_to_stderr(format_args!(
            "* Summary\n    nb train:    {sequence_count}\n    nb labels:   {label_count}\n    \
             nb blocks:   {attribute_count}\n    nb features: {weight_count}\n* Train the model with {}",
            self.args.algo
        ));
    }

    fn print_iteration(&mut self, progress: &Progress<'_>, report: &Report) {
        let state = progress.metrics;
        let [token_error_percent, sequence_error_percent] =
            [report.token_accuracy, report.sequence_accuracy]
                .map(|accuracy| 100.0 * (1.0 - accuracy));
        let [iteration_seconds, total_seconds] =
            [self.iteration_start_time, self.start_time].map(|time| time.elapsed().as_secs_f64());
        self.iteration_start_time = Instant::now();
        print_to_stderr(format_args!(
            "  [{:4}] obj={:<10.2} act={:<8} \
             err={token_error_percent:5.2}%/{sequence_error_percent:5.2}% \
             time={iteration_seconds:.2}s/{total_seconds:.2}s",
            progress.iteration, state.objective, state.nonzero_count,
        ));
    }
}

pub fn run_command(args: &Args) -> CliResult {
    for (value, names, description) in [
        (&args.kind, &MODEL_TYPES[..], "types of models"),
        (&args.algo, &ALGORITHMS, "training algorithms"),
    ] {
        if value == "list" {
            print_to_stderr(format_args!(
                "Available {description}:\n\t{}",
                names[..names.len() - 1].join("\n\t")
            ));
            return Ok(());
        }
    }
    let (options, FileArgs { input, output }) = (args.to_options()?, &args.files);
    // The output may overwrite the `--model` file.
    let output =
        open_model_output(output.as_ref(), args.pattern.iter().chain(&args.devel).chain([input]))?;
    let bytes =
        args.model.as_ref().map(|path| read_model_as(path, ModelFormat::Wapiti)).transpose()?;
    let mut initial = None;
    if let (Some(path), Some(bytes)) = (&args.model, &bytes) {
        print_to_stderr("* Load previous model");
        let mut contents = ModelFile::parse(path, bytes)?;
        if args.me {
            contents.set_isolated();
        }
        initial = Some((contents.to_model(path)?, contents));
    }
    let kind = match (&initial, &*args.kind) {
        (Some((model, _)), _) => model.get_layout().get_kind(),
        (None, "maxent") => ModelKind::Maxent,
        (None, "memm") => ModelKind::Memm,
        (None, _) => ModelKind::Crf,
    };
    let read_options = args.to_read_options(initial.as_ref().map(|(model, _)| model))?;
    if let (Some(path), Some((model, contents)), Some(template)) =
        (&args.model, &mut initial, &read_options.template)
        && template.has_transitions() != model.get_vocabulary().has_transitions()
    {
        // The transition weights move to the edge attribute of the repeated line.
        *model = contents.to_model_with_template(path, template)?;
    }
    print_to_stderr("* Load training data");
    let mut corpus = Corpus::read([input], &read_options)?;
    let adds_attributes = initial.is_none() || args.pattern.is_some();
    initial
        .iter()
        .filter(|_| !adds_attributes)
        .for_each(|(_, contents)| contents.filter_corpus(&mut corpus));
    let initial_model = initial.as_ref().map(|(model, _)| model);
    let mut trainer = make_trainer(&mut corpus, kind, options, initial_model)?;
    trainer.dev = args
        .devel
        .as_ref()
        .map(|path| LabelledCorpus::read(path, &corpus.vocabulary, &read_options))
        .transpose()?;

    let rule = WapitiRule {
        error_window: args.stopwin,
        objective_window: args.objwin,
        tolerance: args.stopeps,
        is_lbfgs: args.algo == "l-bfgs",
    };
    let log = WapitiLog { args, start_time: Instant::now(), iteration_start_time: Instant::now() };
    let trained = train_with_log(trainer, &corpus, rule, log)?;
    print_to_stderr("* Save the model");
    let mut contents = ModelFile::from_model(&trained.model)?;
    if args.compact {
        contents.remove_zero_attributes();
    } else {
        initial
            .iter()
            .for_each(|(_, initial_contents)| contents.add_attributes_from(initial_contents));
        if adds_attributes {
            contents.add_training_attributes(&corpus.vocabulary);
        }
    }
    let saved_path =
        output.write_trained_model(trained.is_partial(), &|writer| contents.write(writer))?;
    if report_saved_path(&output, &saved_path) {
        // In Wapiti, Ctrl-C is a normal way to end training.
        discard_pending_interrupt();
    }
    print_to_stderr("* Done");
    Ok(())
}
