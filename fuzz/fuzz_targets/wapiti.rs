//! Fuzzes parsing, dumping and writing Wapiti's model format.

#![no_main]

use chaincrf::interop::wapiti::ModelFile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(mut contents) = ModelFile::parse("model".as_ref(), input) {
        contents.write_dump(2, false, &mut std::io::sink()).unwrap();
        contents.remove_zero_attributes();
        let mut written = Vec::new();
        contents.write(&mut written).unwrap();
        assert_eq!(ModelFile::parse("model".as_ref(), &written).unwrap(), contents);
        chaincrf_fuzz::fuzz_model(input);
    }
});
