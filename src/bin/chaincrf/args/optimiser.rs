//! The flags that set the optimiser [`Options`]. The library validates their values.

use chaincrf::train::{Algorithm, Options};
use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Returns a parser that maps `on` to `true` and `off` to `false`.
pub fn make_on_off_parser() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["on", "off"]).map(|name| name == "on")
}

/// Parses a number of bytes, with an optional K, M, G or T for powers of 1024.
pub fn parse_byte_size(text: &str) -> Result<u64, String> {
    let uppercase = text.to_ascii_uppercase();
    let uppercase = uppercase.trim_end_matches('B').trim_end_matches('I');
    let unit = (1..)
        .zip(['K', 'M', 'G', 'T'])
        .find_map(|(power, unit)| Some((uppercase.strip_suffix(unit)?, power)));
    let (number, power) = unit.unwrap_or((uppercase, 0));
    let bytes = number.parse().ok().map(|number: f64| number * 1024f64.powi(power));
    bytes
        .filter(|bytes| (1.0..1e19).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "expected a size such as 512M or 8G".into())
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Trainer")]
pub struct OptimiserArgs {
    /// The training algorithm
    #[arg(short, long, value_name = "NAME", default_value = "auto", value_parser = PossibleValuesParser::new(Algorithm::NAMES.map(|(_, name)| name)).try_map(|name| name.parse::<Algorithm>()))]
    algorithm: Algorithm,
    /// The random seed for shuffling
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// The maximum number of iterations; an epoch counts as one
    #[arg(long, value_name = "N")]
    max_iterations: Option<usize>,
    /// auto, lbfgs, owlqn: stop when the objective is within this fraction of its minimum
    /// [default: 0.03 under auto on 2,000 tokens or more, otherwise 2e-5]
    #[arg(long, value_name = "X")]
    gap: Option<f64>,
    /// Stop when the relative decrease of the objective over --period is below X; 0 disables this
    /// test
    #[arg(long, value_name = "X")]
    tolerance: Option<f64>,
    /// The number of iterations over which --tolerance is tested [default: 10]
    #[arg(long, value_name = "N")]
    period: Option<usize>,
    /// L-BFGS: the number of correction pairs [default: 6, or 4 to 16 under auto]
    #[arg(long, value_name = "N")]
    history: Option<usize>,
    /// L-BFGS: the maximum number of trials per line search [default: 20]
    #[arg(long, value_name = "N")]
    max_linesearch: Option<usize>,
    /// Stochastic trainers: the initial learning rate; disables calibration
    #[arg(long, value_name = "X")]
    eta: Option<f64>,
    /// sgd, auto: the number of sequences per update [default: from the data and the backend]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Calibration: the first candidate learning rate [default: from the data]
    #[arg(long, value_name = "X")]
    calibration_eta: Option<f64>,
    /// Calibration: the ratio between consecutive learning rates [default: 2]
    #[arg(long, value_name = "X")]
    calibration_rate: Option<f64>,
    /// Calibration: the number of sequences per trial [default: 1000]
    #[arg(long, value_name = "N")]
    calibration_samples: Option<usize>,
    /// Calibration: the maximum number of candidate learning rates [default: 10]
    #[arg(long, value_name = "N")]
    calibration_candidates: Option<usize>,
    /// Calibration: the maximum number of trials [default: 20]
    #[arg(long, value_name = "N")]
    calibration_max_trials: Option<usize>,
    /// sgd-l1: the learning rate's decay factor per epoch [default: from the learning rate and
    /// --l1]
    #[arg(long, value_name = "X")]
    decay: Option<f64>,
    /// bcd: the damping factor of each step [default: 1.5]
    #[arg(long, value_name = "X")]
    kappa: Option<f64>,
    /// rprop: the minimum step size [default: 1e-8]
    #[arg(long, value_name = "X")]
    step_min: Option<f64>,
    /// rprop: the maximum step size [default: 50]
    #[arg(long, value_name = "X")]
    step_max: Option<f64>,
    /// rprop: the step size increase factor [default: 1.2]
    #[arg(long, value_name = "X")]
    step_increase: Option<f64>,
    /// rprop: the step size decrease factor [default: 0.5]
    #[arg(long, value_name = "X")]
    step_decrease: Option<f64>,
    /// rprop: revert a weight update when its gradient changes sign [default: on]
    #[arg(long, value_name = "on|off", value_parser = make_on_off_parser(), hide_possible_values = true)]
    backtrack: Option<bool>,
    /// pa: 0 for no slack, 1 for PA-I, 2 for PA-II [default: 1]
    #[arg(long, value_name = "N")]
    pa_type: Option<usize>,
    /// pa, mira: the aggressiveness C [default: 1]
    #[arg(long, value_name = "X")]
    cost: Option<f64>,
    /// pa: increase the margin with the number of incorrect labels [default: on]
    #[arg(long, value_name = "on|off", value_parser = make_on_off_parser(), hide_possible_values = true)]
    error_sensitive: Option<bool>,
    /// perceptron, pa: average the weights over all updates [default: on]
    #[arg(long, value_name = "on|off", value_parser = make_on_off_parser(), hide_possible_values = true)]
    averaging: Option<bool>,
    /// arow: the initial variance of each weight [default: 1]
    #[arg(long, value_name = "X")]
    variance: Option<f64>,
    /// arow: the trade-off between the loss and the size of an update [default: 1]
    #[arg(long, value_name = "X")]
    gamma: Option<f64>,
    /// mira: skip a sequence after N consecutive correct predictions [default: 20]
    #[arg(long, value_name = "N")]
    shrinking: Option<usize>,
}

impl OptimiserArgs {
    /// Returns the options, with `l1` and `l2` unset.
    pub fn to_options(&self) -> Options {
        Options {
            algorithm: self.algorithm,
            l1: None,
            l2: None,
            seed: self.seed,
            max_iterations: self.max_iterations,
            gap: self.gap,
            tolerance: self.tolerance,
            period: self.period,
            history: self.history,
            max_linesearch: self.max_linesearch,
            eta: self.eta,
            batch_size: self.batch_size,
            calibration_eta: self.calibration_eta,
            calibration_rate: self.calibration_rate,
            calibration_samples: self.calibration_samples,
            calibration_candidates: self.calibration_candidates,
            calibration_max_trials: self.calibration_max_trials,
            decay: self.decay,
            kappa: self.kappa,
            step_min: self.step_min,
            step_max: self.step_max,
            step_increase: self.step_increase,
            step_decrease: self.step_decrease,
            backtrack: self.backtrack,
            pa_type: self.pa_type,
            cost: self.cost,
            error_sensitive: self.error_sensitive,
            averaging: self.averaging,
            variance: self.variance,
            gamma: self.gamma,
            shrinking: self.shrinking,
        }
    }
}
