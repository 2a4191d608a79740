//! Tests of model packing, the native model file, and atomic file replacement.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use chaincrf::corpus::{Batch, CorpusBuilder, Dialect, Encoder, ReadOptions, Template, Vocabulary};
use chaincrf::labels::Scheme;
use chaincrf::model::{Layout, Model, Pairs, Settings, Space};
use chaincrf::{FileKind, OutputFile};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use twox_hash::XxHash3_64;

const NO_INPUTS: [&Path; 0] = [];

/// Builds an unpacked model whose weights cycle through `pattern`.
fn build_unpacked_model(
    label_count: usize,
    features: Pairs,
    pattern: &[f32],
) -> (Vocabulary, Layout, Vec<f32>) {
    let template = Template::parse("U:%x[0,0]\nUs:%suffix[-1,0,1]\nB\nB:%x[0,0]", Dialect::Native);
    let options = ReadOptions {
        template: Some(template.unwrap()),
        skip_normalisation: true,
        ..Default::default()
    };
    let mut builder = CorpusBuilder::new(&options);
    let words = (0..2 * label_count + 3).map(|t| [format!("w{}", t * t % 7)]);
    builder
        .push_rows(words, (0..2 * label_count + 3).map(|t| format!("L{}", t % label_count)))
        .unwrap();
    let corpus = builder.finish().unwrap();
    let Vocabulary { nodes, edges, .. } = &corpus.vocabulary;
    let space = Space { features, ..Space::default() };
    let layout =
        space.build_layout(&corpus.sequences, label_count, nodes.len(), edges.len()).unwrap();
    let weights = pattern.iter().copied().cycle().take(layout.get_weight_count()).collect();
    (corpus.vocabulary, layout, weights)
}

fn build_small_model() -> Model {
    let (vocabulary, layout, weights) = build_unpacked_model(3, Pairs::Seen, &[0.5, 0.0, -2.0]);
    let training = serde_json::json!({"algorithm": "lbfgs", "l2": 0.1});
    let settings = Settings { scheme: Some(Scheme::Bio), training, ..Settings::default() };
    Model::new(&vocabulary, &layout, &weights, settings).unwrap()
}

/// Collects the nonzero weights, keyed by table index, row name and cell.
fn collect_named_weights(
    vocabulary: &Vocabulary,
    layout: &Layout,
    weights: &[f32],
) -> BTreeMap<(usize, Vec<u8>, usize), f32> {
    let tables = [
        (layout.get_transition_table(), None),
        (layout.get_boundary_table(), None),
        (layout.get_edge_table(), Some(&vocabulary.edges)),
        (layout.get_node_table(), Some(&vocabulary.nodes)),
    ];
    let mut named_weights = BTreeMap::new();
    for (table_index, (table, names)) in tables.into_iter().enumerate() {
        for row in 0..table.get_row_count() {
            let name = names.map_or(vec![row as u8], |names| names.get(row as u32).to_vec());
            assert!(names.is_none_or(|names| names.find(&name) == Some(row as u32)));
            let entries =
                table.get_row(row).iter_entries().filter(|&(_, index)| weights[index] != 0.0);
            named_weights.extend(
                entries.map(|(cell, index)| ((table_index, name.clone(), cell), weights[index])),
            );
        }
    }
    named_weights
}

/// Recomputes the checksum of modified `bytes`, so that validation continues past it.
fn update_checksum(bytes: &mut [u8]) {
    let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = XxHash3_64::oneshot(body).to_le_bytes();
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn packing_and_saving_preserve_weights(
        label_count in 1..20usize,
        all_pairs: bool,
        pattern in prop::collection::vec(prop_oneof![5 => Just(0.0), 1 => -9.0..9.0f32], 1..60),
    ) {
        let features = if all_pairs { Pairs::All } else { Pairs::Seen };
        let (vocabulary, layout, weights) = build_unpacked_model(label_count, features, &pattern);
        let model = Model::new(&vocabulary, &layout, &weights, Settings::default()).unwrap();
        let packed_weights =
            collect_named_weights(model.get_vocabulary(), model.get_layout(), model.get_weights());
        prop_assert_eq!(&packed_weights, &collect_named_weights(&vocabulary, &layout, &weights));
        for name in model.get_vocabulary().nodes.iter() {
            prop_assert!(packed_weights.keys().any(|key| key.0 == 3 && key.1 == name));
        }
        let opened = Model::from_bytes(&model.to_bytes()).unwrap();
        prop_assert_eq!(opened.to_bytes(), model.to_bytes());
        prop_assert_eq!(opened, model);
    }
}

#[test]
fn truncated_or_modified_file_is_rejected() {
    let bytes = build_small_model().to_bytes();
    for offset in 0..bytes.len() {
        assert!(Model::from_bytes(&bytes[..offset]).is_err());
        let mut modified = bytes.clone();
        modified[offset] ^= 1 << (offset % 8);
        assert!(Model::from_bytes(&modified).is_err());
    }
}

