//! The gradient (sum) and Viterbi (max) reductions. Throughput is in tokens.

use std::cell::LazyCell;

use chaincrf::backend::{Decoding, TrainingBackend};

use crate::problem_size::list_lattice_sizes;
use crate::runner::BenchmarkRunner;

pub fn run_suite(runner: &mut BenchmarkRunner<'_, impl TrainingBackend>) {
    for size in list_lattice_sizes(runner.scale) {
        let workload = LazyCell::new(|| size.generate_workload());
        runner.run_benchmark("gradient", size, size.get_throughput(1), |backend| {
            let mut batch = backend.prepare_batch(&workload.layout, &workload.sequences)?;
            let weights = backend.upload_vector(&workload.weights)?;
            let mut gradient = backend.allocate_vector(workload.layout.get_weight_count())?;
            Ok(move || backend.compute_gradient(&mut batch, &weights, &mut gradient))
        });
        runner.run_benchmark("viterbi", size, size.get_throughput(1), |backend| {
            let mut batch = backend.prepare_batch(&workload.layout, &workload.sequences)?;
            let weights = backend.upload_vector(&workload.weights)?;
            Ok(move || backend.run_viterbi(&mut batch, &weights, Decoding::Free))
        });
    }
}
