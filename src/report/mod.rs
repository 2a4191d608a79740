//! Self-contained HTML reports, with no external resources and no scripts.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use chaincrf::corpus::{CorpusBuilder, ReadOptions};
//! use chaincrf::{report::History, train::Trainer};
//!
//! let mut builder = CorpusBuilder::new(&ReadOptions::default());
//! builder.push_rows([["dogs"], ["bark"]], ["NOUN", "VERB"])?;
//! let (corpus, trainer) = (builder.finish()?, Trainer::default());
//! let mut history = History::default();
//! let trained = trainer.train_with(&corpus, |event| {
//!     history.record_event(event);
//!     ControlFlow::Continue(())
//! })?;
//! let (files, names) = ([("model", "pets".as_ref())], chaincrf::Parameter::format_for_rust);
//! let page = history.render_page(&trainer, &corpus, &trained, &files, names)?;
//! assert!(page.contains("NOUN"));
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod benchmark;
mod evaluation;
mod matrix;
mod page;
mod plot;
mod scores;
mod training;
mod tuning;
mod weights;

pub use benchmark::render_benchmark_page;
pub use evaluation::render_evaluation_page;
pub use training::History;
