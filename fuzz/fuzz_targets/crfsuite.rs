//! Fuzzes parsing and dumping CRFsuite's model format.

#![no_main]

use chaincrf::interop::crfsuite::ModelFile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(contents) = ModelFile::parse("model".as_ref(), input) {
        contents.write_dump(&mut std::io::sink()).unwrap();
        chaincrf_fuzz::fuzz_model(input);
    }
});
