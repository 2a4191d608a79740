//! The events that a training run reports to its caller.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use serde::Serialize;

use crate::backend::Penalty;
use crate::eval::Report;
use crate::labels::ConfusableLabels;
use crate::optimiser::core::Reason;
use crate::optimiser::core::options::{Algorithm, Options};
use crate::optimiser::driver::training_loop::Progress;
use crate::support::message::message;
use crate::{Message, Parameter, Result};

/// The size of a training job, and the backend that runs it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct StartInfo {
    /// The number of training sequences.
    #[serde(rename = "sequences")]
    pub sequence_count: usize,
    /// The number of training tokens.
    #[serde(rename = "tokens")]
    pub token_count: usize,
    /// The number of distinct labels.
    #[serde(rename = "labels")]
    pub label_count: usize,
    /// The number of distinct node attributes plus distinct edge attributes.
    #[serde(rename = "attributes")]
    pub attribute_count: usize,
    /// The number of trainable weights.
    #[serde(rename = "weights")]
    pub weight_count: usize,
    /// `cpu`, `gpu` or `scalar`.
    pub backend: &'static str,
    /// A human-readable description of the device.
    pub device: String,
    /// The reason that automatic selection chose the backend.
    #[serde(skip)]
    pub selection_reason: Option<Message>,
}

