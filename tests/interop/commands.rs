//! Tests of the compatibility commands: flags, output, and deliberate corrections of the original
//! tools' behaviour.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use crate::imports::{CRFPP_MODEL, WAPITI_MODEL};
use crate::test_directory::TestDirectory;

const COLUMNS: &str = "the D\ndog N\nruns V\n\nthe D\ncat N\n\ndog N\nsleeps V\n\ncat N\nruns V\n";
const ITEMS: &str =
    "D\tthe\nN\tdog\nV\truns\n\nD\tthe\nN\tcat\n\nN\tdog\nV\tsleeps\n\nN\tcat\nV\truns\n";

fn create_test_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    for (name, text) in [
        ("w", WAPITI_MODEL),
        ("p", CRFPP_MODEL),
        ("columns", COLUMNS),
        ("items", ITEMS),
        ("t", "U:%x[0,0]\nB\n"),
    ] {
        directory.write_file(name, text);
    }
    directory
}

fn read_file(directory: &TestDirectory, name: &str) -> String {
    std::fs::read_to_string(directory.get_path(name)).unwrap()
}

#[cfg(unix)]
#[test]
fn executable_name_selects_tool() {
    let directory = create_test_directory();
    directory.write_file("data", "dog  x\nruns\ty\n");
    let cases = [
        ("wapiti", "l data -m w", "dog  x\tN\nruns\ty\tV\n\n"),
        ("crf_test", "-mp data", "dog\tx\tN\nruns\ty\tV\n\n"),
    ];
    for (name, arguments, expected) in cases {
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_chaincrf"), directory.get_path(name))
            .unwrap();
        let mut command = assert_cmd::Command::new(directory.get_path(name));
        command
            .current_dir(directory.get_path(""))
            .args(arguments.split(' '))
            .assert()
            .success()
            .stdout(expected);
    }
}

