//! Compares a [`Tagger`], which merges template lines, with the `f64` backend on attribute ids.

use chaincrf::backend::Scalar;
use chaincrf::corpus::{Batch, CorpusBuilder, Dialect, ReadOptions, Template};
use chaincrf::decode::{Forcing, Request, Tagger};
use chaincrf::model::{Model, ModelKind, Pairs, Settings, Space};
use chaincrf::random::Random;

use crate::assert_near;

const WORDS: [&str; 8] = ["The", "the", "cat", "Cats", "sat", "1998", "-", "unseen"];

/// Builds a model with random weights, which has seen every word but the last.
fn build_model(template: &Template, kind: ModelKind, label_count: usize) -> Model {
    let options = ReadOptions { template: Some(template.clone()), ..ReadOptions::default() };
    let (mut builder, random) = (CorpusBuilder::new(&options), &mut Random::new(1, 0));
    let rows = (0..100).map(|_| [WORDS[random.next_below(7)], ["1.5", "-2"][random.next_below(2)]]);
    builder.push_rows(rows, (0..100).map(|index| format!("L{}", index % label_count))).unwrap();
    let corpus = builder.finish().unwrap();
    let vocabulary = &corpus.vocabulary;
    let layout = Space { kind, features: Pairs::Seen, ..Space::default() }
        .build_layout(
            &corpus.sequences,
            label_count,
            vocabulary.nodes.len(),
            vocabulary.edges.len(),
        )
        .unwrap();
    let weights = Vec::from_iter(
        (0..layout.get_weight_count()).map(|_| 4.0 * random.next_f64() as f32 - 2.0),
    );
    Model::new(vocabulary, &layout, &weights, Settings::default()).unwrap()
}

#[test]
fn merged_lines_match_the_f64_backend() {
    let (mut batch, random) = (Batch::default(), &mut Random::new(2, 0));
    for token_count in [1, 9, 2, 12] {
        batch.push_rows((0..token_count).map(|_| [WORDS[random.next_below(8)], "1.5"])).unwrap();
        batch.set_labels((0..token_count).map(|t| if t % 3 == 1 { "L1" } else { "_" })).unwrap();
    }
    let residual_lines = "U0:%x[0,0]\nU1:%lower[1,0]\nU2:%x[@1,0]\nU3:%value[0,1]\nB\nB4:%x[0,1]\n";
    let templates =
        [Template::make_builtin(2), Template::parse(residual_lines, Dialect::Native).unwrap()];
    for template in &templates {
        for (kind, label_count) in
            [(ModelKind::Crf, 3), (ModelKind::Memm, 9), (ModelKind::Crf, 41), (ModelKind::Crf, 70)]
        {
            let model = build_model(template, kind, label_count);
            let make_tagger = || Tagger::new(&model).unwrap();
            let taggers = [make_tagger(), make_tagger().with_backend(Scalar).unwrap()];
            for forcing in [Forcing::Free, Forcing::Conditioned] {
                let request = Request { forcing, marginals: true, ..Request::default() };
                let [actual, expected] = taggers.each_ref().map(|tagger| {
                    tagger.decode(&batch, &request, |tagged| tagged.decoded.clone()).unwrap()
                });
                for (actual, expected) in actual.iter().zip(&expected) {
                    let [actual_path, expected_path] =
                        [actual, expected].map(|it| it.get_best_path());
                    assert_eq!(actual_path.labels, expected_path.labels);
                    // Scores reach about 100, and are summed in f32.
                    assert_near(actual_path.score, expected_path.score, 1e-4);
                    for t in 0..expected_path.labels.len() {
                        for (&actual, &expected) in
                            actual.get_marginals(t).iter().zip(expected.get_marginals(t))
                        {
                            assert_near(actual, expected.into(), 1e-5);
                        }
                    }
                }
            }
        }
    }
}
