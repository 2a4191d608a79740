use super::*;

fn build_evaluation(sequences: &[(&str, &str)]) -> Evaluation {
    let mut evaluation = Evaluation::default();
    for (gold, predicted) in sequences {
        evaluation.add_sequence(gold.split_whitespace(), predicted.split_whitespace()).unwrap();
    }
    evaluation
}

fn extract_spans(labels: &str) -> Vec<(usize, usize)> {
    let mut evaluation = Evaluation::default();
    let ids = evaluation.intern_labels(labels.split(' '));
    evaluation.entity_counters[0]
        .iter_entities(&ids, &ids)
        .map(|(span, _)| (span.start, span.end))
        .collect()
}

const SENTENCES: [(&str, &str); 4] = [
    ("B-PER I-PER O B-LOC", "B-PER I-PER O B-ORG"),
    ("O B-LOC I-LOC B-LOC", "O B-LOC B-LOC B-LOC"),
    ("", ""),
    ("B-PER O", "B-PER O"),
];

#[test]
fn entity_boundaries_match_conlleval() {
    assert_eq!(extract_spans("B-X I-X B-X O B-Y"), [(0, 2), (2, 3), (4, 5)]);
    assert_eq!(extract_spans("I-X I-X B-X I-Y O I-Y"), [(0, 2), (2, 3), (3, 4), (5, 6)]);
    assert_eq!(extract_spans("B-X I-X E-X S-X S-X O"), [(0, 3), (3, 4), (4, 5)]);
    assert_eq!(extract_spans("B-X L-X U-X I-X L-X L-X"), [(0, 2), (2, 3), (3, 5), (5, 6)]);
    assert_eq!(extract_spans("B M M E S B E M"), [(0, 4), (4, 5), (5, 7), (7, 8)]);
    assert_eq!(extract_spans("O B I O O I B"), [(1, 3), (5, 6), (6, 7)]);
}

#[test]
fn report_matches_worked_example() {
    let report = build_evaluation(&SENTENCES).build_report();
    assert_eq!((report.sequence_count, report.token_count), (3, 10));
    assert_eq!((report.token_accuracy, report.sequence_accuracy), (0.8, 1.0 / 3.0));
    assert_eq!(report.labels["I-LOC"], Scores { support: 1, ..Scores::default() });
    assert_eq!(report.labels["B-ORG"], Scores { predicted_count: 1, ..Scores::default() });
    // There are five gold entities and six predicted ones. Both `PER` entities match, as does the
    // last of the three `LOC` entities.
    let entities = report.entities.unwrap();
    assert_eq!(
        entities.overall,
        Scores {
            precision: 0.5,
            recall: 0.6,
            f1: 6.0 / 11.0,
            support: 5,
            predicted_count: 6,
            matched_count: 3
        }
    );
    let third = 1.0 / 3.0;
    assert_eq!(
        entities.types["LOC"],
        Scores {
            precision: third,
            recall: third,
            f1: third,
            support: 3,
            predicted_count: 3,
            matched_count: 1
        }
    );
    assert_eq!(Vec::from_iter(entities.types.keys()), ["LOC", "ORG", "PER"]);
}

#[test]
fn only_span_labels_get_entity_scores() {
    for labels in ["DT NN B-X", "S M L", "O O", ""] {
        assert_eq!(build_evaluation(&[(labels, labels)]).build_report().entities, None, "{labels}");
    }
    for labels in ["I-X O", "B M E S", "B I O", "I-<body> <body>"] {
        assert_eq!(
            build_evaluation(&[(labels, labels)]).build_report().entities.unwrap().overall.f1,
            1.0
        );
    }
}

