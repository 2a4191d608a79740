//! `chaincrf bench`

use std::io::{self, Write};
use std::path::PathBuf;

use chaincrf::bench::{BenchmarkReport, Plan, SummaryTable, Workload};
use chaincrf::limits::MAX_LABELS;
use chaincrf::model::Pairs;
use chaincrf::synthetic::SyntheticConfig;
use chaincrf::train::BackendPreference;
use chaincrf::train::{Algorithm, Options};
use chaincrf::{Communicator, FileKind, MemoryLimit, OutputFile, report};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::args::compute::{make_thread_count_parser, start_thread_pool};
use crate::args::flag_names::format_flag;
use crate::args::reader::make_enum_parser;
use crate::compile::ExpansionArgs;
use crate::error::{CliError, CliResult, print_to_stderr};
use crate::table::{Table, format_value};
use crate::train::read_corpus;

/// The vocabulary size of the synthetic corpus. It is fixed, so that corpora of ten million tokens
/// or more have the same attribute set.
const SYNTHETIC_VOCABULARY_SIZE: usize = 7_000_000;

/// The clap ids of the flags that configure the reader, and therefore require DATA.
const READER_FLAG_IDS: [&str; 13] = [
    "template",
    "dialect",
    "min_count",
    "partial_labels",
    "format",
    "separator",
    "encoding",
    "label_column",
    "input_columns",
    "sequence_column",
    "label_names",
    "comments",
    "tokenizer",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OptionalMeasurement {
    /// Throughput against the number of labels
    Labels,
    /// Throughput against the corpus size, and the size from which the GPU is faster
    Sizes,
    /// Kernel throughput against the device's peak bandwidth and arithmetic rate
    Kernels,
}

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(group = clap::ArgGroup::new("read").args(READER_FLAG_IDS).multiple(true).requires("data"))]
pub struct Args {
    /// Labelled text, or one compiled corpus; `-` is standard input [default: a generated corpus]
    #[arg(value_name = "DATA")]
    data: Vec<PathBuf>,
    /// Print JSON, including the hardware description and all plotted data points
    #[arg(long)]
    json: bool,
    /// Also write the tables and plots as one HTML page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// The time limit for each backend's training, in seconds; other measurements get a fraction of
    /// it
    #[arg(long, value_name = "X", default_value_t = Plan::default().time_limit_seconds)]
    seconds: f64,
    /// The maximum number of repeats of a measurement, within its time limit
    #[arg(long, value_name = "N", default_value_t = Plan::default().max_repeat_count)]
    repeats: usize,
    /// The measurements to skip, separated by commas
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    skip: Vec<OptionalMeasurement>,
    /// Suppress progress output
    #[arg(short, long)]
    quiet: bool,

    /// Without DATA, the number of tokens to generate
    #[arg(long, help_heading = "Model", value_name = "N", default_value = "50000", conflicts_with = "data", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// Without DATA, the number of labels
    #[arg(long, help_heading = "Model", value_name = "N", default_value = "22", conflicts_with = "data", value_parser = clap::value_parser!(u16).range(1..=MAX_LABELS as i64))]
    labels: u16,
    /// Which attribute-label pairs have a weight [default: as in train]
    #[arg(long, help_heading = "Model", value_name = "WHICH", value_parser = make_enum_parser::<Pairs>(&["seen", "all"]))]
    features: Option<Pairs>,
    /// The algorithm whose time to reach the common objective is measured
    #[arg(short, long, help_heading = "Model", value_name = "NAME", default_value = "auto", value_parser = make_enum_parser::<Algorithm>(&["auto", "lbfgs", "owlqn"]))]
    algorithm: Algorithm,
    /// The L1 penalty, as in train
    #[arg(long, help_heading = "Model", value_name = "X")]
    l1: Option<f64>,
    /// The L2 penalty, as in train
    #[arg(long, help_heading = "Model", value_name = "X")]
    l2: Option<f64>,

    /// The backends to measure, separated by commas [default: all available]
    #[arg(long, help_heading = "Hardware", value_name = "LIST", value_delimiter = ',', value_parser = make_backend_parser())]
    backend: Vec<BackendPreference>,
    /// The GPU adapter, by its index in `chaincrf devices`
    #[arg(long, help_heading = "Hardware", value_name = "N")]
    device: Option<usize>,
    /// The number of CPU threads [default: all cores]
    #[arg(long, help_heading = "Hardware", value_name = "N", value_parser = make_thread_count_parser())]
    threads: Option<u16>,
    #[command(flatten)]
    expansion_args: ExpansionArgs,
}

