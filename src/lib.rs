//! Linear-chain conditional random fields, on SIMD CPUs and on GPUs.
//!
//! Train on a file of tokens and labels, then tag new tokens:
//!
//! ```
//! use chaincrf::corpus::{Corpus, ReadOptions};
//! use chaincrf::{decode::Tagger, train::Trainer};
//!
//! let corpus = Corpus::read(["datasets/references/test.txt"], &ReadOptions::default())?;
//! let model = Trainer::default().train(&corpus)?.model;
//! let tagger = Tagger::new(&model)?;
//! let labels = tagger.tag([["Okafor"], [","], ["N"], ["."], ["("], ["2011"], [")"]])?;
//! assert_eq!((labels[0], labels[5]), ("B-author", "B-date"));
//! # Ok::<(), chaincrf::Error>(())
//! ```
//!
//! [`model::Model::save`] and [`model::Model::open`] write and read model files. A callback can
//! monitor training and stop it:
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use chaincrf::corpus::{CorpusBuilder, ReadOptions};
//! use chaincrf::train::{Event, Reason, Trainer};
//!
//! let mut builder = CorpusBuilder::new(&ReadOptions::default());
//! builder.push_rows([["dogs"], ["bark"]], ["NOUN", "VERB"])?;
//! let trained = Trainer::default().train_with(&builder.finish()?, |event| match event {
//!     Event::Iteration(progress, _) if progress.iteration == 3 => ControlFlow::Break(()),
//!     _ => ControlFlow::Continue(()),
//! })?;
//! assert_eq!((trained.reason, trained.iterations), (Reason::Interrupted, 3));
//! # Ok::<(), chaincrf::Error>(())
//! ```
//!
//! Work runs on the current rayon pool. A program that only tags needs no Cargo feature. `train`
//! adds the optimisers, `gpu` the GPU backend, `report` HTML pages and `cli` the command.
//!
//! Items that are hidden from this documentation exist for the command, the Python package and the
//! tests. They may change in any release.

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]
// The gradient kernels and a few helpers share files with the tagging code. Without `train` nothing
// calls them, so no machine code is generated for them.
#![cfg_attr(not(feature = "train"), allow(dead_code))]

pub mod backend;
#[cfg(feature = "train")]
pub mod bench;
#[cfg(feature = "train")]
#[doc(hidden)]
pub mod compat;
pub mod corpus;
pub mod decode;
pub mod eval;
pub mod interop;
pub mod labels;
pub mod model;
#[cfg(feature = "train")]
mod optimiser;
#[cfg(feature = "report")]
pub mod report;
mod support;
#[cfg(feature = "train")]
pub mod synthetic;
#[cfg(feature = "train")]
pub mod train;

pub use support::array::Array;
pub use support::communicator::Communicator;
#[cfg(feature = "mpi")]
pub use support::communicator::MpiEnvironment;
pub use support::error::{Error, LineError, Result};
pub use support::limits;
#[doc(hidden)]
pub use support::memory::check_available_memory;
pub use support::memory_limit::MemoryLimit;
pub use support::message::Message;
pub use support::output::{FileKind, OutputFile};
#[doc(hidden)]
pub use support::parallel::limit_thread_count;
pub use support::parameter::{Parameter, ParameterFormatter};
#[cfg(feature = "train")]
#[doc(hidden)]
pub use support::random;
