//! The weights of a history whose correction pairs the host keeps.

use std::ops::Range;

use super::Vector;
use super::partial_sums::PartialSums;
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::kernels::{Kernel, Shader};
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::{VectorParams, WORKGROUP_SIZE};
use crate::backend::gpu::runtime::recorder::{Recorder, SUMS_BUFFER_WORDS};
use crate::backend::gpu::runtime::split_range;
use crate::backend::gpu::runtime::transfer::Words;
use crate::{Error, Result};

/// The number of elements that one dispatch reads back: half of the buffer for partial sums.
const MAX_GATHER_LEN: usize = SUMS_BUFFER_WORDS / 8;

#[derive(Debug)]
pub(super) struct Subset {
    len: usize,
    /// The offset of each element in its part of a [`Vector`].
    indices: Buffer,
    values: Buffer,
    /// The part and the range of `indices` for each dispatch.
    runs: Vec<(usize, Range<usize>)>,
}

fn make_params(run: &Range<usize>) -> VectorParams {
    let (first_quad, element_count) = (run.start as u32, run.len() as u32);
    VectorParams { first_quad, element_count, workgroup_count: 1, ..Default::default() }
}

impl Subset {
    /// `indices` must be ascending, and not empty.
    pub(super) fn upload(device: &Device, indices: &[usize]) -> Result<Self> {
        let (part_words, purpose) = (device.get_part_words(), "the subset of a history");
        let (mut runs, mut start) = (Vec::new(), 0);
        for chunk in indices.chunk_by(|a, b| a / part_words == b / part_words) {
            let ranges = split_range(chunk.len(), MAX_GATHER_LEN);
            runs.extend(ranges.map(|it| (chunk[0] / part_words, start + it.start..start + it.end)));
            start += chunk.len();
        }
        let offsets = Vec::from_iter(indices.iter().map(|index| (index % part_words) as u32));
        Ok(Self {
            len: indices.len(),
            indices: device.upload(&Words::new(offsets), purpose)?,
            values: device.allocate(indices.len(), purpose)?,
            runs,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Adds a total for each element, which receives its weight and its gradient.
    pub(super) fn record_gather(
        &self,
        recorder: &mut Recorder,
        sums: &mut PartialSums,
        weights: &Vector,
        gradient: &Vector,
    ) -> Result<()> {
        let (first_total, kernel) =
            (sums.add_totals(self.len), Kernel::for_vectors(Shader::LbfgsGather, 0));
        self.runs.iter().try_for_each(|(part, run)| {
            let totals = Vec::from_iter(first_total + run.start..first_total + run.end);
            let buffers = [&self.indices, &weights.parts[*part], &gradient.parts[*part]];
            sums.dispatch(recorder, kernel, make_params(run), &buffers, &totals)
        })
    }

    /// Uploads `values` at once, and records their copy to the elements of `x`.
    pub(super) fn record_scatter(
        &self,
        recorder: &mut Recorder,
        values: &[f64],
        x: &Vector,
    ) -> Result<()> {
        if values.len() != self.len {
            return Err(Error::data(format!(
                "found {} values for a subset of {} weights",
                values.len(),
                self.len
            )));
        }
        let words = Vec::from_iter(values.iter().map(|&value| (value as f32).to_bits()));
        recorder.device.write(&self.values, 0, &Words::new(words))?;
        let kernel = Kernel::for_vectors(Shader::LbfgsScatter, 0);
        self.runs.iter().try_for_each(|(part, run)| {
            let buffers = [&self.indices, &self.values, &x.parts[*part]];
            recorder.dispatch(
                kernel,
                &make_params(run),
                &buffers,
                run.len().div_ceil(WORKGROUP_SIZE as usize),
            )
        })
    }
}
