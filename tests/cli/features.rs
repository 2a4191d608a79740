//! End-to-end tests of lexicons, real values, the built-in template and the default scheme.

use chaincrf::random::Random;
use serde_json::{Value, json};

use crate::test_directory::TestDirectory;

fn inspect_model(directory: &TestDirectory) -> Value {
    directory.run_command("inspect m --json").parse_json_lines().remove(0)
}

/// Writes `train` and `test`, which share no name, and `places.txt`, which lists the places of both.
fn generate_place_files(directory: &TestDirectory) {
    let (mut random, mut places) = (Random::new(1, 0), String::new());
    for file_name in ["train", "test"] {
        let mut text = String::new();
        for _ in 0..60 {
            let [first, second] = [0; 2].map(|_| {
                String::from_iter((0..7).map(|_| char::from(b'a' + random.next_below(26) as u8)))
            });
            let is_place = random.next_below(2) == 0;
            let [begin, inside] = if is_place { ["B-LOC", "I-LOC"] } else { ["O", "O"] };
            text += &format!("see O\n{first} {begin}\n{second} {inside}\n\n");
            // A reversed entry shares its words with the tokens, but must not match them.
            places += &if is_place {
                format!("{first} {second}\n")
            } else {
                format!("{second} {first}\n")
            };
        }
        directory.write_file(file_name, text);
    }
    directory.write_file("places.txt", places);
}

#[test]
fn lexicon_is_stored_and_generalises_to_unseen_phrases() {
    let directory = TestDirectory::new();
    generate_place_files(&directory);
    directory.run_command("train train -o plain").assert_success();
    assert!(directory.compute_accuracy("-m plain test") < 0.85);
    directory.run_command("train train --lexicon places.txt -o m").assert_success();
    directory.run_command("compile train --lexicon places.txt -o corpus").assert_success();
    directory
        .run_command("tune train --lexicon places.txt --l2 1 --folds 2 -o tuned")
        .assert_success();
    let items = directory.run_command("expand train --lexicon places.txt").assert_success();
    assert!(items.contains("\tUlex.places\\:B\t"), "{items}");
    directory
        .run_command("train train --lexicon places.txt -o places.txt")
        .assert_failure(1, "places.txt");
    std::fs::remove_file(directory.get_path("places.txt")).unwrap();
    directory.run_command("train corpus -o from-corpus").assert_success();
    assert_eq!(directory.read_file("m"), directory.read_file("from-corpus"));
    directory.run_command("train train --init m -o continued").assert_success();
    for model in ["m", "tuned", "continued"] {
        assert_eq!(directory.compute_accuracy(&format!("-m {model} test")), 1.0, "{model}");
    }
    assert_eq!(inspect_model(&directory)["lexicons"], json!({"places": 120}));
    directory.write_file("places.txt", "elsewhere\n");
    directory.run_command("train train --init m --lexicon places.txt -o m").assert_success();
    assert_eq!(inspect_model(&directory)["lexicons"], json!({"places": 1}));
}

#[test]
fn real_values_train_and_tag_as_the_equivalent_items_do() {
    let (directory, mut random) = (TestDirectory::new(), Random::new(2, 0));
    for name in ["train", "test"] {
        let (mut columns, mut items) = (String::new(), String::new());
        for index in 1..=300 {
            let [x, y] = [0; 2].map(|_| random.next_f64() - 0.5);
            let (label, end) =
                (if x > y { "UP" } else { "DOWN" }, if index % 5 == 0 { "\n" } else { "" });
            columns += &format!("w {x:.4} {y:.4} {label}\n{end}");
            items += &format!("{label}\tU1:{x:.4}\tU2:{y:.4}\n{end}");
        }
        directory.write_file(name, columns);
        directory.write_file(&format!("{name}.items"), items);
    }
    directory.write_file("template", "U%value[0,1-2]\nB\n");
    directory.run_command("compile train -t template -o corpus").assert_success();
    for (data, model) in [("corpus", "m"), ("train.items", "items"), ("train", "builtin")] {
        directory.run_command(&format!("train {data} -o {model}")).assert_success();
    }
    let tag =
        |arguments| directory.run_command(&format!("tag --json {arguments}")).parse_json_lines();
    for (actual, expected) in tag("-m m test").iter().zip(tag("-m items test.items")) {
        assert_eq!(actual["labels"], expected["labels"]);
        assert!(
            (actual["score"].as_f64().unwrap() - expected["score"].as_f64().unwrap()).abs() < 1e-3
        );
    }
    assert!(directory.compute_accuracy("-m m test") > 0.95);
    assert!(directory.compute_accuracy("-m builtin test") > 0.9);
    directory
        .run_with_stdin("tag -m m", "w 1 2\nw 1 x\n")
        .assert_failure(1, ":2: the template reads column 2");
    for format in ["wapiti", "crfpp"] {
        directory
            .run_command(&format!("convert m -o out --to {format}"))
            .assert_failure(1, "real values");
    }
}

