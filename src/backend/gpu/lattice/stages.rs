//! The dispatches that take one [`LatticeBatch`] through the lattice.
//!
//! ```text
//! exp_transitions, pad_weights -> scores -> [mask_labels] -> recursion -> marginals -> transition_gradient
//!                                                                      -> viterbi_backtrack
//! ```

use std::sync::Arc;

use super::batch::Batch;
use super::corpus::PackedCorpus;
use super::layout::{DeviceLayout, Window};
use super::plan::LatticeBatch;
use super::workspace::Workspace;
use crate::Result;
use crate::backend::gpu::runtime::kernels::{Kernel, Shader};
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::{
    BACKTRACK_WORKGROUP_SIZE, BASIS, EDGE_ATTRIBUTES, HAS_NEXT_SLICE, HOT_ROWS, LatticeParams,
    MAXIMUM, OVERWRITE, SPARSE_TRANSITIONS, STORE, WORKGROUP_SIZE, select_flag,
};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::specialisation::Geometry;
use crate::backend::gpu::runtime::split_range;
use crate::backend::gpu::vector::{Vector, check_lengths};

/// The maximum number of a token's postings, or of a chunk's tokens, in one dispatch.
pub const MAX_TERMS: usize = 1024;

pub fn count_workgroups(invocation_count: usize) -> usize {
    invocation_count.div_ceil(WORKGROUP_SIZE as usize)
}

/// `base`, with `begin` and `end` set for each of the dispatches that cover `0..length`.
pub fn split_dispatches(
    base: LatticeParams,
    length: usize,
    max_length: usize,
) -> impl Iterator<Item = LatticeParams> {
    split_range(length, max_length).map(move |range| LatticeParams {
        begin: range.start as u32,
        end: range.end as u32,
        ..base
    })
}

/// What the dispatches of one pass over a batch share.
pub struct Pass<'a> {
    pub layout: Arc<DeviceLayout>,
    pub workspace: Arc<Workspace>,
    pub weights: &'a Vector,
    pub params: LatticeParams,
}

impl Batch<'_> {
    /// Starts a pass under `weights`, without recording a command.
    pub(super) fn begin_pass<'w>(&mut self, weights: &'w Vector) -> Result<Pass<'w>> {
        check_lengths(self.layout.weight_count, [weights])?;
        let params = LatticeParams {
            flags: select_flag(self.sequences.edges.is_some(), EDGE_ATTRIBUTES)
                | select_flag(self.layout.transition_blocks.is_some(), SPARSE_TRANSITIONS),
            label_count: self.layout.label_count as u32,
            ..Default::default()
        };
        let (layout, workspace) = (Arc::clone(&self.layout), Arc::clone(&self.workspace));
        Ok(Pass { layout, workspace, weights, params })
    }
}

impl Pass<'_> {
    pub fn make_kernel(&self, shader: Shader, flags: u32) -> Kernel {
        Kernel::for_lattice(shader, self.params.flags | flags, self.layout.stride)
    }

    pub fn dispatch(
        &self,
        recorder: &mut Recorder,
        shader: Shader,
        params: &LatticeParams,
        buffers: &[&Buffer],
        workgroup_count: usize,
    ) -> Result<()> {
        recorder.dispatch(self.make_kernel(shader, params.flags), params, buffers, workgroup_count)
    }

    /// Fills the transition tables, and pads as many hot rows as pay for scoring `token_count`
    /// tokens. `stamp` counts the calls for this workspace.
    pub fn load_weights(
        &mut self,
        recorder: &mut Recorder,
        stamp: &mut u32,
        token_count: usize,
    ) -> Result<()> {
        let Workspace { size, tables, wide_range_stamp, sgd_state, hot_weights, .. } =
            &*self.workspace;
        let (quad_count, parts) = (self.layout.stride / 4, &self.weights.parts);
        *stamp = *stamp % u32::MAX + 1;
        self.params.stamp = *stamp;
        let hot_row_count = size.hot_row_count.min(token_count / 4);
        self.params.hot_row_count = hot_row_count as u32;

        let buffers =
            [&self.layout.transition_indices, &parts[0], wide_range_stamp, tables, sgd_state];
        self.dispatch(recorder, Shader::ExpTransitions, &self.params, &buffers, 2 * quad_count)?;
        for (index, window) in self.layout.windows[0].iter().enumerate() {
            if index == 0 || window.rows.start < hot_row_count {
                let mut params = window.add_params(self.params);
                params.flags |= select_flag(index == 0, OVERWRITE);
                let buffers = [&window.directory, &parts[window.part], hot_weights];
                let workgroup_count = count_workgroups(hot_row_count * quad_count);
                self.dispatch(recorder, Shader::PadWeights, &params, &buffers, workgroup_count)?;
            }
        }
        Ok(())
    }
}

