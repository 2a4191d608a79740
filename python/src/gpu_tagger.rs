//! The `GpuTagger` class: a model that is resident on a GPU.

use std::sync::Arc;

use chaincrf::decode::Tagger;
use pyo3::prelude::*;

use crate::error::IntoPyResult;
use crate::model::Model;
use crate::thread_pool::run_on_pool;

#[pyclass(frozen, module = "chaincrf._native")]
pub struct GpuTagger {
    tagger: Arc<Tagger>,
    /// The process that opened the device. A forked child lacks the driver's threads.
    process_id: u32,
}

#[cfg(feature = "gpu")]
fn upload_tagger(tagger: Tagger, device: Option<usize>) -> chaincrf::Result<Tagger> {
    use chaincrf::backend::gpu::{Gpu, Options};
    tagger.with_backend(Gpu::open(&Options { device, allow_software: true, ..Options::default() })?)
}

#[cfg(not(feature = "gpu"))]
fn upload_tagger(_: Tagger, _: Option<usize>) -> chaincrf::Result<Tagger> {
    Err(chaincrf::Error::Device("this build has no GPU backend".into()))
}

#[pymethods]
impl GpuTagger {
    #[new]
    fn new(py: Python<'_>, model: &Model, device: Option<usize>) -> PyResult<Self> {
        let model = model.as_inner().clone();
        let tagger = run_on_pool(py, 1, move || upload_tagger(Tagger::new(&model)?, device))?;
        Ok(Self { tagger: Arc::new(tagger.into_py_result()?), process_id: std::process::id() })
    }
}

impl GpuTagger {
    /// Returns `None` in a forked child.
    pub fn get_tagger(&self) -> Option<&Arc<Tagger>> {
        (self.process_id == std::process::id()).then_some(&self.tagger)
    }
}

impl Drop for GpuTagger {
    fn drop(&mut self) {
        // Closing the device in a forked child would wait for threads that do not exist.
        if self.get_tagger().is_none() {
            std::mem::forget(self.tagger.clone());
        }
    }
}
