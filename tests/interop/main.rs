//! Tests of foreign model formats and the compatibility commands. `tests/peers` compares them with
//! the original tools.

#![cfg(feature = "cli")]

mod commands;
mod corrupt_files;
mod exports;
mod imports;
mod published;
mod sample_models;
#[path = "../cli/test_directory.rs"]
#[expect(dead_code, reason = "some helpers are used only by the native command tests")]
mod test_directory;
