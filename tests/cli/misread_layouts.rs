//! Files whose layout differs from the training data's, or hides the label or sequence column.

use crate::layouts::{extract_suggested_flags, tag_text, train_and_count};
use crate::test_directory::TestDirectory;

/// Writes `text` to the file `name` of a new directory, and trains the model `m` on it.
#[track_caller]
fn train_model(name: &str, text: &str, flags: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file(name, text);
    train_and_count(&directory, &format!("{name} {flags}"));
    directory
}

const SPAN_RECORD: &str = "{\"text\":\"Ana flew home\",\"label\":[[0,3,\"PER\"]]}\n";
const CONLLU: &str =
    "1\tAna\t_\tPROPN\t_\t_\t0\troot\t_\t_\n2\tflew\t_\tVERB\t_\t_\t1\tdep\t_\t_\n\n";

#[test]
fn sentences_are_not_tagged_as_single_tokens() {
    let sentences = "Ana flew to Oslo\nBo went to Peru\n";
    for (name, text) in
        [("a.tsv", "Ana\tB-PER\nflew\tO\n"), ("a.csv", "word,tag\nAna,B-PER\nflew,O\n")]
    {
        let directory = train_model(name, text, "");
        directory.run_with_stdin("tag -m m", sentences).assert_failure(1, "pass --format text");
        for (format, expected_count) in [("text", 8), ("columns", 2)] {
            let labels =
                tag_text(&directory, &format!("--labels-only --format {format}"), sentences);
            assert_eq!(labels.split_whitespace().count(), expected_count);
        }
    }
    let directory =
        train_model("lines.tsv", "Dear\tA\nthe parcel is late\tB\nsee you soon\tA\n", "");
    assert_eq!(tag_text(&directory, "--labels-only", sentences).split_whitespace().count(), 2);
}

#[test]
fn table_of_texts_is_refused() {
    let directory = train_model("a.jsonl", SPAN_RECORD, "");
    for text in [
        "id,text\n1,Ana flew to Oslo\n2,Bo went home\n",
        "id,body\n1,Ana flew home\n",
        "text\nAna flew home\n",
    ] {
        directory.write_file("texts.csv", text);
        directory
            .run_command("tag -m m texts.csv")
            .assert_failure(1, "each row of a table is one token");
    }
}

#[test]
fn remembered_index_column_is_checked() {
    let directory = train_model("indexed", "1 Ana B-PER\n2 flew O\n", "");
    directory.write_file("tagged", "Ana NNP B-PER\nflew VBD O\n");
    directory.write_file("sentence", "Ana flew home\n");
    for command in ["train indexed tagged -o x", "eval -m m tagged", "tag -m m sentence"] {
        directory.run_command(command).assert_failure(1, "column 0 was a token index");
    }
    assert_eq!(directory.compute_accuracy("-m m tagged --input-columns 0"), 1.0);
    for text in ["Ana flew\n", "3 flew home\n"] {
        directory.run_with_stdin("tag -m m", text).assert_failure(1, "none of its labels");
    }
}

#[test]
fn integer_labels_are_named() {
    let record = "{\"tokens\":[\"Zoe\",\"Li\",\"flew\"],\"ner_tags\":[1,2,0]}\n";
    let directory = train_model("a.jsonl", record, "");
    directory.run_command("tag -m m a.jsonl --spans").assert_failure(2, "--label-names");
    directory
        .run_command("train a.jsonl -o m --label-names O,B-PER")
        .assert_failure(1, ":1: the label 2 has no name");
    directory
        .run_command("train a.jsonl -o m --label-names O,,I-PER")
        .assert_failure(2, "is empty");
    directory.run_command("compile a.jsonl -o corpus --label-names O,B-PER,I-PER").assert_success();
    directory
        .run_command("train corpus -o m --label-names A,B,C")
        .assert_failure(2, "other label names");
    train_and_count(&directory, "corpus");
    assert_eq!(directory.compute_accuracy("-m m a.jsonl"), 1.0);
    let lines = directory.run_command("tag -m m a.jsonl --spans").parse_json_lines();
    let spans = lines[0]["spans"].as_array().unwrap();
    assert_eq!(
        (spans.len(), &spans[0]["label"], &spans[0]["text"]),
        (1, &"PER".into(), &"Zoe Li".into())
    );
}

#[test]
fn table_keeps_its_sequence_boundaries() {
    let directory = TestDirectory::new();
    directory.write_file("a.csv", "Satz,Word,Tag\nS1,Ana,A\n,flew,B\nS2,Bo,A\n,ran,B\n");
    let arguments = "a.csv --input-columns Word --label-column Tag";
    let flags = extract_suggested_flags(&directory, arguments, "the sequence's id");
    assert_eq!(train_and_count(&directory, &format!("{arguments} {flags}")), [2, 4, 2]);
    // The file has many blocks, and only the document's id ends a sequence.
    let rows = String::from_iter((0..40_000).map(|id| format!("{id},1,Ana,A\n{id},1,flew,B\n")));
    directory.write_file("b.csv", format!("doc_id,sent_id,word,tag\n{rows}"));
    assert_eq!(train_and_count(&directory, "b.csv --max-iterations 1"), [40_000, 80_000, 2]);
}

