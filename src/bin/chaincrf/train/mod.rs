//! `chaincrf train`, and the flags and functions that `tune` and `validate` share with it.

mod json_log;
mod mpi;
pub mod progress;

use std::path::{Path, PathBuf};

use chaincrf::corpus::{Corpus, Format, LabelledCorpus, ReadOptions};
use chaincrf::model::{Model, ModelKind, Pairs};
use chaincrf::report::History;
use chaincrf::train::{BackendPreference, DeviceConfig};
use chaincrf::train::{
    CheckpointConfig, InitAs, ModelOptions, Options, Reason, Trainer, TrainingResult, WarmStart,
};
use chaincrf::{Communicator, Error, FileKind, MemoryLimit, OutputFile, Parameter};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::args::compute::{BackendName, ComputeArgs};
use crate::args::flag_names::format_flag;
use crate::args::optimiser::{OptimiserArgs, make_on_off_parser, parse_byte_size};
use crate::args::reader::make_enum_parser;
use crate::args::reserve_standard_output;
use crate::compile::{ExpansionArgs, MIN_MEMORY_BYTES, make_memory_limit};
use crate::error::{CliError, CliResult, combine_results};
use crate::{mapped_inputs, signals};
use json_log::JsonLog;
use progress::ProgressReporter;

/// `--backend auto` opens the GPU concurrently with reading if both the input size and the memory
/// limit reach these thresholds.
const EARLY_GPU_MIN_INPUT_BYTES: u64 = 16 << 20;
const EARLY_GPU_MIN_MEMORY_BYTES: u64 = 2 << 30;

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    penalty_args: PenaltyArgs,
    /// Save the training state to this file. If it exists, --resume is required
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Write the checkpoint every N iterations [default: every 30 s, or less often to limit the
    /// overhead to 2%]
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = clap::value_parser!(u32).range(1..))]
    checkpoint_every: Option<u32>,
    /// Resume from the checkpoint, if it exists. The data and settings must be unchanged
    #[arg(long, requires = "checkpoint")]
    resume: bool,
    /// Run as one rank of an MPI job, on a shard of the data
    #[arg(long)]
    mpi: bool,
    #[command(flatten)]
    result_args: ResultArgs,
    #[command(flatten)]
    training_args: TrainingArgs,
}

/// The penalties of one configuration, which `train` and `validate` share.
#[derive(Debug, clap::Args)]
pub struct PenaltyArgs {
    /// The L1 penalty, the coefficient of sum(|w|). Setting only one penalty sets the other to 0
    #[arg(long, value_name = "X")]
    l1: Option<f64>,
    /// The L2 penalty, the coefficient of sum(w^2) / 2 [default: 0.1]
    #[arg(long, value_name = "X")]
    l2: Option<f64>,
}

impl PenaltyArgs {
    /// Returns the validated options of `training_args` with these penalties.
    pub fn to_options(&self, training_args: &TrainingArgs) -> CliResult<Options> {
        let options =
            Options { l1: self.l1, l2: self.l2, ..training_args.optimiser_args.to_options() };
        options.validate()?;
        Ok(options)
    }
}

/// The arguments about the resulting model, which `train` and `tune` share.
#[derive(Debug, clap::Args)]
pub struct ResultArgs {
    /// The output path of the model; `-` is standard output
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    /// Labelled development data, evaluated during and after training
    #[arg(long, value_name = "FILE")]
    dev: Option<PathBuf>,
    /// Stop when the score on --dev has not improved for N iterations, and keep the best weights
    #[arg(long, value_name = "N", requires = "dev", value_parser = clap::value_parser!(u32).range(1..))]
    patience: Option<u32>,
    /// Write an HTML report with learning curves, scores, matrices and the largest weights
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

/// The arguments that `train`, `tune` and `validate` share.
#[derive(Debug, clap::Args)]
pub struct TrainingArgs {
    /// Labelled text, or one compiled corpus; `-` or no file reads standard input
    #[arg(value_name = "DATA", default_value = "-", hide_default_value = true)]
    data: Vec<PathBuf>,
    /// Initialise the weights from this model. Its template and structure become the defaults; its
    /// penalties do not
    #[arg(long, value_name = "MODEL")]
    init: Option<PathBuf>,
    /// Centre the penalties on the weights of --init, which retains what that model has learnt, or
    /// only start from them [default: prior, or as in the checkpoint]
    #[arg(long, value_name = "ROLE", requires = "init", value_parser = PossibleValuesParser::new(["prior", "start"]).try_map(|name| name.parse::<InitAs>()))]
    init_as: Option<InitAs>,
    /// Write progress as JSON Lines; `-` is standard output
    #[arg(long, value_name = "FILE")]
    log_json: Option<PathBuf>,
    /// Suppress progress output
    #[arg(short, long)]
    quiet: bool,

