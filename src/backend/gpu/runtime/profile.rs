//! The device's time in each kernel, from timestamp queries.

use std::collections::BTreeMap;

use wgpu::BufferUsages;

use super::device::Device;
use super::kernels::Kernel;
use super::transfer::Readback;
use crate::Result;
use crate::support::sync::lock_ignoring_poison;

/// The time that one kernel took.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct KernelTime {
    /// The name of the kernel's file in `shaders/`.
    pub kernel: &'static str,
    /// The number of dispatches.
    pub dispatches: usize,
    /// Their total time. An interval in which two dispatches overlap counts for the earlier one.
    pub seconds: f64,
}

/// The times measured so far, by kernel name.
#[derive(Debug, Default)]
pub struct Profile(BTreeMap<&'static str, KernelTime>);

impl Profile {
    /// The slowest kernel comes first.
    pub fn into_times(self) -> Vec<KernelTime> {
        let mut times = Vec::from_iter(self.0.into_values());
        times.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        times
    }
}

/// The start and end timestamps of each dispatch in one submission.
pub(super) struct Timer {
    pub query_set: wgpu::QuerySet,
    resolve_buffer: wgpu::Buffer,
    readback: Readback,
}

impl Timer {
    pub fn encode_readback(&self, encoder: &mut wgpu::CommandEncoder) {
        let queries = 0..self.query_set.count();
        encoder.resolve_query_set(&self.query_set, queries, &self.resolve_buffer, 0);
        self.readback.encode_copies(encoder, &self.resolve_buffer, 0);
    }
}

impl Device {
    /// Returns `None` unless a profile is being recorded.
    pub(super) fn create_timer(&self, dispatch_count: usize) -> Result<Option<Timer>> {
        if dispatch_count == 0 || lock_ignoring_poison(&self.profile).is_none() {
            return Ok(None);
        }
        let (ty, count) = (wgpu::QueryType::Timestamp, 2 * dispatch_count as u32);
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        Ok(Some(Timer {
            query_set: self.raw.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty,
                count,
            }),
            resolve_buffer: self.create_buffer(8 * u64::from(count), usage)?,
            readback: self.create_readback(2 * count as usize)?,
        }))
    }

    /// Waits for the submission of `timer`, and adds its dispatches to the profile.
    pub(super) fn record_times(&self, mut timer: Timer, kernels: &[Kernel]) -> Result<()> {
        let mut intervals = vec![[0u64; 2]; kernels.len()];
        timer.readback.start_mapping();
        self.receive(timer.readback, |words| words.copy_to(0, &mut intervals))?;
        let tick_seconds = f64::from(self.queue.get_timestamp_period()) * 1e-9;
        let mut profile = lock_ignoring_poison(&self.profile);
        let Some(Profile(times)) = profile.as_mut() else { return Ok(()) };
        // A start timestamp can be written while the previous dispatch is still running.
        let mut previous_end = 0;
        for (kernel, [start, end]) in kernels.iter().map(|it| it.shader.get_name()).zip(intervals) {
            let time =
                times.entry(kernel).or_insert(KernelTime { kernel, dispatches: 0, seconds: 0.0 });
            time.dispatches += 1;
            time.seconds += end.saturating_sub(start.max(previous_end)) as f64 * tick_seconds;
            previous_end = previous_end.max(end);
        }
        Ok(())
    }
}
