//! Reads a data file into Python lists, with the readers of the command.

use std::path::PathBuf;

use chaincrf::corpus::{Batch, ReadOptions, Reader};
use chaincrf::eval::format_name;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet};
use serde::de::DeserializeOwned;

use crate::convert::check_memory;
use crate::error::IntoPyResult;
use crate::model::Model;

/// An upper bound on the bytes of Python objects per byte of a batch.
const OBJECT_BYTES_PER_BYTE: usize = 16;

/// The keyword arguments of `chaincrf.read_corpus`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct ReaderArguments {
    format: Option<String>,
    separator: Option<String>,
    encoding: Option<String>,
    label_column: Option<String>,
    input_columns: Vec<String>,
    sequence_column: Option<String>,
    label_names: Vec<String>,
    comments: bool,
    tokenizer: Option<String>,
    partial_labels: bool,
}

/// Parses `value`, the serde name of a variant, which was given for `parameter`.
fn parse_variant<T: DeserializeOwned>(
    parameter: &str,
    value: Option<String>,
) -> PyResult<Option<T>> {
    serde_json::from_value(value.into())
        .map_err(|error| PyValueError::new_err(format!("{parameter}: {error}")))
}

impl ReaderArguments {
    fn into_read_options(self) -> PyResult<ReadOptions> {
        Ok(ReadOptions {
            format: parse_variant("format", self.format)?,
            separator: parse_variant("separator", self.separator)?,
            encoding: self.encoding,
            label_column: self.label_column,
            input_columns: self.input_columns,
            sequence_column: self.sequence_column,
            label_names: self.label_names,
            comments: self.comments,
            tokenizer: parse_variant("tokenizer", self.tokenizer)?,
            partial_labels: self.partial_labels,
            ..ReadOptions::default()
        })
    }
}

/// Converts `token` to a list of its columns, or to a dict of its attributes and their values.
fn convert_token<'py>(py: Python<'py>, batch: &Batch, token: usize) -> PyResult<Bound<'py, PyAny>> {
    let names = batch.iter_columns(token).map(format_name);
    let Some(values) = batch.get_values(token) else {
        return Ok(PyList::new(py, names)?.into_any());
    };
    let attributes = PyDict::new(py);
    for (name, &value) in names.zip(values) {
        let previous = attributes.get_item(&name)?.map_or(Ok(0.0), |it| it.extract::<f64>())?;
        attributes.set_item(name, previous + f64::from(value))?;
    }
    Ok(attributes.into_any())
}

/// Converts the label of `token` to a string, to a set of candidates, or to `None`.
fn convert_label<'py>(py: Python<'py>, batch: &Batch, token: usize) -> PyResult<Bound<'py, PyAny>> {
    match batch.get_label_set(token).map(|set| Vec::from_iter(set.map(format_name))) {
        None => batch.get_gold_label(token).map(format_name).into_bound_py_any(py),
        Some(labels) if labels.is_empty() => py.None().into_bound_py_any(py),
        Some(labels) => Ok(PySet::new(py, labels)?.into_any()),
    }
}

/// Returns the sequences of the file at `path`, their labels and their weights. With `model`, the
/// file is read as for tagging: the model supplies the defaults, and labels are optional.
#[pyfunction]
pub fn read_corpus<'py>(
    py: Python<'py>,
    path: PathBuf,
    arguments: ReaderArguments,
    model: Option<&Model>,
) -> PyResult<[Bound<'py, PyList>; 3]> {
    let options = arguments.into_read_options()?;
    let vocabulary = model.map(|model| model.as_inner().get_vocabulary());
    let open_reader = || match vocabulary {
        Some(vocabulary) => Reader::open(&path, vocabulary, &options),
        None => Reader::open_labelled(&path, &options),
    };
    let (mut reader, mut batch) = (py.detach(open_reader).into_py_result()?, Batch::default());
    let lists @ [sequences, labels, weights] = &[(); 3].map(|()| PyList::empty(py));
    while let Some(result) =
        py.detach(|| Some(reader.next()?.and_then(|block| batch.parse(&block))))
    {
        result.into_py_result()?;
        py.check_signals()?;
        check_memory(OBJECT_BYTES_PER_BYTE * batch.get_used_bytes())?;
        for sequence in 0..batch.len() {
            let convert_tokens = |convert: fn(Python<'py>, &Batch, usize) -> _| {
                let tokens =
                    batch.get_token_range(sequence).map(|token| convert(py, &batch, token));
                tokens.collect::<PyResult<Vec<Bound<'py, PyAny>>>>()
            };
            sequences.append(convert_tokens(convert_token)?)?;
            labels.append(convert_tokens(convert_label)?)?;
            weights.append(batch.get_weight(sequence))?;
        }
    }
    Ok(lists.clone())
}
