//! The operations that the optimisers need from a backend.

use rayon::prelude::*;

use super::{
    DirectionRequest, HistoryUpdate, InferenceBackend, InnerProducts, Penalty, Point, SgdEpoch,
    Transform, TrialEvaluation, TrialStatistics,
};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::{Communicator, Error, Result};

/// The largest sequence weight for which f32 is accurate enough: the weight multiplies the rounding
/// error of the marginals. The CPU backend uses f64 for a sequence with a larger weight.
pub(crate) const MAX_F32_SEQUENCE_WEIGHT: f32 = 1000.0;

/// Checks the `indices` of [`TrainingBackend::set_subset`], for vectors of `len` elements.
pub(crate) fn validate_subset(indices: &[usize], len: usize) -> Result<()> {
    if indices.is_sorted_by(|a, b| a < b) && indices.last().is_none_or(|&last| last < len) {
        return Ok(());
    }
    Err(Error::data(format!("the indices of a subset must be ascending and less than {len}")))
}

/// A slice of a backend's storage, mapped to host memory without conversion.
#[derive(Debug)]
pub enum FloatSliceMut<'a> {
    /// 32-bit elements.
    F32(&'a mut [f32]),
    /// 64-bit elements.
    F64(&'a mut [f64]),
}

impl FloatSliceMut<'_> {
    /// Applies `modify` to the elements as f32. Those of f64 are rounded into a temporary copy.
    pub(crate) fn modify_as_f32(self, modify: impl FnOnce(&mut [f32])) {
        match self {
            Self::F32(values) => modify(values),
            Self::F64(values) => {
                let mut rounded = Vec::from_iter(values.iter().map(|&value| value as f32));
                modify(&mut rounded);
                values
                    .iter_mut()
                    .zip(rounded)
                    .for_each(|(target, value)| *target = f64::from(value));
            }
        }
    }
}

/// A callback that reads or modifies storage mapped to host memory.
pub type HostVisitor<'a> = dyn FnMut(FloatSliceMut<'_>) -> Result<()> + 'a;

/// The weight-sized storage that an optimiser allocates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct VectorUsage {
    /// The number of vectors, including the result.
    pub vector_count: usize,
    /// The number of correction pairs in the history.
    pub pair_count: usize,
}

/// A backend's estimate of the host memory that it allocates for a training run.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct HostMemory {
    /// The bytes of the vectors, the history and any other copy of the weights.
    pub weight_bytes: f64,
    /// The bytes of the batch, whose size depends on the sequences.
    pub batch_bytes: f64,
}

/// Gradients, vector operations and the fused optimiser passes, on one device.
///
/// On one machine, results are bit-identical for any thread count. All vectors passed to one call
/// must have the same length, which must equal the weight count of the batch's layout.
pub trait TrainingBackend: InferenceBackend {
    /// The correction pairs (s, y) of a quasi-Newton method, in indexed slots. A backend may store
    /// them at reduced precision if it computes [`InnerProducts`] from the stored values.
    type History;

    /// Returns the communicator across whose ranks losses and gradients are summed.
    fn get_communicator(&self) -> Communicator {
        Communicator::default()
    }

    /// Estimates the host memory for `usage`, and for a batch of `sequences`.
    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory;

    /// Allocates a vector of `len` zeros.
    fn allocate_vector(&self, len: usize) -> Result<Self::Vector>;

    /// Copies `x` to host memory.
    fn download_vector(&self, x: &Self::Vector) -> Result<Vec<f32>>;

