//! The loop that runs an optimiser, with its convergence test, restarts and checkpoints.

pub(crate) mod checkpoint;
mod convergence;
pub(crate) mod dyn_backend;
pub(crate) mod factory;
pub(crate) mod fingerprint;
pub(crate) mod phases;
pub(crate) mod training_loop;
