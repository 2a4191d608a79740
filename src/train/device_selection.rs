//! Backend and device selection.

use std::str::FromStr;

#[cfg(feature = "gpu")]
use crate::backend::gpu::{self, Gpu};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::message::message;
use crate::{Communicator, Error, MemoryLimit, Message, Parameter, Result};

/// The backend that the user requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BackendPreference {
    /// The backend with the lowest estimated run time; never a software GPU adapter.
    #[default]
    Auto,
    /// [`Cpu`](crate::backend::Cpu)
    Cpu,
    /// Any GPU adapter; an error if there is none.
    Gpu,
    /// [`Scalar`](crate::backend::Scalar)
    Scalar,
}

impl FromStr for BackendPreference {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "scalar" => Ok(Self::Scalar),
            _ => Err(Error::setting(
                Parameter::Backend,
                format!("{name:?} is not one of auto, cpu, gpu, scalar"),
            )),
        }
    }
}

/// The time to open a GPU and compile its kernels. These constants follow measurements of an NVIDIA
/// H100 beside 16 Xeon cores.
const GPU_STARTUP_SECONDS: f64 = 0.3;
/// The fixed overhead of one GPU pass.
const GPU_PASS_SECONDS: f64 = 0.001;

/// The throughput of a discrete GPU, in CPU threads. The H100 reaches 50 to 120, and this allows for
/// consumer cards. The value for an integrated GPU is an estimate.
const DISCRETE_GPU_SPEEDUP: f64 = 40.0;
#[cfg(feature = "gpu")]
const INTEGRATED_GPU_SPEEDUP: f64 = 6.0;

/// A pass is bound by memory, so n threads make it about n^0.75 times as fast: 7.9 times on 16.
const THREAD_SCALING_EXPONENT: f64 = 0.75;
/// The speed-up from threads is assumed to end here, below that of a discrete GPU.
const MAX_THREAD_SPEEDUP: f64 = 20.0;

/// The devices and memory limits for training. The CPU backend runs on the current rayon pool.
#[derive(Debug, Default)]
pub struct DeviceConfig {
    /// The requested backend.
    pub preference: BackendPreference,
    /// The index of the GPU adapter.
    pub adapter_index: Option<usize>,
    /// The GPU memory limit, in bytes.
    pub gpu_memory_limit: Option<u64>,
    /// The host memory limit. A job that would exceed it fails before training starts.
    pub memory_limit: MemoryLimit,
    /// The ranks that train together, each on its [shard](Sequences::select_shard) of the corpus.
    pub communicator: Communicator,
    #[cfg(feature = "gpu")]
    gpu: std::sync::Arc<std::sync::OnceLock<Result<Gpu, Message>>>,
}

/// The result of [`DeviceConfig::select_backend`].
pub(crate) enum SelectedBackend {
    Cpu,
    Scalar,
    #[cfg(feature = "gpu")]
    Gpu(Gpu),
}

/// Estimates the single-threaded time of one pass over `sequences` and the weights. The
/// coefficients were fitted on one AVX2 core; only the order of magnitude matters.
fn estimate_pass_seconds(layout: &Layout, sequences: &Sequences) -> f64 {
    let (token_count, label_count) =
        (sequences.get_token_count() as f64, layout.get_label_count() as f64);
    let node_cost = sequences.nodes.ids.len() as f64 * (5.0 + 0.1 * label_count);
    let edge_cost = sequences.edges.as_ref().map_or(0.0, |rows| {
        label_count * label_count * (token_count + 0.2 * rows.ids.len() as f64)
    });
    // The sparse step takes about as long for a seen pair as the dense one for five.
    let pair_count = layout.get_transition_table().get_weight_range().len() as f64;
    let transition_cost = 0.1 * (label_count * label_count).min(5.0 * pair_count);
    1e-9 * (token_count * (20.0 + label_count + transition_cost)
        + node_cost
        + edge_cost
        + 8.0 * layout.get_weight_count() as f64)
}

fn estimate_thread_speedup(thread_count: usize) -> f64 {
    (thread_count as f64).powf(THREAD_SCALING_EXPONENT).min(MAX_THREAD_SPEEDUP)
}

impl DeviceConfig {
    /// Creates a configuration with the default adapter and no GPU memory limit.
    pub fn new(preference: BackendPreference) -> Self {
        Self { preference, ..Self::default() }
    }

    /// If `preference` allows a GPU, starts opening it on a background thread, so that this
    /// overlaps with reading the corpus. Set the other fields first.
    pub fn open_gpu_in_background(&self) {
        #[cfg(feature = "gpu")]
        if matches!(self.preference, BackendPreference::Auto | BackendPreference::Gpu) {
            let config =
                Self { gpu: self.gpu.clone(), memory_limit: self.memory_limit.clone(), ..*self };
            // If the thread cannot be spawned, `select_backend` opens the device itself.
            let _ = std::thread::Builder::new().spawn(move || _ = config.get_or_open_gpu());
        }
    }

