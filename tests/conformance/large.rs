//! Tests on batches too large to enumerate, checked against a closed form or against `Scalar`.

use chaincrf::backend::TrainingBackend;
use chaincrf::model::ModelKind;

use crate::case::{Case, CaseConfig, CellPattern, Labelling, generate_mixed_lengths};
use crate::outputs::{BackendOutputs, Decoded, assert_near, compute_uniform_counts};
use crate::small::LABEL_COUNTS;

fn check_against_scalar(backends: &[impl TrainingBackend], config: CaseConfig, lengths: &[usize]) {
    let case = Case::new(config, lengths);
    let reference = BackendOutputs::from_scalar(&case);
    check_identities(&case, &reference);
    reference.assert_backends_match(backends, &case);
}

/// Checks `Scalar` itself against identities that hold at any size. Its probabilities and scores
/// are rounded to f32.
fn check_identities(case: &Case, outcome: &BackendOutputs) {
    let context = format!("{:?}", case.config);
    for decoded in &outcome.decoded {
        for row in decoded.probabilities.chunks(case.config.label_count) {
            assert_near(&context, row.iter().sum(), 1.0, 1e-6);
        }
        // Z is between its largest term and Y^T times that term.
        for (sequence_index, &log_z) in decoded.log_z.iter().enumerate() {
            let scores = &decoded.scores[case.sequences.get_token_range(sequence_index)];
            let half_width = scores.len() as f64 * (case.config.label_count as f64).ln() / 2.0;
            assert_near(
                &context,
                log_z,
                scores.iter().sum::<f64>() + half_width,
                half_width + 1e-4,
            );
        }
    }
    let [free, forced] = outcome.decoded.each_ref().map(|decoded| &decoded.log_z);
    let loss = (0..case.data.len())
        .map(|sequence_index| {
            case.data[sequence_index].weight * (free[sequence_index] - forced[sequence_index])
        })
        .sum();
    assert_near(&context, outcome.loss, loss, 1e-9 * (1.0 + outcome.loss.abs()));
}

/// Returns fewer lengths for a larger `label_count`, so that all cases have a similar run time.
fn get_lengths(label_count: usize) -> Vec<usize> {
    generate_mixed_lengths((60_000 / (label_count * label_count)).clamp(8, 300), 60)
}

/// With zero weights all paths are equally likely. All terms of a sum are then equal, which is the
/// worst case for accumulated f32 rounding error.
pub fn zero_weights_match_closed_form_on_100_000_tokens(backends: &[impl TrainingBackend]) {
    let (label_count, token_count) = (3, 100_000);
    let case = Case::new(
        CaseConfig { weight_step: 2.0, ..CaseConfig::with_defaults(label_count) },
        &[token_count],
    );
    let sequence = &case.data[0];
    let gold: Vec<_> = sequence.tokens.iter().map(|token| token.candidates[0]).collect();

    let mut gradient = compute_uniform_counts(&case);
    let mut hessian_diagonal = gradient.clone();
    for (index, count) in hessian_diagonal.iter_mut().enumerate() {
        *count *= 1.0
            - 1.0
                / if index < label_count * label_count {
                    label_count * label_count
                } else {
                    label_count
                } as f64;
    }
    for t in 0..token_count {
        for term in case.get_occurrences(sequence, t) {
            let previous = if term.on_arcs { gold[t - 1] } else { 0 };
            gradient[term.entries[previous * label_count + gold[t]].1] -= 1.0;
        }
    }
    let loss = token_count as f64 * (label_count as f64).ln();
    let free = Decoded {
        log_z: vec![loss],
        probabilities: vec![1.0 / label_count as f64; token_count * label_count],
        labels: vec![0; token_count],
        scores: vec![0.0; token_count],
    };
    let one_hot = gold
        .iter()
        .flat_map(|&gold_label| (0..label_count).map(move |label| f64::from(label == gold_label)))
        .collect();
    let forced = Decoded {
        log_z: vec![0.0],
        probabilities: one_hot,
        labels: gold,
        scores: vec![0.0; token_count],
    };
    BackendOutputs { loss, gradient, hessian_diagonal, decoded: [free, forced] }
        .assert_backends_match(backends, &case);
}

