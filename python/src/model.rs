//! The `Model` class: loading, saving, inspecting weights and decoding.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chaincrf::corpus::{Batch, Dictionary, Format};
use chaincrf::decode::{DecodedSequence, Forcing, Request, TaggedSequence, Tagger};
use chaincrf::eval::format_name;
use chaincrf::interop::export_model;
use chaincrf::model::Table;
use chaincrf::{FileKind, OutputFile, model};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use crate::batch_reader::{BatchReader, LabelMode, set_labels};
use crate::convert::{AttributeNames, InputFormat, check_memory, is_column_index, push_sequence};
use crate::error::IntoPyResult;
use crate::gpu_tagger::GpuTagger;
use crate::item_sequence::{ItemSequence, with_scratch_batch};
use crate::settings::collect_settings;
use crate::spans::{LocatedSpan, locate_spans};
use crate::thread_pool::{PoolLease, TaskHandle, run_on_pool};

/// The training metadata key that stores the column count of a model trained on matrices.
pub const MATRIX_COLUMNS_KEY: &str = "matrix_columns";

#[pyclass(frozen, module = "chaincrf._native")]
pub struct Model {
    pub tagger: Arc<Tagger>,
    labels: Vec<Py<PyString>>,
    pub format: InputFormat,
}

/// Selects the result for each sequence. By default it is the labels of the best path.
#[derive(Clone, Copy, Default)]
struct DecodeOptions {
    /// Return the marginal probabilities of each token.
    marginals: bool,
    /// Return this many best paths, with their probabilities.
    path_count: Option<usize>,
    /// Return the spans of the best path.
    spans: bool,
}

/// A decoded sequence, and its spans if they were requested.
type SequenceResult = (DecodedSequence, Vec<LocatedSpan>);

impl DecodeOptions {
    /// Decodes `batch`. If `is_constrained`, its labels restrict the paths.
    fn decode_batch(
        self,
        tagger: &Tagger,
        batch: &Batch,
        is_constrained: bool,
    ) -> chaincrf::Result<Vec<SequenceResult>> {
        let request = Request {
            paths: self.path_count.unwrap_or(1),
            probabilities: self.path_count.is_some(),
            marginals: self.marginals,
            spans: self.spans,
            forcing: if is_constrained { Forcing::Conditioned } else { Forcing::Free },
            ..Request::default()
        };
        let label_count = if self.marginals { tagger.get_label_names().len() } else { 0 };
        let copy_result = |tagged: &TaggedSequence<'_>| {
            // The copy, and the vectors from which its Python list is built.
            let bytes_per_token = 4 * (label_count + tagged.decoded.paths().count()) + 32;
            match tagged.get_token_count() * bytes_per_token {
                ..0x10_0000 => {}
                byte_count => chaincrf::check_available_memory(byte_count)?,
            }
            Ok((tagged.decoded.clone(), locate_spans(tagged)))
        };
        tagger.decode(batch, &request, copy_result)?.into_iter().collect()
    }
}

/// Raises an exception if a model cannot be saved at `path`.
#[pyfunction]
pub fn check_output_path(path: PathBuf) -> PyResult<()> {
    prepare_output_file(path).map(drop)
}

/// Writes `data` to the text file at `path`.
#[pyfunction]
pub fn write_text_file(path: PathBuf, data: &[u8]) -> PyResult<()> {
    OutputFile::new(path, FileKind::Text, None::<&Path>)
        .and_then(|output| output.write(|writer| writer.write_all(data)))
        .into_py_result()
}

pub fn prepare_output_file(path: PathBuf) -> PyResult<OutputFile> {
    OutputFile::new(path, FileKind::Model, None::<&Path>).into_py_result()
}

/// Returns whether `model` takes each token as a row of columns, rather than as attributes.
fn takes_rows(model: &model::Model) -> bool {
    let vocabulary = model.get_vocabulary();
    vocabulary.template.is_some() || vocabulary.schema.format == Format::Raw
}

fn detect_input_format(model: &model::Model) -> InputFormat {
    let (vocabulary, metadata) = (model.get_vocabulary(), &model.get_settings().training);
    let (nodes, schema) = (&vocabulary.nodes, &vocabulary.schema);
    let matrix_column_count = metadata[MATRIX_COLUMNS_KEY].as_u64().map(|count| count as usize);
    let attribute_names = match matrix_column_count {
        _ if nodes.is_empty() => AttributeNames::Any,
        Some(_) if nodes.iter().all(is_column_index) => AttributeNames::Indices,
        None if !nodes.iter().any(is_column_index) => AttributeNames::Text,
        _ => AttributeNames::Any,
    };
    // Another tool's model does not record how many columns its training data had.
    let has_column_count = schema.format == Format::Columns && !schema.lenient;
    InputFormat {
        has_rows: takes_rows(model),
        matrix_column_count,
        max_column_count: has_column_count.then_some(schema.column_count),
        attribute_names,
    }
}

