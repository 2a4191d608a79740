//! `train` and `tune`.

use serde_json::{Value, json};

use crate::test_directory::TestDirectory;

const DATA: &str =
    "dogs NOUN\nbark VERB\n\ncats NOUN\nsleep VERB\nsoundly ADV\n\nbark NOUN\npeels VERB\n";

fn make_test_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("data", DATA);
    directory.write_file("words", "U:%x[0,0]\nB\n");
    directory
}

fn read_log(directory: &TestDirectory) -> Vec<Value> {
    let text = std::fs::read_to_string(directory.get_path("log")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn log_contains_documented_events() {
    let directory = make_test_directory();
    let run =
        directory.run_command("train data -t words -o m --log-json log --dev data --backend cpu");
    assert!(run.stderr.contains("converged") && run.assert_success().is_empty());
    let log = read_log(&directory);
    let (start_event, done_event) = (&log[0], &log[log.len() - 1]);
    // 18 pairs, 9 transitions and 6 boundaries.
    let expected = json!({
        "event": "start", "sequences": 3, "tokens": 7, "labels": 3, "attributes": 6,
        "weights": 33, "backend": "cpu", "device": start_event["device"],
    });
    assert_eq!(*start_event, expected);
    for (line, iteration) in log[1..log.len() - 1].iter().zip(1..) {
        assert!(line["event"] == "iteration" && line["iteration"] == iteration);
        assert!(
            ["objective", "evaluations", "active", "seconds"]
                .iter()
                .all(|key| line[key].is_number())
        );
    }
    assert!(
        done_event["event"] == "done"
            && done_event["reason"] == "converged"
            && done_event["iterations"] == log.len() - 2
    );
    assert!(
        done_event["objective"] == log[log.len() - 2]["objective"]
            && done_event["dev"]["token_accuracy"] == 1.0
    );
}

#[test]
fn model_is_independent_of_thread_count_and_input_path() {
    let directory = TestDirectory::new();
    let text = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/datasets/references/test.txt"
    ))
    .unwrap();
    directory.write_file("data", &text);
    directory.run_command("train data -o one --threads 1 --max-iterations 15").assert_success();
    directory
        .run_with_stdin("train -o three --threads 3 --max-iterations 15", text)
        .assert_success();
    assert!(
        std::fs::read(directory.get_path("one")).unwrap()
            == std::fs::read(directory.get_path("three")).unwrap()
    );
}

#[test]
fn invalid_settings_report_flag_and_write_no_model() {
    let directory = make_test_directory();
    for (flags, expected_flag) in [
        ("--l2 -1", "--l2"),
        ("--l1 nan", "--l1"),
        ("--max-iterations 0", "--max-iterations"),
        ("--history 0", "--history"),
        ("--min-count 0", "--min-count"),
        ("-a sgd --l1 1", "--l1"),
        ("-a sgd --l2 0", "--l2"),
        ("-a sgd --l2 1 --eta 50", "--eta"),
        ("-a sgd --eta 0.1 --calibration-rate 3", "--calibration-rate"),
        ("-a sgd-l1 --l2 1", "--l2"),
        ("-a perceptron --l2 1", "--l2"),
        ("-a lbfgs --batch-size 4", "--batch-size"),
        ("-a pa --kind memm", "--kind"),
        ("--kind maxent --transitions all", "--transitions"),
        ("--scheme bio", "--scheme"),
        ("--patience 3", "--dev"),
    ] {
        directory.run_command(&format!("train data -o m {flags}")).assert_failure(2, expected_flag);
        assert!(!directory.get_path("m").exists());
    }
    directory
        .run_command("train data -o m -a bcd --backend gpu")
        .assert_failure(1, "--backend cpu");
    directory.run_command("tune data -o m --folds 1").assert_failure(2, "--folds");
    directory.run_command("tune data -o m --l2 1,-1").assert_failure(2, "--l2");
}

#[test]
fn invalid_output_path_fails_before_reading_input() {
    let directory = make_test_directory();
    directory.run_command("train missing -o nowhere/m").assert_failure(1, "nowhere");
    directory.run_command("train data -o data").assert_failure(1, "input");
    directory.run_command("train data -o m --log-json data").assert_failure(1, "input");
    assert_eq!(std::fs::read_to_string(directory.get_path("data")).unwrap(), DATA);
}

#[test]
fn template_without_transitions_prints_note() {
    let directory = make_test_directory();
    directory.write_file("words", "U:%x[0,0]\n");
    assert!(directory.run_command("train data -t words -o m").stderr.contains("no transitions"));
}

