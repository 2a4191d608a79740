//! Fuzzes the template parser in each dialect.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| chaincrf_fuzz::fuzz_template(input));
