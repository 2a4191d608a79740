//! The trained model and its native file format.

use std::io::{self, Write};
use std::path::Path;

use memmap2::Mmap;
use serde::{Deserialize, Serialize};

use super::pack::pack_model;
use super::{Layout, ModelKind, Space, Table};
use crate::corpus::{Vocabulary, VocabularyHeader};
use crate::labels::Scheme;
use crate::support::container::{Container, Signature, Writer};
use crate::support::limits::{MAX_ATTRIBUTES, MAX_LABELS, MAX_WEIGHTS};
use crate::{Array, Error, FileKind, OutputFile, Result};

const SIGNATURE: Signature = Signature { kind: "model", version: 2 };

const TABLE_NAMES: [&str; 4] = ["transitions", "boundaries", "edges", "nodes"];

/// The settings that a model was trained with. They are stored in the model file, which must be
/// reproducible, so they contain no path, thread count or time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Which weights were trained.
    pub space: Space,
    /// The labelling scheme that decoding enforces.
    pub scheme: Option<Scheme>,
    /// Training metadata, such as the algorithm and its penalties.
    pub training: serde_json::Value,
}

/// A trained model: a vocabulary, a matching layout, and finite weights.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    vocabulary: Vocabulary,
    layout: Layout,
    weights: Array<f32>,
    settings: Settings,
}

#[derive(Serialize, Deserialize)]
struct Header {
    vocabulary: VocabularyHeader,
    kind: ModelKind,
    /// The number of dense rows of each table in [`TABLE_NAMES`].
    #[serde(rename = "dense_rows")]
    dense_row_counts: [u32; 4],
    settings: Settings,
}

impl Model {
    /// Packs trained weights for tagging. Scores are unchanged, but attributes with only zero
    /// weights are removed and the rest are renumbered, so input must be encoded with
    /// [`Self::get_vocabulary`], not with `vocabulary`.
    pub fn new(
        vocabulary: &Vocabulary,
        layout: &Layout,
        weights: &[f32],
        settings: Settings,
    ) -> Result<Self> {
        validate_model(vocabulary, layout, weights)?;
        let (vocabulary, layout, weights) = pack_model(vocabulary, layout, weights)?;
        check_size_limits(&layout)?;
        Ok(Self { vocabulary, layout, weights: weights.into(), settings })
    }

    /// Returns the labels, the attributes and the template that generates the attributes.
    pub fn get_vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Returns the layout of [`Self::get_weights`].
    pub fn get_layout(&self) -> &Layout {
        &self.layout
    }

    /// Returns the weight vector.
    pub fn get_weights(&self) -> &[f32] {
        &self.weights
    }

    /// Returns the settings that the model was trained with.
    pub fn get_settings(&self) -> &Settings {
        &self.settings
    }

    /// Sets the labelling scheme that decoding enforces.
    pub fn set_scheme(&mut self, scheme: Option<Scheme>) {
        self.settings.scheme = scheme;
    }

    /// Sets `key` to `value` in [`Settings::training`].
    pub fn set_training_metadata(&mut self, key: &str, value: impl Into<serde_json::Value>) {
        let mut metadata = self.settings.training.as_object().cloned().unwrap_or_default();
        metadata.insert(key.into(), value.into());
        self.settings.training = metadata.into();
    }