#[test]
fn every_notation_gives_the_scores_of_standard_labels() {
    let expected = build_evaluation(&SENTENCES).build_report().entities;
    let translations: [fn(&str, &str) -> String; 4] = [
        |prefix, name| format!("{prefix}_{name}"),
        |prefix, name| format!("{name}-{prefix}"),
        |prefix, name| format!("{name}_{prefix}"),
        |prefix, name| if prefix == "B" { format!("I-{name}") } else { name.into() },
    ];
    for (translate, outside) in translations.iter().flat_map(|it| [(it, "O"), (it, "OTHER")]) {
        let translate_all = |labels: &str| {
            let parts = labels.split_whitespace().map(|label| label.split_once('-'));
            Vec::from_iter(parts.map(|it| it.map_or(outside.into(), |it| translate(it.0, it.1))))
        };
        let mut evaluation = Evaluation::default();
        for (gold, predicted) in SENTENCES {
            evaluation.add_sequence(translate_all(gold), translate_all(predicted)).unwrap();
        }
        assert_eq!(evaluation.build_report().entities, expected, "{}", translate("B", "X"));
        assert_eq!(evaluation.list_non_span_labels(), (vec![], true));
    }
}

#[test]
fn strict_mode_counts_only_well_formed_entities() {
    for (labels, gold, predicted, expected_counts, ill_formed_count) in [
        ("O B-X I-X", "B-X I-X O B-X O I-X", "I-X I-X O B-X O I-X", (2, 1, 1), 1),
        ("O B-X I-X E-X S-X", "B-X E-X S-X B-X E-X", "B-X I-X S-X B-X E-X", (3, 2, 2), 0),
    ] {
        let mut evaluation = Evaluation::new(labels.split(' '));
        evaluation.enable_strict_mode();
        evaluation.add_sequence(gold.split(' '), predicted.split(' ')).unwrap();
        let scores = evaluation.compute_entity_scores().overall;
        assert_eq!((scores.support, scores.predicted_count, scores.matched_count), expected_counts);
        assert_eq!(evaluation.get_ill_formed_gold_count(), ill_formed_count);
    }
}

#[test]
fn unseen_gold_label_counts_as_misclassification() {
    let mut evaluation = Evaluation::new(["O", "B-X", "B-unused"]);
    let unseen_id = evaluation.intern_label(b"B-\xff");
    evaluation.add_sequence_ids(&[0, unseen_id], &[0, 1]).unwrap();
    let report = evaluation.build_report();
    assert_eq!((unseen_id, report.token_accuracy), (3, 0.5));
    assert_eq!(Vec::from_iter(report.labels.keys()), ["B-X", "B-\\xff", "O"]);
}

#[test]
fn invalid_sequence_leaves_counts_unchanged() {
    let mut evaluation = Evaluation::new(["A", "B"]);
    assert!(evaluation.add_sequence_ids(&[0, 1], &[0]).is_err());
    assert!(evaluation.add_sequence_ids(&[0, 1], &[0, 2]).is_err());
    assert_eq!(evaluation.build_report(), Evaluation::new(["A", "B"]).build_report());
}

#[test]
fn merged_evaluations_equal_single_evaluation() {
    for split_index in 0..=SENTENCES.len() {
        let mut merged = build_evaluation(&SENTENCES[split_index..]);
        merged.merge(&build_evaluation(&SENTENCES[..split_index]));
        assert_eq!(merged.build_report(), build_evaluation(&SENTENCES).build_report());
    }
}

#[test]
fn json_keys_are_stable() {
    let to_json =
        |sequences| serde_json::to_value(build_evaluation(sequences).build_report()).unwrap();
    let report = to_json(&SENTENCES[..]);
    assert_eq!(report["token_accuracy"], 0.8);
    assert_eq!(report["labels"]["B-PER"]["support"], 2);
    assert_eq!(report["entities"]["recall"], 0.6);
    assert_eq!(report["entities"]["types"]["PER"]["f1"], 1.0);
    assert_eq!(to_json(&[("NN", "VB")]).get("entities"), None);
}

#[test]
fn table_aligns_columns_and_escapes_control_characters() {
    let expected = "\
label      precision  recall      F1   support
B-\\u{1b}é      50.00  100.00   66.67         1
O               0.00    0.00    0.00         1

entity   precision  recall      F1   support
\\u{1b}é      50.00  100.00   66.67         1
(all)        50.00  100.00   66.67         1

token accuracy      50.00% of 2
sequence accuracy    0.00% of 1
entity F1           66.67";
    assert_eq!(
        build_evaluation(&[("B-\x1bé O", "B-\x1bé B-\x1bé")]).build_report().to_string(),
        expected
    );
}
