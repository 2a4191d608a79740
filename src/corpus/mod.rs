//! Corpus reading: parses text into flat arrays of attribute and label ids.
//!
//! A [`Reader`] splits a file into [`Block`]s of whole sequences. A [`Batch`] stores their tokens,
//! or tokens pushed from memory. For training, [`Corpus::read`] and [`CorpusBuilder`] assign ids to
//! the attributes and labels in the input; for tagging, an [`Encoder`] looks the ids up in a
//! model's [`Vocabulary`]. [`Corpus::compile`] writes a corpus to a file that can be memory-mapped.
//!
//! ```
//! use chaincrf::corpus::{Batch, CorpusBuilder, Dialect, Encoder, ReadOptions, Template};
//!
//! let template = Template::parse(b"U0:%x[0,0]\nB\n", Dialect::Native)?;
//! let options = ReadOptions { template: Some(template), ..Default::default() };
//! let mut builder = CorpusBuilder::new(&options);
//! builder.push_rows([["dogs"], ["bark"]], ["NOUN", "VERB"])?;
//! let corpus = builder.finish()?;
//! assert_eq!(corpus.vocabulary.nodes.get(1), b"U0:bark");
//!
//! let mut batch = Batch::default();
//! batch.push_rows([["seals"], ["bark"]])?;
//! let mut encoder = Encoder::new(&corpus.vocabulary);
//! assert_eq!(*encoder.encode(&batch)?.nodes.ids, [1]);
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod build;
mod features;
mod lexicon;
mod normalisation;
mod reader;
mod storage;
mod template;
mod text;
mod vocabulary;

pub use build::builder::CorpusBuilder;
pub use build::corpus::Corpus;
pub use build::scan::CorpusChunk;
pub use features::encoder::{Encoder, LabelledCorpus};
pub(crate) use features::key_cache::{KeyCache, KeyStore};
pub(crate) use features::merge_plan::{LineGroup, MergePlan};
pub(crate) use features::text_source::Segment;
pub use lexicon::Lexicon;
pub use reader::batch::{Batch, Marker};
pub use reader::conllu::ConlluLabel;
pub use reader::options::{Gold, ReadOptions};
pub use reader::row_format::LineLayout;
pub use reader::sequence_builder::SequenceBuilder;
pub use reader::{Block, Reader};
pub use storage::dictionary::Dictionary;
pub use storage::sequences::{Rows, Sequences, UNKNOWN};
pub use template::{Dialect, Template};
pub(crate) use text::decode_stream;
pub(crate) use vocabulary::VocabularyHeader;
pub use vocabulary::{Format, Schema, Separator, TextToken, Tokenizer, Vocabulary};
