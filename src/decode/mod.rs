//! Decoding: the best paths, their probabilities, and the marginals.
//!
//! A [`Tagger`] decodes text, from memory or from a stream. It wraps a [`Decoder`], which decodes
//! sequences of ids. Both take a [`Request`] and produce a [`DecodedSequence`].
//!
//! ```no_run
//! use chaincrf::{decode::Tagger, model::Model};
//!
//! let tagger = Tagger::new(&Model::open("chunk.model")?)?;
//! let labels = tagger.tag([["Dogs", "NNS"], ["bark", "VBP"]])?;
//! assert_eq!(labels, ["B-NP", "B-VP"]);
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod backend_decoder;
mod decoder;
mod error_analysis;
mod explain;
mod printer;
mod request;
mod score_decoder;
mod spans;
mod stream;
mod tagger;

pub use decoder::{Decoder, Lattices, Scratch};
pub use error_analysis::ErrorAnalyser;
pub use explain::{Explanation, ScoreSource, ScoreTerm, Weight, find_largest_weights};
pub use printer::{Printer, Scorer, TaggedSequence};
pub use request::{DecodedSequence, Forcing, Path, Request};
pub use score_decoder::{ScoreDecoder, ScoreScratch};
pub use spans::Span;
pub use stream::{OUTPUT_PATH, Sink};
pub use tagger::Tagger;
