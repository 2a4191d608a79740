//! Fuzzes the checkpoint of each algorithm, with a valid checksum.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| chaincrf_fuzz::fuzz_checkpoint(input));
