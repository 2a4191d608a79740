//! Utilities that do not depend on CRFs: errors, limits, memory, files and MPI.

pub(crate) mod array;
mod cgroup;
pub(crate) mod communicator;
pub(crate) mod container;
pub(crate) mod error;
pub(crate) mod file_lock;
pub mod limits;
pub(crate) mod memory;
pub(crate) mod memory_limit;
pub(crate) mod message;
pub(crate) mod output;
pub(crate) mod parallel;
pub(crate) mod parameter;
#[cfg(feature = "train")]
pub mod random;
pub(crate) mod sync;
