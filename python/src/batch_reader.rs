//! Reads sequences and labels from a Python iterator into batches that need no GIL.

use chaincrf::Error;
use chaincrf::corpus::{Batch, Dictionary};
use chaincrf::eval::format_name;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use crate::convert::{
    InputFormat, as_bytes, check_memory, for_each_element, is_set, is_str_or_bytes,
    make_string_error, push_sequence,
};
use crate::error::{IntoPyResult, describe_type, to_py_error, to_type_error};

/// A batch is full when it reaches either limit. That is about a millisecond of work, which
/// amortises waking a worker thread and still fits in the CPU cache.
const MAX_BATCH_BYTES: usize = 256 << 10;
const MAX_BATCH_TOKENS: usize = 2048;

/// The memory that the caches and results of the batches in progress may allocate.
const BATCH_WORKING_BYTES: usize = 32 << 20;

/// The labels that accompany each sequence.
#[derive(Clone)]
pub enum LabelMode {
    /// No labels: each example is a sequence, rather than a `(sequence, labels, weight)` tuple.
    Absent,
    /// Exactly one label per token.
    Full,
    /// Each token has a label, a set of labels, or `None` for any label.
    Partial,
    /// Like `Partial`, but every label must be in this dictionary.
    Restricted(Dictionary),
}

/// Checks that `label` is a string that `mode` allows. `locate` adds the location to an error.
fn validate_label(
    label: &Bound<'_, PyAny>,
    mode: &LabelMode,
    locate: impl Fn(String) -> Error,
) -> PyResult<()> {
    let name = as_bytes(label).ok_or_else(|| make_string_error(label, "the label", &locate))?;
    if matches!(mode, LabelMode::Restricted(model_labels) if model_labels.find(name).is_none()) {
        let message = format!("the model has no label {:?}", format_name(name));
        return Err(to_py_error(locate(message)));
    }
    Ok(())
}

/// Sets the labels of the last sequence of `batch`, and returns them as a flat list.
/// `sequence_index` identifies the sequence in error messages.
pub fn set_labels<'py>(
    batch: &mut Batch,
    mode: &LabelMode,
    sequence_index: usize,
    labels: &Bound<'py, PyAny>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    // The labels of all tokens, concatenated, and the number of labels per token.
    let (mut flat_labels, mut label_counts) = (Vec::new(), Vec::new());
    let is_partial = !matches!(mode, LabelMode::Full);
    // As in python-crfsuite, `Full` reads a string such as "BMES" as one label per character.
    let is_iterable = !(is_partial && is_str_or_bytes(labels))
        && for_each_element(labels, |label| {
            let (token_index, start) = (label_counts.len(), flat_labels.len());
            let locate =
                |message: String| Error::sequence(sequence_index, Some(token_index), message);
            if is_partial && is_set(label) {
                flat_labels.extend(label.try_iter()?.collect::<PyResult<Vec<_>>>()?);
                flat_labels[start..].sort_by(|left, right| as_bytes(left).cmp(&as_bytes(right)));
                if flat_labels.len() == start {
                    let message = "the set of labels is empty; use None to allow any label";
                    return Err(to_py_error(locate(message.into())));
                }
            } else if !(is_partial && label.is_none()) {
                flat_labels.push(label.clone());
            }
            for token_label in &flat_labels[start..] {
                validate_label(token_label, mode, locate)?;
            }
            label_counts.push(flat_labels.len() - start);
            Ok(())
        })?;
    if !is_iterable {
        let message = format!("the labels must be a list, not {}", describe_type(labels));
        return Err(to_type_error(Error::sequence(sequence_index, None, message)));
    }
    let mut remaining = &flat_labels[..];
    let label_sets = label_counts.iter().filter_map(|&count| remaining.split_off(..count));
    batch.set_label_sets(label_sets.map(|set| set.iter().filter_map(as_bytes))).into_py_result()?;
    Ok(flat_labels)
}

pub struct BatchReader<'py> {
    examples: Bound<'py, PyIterator>,
    label_mode: LabelMode,
    pub format: InputFormat,
    /// The number of sequences read so far.
    sequence_count: usize,
}

impl<'py> BatchReader<'py> {
    pub fn new(
        examples: &Bound<'py, PyAny>,
        format: InputFormat,
        label_mode: LabelMode,
    ) -> PyResult<Self> {
        Ok(Self { examples: examples.try_iter()?, label_mode, format, sequence_count: 0 })
    }

    /// Clears `batch` and reads the next sequences into it. Returns `false` at the end of input.
    pub fn read_batch(&mut self, batch: &mut Batch) -> PyResult<bool> {
        self.examples.py().check_signals()?;
        batch.clear();
        batch.set_first_sequence_index(self.sequence_count);
        while batch.get_size() < MAX_BATCH_BYTES
            && batch.get_token_count().max(batch.len()) < MAX_BATCH_TOKENS
        {
            let Some(example) = self.examples.next().transpose()? else { return Ok(false) };
            let sequence_index = self.sequence_count;
            if let LabelMode::Absent = self.label_mode {
                push_sequence(batch, &mut self.format, sequence_index, &example)?;
            } else {
                let [sequence, labels, weight]: [Bound<_>; 3] = example.extract()?;
                let weight = weight.extract().map_err(|_| {
                    let message =
                        format!("sample_weight must be a number, not {}", describe_type(&weight));
                    to_type_error(Error::sequence(sequence_index, None, message))
                })?;
                push_sequence(batch, &mut self.format, sequence_index, &sequence)?;
                set_labels(batch, &self.label_mode, sequence_index, &labels)?;
                batch.set_weight(weight).into_py_result()?;
            }
            self.sequence_count += 1;
        }
        check_memory(BATCH_WORKING_BYTES)?;
        Ok(true)
    }
}
