//! The hardware and software of a benchmark run, and the measurement of its memory use.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use serde::Serialize;
use sysinfo::{CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::MemoryLimit;
use crate::backend::Cpu;

/// The interval between memory samples. Each sample delays the timed operation by tens of
/// microseconds.
const MEMORY_SAMPLING_INTERVAL: Duration = Duration::from_millis(10);

/// The hardware that a benchmark ran on.
#[derive(Debug, Clone, Serialize)]
pub struct HardwareInfo {
    /// The processor's brand string.
    pub processor: Option<String>,
    /// The CPU architecture, such as `x86_64`.
    pub architecture: &'static str,
    /// The widest supported SIMD instruction set.
    pub instructions: &'static str,
    /// The number of threads of the CPU backend.
    #[serde(rename = "threads")]
    pub thread_count: usize,
    /// The memory of the machine, or of the container.
    pub memory_bytes: u64,
    /// The GPU adapters, with their drivers.
    #[cfg(feature = "gpu")]
    pub adapters: Vec<crate::backend::gpu::Adapter>,
}

/// The software versions that a benchmark ran on.
#[derive(Debug, Clone, Serialize)]
pub struct SoftwareVersions {
    /// The version of this library.
    pub chaincrf: &'static str,
    /// Whether debug assertions are enabled, which makes the build slower than a release build.
    #[serde(rename = "debug")]
    pub is_debug_build: bool,
    /// The operating system version.
    pub system: Option<String>,
    /// The operating system's kernel version.
    pub kernel: Option<String>,
}

impl HardwareInfo {
    pub(super) fn from_system() -> Self {
        let processor = System::new().ok().and_then(|mut system| {
            system.refresh_cpu_list(CpuRefreshKind::nothing());
            Some(system.cpus().first()?.brand().trim().to_owned())
        });
        Self {
            processor,
            architecture: std::env::consts::ARCH,
            instructions: Cpu::new().get_instruction_set_name(),
            thread_count: rayon::current_num_threads(),
            memory_bytes: MemoryLimit::default().bytes,
            #[cfg(feature = "gpu")]
            adapters: crate::backend::gpu::list_adapters(),
        }
    }
}

impl SoftwareVersions {
    pub(super) fn from_system() -> Self {
        Self {
            chaincrf: env!("CARGO_PKG_VERSION"),
            is_debug_build: cfg!(debug_assertions),
            system: System::long_os_version().ok(),
            kernel: System::kernel_version().ok(),
        }
    }
}

fn get_resident_bytes(system: &mut System) -> Option<u64> {
    let process_id = sysinfo::get_current_pid().ok()?;
    let refresh_kind = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process_id]), false, refresh_kind);
    Some(system.process(process_id)?.memory())
}

/// Runs `operation`, and returns its result and the peak increase of resident memory in bytes.
/// Memory is sampled, because the system's high-water mark covers the whole process lifetime.
pub(super) fn measure_peak_memory_growth<T>(operation: impl FnOnce() -> T) -> (T, Option<u64>) {
    crate::support::memory::release_free_memory();
    let initial_state =
        System::new().ok().and_then(|mut system| Some((get_resident_bytes(&mut system)?, system)));
    let (stop_sender, stop_receiver) = channel::<()>();
    let sample_memory = move || {
        let (initial_bytes, mut system) = initial_state?;
        let mut peak_bytes = initial_bytes;
        while stop_receiver.recv_timeout(MEMORY_SAMPLING_INTERVAL) == Err(RecvTimeoutError::Timeout)
        {
            peak_bytes = peak_bytes.max(get_resident_bytes(&mut system)?);
        }
        Some(peak_bytes - initial_bytes)
    };
    let sampler = std::thread::Builder::new().spawn(sample_memory);
    let result = operation();
    drop(stop_sender);
    (result, sampler.ok().and_then(|sampler| sampler.join().ok()?))
}
