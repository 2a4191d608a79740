//! Rejection of arguments and data that parse correctly but cannot have the intended effect.

use crate::test_directory::TestDirectory;

#[test]
fn training_rejects_zero_total_weight_and_empty_feature_set() {
    let directory = TestDirectory::new();
    directory
        .run_with_stdin("train --format items -o m", "@weight:0\nA\ta\n")
        .assert_failure(1, "a weight of 0");
    directory
        .run_with_stdin("train --min-count 9999 -o m", "a A\nb B\n")
        .assert_failure(2, "--min-count");
    assert!(!directory.get_path("m").exists());
}

#[test]
fn inapplicable_flag_is_rejected() {
    let directory = TestDirectory::with_model("LOC", None);
    directory
        .run_with_stdin("train --format items --separator tab -o x", "A\ta\n")
        .assert_failure(2, "--separator");
    directory.run_command("inspect m --encoding latin1").assert_failure(2, "--encoding");
    directory.run_with_stdin("tag -m m --force", "in\nYork\n").assert_failure(2, "--force");
}

#[test]
fn incompatible_init_template_error_names_model() {
    let directory = TestDirectory::new();
    directory.run_with_stdin("train -o wide", "a N A\nb V B\n").assert_success();
    let expected_message = "--init: the template of wide is incompatible with the data: ";
    directory
        .run_with_stdin("train --init wide -o m --format items", "A\ta\n")
        .assert_failure(2, expected_message);
    directory
        .run_with_stdin("train --init wide -o m", "a A\n")
        .assert_failure(2, &format!("{expected_message}in `Uc1"));
}

#[test]
fn missing_or_unlabelled_holdout_data_is_rejected() {
    let directory = TestDirectory::new();
    directory.write_file("free", "a ?\nb ?\n");
    let run_with_data = |arguments| directory.run_with_stdin(arguments, "a A\nb B\n");
    run_with_data("train -o m --partial-labels --dev free")
        .assert_failure(1, "free: no token has a label");
    run_with_data("tune -o m")
        .assert_failure(1, "only 1 sequence, so none can be held out; pass --dev");
}

#[cfg(unix)]
#[test]
fn control_characters_in_file_names_are_escaped() {
    TestDirectory::new()
        .run_command("train red\x1b[31m -o m")
        .assert_failure(1, "red\\u{1b}[31m: ");
}