    /// The model type, which determines how scores are normalised [default: crf]
    #[arg(long, help_heading = "Model", value_name = "NAME", value_parser = make_enum_parser::<ModelKind>(&["crf", "memm", "maxent"]))]
    kind: Option<ModelKind>,
    /// Which attribute-label pairs have a weight [default: seen, or all if that gives at most
    /// 100,000 weights]
    #[arg(long, help_heading = "Model", value_name = "WHICH", value_parser = make_enum_parser::<Pairs>(&["seen", "all"]))]
    features: Option<Pairs>,
    /// Which label pairs have a transition weight [default: all, or seen for most CRFs with over
    /// 100 labels]
    #[arg(long, help_heading = "Model", value_name = "WHICH", value_parser = make_enum_parser::<Pairs>(&["seen", "all"]))]
    transitions: Option<Pairs>,
    /// Weights for a sequence's first and last labels [default: on]
    #[arg(long, help_heading = "Model", value_name = "on|off", value_parser = make_on_off_parser(), hide_possible_values = true)]
    boundaries: Option<bool>,
    /// Constrain decoding to spans that are valid in this scheme, which is stored in the model
    /// [default: the scheme that the training labels follow]
    #[arg(long, help_heading = "Model", value_name = "NAME", value_parser = ["bio", "bioes", "bmes", "grobid", "none"])]
    scheme: Option<String>,

