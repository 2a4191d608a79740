//! CRFsuite's training parameters and training log.

mod log;
mod parameters;
mod trainer;

pub use log::{IterationRecord, LogEvent, LogMessage};
pub use parameters::{Method, ParameterEntry, Parameters, Value, find_parameter_name};
pub use trainer::{CrfsuiteTrainer, TrainingResult};
