//! Tests of the file formats and their encoding, compression and whitespace variants.

use std::io::Write;

use chaincrf::corpus::{Corpus, Format, ReadOptions, Separator, UNKNOWN};

use crate::{
    collect_attribute_names, collect_names, decode_lossy, make_template_options, parse_input,
    read_corpus,
};

const COLUMNS: &str = "Zoë N B\nsings V O\n\nso R O\ndoes V O\nZoë N B\n\n";
const ITEMS: &str = "@weight:2\nB\tw=Zoë\tlen:0.3\nO\tw=sings\n\nO\tw=so\tt=1\\:2:-1e2\n\n";
const CONLLU: &str = "# text = Zoë's\n1-2\tZoë's\t_\t_\t_\t_\t_\t_\t_\t_\n\
    1\tZoë B\tzoë\tPROPN\tNNP\t_\t0\troot\t_\t_\n2\t's\t's\tPART\tPOS\t_\t1\tcase\t_\t_\n\
    2.1\tis\tbe\tAUX\t_\t_\t_\t_\t_\t_\n\n";

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn compress_xz(bytes: &[u8]) -> Vec<u8> {
    let mut encoder =
        lzma_rust2::XzWriter::new(Vec::new(), lzma_rust2::XzOptions::with_preset(0)).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn compress_zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn encoding_compression_and_whitespace_variants_give_same_corpus() {
    let options = ReadOptions::default();
    for (name, canonical) in [("a.txt", COLUMNS), ("a.items", ITEMS), ("a.conllu", CONLLU)] {
        let with_bom_and_crlf = format!("\u{feff}{}", canonical.replace('\n', "\r\n"));
        let mut variants = vec![
            with_bom_and_crlf.clone().into_bytes(),
            canonical.replace("\n\n", "\n\n\u{feff}").into_bytes(),
            canonical.replace('\n', "\r\r\n").into_bytes(),
            // A tab before an item would be an empty label field.
            canonical
                .replace('\n', if name == "a.items" { " \t\n " } else { " \t\n\t " })
                .into_bytes(),
            format!("\n \n{}", canonical.replace("\n\n", "\n\n \t\n\n")).into_bytes(),
            canonical.trim_end().into(),
            encode_utf16(&with_bom_and_crlf, u16::to_le_bytes),
            encode_utf16(&with_bom_and_crlf, u16::to_be_bytes),
            compress_gzip(&encode_utf16(&with_bom_and_crlf, u16::to_le_bytes)),
        ];
        let (head, tail) = canonical.as_bytes().split_at(9);
        variants.extend(
            [compress_gzip, compress_xz, compress_zstd]
                .map(|compress| [compress(head), compress(tail)].concat()),
        );
        let expected = read_corpus(name, canonical, &options).unwrap();
        for (index, variant) in variants.iter().enumerate() {
            assert_eq!(
                read_corpus(name, variant, &options).unwrap(),
                expected,
                "{name}, variant {index}"
            );
        }
        assert_eq!(
            read_corpus(&format!("{name}.gz"), compress_gzip(canonical.as_bytes()), &options)
                .unwrap(),
            expected
        );
        let latin1: Vec<u8> = canonical.chars().map(|c| c as u8).collect();
        for (label, variant) in [
            ("latin1", latin1),
            ("utf-16le", encode_utf16(canonical, u16::to_le_bytes)),
            ("utf-8", canonical.into()),
        ] {
            let options = ReadOptions { encoding: Some(label.into()), ..ReadOptions::default() };
            let mut corpus = read_corpus(name, variant, &options).unwrap();
            assert_eq!(corpus.vocabulary.schema.encoding.take().is_some(), label != "utf-8");
            assert_eq!(corpus, expected, "{name}, {label}");
        }
    }
}

#[test]
fn truncated_compressed_file_is_rejected() {
    for compress in [compress_gzip, compress_xz, compress_zstd] {
        let compressed = compress(COLUMNS.as_bytes());
        for end in 6..compressed.len() {
            assert!(
                read_corpus("a.txt", &compressed[..end], &ReadOptions::default()).is_err(),
                "{end} of {compressed:?}"
            );
        }
    }
}

#[test]
fn tab_and_space_separators_give_same_corpus() {
    let options = ReadOptions::default();
    let expected = read_corpus("a.txt", COLUMNS, &options).unwrap();
    for separator in ["\t", "   ", " \t "] {
        let variant = COLUMNS.replace(' ', separator);
        let Corpus { sequences, vocabulary } = read_corpus("a.txt", &variant, &options).unwrap();
        assert_eq!(
            (&sequences, &vocabulary.nodes),
            (&expected.sequences, &expected.vocabulary.nodes)
        );
        for (content, vocabulary) in [(COLUMNS, &vocabulary), (&variant, &expected.vocabulary)] {
            assert!(
                parse_input(content, vocabulary, &options)
                    .unwrap()
                    .iter_columns(1)
                    .map(decode_lossy)
                    .eq(["sings", "V"])
            );
        }
    }
}

#[test]
fn tab_separated_token_may_contain_spaces() {
    let options = make_template_options("U:%x[0,0]");
    let corpus = read_corpus("a.txt", "in\tO\n New  York \t LOC\n", &options).unwrap();
    assert_eq!(collect_names(&corpus.vocabulary.nodes), ["U:in", "U:New  York"]);
    assert_eq!(corpus.vocabulary.schema.separator, Separator::Tab);
    for (content, token) in
        [("New York\nin", "New York"), ("New York\tLOC", "New York"), ("York LOC", "York")]
    {
        assert!(
            parse_input(content, &corpus.vocabulary, &options)
                .unwrap()
                .iter_columns(0)
                .map(decode_lossy)
                .eq([token])
        );
    }
}

#[test]
fn item_parser_reads_values_and_sequence_weights() {
    let Corpus { sequences, vocabulary } =
        read_corpus("a.items", ITEMS, &ReadOptions::default()).unwrap();
    assert_eq!(
        collect_attribute_names(&sequences.nodes, &vocabulary.nodes).concat(),
        ["w=Zoë", "len", "w=sings", "w=so", "t=1:2"]
    );
    assert_eq!(*sequences.nodes.values.unwrap(), [1.0, 0.3, 1.0, 1.0, -100.0]);
    assert_eq!(*sequences.weights.unwrap(), [2.0, 1.0]);
    let unweighted =
        read_corpus("a.items", "nmod:poss\tw=its:1\nnmod\tw=of:\n", &ReadOptions::default())
            .unwrap();
    assert_eq!(collect_names(&unweighted.vocabulary.labels), ["nmod:poss", "nmod"]);
    assert_eq!((unweighted.sequences.nodes.values, unweighted.sequences.weights), (None, None));
}

#[test]
fn conllu_parser_reads_words_and_selected_label_column() {
    let options = ReadOptions {
        label_column: Some("XPOS".into()),
        ..make_template_options("U:%x[0,0]/%x[0,2]")
    };
    let Corpus { vocabulary, .. } = read_corpus("a.conllu", CONLLU, &options).unwrap();
    assert_eq!(collect_names(&vocabulary.nodes), ["U:Zoë B/PROPN", "U:'s/PART"]);
    assert_eq!(collect_names(&vocabulary.labels), ["NNP", "POS"]);
    let batch = parse_input(CONLLU, &vocabulary, &ReadOptions::default()).unwrap();
    assert_eq!(batch.get_gold_label(1), Some(&b"POS"[..]));
    assert!(batch.iter_markers().map(|marker| marker.token_index).eq([0, 0, 2]));
}

#[test]
fn label_sets_are_parsed_only_with_partial_labels() {
    let content = "a A\nb ?\nc B|A|B\nd B|B\n";
    let literal_corpus = read_corpus("a.txt", content, &ReadOptions::default()).unwrap();
    assert_eq!(collect_names(&literal_corpus.vocabulary.labels), ["A", "?", "B|A|B", "B|B"]);
    let options = ReadOptions { partial_labels: true, ..ReadOptions::default() };
    let Corpus { sequences, vocabulary } = read_corpus("a.txt", content, &options).unwrap();
    assert_eq!(collect_names(&vocabulary.labels), ["A", "B"]);
    assert_eq!(*sequences.labels, [0, UNKNOWN, UNKNOWN, 1]);
    assert_eq!(
        [0, 1, 2, 3].map(|token| sequences.get_candidate_labels(token)),
        [&[0][..], &[], &[0, 1], &[1]]
    );
}

#[test]
fn lenient_mode_accepts_invalid_utf8_and_ragged_rows() {
    let options = ReadOptions { lenient: true, ..make_template_options("U:%x[0,0]") };
    let corpus = read_corpus("a.txt", b"caf\xe9 x y A\r\n-DOCSTART- B\r\n", &options).unwrap();
    assert!(corpus.vocabulary.nodes.iter().eq([&b"U:caf\xe9"[..], b"U:-DOCSTART-"]));
    assert_eq!(collect_names(&corpus.vocabulary.labels), ["A", "B"]);
    assert_eq!(
        parse_input(b"\xff\nb c", &corpus.vocabulary, &ReadOptions::default())
            .unwrap()
            .get_token_count(),
        2
    );
}

#[test]
fn raw_field_prefix_selects_attribute_kind() {
    let raw_options =
        ReadOptions { format: Some(Format::Raw), lenient: true, ..ReadOptions::default() };
    let Corpus { sequences, vocabulary } =
        read_corpus("a", "ua b A\nub *c b B\n", &raw_options).unwrap();
    assert_eq!(
        collect_attribute_names(&sequences.nodes, &vocabulary.nodes),
        [&["ua"][..], &["ub", "*c"]]
    );
    assert_eq!(
        collect_attribute_names(&sequences.edges.unwrap(), &vocabulary.edges),
        [&[][..], &["*c", "b"]]
    );
    let Corpus { sequences, vocabulary } =
        read_corpus("a", "a b A\nc B\n", &ReadOptions { isolated: true, ..raw_options }).unwrap();
    assert_eq!(collect_names(&vocabulary.nodes), ["ua", "ub", "uc"]);
    assert_eq!((sequences.len(), sequences.edges), (2, None));
}

#[test]
fn format_heuristics_accept_valid_column_data() {
    let authors = "Smith, AUTHOR\nJ., AUTHOR\nDoe, AUTHOR\nK., AUTHOR\nNotes TITLE\n";
    let features = "dogs\tdog\tNumber=Plur\nbark\tbark\tTense=Pres\nbark\tbark\tNumber=Sing\n";
    for (content, token_count) in [(authors, 5), (features, 3), (", ,\n; :\n, ,\n", 3)] {
        let corpus = read_corpus("a.txt", content, &ReadOptions::default()).unwrap();
        assert_eq!(
            parse_input(content, &corpus.vocabulary, &ReadOptions::default())
                .unwrap()
                .get_token_count(),
            token_count
        );
    }
    let label_input_corpus =
        read_corpus("a.txt", "a A B\nb B A\n", &make_template_options("U:%x[0,1]")).unwrap();
    assert_eq!(
        parse_input("a A\nb B\n", &label_input_corpus.vocabulary, &ReadOptions::default())
            .unwrap()
            .get_gold_label(0),
        None
    );
}
