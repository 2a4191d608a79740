//! CRFsuite's model file and text output.

mod cqdb;
mod file;
mod text_output;

pub(crate) use file::export_model;
pub use file::{Feature, ModelFile};
pub(super) use file::{has_signature, import_model};
pub use text_output::Performance;
