//! Files whose columns are not the default ones: tables, selected columns, comments and CoNLL-U.

use serde_json::Value;

use crate::test_directory::TestDirectory;

/// Trains the model `m` with `arguments`, and returns its sequence, token and label counts.
#[track_caller]
pub fn train_and_count(directory: &TestDirectory, arguments: &str) -> [u64; 3] {
    let log =
        directory.run_command(&format!("train {arguments} -o m --log-json -")).parse_json_lines();
    let start = log.iter().find(|event| event["event"] == "start").unwrap();
    ["sequences", "tokens", "labels"].map(|key| start[key].as_u64().unwrap())
}

/// Asserts that training on `name` is refused with `expected_message`, and returns the flags that
/// the refusal suggests.
#[track_caller]
pub fn extract_suggested_flags(
    directory: &TestDirectory,
    name: &str,
    expected_message: &str,
) -> String {
    let output = directory.run_command(&format!("train {name} -o refused"));
    let help = output.stderr.split_once("help: pass ").unwrap_or_default().1;
    let flags = help.split(';').next().unwrap().to_owned();
    output.assert_failure(1, expected_message);
    assert!(!directory.get_path("refused").exists());
    flags
}

#[track_caller]
pub fn tag_text(directory: &TestDirectory, flags: &str, text: &str) -> String {
    directory.run_with_stdin(&format!("tag -m m {flags}"), text).assert_success()
}

#[test]
fn refusal_of_each_case_names_flags_that_read_it() {
    for (case, name, expected_message, expected_flags, expected_counts) in [
        ("label-first", "train.txt", "label seems to come first", "--label-column 0", [2, 11, 5]),
        (
            "label-not-last",
            "train.txt",
            "column 1 holds span labels",
            "--label-column 1 --input-columns 0",
            [2, 8, 5],
        ),
        ("comment-lines", "as-wide.txt", "comments", "--comments", [2, 4, 3]),
        ("comment-lines", "narrower.txt", "comments", "--comments", [1, 3, 2]),
        ("sentence-a-line", "train.txt", "word/TAG", "--format text", [2, 5, 3]),
        ("sheet-with-header", "train.tsv", "header", "--format table", [2, 4, 3]),
    ] {
        let directory = TestDirectory::with_case(case);
        let flags = extract_suggested_flags(&directory, name, expected_message);
        assert_eq!(flags, expected_flags);
        assert_eq!(train_and_count(&directory, &format!("{name} {flags}")), expected_counts);
        // The model remembers the flags, and so does a warm start from it.
        assert_eq!(directory.compute_accuracy(&format!("-m m {name}")), 1.0, "{case}");
        assert_eq!(directory.compute_accuracy(&format!("-m m {name} {flags}")), 1.0, "{case}");
        assert_eq!(train_and_count(&directory, &format!("{name} --init m")), expected_counts);
        directory.run_command(&format!("compile {name} {flags} -o corpus")).assert_success();
        assert_eq!(train_and_count(&directory, &format!("corpus {flags}")), expected_counts);
        let items = directory.run_command(&format!("expand {name} {flags}")).assert_success();
        assert_eq!(items.lines().count() as u64, expected_counts[0] + expected_counts[1]);
    }
}

#[test]
fn one_refusal_names_all_the_flags() {
    let directory = TestDirectory::new();
    let words =
        Vec::from_iter((0..40).map(|index| format!("{}\tw{index}x\n", ["N", "V"][index % 2])));
    for (text, expected_flags, expected_counts) in [
        (
            "#\tnews\n1\tOslo\tB-ORG\tB-LOC\n2\tBank\tI-ORG\tO\n",
            "--comments --label-column 2 --input-columns 1",
            [1, 2, 2],
        ),
        (
            "doc\tword\ttag\nd1\tAna\tA\nd1\tsings\tB\nd2\tBo\tA\nd2\truns\tB\n",
            "--format table --sequence-column 0",
            [2, 4, 2],
        ),
        ("7 Ana A\n7 sings B\n9 Bo A\n9 runs B\n", "--sequence-column 0", [2, 4, 2]),
        ("word tag\nAna A\nsings B\n\nBo A\n", "--format table", [2, 3, 2]),
        ("word,tag\nAna,A\n,\nsings,B\n", "--format table", [2, 2, 2]),
        ("# c\n1\ta\t_\tX\t_\t_\t0\troot\t_\t_\n", "--format conllu", [1, 1, 1]),
        (&words.concat(), "--label-column 0", [1, 40, 2]),
    ] {
        directory.write_file("data", text);
        assert_eq!(extract_suggested_flags(&directory, "data", "data:"), expected_flags);
        assert_eq!(train_and_count(&directory, &format!("data {expected_flags}")), expected_counts);
    }
}