    #[command(flatten)]
    expansion_args: ExpansionArgs,
    #[command(flatten)]
    pub optimiser_args: OptimiserArgs,
    #[command(flatten)]
    compute_args: ComputeArgs,
    /// The memory limit for the host and for a GPU, such as 512M or 8G [default: the machine's or
    /// the container's]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    memory: Option<u64>,
}

/// A training job whose outputs are validated and whose inputs are loaded.
pub struct TrainingJob {
    pub trainer: Trainer,
    pub corpus: Corpus,
    pub reporter: ProgressReporter,
    /// The model output. `None` except on rank 0.
    output: Option<OutputFile>,
    report: Option<OutputFile>,
}

/// The validated outputs of a job. Only rank 0 has any.
#[derive(Default)]
struct Outputs {
    model: Option<OutputFile>,
    log: Option<OutputFile>,
    report: Option<OutputFile>,
}

pub fn run_command(args: &Args) -> CliResult {
    let options = args.penalty_args.to_options(&args.training_args)?;
    let checkpoint = args.checkpoint.clone().map(|path| CheckpointConfig {
        path,
        interval: args.checkpoint_every.map(|count| count as usize),
        resume: args.resume,
    });
    let train_model = |communicator| {
        let mut job = args.training_args.load_job(
            options,
            checkpoint,
            Some(&args.result_args),
            communicator,
        )?;
        let TrainingJob { trainer, corpus, reporter, .. } = &mut job;
        let trained = trainer.train_with(corpus, |event| reporter.handle_event(event))?;
        let save_result = job.save_model(&trained);
        let report_result = job.save_report(|history| {
            let files = args.training_args.list_files(&args.result_args);
            history.render_page(&job.trainer, &job.corpus, &trained, &files, format_flag)
        });
        combine_results([save_result, report_result, check_termination(trained)])
    };
    if args.mpi { mpi::run_as_rank(train_model) } else { train_model(Communicator::default()) }
}

/// Reads the shard of `data` that belongs to this rank of `communicator`.
pub fn read_corpus(
    data: &[PathBuf],
    read_options: &ReadOptions,
    memory_limit: &MemoryLimit,
    communicator: Communicator,
) -> CliResult<Corpus> {
    // A limit below `MIN_MEMORY_BYTES` is rejected later, when the error can state the required
    // size.
    let memory_limit =
        &MemoryLimit { bytes: memory_limit.bytes.max(MIN_MEMORY_BYTES), ..memory_limit.clone() };
    match data {
        [path] if Corpus::is_compiled(path) => {
            mapped_inputs::watch_corpus(path)?;
            Ok(Corpus::open(path, read_options, memory_limit, communicator)?)
        }
        data if communicator.get_rank_count() > 1 && data.iter().any(|path| path == "-") => {
            Err(CliError::from_invalid_flag(
                "mpi",
                "ranks cannot share standard input; run `chaincrf compile` first",
            ))
        }
        data => {
            let Corpus { sequences, vocabulary } =
                Corpus::read_with_memory_limit(data, read_options, memory_limit)?;
            Ok(Corpus {
                sequences: sequences.select_shard(communicator, memory_limit)?,
                vocabulary,
            })
        }
    }
}

impl TrainingArgs {
    /// Returns the input paths, excluding the `--init` model.
    fn list_input_paths<'a>(
        &'a self,
        result_args: Option<&'a ResultArgs>,
    ) -> impl Iterator<Item = &'a PathBuf> {
        let dev = result_args.and_then(|args| args.dev.as_ref());
        self.data.iter().chain(self.expansion_args.template_args.iter_paths()).chain(dev)
    }

    /// Returns whether the output is the file of `--init`.
    fn replaces_initial_model(&self, result_args: &ResultArgs) -> bool {
        let initial_path = self.init.as_ref().and_then(|path| path.canonicalize().ok());
        initial_path.is_some() && initial_path == result_args.output.canonicalize().ok()
    }

    /// Returns `(role, path)` for each input file and for the output model.
    pub fn list_files<'a>(&'a self, result_args: &'a ResultArgs) -> Vec<(&'static str, &'a Path)> {
        let other_files = [
            ("dev", result_args.dev.as_ref()),
            ("init", self.init.as_ref()),
            ("model", Some(&result_args.output)),
        ];
        let mut files = self.expansion_args.list_input_files(&self.data);
        files.extend(
            other_files.into_iter().filter_map(|(role, path)| Some((role, path?.as_path()))),
        );
        files
    }

    /// Checks that standard output is neither an input, the model nor the report, so that results can be
    /// printed to it.
    pub fn reserve_standard_output(&self, result_args: Option<&ResultArgs>) -> CliResult {
        let output = result_args.map(|args| ("output", &*args.output));
        let report = result_args.and_then(|args| Some(("report", args.report.as_deref()?)));
        let inputs = self.list_input_paths(result_args).chain(&self.init);
        reserve_standard_output(inputs, output.into_iter().chain(report))
    }

    /// Converts a template `error` to an `--init` error if the template came from the `--init`
    /// model.
    fn map_init_template_error(&self, error: CliError) -> CliError {
        let (Some(model_path), None) = (&self.init, &self.expansion_args.template_args.template)
        else {
            return error;
        };
        let message = match &error {
            CliError::Library(Error::Setting { parameter: Parameter::Template, message }) => {
                message.render(format_flag)
            }
            CliError::Library(Error::Line(line)) if line.is_template => {
                format!("in `{}`, {}", line.text, line.message.render(format_flag))
            }
            _ => return error,
        };
        let model_path = model_path.display();
        CliError::from_invalid_flag(
            "init",
            format!("the template of {model_path} is incompatible with the data: {message}"),
        )
    }

    /// Checks that each output is writable and distinct from the job's other files.
    fn open_outputs(
        &self,
        checkpoint: Option<&CheckpointConfig>,
        result_args: Option<&ResultArgs>,
    ) -> CliResult<Outputs> {
        let list_inputs = || self.list_input_paths(result_args);
        // The output may overwrite the `--init` model.
        let model = result_args
            .map(|args| OutputFile::new(&args.output, FileKind::Model, list_inputs()))
            .transpose()?;
        let mut opened = Vec::from_iter(model.clone().map(|model| (model, "output")));
        let mut open_output = |flag, kind, path: Option<&PathBuf>| {
            let Some(path) = path else { return Ok(None) };
            if let Some((_, other_flag)) = opened.iter().find(|(other, _)| other.is_same_file(path))
            {
                let message = format!("the path is already used for --{other_flag}");
                return Err(CliError::from_invalid_flag(flag, message));
            }
            let output = OutputFile::new(path, kind, list_inputs().chain(&self.init))?;
            opened.push((output.clone(), flag));
            Ok(Some(output))
        };
        let log = open_output("log-json", FileKind::Log, self.log_json.as_ref())?;
        let report = open_output(
            "report",
            FileKind::Report,
            result_args.and_then(|args| args.report.as_ref()),
        )?;
        if let Some(checkpoint) = checkpoint {
            let output = open_output("checkpoint", FileKind::Checkpoint, Some(&checkpoint.path))?;
            if output.is_some_and(|output| output.is_stdout()) {
                let message = "found `-` (standard output); expected a file path";
                return Err(CliError::from_invalid_flag("checkpoint", message));
            }
            checkpoint.validate()?;
        }
        Ok(Outputs { model, log, report })
    }

    /// Validates the outputs, and then reads the inputs. A job without `result_args` saves no model.
    pub fn load_job(
        &self,
        options: Options,
        checkpoint: Option<CheckpointConfig>,
        result_args: Option<&ResultArgs>,
        communicator: Communicator,
    ) -> CliResult<TrainingJob> {
        let get_rank_thread_count =
            || (communicator.get_rank_count() > 1).then(|| communicator.get_thread_count() as u16);
        ComputeArgs {
            threads: self.compute_args.threads.or_else(get_rank_thread_count),
            ..self.compute_args
        }
        .initialise_threads()?;
        let is_root = communicator.get_rank() == 0;
        let outputs = is_root.then(|| self.open_outputs(checkpoint.as_ref(), result_args));
        let Outputs { model: output, log, report } = outputs.transpose()?.unwrap_or_default();
        let hardware = self.make_device_config(&options, result_args, communicator);
        // A run that has replaced its `--init` model resumes from the copy in its checkpoint.
        let model_checkpoint = checkpoint
            .as_ref()
            .filter(|_| result_args.is_some_and(|args| self.replaces_initial_model(args)));
        let model = match model_checkpoint.map(CheckpointConfig::read_initial_model).transpose()? {
            Some(Some(model)) => Some(model),
            _ => self.init.as_ref().map(Model::open).transpose()?,
        };
        let mut read_options = self.expansion_args.to_read_options()?;
        if let Some(model) = &model {
            let partial_labels = read_options.partial_labels;
            read_options = WarmStart::inherit_read_options(model, read_options);
            if self.data.iter().any(|path| Corpus::is_compiled(path)) {
                // Its labels were parsed when it was compiled.
                read_options.partial_labels = partial_labels;
            }
        }
        let mut model_options = self.to_model_options()?;
        if let (None, Some(checkpoint)) = (&model, &checkpoint) {
            model_options.scheme = model_options.scheme.or(checkpoint.read_scheme()?);
            if read_options.template.is_none() {
                read_options.template = checkpoint.read_earlier_builtin_template()?;
            }
        }
        model_options.validate(model.as_ref())?;

        let mut corpus =
            read_corpus(&self.data, &read_options, &hardware.memory_limit, communicator)
                .map_err(|error| self.map_init_template_error(error))?;
        let mut trainer =
            Trainer::new_distributed(&mut corpus, &model_options, model.as_ref(), communicator)?;
        if let (None, Some(checkpoint)) = (model_options.transitions, &checkpoint) {
            trainer.space.transitions =
                checkpoint.read_transitions()?.or(trainer.space.transitions);
        }
        if let (Some(init), Some(model)) = (&mut trainer.init, &model) {
            init.init_as = match (self.init_as, &checkpoint) {
                (None, Some(checkpoint)) if checkpoint.read_has_prior()? == Some(false) => {
                    InitAs::Start
                }
                (init_as, _) => init_as.unwrap_or_default(),
            };
            if model_checkpoint.is_some() {
                init.store_in_checkpoints(model);
            }
        }
        drop(model);
        // The schema of the corpus has the columns, and applies them only to a file that has them.
        let dev_options = ReadOptions {
            format: read_options.format.filter(|it| !matches!(it, Format::Table | Format::Jsonl)),
            label_column: None,
            input_columns: Vec::new(),
            sequence_column: None,
            comments: false,
            ..read_options.clone()
        };
        let dev = result_args
            .and_then(|args| args.dev.as_ref())
            .map(|path| LabelledCorpus::read(path, &corpus.vocabulary, &dev_options))
            .transpose()?;
        let is_resumed = checkpoint.as_ref().is_some_and(CheckpointConfig::is_resuming);
        let log = log.map(|output| JsonLog::new(output, is_resumed));
        let mut reporter =
            ProgressReporter::new(log, is_root, self.quiet, options.get_iteration_limit());
        reporter.history = report.is_some().then(History::default);
        signals::install_stop_handlers();
        let patience = result_args.and_then(|args| args.patience).map(|count| count as usize);
        let trainer = Trainer { options, hardware, dev, patience, checkpoint, ..trainer };
        Ok(TrainingJob { trainer, corpus, reporter, output, report })
    }

    fn make_device_config(
        &self,
        options: &Options,
        result_args: Option<&ResultArgs>,
        communicator: Communicator,
    ) -> DeviceConfig {
        let mut device_config = DeviceConfig::new(match self.compute_args.backend {
            BackendName::Auto => BackendPreference::Auto,
            BackendName::Cpu => BackendPreference::Cpu,
            BackendName::Gpu => BackendPreference::Gpu,
            BackendName::Scalar => BackendPreference::Scalar,
        });
        (device_config.adapter_index, device_config.gpu_memory_limit) =
            (self.compute_args.device, self.memory);
        (device_config.communicator, device_config.memory_limit) =
            (communicator, make_memory_limit(self.memory, result_args.map(|args| &*args.output)));
        if self.memory.is_none() {
            device_config.memory_limit.bytes = MemoryLimit::get_default_bytes(communicator);
        }
        let input_bytes: u64 = self
            .data
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|metadata| metadata.len())
            .sum();
        // The GPU driver's own memory would be a significant fraction of a small limit.
        let is_gpu_likely = input_bytes >= EARLY_GPU_MIN_INPUT_BYTES
            && device_config.memory_limit.bytes >= EARLY_GPU_MIN_MEMORY_BYTES;
        if options.algorithm.supports_all_backends()
            && (device_config.preference == BackendPreference::Gpu || is_gpu_likely)
        {
            device_config.open_gpu_in_background();
        }
        device_config
    }

    fn to_model_options(&self) -> CliResult<ModelOptions> {
        let Self { kind, features, transitions, boundaries, .. } = *self;
        let scheme = match self.scheme.as_deref() {
            None => None,
            Some("none") => Some(None),
            Some(name) => Some(Some(name.parse()?)),
        };
        Ok(ModelOptions { kind, features, transitions, boundaries, scheme })
    }
}

