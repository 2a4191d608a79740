//! The Python package's names for the library's parameters.

use chaincrf::Parameter;
use chaincrf::compat::crfsuite::find_parameter_name;

/// Formats `parameter` as an argument of `chaincrf.CRF` or of its methods. A parameter that has no
/// such argument keeps the library's name.
pub fn format_estimator_parameter(parameter: Parameter, value: Option<&str>) -> String {
    let name = match parameter {
        Parameter::L1 => "c1",
        Parameter::L2 => "c2",
        Parameter::Cost => "c",
        Parameter::Tolerance => "delta",
        Parameter::History => "num_memories",
        Parameter::MinCount => "min_freq",
        Parameter::Features => "all_possible_states",
        Parameter::Transitions => "all_possible_transitions",
        Parameter::Seed => "random_state",
        Parameter::Init => "warm_start",
        Parameter::Dev => "X_dev",
        Parameter::ThreadCount => "n_jobs",
        Parameter::Lexicon => "lexicons",
        Parameter::FoldCount => "folds",
        Parameter::Paths => "n",
        Parameter::Forcing => "allowed",
        Parameter::ModelFormat => "format",
        _ => parameter.get_name(),
    };
    format_argument(name, parameter, value)
}

/// Formats `parameter` as a parameter of `pycrfsuite.Trainer`.
pub fn format_trainer_parameter(parameter: Parameter, value: Option<&str>) -> String {
    let name = match parameter {
        Parameter::Features => "feature.possible_states",
        Parameter::Transitions => "feature.possible_transitions",
        _ => find_parameter_name(parameter).unwrap_or(parameter.get_name()),
    };
    format_argument(name, parameter, value)
}

/// Formats `name`, and assigns it the Python equivalent of the library's `value` if there is one.
fn format_argument(name: &str, parameter: Parameter, value: Option<&str>) -> String {
    let Some(value) = value else { return name.into() };
    let literal = match (parameter, value) {
        (Parameter::Algorithm, "auto") => "'lbfgs'".into(),
        (Parameter::Algorithm, "sgd") => "'l2sgd'".into(),
        (Parameter::Algorithm, "perceptron") => "'ap'".into(),
        (Parameter::Scheme, "none") => "'none'".into(),
        (_, "none") => "None".into(),
        (_, "seen" | "off") => "False".into(),
        (_, "all" | "on") => "True".into(),
        _ if value.parse::<f64>().is_ok() => value.into(),
        _ => format!("'{value}'"),
    };
    format!("{name}={literal}")
}