/// One [`LatticeBatch`] on the device.
pub struct Stages<'a, 'd> {
    pub recorder: &'a mut Recorder<'d>,
    pub pass: &'a Pass<'a>,
    pub corpus: &'a PackedCorpus,
    pub corpus_buffer: &'a Buffer,
    pub batch: &'a LatticeBatch,
    /// The buffer that holds `batch`. It can be `corpus_buffer`.
    pub plan_buffer: &'a Buffer,
    /// See [`ScheduledRun`](super::plan::ScheduledRun).
    pub is_forward_only: bool,
}

impl Stages<'_, '_> {
    pub fn make_params(&self, flags: u32) -> LatticeParams {
        let stride = self.pass.layout.stride;
        LatticeParams {
            flags: self.pass.params.flags | flags,
            token_count: self.batch.token_count as u32,
            sequence_count: self.batch.step_counts.len() as u32,
            jobs_offset: self.batch.sequences_offset,
            origins_offset: self.batch.origins_offset,
            entries_offset: (self.batch.joined_segment_count * stride * (stride / 4 + 1)) as u32,
            ..self.corpus.add_params(self.pass.params)
        }
    }

    pub fn dispatch(
        &mut self,
        shader: Shader,
        params: &LatticeParams,
        buffers: &[&Buffer],
        workgroup_count: usize,
    ) -> Result<()> {
        self.pass.dispatch(self.recorder, shader, params, buffers, workgroup_count)
    }

    /// `max_count`, or the lower limit on the work of a dispatch that a test has set.
    pub fn limit_count(&self, max_count: usize) -> usize {
        let limit = self.recorder.device.limits.steps;
        limit.map_or(max_count, |limit| max_count.min(limit as usize)).max(1)
    }

    /// The parameters of the dispatches that cover the postings of `side` in `window`.
    pub fn split_postings(&self, side: usize, window: &Window, flags: u32) -> Vec<LatticeParams> {
        let rows = &self.corpus.sides[side];
        let base = window.add_params(rows.add_params(self.make_params(flags)));
        split_dispatches(base, rows.max_posting_count, self.limit_count(MAX_TERMS)).collect()
    }

    pub fn compute_scores(&mut self) -> Result<()> {
        let Pass { layout, workspace, weights, params: base } = self.pass;
        let Workspace { tables, sgd_state, hot_weights, .. } = &**workspace;
        for side in 0..self.corpus.sides.len() {
            let (windows, scores) =
                (&layout.windows[side], [&workspace.scores, &workspace.arc_scores][side]);
            let hot_row_count = if side == 0 { base.hot_row_count } else { 0 };
            // Windows that hold only hot rows are skipped, but one dispatch must add those rows.
            let first = windows.partition_point(|window| window.rows.end <= hot_row_count as usize);
            let mut first_flags = OVERWRITE;
            for (index, window) in windows[first.min(windows.len() - 1)..].iter().enumerate() {
                let part = &weights.parts[window.part];
                let (corpus, plan, directory) =
                    (self.corpus_buffer, self.plan_buffer, &window.directory);
                let buffers =
                    [corpus, plan, directory, tables, sgd_state, part, hot_weights, scores];
                let workgroup_count =
                    count_workgroups(self.batch.token_count * window.row_quad_count);
                for params in self.split_postings(side, window, select_flag(index == 0, HOT_ROWS)) {
                    let flags = params.flags | std::mem::take(&mut first_flags);
                    let params = LatticeParams { flags, hot_row_count, ..params };
                    self.dispatch(Shader::Scores, &params, &buffers, workgroup_count)?;
                }
            }
        }
        Ok(())
    }

