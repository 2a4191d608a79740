//! Streams training data one block at a time, without keeping the corpus in memory.

use std::path::Path;

use super::attribute_counter::AttributeCounter;
use crate::Error;
use crate::corpus::features::encoder::make_no_sequences_error;
use crate::corpus::features::expand::Expander;
use crate::corpus::storage::dictionary::Interner;
use crate::corpus::storage::sequences::{EDGES, NODES};
use crate::corpus::storage::short_string::ShortStringMap;
use crate::corpus::{Batch, Corpus, CorpusBuilder, ReadOptions, Sequences};

/// The size above which the cached attributes are discarded. Discarding them affects only speed.
const MAX_CACHE_BYTES: usize = 16 << 20;

/// Consecutive sequences of a corpus. Their ids are valid only within this chunk.
pub struct CorpusChunk<'a> {
    /// The sequences.
    pub sequences: &'a Sequences,
    /// Returns the name of a label id.
    pub get_label_name: &'a dyn Fn(u32) -> &'a [u8],
    /// Returns the name of an attribute id in [`Sequences::nodes`].
    pub get_node_name: &'a dyn Fn(u32) -> &'a [u8],
    /// Whether any token has an attribute in [`Sequences::edges`].
    pub has_edges: bool,
}

impl Corpus {
    /// Calls `visit` with the sequences that [`Self::read`] would return, chunk by chunk and in
    /// constant memory. `options.min_count` is not applied.
    pub fn scan<E: From<Error>>(
        paths: &[impl AsRef<Path>],
        options: &ReadOptions,
        mut visit: impl FnMut(CorpusChunk<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if paths.iter().any(|path| Self::is_compiled(path.as_ref())) {
            let Self { sequences, vocabulary } = &Self::read(paths, options)?;
            let (get_label_name, get_node_name) =
                (&|id| vocabulary.labels.get(id), &|id| vocabulary.nodes.get(id));
            return visit(CorpusChunk {
                sequences,
                get_label_name,
                get_node_name,
                has_edges: sequences.edges.is_some(),
            });
        }
        let (mut builder, mut cached_state) = (CorpusBuilder::new(options), None);
        let (mut labels, mut label_cache) = (Interner::default(), ShortStringMap::default());
        let (mut batch, mut sequences) = (Batch::default(), Sequences::default());
        for path in paths {
            let mut reader = builder.open_reader(path.as_ref(), options)?;
            let mut is_empty = true;
            let first_blocks = builder.read_first_blocks(&mut reader)?;
            for block in first_blocks.into_iter().map(Ok).chain(&mut reader) {
                let block = block?;
                batch.parse(&block)?;
                if batch.is_empty() {
                    continue;
                }
                is_empty = false;
                let (expander, counters) = cached_state.get_or_insert_with(|| {
                    let expander =
                        Expander::new(builder.template.as_ref(), &builder.schema, MAX_CACHE_BYTES);
                    (expander, <[AttributeCounter; 2]>::default())
                });
                expander.expand(&batch, counters, &mut sequences)?;
                batch.encode_labels(&mut sequences, &mut label_cache, |label| {
                    labels.intern(label)
                })?;
                visit(CorpusChunk {
                    sequences: &sequences,
                    get_label_name: &|id| labels.as_strings().get(id),
                    get_node_name: &|id| counters[NODES].get_name(id),
                    has_edges: sequences.edges.as_ref().is_some_and(|rows| !rows.ids.is_empty()),
                })?;
                if counters[NODES].get_resident_bytes() + counters[EDGES].get_resident_bytes()
                    > MAX_CACHE_BYTES
                {
                    cached_state = None;
                }
            }
            if is_empty {
                return Err(make_no_sequences_error(reader.get_path()).into());
            }
        }
        Ok(())
    }
}