#[test]
fn export_of_lexicon_macro_is_refused() {
    let directory = TestDirectory::new();
    generate_place_files(&directory);
    directory.write_file("template", "U:%lexicon[0,0,\"places\"]\nB\n");
    directory.run_command("train train -t template --lexicon places.txt -o m").assert_success();
    for format in ["wapiti", "crfpp"] {
        directory
            .run_command(&format!("convert m -o out --to {format}"))
            .assert_failure(1, "lexicons");
    }
}

#[test]
fn default_scheme_is_the_one_that_the_labels_follow() {
    let noisy = "B-X I-X O/".repeat(100) + "O I-X";
    let noisy_with_orphan = "B-X I-X O/".repeat(100) + "O I-Y";
    let cases = [
        ("O B-X I-X/B-Y", "", Some("bio")),
        (&noisy, "", Some("bio")),
        ("O B-X ? I-X/B-X I-X", "--partial-labels", Some("bio")),
        ("B-X L-X U-X O", "", Some("bioes")),
        ("B M E S", "", Some("bmes")),
        ("I-<date> <date> I-<title>", "", Some("grobid")),
        // IOB1, with and without adjacent spans.
        ("O I-X I-X B-X I-X/I-X", "", None),
        ("O I-X I-X", "", None),
        // No well-formed path has `I-Y`.
        (&noisy_with_orphan, "", None),
        // No well-formed path has one token.
        ("B E B M E", "", None),
        ("B S S B", "", None),
        ("DT NN", "", None),
        ("O B-X I-X", "--scheme none", None),
        ("O B-X I-X", "--kind memm", None),
        ("O B-X I-X", "--boundaries off", None),
    ];
    let directory = TestDirectory::new();
    for (labels, flags, expected) in cases {
        let text = format!("w {}\n", labels.replace(' ', "\nw ").replace('/', "\n\nw "));
        directory.write_file("data", text);
        directory
            .run_command(&format!("train data -o m --max-iterations 1 {flags}"))
            .assert_success();
        assert_eq!(inspect_model(&directory)["scheme"], json!(expected), "{labels} {flags}");
    }
}

#[test]
fn checkpoint_keeps_earlier_builtin_template_and_its_scheme() {
    let directory = TestDirectory::new();
    let template = include_str!("../../src/corpus/template/builtin/words_version_1.txt");
    directory.write_file("template", template);
    directory.write_file("data", "New B-LOC\nYork I-LOC\nis O\n");
    let command = "train data -o m -a lbfgs --checkpoint c";
    directory
        .run_command(&format!("{command} -t template --scheme none --max-iterations 1"))
        .assert_success();
    directory.run_command(&format!("{command} --resume")).assert_success();
    let summary = inspect_model(&directory);
    assert_eq!(summary["template"], json!(Vec::from_iter(template.lines())));
    assert_eq!(summary["scheme"], Value::Null);
}

#[test]
fn standard_syntax_in_wapiti_regex_names_the_other_macro() {
    let directory = TestDirectory::new();
    directory.write_file("data", "NATO B-ORG\nmet O\n1999 B-DATE\n");
    directory.write_file("template", "U0:%x[0,0]\nU1:%t[0,0,\"^[A-Z]+$\"]\nB\n");
    let output = directory.run_command("train data -t template -o m");
    assert!(output.stderr.contains("template:2:"), "{output:?}");
    output.assert_failure(1, "replace %t with %test");
}
