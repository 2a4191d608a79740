//! Runs the command on the simulated cards of `tests/card`, which have the memory heaps of real
//! ones and count the requests that a fast card would wait for.

#![cfg(all(feature = "gpu", target_os = "linux"))]

use std::io::Write;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::test_directory::TestDirectory;

const RUN_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/card/run");

/// Builds the layer once. It needs Mesa's software adapter, the Vulkan headers and a C++ compiler.
fn is_card_available() -> bool {
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let mut command = Command::new(RUN_SCRIPT);
        let output =
            command.args(["desktop", env!("CARGO_BIN_EXE_chaincrf"), "devices"]).output().unwrap();
        let is_available =
            String::from_utf8_lossy(&output.stdout).contains("simulated desktop card");
        assert!(is_available || std::env::var_os("CHAINCRF_REQUIRE_GPU").is_none(), "{output:?}");
        is_available
    });
    if !*IS_AVAILABLE {
        // The test harness hides what `eprintln!` prints in a test that passes.
        let _ =
            writeln!(std::io::stderr(), "SKIPPED: the simulated card cannot be built or loaded");
    }
    *IS_AVAILABLE
}

/// A directory whose file `data` holds `copy_count` copies of the sample corpus's test file. The
/// labels are cut to their prefixes, since the software adapter is slow with many.
fn make_directory(copy_count: usize) -> TestDirectory {
    let cut_label =
        |line: &str| format!("{}\n", line.rfind(' ').map_or(line, |space| &line[..space + 2]));
    let text: String =
        include_str!("../../datasets/references/test.txt").lines().map(cut_label).collect();
    let directory = TestDirectory::new();
    directory.write_file("data", (text + "\n").repeat(copy_count));
    directory
}

struct CardRun {
    output: std::process::Output,
    counts: Value,
}

impl CardRun {
    fn new(
        directory: &TestDirectory,
        kind: &str,
        variables: &[(&str, &str)],
        arguments: &str,
    ) -> Self {
        let mut command = Command::new(RUN_SCRIPT);
        command
            .current_dir(directory.get_path("."))
            .env("CARD_LOG", "counts")
            .envs(variables.iter().copied());
        command.args([kind, env!("CARGO_BIN_EXE_chaincrf")]).args(arguments.split_whitespace());
        let output = command.output().unwrap();
        let counts = serde_json::from_slice(
            &std::fs::read(directory.get_path("counts")).unwrap_or_default(),
        );
        Self { output, counts: counts.unwrap_or_default() }
    }

    #[track_caller]
    fn assert_success(self) -> Self {
        assert!(self.output.status.success(), "{}", String::from_utf8_lossy(&self.output.stderr));
        self
    }

    fn get_count(&self, key: &str) -> f64 {
        self.counts[key].as_f64().unwrap()
    }
}

/// The last event called `name` in the file `log`.
fn read_event(directory: &TestDirectory, name: &str) -> Value {
    let log = std::fs::read_to_string(directory.get_path("log")).unwrap();
    let mut events = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.rfind(|event| event["event"] == name).unwrap()
}

#[test]
fn training_on_16_threads_streams_a_corpus_that_exceeds_the_card() {
    if !is_card_available() {
        return;
    }
    // The corpus and its index take about 75 MiB.
    let directory = make_directory(80);
    let train = "train data -o m --log-json log -a lbfgs --max-iterations 1 --threads 16 --backend";
    directory.run_command(&format!("{train} cpu")).assert_success();
    let expected = read_event(&directory, "done")["objective"].as_f64().unwrap();
    for kind in ["desktop", "server", "integrated"] {
        let run = CardRun::new(&directory, kind, &[("CARD_MIB", "64")], &format!("{train} gpu"))
            .assert_success();
        let objective = read_event(&directory, "done")["objective"].as_f64().unwrap();
        assert!((objective / expected - 1.0).abs() < 1e-4, "{kind}: {objective} and {expected}");
        assert!(run.get_count("uploaded_mib") > 100.0, "{kind}: {}", run.counts);
        assert!(run.counts["peak_mib"][2].as_u64().unwrap() <= 64, "{kind}: {}", run.counts);
    }
}

