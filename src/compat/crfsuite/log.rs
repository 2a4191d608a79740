//! CRFsuite's training log, with the values in it as typed events.

use std::ops::ControlFlow;

use super::{Method, Parameters};
use crate::interop::crfsuite::Performance;
use crate::train::{Iteration, Reason, Warning};

/// The argument of a log callback.
#[derive(Debug, Clone, PartialEq)]
pub enum LogMessage {
    /// Text with CRFsuite's granularity, which is one line or one progress bar mark, and the event
    /// that it marks, if any.
    Text(String, Option<LogEvent>),
    /// A warning, which is not part of CRFsuite's log.
    Warning(Warning),
}

/// A point in the log. The variants are in order of occurrence.
#[derive(Debug, Clone, PartialEq)]
pub enum LogEvent {
    /// The first line.
    Start,
    /// A mark of the progress bar.
    FeatureProgress {
        /// The progress of feature generation, from 0 to 100.
        percent: usize,
    },
    /// The last line about feature generation.
    FeaturesGenerated {
        /// The number of trainable weights.
        feature_count: usize,
        /// The duration of feature generation.
        seconds: f64,
    },
    /// The first line of the first iteration.
    OptimisationStarted,
    /// The last line of an iteration.
    IterationCompleted(Box<IterationRecord>),
    /// The line with the duration of training.
    OptimisationEnded {
        /// That duration, including feature generation.
        seconds: f64,
    },
    /// The first line about storing the model.
    StoringStarted,
    /// The last line.
    StoringEnded {
        /// The duration of storing the model.
        seconds: f64,
    },
}

/// The values that the log shows for one iteration.
#[derive(Debug, Clone, PartialEq)]
pub struct IterationRecord {
    /// The algorithm, which determines the metrics that the log shows.
    pub method: Method,
    /// The 1-based iteration number.
    pub number: usize,
    /// The objective and other metrics.
    pub metrics: Iteration,
    /// The number of objective evaluations in this iteration.
    pub trial_count: usize,
    /// The duration of the iteration, including the evaluation of the holdout group.
    pub seconds: f64,
    /// The scores on the holdout group, if there is one.
    pub performance: Option<Performance>,
}

/// Sends the log to a callback, and records a request to stop.
pub(super) struct Log<'a> {
    callback: &'a mut dyn FnMut(LogMessage) -> ControlFlow<()>,
    pub(super) is_stop_requested: bool,
}

impl<'a> Log<'a> {
    pub(super) fn new(callback: &'a mut dyn FnMut(LogMessage) -> ControlFlow<()>) -> Self {
        Self { callback, is_stop_requested: false }
    }

    pub(super) fn send_message(&mut self, message: LogMessage) {
        self.is_stop_requested |= (self.callback)(message).is_break();
    }

    /// Sends each line of `text`.
    pub(super) fn write_lines(&mut self, text: &str) {
        for line in text.split_inclusive('\n') {
            self.send_message(LogMessage::Text(line.into(), None));
        }
    }

    pub(super) fn write_event(&mut self, text: impl Into<String>, event: LogEvent) {
        self.send_message(LogMessage::Text(text.into(), Some(event)));
    }

    /// Logs the `feature.*` parameters if `is_feature_section` is set, and the others if not.
    fn write_parameters(&mut self, parameters: &Parameters, is_feature_section: bool) {
        for parameter in parameters.as_slice() {
            let name = match (parameters.get_method(), parameter.name) {
                (Method::Lbfgs, "period") => "stop",
                (_, "max_linesearch") => "linesearch.max_iterations",
                (_, name) => name,
            };
            if name.starts_with("feature.") == is_feature_section {
                self.write_lines(&format!("{name}: {}\n", parameter.value));
            }
        }
    }

    /// Logs the sections before feature generation. `holdout_group` counts from 0.
    pub(super) fn write_start(&mut self, parameters: &Parameters, holdout_group: Option<i32>) {
        if let Some(group) = holdout_group {
            self.write_event(format!("Holdout group: {}\n", i64::from(group) + 1), LogEvent::Start);
            self.write_lines("\nFeature generation\n");
        } else {
            self.write_event("Feature generation\n", LogEvent::Start);
        }
        self.write_lines("type: CRF1d\n");
        self.write_parameters(parameters, true);
    }

