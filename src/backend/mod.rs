//! The [`InferenceBackend`] and [`TrainingBackend`] traits, and their three implementations.
//!
//! A backend owns its vectors and runs whole passes over them or over a batch of sequences. The
//! training passes return only scalars, so on a GPU the weights, gradient, history and corpus stay
//! in device memory. [`Scalar`] is the reference implementation of each operation; the other
//! backends must agree with it.

pub(crate) mod cpu;
#[cfg(feature = "train")]
mod distributed;
#[cfg(feature = "gpu")]
pub mod gpu;
pub(crate) mod scalar;
#[cfg(feature = "train")]
mod step_scales;
#[cfg(feature = "train")]
mod training_batch;
mod traits;

pub use cpu::Cpu;
#[cfg(feature = "train")]
pub(crate) use distributed::DistributedBackend;
pub use scalar::Scalar;
#[cfg(feature = "train")]
pub(crate) use training_batch::TrainingBatch;
pub use traits::{
    BatchRequest, Capabilities, Decoding, InferenceBackend, LoadedModel, Marginals, Paths,
};
#[cfg(feature = "train")]
pub use traits::{Penalty, TrainingBackend};
// The arguments of the optimiser passes are public only for the conformance tests and benchmarks.
#[cfg(feature = "train")]
#[doc(hidden)]
pub use traits::{
    DirectionRequest, FloatSliceMut, HistoryUpdate, HostMemory, HostVisitor, InnerProducts,
    Orthant, PairProducts, Point, SgdEpoch, SgdStep, Transform, TrialEvaluation, TrialStatistics,
    VectorUsage,
};
#[cfg(feature = "train")]
pub(crate) use traits::{MAX_F32_SEQUENCE_WEIGHT, soft_threshold, validate_subset};
