//! A weight layout in the form that the kernels read.
//!
//! A table can span several buffers of the weight vector, and mix dense rows with sparse ones. A
//! window is a run of its weights that lies in one buffer and is all of one kind. A dispatch takes
//! one window, so it needs only 32-bit offsets. A row can straddle two windows.

use std::ops::Range;

use rayon::prelude::*;

use super::transition_blocks::TransitionBlocks;
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::{
    ARC_ROWS, LatticeParams, NONE, SPARSE_ROWS, WORKGROUP_SIZE,
};
use crate::backend::gpu::runtime::specialisation::get_tile_quads;
use crate::backend::gpu::runtime::transfer::Words;
use crate::model::{Layout, ModelKind, Table};
use crate::support::limits::MAX_LABELS;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Window {
    /// The index of the weight vector's buffer that holds it.
    pub part: usize,
    pub rows: Range<usize>,
    pub weight_count: usize,
    /// The number of quads in a padded row.
    pub row_quad_count: usize,
    /// The index of the sparse rows; see `window.wgsl`.
    pub directory: Buffer,
    /// Only the flags and the fields of the window are set.
    params: LatticeParams,
}

impl Window {
    /// `base`, with the fields and the static flags of this window.
    pub fn add_params(&self, base: LatticeParams) -> LatticeParams {
        let own = self.params;
        LatticeParams {
            flags: base.flags | own.flags,
            row_width: own.row_width,
            first_row: self.rows.start as u32,
            row_count: self.rows.len() as u32,
            window_offset: own.window_offset,
            window_length: self.weight_count as u32,
            skipped_cell_count: own.skipped_cell_count,
            mask_shift: own.mask_shift,
            cells_offset: own.cells_offset,
            ..base
        }
    }
}

/// Splits one table into windows.
struct WindowBuilder<'a> {
    device: &'a Device,
    table: &'a Table,
    /// The number of slots in a padded row: S, or S × S.
    slot_count: usize,
    flags: u32,
}

impl WindowBuilder<'_> {
    /// The index in the weight vector at which the buffer that holds `weight` ends.
    fn get_part_end(&self, weight: usize) -> usize {
        (weight + 1).next_multiple_of(self.device.get_part_words())
    }

    fn make_window(
        &self,
        weights: Range<usize>,
        rows: Range<usize>,
        directory: &Words,
        params: LatticeParams,
    ) -> Result<Window> {
        let part_words = self.device.get_part_words();
        Ok(Window {
            part: weights.start / part_words,
            rows,
            weight_count: weights.len(),
            row_quad_count: self.slot_count / 4,
            directory: self.device.upload(directory, "the index of the sparse weights")?,
            params: LatticeParams {
                flags: params.flags | self.flags,
                row_width: self.table.get_width() as u32,
                window_offset: (weights.start % part_words) as u32,
                ..params
            },
        })
    }

    /// The dense window that starts at weight `start`.
    fn make_dense_window(&self, start: usize) -> Result<Window> {
        let (first, width) = (self.table.get_weight_range().start, self.table.get_width());
        let end = self.get_part_end(start).min(self.table.get_sparse_offset());
        let rows = (start - first) / width..(end - first).div_ceil(width);
        let skipped_cell_count = ((start - first) % width) as u32;
        let params = LatticeParams { skipped_cell_count, ..Default::default() };
        self.make_window(start..end, rows, &Words::default(), params)
    }

    /// The sparse window that starts at weight `first_weight`.
    fn make_sparse_window(&self, first_weight: usize) -> Result<Window> {
        let (starts, cells) = (self.table.get_row_starts(), self.table.get_cells());
        let offset = self.table.get_sparse_offset();
        let start = first_weight - offset;
        let first_row = starts.partition_point(|&row_start| row_start as usize <= start) - 1;
        // Two words for each row and one for each weight then fit in a binding.
        let row_limit = (first_row + self.device.get_part_words() / 2 - 1).min(starts.len() - 1);
        let end = (self.get_part_end(first_weight) - offset).min(starts[row_limit] as usize);
        let rows = first_row..starts.partition_point(|&row_start| (row_start as usize) < end);

        let mask_shift = self.slot_count.div_ceil(32).next_power_of_two().ilog2();
        let make_header = |row: usize| {
            let range = start.max(starts[row] as usize)..end.min(starts[row + 1] as usize);
            let mask =
                cells[range.clone()].iter().fold(0, |mask, cell| mask | 1 << (cell >> mask_shift));
            [(range.start - start) as u32, mask]
        };
        let mut headers = crate::support::memory::with_capacity(rows.len());
        headers.par_extend(rows.clone().into_par_iter().with_min_len(1 << 14).map(make_header));
        let mut directory = Words::new(headers.into_flattened());
        directory.push(vec![(end - start) as u32, 0]);
        let cells_offset = directory.push(if mask_shift > 0 { &cells[start..end] } else { &[] });

        let params =
            LatticeParams { flags: SPARSE_ROWS, mask_shift, cells_offset, ..Default::default() };
        let dense_row_count = self.table.get_dense_row_count();
        let rows = dense_row_count + rows.start..dense_row_count + rows.end;
        self.make_window(first_weight..offset + end, rows, &directory, params)
    }

    /// A table without weights gets one empty window.
    fn build(&self) -> Result<Vec<Window>> {
        let Range { mut start, end } = self.table.get_weight_range();
        if start == end {
            return Ok(vec![self.make_window(
                0..0,
                0..0,
                &Words::default(),
                Default::default(),
            )?]);
        }
        let mut windows = Vec::new();
        while start < end {
            let window = match start < self.table.get_sparse_offset() {
                true => self.make_dense_window(start)?,
                false => self.make_sparse_window(start)?,
            };
            start += window.weight_count;
            windows.push(window);
        }
        Ok(windows)
    }
}