pub fn matches_scalar_on_mixed_lengths(backends: &[impl TrainingBackend]) {
    let tables = [CellPattern::All, CellPattern::Seen, CellPattern::Mixed].into_iter().cycle();
    for (label_count, nodes) in LABEL_COUNTS.into_iter().zip(tables) {
        check_against_scalar(
            backends,
            CaseConfig { nodes, attribute_count: 500, ..CaseConfig::with_defaults(label_count) },
            &get_lengths(label_count),
        );
    }
    // Enough tokens and attributes for several tasks, with both hot and cold rows.
    let config = CaseConfig {
        nodes: CellPattern::Seen,
        attribute_count: 30_000,
        ..CaseConfig::with_defaults(5)
    };
    check_against_scalar(backends, config, &generate_mixed_lengths(5000, 60));
}

pub fn matches_scalar_with_all_options(backends: &[impl TrainingBackend]) {
    for label_count in [1, 2, 4, 7, 22, 33, 130] {
        let (all_options, lengths) = (
            CaseConfig { attribute_count: 200, ..CaseConfig::with_all_options(label_count) },
            get_lengths(label_count),
        );
        check_against_scalar(backends, all_options, &lengths);
        check_against_scalar(
            backends,
            CaseConfig { edges: CellPattern::None, ..all_options },
            &lengths,
        );
        check_against_scalar(
            backends,
            CaseConfig { edges: CellPattern::None, dense_attribute_count: 11, ..all_options },
            &lengths,
        );
    }
    check_against_scalar(
        backends,
        CaseConfig { kind: ModelKind::Memm, ..CaseConfig::with_all_options(7) },
        &generate_mixed_lengths(50, 60),
    );
    check_against_scalar(
        backends,
        CaseConfig { labelling: Labelling::Absent, ..CaseConfig::with_defaults(7) },
        &get_lengths(7),
    );
}

pub fn matches_scalar_with_extreme_weights(backends: &[impl TrainingBackend]) {
    for label_count in [2, 3, 9, 22] {
        let lengths = generate_mixed_lengths(40, 60);
        for (node_offset, arc_offset) in
            [(100.0, 0.0), (25.0, 25.0), (60.0, 60.0), (2000.0, 2000.0)]
        {
            check_against_scalar(
                backends,
                CaseConfig { node_offset, arc_offset, ..CaseConfig::with_defaults(label_count) },
                &lengths,
            );
            check_against_scalar(
                backends,
                CaseConfig { node_offset, arc_offset, ..CaseConfig::with_all_options(label_count) },
                &lengths,
            );
        }
    }
}

/// A seen pair with a strongly negative weight cancels the factor of the pairs without a weight. The
/// node offsets make the gold labels, and so those pairs, carry most of the probability.
pub fn matches_scalar_with_sparse_transitions(backends: &[impl TrainingBackend]) {
    for (label_count, node_offset, arc_offset) in
        [(97, 0.0, 0.0), (97, 12.0, 1.5), (130, 12.0, 25.0), (130, 8.0, -9.0), (97, 0.0, 90.0)]
    {
        let config = CaseConfig {
            nodes: CellPattern::Seen,
            transitions: CellPattern::Seen,
            edges: CellPattern::None,
            attribute_count: 500,
            node_offset,
            arc_offset,
            ..CaseConfig::with_all_options(label_count)
        };
        let fully_labelled = CaseConfig { labelling: Labelling::Full, ..config };
        check_against_scalar(backends, fully_labelled, &generate_mixed_lengths(31, 24));
        check_against_scalar(backends, config, &generate_mixed_lengths(8, 24));
    }
}

pub fn matches_scalar_on_long_sequences(backends: &[impl TrainingBackend]) {
    check_against_scalar(backends, CaseConfig::with_defaults(1), &[100_000]);
    check_against_scalar(backends, CaseConfig::with_all_options(2), &[100_000]);
    check_against_scalar(backends, CaseConfig::with_defaults(7), &[3, 100_000, 0, 70]);
    check_against_scalar(
        backends,
        CaseConfig { nodes: CellPattern::Seen, ..CaseConfig::with_defaults(22) },
        &[5000, 1, 1025],
    );
    check_against_scalar(backends, CaseConfig::with_defaults(130), &[300]);
    check_against_scalar(
        backends,
        CaseConfig { node_offset: 60.0, arc_offset: 60.0, ..CaseConfig::with_defaults(3) },
        &[10_000],
    );
}
