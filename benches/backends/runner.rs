//! Runs criterion benchmarks on one backend, with that backend's id label and workload scale.

use std::hint::black_box;

use chaincrf::Result;
use chaincrf::backend::TrainingBackend;
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};

/// The scale of the workloads for a backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkloadScale {
    Full,
    /// For slow backends: the f64 backend and software adapters.
    Reduced,
    /// Minimal workloads, for untimed runs that only check that each benchmark executes.
    SmokeTest,
}

pub struct BenchmarkRunner<'a, B> {
    criterion: &'a mut Criterion,
    /// Returns the backend lazily, so that a GPU is opened only if the filter selects a benchmark.
    get_backend: &'a dyn Fn() -> &'a B,
    pub label: &'a str,
    pub scale: WorkloadScale,
}

impl<'a, B: TrainingBackend> BenchmarkRunner<'a, B> {
    pub fn new(
        criterion: &'a mut Criterion,
        label: &'a str,
        scale: WorkloadScale,
        get_backend: &'a dyn Fn() -> &'a B,
    ) -> Self {
        // This is criterion's condition for running each routine once instead of timing it.
        let has_argument = |flag| std::env::args().any(|argument| argument == flag);
        let scale = if has_argument("--test") || !has_argument("--bench") {
            WorkloadScale::SmokeTest
        } else {
            scale
        };
        Self { criterion, get_backend, label, scale }
    }

    /// Times the routine that `prepare` returns, including device synchronisation. `prepare` runs
    /// at most once, and only if the filter selects this benchmark.
    pub fn run_benchmark<T, R: FnMut() -> Result<T>>(
        &mut self,
        group_name: &str,
        case: impl std::fmt::Display,
        throughput: Throughput,
        mut prepare: impl FnMut(&'a B) -> Result<R>,
    ) {
        let mut group = self.criterion.benchmark_group(group_name);
        // One pass can take seconds, so use 10 flat samples instead of 100 of increasing length.
        group.throughput(throughput).sampling_mode(SamplingMode::Flat).sample_size(10);
        let mut routine = None;
        group.bench_function(BenchmarkId::new(self.label, case), |bencher| {
            let backend = (self.get_backend)();
            let routine = routine.get_or_insert_with(|| prepare(backend).unwrap());
            backend.wait_for_device().unwrap();
            bencher.iter(|| {
                black_box(routine().unwrap());
                backend.wait_for_device().unwrap();
            });
        });
    }
}
