//! Compares each [`Shape`] of the recursion with `Scalar`.

use chaincrf::backend::gpu::{Gpu, Limits, Shape};

use crate::case::{Case, CaseConfig, CellPattern, generate_mixed_lengths};
use crate::outputs::BackendOutputs;
use crate::vectors::FULL_PRECISION_STEP;
use crate::{assert_matches_scalar, assert_sgd_matches_scalar, open_gpu, sgd};

/// Opens a device that uses `shape`, and takes at most `steps` steps in a dispatch.
fn open_with_shape(shape: Shape, steps: u32) -> Option<Gpu> {
    open_gpu(Limits { shape: Some(shape), steps: Some(steps), ..Limits::default() }, None)
}

fn make_config_without_edges(label_count: usize) -> CaseConfig {
    CaseConfig { edges: CellPattern::None, ..CaseConfig::with_all_options(label_count) }
}

fn add_large_offsets(config: CaseConfig) -> CaseConfig {
    CaseConfig { node_offset: 90.0, arc_offset: 90.0, ..config }
}

#[test]
fn sequences_resume_across_dispatches() {
    let Some(gpu) = open_with_shape(Shape::Sequences, 3) else { return };
    for config in [
        CaseConfig::with_defaults(3),
        CaseConfig::with_all_options(3),
        add_large_offsets(make_config_without_edges(3)),
        add_large_offsets(CaseConfig::with_defaults(70)),
    ] {
        let case = Case::new(config, &generate_mixed_lengths(40, 20));
        assert_eq!(assert_matches_scalar(&gpu, &case).0, [Shape::Sequences]);
    }
    assert_sgd_matches_scalar(
        &gpu,
        &Case::new(CaseConfig::with_all_options(3), &generate_mixed_lengths(20, 20)),
        4,
        Some(3.0),
    );
}

#[test]
fn products_fill_whole_and_partial_tiles() {
    let Some(gpu) = open_with_shape(Shape::Product, 1000) else { return };
    for (config, sequence_count) in [
        (CaseConfig::with_defaults(2), 150),
        (CaseConfig::with_defaults(70), 70),
        (make_config_without_edges(21), 70),
        (add_large_offsets(CaseConfig::with_defaults(67)), 9),
        (add_large_offsets(make_config_without_edges(5)), 30),
        (CaseConfig { weight_step: 1.0, ..CaseConfig::with_defaults(70) }, 9),
    ] {
        let case = Case::new(config, &generate_mixed_lengths(sequence_count, 7));
        assert_eq!(assert_matches_scalar(&gpu, &case).0, [Shape::Product]);
    }
    assert_sgd_matches_scalar(
        &gpu,
        &Case::new(make_config_without_edges(5), &generate_mixed_lengths(20, 7)),
        6,
        None,
    );
}

/// The node offsets give the seen pairs most of the probability, whatever their weight.
#[test]
fn sparse_products_are_exact_with_strongly_negative_weights() {
    let Some(gpu) = open_with_shape(Shape::Product, 1000) else { return };
    for (node_offset, arc_offset) in [(0.0, 0.0), (12.0, -1.5), (8.0, -9.0), (12.0, 25.0)] {
        let config = CaseConfig {
            nodes: CellPattern::Seen,
            transitions: CellPattern::Seen,
            node_offset,
            arc_offset,
            ..CaseConfig::with_defaults(130)
        };
        let case = Case::new(config, &generate_mixed_lengths(21, 9));
        assert_eq!(assert_matches_scalar(&gpu, &case).0, [Shape::Product]);
        if arc_offset == 0.0 {
            assert_sgd_matches_scalar(&gpu, &case, 6, None);
        }
    }
}

