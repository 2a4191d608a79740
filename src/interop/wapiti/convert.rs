//! Conversion between the contents of a Wapiti file and a [`Model`].

use std::borrow::Cow;
use std::path::Path;

use foldhash::{HashMap, HashSet};

use super::{AttributeBlock, ModelFile, compute_index_ranges};
use crate::Result;
use crate::corpus::{
    Corpus, Dialect, Dictionary, Format, Rows, Schema, Template, UNKNOWN, Vocabulary,
};
use crate::interop::exported_model::ExportedModel;
use crate::interop::imported_model::ImportedModel;
use crate::interop::{ModelFormat, add_file_context};
use crate::model::{Model, ModelKind};

pub(in crate::interop) fn import_model(file: &[u8]) -> Result<Model> {
    ModelFile::parse_bytes(file)?.build_model(None)
}

impl<'a> ModelFile<'a> {
    /// Converts `model`. Fails in the same cases as [`export_model`](crate::interop::export_model).
    pub fn from_model(model: &'a Model) -> Result<Self> {
        let (exported, vocabulary) =
            (ExportedModel::new(model, ModelFormat::Wapiti)?, model.get_vocabulary());
        let mut contents = Self {
            kind: model.get_layout().get_kind(),
            patterns: exported.lines.iter().map(|line| line.clone().into()).collect(),
            highest_column: exported.get_column_count().saturating_sub(1),
            isolated: vocabulary.schema.isolated,
            labels: vocabulary.labels.iter().collect(),
            attributes: Vec::with_capacity(exported.entries.len()),
            weights: Vec::with_capacity(
                model.get_weights().iter().filter(|&&weight| weight != 0.0).count(),
            ),
        };
        // An attribute that starts with `*` may have two entries, and then they share a block.
        let (mut shared_ranges, mut end) = (HashMap::default(), 0);
        for entry in &exported.entries {
            let (nodes, edges) = shared_ranges.get(&entry.name).cloned().unwrap_or_else(|| {
                let name = contents.to_stored_name(entry.name.clone());
                let new_ranges = compute_index_ranges(&name, end, contents.labels.len());
                end = new_ranges.1.end;
                shared_ranges
                    .extend(name.starts_with(b"*").then(|| (&entry.name, new_ranges.clone())));
                contents.attributes.push(name);
                new_ranges
            });
            let start = if entry.is_edge { edges.start } else { nodes.start };
            exported.visit_weights(entry, |cell, weight| {
                contents.weights.push((start + cell as u64, weight))
            });
        }
        contents.normalise_weights();
        Ok(contents)
    }

    /// Converts the file to a [`Model`]. `path` is used only in error messages.
    pub fn to_model(&self, path: &Path) -> Result<Model> {
        self.build_model(None).map_err(add_file_context(path, ModelFormat::Wapiti))
    }

    /// Like [`Self::to_model`], but `template` replaces the file's patterns.
    pub fn to_model_with_template(&self, path: &Path, template: &Template) -> Result<Model> {
        self.build_model(Some(template)).map_err(add_file_context(path, ModelFormat::Wapiti))
    }

    /// Treats each input line as a sequence. This implements `--me` for an old file whose header
    /// has no ME field.
    pub fn set_isolated(&mut self) {
        self.isolated = true;
    }

    /// Returns whether the file adds a `u` prefix to the model's attribute names. In raw mode the
    /// reader adds the prefix, so the model's names already have it.
    fn is_prefixed(&self) -> bool {
        self.isolated && !self.patterns.is_empty()
    }

    fn to_stored_name(&self, name: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        if self.is_prefixed() { [b"u", &*name].concat().into() } else { name }
    }

