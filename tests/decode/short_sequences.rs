//! Tests every combination of request options on short sequences against path enumeration.

use std::collections::HashSet;

use chaincrf::decode::{DecodedSequence, Forcing, Request, Scratch};
use chaincrf::labels::{Constraints, Scheme};
use chaincrf::model::ModelKind;

use crate::case::{Case, CaseConfig, CellPattern, Labelling, Sequence};
use crate::enumeration::{Enumeration, log_sum_exp};
use crate::{assert_near, build_constraints, build_decoders, is_allowed_path};

/// Marginals and MEMM normalisers are rounded to `f32`. The CRF scores of these cases are exact.
const TOLERANCE: f64 = 5e-5;

/// The expected decoding results for one sequence, computed by path enumeration.
struct Reference {
    label_count: usize,
    /// The paths that may be returned, and the paths that log Z sums over.
    allowed: Enumeration,
    summed: Enumeration,
    log_z: f64,
    marginals: Vec<Vec<f64>>,
}

impl Reference {
    fn new(
        case: &Case,
        sequence: &Sequence,
        constraints: Option<&Constraints>,
        forcing: Forcing,
    ) -> Self {
        let label_count = case.config.label_count;
        let forced = [forcing != Forcing::Free, forcing == Forcing::Conditioned];
        let [allowed, summed] = forced.map(|forced| {
            let mut enumeration = Enumeration::new(case, sequence, &case.weights, forced);
            for path_index in 0..enumeration.scores.len() {
                if !is_allowed_path(
                    constraints,
                    &get_path_labels(&enumeration, label_count, path_index),
                ) {
                    enumeration.scores[path_index] = f64::NEG_INFINITY;
                }
            }
            enumeration
        });
        let [marginals, _] = summed.compute_marginals();
        Self { label_count, log_z: log_sum_exp(&summed.scores), allowed, summed, marginals }
    }

    /// Iterates over the per-token terms of the ranking score of path `path_index`.
    fn iter_token_scores(&self, path_index: usize, posterior: bool) -> impl Iterator<Item = f64> {
        self.allowed.iter_cells(path_index).map(move |(t, cell)| match posterior {
            true => self.marginals[t][cell % self.label_count].max(f32::MIN_POSITIVE.into()).ln(),
            false => self.allowed.psi[t][cell],
        })
    }

    fn compute_ranked_scores(&self, posterior: bool) -> Vec<f64> {
        let path_indices =
            (0..self.allowed.scores.len()).filter(|&index| self.allowed.scores[index].is_finite());
        let mut scores: Vec<f64> =
            path_indices.map(|index| self.iter_token_scores(index, posterior).sum()).collect();
        scores.sort_by(|a, b| b.total_cmp(a));
        scores
    }

    fn assert_matches(
        &self,
        decoded: &DecodedSequence,
        request: &Request,
        ranked_scores: &[f64],
        tolerance: f64,
    ) {
        assert_eq!(decoded.paths().len(), request.paths.min(ranked_scores.len()));
        assert_near(decoded.get_log_z().unwrap(), self.log_z, tolerance);
        for (t, row) in self.marginals.iter().enumerate().filter(|_| request.marginals) {
            assert_eq!(decoded.get_marginals(t).len(), row.len());
            row.iter()
                .zip(decoded.get_marginals(t))
                .for_each(|(&expected, &actual)| assert_near(actual, expected, tolerance));
        }
        let (mut seen, mut previous_score) = (HashSet::new(), f64::INFINITY);
        for (path, &score) in decoded.paths().zip(ranked_scores) {
            let path_index =
                path.labels.iter().rfold(0, |rest, &y| rest * self.label_count + y as usize);
            assert!(self.allowed.scores[path_index].is_finite() && seen.insert(path_index));
            assert!(path.score <= std::mem::replace(&mut previous_score, path.score));
            let probability = (self.summed.scores[path_index] - self.log_z).exp();
            assert_near(path.probability.unwrap(), probability, tolerance);
            assert_eq!(path.log_probability.map(f64::exp), path.probability);
            // Marginals have a bounded absolute error, so compare them rather than their
            // logarithms.
            let to_comparable = |x: f64| if request.posterior { x.exp() } else { x };
            assert_near(to_comparable(path.score), to_comparable(score), tolerance);
            assert_eq!(path.token_scores.len(), path.labels.len());
            for (&actual, expected) in
                path.token_scores.iter().zip(self.iter_token_scores(path_index, request.posterior))
            {
                assert_near(
                    to_comparable(actual.into()),
                    to_comparable(expected),
                    tolerance + expected.abs() * 1e-7,
                );
            }
        }
    }
}

