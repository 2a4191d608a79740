//! The bodies of the fuzz targets. Each parses its input and exercises the result.

use std::io::Cursor;
use std::sync::LazyLock;

use chaincrf::corpus::{
    Batch, Corpus, CorpusBuilder, Dialect, Encoder, Format, Gold, ReadOptions, Reader, Separator,
    Template, Vocabulary,
};
use chaincrf::decode::{Forcing, Request, Tagger};
use chaincrf::interop::{ModelFormat, export_model};
use chaincrf::model::{Model, Settings, Space};
use chaincrf::train::{Algorithm, CheckpointConfig, Options, Trainer};
use tempfile::NamedTempFile;

/// Inputs with more labels are skipped: their Y × Y transition tables are valid, but slow fuzzing.
const MAX_LABELS: usize = 64;

const ROWS: [[&str; 3]; 3] = [["a", "É", "7"], ["b", "_B-1", "x"], ["a", "b", "c"]];

/// Loads `bytes` as a model. A model that loads must tag without a panic, and each successful
/// export of it must load too.
pub fn fuzz_model(bytes: &[u8]) {
    let Ok(model) = Model::from_bytes(bytes) else { return };
    if model.get_layout().get_label_count() > MAX_LABELS {
        return;
    }
    if let Ok(tagger) = Tagger::new(&model) {
        let request = Request { paths: 3, marginals: true, scores: true, ..Request::default() };
        for text in ["a b c\nb a c\n\nb b b\n", "X\ta\tb:2\nY\tb\n", "ua b\nub b\n"] {
            if let Ok(reader) = Reader::new(
                "data",
                Cursor::new(text),
                model.get_vocabulary(),
                &ReadOptions::default(),
            ) {
                let mut batch = Batch::default();
                for block in reader.flatten() {
                    let _ =
                        batch.parse(&block).and_then(|()| tagger.decode(&batch, &request, |_| ()));
                }
            }
        }
    }
    for (format, _) in ModelFormat::NAMES {
        if let Ok(bytes) = export_model(&model, format) {
            // Folding the start and end weights into other weights can overflow f32, and loading
            // a native model does not check for duplicate names.
            if let Err(error) = Model::from_bytes(&bytes) {
                let message = error.to_string();
                assert!(
                    message.contains("not finite") || message.contains("duplicate name"),
                    "{format}: {message}"
                );
            }
        }
    }
}

/// Returns `body` followed by the checksum that terminates each native file format.
pub fn append_checksum(body: &[u8]) -> Vec<u8> {
    [body, &twox_hash::XxHash3_64::oneshot(body).to_le_bytes()].concat()
}

fn write_temp_file(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn make_trainer(algorithm_index: u8, max_iterations: usize) -> Trainer {
    let (algorithm, _) = Algorithm::NAMES[usize::from(algorithm_index) % Algorithm::NAMES.len()];
    let options = Options { algorithm, max_iterations: Some(max_iterations), ..Options::default() };
    Trainer { options, ..Trainer::default() }
}

/// Loads `bytes` as a compiled corpus. Training on a corpus that loads must not panic, and the
/// resulting model must load.
pub fn fuzz_corpus(bytes: &[u8]) {
    let Ok(corpus) = Corpus::read([write_temp_file(bytes)].iter(), &ReadOptions::default()) else {
        return;
    };
    if corpus.vocabulary.labels.len() <= MAX_LABELS
        && let Ok(trained) = make_trainer(bytes[bytes.len() - 1], 2).train(&corpus)
    {
        Model::from_bytes(&trained.model.to_bytes()).unwrap();
    }
}

/// Resumes training from a corrupted checkpoint. The first byte of `input` selects the algorithm.
/// The rest are four-byte edits: a little-endian `u16` offset and two bytes to write there.
pub fn fuzz_checkpoint(input: &[u8]) {
    fn make_checkpoint_trainer(
        algorithm_index: u8,
        max_iterations: usize,
        file: &NamedTempFile,
        resume: bool,
    ) -> Trainer {
        let checkpoint =
            Some(CheckpointConfig { path: file.path().into(), interval: Some(12), resume });
        Trainer { checkpoint, ..make_trainer(algorithm_index, max_iterations) }
    }
    static CORPUS: LazyLock<Corpus> = LazyLock::new(|| build_corpus(None).unwrap());
    static CHECKPOINT_BODIES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
        let make_body = |algorithm_index: usize| {
            let file = write_temp_file(b"");
            let mut trainer = make_checkpoint_trainer(algorithm_index as u8, 12, &file, false);
            trainer.checkpoint.as_mut().unwrap().interval = Some(1);
            trainer.train(&CORPUS).unwrap();
            let bytes = std::fs::read(&file).unwrap();
            bytes[..bytes.len() - 8].to_vec()
        };
        (0..Algorithm::NAMES.len()).map(make_body).collect()
    });
    let Some((&algorithm_index, edits)) = input.split_first() else { return };
    let mut body =
        CHECKPOINT_BODIES[usize::from(algorithm_index) % CHECKPOINT_BODIES.len()].clone();
    for &[low, high, first, second] in edits.as_chunks().0 {
        let offset = usize::from(u16::from_le_bytes([low, high])) % (body.len() - 1);
        body[offset..offset + 2].copy_from_slice(&[first, second]);
    }
    let file = write_temp_file(&append_checksum(&body));
    if let Ok(trained) = make_checkpoint_trainer(algorithm_index, 15, &file, true).train(&CORPUS) {
        Model::from_bytes(&trained.model.to_bytes()).unwrap();
    }
}

