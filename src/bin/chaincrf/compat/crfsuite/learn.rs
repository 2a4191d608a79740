//! `crfsuite learn`

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use chaincrf::compat::crfsuite::{CrfsuiteTrainer, LogMessage, Parameters, Value};
use chaincrf::corpus::{Corpus, Format, Gold};
use chaincrf::eval::format_name;
use chaincrf::random::Random;
use chaincrf::train::{BackendPreference, DeviceConfig};
use chaincrf::{Error, FileKind, OutputFile};

use crate::args::flag_names::format_flag;
use crate::compat::io::{make_read_options, report_saved_path};
use crate::compat::start_tool_thread_pool;
use crate::error::{CliError, CliResult, print_to_stderr};
use crate::signals::{install_stop_handlers, is_stop_requested};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The output path of the model [default: no model is written]
    #[arg(short, long, value_name = "MODEL", value_parser = clap::builder::OsStringValueParser::new())]
    model: Option<std::ffi::OsString>,
    /// The model type
    #[arg(short = 't', long = "type", value_name = "TYPE", default_value = "1d", value_parser = ["1d", "crf1d"])]
    kind: String,
    /// The training algorithm: lbfgs, l2sgd, ap, pa or arow
    #[arg(short, long, value_name = "NAME", default_value = "lbfgs")]
    algorithm: String,
    /// Set a parameter of the algorithm
    #[arg(short = 'p', long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Shuffle the sequences into N groups [default: one group per file]
    #[arg(short = 'g', long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    split: Option<i32>,
    /// Evaluate on group M, counted from 1, and train on the others
    #[arg(short = 'e', long, value_name = "M", value_parser = clap::value_parser!(i32).range(0..))]
    holdout: Option<i32>,
    /// Hold out each group in turn, and write no model
    #[arg(short = 'x', long)]
    cross_validate: bool,
    /// Write the log to a file that is named after the algorithm and its parameters
    #[arg(short, long)]
    log_to_file: bool,
    /// The prefix of the log file name
    #[arg(short = 'L', long, value_name = "BASE", default_value = "log.crfsuite")]
    logbase: String,
    /// List the parameters of the algorithm
    #[arg(short = 'H', long)]
    help_params: bool,
    /// Labelled items; `-` reads standard input
    #[arg(required_unless_present = "help_params")]
    data: Vec<PathBuf>,
}

fn print_parameters(parameters: &Parameters) -> io::Result<()> {
    let mut writer = io::stdout().lock();
    writeln!(writer, "PARAMETERS for {} (crf1d):\n", parameters.get_method())?;
    parameters.as_slice().iter().try_for_each(|parameter| {
        let type_name = match parameter.value {
            Value::Int(_) | Value::Flag(_) => "int",
            Value::Float(_) => "float",
            Value::Text(_) => "string",
        };
        writeln!(
            writer,
            "{type_name} {} = {};\n{}\n",
            parameter.name, parameter.value, parameter.help
        )
    })
}

impl Args {
    fn open_log(&self) -> CliResult<Box<dyn Write>> {
        if !self.log_to_file {
            OutputFile::from_stdout(&self.data)?;
            return Ok(Box::new(io::stdout()));
        }
        let parts = [&self.logbase, &self.algorithm].into_iter().chain(&self.set);
        let path = PathBuf::from(Vec::from_iter(parts.map(String::as_str)).join("_"));
        Ok(OutputFile::new(&path, FileKind::Text, &self.data)?.open_stream(false)?)
    }

    /// Returns the group count and the group index of each sequence. `file_end_indices` contains
    /// the exclusive end of each input file's range of sequences.
    fn assign_groups(&self, file_end_indices: &[usize]) -> CliResult<(i32, Vec<i32>)> {
        let mut groups = Vec::new();
        (0..).zip(file_end_indices).for_each(|(file_index, &end)| groups.resize(end, file_index));
        let Some(group_count) = self.split.filter(|&group_count| group_count > 0) else {
            return Ok((file_end_indices.len() as i32, groups));
        };
        if group_count as usize > groups.len() {
            return Err(CliError::from_invalid_flag(
                "split",
                format!(
                    "cannot make {group_count} groups; the data has only {} sequences",
                    groups.len()
                ),
            ));
        }
        groups
            .iter_mut()
            .zip((0..group_count).cycle())
            .for_each(|(group, next_group)| *group = next_group);
        Random::new(0, 0).shuffle(&mut groups);
        Ok((group_count, groups))
    }
}

