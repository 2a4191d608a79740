//! Feature extraction: converts the tokens of a batch to attribute ids.

mod attribute_id_cache;
pub(super) mod encoder;
pub(super) mod expand;
pub(super) mod key_cache;
mod key_names;
pub(super) mod merge_plan;
mod resolver;
mod stream;
mod stream_graph;
pub(super) mod text_source;
mod values;
