//! Collects dispatches into submissions.

use std::sync::{Mutex, OnceLock};

use bytemuck::Pod;
use wgpu::BufferUsages;

use super::device::Device;
use super::kernels::Kernel;
use super::memory::Buffer;
use super::params::GRID_WIDTH;
use super::transfer::{Readback, SMALL_STAGING_WORDS, Words};
use crate::Result;
use crate::support::sync::lock_ignoring_poison;

/// The words reserved for one dispatch's parameters: the largest alignment that an adapter can
/// require.
pub(super) const PARAMETER_WORDS: usize = 64;
/// Drivers apply their watchdog timeout to whole submissions, so these are kept short.
const MAX_DISPATCHES: usize = SMALL_STAGING_WORDS / PARAMETER_WORDS;
/// The length of a buffer from [`Recorder::get_sums_buffer`].
pub const SUMS_BUFFER_WORDS: usize = 1 << 17;

/// Buffers that are created once, and reused by later recorders.
#[derive(Debug, Default)]
pub(super) struct RecorderBuffers {
    /// Each submission overwrites this first, so all threads can share it.
    parameters: OnceLock<wgpu::Buffer>,
    placeholder: OnceLock<Buffer>,
    unused_sums: Mutex<Vec<Buffer>>,
}

fn get_or_create<T>(cell: &OnceLock<T>, create: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => create().map(|value| cell.get_or_init(|| value)),
    }
}

enum Command {
    Dispatch { kernel: Kernel, buffers: Vec<Buffer>, workgroup_count: u32 },
    Clear { buffer: Buffer, word_count: usize },
    Copy { source: Buffer, destination: Buffer },
}

/// Commands run in the order recorded, once they are submitted.
pub struct Recorder<'a> {
    pub device: &'a Device,
    commands: Vec<Command>,
    parameters: Vec<u32>,
    sums_buffer: Option<Buffer>,
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        lock_ignoring_poison(&self.device.recorder_buffers.unused_sums)
            .extend(self.sums_buffer.take());
    }
}

impl<'a> Recorder<'a> {
    pub fn new(device: &'a Device) -> Self {
        Self { device, commands: Vec::new(), parameters: Vec::new(), sums_buffer: None }
    }

    /// This recorder's buffer for partial sums.
    pub fn get_sums_buffer(&mut self) -> Result<Buffer> {
        let unused = || lock_ignoring_poison(&self.device.recorder_buffers.unused_sums).pop();
        let buffer = match self.sums_buffer.take().or_else(unused) {
            Some(buffer) => buffer,
            None => self.device.create_storage_buffer(SUMS_BUFFER_WORDS)?,
        };
        Ok(self.sums_buffer.insert(buffer).clone())
    }

