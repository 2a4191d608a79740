//! Evaluation of predicted labels: per token, per sequence, per label and per entity.
//!
//! ```
//! use chaincrf::eval::Evaluation;
//!
//! let mut evaluation = Evaluation::default();
//! evaluation.add_sequence(["B-PER", "I-PER", "O", "B-LOC"], ["B-PER", "O", "O", "B-LOC"])?;
//! let report = evaluation.build_report();
//! assert_eq!(report.token_accuracy, 0.75);
//! assert_eq!(report.entities.unwrap().overall.f1, 0.5);
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod entities;
mod report;
mod span_errors;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub(crate) use entities::EntityCounter;
pub(crate) use report::escape_control_characters;
pub use report::{EntityScores, Metric, Report, Scores};
pub use span_errors::{CalibrationBin, ErrorAnalysis, LabelledRange, SpanError, SpanErrorKind};

use crate::corpus::UNKNOWN;
use crate::labels::{Notation, SpanEncoding, is_outside_name, is_span_label_set};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, Default)]
struct Counts {
    gold: u64,
    predicted: u64,
    matched: u64,
}

/// Converts a label or attribute name to a string. Bytes that are not UTF-8 are escaped, because
/// replacement characters would make distinct names equal.
pub fn format_name(name: &[u8]) -> String {
    str::from_utf8(name).map_or_else(|_| name.escape_ascii().to_string(), String::from)
}

/// Selects the gold label of a token whose allowed labels are `label_set`: `predicted` if it is in
/// the set, and otherwise the lowest id. Returns [`UNKNOWN`] for an empty set (an unconstrained
/// token).
pub(crate) fn select_gold_label(label_set: &[u32], predicted: u32) -> u32 {
    if label_set.contains(&predicted) {
        predicted
    } else {
        label_set.iter().copied().min().unwrap_or(UNKNOWN)
    }
}

fn compute_ratio(numerator: u64, denominator: u64) -> f64 {
    numerator as f64 / denominator.max(1) as f64
}

impl Counts {
    fn add_counts(self, other: &Self) -> Self {
        Self {
            gold: self.gold + other.gold,
            predicted: self.predicted + other.predicted,
            matched: self.matched + other.matched,
        }
    }

    fn to_scores(self) -> Scores {
        Scores {
            precision: compute_ratio(self.matched, self.predicted),
            recall: compute_ratio(self.matched, self.gold),
            f1: compute_ratio(2 * self.matched, self.gold + self.predicted),
            support: self.gold,
            predicted_count: self.predicted,
            matched_count: self.matched,
        }
    }
}

/// Accumulates counts one sequence at a time. Per-thread evaluations can be [merged](Self::merge).
#[derive(Debug, Clone)]
pub struct Evaluation {
    label_ids: foldhash::HashMap<Box<[u8]>, u32>,
    /// Indexed by label id, as is `label_counts`. Ids are assigned in order of first occurrence.
    label_names: Vec<Box<[u8]>>,
    label_counts: Vec<Counts>,
    /// The token count of each `(gold, predicted)` pair of different labels.
    confusion: foldhash::HashMap<(u32, u32), u64>,
    /// One counter if the labels were known at construction; otherwise one for each notation.
    entity_counters: Vec<EntityCounter>,
    sequence_count: u64,
    correct_sequence_count: u64,
    /// Whether any token was skipped because its gold label is [`UNKNOWN`].
    has_unlabelled_tokens: bool,
}

impl Default for Evaluation {
    /// Creates an evaluation that detects the span encoding from all labels that are added.
    fn default() -> Self {
        Self::from_notations(&[
            Notation::Standard,
            Notation::Underscore,
            Notation::Suffix,
            Notation::Grobid,
        ])
    }
}

impl Evaluation {
    fn from_notations(notations: &[Notation]) -> Self {
        Self {
            label_ids: Default::default(),
            label_names: Vec::new(),
            label_counts: Vec::new(),
            confusion: Default::default(),
            entity_counters: notations.iter().copied().map(EntityCounter::new).collect(),
            sequence_count: 0,
            correct_sequence_count: 0,
            has_unlabelled_tokens: false,
        }
    }

