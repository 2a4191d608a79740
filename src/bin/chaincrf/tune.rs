//! `chaincrf tune`

use std::io::{self, Write};

use chaincrf::train::{Grid, TuningResult};

use crate::args::flag_names::format_flag;
use crate::error::{CliError, CliResult, combine_results, print_to_stderr};
use crate::train::{ResultArgs, TrainingArgs, check_termination};

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The L1 penalties to try, separated by commas. Setting only one penalty sets the other to 0
    /// [default: 0,0.03,0.15]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    l1: Option<Vec<f64>>,
    /// The L2 penalties to try with each L1 penalty [default: 1,0.3,0.1,0.03]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    l2: Option<Vec<f64>>,
    /// Cross-validate over K folds [default: evaluate on --dev; otherwise use 5 folds of a small
    /// corpus, or hold out 20% of a large one]
    #[arg(long, value_name = "K")]
    folds: Option<usize>,
    /// Try only the listed penalties, even if the best is the highest or the lowest
    #[arg(long)]
    fixed_grid: bool,
    /// Print the table as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    result_args: ResultArgs,
    #[command(flatten)]
    training_args: TrainingArgs,
}

pub fn run_command(args: &Args) -> CliResult {
    let Args { training_args, result_args, .. } = args;
    let options = training_args.optimiser_args.to_options();
    let mut grid = Grid::new(options.algorithm, args.l1.clone(), args.l2.clone());
    grid.fold_count = args.folds;
    if args.fixed_grid {
        grid.max_extension_count = 0;
    }
    grid.build_points(&options)?;
    training_args.reserve_standard_output(Some(result_args))?;
    let mut job = training_args.load_job(options, None, Some(result_args), Default::default())?;
    let tuned = job.trainer.tune(&job.corpus, &grid, |event| job.reporter.handle_event(event))?;
    let Some(tuned) = tuned else {
        print_to_stderr("interrupted during the search; no model was saved");
        return Err(CliError::Interrupted);
    };
    let save_result = job.save_model(&tuned.trained);
    let report_result = job.save_report(|history| {
        let files = training_args.list_files(result_args);
        history.render_tuning_page(&job.trainer, &job.corpus, &tuned, &files, format_flag)
    });
    let print_result = print_candidates(&tuned, args.json);
    combine_results([save_result, report_result, print_result, check_termination(tuned.trained)])
}

fn print_candidates(tuned: &TuningResult, as_json: bool) -> CliResult {
    let mut writer = io::stdout().lock();
    if as_json {
        return Ok(writeln!(writer, "{}", tuned.to_json())?);
    }
    let format_spread =
        |spread: Option<&str>| spread.map(|it| format!(" {it:>7}")).unwrap_or_default();
    writeln!(
        writer,
        "{:>10} {:>10} {:>8}{} {:>12} {:>10}  ({})",
        "l1",
        "l2",
        "score",
        format_spread((tuned.holdout.get_score_count() > 1).then_some("spread")),
        "active",
        "iterations",
        tuned.describe_score()
    )?;
    for (index, candidate) in tuned.candidates.iter().enumerate() {
        let (penalty, score) = (candidate.penalty, 100.0 * candidate.score);
        let spread = candidate.standard_deviation.map(|spread| format!("{:.2}", 100.0 * spread));
        let spread = format_spread(spread.as_deref());
        let best_marker = if index == tuned.best_index { "  best" } else { "" };
        writeln!(
            writer,
            "{:>10} {:>10} {score:>8.2}{spread} {:>12} {:>10}{best_marker}",
            penalty.l1, penalty.l2, candidate.nonzero_count, candidate.iteration_count
        )?;
    }
    Ok(())
}
