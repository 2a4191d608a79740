//! Tests of `tag`, on a model whose predictions can be computed manually.

use std::f64::consts::E;

use serde_json::{Value, json};

use crate::test_directory::{TestDirectory, assert_near};

/// The partition function Z of the one-token sequence `York`.
const YORK_PARTITION_FUNCTION: f64 = 1.0 + E + E * E;

#[test]
fn input_lines_are_echoed_with_labels() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("plain", "in\nNew\nYork\n\n\nYork");
    let expected = "in\tO\nNew\tB-LOC\nYork\tI-LOC\n\nYork\tI-LOC\n\n";
    assert_eq!(directory.run_command("tag -m m plain").assert_success(), expected);
    assert_eq!(
        directory.run_command("tag -m m plain --labels-only").assert_success(),
        "O\nB-LOC\nI-LOC\n\nI-LOC\n\n"
    );
    assert_eq!(
        directory.run_with_stdin("tag -m m -", "in  X\r\nNew Y\r\n").assert_success(),
        "in  X\tO\nNew Y\tB-LOC\n\n"
    );
    assert_eq!(
        directory.run_with_stdin("tag -m m --encoding latin1", b"\xe9\n").assert_success(),
        "é\tO\n\n"
    );
    assert_eq!(directory.run_command("tag -m m").assert_success(), "");
}

#[test]
fn marker_lines_keep_their_positions() {
    let directory = TestDirectory::with_model("LOC", None);
    let input_with_markers = "-DOCSTART- O\n\nin\n\n-DOCSTART- O\n";
    assert_eq!(
        directory.run_with_stdin("tag -m m", input_with_markers).assert_success(),
        "-DOCSTART- O\n\nin\tO\n\n-DOCSTART- O\n\n"
    );
    assert_eq!(
        directory.run_with_stdin("tag -m m --labels-only", input_with_markers).assert_success(),
        "O\n\n"
    );

    let format_word = |id: &str, form: &str| format!("{id}\t{form}{}", "\t_".repeat(8));
    let [multiword, new, york, empty] = [("1-2", "NY"), ("1", "New"), ("2", "York"), ("2.1", "x")]
        .map(|(id, form)| format_word(id, form));
    let input = format!("# text\n{multiword}\n{new}\n{york}\n{empty}\n\n");
    let [new, york] = [new, york].map(|line| line[..line.len() - 1].to_owned() + "Label=");
    let output = format!("# text\n{multiword}\n{new}B-LOC\n{york}I-LOC\n{empty}\n\n");
    assert_eq!(
        directory.run_with_stdin("tag -m m --format conllu", input.repeat(2)).assert_success(),
        output.repeat(2)
    );
}

#[test]
fn json_output_contains_requested_fields() {
    let directory = TestDirectory::with_model("LOC", None);
    let default_result =
        &directory.run_with_stdin("tag -m m --json", "York\n").parse_json_lines()[0];
    assert_eq!(
        (&default_result["labels"], &default_result["score"]),
        (&json!(["I-LOC"]), &json!(2.0))
    );
    assert_near(&default_result["probability"], E * E / YORK_PARTITION_FUNCTION);
    assert_eq!(default_result.as_object().unwrap().len(), 4);

    let results = directory
        .run_with_stdin("tag -m m --json --nbest 9 --marginals --scores", "York\n\nNew\nYork\n")
        .parse_json_lines();
    let paths = results[0]["nbest"].as_array().unwrap();
    assert_eq!(paths.len(), 3);
    for (path, (label, score)) in paths.iter().zip([("I-LOC", 2.0), ("B-LOC", 1.0), ("O", 0.0)]) {
        assert_eq!((&path["labels"], &path["scores"]), (&json!([label]), &json!([score])));
        assert_near(&path["probability"], E.powf(score) / YORK_PARTITION_FUNCTION);
        assert_near(&results[0]["marginals"][0][label], E.powf(score) / YORK_PARTITION_FUNCTION);
    }
    assert_near(&results[0]["log_z"], YORK_PARTITION_FUNCTION.ln());
    assert_eq!((&results[1]["scores"], &results[1]["score"]), (&json!([3.0, 2.5]), &json!(5.5)));
}

