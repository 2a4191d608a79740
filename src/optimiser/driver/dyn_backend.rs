//! A type-erased backend, so that the training loop and its callers are compiled once rather than
//! once per backend.

use super::factory::create_generic_optimiser;
use crate::backend::{Capabilities, HostMemory, InferenceBackend, TrainingBackend, VectorUsage};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{Optimiser, Problem};
use crate::{Communicator, Result};

/// The dyn-compatible methods of [`TrainingBackend`], and the operations that need its associated
/// types.
pub(crate) trait DynBackend {
    fn get_name(&self) -> &'static str;

    fn describe_device(&self) -> String;

    fn get_capabilities(&self) -> Capabilities;

    fn get_communicator(&self) -> Communicator;

    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory;

    /// Returns the loss of `problem` at `weights`, without penalties.
    fn compute_loss(&self, problem: &Problem<'_>, weights: &[f32]) -> Result<f64>;

    /// Calls [`create_generic_optimiser`] with this backend.
    fn create_generic_optimiser<'a>(
        &'a self,
        problem: Problem<'a>,
        chunks: Option<&'a Sequences>,
        options: &Options,
        statistics: &'a ScaleStatistics,
    ) -> Result<Box<dyn Optimiser + 'a>>;
}

impl<B: TrainingBackend> DynBackend for B {
    fn get_name(&self) -> &'static str {
        InferenceBackend::get_name(self)
    }

    fn describe_device(&self) -> String {
        InferenceBackend::describe_device(self)
    }

    fn get_capabilities(&self) -> Capabilities {
        InferenceBackend::get_capabilities(self)
    }

    fn get_communicator(&self) -> Communicator {
        TrainingBackend::get_communicator(self)
    }

    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory {
        TrainingBackend::estimate_host_memory(self, layout, sequences, usage)
    }

    fn compute_loss(&self, problem: &Problem<'_>, weights: &[f32]) -> Result<f64> {
        let mut batch = self.prepare_batch(problem.layout, problem.sequences)?;
        self.compute_gradient(
            &mut batch,
            &self.upload_vector(weights)?,
            &mut self.allocate_vector(weights.len())?,
        )
    }

    fn create_generic_optimiser<'a>(
        &'a self,
        problem: Problem<'a>,
        chunks: Option<&'a Sequences>,
        options: &Options,
        statistics: &'a ScaleStatistics,
    ) -> Result<Box<dyn Optimiser + 'a>> {
        create_generic_optimiser(self, problem, chunks, options, statistics)
    }
}
