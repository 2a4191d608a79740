//! Compares compiled corpora and memory-limited reading with unlimited reading of text.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use chaincrf::corpus::{Corpus, Format, ReadOptions};
use chaincrf::random::Random;
use chaincrf::{MemoryLimit, OutputFile, Result};
use twox_hash::XxHash3_64;

use crate::{get_error_message, make_template_options};

const TEMPLATE: &str = "U0:%x[0,0]\nU1:%x[-1,0]/%x[0,0]\nU2:%x[0,1]\nB\nB1:%x[0,1]/%x[1,0]\n";

/// Generates sequences of eight tokens. `format_row` receives a Zipf-distributed word id and the
/// token index.
fn generate_text(token_count: usize, format_row: impl Fn(usize, usize) -> String) -> String {
    let (mut random, mut text) = (Random::new(7, 0), String::new());
    for token in 0..token_count {
        let terminator = if token % 8 == 7 { "\n" } else { "" };
        writeln!(
            text,
            "{}{terminator}",
            format_row(5000f64.powf(random.next_f64()) as usize, token)
        )
        .unwrap();
    }
    text
}

fn generate_column_text(token_count: usize) -> String {
    generate_text(token_count, |word, token| {
        format!("w{word} t{} L{}", word % 7, (word + token) % 5)
    })
}

struct CorpusFixture(tempfile::TempDir);

impl CorpusFixture {
    fn new(text: &str) -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        std::fs::write(fixture.get_path("text"), text).unwrap();
        fixture
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn make_memory_limit(&self, bytes: u64) -> MemoryLimit {
        MemoryLimit { bytes, spill_directory: self.0.path().into() }
    }

    /// Compiles two copies of the text file, and returns the bytes of the compiled corpus.
    fn compile_corpus(&self, options: &ReadOptions, memory_limit: &MemoryLimit) -> Result<Vec<u8>> {
        let output =
            OutputFile::new(self.get_path("corpus"), chaincrf::FileKind::Corpus, None::<&Path>)?;
        Corpus::compile(
            [self.get_path("text"), self.get_path("text")],
            options,
            memory_limit,
            &output,
        )?;
        Ok(std::fs::read(output.get_path()).unwrap())
    }

    fn open_corpus(&self, bytes: &[u8], options: &ReadOptions) -> Result<Corpus> {
        std::fs::write(self.get_path("copy"), bytes).unwrap();
        Corpus::read([self.get_path("copy")], options)
    }
}

#[test]
fn corpus_is_independent_of_memory_limit_and_thread_count() {
    // Values, weights and label sets occur only in the middle, so their arrays need padding at both
    // ends.
    let has_optional_fields = |token| (20_000..21_000).contains(&token);
    let items =
        generate_text(30_000, |word, token| match (has_optional_fields(token), token % 8) {
            (true, 0) => format!("@weight:2\nA|B\tw={word}:0.5\tn={token}"),
            _ => format!("{}\tw={word}\tv={}", ["A", "B", "C"][word % 3], word % 90),
        });
    let item_options =
        ReadOptions { format: Some(Format::Items), partial_labels: true, ..Default::default() };
    for (text, options) in
        [(generate_column_text(30_000), make_template_options(TEMPLATE)), (items, item_options)]
    {
        let fixture = CorpusFixture::new(&text);
        for min_count in [1, 5] {
            let options = ReadOptions { min_count, ..options.clone() };
            let expected_corpus =
                Corpus::read([fixture.get_path("text"), fixture.get_path("text")], &options)
                    .unwrap();
            let expected_bytes =
                fixture.compile_corpus(&options, &fixture.make_memory_limit(1 << 40)).unwrap();
            assert!(fixture.open_corpus(&expected_bytes, &options).unwrap() == expected_corpus);
            for (thread_count, bytes) in [(1, 1 << 10), (3, 2 << 20), (2, 16 << 20)] {
                let pool =
                    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
                let limited_bytes = pool.install(|| {
                    fixture.compile_corpus(&options, &fixture.make_memory_limit(bytes))
                });
                assert!(
                    limited_bytes.unwrap() == expected_bytes,
                    "{thread_count} threads, {bytes} bytes"
                );
            }
            let is_holdout = |sequence| sequence % 3 == 0;
            assert!(
                expected_corpus
                    .split_with_memory_limit(is_holdout, &fixture.make_memory_limit(1 << 10))
                    .unwrap()
                    == expected_corpus.split(is_holdout)
            );
        }
        assert_eq!(std::fs::read_dir(fixture.0.path()).unwrap().count(), 3);
    }
}

