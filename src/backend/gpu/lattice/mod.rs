//! The passes over sequences: how a corpus is laid out on the device, and the dispatches over it.

pub(super) mod batch;
mod corpus;
mod decoding;
mod gradient;
mod index;
pub(super) mod layout;
mod plan;
mod recursion;
mod sgd;
mod sgd_schedule;
mod stages;
mod transition_blocks;
pub(super) mod workspace;
