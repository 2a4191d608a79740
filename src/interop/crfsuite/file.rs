//! CRFsuite's model file: a header, the features, the label and attribute names, and a list of
//! feature ids for each source label and each attribute.

use std::path::Path;

use super::cqdb;
use crate::corpus::{Format, Schema, Separator};
use crate::interop::cursor::{Cursor, append_u32s, overwrite_u32s};
use crate::interop::imported_model::{ImportedModel, has_nonzero_weights, iter_nonzero_weights};
use crate::interop::{ModelFormat, add_file_context, make_format_error};
use crate::model::{Model, ModelKind};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

const MAGIC: &[u8] = b"lCRF";
const VERSION: usize = 100;
const HEADER_BYTES: usize = 48;
const FEATURE_BYTES: usize = 20;

/// The values of a feature's type field.
const STATE_FEATURE: usize = 0;
const TRANSITION_FEATURE: usize = 1;

/// A state feature or a transition feature.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Feature {
    /// The attribute id or, for a transition, the id of the previous label.
    pub source: usize,
    /// The label id.
    pub label: usize,
    /// The weight, at the file's precision.
    pub weight: f64,
}

/// The contents of a CRFsuite model file, with the file's own ids.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelFile<'a> {
    /// The header fields, named and formatted as `crfsuite dump` prints them.
    pub header: Vec<(&'static str, String)>,
    /// The labels, by id.
    pub labels: Vec<&'a [u8]>,
    /// The attributes, by id.
    pub attributes: Vec<&'a [u8]>,
    /// The transition features, sorted by `source`.
    pub transitions: Vec<Feature>,
    /// The state (attribute) features, sorted by `source`.
    pub states: Vec<Feature>,
}

pub(in crate::interop) fn has_signature(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// Reads the chunk at `offset`, which must start with `tag`. Returns its entry count and its body.
fn read_chunk<'a>(file: &'a [u8], offset: usize, tag: &str) -> Result<(usize, Cursor<'a>)> {
    let mut cursor = Cursor::from_offset(file, offset)?;
    let (found_tag, [size, entry_count]) = (cursor.read_bytes(4)?, cursor.read_u32_array()?);
    if found_tag != tag.as_bytes() {
        return Err(make_format_error(format!("expected the {tag} chunk at offset {offset}")));
    }
    Ok((entry_count, Cursor(cursor.read_bytes(size.saturating_sub(12))?)))
}

impl<'a> ModelFile<'a> {
    /// Parses the bytes of a CRFsuite model file; `path` is used only in error messages. Convert a
    /// model of another format with [`export_model`](crate::interop::export_model) first.
    pub fn parse(path: &Path, file: &'a [u8]) -> Result<Self> {
        if !has_signature(file) {
            return Err(Error::file(path, "this is not a CRFsuite model"));
        }
        Self::parse_bytes(file).map_err(add_file_context(path, ModelFormat::Crfsuite))
    }

    fn parse_bytes(file: &'a [u8]) -> Result<Self> {
        let mut cursor = Cursor::from_offset(file, MAGIC.len())?;
        let ([size], kind) = (cursor.read_u32_array()?, cursor.read_bytes(4)?);
        let ([version, feature_count, label_count, attribute_count], offsets) =
            (cursor.read_u32_array()?, cursor.read_u32_array::<5>()?);
        if kind != b"FOMC" || version != VERSION {
            return Err(make_format_error(format!(
                "found type `{}` and version {version}, expected `FOMC` and {VERSION}",
                kind.escape_ascii()
            )));
        }
        let file = Cursor(file).read_bytes(size)?;
        let (record_count, mut body) = read_chunk(file, offsets[0], "FEAT")?;
        let records = body.read_records::<FEATURE_BYTES>(record_count)?;
        let read_feature_lists = |offset: usize, tag: &str, kind: usize, source_count: usize| {
            let (mut features, mut list_offsets) = (Vec::new(), read_chunk(file, offset, tag)?.1);
            for (source, list_offset) in list_offsets.read_u32_list(source_count)?.enumerate() {
                let (list_start, mut list) =
                    (features.len(), Cursor::from_offset(file, list_offset)?);
                let [count] = list.read_u32_array()?;
                for id in list.read_u32_list(count)? {
                    let make_error = || {
                        make_format_error(format!(
                            "feature {id} is out of range or inconsistent with its {tag} list"
                        ))
                    };
                    let mut record = Cursor(records.get(id).ok_or_else(make_error)?);
                    let ([record_kind, record_source, label], weight) =
                        (record.read_u32_array()?, record.read_f64()?);
                    if (record_kind, record_source) != (kind, source) || label >= label_count {
                        return Err(make_error());
                    }
                    features.push(Feature { source, label, weight });
                }
                features[list_start..].sort_by_key(|feature| feature.label);
            }
            Ok(features)
        };
        let counts = [
            ("version", version),
            ("num_features", feature_count),
            ("num_labels", label_count),
            ("num_attrs", attribute_count),
        ];
        let offset_names =
            ["off_features", "off_labels", "off_attrs", "off_labelrefs", "off_attrrefs"];
        let mut header =
            vec![("magic", "lCRF".into()), ("size", size.to_string()), ("type", "FOMC".into())];
        header.extend(counts.map(|(name, count)| (name, count.to_string())));
        header.extend(offset_names.into_iter().zip(offsets.map(|offset| format!("0x{offset:X}"))));
        Ok(Self {
            header,
            labels: cqdb::read_names(Cursor::from_offset(file, offsets[1])?.0, label_count)?,
            attributes: cqdb::read_names(
                Cursor::from_offset(file, offsets[2])?.0,
                attribute_count,
            )?,
            transitions: read_feature_lists(offsets[3], "LFRF", TRANSITION_FEATURE, label_count)?,
            states: read_feature_lists(offsets[4], "AFRF", STATE_FEATURE, attribute_count)?,
        })
    }
}

