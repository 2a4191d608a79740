//! Compares generated attributes with those in models written by Wapiti and CRF++.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use chaincrf::corpus::{Corpus, Dialect, ReadOptions, Template, Vocabulary};

fn get_models_directory() -> Option<PathBuf> {
    let shared_directory = std::env::var_os("CHAINCRF_SHARED");
    if shared_directory.is_none() {
        // The test harness captures `eprintln!`, but not direct writes to stderr.
        let _ = writeln!(std::io::stderr(), "skipped: CHAINCRF_SHARED is not set");
    }
    Some(Path::new(&shared_directory?).join("models"))
}

/// Returns the attributes generated from the training data in `directory`, and the transition line.
fn generate_attributes(directory: &Path, dialect: Dialect, min_count: usize) -> BTreeSet<Vec<u8>> {
    let template = Template::open(directory.join("template.txt"), dialect).unwrap();
    let options = ReadOptions {
        template: Some(template.clone()),
        min_count,
        lenient: true,
        ..Default::default()
    };
    let Vocabulary { nodes, edges, .. } =
        Corpus::read([directory.join("train.txt")], &options).unwrap().vocabulary;
    nodes
        .iter()
        .chain(edges.iter())
        .chain(template.get_transition_line())
        .map(<[u8]>::to_vec)
        .collect()
}

#[test]
fn attributes_match_crfpp_model() {
    let Some(directory) =
        get_models_directory().map(|models_directory| models_directory.join("crfpp-text"))
    else {
        return;
    };
    let model = fs::read_to_string(directory.join("model")).unwrap();
    let attribute_lines = model.split("\n\n").nth(3).unwrap().lines();
    let expected: BTreeSet<Vec<u8>> =
        attribute_lines.map(|line| line.split_once(' ').unwrap().1.into()).collect();
    assert!(generate_attributes(&directory, Dialect::Crfpp, 2) == expected);
    assert!(generate_attributes(&directory, Dialect::Native, 2) == expected);
}

#[test]
fn patterns_match_wapiti_model_and_generate_all_its_attributes() {
    let Some(models_directory) = get_models_directory() else { return };
    for directory in ["wapiti-regex", "wapiti-memm"].map(|name| models_directory.join(name)) {
        let model = fs::read_to_string(directory.join("model")).unwrap();
        let iter_section_strings = |section: usize| {
            let lines = model.split("#qrk#").nth(section).unwrap().lines();
            lines.filter_map(|line| Some(line.split_once(':')?.1.strip_suffix(',')?.as_bytes()))
        };
        let template = Template::open(directory.join("template.txt"), Dialect::Wapiti).unwrap();
        assert!(template.iter_lines().eq(iter_section_strings(0)));
        // These models were compacted, so they contain only the attributes with a nonzero weight.
        let generated = generate_attributes(&directory, Dialect::Wapiti, 1);
        assert!(iter_section_strings(2).count() > 100);
        assert_eq!(iter_section_strings(2).find(|name| !generated.contains(*name)), None);
    }
}

#[test]
fn published_templates_parse() {
    let Some(models_directory) = get_models_directory() else { return };
    for path in
        fs::read_dir(models_directory.join("templates")).unwrap().map(|entry| entry.unwrap().path())
    {
        let [native, wapiti] = [Dialect::Native, Dialect::Wapiti]
            .map(|dialect| Template::open(&path, dialect).unwrap());
        assert_eq!(
            (native.iter_lines().len(), native.get_column_count()),
            (wapiti.iter_lines().len(), wapiti.get_column_count())
        );
    }
}
