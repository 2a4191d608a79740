//! CRF++'s model files, binary and text.
//!
//! Both contain labels, template lines, a map from each attribute to a weight offset, and the
//! weights. An attribute that starts with `U` has Y weights at its offset; any other has Y × Y.

mod binary;
mod darts;
mod text;

use std::borrow::Cow;

use super::exported_model::ExportedModel;
use super::imported_model::ImportedModel;
use super::{ModelFormat, make_format_error};
use crate::corpus::{Dialect, Schema, Template};
use crate::model::Model;
use crate::support::memory::prefetch;
use crate::support::message::message;
use crate::{Parameter, Result};

const VERSIONS: std::ops::Range<usize> = 100..200;

/// Names are not stored in weight order, so each is prefetched this many attributes ahead.
const PREFETCH_DISTANCE: usize = 16;

/// The contents of a CRF++ model file.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelFile<'a> {
    /// The number of columns that an input row must have.
    column_count: usize,
    labels: Vec<&'a [u8]>,
    lines: Vec<Cow<'a, [u8]>>,
    /// Each attribute and its weight offset. Must be sorted by name before writing.
    attributes: Vec<(Cow<'a, [u8]>, usize)>,
    weights: Cow<'a, [f32]>,
}

pub(super) fn has_signature(bytes: &[u8]) -> bool {
    text::has_signature(bytes) || binary::has_signature(bytes)
}

pub(super) fn import_model(file: &[u8]) -> Result<Model> {
    let name_buffer = &mut Vec::new();
    let mut contents = if text::has_signature(file) {
        text::parse_model(file)
    } else {
        binary::parse_model(file, name_buffer)
    }?;
    // Offsets are in order of first occurrence, so frequent attributes sort early.
    contents.attributes.sort_unstable_by_key(|&(_, offset)| offset);
    let (mut imported, mut previous_end) = (ImportedModel::new(&contents.labels)?, 0);
    let label_count = contents.labels.len();
    imported.nodes.reserve(contents.weights.len());
    let mut lookahead = contents.attributes.iter().skip(PREFETCH_DISTANCE);
    for (name, offset) in &contents.attributes {
        lookahead.next().into_iter().for_each(|(name, _)| prefetch(name, 0));
        let is_node = name.starts_with(b"U");
        let width = if is_node { label_count } else { label_count * label_count };
        let weights = contents
            .weights
            .get(*offset..offset.saturating_add(width))
            .filter(|_| *offset >= previous_end);
        let weights = weights.ok_or_else(|| {
            make_format_error(format!(
                "the weights at offset {offset} are out of range or overlap another attribute's"
            ))
        })?;
        if is_node {
            imported.nodes.push_dense_row(name, weights);
        } else {
            weights
                .iter()
                .enumerate()
                .for_each(|(cell, &weight)| imported.edges.push(cell, weight));
            imported.edges.end_row(name);
        }
        previous_end = offset + width;
    }
    let template = Template::from_lines(&contents.lines, Dialect::Crfpp)?;
    let schema = Schema { column_count: template.get_column_count().max(1), ..Schema::default() };
    imported.into_model(ModelFormat::Crfpp, Some(template), schema)
}

impl<'a> ModelFile<'a> {
    /// Converts `model`. Fails in the same cases as [`export_model`](super::export_model).
    pub fn from_model(model: &'a Model) -> Result<Self> {
        let (exported, label_count) =
            (ExportedModel::new(model, ModelFormat::Crfpp)?, model.get_layout().get_label_count());
        let get_width =
            |is_edge: bool| if is_edge { label_count * label_count } else { label_count };
        let weight_count: usize =
            exported.entries.iter().map(|entry| get_width(entry.is_edge)).sum();
        if i32::try_from(weight_count).is_err() {
            let cause = format!(
                "{weight_count} weights, including zeros, exceed CRF++'s limit of 2^31 - 1"
            );
            return Err(make_format_error(message![
                format!("{cause}; train with "),
                Parameter::L1,
                " or ",
                Parameter::MinCount
            ]));
        }
        let (mut weights, mut attributes, mut offset) = (vec![0.0; weight_count], Vec::new(), 0);
        for entry in &exported.entries {
            exported.visit_weights(entry, |cell, weight| weights[offset + cell] = weight as f32);
            attributes.push((entry.name.clone(), offset));
            offset += get_width(entry.is_edge);
        }
        attributes.sort_unstable();
        let column_count = exported.get_column_count().max(1);
        let mut lines = Vec::from_iter(exported.lines.into_iter().map(Cow::<[u8]>::Owned));
        lines.sort_by_key(|line| !line.starts_with(b"U"));
        Ok(Self {
            column_count,
            labels: model.get_vocabulary().labels.iter().collect(),
            lines,
            attributes,
            weights: weights.into(),
        })
    }
}