    /// Calls `visitor` once with all elements of `x`, and writes any modifications back.
    fn map_to_host(&self, x: &mut Self::Vector, visitor: &mut HostVisitor<'_>) -> Result<()>;

    /// Like [`Self::map_to_host`], but may call `visitor` several times, with data in a
    /// backend-specific format. Checkpoints store that data.
    fn map_history_to_host(
        &self,
        history: &mut Self::History,
        visitor: &mut HostVisitor<'_>,
    ) -> Result<()>;

    /// Blocks until all work submitted to the device has completed.
    fn wait_for_device(&self) -> Result<()> {
        Ok(())
    }

    /// `y = x`
    fn copy_vector(&self, x: &Self::Vector, y: &mut Self::Vector) -> Result<()>;

    /// `y += a * x`
    fn axpy(&self, a: f64, x: &Self::Vector, y: &mut Self::Vector) -> Result<()>;

    /// `x · y`
    fn dot(&self, x: &Self::Vector, y: &Self::Vector) -> Result<f64>;

    /// Returns the Euclidean norm of `x`.
    fn compute_norm(&self, x: &Self::Vector) -> Result<f64> {
        Ok(self.dot(x, x)?.sqrt())
    }

    /// Replaces each element of `x` with the result of `transform`.
    fn apply_transform(&self, x: &mut Self::Vector, transform: Transform) -> Result<()> {
        self.map_to_host(x, &mut |slice| {
            slice.modify_as_f32(|values| {
                values
                    .par_iter_mut()
                    .with_min_len(1 << 14)
                    .for_each(|it| *it = transform.apply(*it));
            });
            Ok(())
        })
    }

    /// Allocates a history of `slot_count` pairs of vectors, each of `len` elements.
    fn allocate_history(&self, len: usize, slot_count: usize) -> Result<Self::History>;

    /// Selects the subset of `history`: the few weights, at the ascending `indices`, whose pairs
    /// the caller keeps. [`Self::update_history`] returns their values, and
    /// [`Self::compute_direction`] takes their direction. The subset of a new history is empty.
    fn set_subset(&self, history: &mut Self::History, indices: &[usize]) -> Result<()>;

    /// Sets the elements of `x` in the subset of `history` to zero.
    fn clear_subset(&self, history: &Self::History, x: &mut Self::Vector) -> Result<()>;

    /// The fused pass after a gradient evaluation: stores the newest pair in `history`, and
    /// computes the inner products that the next search direction needs.
    fn update_history(
        &self,
        history: &mut Self::History,
        update: &HistoryUpdate<'_, Self::Vector>,
    ) -> Result<InnerProducts>;

    /// The fused pass before a gradient evaluation: writes the search direction to `direction`, and
    /// the first trial point to `trial` as [`Self::compute_trial_point`] does.
    fn compute_direction(
        &self,
        history: &Self::History,
        request: &DirectionRequest<'_, Self::Vector>,
        direction: &mut Self::Vector,
        trial: &mut Self::Vector,
    ) -> Result<TrialStatistics>;

    /// Runs [`Self::compute_direction`], [`Self::compute_gradient`] at the trial point, and
    /// [`Self::update_history`] over `slots` with `request.origin` as the previous point, in one
    /// round trip to the device. A backend without round trips does nothing and returns `None`,
    /// since a rejected trial does not need the later steps.
    fn evaluate_first_trial(
        &self,
        _batch: &mut Self::Batch<'_>,
        _history: &mut Self::History,
        _request: &DirectionRequest<'_, Self::Vector>,
        _direction: &mut Self::Vector,
        _trial: &mut Point<Self::Vector>,
        _slots: &[usize],
    ) -> Result<Option<TrialEvaluation>> {
        Ok(None)
    }

    /// `trial = origin.weights + step_size * direction`. With an L1 penalty, an element is set to
    /// zero unless it has the sign of its weight or, if that weight is zero, the sign opposite to
    /// the pseudo-gradient `v`.
    fn compute_trial_point(
        &self,
        origin: &Point<Self::Vector>,
        direction: &Self::Vector,
        step_size: f64,
        penalty: Penalty,
        trial: &mut Self::Vector,
    ) -> Result<TrialStatistics>;

    /// If `allowed`, [`Self::compute_gradient`], [`Self::compute_hessian_diagonal`] and
    /// [`Self::run_sgd_epoch`] may approximate the marginals of `batch` where that is much faster.
    /// A new batch uses exact marginals.
    fn allow_estimates(&self, _batch: &mut Self::Batch<'_>, _allowed: bool) {}

    /// Lets [`Self::run_sgd_epoch`] on `batch` depart from the exact updates, to run in parallel or
    /// to scale the steps of some weights. Returns the initial learning rate for such epochs with
    /// `batch_size` sequences in an update, or `None` if the backend has only exact ones. The next
    /// gradient ends this permission.
    fn enable_approximate_sgd(
        &self,
        _batch: &mut Self::Batch<'_>,
        _batch_size: usize,
    ) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Returns the weighted sum of −log p(labels | sequence), without penalties, and overwrites
    /// `gradient` with its gradient. Tokens without a single gold label are marginalised over their
    /// candidate labels.
    fn compute_gradient(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &Self::Vector,
        gradient: &mut Self::Vector,
    ) -> Result<f64>;

    /// Overwrites `diagonal` with an estimate of the Hessian's diagonal: for each weight, the
    /// weighted sum of x² P (1 − P) over its occurrences, where x is the attribute value and P is
    /// the marginal probability of the weight's label or label pair at that position.
    fn compute_hessian_diagonal(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &Self::Vector,
        diagonal: &mut Self::Vector,
    ) -> Result<()>;

    /// Runs one epoch of mini-batch SGD. Returns the sum of the mini-batch losses, each evaluated
    /// before its update.
    fn run_sgd_epoch(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &mut Self::Vector,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64>;
}
