//! Optimisers that update the weights from the gradient of one sequence or mini-batch.

pub(super) mod adagrad;
pub(super) mod asgd;
mod calibration;
pub(super) mod online;
pub(super) mod sgd;
pub(super) mod sgd_l1;