    /// Creates an evaluation in which the distinct `labels`, such as a model's, have consecutive
    /// ids from 0. They determine the span encoding.
    pub fn new(labels: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let labels = Vec::from_iter(labels);
        Self::with_encoding(&labels, &SpanEncoding::new(labels.iter().map(AsRef::as_ref), None))
    }

    /// Like [`Self::new`], but parses every label as `encoding` does.
    pub(crate) fn with_encoding(
        labels: impl IntoIterator<Item = impl AsRef<[u8]>>,
        encoding: &SpanEncoding,
    ) -> Self {
        let mut evaluation = Self::from_notations(&[encoding.get_notation()]);
        evaluation.intern_labels(labels);
        evaluation
    }

    /// Counts only well-formed entities from now on. The labels so far determine whether an entity
    /// needs an end label.
    pub(crate) fn enable_strict_mode(&mut self) {
        self.entity_counters.iter_mut().for_each(EntityCounter::enable_strict_mode);
    }

    /// Returns the id of `label`. A new label, such as a gold label that is not in the model, is
    /// assigned the next id.
    pub(crate) fn intern_label(&mut self, label: &[u8]) -> u32 {
        self.label_ids.get(label).copied().unwrap_or_else(|| {
            let id = self.label_names.len() as u32;
            self.label_ids.insert(label.into(), id);
            self.label_names.push(label.into());
            self.label_counts.push(Counts::default());
            self.entity_counters.iter_mut().for_each(|counter| counter.push_label(label));
            id
        })
    }

