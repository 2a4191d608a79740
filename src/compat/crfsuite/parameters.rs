//! CRFsuite's training parameters, and their conversion to [`Options`] and [`Space`].

use std::fmt;
use std::str::FromStr;

use crate::model::{ModelKind, Pairs, Space};
use crate::train::{Algorithm, MAX_HISTORY, Options};
use crate::{Error, Parameter, Result};

/// One of CRFsuite's training algorithms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Method {
    /// `lbfgs`. It maps to [`Algorithm::Auto`], which reaches the same optimum faster.
    #[default]
    Lbfgs,
    /// `l2sgd`
    L2sgd,
    /// `ap`, the averaged perceptron.
    Ap,
    /// `pa`, passive-aggressive.
    Pa,
    /// `arow`
    Arow,
}

use Method::{Ap, Arow, L2sgd, Lbfgs, Pa};
use Value::{Flag, Float, Int, Text};

/// Formats the algorithm's long name.
impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            ["lbfgs", "l2sgd", "averaged-perceptron", "passive-aggressive", "arow"][*self as usize],
        )
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "lbfgs" => Lbfgs,
            "l2sgd" => L2sgd,
            "ap" | "averaged-perceptron" => Ap,
            "pa" | "passive-aggressive" => Pa,
            "arow" => Arow,
            _ => {
                return Err(Error::data(format!(
                    "unknown algorithm {name:?}; expected lbfgs, l2sgd, ap, pa or arow"
                )));
            }
        })
    }
}

/// The value of a parameter. A parameter keeps the type of its default.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value {
    /// A count.
    Int(i64),
    /// A real number.
    Float(f64),
    /// A boolean, which CRFsuite writes as 0 or 1.
    Flag(bool),
    /// The name of a line search.
    Text(&'static str),
}

/// Formats the value as in CRFsuite's log.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Int(value) => write!(f, "{value}"),
            Float(value) => write!(f, "{value:.6}"),
            Flag(value) => write!(f, "{}", u8::from(value)),
            Text(value) => f.write_str(value),
        }
    }
}

/// A parameter and its current value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ParameterEntry {
    /// The name, as given to `crfsuite learn -p`.
    pub name: &'static str,
    /// The current value.
    pub value: Value,
    /// The help text.
    pub help: &'static str,
    /// Whether the value was set, rather than being the default.
    is_explicit: bool,
}

const ALL_METHODS: &[Method] = &[Lbfgs, L2sgd, Ap, Pa, Arow];
const LINE_SEARCHES: [&str; 3] = ["MoreThuente", "Backtracking", "StrongBacktracking"];
const EPOCHS_HELP: &str = "The maximum number of epochs.";
const DELTA_HELP: &str =
    "Stop when the loss decreases by less than this fraction over `period` iterations.";

