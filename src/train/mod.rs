//! The [`Trainer`], which runs an optimiser on a corpus and builds a model, and [`minimise`], which
//! runs one on sequences of ids.

mod cross_validation;
pub(crate) mod curve;
mod default_scheme;
mod device_selection;
mod event;
mod folds;
mod memory_estimate;
mod model_options;
mod monitor;
mod rare_features;
mod trainer;
mod tune;
mod warm_start;

pub use crate::optimiser::core::options::{Algorithm, MAX_HISTORY, Options};
pub use crate::optimiser::core::{Iteration, Problem, Reason};
pub use crate::optimiser::driver::checkpoint::CheckpointConfig;
pub use crate::optimiser::driver::phases::minimise;
pub use crate::optimiser::driver::training_loop::{Progress, Solution};
pub use cross_validation::{CrossValidation, Summary};
pub use device_selection::{BackendPreference, DeviceConfig};
pub use event::{Event, Note, StartInfo, Warning};
pub use model_options::ModelOptions;
pub use trainer::{Trainer, TrainingResult};
pub use tune::{Candidate, Grid, HoldoutMethod, TuningResult};
pub use warm_start::{InitAs, WarmStart};