/// Builds a corpus of one sequence from [`ROWS`].
fn build_corpus(template: Option<Template>) -> Option<Corpus> {
    let is_templated = template.is_some();
    let mut builder = CorpusBuilder::new(&ReadOptions { template, ..ReadOptions::default() });
    match is_templated {
        true => builder.push_rows(ROWS, ["X", "Y", "X"]).ok()?,
        false => {
            builder.push_items(ROWS.map(|row| row.map(|name| (name, 1.0))), ["X", "Y", "X"]).ok()?
        }
    }
    builder.finish().ok()
}

/// Builds a model for [`ROWS`] whose weights are all 1.
fn build_model(template: Option<Template>) -> Option<Model> {
    let corpus = build_corpus(template)?;
    let Vocabulary { nodes, edges, .. } = &corpus.vocabulary;
    let layout =
        Space::default().build_layout(&corpus.sequences, 2, nodes.len(), edges.len()).unwrap();
    Some(
        Model::new(
            &corpus.vocabulary,
            &layout,
            &vec![1.0; layout.get_weight_count()],
            Settings::default(),
        )
        .unwrap(),
    )
}

/// Parses `text` in each dialect. A template that parses must round-trip through its stored lines.
pub fn fuzz_template(text: &[u8]) {
    for dialect in [Dialect::Native, Dialect::Wapiti, Dialect::Crfpp] {
        let Ok(template) = Template::parse(text, dialect) else { continue };
        assert_eq!(Template::from_lines(template.iter_lines(), dialect).unwrap(), template);
        if let Some(model) = build_model(Some(template)) {
            fuzz_model(&model.to_bytes());
        }
    }
}

/// Reads `input[2..]` as data in `format`. The bits of the first two bytes select the `ReadOptions`.
pub fn fuzz_reader(format: Format, input: &[u8]) {
    let Some((&option_bytes, text)) = input.split_first_chunk() else { return };
    let option_bits = u16::from_le_bytes(option_bytes);
    let is_bit_set = |index: u8| option_bits >> index & 1 == 1;
    let template = format
        .is_templated()
        .then(|| Template::parse("U:%x[0,0]/%x[-1,0]\nB:%x[1,0]\nB", Dialect::Native).unwrap());
    let model = build_model(template).unwrap();
    let options = ReadOptions {
        format: (format != Format::Columns || is_bit_set(0)).then_some(format),
        separator: is_bit_set(1).then_some(Separator::Tab),
        gold: [Gold::Optional, Gold::Required, Gold::Ignored, Gold::Required]
            [usize::from(option_bits >> 2 & 3)],
        partial_labels: is_bit_set(4),
        lenient: is_bit_set(5),
        isolated: is_bit_set(6),
        encoding: is_bit_set(7).then(|| "shift_jis".into()),
        comments: is_bit_set(8),
        sequence_column: is_bit_set(9).then(|| "0".into()),
        label_column: is_bit_set(10).then(|| if is_bit_set(11) { "K" } else { "1" }.into()),
        ..ReadOptions::default()
    };
    if is_bit_set(12) {
        let _ = Corpus::read([write_temp_file(text)].iter(), &options);
        return;
    }
    let Ok(reader) =
        Reader::new("data", Cursor::new(text.to_vec()), model.get_vocabulary(), &options)
    else {
        return;
    };
    let (mut batch, mut encoder) = (Batch::default(), Encoder::new(model.get_vocabulary()));
    let tagger = Tagger::new(&model).unwrap();
    let request = Request { forcing: Forcing::Conditioned, marginals: true, ..Request::default() };
    for block in reader.flatten() {
        if let Ok(sequences) = batch.parse(&block).and_then(|()| encoder.encode(&batch)) {
            model.get_layout().validate_sequences(sequences).unwrap();
            let _ = tagger.decode(&batch, &request, |tagged| tagged.get_markers(0).count());
        }
    }
}
