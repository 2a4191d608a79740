//! A padded, dense copy of the weights that nearly every token uses.
//!
//! The weight vector is unpadded and often sparse, which is efficient for the optimiser but not for
//! SIMD. The transitions and boundaries (together, the "head") and the rows of the most frequent
//! ("hot") attributes are therefore copied into a buffer of whole, aligned SIMD vectors. The other
//! ("cold") rows are read directly from the weight vector.
//!
//! ```text
//! transitions [Y, stride] | boundaries [2, stride] | edges [hot + 1, Y, stride] | nodes [hot + 16, stride]
//! ```
//!
//! Cold attributes map to the dummy rows after the hot rows, so that the loop over a token's
//! attributes is branch-free. Dummy rows are zero when read, and values added to them are
//! discarded.

use std::ops::Range;

use rayon::prelude::*;

use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::CHUNK_LEN;
use crate::corpus::{Rows, Sequences};
use crate::model::{Layout, Table};

/// The largest buffer that is filled on the calling thread, without the thread pool.
const MAX_SERIAL_FLOATS: usize = 1 << 18;

const DUMMY_NODE_ROWS: usize = 16;

/// The node attributes, or the edge attributes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttributeKind {
    Nodes,
    Edges,
}

impl AttributeKind {
    pub(crate) const ALL: [Self; 2] = [Self::Nodes, Self::Edges];

    pub(crate) fn get_table(self, layout: &Layout) -> &Table {
        match self {
            Self::Nodes => layout.get_node_table(),
            Self::Edges => layout.get_edge_table(),
        }
    }

    pub(crate) fn get_attributes(self, sequences: &Sequences) -> Option<&Rows> {
        match self {
            Self::Nodes => Some(&sequences.nodes),
            Self::Edges => sequences.edges.as_ref().filter(|rows| !rows.ids.is_empty()),
        }
    }

    /// Returns the number of padded rows per attribute.
    pub(crate) fn get_rows_per_attribute(self, shape: RowShape) -> usize {
        match self {
            Self::Nodes => 1,
            Self::Edges => shape.label_count,
        }
    }
}

/// The mapping from weight indices to padded indices.
#[derive(Debug, Clone)]
pub(crate) struct PaddedLayout {
    pub(crate) shape: RowShape,
    /// Every token starts with the node attributes `0..dense_count`, which are hot and have values.
    pub(crate) dense_count: usize,
    /// Indexed by [`AttributeKind`]: the number of leading attributes that are hot.
    hot_counts: [usize; 2],
    /// Indexed by [`AttributeKind`]: the number of dummy rows after the hot rows.
    dummy_counts: [usize; 2],
    /// Contiguous segments of the weight vector: the index of the first weight, and the padded
    /// index of each weight.
    segments: Vec<(usize, Vec<u32>)>,
}

impl PaddedLayout {
    /// Treats up to `get_max_hot_count(kind)` leading attributes of each kind as hot.
    pub(crate) fn new(
        shape: RowShape,
        layout: &Layout,
        get_max_hot_count: impl Fn(AttributeKind) -> usize,
    ) -> Self {
        let hot_counts = AttributeKind::ALL
            .map(|kind| get_max_hot_count(kind).min(kind.get_table(layout).get_row_count()));
        let dummy_counts =
            [DUMMY_NODE_ROWS, usize::from(layout.get_edge_table().get_row_count() > 0)];
        let mut padded_layout =
            Self { shape, dense_count: 0, hot_counts, dummy_counts, segments: Vec::new() };
        let build_segment = |table: &Table, row_count: usize, start: usize| {
            let row_stride = table.get_width() / shape.label_count * shape.stride;
            let mut padded_indices = Vec::with_capacity(if row_count == table.get_row_count() {
                table.get_weight_range().len()
            } else {
                0
            });
            for row in 0..row_count {
                padded_indices.extend(table.get_row(row).iter_entries().map(|(cell, _)| {
                    (start + row * row_stride + get_padded_index(shape, cell)) as u32
                }));
            }
            (table.get_weight_range().start, padded_indices)
        };
        padded_layout.segments = vec![
            build_segment(layout.get_transition_table(), 1, 0),
            build_segment(layout.get_boundary_table(), 2, shape.get_matrix_len()),
        ];
        for kind in AttributeKind::ALL {
            padded_layout.segments.push(build_segment(
                kind.get_table(layout),
                padded_layout.get_hot_count(kind),
                padded_layout.get_row_range(kind).start,
            ));
        }
        padded_layout
    }

