//! Fuzzes CRF++'s binary and text model formats.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if input.starts_with(b"version:") || input.starts_with(&100_u32.to_le_bytes()) {
        chaincrf_fuzz::fuzz_model(input);
    }
});
