//! Training options: their defaults, their valid ranges, and the algorithms that support each.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::backend::Penalty;
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// A training algorithm.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    /// A few SGD epochs, then L-BFGS preconditioned by an estimate of the Hessian. The fastest to
    /// converge.
    #[default]
    Auto,
    /// Limited-memory BFGS; OWL-QN under an L1 penalty.
    Lbfgs,
    /// Like `Lbfgs`, but with an L1 penalty by default.
    Owlqn,
    /// Stochastic gradient descent with an L2 penalty.
    Sgd,
    /// Averaged SGD.
    Asgd,
    /// SGD with a cumulative L1 penalty.
    SgdL1,
    /// AdaGrad: SGD with a per-weight learning rate.
    Adagrad,
    /// Resilient propagation.
    Rprop,
    /// Block coordinate descent.
    Bcd,
    /// The averaged perceptron.
    Perceptron,
    /// Passive-aggressive.
    Pa,
    /// Adaptive regularisation of weights.
    Arow,
    /// The margin-infused relaxed algorithm.
    Mira,
}

use Algorithm::{
    Adagrad, Arow, Asgd, Auto, Bcd, Lbfgs, Mira, Owlqn, Pa, Perceptron, Rprop, Sgd, SgdL1,
};

impl Algorithm {
    /// Every algorithm, with its name on the command line.
    pub const NAMES: [(Self, &'static str); 13] = [
        (Auto, "auto"),
        (Lbfgs, "lbfgs"),
        (Owlqn, "owlqn"),
        (Sgd, "sgd"),
        (Asgd, "asgd"),
        (SgdL1, "sgd-l1"),
        (Adagrad, "adagrad"),
        (Rprop, "rprop"),
        (Bcd, "bcd"),
        (Perceptron, "perceptron"),
        (Pa, "pa"),
        (Arow, "arow"),
        (Mira, "mira"),
    ];

    /// Returns whether the algorithm minimises the penalised negative log-likelihood. The others
    /// are margin-based.
    pub fn is_likelihood_based(self) -> bool {
        !matches!(self, Perceptron | Pa | Arow | Mira)
    }

    /// Returns whether the algorithm runs on every backend. The others require the CPU backend.
    pub fn supports_all_backends(self) -> bool {
        matches!(self, Auto | Lbfgs | Owlqn | Sgd)
    }

    pub(crate) fn is_quasi_newton(self) -> bool {
        matches!(self, Auto | Lbfgs | Owlqn)
    }

    /// Returns whether the algorithm supports an L1 penalty.
    pub fn supports_l1(self) -> bool {
        self.is_likelihood_based() && !matches!(self, Sgd | Asgd)
    }

    /// Returns whether the algorithm supports an L2 penalty.
    pub fn supports_l2(self) -> bool {
        self.is_likelihood_based() && self != SgdL1
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let entry = Self::NAMES.iter().find(|(_, known_name)| *known_name == name);
        entry.map(|&(algorithm, _)| algorithm).ok_or_else(|| {
            Error::setting(
                Parameter::Algorithm,
                format!("{name:?} is not one of {}", Self::NAMES.map(|(_, name)| name).join(", ")),
            )
        })
    }
}

/// The L2 penalty when neither `l1` nor `l2` is set.
const DEFAULT_L2: f64 = 0.1;

/// The L1 penalty of `owlqn` when neither `l1` nor `l2` is set.
const DEFAULT_L1: f64 = 0.1;

/// The default L1 penalty of `sgd-l1`, which has no L2 penalty.
const DEFAULT_SGD_L1: f64 = 0.5;

/// The default gap of `auto`. Test scores are final well before it.
const DEFAULT_GAP: f64 = 3e-2;

/// The default gap of `lbfgs` and `owlqn`, at which the objective has four correct digits.
pub(crate) const STRICT_GAP: f64 = 2e-5;

/// The maximum number of correction pairs in a quasi-Newton history.
pub const MAX_HISTORY: usize = 100;

/// The options that have no effect if `eta` is set.
const CALIBRATION_PARAMETERS: [Parameter; 5] = [
    Parameter::CalibrationEta,
    Parameter::CalibrationRate,
    Parameter::CalibrationSamples,
    Parameter::CalibrationCandidates,
    Parameter::CalibrationMaxTrials,
];

/// Optimiser options. `None` selects the algorithm's default, and setting an option that the
/// algorithm does not support is an error. Each field corresponds to the command-line flag of the
/// same name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The training algorithm.
    pub algorithm: Algorithm,
    /// The coefficient of `|w|₁`. If only one of `l1` and `l2` is set, the other is 0.
    pub l1: Option<f64>,
    /// The coefficient of `|w|² / 2`.
    pub l2: Option<f64>,
    /// The maximum number of iterations or epochs.
    pub max_iterations: Option<usize>,
    /// Quasi-Newton methods: stop when the estimated distance of the objective from its minimum is
    /// at most this fraction of the objective; 0 disables the test. The default is 3e-2 for `auto`
    /// and 2e-5 for `lbfgs` and `owlqn`, as for `auto` on fewer than 2,000 tokens. It is 0 if
    /// `tolerance` or `period` is set.
    pub gap: Option<f64>,
    /// Stop when the relative decrease of the objective over `period` iterations is less than this;
    /// 0 disables the test. A margin trainer stops when its mean loss is at most this.
    pub tolerance: Option<f64>,
    /// The number of iterations over which `tolerance` is tested.
    pub period: Option<usize>,
    /// The random seed for all shuffling.
    pub seed: u64,
    /// Quasi-Newton methods: the number of correction pairs.
    pub history: Option<usize>,
    /// Quasi-Newton methods: the maximum number of trials in one line search.
    pub max_linesearch: Option<usize>,
    /// Stochastic methods: the initial learning rate. Setting it disables calibration.
    pub eta: Option<f64>,
    /// `sgd` and `auto`: the number of sequences per update.
    pub batch_size: Option<usize>,
    /// Calibration: the first learning rate to try.
    pub calibration_eta: Option<f64>,
    /// Calibration: the ratio between successive learning rates.
    pub calibration_rate: Option<f64>,
    /// Calibration: the number of sequences per trial.
    pub calibration_samples: Option<usize>,
    /// Calibration: the maximum number of loss-reducing learning rates to compare.
    pub calibration_candidates: Option<usize>,
    /// Calibration: the maximum number of trials.
    pub calibration_max_trials: Option<usize>,
    /// `sgd-l1`: the decay factor of the learning rate per epoch.
    pub decay: Option<f64>,
    /// `bcd`: the damping factor of each step.
    pub kappa: Option<f64>,
    /// `rprop`: the minimum step size.
    pub step_min: Option<f64>,
    /// `rprop`: the maximum step size.
    pub step_max: Option<f64>,
    /// `rprop`: the step size multiplier when the gradient keeps its sign.
    pub step_increase: Option<f64>,
    /// `rprop`: the step size multiplier when the gradient changes sign.
    pub step_decrease: Option<f64>,
    /// `rprop`: whether to revert the last update when the gradient changes sign (RPROP+).
    pub backtrack: Option<bool>,
    /// `pa`: 0 for no slack, 1 for PA-I, 2 for PA-II.
    pub pa_type: Option<usize>,
    /// `pa` and `mira`: the aggressiveness C.
    pub cost: Option<f64>,
    /// `pa`: whether the margin grows with the number of wrong labels.
    pub error_sensitive: Option<bool>,
    /// `perceptron` and `pa`: whether the result is the mean of all iterates.
    pub averaging: Option<bool>,
    /// `arow`: the initial variance of each weight.
    pub variance: Option<f64>,
    /// `arow`: the trade-off between the loss and the size of an update.
    pub gamma: Option<f64>,
    /// `mira`: skip a sequence after this many consecutive epochs without an update.
    pub shrinking: Option<usize>,
}

