//! Tests of the training algorithms through the library API.

#[cfg(feature = "gpu")]
#[path = "../conformance/adapter.rs"]
mod adapter;
mod conditioning;
mod convergence;
mod degenerate;
mod margin_updates;
mod public_corpora;
mod workflow;

use std::ops::ControlFlow;

use chaincrf::backend::TrainingBackend;
use chaincrf::corpus::{Corpus, ReadOptions};
use chaincrf::train::{Options, Problem, Solution, minimise};

/// Builds `Options` from JSON fields, which is shorter than a struct literal of `Some` values.
macro_rules! options {
    ($($json:tt)*) => {
        serde_json::from_value::<chaincrf::train::Options>(serde_json::json!({ $($json)* })).unwrap()
    };
}
use options;

fn solve(backend: &impl TrainingBackend, problem: Problem<'_>, options: &Options) -> Solution {
    minimise(backend, problem, options, |_| Ok(ControlFlow::Continue(()))).unwrap()
}

/// Writes `text` to a temporary file called `file_name`, and reads it as a corpus.
fn parse_corpus(file_name: &str, text: &str) -> Corpus {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(file_name), text).unwrap();
    Corpus::read([directory.path().join(file_name)], &ReadOptions::default()).unwrap()
}
