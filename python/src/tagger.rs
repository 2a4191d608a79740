//! `chaincrf.Tagger`. It is a native class, so that using it imports no other Python module.

use std::path::PathBuf;

use chaincrf::{decode, model};
use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyString};

use crate::error::{IntoPyResult, describe_type};
use crate::model::Model;
use crate::thread_pool::run_on_pool;

/// Labels sequences with a chaincrf, CRFsuite, Wapiti or CRF++ model.
///
/// `path_or_bytes` is the path of a model file, or its contents. Threads may share a tagger, and a
/// pickle contains the whole model.
#[pyclass(frozen, subclass, module = "chaincrf")]
pub struct Tagger {
    model: Model,
}

impl Tagger {
    fn decode_sequence<'py>(
        &self,
        sequence: &Bound<'py, PyAny>,
        spans: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        match sequence.cast::<PyString>() {
            Ok(text) => self.model.decode_text(text, spans),
            Err(_) => self.model.decode_sequence(sequence, None, false, None, spans),
        }
    }
}

#[pymethods]
impl Tagger {
    #[new]
    fn new(path_or_bytes: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = path_or_bytes.py();
        let model = if PyBuffer::<u8>::get(path_or_bytes).is_ok() {
            let bytes = py.get_type::<PyBytes>().call1((path_or_bytes,))?;
            Model::new(py, bytes.extract::<PyBackedBytes>()?, None)?
        } else if let Ok(path) = path_or_bytes.extract::<PathBuf>() {
            let tagger =
                run_on_pool(py, 1, move || decode::Tagger::new(&model::Model::open(path)?));
            Model::from_tagger(py, tagger?.into_py_result()?)
        } else {
            return Err(PyTypeError::new_err(format!(
                "expected the path or the bytes of a model file, found {}",
                describe_type(path_or_bytes)
            )));
        };
        Ok(Self { model })
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, bytes) = (this.py(), this.get().model.export(this.py(), "chaincrf")?);
        // Only a subclass has instance attributes.
        (this.get_type(), (bytes,), this.getattr_opt("__dict__")?).into_bound_py_any(py)
    }

    /// The model's labels.
    #[getter(labels)]
    fn get_labels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        self.model.get_labels(py)
    }

    /// Splits `text` into the tokens that `tag` labels.
    fn tokenize<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let tokenizer = self.model.as_inner().get_vocabulary().schema.get_tokenizer();
        tokenizer.split(text).map(|token| token.text).collect()
    }

    /// Returns the best label for each token of `sequence`, which is a list of tokens or a text.
    fn tag<'py>(&self, sequence: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.decode_sequence(sequence, false)
    }

    /// Returns a dict with `start`, `end`, `label`, `text` and `probability` for each span of the
    /// best path. The offsets count characters if `sequence` is a text, and otherwise tokens.
    fn spans<'py>(&self, sequence: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.decode_sequence(sequence, true)
    }
}
