//! The HTML reports of `train --report` and `bench --report`.

use std::fmt::Write;

use regex::Regex;

use crate::test_directory::TestDirectory;

const DATA: &str = "in O\nNew B-LOC\nYork I-LOC\n\nYork B-LOC\nin O\n\n";
const FAST_BENCH_FLAGS: &str = "--backend cpu --threads 1 --seconds 0.01";

/// Names that contain markup, an HTML entity, quotes and a terminal escape sequence.
const NAMES_TO_ESCAPE: [&[u8]; 3] = [b"<x>&amp;", b"\"'><x", b"\x1b[1m<x"];

pub fn read_and_validate_page(directory: &TestDirectory) -> String {
    let page = std::fs::read_to_string(directory.get_path("page.html")).unwrap();
    for forbidden in ["<x", "<script", "<link", "src=", "href=", "url(", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
    assert!(
        !page.contains(|character: char| character.is_control() && character != '\n')
            && page.ends_with("</html>")
    );
    page
}

/// Returns the cell texts of the first table after `heading`.
pub fn parse_table(page: &str, heading: &str) -> Vec<Vec<String>> {
    let (_, rest) = page.split_once(heading).unwrap_or_else(|| panic!("{heading}"));
    let [row, cell, tag] = ["<tr>.*?</tr>", "<t[dh][ >].*?</t[dh]>", "<[^>]*>"]
        .map(|pattern| Regex::new(pattern).unwrap());
    let parse_cells = |row: regex::Match<'_>| {
        cell.find_iter(row.as_str()).map(|cell| tag.replace_all(cell.as_str(), "").into()).collect()
    };
    row.find_iter(rest.split_once("</table>").unwrap().0).map(parse_cells).collect()
}

#[test]
fn report_scores_development_data() {
    let directory = TestDirectory::new();
    directory.write_file("data", DATA.repeat(5));
    // The model predicts O, B-LOC and I-LOC; the label NEW is absent from the training data.
    let dev = "in O\nNew NEW\nYork I-LOC\n\nin B-LOC\nNew B-LOC\nYork I-LOC\n";
    directory.run_with_stdin("train data -o m --dev - --report page.html", dev).assert_success();
    let page = read_and_validate_page(&directory);
    let expected_confusion = [
        ["", "O", "B-LOC", "I-LOC", "NEW"],
        ["O", "1", "", "", ""],
        ["B-LOC", "1", "1", "", ""],
        ["I-LOC", "", "", "2", ""],
        ["NEW", "", "1", "", ""],
    ];
    assert_eq!(parse_table(&page, "Confusion on the development data"), expected_confusion);
    let labels = parse_table(&page, "Scores on the development data");
    assert!(labels.iter().any(|row| row == &["B-LOC", "50.00", "50.00", "50.00", "2", "O 1"]));
    assert!(page.contains("Development scores") && !page.contains("overestimate accuracy"));
}

#[test]
fn report_scores_training_data_when_dev_is_absent() {
    let (directory, data) =
        (TestDirectory::new(), include_str!("../../datasets/references/test.txt"));
    directory.write_file("data", data);
    directory.write_file("template", "U:%x[0,0]\nB\nB:%t[0,0,\"^\\u\"]\n");
    // The L1 penalty removes attributes from the model, and causes training errors.
    directory
        .run_command("train data -t template --l1 1 --scheme bio -o m --report page.html")
        .assert_success();
    let (page, scores) = (
        read_and_validate_page(&directory),
        directory.run_command("eval -m m data --json").parse_json_lines().remove(0),
    );
    assert!(page.contains("overestimate accuracy") && scores["token_accuracy"] != 1.0);
    let rows = parse_table(&page, "Scores on the training data");
    assert_eq!(rows.len(), 1 + scores["labels"].as_object().unwrap().len());
    for row in &rows[1..] {
        let f1 = scores["labels"][&row[0]]["f1"].as_f64().unwrap();
        assert_eq!(row[3], format!("{:.2}", 100.0 * f1));
    }

    let model = directory.run_command("inspect m --json").parse_json_lines().remove(0);
    let (largest_transition, matrix) =
        (&model["transitions"][0], parse_table(&page, "<h2>Transitions"));
    let find_label_index =
        |key: &str| matrix[0].iter().position(|label| largest_transition[key] == **label).unwrap();
    let weight = largest_transition["weight"].as_f64().unwrap();
    assert_eq!(matrix[find_label_index("from")][find_label_index("to")], format!("{weight:.1}"));
    let strongest_attribute =
        parse_table(&page, "Strongest features")[1][0].replace("&quot;", "\"");
    assert_eq!(model["weights"][0]["attribute"], strongest_attribute);
}

