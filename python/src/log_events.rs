//! Converts the library's log events to the arguments of `TrainLogParser`'s handlers.

use chaincrf::compat::crfsuite::{IterationRecord, LogEvent, Method};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Converts `event` to a `chaincrf._log.LogEvent`: its name, followed by its values.
pub fn convert_log_event(py: Python<'_>, event: LogEvent) -> PyResult<Py<PyAny>> {
    match event {
        LogEvent::Start => ("start",).into_py_any(py),
        LogEvent::FeatureProgress { percent } => ("featgen_progress", percent).into_py_any(py),
        LogEvent::FeaturesGenerated { feature_count, seconds } => {
            ("featgen_end", feature_count, seconds).into_py_any(py)
        }
        LogEvent::OptimisationStarted => ("prepared",).into_py_any(py),
        LogEvent::IterationCompleted(record) => {
            let metrics = collect_metrics(py, &record)?;
            let performance = record.performance.map(|performance| {
                let scores = performance.label_scores.into_iter().map(|(label, scores)| {
                    let counts = (scores.matched_count, scores.predicted_count, scores.support);
                    (label, counts, (scores.precision, scores.recall, scores.f1))
                });
                (
                    Vec::from_iter(scores),
                    performance.macro_averages,
                    (performance.correct_token_count, performance.token_count),
                    (performance.correct_sequence_count, performance.sequence_count),
                )
            });
            ("iteration", metrics, performance).into_py_any(py)
        }
        LogEvent::OptimisationEnded { seconds } => ("trained", seconds).into_py_any(py),
        LogEvent::StoringStarted => ("optimization_end",).into_py_any(py),
        LogEvent::StoringEnded { seconds } => ("end", seconds).into_py_any(py),
    }
}

/// Returns the metrics that python-crfsuite reports for the algorithm of `record`, by its keys.
fn collect_metrics<'py>(py: Python<'py>, record: &IterationRecord) -> PyResult<Bound<'py, PyDict>> {
    let (dict, metrics) = (PyDict::new(py), &record.metrics);
    dict.set_item("num", record.number)?;
    dict.set_item("loss", metrics.objective)?;
    if record.method != Method::L2sgd {
        dict.set_item("feature_norm", metrics.weight_norm)?;
    }
    if record.method == Method::Lbfgs {
        dict.set_item("error_norm", metrics.gradient_norm.unwrap_or(0.0))?;
        dict.set_item("active_features", metrics.nonzero_count)?;
        dict.set_item("linesearch_trials", record.trial_count)?;
        dict.set_item("linesearch_step", metrics.step.unwrap_or(0.0))?;
    }
    dict.set_item("time", record.seconds)?;
    Ok(dict)
}
