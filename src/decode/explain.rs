//! Model inspection: the largest weights, and the score terms of a token's label.

use super::TaggedSequence;
use crate::corpus::{Encoder, Rows};
use crate::model::Table;

/// One weight of a [`Table`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Weight {
    /// The row index: for the node and edge tables, the attribute id.
    pub row: usize,
    /// The cell index: a label id, or `previous * Y + next`.
    pub cell: usize,
    /// The value of the weight.
    pub value: f32,
}

/// Returns the `max_count` nonzero weights of `table` with the largest magnitude among those that
/// satisfy `predicate`, in descending order of magnitude.
pub fn find_largest_weights(
    table: &Table,
    weights: &[f32],
    max_count: usize,
    predicate: impl Fn(&Weight) -> bool,
) -> Vec<Weight> {
    let (mut largest, mut threshold) = (Vec::new(), 0.0);
    let sort_and_truncate = |largest: &mut Vec<Weight>| {
        largest.sort_by(|a, b| b.value.abs().total_cmp(&a.value.abs()));
        largest.truncate(max_count);
    };
    for row in 0..table.get_row_count() {
        for (cell, index) in table.get_row(row).iter_entries() {
            let weight = Weight { row, cell, value: weights[index] };
            if weight.value.abs() > threshold && predicate(&weight) {
                largest.push(weight);
            }
        }
        if largest.len() / 2 > max_count {
            sort_and_truncate(&mut largest);
            threshold = largest.last().map_or(f32::INFINITY, |weight| weight.value.abs());
        }
    }
    sort_and_truncate(&mut largest);
    largest
}

/// The origin of one term of a label's score.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScoreSource {
    /// The token's node attribute with this id.
    Attribute(u32),
    /// The start weight, for the first token of a sequence.
    Start,
    /// The end weight, for the last token of a sequence.
    End,
    /// The transition from the previous token's label: the transition-table weight (`None`), or the
    /// weight of the edge attribute with this id.
    IncomingTransition(Option<u32>),
    /// The transition to the next token's label, with the id as in `IncomingTransition`.
    OutgoingTransition(Option<u32>),
}

/// The contribution of one source to the scores of two labels.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ScoreTerm {
    /// The origin of the term.
    pub source: ScoreSource,
    /// The attribute value times the weight, for each of [`Explanation::labels`].
    pub scores: [f64; 2],
}

/// The score terms of one token's label, with the labels of the adjacent tokens fixed.
#[derive(Debug, Clone, PartialEq)]
pub struct Explanation {
    /// The predicted label, and the alternative label with the highest marginal.
    pub labels: [u32; 2],
    /// The terms that are nonzero for either label, in descending order of the absolute difference
    /// between their two scores.
    pub terms: Vec<ScoreTerm>,
}

impl TaggedSequence<'_> {
    /// Returns the display name of `source`, which must be from the explanation of token `t`.
    pub fn describe_source(&self, t: usize, source: ScoreSource) -> Vec<u8> {
        let (vocabulary, path) = (self.model.get_vocabulary(), self.decoded.get_best_path().labels);
        let describe_transition = |prefix: &[u8], neighbour: usize, edge: Option<u32>| {
            let edge = edge.map_or(Vec::new(), |id| [b" ", vocabulary.edges.get(id)].concat());
            [prefix, self.get_label_name(path[neighbour]), b")", &edge].concat()
        };
        match source {
            ScoreSource::Attribute(id) => vocabulary.nodes.get(id).into(),
            ScoreSource::Start => "(start)".into(),
            ScoreSource::End => "(end)".into(),
            ScoreSource::IncomingTransition(edge) => describe_transition(b"(after ", t - 1, edge),
            ScoreSource::OutgoingTransition(edge) => describe_transition(b"(before ", t + 1, edge),
        }
    }

    /// Explains the label of token `t` on the best path. Returns `None` if `t` is out of range, if
    /// marginals were not requested, or if the attribute ids of the batch do not fit in memory.
    pub fn explain_token(&self, t: usize) -> Option<Explanation> {
        let (path, marginals) =
            (self.decoded.get_best_path().labels, self.decoded.get_marginals(t));
        let (predicted, label_count) = (*path.get(t)? as usize, marginals.len());
        let sort_key = |label: usize| (label != predicted, marginals[label].to_bits());
        let labels = [predicted, (0..label_count).rev().max_by_key(|&label| sort_key(label))?];

        let (layout, weights) = (self.model.get_layout(), self.model.get_weights());
        let encode_batch = || {
            Encoder::new(self.model.get_vocabulary()).encode_attributes(self.batch).ok().cloned()
        };
        let sequences = self.encoded_batch.get_or_init(encode_batch).as_ref()?;
        let (token, mut terms) = (self.token_range.start + t, Vec::new());
        let mut add_term = |source, table: &Table, row, value: f32, cells: [usize; 2]| {
            let get_weight = |cell| {
                table.get_row(row).find_weight_index(cell).map_or(0.0, |index| weights[index])
            };
            let scores = cells.map(|cell| f64::from(value) * f64::from(get_weight(cell)));
            terms.extend((scores != [0.0; 2]).then_some(ScoreTerm { source, scores }));
        };
        for (id, value) in sequences.nodes.iter_row(token) {
            add_term(ScoreSource::Attribute(id as u32), layout.get_node_table(), id, value, labels);
        }
        let previous =
            t.checked_sub(1).map(|t| labels.map(|label| path[t] as usize * label_count + label));
        let next =
            path.get(t + 1).map(|&next| labels.map(|label| label * label_count + next as usize));
        let sides: [(fn(_) -> _, _, _); 2] = [
            (ScoreSource::IncomingTransition, previous, ScoreSource::Start),
            (ScoreSource::OutgoingTransition, next, ScoreSource::End),
        ];
        for (side, (make_source, cells, boundary)) in sides.into_iter().enumerate() {
            let Some(cells) = cells else {
                add_term(boundary, layout.get_boundary_table(), side, 1.0, labels);
                continue;
            };
            add_term(make_source(None), layout.get_transition_table(), 0, 1.0, cells);
            for (id, value) in
                sequences.edges.iter().flat_map(|rows| Rows::iter_row(rows, token + side))
            {
                add_term(make_source(Some(id as u32)), layout.get_edge_table(), id, value, cells);
            }
        }
        let score_difference = |term: &ScoreTerm| (term.scores[0] - term.scores[1]).abs();
        terms.sort_by(|a, b| score_difference(b).total_cmp(&score_difference(a)));
        Some(Explanation { labels: labels.map(|label| label as u32), terms })
    }
}