#[test]
fn modified_file_with_valid_checksum_is_rejected_or_usable() {
    let bytes = build_small_model().to_bytes();
    let mut batch = Batch::default();
    batch.push_rows([["w0"], ["w1"], ["w4"], ["new"]]).unwrap();
    let mut rejected_count = 0;
    for (offset, value) in
        (0..bytes.len()).flat_map(|offset| [0, 1, b'9', 0xff].map(|value| (offset, value)))
    {
        let mut modified = bytes.clone();
        modified[offset] = value;
        update_checksum(&mut modified);
        let Ok(model) = Model::from_bytes(&modified) else {
            rejected_count += 1;
            continue;
        };
        assert!(model.get_weights().iter().all(|weight| weight.is_finite()));
        assert_eq!(model.get_weights().len(), model.get_layout().get_weight_count());
        if let Ok(sequences) = Encoder::new(model.get_vocabulary()).encode(&batch) {
            model.get_layout().validate_sequences(sequences).unwrap();
        }
    }
    assert!(rejected_count > 1000);
}

#[test]
fn weights_must_be_finite_and_match_layout() {
    let (vocabulary, layout, mut weights) = build_unpacked_model(2, Pairs::All, &[1.0]);
    assert!(Model::new(&vocabulary, &layout, &weights[1..], Settings::default()).is_err());
    weights[3] = f32::NAN;
    let error = Model::new(&vocabulary, &layout, &weights, Settings::default()).unwrap_err();
    assert_eq!(error.to_string(), "a weight is not finite");
}

#[test]
fn errors_include_path_and_cause() {
    let directory = tempfile::tempdir().unwrap();
    let (path, bytes) = (directory.path().join("m.model"), build_small_model().to_bytes());
    let mut newer_version = bytes.clone();
    newer_version["chaincrf model ".len()] = b'3';
    update_checksum(&mut newer_version);
    let cases = [
        (&bytes[..300], "truncated"),
        (b"", "empty"),
        (b"a B\n", "not a model"),
        (&newer_version, "version"),
    ];
    for (content, expected_message) in cases {
        fs::write(&path, content).unwrap();
        let message = Model::open(&path).unwrap_err().to_string();
        assert!(message.contains("m.model") && message.contains(expected_message), "{message}");
    }
}

#[test]
fn version_1_fixture_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1.model");
    assert_eq!(Model::open(path).unwrap(), build_small_model());
}

#[test]
fn model_can_overwrite_its_mapped_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m");
    build_small_model().save(&path).unwrap();
    let opened = Model::open(&path).unwrap();
    opened.save(&path).unwrap();
    assert_eq!(opened, Model::open(&path).unwrap());
    assert_eq!(fs::read(&path).unwrap(), build_small_model().to_bytes());
}

#[test]
fn output_path_is_validated_without_creating_files() {
    let directory = tempfile::tempdir().unwrap();
    let (root, data) = (directory.path(), directory.path().join("data"));
    fs::write(&data, "a B").unwrap();
    for path in [
        root.to_owned(),
        root.join("missing/m"),
        root.join("new/"),
        data.join("m"),
        root.join("./data"),
    ] {
        assert!(OutputFile::new(&path, FileKind::Text, [&data]).is_err(), "{path:?}");
    }
    OutputFile::new(root.join("m"), FileKind::Model, [&data]).unwrap();
    assert_eq!(fs::read_dir(root).unwrap().count(), 1);
}

#[test]
fn failed_write_preserves_existing_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m");
    fs::write(&path, "old").unwrap();
    let failing_write = |out: &mut (dyn std::io::Write + Send)| {
        out.write_all(&[0; 100_000]).and(Err(std::io::ErrorKind::StorageFull.into()))
    };
    assert!(
        OutputFile::new(&path, FileKind::Text, NO_INPUTS).unwrap().write(failing_write).is_err()
    );
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[cfg(unix)]
#[test]
fn save_handles_symlinks_fifos_and_permissions() {
    use std::io::Read;
    use std::os::unix::fs::{PermissionsExt, symlink};

    let directory = tempfile::tempdir().unwrap();
    let [regular_file, link, link_target] =
        ["plain", "link", "real"].map(|name| directory.path().join(name));
    let get_mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&regular_file, "").unwrap();
    symlink("real", &link).unwrap();
    build_small_model().save(&link).unwrap();
    assert!(link.is_symlink());
    assert_eq!(get_mode(&link_target), get_mode(&regular_file));
    assert!(OutputFile::new(&link, FileKind::Model, [&link_target]).is_err());

    fs::set_permissions(&link_target, fs::Permissions::from_mode(0o600)).unwrap();
    build_small_model().save(&link).unwrap();
    assert_eq!(
        (get_mode(&link_target), Model::open(&link_target).unwrap()),
        (0o600, build_small_model())
    );

    let fifo = directory.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    std::thread::scope(|scope| {
        scope.spawn(|| build_small_model().save(&fifo).unwrap());
        let mut bytes = Vec::new();
        fs::File::open(&fifo).unwrap().read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, build_small_model().to_bytes());
    });
    assert!(!fifo.is_file());
}
