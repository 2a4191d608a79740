//! Tests that ambiguous input and input that exceeds a limit are rejected.

use std::io::{self, Read};

use chaincrf::corpus::{Corpus, Dialect, Format, Gold, ReadOptions, Reader, Template};
use chaincrf::limits::{MAX_LABELS, MAX_LINE_BYTES, MAX_SEQUENCE_TOKENS};

use crate::{
    assert_line_error, get_error_message, make_template_options, parse_input, read_corpus,
};

#[test]
fn line_error_shows_location_message_source_line_and_help() {
    let actual = get_error_message(read_corpus(
        "train.txt",
        "a N B\n\n\x1b[31mb N\n",
        &ReadOptions::default(),
    ));
    let expected =
        "train.txt:3: found 2 columns, but earlier lines have 3\n  3 | \\u{1b}[31mb N\n  help: ";
    assert!(actual.contains(expected), "{actual}");
}

#[test]
fn ambiguous_training_data_is_rejected() {
    let cases: [(&str, &[u8], u64, &str); 15] = [
        ("a.txt", b"a A\ncaf\xe9 B\n", 2, "encoding"),
        ("a.txt", b"a\0 \0A\0\n\0", 1, "utf-16le"),
        ("a.txt", b"a A\rb B\r", 1, "carriage return"),
        ("a.txt", b"\nword,tag\ndog,N\n", 2, "format=table"),
        ("a.txt", b"a, N\nb, N\nc, V\nd, N\ne, V\n", 1, "commas"),
        ("a.txt", b"dog;N\n", 1, "semicolons"),
        ("a.txt", b"dog\nbarks\n", 1, "needs a token and a label"),
        ("a.txt", b"N\tw=dog\tlen:3\nV\tw=barks\tlen:5\n", 1, "format=items"),
        ("a.txt", b"N\tbias\tw=dog\nN\tbias\tw=cat\n", 1, "format=items"),
        ("a.txt", b"a\tA\nb B\n", 2, "separator=blank"),
        ("a.txt", b"New York\tLOC\nis\tO\n", 2, "separator=tab"),
        ("a.items", b"dog N\n", 1, "format=columns"),
        ("a.items", b"N\tx:1e39\n", 1, "not finite"),
        ("a.items", b"@weight:-1\nN\tx\n", 1, "weight"),
        ("a.conllu", b"# c\n1\tdog\tN\n", 2, "CoNLL-U has 10"),
    ];
    for (name, content, line, expected_message) in cases {
        assert_line_error(
            read_corpus(name, content, &ReadOptions::default()),
            line,
            expected_message,
        );
    }
    let shift_jis_options =
        ReadOptions { encoding: Some("shift_jis".into()), ..ReadOptions::default() };
    assert_line_error(
        read_corpus("a.txt", b"a A\n\x81 B\n", &shift_jis_options),
        2,
        "not valid Shift_JIS",
    );
    assert_line_error(
        read_corpus("a.txt", "a A\n", &make_template_options("\nU:%x[0,5]")),
        2,
        "column 5 does not exist",
    );
    assert_line_error(
        read_corpus("a.conllu", "", &make_template_options("U:%x[0,2]")),
        1,
        "column 2 is the label",
    );
}

