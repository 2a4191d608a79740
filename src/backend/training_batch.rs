//! A batch whose passes run at `base + x`, for a layout with base weights.
//!
//! The optimisers minimise loss(base + x) + penalty(x) over x, so the penalty is centred on `base`
//! although no optimiser or kernel knows of it.

use super::{SgdEpoch, SgdStep, TrainingBackend};
use crate::Result;
use crate::corpus::Sequences;
use crate::model::Layout;

/// The weight decay of consecutive SGD updates is applied at once when its product falls below
/// this.
const MIN_DEFERRED_DECAY: f64 = 0.99;

pub(crate) struct TrainingBatch<'a, B: TrainingBackend> {
    pub(super) inner: B::Batch<'a>,
    /// The base weights, and a buffer for `base + x`.
    base: Option<[B::Vector; 2]>,
}

impl<'a, B: TrainingBackend> TrainingBatch<'a, B> {
    pub(super) fn new(backend: &B, layout: &'a Layout, sequences: &'a Sequences) -> Result<Self> {
        let base = match layout.get_base_weights() {
            Some(base) => {
                Some([backend.upload_vector(base)?, backend.allocate_vector(base.len())?])
            }
            None => None,
        };
        Ok(Self { inner: backend.prepare_batch(layout, sequences)?, base })
    }

    pub(super) fn has_base_weights(&self) -> bool {
        self.base.is_some()
    }

    /// Returns the backend's batch, and the weights `base + x` at which to run a pass.
    pub(super) fn bind_weights<'s>(
        &'s mut self,
        backend: &B,
        x: &'s B::Vector,
    ) -> Result<(&'s mut B::Batch<'a>, &'s B::Vector)> {
        let Some([base, weights]) = &mut self.base else { return Ok((&mut self.inner, x)) };
        backend.copy_vector(base, weights)?;
        backend.axpy(1.0, x, weights)?;
        Ok((&mut self.inner, weights))
    }

    /// Runs `epoch` on `x`. A backend decays weights towards zero rather than towards `base`, so
    /// with base weights it runs groups of updates without decay, and `x` decays between groups.
    pub(super) fn run_sgd_epoch(
        &mut self,
        backend: &B,
        x: &mut B::Vector,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64> {
        let Some([base, weights]) = &mut self.base else {
            return backend.run_sgd_epoch(&mut self.inner, x, epoch);
        };
        let (mut loss, mut start, mut decay, mut steps) = (0.0, 0, 1.0, Vec::new());
        for (index, step) in epoch.steps.iter().enumerate() {
            steps.push(SgdStep { decay: 1.0, ..*step });
            decay *= step.decay;
            if decay >= MIN_DEFERRED_DECAY && index + 1 < epoch.steps.len() {
                continue;
            }
            let end = epoch.order.len().min((index + 1) * epoch.batch_size);
            let group =
                SgdEpoch { order: &epoch.order[start..end], steps: &steps, radius: None, ..*epoch };
            backend.copy_vector(base, weights)?;
            backend.axpy(1.0, x, weights)?;
            loss += backend.run_sgd_epoch(&mut self.inner, weights, &group)?;
            backend.axpy(-1.0, base, weights)?;
            backend.copy_vector(weights, x)?;
            backend.axpy(decay - 1.0, weights, x)?;
            (start, decay) = (end, 1.0);
            steps.clear();
        }
        Ok(loss)
    }
}
