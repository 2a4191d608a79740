//! The interface that every backend implements.

mod capabilities;
mod inference;
#[cfg(feature = "train")]
mod optimiser_passes;
#[cfg(feature = "train")]
mod training;
#[cfg(feature = "train")]
mod transform;

pub use capabilities::Capabilities;
pub use inference::{BatchRequest, Decoding, InferenceBackend, LoadedModel, Marginals, Paths};
#[cfg(feature = "train")]
pub use optimiser_passes::{
    DirectionRequest, HistoryUpdate, InnerProducts, Orthant, PairProducts, Penalty, Point,
    SgdEpoch, SgdStep, TrialEvaluation, TrialStatistics,
};
#[cfg(feature = "train")]
pub use training::{FloatSliceMut, HostMemory, HostVisitor, TrainingBackend, VectorUsage};
#[cfg(feature = "train")]
pub(crate) use training::{MAX_F32_SEQUENCE_WEIGHT, validate_subset};
#[cfg(feature = "train")]
pub use transform::Transform;
#[cfg(feature = "train")]
pub(crate) use transform::soft_threshold;
