//! `chaincrf._native`: converts arguments, releases the GIL and calls the library.
//!
//! `python/chaincrf/_native.pyi` declares its interface, which is private to the package.

#![deny(clippy::undocumented_unsafe_blocks)]

mod arrays;
mod batch_reader;
mod convert;
mod corpus;
mod crfsuite;
mod error;
mod explain;
mod gpu_tagger;
mod item_sequence;
mod log_events;
mod model;
mod parameter_names;
mod score_decoder;
mod settings;
mod spans;
mod tagger;
mod thread_pool;
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use chaincrf::eval::Evaluation;
use pyo3::prelude::*;

use crate::error::IntoPyResult;

/// Runs the `chaincrf` command and returns its exit status. Call it at most once per process.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    let exit_code = py.detach(|| chaincrf_command::run_cli(arguments));
    // Rust flushes stdout when a binary exits, but not when a Python process does.
    let _ = std::io::stdout().flush();
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == exit_code).unwrap_or(1)
}

/// Scores `(gold, predicted)` pairs of label sequences, and returns the entity scores as JSON, the
/// labels that are not span labels, and whether the others encode spans.
#[pyfunction]
fn score_entities(pairs: &Bound<'_, PyAny>) -> PyResult<(String, Vec<String>, bool)> {
    let mut evaluation = Evaluation::default();
    for pair in pairs.try_iter()? {
        let (gold, predicted): (Vec<String>, Vec<String>) = pair?.extract()?;
        evaluation.add_sequence(gold, predicted).into_py_result()?;
    }
    let (non_span_labels, has_spans) = evaluation.list_non_span_labels();
    Ok((
        serde_json::json!(evaluation.compute_entity_scores()).to_string(),
        non_span_labels,
        has_spans,
    ))
}

// The GIL is required: borrowed dict entries and the fork safety of the thread pools depend on it.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::crfsuite::{Parameters, dump_crfsuite_model, parse_crfsuite_model};
    #[pymodule_export]
    use super::model::{Model, check_output_path, write_text_file};
    #[pymodule_export]
    use super::{run_command, score_entities};
    #[pymodule_export]
    use crate::corpus::read_corpus;
    #[pymodule_export]
    use crate::explain::explain_sequence;
    #[pymodule_export]
    use crate::gpu_tagger::GpuTagger;
    #[pymodule_export]
    use crate::item_sequence::{ItemSequence, convert_example};
    #[pymodule_export]
    use crate::score_decoder::ScoreDecoder;
    #[pymodule_export]
    use crate::tagger::Tagger;
    #[pymodule_export]
    use crate::train::train_model;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init_module(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // Unlike `os.cpu_count`, this respects a container's CPU quota.
        module.add("CORE_COUNT", std::thread::available_parallelism().map_or(1, usize::from))
    }
}