#[test]
fn usual_layouts_are_not_refused() {
    let directory = TestDirectory::with_case("hash-token");
    assert_eq!(train_and_count(&directory, "train.txt"), [3, 10, 4]);
    directory.write_file("chunks", "EU NNP B-NP B-ORG\nrejects VBZ B-VP O\n");
    assert_eq!(train_and_count(&directory, "chunks"), [1, 2, 2]);
    directory.write_file("tweets", "# id 1\n#oslo B-LOC\n# O\n\n# id 2\n# O\nsings O\n");
    assert_eq!(train_and_count(&directory, "tweets --comments"), [2, 4, 2]);
    assert_eq!(tag_text(&directory, "", "# id 3\n#oslo\n"), "# id 3\n#oslo\tB-LOC\n\n");
}

#[test]
fn token_index_is_skipped_and_remembered() {
    let directory = TestDirectory::with_case("index-first");
    assert_eq!(train_and_count(&directory, "train.txt test.txt"), [7, 23, 2]);
    train_and_count(&directory, "train.txt");
    assert!(
        directory
            .run_command("tag -m m test.txt")
            .assert_success()
            .contains("Jonson\tB-PER\tB-PER")
    );
    for text in ["1\twe\n2\tJonson\n", "we\nJonson\n", "we\tO\nJonson\tB-PER\n"] {
        assert_eq!(tag_text(&directory, "--labels-only", text), "O\nB-PER\n\n");
    }
}

#[test]
fn labels_in_another_column_than_in_training_are_refused() {
    let directory = TestDirectory::with_model("LOC", None);
    directory.write_file("data", "O in\nB-LOC New\nI-LOC York\n");
    for command in ["tag", "eval"] {
        directory
            .run_command(&format!("{command} -m m data"))
            .assert_failure(1, "pass --label-column 0");
    }
    assert_eq!(directory.compute_accuracy("-m m data --label-column 0"), 1.0);
}

#[test]
fn table_is_tagged_into_a_table() {
    let directory = TestDirectory::with_case("sheet-with-header");
    let flags = "--sequence-column 0 --label-column tag --input-columns Word";
    for arguments in ["train.csv".into(), format!("train.csv {flags}")] {
        assert_eq!(train_and_count(&directory, &arguments), [2, 5, 3]);
    }
    let output = directory.run_command("tag -m m train.csv").assert_success();
    let expected =
        "Sentence #,Word,POS,Tag,predicted\nSentence: 1,Ana,NNP,B-PER,B-PER\n,\",\",\",\",O,O\n";
    assert!(output.starts_with(expected), "{output}");
    for flags in ["", "--marginals --scores"] {
        directory.write_file(
            "tagged",
            directory.run_command(&format!("tag -m m train.csv {flags}")).assert_success(),
        );
        assert_eq!(directory.compute_accuracy("-m m tagged"), 1.0);
    }
    assert_eq!(tag_text(&directory, "", "id;word\n1;Ana\n"), "id;word;predicted\n1;Ana;B-PER\n\n");
    assert_eq!(tag_text(&directory, "", "Ana\n"), "Ana\tB-PER\n\n");
    directory.run_command("compile train.csv -o corpus").assert_success();
    directory
        .run_command("train corpus -o m --label-column POS")
        .assert_failure(2, "other columns");
}

#[test]
fn header_names_select_the_default_columns() {
    let directory = TestDirectory::new();
    let expand = |text: &str| {
        directory.write_file("data.csv", text);
        directory.run_command("expand data.csv").assert_success()
    };
    let expected = expand("word,pos,tag\nAna,N,A\nsings,V,B\n");
    for text in [
        "tag,pos,word\nA,N,Ana\nB,V,sings\n",
        "Word\tPOS\tTag\tNote\nAna\tN\tA\tchecked\nsings\tV\tB\t\n",
        ",source,tokens,pos,ner_tags,\n0,x,Ana,N,A,\n1,y,sings,V,B,\n",
        "n;a;b;c\n1.0; Ana ;N;A\n2.0;\"sings\";V;B\n",
    ] {
        assert_eq!(expand(text), expected, "{text}");
    }
}