#[test]
fn auto_falls_back_to_the_cpu_when_the_card_is_too_small_or_is_lost() {
    if !is_card_available() {
        return;
    }
    let directory = make_directory(80);
    let train = "train data -o m --log-json log --features all --max-iterations 12 --threads 1";
    for (kind, variable) in [
        ("desktop", ("CARD_MIB", "16")),
        ("integrated", ("CARD_MIB", "16")),
        ("server", ("CARD_LOSE", "8")),
    ] {
        CardRun::new(&directory, kind, &[variable], train).assert_success();
        let start = read_event(&directory, "start");
        let reason = start["why"].as_str().unwrap();
        assert!(start["backend"] == "cpu" && reason.starts_with("GPU: "), "{kind}: {start}");
    }
}

#[test]
fn steady_lbfgs_pass_makes_one_round_trip_and_creates_nothing() {
    if !is_card_available() {
        return;
    }
    let directory = make_directory(1);
    for (algorithm, iteration_counts) in [("lbfgs", [8, 18]), ("auto --gap 0 --l2 10", [11, 18])] {
        let [(short, short_passes), (long, long_passes)] = iteration_counts.map(|iteration_count| {
        let train = format!("train data -o m --log-json log --backend gpu --threads 1 -a {algorithm} --max-iterations {iteration_count}");
        let run = CardRun::new(&directory, "desktop", &[("CARD_TIME", "1")], &train).assert_success();
        (run, read_event(&directory, "iteration")["evaluations"].as_f64().unwrap())
    });
        // A rejected step makes more round trips, and the first one creates a bind group.
        for (key, limit) in
            [("readbacks", 1.2), ("submits", 2.2), ("buffers_made", 0.0), ("bind_groups_made", 0.1)]
        {
            let count_per_pass =
                (long.get_count(key) - short.get_count(key)) / (long_passes - short_passes);
            assert!(count_per_pass <= limit, "{algorithm}, {key}: {count_per_pass}");
        }
    }
}

#[test]
fn tagging_uploads_the_model_once() {
    if !is_card_available() {
        return;
    }
    let directory = make_directory(1);
    directory
        .run_command("train data -o m --features all --max-iterations 2 --backend cpu")
        .assert_success();
    let model_mib =
        std::fs::metadata(directory.get_path("m")).unwrap().len() as f64 / f64::from(1 << 20);
    // Each long token is a block of its own, with almost no attributes to upload.
    directory.write_file("long", format!("{}\n\n", "x".repeat(600_000)).repeat(8));
    let tag = "tag -m m long --labels-only --backend";
    let run = CardRun::new(&directory, "desktop", &[], &format!("{tag} gpu")).assert_success();
    assert_eq!(
        run.output.stdout,
        directory.run_command(&format!("{tag} cpu")).assert_success().as_bytes()
    );
    assert!(
        run.get_count("readbacks") >= 8.0 && run.get_count("uploaded_mib") < model_mib,
        "{}",
        run.counts
    );
}

#[test]
fn environment_variable_selects_the_adapter() {
    if !is_card_available() {
        return;
    }
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", "in\n");
    let run_tag = |value, flags| {
        CardRun::new(
            &directory,
            "server",
            &[("CHAINCRF_DEVICE", value)],
            &format!("tag -m m data --backend gpu {flags}"),
        )
    };
    run_tag("0", "").assert_success();
    run_tag("5", "--device 0").assert_success();
    for (value, expected_message) in [("5", "no adapter 5"), ("first", "CHAINCRF_DEVICE")] {
        let output = run_tag(value, "").output;
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected_message), "{output:?}");
    }
}
