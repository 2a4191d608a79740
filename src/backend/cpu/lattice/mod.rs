//! Recursions over the lattice of a sequence, given its scores.

pub(super) mod forward_backward;
pub(super) mod nbest;
#[cfg(feature = "train")]
pub(super) mod particle_filter;
pub(super) mod sparse_transitions;
pub(super) mod transitions;
pub(super) mod viterbi;
