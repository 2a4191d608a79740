//! Sums over vectors. A workgroup adds a few hundred terms for each invocation in f32, and the host
//! adds the workgroups in f64. The sums of many dispatches are read back in one round trip.

use crate::Result;
use crate::backend::gpu::runtime::kernels::Kernel;
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::VectorParams;
use crate::backend::gpu::runtime::recorder::{Recorder, SUMS_BUFFER_WORDS};

/// Totals of four components each, and the recorded dispatches that have yet to be added to them.
#[derive(Debug, Default)]
pub struct PartialSums {
    totals: Vec<[f64; 4]>,
    /// For each dispatch, its workgroup count and the total of each quad that a workgroup writes.
    pending: Vec<(usize, Vec<usize>)>,
    pending_quad_count: usize,
}

impl PartialSums {
    /// Adds `count` totals, and returns the index of the first.
    pub fn add_totals(&mut self, count: usize) -> usize {
        self.totals.resize(self.totals.len() + count, [0.0; 4]);
        self.totals.len() - count
    }

    /// Records a dispatch whose last binding, which `buffers` omits, receives one quad from each
    /// workgroup for each of `totals`.
    pub fn dispatch(
        &mut self,
        recorder: &mut Recorder,
        kernel: Kernel,
        params: VectorParams,
        buffers: &[&Buffer],
        totals: &[usize],
    ) -> Result<()> {
        let workgroup_count = params.workgroup_count as usize;
        let quad_count = workgroup_count * totals.len();
        if 4 * (self.pending_quad_count + quad_count) > SUMS_BUFFER_WORDS {
            self.read_totals(recorder)?;
        }
        let params = VectorParams { sums_offset: self.pending_quad_count as u32, ..params };
        self.pending.push((workgroup_count, totals.to_vec()));
        self.pending_quad_count += quad_count;
        let sums_buffer = recorder.get_sums_buffer()?;
        recorder.dispatch(kernel, &params, &[buffers, &[&sums_buffer]].concat(), workgroup_count)
    }

    /// Submits the recorded commands, waits for them, and returns every total.
    pub fn read_totals(&mut self, recorder: &mut Recorder) -> Result<&[[f64; 4]]> {
        let mut quads = vec![[0f32; 4]; std::mem::take(&mut self.pending_quad_count)];
        let sums_buffer = recorder.get_sums_buffer()?;
        for readback in recorder.submit_readbacks(&[(&sums_buffer, 4 * quads.len())])? {
            recorder.device.wait_until_idle()?;
            recorder.device.receive(readback, |words| words.copy_to(0, &mut quads))?;
        }
        let mut quads = quads.iter();
        for (workgroup_count, totals) in self.pending.drain(..) {
            let indices = totals.iter().cycle().take(workgroup_count * totals.len());
            for (&index, quad) in indices.zip(&mut quads) {
                let total = &mut self.totals[index];
                *total = std::array::from_fn(|k| total[k] + f64::from(quad[k]));
            }
        }
        Ok(&self.totals)
    }
}
