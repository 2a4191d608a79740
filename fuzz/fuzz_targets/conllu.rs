//! CoNLL-U.

#![no_main]

use chaincrf::corpus::Format;

libfuzzer_sys::fuzz_target!(|input: &[u8]| chaincrf_fuzz::data(Format::Conllu, input));