#[test]
fn text_output_contains_requested_fields() {
    let directory = TestDirectory::with_model("LOC", None);
    let [outside, begin, inside] =
        [1.0, E, E * E].map(|potential| format!("{:.6}", potential / YORK_PARTITION_FUNCTION));
    let expected = format!("York\tI-LOC\t{inside}\tO:{outside}\tB-LOC:{begin}\tI-LOC:{inside}\n\n");
    assert_eq!(
        directory.run_with_stdin("tag -m m --marginals", "York\n").assert_success(),
        expected
    );

    let stdout = directory.run_with_stdin("tag -m m --nbest 2 --scores", "York\n").assert_success();
    let paths: Vec<_> = stdout.split_terminator("\n\n").collect();
    assert!(paths[0].starts_with("# rank=1 score=2.0 probability=0.6652"), "{stdout}");
    assert!(paths[1].ends_with("\nYork\tB-LOC\t1.0") && paths.len() == 2, "{stdout}");
}

#[test]
fn posterior_scores_are_logs_of_marginals() {
    let directory = TestDirectory::with_model("LOC", None);
    let result = &directory
        .run_with_stdin("tag -m m --json --posterior --marginals", "New\nYork\n")
        .parse_json_lines()[0];
    let get_log_marginal = |token_index: usize, label: &str| {
        result["marginals"][token_index][label].as_f64().unwrap().ln()
    };
    assert_near(&result["score"], get_log_marginal(0, "B-LOC") + get_log_marginal(1, "I-LOC"));
}

#[test]
fn stored_scheme_applies_unless_overridden() {
    let (without_scheme, with_scheme) =
        (TestDirectory::with_model("LOC", None), TestDirectory::with_model("LOC", Some("bio")));
    let run_tag = |directory: &TestDirectory, flags| {
        directory.run_with_stdin(&format!("tag -m m --labels-only {flags}"), "York\n")
    };
    assert_eq!(run_tag(&without_scheme, "--scheme bio").assert_success(), "B-LOC\n\n");
    assert_eq!(run_tag(&with_scheme, "--posterior").assert_success(), "B-LOC\n\n");
    assert_eq!(run_tag(&with_scheme, "--scheme none").assert_success(), "I-LOC\n\n");
    run_tag(&without_scheme, "--scheme bioes").assert_failure(2, "--scheme");
}

#[test]
fn force_constrains_decoding_to_input_labels() {
    let directory = TestDirectory::with_model("LOC", None);
    let run_tag = |flags, input| {
        directory.run_with_stdin(&format!("tag -m m --labels-only --force {flags}"), input)
    };
    assert_eq!(run_tag("", "in B-LOC\nYork _\n").assert_success(), "B-LOC\nI-LOC\n\n");
    assert_eq!(run_tag("--partial-labels", "York O|B-LOC\n").assert_success(), "B-LOC\n\n");
    run_tag("--scheme bio", "in _\n\nin O\nYork I-LOC\nin _\n")
        .assert_failure(1, "<stdin>:4: no sequence of labels");
}

#[test]
fn labels_are_escaped_in_json() {
    let kind = "\"\\<\u{1}é";
    let result = TestDirectory::with_model(kind, None)
        .run_with_stdin("tag -m m --json --marginals", "New\n")
        .parse_json_lines();
    assert_eq!(result[0]["labels"][0], format!("B-{kind}"));
    assert!(result[0]["marginals"][0][format!("I-{kind}")].is_number());
}