    #[cfg(feature = "gpu")]
    fn get_or_open_gpu(&self) -> Result<Gpu> {
        let options = gpu::Options {
            device: self.adapter_index,
            local_rank: self.communicator.get_local_rank_and_count().0,
            memory: self.gpu_memory_limit,
            allow_software: self.preference == BackendPreference::Gpu,
            ..Default::default()
        };
        let to_message =
            |error| if let Error::Device(message) = error { message } else { error.into() };
        self.gpu
            .get_or_init(|| Gpu::open(&options).map_err(to_message))
            .clone()
            .map_err(Error::Device)
    }

    /// Selects the CPU backend on all ranks if any rank selected it. The backends round the L-BFGS
    /// history differently, so ranks must not mix them.
    pub(crate) fn synchronise_selection(
        &self,
        selected: SelectedBackend,
        reason: Option<Message>,
    ) -> (SelectedBackend, Option<Message>) {
        let on_cpu = matches!(selected, SelectedBackend::Cpu);
        if self.communicator.all_reduce_any(on_cpu) && !on_cpu {
            return (SelectedBackend::Cpu, Some("another rank selected the CPU backend".into()));
        }
        (selected, reason)
    }

    /// Selects the backend for about `pass_count` passes over `sequences`. With `auto`, also
    /// returns the reason. `gpu_unsupported_reason` is set if the job cannot run on a GPU.
    pub(crate) fn select_backend(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        pass_count: usize,
        gpu_unsupported_reason: Option<Message>,
    ) -> Result<(SelectedBackend, Option<Message>)> {
        let serial_seconds = pass_count as f64 * estimate_pass_seconds(layout, sequences);
        let cpu_seconds = serial_seconds / estimate_thread_speedup(rayon::current_num_threads());
        let estimate_gpu_seconds = |speedup: f64| {
            GPU_STARTUP_SECONDS + pass_count as f64 * GPU_PASS_SECONDS + serial_seconds / speedup
        };
        let select_cpu = |reason: Message| Ok((SelectedBackend::Cpu, Some(reason)));
        match (self.preference, gpu_unsupported_reason) {
            (BackendPreference::Cpu, _) => Ok((SelectedBackend::Cpu, None)),
            (BackendPreference::Scalar, _) => Ok((SelectedBackend::Scalar, None)),
            (BackendPreference::Gpu, Some(gpu_unsupported_reason)) => {
                Err(Error::Unsupported(message![
                    gpu_unsupported_reason,
                    "; use ",
                    Parameter::Backend.with_value("cpu")
                ]))
            }
            (BackendPreference::Auto, Some(gpu_unsupported_reason)) => {
                select_cpu(gpu_unsupported_reason)
            }
            (BackendPreference::Auto, None)
                if cpu_seconds < estimate_gpu_seconds(DISCRETE_GPU_SPEEDUP) =>
            {
                select_cpu(
                    format!(
                        "estimated {cpu_seconds:.1} s on the CPU, too short to amortise GPU startup"
                    )
                    .into(),
                )
            }
            #[cfg(feature = "gpu")]
            (BackendPreference::Gpu, None) => {
                Ok((SelectedBackend::Gpu(self.get_or_open_gpu()?), None))
            }
            #[cfg(feature = "gpu")]
            (BackendPreference::Auto, None) => match self.get_or_open_gpu() {
                Err(error) => select_cpu(error.into()),
                Ok(device) => {
                    let gpu_seconds = estimate_gpu_seconds(if device.get_adapter().discrete {
                        DISCRETE_GPU_SPEEDUP
                    } else {
                        INTEGRATED_GPU_SPEEDUP
                    });
                    let reason = format!(
                        "estimated {cpu_seconds:.1} s on the CPU and {gpu_seconds:.1} s on {}",
                        device.get_adapter().name
                    )
                    .into();
                    if gpu_seconds < cpu_seconds {
                        Ok((SelectedBackend::Gpu(device), Some(reason)))
                    } else {
                        select_cpu(reason)
                    }
                }
            },
            #[cfg(not(feature = "gpu"))]
            (BackendPreference::Gpu, None) => {
                Err(Error::Device("this build lacks the `gpu` feature".into()))
            }
            #[cfg(not(feature = "gpu"))]
            (BackendPreference::Auto, None) => {
                select_cpu("this build lacks the `gpu` feature".into())
            }
        }
    }
}
