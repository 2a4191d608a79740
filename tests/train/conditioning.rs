//! Badly conditioned and noisy data, on which the objective levels off far from its minimum.

use std::fmt::Write;

use chaincrf::corpus::{Corpus, ReadOptions};
use chaincrf::model::{Pairs, Space};
use chaincrf::random::Random;
use chaincrf::train::{BackendPreference, DeviceConfig, Options, Reason, Trainer, TrainingResult};

use crate::{options, parse_corpus};

/// The default gap of `auto`.
const DEFAULT_GAP: f64 = 3e-2;

fn read_case(name: &str) -> Corpus {
    Corpus::read([format!("tests/cases/{name}/train.items")], &ReadOptions::default()).unwrap()
}

/// Trains on `corpus`, which is also the development data.
fn train(
    corpus: &Corpus,
    features: Pairs,
    options: Options,
    backend: BackendPreference,
) -> TrainingResult {
    let (space, dev) = (Space { features, ..Space::default() }, Some(corpus.split(|_| true).1));
    let hardware = DeviceConfig::new(backend);
    Trainer { options, space, dev, hardware, ..Trainer::default() }.train(corpus).unwrap()
}

/// Asserts that `auto` converges to within its gap of `optimum`, at the default and a strict gap.
#[track_caller]
fn assert_reaches_optimum(
    corpus: &Corpus,
    features: Pairs,
    options: Options,
    optimum: f64,
) -> TrainingResult {
    let [default_result, _] = [DEFAULT_GAP, 2e-5].map(|gap| {
        let options = Options { gap: Some(gap), ..options.clone() };
        let trained = train(corpus, features, options, BackendPreference::Cpu);
        assert_eq!(trained.reason, Reason::Converged, "gap {gap}");
        assert!(
            trained.objective < optimum * (1.0 + 2.0 * gap),
            "gap {gap}: {}",
            trained.objective
        );
        assert!(trained.iterations < 500, "gap {gap}: {} iterations", trained.iterations);
        trained
    });
    default_result
}

/// Returns a sample of the standard normal distribution.
fn sample_normal(random: &mut Random) -> f64 {
    let radius = (-2.0 * (1.0 - random.next_f64()).ln()).sqrt();
    radius * (std::f64::consts::TAU * random.next_f64()).cos()
}

#[test]
fn label_is_learnt_from_small_difference_of_two_values() {
    let random = &mut Random::new(1, 0);
    let format_token = |index: usize| {
        let (label, low) = (random.next_below(3), 5.0 * sample_normal(random));
        let high = low + 0.005 * (label as f64 + 0.3 * sample_normal(random));
        format!(
            "L{label}\tbias\tlo:{low:.4}\thi:{high:.4}\n{}",
            if index % 15 == 14 { "\n" } else { "" }
        )
    };
    let corpus = parse_corpus("data.items", &String::from_iter((0..15_000).map(format_token)));
    let optimum =
        train(&corpus, Pairs::All, options!("gap": 1e-6), BackendPreference::Scalar).objective;
    assert!(optimum < 14_500.0, "{optimum}");
    let trained = assert_reaches_optimum(&corpus, Pairs::All, Options::default(), optimum);
    assert!(trained.dev.unwrap().token_accuracy > 0.7);
}

#[test]
fn duplicated_attributes_with_heavy_sequences_reach_optimum() {
    assert_reaches_optimum(&read_case("heavy-duplicates"), Pairs::All, options!("l1": 0.5), 20.28);
}

#[test]
fn offset_values_reach_optimum() {
    let (corpus, options) = (read_case("offset-values"), options!("l1": 1e-4, "gap": DEFAULT_GAP));
    let trained = train(&corpus, Pairs::Seen, options, BackendPreference::Cpu);
    assert_eq!(trained.reason, Reason::Converged);
    // The f64 backend reaches 836,521.
    assert!(
        trained.objective < 836_521.0 * (1.0 + DEFAULT_GAP) && trained.iterations < 500,
        "{}",
        trained.objective
    );
}

/// The tokens of a line share their attributes, and those of a section their label, so the curvature
/// is far above that of independent tokens.
#[test]
fn documents_with_long_runs_of_labels_reach_optimum() {
    let (random, mut text) = (&mut Random::new(3, 0), String::new());
    for section in 0..60 {
        let label = random.next_below(4);
        for _ in 0..2 + random.next_below(16) {
            let font = if random.next_f64() < 0.6 { label } else { random.next_below(4) };
            let first_word = random.next_below(150);
            for _ in 0..10 {
                let word = random.next_below(100) + 20 * label;
                let _ = writeln!(text, "L{label}\tbias\tf{font}\tl{first_word}\tw{word}");
            }
        }
        text.push_str(if section % 6 == 5 { "\n" } else { "" });
    }
    let corpus = parse_corpus("data.items", &text);
    let options = options!("algorithm": "lbfgs", "gap": 1e-6);
    let optimum = train(&corpus, Pairs::All, options, BackendPreference::Cpu).objective;
    assert_reaches_optimum(&corpus, Pairs::All, Options::default(), optimum);
}

#[test]
fn calibration_finds_a_rate_when_sequences_share_no_labels() {
    let corpus = read_case("step-size-collapses");
    for algorithm in ["sgd", "asgd", "sgd-l1"] {
        let trained =
            train(&corpus, Pairs::All, options!("algorithm": algorithm), BackendPreference::Cpu);
        assert_eq!(trained.dev.unwrap().token_accuracy, 1.0, "{algorithm}");
    }
}

