//! Small models with seeded random weights, and their decoding results.

use chaincrf::corpus::{Batch, Corpus, CorpusBuilder, Dialect, ReadOptions, Template};
use chaincrf::decode::{Request, Tagger};
use chaincrf::model::{Model, ModelKind, Pairs, Settings, Space};
use chaincrf::random::Random;

/// Includes words that collide, wholly or partly, with boundary markers or generated template
/// lines.
pub const WORDS: [&str; 10] =
    ["a", "b", "É", "a/b", "7", "_B-1", "x_B+1", "_bias", "_chain", "ing"];

pub type Rows = Vec<[&'static str; 2]>;

/// Generates `sequence_count` sequences of 1 to 7 rows with two columns.
pub fn generate_sequences(
    random: &mut Random,
    words: &[&'static str],
    sequence_count: usize,
) -> Vec<Rows> {
    let mut generate_sequence = |_| {
        let length = 1 + random.next_below(7);
        (0..length).map(|_| [0, 1].map(|_| words[random.next_below(words.len())])).collect()
    };
    (0..sequence_count).map(&mut generate_sequence).collect()
}

fn build_random_model(corpus: &Corpus, space: Space, random: &mut Random) -> Model {
    let Corpus { sequences, vocabulary } = corpus;
    let transitions = space.transitions.filter(|_| vocabulary.has_transitions());
    let space = Space { transitions, ..space };
    let layout =
        space.build_layout(sequences, 3, vocabulary.nodes.len(), vocabulary.edges.len()).unwrap();
    let sample_weight =
        |_| if random.next_below(4) == 0 { 0.0 } else { random.next_f64() as f32 * 2.0 - 1.0 };
    let weights = Vec::from_iter((0..layout.get_weight_count()).map(sample_weight));
    Model::new(vocabulary, &layout, &weights, Settings { space, ..Settings::default() }).unwrap()
}

pub fn make_space(kind: ModelKind, boundaries: bool) -> Space {
    Space { kind, features: Pairs::All, boundaries, ..Space::default() }
}

fn cycle_labels(start_index: usize, label_count: usize) -> impl Iterator<Item = &'static str> {
    ["N", "V", "O"].into_iter().cycle().skip(start_index).take(label_count)
}

pub fn build_template_model(
    template: &str,
    dialect: Dialect,
    space: Space,
    words: &[&'static str],
    seed: u64,
) -> Model {
    let (template, random) =
        (Some(Template::parse(template, dialect).unwrap()), &mut Random::new(seed, 0));
    let mut builder = CorpusBuilder::new(&ReadOptions { template, ..ReadOptions::default() });
    for (sequence_index, rows) in generate_sequences(random, words, 12).into_iter().enumerate() {
        builder.push_rows(&rows, cycle_labels(sequence_index, rows.len())).unwrap();
    }
    build_random_model(&builder.finish().unwrap(), space, random)
}

fn to_items(rows: &Rows) -> impl Iterator<Item = [(&str, f32); 2]> {
    rows.iter().map(|row| [(row[0], 1.0), (row[1], -0.5)])
}

/// Builds a model of items with real values.
pub fn build_item_model(space: Space, seed: u64) -> Model {
    let (mut builder, random) =
        (CorpusBuilder::new(&ReadOptions::default()), &mut Random::new(seed, 0));
    for (sequence_index, rows) in generate_sequences(random, &WORDS, 12).iter().enumerate() {
        builder.push_items(to_items(rows), cycle_labels(sequence_index, rows.len())).unwrap();
    }
    build_random_model(&builder.finish().unwrap(), space, random)
}

/// Computes the marginals, the best path's score and log Z of each sequence, concatenated.
pub fn compute_results(model: &Model, sequences: &[Rows]) -> Vec<f64> {
    let mut batch = Batch::default();
    for rows in sequences {
        match model.get_vocabulary().template {
            Some(_) => batch.push_rows(rows).unwrap(),
            None => batch.push_items(to_items(rows)).unwrap(),
        }
    }
    let request = Request { marginals: true, ..Request::default() };
    let results = Tagger::new(model).unwrap().decode(&batch, &request, |tagged| {
        let marginals = (0..tagged.get_token_count())
            .flat_map(|t| tagged.decoded.get_marginals(t))
            .map(|&marginal| f64::from(marginal));
        Vec::from_iter(
            marginals
                .chain([tagged.decoded.get_best_path().score, tagged.decoded.get_log_z().unwrap()]),
        )
    });
    results.unwrap().concat()
}