#[test]
fn spill_failure_preserves_existing_output_file() {
    let (fixture, options) =
        (CorpusFixture::new(&generate_column_text(500)), make_template_options(TEMPLATE));
    let previous_bytes =
        fixture.compile_corpus(&options, &fixture.make_memory_limit(1 << 30)).unwrap();
    let invalid_memory_limit =
        MemoryLimit { bytes: 1 << 10, spill_directory: fixture.get_path("missing") };
    assert!(
        get_error_message(fixture.compile_corpus(&options, &invalid_memory_limit))
            .contains("cannot write a temporary file")
    );
    assert_eq!(std::fs::read(fixture.get_path("corpus")).unwrap(), previous_bytes);
}

#[test]
fn options_that_conflict_with_compiled_corpus_are_rejected() {
    let (fixture, options) =
        (CorpusFixture::new(&generate_column_text(50)), make_template_options(TEMPLATE));
    let bytes = fixture.compile_corpus(&options, &fixture.make_memory_limit(1 << 30)).unwrap();
    for (parameter, options) in [
        ("template", make_template_options("U:%x[0,0]")),
        ("min_count", ReadOptions { min_count: 2, ..Default::default() }),
        ("partial_labels", ReadOptions { partial_labels: true, ..Default::default() }),
    ] {
        assert!(get_error_message(fixture.open_corpus(&bytes, &options)).starts_with(parameter));
    }
    let mixed_result =
        Corpus::read([fixture.get_path("text"), fixture.get_path("corpus")], &options);
    assert!(get_error_message(mixed_result).contains("must be the only input file"));
}

#[test]
fn corruption_is_rejected_even_with_valid_checksum() {
    let (fixture, options) =
        (CorpusFixture::new(&generate_column_text(16)), make_template_options(TEMPLATE));
    let bytes = fixture.compile_corpus(&options, &fixture.make_memory_limit(1 << 30)).unwrap();
    let (mut rejected_count, options) = (0, ReadOptions::default());
    for offset in (20..bytes.len() - 8).step_by(7) {
        assert!(
            get_error_message(fixture.open_corpus(&bytes[..offset], &options))
                .contains("truncated or modified")
        );
        let mut altered = bytes.clone();
        altered[offset] ^= 0x90;
        assert!(
            get_error_message(fixture.open_corpus(&altered, &options))
                .contains("truncated or modified")
        );
        let (body, checksum) = altered.split_last_chunk_mut().unwrap();
        *checksum = XxHash3_64::oneshot(body).to_le_bytes();
        match fixture.open_corpus(&altered, &options) {
            Err(_) => rejected_count += 1,
            Ok(Corpus { sequences, vocabulary }) => {
                for token in
                    (0..sequences.len()).flat_map(|sequence| sequences.get_token_range(sequence))
                {
                    assert!(
                        sequences.nodes.iter_row(token).all(|(id, _)| id < vocabulary.nodes.len())
                    );
                    assert!((sequences.labels[token] as usize) < vocabulary.labels.len());
                }
            }
        }
    }
    assert!(rejected_count > 100, "{rejected_count}");
}

#[test]
fn checksum_covers_every_chunk_of_large_file() {
    let (fixture, options) =
        (CorpusFixture::new(&generate_column_text(130_000)), make_template_options(TEMPLATE));
    let mut bytes = fixture.compile_corpus(&options, &fixture.make_memory_limit(1 << 30)).unwrap();
    let (body, stored_checksum) = bytes.split_last_chunk().unwrap();
    let chunks = body.chunks(4 << 20).zip(0..);
    assert!(chunks.clone().count() > 2);
    let checksums = chunks.map(|(chunk, seed)| XxHash3_64::oneshot_with_seed(seed, chunk));
    assert_eq!(checksums.fold(0, u64::wrapping_add), u64::from_le_bytes(*stored_checksum));
    fixture.open_corpus(&bytes, &options).unwrap();
    bytes[5 << 20] ^= 1;
    assert!(
        get_error_message(fixture.open_corpus(&bytes, &options)).contains("truncated or modified")
    );
}
