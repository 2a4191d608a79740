//! Tests of model files that are small enough to score manually.

use std::io::Write;

use crate::test_directory::TestDirectory;

/// `dog` scores 1.5 as N, `runs` 0.5 as V, and V after N scores -0.25.
pub const WAPITI_MODEL: &str = "#mdl#2#3\n#rdr#2/0/0\n9:u:%x[0,0],\n1:b,\n\
    #qrk#2\n1:N,\n1:V,\n#qrk#4\n\
    5:u:dog,\n1:b,\n5:u:cat,\n6:u:runs,\n0=0x1.8p+0\n3=-0x1p-2\n9=0x1p-1\n";

/// The weights of `WAPITI_MODEL` in CRF++'s text format.
pub const CRFPP_MODEL: &str = "version: 100\ncost-factor: 1\nmaxid: 8\nxsize: 1\n\n\
    N\nV\n\nU:%x[0,0]\nB\n\n\
    2 B\n0 U:dog\n6 U:runs\n\n1.5\n0\n0\n-0.25\n0\n0\n0\n0.5\n";

fn tag_with_scores(model: impl AsRef<[u8]>, flags: &str, input: &str) -> String {
    let directory = TestDirectory::new();
    directory.write_file("m", model);
    directory.run_with_stdin(&format!("wapiti label -l -s -m m {flags}"), input).assert_success()
}

#[test]
fn all_encodings_of_model_give_same_scores() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(WAPITI_MODEL.as_bytes()).unwrap();
    let variants = [
        WAPITI_MODEL.into(),
        WAPITI_MODEL.replace("#mdl#2#", "#mdl#").replace("2/0/0", "2/0"),
        WAPITI_MODEL.replace("0=0x1.8p+0\n3=-0x1p-2", "3=-0.25\n0=1.5"),
        WAPITI_MODEL.replace('\n', "\r\n"),
        CRFPP_MODEL.into(),
        CRFPP_MODEL.replace('\n', "\r\n").replace("factor: 1", "factor: 2"),
    ];
    for variant in variants.into_iter().map(String::into_bytes).chain([gzip.finish().unwrap()]) {
        assert_eq!(
            tag_with_scores(variant, "", "dog\nruns\n"),
            "# 0 1.750000\nN\tN/1.500000\nV\tV/0.250000\n\n"
        );
    }
}

#[test]
fn duplicate_wapiti_pattern_counts_twice() {
    let model = WAPITI_MODEL.replace("#rdr#2/0/0\n", "#rdr#3/0/0\n1:b,\n");
    assert!(tag_with_scores(model, "-n 2", "dog\nruns\n").contains("V\tV/0.000000"));
}

#[test]
fn raw_mode_reads_transitions_from_input_fields() {
    let model = WAPITI_MODEL.replace("#rdr#2/0/0\n9:u:%x[0,0],\n1:b,\n", "#rdr#0/0/0\n");
    assert!(tag_with_scores(&model, "", "u:dog\nu:runs b\n").starts_with("# 0 1.75"));
    assert!(tag_with_scores(&model, "", "u:dog\nu:runs\n").starts_with("# 0 2.00"));
    assert_eq!(
        tag_with_scores(&model, "--me", ":dog\n:runs\n"),
        "# 0 1.500000\nN\tN/1.500000\n\n# 0 0.500000\nV\tV/0.500000\n\n"
    );
}

#[test]
fn malformed_model_error_states_cause() {
    let directory = TestDirectory::new();
    let cases = [
        (WAPITI_MODEL.replace("9=", "10="), "index 10"),
        (WAPITI_MODEL.replace("0x1p-1", "inf"), "weight 3"),
        (WAPITI_MODEL.replace("0x1p-1", "0x1p+999"), "not finite"),
        (WAPITI_MODEL.replace("#mdl#2#3", "#mdl#2#2"), "more weights"),
        (WAPITI_MODEL.replace("#mdl#2#3", "#mdl#3#3"), "#mdl#"),
        (WAPITI_MODEL.replace("#mdl#2#3", "#mdl#2#9999999999999999"), "truncated"),
        (WAPITI_MODEL.replace("#qrk#4", "#qrk#9999999999999999"), "truncated"),
        (WAPITI_MODEL.replace("1:V,", "1:N,"), "duplicate name"),
        (WAPITI_MODEL.replace("%x", "%q"), "not a macro"),
        (CRFPP_MODEL.replace("6 U:runs", "7 U:runs"), "offset 7"),
        (CRFPP_MODEL.replace("6 U:runs", "1 U:runs"), "offset 1"),
        (CRFPP_MODEL.replace("maxid: 8", "maxid: 9999999999999999"), "truncated"),
        (CRFPP_MODEL.replace("0.5", "nan"), "not finite"),
    ];
    for (text, expected_message) in cases {
        directory.write_file("broken", text);
        let run = directory.run_command("inspect broken");
        assert!(run.stderr.starts_with("error: broken: the "), "{run:?}");
        run.assert_failure(1, expected_message);
    }
}
