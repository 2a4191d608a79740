//! Seeded random models and sequences, stored both in a simple nested form and in the library's
//! flat form.

use chaincrf::corpus::{Rows, Sequences, UNKNOWN};
use chaincrf::model::{Layout, ModelKind, Pairs, Space, Table};
use chaincrf::random::Random;

/// Which cells of a table have a weight.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CellPattern {
    None,
    All,
    Seen,
    /// A third of the rows are dense; the others have random cells, independent of the labels.
    Mixed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Labelling {
    Full,
    /// Some sequences have tokens with several candidate labels or with no label.
    Partial,
    Absent,
}

/// The parameters of a generated case. Weights are multiples of `weight_step` and values are
/// multiples of ¼, so that with a large `weight_step` scores are exact in f32, and every backend
/// has the same ties.
#[derive(Debug, Clone, Copy)]
pub struct CaseConfig {
    pub kind: ModelKind,
    pub label_count: usize,
    pub attribute_count: usize,
    /// Every token starts with the attributes `0..dense_attribute_count`, as with an embedding.
    pub dense_attribute_count: usize,
    pub nodes: CellPattern,
    pub transitions: CellPattern,
    /// `CellPattern::None` means that tokens have no edge attributes.
    pub edges: CellPattern,
    pub has_boundaries: bool,
    pub has_values: bool,
    pub has_sequence_weights: bool,
    pub labelling: Labelling,
    pub weight_step: f64,
    /// Added to half of the node and boundary weights. Path scores then differ by either very large
    /// or very small amounts, which detects a backend that loses paths to underflow.
    pub node_offset: f64,
    /// Subtracted from half of the transition and edge weights.
    pub arc_offset: f64,
}

const EDGE_ATTRIBUTE_COUNT: usize = 5;

impl CaseConfig {
    pub fn with_defaults(label_count: usize) -> Self {
        Self {
            kind: ModelKind::Crf,
            label_count,
            attribute_count: 12,
            dense_attribute_count: 0,
            nodes: CellPattern::All,
            transitions: CellPattern::All,
            edges: CellPattern::None,
            has_boundaries: true,
            has_values: false,
            has_sequence_weights: false,
            labelling: Labelling::Full,
            weight_step: 1.0 / 64.0,
            node_offset: 0.0,
            arc_offset: 0.0,
        }
    }

    /// Enables sparse tables, edge attributes, values, sequence weights and partial labels.
    pub fn with_all_options(labels: usize) -> Self {
        Self {
            nodes: CellPattern::Mixed,
            edges: CellPattern::Mixed,
            has_values: true,
            has_sequence_weights: true,
            labelling: Labelling::Partial,
            ..Self::with_defaults(labels)
        }
    }
}

#[derive(Debug, Clone)]
pub struct Token {
    pub nodes: Vec<(usize, f64)>,
    pub edges: Vec<(usize, f64)>,
    /// Empty when every label is allowed.
    pub candidates: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct Sequence {
    pub tokens: Vec<Token>,
    pub weight: f64,
}

/// For each row of a table, its stored cells, each with the index of its weight.
type CellIndex = Vec<Vec<(usize, usize)>>;

/// One row of weights that scores one position.
pub struct RowOccurrence<'a> {
    pub entries: &'a [(usize, usize)],
    pub value: f64,
    /// Whether the row's cells are label pairs.
    pub on_arcs: bool,
}

pub struct Case {
    pub config: CaseConfig,
    pub data: Vec<Sequence>,
    pub weights: Vec<f64>,
    pub layout: Layout,
    pub sequences: Sequences,
    /// Transitions, boundaries, edges and nodes.
    tables: [CellIndex; 4],
}

/// Returns a random multiple of `step` in `[-limit, limit]`.
pub fn sample_multiple(random: &mut Random, step: f64, limit: f64) -> f64 {
    let step_count = (limit / step) as usize;
    f64::from(((random.next_below(2 * step_count + 1) as f64 - step_count as f64) * step) as f32)
}

