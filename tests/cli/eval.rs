//! `eval`

use serde_json::json;

use crate::report::{parse_table, read_and_validate_page};
use crate::test_directory::{TestDirectory, assert_near};

const DATA: &str = "in O\nNew B-LOC\nYork I-LOC\n\nin O\nYork B-LOC\n\nNew B-ORG\n";

#[test]
fn label_absent_from_model_is_scored_as_incorrect() {
    let directory = TestDirectory::with_model("LOC", None);
    for flags in ["", "--backend scalar", "--posterior"] {
        let report = &directory
            .run_with_stdin(&format!("eval -m m --json {flags}"), DATA)
            .parse_json_lines()[0];
        assert_near(&report["token_accuracy"], 4.0 / 6.0);
        assert_near(&report["sequence_accuracy"], 1.0 / 3.0);
        assert_near(&report["entities"]["f1"], 2.0 / 3.0);
        assert_near(&report["labels"]["B-ORG"]["support"], 1.0);
    }
    assert!(directory.run_with_stdin("eval -m m", DATA).assert_success().contains("66.67% of 6"));
}

#[test]
fn eval_applies_stored_scheme() {
    let report = TestDirectory::with_model("LOC", Some("bio"))
        .run_with_stdin("eval -m m --json", "York B-LOC\n")
        .parse_json_lines();
    assert_near(&report[0]["token_accuracy"], 1.0);
}

#[test]
fn file_without_labels_or_sequences_is_rejected() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.run_with_stdin("eval -m m", "in\nYork\n").assert_failure(1, "and then a label");
    directory.run_with_stdin("eval -m m", "\n\n").assert_failure(1, "no sequences");
}

#[test]
fn unlabelled_tokens_and_adjacent_entities_are_not_scored() {
    let directory = TestDirectory::with_model("LOC", None);
    // The model predicts B I, B O, B and I.
    let data = "New B-LOC\nYork ?\n\nNew B-LOC\nin O|I-LOC\n\nNew O\n\nYork ?\n";
    let report =
        &directory.run_with_stdin("eval -m m --json --partial-labels", data).parse_json_lines()[0];
    assert!(report["sequences"] == 3 && report["tokens"] == 4);
    assert_near(&report["token_accuracy"], 0.75);
    assert!(report["entities"]["support"] == 1 && report["entities"]["predicted"] == 2);
    directory
        .run_with_stdin("eval -m m --partial-labels", "in ?\n")
        .assert_failure(1, "with a label");

    directory.write_file("dev", data);
    let train_arguments = "train -o x --partial-labels --dev dev --log-json -";
    let done_event = directory
        .run_with_stdin(train_arguments, "New B-LOC\nYork I-LOC\nin O\n")
        .parse_json_lines()
        .pop()
        .unwrap();
    let report =
        &directory.run_command("eval -m x dev --json --partial-labels").parse_json_lines()[0];
    assert_eq!(done_event["dev"]["token_accuracy"], report["token_accuracy"]);
    assert_eq!(done_event["dev"]["f1"], report["entities"]["f1"]);
}

/// One correct span, and then an error of each kind: label, missed, spurious and boundary.
const ERROR_DATA: &str =
    "in O\nNew B-LOC\nYork I-LOC\n\nNew B-ORG\n\nin B-LOC\n\nYork O\n\nNew B-LOC\nYork B-LOC\n";

#[test]
fn errors_are_listed_by_descending_probability() {
    let directory = TestDirectory::with_model("LOC", None);
    let report =
        &directory.run_with_stdin("eval -m m --errors --json", ERROR_DATA).parse_json_lines()[0];
    let [e1, e2, e3] = [1.0, 2.0, 3.0].map(f64::exp);
    // Both `B I` and `I I` spell the span of two tokens.
    let z = e3 * (1.0 + e1 + 2.5f64.exp()) + 2.0 * (1.0 + e1 + e2);
    let expected = [
        (5, "label", (e3 + 1.0) / (e3 + 2.0)),
        (9, "spurious", (e2 + e1) / (e2 + e1 + 1.0)),
        (7, "missed", e2 / (e2 + 2.0)),
        (11, "boundary", (5.5f64.exp() + e2) / z),
    ];
    let errors = report["errors"].as_array().unwrap();
    assert_eq!(errors.len(), expected.len());
    for (error, (line, kind, probability)) in errors.iter().zip(expected) {
        assert_eq!((&error["line"], &error["kind"]), (&json!(line), &json!(kind)));
        assert_near(&error["probability"], probability);
    }
    assert_eq!(errors[3]["predicted"], json!({"start": 0, "end": 2, "label": "LOC"}));
    assert_eq!(errors[3]["text"], "New York");
    let bins = report["calibration"].as_array().unwrap();
    for key in ["predicted", "matched"] {
        assert_eq!(
            bins.iter().filter_map(|bin| bin[key].as_u64()).sum::<u64>(),
            report["entities"][key]
        );
    }
    let text = directory.run_with_stdin("eval -m m --errors", ERROR_DATA).assert_success();
    assert!(text.starts_with("line 5: label, probability 0.9547\n") && text.contains("entity F1"));
    assert!(
        text.contains("  gold       [New]LOC [York]LOC\n  predicted  [New York]LOC\n"),
        "{text}"
    );
}

