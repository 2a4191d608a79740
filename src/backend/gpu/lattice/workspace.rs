//! The scratch buffers that the blocks of a batch share.

use super::layout::{DeviceLayout, describe_transition_table};
use super::plan::{LatticeLengths, Planner, ResourceUsage, Run};
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::transfer::Words;
use crate::support::message::message;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Parameter, Result};

/// The padded hot rows take at most this many bytes, so that they stay in a large card's cache.
const MAX_HOT_BYTES: usize = 16 << 20;
/// `transition_gradient` uses as many chunks as give it this many invocations, up to the limit.
const CHUNK_INVOCATIONS: usize = 1 << 18;
const MAX_CHUNKS: usize = 2048;

/// The lengths that determine a [`Workspace`].
#[derive(Debug, Clone, Copy)]
pub struct WorkspaceSize {
    /// The maximum of each field over the blocks.
    pub capacity: ResourceUsage,
    lattice_lengths: LatticeLengths,
    pub chunk_count: usize,
    pub hot_row_count: usize,
}

impl WorkspaceSize {
    pub(super) fn new(planner: Planner, layout: &DeviceLayout, blocks: &[Run]) -> Self {
        let capacity = blocks.iter().fold(ResourceUsage::default(), |max, block| max.max(block.1));
        // No single block need reach `capacity` in every field, and its lengths could pass a limit.
        let lengths = blocks.iter().map(|block| planner.compute_lattice_lengths(block.1));
        let lattice_lengths =
            lengths.fold([0; 8], |max, next| std::array::from_fn(|k| next[k].max(max[k])));
        let stride = layout.stride;
        let max_words =
            planner.device.binding_words.min((planner.get_scratch_limit() / 16) as usize);
        let chunk_count = (CHUNK_INVOCATIONS / layout.count_tiles())
            .min(capacity.token_count.div_ceil(32))
            .min(max_words / ((stride + 2) * stride))
            .clamp(1, MAX_CHUNKS);
        let hot_row_count = (max_words.min(MAX_HOT_BYTES / 4) / stride).min(layout.row_counts[0]);
        Self { capacity, lattice_lengths, chunk_count, hot_row_count }
    }

    /// Whether a workspace of the size `other` can decode the blocks of this size.
    fn fits_in(&self, other: &Self) -> bool {
        self.capacity.slice_count <= other.capacity.slice_count
            && self.lattice_lengths.iter().zip(other.lattice_lengths).all(|(&a, b)| a <= b)
    }
}

/// The shapes count words.
#[derive(Debug)]
pub struct Workspace {
    pub size: WorkspaceSize,
    /// `[tokens, S]` each.
    pub scores: Buffer,
    pub forward: Buffer,
    pub backward: Buffer,
    /// `[tokens + partial sums, S]`
    pub residual: Buffer,
    /// As `scores` and `residual`, with `S * S` in place of `S`.
    pub arc_scores: Buffer,
    pub arc_residual: Buffer,
    /// See `plan.wgsl` and `viterbi_backtrack.wgsl`.
    pub segment_data: Buffer,
    /// `[tokens, 4]`: the terms of `marginals.wgsl`, or the paths of `viterbi_backtrack.wgsl`.
    pub token_terms: Buffer,
    /// See `join_slices.wgsl`.
    pub slice_messages: Buffer,
    /// `[hot rows, S]`
    pub hot_weights: Buffer,
    /// See `lattice.wgsl`.
    pub tables: Buffer,
    /// `[chunks, S + 2, S]`
    pub partial_sums: Buffer,
    pub wide_range_stamp: Buffer,
    pub sgd_state: Buffer,
    pub upload_buffer: UploadBuffer,
}

fn allocate_array<const N: usize>(
    device: &Device,
    word_counts: [usize; N],
    purpose: &str,
) -> Result<[Buffer; N]> {
    let buffers = device.allocate_all(&word_counts, purpose)?;
    Ok(std::array::from_fn(|k| buffers[k].clone()))
}

