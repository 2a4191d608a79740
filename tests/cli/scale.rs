//! `compile`, `--memory` and `--checkpoint`.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::test_directory::TestDirectory;

/// Creates a directory with the sample corpus as `text`, and a small `template`.
pub fn make_sample_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("text", fs::read("datasets/references/test.txt").unwrap());
    directory.write_file("template", "U0:%x[0,0]\nU1:%x[-1,0]/%x[0,0]\nB\n");
    directory
}

pub fn are_files_equal(directory: &TestDirectory, first_name: &str, second_name: &str) -> bool {
    fs::read(directory.get_path(first_name)).unwrap()
        == fs::read(directory.get_path(second_name)).unwrap()
}

/// Parses the complete lines of the file `log`.
pub fn read_log(directory: &TestDirectory) -> Vec<Value> {
    let text = fs::read_to_string(directory.get_path("log")).unwrap_or_default();
    text.lines().map_while(|line| serde_json::from_str(line).ok()).collect()
}

/// Waits until `child` exits or has logged three iterations, of which at least two are
/// checkpointed.
pub fn wait_for_progress(directory: &TestDirectory, child: &mut std::process::Child) {
    while read_log(directory).len() < 4 && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn compiled_corpus_and_text_give_identical_models() {
    let directory = make_sample_directory();
    directory
        .run_command("train text text -t template --min-count 3 --max-iterations 8 -o plain")
        .assert_success();
    let text = fs::read(directory.get_path("text")).unwrap();
    directory
        .run_with_stdin("compile text - -t template --min-count 3 -o corpus", text)
        .assert_success();
    directory.run_command("train corpus --max-iterations 8 -o mapped").assert_success();
    assert!(are_files_equal(&directory, "plain", "mapped"));
    directory
        .run_command("tune corpus --l1 0 --l2 1,2 --folds 2 --max-iterations 2 -o tuned")
        .assert_success();
    directory
        .run_command("train corpus --min-count 1 -o m")
        .assert_failure(2, "compiled with --min-count 3");
    directory.run_command("compile corpus -o again").assert_failure(1, "compiled already");
    directory.run_command("compile text -o text").assert_failure(1, "also an input");
    directory.run_command("compile text -o corpus --memory 1M").assert_failure(2, "16M or more");
}

#[test]
fn job_over_memory_limit_is_rejected_with_required_size() {
    let directory = make_sample_directory();
    let train_arguments =
        "train text -t template --features all --threads 1 --max-iterations 1 -o m";
    let run = directory.run_command(&format!("{train_arguments} --memory 8M"));
    let required_size =
        run.stderr.split("needs about ").nth(1).and_then(|rest| rest.split(' ').next());
    let sufficient_arguments = format!("{train_arguments} --memory {}", required_size.unwrap());
    run.assert_failure(1, "--features seen, a higher --min-count, a lower --history");
    assert!(!directory.get_path("m").exists());
    directory.run_command(&sufficient_arguments).assert_success();
}

#[test]
fn repeatedly_killed_run_resumes_to_identical_model() {
    let directory = make_sample_directory();
    let train_arguments = "train text -t template --max-iterations 40 --tolerance 0 --backend cpu";
    directory
        .run_command(&format!("{train_arguments} -o uninterrupted --threads 1"))
        .assert_success();
    let train_arguments = format!(
        "{train_arguments} -o m --checkpoint c --checkpoint-every 1 --resume --log-json log"
    );
    for delay_micros in [0, 300, 1100, 2500] {
        directory.write_file("log", "");
        let mut child =
            directory.build_command(&train_arguments).stderr(Stdio::null()).spawn().unwrap();
        wait_for_progress(&directory, &mut child);
        std::thread::sleep(Duration::from_micros(delay_micros));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    directory.run_command(&train_arguments).assert_success();
    assert!(
        read_log(&directory)[1]["iteration"]
            .as_u64()
            .is_none_or(|first_iteration| first_iteration > 8)
    );
    assert!(are_files_equal(&directory, "uninterrupted", "m"));
    directory
        .run_command(&format!("{train_arguments} --seed 3"))
        .assert_failure(1, "--seed was 0 and is now 3");
    directory
        .run_command("train text -o new --checkpoint ./new")
        .assert_failure(2, "already used for --output");
    directory.run_command("train text -o m --checkpoint text").assert_failure(1, "also an input");
}

/// Runs the command with `arguments`, after the shell commands `limit_commands`.
#[cfg(target_os = "linux")]
fn run_with_limits(
    directory: &TestDirectory,
    limit_commands: &str,
    arguments: &str,
) -> std::process::Output {
    let script = format!("{limit_commands}; exec \"$0\" {arguments}");
    directory.build_shell_command(&script).output().unwrap()
}

/// A write beyond `ulimit -f` raises SIGXFSZ, which kills the process. If the signal is ignored,
/// the write fails as it would on a full disk.
#[cfg(target_os = "linux")]
#[test]
fn failed_or_killed_write_preserves_existing_file() {
    let directory = make_sample_directory();
    directory.run_with_stdin("compile -o corpus", "a A\n").assert_success();
    directory.run_with_stdin("train -o model", "a A\n").assert_success();
    let original_files = ["corpus", "model"].map(|name| directory.read_file(name));
    for (arguments, name) in
        [("compile text -o corpus", "corpus"), ("train text --max-iterations 1 -o model", "model")]
    {
        let failed_write = run_with_limits(&directory, "trap '' XFSZ; ulimit -f 16", arguments);
        let stderr = String::from_utf8_lossy(&failed_write.stderr);
        assert!(stderr.contains(&format!("error: {name}: ")), "{failed_write:?}");
        assert_eq!(fs::read_dir(directory.get_path(".")).unwrap().count(), 4);
    }
    let killed = run_with_limits(&directory, "ulimit -c 0; ulimit -f 16", "compile text -o corpus");
    assert_eq!(killed.status.code(), None);
    assert!(["corpus", "model"].map(|name| directory.read_file(name)) == original_files);
}

/// The kernel enforces `ulimit -d`, and the default memory limit is derived from it.
#[cfg(target_os = "linux")]
#[test]
fn corpus_larger_than_memory_limit_trains_within_limit() {
    let directory = TestDirectory::new();
    let format_row = |index: usize| {
        format!("w{} n{index} L{}\n{}", index % 50, index % 2, &"\n"[..(index % 20) / 19])
    };
    directory.write_file("text", String::from_iter((0..250_000).map(format_row)));
    let lines = (0..30).map(|index| format!("U{index}:%x[{},0]\n", index - 15));
    directory.write_file(
        "template",
        String::from_iter(lines) + "Ua:%x[0,1]\nUb:%x[1,1]\nUc:%x[2,1]\nB\n",
    );
    let train_arguments =
        "train text -t template --min-count 2 -a lbfgs --max-iterations 2 --backend cpu";
    directory.run_command(&format!("{train_arguments} -o unlimited")).assert_success();
    let limited_run = run_with_limits(
        &directory,
        "ulimit -d 40000",
        &format!("{train_arguments} --threads 2 -o limited"),
    );
    assert!(
        limited_run.status.success() && are_files_equal(&directory, "unlimited", "limited"),
        "{limited_run:?}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn out_of_memory_is_reported_as_error() {
    let directory = TestDirectory::new();
    directory
        .write_file("text", String::from_iter((0..400).map(|index| format!("w L{index}\n\n"))));
    directory.run_command("train text -o m --max-iterations 1").assert_success();
    directory.write_file("long", "w\n".repeat(100_000));
    directory.write_file("longer", "w\n".repeat(5_000_000));
    for (name, expected_message) in
        [("long", "long:1: cannot allocate"), ("longer", "longer:1: cannot allocate")]
    {
        let run =
            run_with_limits(&directory, "ulimit -d 60000", &format!("tag -m m --threads 1 {name}"));
        let stderr = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(1) && stderr.contains(expected_message), "{run:?}");
    }
}

/// The fixture stores 6 correction pairs, whereas a new `auto` run on its corpus would use 10.
#[test]
fn checkpoint_resumes_with_stored_history_size() {
    let directory = tempfile::tempdir().unwrap();
    let checkpoint_path = directory.path().join("state");
    std::fs::copy("tests/fixtures/version-1-auto.checkpoint", &checkpoint_path).unwrap();
    let run_training = |flags: &[&str]| {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_chaincrf"))
            .args(["train", "tests/fixtures/version-1.corpus", "--backend", "cpu"])
            .args(["--log-json", "-", "-o"])
            .arg(directory.path().join("model"))
            .args(flags)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let log = String::from_utf8(output.stdout).unwrap();
        let done_event: serde_json::Value =
            serde_json::from_str(log.lines().last().unwrap()).unwrap();
        (log.contains("\"iteration\":1,"), done_event["objective"].as_f64().unwrap())
    };
    let (fresh_has_first_iteration, fresh_objective) = run_training(&[]);
    let (resumed_has_first_iteration, resumed_objective) =
        run_training(&["--checkpoint", checkpoint_path.to_str().unwrap(), "--resume"]);
    assert!(fresh_has_first_iteration && !resumed_has_first_iteration);
    assert!((resumed_objective / fresh_objective - 1.0).abs() < 1e-4);
}

#[cfg(target_os = "linux")]
#[test]
fn long_template_compiles_within_memory_limit() {
    let directory = make_sample_directory();
    let lines = (0..1000).map(|index| format!("U{index}:%x[{},0]\n", index % 5 - 2));
    directory.write_file("template", String::from_iter(lines));
    let format_row = |index: usize| format!("w{} L\n{}", index % 30, &"\n"[..(index % 20) / 19]);
    directory.write_file("text", String::from_iter((0..12_000).map(format_row)));
    let arguments = "compile text -t template -o corpus --memory 16M --threads 2";
    let run = run_with_limits(&directory, "ulimit -d 24000", arguments);
    assert!(run.status.success(), "{run:?}");
}

#[test]
fn long_sequence_is_expanded_identically_in_windows() {
    let directory = TestDirectory::new();
    directory.write_file("template", "U:%x[-3,0]/%x[2,0]/%x[@1,0]/%x[@-1,0]\n".repeat(1000));
    let token_count = 200;
    directory.write_file("text", String::from_iter((0..token_count).map(|it| format!("{it} L\n"))));
    let items = directory.run_command("expand text -t template").assert_success();
    let format_token = |index: i32| match index {
        ..0 => format!("_B{index}"),
        _ if index >= token_count => format!("_B+{}", index - token_count + 1),
        _ => index.to_string(),
    };
    for (index, line) in (0..token_count).zip(items.lines()) {
        let expected =
            format!("\tU\\:{}/{}/0/199", format_token(index - 3), format_token(index + 2));
        assert!(line == format!("L{}", expected.repeat(1000)), "token {index}");
    }
}

#[test]
fn excessive_thread_count_is_limited() {
    let directory = TestDirectory::new();
    let run = directory.run_with_stdin("train -o m --threads 4096 --backend cpu", "a A\nb B\n");
    assert!(!run.stderr.contains("4096") && run.exit_code == Some(0), "{run:?}");
}

#[test]
fn existing_checkpoint_requires_resume_and_log_covers_whole_run() {
    let directory = make_sample_directory();
    let arguments = "train text -t template -a lbfgs -o m --checkpoint c --log-json log --report r";
    directory.run_command(&format!("{arguments} --max-iterations 2")).assert_success();
    let early_checkpoint = directory.read_file("c");
    directory.run_command(arguments).assert_failure(1, "add --resume, or delete the file");
    directory.run_command(&format!("{arguments} --max-iterations 4 --resume")).assert_success();
    // A killed run leaves iterations after its checkpoint, and may leave an incomplete line.
    directory.write_file("c", early_checkpoint);
    directory.write_file("log", [&directory.read_file("log")[..], b"{\"event\":\"it"].concat());
    directory.run_command(&format!("{arguments} --max-iterations 6 --resume")).assert_success();
    let log = read_log(&directory);
    assert!(log.iter().filter_map(|record| record["iteration"].as_u64()).eq(1..=6), "{log:?}");
    directory
        .run_command("train text -t template -a lbfgs -o m --report expected --max-iterations 6")
        .assert_success();
    let read_curves = |name| {
        let page = String::from_utf8(directory.read_file(name)).unwrap();
        page.split_once("Learning curves").unwrap().1.to_owned()
    };
    assert!(read_curves("r") == read_curves("expected"));
}

#[test]
fn run_that_replaces_its_initial_model_resumes() {
    let directory = make_sample_directory();
    directory.run_command("train text -t template --max-iterations 2 -o m").assert_success();
    let arguments = "train text -a lbfgs --init m";
    directory.run_command(&format!("{arguments} -o expected --max-iterations 6")).assert_success();
    for limit in [2, 4, 6] {
        directory
            .run_command(&format!(
                "{arguments} -o m --checkpoint c --resume --max-iterations {limit}"
            ))
            .assert_success();
    }
    assert!(are_files_equal(&directory, "expected", "m"));
}

#[test]
fn long_sequence_has_the_same_best_path_in_segments() {
    let directory = make_sample_directory();
    let text = String::from_utf8(directory.read_file("text")).unwrap();
    directory.write_file("long", text.replace("\n\n", "\n").repeat(15));
    for template in ["U:%x[0,0]\nB\n", "U:%x[0,0]\nB\nB1:%shape[0,0]\n"] {
        directory.write_file("template", template);
        directory.run_command("train text -t template --max-iterations 3 -o m").assert_success();
        // An n-best list is never segmented.
        let [segmented, whole] = ["", "--nbest 2"].map(|flags| {
            directory.run_command(&format!("tag -m m long --labels-only {flags}")).assert_success()
        });
        assert!(whole.split_once('\n').unwrap().1.starts_with(&segmented));
    }
}
