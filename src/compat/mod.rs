//! Training with the parameters, logs and stopping rules of other CRF tools.

pub mod crfpp;
pub mod crfsuite;
mod stopping_rule;
pub mod wapiti;

pub use stopping_rule::{IterationSample, StoppingRule, make_trainer, train_with_rule};
