//! The properties in which the backends differ.

/// The properties of a backend that the layers above it adapt to. A backend's name is only for
/// display and for checkpoints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// The size in bytes of one element of a vector.
    pub element_bytes: usize,
    /// Whether it computes in f64 where the weight of a sequence is too large for f32.
    pub supports_f64: bool,
    /// Whether it runs the algorithms that need direct access to the weights, in addition to those
    /// that use only [`TrainingBackend`](super::TrainingBackend).
    pub supports_all_algorithms: bool,
    /// Whether the device can fail during a run, which makes its vectors unreadable.
    pub can_lose_device: bool,
    /// Whether the first pass also compiles the kernels.
    pub compiles_kernels_lazily: bool,
    /// Whether an SGD update has such a high fixed cost that mini-batches should be as large as
    /// convergence allows.
    pub prefers_large_sgd_batches: bool,
}
