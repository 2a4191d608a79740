//! Warm starts: merging an existing model's labels, attributes and weights into a new corpus.

use crate::corpus::{Corpus, Dictionary};
use crate::model::{Layout, Model, Table, TableCells};
use crate::optimiser::core::options::Algorithm;
use crate::support::limits::MAX_LABELS;
use crate::{Error, Parameter, Result};

/// The role of the initial weights of a warm start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum InitAs {
    /// The penalties apply to the difference from the initial weights, so that a weight about which
    /// the new data says nothing keeps its value.
    #[default]
    Prior,
    /// They are only the starting point. The optimum is that of the new data alone.
    Start,
}

impl std::str::FromStr for InitAs {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "prior" => Ok(Self::Prior),
            "start" => Ok(Self::Start),
            _ => Err(Error::setting(
                Parameter::InitAs,
                format!("{name:?} is not one of prior, start"),
            )),
        }
    }
}

/// A model's weights, indexed by the label and attribute ids of a corpus.
#[derive(Debug, Clone, Default)]
pub struct WarmStart {
    /// The role of the weights.
    pub init_as: InitAs,
    /// For each table, the row and cell of every nonzero weight.
    pub(super) cells: TableCells,
    weights: [Vec<f32>; 4],
    /// The initial model in the native format, if checkpoints store it.
    pub(super) model_bytes: Option<Vec<u8>>,
}

/// Appends the strings of `source` that `target` lacks. Returns the id in `target` of each string
/// of `source`.
fn merge_dictionary(target: &mut Dictionary, source: &Dictionary) -> Vec<u32> {
    let mut missing = Vec::new();
    let mut append = |name| {
        missing.push(name);
        (target.len() + missing.len() - 1) as u32
    };
    let ids = source.iter().map(|name| target.find(name).unwrap_or_else(|| append(name))).collect();
    *target = target.iter().chain(missing).collect();
    ids
}

impl WarmStart {
    /// Adds the labels and attributes of `model` to the vocabulary of `corpus`. Existing ids are
    /// unchanged. Read development data after this call.
    pub fn new(model: &Model, corpus: &mut Corpus) -> Result<Self> {
        let (model_vocabulary, vocabulary) = (model.get_vocabulary(), &mut corpus.vocabulary);
        let label_ids = merge_dictionary(&mut vocabulary.labels, &model_vocabulary.labels);
        if vocabulary.labels.len() > MAX_LABELS {
            return Err(Error::data(format!(
                "the model and the data have {} labels together; the limit is {MAX_LABELS}",
                vocabulary.labels.len()
            )));
        }
        let row_ids = [
            vec![0],
            vec![0, 1],
            merge_dictionary(&mut vocabulary.edges, &model_vocabulary.edges),
            merge_dictionary(&mut vocabulary.nodes, &model_vocabulary.nodes),
        ];
        let mut warm_start = Self::default();
        for (table_index, (table, row_ids)) in
            model.get_layout().get_tables().into_iter().zip(row_ids).enumerate()
        {
            let has_label_pairs = table_index % 2 == 0;
            for (row, &new_row) in row_ids.iter().enumerate() {
                for (cell, index) in table
                    .get_row(row)
                    .iter_entries()
                    .filter(|&(_, index)| model.get_weights()[index] != 0.0)
                {
                    let previous_label_offset = if has_label_pairs {
                        label_ids[cell / label_ids.len()] * vocabulary.labels.len() as u32
                    } else {
                        0
                    };
                    warm_start.cells[table_index]
                        .push((new_row, previous_label_offset + label_ids[cell % label_ids.len()]));
                    warm_start.weights[table_index].push(model.get_weights()[index]);
                }
            }
        }
        Ok(warm_start)
    }

    /// Makes checkpoints store `model`, the initial model. A run that replaces the file of its
    /// initial model can then resume with
    /// [`CheckpointConfig::read_initial_model`](super::CheckpointConfig::read_initial_model).
    pub fn store_in_checkpoints(&mut self, model: &Model) {
        self.model_bytes = Some(model.to_bytes());
    }

    /// Returns whether `algorithm` centres its penalties on the initial weights. The others access
    /// the weights directly, rather than through a backend, or have no penalty.
    pub(super) fn is_prior_for(&self, algorithm: Algorithm) -> bool {
        self.init_as == InitAs::Prior
            && (algorithm.supports_all_backends() || algorithm == Algorithm::Rprop)
    }

    /// Builds the weight vector for `layout`. Weights that have no cell in `layout` are dropped.
    pub(super) fn build_weights(&self, layout: &Layout) -> Vec<f32> {
        let mut weights = vec![0.0; layout.get_weight_count()];
        let mut fill = |table: &Table, cells: &[(u32, u32)], values: &[f32]| {
            for (&(row, cell), &value) in cells.iter().zip(values) {
                if let Some(index) = table.get_row(row as usize).find_weight_index(cell as usize) {
                    weights[index] = value;
                }
            }
        };
        layout
            .get_tables()
            .into_iter()
            .zip(&self.cells)
            .zip(&self.weights)
            .for_each(|((table, cells), values)| fill(table, cells, values));
        weights
    }
}
