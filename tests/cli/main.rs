//! End-to-end tests of the `chaincrf` command.

#![cfg(feature = "cli")]

mod bench;
mod cards;
mod cases;
mod compat_input;
mod eval;
mod features;
mod inspect;
mod invalid_input;
mod layouts;
mod manual;
mod misread_input;
mod misread_layouts;
mod mpi;
mod outputs;
mod pipes;
mod report;
mod scale;
mod signals;
mod spans_in_text;
mod tag;
mod test_directory;
mod train;
mod validate;
mod warm_start;
