//! `validate`, and the folds and grid extension of `tune`.

use std::fmt::Write;

use chaincrf::random::Random;
use serde_json::Value;

use crate::report::{parse_table, read_and_validate_page};
use crate::test_directory::{TestDirectory, assert_near};

/// Writes 60 sequences of 5 tokens, whose label follows from the word in 9 of 10 cases.
fn make_test_directory() -> TestDirectory {
    let (directory, mut random, mut data) =
        (TestDirectory::new(), Random::new(1, 0), String::new());
    for token in 1..=300 {
        let word = random.next_below(30);
        let is_entity = (word < 8) != (random.next_below(10) == 0);
        let label = if is_entity { "B-X" } else { "O" };
        writeln!(data, "w{word} {label}{}", if token % 5 == 0 { "\n" } else { "" }).unwrap();
    }
    directory.write_file("data", data);
    directory.write_file("words", "U:%x[0,0]\nB\n");
    directory
}

fn run_for_json(directory: &TestDirectory, arguments: &str) -> Value {
    directory.run_command(&format!("{arguments} -t words --json")).parse_json_lines().remove(0)
}

fn collect_numbers(objects: &Value, key: &str) -> Vec<f64> {
    objects.as_array().unwrap().iter().map(|object| object[key].as_f64().unwrap()).collect()
}

#[test]
fn folds_partition_the_corpus_and_have_a_mean_and_a_spread() {
    let directory = make_test_directory();
    let result = run_for_json(&directory, "validate data --folds 4");
    assert_eq!(result["metric"], "entity_f1");
    assert_eq!(collect_numbers(&result["folds"], "sequences"), [15.0; 4]);
    let scores = collect_numbers(&result["folds"], "score");
    let mean = scores.iter().sum::<f64>() / 4.0;
    let variance = scores.iter().map(|score| (score - mean).powi(2)).sum::<f64>() / 3.0;
    assert!((0.5..0.95).contains(&mean) && variance > 0.0, "{scores:?}");
    assert_near(&result["mean"], mean);
    assert_near(&result["spread"], variance.sqrt());
    let table = directory.run_command("validate data --folds 4 -t words").assert_success();
    let lines = Vec::from_iter(table.lines());
    assert!(lines.len() == 7 && lines[0].ends_with("entity F1"), "{table}");
    assert!(lines[5].starts_with("mean") && lines[5].ends_with(&format!("{:.2}", 100.0 * mean)));
}

#[test]
fn scores_depend_on_the_seed_but_not_on_the_threads() {
    let directory = make_test_directory();
    let validate = |flags: &str| run_for_json(&directory, &format!("validate data {flags}"));
    let expected = validate("--threads 1");
    assert!(validate("--threads 2") == expected && validate("--threads 7") == expected);
    assert_ne!(validate("--seed 1"), expected);
}

#[test]
fn held_out_sequences_are_not_trained_on() {
    let directory = make_test_directory();
    directory.write_file("unique", String::from_iter((0..8).map(|id| format!("w{id} L{id}\n\n"))));
    let result = run_for_json(&directory, "validate unique --folds 8");
    assert!(result["metric"] == "token_accuracy" && result["mean"] == 0.0, "{result}");
}

#[test]
fn invalid_fold_count_is_rejected() {
    let directory = make_test_directory();
    directory.run_command("validate data --folds 1").assert_failure(2, "--folds");
    directory.run_command("validate data --folds 61").assert_failure(2, "only 60 sequences");
}

#[test]
fn tune_extends_the_grid_beyond_a_best_boundary_value() {
    let directory = make_test_directory();
    let result = run_for_json(&directory, "tune data -o m --l2 10,300 --folds 3");
    assert!(result["metric"] == "entity_f1" && result["folds"] == 3, "{result}");
    assert_eq!(collect_numbers(&result["candidates"], "l2")[..4], [300.0, 10.0, 3.0, 1.0]);
    assert!(
        result["best"]["l2"].as_f64() < Some(10.0) && result["best"]["spread"].as_f64() > Some(0.0)
    );
    let fixed = directory.run_command("tune data -t words -o m --l2 10,300 --folds 3 --fixed-grid");
    assert!(fixed.stderr.contains("on the boundary"), "{fixed:?}");
    let table = fixed.assert_success();
    assert!(table.lines().count() == 3 && table.contains("entity F1 over 3 folds"), "{table}");
}

#[test]
fn tune_report_has_the_candidates_and_the_final_fit() {
    let directory = make_test_directory();
    for flags in ["--l2 1,3 --dev data", "--l1 0.5,1 --folds 2"] {
        let result =
            run_for_json(&directory, &format!("tune data -o m --report page.html {flags}"));
        let page = read_and_validate_page(&directory);
        let candidate_count = result["candidates"].as_array().unwrap().len();
        assert_eq!(parse_table(&page, "Candidates").len(), 1 + candidate_count);
        let [l1, l2] = ["l1", "l2"].map(|key| result["best"][key].as_f64().unwrap());
        assert!(page.contains(&format!("auto, with l1 = {l1} and l2 = {l2}")), "{flags}");
        assert!(page.contains("Held-out scores") && page.contains("Learning curves"));
    }
}
