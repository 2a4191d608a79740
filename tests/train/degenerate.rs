//! Degenerate and ill-conditioned data, which can cause NaN or premature termination.

use chaincrf::corpus::Corpus;
use chaincrf::decode::Tagger;
use chaincrf::model::{ModelKind, Space};
use chaincrf::train::{Algorithm, Options, Reason, Trainer};
use chaincrf::train::{BackendPreference, DeviceConfig};

use crate::{options, parse_corpus};

/// Asserts that training terminates normally, with a model that has 100% accuracy on `corpus`.
#[track_caller]
fn assert_fits_corpus(corpus: &Corpus, options: Options) {
    let (context, dev) = (
        format!("{} {:?}", options.algorithm, options.get_penalty()),
        Some(corpus.split(|_| true).1),
    );
    let trained = Trainer { options, dev, ..Trainer::default() }.train(corpus).unwrap();
    assert!(trained.objective.is_finite(), "{context}");
    assert!(
        matches!(trained.reason, Reason::Converged | Reason::MaxIterations),
        "{context}: {:?}",
        trained.reason
    );
    assert_eq!(trained.dev.unwrap().token_accuracy, 1.0, "{context}");
}

/// Builds a corpus whose labels are determined by the attributes `up` and `down`, with values of
/// the order of `magnitude`. `extra_attributes` is appended to every token.
fn make_separable_corpus(magnitude: f64, extra_attributes: &str) -> Corpus {
    let format_token = |index: usize| {
        let (label, name) = if index * index % 7 < 2 { ("UP", "up") } else { ("DOWN", "down") };
        format!(
            "{label}\t{name}:{}{extra_attributes}\n{}",
            magnitude * (1.0 + (index % 5) as f64),
            if index % 4 == 3 { "\n" } else { "" }
        )
    };
    parse_corpus("data.items", &String::from_iter((0..80).map(format_token)))
}

#[test]
fn every_algorithm_fits_huge_values() {
    for (algorithm, _) in Algorithm::NAMES {
        // The data is separated after a few iterates, and their mean need not separate it.
        let averaging = (algorithm == Algorithm::Pa).then_some(false);
        assert_fits_corpus(
            &make_separable_corpus(1e6, "\tbias"),
            Options { algorithm, averaging, ..Options::default() },
        );
    }
}

#[test]
fn tiny_values_are_fitted_without_penalty() {
    for algorithm in ["auto", "lbfgs"] {
        assert_fits_corpus(
            &make_separable_corpus(1e-6, "\tbias"),
            options!("algorithm": algorithm, "l2": 0),
        );
    }
}

/// Builds a corpus in which the probability of the label `A` increases with `x`.
/// `format_attributes` converts the token index and `x` into attributes.
fn make_noisy_corpus(format_attributes: impl Fn(usize, f64) -> String) -> Corpus {
    let mut random = chaincrf::random::Random::new(3, 0);
    let format_token = |index: usize| {
        let x = if index == 0 { 1.0 } else { 2.0 * random.next_f64() - 1.0 };
        let label = if index == 0 || x + random.next_f64() > 0.5 { "A" } else { "B" };
        format!(
            "{label}\tbias\tw{}\t{}\n{}",
            index % 9,
            format_attributes(index, x),
            if index % 5 == 4 { "\n" } else { "" }
        )
    };
    parse_corpus("data.items", &String::from_iter((0..600).map(format_token)))
}

/// Each corpus has the same information as the baseline, and its optimal weights add a negligible
/// penalty, so its optimum is no higher.
#[test]
fn likelihood_algorithms_reach_optimum_on_ill_conditioned_data() {
    let train = |corpus: &Corpus, algorithm| {
        let options = match algorithm {
            "sgd-l1" => options!("algorithm": algorithm, "l1": 1e-9),
            "auto" => options!("l2": 1e-9, "gap": 2e-5),
            _ => options!("algorithm": algorithm, "l2": 1e-9),
        };
        let trained = Trainer { options, ..Trainer::default() }.train(corpus).unwrap();
        assert_eq!(trained.reason, Reason::Converged, "{algorithm}");
        trained.objective
    };
    let baseline = train(&make_noisy_corpus(|_, x| format!("x:{x}")), "lbfgs");
    for (name, corpus) in [
        (
            "an outlier",
            make_noisy_corpus(|index, x| format!("x:{}", if index == 0 { 1e6 } else { x })),
        ),
        (
            "huge noise",
            make_noisy_corpus(|index, x| {
                format!("x:{x}\tnoise:{}", 1e6 + (index % 7) as f64 * 1e5)
            }),
        ),
        ("a large offset", make_noisy_corpus(|_, x| format!("x:{}", 300.0 + 3.0 * x))),
    ] {
        for algorithm in ["auto", "lbfgs", "sgd", "asgd", "sgd-l1", "adagrad", "rprop", "bcd"] {
            let objective = train(&corpus, algorithm);
            assert!(
                objective < baseline * 1.001,
                "{algorithm} with {name}: {objective}, baseline {baseline}"
            );
        }
    }
}

