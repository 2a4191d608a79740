//! The host memory that the GPU backend uses.

use crate::backend::HostMemory;
use crate::corpus::Sequences;
use crate::model::Layout;

/// The host bytes per weight: the result, a snapshot and a transfer buffer.
const BYTES_PER_WEIGHT: f64 = 12.0;

/// The host memory that a driver reserves.
const DRIVER_BYTES: f64 = (256 << 20) as f64;

/// The bytes per posting in the blocks that stay on the host when device memory is full.
const BYTES_PER_POSTING: f64 = 12.0;

/// Returns the memory that every run needs. The vectors and the batch are on the device.
pub(super) fn estimate_host_memory(layout: &Layout) -> HostMemory {
    HostMemory {
        weight_bytes: BYTES_PER_WEIGHT * layout.get_weight_count() as f64,
        batch_bytes: 0.0,
    }
}

/// Returns the bytes of a run whose corpus does not fit on the device, including the driver's and
/// the layout's.
pub(crate) fn estimate_max_host_bytes(layout: &Layout, sequences: &Sequences) -> f64 {
    let posting_count: usize =
        sequences.get_all_rows().into_iter().flatten().map(|rows| rows.ids.len()).sum();
    DRIVER_BYTES
        + BYTES_PER_POSTING * posting_count as f64
        + (BYTES_PER_WEIGHT + 4.0) * layout.get_weight_count() as f64
}