/// A [`Layout`] on the device.
#[derive(Debug)]
pub struct DeviceLayout {
    pub label_count: usize,
    /// S: the label count rounded up to a multiple of 4.
    pub stride: usize,
    pub weight_count: usize,
    /// The row counts of the node table and of the edge table.
    pub row_counts: [usize; 2],
    /// The windows of those tables.
    pub windows: [Vec<Window>; 2],
    /// `[S + 2, S]`; see `exp_transitions.wgsl`. These weights lie in the vector's first buffer,
    /// since their tables take four times the memory and must fit in one binding.
    pub transition_indices: Buffer,
    pub(super) transition_blocks: Option<TransitionBlocks>,
}

impl DeviceLayout {
    pub fn upload(device: &Device, layout: &Layout) -> Result<Self> {
        device.check_status()?;
        if layout.get_kind() == ModelKind::Memm {
            return Err(Error::Unsupported("a MEMM does not run on the GPU".into()));
        }
        // `recursion` shares a row of labels, a word for each invocation and one more.
        let row_words = device.adapter.workgroup_bytes as usize / 4 - WORKGROUP_SIZE as usize - 1;
        let (label_count, max_label_count) =
            (layout.get_label_count(), (row_words / 4 * 4).min(MAX_LABELS));
        if label_count > max_label_count {
            return Err(Error::Device(format!(
                "the model has {label_count} labels, but this GPU supports at most {max_label_count}"
            ).into()));
        }
        let stride = label_count.next_multiple_of(4);
        let build =
            |table, slot_count, flags| WindowBuilder { device, table, slot_count, flags }.build();
        let indices = Words::new(list_transition_indices(layout, stride));
        Ok(Self {
            label_count,
            stride,
            weight_count: layout.get_weight_count(),
            row_counts: [
                layout.get_node_table().get_row_count(),
                layout.get_edge_table().get_row_count(),
            ],
            transition_indices: device.upload(&indices, &describe_transition_table(label_count))?,
            transition_blocks: TransitionBlocks::new(layout),
            windows: [
                build(layout.get_node_table(), stride, 0)?,
                build(layout.get_edge_table(), stride * stride, ARC_ROWS)?,
            ],
        })
    }

    /// The number of invocations that `transition_gradient` gives to one chunk of tokens.
    pub(super) fn count_tiles(&self) -> usize {
        match &self.transition_blocks {
            Some(blocks) => blocks.block_count,
            None => (self.stride / 4).div_ceil(get_tile_quads(self.stride)).pow(2),
        }
    }
}

pub(super) fn describe_transition_table(label_count: usize) -> String {
    format!("the table of transitions between {label_count} labels")
}

fn list_transition_indices(layout: &Layout, stride: usize) -> Vec<u32> {
    let label_count = layout.get_label_count();
    let mut indices = vec![NONE; (stride + 2) * stride];
    for (cell, weight) in layout.get_transition_table().get_row(0).iter_entries() {
        indices[cell / label_count * stride + cell % label_count] = weight as u32;
    }
    for row in 0..2 {
        for (label, weight) in layout.get_boundary_table().get_row(row).iter_entries() {
            indices[(stride + row) * stride + label] = weight as u32;
        }
    }
    indices
}
