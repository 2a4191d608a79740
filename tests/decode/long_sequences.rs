//! Tests long sequences and large label sets against unscaled log-space recursions in `f64`.

use std::collections::HashSet;

use chaincrf::decode::{Request, Scratch};
use chaincrf::labels::{Constraints, Scheme};
use chaincrf::model::ModelKind;

use crate::case::{Case, CaseConfig};
use crate::enumeration::{compute_psi, log_sum_exp};
use crate::{assert_near, build_constraints, build_decoders};

const PATH_COUNT: usize = 8;

/// Builds the `[T][Y * Y]` scores of [`psi`], with −∞ in the cells that `constraints` forbid.
fn build_lattice(case: &Case, constraints: Option<&Constraints>) -> Vec<Vec<f64>> {
    let (label_count, mut lattice) =
        (case.config.label_count, compute_psi(case, &case.data[0], &case.weights));
    let last_token = lattice.len() - 1;
    for (t, scores) in lattice.iter_mut().enumerate() {
        for (cell, score) in scores.iter_mut().enumerate() {
            let (from, to) =
                ((t > 0).then_some((cell / label_count) as u32), Some((cell % label_count) as u32));
            if constraints.is_some_and(|constraints| {
                !constraints.is_allowed(from, to)
                    || (t == last_token && !constraints.is_allowed(to, None))
            }) {
                *score = f64::NEG_INFINITY;
            }
        }
    }
    lattice
}

/// Computes the `PATH_COUNT` best path scores, by keeping that many at every lattice node.
fn compute_best_scores(lattice: &[Vec<f64>], label_count: usize) -> Vec<f64> {
    let select_best = |mut scores: Vec<f64>| {
        scores.sort_by(|a, b| b.total_cmp(a));
        scores.truncate(PATH_COUNT);
        scores
    };
    let mut node_scores = vec![vec![0.0]];
    for scores in lattice {
        let extend_to = |j: usize| {
            let predecessors = node_scores.iter().zip(scores[j..].iter().step_by(label_count));
            select_best(
                predecessors
                    .flat_map(|(prefix_scores, arc)| {
                        prefix_scores.iter().map(move |score| score + arc)
                    })
                    .collect(),
            )
        };
        node_scores = (0..label_count).map(extend_to).collect();
    }
    select_best(node_scores.concat())
}

/// Computes log Z and the marginals by forward-backward in log space.
fn run_forward_backward(lattice: &[Vec<f64>], label_count: usize) -> (f64, Vec<Vec<f64>>) {
    let sum_in_log_space =
        |terms: &mut dyn Iterator<Item = f64>| log_sum_exp(&Vec::from_iter(terms));
    let mut alpha = vec![lattice[0].clone()];
    for (t, scores) in lattice[1..].iter().enumerate() {
        let compute_alpha = |j| {
            sum_in_log_space(
                &mut (0..label_count).map(|i| alpha[t][i] + scores[i * label_count + j]),
            )
        };
        alpha.push((0..label_count).map(compute_alpha).collect());
    }
    let (log_z, mut beta) = (log_sum_exp(&alpha[alpha.len() - 1]), vec![0.0; label_count]);
    for (row, scores) in alpha.iter_mut().zip(lattice).rev() {
        row.iter_mut().zip(&beta).for_each(|(a, b)| *a = (*a + b - log_z).exp());
        let compute_beta =
            |arcs: &[f64]| sum_in_log_space(&mut arcs.iter().zip(&beta).map(|(arc, b)| arc + b));
        beta = scores.chunks(label_count).map(compute_beta).collect();
    }
    (log_z, alpha)
}

fn assert_matches_reference(shape: CaseConfig, token_count: usize, scheme: Option<Scheme>) {
    let (case, label_count) = (Case::new(shape, &[token_count]), shape.label_count);
    let constraints = scheme.map(|scheme| build_constraints(scheme, label_count));
    let lattice = build_lattice(&case, constraints.as_ref());
    let (expected_scores, (log_z, marginals)) =
        (compute_best_scores(&lattice, label_count), run_forward_backward(&lattice, label_count));
    // Each token adds a few `f32` rounding errors, which in the worst case have the same sign.
    let tolerance = 1e-5 + 3e-7 * token_count as f64;
    let compute_score = |path: &[u32]| -> f64 {
        let get_cell =
            |t: usize| if t > 0 { path[t - 1] * label_count as u32 } else { 0 } + path[t];
        (0..token_count).map(|t| lattice[t][get_cell(t) as usize]).sum()
    };
    for decoder in build_decoders(&case, constraints.as_ref()) {
        let (lattices, scratch) =
            (decoder.bind_sequences(&case.sequences).unwrap(), &mut Scratch::default());
        let request = Request { paths: PATH_COUNT, marginals: true, ..Request::default() };
        let decoded = lattices.decode(0, &request, scratch).unwrap();
        assert_eq!(
            decoded.paths().map(|path| path.labels).collect::<HashSet<_>>().len(),
            PATH_COUNT
        );
        for (path, &expected) in decoded.paths().zip(&expected_scores) {
            assert_near(path.score, expected, tolerance);
            assert_near(compute_score(path.labels), expected, 1e-4);
        }
        assert_near(decoded.get_log_z().unwrap(), log_z, tolerance);
        for (t, row) in marginals.iter().enumerate() {
            row.iter()
                .zip(decoded.get_marginals(t))
                .for_each(|(&expected, &actual)| assert_near(actual, expected, 2e-5));
        }

        let request = Request { posterior: true, ..Request::default() };
        let path = lattices.decode(0, &request, scratch).unwrap().get_best_path().labels;
        assert!(compute_score(path).is_finite());
        for (row, &label) in marginals.iter().zip(path).filter(|_| scheme.is_none()) {
            assert_near(row[label as usize], row.iter().copied().fold(0.0, f64::max), 2e-5);
        }
    }
}

#[test]
fn crf_matches_reference_on_100_000_tokens() {
    assert_matches_reference(CaseConfig::with_defaults(3), 100_000, None);
    assert_matches_reference(CaseConfig::with_all_options(5), 100_000, Some(Scheme::Bioes));
}

#[test]
fn memm_matches_reference_on_100_000_tokens() {
    assert_matches_reference(
        CaseConfig { kind: ModelKind::Memm, ..CaseConfig::with_defaults(3) },
        100_000,
        Some(Scheme::Bio),
    );
}

/// With this many labels Viterbi skips predecessors.
#[test]
fn large_label_sets_match_reference() {
    for (label_count, node_offset) in [(41, 0.0), (41, 5.0), (130, 3.0)] {
        for scheme in [None, Some(Scheme::Bio), Some(Scheme::Bioes)] {
            assert_matches_reference(
                CaseConfig { node_offset, ..CaseConfig::with_defaults(label_count) },
                40,
                scheme,
            );
        }
    }
}
