//! A data-parallel backend: each rank processes one shard of the corpus, and losses and gradients
//! are summed across ranks.
//!
//! Every rank holds a bit-identical copy of every vector. The scalars that determine an optimiser's
//! control flow are broadcast from the root rank, so that ranks on different hardware cannot
//! diverge.
//!
//! Every training run uses it, so its batches also apply the base weights of a layout.

use super::{
    Capabilities, Decoding, DirectionRequest, FloatSliceMut, HistoryUpdate, HostMemory,
    HostVisitor, InferenceBackend, InnerProducts, Marginals, Paths, Penalty, Point, SgdEpoch,
    TrainingBackend, TrainingBatch, Transform, TrialEvaluation, TrialStatistics, VectorUsage,
};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::communicator::ReduceOp;
use crate::{Communicator, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct DistributedBackend<B> {
    pub(crate) backend: B,
    pub(crate) communicator: Communicator,
}

impl<B: TrainingBackend> DistributedBackend<B> {
    /// Replaces `x` with its sum across ranks, divided by `divisor`.
    fn all_reduce_vector(&self, x: &mut B::Vector, divisor: usize) -> Result<()> {
        if self.communicator.get_rank_count() == 1 {
            return Ok(());
        }
        self.backend.map_to_host(x, &mut |slice| {
            match slice {
                FloatSliceMut::F32(x) => {
                    self.communicator.all_reduce(ReduceOp::Sum, x);
                    x.iter_mut().take_while(|_| divisor > 1).for_each(|x| *x /= divisor as f32);
                }
                FloatSliceMut::F64(x) => {
                    self.communicator.all_reduce(ReduceOp::Sum, x);
                    x.iter_mut().for_each(|x| *x /= divisor as f64);
                }
            }
            Ok(())
        })
    }

    /// Replaces the floating-point fields of `trial` with the root rank's.
    fn broadcast_trial(&self, trial: TrialStatistics) -> TrialStatistics {
        let [predicted_change, l1_norm, squared_norm] = self.communicator.broadcast_from_root([
            trial.predicted_change,
            trial.l1_norm,
            trial.squared_norm,
        ]);
        TrialStatistics { predicted_change, l1_norm, squared_norm, ..trial }
    }
}

impl<B: TrainingBackend> InferenceBackend for DistributedBackend<B> {
    type Vector = B::Vector;
    type Batch<'a> = TrainingBatch<'a, B>;

    fn get_name(&self) -> &'static str {
        self.backend.get_name()
    }

    fn describe_device(&self) -> String {
        match self.communicator.get_rank_count() {
            1 => self.backend.describe_device(),
            rank_count => {
                format!("{rank_count} ranks; rank 0 uses {}", self.backend.describe_device())
            }
        }
    }

    fn get_capabilities(&self) -> Capabilities {
        self.backend.get_capabilities()
    }

    fn upload_vector(&self, values: &[f32]) -> Result<B::Vector> {
        self.backend.upload_vector(values)
    }

    fn prepare_batch<'a>(
        &self,
        layout: &'a Layout,
        sequences: &'a Sequences,
    ) -> Result<Self::Batch<'a>> {
        TrainingBatch::new(&self.backend, layout, sequences)
    }

    fn compute_marginals(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &B::Vector,
        decoding: Decoding,
    ) -> Result<Marginals> {
        let (batch, weights) = batch.bind_weights(&self.backend, weights)?;
        self.backend.compute_marginals(batch, weights, decoding)
    }

    fn run_viterbi(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &B::Vector,
        decoding: Decoding,
    ) -> Result<Paths> {
        let (batch, weights) = batch.bind_weights(&self.backend, weights)?;
        self.backend.run_viterbi(batch, weights, decoding)
    }
}

impl<B: TrainingBackend> TrainingBackend for DistributedBackend<B> {
    type History = B::History;

    fn get_communicator(&self) -> Communicator {
        self.communicator
    }

    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory {
        self.backend.estimate_host_memory(layout, sequences, usage)
    }

    fn allocate_vector(&self, len: usize) -> Result<B::Vector> {
        self.backend.allocate_vector(len)
    }

    fn download_vector(&self, x: &B::Vector) -> Result<Vec<f32>> {
        self.backend.download_vector(x)
    }

    fn map_to_host(&self, x: &mut B::Vector, visitor: &mut HostVisitor<'_>) -> Result<()> {
        self.backend.map_to_host(x, visitor)
    }

    fn wait_for_device(&self) -> Result<()> {
        self.backend.wait_for_device()
    }

    fn copy_vector(&self, x: &B::Vector, y: &mut B::Vector) -> Result<()> {
        self.backend.copy_vector(x, y)
    }

