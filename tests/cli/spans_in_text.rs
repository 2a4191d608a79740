//! JSON Lines, running text, and the spans that `tag` prints.

use serde_json::{Value, json};

use crate::test_directory::{TestDirectory, assert_near};

const TEXTS: &str = "Zoë Brandt flew to Oslo.\n\n🙂 Oslo-based Brandt agreed\nNothing here.\n";

/// Returns the start, end, label and text of each span of each line.
fn list_spans(lines: &[Value]) -> Value {
    let summarise = |span: &Value| json!([span["start"], span["end"], span["label"], span["text"]]);
    lines
        .iter()
        .map(|line| Value::from_iter(line["spans"].as_array().unwrap().iter().map(summarise)))
        .collect()
}

#[test]
fn model_of_character_spans_tags_text_to_spans() {
    let directory = TestDirectory::with_case("json-lines");
    directory.run_command("train spans.jsonl -o m").assert_success();
    let mut expected = json!([
        [[0, 10, "PER", "Zoë Brandt"], [19, 23, "LOC", "Oslo"]],
        [],
        [[2, 6, "LOC", "Oslo"], [13, 19, "PER", "Brandt"]],
        [],
    ]);
    for flags in ["", "--spans --format text", "--spans --json"] {
        let lines =
            directory.run_with_stdin(&format!("tag -m m {flags}"), TEXTS).parse_json_lines();
        assert_eq!(list_spans(&lines), expected);
        assert!(lines.iter().map(|line| &line["text"]).eq(TEXTS.lines()));
    }
    expected.as_array_mut().unwrap().remove(1);
    assert_eq!(
        list_spans(&directory.run_command("tag -m m spans.jsonl").parse_json_lines()),
        expected
    );
    let decomposed =
        directory.run_with_stdin("tag -m m", "Zoe\u{308} Brandt flew").parse_json_lines();
    assert_eq!(list_spans(&decomposed), json!([[[0, 11, "PER", "Zoe\u{308} Brandt"]]]));
    // The output is valid training data.
    directory.write_file("tagged", directory.run_with_stdin("tag -m m", TEXTS).assert_success());
    assert_eq!(directory.compute_accuracy("-m m tagged"), 1.0);
    directory.run_with_stdin("tag -m m", "Oslo B-LOC\n").assert_failure(1, "pass --format columns");
}

#[test]
fn spans_of_tokens_count_tokens() {
    let directory = TestDirectory::with_model("LOC", Some("bio"));
    let lines = directory.run_with_stdin("tag -m m --spans", "in\nNew\nYork\n").parse_json_lines();
    assert_eq!(list_spans(&lines), json!([[[1, 3, "LOC", "New York"]]]));
    assert!(lines[0].get("text").is_none());
    let paths = directory
        .run_with_stdin("tag -m m --json --nbest 27", "in\nNew\nYork\n")
        .parse_json_lines();
    let paths = paths[0]["nbest"].as_array().unwrap();
    let with_span =
        paths.iter().filter(|path| path["labels"][1] == "B-LOC" && path["labels"][2] == "I-LOC");
    assert_near(
        &lines[0]["spans"][0]["probability"],
        with_span.map(|path| path["probability"].as_f64().unwrap()).sum(),
    );
    assert_near(&paths[1]["log_probability"], paths[1]["probability"].as_f64().unwrap().ln());
    let run = directory.run_with_stdin("tag -m m --format text", "in  New York\n");
    assert_eq!(run.assert_success(), "in\tO\nNew\tB-LOC\nYork\tI-LOC\n\n");
    directory.run_with_stdin("tag -m m", "in New York\n").assert_failure(1, "--format text");
    directory.run_command("tag -m m --spans --nbest 2").assert_failure(2, "add --json");
}