impl Workspace {
    pub(super) fn allocate(
        device: &Device,
        layout: &DeviceLayout,
        size: WorkspaceSize,
    ) -> Result<Self> {
        let DeviceLayout { label_count, stride, .. } = *layout;
        let block_words = layout.transition_blocks.as_ref().map_or(&[][..], |it| &it.words);
        let table_len = (4 * stride + 6) * stride;
        let lengths =
            [table_len + block_words.len(), size.chunk_count * (stride + 2) * stride, 1, 4];
        let [tables, partial_sums, wide_range_stamp, sgd_state] =
            allocate_array(device, lengths, &describe_transition_table(label_count))?;
        if !block_words.is_empty() {
            device.write(&tables, table_len, &Words::new(bytemuck::cast_slice(block_words)))?;
        }
        let purpose =
            format!("the lattice of {} tokens and {label_count} labels", size.capacity.token_count);
        let [
            scores,
            forward,
            backward,
            residual,
            arc_scores,
            arc_residual,
            segment_data,
            token_terms,
        ] = allocate_array(device, size.lattice_lengths, &purpose)?;
        let lengths = [2 * (size.capacity.slice_count + 1) * stride, size.hot_row_count * stride];
        let [slice_messages, hot_weights] = allocate_array(device, lengths, &purpose)?;
        Ok(Self {
            size,
            scores,
            forward,
            backward,
            residual,
            arc_scores,
            arc_residual,
            segment_data,
            token_terms,
            slice_messages,
            hot_weights,
            tables,
            partial_sums,
            wide_range_stamp,
            sgd_state,
            upload_buffer: UploadBuffer::default(),
        })
    }

    /// Returns `previous` if it is large enough to decode blocks of `size`. Otherwise allocates a
    /// workspace with a margin, so that similar blocks fit later.
    pub(super) fn reuse_for_decoding(
        device: &Device,
        layout: &DeviceLayout,
        size: WorkspaceSize,
        previous: Option<Self>,
    ) -> Result<Self> {
        if let Some(workspace) = previous.filter(|it| size.fits_in(&it.size)) {
            return Ok(workspace);
        }
        let lattice_lengths = size.lattice_lengths.map(|length| add_margin(device, length));
        Self::allocate(device, layout, WorkspaceSize { lattice_lengths, chunk_count: 0, ..size })
    }

    /// The residuals of the node attributes (side 0) or of the edge attributes.
    pub fn get_residual(&self, side: usize) -> &Buffer {
        [&self.residual, &self.arc_residual][side]
    }
}

fn add_margin(device: &Device, word_count: usize) -> usize {
    (word_count + word_count / 4 + 256).min(device.binding_words).max(word_count)
}

/// Receives the words that are not resident on the device. The queue orders each write after the
/// earlier submissions that read the buffer.
#[derive(Debug, Default)]
pub struct UploadBuffer(std::sync::Mutex<Option<Buffer>>);

impl UploadBuffer {
    /// Every recorded command that reads the previous contents must have been submitted.
    pub(super) fn write(&self, device: &Device, words: &Words) -> Result<Buffer> {
        let buffer = self.reserve(device, words.len())?;
        device.write(&buffer, 0, words).map(|()| buffer)
    }

    pub(super) fn reserve(&self, device: &Device, word_count: usize) -> Result<Buffer> {
        if word_count > device.binding_words {
            let cause = "the attributes of one token do not fit in a buffer; use ";
            return Err(Error::Device(message![cause, Parameter::Backend.with_value("cpu")]));
        }
        let mut slot = lock_ignoring_poison(&self.0);
        let buffer = match slot.take().filter(|buffer| buffer.get_word_count() >= word_count) {
            Some(buffer) => buffer,
            None => device.allocate(add_margin(device, word_count), "a block of the corpus")?,
        };
        Ok(slot.insert(buffer).clone())
    }
}
