//! The index of each weight in the flat weight vector.
//!
//! With Y labels, node attributes `a` of value `x` and edge attributes `e` of value `z`:
//!
//! ```text
//! u[t, j]    = sum_a x * nodes[a, j] + [t first] boundaries[0, j] + [t last] boundaries[1, j]
//! A[t, i, j] = transitions[0, i * Y + j] + sum_e z * edges[e, i * Y + j]        (t not first)
//! score(y)   = sum_t u[t, y[t]] + A[t, y[t-1], y[t]]
//! ```
//!
//! The weight vector is the concatenation of these four tables, without padding. A cell that a
//! table does not store has score zero; it is not forbidden.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::corpus::Sequences;
use crate::{Array, Error, Result};

/// The normalisation that converts scores to probabilities.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelKind {
    /// Normalised over whole paths.
    #[default]
    Crf,
    /// Normalised at each token, given the previous label.
    Memm,
    /// Independent tokens: computed as a CRF, and trained without transitions.
    Maxent,
}

/// A weight matrix with `width` columns. The first `dense_row_count` rows store every cell; the
/// remaining rows are in compressed sparse row form (`row_starts` and `cells`).
#[derive(Debug, Clone, PartialEq)]
pub struct Table {
    offset: usize,
    width: usize,
    dense_row_count: usize,
    row_starts: Array<u32>,
    cells: Array<u32>,
}

/// The weights of one row of a [`Table`].
#[derive(Debug, Clone)]
pub struct Row<'a> {
    /// The index range of the row in the weight vector.
    pub weight_range: Range<usize>,
    /// The cell index of each weight, ascending; `None` for a dense row.
    pub cells: Option<&'a [u32]>,
}

impl Row<'_> {
    /// Iterates over the stored entries as `(cell, weight index)`.
    #[inline]
    pub fn iter_entries(self) -> impl Iterator<Item = (usize, usize)> {
        let get_cell =
            move |position: usize| self.cells.map_or(position, |cells| cells[position] as usize);
        self.weight_range.enumerate().map(move |(position, index)| (get_cell(position), index))
    }

    /// Returns the weight index of `cell`, or `None` if the row does not store it.
    #[inline]
    pub fn find_weight_index(&self, cell: usize) -> Option<usize> {
        let position = match self.cells {
            Some(cells) => cells.binary_search(&(cell as u32)).ok()?,
            None => cell,
        };
        Some(self.weight_range.start + position)
    }
}

impl Table {
    /// Creates a table of `row_count` dense rows.
    pub(crate) fn new_dense(row_count: usize, width: usize) -> Self {
        Self {
            offset: 0,
            width,
            dense_row_count: row_count,
            row_starts: vec![0].into(),
            cells: Array::default(),
        }
    }

    /// Creates a table of `row_count` sparse rows with no stored cells.
    pub(crate) fn new_empty(row_count: usize, width: usize) -> Self {
        Self { row_starts: vec![0; row_count + 1].into(), ..Self::new_dense(0, width) }
    }

    /// Creates a table of `dense_row_count` dense rows followed by sparse rows, where sparse row
    /// `i` stores `cells[row_starts[i]..row_starts[i + 1]]`. Fails unless the cells of each row are
    /// strictly ascending and below `width`.
    pub fn new(
        width: usize,
        dense_row_count: usize,
        row_starts: Array<u32>,
        cells: Array<u32>,
    ) -> Result<Self> {
        let cell_indices: &[u32] = &cells;
        let is_valid_row = |row: &[u32]| {
            row.is_sorted_by(|a, b| a < b) && row.last().is_none_or(|&cell| (cell as usize) < width)
        };
        let is_valid = row_starts.first() == Some(&0)
            && row_starts.last().map(|&end| end as usize) == Some(cell_indices.len())
            && dense_row_count.checked_mul(width).is_some_and(|len| len < usize::MAX / 64)
            && row_starts.windows(2).all(|bounds| {
                cell_indices.get(bounds[0] as usize..bounds[1] as usize).is_some_and(is_valid_row)
            });
        if !is_valid {
            return Err(Error::data(format!(
                "a weight table's row offsets or cell indices are out of range for width {width}"
            )));
        }
        Ok(Self { offset: 0, width, dense_row_count, row_starts, cells })
    }

    /// Returns the number of cells per row: Y, or Y × Y.
    pub(crate) fn get_width(&self) -> usize {
        self.width
    }

    /// Returns the number of rows, dense and sparse.
    pub fn get_row_count(&self) -> usize {
        self.dense_row_count + self.row_starts.len() - 1
    }

    /// Returns the number of dense rows, which precede the sparse rows.
    pub(crate) fn get_dense_row_count(&self) -> usize {
        self.dense_row_count
    }

    /// Returns the offset of each sparse row in [`Self::get_cells`]; shape `[sparse rows + 1]`.
    pub(crate) fn get_row_starts(&self) -> &[u32] {
        &self.row_starts
    }

    /// Returns the cell indices of the sparse rows, whose weights follow those of the dense rows.
    pub(crate) fn get_cells(&self) -> &[u32] {
        &self.cells
    }

