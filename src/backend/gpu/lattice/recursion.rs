//! The dispatches of the forward and backward recursions, for each [`Shape`].

use std::ops::Range;

use super::plan::{MAX_BLOCK_OPERATIONS, MIN_PRODUCT_ROWS};
use super::stages::{Stages, split_dispatches};
use super::workspace::Workspace;
use crate::Result;
use crate::backend::gpu::runtime::adapter::Shape;
use crate::backend::gpu::runtime::kernels::Shader;
use crate::backend::gpu::runtime::params::{BASIS, LatticeParams, MAXIMUM, SEGMENT_STEPS};
use crate::backend::gpu::runtime::specialisation::{Geometry, get_recursion_row_bytes};
use crate::backend::gpu::runtime::split_range;

/// Mesa's software adapter silently ends an invocation's loops after 65,535 iterations in total.
const MAX_SOFTWARE_ITERATIONS: usize = 1 << 15;
/// On a GPU, this keeps the longest job of a dispatch below the watchdog timeout.
const MAX_ITERATIONS: usize = 1 << 21;
/// The maximum number of jobs per lane group. It is halved under `MAXIMUM`, which needs twice the
/// registers.
const MAX_PRODUCT_ROWS: usize = 16;

fn count_directions(flags: u32) -> usize {
    if flags & (MAXIMUM | BASIS) == 0 { 2 } else { 1 }
}

impl Stages<'_, '_> {
    /// Returns the number of jobs per lane group. A larger value reduces the loads of the table,
    /// but also the workgroup count.
    fn select_row_count(&self, flags: u32) -> usize {
        if self.batch.shape != Shape::Product {
            return 1;
        }
        let (stride, direction_count) = (self.pass.layout.stride, count_directions(flags));
        let memory_rows =
            self.recorder.device.adapter.workgroup_bytes as usize / get_recursion_row_bytes(stride);
        let max_rows = (MAX_PRODUCT_ROWS * direction_count / 2).min(1 << memory_rows.ilog2());
        let group_count = Geometry::for_recursion(stride).group_count;
        let job_count = self.batch.step_counts.len() * direction_count;
        let workgroup_count = self.recorder.device.adapter.estimate_full_workgroup_count();
        let fills_device = job_count >= workgroup_count * group_count * max_rows;
        if fills_device { max_rows } else { max_rows.min(MIN_PRODUCT_ROWS) }
    }

    /// The number of steps of `iteration_count` loop iterations each that one dispatch takes.
    fn get_max_steps(&self, iteration_count: usize) -> usize {
        let is_software = self.recorder.device.adapter.software;
        self.limit_count(
            if is_software { MAX_SOFTWARE_ITERATIONS } else { MAX_ITERATIONS } / iteration_count,
        )
    }

    fn dispatch_recursion(
        &mut self,
        base: LatticeParams,
        row_count: usize,
        items: Range<usize>,
    ) -> Result<()> {
        let Workspace { tables, scores, forward, backward, arc_scores, segment_data, .. } =
            &*self.pass.workspace;
        let buffers =
            [self.plan_buffer, tables, scores, forward, backward, arc_scores, segment_data];
        let job_count = Geometry::for_recursion(self.pass.layout.stride).group_count * row_count;
        let workgroup_count = items.len().div_ceil(job_count) * count_directions(base.flags);
        let params =
            LatticeParams { first_item: items.start as u32, item_count: items.end as u32, ..base };
        let kernel = self.pass.make_kernel(Shader::Recursion, base.flags).with_row_count(row_count);
        self.recorder.dispatch(kernel, &params, &buffers, workgroup_count)
    }

    /// Computes the message at which the recursion enters each segment.
    fn join_segments(&mut self, base: LatticeParams) -> Result<()> {
        let (stride, segment_count) = (self.pass.layout.stride, self.batch.joined_segment_count);
        let basis = LatticeParams { flags: base.flags | BASIS, end: SEGMENT_STEPS, ..base };
        let segment_operations = u64::from(SEGMENT_STEPS) * stride.pow(3) as u64;
        let max_segments = self.limit_count((MAX_BLOCK_OPERATIONS / segment_operations) as usize);
        for items in split_range(segment_count * stride, max_segments * stride) {
            self.dispatch_recursion(basis, 1, items)?;
        }
        let base = LatticeParams { item_count: segment_count as u32, ..base };
        let join_count = (self.batch.step_counts[0] / SEGMENT_STEPS) as usize;
        let buffers =
            [self.plan_buffer, &self.pass.workspace.scores, &self.pass.workspace.segment_data];
        let workgroup_count = segment_count * count_directions(base.flags);
        split_dispatches(base, join_count, self.get_max_steps(2 * stride)).try_for_each(|params| {
            self.dispatch(Shader::JoinSegments, &params, &buffers, workgroup_count)
        })
    }

    /// Fills the messages: in both directions, or only forward if `flags` has [`MAXIMUM`].
    pub(super) fn run_recursion(&mut self, flags: u32) -> Result<()> {
        let (batch, quad_count) = (self.batch, self.pass.layout.stride / 4);
        let row_count = self.select_row_count(flags);
        let lane_count = Geometry::for_recursion(4 * quad_count).lane_count;
        let row_iterations = quad_count.div_ceil(lane_count) * (2 * quad_count + 10);
        let max_steps = self.get_max_steps(3 * lane_count + (row_count + 1) * row_iterations);
        let base = self.make_params(flags);
        if batch.shape == Shape::Segments {
            let base = LatticeParams { jobs_offset: batch.segments_offset, ..base };
            self.join_segments(base)?;
            return split_dispatches(base, SEGMENT_STEPS as usize, max_steps)
                .try_for_each(|params| self.dispatch_recursion(params, 1, 0..batch.segment_count));
        }
        split_dispatches(base, batch.step_counts[0] as usize, max_steps).try_for_each(|params| {
            // The first dispatch also initialises the sequences that have no steps.
            let is_running = |&step_count: &u32| params.begin == 0 || step_count > params.begin;
            self.dispatch_recursion(
                params,
                row_count,
                0..batch.step_counts.partition_point(is_running),
            )
        })
    }
}
