//! Optimisers that evaluate the objective on the whole corpus in each iteration.

pub(super) mod bcd;
mod blocks;
pub(crate) mod lbfgs;
pub(super) mod rprop;
