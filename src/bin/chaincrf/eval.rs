//! `chaincrf eval`

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use chaincrf::corpus::{Gold, ReadOptions};
use chaincrf::decode::{ErrorAnalyser, Request, Scorer};
use chaincrf::eval::{CalibrationBin, ErrorAnalysis, Evaluation, Report, SpanError};
use chaincrf::labels::ConfusableLabels;
use chaincrf::model::Model;
use chaincrf::report::render_evaluation_page;
use chaincrf::{Error, FileKind, OutputFile};
use serde::Serialize;

use crate::args::tagging::{TaggingArgs, tag_to_stdout};
use crate::error::{CliError, CliResult, combine_results, print_to_stderr};

/// The maximum number of labels that a warning lists.
const MAX_LISTED_LABELS: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the scores as JSON, from 0 to 1
    #[arg(long)]
    json: bool,
    /// List the incorrect and the missed spans in context, most confident first
    #[arg(long)]
    errors: bool,
    /// Count only well-formed entities: an I-X that does not continue one starts none
    #[arg(long)]
    strict: bool,
    /// Write an HTML report with the scores, the confusion matrix, the calibration and the errors
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Exclude tokens labelled `?` from the scores, and accept either label of `A|B` [default: as
    /// the model was trained]
    #[arg(long)]
    partial_labels: bool,
    #[command(flatten)]
    tagging_args: TaggingArgs,
}

/// The output of `--json`.
#[derive(Serialize)]
struct JsonOutput<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    calibration: Option<&'a [CalibrationBin]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<&'a [SpanError]>,
}

pub fn run_command(args: &Args) -> CliResult {
    let tagging_args = &args.tagging_args;
    let report_file = args.open_report_file()?;
    let tagger = tagging_args.open_tagger()?;
    let mut scorer = Scorer::from_tagger(&tagger);
    if args.strict {
        if !tagger.get_span_encoding().has_prefixes() {
            let message =
                "the model's labels have no prefixes such as B-, so there are no entities";
            return Err(CliError::from_invalid_flag("strict", message));
        }
        scorer = scorer.with_strict_entities();
    }
    let options = ReadOptions {
        gold: Gold::Required,
        partial_labels: args.partial_labels,
        ..tagging_args.reader_args.to_read_options()
    };
    let reader = tagger.open_reader(&tagging_args.input, &options)?;
    let (path, request) = (
        reader.get_path().to_owned(),
        Request { posterior: tagging_args.posterior, ..Request::default() },
    );
    let analysis = if args.errors || report_file.is_some() {
        let (request, analyser) =
            (ErrorAnalyser::extend_request(request), ErrorAnalyser::new(scorer));
        ErrorAnalyser::merge_results(tag_to_stdout(&tagger, reader, &request, analyser)?)
    } else {
        let scorers = tag_to_stdout(&tagger, reader, &request, scorer)?;
        let evaluation = Scorer::merge_evaluations(&scorers);
        ErrorAnalysis { evaluation, errors: Vec::new(), calibration: Vec::new() }
    };
    let report = analysis.evaluation.build_report();
    if report.sequence_count == 0 {
        return Err(
            Error::file(&path, "found no sequences with a label; expected at least one").into()
        );
    }
    print_warnings(tagger.get_model(), &analysis.evaluation, &report);
    let report_result = report_file.map_or(Ok(()), |output| {
        let files = [("model", &*tagging_args.model), ("data", &path)];
        let settings = [
            (args.strict, ("entities", "only well-formed ones count".into())),
            (tagging_args.posterior, ("decoding", "posterior".into())),
        ];
        let settings = Vec::from_iter(settings.into_iter().filter(|it| it.0).map(|it| it.1));
        let page = render_evaluation_page(&analysis, &files, &settings);
        Ok(output.write(|writer| writer.write_all(page.as_bytes()))?)
    });
    combine_results([report_result, args.print_results(&report, &analysis)])
}

impl Args {
    fn open_report_file(&self) -> CliResult<Option<OutputFile>> {
        let Some(path) = &self.report else { return Ok(None) };
        let inputs = [&self.tagging_args.input, &self.tagging_args.model];
        crate::args::reserve_standard_output(inputs, [("report", &**path)])?;
        Ok(Some(OutputFile::new(path, FileKind::Report, inputs)?))
    }

    fn print_results(&self, report: &Report, analysis: &ErrorAnalysis) -> CliResult {
        let mut writer = BufWriter::new(io::stdout().lock());
        let errors = self.errors.then_some(&analysis.errors[..]);
        if self.json {
            let calibration = self.errors.then_some(&analysis.calibration[..]);
            serde_json::to_writer(&mut writer, &JsonOutput { report, calibration, errors })
                .map_err(io::Error::from)?;
            writeln!(writer)?;
        } else {
            errors
                .unwrap_or_default()
                .iter()
                .try_for_each(|error| writeln!(writer, "{error}\n"))?;
            writeln!(writer, "{report}")?;
        }
        Ok(writer.flush()?)
    }
}

fn print_warnings(model: &Model, evaluation: &Evaluation, report: &Report) {
    let model_labels = model.get_vocabulary().labels.iter();
    if let Some(labels) =
        ConfusableLabels::find(model_labels.chain(report.labels.keys().map(String::as_bytes)))
    {
        print_to_stderr(format_args!("warning: {}", labels.to_message()));
    }
    let (mut outside_labels, _) = evaluation.list_non_span_labels();
    outside_labels.truncate(MAX_LISTED_LABELS);
    if report.entities.is_some() && !outside_labels.is_empty() {
        print_to_stderr(format_args!(
            "warning: the labels {outside_labels:?} have no span prefix, so they count as outside \
             every entity"
        ));
    }
    if let count @ 1.. = evaluation.get_ill_formed_gold_count() {
        print_to_stderr(format_args!(
            "warning: --strict skips {count} of the gold entities, which lack a start or an end label"
        ));
    }
}
