//! Runs every suite on every backend. Benchmark ids have the form `PATH/BACKEND/CASE`, and
//! docs/benchmarking.md lists them.
//!
//! ```text
//! cargo bench --bench backends -- viterbi/cpu    time the matching benchmarks
//! cargo test --bench backends                    run each once, untimed, on small inputs
//! ```
//!
//! To add a suite, write a module with a `run_suite` function and call it in [`run_all_suites`].

mod decoding;
mod lattices;
mod problem_size;
mod runner;
mod trainers;
mod vectors;

use chaincrf::backend::{Cpu, Scalar, TrainingBackend};
use criterion::Criterion;

use runner::{BenchmarkRunner, WorkloadScale};

fn run_all_suites(runner: &mut BenchmarkRunner<'_, impl TrainingBackend>) {
    vectors::run_suite(runner);
    lattices::run_suite(runner);
    trainers::run_suite(runner);
}

/// Calls `run_benchmarks` inside a pool of `thread_count` threads, so that timings exclude the
/// cross-thread handoff. `Criterion` is not `Send`, so each pool creates its own.
fn run_on_thread_pool(thread_count: usize, run_benchmarks: impl FnOnce(&mut Criterion) + Send) {
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
        let mut criterion = Criterion::default().configure_from_args();
        run_benchmarks(&mut criterion);
        criterion.final_summary();
    });
}

fn run_on_each_instruction_set(
    criterion: &mut Criterion,
    thread_label: &str,
    mut run_benchmarks: impl FnMut(&mut BenchmarkRunner<'_, Cpu>),
) {
    for cpu in &Cpu::detect_available() {
        let label = format!("cpu/{}/{thread_label}", cpu.get_instruction_set_name().to_lowercase());
        run_benchmarks(&mut BenchmarkRunner::new(criterion, &label, WorkloadScale::Full, &|| cpu));
    }
}

#[cfg(feature = "gpu")]
fn run_on_gpu(criterion: &mut Criterion) {
    use chaincrf::backend::gpu::{Gpu, Options};
    let options = Options { allow_software: true, ..Options::default() };
    let (label, scale) = match options.find_adapter() {
        // A distinct label prevents these timings from being mistaken for those of a GPU.
        Ok(adapter) if adapter.software => ("software-adapter", WorkloadScale::Reduced),
        Ok(_) => ("gpu", WorkloadScale::Full),
        Err(error) => {
            assert!(std::env::var_os("CHAINCRF_REQUIRE_GPU").is_none(), "{error}");
            return eprintln!("skipped: {error}");
        }
    };
    let gpu = std::cell::LazyCell::new(|| Gpu::open(&options).unwrap());
    run_all_suites(&mut BenchmarkRunner::new(criterion, label, scale, &|| &*gpu));
}

fn main() {
    run_on_thread_pool(1, |criterion| {
        run_all_suites(&mut BenchmarkRunner::new(
            criterion,
            "scalar",
            WorkloadScale::Reduced,
            &|| &Scalar,
        ));
        run_on_each_instruction_set(criterion, "1-thread", |runner| {
            run_all_suites(runner);
            decoding::run_suite(runner);
        });
    });
    run_on_thread_pool(0, |criterion| {
        run_on_each_instruction_set(criterion, "all-threads", run_all_suites);
        #[cfg(feature = "gpu")]
        run_on_gpu(criterion);
    });
}
