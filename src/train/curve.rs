//! The learning curve of a run, which checkpoints store so that a report can cover a resumed run.

use crate::eval::Report;
use crate::optimiser::driver::training_loop::Progress;

/// The figures of one iteration. A figure that was not computed is NaN.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct CurvePoint {
    pub iteration: u64,
    pub nonzero_count: u64,
    pub objective: f64,
    pub gradient_norm: f64,
    pub dev_accuracy: f64,
    pub dev_f1: f64,
}

impl CurvePoint {
    pub fn new(progress: &Progress<'_>, dev: Option<&Report>) -> Self {
        let entities = dev.and_then(|dev| dev.entities.as_ref());
        Self {
            iteration: progress.iteration as u64,
            nonzero_count: progress.metrics.nonzero_count as u64,
            objective: progress.metrics.objective,
            gradient_norm: progress.metrics.gradient_norm.unwrap_or(f64::NAN),
            dev_accuracy: dev.map_or(f64::NAN, |dev| dev.token_accuracy),
            dev_f1: entities.map_or(f64::NAN, |entities| entities.overall.f1),
        }
    }
}
