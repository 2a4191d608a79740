//! Compares merged scores with `f64` sums over the attributes of the general expander.

use super::*;
use crate::corpus::{CorpusBuilder, Dialect, Encoder, ReadOptions, Sequences, Template};
use crate::model::{Pairs, Settings, Space};
use crate::random::Random;

/// Has every kind of group, and lines that cannot be merged.
const NATIVE_TEMPLATE: &str = "Ubias\nU0:%x[0,0]\nU0:%x[0,0]\nU1:%lower[-2,0]\nU2:%lower[1,0]\n\
    U3:%Suffix[0,0,2]/%shape[0,0]\nU4:%x[-1,0]/%x[0,0]\nU5:%x[1,0]/%x[0,0]\nU6:%x[0,0]%x[3,1]\n\
    U7:%shape[-1,0]/%shape[0,0]/%shape[1,0]\nU8:%x[0,1]/%x[1,1]/%x[2,1]/%lower[2,0]\n\
    U9:%x[-1,1]/%x[-1,1]/%x[-8,1]\nUa:%x[0,1]%x[1,1]%x[2,1]%x[3,1]%x[4,1]\nUb:%x[9,1]\n\
    Uc:%x[@1,1]\n*d:%x[0,1]\nB\n";

/// The last line's match can overrun its field, which truncates the attribute's name.
const WAPITI_TEMPLATE: &str =
    "u:%x[-5,0]\nu:%X[0,0]\nu2:%t[1,0,\"^\\u\"]/%x[0,1]\nb\nu3:%m[0,0,\"a*b?$\"]/%x[0,1]\n";

const SYLLABLES: [&str; 8] =
    ["a", "B", "b/", "7", "ë", "e\u{308}", "_B-1", "sixteen-bytes-or-more"];

/// Generates sequences of two columns. One is longer than a tile, and one is empty if `has_empty`.
fn generate_rows(random: &mut Random, has_empty: bool) -> Vec<Vec<[String; 2]>> {
    let lengths = [1, 2, usize::from(!has_empty), 17, MAX_TILE_POSITIONS + 9, 1, 3, 30];
    let mut generate_row = |_| {
        let word = (0..=random.next_below(3)).map(|_| SYLLABLES[random.next_below(8)]).collect();
        [word, random.next_below(3).to_string()]
    };
    lengths.iter().map(|&length| (0..length).map(&mut generate_row).collect()).collect()
}

/// Builds a model with random weights for the seen pairs, so it has dense and sparse rows.
fn build_model(template: Template, label_count: usize, random: &mut Random) -> Model {
    let mut builder =
        CorpusBuilder::new(&ReadOptions { template: Some(template), ..ReadOptions::default() });
    let mut labels = (0..label_count).cycle().map(|label| label.to_string());
    for rows in generate_rows(random, false) {
        builder.push_rows(&rows, labels.by_ref().take(rows.len())).unwrap();
    }
    let corpus = builder.finish().unwrap();
    let Vocabulary { nodes, edges, .. } = &corpus.vocabulary;
    let layout = Space { features: Pairs::Seen, ..Space::default() }
        .build_layout(&corpus.sequences, label_count, nodes.len(), edges.len())
        .unwrap();
    let weights =
        Vec::from_iter((0..layout.get_weight_count()).map(|_| random.next_f64() as f32 - 0.5));
    Model::new(&corpus.vocabulary, &layout, &weights, Settings::default()).unwrap()
}

fn build_batch(sequences: &[Vec<[String; 2]>]) -> Batch {
    let mut batch = Batch::default();
    sequences.iter().for_each(|rows| batch.push_rows(rows).unwrap());
    batch
}

/// Returns the `[T, Y]` node scores of `sequences`.
fn sum_attributes(model: &Model, sequences: &Sequences) -> Vec<f64> {
    let label_count = model.get_layout().get_label_count();
    let mut scores = vec![0.0; sequences.get_token_count() * label_count];
    for (token, scores) in scores.chunks_mut(label_count).enumerate() {
        for (id, _) in sequences.nodes.iter_row(token) {
            for (label, index) in model.get_layout().get_node_table().get_row(id).iter_entries() {
                scores[label] += f64::from(model.get_weights()[index]);
            }
        }
    }
    scores
}

