//! A model whose weights an online trainer updates one sequence at a time, with its own update
//! rule.
//!
//! Rows are indexed consecutively across all four tables: the transitions, the two boundaries, the
//! edge attributes, then the node attributes.

use std::ops::Range;

use super::batch::Batch;
use super::residuals::Residuals;
use crate::Result;
use crate::backend::cpu::Cpu;
use crate::backend::cpu::inference::trellis::Trellis;
use crate::backend::cpu::lattice::forward_backward::Moment;
use crate::backend::cpu::scoring::hot_attributes::{TokenAttributes, scatter_hot_gradient};
use crate::backend::cpu::scoring::padded_weights::{AttributeKind, get_padded_index};
use crate::backend::cpu::scoring::scores::ScoringContext;
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::{Decoding, InferenceBackend};
use crate::corpus::{Rows, Sequences};
use crate::model::{self, Layout};

/// The number of transition and boundary rows.
const HEAD_ROWS: usize = 3;

/// One row of weights, passed to a trainer's update rule.
#[derive(Debug)]
pub(crate) struct WeightRow<'a> {
    pub(crate) row_index: usize,
    /// The index of the row's first weight in the weight vector.
    pub(crate) first_weight: usize,
    pub(crate) weights: &'a mut [f32],
    /// One element per weight, or empty if no gradient was requested.
    pub(crate) gradient: &'a [f32],
}

/// The attributes of one kind in the selected sequence, with local ids that start at 0.
#[derive(Debug, Default)]
struct LocalAttributes {
    /// The global attribute id of each local id.
    global_ids: Vec<u32>,
    /// For each global attribute id: its local id plus 1, or 0 if the sequence does not contain it.
    local_ids: Vec<u32>,
    rows: Rows,
}

#[derive(Debug)]
pub(crate) struct OnlineModel<'a> {
    batch: Batch<'a>,
    weights: Vec<f32>,
    selected: usize,
    /// Indexed by [`AttributeKind`].
    local_attributes: [LocalAttributes; 2],
    residuals: Residuals,
    trellis: Trellis,
    local_gradient: Scratch,
    gradient: Vec<f32>,
    path: Vec<u32>,
}

fn get_first_row_index(layout: &Layout, kind: AttributeKind) -> usize {
    HEAD_ROWS
        + if kind == AttributeKind::Nodes { layout.get_edge_table().get_row_count() } else { 0 }
}

/// Returns the attribute kind and id of row `row_index`, or `None` for a transition or boundary
/// row.
fn find_attribute(layout: &Layout, row_index: usize) -> Option<(AttributeKind, usize)> {
    AttributeKind::ALL
        .into_iter()
        .find_map(|kind| Some((kind, row_index.checked_sub(get_first_row_index(layout, kind))?)))
}

fn get_row(layout: &Layout, row_index: usize) -> model::Row<'_> {
    match (find_attribute(layout, row_index), row_index) {
        (Some((kind, id)), _) => kind.get_table(layout).get_row(id),
        (None, 0) => layout.get_transition_table().get_row(0),
        (None, _) => layout.get_boundary_table().get_row(row_index - 1),
    }
}

impl<'a> OnlineModel<'a> {
    pub(crate) fn new(
        cpu: Cpu,
        layout: &'a Layout,
        sequences: &'a Sequences,
        initial_weights: Option<&[f32]>,
    ) -> Result<Self> {
        let mut batch = cpu.prepare_batch(layout, sequences)?;
        let weights =
            initial_weights.map_or_else(|| vec![0.0; layout.get_weight_count()], <[f32]>::to_vec);
        batch.prepared.load_weights(&weights);
        Ok(Self {
            batch,
            weights,
            selected: 0,
            local_attributes: AttributeKind::ALL.map(|kind| LocalAttributes {
                local_ids: vec![0; kind.get_table(layout).get_row_count()],
                ..LocalAttributes::default()
            }),
            residuals: Residuals::default(),
            trellis: Trellis::default(),
            local_gradient: Scratch::default(),
            gradient: Vec::new(),
            path: Vec::new(),
        })
    }

    /// Returns the total number of rows in the four tables of `layout`.
    pub(crate) fn get_row_count(layout: &Layout) -> usize {
        get_first_row_index(layout, AttributeKind::Nodes) + layout.get_node_table().get_row_count()
    }

    /// Returns the stored weights. The effective weights are these times the scale.
    pub(crate) fn get_weights(&self) -> &[f32] {
        &self.weights
    }