#[test]
fn segments_give_the_exact_result() {
    let Some(gpu) = open_with_shape(Shape::Segments, 2) else { return };
    // Lengths on either side of one and of two segments.
    let lengths = [1100, 1, 256, 257, 258, 0, 513, 514, 9];
    for config in [
        CaseConfig::with_defaults(3),
        CaseConfig::with_all_options(3),
        add_large_offsets(make_config_without_edges(6)),
    ] {
        assert_eq!(assert_matches_scalar(&gpu, &Case::new(config, &lengths)).0, [Shape::Segments]);
    }
    assert_eq!(
        assert_matches_scalar(&gpu, &Case::new(CaseConfig::with_defaults(22), &[600])).0,
        [Shape::Segments]
    );
}

/// A method that guessed a segment's start from nearby tokens would fail here: labels never change,
/// so every token's marginals depend on the whole sequence.
#[test]
fn segment_marginals_depend_on_the_whole_sequence() {
    let Some(gpu) = open_with_shape(Shape::Segments, 1000) else { return };
    let mut case = Case::new(CaseConfig::with_defaults(3), &[1500]);
    (0..9).for_each(|cell| case.weights[cell] = if cell % 4 == 0 { 0.0 } else { -60.0 });
    case.weights[15..].iter_mut().for_each(|weight| *weight /= 32.0);
    let marginals = &BackendOutputs::from_scalar(&case).decoded[0].probabilities;
    assert!((marginals[0] - marginals[3 * 1499]).abs() < 1e-6 && marginals[0] > 0.0);
    assert_matches_scalar(&gpu, &case);
}

#[test]
fn sequence_of_200_000_tokens_matches_scalar() {
    let case = Case::new(CaseConfig::with_defaults(3), &[200_000]);
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    assert_eq!(assert_matches_scalar(&gpu, &case).0, [Shape::Segments]);
}

/// One invocation would pass the software adapter's cap on loops if a dispatch took every step.
#[test]
fn long_sequence_without_segments_matches_scalar() {
    let Some(gpu) = open_with_shape(Shape::Sequences, u32::MAX) else { return };
    assert_matches_scalar(&gpu, &Case::new(CaseConfig::with_defaults(22), &[4000]));
}

#[test]
fn model_with_1100_labels_matches_scalar() {
    let case = Case::new(
        CaseConfig {
            nodes: CellPattern::Mixed,
            ..add_large_offsets(CaseConfig::with_defaults(1100))
        },
        &[3, 1, 2],
    );
    for shape in [Shape::Sequences, Shape::Product] {
        let Some(gpu) = open_with_shape(shape, u32::MAX) else { return };
        assert_eq!(assert_matches_scalar(&gpu, &case).0, [shape]);
    }
}

#[test]
fn shape_depends_on_label_count_and_sequence_length() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let list_shapes =
        |config, lengths: &[usize]| assert_matches_scalar(&gpu, &Case::new(config, lengths)).0;
    assert_eq!(list_shapes(CaseConfig::with_defaults(3), &[2; 70]), [Shape::Sequences]);
    assert_eq!(list_shapes(CaseConfig::with_defaults(130), &[2; 600]), [Shape::Product]);
    assert_eq!(list_shapes(CaseConfig::with_defaults(3), &[2000]), [Shape::Segments]);
}

#[test]
fn two_devices_give_the_same_bits() {
    let config = CaseConfig {
        weight_step: FULL_PRECISION_STEP,
        attribute_count: 300,
        ..make_config_without_edges(6)
    };
    let case = Case::new(config, &[vec![300], generate_mixed_lengths(60, 30)].concat());
    let schedule = sgd::SgdSchedule::new(&case, 16, 0.99, Some(10.0));
    for shape in [Shape::Sequences, Shape::Product, Shape::Segments] {
        // The results must not depend on whether the corpus is resident.
        let run = |stream| {
            let limits =
                Limits { shape: Some(shape), block_tokens: Some(200), stream, ..Limits::default() };
            let gpu = open_gpu(limits, None)?;
            Some((
                BackendOutputs::from_backend(&gpu, &case).unwrap(),
                schedule.run_two_epochs(&gpu, &case).unwrap(),
            ))
        };
        assert!(run(false) == run(true), "{shape:?}");
    }
}
