//! `ItemSequence`: one sequence, converted from Python objects and stored for reuse.

use std::cell::Cell;

use chaincrf::corpus::{Batch, SequenceBuilder};
use chaincrf::eval::format_name;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

use crate::batch_reader::{LabelMode, set_labels};
use crate::convert::{InputFormat, check_memory, push_sequence};

/// A scratch batch larger than this is freed after use instead of being cached.
const MAX_SCRATCH_BYTES: usize = 1 << 20;

/// Calls `callback` with an empty thread-local batch, whose allocations are reused between calls.
pub fn with_scratch_batch<T>(callback: impl FnOnce(&mut Batch) -> T) -> T {
    thread_local!(static SCRATCH: Cell<Option<Box<Batch>>> = const { Cell::new(None) });
    let mut batch = SCRATCH.take().unwrap_or_default();
    batch.clear();
    let result = callback(&mut batch);
    SCRATCH.set(Some(batch).filter(|batch| batch.get_size() <= MAX_SCRATCH_BYTES));
    result
}

/// Accounts for a small allocation that the caller may keep, and checks the available memory each
/// time that their total has grown by `INTERVAL_BYTES`.
fn check_accumulated_memory(byte_count: usize) -> PyResult<()> {
    const INTERVAL_BYTES: usize = 1 << 20;
    thread_local!(static UNCHECKED_BYTES: Cell<usize> = const { Cell::new(0) });
    let total_bytes = UNCHECKED_BYTES.get() + byte_count + size_of::<Batch>();
    UNCHECKED_BYTES.set(total_bytes % INTERVAL_BYTES);
    if total_bytes < INTERVAL_BYTES { Ok(()) } else { check_memory(4 * INTERVAL_BYTES) }
}

/// The attributes of a sequence's tokens, converted once so that they can be reused.
#[pyclass(frozen, subclass, module = "chaincrf.pycrfsuite")]
pub struct ItemSequence {
    pub batch: Batch,
}

/// Validates and copies a sequence and its labels for later training. `sequence_index` identifies
/// the sequence in error messages.
#[pyfunction]
pub fn convert_example<'py>(
    sequence: &Bound<'py, PyAny>,
    labels: &Bound<'py, PyAny>,
    sequence_index: usize,
) -> PyResult<(ItemSequence, Bound<'py, PyAny>)> {
    let mut items = ItemSequence::from_object(InputFormat::default(), sequence_index, sequence)?;
    let labels = set_labels(&mut items.batch, &LabelMode::Full, sequence_index, labels)?;
    Ok((items, labels.into_pyobject(sequence.py())?))
}

impl ItemSequence {
    pub fn from_object(
        mut format: InputFormat,
        sequence_index: usize,
        sequence: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        with_scratch_batch(|batch| {
            batch.set_first_sequence_index(sequence_index);
            push_sequence(batch, &mut format, sequence_index, sequence)?;
            check_accumulated_memory(batch.get_used_bytes())?;
            Ok(Self { batch: batch.clone() })
        })
    }

    pub fn copy_to(&self, builder: &mut SequenceBuilder<'_>) -> chaincrf::Result<()> {
        (0..self.batch.get_token_count()).try_for_each(|token_index| {
            let mut attributes = self.batch.iter_attributes(token_index);
            attributes.try_for_each(|(name, value)| builder.push_field(&[&name], value))?;
            builder.end_token()
        })
    }

    /// Builds one dict per token, calling `insert(dict, name, value)` for each attribute.
    fn to_dicts<'py>(
        &self,
        py: Python<'py>,
        insert: impl Fn(&Bound<'py, PyDict>, &[u8], f32) -> PyResult<()>,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let build_dict = |token_index| {
            let dict = PyDict::new(py);
            let mut attributes = self.batch.iter_attributes(token_index);
            attributes.try_for_each(|(name, value)| insert(&dict, &name, value))?;
            Ok(dict)
        };
        (0..self.batch.get_token_count()).map(build_dict).collect()
    }
}

#[pymethods]
impl ItemSequence {
    #[new]
    fn new(pyseq: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::from_object(InputFormat::default(), 0, pyseq)
    }

    /// Returns a `{name: value}` dict per token. A repeated attribute has its last value.
    fn items<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        // Widen through the shortest decimal representation, so that 0.1_f32 becomes 0.1_f64.
        self.to_dicts(py, |dict, name, value| {
            dict.set_item(format_name(name), value.to_string().parse::<f64>()?)
        })
    }

    fn __len__(&self) -> usize {
        self.batch.get_token_count()
    }

    fn __repr__(&self) -> String {
        format!("<ItemSequence of size {}>", self.batch.get_token_count())
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyTuple>> {
        let dicts = this.get().to_dicts(this.py(), |dict, name, value| {
            let name = PyBytes::new(dict.py(), name);
            let sum = dict.get_item(&name)?.map_or(Ok(0.0), |sum| sum.extract::<f32>())?;
            dict.set_item(name, sum + value)
        })?;
        (this.get_type(), (dicts,)).into_pyobject(this.py())
    }
}
