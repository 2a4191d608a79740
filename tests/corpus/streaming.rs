//! Tests of input that spans many blocks or arrives incrementally.

use std::io::{self, Cursor, Read};

use chaincrf::corpus::{Batch, Encoder, ReadOptions, Reader, Sequences};

use crate::{make_template_options, read_corpus};

/// A mock pipe that returns at most `max_read_bytes` per read, and panics where a real pipe would
/// block.
struct MockPipe {
    data: Cursor<&'static str>,
    max_read_bytes: usize,
}

impl Read for MockPipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let capacity = buffer.len().min(self.max_read_bytes);
        let read_count = self.data.read(&mut buffer[..capacity])?;
        assert!(read_count > 0, "the reader blocked although a complete sequence was buffered");
        Ok(read_count)
    }
}

#[test]
fn reader_yields_complete_sequence_without_blocking() {
    let options = ReadOptions::default();
    let vocabulary = read_corpus("a.txt", "a A\n", &options).unwrap().vocabulary;
    for (input, token_count) in
        [("a\n\n", 1), ("a\r\nlonger\r\n \r\n", 2), ("a\n\nunfinished\n", 1)]
    {
        for max_read_bytes in [1, 2, 1000] {
            let pipe = MockPipe { data: Cursor::new(input), max_read_bytes };
            let block = Reader::new("pipe", pipe, &vocabulary, &options).unwrap().next().unwrap();
            let mut batch = Batch::default();
            batch.parse(&block.unwrap()).unwrap();
            assert_eq!(
                (batch.len(), batch.get_token_count(), batch.get_line(0)),
                (1, token_count, &b"a"[..])
            );
        }
    }
}

#[test]
fn encoding_is_independent_of_thread_count_block_boundaries_and_cache_resets() {
    // Enough distinct pairs to overflow the encoder's cache, and one sequence longer than a block.
    let format_row = |token: u64| {
        let terminator = if token.is_multiple_of(17) && token > 20_000 { "\n" } else { "" };
        format!("w{} p{} L{}\n{terminator}", token * token % 60_013, token % 7, token * token % 5)
    };
    let content: String = (0..120_000).map(format_row).collect();
    let template =
        "U:%x[0,0]\nU:%x[-1,0]%x[0,1]\nU:%x[0,0]%x[1,1]%x[2,0]\nU:%x[-2,0]%x[2,0]\nB:%x[0,1]";
    let options = make_template_options(template);
    let read_with_threads = |thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| read_corpus("a.txt", &content, &options).unwrap())
    };
    let corpus = read_with_threads(1);
    assert!(corpus == read_with_threads(2) && corpus == read_with_threads(5));

    let (mut encoder, mut batch) = (Encoder::new(&corpus.vocabulary), Batch::default());
    let mut sequences = Sequences::default();
    for block in Reader::new("a", Cursor::new(content), &corpus.vocabulary, &options).unwrap() {
        batch.parse(&block.unwrap()).unwrap();
        sequences.append(encoder.encode(&batch).unwrap());
    }
    assert!(sequences == corpus.sequences);
}