#[test]
fn ambiguous_tagging_input_is_rejected() {
    let (options, labelled_options) =
        (ReadOptions::default(), ReadOptions { gold: Gold::Required, ..Default::default() });
    let two_column_vocabulary =
        read_corpus("a.txt", "dog N B\nbarks V O\n", &options).unwrap().vocabulary;
    assert_line_error(
        parse_input("dog\n", &two_column_vocabulary, &options),
        1,
        "found 1 column, but the model takes 2",
    );
    assert_line_error(
        parse_input("dog N B B\n", &two_column_vocabulary, &options),
        1,
        "found 4 columns",
    );
    assert_line_error(
        parse_input("dog N B\nbarks O\n", &two_column_vocabulary, &options),
        2,
        "earlier lines have 3",
    );
    assert_line_error(
        parse_input("dog B\nbarks O\n", &two_column_vocabulary, &options),
        1,
        "contains labels",
    );
    assert_line_error(
        parse_input("dog N\n", &two_column_vocabulary, &labelled_options),
        1,
        "and then a label",
    );
    let one_column_vocabulary = read_corpus("a.txt", "dog N\n", &options).unwrap().vocabulary;
    assert_line_error(
        parse_input("word,tag\ndog,N\ncat,N\n", &one_column_vocabulary, &options),
        1,
        "format=table",
    );
    let explicit_options = ReadOptions { format: Some(Format::Columns), ..ReadOptions::default() };
    assert_eq!(
        parse_input("dog,N\n", &one_column_vocabulary, &explicit_options)
            .unwrap()
            .get_token_count(),
        1
    );
    let item_vocabulary = read_corpus("a.items", "N\tw=dog\tshort\n", &options).unwrap().vocabulary;
    assert_line_error(
        parse_input("w=dog\tshort\n", &item_vocabulary, &options),
        1,
        "an attribute, not a label",
    );
}

#[test]
fn invalid_option_errors_start_with_parameter() {
    let invalid_encoding =
        ReadOptions { encoding: Some("klingon".into()), ..ReadOptions::default() };
    let invalid_label_column =
        ReadOptions { label_column: Some("form".into()), ..ReadOptions::default() };
    assert!(
        get_error_message(read_corpus("a.txt", "a A", &invalid_encoding)).starts_with("encoding")
    );
    assert!(
        get_error_message(read_corpus("a.items", "A\ta", &invalid_label_column))
            .starts_with("label_column")
    );
    assert!(
        get_error_message(read_corpus("a.conllu", "", &invalid_label_column))
            .starts_with("label_column")
    );
    assert!(
        get_error_message(read_corpus("a.items", "A\ta", &make_template_options("B")))
            .starts_with("template")
    );
}

#[test]
fn multiple_files_concatenate_only_if_column_counts_match() {
    let directory = tempfile::tempdir().unwrap();
    let [first_path, second_path, wide_path] = [("a", "a A"), ("b", "b\tB\n"), ("wide", "c d C\n")]
        .map(|(name, content)| {
            let path = directory.path().join(name);
            std::fs::write(&path, content).unwrap();
            path
        });
    let options = ReadOptions::default();
    assert_eq!(
        Corpus::read([&first_path, &second_path], &options).unwrap(),
        read_corpus("a", "a A\n\nb B", &options).unwrap()
    );
    assert!(
        get_error_message(Corpus::read([&first_path, &wide_path], &options))
            .contains("wide: its rows have 3 columns")
    );
}

#[test]
fn first_error_in_multi_block_file_is_reported() {
    let content = ["word A\n\n".repeat(30_000), "word\n\n".repeat(60_000)].concat();
    assert_line_error(
        read_corpus("a.txt", content, &ReadOptions::default()),
        60_001,
        "found 1 column",
    );
}

#[test]
fn label_count_limit_is_enforced() {
    let make_content =
        |label_count| (0..label_count).map(|index| format!("a {index}\n")).collect::<String>();
    assert!(read_corpus("a.txt", make_content(MAX_LABELS), &ReadOptions::default()).is_ok());
    let line = MAX_LABELS as u64 + 1;
    assert_line_error(
        read_corpus("a.txt", make_content(2 * MAX_LABELS), &ReadOptions::default()),
        line,
        "limit of 4096",
    );
}

#[test]
fn unbounded_line_or_sequence_is_rejected() {
    struct InfiniteRows;
    impl Read for InfiniteRows {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let (rows, _) = buffer.as_chunks_mut();
            rows.fill(*b"a\n");
            Ok(2 * rows.len())
        }
    }
    let options = ReadOptions::default();
    let vocabulary = read_corpus("a.txt", "a A\n", &options).unwrap().vocabulary;
    let mut line_reader =
        Reader::new("in", b"a\n".chain(io::repeat(b'a')), &vocabulary, &options).unwrap();
    assert_line_error(line_reader.next().unwrap(), 2, &format!("limit of {MAX_LINE_BYTES} bytes"));
    assert!(line_reader.next().is_none());
    let mut row_reader =
        Reader::new("in", b"a\na\n".chain(InfiniteRows), &vocabulary, &options).unwrap();
    assert_line_error(
        row_reader.next().unwrap(),
        MAX_SEQUENCE_TOKENS as u64 + 1,
        "limit of 10000000 tokens",
    );
}

