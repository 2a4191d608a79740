//! Compares the CPU backend's approximate marginals with the f64 backend's exact marginals.

use std::ops::ControlFlow;

use chaincrf::backend::{Cpu, Scalar, TrainingBackend};
use chaincrf::model::Space;
use chaincrf::synthetic::SyntheticConfig;
use chaincrf::train::{Algorithm, Options, Problem, minimise};

fn compute_relative_error(x: &[f32], y: &[f32]) -> f32 {
    let sum_squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
    (sum_squares(&mut x.iter().zip(y).map(|(x, y)| x - y)) / sum_squares(&mut y.iter().copied()))
        .sqrt()
}

/// Returns the loss, the gradient and the Hessian diagonal, after calling `allow_estimates` with
/// each value in `allowed`.
fn compute_derivatives<B: TrainingBackend>(
    backend: &B,
    problem: Problem<'_>,
    allowed: &[bool],
) -> (f64, [Vec<f32>; 2]) {
    let mut batch = backend.prepare_batch(problem.layout, problem.sequences).unwrap();
    allowed.iter().for_each(|&allowed| backend.allow_estimates(&mut batch, allowed));
    let weights = backend.upload_vector(problem.initial_weights.unwrap()).unwrap();
    let mut derivatives =
        [(); 2].map(|()| backend.allocate_vector(problem.layout.get_weight_count()).unwrap());
    let loss = backend.compute_gradient(&mut batch, &weights, &mut derivatives[0]).unwrap();
    backend.compute_hessian_diagonal(&mut batch, &weights, &mut derivatives[1]).unwrap();
    (loss, derivatives.map(|derivatives| backend.download_vector(&derivatives).unwrap()))
}

#[test]
fn estimates_are_accurate_finite_and_can_be_disabled() {
    let config = SyntheticConfig {
        token_count: 3000,
        label_count: 70,
        attributes_per_token: 6,
        length_range: 1..=30,
        ..SyntheticConfig::default()
    };
    let corpus = config.generate_corpus().unwrap();
    let sequences = &corpus.sequences;
    let layout =
        Space::default().build_layout(sequences, corpus.label_count, corpus.node_count, 0).unwrap();
    let problem = Problem { layout: &layout, sequences, initial_weights: None };
    let options =
        Options { algorithm: Algorithm::Lbfgs, max_iterations: Some(4), ..Options::default() };
    let partial_solution =
        minimise(&Cpu::new(), problem, &options, |_| Ok(ControlFlow::Continue(())));
    let weights = partial_solution.unwrap().weights;
    let huge_weights = Vec::from_iter(weights.iter().map(|w| 1e4 * w));
    let [problem, diverged_problem] =
        [&weights, &huge_weights].map(|w| Problem { initial_weights: Some(w), ..problem });
    let (loss, exact) = compute_derivatives(&Scalar, problem, &[true]);
    for cpu in Cpu::detect_available() {
        // Sampling noise is a few percent of each sum, and biases log Z slightly downwards.
        let (estimated_loss, estimated) = compute_derivatives(&cpu, problem, &[true]);
        assert!(
            (estimated_loss / loss - 1.0).abs() < 0.05,
            "estimated {estimated_loss}, exact {loss}"
        );
        for (estimated, exact) in estimated.iter().zip(&exact) {
            let error = compute_relative_error(estimated, exact);
            assert!((1e-4..0.2).contains(&error), "relative error {error}");
        }
        assert_eq!(
            compute_derivatives(&cpu, problem, &[true, false]),
            compute_derivatives(&cpu, problem, &[])
        );
        let (estimated_loss, estimated) = compute_derivatives(&cpu, diverged_problem, &[true]);
        assert!(estimated_loss.is_finite() && estimated.concat().iter().all(|x| x.is_finite()));
    }
}
