//! Tests of lexicons: their files, their matching rules and their storage.

use chaincrf::corpus::{Corpus, CorpusBuilder, Lexicon, ReadOptions};
use chaincrf::limits::{MAX_LEXICON_CATEGORIES, MAX_PHRASE_UNITS};
use chaincrf::random::Random;
use chaincrf::{FileKind, MemoryLimit, OutputFile, Result};
use proptest::prelude::*;

use crate::{
    assert_line_error, collect_attribute_names, get_error_message, make_seeded_config,
    make_template_options, read_corpus,
};

const TAG_TEMPLATE: &str = r#"U%lexicon[0,0,"list"]"#;

fn make_options(template: &str, entries: &[impl AsRef<str>]) -> ReadOptions {
    let lexicons = vec![Lexicon::new("list", entries).unwrap()];
    ReadOptions { lexicons, ..make_template_options(template) }
}

/// Returns the attribute names of all `words`, without their first letter.
fn expand_words(options: &ReadOptions, words: &[&str]) -> Vec<String> {
    let mut builder = CorpusBuilder::new(options);
    builder.push_rows(words.iter().map(|word| [word]), words.iter().map(|_| "A")).unwrap();
    let Corpus { sequences, vocabulary } = builder.finish().unwrap();
    let names = collect_attribute_names(&sequences.nodes, &vocabulary.nodes).concat();
    names.iter().map(|name| name[1..].to_owned()).collect()
}

fn open_lexicon(file_name: &str, content: impl AsRef<[u8]>) -> Result<Lexicon> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(file_name);
    std::fs::write(&path, content).unwrap();
    Lexicon::open(path)
}

#[test]
fn phrases_match_whole_tokens_in_any_tokenisation() {
    let cases: [(&[&str], &str, &str); 9] = [
        (&["New York", "York", "New York Times"], "york/new/YORK/Times/New", "S B I E O"),
        (&["New York"], "New York/NewYork/New/Yorker", "S O O O"),
        (&["St. Louis", "IL-2"], "St/./Louis/St./Louis/IL/-/2/IL-22", "B I E B E B I E O"),
        (&["北京大学"], "北/京/大/学/北京/大学/北京", "B I I E B E O"),
        (&["Asa"], "as/a", "O O"),
        (&["Straße", "Zoe\u{308}", "O’Hare"], "STRASSE/Zoë/o'hare", "S S S"),
        (&["a b", "b c"], "a/b/c", "B E E"),
        (&["a b"], "a//b", "O O O"),
        (
            &["Paris\tperson", "Paris\tcity", "El Paso\tcity"],
            "Paris/El/Paso",
            "S-city|person B-city E-city",
        ),
    ];
    for (entries, words, expected) in cases {
        let tags =
            expand_words(&make_options(TAG_TEMPLATE, entries), &Vec::from_iter(words.split('/')));
        assert_eq!(tags.join(" "), expected, "{words}");
    }
}

#[test]
fn tags_equal_exhaustive_search_across_expansion_windows() {
    let mut random = Random::new(3, 0);
    let mut generate_words =
        |count| Vec::from_iter((0..count).map(|_| ["a", "b", "c"][random.next_below(3)]));
    let phrases = Vec::from_iter((0..20).map(|index| generate_words(3 + index % 4)));
    let words = generate_words(3000);
    let find_tag = |position: usize| {
        let matches = (position.saturating_sub(6)..=position).flat_map(|start| {
            let phrases = phrases.iter().filter(|phrase| words[start..].starts_with(phrase));
            Vec::from_iter(phrases.map(|phrase| start..start + phrase.len()))
        });
        let longest =
            matches.filter(|it| it.contains(&position)).min_by_key(|it| (!it.len(), it.start));
        longest.map_or("O", |range| match position {
            _ if position == range.start => "B",
            _ if position == range.end - 1 => "E",
            _ => "I",
        })
    };
    // With this many lines, a window has about 100 tokens.
    let template = format!("U%lexicon[0,0,\"list\"]%lexicon[1,0,\"list\"]{}", "\nB".repeat(600));
    let entries = Vec::from_iter(phrases.iter().map(|phrase| phrase.join(" ")));
    let tags = Vec::from_iter((0..words.len()).map(find_tag).chain(["_B+1"]));
    let expected = Vec::from_iter(tags.windows(2).map(<[_]>::concat));
    assert_eq!(expand_words(&make_options(&template, &entries), &words), expected);
}