#[test]
fn each_sequence_is_output_before_stdin_closes() {
    let directory = create_test_directory();
    directory.run_command("crfsuite learn -m s items").assert_success();
    let cases = [
        ("wapiti label -l -m w", "dog\n\n", "N"),
        ("crf_test -m p", "dog\n\n", "dog\tN"),
        ("crfsuite tag -m s", "?\tdog\n\n", "N"),
    ];
    for (arguments, input_text, expected_line) in cases {
        let mut command = directory.build_command(arguments);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (mut input, output) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || output.lines().try_for_each(|line| sender.send(line.unwrap())));
        for _ in 0..2 {
            input.write_all(input_text.as_bytes()).unwrap();
            assert_eq!(
                [0, 1].map(|_| lines.recv_timeout(Duration::from_secs(60)).unwrap()),
                [expected_line, ""]
            );
        }
        drop(input);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn failures_use_tool_exit_status_and_name_flag() {
    let directory = create_test_directory();
    directory.write_file("ragged", "a x N\nb V\n");
    directory.write_file("declared", "@wieght:2\nN\ta\n");
    directory.write_file("textual", "N\tw:dog\n");
    let cases = [
        ("wapiti train --sstate s -p t columns m", 1, "--sstate"),
        ("wapiti train --histsz 0 -p t columns m", 1, "--histsz"),
        ("wapiti train -p t columns columns", 1, "also an input"),
        ("wapiti train columns m", 1, "columns:1"),
        ("wapiti label --force -c -m w columns", 1, "--force"),
        ("wapiti label -m missing", 1, "missing"),
        ("crfsuite learn -a ap -p c2=1 items", 1, "c2"),
        ("crfsuite learn -p c1=much items", 1, "c1"),
        ("crfsuite learn -a pa -p type=3 items", 1, "parameter type"),
        ("crfsuite learn -x items", 1, "--cross-validate"),
        ("crfsuite learn -g2 -e3 items", 1, "--holdout"),
        ("crfsuite learn declared", 1, "@wieght"),
        ("crfsuite learn textual", 1, "textual:1"),
        ("crf_learn -c 0 t columns m", 255, "--cost"),
        ("crf_learn t ragged m", 255, "ragged:2"),
        ("crf_learn t columns", 255, "TEMPLATE TRAIN MODEL"),
        ("crf_test --frobnicate -m p", 255, "--frobnicate"),
        ("convert w -o w", 1, "also an input"),
    ];
    cases.into_iter().for_each(|(arguments, status, expected_message)| {
        directory.run_command(arguments).assert_failure(status, expected_message)
    });
    directory.write_file("t", "U:%x[0,0]\n");
    directory.run_command("crf_learn -f 1000 t columns m").assert_failure(255, "--freq");
    assert!(!directory.get_path("m").exists());
    assert!(
        directory.run_command("wapiti --version").assert_success().starts_with("wapiti (chaincrf ")
    );
    for arguments in [
        "wapiti --version",
        "wapiti train -h",
        "crfsuite tag -h",
        "crf_learn -v",
        "crf_test --version",
        "--help",
    ] {
        assert!(!directory.run_command(arguments).assert_success().is_empty());
    }
}

#[test]
fn failed_run_preserves_existing_output() {
    let directory = create_test_directory();
    directory.write_file("out", "old");
    directory
        .run_with_stdin("wapiti label -c -m w - out", "dog N\n\ndog\n")
        .assert_failure(1, "<stdin>:3");
    assert_eq!(read_file(&directory, "out"), "old");
    directory.run_command("crf_test -m p -o out columns columns").assert_success();
    assert_eq!(read_file(&directory, "out").matches("dog\tN\tN\n").count(), 4);
}

#[test]
fn wapiti_label_applies_flags() {
    let directory = create_test_directory();
    assert_eq!(
        directory
            .run_with_stdin("wapiti label -l --force -m w", "dog V\nruns ?\n")
            .assert_success(),
        "V\nV\n\n"
    );
    assert_eq!(
        directory.run_with_stdin("wapiti label -l -n 9 -m w", "dog\n").assert_success(),
        "N\n\nV\n\n"
    );
    let report =
        directory.run_with_stdin("wapiti label -c -m w", "dog N\nruns X\n\ndog N\nruns V\n").stderr;
    let expected = "    Nb sequences  : 2\n    Token error   : 25.00%\n    Sequence error: 50.00%\n\
        * Per label statistics\n    N       Pr=1.00  Rc=1.00  F1=1.00\n    V       Pr=0.50  Rc=1.00  F1=0.67\n";
    assert!(report.contains(expected), "{report}");
}

#[test]
fn wapiti_dump_and_update_round_trip() {
    let directory = create_test_directory();
    let dump = directory.run_command("wapiti dump -p 2 w").assert_success();
    assert_eq!(dump, "u:dog\t#\tN\t1.50\n\nb\tN\tV\t-0.25\n\nu:runs\t#\tV\t0.50\n\n");
    assert_eq!(
        directory
            .run_with_stdin("wapiti dump --all", WAPITI_MODEL)
            .assert_success()
            .matches("\t0.00000\n")
            .count(),
        7
    );
    assert_eq!(directory.run_with_stdin("wapiti update -m w", dump).assert_success(), WAPITI_MODEL);
    directory
        .run_with_stdin("wapiti update -c -m w - w", "u:dog # N 0\nu:cat # V 0.1\nb V N 2\n")
        .assert_success();
    let expected_suffix = "#qrk#3\n1:b,\n5:u:cat,\n6:u:runs,\n1=-0x1p-2\n2=0x1p+1\n5=0x1.999999999999ap-4\n7=0x1p-1\n";
    assert!(read_file(&directory, "w").ends_with(expected_suffix));
    for line in
        ["u:cow # N 1", "u:cat # X 1", "u:cat N N 1", "b # N 1", "u:cat # N", "u:cat # N nan"]
    {
        directory.run_with_stdin("wapiti update -m w", line).assert_failure(1, "<stdin>:1");
    }
}

#[test]
fn wapiti_train_supports_all_algorithms_and_model_types() {
    let directory = create_test_directory();
    directory.write_file("many", [COLUMNS; 5].join("\n"));
    for flags in [
        "",
        "-a sgd-l1",
        "-a bcd",
        "-a rprop",
        "-a rprop- -i 30",
        "-T memm -s -j 8 -t 2",
        "-T maxent -c",
        "--me -d columns",
    ] {
        let run = directory.run_command(&format!("wapiti train -p t many m {flags}"));
        assert!(
            run.stderr.contains("  [   1] obj=") && run.stderr.contains("err= 0.00%/ 0.00% time="),
            "{flags}: {run:?}"
        );
        let labels =
            directory.run_with_stdin("wapiti label -l -m m", "the\ncat\nruns\n").assert_success();
        assert_eq!(Vec::from_iter(labels.split_whitespace()), ["D", "N", "V"], "{flags}");
    }
    let raw = directory
        .run_with_stdin("wapiti train -1 0 -2 0.1", "ua X\nua b Y\n\nua X\n")
        .assert_success();
    assert!(raw.contains("#rdr#0/0/0\n#qrk#2\n1:X,\n1:Y,\n#qrk#2\n2:ua,\n1:b,\n"), "{raw}");
}

#[test]
fn wapiti_train_keeps_zero_attributes_without_compact() {
    let directory = create_test_directory();
    let output_contains = |arguments: &str, attribute: &str| {
        directory
            .run_command(&format!("wapiti train {arguments} columns"))
            .assert_success()
            .contains(attribute)
    };
    assert!(
        output_contains("-1 9 -p t", "u:sleeps") && !output_contains("-1 9 -c -p t", "u:sleeps")
    );
    assert!(
        output_contains("-1 9 -m w", "u:cat")
            && !output_contains("-1 0 -m w", "u:sleeps")
            && output_contains("-1 0 -m w -p t", "u:sleeps")
    );
    assert!(
        directory
            .run_command("wapiti train -1 0 -2 0.00001 -p t columns m")
            .stderr
            .contains("far from the optimum")
    );
    assert!(
        !directory
            .run_command("wapiti train -1 0 -2 1 -e 0.00001 -w 0 -p t columns m")
            .stderr
            .contains("far from")
    );
}

#[test]
fn crfsuite_learn_supports_holdout_and_cross_validation() {
    let directory = create_test_directory();
    directory.write_file("more", "D\tthe\nX\tcow\n");
    let log = directory
        .run_command("crfsuite learn -p max_iterations=3 -e2 --model=m items more")
        .assert_success();
    assert!(
        log.contains("Holdout group: 2\n") && log.contains("Item accuracy: 1 / 2 (0.5000)\n"),
        "{log}"
    );
    assert!(!directory.run_command("crfsuite dump m").assert_success().contains("cow"));
    let log = directory.run_command("crfsuite learn -a ap -g4 -x -m never items").assert_success();
    assert!(
        log.contains("===== Cross validation (4/4) =====\nHoldout group: 4\n")
            && !directory.get_path("never").exists()
    );
    assert_eq!(
        directory.run_command("crfsuite learn -l -a arow -p gamma=2 items").assert_success(),
        ""
    );
    assert!(read_file(&directory, "log.crfsuite_arow_gamma=2").contains("gamma: 2.000000\n"));
    assert!(
        directory
            .run_command("crfsuite learn -H -a l2sgd")
            .assert_success()
            .contains("float calibration.eta = 0.100000;\n")
    );
    let report = directory.run_command("crfsuite tag -qt -m m more").assert_success();
    assert!(
        report.starts_with("Performance by label")
            && report.contains("Instance accuracy: 0 / 1 (0.0000)\nElapsed"),
        "{report}"
    );
}

#[test]
fn crfsuite_minfreq_counts_occurrences_not_values() {
    let directory = create_test_directory();
    directory
        .write_file("signed", "A\tx:-1\trare\nB\tx:1\n\nA\tx:-1\nB\ty\n\n@weight:2\nB\tz:0.1\n");
    let list_features = |flags: &str| {
        directory.run_command(&format!("crfsuite learn {flags} -m m signed")).assert_success();
        let dump = directory.run_command("crfsuite dump m").assert_success();
        let mut names = Vec::from_iter(
            dump.lines()
                .filter_map(|line| Some(line.split_once(") ")?.1.split_once(':')?.0.to_owned())),
        );
        names.sort();
        names.join(", ")
    };
    assert_eq!(list_features(""), "A --> B, rare --> A, x --> A, x --> B, y --> B, z --> B");
    assert_eq!(
        list_features("-p feature.minfreq=2 -p feature.possible_states=1"),
        "A --> B, x --> A, z --> B"
    );
}

#[test]
fn crf_learn_writes_binary_and_text_models() {
    let directory = create_test_directory();
    directory.write_file("saved", format!("\u{feff}{}", COLUMNS.replace('\n', "\r\n")));
    for algorithm in ["crf-l2", "CRF-L1", "MIRA"] {
        let log = directory
            .run_command(&format!("crf_learn -t -c 8 -f2 -a {algorithm} t saved m"))
            .assert_success();
        assert!(
            log.contains("Number of features:  21\n") && log.contains("\niter=0 terr="),
            "{log}"
        );
        assert!(read_file(&directory, "m.txt").contains("\n\nD\nN\nV\n\nU:%x[0,0]\nB\n\n"));
        directory.run_command("crf_learn -C m.txt converted").assert_success();
        let [original, converted] = ["m", "converted"].map(|model| {
            directory.run_command(&format!("crf_test -v2 -m {model} columns")).assert_success()
        });
        assert!(original == converted && original.contains("the\tD\tD/"), "{original}");
    }
    // 1 / (1 + exp(-2 × 1.5))
    assert_eq!(
        directory.run_with_stdin("crf_test -c 2 -v 1 -m p", "dog\n").assert_success(),
        "# 0.952574\ndog\tN/0.952574\n\n"
    );
}