    /// Returns the index range of the table in the weight vector.
    pub fn get_weight_range(&self) -> Range<usize> {
        self.offset..self.get_sparse_offset() + self.cells.len()
    }

    /// Returns the weight index at which the sparse rows start.
    pub(crate) fn get_sparse_offset(&self) -> usize {
        self.offset + self.dense_row_count * self.width
    }

    /// Returns the weight range and cell indices of row `row`.
    #[inline]
    pub fn get_row(&self, row: usize) -> Row<'_> {
        let Some(sparse_row) = row.checked_sub(self.dense_row_count) else {
            let start = self.offset + row * self.width;
            return Row { weight_range: start..start + self.width, cells: None };
        };
        let (start, end) =
            (self.row_starts[sparse_row] as usize, self.row_starts[sparse_row + 1] as usize);
        let sparse_offset = self.get_sparse_offset();
        Row {
            weight_range: sparse_offset + start..sparse_offset + end,
            cells: Some(&self.cells[start..end]),
        }
    }
}

/// The shape of a model: its four tables, in weight-vector order.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    kind: ModelKind,
    transition_table: Table,
    boundary_table: Table,
    edge_table: Table,
    node_table: Table,
    base_weights: Option<Array<f32>>,
}

impl Layout {
    /// Assigns consecutive weight ranges to the tables. Fails unless their shapes are 1 × Y², 2 ×
    /// Y, any × Y² and any × Y.
    pub fn new(
        kind: ModelKind,
        transition_table: Table,
        boundary_table: Table,
        edge_table: Table,
        node_table: Table,
    ) -> Result<Self> {
        let label_count = node_table.width;
        let is_valid = label_count > 0
            && (transition_table.get_row_count(), Some(transition_table.width))
                == (1, label_count.checked_mul(label_count))
            && (boundary_table.get_row_count(), boundary_table.width) == (2, label_count)
            && edge_table.width == transition_table.width;
        if !is_valid {
            return Err(Error::data(format!(
                "the weight table shapes are inconsistent with the label count {label_count}"
            )));
        }
        let mut tables = [transition_table, boundary_table, edge_table, node_table];
        let mut offset = 0;
        for table in &mut tables {
            table.offset = offset;
            offset = table.get_weight_range().end;
        }
        let [transition_table, boundary_table, edge_table, node_table] = tables;
        Ok(Self {
            kind,
            transition_table,
            boundary_table,
            edge_table,
            node_table,
            base_weights: None,
        })
    }

    /// Makes training optimise the difference from `base_weights`, which centres its penalties on
    /// them. Decoding ignores them; see [`Self::add_base_weights`].
    pub(crate) fn set_base_weights(&mut self, base_weights: Vec<f32>) {
        self.base_weights = Some(base_weights.into());
    }

    pub(crate) fn get_base_weights(&self) -> Option<&[f32]> {
        self.base_weights.as_deref()
    }

    /// Converts the vector that training optimises to the weights of the model.
    pub(crate) fn add_base_weights<'a>(&self, mut trained: Cow<'a, [f32]>) -> Cow<'a, [f32]> {
        if let Some(base_weights) = self.get_base_weights() {
            trained
                .to_mut()
                .iter_mut()
                .zip(base_weights)
                .for_each(|(weight, base)| *weight += base);
        }
        trained
    }

    /// Returns the model kind.
    pub fn get_kind(&self) -> ModelKind {
        self.kind
    }

    /// Returns Y, the number of labels.
    pub fn get_label_count(&self) -> usize {
        self.node_table.width
    }

    /// Returns the length of the weight vector. Every element is a trainable weight.
    pub fn get_weight_count(&self) -> usize {
        self.node_table.get_weight_range().end
    }

    /// Returns the transition table. It has one row; cell `i * Y + j` scores label `j` after label
    /// `i`.
    pub fn get_transition_table(&self) -> &Table {
        &self.transition_table
    }

    /// Returns the boundary table. Row 0 scores a sequence's first label, and row 1 its last label.
    pub fn get_boundary_table(&self) -> &Table {
        &self.boundary_table
    }

    /// Returns the edge table: one row per edge attribute, with cells as in
    /// [`Self::get_transition_table`].
    pub fn get_edge_table(&self) -> &Table {
        &self.edge_table
    }

    /// Returns the node table: one row per node attribute, with one cell per label.
    pub fn get_node_table(&self) -> &Table {
        &self.node_table
    }

    /// Returns the transition, boundary, edge and node tables, in weight-vector order.
    pub(crate) fn get_tables(&self) -> [&Table; 4] {
        [&self.transition_table, &self.boundary_table, &self.edge_table, &self.node_table]
    }

    /// Checks that every label and attribute id in `sequences` is in range for this layout.
    pub fn validate_sequences(&self, sequences: &Sequences) -> Result<()> {
        sequences.validate(
            self.get_label_count(),
            self.node_table.get_row_count(),
            self.edge_table.get_row_count(),
        )
    }
}