/// A predicate for the valid values of an option, and their description for error messages.
type ValidRange = (fn(f64) -> bool, &'static str);

impl Options {
    /// Returns the penalty, with the algorithm's defaults applied.
    pub fn get_penalty(&self) -> Penalty {
        let (l1, l2) = match (self.l1, self.l2, self.algorithm) {
            (None, None, Owlqn) => (DEFAULT_L1, DEFAULT_L2),
            (None, None, SgdL1) => (DEFAULT_SGD_L1, 0.0),
            (None, None, algorithm) if algorithm.is_likelihood_based() => (0.0, DEFAULT_L2),
            (l1, l2, _) => (l1.unwrap_or(0.0), l2.unwrap_or(0.0)),
        };
        Penalty { l1, l2 }
    }

    /// Returns a copy with both penalties set.
    pub fn with_penalty(&self, penalty: Penalty) -> Self {
        Self { l1: Some(penalty.l1), l2: Some(penalty.l2), ..self.clone() }
    }

    /// Returns the options that are set, by the names of their fields.
    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        let mut options = serde_json::json!(self).as_object().cloned().unwrap_or_default();
        options.retain(|_, value| !value.is_null());
        options
    }

    /// Returns a row for each option: its identifier, its value, its valid range, and whether `algorithm`
    /// supports it.
    fn list_constraints(
        &self,
        algorithm: Algorithm,
    ) -> Vec<(Parameter, Option<f64>, ValidRange, bool)> {
        const ANY: ValidRange = (|_| true, "");
        const NON_NEGATIVE: ValidRange = (|value| (0.0..=1e30).contains(&value), "from 0 to 1e30");
        const POSITIVE: ValidRange =
            (|value| value > 0.0 && value <= 1e30, "more than 0 and at most 1e30");
        const ABOVE_ONE: ValidRange =
            (|value| value > 1.0 && value <= 1e30, "more than 1 and at most 1e30");
        const FRACTION: ValidRange =
            (|value| value > 0.0 && value <= 1.0, "more than 0 and at most 1");
        const HISTORY_SIZE: ValidRange =
            (|value| (1.0..=MAX_HISTORY as f64).contains(&value), "from 1 to 100");
        const GAP: ValidRange = (|value| (0.0..1.0).contains(&value), "at least 0 and less than 1");
        const PA_TYPE: ValidRange = (|value| value <= 2.0, "0, 1 or 2");

        let count_to_f64 = |setting: Option<usize>| setting.map(|count| count as f64);
        let bool_to_f64 = |setting: Option<bool>| setting.map(f64::from);
        // A penalty of 0 has no effect, so every algorithm accepts it.
        let (l1, l2) =
            (self.l1.filter(|&value| value != 0.0), self.l2.filter(|&value| value != 0.0));
        let uses_calibration = matches!(algorithm, Sgd | Asgd | SgdL1);
        vec![
            (Parameter::L1, l1, NON_NEGATIVE, algorithm.supports_l1()),
            (Parameter::L2, l2, NON_NEGATIVE, algorithm.supports_l2()),
            (Parameter::MaxIterations, count_to_f64(self.max_iterations), POSITIVE, true),
            (Parameter::Gap, self.gap, GAP, algorithm.is_quasi_newton()),
            (Parameter::Tolerance, self.tolerance, NON_NEGATIVE, algorithm != Mira),
            (
                Parameter::Period,
                count_to_f64(self.period),
                POSITIVE,
                algorithm.is_likelihood_based(),
            ),
            (
                Parameter::History,
                count_to_f64(self.history),
                HISTORY_SIZE,
                algorithm.is_quasi_newton(),
            ),
            (
                Parameter::MaxLinesearch,
                count_to_f64(self.max_linesearch),
                POSITIVE,
                algorithm.is_quasi_newton(),
            ),
            (
                Parameter::Eta,
                self.eta,
                POSITIVE,
                uses_calibration || matches!(algorithm, Auto | Adagrad),
            ),
            (
                Parameter::BatchSize,
                count_to_f64(self.batch_size),
                POSITIVE,
                matches!(algorithm, Auto | Sgd),
            ),
            (Parameter::CalibrationEta, self.calibration_eta, POSITIVE, uses_calibration),
            (Parameter::CalibrationRate, self.calibration_rate, ABOVE_ONE, uses_calibration),
            (
                Parameter::CalibrationSamples,
                count_to_f64(self.calibration_samples),
                POSITIVE,
                uses_calibration,
            ),
            (
                Parameter::CalibrationCandidates,
                count_to_f64(self.calibration_candidates),
                POSITIVE,
                uses_calibration,
            ),
            (
                Parameter::CalibrationMaxTrials,
                count_to_f64(self.calibration_max_trials),
                POSITIVE,
                uses_calibration,
            ),
            (Parameter::Decay, self.decay, FRACTION, algorithm == SgdL1),
            (Parameter::Kappa, self.kappa, POSITIVE, algorithm == Bcd),
            (Parameter::StepMin, self.step_min, POSITIVE, algorithm == Rprop),
            (Parameter::StepMax, self.step_max, POSITIVE, algorithm == Rprop),
            (Parameter::StepIncrease, self.step_increase, ABOVE_ONE, algorithm == Rprop),
            (Parameter::StepDecrease, self.step_decrease, FRACTION, algorithm == Rprop),
            (Parameter::Backtrack, bool_to_f64(self.backtrack), ANY, algorithm == Rprop),
            (Parameter::PaType, count_to_f64(self.pa_type), PA_TYPE, algorithm == Pa),
            (
                Parameter::Cost,
                self.cost,
                POSITIVE,
                algorithm == Mira || algorithm == Pa && self.pa_type != Some(0),
            ),
            (Parameter::ErrorSensitive, bool_to_f64(self.error_sensitive), ANY, algorithm == Pa),
            (
                Parameter::Averaging,
                bool_to_f64(self.averaging),
                ANY,
                matches!(algorithm, Perceptron | Pa),
            ),
            (Parameter::Variance, self.variance, POSITIVE, algorithm == Arow),
            (Parameter::Gamma, self.gamma, POSITIVE, algorithm == Arow),
            (Parameter::Shrinking, count_to_f64(self.shrinking), POSITIVE, algorithm == Mira),
        ]
    }

    /// Checks that each option is in range and is supported by the algorithm.
    pub fn validate(&self) -> Result<()> {
        let algorithm = self.algorithm;
        let constraints = self.list_constraints(algorithm).into_iter().enumerate();
        for (index, (parameter, value, (is_in_range, range), is_supported)) in constraints {
            let message = match value {
                Some(value) if !is_in_range(value) => {
                    format!("{value} is out of range: it must be {range}").into()
                }
                Some(_) if parameter == Parameter::Cost && algorithm == Pa && !is_supported => {
                    message![
                        "not supported by ",
                        Parameter::PaType.with_value("0"),
                        "; use ",
                        Parameter::PaType.with_value("1"),
                        " or 2"
                    ]
                }
                Some(_) if !is_supported => {
                    let names = Algorithm::NAMES.into_iter().filter_map(|(other, name)| {
                        let (.., is_supported) = self.list_constraints(other)[index];
                        is_supported.then_some(name)
                    });
                    let names = Vec::from_iter(names).join(", ");
                    message![
                        "not supported by ",
                        Parameter::Algorithm.with_value(algorithm),
                        format!("; supported by {names}")
                    ]
                }
                Some(_) if CALIBRATION_PARAMETERS.contains(&parameter) && self.eta.is_some() => {
                    message!["cannot be used with ", Parameter::Eta, ", which disables calibration"]
                }
                _ => continue,
            };
            return Err(Error::Setting { parameter, message });
        }
        if matches!(algorithm, Sgd | Asgd) && self.get_penalty().l2 == 0.0 {
            let message = message![
                "must be more than 0 for ",
                Parameter::Algorithm.with_value(algorithm),
                ", whose learning rate decay depends on it"
            ];
            return Err(Error::setting(Parameter::L2, message));
        }
        Ok(())
    }

    /// Returns the iteration limit. Algorithms with guaranteed convergence have none by default.
    pub fn get_iteration_limit(&self) -> Option<usize> {
        self.max_iterations.or(match self.algorithm {
            Auto | Lbfgs | Owlqn => None,
            Perceptron | Pa | Arow => Some(100),
            Sgd | Asgd | SgdL1 | Adagrad | Rprop | Bcd | Mira => Some(1000),
        })
    }

    /// Returns whether the caller has chosen the fixed-period test.
    pub(crate) fn has_tolerance_rule(&self) -> bool {
        self.tolerance.is_some() || self.period.is_some()
    }

    /// Returns the gap at which a quasi-Newton method stops, unless that test is disabled.
    pub(crate) fn get_target_gap(&self) -> Option<f64> {
        let default_gap = if self.algorithm == Auto { DEFAULT_GAP } else { STRICT_GAP };
        self.gap.or((!self.has_tolerance_rule()).then_some(default_gap)).filter(|&gap| gap > 0.0)
    }

    /// Makes `auto` stop where `lbfgs` does, unless a stopping rule is set.
    pub(crate) fn with_strict_gap(mut self) -> Self {
        if self.algorithm == Auto && !self.has_tolerance_rule() {
            self.gap.get_or_insert(STRICT_GAP);
        }
        self
    }

    pub(crate) fn get_tolerance(&self) -> f64 {
        self.tolerance.unwrap_or(match self.algorithm {
            Auto | Lbfgs | Owlqn | Rprop => 1e-5,
            Sgd | Asgd | SgdL1 | Adagrad | Bcd => 1e-3,
            Perceptron | Pa | Arow | Mira => 0.0,
        })
    }
}
