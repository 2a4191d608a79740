//! Fuzzes the compiled corpus format, with a valid checksum.

#![no_main]

use chaincrf_fuzz::{append_checksum, fuzz_corpus};

libfuzzer_sys::fuzz_target!(|input: &[u8]| fuzz_corpus(&append_checksum(input)));
