//! Training runs of a few iterations, including setup. Throughput is in tokens processed.

use std::cell::LazyCell;
use std::ops::ControlFlow;

use chaincrf::backend::TrainingBackend;
use chaincrf::train::{Algorithm, Options, Problem, minimise};

use crate::problem_size::list_typical_sizes;
use crate::runner::{BenchmarkRunner, WorkloadScale};

pub fn run_suite(runner: &mut BenchmarkRunner<'_, impl TrainingBackend>) {
    let base_options = Options { l2: Some(1.0), tolerance: Some(0.0), ..Options::default() };
    // Ten iterations fill the L-BFGS history, and two epochs amortise the setup.
    let (iteration_count, epoch_count) =
        if runner.scale == WorkloadScale::SmokeTest { (2, 1) } else { (10, 2) };
    let cases = [
        (iteration_count, Options { algorithm: Algorithm::Lbfgs, ..base_options.clone() }),
        (
            iteration_count,
            Options { algorithm: Algorithm::Owlqn, l1: Some(0.1), ..base_options.clone() },
        ),
        (epoch_count, Options { algorithm: Algorithm::Sgd, eta: Some(0.02), ..base_options }),
    ];
    for size in list_typical_sizes(runner.scale) {
        let workload = LazyCell::new(|| size.generate_workload());
        for (pass_count, options) in &cases {
            let group_name = options.algorithm.to_string();
            runner.run_benchmark(&group_name, size, size.get_throughput(*pass_count), |backend| {
                let uses_minibatches = options.algorithm == Algorithm::Sgd
                    && backend.get_capabilities().prefers_large_sgd_batches;
                let (max_iterations, batch_size) =
                    (Some(*pass_count), uses_minibatches.then_some(64));
                let options = Options { max_iterations, batch_size, ..options.clone() };
                let problem = Problem {
                    layout: &workload.layout,
                    sequences: &workload.sequences,
                    initial_weights: None,
                };
                Ok(move || minimise(backend, problem, &options, |_| Ok(ControlFlow::Continue(()))))
            });
        }
    }
}
