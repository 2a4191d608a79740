//! Tests of the readers on each directory in `tests/cases`.

use std::path::{Path, PathBuf};

use chaincrf::Result;
use chaincrf::corpus::{Corpus, Dialect, LabelledCorpus, ReadOptions, Template, UNKNOWN};

use crate::{
    assert_line_error, collect_attribute_names, collect_names, decode_lossy, get_error_message,
    parse_input,
};

fn get_case_path(case: &str, file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(case).join(file)
}

fn read_training_file(case: &str, file: &str) -> Result<Corpus> {
    let template = file
        .ends_with(".txt")
        .then(|| Template::open(get_case_path(case, "template.txt"), Dialect::Native));
    let options = ReadOptions { template: template.transpose()?, ..ReadOptions::default() };
    Corpus::read([get_case_path(case, file)], &options)
}

fn read_test_file(case: &str, file: &str, corpus: &Corpus) -> LabelledCorpus {
    LabelledCorpus::read(get_case_path(case, file), &corpus.vocabulary, &ReadOptions::default())
        .unwrap()
}

/// Reads the training corpus of `case` in each available format.
fn read_training_corpora(case: &str) -> impl Iterator<Item = Corpus> {
    let files =
        ["train.txt", "train.items"].into_iter().filter(|file| get_case_path(case, file).exists());
    files.map(|file| read_training_file(case, file).unwrap())
}

#[test]
fn colons_in_labels_and_attributes_are_parsed() {
    assert!(
        collect_names(
            &read_training_file("colon-in-attribute", "train.txt").unwrap().vocabulary.labels
        )
        .contains(&":".into())
    );
    let corpus = read_training_file("colon-in-attribute", "train.items").unwrap();
    assert_eq!(collect_names(&corpus.vocabulary.nodes), ["w=12:30", "w=12:3", r"w=c:\tmp", "w=12"]);
    assert_eq!(corpus.sequences.nodes.values.unwrap()[..4], [1.0, 1.0, 1.0, 2.0]);
    let read_invalid_file = || read_training_file("colon-in-attribute", "bad.items");
    assert_line_error(read_invalid_file(), 3, "`alpha` after the colon is not a number");
    assert_line_error(read_invalid_file(), 3, r"write \:");
}

#[test]
fn line_terminators_and_byte_order_marks_are_stripped() {
    for corpus in read_training_corpora("crlf-line-ends").chain(read_training_corpora("utf8-bom")) {
        let vocabulary = &corpus.vocabulary;
        let lines = vocabulary.template.iter().flat_map(Template::iter_lines);
        let mut all_names = lines.chain(vocabulary.labels.iter()).chain(vocabulary.nodes.iter());
        assert!(all_names.all(|name| !decode_lossy(name).contains(['\r', '\u{feff}'])));
    }
    for corpus in read_training_corpora("crlf-line-ends") {
        assert_eq!((corpus.sequences.len(), corpus.vocabulary.labels.len()), (4, 3));
        assert!(corpus.vocabulary.has_transitions());
    }
}

#[test]
fn docstart_lines_are_markers() {
    let case = "docstart-and-blank-runs";
    let corpus = read_training_file(case, "train.txt").unwrap();
    let Corpus { sequences, vocabulary } = &corpus;
    assert_eq!((sequences.len(), sequences.get_token_count(), vocabulary.labels.len()), (4, 11, 4));
    assert_eq!(*read_test_file(case, "test.txt", &corpus).sequences.starts, [0, 3, 6]);
    let batch = parse_input(
        std::fs::read(get_case_path(case, "test.txt")).unwrap(),
        vocabulary,
        &ReadOptions::default(),
    )
    .unwrap();
    let markers: Vec<_> = batch
        .iter_markers()
        .map(|marker| (marker.token_index, decode_lossy(marker.line), marker.is_standalone))
        .collect();
    assert_eq!(markers, [(0, "-DOCSTART- -X- -X- O".into(), true)]);
}

