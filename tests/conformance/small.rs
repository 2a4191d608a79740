//! Tests on sequences short enough to enumerate all paths.

use chaincrf::backend::TrainingBackend;
use chaincrf::model::ModelKind;
use chaincrf::random::Random;

use crate::case::{Case, CaseConfig, CellPattern, Labelling};
use crate::enumeration;
use crate::outputs::{BackendOutputs, assert_near};

/// Typical label counts, and counts just below and above each SIMD width.
pub const LABEL_COUNTS: [usize; 13] = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 22, 33, 130];

/// Returns lengths from 0 up to the longest with at most 1,100 paths, or up to 2 if that is larger.
fn get_lengths(label_count: usize) -> Vec<usize> {
    let max_length = 1100_usize.ilog(label_count.max(2)).max(2) as usize;
    let mut lengths = vec![max_length, 0, 1, 2];
    lengths
        .extend([max_length, max_length - 1, 1, max_length].iter().filter(|_| label_count < 100));
    lengths
}

/// Asserts that `gradient` matches finite differences of the enumerated loss, along coordinate axes
/// and along dense random directions.
fn check_finite_differences(case: &Case, gradient: &[f64]) {
    let random = &mut Random::new(1, 0);
    let len = gradient.len();
    for trial in (0..4).filter(|_| len > 0) {
        let axis = (trial % 2 == 0).then(|| random.next_below(len));
        let get_element =
            |index| axis.map_or(random.next_f64() - 0.5, |axis| f64::from(index == axis));
        let direction: Vec<_> = (0..len).map(get_element).collect();
        let terms = || gradient.iter().zip(&direction).map(|(g, d)| g * d);
        // The gradient may be rounded to f32; the finite differences are accurate to 1e-6.
        let tolerance = 1e-6 + 2e-7 * terms().map(f64::abs).sum::<f64>();
        let derivative = enumeration::compute_directional_derivative(case, &direction);
        assert_near(
            format_args!("{:?}: directional derivative", case.config),
            terms().sum(),
            derivative,
            tolerance,
        );
    }
}

fn check_case(backends: &[impl TrainingBackend], case: &Case) {
    let (gradient, hessian_diagonal) = if case.config.kind == ModelKind::Memm {
        let outcome = BackendOutputs::from_scalar(case);
        (outcome.gradient, outcome.hessian_diagonal)
    } else {
        enumeration::compute_derivatives(case)
    };
    check_finite_differences(case, &gradient);
    let loss = enumeration::compute_loss(case, &case.weights);
    let decoded = [false, true].map(|forced| enumeration::decode_case(case, forced));
    BackendOutputs { loss, gradient, hessian_diagonal, decoded }
        .assert_backends_match(backends, case);
}

fn check_config(backends: &[impl TrainingBackend], config: CaseConfig) {
    check_case(backends, &Case::new(config, &get_lengths(config.label_count)));
}

pub fn matches_enumeration_for_all_label_counts(backends: &[impl TrainingBackend]) {
    for label_count in LABEL_COUNTS {
        check_config(backends, CaseConfig::with_defaults(label_count));
        check_config(backends, CaseConfig::with_all_options(label_count));
    }
}

pub fn sparse_transitions_match_enumeration(backends: &[impl TrainingBackend]) {
    for arc_offset in [0.0, 20.0] {
        let config = CaseConfig {
            transitions: CellPattern::Seen,
            arc_offset,
            ..CaseConfig::with_defaults(65)
        };
        check_case(backends, &Case::new(config, &[2, 0, 1, 2, 2, 2]));
    }
}

pub fn matches_enumeration_for_all_table_layouts(backends: &[impl TrainingBackend]) {
    use CellPattern::{All, Mixed, None, Seen};
    for label_count in [3, 9] {
        for (nodes, transitions, edges, has_boundaries) in [
            (All, All, None, false),
            (Seen, All, None, false),
            (Seen, Seen, None, true),
            (Mixed, Mixed, None, true),
            (Mixed, None, None, true),
            (None, All, None, false),
            (None, None, None, false),
            (All, All, All, false),
            (Seen, Seen, Seen, true),
            (Mixed, None, Mixed, false),
        ] {
            check_config(
                backends,
                CaseConfig {
                    nodes,
                    transitions,
                    edges,
                    has_boundaries,
                    ..CaseConfig::with_defaults(label_count)
                },
            );
        }
    }
}