    /// Logs the result of feature generation, and the parameters of the algorithm.
    pub(super) fn write_features(
        &mut self,
        parameters: &Parameters,
        feature_count: usize,
        seconds: f64,
    ) {
        for percent in (0..=100).step_by(2) {
            let mark = if percent % 10 == 0 { (percent / 10).to_string() } else { ".".into() };
            self.write_event(mark, LogEvent::FeatureProgress { percent });
        }
        self.write_lines(&format!("\nNumber of features: {feature_count}\n"));
        let event = LogEvent::FeaturesGenerated { feature_count, seconds };
        self.write_event(format!("Seconds required: {seconds:.3}\n"), event);
        self.write_lines(match parameters.get_method() {
            Method::Lbfgs => "\nL-BFGS optimization\n",
            Method::L2sgd => "\nStochastic Gradient Descent (SGD)\n",
            Method::Ap => "\nAveraged perceptron\n",
            Method::Pa => "\nPassive Aggressive\n",
            Method::Arow => "\nAdaptive Regularization of Weights (AROW)\n",
        });
        self.write_parameters(parameters, false);
        self.write_lines("\n");
    }

    /// Logs an iteration over `sequence_count` training sequences.
    pub(super) fn write_iteration(&mut self, record: IterationRecord, sequence_count: usize) {
        let IterationRecord { method, number, metrics, trial_count, seconds, .. } = record;
        let unit = if method == Method::L2sgd { "Epoch" } else { "Iteration" };
        let heading = format!("***** {unit} #{number} *****\n");
        self.send_message(LogMessage::Text(
            heading,
            (number == 1).then_some(LogEvent::OptimisationStarted),
        ));
        let (loss, norm, step) =
            (metrics.objective, metrics.weight_norm, metrics.step.unwrap_or(0.0));
        self.write_lines(&match method {
            Method::Lbfgs => format!(
                "Loss: {loss:.6}\nFeature norm: {norm:.6}\nError norm: {:.6}\nActive features: {}\n\
                 Line search trials: {trial_count}\nLine search step: {step:.6}\n",
                metrics.gradient_norm.unwrap_or(0.0),
                metrics.nonzero_count,
            ),
            Method::L2sgd => format!(
                "Loss: {loss:.6}\nFeature L2-norm: {norm:.6}\nLearning rate (eta): {step:.6}\n\
                 Total number of feature updates: {}\n",
                number * sequence_count,
            ),
            _ => format!("Loss: {loss:.6}\nFeature norm: {norm:.6}\n"),
        });
        self.write_lines(&format!("Seconds required for this iteration: {seconds:.3}\n"));
        for line in record.performance.iter().flat_map(Performance::format_lines) {
            self.send_message(LogMessage::Text(line, None));
        }
        self.write_event("\n", LogEvent::IterationCompleted(Box::new(record)));
    }

    pub(super) fn write_termination(
        &mut self,
        method: Method,
        reason: Reason,
        objective: f64,
        seconds: f64,
    ) {
        self.write_lines(&format_termination(method, reason, objective));
        let line = format!("Total seconds required for training: {seconds:.3}\n");
        self.write_event(line, LogEvent::OptimisationEnded { seconds });
        self.write_lines("\n");
    }
}

fn format_termination(method: Method, reason: Reason, objective: f64) -> String {
    let explanation = match reason {
        Reason::Converged | Reason::ToleranceReached => "with the stopping criteria",
        Reason::MaxIterations => "with the maximum number of iterations",
        Reason::Stalled => "without finding a lower loss",
        Reason::Diverged => "with a loss above its initial value",
        _ => "on request",
    };
    match method {
        Method::Lbfgs => format!("L-BFGS terminated {explanation}\n"),
        Method::L2sgd => format!("SGD terminated {explanation}\nLoss: {objective:.6}\n"),
        _ if reason == Reason::Converged => "Terminated with the stopping criterion\n\n".into(),
        _ => String::new(),
    }
}