#[test]
fn backends_agree_and_reject_unsupported_flags() {
    let directory = TestDirectory::with_model("LOC", None);
    let backends =
        directory.run_command("devices --json").parse_json_lines().remove(0)["backends"].take();
    let listing = directory.run_command("devices").assert_success();
    assert!(["scalar", "cpu", "gpu"].iter().all(|name| listing.contains(name)));
    directory.write_file("data", "-DOCSTART-\n\nin B-LOC\nYork _\n\nNew _\n");
    let run_tag = |backend: &str, flags| {
        directory.run_command(&format!("tag -m m data --backend {backend} {flags}"))
    };
    let flags = "--json --force --marginals --scores";
    let expected = run_tag("cpu", flags).parse_json_lines();
    for backend in backends.as_array().unwrap().iter().filter_map(Value::as_str) {
        assert_eq!(run_tag(backend, "").assert_success(), run_tag("auto", "").assert_success());
        let actual = run_tag(backend, flags).parse_json_lines();
        for (index, expected) in expected.iter().enumerate() {
            assert_eq!(actual[index]["scores"], expected["scores"]);
            for key in ["/probability", "/log_z", "/marginals/0/O"] {
                assert_near(
                    actual[index].pointer(key).unwrap(),
                    expected.pointer(key).unwrap().as_f64().unwrap(),
                );
            }
        }
    }
    for flags in ["--posterior", "--scheme bio"] {
        assert_eq!(
            run_tag("scalar", flags).assert_success(),
            run_tag("cpu", flags).assert_success()
        );
    }
    run_tag("scalar", "--nbest 2").assert_failure(2, "--nbest");
}

#[test]
fn usage_and_input_errors_have_distinct_exit_codes() {
    let directory = TestDirectory::with_model("LOC", None);
    assert!(directory.run_command("-V").assert_success().contains(env!("CARGO_PKG_VERSION")));
    for flags in ["--nbest 0", "--nbest 100001", "--threads 0", "--device 0", "--encoding x"] {
        directory
            .run_command(&format!("tag -m m {flags}"))
            .assert_failure(2, flags.split(' ').next().unwrap());
    }
    directory.write_file("data", "in\nNew York City\n");
    directory.run_command("tag -m m absent").assert_failure(1, "absent");
    directory.run_command("tag -m data data").assert_failure(1, "data: ");
    directory.run_command("tag -m m data").assert_failure(1, "data:2: found 3 columns");
}

#[test]
fn large_attribute_value_does_not_change_other_token_probabilities() {
    let directory = TestDirectory::new();
    directory
        .run_with_stdin("train --format items -o m", "A\ta\nB\tb\n\nB\tb\nC\tc\nA\ta\n")
        .assert_success();
    // The first token's label has probability 1 at both values, so the path probabilities must be
    // equal.
    for (flags, label) in [("", "_"), ("--posterior", "_"), ("--force", "B")] {
        let [large, huge] = ["100", "1e15"].map(|value| {
            let items = format!("{label}\ta:{value}\n_\tb:0.2\n");
            directory
                .run_with_stdin(&format!("tag -m m --json --nbest 3 {flags}"), items)
                .parse_json_lines()
                .remove(0)
        });
        for rank in 0..3 {
            let expected = large["nbest"][rank]["probability"].as_f64().unwrap();
            assert_near(&huge["nbest"][rank]["probability"], expected);
        }
    }
}

#[test]
fn large_score_keeps_precision_on_scalar_backend_and_under_constraints() {
    let directory = TestDirectory::new();
    let items = "O\to\nB-X\tb\nI-X\ti\n\nB-X\tb\nO\to\n\nB-X\to\n";
    directory.run_with_stdin("train --format items --features seen -o m", items).assert_success();
    for (flags, first_label) in
        [("--backend scalar", "_"), ("--scheme bio", "_"), ("--force", "B-X")]
    {
        let [large, huge] = ["50", "1e12"].map(|value| {
            let items = format!("{first_label}\ti:{value}\tb:0.1\n_\tb:0.2\n");
            directory
                .run_with_stdin(&format!("tag -m m --json {flags}"), items)
                .parse_json_lines()
                .remove(0)
        });
        assert_eq!(huge["labels"], large["labels"], "{flags}");
        assert_near(&huge["probability"], large["probability"].as_f64().unwrap());
        if flags != "--backend scalar" {
            assert_near(&huge["score"], large["score"].as_f64().unwrap());
        }
    }
}
