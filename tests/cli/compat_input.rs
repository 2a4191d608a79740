//! How the compatibility commands and their models read encodings, whitespace and templates.

use crate::test_directory::TestDirectory;

#[test]
fn model_trained_on_legacy_encoding_matches_only_that_encoding() {
    let (directory, text) = (TestDirectory::new(), "山田 A\n\n東京 B\n\n大阪 B\n\n田中 A\n");
    directory.write_file("template", "U:%x[0,0]\n");
    directory.write_file("euc-jp", encoding_rs::EUC_JP.encode(text).0);
    directory.write_file("utf-8", text);
    directory.run_command("crf_learn template euc-jp m").assert_success();
    assert_eq!(directory.compute_accuracy("-m m euc-jp"), 1.0);
    assert_eq!(directory.compute_accuracy("-m m euc-jp --encoding euc-jp"), 1.0);
    directory.run_command("tag -m m utf-8").assert_failure(1, "utf-8:1: the text is UTF-8");
    directory.run_command("crf_test -m m utf-8").assert_failure(255, "the text is UTF-8");
    directory.run_command("crf_learn template utf-8 m").assert_success();
    directory.run_command("tag -m m euc-jp").assert_failure(1, "--encoding");
    assert_eq!(directory.compute_accuracy("-m m euc-jp --encoding euc-jp"), 1.0);
}

#[test]
fn vertical_tab_separates_columns_only_in_wapiti() {
    let directory = TestDirectory::new();
    directory.write_file("template", "U:%x[0,0]\nB\n");
    directory.write_file("data", "a\x0bA\n\x0b\nb\x0cB\n");
    let run = directory.run_command("wapiti train -p template data m");
    assert!(run.stderr.contains("nb train:    2\n    nb labels:   2\n"), "{run:?}");
    directory.run_command("crf_learn template data m").assert_failure(255, "found 1 column");
}

#[test]
fn wapiti_match_length_includes_failed_optional_branch() {
    let directory = TestDirectory::new();
    directory.write_file("template", r#"u:%m[0,0,"\d?\d\d"]/%x[0,0]"#);
    for (dialect, expected) in
        [("wapiti", ["10th/10th", "10", "100/100x"]), ("native", ["10/10th", "10/10", "100/100x"])]
    {
        let arguments = format!("expand -t template --dialect {dialect}");
        let items = directory.run_with_stdin(&arguments, "10th A\n10 A\n100x A\n").assert_success();
        assert_eq!(
            Vec::from_iter(items.lines().filter_map(|it| it.strip_prefix("A\tu\\:"))),
            expected
        );
    }
}

#[test]
fn repeated_transition_line_shares_its_weights() {
    let directory = TestDirectory::new();
    directory.write_file("template", "U:%x[0,0]\nB\n");
    directory.write_file("data", "a A\nb B\n");
    directory.run_command("wapiti train -p template data old").assert_success();
    let run = directory.run_command("wapiti train -m old -p template data new");
    assert!(run.stderr.contains("nb features: 8\n") && run.exit_code == Some(0), "{run:?}");
}

#[test]
fn crfsuite_score_table_escapes_control_characters() {
    let directory = TestDirectory::new();
    directory.write_file("items", "A\x1b[2J\tx\n");
    directory.run_command("crfsuite learn -m m items").assert_success();
    assert!(
        !directory.run_command("crfsuite tag -qt -m m items").assert_success().contains('\x1b')
    );
}
