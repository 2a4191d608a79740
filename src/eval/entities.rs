//! The counts of gold, predicted and matched entities, per entity type.

use std::ops::Range;

use super::{Counts, EntityScores, compute_named_scores};
use crate::corpus::UNKNOWN;
use crate::labels::{Notation, SpanEncoding};

/// Counts the entities of sequences whose labels are in one notation.
#[derive(Debug, Clone)]
pub(crate) struct EntityCounter {
    encoding: SpanEncoding,
    /// In strict mode, whether an entity requires an end label.
    strict_requires_end_label: Option<bool>,
    /// Indexed by entity type id.
    type_counts: Vec<Counts>,
    ill_formed_gold_count: u64,
}

impl EntityCounter {
    pub(super) fn new(notation: Notation) -> Self {
        Self {
            encoding: SpanEncoding::from_notation(notation),
            strict_requires_end_label: None,
            type_counts: Vec::new(),
            ill_formed_gold_count: 0,
        }
    }

    pub(super) fn push_label(&mut self, name: &[u8]) {
        self.encoding.push_label(name);
        self.type_counts.resize(self.encoding.iter_type_names().len(), Counts::default());
    }

    pub(super) fn enable_strict_mode(&mut self) {
        self.strict_requires_end_label = Some(self.encoding.has_end_labels());
    }

    pub fn get_encoding(&self) -> &SpanEncoding {
        &self.encoding
    }

    pub(super) fn get_ill_formed_gold_count(&self) -> u64 {
        self.ill_formed_gold_count
    }

    /// Iterates over the spans of `labels`, except those that contain or are adjacent to a token
    /// that is [`UNKNOWN`] in `gold`, because their true extent is unknown.
    fn iter_known_spans(
        &self,
        labels: &[u32],
        gold: &[u32],
    ) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.encoding.iter_spans(labels).filter(|(range, _)| {
            !gold[range.start.saturating_sub(1)..gold.len().min(range.end + 1)].contains(&UNKNOWN)
        })
    }

    fn is_counted(&self, span_labels: &[u32]) -> bool {
        let is_well_formed = |requires_end| self.encoding.is_well_formed(span_labels, requires_end);
        self.strict_requires_end_label.is_none_or(is_well_formed)
    }

    /// Iterates over the entities of `labels` that count against `gold`, as `(token range, type id)`.
    pub fn iter_entities(
        &self,
        labels: &[u32],
        gold: &[u32],
    ) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.iter_known_spans(labels, gold)
            .filter(|(range, _)| self.is_counted(&labels[range.clone()]))
    }

    pub(super) fn add_sequence(&mut self, gold: &[u32], predicted: &[u32]) {
        if !self.encoding.has_prefixes() {
            return;
        }
        let (mut type_counts, mut ill_formed_count) = (std::mem::take(&mut self.type_counts), 0);
        let mut predicted_entities = self.iter_entities(predicted, gold).peekable();
        for gold_entity in self.iter_known_spans(gold, gold) {
            if !self.is_counted(&gold[gold_entity.0.clone()]) {
                ill_formed_count += 1;
                continue;
            }
            type_counts[gold_entity.1 as usize].gold += 1;
            while let Some(entity) =
                predicted_entities.next_if(|entity| entity.0.start <= gold_entity.0.start)
            {
                type_counts[entity.1 as usize].predicted += 1;
                type_counts[entity.1 as usize].matched += u64::from(entity == gold_entity);
            }
        }
        predicted_entities.for_each(|(_, type_id)| type_counts[type_id as usize].predicted += 1);
        self.type_counts = type_counts;
        self.ill_formed_gold_count += ill_formed_count;
    }

    /// Adds the counts of `other`, all of whose labels must have been pushed to `self`.
    pub(super) fn merge(&mut self, other: &Self) {
        for (name, counts) in other.encoding.iter_type_names().zip(&other.type_counts) {
            let total = &mut self.type_counts[self.encoding.intern_type(name) as usize];
            *total = total.add_counts(counts);
        }
        self.ill_formed_gold_count += other.ill_formed_gold_count;
    }

    pub(super) fn compute_scores(&self) -> EntityScores {
        EntityScores {
            overall: self
                .type_counts
                .iter()
                .fold(Counts::default(), Counts::add_counts)
                .to_scores(),
            types: compute_named_scores(self.encoding.iter_type_names().zip(&self.type_counts)),
        }
    }
}
