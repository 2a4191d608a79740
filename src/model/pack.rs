//! Pruning and reordering of a trained model for tagging.

use std::ops::Range;

use super::{Layout, Row, Table};
use crate::Result;
use crate::corpus::Vocabulary;
use crate::support::memory;
use crate::support::parallel::{map_tasks, split_by_lengths, split_into_tasks, split_with_offsets};

/// Attributes with ids below this account for most occurrences, so their rows are stored dense at a
/// lower density than other rows.
const FREQUENT_ATTRIBUTE_COUNT: usize = 1 << 14;

/// Removes zero weights, and attributes that have only zero weights. Scores are unchanged.
pub(super) fn pack_model(
    vocabulary: &Vocabulary,
    layout: &Layout,
    weights: &[f32],
) -> Result<(Vocabulary, Layout, Vec<f32>)> {
    let [transitions, boundaries, edges, nodes] = layout.get_tables();
    let [edge_rows, node_rows] = [edges, nodes].map(|table| {
        map_tasks(split_into_tasks(table.get_row_count()), |rows| {
            RowSelection::new(table, rows, weights)
        })
    });
    let fixed_counts = [transitions, boundaries].map(|table| {
        let is_zero = weights[table.get_weight_range()].iter().all(|&weight| weight == 0.0);
        if is_zero { 0 } else { table.get_row_count() * table.get_width() }
    });
    let attribute_counts = [(edges, &edge_rows), (nodes, &node_rows)].map(|(table, selections)| {
        selections
            .iter()
            .map(|it| it.dense_rows.len() * table.get_width() + it.sparse_cell_count)
            .sum::<usize>()
    });
    let mut packed = memory::allocate_zeroed(fixed_counts.iter().chain(&attribute_counts).sum());
    let (transition_weights, remaining) = packed.split_at_mut(fixed_counts[0]);
    let (boundary_weights, remaining) = remaining.split_at_mut(fixed_counts[1]);
    let (edge_weights, node_weights) = remaining.split_at_mut(attribute_counts[0]);
    let transitions = pack_fixed_table(transitions, weights, transition_weights);
    let boundaries = pack_fixed_table(boundaries, weights, boundary_weights);
    let (edges, edge_order) = pack_attribute_table(edges, &edge_rows, weights, edge_weights)?;
    let (nodes, node_order) = pack_attribute_table(nodes, &node_rows, weights, node_weights)?;
    let vocabulary = Vocabulary {
        nodes: vocabulary.nodes.select(&node_order),
        edges: vocabulary.edges.select(&edge_order),
        ..vocabulary.clone()
    };
    Ok((vocabulary, Layout::new(layout.get_kind(), transitions, boundaries, edges, nodes)?, packed))
}

/// Iterates over the nonzero weights of `row` as `(cell, weight)`.
fn iter_nonzero_weights(
    table: &Table,
    row: usize,
    weights: &[f32],
) -> impl Iterator<Item = (usize, f32)> {
    let entries = table.get_row(row).iter_entries().map(|(cell, index)| (cell, weights[index]));
    entries.filter(|&(_, weight)| weight != 0.0)
}

/// Writes `rows` of `table` with every cell to `packed`, which must be zero.
fn write_dense_rows(
    table: &Table,
    rows: impl Iterator<Item = usize>,
    weights: &[f32],
    packed: &mut [f32],
) {
    for (row, packed) in rows.zip(packed.chunks_mut(table.get_width())) {
        if let Row { weight_range, cells: None } = table.get_row(row) {
            // Adding zero turns -0 into 0, so that equal models have equal bytes.
            packed
                .iter_mut()
                .zip(&weights[weight_range])
                .for_each(|(packed, weight)| *packed = weight + 0.0);
        } else {
            iter_nonzero_weights(table, row, weights)
                .for_each(|(cell, weight)| packed[cell] = weight);
        }
    }
}

