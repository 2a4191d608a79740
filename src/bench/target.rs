//! A backend to benchmark, with its thread pool.

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::BackendResult;
#[cfg(feature = "gpu")]
use crate::backend::gpu::{self, Gpu};
use crate::backend::{Cpu, InferenceBackend, Scalar};
use crate::{Error, Result};

pub(super) enum AnyBackend {
    Scalar(Scalar),
    Cpu(Cpu),
    #[cfg(feature = "gpu")]
    Gpu(Gpu),
}

/// The role of a target in a benchmark.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TargetKind {
    /// The CPU backend on all threads, which also sets the target objective.
    #[default]
    Cpu,
    /// The CPU backend on one thread.
    SingleThreadCpu,
    /// The f64 backend, against which the errors of the others are measured.
    Scalar,
    /// The GPU backend, on a hardware or software adapter.
    Gpu,
}

pub(super) struct BenchmarkTarget {
    name: &'static str,
    kind: TargetKind,
    is_software: bool,
    pub backend: AnyBackend,
    /// A dedicated thread pool, or `None` to use the current pool.
    pub pool: Option<ThreadPool>,
}

/// `with_backend!(target, |backend| operation)` evaluates `operation` on the thread pool of
/// `target`. The expression is compiled once per backend type.
macro_rules! with_backend {
    ($target:expr, |$backend:ident| $operation:expr) => {
        $target.run_on_pool(|any_backend| match any_backend {
            $crate::bench::target::AnyBackend::Scalar($backend) => $operation,
            $crate::bench::target::AnyBackend::Cpu($backend) => $operation,
            #[cfg(feature = "gpu")]
            $crate::bench::target::AnyBackend::Gpu($backend) => $operation,
        })
    };
}
pub(super) use with_backend;

#[cfg(feature = "gpu")]
fn make_gpu_options(device: Option<usize>) -> gpu::Options {
    gpu::Options { device, allow_software: true, ..gpu::Options::default() }
}

/// Returns an error if the adapter `device` does not exist. It does not open the adapter, because
/// opening is timed later.
#[cfg(feature = "gpu")]
pub(super) fn check_gpu_available(device: Option<usize>) -> Result<()> {
    make_gpu_options(device).find_adapter().map(drop)
}

#[cfg(not(feature = "gpu"))]
pub(super) fn check_gpu_available(device: Option<usize>) -> Result<()> {
    BenchmarkTarget::open_gpu(device).map(drop)
}

impl BenchmarkTarget {
    pub fn from_cpu() -> Self {
        Self {
            name: "cpu",
            kind: TargetKind::Cpu,
            is_software: false,
            backend: AnyBackend::Cpu(Cpu::new()),
            pool: None,
        }
    }

    pub fn from_single_thread_cpu() -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(1).build();
        let pool = pool.map_err(|error| Error::data(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            name: "cpu, 1 thread",
            kind: TargetKind::SingleThreadCpu,
            pool: Some(pool),
            ..Self::from_cpu()
        })
    }

    pub fn from_scalar() -> Self {
        Self {
            name: "scalar",
            kind: TargetKind::Scalar,
            backend: AnyBackend::Scalar(Scalar),
            ..Self::from_cpu()
        }
    }

    #[cfg(feature = "gpu")]
    pub fn open_gpu(device: Option<usize>) -> Result<Self> {
        let gpu = Gpu::open(&make_gpu_options(device))?;
        let is_software = gpu.get_adapter().software;
        let name = if is_software { "software adapter" } else { "gpu" };
        Ok(Self {
            name,
            kind: TargetKind::Gpu,
            is_software,
            backend: AnyBackend::Gpu(gpu),
            pool: None,
        })
    }

    #[cfg(not(feature = "gpu"))]
    pub fn open_gpu(_: Option<usize>) -> Result<Self> {
        Err(Error::Device("this build has no GPU backend; enable the `gpu` feature".into()))
    }

    pub fn run_on_pool<T: Send>(&self, operation: impl FnOnce(&AnyBackend) -> T + Send) -> T {
        match &self.pool {
            Some(pool) => pool.install(|| operation(&self.backend)),
            None => operation(&self.backend),
        }
    }

    /// Returns a result that identifies this backend and has no measurements.
    pub fn make_empty_result(&self) -> BackendResult {
        let (backend, device) =
            with_backend!(self, |backend| (backend.get_name(), backend.describe_device()));
        BackendResult {
            name: self.name,
            kind: self.kind,
            backend,
            device,
            is_software: self.is_software,
            ..BackendResult::default()
        }
    }

    pub fn get_peak_device_memory(&self) -> Option<u64> {
        match &self.backend {
            #[cfg(feature = "gpu")]
            AnyBackend::Gpu(gpu) => Some(gpu.get_peak_memory()),
            _ => None,
        }
    }
}
