//! Tables, JSON Lines and running text: agreement with columns, and mutated input.

use std::io::{Cursor, Read};

use chaincrf::corpus::{Batch, Encoder, Format, Gold, ReadOptions, Reader, Vocabulary};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::{make_template_options, read_corpus};

/// Each sequence's tokens and labels.
type Sentences = Vec<Vec<(String, String)>>;

/// A stream that returns at most the given number of bytes from each read.
struct ShortReads(Cursor<Vec<u8>>, usize);

impl Read for ShortReads {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = buffer.len().min(self.1);
        self.0.read(&mut buffer[..length])
    }
}

fn make_vocabulary() -> Vocabulary {
    read_corpus("a.txt", "a A\nb B\n", &make_template_options("U:%x[0,0]")).unwrap().vocabulary
}

fn read_sentences(
    text: &[u8],
    read_bytes: usize,
    options: &ReadOptions,
) -> chaincrf::Result<Sentences> {
    let (vocabulary, mut batch, mut sentences) = (make_vocabulary(), Batch::default(), Vec::new());
    let stream = ShortReads(Cursor::new(text.into()), read_bytes);
    for block in Reader::new("data", stream, &vocabulary, options)? {
        batch.parse(&block?)?;
        Encoder::new(&vocabulary).encode(&batch)?;
        let get_token = |token| {
            let texts = [batch.iter_columns(token).next(), batch.get_gold_label(token)];
            texts.map(|text| String::from_utf8_lossy(text.unwrap_or_default()).into_owned()).into()
        };
        sentences
            .extend((0..batch.len()).map(|it| batch.get_token_range(it).map(get_token).collect()));
    }
    Ok(sentences)
}

/// Writes a table in which `id_style` 0 puts the sequence's id in every row, 1 in its first row, and
/// 2 in none, with an empty row instead.
fn write_table(
    sentences: &Sentences,
    delimiter: char,
    id_style: usize,
    terminator: &str,
) -> String {
    let mut rows =
        vec![[if id_style == 2 { "" } else { "sentence" }, "word", "tag"].map(String::from)];
    for (id, sentence) in sentences.iter().enumerate() {
        for (index, (word, label)) in sentence.iter().enumerate() {
            let has_id = id_style == 0 || id_style == 1 && index == 0;
            let word = match word.contains([delimiter, '"', '\n']) {
                true => format!("\"{}\"", word.replace('"', "\"\"")),
                false => word.clone(),
            };
            rows.push([if has_id { id.to_string() } else { String::new() }, word, label.clone()]);
        }
        rows.extend((id_style == 2).then(Default::default));
    }
    Vec::from_iter(rows.iter().map(|row| row.join(&delimiter.to_string()))).join(terminator)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn records_are_read_back_at_any_block_size(
        sentences in prop::collection::vec(prop::collection::vec(("[a\",;é]([a\",; ]{0,3}[a\",])?|a[\"\n]{1,3}a", "[AB]"), 1..5), 1..6),
        delimiter in prop::sample::select(vec![',', ';', '\t']),
        id_style in 0..3usize,
        terminator in "\r?\n",
        read_bytes in 1..60usize,
    ) {
        let to_record = |sentence: &Vec<(String, String)>| {
            let (tokens, tags): (Vec<_>, Vec<_>) = sentence.iter().cloned().unzip();
            json!({"tokens": tokens, "tags": tags}).to_string()
        };
        for (format, text) in [
            (Format::Table, write_table(&sentences, delimiter, id_style, &terminator)),
            (Format::Jsonl, Vec::from_iter(sentences.iter().map(to_record)).join(&terminator)),
        ] {
            let options = ReadOptions { format: Some(format), gold: Gold::Required, ..Default::default() };
            prop_assert_eq!(&read_sentences(text.as_bytes(), read_bytes, &options).unwrap(), &sentences, "{}", text);
        }
    }

    #[test]
    fn mutated_records_never_panic(
        seed_index in 0..SEEDS.len(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, "[\",\t\n #/:=|\\[\\]{}\\\\0-9é\u{feff}]{0,2}"), 0..5),
        option_bits in any::<u8>(),
        read_bytes in 1..200usize,
    ) {
        let (format, seed) = SEEDS[seed_index];
        let mut text = seed.as_bytes().to_vec();
        for (index, removed_count, inserted) in edits {
            let start = index.index(text.len());
            text.splice(start..text.len().min(start + removed_count), inserted.bytes());
        }
        let is_set = |bit: u8| option_bits >> bit & 1 == 1;
        let has_rows = matches!(format, Format::Columns | Format::Table);
        let options = ReadOptions {
            format: is_set(0).then_some(format),
            comments: has_rows && is_set(1),
            sequence_column: (has_rows && is_set(2)).then(|| "0".into()),
            label_column: (format == Format::Conllu).then(|| "misc:K".into()),
            partial_labels: is_set(3),
            gold: if is_set(4) { Gold::Required } else { Gold::Optional },
            ..ReadOptions::default()
        };
        let _ = read_sentences(&text, read_bytes, &options);
        if let Ok(corpus) = read_corpus("data", &text, &options) {
            prop_assert_eq!(corpus.sequences.labels.len(), corpus.sequences.get_token_count());
        }
    }
}

const SEEDS: [(Format, &str); 6] = [
    (Format::Table, "sentence,word,tag\n1,\"a,\"\"\n\",A\n,\",B\n\n# c\n2,b,A\n"),
    (Format::Columns, "# id = 1\n1\ta\tA\n1\t#\tB\n\n2\tb\tA\n"),
    (
        Format::Jsonl,
        "{\"tokens\":[\"a\\u00e9\",1],\"tags\":[\"A|B\",null]}\n{\"tokens\":[],\"tags\":[]}",
    ),
    (
        Format::Jsonl,
        "{\"text\":\"é a-b\",\"label\":[[0,1,\"A\"],[2,5,\"B\"]]}\n[\" \",{\"label\":[]}]",
    ),
    (Format::Text, "a/A é/B\n\nb/A\n"),
    (Format::Conllu, "# c\n1\ta\t_\tA\t_\t_\t_\t_\t_\tK=A|L=B\n2\tb\t_\tA\t_\t_\t_\t_\t_\t_\n"),
];

#[test]
fn unquoted_quotes_are_tokens() {
    let options = ReadOptions { format: Some(Format::Table), ..ReadOptions::default() };
    for text in ["word\ttag\n\"\tA\n5\"\tB\n\"\tA\n", "word,tag\n\",A\n5\",B\n\",A\n"] {
        let expected = [("\"", "A"), ("5\"", "B"), ("\"", "A")]
            .map(|(word, label)| (word.into(), label.into()));
        assert_eq!(read_sentences(text.as_bytes(), 100, &options).unwrap(), [expected]);
    }
}

#[test]
fn input_from_memory_is_normalised() {
    let corpus = read_corpus("a.items", "A\tw=é\n", &ReadOptions::default()).unwrap();
    let mut batch = Batch::default();
    batch.push_items([[("w=e\u{301}", 1.0)]]).unwrap();
    assert_eq!(*Encoder::new(&corpus.vocabulary).encode(&batch).unwrap().nodes.ids, [0]);
    assert_eq!(batch.iter_columns(0).next().unwrap(), "w=e\u{301}".as_bytes());
}
