//! Tests that a corrupt model file is either rejected or loaded as a valid model.

use chaincrf::corpus::Dialect;
use chaincrf::interop::{ModelFormat, crfpp, export_model};
use chaincrf::model::{Model, ModelKind};
use chaincrf::random::Random;

use crate::sample_models::{WORDS, build_item_model, build_template_model, make_space};

fn build_model_files() -> [Vec<u8>; 4] {
    let model = build_template_model(
        "U:%x[0,0]\nB\nB:%x[0,1]",
        Dialect::Native,
        make_space(ModelKind::Crf, true),
        &WORDS[..3],
        0,
    );
    let mut text = Vec::new();
    crfpp::ModelFile::from_model(&model).unwrap().write_text(&mut text).unwrap();
    let items = export_model(
        &build_item_model(make_space(ModelKind::Crf, false), 0),
        ModelFormat::Crfsuite,
    )
    .unwrap();
    [
        export_model(&model, ModelFormat::Wapiti).unwrap(),
        export_model(&model, ModelFormat::Crfpp).unwrap(),
        text,
        items,
    ]
}

#[test]
fn truncation_error_includes_path() {
    for file in build_model_files() {
        Model::from_bytes(&file).unwrap();
        for length in 0..file.len() {
            let error = Model::from_bytes(&file[..length]).unwrap_err().to_string();
            assert!(error.starts_with("<model bytes>: "), "{error}");
        }
    }
}

#[test]
fn mutated_files_never_panic() {
    let random = &mut Random::new(5, 0);
    for file in build_model_files() {
        // Mutate only nonzero bytes: most of a binary file is empty slots, which are never read.
        let offsets = Vec::from_iter((0..file.len() - 4).filter(|&offset| file[offset] != 0));
        let mut rejected_count = 0;
        for _ in 0..3000 {
            let mut mutated = file.clone();
            for _ in 0..=random.next_below(3) {
                let (offset, source_offset) = (
                    offsets[random.next_below(offsets.len())],
                    offsets[random.next_below(offsets.len())],
                );
                match random.next_below(4) {
                    0 => mutated[offset] = random.next_below(256) as u8,
                    1 => mutated[offset] = mutated[offset].wrapping_add(1),
                    2 => mutated[offset..offset + 4].fill(0xff),
                    _ => mutated.copy_within(source_offset..source_offset + 4, offset),
                }
            }
            match Model::from_bytes(&mutated) {
                Ok(model) => assert_eq!(Model::from_bytes(&model.to_bytes()).unwrap(), model),
                Err(error) => {
                    rejected_count += usize::from(error.to_string().starts_with("<model bytes>: "))
                }
            }
        }
        assert!(rejected_count > 1000, "{rejected_count}");
    }
}
