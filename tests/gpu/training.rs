//! Whole training runs, which combine the backend's operations.

use std::ops::ControlFlow;

use chaincrf::backend::gpu::Limits;
use chaincrf::backend::{Cpu, Scalar, TrainingBackend};
use chaincrf::model::Space;
use chaincrf::synthetic::SyntheticConfig;
use chaincrf::train::{Algorithm, Options, Problem, Reason, Solution, minimise};

use crate::open_gpu;
use crate::outputs::assert_near;

fn train_on_synthetic_corpus(
    backend: &impl TrainingBackend,
    config: &SyntheticConfig,
    options: &Options,
) -> Solution {
    let corpus = config.generate_corpus().unwrap();
    let sequences = &corpus.sequences;
    let layout = &Space::default()
        .build_layout(sequences, corpus.label_count, corpus.node_count, 0)
        .unwrap();
    let problem = Problem { layout, sequences, initial_weights: None };
    minimise(backend, problem, options, |_| Ok(ControlFlow::Continue(()))).unwrap()
}

fn run_training(backend: &impl TrainingBackend, options: &Options) -> Solution {
    let config = SyntheticConfig {
        token_count: 600,
        label_count: 3,
        attributes_per_token: 4,
        length_range: 3..=12,
        ..SyntheticConfig::default()
    };
    train_on_synthetic_corpus(backend, &config, options)
}

/// The GPU takes far fewer updates, each with scaled steps.
#[test]
fn warm_start_is_as_good_as_on_the_cpu() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let config = SyntheticConfig { token_count: 20_000, ..SyntheticConfig::default() };
    let options = Options { max_iterations: Some(4), ..Options::default() };
    let objectives = [
        train_on_synthetic_corpus(&gpu, &config, &options).objective,
        train_on_synthetic_corpus(&Cpu::new(), &config, &options).objective,
    ];
    assert!(objectives[0] < 1.2 * objectives[1], "{objectives:?}");
}

#[test]
fn every_gpu_algorithm_reaches_the_scalar_objective() {
    let Some(gpu) = open_gpu(Limits::default(), None) else { return };
    let base = Options { l2: Some(1.0), ..Options::default() };
    let batched = Options { batch_size: Some(16), eta: Some(0.05), ..base.clone() };
    for options in [
        Options { algorithm: Algorithm::Lbfgs, ..base.clone() },
        Options { algorithm: Algorithm::Owlqn, l1: Some(0.2), ..base },
        Options { algorithm: Algorithm::Sgd, max_iterations: Some(4), ..batched.clone() },
        Options { algorithm: Algorithm::Auto, gap: Some(2e-5), ..batched },
    ] {
        let (expected, actual) = (run_training(&Scalar, &options), run_training(&gpu, &options));
        assert!(
            actual.device_error.is_none() && actual.reason != Reason::Stalled,
            "{:?}",
            actual.device_error
        );
        assert_near(
            options.algorithm,
            actual.objective,
            expected.objective,
            1e-4 * expected.objective,
        );
        assert_eq!(run_training(&gpu, &options).weights, actual.weights, "{}", options.algorithm);
    }
}
