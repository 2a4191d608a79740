//! Jobs larger than a binding, or than the device's memory.

use chaincrf::backend::gpu::{Gpu, Limits, Shape};
use chaincrf::backend::{InferenceBackend, TrainingBackend};
use chaincrf::corpus::{Rows, Sequences};

use crate::case::{Case, CaseConfig, CellPattern, flatten_sequences, generate_mixed_lengths};
use crate::outputs::{allocate_nonzero, download_f64, upload_f64};
use crate::{assert_matches_scalar, assert_sgd_matches_scalar, open_gpu, passes, vectors};

fn open_with_binding(bytes: u64, stream: bool) -> Option<Gpu> {
    open_gpu(Limits { binding: Some(bytes), stream, ..Limits::default() }, None)
}

#[test]
fn vectors_and_history_span_buffers() {
    let Some(gpu) = open_with_binding(8 << 10, false) else { return };
    vectors::axpy_dot_and_norm(&[gpu]);
    // The subset of a history, at most 2^14 indices in training, must fit in one binding.
    let Some(gpu) = open_with_binding(64 << 10, false) else { return };
    passes::fused_passes(&[gpu]);
}

#[test]
fn rows_straddle_buffers() {
    let Some(gpu) = open_with_binding(4 << 10, false) else { return };
    for nodes in [CellPattern::All, CellPattern::Seen, CellPattern::Mixed] {
        let case = Case::new(
            CaseConfig { nodes, attribute_count: 1500, ..CaseConfig::with_all_options(5) },
            &generate_mixed_lengths(200, 12),
        );
        assert!(case.weights.len() > 512, "the weights should fill several buffers");
        assert!(
            assert_matches_scalar(&gpu, &case).0.len() > 5,
            "the corpus should fill several blocks"
        );
        assert_sgd_matches_scalar(&gpu, &case, 20, Some(5.0));
    }
}

#[test]
fn edge_rows_straddle_buffers() {
    let Some(gpu) = open_with_binding(8 << 10, false) else { return };
    for edges in [CellPattern::All, CellPattern::Mixed] {
        let case = Case::new(
            CaseConfig { edges, attribute_count: 100, ..CaseConfig::with_all_options(19) },
            &generate_mixed_lengths(12, 9),
        );
        assert!(case.layout.get_edge_table().get_weight_range().end > 1024);
        assert_matches_scalar(&gpu, &case);
        assert_sgd_matches_scalar(&gpu, &case, 3, None);
    }
}

#[test]
fn a_sequence_larger_than_a_binding_is_sliced() {
    let large_offsets =
        CaseConfig { node_offset: 90.0, arc_offset: 90.0, ..CaseConfig::with_defaults(5) };
    for (shape, binding, lengths) in [
        (Shape::Sequences, 4 << 10, [300, 2, 90, 0, 70, 5]),
        (Shape::Product, 4 << 10, [150, 2, 90, 0, 70, 5]),
        (Shape::Segments, 64 << 10, [2200, 2, 600, 0, 70, 5]),
    ] {
        let limits = Limits { binding: Some(binding), shape: Some(shape), ..Limits::default() };
        let Some(gpu) = open_gpu(limits, None) else { return };
        for config in [CaseConfig::with_defaults(5), large_offsets, CaseConfig::with_all_options(5)]
        {
            let case = Case::new(config, &lengths);
            assert!(
                assert_matches_scalar(&gpu, &case).0.len() >= 4,
                "the first sequence should need 3 slices"
            );
            if shape == Shape::Sequences {
                assert_sgd_matches_scalar(&gpu, &case, 4, Some(2.0));
            }
        }
    }
}

#[test]
fn streamed_corpus_matches_scalar() {
    let Some(gpu) = open_with_binding(16 << 10, true) else { return };
    for config in [CaseConfig::with_defaults(7), CaseConfig::with_all_options(7)] {
        let case = Case::new(
            CaseConfig { attribute_count: 200, ..config },
            &generate_mixed_lengths(120, 30),
        );
        let (blocks, streamed) = assert_matches_scalar(&gpu, &case);
        assert!(streamed > 4 && streamed == blocks.len());
        assert_sgd_matches_scalar(&gpu, &case, 2, None);
        assert_sgd_matches_scalar(&gpu, &case, 50, Some(4.0));
    }
}

#[test]
fn memory_stays_within_the_limit() {
    let memory_limit = 128 << 10;
    let Some(gpu) = open_gpu(Limits::default(), Some(memory_limit)) else { return };
    let case = Case::new(
        CaseConfig::with_defaults(7),
        &[vec![900], generate_mixed_lengths(500, 30)].concat(),
    );
    let (blocks, streamed) = assert_matches_scalar(&gpu, &case);
    assert!(0 < streamed && streamed < blocks.len(), "{streamed} of {}", blocks.len());
    assert_sgd_matches_scalar(&gpu, &case, 64, None);
    assert!((memory_limit / 2..=memory_limit).contains(&gpu.get_peak_memory()));
}

#[test]
fn allocating_a_vector_evicts_the_corpus() {
    let Some(gpu) = open_gpu(Limits::default(), Some(512 << 10)) else { return };
    let case = Case::new(CaseConfig::with_defaults(7), &generate_mixed_lengths(600, 30));
    let mut batch = gpu.prepare_batch(&case.layout, &case.sequences).unwrap();
    let (weights, mut gradient) =
        (upload_f64(&gpu, &case.weights), allocate_nonzero(&gpu, case.weights.len()));
    let mut evaluate = || {
        let loss = gpu.compute_gradient(&mut batch, &weights, &mut gradient).unwrap();
        ((loss, download_f64(&gpu, &gradient)), batch.count_streamed_blocks())
    };
    let (before, streamed) = evaluate();
    assert_eq!(streamed, 0);
    let _large = gpu.allocate_vector(100 << 10).unwrap();
    let (after, streamed) = evaluate();
    assert!(streamed > 0 && after == before);
}

/// A token has more postings than one dispatch takes, and an attribute needs three levels of sums.
#[test]
fn tokens_with_thousands_of_attributes_match_scalar() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let config =
        CaseConfig { nodes: CellPattern::Mixed, has_values: true, ..CaseConfig::with_defaults(3) };
    let mut case = Case::new(config, &[3, 2, 2, 2]);
    for token in case.data.iter_mut().flat_map(|sequence| &mut sequence.tokens) {
        token.nodes = (0..70_000).map(|k| (k % 3 * 4, 1.0 / 65_536.0)).collect();
    }
    case.sequences = flatten_sequences(&config, &case.data);
    assert_matches_scalar(&gpu, &case);
    assert_sgd_matches_scalar(&gpu, &case, 2, None);
}

/// The tokens need more workgroups than one row of a dispatch holds.
#[test]
fn dispatches_wrap_into_rows() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let (case, tokens) = (
        Case::new(CaseConfig { weight_step: 2.0, ..CaseConfig::with_defaults(125) }, &[1]),
        34_000,
    );
    let sequences = Sequences {
        starts: (0..=tokens).collect(),
        nodes: Rows { starts: vec![0; tokens as usize + 1].into(), ..Rows::default() },
        ..Sequences::default()
    };
    let mut batch = gpu.prepare_batch(&case.layout, &sequences).unwrap();
    let weights = upload_f64(&gpu, &case.weights);
    let log_z = gpu.compute_marginals(&mut batch, &weights, Default::default()).unwrap().log_z;
    assert!(log_z.len() == 34_000 && log_z.iter().all(|z| (z - 125f64.ln()).abs() < 1e-5));
}
