//! The progress output and Ctrl-C handling of the Wapiti and CRF++ training commands.

use std::ops::ControlFlow;

use chaincrf::compat::{StoppingRule, train_with_rule};
use chaincrf::corpus::Corpus;
use chaincrf::eval::Report;
use chaincrf::train::{Event, Progress, StartInfo, Trainer, TrainingResult, Warning};

use crate::args::flag_names::format_flag;
use crate::error::{CliResult, print_to_stderr};
use crate::signals::{install_stop_handlers, is_stop_requested};

/// A tool's progress output.
pub trait TrainingLog {
    /// The flags that make training continue until convergence.
    const CONVERGENCE_FLAGS: &'static str;

    fn print_start(&mut self, start: &StartInfo);

    fn print_iteration(&mut self, progress: &Progress<'_>, report: &Report);
}

/// Runs [`train_with_rule`], and prints its events to `log`.
pub fn train_with_log<L: TrainingLog>(
    trainer: Trainer,
    corpus: &Corpus,
    mut rule: impl StoppingRule,
    mut log: L,
) -> CliResult<TrainingResult> {
    install_stop_handlers();
    Ok(train_with_rule(trainer, corpus, &mut rule, &mut |event| {
        match event {
            Event::Start(start) => log.print_start(start),
            Event::Iteration(progress, Some(report)) => log.print_iteration(progress, report),
            Event::Warning(warning) => {
                let mut text = warning.to_message().render(format_flag);
                if let Warning::StoppedBeforeOptimum { .. } = warning {
                    text += &format!("; pass {} to continue", L::CONVERGENCE_FLAGS);
                }
                print_to_stderr(format_args!("note: {text}"));
            }
            Event::Iteration(_, None) | Event::Note(_) => {}
        }
        if is_stop_requested() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?)
}