pub fn get_path_labels(
    enumeration: &Enumeration,
    label_count: usize,
    path_index: usize,
) -> Vec<u32> {
    enumeration.iter_cells(path_index).map(|(_, cell)| (cell % label_count) as u32).collect()
}

/// Checks every request against enumeration. Returns the number of combinations of sequence,
/// forcing and ranking that have no allowed path.
fn check_all_requests(
    shape: CaseConfig,
    lengths: &[usize],
    constraints: Option<&Constraints>,
    tolerance: f64,
) -> usize {
    let case = Case::new(CaseConfig { labelling: Labelling::Partial, ..shape }, lengths);
    let (decoders, scratch, mut infeasible_count) =
        (build_decoders(&case, constraints), &mut Scratch::default(), 0);
    let bound_lattices: Vec<_> =
        decoders.iter().map(|decoder| decoder.bind_sequences(&case.sequences).unwrap()).collect();
    for (sequence_index, sequence) in case.data.iter().enumerate() {
        for forcing in [Forcing::Free, Forcing::Conditioned, Forcing::PathsOnly] {
            let reference = Reference::new(&case, sequence, constraints, forcing);
            let base_request =
                Request { forcing, scores: true, probabilities: true, ..Request::default() };
            for posterior in [false, true] {
                let ranked_scores = reference.compute_ranked_scores(posterior);
                infeasible_count += usize::from(ranked_scores.is_empty());
                for (paths, marginals) in [(1, false), (7, true), (300, false)] {
                    let request = Request { paths, posterior, marginals, ..base_request };
                    for lattices in &bound_lattices {
                        match lattices.decode(sequence_index, &request, scratch) {
                            Ok(decoded) => reference.assert_matches(
                                decoded,
                                &request,
                                &ranked_scores,
                                tolerance,
                            ),
                            Err(error) => assert!(ranked_scores.is_empty(), "{error}"),
                        }
                    }
                }
            }
            let scores = reference.summed.scores.iter().enumerate();
            let step = scores.len() / 9 + 1;
            for (path_index, score) in scores.step_by(step).filter(|_| forcing == Forcing::Free) {
                let path = get_path_labels(&reference.summed, shape.label_count, path_index);
                for lattices in &bound_lattices {
                    let actual =
                        lattices.compute_log_probability(sequence_index, &path, scratch).unwrap();
                    assert_near(actual, score - reference.log_z, tolerance);
                }
            }
        }
    }
    infeasible_count
}

/// Returns each model kind, without and with edge attributes and values.
pub fn iter_case_configs(label_count: usize) -> impl Iterator<Item = CaseConfig> {
    let default_config = CaseConfig::with_defaults(label_count);
    let maxent = CaseConfig {
        kind: ModelKind::Maxent,
        transitions: CellPattern::None,
        has_boundaries: false,
        ..default_config
    };
    let chain_configs = [default_config, CaseConfig::with_all_options(label_count)].into_iter();
    chain_configs
        .flat_map(|shape| [shape, CaseConfig { kind: ModelKind::Memm, ..shape }])
        .chain([maxent])
}

