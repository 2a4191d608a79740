//! Decoded sequences paired with their input text, and the printers that consume them.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use super::decoder::DecodeFailure;
use super::{DecodedSequence, Sink, Tagger};
use crate::Error;
use crate::corpus::{Batch, LineLayout, Marker, Sequences};
use crate::eval::{Evaluation, Report, select_gold_label};
use crate::labels::SpanEncoding;
use crate::model::Model;

/// An input sequence and its decoding result. Token indices are relative to the sequence start.
#[derive(Debug, Clone)]
pub struct TaggedSequence<'a> {
    /// The decoding result.
    pub decoded: &'a DecodedSequence,
    /// The model that produced the result.
    pub model: &'a Model,
    pub(super) batch: &'a Batch,
    pub(super) token_range: Range<usize>,
    /// The index of this sequence in `batch`.
    batch_index: usize,
    /// The markers between the previous sequence and this one.
    pub(super) leading_markers: &'a [Marker<'a>],
    /// The markers within this sequence.
    inner_markers: &'a [Marker<'a>],
    /// The ids of all attributes of `batch`, once an explanation has needed them.
    pub(super) encoded_batch: &'a OnceLock<Option<Sequences>>,
}

impl<'a> TaggedSequence<'a> {
    /// Returns the number of tokens.
    pub fn get_token_count(&self) -> usize {
        self.token_range.len()
    }

    /// Returns the input line of token `t` without its terminator; empty for a token pushed from
    /// memory.
    #[inline]
    pub fn get_line(&self, t: usize) -> &'a [u8] {
        self.batch.get_line(self.token_range.start + t)
    }

    /// Returns how the input lines hold the tokens.
    #[inline]
    pub fn get_line_layout(&self) -> LineLayout<'a> {
        self.batch.get_line_layout()
    }

    /// Returns the input columns of token `t`, or its attribute names.
    pub fn get_columns(&self, t: usize) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        self.batch.iter_columns(self.token_range.start + t)
    }

    /// Returns the running text that the sequence was split from, or `None` if the input has tokens.
    pub fn get_text(&self) -> Option<&'a str> {
        self.batch.get_running_text(self.batch_index)
    }

    /// Returns the offsets and the text of the tokens `span`, of which there must be at least one.
    /// In [running text](Self::get_text) the offsets count code points. Otherwise they are `span`,
    /// and the text is the first column of each token, joined by spaces.
    pub fn locate_span(&self, span: Range<usize>) -> (Range<usize>, Cow<'a, str>) {
        let tokens = self.token_range.start + span.start..self.token_range.start + span.end;
        if let Some((offsets, text)) = self.batch.locate_in_running_text(self.batch_index, tokens) {
            return (offsets, String::from_utf8_lossy(text));
        }
        let words = Vec::from_iter(span.clone().filter_map(|t| self.get_columns(t).next()));
        (span, String::from_utf8_lossy_owned(words.join(&b' ')).into())
    }

    /// Returns the input label of token `t`, if it has one.
    #[inline]
    pub fn get_gold_label(&self, t: usize) -> Option<&'a [u8]> {
        self.batch.get_gold_label(self.token_range.start + t)
    }

    /// Converts the ascending token indices `tokens` to their line numbers in the input file.
    pub(super) fn iter_line_numbers(
        &self,
        tokens: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = u64> {
        self.batch.iter_line_numbers(tokens.map(|t| self.token_range.start + t))
    }

    /// Returns the name of the model's label `id`.
    #[inline]
    pub fn get_label_name(&self, id: u32) -> &'a [u8] {
        self.model.get_vocabulary().labels.get(id)
    }

    /// Returns the comments and other non-word lines immediately before token `t`, or those after the last
    /// token if `t` equals [`Self::get_token_count`].
    #[inline]
    pub fn get_markers(&self, t: usize) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let token = self.token_range.start + t;
        let remaining = self.inner_markers
            [self.inner_markers.partition_point(|marker| marker.token_index < token)..]
            .iter();
        remaining.take_while(move |marker| marker.token_index == token).map(|marker| marker.line)
    }
}

/// Iterates over the sequences of a batch, and assigns each its markers.
pub(super) struct SequenceCursor<'a> {
    batch: &'a Batch,
    markers: Vec<Marker<'a>>,
    encoded_batch: OnceLock<Option<Sequences>>,
    /// The indices of the next sequence and of the next marker.
    next_sequence: usize,
    next_marker: usize,
}

impl<'a> SequenceCursor<'a> {
    pub(super) fn new(batch: &'a Batch) -> Self {
        Self {
            batch,
            markers: batch.iter_markers().collect(),
            encoded_batch: OnceLock::new(),
            next_sequence: 0,
            next_marker: 0,
        }
    }

    /// Converts a `failure` in the next sequence to an error that is located at its input line.
    pub(super) fn make_error(&self, failure: DecodeFailure) -> Error {
        self.batch.make_token_error(
            self.batch.get_token_range(self.next_sequence).start + failure.token,
            failure.diagnostic,
        )
    }

