//! The validation and handling of output paths for models, logs and results.

use crate::test_directory::TestDirectory;

const DATA: &str = "in O\nYork B-LOC\n\nNew B-LOC\n";

#[test]
fn outputs_with_same_path_are_rejected() {
    let directory = TestDirectory::new();
    for flags in ["-o m --log-json ./m", "-o - --log-json -"] {
        directory.run_with_stdin(&format!("train {flags}"), DATA).assert_failure(2, "--log-json");
    }
    directory.run_with_stdin("train -o m --checkpoint -", DATA).assert_failure(2, "--checkpoint");
    directory.run_with_stdin("tune -o -", DATA).assert_failure(2, "--output");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("m", directory.get_path("link")).unwrap();
        directory
            .run_with_stdin("train -o m --log-json link", DATA)
            .assert_failure(2, "--log-json");
    }
}

#[test]
fn dash_selects_standard_output() {
    let directory = TestDirectory::new();
    directory.write_file("data", DATA);
    assert_eq!(
        directory.run_command("train data -o m --log-json -").parse_json_lines()[0]["event"],
        "start"
    );
    let model = directory.build_command("train data -o -").output().unwrap().stdout;
    assert!(
        model == std::fs::read(directory.get_path("m")).unwrap()
            && !directory.get_path("-").exists()
    );
}

#[test]
fn training_continues_after_log_pipe_closes() {
    let directory = TestDirectory::new();
    directory.write_file("data", DATA);
    let (_, closed_pipe) = std::io::pipe().unwrap();
    let output = directory
        .build_command("train data -q -o m --log-json -")
        .stdout(closed_pipe)
        .output()
        .unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(directory.get_path("m").exists());
}

#[cfg(unix)]
#[test]
fn redirecting_stdout_to_input_file_is_rejected() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", DATA);
    for command in [
        "tag -m m",
        "eval -m m",
        "expand",
        "inspect m --explain",
        "tune -o x",
        "crfsuite tag -m m",
        "crf_test -m m",
    ] {
        let data = std::fs::File::options().append(true).open(directory.get_path("data")).unwrap();
        let output =
            directory.build_command(&format!("{command} data")).stdout(data).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("also an input"), "{output:?}");
        assert_eq!(std::fs::read_to_string(directory.get_path("data")).unwrap(), DATA);
    }
}

#[test]
fn file_of_another_kind_is_never_replaced() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", DATA);
    directory.write_file("template", "U:%x[0,0]\nB\n");
    directory.write_file("notes", "version: 3\n");
    let original_model = directory.read_file("m");
    for command in [
        "train data -o notes",
        "tune data -o notes",
        "compile data -o notes",
        "compile data -o m",
        "convert m -o notes",
        "train data -o new --checkpoint notes",
        "train data -o new --log-json notes",
        "train data -o new --report m",
        "wapiti train -p template data notes",
        "crfsuite learn -m notes data",
        "crf_learn template data notes",
    ] {
        let run = directory.run_command(command);
        assert!(run.exit_code != Some(0) && run.stderr.contains("refusing to replace"), "{run:?}");
    }
    assert!(
        directory.read_file("notes") == b"version: 3\n"
            && directory.read_file("m") == original_model
    );
    assert!(!directory.get_path("new").exists());
    for format in ["wapiti", "crfpp", "chaincrf", "wapiti"] {
        directory.run_command(&format!("convert m -o new --to {format}")).assert_success();
    }
    directory
        .run_command("wapiti label -m new data m")
        .assert_failure(1, "refusing to replace a model");
}

/// The device is passed as an open descriptor, so that no failure of the test can replace it.
#[cfg(target_os = "linux")]
#[test]
fn failed_output_does_not_prevent_the_others() {
    for flag in ["--checkpoint", "--log-json"] {
        let directory = TestDirectory::new();
        directory.write_file("data", DATA);
        let script = format!(
            "\"$0\" train data -o m --report r --max-iterations 3 {flag} /dev/fd/3 3>/dev/full"
        );
        let output = directory.build_shell_command(&script).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains("error: /dev/fd/3"), "{stderr}");
        assert!(directory.get_path("m").exists() && directory.get_path("r").exists());
    }
}

#[test]
fn closed_pipe_is_an_error_for_models_and_corpora() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", DATA);
    directory.write_file("template", "U:%x[0,0]\nB\n");
    for command in
        ["train data -o -", "convert m -o -", "compile data -o -", "wapiti train -p template data"]
    {
        let (_, closed_pipe) = std::io::pipe().unwrap();
        let output = directory.build_command(command).stdout(closed_pipe).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && stderr.contains("error: <stdout>"), "{stderr}");
        if command.starts_with("train") {
            let kept_path = stderr.trim_end().split_once("kept as ").unwrap().1;
            chaincrf::model::Model::open(kept_path).unwrap();
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn caller_reads_output_through_its_open_file() {
    use std::io::{Read, Seek};

    let directory = TestDirectory::with_model("LOC", None);
    let mut named_file = tempfile::NamedTempFile::new_in(directory.get_path(".")).unwrap();
    let (path, mut unlinked_file) = (named_file.path().to_owned(), tempfile::tempfile().unwrap());
    for (format, signature) in [("chaincrf", "chaincrf model"), ("wapiti", "#mdl#")] {
        let arguments = format!("convert m --to {format} -o");
        assert!(directory.build_command(&arguments).arg(&path).status().unwrap().success());
        let mut command = directory.build_command(&format!("{arguments} /dev/fd/1"));
        assert!(command.stdout(unlinked_file.try_clone().unwrap()).status().unwrap().success());
        for file in [named_file.as_file_mut(), &mut unlinked_file] {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            assert!(bytes.starts_with(signature.as_bytes()), "{format}");
        }
    }
    assert_eq!(directory.get_path(".").read_dir().unwrap().count(), 2);
}

#[cfg(target_os = "linux")]
#[test]
fn bind_mounted_file_is_written_in_place() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", DATA);
    directory.write_file("mount-point", "");
    let original_model = directory.read_file("m");
    // The mount exists only in a private namespace.
    let script = "unshare -rm sh -c 'mount --bind m mount-point || exit 77; \
                  \"$0\" train data -o mount-point && touch done' \"$0\"";
    let output = directory.build_shell_command(script).output().unwrap();
    if !String::from_utf8_lossy(&output.stderr).contains("sequences") {
        return eprintln!("skipped: cannot create a bind mount");
    }
    assert!(output.status.success() && directory.read_file("m") != original_model, "{output:?}");
    assert_eq!(directory.compute_accuracy("-m m data"), 1.0);
}

#[cfg(unix)]
#[test]
fn replaced_file_keeps_its_owner_and_group() {
    use std::os::unix::fs::{MetadataExt, chown};

    let directory = TestDirectory::with_model("LOC", None);
    if chown(directory.get_path("m"), Some(1234), Some(5678)).is_err() {
        return eprintln!("skipped: changing the owner requires root");
    }
    directory.run_with_stdin("train -o m", DATA).assert_success();
    let metadata = directory.get_path("m").metadata().unwrap();
    assert_eq!((metadata.uid(), metadata.gid()), (1234, 5678));
}