    pub fn mask_labels(&mut self) -> Result<()> {
        let buffers = [self.corpus_buffer, self.plan_buffer, &self.pass.workspace.scores];
        let workgroup_count =
            count_workgroups(self.batch.token_count * self.pass.layout.stride / 4);
        self.dispatch(Shader::MaskLabels, &self.make_params(0), &buffers, workgroup_count)
    }

    fn join_slices(&mut self, flags: u32) -> Result<()> {
        let Some(slice) = self.batch.slice else { return Ok(()) };
        let Workspace { forward, backward, token_terms, scores, slice_messages, .. } =
            &*self.pass.workspace;
        let flags = flags | select_flag(!slice.is_last && !self.is_forward_only, HAS_NEXT_SLICE);
        let params = LatticeParams { slice_index: slice.index as u32, ..self.make_params(flags) };
        let buffers = [forward, backward, token_terms, scores, slice_messages];
        self.dispatch(
            Shader::JoinSlices,
            &params,
            &buffers,
            count_workgroups(self.pass.layout.stride / 4),
        )
    }

    /// Stores the best paths in `token_terms`.
    pub fn run_viterbi(&mut self) -> Result<()> {
        self.join_slices(MAXIMUM)?;
        self.run_recursion(MAXIMUM)?;
        let Workspace {
            tables,
            arc_scores,
            scores,
            forward,
            backward,
            segment_data,
            token_terms,
            ..
        } = &*self.pass.workspace;
        let buffers = [
            self.plan_buffer,
            tables,
            arc_scores,
            scores,
            forward,
            backward,
            segment_data,
            token_terms,
        ];
        let basis_count = self.batch.joined_segment_count * self.pass.layout.label_count;
        for (flags, item_count) in [(BASIS, basis_count), (0, self.batch.segment_count)] {
            let params = LatticeParams {
                jobs_offset: self.batch.segments_offset,
                item_count: item_count as u32,
                ..self.make_params(flags)
            };
            let workgroup_count = item_count.div_ceil(BACKTRACK_WORKGROUP_SIZE as usize);
            self.dispatch(Shader::ViterbiBacktrack, &params, &buffers, workgroup_count)?;
        }
        self.join_slices(MAXIMUM | STORE)
    }

    /// Fills `residual` and adds to `token_terms`; see `marginals.wgsl` for `flags`.
    pub fn compute_marginals(&mut self, flags: u32) -> Result<()> {
        self.join_slices(flags)?;
        self.run_recursion(0)?;
        self.join_slices(flags | STORE)?;
        if self.is_forward_only {
            return Ok(());
        }
        let Workspace {
            wide_range_stamp,
            tables,
            arc_scores,
            scores,
            forward,
            backward,
            residual,
            token_terms,
            ..
        } = &*self.pass.workspace;
        let (corpus, plan) = (self.corpus_buffer, self.plan_buffer);
        let buffers = [
            corpus,
            plan,
            wide_range_stamp,
            tables,
            arc_scores,
            scores,
            forward,
            backward,
            residual,
            token_terms,
        ];
        let group_count = Geometry::for_marginals(self.pass.layout.stride).group_count;
        let workgroup_count = self.batch.token_count.div_ceil(group_count);
        self.dispatch(Shader::Marginals, &self.make_params(flags), &buffers, workgroup_count)
    }
}