/// Estimates the peak memory of exporting or merging `model`.
pub fn estimate_conversion_bytes(model: &model::Model) -> usize {
    let name_bytes: usize = model.get_vocabulary().nodes.iter().map(|name| name.len() + 48).sum();
    48 * model.get_weights().len() + 3 * name_bytes
}

impl Model {
    pub fn from_tagger(py: Python<'_>, tagger: Tagger) -> Self {
        Self {
            labels: tagger
                .get_label_names()
                .iter()
                .map(|label| PyString::new(py, label).unbind())
                .collect(),
            format: detect_input_format(tagger.get_model()),
            tagger: Arc::new(tagger),
        }
    }

    pub fn as_inner(&self) -> &model::Model {
        self.tagger.get_model()
    }

    /// Returns the mode that accepts only the labels of this model.
    fn make_restricted_mode(&self) -> LabelMode {
        LabelMode::Restricted(self.as_inner().get_vocabulary().labels.clone())
    }

    fn make_label_list<'py>(&self, py: Python<'py>, ids: &[u32]) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, ids.iter().map(|&id| &self.labels[id as usize]))
    }

    /// Converts one decoded sequence to the Python list that `options` selects.
    fn convert_result<'py>(
        &self,
        py: Python<'py>,
        options: DecodeOptions,
        (decoded, spans): SequenceResult,
    ) -> PyResult<Bound<'py, PyAny>> {
        // PyO3 panics if Python cannot allocate a float, a dict or a list.
        let bytes_per_token = match options.marginals {
            true => 256 + 64 * self.labels.len(),
            false => 8 * decoded.paths().count(),
        };
        check_memory(decoded.get_best_path().labels.len() * bytes_per_token + 512 * spans.len())?;
        let list = if options.spans {
            PyList::new(py, spans)?
        } else if options.marginals {
            let mut dicts: Vec<Bound<'py, PyDict>> = Vec::new();
            for token_index in 0..decoded.get_best_path().labels.len() {
                // A copy of the previous dict already has every key, so it is never resized.
                let dict = dicts.last().map_or_else(|| Ok(PyDict::new(py)), |last| last.copy())?;
                let mut entries = self.labels.iter().zip(decoded.get_marginals(token_index));
                entries.try_for_each(|(label, marginal)| dict.set_item(label, marginal))?;
                dicts.push(dict);
            }
            PyList::new(py, dicts)?
        } else if options.path_count.is_some() {
            let paths = decoded
                .paths()
                .map(|path| Ok((self.make_label_list(py, path.labels)?, path.probability)));
            PyList::new(py, paths.collect::<PyResult<Vec<_>>>()?)?
        } else {
            self.make_label_list(py, decoded.get_best_path().labels)?
        };
        Ok(list.into_any())
    }

    /// Returns the best labels or, if `spans` is set, the spans of `text`, which the model's
    /// tokenizer splits.
    pub fn decode_text<'py>(
        &self,
        text: &Bound<'py, PyString>,
        spans: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, options) = (text.py(), DecodeOptions { spans, ..DecodeOptions::default() });
        let (vocabulary, text) = (self.as_inner().get_vocabulary(), text.to_str()?);
        if vocabulary.template.is_none() {
            return Err(PyTypeError::new_err(
                "the model has no template, so it takes a list of tokens with their features, not \
                 a text",
            ));
        }
        // A byte can be a token, which has an entry in each array of the batch.
        check_memory(64 * text.len())?;
        let decode = |batch: &mut Batch| {
            batch.push_text(text, vocabulary.schema.get_tokenizer())?;
            options.decode_batch(&self.tagger, batch, false)
        };
        let mut decoded = py.detach(|| with_scratch_batch(decode)).into_py_result()?;
        self.convert_result(py, options, decoded.remove(0))
    }

    /// Returns the nonzero weights of `table` as `{(source, label): weight}`.
    /// `get_source_id(row_index, previous_label)` gives the id of `source` in `source_names`;
    /// `previous_label` is meaningful only in a transition table.
    fn collect_weights<'py>(
        &self,
        py: Python<'py>,
        table: &Table,
        source_names: &Dictionary,
        get_source_id: fn(usize, usize) -> usize,
    ) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        let (weights, label_count) = (self.as_inner().get_weights(), self.labels.len());
        for row_index in 0..table.get_row_count() {
            let row = table.get_row(row_index);
            for (cell, weight_index) in
                row.iter_entries().filter(|&(_, index)| weights[index] != 0.0)
            {
                let source_id = get_source_id(row_index, cell / label_count);
                let source = format_name(source_names.get(source_id as u32));
                dict.set_item((source, &self.labels[cell % label_count]), weights[weight_index])?;
            }
        }
        Ok(dict)
    }
}