impl TrainingJob {
    /// Writes the model, and reports the termination reason.
    pub fn save_model(&mut self, trained: &TrainingResult) -> CliResult {
        let Some(output) = &self.output else { return Ok(()) };
        mapped_inputs::exit_if_corpus_changed();
        let saved_path =
            output.write_trained_model(trained.is_partial(), &|writer| trained.model.write(writer));
        let log_result = self.reporter.report_completion(trained, saved_path.as_deref().ok());
        combine_results([saved_path.map(drop).map_err(CliError::from), log_result])
    }

    /// Writes the page that `render_page` returns to the file of `--report`, if there is one.
    pub fn save_report(
        &self,
        render_page: impl FnOnce(&History) -> chaincrf::Result<String>,
    ) -> CliResult {
        let (Some(output), Some(history)) = (&self.report, &self.reporter.history) else {
            return Ok(());
        };
        let page = render_page(history)?;
        output.write(|writer| writer.write_all(page.as_bytes()))?;
        let path = output.get_path().display();
        self.reporter.print_message(format_args!("saved the report to {path}"));
        Ok(())
    }
}

/// Returns an error if the device was lost, a checkpoint failed or training was interrupted.
pub fn check_termination(trained: TrainingResult) -> CliResult {
    let errors = [trained.device_error, trained.checkpoint_error].into_iter().flatten();
    let interrupt = (trained.reason == Reason::Interrupted).then_some(CliError::Interrupted);
    combine_results(errors.map(CliError::from).chain(interrupt).map(Err))
}