/// Returns the `[T, Y]` merged scores of `batch`.
fn compute_merged_scores(scorer: &mut MergedScorer, batch: &Batch) -> Vec<f32> {
    let RowShape { label_count, stride, .. } = scorer.merged.shape;
    let mut scores = Vec::new();
    scorer.begin_batch();
    for sequence_index in 0..batch.len() {
        let mut nodes = vec![0.0; batch.get_token_range(sequence_index).len() * stride];
        scorer.score_sequence(batch, sequence_index, &mut nodes);
        nodes.chunks(stride).for_each(|row| scores.extend(&row[..label_count]));
    }
    scores
}

#[test]
fn merged_and_residual_scores_add_up_to_the_general_expander() {
    let random = &mut Random::new(1, 0);
    for (text, dialect) in [(NATIVE_TEMPLATE, Dialect::Native), (WAPITI_TEMPLATE, Dialect::Wapiti)]
    {
        for label_count in [1, 4, 9, 37, MAX_LABELS_FOR_FOLDING + 1] {
            let model = build_model(Template::parse(text, dialect).unwrap(), label_count, random);
            let batch = build_batch(&generate_rows(random, true));
            let score_with = |vocabulary: &Vocabulary| {
                sum_attributes(&model, Encoder::new(vocabulary).encode(&batch).unwrap())
            };
            let expected = score_with(model.get_vocabulary());
            for cpu in Cpu::detect_available() {
                let merged = MergedModel::new(cpu, &model).unwrap();
                let residual = score_with(merged.get_residual_vocabulary());
                assert_eq!(residual.iter().all(|&score| score == 0.0), dialect == Dialect::Wapiti);
                let actual = compute_merged_scores(&mut MergedScorer::new(&merged), &batch);
                assert_eq!(actual.len(), expected.len());
                for (index, expected) in expected.iter().enumerate() {
                    // At most 16 weights below 0.5 are summed in f32.
                    let error = f64::from(actual[index]) + residual[index] - expected;
                    assert!(error.abs() < 2e-6, "{label_count} labels, index {index}: {error}");
                }
            }
        }
    }
}

#[test]
fn scores_do_not_depend_on_the_cache_or_on_the_batch() {
    let random = &mut Random::new(2, 0);
    for label_count in [3, 22, MAX_LABELS_FOR_FOLDING + 1] {
        let template = Template::parse(NATIVE_TEMPLATE, Dialect::Native).unwrap();
        let merged =
            MergedModel::new(Cpu::new(), &build_model(template, label_count, random)).unwrap();
        let sequences = generate_rows(random, true);
        let expected =
            compute_merged_scores(&mut MergedScorer::new(&merged), &build_batch(&sequences));
        for cache_limit_bytes in [0, MAX_CACHE_BYTES] {
            let merged = MergedModel { tile_positions: 41, ..merged.clone() };
            let mut scorer = MergedScorer { cache_limit_bytes, ..MergedScorer::new(&merged) };
            compute_merged_scores(&mut scorer, &build_batch(&generate_rows(random, true)));
            let score_alone = |rows| compute_merged_scores(&mut scorer, &build_batch(rows));
            let actual = Vec::from_iter(sequences.chunks(1).flat_map(score_alone));
            assert!(actual == expected, "{label_count} labels, limit {cache_limit_bytes}");
        }
    }
}

#[test]
fn cache_stays_bounded_on_distinct_tokens() {
    let template = Template::parse(NATIVE_TEMPLATE, Dialect::Native).unwrap();
    let model = build_model(template, 9, &mut Random::new(3, 0));
    let (merged, cache_limit_bytes) = (MergedModel::new(Cpu::new(), &model).unwrap(), 256 << 10);
    let mut scorer = MergedScorer { cache_limit_bytes, ..MergedScorer::new(&merged) };
    for first_word in (0..5000).step_by(100) {
        let rows = (first_word..first_word + 100).map(|word| [word.to_string(), "0".into()]);
        compute_merged_scores(&mut scorer, &build_batch(&[rows.collect()]));
        assert!(
            scorer.keys.get_size_bytes() + scorer.rows.get_size_bytes() < 2 * cache_limit_bytes
        );
    }
}