    pub(crate) fn get_hot_count(&self, kind: AttributeKind) -> usize {
        self.hot_counts[kind as usize]
    }

    /// Returns the padded index of each transition weight.
    pub(super) fn get_transition_indices(&self) -> &[u32] {
        &self.segments[0].1
    }

    /// Returns the length of the head: the transitions and boundaries.
    pub(crate) fn get_head_len(&self) -> usize {
        self.shape.get_matrix_len() + 2 * self.shape.stride
    }

    /// Returns the padded index range of the hot and dummy rows of `kind`.
    pub(crate) fn get_row_range(&self, kind: AttributeKind) -> Range<usize> {
        let start = match kind {
            AttributeKind::Edges => self.get_head_len(),
            AttributeKind::Nodes => self.get_row_range(AttributeKind::Edges).end,
        };
        start
            ..start
                + (self.get_hot_count(kind) + self.dummy_counts[kind as usize])
                    * kind.get_rows_per_attribute(self.shape)
                    * self.shape.stride
    }

    pub(crate) fn len(&self) -> usize {
        self.get_row_range(AttributeKind::Nodes).end
    }

    /// Returns the padded indices of weight `index` and of the following hot weights in its table.
    /// The slice is empty if that weight is cold.
    #[inline]
    pub(crate) fn get_padded_indices(&self, index: usize) -> &[u32] {
        let segment = self.segments.iter().rev().find(|(start, padded_indices)| {
            (*start..start + padded_indices.len()).contains(&index)
        });
        segment.map_or(&[], |(start, padded_indices)| &padded_indices[index - start..])
    }

    /// Copies the head and the hot weights from `weights` to `padded_weights`.
    pub(super) fn scatter_weights(&self, weights: &[f32], padded_weights: &mut [f32]) {
        let fill_chunk = |(chunk_index, padded_weights): (usize, &mut [f32])| {
            let offset = chunk_index * CHUNK_LEN;
            for (start, padded_indices) in &self.segments {
                let [first, last] = [offset, offset + padded_weights.len()].map(|end| {
                    padded_indices.partition_point(|&padded_index| (padded_index as usize) < end)
                });
                for (&padded_index, &weight) in
                    padded_indices[first..last].iter().zip(&weights[start + first..])
                {
                    padded_weights[padded_index as usize - offset] = weight;
                }
            }
        };
        // Loading a small model for tagging must not start a thread pool.
        if padded_weights.len() <= MAX_SERIAL_FLOATS {
            padded_weights.chunks_mut(CHUNK_LEN).enumerate().for_each(fill_chunk);
        } else {
            padded_weights.par_chunks_mut(CHUNK_LEN).enumerate().for_each(fill_chunk);
        }
    }

    /// Copies the head and the hot weights from `padded_weights` to `weights`.
    pub(crate) fn gather_weights(&self, padded_weights: &[f32], weights: &mut [f32]) {
        for (start, padded_indices) in &self.segments {
            weights[*start..]
                .par_chunks_mut(CHUNK_LEN)
                .zip(padded_indices.par_chunks(CHUNK_LEN))
                .for_each(|(weights, padded_indices)| {
                    weights.iter_mut().zip(padded_indices).for_each(|(weight, &padded_index)| {
                        *weight = padded_weights[padded_index as usize]
                    });
                });
        }
    }

    /// Returns a buffer with 1 at the padded index of each weight, and 0 elsewhere.
    pub(crate) fn build_weight_mask(&self) -> Scratch {
        let mut mask = Scratch::default();
        let cells = mask.resize_and_zero(self.len());
        let padded_indices = self.segments.iter().flat_map(|(_, padded_indices)| padded_indices);
        padded_indices.for_each(|&padded_index| cells[padded_index as usize] = 1.0);
        mask
    }
}

/// Returns the index of `cell` of a table row after padding.
#[inline(always)]
pub(crate) fn get_padded_index(shape: RowShape, cell: usize) -> usize {
    if cell < shape.label_count {
        cell
    } else {
        cell / shape.label_count * shape.stride + cell % shape.label_count
    }
}
