//! Tests of the `%value` macro.

use chaincrf::corpus::{Dictionary, Rows};

use crate::{assert_line_error, decode_lossy, make_template_options, read_corpus};

/// Formats each token's attributes as `name=value`.
fn format_rows(rows: &Rows, names: &Dictionary) -> Vec<String> {
    let format_entry = |(id, value)| format!("{}={value}", decode_lossy(names.get(id as u32)));
    let format_row = |token| Vec::from_iter(rows.iter_row(token).map(format_entry)).join(" ");
    (0..rows.starts.len() - 1).map(format_row).collect()
}

#[test]
fn columns_become_values_of_node_and_edge_attributes() {
    let options = make_template_options(
        "U:%value[0,1-2]\nUw:%x[0,0]\nUp%value[-1,2]/%x[0,0]\nB:%value[0,1]\nB",
    );
    let corpus = read_corpus("a", "a 0.5 -2 A\nb 1e1 +.25 B\n\nc 3 0 A\n", &options).unwrap();
    assert_eq!(
        format_rows(&corpus.sequences.nodes, &corpus.vocabulary.nodes),
        [
            "U:1=0.5 U:2=-2 Uw:a=1 Up2/a=0",
            "U:1=10 U:2=0.25 Uw:b=1 Up2/b=-2",
            "U:1=3 U:2=0 Uw:c=1 Up2/c=0"
        ]
    );
    let edges = corpus.sequences.edges.unwrap();
    assert_eq!(format_rows(&edges, &corpus.vocabulary.edges), ["", "B:1=10", ""]);
    assert_eq!(corpus.vocabulary.template.unwrap().get_transition_line().unwrap(), b"B");
}

#[test]
fn invalid_value_is_rejected_with_line_and_column() {
    let cases = [
        ("0,5", "column 1 with %value, but `0,5` is not a number"),
        ("1.5x", "not a number"),
        ("NaN", "not finite"),
        ("-inf", "not finite"),
        ("1e17", "outside the supported range"),
    ];
    for (field, expected_message) in cases {
        let content = format!("a 1 A\n\nb {field} B\n");
        let result = read_corpus("a", content, &make_template_options("U%value[0,1]"));
        assert_line_error(result, 3, expected_message);
    }
    let result = read_corpus("a", "a 1 2\n", &make_template_options("U%value[0,1-2]"));
    assert_line_error(result, 1, "column 2 is the label");
}

#[test]
fn builtin_template_reads_continuous_columns_as_values() {
    // The rows are so long that the sample spans several blocks.
    let padding = "x".repeat(5000);
    let format_row = |index: i32| {
        let terminator = if index % 4 == 3 { "\n" } else { "" };
        format!("w{index} {}.25 {}.5 {index} {padding} A\n{terminator}", index - 9, index % 3)
    };
    let content = String::from_iter((0..70).map(format_row));
    let corpus = read_corpus("a", content, &Default::default()).unwrap();
    let row = &format_rows(&corpus.sequences.nodes, &corpus.vocabulary.nodes)[1];
    for expected in ["Uv-1:1=-9.25 ", "Uv0:1=-8.25 ", "Uc2.1:1.5=1 ", "Uc3.1:1=1 ", "Uw0:w1=1 "] {
        assert!(row.contains(expected) && !row.contains("Uc1."), "{expected} in {row}");
    }
}