/// An event passed to the callback of [`Trainer::train_with`](super::Trainer::train_with).
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// Training starts, or continues on the CPU after a GPU failure.
    Start(&'a StartInfo),
    /// An iteration completed. The report is present if the development data was evaluated.
    Iteration(&'a Progress<'a>, Option<&'a Report>),
    /// The data or the parameters are valid, but probably not what the user intended.
    Warning(&'a Warning),
    /// A status update that needs no action.
    Note(Note<'a>),
}

/// Receives events, and may stop training after an iteration.
pub(super) type EventHandler<'a> = dyn FnMut(Event<'_>) -> Result<ControlFlow<Reason>> + 'a;

/// The content of an [`Event::Warning`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Warning {
    /// A checkpoint could not be written. Training continues.
    CheckpointNotSaved,
    /// Two labels differ only in invisible characters.
    ConfusableLabels(ConfusableLabels),
    /// Every labelled token has the same label.
    SingleLabel,
    /// The L1 penalty has removed the weight of every attribute.
    NoAttributeWeights,
    /// The algorithm cannot centre its penalties on the initial weights, and only starts from them.
    PriorUnsupported(Algorithm),
    /// The template has no `B` line, so the model labels each token independently.
    NoTransitions,
    /// The gold labels of some training sequences are invalid in the label scheme.
    SchemeViolations {
        /// The number of such sequences.
        sequence_count: usize,
    },
    /// Training ended with [`Reason::Stalled`].
    Stalled {
        /// The parameter that is the most likely cause.
        parameter: Parameter,
    },
    /// Training ended with [`Reason::Diverged`].
    Diverged {
        /// The parameter that is the most likely cause.
        parameter: Parameter,
    },
    /// Another tool's stopping rule ended training while the objective was still decreasing.
    StoppedBeforeOptimum {
        /// The relative decrease of the objective over the last iterations.
        relative_decrease: f64,
    },
}

impl Warning {
    /// Returns the warning for a run with `options` that ended for `reason`, if it needs one.
    pub(super) fn from_reason(reason: Reason, options: &Options) -> Option<Self> {
        let parameter = match options.algorithm {
            Algorithm::Rprop => Parameter::StepMax,
            Algorithm::Bcd => Parameter::Kappa,
            algorithm if !algorithm.is_quasi_newton() => Parameter::Eta,
            _ if reason == Reason::Diverged && options.eta.is_some() => Parameter::Eta,
            _ if reason == Reason::Diverged => Parameter::MaxIterations,
            _ if options.max_linesearch.is_some() => Parameter::MaxLinesearch,
            _ if options.get_target_gap().is_some() => Parameter::Gap,
            _ => Parameter::Tolerance,
        };
        match reason {
            Reason::Stalled => Some(Self::Stalled { parameter }),
            Reason::Diverged => Some(Self::Diverged { parameter }),
            _ => None,
        }
    }

    /// Returns the text of the warning.
    pub fn to_message(&self) -> Message {
        match self {
            Self::CheckpointNotSaved => {
                "the checkpoint could not be written; training continues without it".into()
            }
            Self::ConfusableLabels(labels) => labels.to_message(),
            Self::SingleLabel => message![
                "the training data has only one label; if the labels are in another column, pass ",
                Parameter::LabelColumn
            ],
            Self::NoAttributeWeights => message![
                Parameter::L1,
                " is so high that every attribute weight is 0, so the model ignores its input; lower it"
            ],
            Self::PriorUnsupported(algorithm) => message![
                Parameter::Algorithm.with_value(algorithm),
                " does not support ",
                Parameter::InitAs.with_value("prior"),
                ", so the model will forget what the new data lacks; use ",
                Parameter::Algorithm.with_value("auto"),
                ", or pass ",
                Parameter::InitAs.with_value("start")
            ],
            Self::NoTransitions => Message::from(
                "the model has no transitions between labels; add a `B` line to the template to \
                 enable them",
            ),
            &Self::Stalled { parameter: parameter @ (Parameter::Gap | Parameter::Tolerance) } => {
                message![
                    "training stalled at the limit of 32-bit precision; raise ",
                    parameter,
                    " or ",
                    Parameter::L2,
                    ", or centre and scale the attribute values"
                ]
            }
            Self::Stalled { parameter: Parameter::MaxLinesearch } => message![
                "training stalled because no trial of the line search lowered the objective; raise ",
                Parameter::MaxLinesearch
            ],
            &Self::Stalled { parameter } => message![
                "training stalled short of the optimum; change ",
                parameter,
                ", or use ",
                Parameter::Algorithm.with_value(Algorithm::Auto)
            ],
            &Self::Diverged { parameter } => message![
                "training diverged: the objective is above its value at zero weights; ",
                if parameter == Parameter::MaxIterations { "raise " } else { "lower " },
                parameter
            ],
            Self::StoppedBeforeOptimum { relative_decrease } => Message::from(format!(
                "the stopping rule ended training far from the optimum: the last iterations still \
                 lowered the objective by {:.1}%",
                100.0 * relative_decrease
            )),
            Self::SchemeViolations { sequence_count } => message![
                format!(
                    "the labels of {sequence_count} of the training sequences violate the model's "
                ),
                Parameter::Scheme,
                ", so the model cannot predict them"
            ],
        }
    }
}

/// The content of an [`Event::Note`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Note<'a> {
    /// Training resumes from this checkpoint file.
    Resuming(&'a Path),
    /// Resuming was requested, but this checkpoint file does not exist.
    CheckpointMissing(&'a Path),
    /// Early stopping keeps the weights of this iteration, rather than those of the last one.
    KeepingIteration(usize),
    /// Tuning has evaluated one candidate on one fold.
    CandidateScored {
        /// The penalties of the candidate.
        penalty: Penalty,
        /// Its [score](Report::get_primary_score) on the held-out data.
        score: f64,
    },
    /// Cross-validation has evaluated one fold.
    FoldScored {
        /// The index of the fold, from 0.
        fold_index: usize,
        /// Its [score](Report::get_primary_score) on the held-out data.
        score: f64,
    },
    /// The best candidate is on the boundary of the grid, so tuning adds this one beyond it.
    ExtendingGrid(Penalty),
    /// The best candidate is on the boundary of the grid, which tuning does not extend further.
    BestOnBoundary,
}

impl fmt::Display for Note<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Resuming(path) => write!(f, "resuming from {}", path.display()),
            Self::CheckpointMissing(path) => {
                let path = path.display();
                write!(f, "{path} does not exist yet, so training starts from the beginning")
            }
            Self::KeepingIteration(iteration) => {
                write!(
                    f,
                    "keeping iteration {iteration}, which scored best on the development data"
                )
            }
            Self::CandidateScored { penalty: Penalty { l1, l2 }, score } => {
                write!(f, "l1 {l1}, l2 {l2}: held-out score {:.2}%", 100.0 * score)
            }
            Self::FoldScored { fold_index, score } => {
                write!(f, "fold {}: held-out score {:.2}%", fold_index + 1, 100.0 * score)
            }
            Self::ExtendingGrid(Penalty { l1, l2 }) => write!(
                f,
                "the best candidate is on the boundary of the grid, which is extended to l1 {l1}, l2 {l2}"
            ),
            Self::BestOnBoundary => f.write_str(
                "the best candidate is on the boundary of the grid, so a better one may lie beyond it",
            ),
        }
    }
}
