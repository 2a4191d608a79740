//! Encodes text as ids of a fixed vocabulary.

use std::path::Path;

use super::expand::{AttributeResolver, Expander};
use crate::corpus::storage::dictionary::Interner;
use crate::corpus::storage::sequences::NODES;
use crate::corpus::storage::short_string::ShortStringMap;
use crate::corpus::vocabulary::NameEncoding;
use crate::corpus::{
    Batch, Dictionary, Gold, ReadOptions, Reader, Rows, Sequences, UNKNOWN, Vocabulary,
};
use crate::{Error, Result};

/// The size in bytes above which an encoder clears its expansion cache.
const MAX_CACHE_BYTES: usize = 16 << 20;

/// Encodes batches as [`Sequences`] for one model. It caches the attribute ids of recurring tokens
/// in bounded memory, so reuse one encoder per thread.
pub struct Encoder {
    vocabulary: Vocabulary,
    expander: Expander,
    label_cache: ShortStringMap,
    sequences: Sequences,
    /// Detected on first use.
    name_encoding: Option<NameEncoding>,
}

impl AttributeResolver for &Vocabulary {
    fn resolve<'a>(
        &mut self,
        kind: usize,
        keys: impl Iterator<Item = &'a [u8]>,
        ids: &mut Vec<u32>,
    ) {
        if kind == NODES { &self.nodes } else { &self.edges }.find_all(keys, ids);
    }
}

impl Encoder {
    /// Creates an encoder for `vocabulary`.
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let expander =
            Expander::new(vocabulary.template.as_ref(), &vocabulary.schema, MAX_CACHE_BYTES);
        Self {
            vocabulary: vocabulary.clone(),
            expander,
            label_cache: ShortStringMap::default(),
            sequences: Sequences::default(),
            name_encoding: None,
        }
    }

    /// Encodes `batch`, preserving its token indices. Out-of-vocabulary attributes are dropped, and
    /// out-of-vocabulary labels become [`UNKNOWN`].
    pub fn encode(&mut self, batch: &Batch) -> Result<&Sequences> {
        self.encode_attributes(batch)?;
        let (labels, output) = (&self.vocabulary.labels, &mut self.sequences);
        batch.encode_labels(output, &mut self.label_cache, |label| {
            labels.find(label).unwrap_or(UNKNOWN)
        })?;
        Ok(output)
    }

    /// Like [`Self::encode`], but the result has no labels.
    pub(crate) fn encode_attributes(&mut self, batch: &Batch) -> Result<&Sequences> {
        let (mut vocabulary, output) = (&self.vocabulary, &mut self.sequences);
        // A reader has checked the encoding of a file.
        if vocabulary.schema.lenient
            && batch.source_location.is_none()
            && !batch.text.is_ascii()
            && *self.name_encoding.get_or_insert_with(|| vocabulary.detect_name_encoding())
                == NameEncoding::Legacy
        {
            let non_ascii_fields =
                batch.fields.iter().map(|&it| batch.get_text(it)).filter(|it| !it.is_ascii());
            vocabulary
                .reject_utf8_text(&Vec::from_iter(non_ascii_fields).join(&b' '))
                .map_err(|diagnostic| Error::data(diagnostic.message))?;
        }
        self.expander.expand(batch, &mut vocabulary, output)?;
        output.nodes.drop_unknown();
        output.edges.take_if(|_| vocabulary.edges.is_empty());
        output.edges.iter_mut().for_each(Rows::drop_unknown);
        output.labels.to_mut().clear();
        output.allowed = None;
        Ok(output)
    }
}

/// A labelled file, encoded with a model's vocabulary.
#[derive(Debug, Clone, PartialEq)]
pub struct LabelledCorpus {
    /// The sequences, in which out-of-vocabulary labels are [`UNKNOWN`].
    pub sequences: Sequences,
    /// The model's labels, followed by those that occur only in the file.
    pub labels: Dictionary,
    /// Each token's label, as an id of `labels`; [`UNKNOWN`] only for a partial label.
    pub gold: Vec<u32>,
}

impl LabelledCorpus {
    /// Reads a file that must have labels and at least one sequence.
    pub fn read(
        path: impl AsRef<Path>,
        vocabulary: &Vocabulary,
        options: &ReadOptions,
    ) -> Result<Self> {
        let options = ReadOptions { gold: Gold::Required, ..options.clone() };
        let mut reader = Reader::open(path, vocabulary, &options)?;
        let (mut encoder, mut batch) = (Encoder::new(vocabulary), Batch::default());
        let (mut sequences, mut gold_sequences) = (Sequences::default(), Sequences::default());
        let (mut labels, mut gold) = (Interner::default(), Vec::new());
        let mut label_cache = ShortStringMap::default();
        labels.intern_all(vocabulary.labels.iter(), &mut Vec::new());
        for block in &mut reader {
            batch.parse(&block?)?;
            let encoded = encoder.encode(&batch)?;
            sequences.append(encoded);
            batch.encode_labels(&mut gold_sequences, &mut label_cache, |label| {
                labels.intern(label)
            })?;
            // If every label in a set is out of vocabulary, every prediction is wrong, so use the
            // set's first label as gold rather than treating the token as unlabelled.
            gold.extend(gold_sequences.labels.iter().enumerate().map(|(token, &label)| {
                match (
                    encoded.get_candidate_labels(token),
                    gold_sequences.get_candidate_labels(token),
                ) {
                    ([], [first, ..]) => *first,
                    _ => label,
                }
            }));
        }
        if sequences.is_empty() {
            return Err(make_no_sequences_error(reader.get_path()));
        }
        if (0..gold.len())
            .all(|token| gold[token] == UNKNOWN && sequences.get_candidate_labels(token).is_empty())
        {
            return Err(Error::file(reader.get_path(), "no token has a label to score against"));
        }
        Ok(Self { sequences, labels: Dictionary::from_distinct(labels.into_strings()), gold })
    }
}

pub(crate) fn make_no_sequences_error(path: &Path) -> Error {
    Error::file(path, "the file contains no sequences")
}
