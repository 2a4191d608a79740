//! Converts a sequence of Python tokens and appends it to a `Batch`.
//!
//! This code runs under the GIL once per attribute, so the common types have fast paths that
//! compare the type pointer and do not allocate.

use std::ptr::null_mut;

use chaincrf::Error;
use chaincrf::corpus::{Batch, SequenceBuilder};
use chaincrf::eval::format_name;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple,
};
use pyo3::{ffi, intern};

use crate::arrays::{CsrMatrix, to_array, to_f32_vec, to_numeric_array};
use crate::error::{IntoPyResult, describe_type, to_py_error, to_type_error};
use crate::item_sequence::ItemSequence;

/// The nesting limit of feature dicts. It bounds the recursion on a dict that contains itself.
const MAX_DEPTH: usize = 64;

const UNEXPECTED_MATRIX_MESSAGE: &str = "the model was trained on named features, so expected a dict for each token, not a row of numbers";

/// The token representation that a model expects.
#[derive(Debug, Clone, Copy, Default)]
pub struct InputFormat {
    /// Whether tokens are rows of string columns, rather than attributes.
    pub has_rows: bool,
    /// The column count that every matrix must have. The first matrix sets it.
    pub matrix_column_count: Option<usize>,
    /// The maximum number of columns in a row, if the model has one.
    pub max_column_count: Option<usize>,
    pub attribute_names: AttributeNames,
}

/// The attribute names that a model knows. Input with only the other kind would match none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AttributeNames {
    #[default]
    Any,
    /// The column indices of a matrix.
    Indices,
    /// No column index.
    Text,
}

/// Returns whether `name` is the attribute of a matrix column.
pub fn is_column_index(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_digit)
}

pub fn is_set(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PySet>() || object.is_instance_of::<PyFrozenSet>()
}

/// Raises `MemoryError` unless `byte_count` more bytes can be allocated. Small sizes always pass.
#[inline]
pub fn check_memory(byte_count: usize) -> PyResult<()> {
    match byte_count {
        ..0x10_0000 => Ok(()),
        _ => chaincrf::check_available_memory(byte_count).into_py_result(),
    }
}

/// Borrows the contents of `bytes`, or the UTF-8 encoding of a `str`. Returns `None` for any other
/// type, and for a `str` that contains a lone surrogate.
#[inline(always)]
pub fn as_bytes<'a>(object: &'a Bound<'_, PyAny>) -> Option<&'a [u8]> {
    fn as_bytes_slow<'a>(object: &'a Bound<'_, PyAny>) -> Option<&'a [u8]> {
        match object.cast::<PyString>() {
            Ok(string) => string.to_str().ok().map(str::as_bytes),
            Err(_) => object.cast::<PyBytes>().ok().map(|bytes| bytes.as_bytes()),
        }
    }
    if !object.is_exact_instance_of::<PyString>() {
        return as_bytes_slow(object);
    }
    let mut length = 0;
    // SAFETY: `object` is a live `str`, and the GIL is held.
    let data = unsafe { ffi::PyUnicode_AsUTF8AndSize(object.as_ptr(), &mut length) };
    if data.is_null() {
        PyErr::take(object.py());
        return None;
    }
    // SAFETY: `data` points to `length` bytes, which are immutable and live as long as the `str`.
    Some(unsafe { std::slice::from_raw_parts(data.cast(), length as usize) })
}

pub fn is_str_or_bytes(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>()
}

/// Builds the error for an `object` that [`as_bytes`] rejected. `subject` starts the message, and
/// `locate` adds the location to it.
#[cold]
pub fn make_string_error(
    object: &Bound<'_, PyAny>,
    subject: &str,
    locate: impl FnOnce(String) -> Error,
) -> PyErr {
    if is_str_or_bytes(object) {
        return to_py_error(locate(format!(
            "{subject} contains a lone surrogate, which cannot be encoded as UTF-8"
        )));
    }
    to_type_error(locate(format!("{subject} must be a string, not {}", describe_type(object))))
}

