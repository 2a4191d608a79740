//! `axpy`, `dot` and `norm`. Throughput is in bytes read and written.

use chaincrf::Result;
use chaincrf::backend::TrainingBackend;
use criterion::Throughput;

use crate::runner::{BenchmarkRunner, WorkloadScale};

fn make_vector<B: TrainingBackend>(backend: &B, length: usize) -> Result<B::Vector> {
    backend
        .upload_vector(&Vec::from_iter((0..length).map(|index| (index % 97) as f32 / 97.0 - 0.5)))
}

pub fn run_suite(runner: &mut BenchmarkRunner<'_, impl TrainingBackend>) {
    let element_bytes = if runner.label == "scalar" { size_of::<f64>() } else { size_of::<f32>() };
    let exponents = if runner.scale == WorkloadScale::SmokeTest { 3..=7 } else { 3..=8 };
    for length in exponents.map(|exponent| 10usize.pow(exponent)) {
        let get_throughput = |access_count: usize| {
            Throughput::BytesDecimal((access_count * length * element_bytes) as u64)
        };
        runner.run_benchmark("axpy", length, get_throughput(3), |backend| {
            let (x, mut y) = (make_vector(backend, length)?, make_vector(backend, length)?);
            Ok(move || backend.axpy(1e-3, &x, &mut y))
        });
        runner.run_benchmark("dot", length, get_throughput(2), |backend| {
            let (x, y) = (make_vector(backend, length)?, make_vector(backend, length)?);
            Ok(move || backend.dot(&x, &y))
        });
        runner.run_benchmark("norm", length, get_throughput(1), |backend| {
            let x = make_vector(backend, length)?;
            Ok(move || backend.compute_norm(&x))
        });
    }
}
