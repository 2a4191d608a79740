//! The flags that select the backend, the device and the thread count.

use clap::ValueEnum;

use crate::error::{CliError, CliResult};

/// The upper bound of `--threads`. It exceeds any real core count, and rejects a mistyped value
/// before threads are spawned.
const MAX_THREADS: i64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum BackendName {
    /// Select by workload; never selects a software GPU adapter
    Auto,
    /// SIMD, on all threads
    Cpu,
    /// A GPU, through Vulkan, Metal or DirectX 12
    Gpu,
    /// The f64 reference implementation: slow, for verifying the other backends
    Scalar,
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Hardware")]
pub struct ComputeArgs {
    /// The compute backend
    #[arg(long, value_enum, default_value = "auto", value_name = "NAME")]
    pub backend: BackendName,
    /// The GPU adapter, by its index in `chaincrf devices`
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
    /// The number of CPU threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = make_thread_count_parser())]
    pub threads: Option<u16>,
}

impl ComputeArgs {
    /// Validates the flag combination, and starts rayon's global pool. Call it once, before any
    /// parallel work.
    pub fn initialise_threads(&self) -> CliResult {
        if self.device.is_some() && matches!(self.backend, BackendName::Cpu | BackendName::Scalar) {
            return Err(CliError::from_invalid_flag(
                "device",
                "selects a GPU adapter, but the backend runs on the CPU; pass --backend gpu",
            ));
        }
        start_thread_pool(self.threads.map(usize::from))
    }
}

/// Returns the value parser of `--threads`.
pub fn make_thread_count_parser() -> impl clap::builder::TypedValueParser<Value = u16> {
    clap::value_parser!(u16).range(1..=MAX_THREADS)
}

/// Starts rayon's global pool with `thread_count` threads, by default one per core.
pub fn start_thread_pool(thread_count: Option<usize>) -> CliResult {
    // The current thread joins the pool, so `--threads 1` uses exactly one thread and parallel
    // calls avoid a cross-thread handoff.
    rayon::ThreadPoolBuilder::new()
        .num_threads(thread_count.map_or(0, chaincrf::limit_thread_count))
        .use_current_thread()
        .build_global()
        .map_err(|error| {
            CliError::from_invalid_flag("threads", format!("cannot start the thread pool: {error}"))
        })
}
