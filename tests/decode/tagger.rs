//! Tests of [`Tagger`] on in-memory input, on streams, and through a backend.

use std::fmt::Write as _;
use std::io::{self, Cursor, Write};

use chaincrf::backend::Scalar;
use chaincrf::corpus::{
    Batch, CorpusBuilder, Dialect, LabelledCorpus, Marker, ReadOptions, Reader, Template,
};
use chaincrf::decode::{
    Decoder, Forcing, Printer, Request, ScoreSource, Sink, TaggedSequence, Tagger,
};
use chaincrf::labels::Scheme;
use chaincrf::model::{Model, Pairs, Settings, Space};
use chaincrf::random::Random;

use crate::assert_near;

const WORDS: [&str; 6] = ["a", "b", "c", "d", "e", "unseen"];
const LABELS: [&str; 4] = ["O", "B-X", "I-X", "B-UNSEEN"];

/// Builds a model with edge attributes. Its weights are multiples of 1/64, so `f32` sums are exact.
fn build_model() -> Model {
    let template = Template::parse("U0:%x[0,0]\nU1:%x[-1,0]\nB\nB2:%x[0,0]\n", Dialect::Native);
    let options = ReadOptions { template: Some(template.unwrap()), ..ReadOptions::default() };
    let mut builder = CorpusBuilder::new(&options);
    builder
        .push_rows(WORDS[..5].iter().map(|word| [word]), LABELS[..3].iter().cycle().take(5))
        .unwrap();
    let corpus = builder.finish().unwrap();
    let (vocabulary, random) = (&corpus.vocabulary, &mut Random::new(1, 0));
    let space = Space { features: Pairs::All, ..Space::default() };
    let layout = space
        .build_layout(&corpus.sequences, 3, vocabulary.nodes.len(), vocabulary.edges.len())
        .unwrap();
    let weights: Vec<_> = (0..layout.get_weight_count())
        .map(|_| random.next_below(128) as f32 / 64.0 - 1.0)
        .collect();
    Model::new(vocabulary, &layout, &weights, Settings::default()).unwrap()
}