#[test]
fn lists_of_tokens_and_labels_are_read() {
    let directory = TestDirectory::with_case("json-lines");
    for (name, expected) in [
        ("one.jsonl", "Ana\tB-PER\tB-PER\nsings\tO\tO\n\n"),
        ("numbered.jsonl", "Ana\t1\t1\nsings\t0\t0\n\nBo\t1\t1\n\n"),
    ] {
        directory.run_command(&format!("train {name} -o m")).assert_success();
        assert_eq!(directory.run_command(&format!("tag -m m {name}")).assert_success(), expected);
    }
    let record = r#"{"id":{"a":[1]},"w":["a\tb","\u00e9"],"pos":["N","V"],"chunk":["X","Y"]}"#;
    directory.run_with_stdin("train -o m", record).assert_failure(1, "--input-columns with a key");
    directory
        .run_with_stdin("train -o m --input-columns w", record)
        .assert_failure(1, "--label-column with a key");
    directory
        .run_with_stdin("train -o m --input-columns w,pos --label-column chunk", record)
        .assert_success();
    assert_eq!(
        directory.run_with_stdin("tag -m m", record).assert_success(),
        "a\\tb\tN\tX\tX\né\tV\tY\tY\n\n"
    );
}

#[test]
fn exports_of_annotation_tools_give_the_same_labels() {
    let directory = TestDirectory::new();
    let expand = |record: &str| directory.run_with_stdin("expand", record).assert_success();
    let expected =
        expand(r#"{"tokens":["Zoë","Li","sings","."],"tags":["B-PER","I-PER","O","O"]}"#);
    for record in [
        r#"{"text":"Zo\u00eb Li\nsings.","labels":[[0,7,"PER"]],"meta":{}}"#,
        r#"{"data":"Zoë Li sings.","label":[[0,6,"PER"],[0,6,"PER"]]}"#,
        r#"{"text":"Zoë Li sings.","label":[],"entities":[{"id":1,"label":"PER","start_offset":0,"end_offset":6}]}"#,
        r#"{"text":"Zoë Li sings.","ents":[{"start":0,"end":6,"label":"PER"}],"tokens":[{"id":0,"start":0,"end":3}]}"#,
        r#"["Zoë Li sings.",{"entities":[[0,6,"PER"]]}]"#,
    ] {
        assert_eq!(expand(record), expected, "{record}");
    }
}

#[test]
fn invalid_record_is_an_error_with_the_line() {
    let directory = TestDirectory::new();
    let (lists, spans) =
        (r#"{"tokens":["a"],"tags":["A"]}"#, r#"{"text":"a","label":[[0,1,"A"]]}"#);
    for (first, second, expected_message) in [
        (
            spans,
            r#"{"text":"ab cd","label":[[0,5,"A"],[3,5,"B"]]}"#,
            "the spans [0, 5, A] (`ab cd`) and [3, 5, B] (`cd`) overlap",
        ),
        (
            spans,
            r#"{"text":"ab cd","label":[[0,4,"A"]]}"#,
            "the span [0, 4, A] (`ab c`) is misaligned: it splits the token `cd`",
        ),
        (
            spans,
            r#"{"text":"ab","label":[[0,3,"A"]]}"#,
            "the span [0, 3, A] (`ab`) ends after the text",
        ),
        (spans, r#"{"text":"ab","label":[[1,1,"A"]]}"#, "the span [1, 1, A] (``) covers no token"),
        (spans, r#"{"text":"ab","label":[[-1,1,"A"]]}"#, r#"`[-1,1,"A"]` is not a span"#),
        (spans, r#"{"text":"ab"}"#, "the record has no key `label`"),
        (
            lists,
            r#"{"tokens":["a","b"],"tags":["A"]}"#,
            "`tokens` has 2 elements, but `tags` has 1",
        ),
        (lists, r#"{"tokens":["a"],"tags":[null]}"#, "the label is empty"),
        (lists, r#"{"tokens":["a"],"tags":["A"]"#, "invalid JSON record"),
    ] {
        let run = directory.run_with_stdin("train -o m", format!("{first}\n\n{second}\n"));
        run.assert_failure(1, &format!(":3: {expected_message}"));
    }
    directory
        .run_with_stdin("train -o m --format jsonl", format!("[\n{lists}\n]"))
        .assert_failure(1, "one JSON array");
}

#[test]
fn model_remembers_its_tokenizer() {
    let directory = TestDirectory::new();
    let record = r#"{"text":"12kg","label":[[2,4,"UNIT"]]}"#;
    directory.run_with_stdin("train -o m", record).assert_failure(1, "--tokenizer characters");
    directory.run_with_stdin("train -o m --tokenizer characters", record).assert_success();
    let lines = directory.run_with_stdin("tag -m m", "12kg").parse_json_lines();
    assert_eq!(list_spans(&lines), json!([[[2, 4, "UNIT", "kg"]]]));
}
