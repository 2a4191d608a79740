//! Property tests: optimised code against reference implementations, and parsers on arbitrary
//! input.

use std::cmp::Reverse;

use chaincrf::corpus::{
    Batch, Corpus, CorpusBuilder, Dialect, Encoder, ReadOptions, Separator, Template,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::templates::expand_first_attribute;
use crate::{
    collect_attribute_names, collect_names, decode_lossy, make_seeded_config,
    make_template_options, parse_input, read_corpus,
};

/// `(is_absolute, row, column, is_lowercased)`.
type Macro = (bool, i32, usize, bool);

/// Reference implementation: formats the attribute of `token_index` without caching.
fn format_reference_attribute(
    kind: char,
    macros: &[Macro],
    rows: &[[String; 2]],
    token_index: usize,
) -> String {
    let length = rows.len() as i32;
    let expand_macro = |&(is_absolute, row, column, is_lowercased): &Macro| {
        let index = match (is_absolute, row) {
            (false, _) => token_index as i32 + row,
            (true, 0..) => row - 1,
            (true, _) => length + row,
        };
        let field = match index {
            ..0 => format!("_B{index}"),
            _ if index >= length => format!("_B+{}", index - length + 1),
            _ => rows[index as usize][column].clone(),
        };
        if is_lowercased { field.to_lowercase() } else { field }
    };
    format!("{kind}{}", macros.iter().map(expand_macro).collect::<Vec<_>>().join("/"))
}

fn format_template_line(kind: char, macros: &[Macro]) -> String {
    let format_macro = |&(is_absolute, row, column, is_lowercased): &Macro| {
        format!(
            "%{}[{}{row},{column}]",
            if is_lowercased { 'X' } else { 'x' },
            if is_absolute { "@" } else { "" }
        )
    };
    format!("{kind}{}\n", macros.iter().map(format_macro).collect::<Vec<_>>().join("/"))
}

/// Reference backtracking matcher: returns the length of the prefix of `field` that matches
/// `atoms`, a list of `(atom, quantifier)` pairs.
fn match_by_backtracking(
    atoms: &[(&str, &str)],
    is_end_anchored: bool,
    field: &[u8],
) -> Option<usize> {
    let Some((&(atom, quantifier), rest)) = atoms.split_first() else {
        return (!is_end_anchored || field.is_empty()).then_some(0);
    };
    let matches_first_byte = field.first().is_some_and(|byte| match atom {
        "." => true,
        r"\d" => byte.is_ascii_digit(),
        r"\A" => !byte.is_ascii_alphabetic(),
        r"\p" => byte.is_ascii_punctuation(),
        _ => atom.as_bytes().last() == Some(byte),
    });
    let consume_byte = |atoms| {
        matches_first_byte
            .then(|| match_by_backtracking(atoms, is_end_anchored, &field[1..]))
            .flatten()
            .map(|length| length + 1)
    };
    match quantifier {
        "?" => consume_byte(rest).or_else(|| match_by_backtracking(rest, is_end_anchored, field)),
        "*" => match_by_backtracking(rest, is_end_anchored, field).or_else(|| consume_byte(atoms)),
        _ => consume_byte(rest),
    }
}

fn generate_concatenation(fragments: &'static [&'static [u8]]) -> impl Strategy<Value = Vec<u8>> {
    vec(select(fragments), 0..30).prop_map(|fragments| fragments.concat())
}

