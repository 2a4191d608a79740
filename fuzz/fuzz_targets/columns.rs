//! Fuzzes the reader of column data.

#![no_main]

use chaincrf::corpus::Format;

libfuzzer_sys::fuzz_target!(|input: &[u8]| chaincrf_fuzz::fuzz_reader(Format::Columns, input));