#[pymethods]
impl Model {
    /// Reads the contents of a model file. Errors name `path`, if given.
    #[new]
    #[pyo3(signature = (data, path = None))]
    pub fn new(py: Python<'_>, data: PyBackedBytes, path: Option<PathBuf>) -> PyResult<Self> {
        // A foreign model is parsed into tables of a few times its size.
        check_memory(data.len() * if data.starts_with(b"chaincrf") { 1 } else { 4 })?;
        let tagger = run_on_pool(py, 1, move || {
            Tagger::new(&match path {
                Some(path) => model::Model::from_named_bytes(&path, &data)?,
                None => model::Model::from_bytes(&data)?,
            })
        })?;
        Ok(Self::from_tagger(py, tagger.into_py_result()?))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let (py, model) = (this.py(), this.get());
        (this.get_type(), (model.export(py, "chaincrf")?,)).into_bound_py_any(py)
    }

    pub fn export<'py>(&self, py: Python<'py>, format: &str) -> PyResult<Bound<'py, PyBytes>> {
        let (model, format) = (self.as_inner().clone(), format.parse().into_py_result()?);
        check_memory(estimate_conversion_bytes(&model))?;
        let bytes = run_on_pool(py, 1, move || export_model(&model, format))?.into_py_result()?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn save(&self, py: Python<'_>, path: PathBuf, format: &str) -> PyResult<()> {
        let output_file = prepare_output_file(path)?;
        let exported = self.export(py, format)?;
        let bytes = exported.as_bytes();
        py.detach(|| output_file.write(|writer| writer.write_all(bytes))).into_py_result()
    }

    /// Saves a model that was just trained, and returns the path that it was written to.
    fn save_trained(
        &self,
        py: Python<'_>,
        path: PathBuf,
        format: &str,
        is_partial: bool,
    ) -> PyResult<PathBuf> {
        let (output_file, exported) = (prepare_output_file(path)?, self.export(py, format)?);
        let bytes = exported.as_bytes();
        py.detach(|| output_file.write_trained_model(is_partial, &|writer| writer.write_all(bytes)))
            .into_py_result()
    }

    /// Returns a copy that enforces `scheme`.
    fn with_scheme(&self, py: Python<'_>, scheme: Option<&str>) -> PyResult<Self> {
        let mut model = self.as_inner().clone();
        model.set_scheme(
            scheme.filter(|&name| name != "none").map(str::parse).transpose().into_py_result()?,
        );
        Ok(Self::from_tagger(
            py,
            run_on_pool(py, 1, move || Tagger::new(&model))?.into_py_result()?,
        ))
    }

    pub fn get_labels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, &self.labels)
    }

    fn get_attributes(&self) -> Vec<String> {
        self.as_inner().get_vocabulary().nodes.iter().map(format_name).collect()
    }

    fn get_scheme(&self) -> Option<&str> {
        self.as_inner().get_settings().scheme.map(|scheme| scheme.get_name())
    }

    fn get_template(&self) -> Option<String> {
        let template = self.as_inner().get_vocabulary().template.as_ref()?;
        Some(template.iter_lines().map(|line| format_name(line) + "\n").collect())
    }

    /// Returns the entries of each lexicon, by name.
    fn get_lexicons(&self) -> Vec<(String, Vec<String>)> {
        let lexicons =
            self.as_inner().get_vocabulary().template.iter().flat_map(|it| it.get_lexicons());
        lexicons.map(|it| (it.get_name().into(), it.iter_entries().collect())).collect()
    }

    /// Returns the training settings as JSON.
    fn get_settings(&self) -> String {
        serde_json::Value::from(collect_settings(self.as_inner())).to_string()
    }

    fn takes_rows(&self) -> bool {
        self.format.has_rows
    }

    fn get_state_weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let model = self.as_inner();
        let (table, attributes) =
            (model.get_layout().get_node_table(), &model.get_vocabulary().nodes);
        self.collect_weights(py, table, attributes, |row_index, _| row_index)
    }

    fn get_transition_weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let model = self.as_inner();
        let (table, labels) =
            (model.get_layout().get_transition_table(), &model.get_vocabulary().labels);
        self.collect_weights(py, table, labels, |_, previous_label| previous_label)
    }

    /// Converts `sequence` with this model's input format. An `ItemSequence` is returned as is.
    pub fn convert_sequence<'py>(
        &self,
        sequence: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, ItemSequence>> {
        match sequence.cast::<ItemSequence>() {
            Ok(items) => Ok(items.clone()),
            Err(_) => {
                Bound::new(sequence.py(), ItemSequence::from_object(self.format, 0, sequence)?)
            }
        }
    }

    /// Decodes one sequence on the calling thread.
    #[pyo3(signature = (sequence, allowed = None, marginals = false, path_count = None, spans = false))]
    pub fn decode_sequence<'py>(
        &self,
        sequence: &Bound<'py, PyAny>,
        allowed: Option<&Bound<'py, PyAny>>,
        marginals: bool,
        path_count: Option<usize>,
        spans: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, options) = (sequence.py(), DecodeOptions { marginals, path_count, spans });
        let is_constrained = allowed.is_some();
        let decode_batch = |batch: &Batch| {
            py.detach(|| options.decode_batch(&self.tagger, batch, is_constrained)).into_py_result()
        };
        let mut decoded = match sequence.cast::<ItemSequence>() {
            Ok(items) if !is_constrained => decode_batch(&items.get().batch),
            items => with_scratch_batch(|batch| {
                match items {
                    Ok(items) => batch.clone_from(&items.get().batch),
                    Err(_) => push_sequence(batch, &mut { self.format }, 0, sequence)?,
                }
                if let Some(labels) = allowed {
                    set_labels(batch, &self.make_restricted_mode(), 0, labels)?;
                }
                decode_batch(batch)
            }),
        }?;
        self.convert_result(py, options, decoded.remove(0))
    }

    /// Decodes many sequences in a pipeline. The calling thread converts input batches and
    /// results, while `thread_count - 1` workers decode. The calling thread decodes the last
    /// batch itself, and also any batch that it reads while two per worker are unfinished.
    /// With `gpu_tagger`, only the workers decode, since the GPU backend uses the current pool.
    #[pyo3(signature = (
        examples, is_constrained, marginals, path_count, thread_count, gpu_tagger, spans = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are the arguments of a Python method")]
    fn decode_sequences<'py>(
        &self,
        examples: &Bound<'py, PyAny>,
        is_constrained: bool,
        marginals: bool,
        path_count: Option<usize>,
        thread_count: usize,
        gpu_tagger: Option<&GpuTagger>,
        spans: bool,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, options) = (examples.py(), DecodeOptions { marginals, path_count, spans });
        let label_mode =
            if is_constrained { self.make_restricted_mode() } else { LabelMode::Absent };
        let mut reader = BatchReader::new(examples, self.format, label_mode)?;
        let results = PyList::empty(py);
        let (mut lease, mut pending) = (None, VecDeque::<TaskHandle<(Option<Batch>, _)>>::new());
        let (mut batch, mut free_batches) = (Batch::default(), Vec::new());
        let gpu_tagger = gpu_tagger.and_then(GpuTagger::get_tagger);
        let uses_gpu = gpu_tagger.is_some();
        let worker_count =
            chaincrf::limit_thread_count(thread_count).max(1) - usize::from(!uses_gpu);
        loop {
            let has_more = reader.read_batch(&mut batch)?;
            let unfinished_count = pending
                .iter_mut()
                .map(TaskHandle::is_finished)
                .filter(|finished| !finished)
                .count();
            let is_queue_full = unfinished_count >= 2 * worker_count;
            pending.push_back(if uses_gpu || (has_more && !is_queue_full) {
                let lease = match &lease {
                    Some(lease) => lease,
                    None => &*lease.insert(PoolLease::new(py, worker_count)?),
                };
                let full_batch =
                    std::mem::replace(&mut batch, free_batches.pop().unwrap_or_default());
                let tagger = gpu_tagger.unwrap_or(&self.tagger).clone();
                lease.spawn(move || {
                    let decoded = options.decode_batch(&tagger, &full_batch, is_constrained);
                    (Some(full_batch), decoded)
                })
            } else {
                let decoded =
                    py.detach(|| options.decode_batch(&self.tagger, &batch, is_constrained));
                TaskHandle::from_result((None, decoded))
            });
            let mut must_wait = uses_gpu && is_queue_full;
            while let Some(oldest) = pending.pop_front_if(|task| {
                std::mem::take(&mut must_wait) || !has_more || task.is_finished()
            }) {
                let (used_batch, decoded_sequences) = oldest.join(py)?;
                free_batches.extend(used_batch);
                for decoded in decoded_sequences.into_py_result()? {
                    // With a large `path_count`, converting one batch's results can take seconds.
                    py.check_signals()?;
                    results.append(self.convert_result(py, options, decoded)?)?;
                }
            }
            if !has_more {
                break;
            }
        }
        Ok(results)
    }

    fn compute_log_probability(
        &self,
        sequence: &Bound<'_, PyAny>,
        labels: &Bound<'_, PyAny>,
    ) -> PyResult<f64> {
        let mut batch = self.convert_sequence(sequence)?.get().batch.clone();
        set_labels(&mut batch, &LabelMode::Full, 0, labels)?;
        Ok(sequence.py().detach(|| self.tagger.log_probabilities(&batch)).into_py_result()?[0])
    }
}