    /// Calls `edit` on the stored weights, then reloads the padded weights. The scale must be 1.
    pub(crate) fn modify_weights<T>(&mut self, edit: impl FnOnce(&mut [f32]) -> T) -> T {
        let result = edit(&mut self.weights);
        self.batch.prepared.load_weights(&self.weights);
        result
    }

    pub(crate) fn set_scale(&mut self, scale: f32) {
        self.batch.prepared.refresh_transitions(scale);
    }

    fn refresh_transitions(&mut self) {
        self.set_scale(self.batch.prepared.scale);
    }

    /// Selects the sequence that [`Self::update_selected_rows`] and [`Self::apply_gradient`] use.
    pub(crate) fn select_sequence(&mut self, sequence_index: usize) {
        self.selected = sequence_index;
        for (kind, local) in AttributeKind::ALL.into_iter().zip(&mut self.local_attributes) {
            let Some(rows) = kind.get_attributes(self.batch.sequences) else { continue };
            let LocalAttributes { global_ids, local_ids, rows: renumbered } = local;
            global_ids.drain(..).for_each(|id| local_ids[id as usize] = 0);
            let tokens = self.batch.sequences.get_token_range(sequence_index);
            let starts = &rows.starts[tokens.start..=tokens.end];
            let postings = starts[0] as usize..starts[tokens.len()] as usize;
            let to_local_id = |&id: &u32| {
                if local_ids[id as usize] == 0 {
                    global_ids.push(id);
                    local_ids[id as usize] = global_ids.len() as u32;
                }
                local_ids[id as usize] - 1
            };
            *renumbered = Rows {
                starts: starts.iter().map(|start| start - starts[0]).collect(),
                ids: rows.ids[postings.clone()].iter().map(to_local_id).collect(),
                values: rows.values.as_ref().map(|values| values[postings].to_vec().into()),
            };
        }
    }

