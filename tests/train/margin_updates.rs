//! Compares the first update of each margin trainer with its closed-form value.
//!
//! The only sequence is `a b`, labelled `X Y`, without transitions or boundaries. All paths tie at
//! zero weights, so the best path is `X X`, with D = 1 incorrect label and the margin M = 0. `b`
//! has the value 2, so the feature difference Δ is +2 on (b, Y) and −2 on (b, X), and |Δ|² = 8.

use chaincrf::backend::Cpu;
use chaincrf::model::{Pairs, Space};
use chaincrf::train::{Options, Problem, Reason};

use crate::{options, parse_corpus, solve};

fn train_weights(options: &Options, features: Pairs) -> (Vec<f32>, Reason) {
    let corpus = parse_corpus("data.items", "X\ta\nY\tb:2\n");
    let space = Space { features, transitions: None, boundaries: false, ..Space::default() };
    let layout = space.build_layout(&corpus.sequences, 2, 2, 0).unwrap();
    let solution = solve(
        &Cpu::new(),
        Problem { layout: &layout, sequences: &corpus.sequences, initial_weights: None },
        options,
    );
    (solution.weights, solution.reason)
}

#[test]
fn each_update_rule_matches_published_formula() {
    for (options, step) in [
        (options!("algorithm": "perceptron", "averaging": false), 1.0),
        // The mean of the zero weights and those after each of two epochs.
        (options!("algorithm": "perceptron"), 2.0 / 3.0),
        (options!("algorithm": "pa", "averaging": false, "pa_type": 0), 1.0 / 8.0),
        (options!("algorithm": "pa", "averaging": false, "cost": 0.1), 0.1),
        (options!("algorithm": "pa", "averaging": false, "pa_type": 2, "cost": 0.25), 1.0 / 10.0),
        (options!("algorithm": "arow", "variance": 0.5, "gamma": 2), 0.5 / (2.0 + 0.5 * 8.0)),
        (options!("algorithm": "mira"), 1.0 / 8.0),
        (options!("algorithm": "mira", "cost": 0.05), 0.05),
    ] {
        let (weights, reason) = train_weights(&options, Pairs::All);
        assert_eq!(reason, Reason::Converged);
        let is_close = weights
            .iter()
            .zip([0.0, 0.0, -2.0 * step, 2.0 * step])
            .all(|(actual, expected)| (actual - expected).abs() < 1e-6);
        assert!(is_close, "{} gave {weights:?}", options.algorithm);
    }
}

/// Only (b, Y) has a weight, so |Δ|² = 4.
#[test]
fn unseen_pairs_are_excluded_from_step_size() {
    assert_eq!(train_weights(&options!("algorithm": "mira"), Pairs::Seen).0, [0.0, 0.5]);
}