/// Generates labelled text that spans several blocks. Also returns the words of each sequence.
fn generate_text() -> (String, Vec<Vec<[&'static str; 1]>>) {
    let (random, mut text, mut sequences) = (&mut Random::new(2, 0), String::new(), Vec::new());
    for sequence_index in 0..12_000 {
        text += if sequence_index % 100 == 0 { "-DOCSTART- O\n\n" } else { "" };
        let words: Vec<_> =
            (0..1 + random.next_below(9)).map(|_| [WORDS[random.next_below(6)]]).collect();
        words
            .iter()
            .for_each(|[word]| writeln!(text, "{word} {}", LABELS[random.next_below(4)]).unwrap());
        text.push('\n');
        sequences.push(words);
    }
    (text + "-DOCSTART- O\n", sequences)
}

#[derive(Clone)]
struct LinePrinter;

impl Printer for LinePrinter {
    fn print_sequence(
        &mut self,
        tagged: &TaggedSequence<'_>,
        out: &mut Sink<'_>,
    ) -> io::Result<()> {
        for path in tagged.decoded.paths() {
            path.labels
                .iter()
                .try_for_each(|&label| out.write_all(tagged.get_label_name(label)))?;
            path.token_scores.iter().try_for_each(|score| write!(out, " {}", score + 0.0))?;
            writeln!(out)?;
        }
        Ok(())
    }

    fn print_marker(&mut self, _: Marker<'_>, out: &mut Sink<'_>) -> io::Result<()> {
        writeln!(out, "marker")
    }
}

fn make_reader(tagger: &Tagger, text: &str) -> Reader {
    let (vocabulary, options) = (tagger.get_model().get_vocabulary(), ReadOptions::default());
    Reader::new("text", Cursor::new(text.to_owned()), vocabulary, &options).unwrap()
}

/// Tags `text` on `thread_count` threads. Returns the output and the error message, if any.
fn run_stream(
    tagger: &Tagger,
    text: &str,
    request: &Request,
    thread_count: usize,
) -> (String, Option<String>) {
    let (pool, mut out) = (rayon::ThreadPoolBuilder::new().num_threads(thread_count), Vec::new());
    let run = || tagger.stream(make_reader(tagger, text), request, LinePrinter, &mut out).err();
    let error = pool.build().unwrap().install(run);
    (String::from_utf8(out).unwrap(), error.map(|error| error.to_string()))
}

#[test]
fn stream_output_matches_single_calls_in_order() {
    let (tagger, (text, sequences)) = (Tagger::new(&build_model()).unwrap(), generate_text());
    let mut expected = String::new();
    for (sequence_index, words) in sequences.iter().enumerate() {
        expected += if sequence_index % 100 == 0 { "marker\n" } else { "" };
        expected += &(tagger.tag(words).unwrap().concat() + "\n");
    }
    expected += "marker\n";
    for thread_count in [1, 5] {
        assert!(
            run_stream(&tagger, &text, &Request::default(), thread_count)
                == (expected.clone(), None)
        );
    }
}

#[test]
fn output_larger_than_buffer_stays_in_order() {
    let (tagger, text) =
        (Tagger::new(&build_model()).unwrap(), "a\nb\nc\nd\ne\n\nb\nb\na\nd\nc\n\n".repeat(7000));
    let request = Request { paths: 60, ..Request::default() };
    let [sequential, parallel] =
        [1, 3].map(|thread_count| run_stream(&tagger, &text, &request, thread_count));
    assert!(sequential.0.len() > 8 << 20 && sequential == parallel);
}

#[test]
fn stream_reports_first_invalid_line() {
    let (tagger, (text, _)) = (Tagger::new(&build_model()).unwrap(), generate_text());
    let invalid_text = format!("{text}\na b c d\n\n{text}\na b c\n");
    let [sequential, parallel] = [1, 5]
        .map(|thread_count| run_stream(&tagger, &invalid_text, &Request::default(), thread_count));
    let expected_location = format!("text:{}:", text.lines().count() + 2);
    assert!(sequential == parallel && sequential.1.unwrap().starts_with(&expected_location));
}

/// Collects the labels of each best path, and all the numbers of its result.
#[derive(Clone, Default)]
struct PathCollector(Vec<(Vec<u32>, Vec<f64>)>);

impl Printer for PathCollector {
    fn print_sequence(&mut self, tagged: &TaggedSequence<'_>, _: &mut Sink<'_>) -> io::Result<()> {
        let (decoded, path) = (tagged.decoded, tagged.decoded.get_best_path());
        let marginals = (0..path.labels.len()).flat_map(|t| decoded.get_marginals(t));
        let numbers = path.token_scores.iter().chain(marginals).map(|&number| f64::from(number));
        let numbers =
            numbers.chain([path.score]).chain(path.probability).chain(decoded.get_log_z());
        self.0.push((path.labels.to_vec(), numbers.collect()));
        Ok(())
    }
}

/// Requires `load`, which moves a tagger to a backend, to change no result and no error.
fn assert_backend_matches_cpu(load: impl Fn(Tagger) -> Tagger) {
    let (model, (text, _)) = (build_model(), generate_text());
    let text = &text[..text[..4000].rfind("\n\n").unwrap()];
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    for scheme in [None, Some(Scheme::Bio)] {
        let make_tagger = || Tagger::with_scheme(&model, scheme).unwrap();
        let taggers = [make_tagger(), load(make_tagger())];
        for forcing in [Forcing::Free, Forcing::Conditioned, Forcing::PathsOnly] {
            for (posterior, marginals) in [(false, false), (false, true), (true, true)] {
                let request = Request {
                    spans: false,
                    forcing,
                    posterior,
                    marginals,
                    scores: true,
                    probabilities: true,
                    paths: 1,
                };
                // Some sequences of `text` have forced labels that the scheme does not allow.
                for text in [text, &text.replace("I-X", "_")] {
                    let [expected, actual] = taggers.each_ref().map(|tagger| {
                        let run = || {
                            tagger.stream(
                                make_reader(tagger, text),
                                &request,
                                PathCollector::default(),
                                io::sink(),
                            )
                        };
                        pool.install(run)
                            .map(|mut printers| printers.remove(0).0)
                            .map_err(|error| error.to_string())
                    });
                    assert_eq!(
                        actual.as_ref().map(Vec::len),
                        expected.as_ref().map(Vec::len),
                        "{request:?}"
                    );
                    for (actual, expected) in actual.iter().flatten().zip(expected.iter().flatten())
                    {
                        assert_eq!(
                            (&actual.0, actual.1.len()),
                            (&expected.0, expected.1.len()),
                            "{request:?}"
                        );
                        assert!(
                            actual.1.iter().zip(&expected.1).all(|(a, b)| (a - b).abs() < 1e-4),
                            "{request:?}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn scalar_backend_matches_cpu_with_every_request() {
    assert_backend_matches_cpu(|tagger| tagger.with_backend(Scalar).unwrap());
}

#[cfg(feature = "gpu")]
#[test]
fn gpu_backend_matches_cpu_with_every_request() {
    use chaincrf::backend::gpu::{Gpu, Options};
    for gpu in crate::adapter::unwrap_or_skip(Gpu::open(&Options {
        allow_software: true,
        ..Options::default()
    })) {
        assert_backend_matches_cpu(|tagger| tagger.with_backend(gpu.clone()).unwrap());
        // More threads than the model has workspaces, on several blocks.
        let (model, text) = (build_model(), generate_text().0.repeat(6));
        let (cpu_tagger, request) = (Tagger::new(&model).unwrap(), Request::default());
        let gpu_tagger = Tagger::new(&model).unwrap().with_backend(gpu).unwrap();
        assert!(
            run_stream(&gpu_tagger, &text, &request, 6)
                == run_stream(&cpu_tagger, &text, &request, 1)
        );
    }
}

#[test]
fn decoder_evaluation_matches_file_evaluation() {
    let (model, path) = (build_model(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&path, generate_text().0).unwrap();
    let options = ReadOptions::default();
    let streamed = Tagger::new(&model).unwrap().evaluate(&path, &options).unwrap();
    let data = LabelledCorpus::read(&path, model.get_vocabulary(), &options).unwrap();
    let decoder = Decoder::new(model.get_layout(), model.get_weights(), None).unwrap();
    assert_eq!(decoder.evaluate(&data).unwrap(), streamed);
    assert_eq!((streamed.sequence_count, streamed.labels["B-UNSEEN"].recall), (12_000, 0.0));
}

#[test]
fn explanation_terms_sum_to_log_probability_difference() {
    let (tagger, rows) = (Tagger::new(&build_model()).unwrap(), [["b"], ["c"], ["e"]]);
    let (mut batch, request) =
        (Batch::default(), Request { marginals: true, ..Request::default() });
    batch.push_rows(rows).unwrap();
    for t in 0..3 {
        let explanation =
            tagger.decode(&batch, &request, |tagged| tagged.explain_token(t)).unwrap();
        let explanation = explanation[0].as_ref().unwrap();
        let (mut path, mut labelled_batch) = (tagger.tag(rows).unwrap(), Batch::default());
        for label in explanation.labels {
            path[t] = &tagger.get_label_names()[label as usize];
            labelled_batch.push_rows(rows).unwrap();
            labelled_batch.set_labels(&path).unwrap();
        }
        let log_probabilities = tagger.log_probabilities(&labelled_batch).unwrap();
        let score_difference: f64 =
            explanation.terms.iter().map(|term| term.scores[0] - term.scores[1]).sum();
        assert_near(score_difference, log_probabilities[0] - log_probabilities[1], 1e-6);
        assert!(score_difference > 0.0);
        assert_eq!(explanation.terms.iter().any(|term| term.source == ScoreSource::Start), t == 0);
    }
}