const LABEL_COUNTS_AND_LENGTHS: [(usize, &[usize]); 7] = [
    (1, &[0, 1, 5]),
    (2, &[1, 9, 0, 2, 6]),
    (3, &[6, 1, 5, 2, 4]),
    (5, &[4, 4, 0, 1, 3, 5]),
    (9, &[3, 1, 4, 2]),
    (17, &[3, 2, 1]),
    (37, &[2, 2, 1]),
];

#[test]
fn unconstrained_decoding_matches_enumeration() {
    for (label_count, lengths) in LABEL_COUNTS_AND_LENGTHS {
        iter_case_configs(label_count)
            .for_each(|shape| assert_eq!(check_all_requests(shape, lengths, None, TOLERANCE), 0));
    }
}

#[test]
fn constrained_decoding_matches_enumeration() {
    for (scheme, min_label_count) in [(Scheme::Bio, 2), (Scheme::Bioes, 5)] {
        let mut infeasible_count = 0;
        for (label_count, lengths) in LABEL_COUNTS_AND_LENGTHS
            .into_iter()
            .filter(|&(label_count, _)| label_count >= min_label_count)
        {
            let constraints = build_constraints(scheme, label_count);
            infeasible_count += iter_case_configs(label_count)
                .map(|shape| check_all_requests(shape, lengths, Some(&constraints), TOLERANCE))
                .sum::<usize>();
        }
        assert!(infeasible_count > 0, "some forced labels should contradict {scheme}");
    }
}

#[test]
fn tied_paths_are_each_listed_once() {
    for label_count in [3, 5] {
        let shape = CaseConfig {
            weight_step: 1.0,
            attribute_count: 3,
            ..CaseConfig::with_defaults(label_count)
        };
        check_all_requests(shape, &[5, 4, 2], None, TOLERANCE);
        check_all_requests(
            shape,
            &[5, 4, 2],
            Some(&build_constraints(Scheme::Bio, label_count)),
            TOLERANCE,
        );
    }
}

/// In these cases, forbidden paths often outweigh all allowed paths by more than the `f32` range.
#[test]
fn constraints_hold_against_large_scores() {
    let constraints = build_constraints(Scheme::Bioes, 5);
    for (node_offset, arc_offset) in
        [(12.0, 0.0), (40.0, 0.0), (200.0, 0.0), (0.0, 60.0), (90.0, 90.0)]
    {
        for shape in [CaseConfig::with_defaults(5), CaseConfig::with_all_options(5)] {
            check_all_requests(
                CaseConfig { node_offset, arc_offset, ..shape },
                &[4; 9],
                Some(&constraints),
                TOLERANCE,
            );
        }
    }
}

#[test]
fn schemes_allow_expected_transitions() {
    let list_successors = |scheme, names: &str| {
        let names: Vec<_> = names.split(' ').collect();
        let constraints =
            Constraints::from_scheme(scheme, names.iter().map(|name| name.as_bytes())).unwrap();
        let iter_states = || [None].into_iter().chain((0..names.len() as u32).map(Some));
        let get_name = |id: Option<u32>| id.map_or("|", |id| names[id as usize]);
        let format_successors = |previous| {
            Vec::from_iter(
                iter_states().filter(|&next| constraints.is_allowed(previous, next)).map(get_name),
            )
            .join(" ")
        };
        Vec::from_iter(iter_states().map(format_successors))
    };
    let (outside_span, inside_span, between_spans) = ("| O B-X", "| O B-X I-X", "| B S");
    assert_eq!(
        list_successors(Scheme::Bio, "O B-X I-X I-Y"),
        [outside_span, outside_span, inside_span, inside_span, "| O B-X I-Y"]
    );
    assert_eq!(
        list_successors(Scheme::Bmes, "B M E S"),
        [between_spans, "M E", "M E", between_spans, between_spans]
    );
    assert_eq!(
        list_successors(Scheme::Bioes, "O B-X E-X E-Y"),
        [outside_span, outside_span, "E-X", outside_span, outside_span]
    );
}
