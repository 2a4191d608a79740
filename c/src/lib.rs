//! `libchaincrf`: the C interface. `scripts/generate-header` writes `include/chaincrf.h` from the
//! public items of this crate and their documentation.

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]

mod arguments;
mod error;
mod model;
mod result;
mod tagger;
