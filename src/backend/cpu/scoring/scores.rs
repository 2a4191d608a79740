//! Computes the node and arc scores of a set of sequences from weights and attributes.

use super::cold_attributes::{ColdPostings, ColdRows};
use super::hot_attributes::{TokenAttributes, compute_hot_scores};
use super::padded_weights::{AttributeKind, PaddedLayout};
use crate::backend::cpu::lattice::forward_backward::RowRange;
use crate::backend::cpu::lattice::transitions::Transitions;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::add_scaled;
use crate::corpus::Sequences;
use crate::model::Layout;

/// The head and the hot weights in padded form. The cold weights stay in the weight vector.
#[derive(Debug)]
pub(crate) struct PreparedWeights {
    pub(crate) padded_layout: PaddedLayout,
    pub(crate) padded_weights: Scratch,
    pub(crate) transitions: Transitions,
    /// The multiplier applied to every weight.
    pub(crate) scale: f32,
    /// Whether marginals may be approximated by the particle filter.
    pub(crate) approximate: bool,
    /// The scores of a token without attributes: zeros, and −∞ in the padding.
    base_scores: Scratch,
}

impl PreparedWeights {
    pub(crate) fn new(padded_layout: PaddedLayout) -> Self {
        let (mut padded_weights, mut base_scores) = (Scratch::default(), Scratch::default());
        base_scores.resize_and_zero(padded_layout.shape.stride)[padded_layout.shape.label_count..]
            .fill(f32::NEG_INFINITY);
        let mut transitions = Transitions::new(
            padded_layout.shape,
            &padded_weights.resize_and_zero(padded_layout.len())[..padded_layout.get_head_len()],
        );
        transitions.set_pattern(padded_layout.get_transition_indices());
        Self {
            padded_layout,
            padded_weights,
            transitions,
            scale: 1.0,
            approximate: false,
            base_scores,
        }
    }

    pub(crate) fn load_weights(&mut self, weights: &[f32]) {
        self.padded_layout.scatter_weights(weights, &mut self.padded_weights);
        self.refresh_transitions(1.0);
    }

    /// Sets `scale`, and rebuilds `transitions` from the head of `padded_weights`.
    pub(crate) fn refresh_transitions(&mut self, scale: f32) {
        self.scale = scale;
        self.transitions.assign(&self.padded_weights[..self.padded_layout.get_head_len()], scale);
    }
}

/// The inputs of scoring.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ScoringContext<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) prepared: &'a PreparedWeights,
    pub(crate) weights: &'a [f32],
    pub(crate) sequences: &'a Sequences,
}

impl ScoringContext<'_> {
    pub(crate) fn get_shape(&self) -> RowShape {
        self.prepared.padded_layout.shape
    }
}

/// The scores of a set of sequences, one row per token. Training overwrites them with residuals.
#[derive(Debug, Clone, Default)]
pub(crate) struct Scores {
    /// The index of each sequence. `row_ranges` has the corresponding rows.
    pub(crate) sequence_indices: Vec<usize>,
    pub(crate) row_ranges: Vec<RowRange>,
    /// Indexed by [`AttributeKind`]: `[rows, stride]` for nodes; `[rows, Y, stride]` or empty for
    /// edges.
    pub(crate) values: [Scratch; 2],
    /// Indexed by [`AttributeKind`]: the postings of the cold attributes, in row order.
    pub(crate) cold: [ColdPostings; 2],
}

