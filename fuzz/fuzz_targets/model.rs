//! Fuzzes the native model format, with a valid checksum.

#![no_main]

use chaincrf_fuzz::{append_checksum, fuzz_model};

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz_model(&append_checksum(input)));
