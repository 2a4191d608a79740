//! Reads numeric data from NumPy arrays and SciPy sparse matrices.

use pyo3::buffer::{Element, PyBuffer};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// Converts `object` with `numpy.asarray`. Returns `None` if it does not implement `__array__`.
pub fn to_array<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static ASARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let is_array_like = object.hasattr(intern!(py, "__array__"))?;
    is_array_like.then(|| ASARRAY.import(py, "numpy", "asarray")?.call1((object,))).transpose()
}

/// Like [`to_array`], but also returns the shape, and requires a boolean, integer or float dtype.
pub fn to_numeric_array<'py>(
    object: &Bound<'py, PyAny>,
) -> PyResult<Option<(Bound<'py, PyAny>, Vec<usize>)>> {
    let (py, Some(array)) = (object.py(), to_array(object)?) else { return Ok(None) };
    let dtype_kind: char =
        array.getattr(intern!(py, "dtype"))?.getattr(intern!(py, "kind"))?.extract()?;
    let shape = array.getattr(intern!(py, "shape"))?.extract()?;
    Ok("biuf".contains(dtype_kind).then_some((array, shape)))
}

/// Copies a numeric array in row-major order, casting to `T`. `dtype` is NumPy's name for `T`.
fn copy_elements<T: Element>(array: &Bound<'_, PyAny>, dtype: &str) -> PyResult<Vec<T>> {
    static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = array.py();
    let converted = ARRAY.import(py, "numpy", "array")?.call1((array, dtype))?;
    let buffer = PyBuffer::get(&converted)?;
    crate::convert::check_memory(buffer.len_bytes())?;
    buffer.to_vec(py)
}

pub fn to_f32_vec(array: &Bound<'_, PyAny>) -> PyResult<Vec<f32>> {
    copy_elements(array, "float32")
}

/// A matrix in compressed sparse row (CSR) format.
pub struct CsrMatrix {
    pub column_count: usize,
    row_offsets: Vec<i64>,
    column_indices: Vec<i64>,
    values: Vec<f32>,
}

impl CsrMatrix {
    /// Copies the result of `matrix.tocsr()`. Returns `None` if it is malformed or not numeric.
    pub fn from_object(matrix: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = matrix.py();
        let matrix = matrix.call_method0(intern!(py, "tocsr"))?;
        let shape = matrix.getattr(intern!(py, "shape"))?.extract::<(usize, u32)>();
        let data = to_numeric_array(&matrix.getattr("data")?)?;
        let (Ok((_, column_count)), Some((data, _))) = (shape, data) else {
            return Ok(None);
        };
        let row_offsets = copy_elements::<i64>(&matrix.getattr(intern!(py, "indptr"))?, "int64")?;
        let column_indices =
            copy_elements::<i64>(&matrix.getattr(intern!(py, "indices"))?, "int64")?;
        let values = to_f32_vec(&data)?;
        let is_valid = row_offsets.is_sorted()
            && column_indices.len() == values.len()
            && row_offsets.iter().all(|offset| (0..=values.len() as i64).contains(offset))
            && column_indices.iter().all(|index| (0..i64::from(column_count)).contains(index));
        let column_count = column_count as usize;
        Ok(is_valid.then_some(Self { column_count, row_offsets, column_indices, values }))
    }

    /// Yields the column indices and the values of each row.
    pub fn iter_rows(&self) -> impl Iterator<Item = (impl Iterator<Item = u32>, &[f32])> {
        self.row_offsets.array_windows().map(|&[start, end]| {
            let range = start as usize..end as usize;
            let indices = self.column_indices[range.clone()].iter().map(|&index| index as u32);
            (indices, &self.values[range])
        })
    }
}
