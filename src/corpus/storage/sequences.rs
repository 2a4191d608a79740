//! Sequences as flat arrays of ids: the corpus representation that the backends use.

use std::ops::Range;

use crate::support::limits::MAX_VALUE;
use crate::support::memory;
use crate::{Array, Error, Result};

/// The label id of a token that is unlabelled or has only a set of allowed labels.
pub const UNKNOWN: u32 = u32::MAX;

/// Indices of the two attribute kinds, in arrays that have one element per kind.
pub(crate) const NODES: usize = 0;
pub(crate) const EDGES: usize = 1;

/// One list of ids per token, with optional real values, in compressed sparse row form. The values
/// of repeated ids are summed.
#[derive(Debug, Clone, PartialEq)]
pub struct Rows {
    /// `[token_count + 1]`: the ids of token `t` are `ids[starts[t]..starts[t + 1]]`.
    pub starts: Array<u64>,
    /// The ids of all tokens, concatenated.
    pub ids: Array<u32>,
    /// One value for each id; `None` when all are 1.
    pub values: Option<Array<f32>>,
}

impl Default for Rows {
    fn default() -> Self {
        Self { starts: vec![0].into(), ids: Array::default(), values: None }
    }
}

impl Rows {
    /// Returns the range of [`Self::ids`] that belongs to `token`.
    #[inline]
    pub(crate) fn get_id_range(&self, token: usize) -> Range<usize> {
        get_range(&self.starts, token)
    }

    /// Iterates over the ids and values of `token`.
    #[inline]
    pub fn iter_row(&self, token: usize) -> impl Iterator<Item = (usize, f32)> + '_ {
        let range = self.get_id_range(token);
        let values = self.values.as_deref().map(|values| &values[range.clone()]);
        let ids = self.ids[range].iter().enumerate();
        ids.map(move |(offset, &id)| (id as usize, values.map_or(1.0, |values| values[offset])))
    }

    /// Removes all rows, keeping the capacity of `starts` and `ids`.
    pub(crate) fn clear(&mut self) {
        self.starts.to_mut().truncate(1);
        self.ids.to_mut().clear();
        self.values = None;
    }

    /// Appends the rows of `other`.
    pub(crate) fn append(&mut self, other: &Self) {
        let existing_count = self.ids.len();
        append_multipliers(
            &mut self.values,
            existing_count,
            other.values.as_deref(),
            other.ids.len(),
        );
        append_starts(&mut self.starts, &other.starts);
        memory::reserve(self.ids.to_mut(), other.ids.len());
        self.ids.to_mut().extend_from_slice(&other.ids);
    }

    /// Appends empty rows until there are `token_count` rows.
    pub(crate) fn pad_rows(&mut self, token_count: usize) {
        self.starts.to_mut().resize(token_count + 1, self.ids.len() as u64);
    }

    /// Removes every id that is [`UNKNOWN`], with its value.
    pub(crate) fn drop_unknown(&mut self) {
        let ids = self.ids.make_mut_slice();
        if let Some(values) = &mut self.values {
            let (value_slice, mut write_index) = (values.make_mut_slice(), 0);
            for (read_index, &id) in ids.iter().enumerate() {
                value_slice[write_index] = value_slice[read_index];
                write_index += usize::from(id != UNKNOWN);
            }
            values.truncate(write_index);
        }
        let (mut read_index, mut write_index) = (0, 0);
        for end in &mut self.starts.make_mut_slice()[1..] {
            // Branchless, because whether an id is `UNKNOWN` is unpredictable.
            while read_index < *end as usize {
                let id = ids[read_index];
                ids[write_index] = id;
                write_index += usize::from(id != UNKNOWN);
                read_index += 1;
            }
            *end = write_index as u64;
        }
        self.ids.truncate(write_index);
    }

    fn get_resident_bytes(&self) -> usize {
        self.starts.get_resident_bytes()
            + self.ids.get_resident_bytes()
            + self.values.as_ref().map_or(0, Array::get_resident_bytes)
    }

    fn validate(&self, array_name: &str, token_count: usize, id_limit: usize) -> Result<()> {
        let values = self.values.as_ref();
        let is_valid = self.starts.len() == token_count + 1
            && self.starts.is_partition_of(self.ids.len())
            && self.ids.are_all_below(id_limit)
            && values
                .is_none_or(|values| values.len() == self.ids.len() && values.has_valid_values());
        check_array(is_valid, array_name)
    }
}

/// Sequences of tokens, labelled or not. A sequence may be empty.
///
/// Any assignment of attribute ids gives the same result, but the backends are fastest when the
/// most frequent attributes have the lowest ids.
#[derive(Debug, Clone, PartialEq)]
pub struct Sequences {
    /// `[sequence_count + 1]`: the tokens of sequence `n` are `starts[n]..starts[n + 1]`.
    pub starts: Array<u64>,
    /// The attributes that score each token's label.
    pub nodes: Rows,
    /// The attributes that score the transition into each token. Those of a sequence's first
    /// token are ignored.
    pub edges: Option<Rows>,
    /// Each token's label or [`UNKNOWN`]; empty when no token has one.
    pub labels: Array<u32>,
    /// The allowed labels of each [`UNKNOWN`] token. An empty row allows every label.
    pub allowed: Option<Rows>,
    /// The loss multiplier of each sequence; `None` when all are 1.
    pub weights: Option<Array<f32>>,
}

impl Default for Sequences {
    fn default() -> Self {
        Self {
            starts: vec![0].into(),
            nodes: Rows::default(),
            edges: None,
            labels: Array::default(),
            allowed: None,
            weights: None,
        }
    }
}