    /// Pairs the next sequence of the batch with `decoded`, and advances the cursor.
    pub(super) fn next_tagged<'s>(
        &'s mut self,
        model: &'s Model,
        decoded: &'s DecodedSequence,
    ) -> TaggedSequence<'s> {
        let (token_range, remaining) =
            (self.batch.get_token_range(self.next_sequence), &self.markers[self.next_marker..]);
        let leading_count = remaining
            .iter()
            .take_while(|marker| marker.is_standalone && marker.token_index <= token_range.start)
            .count();
        let (leading_markers, remaining) = remaining.split_at(leading_count);
        let inner_markers = &remaining[..remaining
            .iter()
            .take_while(|marker| is_before_sequence_end(marker, token_range.end))
            .count()];
        self.next_sequence += 1;
        self.next_marker += leading_markers.len() + inner_markers.len();
        TaggedSequence {
            decoded,
            model,
            batch: self.batch,
            batch_index: self.next_sequence - 1,
            token_range,
            leading_markers,
            inner_markers,
            encoded_batch: &self.encoded_batch,
        }
    }
}

/// Returns whether `marker` precedes the blank line that ends a sequence at token `end`. Only an
/// empty node, such as `8.1`, can follow the last word; `0.1` starts the next sentence.
fn is_before_sequence_end(marker: &Marker<'_>, end: usize) -> bool {
    let line = marker.line.trim_ascii_start();
    let digit_count = line.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let is_trailing_empty_node =
        digit_count > 0 && line.get(digit_count) == Some(&b'.') && !line.starts_with(b"0.");
    marker.token_index < end || (marker.token_index == end && is_trailing_empty_node)
}

/// Returns the markers after the last sequence of `batch`.
pub(super) fn get_trailing_markers(batch: &Batch) -> impl Iterator<Item = Marker<'_>> {
    batch.iter_markers().skip_while(|marker| {
        !batch.is_empty() && is_before_sequence_end(marker, batch.get_token_count())
    })
}

/// Formats decoding results. [`Tagger::stream`](super::Tagger::stream) gives each thread a clone,
/// which receives a subset of the sequences. The combined output is in input order.
pub trait Printer: Clone + Send {
    /// Prints one sequence.
    fn print_sequence(&mut self, tagged: &TaggedSequence<'_>, out: &mut Sink<'_>)
    -> io::Result<()>;

    /// Prints a line that belongs to no sequence, such as `-DOCSTART-`. The default prints nothing.
    fn print_marker(&mut self, marker: Marker<'_>, out: &mut Sink<'_>) -> io::Result<()> {
        let _ = (marker, out);
        Ok(())
    }
}

/// A printer that produces no output, and evaluates the best paths against the input labels.
#[derive(Debug, Clone)]
pub struct Scorer {
    pub(super) evaluation: Evaluation,
    /// The gold label ids of the last sequence.
    pub(super) gold: Vec<u32>,
}

impl Scorer {
    /// Creates a scorer for the predictions of `model`.
    pub fn new(model: &Model) -> Self {
        let labels = model.get_vocabulary().labels.iter();
        Self::with_encoding(model, &SpanEncoding::new(labels, model.get_settings().scheme))
    }

    /// Creates a scorer for the predictions of `tagger`, whose scheme may differ from its model's.
    pub fn from_tagger(tagger: &Tagger) -> Self {
        Self::with_encoding(tagger.get_model(), tagger.get_span_encoding())
    }

    fn with_encoding(model: &Model, encoding: &SpanEncoding) -> Self {
        let labels = model.get_vocabulary().labels.iter();
        Self { evaluation: Evaluation::with_encoding(labels, encoding), gold: Vec::new() }
    }

    /// Counts only well-formed entities, as the strict mode of seqeval does: an entity must have a
    /// start label, and an end label if the model has any.
    pub fn with_strict_entities(mut self) -> Self {
        self.evaluation.enable_strict_mode();
        self
    }

    /// Merges the counts of `scorers`, which must be clones of one scorer.
    pub fn merge_evaluations<'a>(scorers: impl IntoIterator<Item = &'a Self>) -> Evaluation {
        let mut evaluations = scorers.into_iter().map(|scorer| &scorer.evaluation);
        let mut total = evaluations.next().cloned().unwrap_or_default();
        evaluations.for_each(|evaluation| total.merge(evaluation));
        total
    }

    /// Like [`Self::merge_evaluations`], but returns the scores.
    pub fn build_report<'a>(scorers: impl IntoIterator<Item = &'a Self>) -> Report {
        Self::merge_evaluations(scorers).build_report()
    }
}

impl Printer for Scorer {
    fn print_sequence(&mut self, tagged: &TaggedSequence<'_>, _: &mut Sink<'_>) -> io::Result<()> {
        let path = tagged.decoded.get_best_path().labels;
        self.gold.clear();
        for (token, &predicted) in tagged.token_range.clone().zip(path) {
            let intern_label = |label| self.evaluation.intern_label(label);
            self.gold.extend(match tagged.batch.get_label_set(token) {
                Some(set) => {
                    Some(select_gold_label(&Vec::from_iter(set.map(intern_label)), predicted))
                }
                None => tagged.batch.get_gold_label(token).map(intern_label),
            });
        }
        self.evaluation.add_sequence_ids(&self.gold, path).map_err(io::Error::other)
    }
}