#[test]
fn sgd_calibrates_on_a_single_update() {
    assert_fits_corpus(
        &make_separable_corpus(1.0, "\tbias"),
        options!("algorithm": "sgd", "batch_size": 64),
    );
}

#[test]
fn separable_data_needs_no_penalty() {
    for algorithm in ["auto", "lbfgs", "sgd-l1", "adagrad", "rprop", "bcd"] {
        assert_fits_corpus(
            &make_separable_corpus(1.0, ""),
            options!("algorithm": algorithm, "l2": 0),
        );
    }
}

#[test]
fn every_algorithm_fits_minimal_corpora() {
    for text in ["a X\nb X\n\nc X\n", "a X\n\nb Y\n\nc Z\n", "a X\nb Y\n", "a X\n"] {
        for (algorithm, _) in Algorithm::NAMES {
            assert_fits_corpus(
                &parse_corpus("data.txt", text),
                Options { algorithm, ..Options::default() },
            );
        }
    }
}

#[test]
fn default_options_fit_label_with_five_occurrences() {
    let common =
        (0..600).map(|index| format!("the DET\nw{} NOUN\nv{} VERB\n\n", index % 90, index % 40));
    let rare = (0..5).map(|index| format!("the DET\nwow INTJ\nv{index} VERB\n\n"));
    let trained = Trainer::default()
        .train(&parse_corpus("data.txt", &String::from_iter(common.chain(rare))))
        .unwrap();
    let tagger = Tagger::new(&trained.model).unwrap();
    assert_eq!(tagger.tag([["the"], ["wow"], ["v17"]]).unwrap(), ["DET", "INTJ", "VERB"]);
}

#[test]
fn margin_algorithms_keep_accuracy_with_extreme_values() {
    let compute_accuracy = |corpus: &Corpus, algorithm| {
        let (options, dev) = (options!("algorithm": algorithm), Some(corpus.split(|_| true).1));
        let trained = Trainer { options, dev, ..Trainer::default() }.train(corpus).unwrap();
        trained.dev.unwrap().token_accuracy
    };
    let insert_outlier = |index, x| if index == 7 { 1e6 } else { x };
    for algorithm in ["perceptron", "pa", "arow", "mira"] {
        let baseline = compute_accuracy(&make_noisy_corpus(|_, x| format!("x:{x}")), algorithm);
        assert!(baseline > 0.75, "{algorithm}: {baseline}");
        for (name, corpus) in [
            (
                "huge noise",
                make_noisy_corpus(|index, x| {
                    format!("x:{x}\tnoise:{}", 1e6 + (index % 7) as f64 * 1e5)
                }),
            ),
            ("tiny values", make_noisy_corpus(|_, x| format!("x:{}", 1e-6 * x))),
            ("an outlier", make_noisy_corpus(|index, x| format!("x:{}", insert_outlier(index, x)))),
            (
                "an outlier in noise",
                make_noisy_corpus(|index, x| {
                    format!("x:{x}\tnoise:{}", insert_outlier(index, 0.5))
                }),
            ),
        ] {
            let accuracy = compute_accuracy(&corpus, algorithm);
            assert!(
                accuracy > baseline - 0.05,
                "{algorithm} with {name}: {accuracy}, baseline {baseline}"
            );
        }
    }
}

#[test]
fn large_sequence_weights_reach_f64_optimum() {
    for (weighted_count, kind) in [(1, ModelKind::Crf), (20, ModelKind::Crf), (1, ModelKind::Memm)]
    {
        let format_token = |index: usize| {
            let weight = if index.is_multiple_of(5) && index / 5 < weighted_count {
                "@weight:1e6\n"
            } else {
                ""
            };
            let (label, end) = (index * index % 7 % 3, if index % 5 == 4 { "\n" } else { "" });
            let attribute =
                if index >= 5 * weighted_count && index % 4 == 1 { index % 3 } else { label };
            format!("{weight}L{label}\tf{attribute}\tn{}\n{end}", index % 11)
        };
        let corpus = parse_corpus("data.items", &String::from_iter((0..200).map(format_token)));
        let [f32_result, f64_result] =
            [BackendPreference::Cpu, BackendPreference::Scalar].map(|choice| {
                let (hardware, space) =
                    (DeviceConfig::new(choice), Space { kind, ..Space::default() });
                Trainer { options: options!("gap": 2e-5), hardware, space, ..Trainer::default() }
                    .train(&corpus)
                    .unwrap()
            });
        assert_eq!(f32_result.reason, Reason::Converged);
        let gap = f32_result.objective / f64_result.objective - 1.0;
        assert!(gap.abs() < 1e-4, "{weighted_count} weighted sequences, {kind:?}: {gap}");
    }
}
