//! Tests every decoding mode against path enumeration and reference `f64` recursions, at every SIMD
//! width.

#[expect(dead_code, reason = "shared with the conformance suite")]
#[path = "../conformance"]
mod conformance {
    pub mod case;
    pub mod enumeration;
    pub mod outputs;
}

#[cfg(feature = "gpu")]
#[path = "../conformance/adapter.rs"]
mod adapter;
mod invalid_input;
mod long_sequences;
mod merged_lines;
mod short_sequences;
mod spans;
mod tagger;

use chaincrf::backend::Cpu;
use chaincrf::decode::Decoder;
use chaincrf::labels::{Constraints, Scheme};
use conformance::{case, enumeration, outputs};

/// Builds the constraints of `scheme` for the first `label_count` labels of O, B-0, I-0, (E-0,
/// S-0,) B-1 and so on.
fn build_constraints(scheme: Scheme, label_count: usize) -> Constraints {
    let prefixes = if scheme == Scheme::Bio { "BI" } else { "BIES" };
    let span_labels = (0..).flat_map(|entity_type| {
        prefixes.chars().map(move |prefix| format!("{prefix}-{entity_type}"))
    });
    let names: Vec<_> = ["O".to_owned()].into_iter().chain(span_labels).take(label_count).collect();
    Constraints::from_scheme(scheme, names.iter().map(String::as_bytes)).unwrap()
}

/// Builds one decoder for `case` per SIMD width.
fn build_decoders(case: &case::Case, constraints: Option<&Constraints>) -> Vec<Decoder<Vec<f32>>> {
    let build_decoder = |cpu| {
        Decoder::with_cpu(cpu, &case.layout, case::to_f32(&case.weights), constraints).unwrap()
    };
    Cpu::detect_available().into_iter().map(build_decoder).collect()
}

fn is_allowed_path(constraints: Option<&Constraints>, path: &[u32]) -> bool {
    let iter_labels = || path.iter().copied().map(Some);
    let mut pairs = [None].into_iter().chain(iter_labels()).zip(iter_labels().chain([None]));
    constraints.is_none_or(|constraints| {
        pairs.all(|(previous, next)| constraints.is_allowed(previous, next))
    })
}

#[track_caller]
fn assert_near(actual: impl Into<f64>, expected: f64, tolerance: f64) {
    let actual = actual.into();
    assert!(
        actual == expected || (actual - expected).abs() <= tolerance,
        "got {actual}, expected {expected} within {tolerance}"
    );
}