#[test]
fn equivalent_files_give_equal_lexicons() {
    let expected = Lexicon::new("my_list", ["Lima\tcity", "Washington, D.C.\tcity"]).unwrap();
    let utf16 = "\u{feff}Lima\tcity\r\nWashington, D.C.\tcity".encode_utf16();
    let contents = [
        b"washington , d . c .\tcity\n\n \t\nLIMA\tcity\nLima\tcity\n".to_vec(),
        "\u{feff} Lima \t city\t\r\n\"Washington,\u{a0}D.C.\"\t\"city\"\r\n".into(),
        b"Lima\tcity\rWashington, D.C.\tcity\r".to_vec(),
        utf16.flat_map(u16::to_le_bytes).collect(),
    ];
    for content in contents {
        assert_eq!(open_lexicon("my list.v2.txt", content).unwrap(), expected);
    }
    assert_eq!(Lexicon::new("my_list", expected.iter_entries()).unwrap(), expected);
    assert_eq!(expected.get_phrase_count(), 2);
}

#[test]
fn invalid_files_are_rejected_with_line_number() {
    let counts = String::from_iter((0..=MAX_LEXICON_CATEGORIES).map(|it| format!("a\t{it}\n")));
    let cases: [(Vec<u8>, usize, &str); 9] = [
        (b"Lima\nZo\xeb\n".into(), 2, "not valid UTF-8"),
        (b"Lima\tcity\nPeru\n".into(), 2, "has no category"),
        (b"Lima\nEl\tPaso\n".into(), 2, "first entry has none"),
        (b"Lima\tcity\t9\n".into(), 1, "contains a tab"),
        (b"Lima,city\nPeru,country\n".into(), 2, "comma-separated"),
        (b"Lima;city\n".into(), 1, "semicolon-separated"),
        (b"[\n\"Lima\"\n]\n".into(), 3, "JSON"),
        ("a ".repeat(MAX_PHRASE_UNITS + 1).into(), 1, "limit"),
        (counts.into(), MAX_LEXICON_CATEGORIES + 1, "limit"),
    ];
    for (content, line, expected_message) in cases {
        assert_line_error(open_lexicon("list", content), line as u64, expected_message);
    }
    assert!(get_error_message(open_lexicon("list", "\n \n")).contains("no entries"));
    let swapped = "city\tLima\ncity\tOslo\ncity\tBern\ncountry\tPeru\n";
    assert!(get_error_message(open_lexicon("list", swapped)).contains("swapped"));
    assert!(get_error_message(Lexicon::new("a\"b", ["x"])).contains("the name must"));
}

#[test]
fn template_and_lexicons_must_correspond() {
    let read = |name, options: &ReadOptions| read_corpus(name, "a\tA\n", options);
    assert_line_error(read("a", &make_template_options(TAG_TEMPLATE)), 1, "no lexicon \"list\"");
    let mut options = make_options("U%x[0,0]", &["a"]);
    assert!(get_error_message(read("a", &options)).contains("does not read the lexicon"));
    options.template = None;
    assert!(get_error_message(read("a.items", &options)).contains("needs token rows"));
    options.lexicons.push(options.lexicons[0].clone());
    assert!(get_error_message(read("a", &options)).contains("two lexicons"));
}

#[test]
fn compiled_corpus_stores_lexicon_and_rejects_another() {
    let directory = tempfile::tempdir().unwrap();
    let [text_path, corpus_path] = ["text", "corpus"].map(|name| directory.path().join(name));
    std::fs::write(&text_path, "El A\nPaso B\n").unwrap();
    let options = make_options(TAG_TEMPLATE, &["El Paso\tcity"]);
    let output = OutputFile::new(&corpus_path, FileKind::Corpus, [&text_path]).unwrap();
    let corpus = Corpus::compile([&text_path], &options, &MemoryLimit::default(), &output).unwrap();
    assert_eq!(corpus.vocabulary.template.as_ref().unwrap().get_lexicons(), options.lexicons);
    for options in [&options, &ReadOptions::default(), &make_template_options(TAG_TEMPLATE)] {
        assert_eq!(Corpus::read([&corpus_path], options).unwrap(), corpus);
    }
    let result = Corpus::read([&corpus_path], &make_options(TAG_TEMPLATE, &["Lima"]));
    assert!(get_error_message(result).contains("compile it again"));
}

proptest! {
    #![proptest_config(make_seeded_config())]

    #[test]
    fn any_file_is_rejected_or_matches_its_own_entries(content in "([aAß\"|,. \t\n\u{301}北]|\\PC){0,12}") {
        if let Ok(lexicon) = open_lexicon("list", content) {
            let entries = Vec::from_iter(lexicon.iter_entries());
            let options = make_options(TAG_TEMPLATE, &entries);
            prop_assert_eq!(&options.lexicons[0], &lexicon);
            for phrase in entries.iter().filter_map(|entry| entry.split('\t').next()) {
                prop_assert!(expand_words(&options, &[phrase])[0].starts_with('S'));
            }
        }
    }
}