    /// Writes the model to `path`, which must be absent, empty or a model. To detect an unusable
    /// path before training, create an [`OutputFile`] first and call [`Self::save_to`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_to(&OutputFile::new(path, FileKind::Model, None::<&Path>)?)
    }

    /// Writes the model to `output`.
    pub fn save_to(&self, output: &OutputFile) -> Result<()> {
        output.write(|out| self.write(out))
    }

    /// Serialises the model in the native format. Equal models give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).expect("writing to memory cannot fail");
        bytes
    }

    /// Writes the model in the native format.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (layout, mut writer) = (&self.layout, Writer::new(out, SIGNATURE)?);
        let vocabulary = self.vocabulary.write(&mut writer)?;
        let tables = [
            layout.get_transition_table(),
            layout.get_boundary_table(),
            layout.get_edge_table(),
            layout.get_node_table(),
        ];
        for (name, table) in TABLE_NAMES.iter().zip(tables) {
            writer.write_array(&format!("{name}.rows"), table.get_row_starts())?;
            writer.write_array(&format!("{name}.cells"), table.get_cells())?;
        }
        writer.write_array("weights", &self.weights)?;
        let dense_row_counts = tables.map(|table| table.get_dense_row_count() as u32);
        let settings = self.settings.clone();
        writer.finish(&Header { vocabulary, kind: layout.get_kind(), dense_row_counts, settings })
    }

    /// Returns whether `bytes` start with the signature of the native format.
    pub(crate) fn has_native_signature(bytes: &[u8]) -> bool {
        SIGNATURE.matches_kind(bytes)
    }

    /// Reads and validates a native model file. `path` is used only in error messages.
    pub(crate) fn read_native(path: &Path, map: Mmap) -> Result<Self> {
        let (file, header) = Container::open::<Header>(path, map, SIGNATURE)?;
        let vocabulary = Vocabulary::read(&file, header.vocabulary)?;
        let label_count = vocabulary.labels.len();
        let read_table = |index: usize, width: usize| {
            let row_starts = file.get_array(&format!("{}.rows", TABLE_NAMES[index]))?;
            let cells = file.get_array(&format!("{}.cells", TABLE_NAMES[index]))?;
            Table::new(width, header.dense_row_counts[index] as usize, row_starts, cells)
                .map_err(|error| file.make_corruption_error(error))
        };
        let pair_count = label_count.saturating_mul(label_count);
        let layout = Layout::new(
            header.kind,
            read_table(0, pair_count)?,
            read_table(1, label_count)?,
            read_table(2, pair_count)?,
            read_table(3, label_count)?,
        );
        let layout = layout.map_err(|error| file.make_corruption_error(error))?;
        let weights = file.get_array("weights")?;
        validate_model(&vocabulary, &layout, &weights)
            .map_err(|error| file.make_corruption_error(error))?;
        Ok(Self { vocabulary, layout, weights, settings: header.settings })
    }
}

fn validate_model(vocabulary: &Vocabulary, layout: &Layout, weights: &[f32]) -> Result<()> {
    check_size_limits(layout)?;
    let Vocabulary { labels, nodes, edges, .. } = vocabulary;
    let actual_counts = [labels.len(), nodes.len(), edges.len(), weights.len()];
    let expected_counts = [
        layout.get_label_count(),
        layout.get_node_table().get_row_count(),
        layout.get_edge_table().get_row_count(),
        layout.get_weight_count(),
    ];
    if actual_counts != expected_counts {
        return Err(Error::data(format!(
            "the vocabulary and weights do not match the layout: the counts of labels, node \
             attributes, edge attributes and weights are {actual_counts:?}, expected \
             {expected_counts:?}"
        )));
    }
    // Without an early exit, the loop is vectorised.
    if !weights.iter().fold(true, |finite, weight| finite & weight.is_finite()) {
        return Err(Error::data("a weight is not finite"));
    }
    Ok(())
}

fn check_size_limits(layout: &Layout) -> Result<()> {
    let sizes = [
        (layout.get_label_count(), MAX_LABELS, "labels"),
        (
            layout.get_node_table().get_row_count().max(layout.get_edge_table().get_row_count()),
            MAX_ATTRIBUTES,
            "attributes",
        ),
        (layout.get_weight_count(), MAX_WEIGHTS, "weights"),
    ];
    match sizes.into_iter().find(|(size, limit, _)| size > limit) {
        Some((size, limit, item_name)) => Err(Error::data(format!(
            "the model has {size} {item_name}, which exceeds the limit of {limit}"
        ))),
        None => Ok(()),
    }
}