    fn axpy(&self, a: f64, x: &B::Vector, y: &mut B::Vector) -> Result<()> {
        self.backend.axpy(a, x, y)
    }

    fn dot(&self, x: &B::Vector, y: &B::Vector) -> Result<f64> {
        Ok(self.communicator.broadcast_from_root(self.backend.dot(x, y)?))
    }

    fn apply_transform(&self, x: &mut B::Vector, transform: Transform) -> Result<()> {
        self.backend.apply_transform(x, transform)
    }

    fn allocate_history(&self, len: usize, slot_count: usize) -> Result<B::History> {
        self.backend.allocate_history(len, slot_count)
    }

    fn set_subset(&self, history: &mut B::History, indices: &[usize]) -> Result<()> {
        self.backend.set_subset(history, indices)
    }

    fn clear_subset(&self, history: &B::History, x: &mut B::Vector) -> Result<()> {
        self.backend.clear_subset(history, x)
    }

    fn map_history_to_host(
        &self,
        history: &mut B::History,
        visitor: &mut HostVisitor<'_>,
    ) -> Result<()> {
        self.backend.map_history_to_host(history, visitor)
    }

    fn update_history(
        &self,
        history: &mut B::History,
        update: &HistoryUpdate<'_, B::Vector>,
    ) -> Result<InnerProducts> {
        let mut products = self.backend.update_history(history, update)?;
        self.communicator.broadcast_slice(0, &mut products.pairs);
        self.communicator.broadcast_slice(0, &mut products.subset);
        Ok(InnerProducts { v_v: self.communicator.broadcast_from_root(products.v_v), ..products })
    }

    fn compute_direction(
        &self,
        history: &B::History,
        request: &DirectionRequest<'_, B::Vector>,
        direction: &mut B::Vector,
        trial: &mut B::Vector,
    ) -> Result<TrialStatistics> {
        Ok(self
            .broadcast_trial(self.backend.compute_direction(history, request, direction, trial)?))
    }

    fn evaluate_first_trial(
        &self,
        batch: &mut Self::Batch<'_>,
        history: &mut B::History,
        request: &DirectionRequest<'_, B::Vector>,
        direction: &mut B::Vector,
        trial: &mut Point<B::Vector>,
        slots: &[usize],
    ) -> Result<Option<TrialEvaluation>> {
        // Between the steps, several ranks must sum the gradient, and base weights must be added.
        match self.communicator.get_rank_count() {
            1 if !batch.has_base_weights() => self.backend.evaluate_first_trial(
                &mut batch.inner,
                history,
                request,
                direction,
                trial,
                slots,
            ),
            _ => Ok(None),
        }
    }

    fn compute_trial_point(
        &self,
        origin: &Point<B::Vector>,
        direction: &B::Vector,
        step_size: f64,
        penalty: Penalty,
        trial: &mut B::Vector,
    ) -> Result<TrialStatistics> {
        Ok(self.broadcast_trial(
            self.backend.compute_trial_point(origin, direction, step_size, penalty, trial)?,
        ))
    }

    fn allow_estimates(&self, batch: &mut Self::Batch<'_>, allowed: bool) {
        self.backend.allow_estimates(&mut batch.inner, allowed);
    }

    fn enable_approximate_sgd(
        &self,
        batch: &mut Self::Batch<'_>,
        batch_size: usize,
    ) -> Result<Option<f64>> {
        let rate = self.backend.enable_approximate_sgd(&mut batch.inner, batch_size)?;
        Ok(rate.map(|rate| self.communicator.broadcast_from_root(rate)))
    }

    fn compute_gradient(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &B::Vector,
        gradient: &mut B::Vector,
    ) -> Result<f64> {
        let (batch, weights) = batch.bind_weights(&self.backend, weights)?;
        let loss = self.backend.compute_gradient(batch, weights, gradient)?;
        self.all_reduce_vector(gradient, 1)?;
        Ok(self.communicator.all_reduce_sum(loss))
    }

    fn compute_hessian_diagonal(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &B::Vector,
        diagonal: &mut B::Vector,
    ) -> Result<()> {
        let (batch, weights) = batch.bind_weights(&self.backend, weights)?;
        self.backend.compute_hessian_diagonal(batch, weights, diagonal)?;
        self.all_reduce_vector(diagonal, 1)
    }

    /// Runs SGD on each rank's shard, then averages `weights` across ranks.
    fn run_sgd_epoch(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &mut B::Vector,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64> {
        let is_empty = epoch.order.is_empty();
        let loss =
            if is_empty { 0.0 } else { batch.run_sgd_epoch(&self.backend, weights, epoch)? };
        self.all_reduce_vector(weights, self.communicator.get_rank_count())?;
        Ok(self.communicator.all_reduce_sum(loss))
    }
}