/// Each parameter as `(algorithms, name, default, help)`, in CRFsuite's order.
#[rustfmt::skip]
const PARAMETER_DEFINITIONS: &[(&[Method], &str, Value, &str)] = &[
    (ALL_METHODS, "feature.minfreq", Float(0.0), "Remove the features whose frequency is below this value."),
    (ALL_METHODS, "feature.possible_states", Flag(false), "Create a weight for every attribute-label pair, including unseen pairs."),
    (ALL_METHODS, "feature.possible_transitions", Flag(false), "Create a weight for every pair of labels, including unseen pairs."),
    (&[Lbfgs], "c1", Float(0.0), "The L1 penalty: the coefficient of the sum of absolute weights."),
    (&[Lbfgs, L2sgd], "c2", Float(1.0), "The L2 penalty: the coefficient of the sum of squared weights."),
    (&[Lbfgs], "max_iterations", Int(i32::MAX as i64), "The maximum number of iterations."),
    (&[L2sgd], "max_iterations", Int(1000), EPOCHS_HELP),
    (&[Lbfgs], "num_memories", Int(6), "The number of correction pairs that approximate the inverse Hessian."),
    (&[Lbfgs], "epsilon", Float(1e-5), "Stop when the gradient norm is below this fraction of the weight norm."),
    (&[Lbfgs, L2sgd], "period", Int(10), "The number of iterations over which `delta` is measured."),
    (&[Lbfgs], "delta", Float(1e-5), DELTA_HELP),
    (&[L2sgd], "delta", Float(1e-6), DELTA_HELP),
    (&[Lbfgs], "linesearch", Text(LINE_SEARCHES[0]), "MoreThuente, Backtracking or StrongBacktracking. All reach the same optimum, and chaincrf uses the same line search for each."),
    (&[Lbfgs], "max_linesearch", Int(20), "The maximum number of trials per line search."),
    (&[L2sgd], "calibration.eta", Float(0.1), "The learning rate that calibration tries first."),
    (&[L2sgd], "calibration.rate", Float(2.0), "The ratio between the learning rates that calibration tries."),
    (&[L2sgd], "calibration.samples", Int(1000), "The number of sequences that calibration uses."),
    (&[L2sgd], "calibration.candidates", Int(10), "The number of loss-reducing learning rates that calibration compares."),
    (&[L2sgd], "calibration.max_trials", Int(20), "The maximum number of learning rates that calibration tries."),
    (&[Pa], "type", Int(1), "0 for no slack, 1 for PA-I, 2 for PA-II."),
    (&[Pa], "c", Float(1.0), "The aggressiveness of PA-I and PA-II."),
    (&[Pa], "error_sensitive", Flag(true), "Require a margin that increases with the number of incorrect labels."),
    (&[Pa], "averaging", Flag(true), "Average the weights over all updates."),
    (&[Arow], "variance", Float(1.0), "The initial variance of each weight."),
    (&[Arow], "gamma", Float(1.0), "The trade-off between the loss and the change in the weights."),
    (&[Ap, Pa, Arow], "max_iterations", Int(100), EPOCHS_HELP),
    (&[Ap, Pa, Arow], "epsilon", Float(0.0), "Stop when the mean loss per sequence is at most this value."),
];

/// Returns CRFsuite's name for `parameter`, if it has an equivalent.
pub fn find_parameter_name(parameter: Parameter) -> Option<&'static str> {
    Some(match parameter {
        Parameter::MinCount => "feature.minfreq",
        Parameter::L1 => "c1",
        Parameter::L2 => "c2",
        Parameter::Tolerance => "delta",
        Parameter::History => "num_memories",
        Parameter::CalibrationEta => "calibration.eta",
        Parameter::CalibrationRate => "calibration.rate",
        Parameter::CalibrationSamples => "calibration.samples",
        Parameter::CalibrationCandidates => "calibration.candidates",
        Parameter::CalibrationMaxTrials => "calibration.max_trials",
        Parameter::PaType => "type",
        Parameter::Cost => "c",
        Parameter::MaxIterations
        | Parameter::MaxLinesearch
        | Parameter::Period
        | Parameter::ErrorSensitive
        | Parameter::Averaging
        | Parameter::Variance
        | Parameter::Gamma => parameter.get_name(),
        _ => return None,
    })
}

/// An algorithm, and the values of its parameters.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameters {
    method: Method,
    entries: Vec<ParameterEntry>,
}

impl Parameters {
    /// Creates the default parameters of `method`.
    pub fn new(method: Method) -> Self {
        let definitions =
            PARAMETER_DEFINITIONS.iter().filter(|(methods, ..)| methods.contains(&method));
        Self {
            method,
            entries: definitions
                .map(|&(_, name, value, help)| ParameterEntry {
                    name,
                    value,
                    help,
                    is_explicit: false,
                })
                .collect(),
        }
    }

    /// Returns the algorithm.
    pub fn get_method(&self) -> Method {
        self.method
    }

    /// Returns the algorithm's parameters, in CRFsuite's order.
    pub fn as_slice(&self) -> &[ParameterEntry] {
        &self.entries
    }

    fn find_index(&self, name: &str) -> Result<usize> {
        let make_error = || Error::data(format!("{} has no parameter {name:?}", self.method));
        self.entries.iter().position(|parameter| parameter.name == name).ok_or_else(make_error)
    }

    /// Returns the parameter `name`. Fails if the algorithm has no such parameter.
    pub fn get(&self, name: &str) -> Result<ParameterEntry> {
        Ok(self.entries[self.find_index(name)?])
    }

