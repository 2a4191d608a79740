//! Backward compatibility of version 1 of the model, compiled corpus and checkpoint formats.
//!
//! `tests/fixtures/version-1/generate.sh` wrote the files, and recorded how the build that wrote
//! them tags and resumes. The cases use every stored option, so a renamed key fails a test.

#![cfg(feature = "cli")]

use std::fs;
use std::path::Path;
use std::process::Command;

use chaincrf::train::Algorithm;
use serde_json::Value;

const FIXTURE_DIRECTORY: &str = "tests/fixtures/version-1";

/// The iterations that `generate.sh` adds to a case's limit when it resumes.
const RESUMED_ITERATION_COUNT: usize = 3;

/// Allows for f32 sums whose order depends on the CPU's vector width, and for the bfloat16
/// rounding of the L-BFGS history. It is absolute below 1 and relative above.
const TOLERANCE: f64 = 5e-3;

fn read_fixture(name: &str) -> String {
    fs::read_to_string(Path::new(FIXTURE_DIRECTORY).join(name)).unwrap()
}

/// Returns the tab-separated rows of a table of cases.
fn read_cases<const N: usize>(name: &str) -> Vec<[String; N]> {
    let table = read_fixture(name);
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| Vec::from_iter(row.split('\t').map(String::from)).try_into().unwrap()).collect()
}

fn parse_json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the command with the space-separated `arguments`, in the fixture directory.
fn make_command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chaincrf"));
    command.current_dir(FIXTURE_DIRECTORY).args(arguments.split(' '));
    command
}

/// Runs `command`, which must succeed, and parses its output as JSON Lines.
fn run_for_json(command: &mut Command) -> Vec<Value> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    parse_json_lines(&String::from_utf8(output.stdout).unwrap())
}

/// Compares numbers within [`TOLERANCE`] and the rest exactly. `actual` may have additional keys.
fn is_close(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Number(actual), Value::Number(expected)) => {
            let (actual, expected) = (actual.as_f64().unwrap(), expected.as_f64().unwrap());
            (actual - expected).abs() <= TOLERANCE * expected.abs().max(1.0)
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(actual, expected)| is_close(actual, expected))
        }
        (Value::Object(_), Value::Object(expected)) => {
            expected.iter().all(|(key, expected)| is_close(&actual[key], expected))
        }
        _ => actual == expected,
    }
}

#[track_caller]
fn assert_matches_fixture(actual: Vec<Value>, fixture_name: &str) {
    let expected = parse_json_lines(&read_fixture(fixture_name));
    assert!(!expected.is_empty(), "{fixture_name} is empty");
    let (actual, expected) = (Value::from(actual), Value::from(expected));
    assert!(is_close(&actual, &expected), "{fixture_name}: expected {expected}, found {actual}");
}

fn tag_input(model: impl AsRef<Path>, input: &str) -> Vec<Value> {
    run_for_json(make_command("tag --json --marginals -m").arg(model.as_ref()).arg(input))
}

#[test]
fn version_1_models_give_recorded_labels_and_marginals() {
    for [name, input, _] in read_cases("models.tsv") {
        let tags = tag_input(format!("{name}.model"), &input);
        assert_matches_fixture(tags, &format!("{name}.tags.jsonl"));
    }
}

/// A checkpoint stores a hash of its corpus, so the cases that train on a compiled corpus also
/// check every array that is read from that file.
#[test]
fn version_1_checkpoints_resume_to_recorded_objectives_and_marginals() {
    let directory = tempfile::tempdir().unwrap();
    let [checkpoint, model] = ["checkpoint", "model"].map(|name| directory.path().join(name));
    for [name, input, limit, arguments] in read_cases("checkpoints.tsv") {
        fs::copy(format!("{FIXTURE_DIRECTORY}/{name}.checkpoint"), &checkpoint).unwrap();
        let limit = limit.parse::<usize>().unwrap() + RESUMED_ITERATION_COUNT;
        let mut command = make_command(&format!(
            "train {arguments} --max-iterations {limit} --resume --log-json - --checkpoint"
        ));
        let mut log = run_for_json(command.arg(&checkpoint).arg("-o").arg(&model));
        log.retain(|record| record["event"] == "iteration");
        if name.starts_with("auto") {
            // The preconditioner differs, so only the weights of the checkpoint are used.
            let expected = parse_json_lines(&read_fixture(&format!("{name}.log.jsonl")));
            let (actual, expected) = (&log[expected.len() - 1], &expected[expected.len() - 1]);
            assert_eq!(actual["iteration"], expected["iteration"], "{name}");
            let [actual, expected] = [actual, expected].map(|it| it["objective"].as_f64().unwrap());
            assert!(actual < 1.05 * expected, "{name}: {actual}, recorded {expected}");
            continue;
        }
        assert_matches_fixture(log, &format!("{name}.log.jsonl"));
        assert_matches_fixture(tag_input(&model, &input), &format!("{name}.tags.jsonl"));
    }
}

#[test]
fn every_algorithm_has_a_checkpoint_fixture() {
    let cases = read_cases::<4>("checkpoints.tsv");
    for (_, algorithm) in Algorithm::NAMES {
        assert!(cases.iter().any(|[name, ..]| name == algorithm), "no fixture for {algorithm}");
    }
}
