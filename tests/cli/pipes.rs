//! `tag` as a co-process.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use crate::test_directory::TestDirectory;

const EXECUTION_FLAGS: [&str; 3] = ["--threads 1", "--threads 3", "--backend scalar"];

fn spawn_tagger(directory: &TestDirectory, flags: &str) -> Child {
    let mut command = directory.build_command(&format!("tag -m m {flags}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn each_sequence_is_tagged_before_stdin_closes() {
    let directory = TestDirectory::with_model("LOC", None);
    for flags in EXECUTION_FLAGS {
        let mut child = spawn_tagger(&directory, flags);
        let (mut input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(output).lines().try_for_each(|line| sender.send(line))
        });
        let receive_line = || lines.recv_timeout(Duration::from_secs(60)).map(Result::unwrap);
        for (word, label) in [("in", "O"), ("New", "B-LOC"), ("York", "I-LOC")] {
            input.write_all(format!("{word}\n\n").as_bytes()).unwrap();
            assert_eq!(
                [receive_line(), receive_line()],
                [Ok(format!("{word}\t{label}")), Ok(String::new())]
            );
        }
        // An invalid line must terminate the command immediately, or its caller would block
        // indefinitely.
        input.write_all(b"too many columns\n\n").unwrap();
        assert_eq!(receive_line(), Err(mpsc::RecvTimeoutError::Disconnected));
        assert_eq!(child.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn closed_stdout_exits_successfully_without_message() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", "in\nNew\nYork\n\n".repeat(50_000));
    for flags in EXECUTION_FLAGS {
        let mut child = spawn_tagger(&directory, &format!("data {flags}"));
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn full_disk_is_reported_as_error() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", "in\n");
    for flags in EXECUTION_FLAGS {
        let full_device = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let output = directory
            .build_command(&format!("tag -m m data {flags}"))
            .stdout(full_device)
            .output()
            .unwrap();
        assert!(
            output.stderr.starts_with(b"error: cannot write") && output.status.code() == Some(1)
        );
    }
}

#[test]
fn overwriting_the_model_does_not_affect_a_running_tagger() {
    let directory = TestDirectory::with_model("LOC", None);
    let mut child = spawn_tagger(&directory, "--labels-only");
    let (mut input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut labels = BufReader::new(output).lines().map(Result::unwrap).step_by(2);
    for (word, label) in [("in", "O"), ("York", "I-LOC")] {
        input.write_all(format!("{word}\n\n").as_bytes()).unwrap();
        assert_eq!(labels.next().unwrap(), label);
        directory.write_file("m", "");
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn model_is_read_from_standard_input() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", "in\n");
    let model = directory.read_file("m");
    assert_eq!(directory.run_with_stdin("tag -m - data", &model).assert_success(), "in\tO\n\n");
    directory.run_with_stdin("tag -m -", &model).assert_failure(1, "read only once");
}