    /// Calls `rule` on one row, with its gradient unless `padded_gradient` is empty, then copies
    /// the row to the padded weights.
    #[inline]
    fn update_row(
        &mut self,
        row_index: usize,
        padded_gradient: &[f32],
        rule: &mut impl FnMut(WeightRow<'_>),
    ) {
        let (row, shape) =
            (get_row(self.batch.layout, row_index), self.batch.prepared.padded_layout.shape);
        let range = row.weight_range.clone();
        self.gradient.clear();
        let gradient = match row.cells {
            _ if padded_gradient.is_empty() => padded_gradient,
            None if range.len() == shape.label_count => &padded_gradient[..range.len()],
            _ => {
                self.gradient.extend(
                    row.iter_entries()
                        .map(|(cell, _)| padded_gradient[get_padded_index(shape, cell)]),
                );
                &self.gradient
            }
        };
        rule(WeightRow {
            row_index,
            first_weight: range.start,
            weights: &mut self.weights[range.clone()],
            gradient,
        });
        self.copy_to_padded(range);
    }

    #[inline]
    fn copy_to_padded(&mut self, range: Range<usize>) {
        let (padded_layout, padded_weights) =
            (&self.batch.prepared.padded_layout, &mut *self.batch.prepared.padded_weights);
        for (&padded_index, &weight) in
            padded_layout.get_padded_indices(range.start).iter().zip(&self.weights[range])
        {
            padded_weights[padded_index as usize] = weight;
        }
    }

    /// Calls `rule` on every row.
    pub(crate) fn update_all_rows(&mut self, mut rule: impl FnMut(WeightRow<'_>)) {
        (0..Self::get_row_count(self.batch.layout))
            .for_each(|row_index| self.update_row(row_index, &[], &mut rule));
        self.refresh_transitions();
    }

    /// Calls `rule` once on each row that the selected sequence uses.
    pub(crate) fn update_selected_rows(&mut self, mut rule: impl FnMut(WeightRow<'_>)) {
        (0..HEAD_ROWS).for_each(|row_index| self.update_row(row_index, &[], &mut rule));
        for kind in AttributeKind::ALL {
            for index in 0..self.local_attributes[kind as usize].global_ids.len() {
                let id = self.local_attributes[kind as usize].global_ids[index] as usize;
                self.update_row(get_first_row_index(self.batch.layout, kind) + id, &[], &mut rule);
            }
        }
        self.refresh_transitions();
    }

    /// Like [`Self::update_selected_rows`], but also passes the gradient of the sequence's loss.
    /// Returns that loss.
    pub(crate) fn apply_gradient(&mut self, mut rule: impl FnMut(WeightRow<'_>)) -> f64 {
        let (mut residuals, mut local_gradient) =
            (std::mem::take(&mut self.residuals), std::mem::take(&mut self.local_gradient));
        let context = self.batch.get_context(&self.weights);
        let shape = context.get_shape();
        residuals.compute_residuals(context, std::iter::once(self.selected), Moment::Mean);
        for (row_index, start) in [0, shape.get_matrix_len(), shape.get_matrix_len() + shape.stride]
            .into_iter()
            .enumerate()
        {
            self.update_row(row_index, &residuals.head[start..], &mut rule);
        }
        for kind in AttributeKind::ALL {
            let (local, stacked_shape) = (
                &self.local_attributes[kind as usize],
                shape.stack_rows(kind.get_rows_per_attribute(shape)),
            );
            let attribute_count = local.global_ids.len();
            if attribute_count > 0 {
                let tokens = TokenAttributes::new(&local.rows, 0..local.rows.starts.len() - 1, 0);
                scatter_hot_gradient(
                    stacked_shape,
                    tokens,
                    attribute_count,
                    &residuals.scores.values[kind as usize],
                    false,
                    local_gradient.resize_and_zero((attribute_count + 1) * stacked_shape.stride),
                );
            }
            for (index, padded_gradient) in
                local_gradient.chunks_exact(stacked_shape.stride).take(attribute_count).enumerate()
            {
                let id = self.local_attributes[kind as usize].global_ids[index] as usize;
                self.update_row(
                    get_first_row_index(self.batch.layout, kind) + id,
                    padded_gradient,
                    &mut rule,
                );
            }
        }
        self.refresh_transitions();
        let loss = residuals.loss;
        (self.residuals, self.local_gradient) = (residuals, local_gradient);
        loss
    }

    /// Decodes the sequence, and returns the number of wrong labels. Overwrites `difference` with
    /// the gold path's feature vector minus the best path's, as (weight index, value) pairs with
    /// distinct indices.
    pub(crate) fn compute_feature_difference(
        &mut self,
        sequence_index: usize,
        difference: &mut Vec<(usize, f32)>,
    ) -> usize {
        let context = self.batch.get_context(&self.weights);
        let ScoringContext { layout, sequences, .. } = context;
        let (tokens, label_count) =
            (sequences.get_token_range(sequence_index), layout.get_label_count());
        self.path.resize(tokens.len(), 0);
        self.trellis.compute_scores(context, sequence_index, Decoding::Free);
        self.trellis.run_viterbi(context, &mut self.path, &mut []);
        let paths = [&sequences.labels[tokens.clone()], &self.path[..]];
        difference.clear();
        let mut add = |row: model::Row<'_>, [gold, predicted]: [usize; 2], value: f32| {
            difference.extend(
                row.find_weight_index(gold)
                    .map(|index| (index, value))
                    .into_iter()
                    .chain(row.find_weight_index(predicted).map(|index| (index, -value))),
            );
        };
        let mut error_count = 0;
        for (t, token) in tokens.clone().enumerate() {
            let nodes = paths.map(|path| path[t] as usize);
            if nodes[0] != nodes[1] {
                error_count += 1;
                sequences
                    .nodes
                    .iter_row(token)
                    .for_each(|(id, value)| add(layout.get_node_table().get_row(id), nodes, value));
                let ends =
                    [0, tokens.len() - 1].into_iter().enumerate().filter(|&(_, end)| end == t);
                ends.for_each(|(boundary_row, _)| {
                    add(layout.get_boundary_table().get_row(boundary_row), nodes, 1.0)
                });
            }
            let arcs = paths
                .map(|path| path[t.saturating_sub(1)] as usize * label_count + path[t] as usize);
            if t > 0 && arcs[0] != arcs[1] {
                add(layout.get_transition_table().get_row(0), arcs, 1.0);
                sequences
                    .edges
                    .iter()
                    .flat_map(|rows| rows.iter_row(token))
                    .for_each(|(id, value)| add(layout.get_edge_table().get_row(id), arcs, value));
            }
        }
        difference.sort_unstable_by_key(|&(index, _)| index);
        difference.dedup_by(|next, previous| {
            let is_duplicate = next.0 == previous.0;
            previous.1 += if is_duplicate { next.1 } else { 0.0 };
            is_duplicate
        });
        error_count
    }

    /// `weights[index] += step * value` for each `(index, value)` in `changes`.
    pub(crate) fn add_sparse_update(&mut self, step: f32, changes: &[(usize, f32)]) {
        for &(index, value) in changes {
            self.weights[index] += step * value;
            self.copy_to_padded(index..index + 1);
        }
        self.refresh_transitions();
    }
}
