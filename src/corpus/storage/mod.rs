//! The flat arrays and hash maps that store a corpus.

pub(super) mod dictionary;
pub(super) mod fixed_key_map;
pub(super) mod sequences;
pub(super) mod short_string;
