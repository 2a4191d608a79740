//! Instruction set dispatch, aligned buffers, and dense vector and matrix kernels.

pub(super) mod buffer;
pub(super) mod device;
pub(super) mod lanes;
pub(super) mod matmul;
pub(super) mod vectors;
