//! Input that could be misread, and settings that give a useless model.

use std::io::Write;

use crate::test_directory::TestDirectory;

#[test]
fn wrong_kind_of_input_is_rejected() {
    let directory = TestDirectory::with_case("wrong-kind-of-input");
    directory.write_file("tabs.txt", "then\tO\ncomes\tO\n");
    directory.run_command("train train.items -o m --boundaries off").assert_success();
    directory.run_command("convert m -o exported --to crfsuite").assert_success();
    for model in ["m", "exported"] {
        for name in ["words.txt", "columns.txt", "tabs.txt"] {
            directory
                .run_command(&format!("tag -m {model} {name}"))
                .assert_failure(1, "--format items");
        }
    }
    directory.run_command("tag -m m words.txt --format items").assert_success();
    directory.run_command("train train.txt -o m").assert_success();
    directory.run_command("tag -m m sentence.txt").assert_failure(1, "--format columns");
    directory.run_command("tag -m m sentence.txt --format columns").assert_success();
    directory.run_with_stdin("tag -m m", "Acme NNP B-ORG\n").assert_success();
}

#[test]
fn model_remembers_how_its_data_was_read() {
    let directory = TestDirectory::with_case("remembered-reading");
    directory.write_file("utf-8.txt", "山 B\n川 I\n");
    directory.write_file(
        "utf-16.txt",
        Vec::from_iter("山 B\n川 I\n".encode_utf16().flat_map(u16::to_le_bytes)),
    );
    directory.write_file("commas", "a,b, A\n".repeat(5) + "c,d, B\n");
    directory.write_file("partial", "a A\nb ?\n\nc B\nd A|B\n");
    for (name, flags) in [
        ("euc-jp.txt", "--encoding euc-jp"),
        ("utf-16.txt", "--encoding utf-16le"),
        ("columns.conllu", "--format columns"),
        ("commas", "--format columns"),
        ("partial", "--partial-labels"),
    ] {
        directory.run_command(&format!("train {name} -o m {flags}")).assert_success();
        assert_eq!(directory.compute_accuracy(&format!("-m m {name}")), 1.0, "{name}");
        if flags.contains("--encoding") {
            let [legacy, utf8] = [name, "utf-8.txt"].map(|name| {
                directory.run_command(&format!("tag -m m --scores {name}")).assert_success()
            });
            assert_eq!(legacy, utf8);
        }
    }
}

#[test]
fn control_characters_are_tokens() {
    let directory = TestDirectory::with_case("control-token");
    for (train_command, tag_command) in [
        ("train train.txt -t template.txt -o m", "tag"),
        ("crf_learn template.txt train.txt m", "crf_test"),
    ] {
        directory.run_command(train_command).assert_success();
        let output =
            directory.run_command(&format!("{tag_command} -m m train.txt")).assert_success();
        let tokens = output.split('\n').map(|line| line.split([' ', '\t']).next().unwrap());
        assert_eq!(Vec::from_iter(tokens), ["a", "\x0c", "\u{feff}", "b", "", ""]);
    }
}

#[test]
fn missing_label_or_cell_is_an_error_with_the_line() {
    let directory = TestDirectory::new();
    let conllu = "1\ta\t_\tX\t_\t_\t_\t_\t_\t_\n2\tb\t_\t_\t_\t_\t_\t_\t_\t_\n";
    for (flags, text, expected_message) in [
        ("--format items", "A\tx\n\ty\tz\n", ":2: the label field is empty"),
        ("", "a\tx\tA\nb\t\ty\tB\n", ":2: column 1 is empty"),
        ("--format conllu", conllu, ":2: the UPOS field is `_`"),
    ] {
        directory
            .run_with_stdin(&format!("train -o m {flags}"), text)
            .assert_failure(1, expected_message);
    }
    directory
        .run_with_stdin("train -o m --format conllu --partial-labels", conllu)
        .assert_success();
    directory
        .run_with_stdin("train -o m --format conllu --label-column feats", conllu)
        .assert_success();
    directory.run_with_stdin("train -o m --separator blank", "a\t\tA\n").assert_success();
}

#[test]
fn warnings_name_their_cause() {
    let directory = TestDirectory::with_model("LOC", None);
    for (arguments, text, expected_warning) in [
        ("train -q -o new --l1 10", "a A\nb B\n", "--l1 is so high"),
        ("train -q -o new", "a A\nb A\u{200b}\n", r"the labels `A` and `A\u{200b}`"),
        ("eval -m m", "in O\u{a0}\n", r"the labels `O` and `O\u{a0}`"),
        (
            "tag -m m --force",
            "in _\nNew B-LCO\nYork B-LCO\n",
            "--force ignores the label \"B-LCO\"",
        ),
    ] {
        let run = directory.run_with_stdin(arguments, text);
        assert!(run.stderr.starts_with(&format!("warning: {expected_warning}")), "{run:?}");
        assert_eq!((run.stderr.matches(expected_warning).count(), run.exit_code), (1, Some(0)));
    }
}

#[test]
fn binary_input_is_identified() {
    let directory = TestDirectory::with_model("LOC", None);
    let corpus = [&b"chaincrf corpus 1\n"[..], &vec![0; 5 << 20]].concat();
    for (bytes, expected_message) in [
        (&b"BZh91AY&SY\0\0\n"[..], "a bzip2 file"),
        (b"PK\x03\x04\0\0\n", "a zip file"),
        (&corpus, "a chaincrf corpus file"),
    ] {
        directory.write_file("data", bytes);
        directory.run_command("eval -m m data").assert_failure(1, expected_message);
    }
}

#[test]
fn zstd_with_a_long_window_is_read() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(28).unwrap();
    encoder.write_all(b"in\n").and_then(|()| encoder.flush()).unwrap();
    let run = TestDirectory::with_model("LOC", None)
        .run_with_stdin("tag -m m", encoder.finish().unwrap());
    assert_eq!(run.assert_success(), "in\tO\n\n");
}