    fn intern_labels(&mut self, labels: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u32> {
        labels.into_iter().map(|label| self.intern_label(label.as_ref())).collect()
    }

    /// Iterates over the label names in the order of their ids.
    pub(crate) fn iter_labels(&self) -> impl Iterator<Item = &[u8]> {
        self.label_names.iter().map(|name| &**name)
    }

    /// Adds one sequence of label names. Fails if `gold` and `predicted` differ in length.
    pub fn add_sequence(
        &mut self,
        gold: impl IntoIterator<Item = impl AsRef<[u8]>>,
        predicted: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<()> {
        let (gold, predicted) = (self.intern_labels(gold), self.intern_labels(predicted));
        self.add_sequence_ids(&gold, &predicted)
    }

    /// Adds one sequence of [label ids](Self::intern_label). Fails if `gold` and `predicted` differ
    /// in length, or if an id is out of range. A token whose gold id is [`UNKNOWN`] is skipped, as
    /// are the entities that contain it or are adjacent to it.
    pub(crate) fn add_sequence_ids(&mut self, gold: &[u32], predicted: &[u32]) -> Result<()> {
        if gold.len() != predicted.len() {
            let (gold_count, predicted_count) = (gold.len(), predicted.len());
            return Err(Error::data(format!(
                "{gold_count} gold labels, but {predicted_count} predicted"
            )));
        }
        let (known_gold, label_count) =
            (gold.iter().filter(|&&id| id != UNKNOWN), self.label_names.len());
        if let Some(id) = known_gold.chain(predicted).find(|&&id| id as usize >= label_count) {
            return Err(Error::data(format!(
                "label id {id} is out of range for {label_count} labels"
            )));
        }
        self.has_unlabelled_tokens |= gold.contains(&UNKNOWN);
        let iter_scored_pairs = || gold.iter().zip(predicted).filter(|pair| *pair.0 != UNKNOWN);
        if iter_scored_pairs().next().is_none() {
            return Ok(());
        }
        self.sequence_count += 1;
        self.correct_sequence_count +=
            u64::from(iter_scored_pairs().all(|(gold, predicted)| gold == predicted));
        for (&gold, &predicted) in iter_scored_pairs() {
            self.label_counts[gold as usize].gold += 1;
            self.label_counts[predicted as usize].predicted += 1;
            if gold == predicted {
                self.label_counts[gold as usize].matched += 1;
            } else {
                *self.confusion.entry((gold, predicted)).or_default() += 1;
            }
        }
        self.entity_counters.iter_mut().for_each(|counter| counter.add_sequence(gold, predicted));
        Ok(())
    }

    /// Adds the counts of `other`, which must have the same span encoding. Labels are matched by
    /// name, so the ids may differ.
    pub(crate) fn merge(&mut self, other: &Self) {
        let ids = self.intern_labels(other.iter_labels());
        for (&id, counts) in ids.iter().zip(&other.label_counts) {
            self.label_counts[id as usize] = self.label_counts[id as usize].add_counts(counts);
        }
        for (&(gold, predicted), count) in &other.confusion {
            *self.confusion.entry((ids[gold as usize], ids[predicted as usize])).or_default() +=
                count;
        }
        for (counter, other) in self.entity_counters.iter_mut().zip(&other.entity_counters) {
            counter.merge(other);
        }
        self.sequence_count += other.sequence_count;
        self.correct_sequence_count += other.correct_sequence_count;
        self.has_unlabelled_tokens |= other.has_unlabelled_tokens;
    }

    /// Returns the token count of each `(gold, predicted)` pair of label ids that occurs.
    #[cfg(feature = "report")]
    pub(crate) fn get_confusion(&self) -> BTreeMap<(u32, u32), u64> {
        let matches = (0..).zip(&self.label_counts).map(|(id, counts)| ((id, id), counts.matched));
        matches.filter(|&(_, count)| count > 0).chain(self.confusion.clone()).collect()
    }

    /// Returns the counter whose notation fits the labels, and whether they mark entities.
    pub(crate) fn select_entity_counter(&self) -> (&EntityCounter, bool) {
        if let [counter] = &self.entity_counters[..] {
            return (counter, counter.get_encoding().has_prefixes());
        }
        let notation = Notation::detect(&Vec::from_iter(self.iter_labels()), None);
        let mut counters = self.entity_counters.iter();
        let counter = counters.find(|counter| counter.get_encoding().get_notation() == notation);
        (counter.unwrap_or(&self.entity_counters[0]), counter.is_some())
    }

    /// Computes the scores from the accumulated counts.
    pub fn build_report(&self) -> Report {
        let token_counts = self.label_counts.iter().fold(Counts::default(), Counts::add_counts);
        let (counter, has_entities) = self.select_entity_counter();
        // If unlabelled tokens exclude every gold entity, F1 is 0 for every model. Omit the entity
        // scores so that model selection uses token accuracy.
        let entities = has_entities
            .then(|| counter.compute_scores())
            .filter(|entities| !self.has_unlabelled_tokens || entities.overall.support > 0);
        Report {
            sequence_count: self.sequence_count,
            token_count: token_counts.gold,
            token_accuracy: compute_ratio(token_counts.matched, token_counts.gold),
            sequence_accuracy: compute_ratio(self.correct_sequence_count, self.sequence_count),
            labels: compute_named_scores(self.iter_labels().zip(&self.label_counts)),
            entities,
        }
    }

    /// Computes the entity scores, in which a label that is not a span label is outside any span.
    pub fn compute_entity_scores(&self) -> EntityScores {
        self.select_entity_counter().0.compute_scores()
    }

    /// Returns the sorted labels that are neither span labels nor a name such as `OTHER`, and
    /// whether the remaining labels encode spans.
    pub fn list_non_span_labels(&self) -> (Vec<String>, bool) {
        let (counter, has_entities) = self.select_entity_counter();
        let notation = counter.get_encoding().get_notation();
        let (span_labels, mut others): (Vec<_>, Vec<_>) = self
            .iter_labels()
            .partition(|name| is_outside_name(name) || notation.parse_label(name).is_some());
        others.sort_unstable();
        let has_entities = has_entities || is_span_label_set(span_labels);
        (others.into_iter().map(format_name).collect(), has_entities)
    }

    /// Returns the number of gold entities that strict mode has skipped as ill-formed.
    pub fn get_ill_formed_gold_count(&self) -> u64 {
        self.select_entity_counter().0.get_ill_formed_gold_count()
    }
}

/// Computes the scores of each name that has a gold or a predicted occurrence.
fn compute_named_scores<'a>(
    entries: impl Iterator<Item = (&'a [u8], &'a Counts)>,
) -> BTreeMap<String, Scores> {
    let used = entries.filter(|(_, counts)| counts.gold + counts.predicted > 0);
    used.map(|(name, counts)| (format_name(name), counts.to_scores())).collect()
}