proptest! {
    #![proptest_config(make_seeded_config())]

    #[test]
    fn expansion_matches_reference_names_and_ids(
        lines in vec((select(&['U', 'B', '*']), vec((prop::bool::weighted(0.2), -3..4, 0..2usize, any::<bool>()), 1..4)), 1..6),
        sequences in vec(vec(["[aA/]{0,2}|_B-1|a{10,18}", "[bÉ\0]{0,2}"], 0..6), 1..6),
        min_count in 0..4usize,
    ) {
        prop_assume!(sequences.iter().any(|rows| !rows.is_empty()));
        let template: String = lines.iter().map(|(kind, macros)| format_template_line(*kind, macros)).collect();
        let mut builder = CorpusBuilder::new(&ReadOptions { min_count, ..make_template_options(&template) });
        let mut batch = Batch::default();
        for rows in &sequences {
            builder.push_rows(rows, rows.iter().map(|_| "A")).unwrap();
            batch.push_rows(rows).unwrap();
            batch.set_labels(rows.iter().map(|_| "A")).unwrap();
        }
        let result = builder.finish();
        prop_assume!(min_count < 2 || !matches!(result, Err(chaincrf::Error::Setting { parameter: chaincrf::Parameter::MinCount, .. })));
        let Corpus { sequences: actual, vocabulary } = result.unwrap();
        let attribute_kinds = [('B', 0, Some(&actual.nodes), &vocabulary.nodes), ('U', 1, actual.edges.as_ref(), &vocabulary.edges)];
        for (excluded_kind, first_token, rows, dictionary) in attribute_kinds {
            let mut expected: Vec<Vec<String>> = Vec::new();
            for (rows, token_index) in sequences.iter().flat_map(|rows| (0..rows.len()).map(move |token_index| (rows, token_index))) {
                let lines = lines.iter().filter(|line| line.0 != excluded_kind && token_index >= first_token);
                expected.push(lines.map(|(kind, macros)| format_reference_attribute(*kind, macros, rows, token_index)).collect());
            }
            let all_names = expected.concat();
            let count_occurrences = |name: &String| all_names.iter().filter(|other| *other == name).count();
            expected.iter_mut().for_each(|row| row.retain(|name| count_occurrences(name) >= min_count));
            let mut expected_order = expected.concat();
            expected_order.sort_by_cached_key(|name| (Reverse(count_occurrences(name)), all_names.iter().position(|other| other == name)));
            expected_order.dedup();
            prop_assert_eq!(rows.map(|rows| collect_attribute_names(rows, dictionary)), rows.map(|_| expected));
            prop_assert_eq!(collect_names(dictionary), expected_order);
        }
        prop_assert_eq!(Encoder::new(&vocabulary).encode(&batch).unwrap().clone(), actual);
    }

    #[test]
    fn regex_matches_backtracking_reference(
        atoms in vec((select(&[".", "a", r"\+", "[", r"\.", r"\d", r"\A", r"\p"]), select(&["", "?", "*"])), 0..5),
        is_start_anchored: bool,
        is_end_anchored: bool,
        field in "[ab1+.\\[é]{0,6}",
    ) {
        let body: String = atoms.iter().flat_map(|&(atom, quantifier)| [atom, quantifier]).collect();
        let template = format!("u%m[0,0,\"{}{body}{}\"]", if is_start_anchored { "^" } else { "" }, if is_end_anchored { "$" } else { "" });
        let bytes = field.as_bytes();
        let mut starts = 0..=if is_start_anchored { 0 } else { bytes.len() };
        let reference_match = starts.find_map(|index| Some(&bytes[index..index + match_by_backtracking(&atoms, is_end_anchored, &bytes[index..])?]));
        let expected = [b"u", reference_match.unwrap_or_default()].concat();
        // Wapiti's match extends further if the branch of a `?` fails.
        let wapiti_attribute = expand_first_attribute(&template, Dialect::Wapiti, &[&field]);
        prop_assert!(wapiti_attribute.starts_with(&expected) && (body.contains('?') || wapiti_attribute == expected));
        if field.is_ascii() {
            prop_assert_eq!(expand_first_attribute(&template, Dialect::Native, &[&field]), expected);
        }
    }

    #[test]
    fn row_splitting_matches_str_split(row in "[a! \t\u{1}\u{a0}]{0,90}a", uses_tabs: bool) {
        let lenient = ReadOptions { lenient: true, ..make_template_options("U") };
        let mut vocabulary = read_corpus("a", "a A", &lenient).unwrap().vocabulary;
        vocabulary.schema.column_count = 100;
        let separator = Some(if uses_tabs { Separator::Tab } else { Separator::Blank });
        let batch = parse_input(&row, &vocabulary, &ReadOptions { separator, ..lenient }).unwrap();
        let fields = row.split(|character| character == '\t' || (character == ' ' && !uses_tabs)).map(str::trim_ascii);
        prop_assert!(batch.iter_columns(0).map(decode_lossy).eq(fields.filter(|field| !field.is_empty())));
    }

    #[test]
    fn items_round_trip_through_text(tokens in vec(vec((r"[a:\\é#]{1,5}", -1e9..1e9f32), 0..4), 1..5)) {
        let format_field = |(name, value): &(String, f32)| format!("\t{}:{value}", name.replace('\\', r"\\").replace(':', r"\:"));
        let content: String = tokens.iter().map(|token| format!("A{}\n", token.iter().map(format_field).collect::<String>())).collect();
        let mut builder = CorpusBuilder::new(&ReadOptions::default());
        builder.push_items(tokens.clone(), tokens.iter().map(|_| "A")).unwrap();
        prop_assert_eq!(read_corpus("a.items", content, &ReadOptions::default()).unwrap(), builder.finish().unwrap());
    }

    #[test]
    fn arbitrary_data_is_rejected_or_gives_valid_corpus(
        content in generate_concatenation(&[
            b"a", b"b A\n", b"A\tx\n", b" ", b"\t", b"\n", b"\n", b"\r", b":", b"\\", b"1", b",", b"|", b"?", b"#", b"\xff",
            b"\xef\xbb\xbf", b"@weight:", b"-DOCSTART-", b"\n1\ta\t_\tN\t_\t_\t_\t_\t_\t_\n",
        ]),
        lenient: bool,
        partial_labels: bool,
    ) {
        let options = ReadOptions { lenient, partial_labels, ..ReadOptions::default() };
        for (name, valid_content) in [("a.txt", "a A"), ("a.items", "A\ta"), ("a.conllu", "1\ta\t_\tA\t_\t_\t_\t_\t_\t_")] {
            match read_corpus(name, &content, &options) {
                Ok(Corpus { sequences, vocabulary }) => sequences.validate(vocabulary.labels.len(), vocabulary.nodes.len(), 0).unwrap(),
                Err(error) => prop_assert!(error.to_string().contains(name), "{}", error),
            }
            let vocabulary = read_corpus(name, valid_content, &options).unwrap().vocabulary;
            if let Ok(batch) = parse_input(&content, &vocabulary, &options) {
                Encoder::new(&vocabulary).encode(&batch).unwrap().validate(1, vocabulary.nodes.len(), 0).unwrap();
            }
        }
    }

    #[test]
    fn arbitrary_template_is_rejected_or_round_trips(
        content in generate_concatenation(&[
            b"\nU", b"\nB", b"\n*", b"%x[0,0]", b"%x[0,0]", b"%m[@-1,0,\"", b"\"]", b"%suffix[", b"1", b",", b"]", b"\\", b"*", b"#",
            b" ", b"\r", b"\xff",
        ]),
        dialect in select(&[Dialect::Native, Dialect::Wapiti, Dialect::Crfpp]),
    ) {
        if let Ok(template) = Template::parse(content, dialect) {
            prop_assert_eq!(Template::from_lines(template.iter_lines(), dialect).unwrap(), template);
        }
    }
}
