//! Building, splitting and compiling a training corpus.

mod attribute_counter;
pub(super) mod builder;
mod column_kinds;
mod compiled;
mod concatenation;
pub(super) mod corpus;
mod dense_attributes;
mod external_merge;
pub(super) mod scan;
mod spill_buffer;
mod split;
mod worker;
