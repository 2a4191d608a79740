//! Progress reporting for training runs.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use chaincrf::eval::Report;
use chaincrf::report::History;
use chaincrf::train::{Event, Iteration, Reason, StartInfo, TrainingResult};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use serde::Serialize;

use super::json_log::JsonLog;
use crate::args::flag_names::format_flag;
use crate::error::{CliResult, print_to_stderr};
use crate::{mapped_inputs, signals};

/// The start time of the process. The entry point initialises it before parsing arguments.
pub static PROCESS_START_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The minimum interval between progress lines when standard error is not a terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(1);

/// The weight of the latest iteration in the average duration of an iteration.
const ITERATION_TIME_SMOOTHING: f64 = 0.25;

/// Formats `count` with `noun`, pluralised as needed: "1 token", "2,000 tokens".
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count as u64), if count == 1 { "" } else { "s" })
}

/// Formats `gap` as a clause of a progress line.
fn format_gap(gap: Option<f64>) -> String {
    gap.map(|gap| format!(", gap {gap:.1e}")).unwrap_or_default()
}

/// The overall scores on the development data.
#[derive(Serialize)]
struct DevScores {
    token_accuracy: f64,
    sequence_accuracy: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    f1: Option<f64>,
}

impl DevScores {
    fn from_report(report: &Report) -> Self {
        let Report { token_accuracy, sequence_accuracy, .. } = *report;
        Self {
            token_accuracy,
            sequence_accuracy,
            f1: report.entities.as_ref().map(|entities| entities.overall.f1),
        }
    }

    fn format_summary(&self) -> String {
        let f1 = self.f1.map(|f1| format!(", F1 {:.2}", 100.0 * f1)).unwrap_or_default();
        format!("dev accuracy {:.2}%{f1}", 100.0 * self.token_accuracy)
    }
}

/// One line of the `--log-json` output.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum LogRecord<'a> {
    Start {
        #[serde(flatten)]
        start: &'a StartInfo,
        #[serde(rename = "why", skip_serializing_if = "Option::is_none")]
        selection_reason: Option<&'a str>,
    },
    Note {
        message: &'a str,
    },
    Iteration {
        iteration: usize,
        #[serde(flatten)]
        state: Iteration,
        #[serde(skip_serializing_if = "Option::is_none")]
        dev: Option<DevScores>,
        seconds: f64,
    },
    Done {
        reason: Reason,
        #[serde(rename = "iterations")]
        iteration_count: usize,
        objective: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        gap: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        dev: Option<DevScores>,
        seconds: f64,
    },
}

/// Prints training events to standard error, and writes them to the JSON log.
pub struct ProgressReporter {
    log: Option<JsonLog>,
    /// The record of events for `--report`.
    pub history: Option<History>,
    /// Whether this is rank 0. The other ranks print nothing.
    is_root: bool,
    is_quiet: bool,
    progress_bar: ProgressBar,
    next_line_time: Instant,
    iteration_limit: Option<usize>,
    iteration_start_time: Instant,
    /// The exponential moving average of the duration of an iteration.
    seconds_per_iteration: f64,
    announced_backend: Option<&'static str>,
    dev_summary: String,
}

impl ProgressReporter {
    /// `iteration_limit` is the maximum number of iterations, and sets the progress bar's length.
    pub fn new(
        log: Option<JsonLog>,
        is_root: bool,
        is_quiet: bool,
        iteration_limit: Option<usize>,
    ) -> Self {
        let is_quiet = is_quiet || !is_root;
        let (progress_bar, template) = match iteration_limit {
            _ if is_quiet || !io::stderr().is_terminal() => (ProgressBar::hidden(), ""),
            Some(iteration_limit) => (
                ProgressBar::new(iteration_limit as u64),
                "{bar:20} {elapsed} iteration {pos}/{len}: {wide_msg}",
            ),
            None => (ProgressBar::new_spinner(), "{spinner} {elapsed} iteration {pos}: {wide_msg}"),
        };
        progress_bar.set_style(
            ProgressStyle::with_template(template).expect("the templates are well formed"),
        );
        Self {
            log,
            history: None,
            is_root,
            is_quiet,
            progress_bar,
            next_line_time: Instant::now(),
            iteration_limit,
            iteration_start_time: Instant::now(),
            seconds_per_iteration: 0.0,
            announced_backend: None,
            dev_summary: String::new(),
        }
    }

    fn write_log_record(&mut self, record: &LogRecord<'_>) {
        let iteration = match record {
            LogRecord::Iteration { iteration, .. } => Some(*iteration),
            _ => None,
        };
        self.log.iter_mut().for_each(|log| log.write_record(record, iteration));
    }

    pub fn print_message(&self, message: impl std::fmt::Display) {
        if !self.is_quiet {
            self.progress_bar.suspend(|| print_to_stderr(message));
        }
    }

    fn report_note(&mut self, message: &str) {
        self.write_log_record(&LogRecord::Note { message });
        self.print_message(format_args!("note: {message}"));
    }