pub fn run_command(args: &Args) -> CliResult {
    let mut parameters = Parameters::new(args.algorithm.parse()?);
    if args.help_params {
        return Ok(print_parameters(&parameters)?);
    }
    for setting in &args.set {
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        parameters.set(name, value)?;
    }
    parameters.to_options()?;
    let model_path = args.model.as_ref().filter(|path| !path.is_empty() && !args.cross_validate);
    let output = model_path
        .map(|path| OutputFile::new(Path::new(path), FileKind::Model, &args.data))
        .transpose()?;
    start_tool_thread_pool(0)?;
    let (mut writer, start_time) = (args.open_log()?, Instant::now());
    // Ignore write errors, so that a closed log stream does not abort training.
    let mut write_log = |message| {
        match message {
            LogMessage::Text(text, _) => _ = writer.write_all(text.as_bytes()),
            LogMessage::Warning(warning) => {
                print_to_stderr(format_args!("note: {}", warning.to_message().render(format_flag)))
            }
        }
        if is_stop_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };

    let (corpus, file_end_indices) = Corpus::read_with_file_boundaries(
        &args.data,
        &make_read_options(Format::Items, Gold::Required),
    )?;
    if let Some(name) = corpus.vocabulary.labels.iter().find(|label| label.starts_with(b"@")) {
        let message = format!(
            "found the unsupported declaration {:?}; expected @weight:NUMBER",
            format_name(name)
        );
        return Err(Error::data(message).into());
    }
    let (group_count, groups) = args.assign_groups(&file_end_indices)?;
    let holdout = args.holdout.filter(|&group| group > 0);
    if holdout > Some(group_count)
        || (group_count < 2 && (holdout.is_some() || args.cross_validate))
    {
        let flag = if args.cross_validate { "cross-validate" } else { "holdout" };
        return Err(CliError::from_invalid_flag(
            flag,
            format!("too few groups (found {group_count}); give more files, or pass --split"),
        ));
    }
    let mut summary =
        format!("chaincrf {}, as CRFsuite\n\nReading the data set(s)\n", env!("CARGO_PKG_VERSION"));
    for (file_index, path) in args.data.iter().enumerate() {
        let sequence_count =
            file_end_indices[file_index] - file_end_indices[..file_index].last().unwrap_or(&0);
        summary += &format!(
            "[{}] {}\nNumber of instances: {sequence_count}\n",
            file_index + 1,
            path.display()
        );
    }
    let Corpus { sequences, vocabulary } = &corpus;
    let statistics = format!(
        "{summary}Seconds required: {:.3}\n\nStatistics the data set(s)\n\
         Number of data sets (groups): {group_count}\n\
         Number of instances: {}\nNumber of items: {}\n\
         Number of attributes: {}\nNumber of labels: {}\n\n",
        start_time.elapsed().as_secs_f64(),
        sequences.len(),
        sequences.get_token_count(),
        vocabulary.nodes.len(),
        vocabulary.labels.len(),
    );
    let _ = write_log(LogMessage::Text(statistics, None));

    let train_model = |group: Option<i32>, write_log: &mut dyn FnMut(_) -> _| {
        let mut learner = CrfsuiteTrainer::new(&parameters)?;
        learner.trainer.hardware = DeviceConfig::new(BackendPreference::Cpu);
        let remainder = group.map(|group| learner.hold_out_group(&corpus, &groups, group - 1));
        learner.train(remainder.transpose()?.as_ref().unwrap_or(&corpus), write_log)
    };
    if args.cross_validate {
        for group in 1..=group_count {
            let heading = format!("===== Cross validation ({group}/{group_count}) =====\n");
            let _ = write_log(LogMessage::Text(heading, None));
            train_model(Some(group), &mut write_log)?;
            let _ = write_log(LogMessage::Text("\n".into(), None));
        }
        return Ok(());
    }
    output.iter().for_each(|_| install_stop_handlers());
    let learned = train_model(holdout, &mut write_log)?;
    if let Some(output) = &output
        && let Some(saved_path) = learned.save_model(Some(output), &mut write_log)?
    {
        report_saved_path(output, &saved_path);
    }
    Ok(())
}
