//! A training corpus, and reading it from files.

use super::builder::CorpusBuilder;
use std::path::Path;

use crate::corpus::{ReadOptions, Sequences, Vocabulary};
use crate::{Communicator, Error, MemoryLimit, Result};

/// Labelled sequences and the vocabulary of their ids.
#[derive(Debug, Clone, PartialEq)]
pub struct Corpus {
    /// The sequences, in the order of the input.
    pub sequences: Sequences,
    /// The label and attribute names, and the template and schema that generated them.
    pub vocabulary: Vocabulary,
}

impl Corpus {
    /// Reads training files on the current rayon pool; `-` is standard input. The result does not
    /// depend on the thread count. A compiled corpus is memory-mapped, as by [`Self::open`].
    pub fn read(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        options: &ReadOptions,
    ) -> Result<Self> {
        Self::read_with_memory_limit(paths, options, &MemoryLimit::unlimited())
    }

    /// Like [`Self::read`], but backs the corpus with temporary files if it would use a large
    /// fraction of `memory_limit`.
    pub fn read_with_memory_limit(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        options: &ReadOptions,
        memory_limit: &MemoryLimit,
    ) -> Result<Self> {
        let paths = Vec::from_iter(paths);
        if let Some(path) = paths.iter().map(AsRef::as_ref).find(|path| Self::is_compiled(path)) {
            let message =
                "a compiled corpus must be the only input file; compile all the files together";
            return match paths.len() {
                1 => Self::open(path, options, memory_limit, Communicator::default()),
                _ => Err(Error::file(path, message)),
            };
        }
        Ok(Self::read_text(paths, options, memory_limit)?.0)
    }

    /// Like [`Self::read`] for text files, but also returns the cumulative sequence count at the
    /// end of each file.
    pub fn read_with_file_boundaries(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        options: &ReadOptions,
    ) -> Result<(Self, Vec<usize>)> {
        Self::read_text(paths, options, &MemoryLimit::unlimited())
    }

    fn read_text(
        paths: impl IntoIterator<Item: AsRef<Path>>,
        options: &ReadOptions,
        memory_limit: &MemoryLimit,
    ) -> Result<(Self, Vec<usize>)> {
        let mut builder = CorpusBuilder::with_memory_limit(options, memory_limit);
        let (mut last_path, mut file_boundaries) = (None, Vec::new());
        for path in paths {
            let mut reader = builder.open_reader(path.as_ref(), options)?;
            builder.read_file(&mut reader)?;
            last_path = Some(reader.get_path().to_owned());
            file_boundaries.push(builder.get_sequence_count());
        }
        builder.finish().map(|corpus| (corpus, file_boundaries)).map_err(|error| {
            match (error, last_path) {
                (Error::Data(message), Some(path)) => Error::file(&path, message),
                (error, _) => error,
            }
        })
    }
}