pub fn to_f32(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// Returns `count` lengths below `max_length`, mostly short, including 0 and 1.
pub fn generate_mixed_lengths(count: usize, max_length: usize) -> Vec<usize> {
    let mut random = Random::new(count as u64, 0);
    let sample_length = |sequence_index| match sequence_index % 23 {
        3 => 0,
        5 => 1,
        _ => 2 + (random.next_f64().powi(3) * (max_length - 2) as f64) as usize,
    };
    (0..count).map(sample_length).collect()
}

/// Samples 0 to `max_count` attributes. The distribution is skewed to low ids, so that some repeat
/// within a token, and the last id never occurs.
fn sample_attributes(
    random: &mut Random,
    shape: &CaseConfig,
    id_count: usize,
    max_count: usize,
) -> Vec<(usize, f64)> {
    let count = random.next_below(max_count + 1);
    let sample_attribute = |_| {
        let id = (random.next_f64().powi(3) * (id_count - 1) as f64) as usize;
        (id, if shape.has_values { sample_multiple(random, 0.25, 2.0) } else { 1.0 })
    };
    (0..count).map(sample_attribute).collect()
}

fn generate_sequence(
    random: &mut Random,
    shape: &CaseConfig,
    length: usize,
    partial: bool,
) -> Sequence {
    let generate_token = |_| {
        let count = match shape.labelling {
            Labelling::Absent => 0,
            Labelling::Partial if partial => random.next_below(4),
            _ => 1,
        };
        let mut candidates: Vec<_> =
            (0..count).map(|_| random.next_below(shape.label_count)).collect();
        candidates.sort_unstable();
        candidates.dedup();
        let max_edge_count = if shape.edges == CellPattern::None { 0 } else { 2 };
        let mut nodes: Vec<_> = (0..shape.dense_attribute_count)
            .map(|id| (id, random.next_below(9) as f64 / 4.0 - 1.0))
            .collect();
        nodes.extend(sample_attributes(random, shape, shape.attribute_count, 5));
        Token {
            nodes,
            edges: sample_attributes(random, shape, EDGE_ATTRIBUTE_COUNT, max_edge_count),
            candidates,
        }
    };
    let tokens = (0..length).map(generate_token).collect();
    let weight = if shape.has_sequence_weights {
        [0.0, 0.5, 0.75, 1.0, 2.5][random.next_below(5)]
    } else {
        1.0
    };
    Sequence { tokens, weight }
}

/// Returns the cells that the labels use in each row of the transitions, the edges and the nodes.
fn collect_seen_cells(shape: &CaseConfig, data: &[Sequence]) -> [Vec<Vec<usize>>; 3] {
    let [mut transitions, mut edges, mut nodes] =
        [1, EDGE_ATTRIBUTE_COUNT, shape.attribute_count].map(|rows| vec![Vec::new(); rows]);
    for Sequence { tokens, .. } in data {
        for token in tokens {
            token.nodes.iter().for_each(|&(id, _)| nodes[id].extend(&token.candidates));
        }
        for pair in tokens.windows(2) {
            for from in &pair[0].candidates {
                for cell in pair[1].candidates.iter().map(|to| from * shape.label_count + to) {
                    transitions[0].push(cell);
                    pair[1].edges.iter().for_each(|&(id, _)| edges[id].push(cell));
                }
            }
        }
    }
    [transitions, edges, nodes]
}

/// Samples a table's cells, and assigns weight indices starting at `*next_weight`.
fn generate_table(
    random: &mut Random,
    cells: CellPattern,
    width: usize,
    mut rows: Vec<Vec<usize>>,
    next_weight: &mut usize,
) -> (CellIndex, Table) {
    let dense_row_count = match cells {
        CellPattern::All => rows.len(),
        CellPattern::Mixed => rows.len() / 3,
        CellPattern::None | CellPattern::Seen => 0,
    };
    let (mut index, mut starts, mut sparse_cells) = (Vec::new(), vec![0], Vec::new());
    for (row_index, row) in rows.iter_mut().enumerate() {
        if cells != CellPattern::Seen {
            let density = if cells == CellPattern::None { 0.0 } else { random.next_f64().powi(2) };
            *row = (0..width)
                .filter(|_| row_index < dense_row_count || random.next_f64() < density)
                .collect();
        }
        row.sort_unstable();
        row.dedup();
        if row_index >= dense_row_count {
            sparse_cells.extend(row.iter().map(|&cell| cell as u32));
            starts.push(sparse_cells.len() as u32);
        }
        index.push(row.iter().copied().zip(*next_weight..).collect());
        *next_weight += row.len();
    }
    (index, Table::new(width, dense_row_count, starts.into(), sparse_cells.into()).unwrap())
}

fn flatten_rows(lists: impl Iterator<Item = Vec<(usize, f64)>>, has_values: bool) -> Rows {
    let (mut starts, mut ids, mut values) = (vec![0], Vec::new(), Vec::new());
    for list in lists {
        ids.extend(list.iter().map(|&(id, _)| id as u32));
        values.extend(list.iter().map(|&(_, value)| value as f32));
        starts.push(ids.len() as u64);
    }
    Rows { starts: starts.into(), ids: ids.into(), values: has_values.then(|| values.into()) }
}

/// Converts `data` to the library's flat form.
pub fn flatten_sequences(shape: &CaseConfig, data: &[Sequence]) -> Sequences {
    let tokens = || data.iter().flat_map(|sequence| &sequence.tokens);
    let mut starts = vec![0];
    data.iter()
        .for_each(|sequence| starts.push(starts[starts.len() - 1] + sequence.tokens.len() as u64));
    let get_label = |token: &Token| {
        if let [label_id] = token.candidates[..] { label_id as u32 } else { UNKNOWN }
    };
    let get_candidate_set = |token: &Token| {
        token
            .candidates
            .iter()
            .filter(|_| get_label(token) == UNKNOWN)
            .map(|&label_id| (label_id, 1.0))
            .collect()
    };
    Sequences {
        starts: starts.into(),
        nodes: flatten_rows(tokens().map(|token| token.nodes.clone()), shape.has_values),
        edges: (shape.edges != CellPattern::None)
            .then(|| flatten_rows(tokens().map(|token| token.edges.clone()), shape.has_values)),
        labels: tokens().filter(|_| shape.labelling != Labelling::Absent).map(get_label).collect(),
        allowed: (shape.labelling == Labelling::Partial)
            .then(|| flatten_rows(tokens().map(get_candidate_set), false)),
        weights: shape
            .has_sequence_weights
            .then(|| data.iter().map(|sequence| sequence.weight as f32).collect()),
    }
}

impl Case {
    pub fn new(config: CaseConfig, lengths: &[usize]) -> Self {
        let random =
            &mut Random::new(config.label_count as u64, lengths.iter().sum::<usize>() as u64);
        let generate = |(sequence_index, &length)| {
            generate_sequence(random, &config, length, sequence_index % 3 != 2)
        };
        let data: Vec<_> = lengths.iter().enumerate().map(generate).collect();

        let (label_count, matrix_len) =
            (config.label_count, config.label_count * config.label_count);
        let [transitions, edges, nodes] = collect_seen_cells(&config, &data);
        let boundaries = if config.has_boundaries { CellPattern::All } else { CellPattern::None };
        let mut weights = Vec::new();
        let [transitions, boundaries, edges, nodes] = [
            (config.transitions, matrix_len, transitions, -config.arc_offset),
            (boundaries, label_count, vec![Vec::new(); 2], config.node_offset),
            (config.edges, matrix_len, edges, -config.arc_offset),
            (config.nodes, label_count, nodes, config.node_offset),
        ]
        .map(|(cells, width, rows, offset)| {
            let mut next_weight = weights.len();
            let table = generate_table(random, cells, width, rows, &mut next_weight);
            weights.resize_with(next_weight, || {
                sample_multiple(random, config.weight_step, 1.0)
                    + offset * random.next_below(2) as f64
            });
            table
        });
        Self {
            layout: Layout::new(config.kind, transitions.1, boundaries.1, edges.1, nodes.1)
                .unwrap(),
            tables: [transitions.0, boundaries.0, edges.0, nodes.0],
            sequences: flatten_sequences(&config, &data),
            config,
            data,
            weights,
        }
    }

    /// Returns the terms of the score at position `t`, as defined in `model::layout`.
    pub fn get_occurrences(&self, sequence: &Sequence, t: usize) -> Vec<RowOccurrence<'_>> {
        let [transitions, boundaries, edges, nodes] = &self.tables;
        let token = &sequence.tokens[t];
        let mut terms: Vec<_> =
            token.nodes.iter().map(|&(id, value)| (&nodes[id], value, false)).collect();
        if t == 0 {
            terms.push((&boundaries[0], 1.0, false));
        } else {
            terms.push((&transitions[0], 1.0, true));
            terms.extend(token.edges.iter().map(|&(id, value)| (&edges[id], value, true)));
        }
        if t == sequence.tokens.len() - 1 {
            terms.push((&boundaries[1], 1.0, false));
        }
        terms
            .into_iter()
            .map(|(entries, value, on_arcs)| RowOccurrence { entries, value, on_arcs })
            .collect()
    }
}

#[test]
fn feature_space_weight_count_matches_generated_case() {
    for label_count in [1, 7, 130] {
        for (cells, pairs) in [(CellPattern::Seen, Pairs::Seen), (CellPattern::All, Pairs::All)] {
            let shape = CaseConfig {
                nodes: cells,
                transitions: cells,
                edges: cells,
                ..CaseConfig::with_all_options(label_count)
            };
            let case = Case::new(shape, &generate_mixed_lengths(10, 12));
            let space = Space { features: pairs, transitions: Some(pairs), ..Space::default() };
            let layout = space.build_layout(
                &case.sequences,
                label_count,
                shape.attribute_count,
                EDGE_ATTRIBUTE_COUNT,
            );
            assert_eq!(layout.unwrap().get_weight_count(), case.weights.len(), "{shape:?}");
        }
    }
}
