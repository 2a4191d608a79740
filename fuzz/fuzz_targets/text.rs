//! Fuzzes the running text reader.

#![no_main]

use chaincrf::corpus::Format;

libfuzzer_sys::fuzz_target!(|input: &[u8]| chaincrf_fuzz::fuzz_reader(Format::Text, input));