#[test]
fn empty_training_file_error_includes_path() {
    for file in ["train.txt", "train.items"] {
        assert!(
            get_error_message(read_training_file("empty-training-set", file))
                .ends_with(&format!("{file}: the file contains no sequences"))
        );
    }
}

#[test]
fn hash_sign_is_parsed_as_token() {
    for corpus in read_training_corpora("hash-token") {
        assert_eq!((corpus.sequences.len(), corpus.sequences.get_token_count()), (3, 10));
    }
}

#[test]
fn only_ascii_whitespace_separates_columns() {
    let corpus = read_training_file("ideographic-space-token", "train.txt").unwrap();
    assert_eq!((corpus.sequences.len(), corpus.vocabulary.schema.column_count), (4, 1));
    let test_set = read_test_file("ideographic-space-token", "test.txt", &corpus);
    let tokens =
        collect_attribute_names(&test_set.sequences.nodes, &corpus.vocabulary.nodes).concat();
    assert_eq!(tokens[..3], ["U00:\u{3000}", "U00:12\u{a0}500", "U00:\u{a0}"]);
}

#[test]
fn suffix_preserves_multibyte_characters() {
    let corpus = read_training_file("multibyte-suffix", "train.txt").unwrap();
    assert_eq!(collect_names(&corpus.vocabulary.nodes), ["U00:た", "U00:原"]);
    assert!(!corpus.vocabulary.has_transitions());
}

#[test]
fn large_and_negative_values_are_preserved() {
    let large = read_training_file("large-feature-value", "train.items").unwrap();
    assert!(
        read_test_file("large-feature-value", "test.items", &large)
            .sequences
            .nodes
            .values
            .unwrap()
            .contains(&1e6)
    );
    let negative = read_training_file("negative-feature-values", "train.items").unwrap();
    assert!(negative.sequences.nodes.values.unwrap().iter().any(|&value| value < 0.0));
}

#[test]
fn non_finite_values_are_rejected() {
    assert_line_error(
        read_training_file("nan-feature-value", "train.items"),
        5,
        "the value of `rise` is not finite",
    );
    assert_line_error(
        read_training_file("nan-feature-value", "bad.items"),
        2,
        "the value of `fall` is not finite",
    );
}

#[test]
fn non_ascii_labels_are_preserved() {
    for corpus in read_training_corpora("non-ascii-labels") {
        for label in ["B-Prénom", "B-人名", "B-地名"] {
            assert!(corpus.vocabulary.labels.find(label.as_bytes()).is_some());
        }
    }
}

#[test]
fn ragged_rows_and_out_of_range_template_columns_are_rejected() {
    assert_line_error(
        read_training_file("ragged-columns", "train.txt"),
        6,
        "train.txt:6: found 2 columns, but earlier lines have 3",
    );
    let expected_message = "template.txt:3: column 2 is the label; the input columns are 0 and 1";
    assert_line_error(
        read_training_file("template-column-out-of-range", "train.txt"),
        3,
        expected_message,
    );
}

#[test]
fn out_of_vocabulary_gold_label_keeps_its_name() {
    let corpus = read_training_file("unseen-gold-label", "train.txt").unwrap();
    let LabelledCorpus { sequences, labels, gold } =
        read_test_file("unseen-gold-label", "test.txt", &corpus);
    assert_eq!(sequences.labels.iter().position(|&label| label == UNKNOWN), Some(2));
    assert_eq!((&gold[3..], labels.get(gold[2])), (&sequences.labels[3..], &b"B-ORG"[..]));
}

#[test]
fn decoder_and_trainer_cases_parse() {
    assert_eq!(
        read_training_file("nbest-exceeds-paths", "train.txt").unwrap().vocabulary.labels.len(),
        2
    );
    assert_eq!(
        read_training_file("warm-start-new-label", "more.txt").unwrap().vocabulary.labels.len(),
        4
    );
    let corpus = read_training_file("illegal-bio-start", "train.txt").unwrap();
    assert_eq!(
        *read_test_file("illegal-bio-start", "test.txt", &corpus).sequences.starts,
        [0, 2, 5]
    );
}