/// Calls `visit` on each element of `object`. Returns `false` if `object` is not iterable.
#[inline]
pub fn for_each_element<'py>(
    object: &Bound<'py, PyAny>,
    mut visit: impl FnMut(&Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<bool> {
    if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().try_for_each(|element| visit(&element))?;
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter_borrowed().try_for_each(|element| visit(&element))?;
    } else if let Ok(mut elements) = object.try_iter() {
        elements.try_for_each(|element| visit(&element?))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// Appends `sequence` to `batch`. `sequence_index` identifies it in error messages.
pub fn push_sequence(
    batch: &mut Batch,
    format: &mut InputFormat,
    sequence_index: usize,
    sequence: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let builder =
        if format.has_rows { batch.begin_rows() } else { batch.begin_items() }.into_py_result()?;
    let mut writer = SequenceWriter { builder, prefix: Vec::new(), depth: 0, format: *format };
    let is_exact_list = sequence.is_exact_instance_of::<PyList>();
    // Convert array-likes first, because iterating over a data frame yields its column names.
    let array = if is_exact_list { None } else { to_array(sequence)? };
    let sequence = array.as_ref().unwrap_or(sequence);
    let is_written = (!is_exact_list
        && !format.has_rows
        && writer.try_write_sequence(format, sequence_index, sequence)?)
        || (!is_str_or_bytes(sequence)
            && !sequence.is_instance_of::<PyDict>()
            && !is_set(sequence))
            && for_each_element(sequence, |token| {
                if format.has_rows { writer.write_row(token) } else { writer.write_item(token) }?;
                writer.builder.end_token().into_py_result()
            })?;
    if !is_written {
        let message = format!("expected a list of tokens, found {}", describe_type(sequence));
        return Err(to_type_error(Error::sequence(sequence_index, None, message)));
    }
    let token_count = writer.builder.get_token_count();
    { writer }.builder.finish();
    if format.attribute_names == AttributeNames::Indices
        && token_count > 0
        && let Some(name) = batch
            .iter_columns(batch.get_token_count() - token_count)
            .find(|name| !is_column_index(name))
    {
        let message = format!(
            "the model was trained on matrices, so expected a row of numbers; found the attribute {:?}",
            format_name(name)
        );
        return Err(to_type_error(Error::sequence(sequence_index, Some(0), message)));
    }
    // Its labels, its ids and any copy of it are allocated infallibly.
    check_memory(2 * batch.get_used_bytes())
}

/// Writes the tokens of one sequence. Each `try_write_*` method returns `false`, and writes
/// nothing, if its argument is not of the type that it handles.
struct SequenceWriter<'a> {
    builder: SequenceBuilder<'a>,
    /// The attribute name prefix: the keys of the enclosing dicts, each followed by a colon.
    prefix: Vec<u8>,
    /// The number of keys in `prefix`.
    depth: usize,
    format: InputFormat,
}

impl SequenceWriter<'_> {
    /// Writes all the tokens of an `ItemSequence`, a sparse matrix or a numeric array.
    fn try_write_sequence(
        &mut self,
        format: &mut InputFormat,
        sequence_index: usize,
        sequence: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let make_error =
            |message: &str| to_py_error(Error::sequence(sequence_index, None, message));
        let attribute_names = format.attribute_names;
        let mut check_column_count = |found| match *format.matrix_column_count.get_or_insert(found)
        {
            _ if attribute_names == AttributeNames::Text => {
                Err(to_type_error(Error::sequence(sequence_index, None, UNEXPECTED_MATRIX_MESSAGE)))
            }
            expected if expected == found => Ok(()),
            expected => {
                Err(make_error(&format!("the matrix has {found} columns, expected {expected}")))
            }
        };
        let builder = &mut self.builder;
        if let Ok(items) = sequence.cast::<ItemSequence>() {
            items.get().copy_to(builder).into_py_result()?;
        } else if sequence.hasattr(intern!(sequence.py(), "tocsr"))? {
            let matrix = CsrMatrix::from_object(sequence)?.ok_or_else(|| {
                make_error("tocsr() did not return a valid CSR matrix of real numbers")
            })?;
            check_column_count(matrix.column_count)?;
            for (column_indices, values) in matrix.iter_rows() {
                builder.push_indexed(b"", column_indices, values).into_py_result()?;
                builder.end_token().into_py_result()?;
            }
        } else if let Some((array, shape)) = to_numeric_array(sequence)? {
            match shape[..] {
                [0, ..] => {}
                [token_count, column_count] => {
                    check_column_count(column_count)?;
                    let values = to_f32_vec(&array)?;
                    for token_index in 0..token_count {
                        let row = &values[token_index * column_count..][..column_count];
                        builder.push_indexed(b"", 0.., row).into_py_result()?;
                        builder.end_token().into_py_result()?;
                    }
                }
                _ => {
                    return Err(make_error(&format!(
                        "an array must have two axes (tokens and features), found shape {shape:?}"
                    )));
                }
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Writes a token for a template: an iterable of columns, or a string as the only column.
    fn write_row(&mut self, row: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut column_count = 0;
        let mut write_column = |column: &Bound<'_, PyAny>| {
            column_count += 1;
            match as_bytes(column) {
                Some(bytes) => self.builder.push_field(&[bytes], 1.0).into_py_result(),
                None => Err(self.make_string_error(column, "a column")),
            }
        };
        if !row.is_exact_instance_of::<PyList>() && is_str_or_bytes(row) {
            return write_column(row);
        }
        if row.is_instance_of::<PyDict>() || is_set(row) || !for_each_element(row, write_column)? {
            return Err(self.make_type_error("a model with a template takes rows of strings", row));
        }
        if let Some(expected) = self.format.max_column_count.filter(|&count| count < column_count) {
            let message = format!(
                "found {column_count} columns, but the model takes {expected} for each token, \
                 without a label"
            );
            return Err(to_py_error(self.builder.make_token_error(message)));
        }
        Ok(())
    }

    /// Writes the attributes of a token, or of a value nested in one.
    fn write_item(&mut self, item: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Ok(dict) = item.cast::<PyDict>() {
            return self.write_dict(dict);
        }
        let is_exact_list = item.is_exact_instance_of::<PyList>();
        if !is_exact_list && is_set(item) {
            // Set iteration order differs between processes. Sort to keep the model deterministic.
            let mut names = item.try_iter()?.collect::<PyResult<Vec<_>>>()?;
            names.sort_by(|left, right| as_bytes(left).cmp(&as_bytes(right)));
            return names.iter().try_for_each(|name| self.write_name(name));
        }
        if !is_exact_list && is_str_or_bytes(item) {
            let requirement = "without a template (see `template=`), a token must be a dict of \
                               features or a list of attributes";
            return Err(self.make_type_error(requirement, item));
        }
        if (!is_exact_list && self.try_write_vector(item)?)
            || for_each_element(item, |name| self.write_name(name))?
        {
            return Ok(());
        }
        Err(self.make_type_error("a token must be a dict or a list of strings", item))
    }

    /// Writes the attribute `name` with the value 1.
    #[inline]
    fn write_name(&mut self, name: &Bound<'_, PyAny>) -> PyResult<()> {
        match as_bytes(name) {
            Some(name) => self.write_attribute([name], 1.0),
            None => Err(self.make_name_error(name)),
        }
    }

    /// Writes the attribute whose name is `prefix` followed by `name_parts`.
    #[inline(always)]
    fn write_attribute<const N: usize>(
        &mut self,
        name_parts: [&[u8]; N],
        value: f32,
    ) -> PyResult<()> {
        if self.depth == 0 {
            return self.builder.push_field(&name_parts, value).into_py_result();
        }
        let mut prefixed_parts = [&self.prefix[..]; 4];
        prefixed_parts[1..=N].copy_from_slice(&name_parts);
        self.builder.push_field(&prefixed_parts[..=N], value).into_py_result()
    }

    fn write_dict(&mut self, dict: &Bound<'_, PyDict>) -> PyResult<()> {
        let (py, mut position, mut key, mut value) = (dict.py(), 0, null_mut(), null_mut());
        // SAFETY: `dict` is a dict, and the GIL is held. `PyDict_Next` checks `position` against
        // the dict's current size, so it stays in bounds even if the dict is modified.
        while unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) } != 0 {
            // SAFETY: `PyDict_Next` has set `key` and `value` to objects that the dict owns. Only
            // Python code could free them, and `try_write_scalar_entry` runs none before its last
            // use of them.
            let [key, value] = [key, value].map(|object| unsafe { Borrowed::from_ptr(py, object) });
            if !self.try_write_scalar_entry(&key, &value)? {
                let (key, value) = (key.to_owned(), value.to_owned());
                let name = as_bytes(&key).ok_or_else(|| self.make_name_error(&key))?;
                self.write_entry(name, &value)?;
            }
        }
        Ok(())
    }

    /// Fast path for a dict entry with a `str` key and a `str`, `bool` or `float` value.
    #[inline(always)]
    fn try_write_scalar_entry(
        &mut self,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        if !key.is_exact_instance_of::<PyString>() {
            return Ok(false);
        }
        // A failed `as_bytes` allocates an exception, which can trigger garbage collection and
        // free the borrowed `key`. The error message therefore must not read `key`.
        let Some(key) = as_bytes(key) else { return Err(self.make_surrogate_error()) };
        if value.is_exact_instance_of::<PyString>() {
            let Some(bytes) = as_bytes(value) else { return Err(self.make_surrogate_error()) };
            self.write_attribute([key, b":", bytes], 1.0)?;
        } else if let Ok(boolean) = value.cast_exact::<PyBool>() {
            self.write_attribute([key], f32::from(boolean.is_true()))?;
        } else if let Ok(float) = value.cast_exact::<PyFloat>() {
            self.write_attribute([key], float.value() as f32)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Writes a dict entry whose value has any supported type.
    #[inline(never)]
    fn write_entry(&mut self, key: &[u8], value: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Some(bytes) = as_bytes(value) {
            return self.write_attribute([key, b":", bytes], 1.0);
        }
        if !value.is_exact_instance_of::<PyInt>() {
            let is_nested = value.is_instance_of::<PyDict>()
                || value.is_instance_of::<PyList>()
                || is_set(value);
            if is_nested {
                return self.with_prefix(key, |writer| writer.write_item(value));
            }
            // NumPy scalars also implement `__array__`, but not `__len__`.
            if value.get_type().hasattr(intern!(value.py(), "__len__"))?
                && self.with_prefix(key, |writer| writer.try_write_vector(value))?
            {
                return Ok(());
            }
        }
        let describe_value = |writer: &Self| {
            format!("the value of {:?}", format_name(&[&writer.prefix, key].concat()))
        };
        match value.extract::<f64>() {
            _ if is_str_or_bytes(value) => {
                Err(self.make_string_error(value, &describe_value(self)))
            }
            Ok(number) => self.write_attribute([key], number as f32),
            Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
                self.write_attribute([key], f32::INFINITY)
            }
            Err(error) if error.is_instance_of::<PyTypeError>(value.py()) => {
                let requirement = "must be a string, number, dict, list, set or vector";
                Err(self.make_type_error(&format!("{} {requirement}", describe_value(self)), value))
            }
            Err(error) => Err(error),
        }
    }

    /// Calls `write` with `key` and a colon temporarily appended to `prefix`.
    fn with_prefix<T>(
        &mut self,
        key: &[u8],
        write: impl FnOnce(&mut Self) -> PyResult<T>,
    ) -> PyResult<T> {
        if self.depth == MAX_DEPTH {
            let message =
                format!("{:?} exceeds the nesting limit of {MAX_DEPTH} levels", format_name(key));
            return Err(to_py_error(self.builder.make_token_error(message)));
        }
        let previous_length = self.prefix.len();
        self.prefix.extend_from_slice(key);
        self.prefix.push(b':');
        self.depth += 1;
        let result = write(self);
        self.depth -= 1;
        self.prefix.truncate(previous_length);
        result
    }

    /// Writes a one-dimensional numeric array as attributes that are named by their index.
    fn try_write_vector(&mut self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        if object.is_exact_instance_of::<PyTuple>() {
            return Ok(false);
        }
        let Some((array, _)) = to_numeric_array(object)?.filter(|(_, shape)| shape.len() == 1)
        else {
            return Ok(false);
        };
        if self.depth == 0 && self.format.attribute_names == AttributeNames::Text {
            return Err(to_type_error(self.builder.make_token_error(UNEXPECTED_MATRIX_MESSAGE)));
        }
        self.builder.push_indexed(&self.prefix, 0.., &to_f32_vec(&array)?).into_py_result()?;
        Ok(true)
    }

    #[cold]
    fn make_surrogate_error(&self) -> PyErr {
        let message =
            "a key or a value contains a lone surrogate, which cannot be encoded as UTF-8";
        to_py_error(self.builder.make_token_error(message))
    }

    #[cold]
    fn make_name_error(&self, name: &Bound<'_, PyAny>) -> PyErr {
        let subject = match self.prefix.split_last() {
            Some((_, key)) => format!("a name under {:?}", format_name(key)),
            None => "the name of an attribute".into(),
        };
        self.make_string_error(name, &subject)
    }

    #[cold]
    fn make_string_error(&self, object: &Bound<'_, PyAny>, subject: &str) -> PyErr {
        make_string_error(object, subject, |message| self.builder.make_token_error(message))
    }

    #[cold]
    fn make_type_error(&self, requirement: &str, found: &Bound<'_, PyAny>) -> PyErr {
        let message = format!("{requirement}, not {}", describe_type(found));
        to_type_error(self.builder.make_token_error(message))
    }
}