/// The loss of the rare label is a thousandth of the objective, which is far less than the gap.
#[test]
fn rare_label_in_noisy_corpus_is_learnt() {
    for word_count in [20, 400] {
        let random = &mut Random::new(2, 0);
        let format_token = |index: usize| {
            let (label, word) = match index % 5000 {
                7 => ("RARE".into(), "marker".into()),
                _ => (
                    format!("L{}", random.next_below(4)),
                    format!("w{}", random.next_below(word_count)),
                ),
            };
            let context = String::from_iter((0..30).map(|index| format!("\tc{index}")));
            format!("{label}\t{word}{context}\n{}", if index % 10 == 9 { "\n" } else { "" })
        };
        let corpus = parse_corpus("data.items", &String::from_iter((0..30_000).map(format_token)));
        let trained = train(&corpus, Pairs::Seen, Options::default(), BackendPreference::Cpu);
        assert_eq!(trained.reason, Reason::Converged);
        assert_eq!(trained.dev.unwrap().labels["RARE"].recall, 1.0, "{word_count} words");
    }
}

#[test]
fn tolerance_and_iteration_limit_apply_to_ill_conditioned_data() {
    let (corpus, _, _) = make_random_problem(0);
    let heavy =
        parse_corpus("data.items", "A\tx:500\tb\nB\tx:300\tb\n\nB\tx:450\tb\nA\tx:700\tb\n");
    for corpus in [corpus, heavy] {
        let run = |options| train(&corpus, Pairs::All, options, BackendPreference::Cpu);
        let trained = run(options!("algorithm": "lbfgs", "tolerance": 0.5, "period": 1));
        assert!(
            trained.reason == Reason::ToleranceReached && trained.iterations < 5,
            "{trained:?}"
        );
        assert_eq!(run(options!("algorithm": "sgd", "tolerance": 0)).iterations, 1000);
    }
}

/// Generates a corpus with offset, duplicated, correlated and badly scaled values, and a penalty.
fn make_random_problem(seed: u64) -> (Corpus, Pairs, Options) {
    let random = &mut Random::new(seed, 0);
    let mut choose = |values: &[f64]| values[random.next_below(values.len())];
    let [label_count, word_count, copy_count, value_count, token_count] = [
        &[2.0, 3.0, 5.0, 9.0][..],
        &[4.0, 12.0, 60.0],
        &[1.0, 1.0, 3.0, 13.0],
        &[0.0, 2.0, 6.0, 10.0],
        &[60.0, 300.0, 1000.0],
    ]
    .map(|values| choose(values) as usize);
    let (noise, max_weight) = (choose(&[0.0, 0.05, 0.4]), choose(&[1.0, 1.0, 30.0, 500.0]));
    let independence = choose(&[1.0, 0.1, 0.003]);
    let make_column =
        |_| (choose(&[0.0, 0.0, 5.0, 100.0]), choose(&[1.0, 1.0, 1e-3, 0.1, 50.0, 1e4]));
    let columns = Vec::from_iter((0..value_count).map(make_column));
    let (l1, l2) = [(0.0, 0.1), (0.0, 2.0), (0.0, 1e-3), (0.5, 0.0), (1e-3, 0.0), (0.1, 0.1)]
        [random.next_below(6)];
    let features = [Pairs::All, Pairs::Seen][random.next_below(2)];

    let (mut text, mut label) = (String::new(), 0);
    for index in 0..token_count {
        if index % 6 == 0 {
            let _ = writeln!(text, "\n@weight:{}", max_weight.powf(random.next_f64()));
        }
        label = if random.next_f64() < 0.4 { label } else { random.next_below(label_count) };
        let signal = if random.next_f64() < noise { random.next_below(label_count) } else { label };
        let word = (signal + label_count * random.next_below(word_count)) % word_count;
        let _ = write!(text, "L{label}");
        (0..copy_count).for_each(|copy| _ = write!(text, "\tb{copy}\tw{word}_{copy}"));
        let shared = sample_normal(random);
        for (column, (offset, scale)) in columns.iter().enumerate() {
            let own = ((signal * (column + 1)) as f64).sin() + sample_normal(random);
            let _ = write!(text, "\tx{column}:{}", scale * (offset + shared + independence * own));
        }
        text.push('\n');
    }
    (parse_corpus("data.items", &text), features, options!("l1": l1, "l2": l2))
}

/// Asserts that each run that reports convergence is within twice its gap of the f64 optimum, and
/// that nearly all runs converge.
fn check_random_problems(seeds: std::ops::Range<u64>) {
    let (mut failures, mut stalled_runs) = (Vec::new(), Vec::new());
    for seed in seeds.clone() {
        let (corpus, features, options) = make_random_problem(seed);
        let run = |gap, max_iterations, backend| {
            train(
                &corpus,
                features,
                Options { gap: Some(gap), max_iterations, ..options.clone() },
                backend,
            )
        };
        let results =
            [DEFAULT_GAP, 2e-5].map(|gap| (gap, run(gap, Some(3000), BackendPreference::Cpu)));
        let optimum =
            run(1e-7, Some(600), BackendPreference::Scalar).objective.min(results[1].1.objective);
        for (gap, TrainingResult { reason, objective, .. }) in results {
            let description =
                format!("seed {seed}, gap {gap}: {reason:?} at {objective}, optimum {optimum}");
            if reason != Reason::Converged {
                stalled_runs.push(description);
            } else if objective - optimum > 2.0 * gap * objective {
                failures.push(description);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(stalled_runs.len() <= seeds.count() / 4, "{stalled_runs:#?}");
}

#[test]
fn converged_runs_are_within_twice_their_gap() {
    check_random_problems(3..12);
}

#[test]
#[ignore = "takes minutes"]
fn converged_runs_are_within_twice_their_gap_on_200_problems() {
    check_random_problems(0..200);
}
