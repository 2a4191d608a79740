//! `inspect` and `expand`

use serde_json::json;

use crate::test_directory::TestDirectory;

#[test]
fn summary_lists_largest_weights() {
    let directory = TestDirectory::with_model("LOC", Some("bio"));
    let summary = &directory.run_command("inspect m --json --top 1").parse_json_lines()[0];
    assert_eq!(summary["labels"], json!(["O", "B-LOC", "I-LOC"]));
    assert_eq!((&summary["nonzero_weights"], &summary["scheme"]), (&json!(5), &json!("bio")));
    assert_eq!(summary["template"], json!(["U:%x[0,0]", "B"]));
    assert_eq!(
        summary["weights"],
        json!([{ "attribute": "U:New", "label": "B-LOC", "weight": 3.0 }])
    );
    assert_eq!(summary["transitions"], json!([{ "from": "B-LOC", "to": "I-LOC", "weight": 0.5 }]));

    let filtered = &directory
        .run_command("inspect m --json --label B-LOC --attribute ork")
        .parse_json_lines()[0];
    assert_eq!(
        filtered["weights"],
        json!([{ "attribute": "U:York", "label": "B-LOC", "weight": 1.0 }])
    );
    assert!(
        directory.run_command("inspect m").assert_success().contains("U:New      B-LOC  3.0000\n")
    );
    directory.run_command("inspect m --label X").assert_failure(2, "--label");
}

#[test]
fn explanation_lists_each_score_term() {
    let (directory, data) = (TestDirectory::with_model("LOC", None), "in\n\nNew\nYork\n");
    let run_explain =
        |flags| directory.run_with_stdin(&format!("inspect m --explain - {flags}"), data);
    let explanation = &run_explain("--sequence 2 --token 2 --json").parse_json_lines()[0];
    assert_eq!((&explanation["label"], &explanation["rival"]), (&json!("I-LOC"), &json!("B-LOC")));
    let expected_terms = json!([
        { "source": "U:York", "label": 2.0, "rival": 1.0, "lead": 1.0 },
        { "source": "(after B-LOC)", "label": 0.5, "rival": 0.0, "lead": 0.5 },
    ]);
    assert_eq!(explanation["terms"], expected_terms);
    assert_eq!(run_explain("--sequence 2").assert_success().matches("(total)").count(), 2);
    run_explain("--sequence 3").assert_failure(2, "only 2");
    run_explain("--token 2").assert_failure(2, "only 1");
}

#[test]
fn control_characters_in_labels_are_escaped() {
    let directory = TestDirectory::with_model("\u{1b}[2J", None);
    for arguments in ["inspect m", "inspect m --explain -", "eval -m m"] {
        let stdout = directory.run_with_stdin(arguments, "New O\nYork O\n").assert_success();
        assert!(stdout.contains("[2J") && !stdout.contains('\u{1b}'), "{stdout}");
    }
}

#[test]
fn expanded_items_round_trip() {
    let directory = TestDirectory::new();
    directory.write_file("template", "U0:%x[0,0]\nU1:%x[-1,0]\nB\n");
    let items =
        directory.run_with_stdin("expand -t template", "12:30 a:b\nc\\ O\n").assert_success();
    assert_eq!(items, "a\\:b\tU0\\:12\\:30\tU1\\:_B-1\nO\tU0\\:c\\\\\tU1\\:12\\:30\n\n");
    let items = items + "@weight:2\nO\tx:0.5\n\n";
    assert_eq!(directory.run_with_stdin("expand --format items", &items).assert_success(), items);
}

#[test]
fn expand_streams_text_and_prints_compiled_corpus() {
    let directory = TestDirectory::new();
    directory.write_file("template", "U:%x[0,0]\n");
    let run = directory.run_with_stdin("expand -t template", "a A\n\n".repeat(30_000) + "ragged\n");
    assert!(run.stdout.starts_with("A\tU\\:a\n\n"), "expected output before the error");
    run.assert_failure(1, ":60001: found 1 column");
    directory
        .run_with_stdin("compile -t template --partial-labels -o corpus", "a A|B\nb ?\n")
        .assert_success();
    assert_eq!(directory.run_command("expand corpus").assert_success(), "A|B\tU\\:a\n?\tU\\:b\n\n");
}
