//! The native part of `chaincrf.Lattice`, which has validated the shapes and the lengths.

use chaincrf::Error;
use chaincrf::decode::{self, Request, ScoreScratch};
use chaincrf::labels::Constraints;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::convert::check_memory;
use crate::error::IntoPyResult;
use crate::thread_pool::run_on_pool;

/// The number of scores that are copied and decoded between two checks for signals. The copy stays
/// in the CPU cache.
const GROUP_SCORES: usize = 1 << 15;

#[pyclass(frozen, module = "chaincrf._native")]
pub struct ScoreDecoder(decode::ScoreDecoder);

impl ScoreDecoder {
    /// Calls `decode` without the GIL for each sequence, with its index and its `[T, Y]` scores.
    /// `scores` is a contiguous `[batch, time, Y]` array.
    fn map_sequences<T: Send>(
        &self,
        py: Python<'_>,
        scores: &PyBuffer<f32>,
        lengths: &[usize],
        decode: impl Fn(usize, &[f32], &mut ScoreScratch) -> chaincrf::Result<T> + Sync,
    ) -> PyResult<Vec<T>> {
        let label_count = self.0.get_label_count();
        let values = scores.as_slice_ptr();
        let values = values.ok_or_else(|| PyValueError::new_err("scores must be contiguous"))?;
        let stride = values.len() / lengths.len().max(1);
        let group_len = (GROUP_SCORES / stride.max(1)).max(1);
        let (mut results, mut scratch) = (Vec::new(), ScoreScratch::default());
        let mut group_scores = Vec::new();
        for group_lengths in lengths.chunks(group_len) {
            py.check_signals()?;
            check_memory(size_of::<f32>() * stride)?;
            // SAFETY: `scores` keeps the values allocated. The slice is used only for this copy,
            // and `Lattice` requires that no other thread writes to `scores` during a call.
            let values = unsafe { values.as_ref() };
            values[results.len() * stride..][..group_lengths.len() * stride]
                .clone_into(&mut group_scores);
            let decode_group = || {
                for (offset, length) in group_lengths.iter().enumerate() {
                    let scores = &group_scores[offset * stride..][..length * label_count];
                    let result = decode(results.len(), scores, &mut scratch);
                    results.push(result.map_err(|mut error| {
                        if let Error::Sequence { sequence_index, .. } = &mut error {
                            *sequence_index = results.len();
                        }
                        error
                    })?);
                }
                Ok(())
            };
            py.detach(decode_group).into_py_result()?;
        }
        Ok(results)
    }
}

#[pymethods]
impl ScoreDecoder {
    #[new]
    fn new(
        py: Python<'_>,
        transitions: PyBuffer<f32>,
        start: PyBuffer<f32>,
        end: PyBuffer<f32>,
        labels: Vec<String>,
        scheme: Option<&str>,
    ) -> PyResult<Self> {
        let build_constraints = |scheme: &str| {
            Constraints::from_scheme(scheme.parse()?, labels.iter().map(String::as_bytes))
        };
        let constraints = scheme.map(build_constraints).transpose().into_py_result()?;
        let (transitions, start, end) =
            (transitions.to_vec(py)?, start.to_vec(py)?, end.to_vec(py)?);
        let create =
            move || decode::ScoreDecoder::new(&transitions, &start, &end, constraints.as_ref());
        Ok(Self(run_on_pool(py, 1, create)?.into_py_result()?))
    }

    fn find_best_paths(
        &self,
        py: Python<'_>,
        scores: PyBuffer<f32>,
        lengths: Vec<usize>,
    ) -> PyResult<Vec<Vec<u32>>> {
        self.map_sequences(py, &scores, &lengths, |_, scores, scratch| {
            Ok(self.0.decode(scores, &Request::default(), scratch)?.get_best_path().labels.to_vec())
        })
    }

    /// Returns the paths of each sequence, with their log probabilities.
    #[expect(clippy::type_complexity, reason = "PyO3 converts this type to the Python result")]
    fn find_nbest_paths(
        &self,
        py: Python<'_>,
        scores: PyBuffer<f32>,
        lengths: Vec<usize>,
        path_count: usize,
    ) -> PyResult<Vec<Vec<(Vec<u32>, Option<f64>)>>> {
        let request = Request { paths: path_count, probabilities: true, ..Request::default() };
        self.map_sequences(py, &scores, &lengths, |_, scores, scratch| {
            let paths = self.0.decode(scores, &request, scratch)?.paths();
            Ok(paths.map(|path| (path.labels.to_vec(), path.log_probability)).collect())
        })
    }

    /// Returns the bytes of an f32 array with the shape of `scores`.
    fn compute_marginals<'py>(
        &self,
        py: Python<'py>,
        scores: PyBuffer<f32>,
        lengths: Vec<usize>,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        check_memory(2 * scores.len_bytes())?;
        let request = Request { marginals: true, ..Request::default() };
        let marginals = self.map_sequences(py, &scores, &lengths, |index, scores, scratch| {
            let decoded = self.0.decode(scores, &request, scratch)?;
            Ok(Vec::from_iter((0..lengths[index]).map(|t| decoded.get_marginals(t))).concat())
        })?;
        let stride = scores.item_count() / lengths.len().max(1);
        PyByteArray::new_with(py, scores.len_bytes(), |bytes| {
            for (output, marginals) in
                bytes.as_chunks_mut().0.chunks_mut(stride.max(1)).zip(marginals)
            {
                output
                    .iter_mut()
                    .zip(marginals)
                    .for_each(|(output, it)| *output = it.to_ne_bytes());
            }
            Ok(())
        })
    }

    fn compute_log_probabilities(
        &self,
        py: Python<'_>,
        scores: PyBuffer<f32>,
        lengths: Vec<usize>,
        paths: Vec<Vec<u32>>,
    ) -> PyResult<Vec<f64>> {
        self.map_sequences(py, &scores, &lengths, |index, scores, scratch| {
            self.0.compute_log_probability(scores, &paths[index], scratch)
        })
    }
}