#[test]
fn large_label_set_renders_truncated_table_and_heatmap() {
    let (directory, mut data) = (TestDirectory::new(), String::new());
    (0..600).for_each(|index| write!(data, "a O\nw{index} L{index}\n\n").unwrap());
    directory
        .run_with_stdin("train -o m --max-iterations 1 -a perceptron --report page.html", data)
        .assert_success();
    let page = read_and_validate_page(&directory);
    assert_eq!(parse_table(&page, "<h2>Transitions").len(), 1 + 32);
    assert_eq!(parse_table(&page, "<h2>Scores").len(), 1 + 601);
    assert!(page.contains("The 512 most frequent labels") && page.len() < 4 << 20);
}

#[test]
fn report_renders_for_degenerate_models() {
    let directory = TestDirectory::new();
    for (flags, data) in [
        ("", "word X\n"),
        ("--kind maxent", DATA),
        ("--kind memm", DATA),
        ("--l1 1000", DATA),
        ("--partial-labels", "a X\nb ?\nc X|Y\n\na Y\n"),
    ] {
        directory
            .run_with_stdin(&format!("train -o m --report page.html {flags}"), data)
            .assert_success();
        assert!(
            parse_table(&read_and_validate_page(&directory), "<h2>Confusion").len() > 1,
            "{flags}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn labels_and_file_names_are_html_escaped() {
    use std::os::unix::ffi::OsStrExt;
    let (directory, name) =
        (TestDirectory::new(), [&NAMES_TO_ESCAPE.concat()[..], b"\xff"].concat());
    let name = std::ffi::OsStr::from_bytes(&name);
    let data = NAMES_TO_ESCAPE.map(|word| [word, b" ", word, b"\n"].concat()).concat();
    std::fs::write(directory.get_path("").join(name), data).unwrap();
    let render_report = |command: &str| {
        let output = directory.build_command(command).arg(name).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        read_and_validate_page(&directory)
    };
    let training_page = render_report("train -o m --report page.html");
    let mut labels = parse_table(&training_page, "<h2>Confusion").remove(0);
    labels.sort();
    assert_eq!(labels, ["", "&lt;x&gt;&amp;amp;", "&quot;'&gt;&lt;x", r"\u{1b}[1m&lt;x"]);
    let benchmark_page = render_report(&format!(
        "bench {FAST_BENCH_FLAGS} --skip labels,sizes,kernels --report page.html"
    ));
    assert!(
        [training_page, benchmark_page]
            .iter()
            .all(|page| page.contains("<dd><bdi>&lt;x&gt;&amp;amp;"))
    );
}

#[test]
fn benchmark_report_contains_all_plots() {
    let directory = TestDirectory::new();
    let reports = directory
        .run_with_stdin(&format!("bench - {FAST_BENCH_FLAGS} --json --report page.html"), DATA)
        .parse_json_lines();
    let page = read_and_validate_page(&directory);
    assert_eq!(page.matches("<svg").count(), 5);
    assert_eq!(reports[0]["backends"][0]["name"], parse_table(&page, "<h2>Backends")[1][0]);
}

#[test]
fn report_path_is_validated_before_reading_input() {
    let directory = TestDirectory::new();
    // Reading this empty file would fail with a different message.
    directory.write_file("data", "");
    directory.write_file("other", DATA);
    for (command, expected_status, expected_message) in [
        ("train data -o m --report data", 1, "also an input"),
        ("train data -o m --dev other --report ./other", 1, "also an input"),
        ("train data -o m --init other --report other", 1, "also an input"),
        ("train data -o m --report ./m", 2, "used for --output"),
        ("train data -o m --log-json x --report x", 2, "used for --log-json"),
        ("train data -o m --checkpoint x --report x", 2, "used for --report"),
        ("train data -o m --report no/page.html", 1, "no/page.html"),
        ("bench data -t other --report other", 1, "also an input"),
        ("bench data --report -", 2, "standard output"),
        ("bench data --report .", 1, "directory"),
    ] {
        directory.run_command(command).assert_failure(expected_status, expected_message);
    }
    // A failed run leaves an existing report unchanged.
    let page = "<!DOCTYPE html><title>chaincrf training report</title>";
    directory.write_file("page", page);
    directory.run_command("train data -o m --report page").assert_failure(1, "data");
    assert_eq!(directory.read_file("page"), page.as_bytes());
}
