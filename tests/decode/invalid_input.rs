//! Tests that a decoder rejects invalid input with a specific error message.

use chaincrf::decode::{Decoder, Request, Scratch};
use chaincrf::labels::{Constraints, Scheme};
use chaincrf::limits::{MAX_PATHS, MAX_VALUE};
use chaincrf::{Error, Result};

use crate::case::{Case, CaseConfig, to_f32};
use crate::{build_constraints, build_decoders};

#[track_caller]
fn assert_error_contains<T>(result: Result<T>, expected_message: &str) {
    let message = result.err().expect("expected an error").to_string();
    assert!(message.contains(expected_message), "{message}");
}

#[test]
fn out_of_range_requests_are_rejected() {
    let case = Case::new(CaseConfig::with_defaults(3), &[3, 3000]);
    let decoder = &build_decoders(&case, None)[0];
    let (lattices, scratch) =
        (decoder.bind_sequences(&case.sequences).unwrap(), &mut Scratch::default());
    let make_request = |paths| Request { paths, ..Request::default() };
    for paths in [0, MAX_PATHS + 1] {
        let result = lattices.decode(0, &make_request(paths), scratch);
        assert!(matches!(
            result,
            Err(Error::Setting { parameter: chaincrf::Parameter::Paths, .. })
        ));
    }
    assert_eq!(lattices.decode(0, &make_request(MAX_PATHS), scratch).unwrap().paths().len(), 27);
    assert_error_contains(
        lattices.decode(1, &make_request(MAX_PATHS), scratch),
        "exceed the limit",
    );
    assert_error_contains(
        lattices.decode(2, &make_request(1), scratch),
        "sequence index 2 is out of range",
    );
    assert_error_contains(
        lattices.compute_log_probability(0, &[0, 1], scratch),
        "must have 3 label ids",
    );
    assert_error_contains(
        lattices.compute_log_probability(0, &[0, 1, 3], scratch),
        "must have 3 label ids",
    );
}

#[test]
fn inputs_that_mismatch_layout_are_rejected() {
    let mut case = Case::new(CaseConfig::with_defaults(3), &[9]);
    let weights = to_f32(&case.weights);
    assert_error_contains(
        Decoder::new(&case.layout, &weights[1..], None),
        "weights, but the layout has",
    );
    assert_error_contains(
        Decoder::new(&case.layout, &weights[..], Some(&build_constraints(Scheme::Bio, 5))),
        "constraints have 5 labels",
    );
    case.sequences.nodes.ids.to_mut()[0] = 99;
    assert_error_contains(
        build_decoders(&case, None)[0].bind_sequences(&case.sequences),
        "out of range",
    );
}

#[test]
fn labels_of_another_scheme_are_rejected() {
    let build_from_names =
        |scheme, names: &str| Constraints::from_scheme(scheme, names.split(' ').map(str::as_bytes));
    assert_error_contains(build_from_names(Scheme::Bio, "NN VB"), "no label starts");
    assert_error_contains(build_from_names(Scheme::Bio, "B M E S"), "try bioes");
    assert_error_contains(build_from_names(Scheme::Bioes, "O B-X I-X"), "try bio");
}

#[test]
fn score_overflow_is_an_error() {
    let mut case =
        Case::new(CaseConfig { node_offset: 8.0, ..CaseConfig::with_all_options(5) }, &[20]);
    case.sequences.nodes.values.as_mut().unwrap().to_mut().fill(MAX_VALUE);
    case.weights.iter_mut().for_each(|weight| *weight *= 1e30);
    for decoder in build_decoders(&case, None) {
        let lattices = decoder.bind_sequences(&case.sequences).unwrap();
        assert_error_contains(
            lattices.decode(0, &Request::default(), &mut Scratch::default()),
            "too large",
        );
    }
}