#[test]
fn every_model_kind_fits_training_data() {
    let directory = make_test_directory();
    for flags in ["--kind memm", "--kind maxent", "--backend scalar", "--features seen -a arow"] {
        directory.run_command(&format!("train data -o m {flags}")).assert_success();
        assert_eq!(
            directory.run_command("eval -m m data --json").parse_json_lines()[0]["token_accuracy"],
            1.0,
            "{flags}"
        );
    }
}

#[test]
fn question_mark_is_literal_label_without_partial_labels() {
    let directory = make_test_directory();
    directory.write_file("data", format!("{DATA}\nbirds ?\nsing VERB|ADV\n"));
    for (flags, label_count) in [("", 5), ("--partial-labels", 3)] {
        directory.run_command(&format!("train data -o m --log-json log {flags}")).assert_success();
        assert_eq!(read_log(&directory)[0]["labels"], label_count);
    }
    directory
        .run_command("train data -o m --partial-labels -a mira")
        .assert_failure(2, "--partial-labels");
}

#[test]
fn tune_prints_all_candidates_and_saves_best_model() {
    let directory = make_test_directory();
    let table =
        directory.run_command("tune data -o m --dev data --l1 0,50 --l2 1,0.1").assert_success();
    assert_eq!((table.lines().count(), table.matches("best").count()), (5, 1));
    assert_eq!(
        directory.run_command("eval -m m data --json").parse_json_lines()[0]["token_accuracy"],
        1.0
    );
    assert_eq!(
        directory.run_command("tune data -o m --json").parse_json_lines()[0]["candidates"]
            .as_array()
            .unwrap()
            .len(),
        12
    );
}

#[test]
fn tune_searches_only_given_penalty_and_logs_each_candidate() {
    let directory = make_test_directory();
    let table = directory
        .run_command("tune data -o m --dev data --l2 1,.1 --json --log-json log")
        .parse_json_lines();
    assert_eq!(table[0]["candidates"].as_array().unwrap().len(), 2);
    let log = read_log(&directory);
    let grid_points = log.iter().filter_map(|line| line["message"].as_str()?.split(':').next());
    assert_eq!(Vec::from_iter(grid_points), ["l1 0, l2 1", "l1 0, l2 0.1"]);
}

#[test]
fn counts_of_one_use_singular_nouns() {
    let stderr =
        TestDirectory::new().run_with_stdin("train -o m --max-iterations 1", "a A\nb B\n").stderr;
    assert!(
        stderr.contains("1 sequence, 2 tokens") && stderr.contains("1 iteration in"),
        "{stderr}"
    );
}

#[test]
fn end_reason_and_gap_are_logged_and_a_failure_names_its_flag() {
    let directory = TestDirectory::new();
    directory.write_file("data", std::fs::read("datasets/references/test.txt").unwrap());
    let train = |flags: &str| {
        let run = directory.run_command(&format!("train data -o m --log-json - {flags}"));
        (run.stderr.clone(), run.parse_json_lines().pop().unwrap())
    };
    let [loose, strict] = [("", 3e-2), ("--gap 1e-4", 1e-4)].map(|(flags, max_gap)| {
        let (_, done) = train(flags);
        assert!(
            done["reason"] == "converged" && done["gap"].as_f64().unwrap() <= max_gap,
            "{done}"
        );
        done["objective"].as_f64().unwrap()
    });
    assert!(strict < loose && loose < 1.06 * strict, "{loose} and {strict}");
    assert_eq!(train("--tolerance 0.1 --period 2").1["reason"], "tolerance_reached");
    let (stderr, done) = train("-a adagrad --eta 10");
    assert!(["stalled", "diverged"].contains(&done["reason"].as_str().unwrap()), "{done}");
    assert!(stderr.contains("--eta"), "{stderr}");
}

#[test]
fn many_labels_default_to_seen_transitions_unless_spans_partial_or_resumed() {
    let directory = TestDirectory::new();
    for (name, prefix) in [("tags", "T"), ("spans", "B-")] {
        let lines = (0..202).map(|index| format!("w{index} {prefix}{}\n", index % 101));
        directory.write_file(name, lines.collect::<String>());
    }
    for (arguments, expected) in [
        ("tags", "seen"),
        ("spans", "all"),
        ("tags --partial-labels", "all"),
        ("tags --transitions all --checkpoint ck", "all"),
        ("tags --checkpoint ck --resume", "all"),
    ] {
        directory
            .run_command(&format!("train {arguments} -o m --max-iterations 2"))
            .assert_success();
        let summary = &directory.run_command("inspect m --json").parse_json_lines()[0];
        assert_eq!(summary["space"]["transitions"], expected, "{arguments}");
    }
}