/// Packs `table` without reordering rows. The result is dense, or has no weights if `packed` is empty.
fn pack_fixed_table(table: &Table, weights: &[f32], packed: &mut [f32]) -> Table {
    write_dense_rows(table, 0..table.get_row_count(), weights, packed);
    let make_table = if packed.is_empty() { Table::new_empty } else { Table::new_dense };
    make_table(table.get_row_count(), table.get_width())
}

/// The rows with a nonzero weight in one range of a table, by how they will be stored.
#[derive(Default)]
struct RowSelection {
    dense_rows: Vec<u32>,
    sparse_rows: Vec<u32>,
    /// The number of nonzero weights in `sparse_rows`.
    sparse_cell_count: usize,
}

impl RowSelection {
    fn new(table: &Table, rows: Range<usize>, weights: &[f32]) -> Self {
        let mut selection = Self::default();
        for row in rows {
            // One SIMD addition processes eight dense cells in the time of one sparse entry, and a
            // sparse entry uses the memory of two dense cells.
            let sparse_entry_cost = if row < FREQUENT_ATTRIBUTE_COUNT { 8 } else { 2 };
            let nonzero_count = weights[table.get_row(row).weight_range]
                .iter()
                .filter(|&&weight| weight != 0.0)
                .count();
            if nonzero_count * sparse_entry_cost >= table.get_width() {
                selection.dense_rows.push(row as u32);
            } else if nonzero_count > 0 {
                selection.sparse_rows.push(row as u32);
                selection.sparse_cell_count += nonzero_count;
            }
        }
        selection
    }
}

/// Writes the selected rows of `table` to `packed`, dense rows first. Returns the new table and the
/// original index of each of its rows.
fn pack_attribute_table(
    table: &Table,
    selections: &[RowSelection],
    weights: &[f32],
    packed: &mut [f32],
) -> Result<(Table, Vec<u32>)> {
    let dense_counts = selections.iter().map(|selection| selection.dense_rows.len());
    let dense_row_count: usize = dense_counts.clone().sum();
    let (dense_weights, sparse_weights) = packed.split_at_mut(dense_row_count * table.get_width());
    let outputs =
        split_by_lengths(dense_weights, dense_counts.map(|count| count * table.get_width()));
    map_tasks(selections.iter().zip(outputs), |(selection, packed)| {
        write_dense_rows(
            table,
            selection.dense_rows.iter().map(|&row| row as usize),
            weights,
            packed,
        );
    });

    let row_counts = selections.iter().map(|selection| selection.sparse_rows.len());
    let cell_counts = selections.iter().map(|selection| selection.sparse_cell_count);
    let mut row_starts = memory::allocate_zeroed(1 + row_counts.clone().sum::<usize>());
    let mut cells = memory::allocate_zeroed(sparse_weights.len());
    let cell_outputs = split_with_offsets(&mut cells, cell_counts.clone())
        .zip(split_by_lengths(sparse_weights, cell_counts));
    let tasks =
        selections.iter().zip(split_by_lengths(&mut row_starts[1..], row_counts)).zip(cell_outputs);
    map_tasks(tasks, |((selection, row_ends), ((offset, cells), packed))| {
        let mut position = 0;
        for (&row, row_end) in selection.sparse_rows.iter().zip(row_ends) {
            for (cell, weight) in iter_nonzero_weights(table, row as usize, weights) {
                (cells[position], packed[position]) = (cell as u32, weight);
                position += 1;
            }
            *row_end = (offset + position) as u32;
        }
    });

    let mut order = memory::with_capacity(dense_row_count + row_starts.len());
    selections.iter().for_each(|selection| order.extend_from_slice(&selection.dense_rows));
    selections.iter().for_each(|selection| order.extend_from_slice(&selection.sparse_rows));
    Ok((Table::new(table.get_width(), dense_row_count, row_starts.into(), cells.into())?, order))
}