    /// Parses `text` and sets the parameter `name`. As in CRFsuite, an integer parameter truncates
    /// a fractional value.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let index = self.find_index(name)?;
        let value = &mut self.entries[index].value;
        let number = text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        // CRFsuite's users set a negative `feature.minfreq` to keep features with negative values.
        let number = number.filter(|&number| number >= 0.0 || name == "feature.minfreq");
        let parsed = match value {
            Int(_) => number.map(|number| Int(number as i64)),
            Float(_) => number.map(Float),
            Flag(_) => number.map(|number| Flag(number >= 1.0)),
            Text(_) => LINE_SEARCHES.into_iter().find(|known| *known == text).map(Text),
        };
        *value = parsed.ok_or_else(|| {
            let expected = match value {
                Text(_) => format!("one of {}", LINE_SEARCHES.join(", ")),
                _ => "a number of 0 or more".into(),
            };
            Error::data(format!("the parameter {name} must be {expected}, not {text:?}"))
        })?;
        self.entries[index].is_explicit = true;
        Ok(())
    }

    /// Returns only the parameters that were set.
    pub fn select_explicit(&self) -> Self {
        let entries = self.entries.iter().copied().filter(|entry| entry.is_explicit).collect();
        Self { method: self.method, entries }
    }

    /// Returns the value of the numeric parameter `name`, if the algorithm has it.
    pub fn get_number(&self, name: &str) -> Option<f64> {
        match self.get(name).ok()?.value {
            Int(value) => Some(value as f64),
            Float(value) => Some(value),
            Flag(value) => Some(value.into()),
            Text(_) => None,
        }
    }

    /// Returns `feature.minfreq`, the frequency below which
    /// [`CrfsuiteTrainer`](super::CrfsuiteTrainer) removes a feature.
    pub(crate) fn get_min_frequency(&self) -> f64 {
        self.get_number("feature.minfreq").unwrap_or(0.0)
    }

    /// Returns CRFsuite's feature space, before `feature.minfreq` is applied.
    pub fn to_space(&self) -> Space {
        let is_enabled =
            |name| self.get_number(name) == Some(1.0) && self.get_min_frequency() <= 0.0;
        let select_pairs = |name| if is_enabled(name) { Pairs::All } else { Pairs::Seen };
        Space {
            kind: ModelKind::Crf,
            features: select_pairs("feature.possible_states"),
            transitions: Some(select_pairs("feature.possible_transitions")),
            boundaries: false,
        }
    }

    /// Converts the algorithm, the penalties and the stopping criteria to validated [`Options`].
    pub fn to_options(&self) -> Result<Options> {
        let get_number = |name| self.get_number(name);
        let get_count = |name| get_number(name).map(|value| value as usize);
        let get_flag = |name| get_number(name).map(|value| value != 0.0);
        let period = get_count("period");
        let options = Options {
            algorithm: match self.method {
                Lbfgs => Algorithm::Auto,
                L2sgd => Algorithm::Sgd,
                Ap => Algorithm::Perceptron,
                Pa => Algorithm::Pa,
                Arow => Algorithm::Arow,
            },
            l1: get_number("c1"),
            l2: get_number("c2").map(|c2| 2.0 * c2),
            max_iterations: get_count("max_iterations").filter(|&limit| limit > 0),
            tolerance: if period == Some(0) {
                Some(0.0)
            } else {
                get_number("delta").or(get_number("epsilon").filter(|_| self.method != Lbfgs))
            },
            period: period.filter(|&period| period > 0),
            history: get_count("num_memories").map(|pair_count| pair_count.min(MAX_HISTORY)),
            max_linesearch: get_count("max_linesearch"),
            calibration_eta: get_number("calibration.eta"),
            calibration_rate: get_number("calibration.rate"),
            calibration_samples: get_count("calibration.samples"),
            calibration_candidates: get_count("calibration.candidates"),
            calibration_max_trials: get_count("calibration.max_trials"),
            pa_type: get_count("type"),
            cost: get_number("c"),
            error_sensitive: get_flag("error_sensitive"),
            averaging: get_flag("averaging"),
            variance: get_number("variance"),
            gamma: get_number("gamma"),
            ..Options::default()
        };
        options.validate()?;
        Ok(options)
    }
}
