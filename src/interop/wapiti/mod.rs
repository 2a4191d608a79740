//! Wapiti's model file, which is text:
//!
//! ```text
//! #mdl#TYPE#WEIGHTS
//! #rdr#PATTERNS/HIGHEST COLUMN/ME     then the patterns, each as LENGTH:BYTES,
//! #qrk#LABELS                         then the labels
//! #qrk#ATTRIBUTES                     then the attributes
//! INDEX=WEIGHT                        for each weight that is not zero
//! ```
//!
//! Weight indices are assigned to the attributes consecutively: Y to an attribute that starts with
//! `u`, Y × Y for `b`, and Y followed by Y × Y for `*`.

mod convert;
mod edit;
mod text;

use std::borrow::Cow;
use std::ops::Range;

use crate::model::ModelKind;

pub(super) use convert::import_model;
pub(super) use text::has_signature;

/// The contents of a Wapiti model file, in the file's order and at its precision. Unlike a
/// [`Model`](crate::model::Model), it keeps attributes whose weights are all zero.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelFile<'a> {
    kind: ModelKind,
    patterns: Vec<Cow<'a, [u8]>>,
    highest_column: usize,
    /// `--me`: each line is a sequence, and each attribute has an extra `u` prefix.
    isolated: bool,
    labels: Vec<&'a [u8]>,
    attributes: Vec<Cow<'a, [u8]>>,
    /// The nonzero weights as `(index, weight)`. Indices are strictly ascending, and below the
    /// total weight count of the attributes.
    weights: Vec<(u64, f64)>,
}

/// The model kinds, indexed by the TYPE field of the header.
const MODEL_KINDS: [ModelKind; 3] = [ModelKind::Maxent, ModelKind::Memm, ModelKind::Crf];

/// One attribute with its weight index ranges and its nonzero weights.
struct AttributeBlock<'a> {
    name: &'a [u8],
    /// The index ranges of the weights for labels, and for pairs of labels.
    nodes: Range<u64>,
    edges: Range<u64>,
    weights: &'a [(u64, f64)],
}

/// Computes the node and edge index ranges of attribute `name`, whose weights begin at `start`.
fn compute_index_ranges(name: &[u8], start: u64, label_count: usize) -> (Range<u64>, Range<u64>) {
    let get_length = |prefix: u8, size: usize| match name.first() {
        Some(&first) if first == prefix || first == b'*' => size as u64,
        _ => 0,
    };
    let nodes_end = start + get_length(b'u', label_count);
    (start..nodes_end, nodes_end..nodes_end + get_length(b'b', label_count * label_count))
}

impl ModelFile<'_> {
    fn iter_blocks(&self) -> impl Iterator<Item = AttributeBlock<'_>> {
        let (mut start, mut rest) = (0, &self.weights[..]);
        self.attributes.iter().map(move |name| {
            let (nodes, edges) = compute_index_ranges(name, start, self.labels.len());
            start = edges.end;
            let weights;
            (weights, rest) =
                rest.split_at(rest.iter().take_while(|&&(index, _)| index < start).count());
            AttributeBlock { name, nodes, edges, weights }
        })
    }

    /// Returns the number of attributes and the number of their weights, including zeros.
    pub(crate) fn get_counts(&self) -> (usize, u64) {
        let advance = |start, name: &Cow<'_, [u8]>| {
            compute_index_ranges(name, start, self.labels.len()).1.end
        };
        (self.attributes.len(), self.attributes.iter().fold(0, advance))
    }

    /// Sorts the weights by index, keeps only the last weight for each index, and removes zeros.
    fn normalise_weights(&mut self) {
        if !self.weights.is_sorted_by(|a, b| a.0 < b.0) {
            self.weights.reverse();
            self.weights.sort_by_key(|&(index, _)| index);
            self.weights.dedup_by_key(|&mut (index, _)| index);
        }
        self.weights.retain(|&(_, weight)| weight != 0.0);
    }
}
