//! An open device: submission, waiting and errors.
//!
//! wgpu reports most failures through callbacks. They store the first error here, and every later
//! submission and wait returns it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::adapter::{Adapter, Limits, Options, select_adapter};
use super::kernels::{MAX_STORAGE_BUFFERS, PipelineCache};
use super::memory::Allocator;
use super::params::WORKGROUP_SIZE;
use super::profile::Profile;
use super::recorder::RecorderBuffers;
use super::transfer::StagingPools;
use crate::{Error, Result};

/// A thread that waits for one submission polls continuously for this long, and then sleeps
/// between polls.
const SPIN_DURATION: Duration = Duration::from_micros(200);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// A flag that a wgpu callback sets.
#[derive(Debug, Clone, Default)]
pub struct Completion(Arc<AtomicBool>);

impl Completion {
    pub fn set(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

#[derive(Debug)]
pub struct Device {
    pub adapter: Adapter,
    pub limits: Limits,
    /// The maximum number of words in one buffer, a multiple of 64.
    pub binding_words: usize,
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub allocator: Allocator,
    pub profile: Mutex<Option<Profile>>,
    pub(super) pipelines: PipelineCache,
    pub(super) staging: StagingPools,
    pub(super) recorder_buffers: RecorderBuffers,
    first_error: Arc<OnceLock<String>>,
}

impl Device {
    pub fn open(options: &Options) -> Result<Self> {
        let (adapter, raw_adapter) = select_adapter(options)?;
        let limits = raw_adapter.limits();
        if limits.max_storage_buffers_per_shader_stage < MAX_STORAGE_BUFFERS
            || limits.max_compute_invocations_per_workgroup < WORKGROUP_SIZE
        {
            return Err(Error::Device(
                format!(
                    "{} does not support workgroups of {WORKGROUP_SIZE} invocations with \
                 {MAX_STORAGE_BUFFERS} storage buffers",
                    adapter.name
                )
                .into(),
            ));
        }
        let block_bytes = (adapter.memory_bytes.unwrap_or(u64::MAX) / 32).clamp(8 << 20, 64 << 20);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: raw_adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: limits,
            // By default wgpu reserves memory in blocks of hundreds of megabytes.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 8 << 20..block_bytes,
            },
            ..Default::default()
        };
        let (raw, queue) =
            pollster::block_on(raw_adapter.request_device(&descriptor)).map_err(|error| {
                Error::Device(format!("cannot open {}: {error}", adapter.name).into())
            })?;

        let first_error = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (Arc::clone(&first_error), Arc::clone(&first_error));
        raw.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| error.to_string());
        }));
        raw.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| format!("the device was lost. {message}").trim_end().into());
        });

        // Up to 2 GiB, no index or byte offset in a kernel overflows.
        let binding_bytes = options.limits.binding.unwrap_or(u64::MAX).max(1024);
        let binding_bytes = binding_bytes.min(adapter.binding_bytes).min(1 << 31);
        Ok(Self {
            binding_words: (binding_bytes / 256 * 64) as usize,
            adapter,
            limits: options.limits,
            raw,
            queue,
            allocator: Allocator::new(options.memory),
            profile: Mutex::default(),
            pipelines: PipelineCache::default(),
            staging: StagingPools::default(),
            recorder_buffers: RecorderBuffers::default(),
            first_error,
        })
    }

    /// Returns the first error, if there has been one.
    pub fn check_status(&self) -> Result<()> {
        self.first_error.get().map_or(Ok(()), |message| Err(Error::Device(message.clone().into())))
    }

    /// Records an error, and returns the first one recorded.
    pub(super) fn record_error(&self, message: impl ToString) -> Error {
        Error::Device(self.first_error.get_or_init(|| message.to_string()).clone().into())
    }

    /// The number of words in each buffer of a long vector. It is half a binding, since SGD's
    /// accumulators have two words for each weight.
    pub fn get_part_words(&self) -> usize {
        self.binding_words / 2
    }

    /// The bytes of memory to plan for: the memory limit, or else the adapter's size.
    pub fn get_memory_capacity(&self) -> u64 {
        let limits = [self.allocator.memory_limit, self.adapter.memory_bytes];
        limits.into_iter().flatten().min().unwrap_or(u64::MAX)
    }

    fn poll(&self, poll_type: wgpu::wgt::PollType<u64>) -> Result<()> {
        // `wgpu::Device::poll` panics when the device is lost; wgpu-core returns an error.
        let core =
            self.raw.as_core().ok_or_else(|| self.record_error("the device is not native"))?;
        let report_loss = |error| self.record_error(format!("the device was lost. {error}"));
        core.poll(poll_type).map_err(report_loss)?;
        self.check_status()
    }

    /// Runs the callbacks of the submissions that have finished.
    pub(super) fn run_callbacks(&self) -> Result<()> {
        self.poll(wgpu::wgt::PollType::Poll)
    }

    /// Waits for every submission.
    pub fn wait_until_idle(&self) -> Result<()> {
        self.poll(wgpu::wgt::PollType::wait_indefinitely())
    }

    /// Waits until `condition` holds, while later submissions keep running.
    pub(super) fn wait_until(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let start = Instant::now();
        while !condition() {
            if start.elapsed() < SPIN_DURATION {
                std::thread::yield_now();
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
            self.run_callbacks()?;
        }
        self.check_status()
    }

    pub(super) fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<()> {
        self.queue.submit([encoder.finish()]);
        self.check_status()
    }
}
