//! `chaincrf validate`

use std::io::{self, Write};

use chaincrf::eval::{Metric, Report};
use chaincrf::train::{CrossValidation, Summary};

use crate::error::{CliError, CliResult, combine_results, print_to_stderr};
use crate::train::{PenaltyArgs, TrainingArgs};

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The number of folds. Each is scored by a model trained on the others
    #[arg(long, value_name = "K", default_value_t = 5, value_parser = clap::value_parser!(u32).range(2..))]
    folds: u32,
    /// Print the scores as JSON, from 0 to 1
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    penalty_args: PenaltyArgs,
    #[command(flatten)]
    training_args: TrainingArgs,
}

pub fn run_command(args: &Args) -> CliResult {
    let options = args.penalty_args.to_options(&args.training_args)?;
    args.training_args.reserve_standard_output(None)?;
    let mut job = args.training_args.load_job(options, None, None, Default::default())?;
    let handle_event = |event: chaincrf::train::Event<'_>| job.reporter.handle_event(event);
    let validation = job.trainer.cross_validate(&job.corpus, args.folds as usize, handle_event)?;
    let log_result = job.reporter.close_log();
    let Some(validation) = validation else {
        print_to_stderr("interrupted before all folds were scored");
        return Err(CliError::Interrupted);
    };
    let text = if args.json { validation.to_json().to_string() } else { format_table(&validation) };
    combine_results([writeln!(io::stdout(), "{text}").map_err(CliError::from), log_result])
}

/// The heading of a column, and the function that selects its score.
type ScoreColumn = (&'static str, fn(&Report) -> f64);

/// Formats a row for each fold, followed by the mean and the standard deviation of each score.
fn format_table(CrossValidation { folds, metric, .. }: &CrossValidation) -> String {
    let mut columns: Vec<ScoreColumn> = vec![
        ("token accuracy", |report| report.token_accuracy),
        ("sequence accuracy", |report| report.sequence_accuracy),
    ];
    if *metric == Metric::EntityF1 {
        columns.push(("entity F1", |report| report.get_score(Metric::EntityF1)));
    }
    let mut lines = vec![format!("{:6} {:>10} {:>10}", "fold", "sequences", "tokens")];
    lines.extend((1..).zip(folds).map(|(number, report)| {
        format!("{number:<6} {:>10} {:>10}", report.sequence_count, report.token_count)
    }));
    lines.extend(["mean", "spread"].map(|name| format!("{name:28}")));
    for (heading, get_score) in columns {
        let Summary { mean, standard_deviation } =
            Summary::from_scores(folds.iter().map(get_score));
        let scores = folds.iter().map(get_score).chain([mean]).chain(standard_deviation);
        let cells = scores.map(|score| format!("{:1$.2}", 100.0 * score, heading.len()));
        for (line, cell) in lines.iter_mut().zip([heading.to_owned()].into_iter().chain(cells)) {
            *line += &format!("  {cell}");
        }
    }
    lines.join("\n")
}
