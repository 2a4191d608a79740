//! Bindings for CRFsuite's training parameters and for inspecting its model files.

use std::path::Path;

use chaincrf::compat::crfsuite::{self, Value};
use chaincrf::eval::format_name;
use chaincrf::interop::crfsuite::{Feature, ModelFile};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::IntoPyResult;

/// A training algorithm and the values of its parameters.
#[pyclass(module = "chaincrf._native")]
pub struct Parameters(pub crfsuite::Parameters);

#[pymethods]
impl Parameters {
    #[new]
    fn new(algorithm: &str) -> PyResult<Self> {
        Ok(Self(crfsuite::Parameters::new(algorithm.parse().into_py_result()?)))
    }

    fn get_names(&self) -> Vec<&'static str> {
        self.0.as_slice().iter().map(|parameter| parameter.name).collect()
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        match self.0.get(name).into_py_result()?.value {
            Value::Int(value) => value.into_py_any(py),
            Value::Float(value) => value.into_py_any(py),
            Value::Flag(value) => value.into_py_any(py),
            Value::Text(value) => value.into_py_any(py),
        }
    }

    fn set(&mut self, name: &str, value: &str) -> PyResult<()> {
        self.0.set(name, value).into_py_result()
    }

    fn get_help(&self, name: &str) -> PyResult<&'static str> {
        Ok(self.0.get(name).into_py_result()?.help)
    }
}

fn parse_contents(data: &[u8]) -> PyResult<ModelFile<'_>> {
    ModelFile::parse(Path::new("<model bytes>"), data).into_py_result()
}

/// Returns the header, labels, attributes, transitions and state features of a CRFsuite model.
#[pyfunction]
pub fn parse_crfsuite_model(py: Python<'_>, data: &[u8]) -> PyResult<Py<PyAny>> {
    let ModelFile { header, labels, attributes, transitions, states } = parse_contents(data)?;
    let to_strings = |names: Vec<&[u8]>| Vec::from_iter(names.into_iter().map(format_name));
    let to_tuples = |features: Vec<Feature>| {
        Vec::from_iter(
            features.iter().map(|feature| (feature.source, feature.label, feature.weight)),
        )
    };
    (header, to_strings(labels), to_strings(attributes), to_tuples(transitions), to_tuples(states))
        .into_py_any(py)
}

/// Returns the output of `crfsuite dump` for a CRFsuite model.
#[pyfunction]
pub fn dump_crfsuite_model<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    let mut output = Vec::new();
    parse_contents(data)?.write_dump(&mut output)?;
    Ok(PyBytes::new(py, &output))
}
