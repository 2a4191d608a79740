//! Signals and other interference during training.

#![cfg(unix)]

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus, Stdio};

use crate::test_directory::TestDirectory;

const ENDLESS_FLAGS: &str = "-a sgd --tolerance 0 --max-iterations 2000000000 --threads 1";
const ENDLESS_WAPITI_COMMAND: &str = "wapiti train -p template -a sgd-l1 -i 2000000000 -w 0 data";

fn make_test_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("data", "dogs N\nbark V\n\nbark N\npeels V\n\nbark V\n");
    directory.write_file("items", "A\tx\n\nB\tx\n");
    directory.write_file("template", "U:%x[0,0]\nB\n");
    directory
}

/// A command that has completed a training iteration. It is killed on drop.
struct RunningCommand(Child, BufReader<std::process::ChildStdout>);

impl RunningCommand {
    /// `prefix` precedes the command in a shell script.
    fn spawn(directory: &TestDirectory, prefix: &str, arguments: &str) -> Self {
        let mut command =
            directory.build_shell_command(&format!("{prefix} exec \"$0\" {arguments} 2>&1"));
        // A background job inherits SIGINT as ignored, which no shell can undo.
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                for signal in [libc::SIGINT, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(())
            })
        };
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let is_iteration = |line: String| {
            ["iteration 1", "obj=", "Iteration #"].iter().any(|it| line.contains(it))
        };
        assert!(output.by_ref().lines().map(Result::unwrap).any(is_iteration));
        Self(child, output)
    }

    fn send_signal(&self, signal: i32) {
        // SAFETY: the call takes no pointer, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }

    fn wait_for_exit(mut self) -> (ExitStatus, String) {
        let mut text = String::new();
        self.1.read_to_string(&mut text).unwrap();
        (self.0.wait().unwrap(), text)
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn repeated_signal_saves_the_model_and_then_terminates_the_process() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let directory = make_test_directory();
        let command =
            RunningCommand::spawn(&directory, "", &format!("train data -o m {ENDLESS_FLAGS}"));
        command.send_signal(signal);
        command.send_signal(signal);
        let (status, text) = command.wait_for_exit();
        assert!(
            status.signal() == Some(signal) && text.contains("accepted point to m\n"),
            "{text}"
        );
        directory.run_command("tag -m m data").assert_success();
    }
}

#[test]
fn partial_model_is_saved_beside_an_existing_model() {
    let directory = make_test_directory();
    directory.write_file("large", std::fs::read("datasets/references/train.txt").unwrap());
    directory.run_command("train data -o m").assert_success();
    let original_model = directory.read_file("m");
    for (arguments, expected_path) in [
        (format!("train data -o m {ENDLESS_FLAGS}"), "m.partial"),
        (format!("{ENDLESS_WAPITI_COMMAND} m"), "m.partial.2"),
        ("crf_learn -p 1 -e 0 -c 1e6 template large m".into(), "m.partial.3"),
        ("crfsuite learn -a ap -p max_iterations=2000000000 -m m items".into(), "m.partial.4"),
    ] {
        let command = RunningCommand::spawn(&directory, "", &arguments);
        command.send_signal(libc::SIGINT);
        let (status, text) = command.wait_for_exit();
        assert_eq!(status.signal(), Some(libc::SIGINT), "{arguments}");
        assert!(
            text.contains(&format!("to {expected_path}\n"))
                && directory.read_file("m") == original_model
        );
        directory.run_command(&format!("inspect {expected_path}")).assert_success();
    }
}

#[test]
fn wapiti_exits_successfully_only_after_ctrl_c() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let directory = make_test_directory();
        let command = RunningCommand::spawn(&directory, "", &format!("{ENDLESS_WAPITI_COMMAND} m"));
        command.send_signal(signal);
        assert_eq!(command.wait_for_exit().0.success(), signal == libc::SIGINT);
        directory.run_command("tag -m m data").assert_success();
    }
}

#[test]
fn ignored_signal_stays_ignored() {
    let directory = make_test_directory();
    let mut command = RunningCommand::spawn(
        &directory,
        "trap '' HUP;",
        &format!("train data -o m {ENDLESS_FLAGS}"),
    );
    command.send_signal(libc::SIGHUP);
    let mut line = String::new();
    assert!(command.1.read_line(&mut line).is_ok() && line.starts_with("iteration"), "{line}");
}

#[test]
fn checkpoint_in_use_is_locked() {
    let directory = make_test_directory();
    let arguments = format!("train data -o m --checkpoint c --resume {ENDLESS_FLAGS}");
    let _command = RunningCommand::spawn(&directory, "", &arguments);
    directory.run_command(&arguments).assert_failure(1, "in use by another run");
}

#[test]
fn truncated_corpus_is_an_error_that_names_the_file() {
    let directory = make_test_directory();
    directory.run_command("compile data -o corpus").assert_success();
    let command =
        RunningCommand::spawn(&directory, "", &format!("train corpus -o m {ENDLESS_FLAGS}"));
    directory.write_file("corpus", "");
    let (status, text) = command.wait_for_exit();
    assert!(status.code() == Some(1) && text.contains("corpus: the file was truncated"), "{text}");
}