#[test]
fn errors_have_the_same_lines_and_order_with_any_thread_count() {
    let (directory, data) =
        (TestDirectory::with_model("LOC", None), format!("{ERROR_DATA}\n").repeat(5000));
    directory.write_file("data", data);
    let [first, second] = [1, 3].map(|count| {
        directory
            .run_command(&format!("eval -m m data --errors --threads {count}"))
            .assert_success()
    });
    assert!(first == second && first.contains(&format!("line {}: label", 4999 * 13 + 5)));
}

#[test]
fn context_truncates_a_long_gold_span() {
    let data = format!("in B-LOC\n{}New I-LOC\n", "in I-LOC\n".repeat(9));
    let text = TestDirectory::with_model("LOC", None).run_with_stdin("eval -m m --errors", data);
    let text = text.assert_success();
    assert!(
        text.contains("[… in in in in in New]LOC\n  predicted  in in in in in [New]LOC"),
        "{text}"
    );
}

#[test]
fn strict_mode_skips_entities_without_a_start_label() {
    let directory = TestDirectory::with_model("LOC", None);
    let get_entities = |flags: &str| {
        let output = directory.run_with_stdin(&format!("eval -m m --json {flags}"), "York B-LOC\n");
        output.parse_json_lines()[0]["entities"].clone()
    };
    assert!(get_entities("")["f1"] == 1.0 && get_entities("--strict")["predicted"] == 0);
    assert_eq!(get_entities("--strict --scheme bio")["f1"], 1.0);
    let output = directory.run_with_stdin("eval -m m --strict", "York I-LOC\n");
    assert!(output.stderr.contains("skips 1 of the gold entities"), "{output:?}");
}

#[test]
fn labels_without_prefixes_have_errors_but_no_entities() {
    let directory = TestDirectory::new();
    directory.run_with_stdin("train -o m", "12 Number\nElm Street\nRoad Street\n").assert_success();
    let data = "12 Number\nElm Street\nRoad Type\n";
    let report = &directory.run_with_stdin("eval -m m --errors --json", data).parse_json_lines()[0];
    assert!(
        report.get("entities").is_none() && report["errors"][0]["text"] == "Elm Road",
        "{report}"
    );
    directory.run_with_stdin("eval -m m --strict", data).assert_failure(2, "no prefixes");
}

#[test]
fn other_and_grobid_labels_get_entity_scores() {
    let directory = TestDirectory::with_case("outside-label");
    for (file, flags, expected_count) in
        [("train.txt", "", 3), ("fields.txt", "", 4), ("fields.txt", "--scheme grobid", 4)]
    {
        directory.run_command(&format!("train {file} -o m {flags}")).assert_success();
        let output = directory.run_command(&format!("eval -m m {file} --json {flags}"));
        assert_eq!(output.stderr, "");
        let entities = &output.parse_json_lines()[0]["entities"];
        assert!(entities["support"] == expected_count && entities["f1"] == 1.0, "{entities}");
    }
    // `sea` has only been seen inside a field, but a sequence must start with one.
    let labels = directory.run_with_stdin("tag -m m --labels-only", "sea\n").assert_success();
    assert!(labels.starts_with("I-"), "{labels}");
    directory.run_command("train train.txt -o m --scheme grobid").assert_failure(2, "try bio");
}

#[test]
fn report_has_scores_calibration_and_escaped_errors() {
    let directory = TestDirectory::with_model("<x>", None);
    directory.write_file(
        "data",
        ERROR_DATA.replace("LOC", "<x>").replace("in O", "<x> O") + "<x> B-<x>\n",
    );
    assert!(
        directory
            .run_command("eval -m m data --report page.html")
            .assert_success()
            .starts_with("label")
    );
    let page = read_and_validate_page(&directory);
    assert_eq!(parse_table(&page, "Most confident first")[1][..3], ["5", "0.9547", "label"]);
    assert_eq!(parse_table(&page, "Predicted spans")[1][0], "0.9 to 1.0");
    assert!(parse_table(&page, "Entities").iter().any(|row| row[0] == "ORG"));
    directory.run_command("eval -m m data --report -").assert_failure(2, "--report");
    let data = directory.read_file("data");
    assert_ne!(directory.run_command("eval -m m data --report data").exit_code, Some(0));
    assert_eq!(directory.read_file("data"), data);
}
