//! Products of attributes with weights, which give scores, and with residuals, which give the
//! gradient.

pub(super) mod cold_attributes;
mod dense_attributes;
pub(super) mod hot_attributes;
pub(super) mod padded_weights;
pub(super) mod postings;
pub(super) mod scores;
