//! Tests published models against the recorded output of their original tools.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use crate::test_directory::TestDirectory;

/// Runs `arguments` on `input`, and returns standard output with invalid UTF-8 replaced.
fn capture_output(directory: &TestDirectory, arguments: &str, input: &Path) -> String {
    let run = directory.build_command(arguments).arg(input).output().unwrap();
    assert!(run.status.success(), "{arguments}: {}", String::from_utf8_lossy(&run.stderr));
    String::from_utf8_lossy(&run.stdout).into()
}

fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into()
}

/// Asserts that two outputs are equal, except that numbers may differ by a relative 1e-4, plus an
/// absolute 2e-6 for the rounding of `f32` sums near 0.
#[track_caller]
fn assert_outputs_near(actual: &str, expected: &str, context: &str) {
    assert_eq!(actual.lines().count(), expected.lines().count(), "{context}");
    for (actual, expected) in actual.lines().zip(expected.lines()) {
        let split_fields = |line| Vec::from_iter(str::split_inclusive(line, [' ', '\t', '/', ':']));
        let (actual_fields, expected_fields) = (split_fields(actual), split_fields(expected));
        let parse_number = |field: &str| field.trim_end().parse::<f64>().ok();
        let is_near = |(a, b): (&&str, &&str)| {
            a == b
                || parse_number(a)
                    .zip(parse_number(b))
                    .is_some_and(|(a, b)| (a - b).abs() <= 1e-4 * b.abs() + 2e-6)
        };
        assert!(
            actual_fields.len() == expected_fields.len()
                && actual_fields.iter().zip(&expected_fields).all(is_near),
            "{context}:\n{actual}\n{expected}"
        );
    }
}

fn check_published_model(name: &str, file: &str, command: &str, format: &str) {
    let Some(shared) = std::env::var_os("CHAINCRF_SHARED") else {
        // The test harness captures `eprintln!`, but not a direct write to standard error.
        let _ = writeln!(std::io::stderr(), "skipped: CHAINCRF_SHARED is not set");
        return;
    };
    let (source, directory) =
        (PathBuf::from(shared).join("models").join(name), TestDirectory::new());
    let mut bytes = fs::read(source.join(file)).unwrap();
    if file.ends_with(".xz") {
        let compressed = std::mem::take(&mut bytes);
        lzma_rust2::XzReader::new(&compressed[..], true).read_to_end(&mut bytes).unwrap();
    }
    directory.write_file("model", bytes);
    directory.run_command("convert model -o native --to chaincrf").assert_success();
    directory.run_command(&format!("convert native -o exported --to {format}")).assert_success();
    for model in ["model", "native", "exported"] {
        let labels = capture_output(
            &directory,
            &format!("tag --labels-only -m {model}"),
            &source.join("input.txt"),
        );
        assert!(labels == read_text(&source.join("expected.txt")), "{name}, {model}");
    }
    let mut compared_count = 0;
    for path in fs::read_dir(&source).unwrap().map(|entry| entry.unwrap().path()) {
        let Some(flags) = path.file_stem().unwrap().to_str().unwrap().strip_prefix("output-small")
        else {
            continue;
        };
        let arguments =
            format!("{command} -m model {}", flags.replace('-', " -").replace("-n", "-n "));
        let actual = capture_output(&directory, &arguments, &source.join("input-small.txt"));
        assert_outputs_near(&actual, &read_text(&path), &format!("{name}: {arguments}"));
        compared_count += 1;
    }
    assert!(compared_count >= 5);
}

#[test]
fn wapiti_models_match_recorded_output() {
    let (command, format) = ("wapiti label", "wapiti");
    check_published_model("grobid-segmentation-ietf", "model.xz", command, format);
    ["grobid-date", "wapiti-memm", "wapiti-regex"]
        .iter()
        .for_each(|name| check_published_model(name, "model", command, format));
}

#[test]
fn crfsuite_model_matches_recorded_output() {
    check_published_model("usaddress", "model", "crfsuite tag", "crfsuite");
}

#[test]
fn crfpp_models_match_recorded_output() {
    for (name, file) in
        [("parscit-citation", "model.xz"), ("crfpp-text", "model"), ("crfpp-text", "model.bin")]
    {
        check_published_model(name, file, "crf_test", "crfpp");
    }
}