    /// Records the end of `iteration`, and formats the time that `remaining_iterations` will take.
    fn format_time_left(
        &mut self,
        iteration: usize,
        remaining_iterations: Option<usize>,
    ) -> String {
        let seconds = std::mem::replace(&mut self.iteration_start_time, Instant::now())
            .elapsed()
            .as_secs_f64();
        self.seconds_per_iteration +=
            ITERATION_TIME_SMOOTHING * (seconds - self.seconds_per_iteration);
        let Some(remaining_iterations) = remaining_iterations else { return String::new() };
        let allowed_iterations =
            self.iteration_limit.unwrap_or(usize::MAX).saturating_sub(iteration);
        match self.seconds_per_iteration * remaining_iterations.min(allowed_iterations) as f64 {
            seconds @ ..120.0 => format!(", about {} s left", seconds.ceil()),
            seconds => format!(", about {} min left", (seconds / 60.0).round()),
        }
    }

    pub fn handle_event(&mut self, event: Event<'_>) -> ControlFlow<()> {
        mapped_inputs::exit_if_corpus_changed();
        self.history.iter_mut().for_each(|history| history.record_event(event));
        match event {
            Event::Warning(warning) => {
                let message = &warning.to_message().render(format_flag);
                self.write_log_record(&LogRecord::Note { message });
                if self.is_root {
                    self.progress_bar
                        .suspend(|| print_to_stderr(format_args!("warning: {message}")));
                }
            }
            Event::Note(note) => self.report_note(&note.to_string()),
            Event::Start(start) => {
                let reason =
                    start.selection_reason.as_ref().map(|reason| reason.render(format_flag));
                self.write_log_record(&LogRecord::Start {
                    start,
                    selection_reason: reason.as_deref(),
                });
                if self.announced_backend.replace(start.backend) != Some(start.backend) {
                    let counts = [
                        format_count(start.sequence_count, "sequence"),
                        format_count(start.token_count, "token"),
                        format_count(start.label_count, "label"),
                        format_count(start.attribute_count, "attribute"),
                        format_count(start.weight_count, "weight"),
                    ];
                    self.print_message(counts.join(", "));
                    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                    self.print_message(format_args!(
                        "backend {} ({}){reason}",
                        start.backend, start.device
                    ));
                }
            }
            Event::Iteration(progress, report) => {
                let (iteration, state, dev) =
                    (progress.iteration, progress.metrics, report.map(DevScores::from_report));
                if let Some(dev) = &dev {
                    self.dev_summary = format!(", {}", dev.format_summary());
                }
                self.write_log_record(&LogRecord::Iteration {
                    iteration,
                    state,
                    dev,
                    seconds: PROCESS_START_TIME.elapsed().as_secs_f64(),
                });
                let message = format!(
                    "objective {:.3}{}{}, {} active{}",
                    state.objective,
                    format_gap(state.gap),
                    self.format_time_left(iteration, state.remaining_iterations),
                    HumanCount(state.nonzero_count as u64),
                    self.dev_summary
                );
                if self.progress_bar.is_hidden() && Instant::now() >= self.next_line_time {
                    self.next_line_time = Instant::now() + LINE_INTERVAL;
                    self.print_message(format_args!("iteration {iteration}: {message}"));
                }
                self.progress_bar.set_position(iteration as u64);
                self.progress_bar.set_message(message);
            }
        }
        if signals::is_stop_requested() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// Reports the termination reason, and closes the log. `saved_path` is the file that has the
    /// model, if it was saved.
    pub fn report_completion(
        &mut self,
        trained: &TrainingResult,
        saved_path: Option<&Path>,
    ) -> CliResult {
        let TrainingResult { reason, iterations: iteration_count, objective, gap, .. } = *trained;
        let (dev, seconds) = (
            trained.dev.as_ref().map(DevScores::from_report),
            PROCESS_START_TIME.elapsed().as_secs_f64(),
        );
        let scores =
            dev.as_ref().map(|dev| format!(", {}", dev.format_summary())).unwrap_or_default();
        self.write_log_record(&LogRecord::Done {
            reason,
            iteration_count,
            objective,
            gap,
            dev,
            seconds,
        });
        self.progress_bar.finish_and_clear();
        let (status, is_incomplete) = match reason {
            Reason::Converged => ("converged", false),
            Reason::ToleranceReached => ("reached the tolerance", false),
            Reason::MaxIterations => ("reached the iteration limit", false),
            Reason::EarlyStopping => ("stopped early", false),
            Reason::Stalled => ("stalled", true),
            Reason::Diverged => ("diverged", true),
            Reason::Interrupted => ("interrupted", true),
            Reason::DeviceLost => ("lost the GPU device", true),
        };
        self.is_quiet &= !is_incomplete;
        let iterations = format_count(iteration_count, "iteration");
        self.print_message(format_args!(
            "{status} after {iterations} in {seconds:.2} s: objective {objective:.3}{}{scores}",
            format_gap(gap)
        ));
        if let Some(path) = saved_path {
            let subject = if is_incomplete { "the last accepted point" } else { "the model" };
            self.print_message(format_args!("saved {subject} to {}", path.display()));
        }
        self.close_log()
    }

    /// Removes the progress bar and closes the log. Returns the error that ended the log, if any.
    pub fn close_log(&mut self) -> CliResult {
        self.progress_bar.finish_and_clear();
        Ok(self.log.take().map_or(Ok(()), JsonLog::close)?)
    }
}
