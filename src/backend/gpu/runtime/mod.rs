//! The layer over wgpu: adapters, memory, transfers, kernels and command recording.

pub(super) mod adapter;
pub(super) mod device;
pub(super) mod kernels;
pub(super) mod memory;
pub(super) mod params;
pub(super) mod profile;
pub(super) mod recorder;
pub(super) mod specialisation;
pub(super) mod transfer;
mod visibility;

/// Splits `0..length` into ranges of at most `max_length`. There is always at least one.
pub(super) fn split_range(
    length: usize,
    max_length: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..length.max(1)).step_by(max_length).map(move |start| start..length.min(start + max_length))
}
