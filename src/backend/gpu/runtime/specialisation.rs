//! How the kernels distribute a row of labels over invocations, given the stride S.

use super::params::WORKGROUP_SIZE;

/// A lane group of `lane_count` invocations shares a row. A workgroup holds `group_count` of them.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub lane_count: usize,
    pub group_count: usize,
}

impl Geometry {
    /// Gives each quad an invocation, up to `max_lane_count`, and fills about `workgroup_size`.
    fn new(stride: usize, max_lane_count: usize, workgroup_size: usize) -> Self {
        let quad_count = stride / 4;
        let lane_count = quad_count.div_ceil(quad_count.div_ceil(max_lane_count));
        Self { lane_count, group_count: (workgroup_size / lane_count).max(1) }
    }

    pub fn for_recursion(stride: usize) -> Self {
        Self::new(stride, WORKGROUP_SIZE as usize, 64)
    }

    /// Every lane reads the statistics of all lanes, so a lane group is small if the row allows it.
    pub fn for_marginals(stride: usize) -> Self {
        Self::new(stride, (stride / 16).max(32), WORKGROUP_SIZE as usize)
    }
}

/// The bytes of workgroup memory that `recursion` requires for each of a lane group's jobs.
pub fn get_recursion_row_bytes(stride: usize) -> usize {
    let Geometry { lane_count, group_count } = Geometry::for_recursion(stride);
    4 * group_count * (stride + lane_count + 1)
}

/// The side of an invocation's tile in `transition_gradient`, in quads.
pub fn get_tile_quads(stride: usize) -> usize {
    if stride > 64 { 2 } else { 1 }
}

/// The number of quads that a workgroup of `reduce_transition_gradient` sums. With few labels there
/// are many chunks, so most of its invocations go to those.
pub fn get_reduction_columns(stride: usize) -> usize {
    if stride > 64 { 32 } else { 2 }
}