pub fn supports_values_weights_and_repeated_attributes(backends: &[impl TrainingBackend]) {
    for label_count in [2, 7, 22] {
        for nodes in [CellPattern::All, CellPattern::Seen] {
            let defaults = CaseConfig { nodes, ..CaseConfig::with_defaults(label_count) };
            check_config(backends, CaseConfig { has_values: true, ..defaults });
            check_config(backends, CaseConfig { has_sequence_weights: true, ..defaults });
            // Only one attribute occurs, so every token that has several repeats it.
            check_config(backends, CaseConfig { attribute_count: 2, ..defaults });
        }
    }
}

/// In f32, exp overflows above 88; in f64, above 709.
pub fn large_scores_do_not_overflow(backends: &[impl TrainingBackend]) {
    for label_count in [2, 7, 22] {
        for node_offset in [100.0, 1000.0] {
            check_config(
                backends,
                CaseConfig { node_offset, ..CaseConfig::with_defaults(label_count) },
            );
            check_config(
                backends,
                CaseConfig { node_offset, ..CaseConfig::with_all_options(label_count) },
            );
        }
    }
    // Transition scores with a large magnitude but a small spread.
    for offset in [-1000.0, 1000.0] {
        let mut case = Case::new(CaseConfig::with_defaults(5), &get_lengths(5));
        case.weights[..25].iter_mut().for_each(|w| *w += offset);
        case.config.arc_offset = offset.abs();
        check_case(backends, &case);
    }
}

/// Scaled f32 recursions are accurate at a spread of 25 and underflow at 60; f64 ones underflow at
/// 2,000.
pub fn wide_transition_ranges_do_not_underflow(backends: &[impl TrainingBackend]) {
    for label_count in [2, 3, 7, 33] {
        for offset in [25.0, 60.0, 2000.0] {
            check_config(
                backends,
                CaseConfig { arc_offset: offset, ..CaseConfig::with_defaults(label_count) },
            );
            check_config(
                backends,
                CaseConfig {
                    arc_offset: offset,
                    node_offset: offset,
                    ..CaseConfig::with_defaults(label_count)
                },
            );
            check_config(
                backends,
                CaseConfig {
                    arc_offset: offset,
                    node_offset: offset,
                    ..CaseConfig::with_all_options(label_count)
                },
            );
        }
    }
}

pub fn ties_resolve_to_lowest_label(backends: &[impl TrainingBackend]) {
    for label_count in [2, 5, 9, 22, 33] {
        // Weights of −1, 0 and 1 tie many paths. A step of 2 makes all weights zero, and ties all
        // paths.
        for weight_step in [1.0, 2.0] {
            check_config(
                backends,
                CaseConfig { weight_step, ..CaseConfig::with_defaults(label_count) },
            );
            check_config(
                backends,
                CaseConfig {
                    weight_step,
                    has_values: false,
                    ..CaseConfig::with_all_options(label_count)
                },
            );
        }
    }
}

pub fn supports_partial_labels(backends: &[impl TrainingBackend]) {
    for label_count in [2, 7, 33] {
        let partial =
            CaseConfig { labelling: Labelling::Partial, ..CaseConfig::with_defaults(label_count) };
        check_config(backends, partial);
        check_config(backends, CaseConfig { nodes: CellPattern::Seen, ..partial });
        // The allowed labels may all score far below the best label.
        check_config(backends, CaseConfig { node_offset: 200.0, ..partial });
        check_config(backends, CaseConfig { labelling: Labelling::Absent, ..partial });
    }
}

pub fn supports_memm_and_maxent(backends: &[impl TrainingBackend]) {
    for label_count in [1, 2, 7, 22] {
        let memm = CaseConfig { kind: ModelKind::Memm, ..CaseConfig::with_defaults(label_count) };
        check_config(backends, memm);
        check_config(backends, CaseConfig { node_offset: 100.0, arc_offset: 100.0, ..memm });
        check_config(
            backends,
            CaseConfig { kind: ModelKind::Memm, ..CaseConfig::with_all_options(label_count) },
        );
        let (kind, transitions) = (ModelKind::Maxent, CellPattern::None);
        check_config(backends, CaseConfig { kind, transitions, has_boundaries: false, ..memm });
    }
}

pub fn supports_empty_batches(backends: &[impl TrainingBackend]) {
    for lengths in [&[][..], &[0], &[0, 0, 0], &[1], &[0, 1, 0]] {
        check_case(backends, &Case::new(CaseConfig::with_defaults(3), lengths));
        check_case(backends, &Case::new(CaseConfig::with_all_options(9), lengths));
    }
}
