//! Tests span probabilities against path enumeration.

use chaincrf::decode::{Decoder, Forcing, Request, Scratch};
use chaincrf::labels::{Constraints, Scheme, SpanEncoding};

use crate::case::{Case, CaseConfig, Labelling, to_f32};
use crate::enumeration::{Enumeration, log_sum_exp};
use crate::short_sequences::{get_path_labels, iter_case_configs};
use crate::{assert_near, is_allowed_path};

/// Each entry has five label names, the same labels in the form `B-X`, and a scheme that fits them.
const LABEL_SETS: [(&str, &str, Option<Scheme>); 6] = [
    ("O B-X I-X B-Y I-Y", "O B-X I-X B-Y I-Y", Some(Scheme::Bio)),
    ("B-X I-X E-X S-X O", "B-X I-X E-X S-X O", Some(Scheme::Bioes)),
    ("X-B X-I OTHER Y-B Y-I", "B-X I-X O B-Y I-Y", Some(Scheme::Bio)),
    ("B_X I_X L_X U_X O", "B-X I-X E-X S-X O", Some(Scheme::Bioes)),
    ("I-<a> <a> I-<b> <b> <other>", "B-<a> I-<a> B-<b> I-<b> O", Some(Scheme::Grobid)),
    ("Number Street City Zip O", "I-Number I-Street I-City I-Zip O", None),
];

/// Lists the spans of `path` by conlleval's rules.
fn list_spans<'a>(labels: &[&'a str], path: &[u32]) -> Vec<(usize, usize, &'a str)> {
    let (mut spans, mut open_type) = (Vec::new(), None);
    for (t, &label) in path.iter().enumerate() {
        let Some((prefix, entity_type)) = labels[label as usize].split_once('-') else {
            open_type = None;
            continue;
        };
        match spans.last_mut() {
            Some((_, end, _)) if "IE".contains(prefix) && open_type == Some(entity_type) => {
                *end += 1
            }
            _ => spans.push((t, t + 1, entity_type)),
        }
        open_type = "BI".contains(prefix).then_some(entity_type);
    }
    spans
}

fn build_decoder(
    case: &Case,
    names: &str,
    scheme: Option<Scheme>,
) -> (Decoder<Vec<f32>>, Option<Constraints>) {
    let iter_names = || names.split(' ').map(str::as_bytes);
    let constraints = scheme.map(|scheme| Constraints::from_scheme(scheme, iter_names()).unwrap());
    let decoder = Decoder::new(&case.layout, to_f32(&case.weights), constraints.as_ref()).unwrap();
    (decoder.with_span_encoding(SpanEncoding::new(iter_names(), scheme)).unwrap(), constraints)
}

fn assert_matches_enumeration(config: CaseConfig) {
    let case = Case::new(CaseConfig { labelling: Labelling::Partial, ..config }, &[4, 0, 1, 2, 4]);
    let (scratch, mut uncertain_count) = (&mut Scratch::default(), 0);
    let label_sets = LABEL_SETS.into_iter().flat_map(|it| [it, (it.0, it.1, None)]);
    for (names, standard_names, scheme) in label_sets {
        let (decoder, constraints) = build_decoder(&case, names, scheme);
        let lattices = decoder.bind_sequences(&case.sequences).unwrap();
        let labels = Vec::from_iter(standard_names.split(' '));
        for (index, sequence) in case.data.iter().enumerate() {
            for forcing in [Forcing::Free, Forcing::Conditioned, Forcing::PathsOnly] {
                let request = Request { forcing, spans: true, ..Request::default() };
                let Ok(decoded) = lattices.decode(index, &request, scratch) else {
                    assert!(forcing != Forcing::Free && scheme.is_some());
                    continue;
                };
                let is_forced = forcing == Forcing::Conditioned;
                let enumeration = Enumeration::new(&case, sequence, &case.weights, is_forced);
                let (spans, scores): (Vec<_>, Vec<_>) = (enumeration.scores.iter().enumerate())
                    .map(|(index, &score)| (get_path_labels(&enumeration, 5, index), score))
                    .filter(|(path, _)| is_allowed_path(constraints.as_ref(), path))
                    .map(|(path, score)| (list_spans(&labels, &path), score))
                    .unzip();
                let log_z = log_sum_exp(&scores);
                let expected_spans = list_spans(&labels, decoded.get_best_path().labels);
                assert_eq!(decoded.get_spans().len(), expected_spans.len());
                for (span, expected) in decoded.get_spans().iter().zip(expected_spans) {
                    assert_eq!((span.start, span.end, &*span.label), expected);
                    let matches = spans.iter().zip(&scores).filter(|it| it.0.contains(&expected));
                    let probability = matches.map(|(_, score)| (score - log_z).exp()).sum();
                    // Only a MEMM's normalisers are rounded to f32.
                    assert_near(span.probability, probability, 2e-5);
                    uncertain_count += usize::from((0.01..0.99).contains(&probability));
                }
            }
        }
    }
    assert!(uncertain_count > 10, "{uncertain_count} spans have an uncertain probability");
}

#[test]
fn span_probabilities_match_enumeration() {
    iter_case_configs(5).for_each(assert_matches_enumeration);
}

/// The factors of these lattices underflow in f64.
#[test]
fn span_probabilities_match_enumeration_with_large_scores() {
    for config in [CaseConfig::with_defaults(5), CaseConfig::with_all_options(5)] {
        assert_matches_enumeration(CaseConfig { node_offset: 1024.0, ..config });
        assert_matches_enumeration(CaseConfig { arc_offset: 1024.0, ..config });
    }
}

/// A span `S-X` has exactly one label sequence, so its probability is that label's marginal.
#[test]
fn long_sequence_has_finite_log_probability_and_accurate_spans() {
    let case = Case::new(CaseConfig::with_defaults(5), &[50_000]);
    let (decoder, _) = build_decoder(&case, "B-X I-X E-X S-X O", Some(Scheme::Bioes));
    let (lattices, scratch) =
        (decoder.bind_sequences(&case.sequences).unwrap(), &mut Scratch::default());
    let request = Request { spans: true, marginals: true, ..Request::default() };
    let decoded = lattices.decode(0, &request, scratch).unwrap();
    let path = decoded.get_best_path();
    assert_eq!(path.probability, Some(0.0));
    assert_near(path.log_probability.unwrap(), path.score - decoded.get_log_z().unwrap(), 1e-6);
    let singles = Vec::from_iter(decoded.get_spans().iter().filter(|it| it.end == it.start + 1));
    assert!(singles.len() > 1000);
    for span in singles {
        assert_near(decoded.get_marginals(span.start)[3], span.probability, 2e-5);
    }
}