    fn build_model(&self, template: Option<&Template>) -> Result<Model> {
        let (mut imported, mut has_transitions) = (ImportedModel::new(&self.labels)?, false);
        imported.nodes.reserve(self.weights.len());
        // Without an L1 penalty few weights are zero, and dense rows are faster to build.
        let is_dense = 2 * self.weights.len() >= self.attributes.len() * self.labels.len();
        let mut row = vec![0.0; self.labels.len()];
        for AttributeBlock { name, nodes, edges, weights } in
            self.iter_blocks().filter(|block| !block.weights.is_empty())
        {
            let name = &name[usize::from(self.is_prefixed())..];
            let (node_weights, edge_weights) =
                weights.split_at(weights.partition_point(|&(index, _)| index < edges.start));
            let cells = node_weights
                .iter()
                .map(|&(index, weight)| ((index - nodes.start) as usize, weight as f32));
            if is_dense {
                row.fill(0.0);
                cells.for_each(|(cell, weight)| row[cell] = weight);
                imported.nodes.push_dense_row(name, &row);
            } else {
                cells.for_each(|(cell, weight)| imported.nodes.push(cell, weight));
                imported.nodes.end_row(name);
            }
            for &(index, weight) in edge_weights {
                imported.edges.push((index - edges.start) as usize, weight as f32);
            }
            imported.edges.end_row(name);
            has_transitions |= !edge_weights.is_empty();
        }
        // A header without a TYPE field is parsed as maxent, even if the model is a CRF.
        imported.kind = if self.kind == ModelKind::Maxent && has_transitions {
            ModelKind::Crf
        } else {
            self.kind
        };
        let template = match template {
            None if !self.patterns.is_empty() => {
                Some(Template::from_lines(&self.patterns, Dialect::Wapiti)?)
            }
            template => template.cloned(),
        };
        let schema = Schema {
            format: if template.is_some() { Format::Columns } else { Format::Raw },
            column_count: template
                .as_ref()
                .map_or(0, |template| template.get_column_count().max(1)),
            isolated: self.isolated,
            ..Schema::default()
        };
        imported.into_model(ModelFormat::Wapiti, template, schema)
    }

    fn add_missing_attributes(&mut self, names: impl Iterator<Item = Cow<'a, [u8]>>) {
        let existing = HashSet::from_iter(self.attributes.iter().map(|name| &**name));
        let missing = Vec::from_iter(names.filter(|name| !existing.contains(&**name)));
        self.attributes.extend(missing);
    }

    /// Adds, with zero weights, the attributes of the training `vocabulary` that the model lacks.
    pub fn add_training_attributes(&mut self, vocabulary: &'a Vocabulary) {
        let is_edge_only = |name: &&[u8]| vocabulary.nodes.find(name).is_none();
        let names = vocabulary.nodes.iter().chain(vocabulary.edges.iter().filter(is_edge_only));
        let names = Vec::from_iter(names.map(|name| self.to_stored_name(name.into())));
        self.add_missing_attributes(names.into_iter());
    }

    /// Adds, with zero weights, the attributes that only `other` has.
    pub fn add_attributes_from(&mut self, other: &'a ModelFile<'_>) {
        self.add_missing_attributes(other.attributes.iter().map(|name| Cow::Borrowed(&**name)));
    }

    /// Removes from the sequences of `corpus` every attribute that is not in this model.
    pub fn filter_corpus(&self, corpus: &mut Corpus) {
        let model_attributes = HashSet::from_iter(self.attributes.iter().map(|name| &**name));
        let filter_rows = |rows: &mut Rows, names: &Dictionary| {
            let keep_flags = Vec::from_iter(names.iter().map(|name| {
                model_attributes.contains(&*self.to_stored_name(name.to_vec().into()))
            }));
            let ids = rows.ids.to_mut().iter_mut();
            ids.filter(|id| keep_flags.get(**id as usize) != Some(&true))
                .for_each(|id| *id = UNKNOWN);
            rows.drop_unknown();
        };
        let Corpus { sequences, vocabulary } = corpus;
        filter_rows(&mut sequences.nodes, &vocabulary.nodes);
        sequences.edges.iter_mut().for_each(|edges| filter_rows(edges, &vocabulary.edges));
    }
}