impl Sequences {
    /// Returns the number of sequences.
    pub fn len(&self) -> usize {
        self.starts.len().saturating_sub(1)
    }

    /// Returns whether there are no sequences.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the total number of tokens.
    pub fn get_token_count(&self) -> usize {
        self.starts.last().map_or(0, |&end| end as usize)
    }

    /// Returns the range of token indices of `sequence`.
    #[inline]
    pub fn get_token_range(&self, sequence: usize) -> Range<usize> {
        get_range(&self.starts, sequence)
    }

    /// Returns the loss multiplier of `sequence`.
    #[inline]
    pub fn get_weight(&self, sequence: usize) -> f32 {
        self.weights.as_ref().map_or(1.0, |weights| weights[sequence])
    }

    /// Returns the gold labels of `sequence`, or `None` unless every token has one.
    pub(crate) fn get_gold_labels(&self, sequence: usize) -> Option<&[u32]> {
        self.labels.get(self.get_token_range(sequence)).filter(|labels| !labels.contains(&UNKNOWN))
    }

    /// Returns the allowed labels of `token`; empty if every label is allowed.
    pub fn get_candidate_labels(&self, token: usize) -> &[u32] {
        match (self.labels.get(token), &self.allowed) {
            (Some(label), _) if *label != UNKNOWN => std::slice::from_ref(label),
            (_, Some(allowed)) => &allowed.ids[allowed.get_id_range(token)],
            _ => &[],
        }
    }

    /// Returns `nodes`, `edges` and `allowed`, in that order.
    pub(crate) fn get_all_rows(&self) -> [Option<&Rows>; 3] {
        [Some(&self.nodes), self.edges.as_ref(), self.allowed.as_ref()]
    }

    /// Returns the size of the heap-allocated arrays in bytes.
    pub(crate) fn get_resident_bytes(&self) -> usize {
        let row_bytes: usize =
            self.get_all_rows().into_iter().flatten().map(Rows::get_resident_bytes).sum();
        let weight_bytes = self.weights.as_ref().map_or(0, Array::get_resident_bytes);
        self.starts.get_resident_bytes()
            + self.labels.get_resident_bytes()
            + row_bytes
            + weight_bytes
    }

    /// Appends the sequences of `other`.
    pub fn append(&mut self, other: &Self) {
        let (existing_count, old_token_count, new_token_count) =
            (self.len(), self.get_token_count(), self.get_token_count() + other.get_token_count());
        append_multipliers(
            &mut self.weights,
            existing_count,
            other.weights.as_deref(),
            other.len(),
        );
        append_starts(&mut self.starts, &other.starts);
        self.nodes.append(&other.nodes);
        for (target, source) in
            [(&mut self.edges, &other.edges), (&mut self.allowed, &other.allowed)]
        {
            if let Some(source) = source {
                let target = target.get_or_insert_default();
                target.pad_rows(old_token_count);
                target.append(source);
            } else if let Some(target) = target {
                target.pad_rows(new_token_count);
            }
        }
        if !self.labels.is_empty() || !other.labels.is_empty() {
            let labels = self.labels.to_mut();
            labels.resize(old_token_count, UNKNOWN);
            labels.extend_from_slice(&other.labels);
            labels.resize(new_token_count, UNKNOWN);
        }
    }

    /// Validates every offset, id and value against `label_count`, `node_count` and `edge_count`.
    /// Kernels may assume that validated sequences are in bounds.
    pub fn validate(&self, label_count: usize, node_count: usize, edge_count: usize) -> Result<()> {
        let token_count = self.get_token_count();
        check_array(self.starts.is_partition_of(token_count), "sequence boundaries")?;
        self.nodes.validate("node attributes", token_count, node_count)?;
        if let Some(rows) = &self.edges {
            rows.validate("edge attributes", token_count, edge_count)?;
        }
        if let Some(rows) = &self.allowed {
            rows.validate("allowed labels", token_count, label_count)?;
        }
        let are_labels_in_range = self.labels.are_all_below(label_count)
            || self.labels.iter().all(|&label| label == UNKNOWN || (label as usize) < label_count);
        check_array(
            are_labels_in_range && [0, token_count].contains(&self.labels.len()),
            "labels",
        )?;
        let are_weights_valid = |weights: &[f32]| {
            weights.len() == self.len()
                && weights.iter().all(|weight| (0.0..=MAX_VALUE).contains(weight))
        };
        check_array(self.weights.as_deref().is_none_or(are_weights_valid), "sequence weights")
    }
}

#[inline]
fn get_range(starts: &[u64], index: usize) -> Range<usize> {
    starts[index] as usize..starts[index + 1] as usize
}

fn append_starts(target: &mut Array<u64>, source: &[u64]) {
    let base = target.last().copied().unwrap_or(0);
    target.to_mut().extend(source.iter().skip(1).map(|start| base + start));
}

/// Appends `source_count` multipliers to `target_count` multipliers. `None` means that all are 1.
fn append_multipliers(
    target: &mut Option<Array<f32>>,
    target_count: usize,
    source: Option<&[f32]>,
    source_count: usize,
) {
    if target.is_some() || source.is_some() {
        let target = target.get_or_insert_with(|| vec![1.0; target_count].into()).to_mut();
        target.extend_from_slice(source.unwrap_or_default());
        target.resize(target_count + source_count, 1.0);
    }
}

pub(crate) fn check_array(is_valid: bool, array_name: &str) -> Result<()> {
    is_valid
        .then_some(())
        .ok_or_else(|| Error::data(format!("invalid corpus: the {array_name} are out of range")))
}
