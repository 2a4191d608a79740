//! A temporary working directory for running the command.

use std::path::PathBuf;
use std::process::Command;

use chaincrf::corpus::{CorpusBuilder, Dialect, ReadOptions, Template};
use chaincrf::model::{Model, Pairs, Settings, Space};
use serde_json::Value;

pub struct TestDirectory(tempfile::TempDir);

/// The exit status and the captured output of one run.
#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that the run succeeded, and returns its standard output.
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert_eq!(self.exit_code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts that the run succeeded, and parses its standard output as JSON Lines.
    #[track_caller]
    pub fn parse_json_lines(self) -> Vec<Value> {
        self.assert_success().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that the run exited with `expected_status` and printed an error that contains
    /// `expected_message`.
    #[track_caller]
    pub fn assert_failure(self, expected_status: i32, expected_message: &str) {
        let has_message = self.stderr.contains("error: ") && self.stderr.contains(expected_message);
        assert!(self.exit_code == Some(expected_status) && has_message, "{self:?}");
    }
}

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.get_path(name), contents).unwrap();
    }

    pub fn read_file(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.get_path(name)).unwrap()
    }

    /// Creates a directory with a copy of the files of `tests/cases/{case}`.
    pub fn with_case(case: &str) -> Self {
        let directory = Self::new();
        let case_directory =
            PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/cases").join(case);
        for entry in case_directory.read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), directory.0.path().join(entry.file_name())).unwrap();
        }
        directory
    }

    /// Builds a shell command that runs `script`, in which `$0` is the command.
    #[cfg(unix)]
    pub fn build_shell_command(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.0).env("TMPDIR", self.0.path());
        shell.args(["-c", script, env!("CARGO_BIN_EXE_chaincrf")]);
        shell
    }

    /// Returns the token accuracy that `eval` gives with `arguments`.
    #[track_caller]
    pub fn compute_accuracy(&self, arguments: &str) -> f64 {
        let reports = self.run_command(&format!("eval --json {arguments}")).parse_json_lines();
        reports[0]["token_accuracy"].as_f64().unwrap()
    }

    /// Builds the command with `arguments`, which are split at whitespace.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_chaincrf"));
        // A model that cannot be saved goes to the temporary directory.
        command
            .current_dir(&self.0)
            .env("TMPDIR", self.0.path())
            .args(arguments.split_whitespace());
        command
    }

    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        self.run_with_stdin(arguments, "")
    }

    /// Runs the command with `input` on its standard input.
    pub fn run_with_stdin(&self, arguments: &str, input: impl AsRef<[u8]>) -> CommandOutput {
        let mut command = assert_cmd::Command::from_std(self.build_command(arguments));
        let output = command.write_stdin(input.as_ref()).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        CommandOutput { exit_code: output.status.code(), stdout, stderr }
    }

    /// Creates a directory with the model `m`, whose predictions can be computed manually. Its
    /// labels are `O`, `B-{kind}` and `I-{kind}`, and its only nonzero weights are:
    ///
    /// ```text
    /// in: O 2    New: B 3    York: I 2, B 1    B to I: 0.5
    /// ```
    pub fn with_model(kind: &str, scheme: Option<&str>) -> Self {
        let template = Template::parse("U:%x[0,0]\nB\n", Dialect::Native).unwrap();
        let options = ReadOptions { template: Some(template), ..ReadOptions::default() };
        let mut builder = CorpusBuilder::new(&options);
        let labels = ["O".into(), format!("B-{kind}"), format!("I-{kind}")];
        builder.push_rows([["in"], ["New"], ["York"]], labels).unwrap();
        let corpus = builder.finish().unwrap();
        let space = Space { features: Pairs::All, ..Space::default() };
        let layout = space.build_layout(&corpus.sequences, 3, 3, 0).unwrap();
        let mut weights = vec![0.0; layout.get_weight_count()];
        for (word, label, weight) in
            [("in", 0, 2.0), ("New", 1, 3.0), ("York", 2, 2.0), ("York", 1, 1.0)]
        {
            let row = corpus.vocabulary.nodes.find(format!("U:{word}").as_bytes()).unwrap();
            weights
                [layout.get_node_table().get_row(row as usize).find_weight_index(label).unwrap()] =
                weight;
        }
        weights[layout.get_transition_table().get_row(0).find_weight_index(3 + 2).unwrap()] = 0.5;
        let scheme = scheme.map(|name| name.parse().unwrap());
        let settings = Settings { space, scheme, ..Settings::default() };
        let directory = Self::new();
        Model::new(&corpus.vocabulary, &layout, &weights, settings)
            .unwrap()
            .save(directory.get_path("m"))
            .unwrap();
        directory
    }
}

#[track_caller]
pub fn assert_near(actual: &Value, expected: f64) {
    assert!((actual.as_f64().unwrap() - expected).abs() < 1e-5, "{actual} differs from {expected}");
}
