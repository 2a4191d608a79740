//! Vectors on the device, and the passes over them.

pub(super) mod history;
pub(super) mod lbfgs;
pub(super) mod partial_sums;
mod subset;

use std::ops::Range;

use self::partial_sums::PartialSums;
use super::runtime::device::Device;
use super::runtime::kernels::{Kernel, Shader};
use super::runtime::memory::{Buffer, format_size};
use super::runtime::params::{SUM_LOSS, VectorParams, WORKGROUP_SIZE};
use super::runtime::recorder::Recorder;
use super::runtime::split_range;
use super::runtime::transfer::Words;
use crate::{Error, Result};

/// Enough workgroups to occupy the largest cards.
const MAX_WORKGROUPS: usize = 1024;

/// The weights and gradient at two points, the direction, a scale, and six pairs in bfloat16.
const TYPICAL_VECTOR_COUNT: u64 = 12;

/// A vector of f32 on the device, in as many buffers as the adapter's limits require.
#[derive(Debug)]
pub struct Vector {
    len: usize,
    /// Each is padded with zeros to a multiple of 4, and every pass keeps the padding zero.
    pub(super) parts: Vec<Buffer>,
}

/// The parameters of a pass over `words` of a buffer.
fn make_params(words: Range<usize>) -> VectorParams {
    let quad_count = words.len() / 4;
    let workgroup_count = quad_count.div_ceil(2 * WORKGROUP_SIZE as usize).min(MAX_WORKGROUPS);
    VectorParams {
        first_quad: (words.start / 4) as u32,
        quad_count: quad_count as u32,
        workgroup_count: workgroup_count as u32,
        ..Default::default()
    }
}

/// Kernels run without bounds checks, so this guards their indices.
pub(super) fn check_lengths<'a>(
    expected: usize,
    vectors: impl IntoIterator<Item = &'a Vector>,
) -> Result<()> {
    vectors.into_iter().find(|vector| vector.len != expected).map_or(Ok(()), |vector| {
        Err(Error::data(format!("a vector has {} elements; expected {expected}", vector.len)))
    })
}

impl Vector {
    pub(super) fn allocate(device: &Device, len: usize) -> Result<Self> {
        let bytes = 4 * len as u64;
        let purpose = format!(
            "a vector of {len} weights ({}; L-BFGS typically requires {})",
            format_size(bytes),
            format_size(TYPICAL_VECTOR_COUNT * bytes)
        );
        let lengths = Vec::from_iter(split_range(len, device.get_part_words()).map(|it| it.len()));
        Ok(Self { len, parts: device.allocate_all(&lengths, &purpose)? })
    }

    pub(super) fn upload(device: &Device, values: &[f32]) -> Result<Self> {
        let vector = Self::allocate(device, values.len())?;
        vector.write(device, values).map(|()| vector)
    }

    pub(super) fn write(&self, device: &Device, values: &[f32]) -> Result<()> {
        let chunks = values.chunks(device.get_part_words()).map(bytemuck::cast_slice::<f32, u32>);
        (self.parts.iter().zip(chunks))
            .try_for_each(|(part, words)| device.write(part, 0, &Words::new(words)))
    }

    pub(super) fn download(&self, device: &Device) -> Result<Vec<f32>> {
        let mut values = crate::support::memory::allocate_zeroed(self.len);
        for (part, chunk) in self.parts.iter().zip(values.chunks_mut(device.get_part_words())) {
            device.read(part, 0, chunk)?;
        }
        device.check_status().map(|()| values)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The index of each part, with the parameters of a pass over it.
    fn list_passes(&self) -> impl Iterator<Item = (usize, VectorParams)> {
        let mut remaining = self.len;
        self.parts.iter().enumerate().map(move |(index, part)| {
            let element_count = remaining.min(part.get_word_count());
            remaining -= element_count;
            let params = make_params(0..part.get_word_count());
            (index, VectorParams { element_count: element_count as u32, ..params })
        })
    }

    pub(super) fn record_copy(&self, recorder: &mut Recorder, y: &Self) -> Result<()> {
        check_lengths(self.len, [y])?;
        self.parts.iter().zip(&y.parts).for_each(|(x, y)| recorder.copy(x, y));
        Ok(())
    }

    /// `y += factor * self`
    pub(super) fn record_axpy(&self, recorder: &mut Recorder, factor: f64, y: &Self) -> Result<()> {
        check_lengths(self.len, [y])?;
        self.list_passes().try_for_each(|(part, params)| {
            let params = VectorParams { factor: factor as f32, ..params };
            let (kernel, buffers) =
                (Kernel::for_vectors(Shader::Axpy, 0), [&self.parts[part], &y.parts[part]]);
            recorder.dispatch(kernel, &params, &buffers, params.workgroup_count as usize)
        })
    }

    /// Runs `transform.wgsl` with the flags, `l1` and `l2` of `settings`.
    pub(super) fn record_transform(
        &self,
        recorder: &mut Recorder,
        settings: VectorParams,
        sgd_state: &Buffer,
    ) -> Result<()> {
        let VectorParams { flags, l1, l2, .. } = settings;
        self.list_passes().try_for_each(|(part, params)| {
            let params = VectorParams { flags, l1, l2, ..params };
            let (kernel, buffers) =
                (Kernel::for_vectors(Shader::Transform, 0), [sgd_state, &self.parts[part]]);
            recorder.dispatch(kernel, &params, &buffers, params.workgroup_count as usize)
        })
    }

    pub(super) fn compute_dot(&self, recorder: &mut Recorder, y: &Self) -> Result<f64> {
        check_lengths(self.len, [y])?;
        let mut sums = PartialSums::default();
        let total = sums.add_totals(1);
        for (part, params) in self.list_passes() {
            let buffers = [&self.parts[part], &y.parts[part]];
            sums.dispatch(
                recorder,
                Kernel::for_vectors(Shader::Dot, 0),
                params,
                &buffers,
                &[total],
            )?;
        }
        Ok(sums.read_totals(recorder)?[total].iter().sum())
    }
}

/// Records the sum of the loss terms of `marginals.wgsl`, and returns the index of its total. The
/// loss is the sum of that total's components.
pub(super) fn record_loss_sum(
    recorder: &mut Recorder,
    sums: &mut PartialSums,
    token_terms: &Buffer,
) -> Result<usize> {
    let total = sums.add_totals(1);
    let params = VectorParams { flags: SUM_LOSS, ..make_params(0..token_terms.get_word_count()) };
    let kernel = Kernel::for_vectors(Shader::Dot, 0);
    sums.dispatch(recorder, kernel, params, &[token_terms; 2], &[total]).map(|()| total)
}

/// Occupies the device with `round_count` rounds of multiply-adds. Returns the operation count.
pub(super) fn run_multiply_adds(device: &Device, round_count: u32) -> Result<f64> {
    let y = Vector::allocate(device, 4 * WORKGROUP_SIZE as usize * MAX_WORKGROUPS)?;
    let params =
        VectorParams { quad_count: round_count, factor: 0.5, step: 1.0, ..Default::default() };
    let workgroup_count = y.parts[0].get_word_count() / 4 / WORKGROUP_SIZE as usize;
    let mut recorder = Recorder::new(device);
    let kernel = Kernel::for_vectors(Shader::PeakFlops, 0);
    recorder.dispatch(kernel, &params, &[&y.parts[0]], workgroup_count)?;
    recorder.submit()?;
    device.wait_until_idle()?;
    Ok((2 * 8 * 4 * WORKGROUP_SIZE as usize * workgroup_count) as f64 * f64::from(round_count))
}