fn make_backend_parser() -> impl TypedValueParser<Value = BackendPreference> {
    PossibleValuesParser::new(["cpu", "gpu", "scalar"])
        .try_map(|name| name.parse::<BackendPreference>())
}

pub fn run_command(args: &Args) -> CliResult {
    let is_enabled = |measurement| !args.skip.contains(&measurement);
    let plan = Plan {
        backends: if args.backend.is_empty() {
            vec![BackendPreference::Auto]
        } else {
            args.backend.clone()
        },
        device: args.device,
        options: Options {
            algorithm: args.algorithm,
            l1: args.l1,
            l2: args.l2,
            ..Options::default()
        },
        time_limit_seconds: args.seconds,
        max_repeat_count: args.repeats,
        sweep_label_counts: is_enabled(OptionalMeasurement::Labels),
        sweep_corpus_sizes: is_enabled(OptionalMeasurement::Sizes),
        profile_kernels: is_enabled(OptionalMeasurement::Kernels),
        format_parameter: format_flag,
    };
    plan.validate()?;
    start_thread_pool(args.threads.map(usize::from))?;
    let inputs = || args.data.iter().chain(args.expansion_args.template_args.iter_paths());
    let standard_output = OutputFile::from_stdout(inputs())?;
    let report_output = args
        .report
        .as_ref()
        .map(|path| OutputFile::new(path, FileKind::Report, inputs()))
        .transpose()?;
    if report_output
        .as_ref()
        .is_some_and(|report_output| report_output.is_same_file(standard_output.get_path()))
    {
        return Err(CliError::from_invalid_flag(
            "report",
            "standard output is reserved for the results table; give a file path",
        ));
    }

    let benchmark = plan.run(load_workload(args)?, |stage| {
        if !args.quiet {
            print_to_stderr(stage);
        }
    })?;
    // Attempt both outputs before returning the error of either.
    let report_result = report_output.map_or(Ok(()), |report_output| {
        let html = report::render_benchmark_page(
            &benchmark,
            &args.expansion_args.list_input_files(&args.data),
        );
        report_output.write(|writer| writer.write_all(html.as_bytes()))
    });
    let writer = &mut io::stdout().lock();
    let print_result = match args.json {
        true => writeln!(writer, "{}", serde_json::to_string(&benchmark).map_err(io::Error::from)?),
        false => print_summary(&benchmark, writer),
    };
    report_result?;
    Ok(print_result?)
}

fn load_workload(args: &Args) -> CliResult<Workload> {
    if args.data.is_empty() {
        let (token_count, label_count) = (args.tokens as usize, args.labels.into());
        let config = SyntheticConfig {
            token_count,
            label_count,
            max_node_count: Some(SYNTHETIC_VOCABULARY_SIZE),
            ..SyntheticConfig::default()
        };
        return Ok(Workload::generate(&config, args.features.unwrap_or(Pairs::Seen))?);
    }
    let read_options = args.expansion_args.to_read_options()?;
    let corpus =
        read_corpus(&args.data, &read_options, &MemoryLimit::default(), Communicator::default())?;
    let features = args.features.unwrap_or_else(|| Pairs::suited_to(&corpus.vocabulary));
    Ok(Workload::new(corpus, features)?)
}

fn print_summary(benchmark: &BenchmarkReport, writer: &mut impl Write) -> io::Result<()> {
    for (name, value) in benchmark.list_metadata() {
        writeln!(writer, "{name:18}{}", format_value(&value.into()))?;
    }
    for SummaryTable { title, columns, rows } in
        benchmark.make_comparison_tables().into_iter().chain(benchmark.make_kernel_tables())
    {
        let rows = rows.into_iter().map(|row| row.into_iter().map(Into::into).collect()).collect();
        Table { columns, rows }.write_text(&title, writer)?;
    }
    writeln!(writer, "\n{}", benchmark.format_crossover())?;
    benchmark.list_notes().iter().try_for_each(|note| writeln!(writer, "note: {note}"))
}
