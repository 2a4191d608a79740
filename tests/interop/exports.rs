//! Tests that an export either preserves the decoding results under the target tool's rules or
//! fails.

use chaincrf::corpus::Dialect::{self, Crfpp, Native, Wapiti};
use chaincrf::interop::{ModelFormat, export_model};
use chaincrf::labels::Scheme;
use chaincrf::model::{Model, ModelKind, Settings};
use chaincrf::random::Random;

use crate::sample_models::{
    WORDS, build_item_model, build_template_model, compute_results, generate_sequences, make_space,
};

#[track_caller]
fn assert_round_trip(model: &Model, format: ModelFormat, words: &[&'static str]) {
    let bytes = export_model(model, format).unwrap();
    let imported = Model::from_bytes(&bytes).unwrap();
    assert_eq!(imported.get_vocabulary().labels, model.get_vocabulary().labels);
    let data = generate_sequences(&mut Random::new(1, 1), words, 200);
    for (expected, actual) in
        compute_results(model, &data).into_iter().zip(compute_results(&imported, &data))
    {
        // Folding the start and end weights changes the rounding order of the `f32` sums.
        assert!(
            (expected - actual).abs() < 1e-4,
            "{format}, {:?}: {expected} and {actual}",
            model.get_vocabulary().template
        );
    }
}

#[test]
fn basic_templates_export_to_wapiti_and_crfpp() {
    let templates = [
        "U0:%x[0,0]\nU1:%x[-1,0]/%x[1,1]\nB",
        "U:%x[-5,0]\nU:%x[5,1]\nU:%x[-2,0]%x[-1,0]%x[2,0]",
        "U0:%x[0,0]\nu0:%x[0,1]\nB\nb",
        "*:%x[-1,0]\nU:%x[0,1]\n*\nB1:%x[1,0]",
        "U%x[0,0]\nB%x[0,1]",
        "U0:%x[0,0]\nB\nB\nBb\nB%x[0,0]",
        "U 0 %x[ +1 , 0 ] # a comment\nBb\nB%x[0,0]",
    ];
    for (seed, template) in (0..).zip(templates) {
        for (dialect, boundaries) in [(Native, true), (Native, false), (Wapiti, true)] {
            let model = build_template_model(
                template,
                dialect,
                make_space(ModelKind::Crf, boundaries),
                &WORDS[..if dialect == Native { 10 } else { 5 }],
                seed,
            );
            assert_round_trip(&model, ModelFormat::Wapiti, &WORDS);
            assert_round_trip(
                &model,
                ModelFormat::Crfpp,
                &WORDS[..if dialect == Native { 10 } else { 5 }],
            );
        }
    }
}

#[test]
fn attribute_with_empty_name_is_omitted() {
    let model =
        build_template_model("U0:%x[0,0]\nB", Native, make_space(ModelKind::Crf, false), &WORDS, 1);
    let mut vocabulary = model.get_vocabulary().clone();
    vocabulary.nodes =
        [&b""[..]].into_iter().chain(model.get_vocabulary().nodes.iter().skip(1)).collect();
    let model_with_empty_name =
        Model::new(&vocabulary, model.get_layout(), model.get_weights(), Settings::default())
            .unwrap();
    for format in [ModelFormat::Wapiti, ModelFormat::Crfpp] {
        assert_round_trip(&model_with_empty_name, format, &WORDS);
    }
}

#[test]
fn format_specific_features_round_trip() {
    let cases: [(&str, Dialect, ModelKind, ModelFormat); 7] = [
        (
            "u:%M[-1,0,\"^.?.?\"]\n*:%t[0,1,\"\\u\"]\nb\nb%m[0,0,\"\\d\"]\nu:%X[-9,0]",
            Wapiti,
            ModelKind::Crf,
            ModelFormat::Wapiti,
        ),
        (
            "U:%t[-1,0,\"ing$\"]\nU:%x[@1,0]/%x[@-3,1]\nU:%m[0,0,\"É\"]\nB",
            Native,
            ModelKind::Crf,
            ModelFormat::Wapiti,
        ),
        ("U:%x[-1,0]\nB\nB:%x[0,1]", Native, ModelKind::Memm, ModelFormat::Wapiti),
        ("U:%x[-1,0]\nB", Native, ModelKind::Maxent, ModelFormat::Crfpp),
        ("U:%x[-2,0]\nB", Crfpp, ModelKind::Crf, ModelFormat::Wapiti),
        ("U:%x[-8,0]\nB", Native, ModelKind::Crf, ModelFormat::Crfpp),
        ("u:%x[-7,0]/%x[6,0]\nb", Wapiti, ModelKind::Crf, ModelFormat::Crfpp),
    ];
    for (seed, (template, dialect, kind, format)) in (0..).zip(cases) {
        let words =
            &WORDS[..if (dialect, format) == (Wapiti, ModelFormat::Crfpp) { 5 } else { 10 }];
        assert_round_trip(
            &build_template_model(template, dialect, make_space(kind, true), words, seed),
            format,
            words,
        );
    }
    assert_round_trip(
        &build_item_model(make_space(ModelKind::Crf, false), 0),
        ModelFormat::Crfsuite,
        &WORDS,
    );
    assert_round_trip(
        &build_item_model(make_space(ModelKind::Crf, true), 0),
        ModelFormat::Chaincrf,
        &WORDS,
    );
}

fn build_constrained_model(scheme: Scheme, labels: [&str; 3], boundaries: bool) -> Model {
    let space = make_space(ModelKind::Crf, boundaries);
    let model = build_template_model("U:%x[0,0]\nU1:%x[-1,1]\nB", Native, space, &WORDS[..5], 2);
    let mut vocabulary = model.get_vocabulary().clone();
    vocabulary.labels = labels.into_iter().collect();
    let settings = Settings { scheme: Some(scheme), ..Settings::default() };
    Model::new(&vocabulary, model.get_layout(), model.get_weights(), settings).unwrap()
}

#[test]
fn scheme_is_exported_as_weights() {
    for (scheme, labels) in [(Scheme::Bio, ["B-X", "I-X", "O"]), (Scheme::Bmes, ["B", "E", "S"])] {
        for format in [ModelFormat::Wapiti, ModelFormat::Crfpp] {
            assert_round_trip(&build_constrained_model(scheme, labels, true), format, &WORDS);
        }
    }
}

#[track_caller]
fn assert_export_fails(model: &Model, format: ModelFormat, expected_message: &str) {
    let error = export_model(model, format).expect_err(expected_message).to_string();
    assert!(error.contains(expected_message), "{error}");
}

#[test]
fn unsupported_export_fails_and_suggests_parameter() {
    let default_space = make_space(ModelKind::Crf, false);
    let build_native_model = |template: &str, words: &[&'static str]| {
        build_template_model(template, Native, default_space, words, 0)
    };
    for macro_call in [
        "%X[0,0]",
        "%lower[0,0]",
        "%suffix[0,0,2]",
        "%shape[0,0]",
        "%m[0,0,\".$\"]",
        "%t[0,0,\"\\u\"]",
        "%t[0,0,\"É?a\"]",
        "%t[-1,0,\"B\"]",
        "%x[-9,0]",
        "%test[0,0,\"a\"]",
        "%match[0,0,\"a\"]",
    ] {
        let model = build_native_model(&format!("U:{macro_call}\nB"), &WORDS);
        assert_export_fails(&model, ModelFormat::Wapiti, "dialect=wapiti");
        assert_export_fails(&model, ModelFormat::Crfpp, "dialect=crfpp");
    }
    assert_export_fails(
        &build_native_model("U:%x[6,0]", &WORDS),
        ModelFormat::Wapiti,
        "dialect=wapiti",
    );
    assert_export_fails(
        &build_native_model("U:%x[-1,0]", &["a", "_x-1"]),
        ModelFormat::Wapiti,
        "dialect=wapiti",
    );
    assert_export_fails(
        &build_native_model("U:%x[@1,0]", &WORDS),
        ModelFormat::Crfpp,
        "dialect=crfpp",
    );
    assert_export_fails(
        &build_native_model("B:%x[0,0]", &WORDS),
        ModelFormat::Crfsuite,
        "template",
    );
    let memm =
        build_template_model("U:%x[0,0]\nB", Native, make_space(ModelKind::Memm, false), &WORDS, 0);
    for format in [ModelFormat::Crfsuite, ModelFormat::Crfpp] {
        assert_export_fails(&memm, format, "kind=crf");
    }
    assert_export_fails(
        &build_item_model(make_space(ModelKind::Crf, true), 0),
        ModelFormat::Crfsuite,
        "boundaries=off",
    );
    for format in [ModelFormat::Wapiti, ModelFormat::Crfpp] {
        assert_export_fails(&build_item_model(default_space, 0), format, "template");
        assert_export_fails(
            &build_native_model("U:%x[0,0]", &["New York"]),
            format,
            "separator=blank",
        );
    }
    let mut constrained_memm = memm;
    constrained_memm.set_scheme(Some(Scheme::Bio));
    assert_export_fails(&constrained_memm, ModelFormat::Wapiti, "scheme=none");
    assert_export_fails(
        &build_constrained_model(Scheme::Bio, ["B", "I", "O"], false),
        ModelFormat::Crfsuite,
        "scheme=none",
    );
    for format in [ModelFormat::Wapiti, ModelFormat::Crfsuite, ModelFormat::Crfpp] {
        assert_export_fails(&build_native_model("U:%x[0,0]", &["a\0b"]), format, "NUL");
        assert_export_fails(
            &build_template_model("U:%x[0,0]\nB\0x", Crfpp, default_space, &WORDS, 0),
            format,
            "NUL",
        );
    }
}