#[test]
fn malformed_table_is_an_error_with_the_line() {
    let directory = TestDirectory::new();
    for (text, expected_message) in [
        ("word,tag\na,A\nb,B,C\n", ":3: found 3 cells, but the header has 2"),
        ("word,tag\n\"a\nb\",A\nc,\n", ":4: the label is empty"),
        ("word,tag\na,A\n\"b,B\nc,C\n", ":3: the double quotes"),
        ("Ana,B-PER\nsings,O\n", ":1: a table needs a header"),
        ("Export,\nword,tag\na,A\n", ":1: a later row looks like the table's header"),
        ("tokens,tags\nAna sings,A B\n", ":1: each row seems to hold a whole sequence"),
    ] {
        directory.write_file("data.csv", text);
        directory.run_command("train data.csv -o m").assert_failure(1, expected_message);
    }
    directory
        .run_command("train data.csv -o m --label-column ner")
        .assert_failure(1, "one of tokens, tags");
}

const CONLLU: &str = "# text = Ana sings\n\
    1\tAna\t_\tPROPN\t_\t_\t2\tnsubj\t_\tNER=B-PER|SpaceAfter=No\n\
    2\tsings\t_\tVERB\t_\t_\t0\troot\t_\t_\n\n";

#[test]
fn tagged_conllu_has_the_label_in_its_field() {
    let directory = TestDirectory::new();
    directory.write_file("a.conllu", CONLLU);
    train_and_count(&directory, "a.conllu");
    assert_eq!(
        tag_text(&directory, "", &CONLLU.replace("PROPN", "_").replace("VERB", "X")),
        CONLLU
    );
    directory
        .write_file("b.conllu", tag_text(&directory, "--marginals --scores --nbest 1", CONLLU));
    assert_eq!(directory.compute_accuracy("-m m b.conllu"), 1.0);
    let expected = CONLLU.replace("root\t_\t_", "root\t_\tNER=O");
    for flags in ["--label-column misc:NER", "--label-column NER --input-columns form,3"] {
        assert_eq!(train_and_count(&directory, &format!("a.conllu {flags}")), [1, 2, 2]);
        assert_eq!(tag_text(&directory, "", &CONLLU.replace("B-PER", "X")), expected);
        assert_eq!(directory.compute_accuracy("-m m a.conllu"), 1.0);
    }
    directory
        .run_command("train a.conllu -o m --label-column upso")
        .assert_failure(2, "`upso` is not one of");
    // The labels of another format's model must not replace UPOS.
    let output = tag_text(&TestDirectory::with_model("LOC", None), "--format conllu", CONLLU);
    assert!(output.contains("VERB\t_\t_\t0\troot\t_\tLabel="), "{output}");
}

#[test]
fn composed_and_decomposed_text_score_alike() {
    let directory = TestDirectory::new();
    let composed = "Zoë B-Prénom\nsings O\n\nÅse B-Prénom\n";
    let decomposed = "Zoe\u{308} B-Pre\u{301}nom\nsings O\n\nA\u{30a}se B-Pre\u{301}nom\n";
    directory.write_file("composed", composed);
    directory.write_file("decomposed", decomposed);
    let score = |text| -> Vec<Value> {
        directory.run_with_stdin("tag -m m --json", text).parse_json_lines()
    };
    for names in ["composed", "decomposed", "composed decomposed"] {
        assert_eq!(train_and_count(&directory, names)[2], 2);
        assert_eq!(score(composed), score(decomposed));
        assert!(tag_text(&directory, "", decomposed).starts_with("Zoe\u{308} B-Pre\u{301}nom\tB-"));
        for name in ["composed", "decomposed"] {
            assert_eq!(directory.compute_accuracy(&format!("-m m {name}")), 1.0);
        }
    }
    directory.write_file("template", "U:%x[0,0]\nB\n");
    train_and_count(&directory, "composed -t template --dialect crfpp");
    assert_ne!(score(composed), score(decomposed));
}
