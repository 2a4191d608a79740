//! The intermediate form of an imported model: named rows of weights.

use super::{ModelFormat, make_format_error};
use crate::Result;
use crate::corpus::{Dictionary, Schema, Template, Vocabulary};
use crate::model::{Layout, Model, ModelKind, Pairs, Settings, Space, Table};
use crate::support::limits::{MAX_LABELS, MAX_WEIGHTS};
use crate::support::memory;

/// Iterates over the nonzero weights of `row` as `(cell, weight)`, in ascending cell order.
pub(crate) fn iter_nonzero_weights<'a>(
    model: &'a Model,
    table: &'a Table,
    row: usize,
) -> impl Iterator<Item = (usize, f32)> + 'a {
    let weights = model.get_weights();
    let entries = table.get_row(row).iter_entries().map(|(cell, index)| (cell, weights[index]));
    entries.filter(|&(_, weight)| weight != 0.0)
}

/// Returns whether `table` of `model` has a nonzero weight.
pub(super) fn has_nonzero_weights(model: &Model, table: &Table) -> bool {
    model.get_weights()[table.get_weight_range()].iter().any(|&weight| weight != 0.0)
}

/// A builder of named weight rows. The rows must be either all sparse or all dense.
#[derive(Default)]
pub(super) struct NamedRows<'a> {
    names: Vec<&'a [u8]>,
    row_ends: Vec<u32>,
    /// Empty if the rows are dense.
    cells: Vec<u32>,
    weights: Vec<f32>,
}

impl<'a> NamedRows<'a> {
    /// Reserves capacity for `weight_count` weights.
    pub fn reserve(&mut self, weight_count: usize) {
        memory::reserve(&mut self.weights, weight_count);
    }

    /// Adds `weight` to the current sparse row, unless it is zero. Cells must be pushed in
    /// ascending order.
    #[inline]
    pub fn push(&mut self, cell: usize, weight: f32) {
        if weight != 0.0 {
            self.cells.push(cell as u32);
            self.weights.push(weight);
        }
    }

    /// Ends the current sparse row and names it. An empty row is discarded.
    #[inline]
    pub fn end_row(&mut self, name: &'a [u8]) {
        if self.cells.len() > self.row_ends.last().map_or(0, |&end| end as usize) {
            self.names.push(name);
            self.row_ends.push(self.cells.len() as u32);
        }
    }

    /// Adds a dense row, unless all of `weights` are zero.
    #[inline]
    pub fn push_dense_row(&mut self, name: &'a [u8], weights: &[f32]) {
        if weights.iter().any(|&weight| weight != 0.0) {
            self.weights.extend_from_slice(weights);
            self.names.push(name);
            self.row_ends.push(self.weights.len() as u32);
        }
    }

    /// Returns a copy of the sparse row `name`. The row is removed unless `keep_original` is set.
    fn extract_row(&mut self, name: &[u8], keep_original: bool) -> Self {
        let mut copy = Self::default();
        let Some(row) = self.names.iter().position(|row_name| *row_name == name) else {
            return copy;
        };
        let range =
            self.row_ends[..row].last().map_or(0, |&end| end as usize)..self.row_ends[row] as usize;
        range.clone().for_each(|index| copy.push(self.cells[index] as usize, self.weights[index]));
        copy.end_row(self.names[row]);
        if !keep_original {
            self.names.remove(row);
            self.row_ends.remove(row);
            self.row_ends[row..].iter_mut().for_each(|end| *end -= range.len() as u32);
            self.cells.drain(range.clone());
            self.weights.drain(range);
        }
        copy
    }

    fn into_table(self, row_count: usize, width: usize, weights: &mut Vec<f32>) -> Result<Table> {
        if self.weights.len() > MAX_WEIGHTS {
            return Err(make_format_error(format!(
                "found {} weights, which exceeds the limit of {MAX_WEIGHTS}",
                self.weights.len()
            )));
        }
        let is_dense = self.cells.len() < self.weights.len();
        // The last table is by far the largest, so reuse its allocation and prepend the others.
        let preceding_weights = std::mem::replace(weights, self.weights);
        weights.splice(..0, preceding_weights);
        if is_dense {
            return Ok(Table::new_dense(row_count, width));
        }
        let mut row_starts = Vec::from_iter([0].into_iter().chain(self.row_ends));
        row_starts.resize(row_count + 1, self.cells.len() as u32);
        Table::new(width, 0, row_starts.into(), self.cells.into())
    }
}

/// Checks that `label_count` is in `1..=MAX_LABELS`, which also bounds its square.
pub(super) fn check_label_count(label_count: usize) -> Result<()> {
    match label_count {
        1..=MAX_LABELS => Ok(()),
        _ => Err(make_format_error(format!(
            "found {label_count} labels, expected 1 to {MAX_LABELS}"
        ))),
    }
}

fn build_dictionary(names: &[&[u8]], item_name: &str) -> Result<Dictionary> {
    Dictionary::try_from_names(names)
        .ok_or_else(|| make_format_error(format!("duplicate name among the {item_name}")))
}

/// The labels and weights that an importer has read.
pub(super) struct ImportedModel<'a> {
    labels: Dictionary,
    pub kind: ModelKind,
    /// At most one row. With a template, it is extracted from `edges`.
    pub transitions: NamedRows<'a>,
    pub edges: NamedRows<'a>,
    pub nodes: NamedRows<'a>,
}

impl<'a> ImportedModel<'a> {
    pub fn new(labels: &[&[u8]]) -> Result<Self> {
        check_label_count(labels.len())?;
        let [transitions, edges, nodes] = Default::default();
        Ok(Self {
            labels: build_dictionary(labels, "labels")?,
            kind: ModelKind::Crf,
            transitions,
            edges,
            nodes,
        })
    }

    /// Builds the model, which parses its input by the rules of the tool of `format`.
    pub fn into_model(
        self,
        format: ModelFormat,
        template: Option<Template>,
        schema: Schema,
    ) -> Result<Model> {
        let Self { labels, kind, mut transitions, mut edges, nodes } = self;
        if let Some(template) = &template
            && let Some(name) = template.get_transition_line()
        {
            transitions = edges.extract_row(name, template.count_generating_lines(name) > 1);
        }
        let (label_count, mut weights) = (labels.len(), Vec::new());
        let vocabulary = Vocabulary {
            labels,
            nodes: build_dictionary(&nodes.names, "attributes")?,
            edges: build_dictionary(&edges.names, "attributes")?,
            template,
            schema: Schema { lenient: true, ..schema },
        };
        let layout = Layout::new(
            kind,
            transitions.into_table(1, label_count * label_count, &mut weights)?,
            Table::new_empty(2, label_count),
            edges.into_table(vocabulary.edges.len(), label_count * label_count, &mut weights)?,
            nodes.into_table(vocabulary.nodes.len(), label_count, &mut weights)?,
        )?;
        let pairs = if format == ModelFormat::Crfsuite { Pairs::Seen } else { Pairs::All };
        let transitions = vocabulary.has_transitions().then_some(pairs);
        let settings = Settings {
            space: Space { kind, features: pairs, transitions, boundaries: false },
            scheme: None,
            training: serde_json::json!({ "format": format.to_string() }),
        };
        Model::new(&vocabulary, &layout, &weights, settings)
    }
}