    /// A buffer for a binding that a dispatch does not access.
    pub fn get_placeholder(&self) -> Result<&'a Buffer> {
        let device = self.device;
        get_or_create(&device.recorder_buffers.placeholder, || device.create_storage_buffer(4))
    }

    /// Runs `workgroup_count` workgroups, with `buffers` in the order of their binding numbers.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        parameters: &impl Pod,
        buffers: &[&Buffer],
        workgroup_count: usize,
    ) -> Result<()> {
        if workgroup_count == 0 {
            return Ok(());
        }
        let buffers = buffers.iter().map(|&buffer| buffer.clone()).collect();
        let workgroup_count = workgroup_count as u32;
        self.commands.push(Command::Dispatch { kernel, buffers, workgroup_count });
        self.parameters.extend_from_slice(bytemuck::cast_slice(bytemuck::bytes_of(parameters)));
        self.parameters.resize(self.parameters.len().next_multiple_of(PARAMETER_WORDS), 0);
        if self.parameters.len() == MAX_DISPATCHES * PARAMETER_WORDS {
            self.submit()?;
        }
        Ok(())
    }

    pub fn clear(&mut self, buffer: &Buffer) {
        self.clear_prefix(buffer, buffer.get_word_count());
    }

    pub fn clear_prefix(&mut self, buffer: &Buffer, word_count: usize) {
        self.commands.push(Command::Clear { buffer: buffer.clone(), word_count });
    }

    pub fn copy(&mut self, source: &Buffer, destination: &Buffer) {
        self.commands
            .push(Command::Copy { source: source.clone(), destination: destination.clone() });
    }

    /// Submits the recorded commands, without waiting for them.
    pub fn submit(&mut self) -> Result<()> {
        if self.commands.is_empty() { self.device.check_status() } else { self.submit_with(|_| ()) }
    }

    /// Submits the recorded commands, and then a copy to the host of the given number of words from
    /// the start of each buffer.
    pub fn submit_readbacks(&mut self, sources: &[(&Buffer, usize)]) -> Result<Vec<Readback>> {
        let readbacks = sources.iter().map(|source| self.device.create_readback(source.1));
        let mut readbacks = readbacks.collect::<Result<Vec<_>>>()?;
        self.submit_with(|encoder| {
            for (readback, (buffer, _)) in readbacks.iter().zip(sources) {
                readback.encode_copies(encoder, &buffer.raw, 0);
            }
        })?;
        readbacks.iter_mut().for_each(Readback::start_mapping);
        Ok(readbacks)
    }

    fn submit_with(&mut self, encode_last: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let device = self.device;
        let commands = std::mem::take(&mut self.commands);
        let parameters = Words::new(std::mem::take(&mut self.parameters));
        let uniform = get_or_create(&device.recorder_buffers.parameters, || {
            let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
            device.create_buffer(4 * SMALL_STAGING_WORDS as u64, usage)
        })?;
        let dispatches = Vec::from_iter(commands.iter().filter_map(|command| match command {
            Command::Dispatch { kernel, buffers, .. } => Some((*kernel, buffers)),
            _ => None,
        }));
        let kernels = Vec::from_iter(dispatches.iter().map(|dispatch| dispatch.0));
        device.compile_during(&kernels, || ());
        let bindings =
            dispatches.iter().map(|(kernel, buffers)| device.bind(*kernel, uniform, buffers));
        let bindings = bindings.collect::<Result<Vec<_>>>()?;

        let timer = device.create_timer(kernels.len())?;
        device.submit_upload(&parameters, 0..parameters.len(), uniform, 0, |encoder| {
            encode_commands(encoder, &commands, &bindings, timer.as_ref().map(|it| &it.query_set));
            timer.iter().for_each(|timer| timer.encode_readback(encoder));
            encode_last(encoder);
        })?;
        timer.map_or(Ok(()), |timer| device.record_times(timer, &kernels))
    }
}

/// With `timestamps`, each dispatch gets its own pass. Otherwise consecutive ones share a pass.
fn encode_commands(
    encoder: &mut wgpu::CommandEncoder,
    commands: &[Command],
    bindings: &[(wgpu::ComputePipeline, wgpu::BindGroup)],
    timestamps: Option<&wgpu::QuerySet>,
) {
    let (mut open_pass, mut index) = (None, 0);
    for command in commands {
        if timestamps.is_some() || !matches!(command, Command::Dispatch { .. }) {
            open_pass = None;
        }
        match command {
            Command::Dispatch { workgroup_count, .. } => {
                let pass = open_pass.get_or_insert_with(|| {
                    let timestamp_writes =
                        timestamps.map(|query_set| wgpu::ComputePassTimestampWrites {
                            query_set,
                            beginning_of_pass_write_index: Some(2 * index),
                            end_of_pass_write_index: Some(2 * index + 1),
                        });
                    let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                    encoder.begin_compute_pass(&descriptor).forget_lifetime()
                });
                let (pipeline, bind_group) = &bindings[index as usize];
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bind_group, &[4 * PARAMETER_WORDS as u32 * index]);
                let row_count = workgroup_count.div_ceil(GRID_WIDTH);
                pass.dispatch_workgroups(GRID_WIDTH.min(*workgroup_count), row_count, 1);
                index += 1;
            }
            Command::Clear { buffer, word_count } => {
                encoder.clear_buffer(&buffer.raw, 0, Some(4 * *word_count as u64));
            }
            Command::Copy { source, destination } => {
                encoder.copy_buffer_to_buffer(
                    &source.raw,
                    0,
                    &destination.raw,
                    0,
                    source.raw.size(),
                );
            }
        }
    }
}