impl Scores {
    /// Scores the sequences in `sequence_indices`. Node scores include the boundaries, and arc
    /// scores include the transitions.
    pub(crate) fn compute_scores(
        &mut self,
        context: ScoringContext<'_>,
        sequence_indices: impl Iterator<Item = usize>,
    ) {
        let ScoringContext { prepared, sequences, .. } = context;
        let shape = context.get_shape();
        self.sequence_indices.clear();
        self.sequence_indices.extend(sequence_indices);
        self.row_ranges.clear();
        let mut row_count = 0;
        for &sequence_index in &self.sequence_indices {
            let len = sequences.get_token_range(sequence_index).len();
            self.row_ranges.push(RowRange {
                start: row_count,
                len,
                weight: sequences.get_weight(sequence_index),
            });
            row_count += len;
        }
        for kind in AttributeKind::ALL {
            let stacked_shape = shape.stack_rows(kind.get_rows_per_attribute(shape));
            let (values, cold) = (&mut self.values[kind as usize], &mut self.cold[kind as usize]);
            let values = values.resize_and_borrow(
                kind.get_attributes(sequences).map_or(0, |_| row_count * stacked_shape.stride),
            );
            let hot = &prepared.padded_weights[prepared.padded_layout.get_row_range(kind)];
            let base = if kind == AttributeKind::Nodes {
                &prepared.base_scores
            } else {
                prepared.transitions.get_scores()
            };
            cold.clear();
            for (tokens, start) in
                iter_token_runs(sequences, &prepared.padded_layout, kind, &self.sequence_indices)
            {
                if prepared.padded_layout.get_hot_count(kind)
                    < kind.get_table(context.layout).get_row_count()
                {
                    cold.rows.append_cold(
                        shape,
                        tokens,
                        prepared.padded_layout.get_hot_count(kind),
                        start,
                    );
                }
                compute_hot_scores(
                    stacked_shape,
                    tokens,
                    prepared.padded_layout.get_hot_count(kind),
                    hot,
                    base,
                    prepared.scale,
                    &mut values[start * stacked_shape.stride..],
                );
            }
            if !cold.is_empty() {
                ColdRows::new(shape, kind.get_table(context.layout), 0).add_scores(
                    cold,
                    context.weights,
                    prepared.scale,
                    values,
                );
            }
        }
        self.add_boundary_scores(prepared);
    }

    /// Like [`Self::compute_scores`], for one sequence whose attributes are all scored by
    /// `write_nodes`. It must write `[T, stride]` scores with −∞ in the padding.
    pub(crate) fn assign_node_scores(
        &mut self,
        context: ScoringContext<'_>,
        sequence_index: usize,
        write_nodes: impl FnOnce(&mut [f32]),
    ) {
        let len = context.sequences.get_token_range(sequence_index).len();
        self.sequence_indices.clear();
        self.sequence_indices.push(sequence_index);
        self.row_ranges.clear();
        self.row_ranges.push(RowRange { start: 0, len, weight: 1.0 });
        let [nodes, arcs] = &mut self.values;
        arcs.resize_and_borrow(0);
        write_nodes(nodes.resize_and_borrow(len * context.get_shape().stride));
        self.add_boundary_scores(context.prepared);
    }

    fn add_boundary_scores(&mut self, prepared: &PreparedWeights) {
        let shape = prepared.padded_layout.shape;
        let (start_scores, end_scores) = prepared.transitions.get_boundaries();
        let nodes = &mut *self.values[AttributeKind::Nodes as usize];
        for row_range in self.row_ranges.iter().filter(|row_range| row_range.len > 0) {
            add_scaled(shape, 1.0, start_scores, &mut nodes[row_range.start * shape.stride..]);
            add_scaled(
                shape,
                1.0,
                end_scores,
                &mut nodes[(row_range.start + row_range.len - 1) * shape.stride..],
            );
        }
    }
}

/// Iterates over the runs of consecutive sequences in `sequence_indices`. Yields each run's
/// attributes of `kind` and the index of its first row.
pub(crate) fn iter_token_runs<'a>(
    sequences: &'a Sequences,
    padded_layout: &PaddedLayout,
    kind: AttributeKind,
    sequence_indices: &'a [usize],
) -> impl Iterator<Item = (TokenAttributes<'a>, usize)> + use<'a> {
    let dense_count = if kind == AttributeKind::Nodes { padded_layout.dense_count } else { 0 };
    let mut next_row = 0;
    sequence_indices.chunk_by(|previous, next| previous + 1 == *next).filter_map(move |run| {
        let tokens = sequences.get_token_range(run[0]).start
            ..sequences.get_token_range(run[run.len() - 1]).end;
        let row = next_row;
        next_row += tokens.len();
        Some((TokenAttributes::new(kind.get_attributes(sequences)?, tokens, dense_count), row))
    })
}

/// Sets the score of every label that is not a candidate of its token to −∞. Row 0 of `nodes` is
/// token `first_token`.
pub(crate) fn restrict_labels(
    shape: RowShape,
    sequences: &Sequences,
    first_token: usize,
    nodes: &mut [f32],
) {
    let mut allowed_scores = Vec::new();
    for (row, token) in nodes.chunks_exact_mut(shape.stride).zip(first_token..) {
        let allowed = sequences.get_candidate_labels(token);
        if !allowed.is_empty() {
            allowed_scores.clear();
            allowed_scores.extend(allowed.iter().map(|&label| row[label as usize]));
            row.fill(f32::NEG_INFINITY);
            allowed
                .iter()
                .zip(&allowed_scores)
                .for_each(|(&label, &score)| row[label as usize] = score);
        }
    }
}
