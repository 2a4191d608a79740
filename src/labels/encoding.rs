//! The mapping from a sequence of label ids to spans.

use std::collections::HashMap;
use std::ops::Range;

use super::{Notation, Prefix, Scheme, SpanLabel};

/// How the labels of a model encode spans.
///
/// As in conlleval, any label except an outside one starts a span unless it continues one, so an
/// `I-X` without a `B-X` also starts one. If the labels have no prefixes, a span is a maximal run
/// of one label, and `O` and `OTHER` are outside.
#[derive(Debug, Clone)]
pub struct SpanEncoding {
    notation: Notation,
    /// Indexed by label id: the prefix and the entity type id.
    tags: Vec<(Prefix, u32)>,
    type_names: Vec<Box<[u8]>>,
    type_ids: HashMap<Box<[u8]>, u32>,
}

impl SpanEncoding {
    /// Detects the encoding of `label_names`, which are indexed by label id: `B-PER`, `B_PER`,
    /// `PER-B`, GROBID's labels, or labels without prefixes. `scheme` overrides the detection.
    pub fn new<'a>(
        label_names: impl IntoIterator<Item = &'a [u8]>,
        scheme: Option<Scheme>,
    ) -> Self {
        let label_names = Vec::from_iter(label_names);
        let mut encoding = Self::from_notation(Notation::detect(&label_names, scheme));
        label_names.into_iter().for_each(|name| encoding.push_label(name));
        encoding
    }

    /// Creates an encoding without labels.
    pub(crate) fn from_notation(notation: Notation) -> Self {
        Self { notation, tags: Vec::new(), type_names: Vec::new(), type_ids: HashMap::new() }
    }

    /// Adds the label with the next id. A label that is not a span label is outside every span.
    pub(crate) fn push_label(&mut self, name: &[u8]) {
        let label = self.notation.parse_label(name).unwrap_or(SpanLabel::OUTSIDE);
        let type_id = self.intern_type(label.entity_type);
        self.tags.push((label.prefix, type_id));
    }

    /// Returns the id of the entity type `name`. A new type is assigned the next id.
    pub(crate) fn intern_type(&mut self, name: &[u8]) -> u32 {
        *self.type_ids.entry(name.into()).or_insert_with(|| {
            self.type_names.push(name.into());
            self.type_names.len() as u32 - 1
        })
    }

    /// Iterates over the entity types in the order of their ids.
    pub(crate) fn iter_type_names(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.type_names.iter().map(|name| &**name)
    }

    /// Returns whether the labels mark the boundaries of spans, as labels without prefixes do not.
    pub fn has_prefixes(&self) -> bool {
        self.notation != Notation::Runs
    }

    pub(crate) fn get_notation(&self) -> Notation {
        self.notation
    }

    /// Returns whether any label marks the last token of a span.
    pub(crate) fn has_end_labels(&self) -> bool {
        self.tags.iter().any(|(prefix, _)| matches!(prefix, Prefix::End | Prefix::Single))
    }

    /// Returns whether the labels of one span have a start label and, if `requires_end_label`, an
    /// end label.
    pub(crate) fn is_well_formed(&self, span_labels: &[u32], requires_end_label: bool) -> bool {
        let get_prefix = |label: Option<&u32>| label.map(|&label| self.tags[label as usize].0);
        matches!(get_prefix(span_labels.first()), Some(Prefix::Begin | Prefix::Single))
            && (!requires_end_label
                || matches!(get_prefix(span_labels.last()), Some(Prefix::End | Prefix::Single)))
    }

    pub(crate) fn get_label_count(&self) -> usize {
        self.tags.len()
    }

    /// Returns the entity type id of `label`, or `None` if it is outside or out of range.
    pub(crate) fn get_type_id(&self, label: u32) -> Option<u32> {
        let tag = self.tags.get(label as usize);
        tag.filter(|(prefix, _)| *prefix != Prefix::Outside).map(|&(_, type_id)| type_id)
    }

    pub(crate) fn get_type_name(&self, type_id: u32) -> &[u8] {
        &self.type_names[type_id as usize]
    }

    /// Returns whether the label `next` continues the span of the label `previous`.
    pub(crate) fn is_continuation(&self, previous: u32, next: u32) -> bool {
        matches!(
            (self.tags.get(previous as usize), self.tags.get(next as usize)),
            (Some((Prefix::Begin | Prefix::Inside, a)), Some((Prefix::Inside | Prefix::End, b)))
                if a == b
        )
    }

    /// Iterates over the spans of `path` as `(token range, entity type id)`.
    pub(crate) fn iter_spans(&self, path: &[u32]) -> impl Iterator<Item = (Range<usize>, u32)> {
        let mut end = 0;
        path.chunk_by(|&a, &b| self.is_continuation(a, b)).filter_map(move |chunk| {
            end += chunk.len();
            Some((end - chunk.len()..end, self.get_type_id(chunk[0])?))
        })
    }
}
