//! Trains on and tags each case in `tests/cases`.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::test_directory::{TestDirectory, assert_near};

/// For each data format of `case`, trains the model `m` in a copy of the case directory. Returns
/// each directory with the name of its test file.
fn train_case(case: &str) -> Vec<(TestDirectory, String)> {
    let case_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(case);
    let train_format = |(extension, flags)| {
        let directory = TestDirectory::with_case(case);
        directory
            .run_command(&format!("train train.{extension} -o m --l2 0.2 {flags}"))
            .assert_success();
        (directory, format!("test.{extension}"))
    };
    let formats = [("txt", "-t template.txt"), ("items", "")].into_iter();
    let trained_cases: Vec<_> = formats
        .filter(|(extension, _)| case_directory.join("test").with_extension(extension).exists())
        .map(train_format)
        .collect();
    assert!(!trained_cases.is_empty());
    trained_cases
}

/// Runs `tag` with `arguments`, and returns the predicted labels with ` / ` between sequences.
fn predict_labels(directory: &TestDirectory, arguments: &str) -> String {
    let stdout =
        directory.run_command(&format!("tag -m m --labels-only {arguments}")).assert_success();
    stdout.trim_end().replace("\n\n", " / ").replace('\n', " ")
}

fn sum_probabilities<'a>(numbers: impl Iterator<Item = &'a Value>) -> Value {
    let probabilities = numbers.map(|number| number.as_f64().unwrap());
    probabilities
        .inspect(|probability| assert!((0.0..=1.0).contains(probability)))
        .sum::<f64>()
        .into()
}

#[test]
fn each_case_predicts_expected_labels() {
    for (case, expected) in [
        ("crlf-line-ends", "B-PER O B-LOC / O O B-LOC"),
        ("docstart-and-blank-runs", "B-PER O B-LOC / O O B-ORG"),
        ("hash-token", "TAG O SYM NUM"),
        ("ideographic-space-token", "SP NUM SP NAME / W SP DAY"),
        ("large-feature-value", "UP DOWN UP"),
        ("multibyte-suffix", "VERB / PLACE"),
        ("negative-feature-values", "WEST / SOUTH"),
        ("non-ascii-labels", "B-Prénom O B-人名 O B-地名 O"),
        ("unseen-gold-label", "B-PER O B-LOC / O O B-LOC"),
        ("utf8-bom", "B-ORG / B-PER O"),
    ] {
        for (directory, test_file) in train_case(case) {
            assert_eq!(predict_labels(&directory, &test_file), expected, "{case}/{test_file}");
        }
    }
    let actual = train_case("colon-in-attribute")
        .into_iter()
        .map(|(directory, test_file)| predict_labels(&directory, &test_file));
    assert_eq!(Vec::from_iter(actual), ["O : TIME / O : SCORE", "SCORE / TIME / PATH / NUM"]);
}

#[test]
fn markers_are_echoed_but_not_scored() {
    let (directory, test_file) = &train_case("docstart-and-blank-runs")[0];
    assert!(
        directory
            .run_command(&format!("tag -m m {test_file}"))
            .assert_success()
            .starts_with("-DOCSTART- -X- -X- O\n\nOskan")
    );
    assert_eq!(
        directory.run_command(&format!("eval -m m {test_file} --json")).parse_json_lines()[0]["tokens"],
        6
    );
}

#[test]
fn ideographic_spaces_are_echoed_unchanged() {
    let (directory, test_file) = &train_case("ideographic-space-token")[0];
    let stdout = directory.run_command(&format!("tag -m m {test_file}")).assert_success();
    let input = std::fs::read_to_string(directory.get_path(test_file)).unwrap();
    let echoed = stdout.lines().filter_map(|line| Some(line.rsplit_once('\t')?.0));
    assert!(echoed.eq(input.lines().filter(|line| !line.is_empty())));
}

#[test]
fn bio_constraints_give_best_valid_path() {
    for (directory, test_file) in train_case("illegal-bio-start") {
        assert_eq!(predict_labels(&directory, &test_file), "B-LOC O / B-LOC I-LOC O");
        assert!(
            predict_labels(&directory, &format!("{test_file} --scheme none"))
                .starts_with("I-LOC O / ")
        );
    }
}

#[test]
fn large_feature_values_give_normalised_probabilities() {
    let (directory, test_file) = &train_case("large-feature-value")[0];
    let result = &directory
        .run_command(&format!("tag -m m {test_file} --json --marginals --nbest 9"))
        .parse_json_lines()[0];
    let paths = result["nbest"].as_array().unwrap();
    assert_near(&sum_probabilities(paths.iter().map(|path| &path["probability"])), 1.0);
    for token in result["marginals"].as_array().unwrap() {
        assert_near(&sum_probabilities(token.as_object().unwrap().values()), 1.0);
    }
    assert_near(&result["marginals"][0]["UP"], 1.0);
    assert_near(&result["marginals"][1]["DOWN"], 1.0);
}

#[test]
fn nbest_is_limited_to_existing_paths() {
    for (directory, test_file) in train_case("nbest-exceeds-paths") {
        let results = directory
            .run_command(&format!("tag -m m {test_file} --json --nbest 10"))
            .parse_json_lines();
        for (index, (path_count, best_labels)) in
            [(4, json!(["A", "N"])), (2, json!(["N"]))].into_iter().enumerate()
        {
            let paths = results[index]["nbest"].as_array().unwrap();
            let distinct: HashSet<_> =
                paths.iter().map(|path| path["labels"].to_string()).collect();
            assert_eq!(
                (paths.len(), distinct.len(), &paths[0]["labels"]),
                (path_count, path_count, &best_labels)
            );
            assert!(paths.is_sorted_by(|a, b| a["score"].as_f64() >= b["score"].as_f64()));
            assert_near(&sum_probabilities(paths.iter().map(|path| &path["probability"])), 1.0);
        }
    }
}

#[test]
fn unseen_gold_label_is_scored_as_incorrect() {
    for (directory, test_file) in train_case("unseen-gold-label") {
        let report =
            &directory.run_command(&format!("eval -m m {test_file} --json")).parse_json_lines()[0];
        assert_near(&report["token_accuracy"], 5.0 / 6.0);
        assert_near(&report["sequence_accuracy"], 0.5);
        for key in ["precision", "recall", "f1"] {
            assert_near(&report["entities"][key], 2.0 / 3.0);
        }
        let unseen = &report["labels"]["B-ORG"];
        assert_eq!((&unseen["support"], &unseen["recall"]), (&json!(1), &json!(0.0)));
    }
}

#[test]
fn warm_start_learns_new_label() {
    let (directory, test_file) = &train_case("warm-start-new-label")[0];
    directory.run_command("train more.txt --init m -o m --l2 0.2").assert_success();
    assert_eq!(
        directory.run_command("inspect m --json").parse_json_lines()[0]["labels"]
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert_eq!(predict_labels(directory, test_file), "B-PER O B-ORG / O O B-LOC");
}
