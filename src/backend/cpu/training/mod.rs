//! The training passes: gradient, SGD, the fused L-BFGS passes, and per-sequence updates.

mod backend;
pub(super) mod batch;
mod gradient;
mod memory_estimate;
pub(super) mod online_model;
mod quasi_newton;
mod residuals;
mod sgd;
mod sharded_sgd;
