//! Converts library errors to Python exceptions.

use chaincrf::{Error, ParameterFormatter};
use pyo3::PyTypeInfo;
use pyo3::exceptions::{
    PyFloatingPointError, PyMemoryError, PyOSError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

use crate::parameter_names::format_estimator_parameter;

/// The attributes that locate an exception in the input. `token_index` may be `None`.
const SEQUENCE_INDEX_ATTRIBUTE: &str = "sequence_index";
const TOKEN_INDEX_ATTRIBUTE: &str = "token_index";

/// The errno of `FileExistsError` on every platform.
const EEXIST: i32 = 17;

/// Converts `error` to the exception for its variant, with the parameter names of `chaincrf.CRF`.
pub fn to_py_error(error: Error) -> PyErr {
    to_py_error_with(error, format_estimator_parameter)
}

/// Like [`to_py_error`], but `format_parameter` names the parameters.
pub fn to_py_error_with(error: Error, format_parameter: ParameterFormatter) -> PyErr {
    let make_exception = match error {
        Error::Io { ref source, .. } if source.kind() == std::io::ErrorKind::OutOfMemory => {
            make_exception::<PyMemoryError>
        }
        // `OSError` selects its subclass, such as `FileNotFoundError`, from the errno argument.
        Error::Io { path, source } => {
            let is_conflict = source.kind() == std::io::ErrorKind::AlreadyExists;
            let errno = source.raw_os_error().or(is_conflict.then_some(EEXIST));
            let arguments = (errno, source.to_string(), path.into_os_string());
            return PyOSError::new_err(arguments);
        }
        Error::OutOfMemory(_) => make_exception::<PyMemoryError>,
        Error::Diverged(_) => make_exception::<PyFloatingPointError>,
        Error::Device(_) => make_exception::<PyRuntimeError>,
        _ => make_exception::<PyValueError>,
    };
    make_exception(&error, format_parameter)
}

/// Converts `error`, which describes an object of the wrong type, to a `TypeError`.
#[cold]
pub fn to_type_error(error: Error) -> PyErr {
    make_exception::<PyTypeError>(&error, format_estimator_parameter)
}

fn make_exception<T: PyTypeInfo>(error: &Error, format_parameter: ParameterFormatter) -> PyErr {
    let exception = PyErr::new::<T, _>(error.to_message().render(format_parameter));
    let &Error::Sequence { sequence_index, token_index, .. } = error else { return exception };
    let result = Python::attach(|py| {
        exception.value(py).setattr(SEQUENCE_INDEX_ATTRIBUTE, sequence_index)?;
        exception.value(py).setattr(TOKEN_INDEX_ATTRIBUTE, token_index)
    });
    result.err().unwrap_or(exception)
}

/// If `exception` is located at a sequence, makes its message say that the sequence is held out.
pub fn mark_as_holdout(py: Python<'_>, exception: PyErr) -> PyErr {
    let value = exception.value(py);
    if !value.hasattr(SEQUENCE_INDEX_ATTRIBUTE).unwrap_or(false) {
        return exception;
    }
    value.setattr("args", (format!("held-out {value}"),)).err().unwrap_or(exception)
}

pub trait IntoPyResult<T> {
    fn into_py_result(self) -> PyResult<T>;
}

impl<T> IntoPyResult<T> for chaincrf::Result<T> {
    #[inline]
    fn into_py_result(self) -> PyResult<T> {
        self.map_err(to_py_error)
    }
}

/// Describes the type of `value` for a `TypeError` message.
pub fn describe_type(value: &Bound<'_, PyAny>) -> String {
    match value.get_type().name() {
        _ if value.is_none() => "None".into(),
        Ok(name) => format!("a value of type {name}"),
        Err(_) => "a value of unknown type".into(),
    }
}
