//! Tests of the corpus readers, templates and encoder.

mod cases;
mod compiled;
mod formats;
mod in_memory;
mod invalid_input;
mod lexicons;
mod properties;
mod real_values;
mod records;
mod reference_models;
mod streaming;
mod templates;

use std::io::Cursor;

use chaincrf::corpus::{
    Batch, Corpus, Dialect, Dictionary, ReadOptions, Reader, Rows, Template, Vocabulary,
};
use chaincrf::{Error, Result};
use proptest::test_runner::{Config, RngSeed};

fn make_seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn make_template_options(template_text: &str) -> ReadOptions {
    let template = Template::parse(template_text, Dialect::Native).unwrap();
    ReadOptions { template: Some(template), ..ReadOptions::default() }
}

/// Reads `content` as a training file named `name`.
fn read_corpus(name: &str, content: impl AsRef<[u8]>, options: &ReadOptions) -> Result<Corpus> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    std::fs::write(&path, content).unwrap();
    Corpus::read([path], options)
}

/// Parses `content` as a file to tag, and returns its first block that has a sequence.
fn parse_input(
    content: impl AsRef<[u8]>,
    vocabulary: &Vocabulary,
    options: &ReadOptions,
) -> Result<Batch> {
    let stream = Cursor::new([content.as_ref(), b"\n\n"].concat());
    let mut batch = Batch::default();
    for block in Reader::new("input", stream, vocabulary, options)? {
        let mut parsed = Batch::default();
        parsed.parse(&block?)?;
        if batch.is_empty() {
            batch = parsed;
        }
    }
    Ok(batch)
}

fn decode_lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn collect_names(dictionary: &Dictionary) -> Vec<String> {
    dictionary.iter().map(decode_lossy).collect()
}

/// Returns the attribute names of each token.
fn collect_attribute_names(rows: &Rows, dictionary: &Dictionary) -> Vec<Vec<String>> {
    let collect_row = |token| {
        rows.iter_row(token).map(|(id, _)| decode_lossy(dictionary.get(id as u32))).collect()
    };
    (0..rows.starts.len() - 1).map(collect_row).collect()
}

/// Asserts that `result` is an error at `line` whose message contains `expected_message`.
#[track_caller]
fn assert_line_error<T>(result: Result<T>, line: u64, expected_message: &str) {
    match result {
        Err(Error::Line(error)) => {
            assert!(error.line == line && error.to_string().contains(expected_message), "{error}")
        }
        Err(other) => panic!("expected an error with a line number, got: {other}"),
        Ok(_) => panic!("expected an error, but the input was accepted"),
    }
}

#[track_caller]
fn get_error_message<T>(result: Result<T>) -> String {
    result.err().expect("expected an error, but the input was accepted").to_string()
}