pub(in crate::interop) fn import_model(file: &[u8]) -> Result<Model> {
    let ModelFile { labels, attributes, transitions, states, .. } = ModelFile::parse_bytes(file)?;
    let mut imported = ImportedModel::new(&labels)?;
    for Feature { source, label, weight } in transitions {
        imported.transitions.push(source * labels.len() + label, weight as f32);
    }
    imported.transitions.end_row(b"");
    for row in states.chunk_by(|a, b| a.source == b.source) {
        row.iter().for_each(|feature| imported.nodes.push(feature.label, feature.weight as f32));
        imported.nodes.end_row(attributes[row[0].source]);
    }
    let schema = Schema { format: Format::Items, separator: Separator::Tab, ..Schema::default() };
    imported.into_model(ModelFormat::Crfsuite, None, schema)
}

fn check_exportable(model: &Model) -> Result<()> {
    let (format, layout, vocabulary) =
        (ModelFormat::Crfsuite, model.get_layout(), model.get_vocabulary());
    let has_transitions = has_nonzero_weights(model, layout.get_transition_table());
    let checks = [
        (
            layout.get_kind() == ModelKind::Memm && has_transitions,
            "does not support MEMMs",
            message!["train with ", Parameter::Kind.with_value("crf")],
        ),
        (
            has_nonzero_weights(model, layout.get_boundary_table()),
            "does not support start or end weights",
            message!["train with ", Parameter::Boundaries.with_value("off")],
        ),
        (
            has_nonzero_weights(model, layout.get_edge_table()),
            "does not support transitions that depend on the input",
            message!["train with a ", Parameter::Template, " whose only B line is a bare `B`"],
        ),
        (
            vocabulary.schema.isolated && (has_transitions || vocabulary.template.is_none()),
            "cannot treat each line as a sequence, as this Wapiti model does",
            message!["train on items with ", Parameter::Kind.with_value("maxent")],
        ),
    ];
    format.check_exportable(model, &checks)
}

/// Appends a chunk with a list of feature ids per source. Source `i` has `feature_counts[i]`
/// features, and ids are consecutive from `first_id`. The offset table ends with
/// `unused_offset_count` zero entries.
fn write_feature_lists(
    out: &mut Vec<u8>,
    tag: &str,
    mut first_id: usize,
    feature_counts: &[usize],
    unused_offset_count: usize,
) {
    let chunk_start = out.len();
    out.extend(tag.as_bytes());
    out.resize(chunk_start + 12 + 4 * (feature_counts.len() + unused_offset_count), 0);
    for (source, &count) in feature_counts.iter().enumerate() {
        let list_offset = out.len();
        overwrite_u32s(out, chunk_start + 12 + 4 * source, [list_offset]);
        append_u32s(out, [count].into_iter().chain(first_id..first_id + count));
        first_id += count;
    }
    let size = out.len() - chunk_start;
    overwrite_u32s(out, chunk_start + 4, [size, feature_counts.len() + unused_offset_count]);
}

pub(crate) fn export_model(model: &Model) -> Result<Vec<u8>> {
    check_exportable(model)?;
    let (layout, vocabulary) = (model.get_layout(), model.get_vocabulary());
    let (label_count, attribute_count) =
        (layout.get_label_count(), layout.get_node_table().get_row_count());
    let mut out = [MAGIC, &[0; 4], b"FOMC"].concat();
    out.resize(HEADER_BYTES, 0);
    out.extend(b"FEAT\0\0\0\0\0\0\0\0");
    let mut feature_counts = [vec![0; attribute_count], vec![0; label_count]];
    let mut push_feature = |kind: usize, source: usize, label: usize, weight: f32| {
        append_u32s(&mut out, [kind, source, label]);
        out.extend(f64::from(weight).to_le_bytes());
        feature_counts[kind][source] += 1;
    };
    for row in 0..attribute_count {
        iter_nonzero_weights(model, layout.get_node_table(), row)
            .for_each(|(label, weight)| push_feature(STATE_FEATURE, row, label, weight));
    }
    for (cell, weight) in iter_nonzero_weights(model, layout.get_transition_table(), 0) {
        push_feature(TRANSITION_FEATURE, cell / label_count, cell % label_count, weight);
    }
    let mut offsets = [HEADER_BYTES, out.len(), 0, 0, 0];
    let size = out.len() - HEADER_BYTES;
    overwrite_u32s(&mut out, HEADER_BYTES + 4, [size, (size - 12) / FEATURE_BYTES]);
    cqdb::write_names(vocabulary.labels.iter(), &mut out);
    offsets[2] = out.len();
    cqdb::write_names(vocabulary.nodes.iter(), &mut out);
    offsets[3] = out.len().next_multiple_of(4);
    out.resize(offsets[3], 0);
    write_feature_lists(
        &mut out,
        "LFRF",
        feature_counts[STATE_FEATURE].iter().sum(),
        &feature_counts[TRANSITION_FEATURE],
        2,
    );
    offsets[4] = out.len();
    write_feature_lists(&mut out, "AFRF", 0, &feature_counts[STATE_FEATURE], 0);
    let size = out.len();
    if i32::try_from(size).is_err() {
        return Err(make_format_error(message![
            "CRFsuite cannot open a model of 2 GiB or more; train with ",
            Parameter::L1,
            " or ",
            Parameter::MinCount
        ]));
    }
    overwrite_u32s(&mut out, 4, [size]);
    overwrite_u32s(
        &mut out,
        12,
        [VERSION, 0, label_count, attribute_count].into_iter().chain(offsets),
    );
    Ok(out)
}
