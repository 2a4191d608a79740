//! The weight layout and the model file.

mod feature_space;
mod file;
mod layout;
mod pack;

#[cfg(feature = "train")]
pub(crate) use feature_space::TableCells;
pub use feature_space::{Pairs, Space};
pub use file::{Model, Settings};
pub use layout::{Layout, ModelKind, Row, Table};