#[test]
fn span_column_is_found_in_any_notation() {
    let directory = TestDirectory::new();
    let mistyped = "Ana B-PER O\nflew O O\n".repeat(10) + "home 0 O\n";
    for text in [&mistyped, "Ana PER-B O\nflew O O\n", "Ana B_PER NNP\nflew O VBD\n"] {
        directory.write_file("data", text);
        let flags = extract_suggested_flags(&directory, "data", "column 1 holds span labels");
        assert_eq!(flags, "--label-column 1 --input-columns 0");
    }
    let run = directory.run_with_stdin("train -q -o m", "a O\nb O\n");
    assert!(run.stderr.contains("warning: the training data has only one label"), "{run:?}");
}

#[test]
fn span_column_after_the_named_label_is_not_dropped() {
    let directory = TestDirectory::new();
    directory.write_file("a.csv", "word,tag,chunk\nthe,DT,B-NP\ndog,NN,I-NP\ncat,NNS,I-NP\n");
    assert_eq!(
        extract_suggested_flags(&directory, "a.csv", "pass --label-column 1"),
        "--label-column 2"
    );
    assert_eq!(train_and_count(&directory, "a.csv --label-column 2"), [1, 3, 2]);
    assert_eq!(train_and_count(&directory, "a.csv --label-column 1"), [1, 3, 3]);
}

#[test]
fn conllu_without_the_labels_is_not_scored() {
    let directory = train_model("data", "Ana B-PER\nflew O\n", "");
    directory.write_file("out.conllu", tag_text(&directory, "--format conllu", CONLLU));
    directory.run_command("eval -m m out.conllu").assert_failure(1, "--label-column misc:Label");
    assert_eq!(directory.compute_accuracy("-m m out.conllu --label-column misc:Label"), 1.0);
    directory
        .run_command("eval -m m out.conllu --label-column misc:abel")
        .assert_failure(2, "misc:KEY");
}

#[test]
fn columns_with_slashes_are_not_tagged_sentences() {
    let sequence = "Ana/NNP NP/N\nflew/VBD S/N\n\n";
    let directory = train_model("data", &sequence.repeat(20), "");
    directory.write_file("short", sequence);
    assert_eq!(directory.compute_accuracy("-m m short"), 1.0);
}

#[test]
fn dev_file_is_read_with_the_remembered_columns() {
    let directory = TestDirectory::new();
    directory.write_file("a.csv", "Word,POS,Tag\nAna,N,B-PER\nflew,V,O\n");
    directory.write_file("dev", "Ana B-PER\nflew O\n");
    for dev in ["dev", "a.csv"] {
        let flags = format!("--format table --label-column Tag --input-columns Word --dev {dev}");
        let log = directory.run_command(&format!("train a.csv -o m --log-json - {flags}"));
        assert_eq!(log.parse_json_lines().last().unwrap()["dev"]["token_accuracy"], 1.0);
    }
}

#[test]
fn refusal_names_only_usable_columns() {
    let directory = train_model("a.conllu", CONLLU, "");
    for flag in ["--format text", "--format columns"] {
        directory.run_with_stdin("tag -m m", "Ana\nflew\n").assert_failure(1, flag);
    }
    directory.write_file("data", "1\tAna\tB-PER\t-\tbo\n2\tflew\tO\t-\t-\n");
    assert_eq!(
        extract_suggested_flags(&directory, "data", "span labels"),
        "--label-column 2 --input-columns 1"
    );
    for (text, expected_message) in [
        ("Ana O B-PER\nOslo B-LOC B-LOC\n", "pass only --input-columns 0;"),
        (r#"{"tokens":["a"],"langs":["en"],"ner":[[0,0,"A"]]}"#, "a key of the record: langs;"),
        (r#"{"tokens":["a"],"spaces":[true],"entities":[{"start":0}]}"#, "help: write one record"),
        (r#"{"classes":["A"],"annotations":[["a",{"entities":[]}]]}"#, "help: write one record"),
    ] {
        directory.run_with_stdin("train -o x", text).assert_failure(1, expected_message);
    }
}

#[test]
fn null_is_a_text_without_spans() {
    let directory = TestDirectory::new();
    let null_record = "{\"text\":\"Bo\",\"label\":null}\n";
    directory.write_file("a.jsonl", [null_record, SPAN_RECORD, null_record].concat());
    assert_eq!(train_and_count(&directory, "a.jsonl"), [3, 5, 2]);
    let run = directory.run_with_stdin("train -o m", format!("{{\"text\":\"Bo\"}}\n{SPAN_RECORD}"));
    run.assert_failure(1, "write [] for a text without spans");
}

#[test]
fn vertical_bar_delimits_a_table() {
    let directory = TestDirectory::new();
    directory.write_file("a.csv", "|sentence_id|a|b\n0|0|Ana|A\n1|1|flew|B\n");
    assert_eq!(train_and_count(&directory, "a.csv"), [2, 2, 2]);
    directory.write_file("a.csv", "dog Nom|Sing\nruns V\n");
    assert_eq!(train_and_count(&directory, "a.csv"), [1, 2, 2]);
}