#[test]
fn value_magnitude_limit_is_enforced() {
    let (options, expected_message) = (ReadOptions::default(), "outside the supported range ±1e16");
    assert!(read_corpus("a.items", "@weight:1e16\nN\tx:-1e16\n", &options).is_ok());
    assert_line_error(read_corpus("a.items", "N\tx:-2e16\n", &options), 1, expected_message);
    assert_line_error(
        read_corpus("a.items", "@weight:2e16\nN\tx\n", &options),
        1,
        expected_message,
    );
    let mut batch = chaincrf::corpus::Batch::default();
    assert!(get_error_message(batch.push_items([[("x", 2e16)]])).contains(expected_message));
    assert!(
        get_error_message(batch.begin_items().unwrap().push_indexed(b"e", 0.., &[2e16]))
            .contains(expected_message)
    );
    batch.push_items([[("x", 1.0)]]).unwrap();
    assert!(get_error_message(batch.set_weight(2e16)).contains(expected_message));
}

#[test]
fn quoted_and_empty_cells_are_rejected() {
    let (options, quoted) = (ReadOptions::default(), "\"New York\"\t\"B-NP\"\n\"is\"\t\"B-VP\"\n");
    assert_line_error(read_corpus("a.txt", quoted, &options), 1, "double quotes");
    assert_line_error(read_corpus("a.items", quoted, &options), 1, "double quotes");
    assert!(
        read_corpus("a.txt", "\"a\"\t\"A\"\n", &ReadOptions { lenient: true, ..options.clone() })
            .is_ok()
    );
    assert!(read_corpus("a.txt", "\" \"\n\"a\" A\n", &options).is_ok());
    assert_line_error(read_corpus("a.txt", "a\tN\tX\nb\t\tY\n", &options), 2, "column 1 is empty");
}

#[test]
fn token_expansion_limit_is_enforced() {
    let options = make_template_options(&format!("U:{}", "%x[0,0]".repeat(5000)));
    let content = format!("a A\n{} B\n", "b".repeat(30_000));
    assert_line_error(read_corpus("a.txt", content, &options), 2, "expansion exceeds the limit");
}

#[test]
fn malformed_encoding_is_rejected() {
    let encode_utf16 = |text: &str, tail: &[u8]| {
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes).chain(tail.iter().copied()))
    };
    // An unpaired surrogate, and a truncated code unit.
    for tail in [&b"\x00\xd8 \0B\0"[..], b" \0B\0C"] {
        let text = encode_utf16("\u{feff}a A\n\nb", tail);
        assert_line_error(
            read_corpus("a.txt", &text, &ReadOptions::default()),
            3,
            "not valid UTF-16LE",
        );
        let template = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&template, encode_utf16("\u{feff}B\nU:", tail)).unwrap();
        assert_line_error(Template::open(&template, Dialect::Native), 2, "not valid UTF-16LE");
    }
    let utf8_options = ReadOptions { encoding: Some("utf-8".into()), ..ReadOptions::default() };
    assert_line_error(read_corpus("a.txt", b"a A\n\xe9 B\n", &utf8_options), 2, "not valid UTF-8");
    assert!(read_corpus("a.txt", "a A\n\u{fffd} B\n", &utf8_options).is_ok());
}

#[test]
fn model_file_is_detected_when_read_as_text() {
    let model = std::fs::read("tests/fixtures/version-1.model").unwrap();
    assert!(
        get_error_message(read_corpus("a.txt", model, &ReadOptions::default()))
            .contains("chaincrf model file")
    );
    assert!(read_corpus("a.txt", "chaincrf model 1\n", &ReadOptions::default()).is_ok());
}
