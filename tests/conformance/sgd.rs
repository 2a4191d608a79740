//! Compares SGD epochs with the same updates applied one at a time to a dense vector.

use chaincrf::Result;
use chaincrf::backend::{InferenceBackend, Scalar, SgdEpoch, SgdStep, TrainingBackend};
use chaincrf::model::ModelKind;
use chaincrf::random::Random;

use crate::case::{Case, CaseConfig, CellPattern, flatten_sequences, generate_mixed_lengths};
use crate::outputs::{
    assert_all_near, assert_near, download_f64, get_base_tolerance, unwrap_or_skip_unsupported,
    upload_f64,
};

/// An epoch that owns its order and steps.
pub struct SgdSchedule {
    order: Vec<u32>,
    batch_size: usize,
    steps: Vec<SgdStep>,
    radius: Option<f64>,
}

impl SgdSchedule {
    /// Covers all but two sequences, with learning rates small enough not to amplify rounding
    /// errors.
    pub fn new(case: &Case, batch_size: usize, decay: f64, radius: Option<f64>) -> Self {
        let mut order: Vec<_> = (0..case.data.len() as u32).collect();
        Random::new(3, 0).shuffle(&mut order);
        order.truncate(order.len() - 2);
        let make_step =
            |index| SgdStep { learning_rate: 0.05 / (batch_size + index / 8) as f64, decay };
        let steps = (0..order.len().div_ceil(batch_size)).map(make_step).collect();
        Self { order, batch_size, steps, radius }
    }

    /// Runs two epochs on one batch. Returns the summed loss and the final weights.
    pub fn run_two_epochs<B: TrainingBackend>(
        &self,
        backend: &B,
        case: &Case,
    ) -> Result<(f64, Vec<f64>)> {
        let Self { ref order, batch_size, ref steps, radius } = *self;
        let epoch = SgdEpoch { order, batch_size, steps, radius };
        let mut batch = backend.prepare_batch(&case.layout, &case.sequences)?;
        let mut weights = upload_f64(backend, &case.weights);
        let first_loss = backend.run_sgd_epoch(&mut batch, &mut weights, &epoch)?;
        let second_loss = backend.run_sgd_epoch(&mut batch, &mut weights, &epoch)?;
        Ok((first_loss + second_loss, download_f64(backend, &weights)))
    }

    fn run_dense_reference(&self, case: &Case) -> (f64, Vec<f64>) {
        let (mut loss, mut weights) = (0.0, case.weights.clone());
        let mut gradient = weights.clone();
        let epoch = self.order.chunks(self.batch_size).zip(&self.steps);
        for (mini_batch, step) in epoch.clone().chain(epoch) {
            let mini_batch: Vec<_> = mini_batch
                .iter()
                .map(|&sequence_index| case.data[sequence_index as usize].clone())
                .collect();
            let mini_batch = flatten_sequences(&case.config, &mini_batch);
            let mut batch = Scalar.prepare_batch(&case.layout, &mini_batch).unwrap();
            loss += Scalar.compute_gradient(&mut batch, &weights, &mut gradient).unwrap();
            for (w, g) in weights.iter_mut().zip(&gradient) {
                *w = step.decay * *w - step.learning_rate * g;
            }
            let norm = weights.iter().map(|w| w * w).sum::<f64>().sqrt();
            if let Some(radius) = self.radius.filter(|&radius| norm > radius) {
                weights.iter_mut().for_each(|w| *w *= radius / norm);
            }
        }
        (loss, weights)
    }
}

fn check_sgd(
    backends: &[impl TrainingBackend],
    config: CaseConfig,
    batch_size: usize,
    decay: f64,
    radius: Option<f64>,
) {
    let case =
        Case::new(CaseConfig { attribute_count: 40, ..config }, &generate_mixed_lengths(43, 12));
    let schedule = SgdSchedule::new(&case, batch_size, decay, radius);
    let (loss, weights) = schedule.run_dense_reference(&case);
    for backend in backends {
        let Some(actual) =
            unwrap_or_skip_unsupported(backend, &case, schedule.run_two_epochs(backend, &case))
        else {
            continue;
        };
        let context = format!(
            "{}, batches of {batch_size}, decay {decay}, radius {radius:?}, {config:?}",
            backend.describe_device()
        );
        // The learning rates sum to a small constant, so the error in the weights is a small
        // multiple of the error in a gradient.
        let base_tolerance = 4.0 * get_base_tolerance(backend, &case);
        assert_near(format_args!("{context}: loss"), actual.0, loss, base_tolerance * (1.0 + loss));
        let tolerance = |index: usize| base_tolerance * (1.0 + weights[index].abs());
        assert_all_near(format_args!("{context}: weights"), &actual.1, &weights, tolerance);
    }
}

pub fn sgd_matches_dense_updates(backends: &[impl TrainingBackend]) {
    for batch_size in [1, 3, 16, 100] {
        for config in [
            CaseConfig::with_defaults(2),
            CaseConfig {
                nodes: CellPattern::Seen,
                has_boundaries: false,
                ..CaseConfig::with_defaults(22)
            },
            CaseConfig {
                edges: CellPattern::None,
                transitions: CellPattern::Seen,
                ..CaseConfig::with_all_options(9)
            },
            CaseConfig::with_all_options(5),
            CaseConfig { dense_attribute_count: 10, ..CaseConfig::with_all_options(3) },
        ] {
            check_sgd(backends, config, batch_size, 0.99, None);
        }
    }
    check_sgd(backends, CaseConfig::with_defaults(1), 4, 0.99, None);
    check_sgd(backends, CaseConfig::with_defaults(33), 4, 1.0, None);
    check_sgd(
        backends,
        CaseConfig { kind: ModelKind::Memm, ..CaseConfig::with_defaults(7) },
        4,
        0.99,
        None,
    );
    check_sgd(
        backends,
        CaseConfig { node_offset: 60.0, arc_offset: 60.0, ..CaseConfig::with_defaults(3) },
        4,
        1.0,
        None,
    );
}

pub fn sgd_applies_projection_and_decay(backends: &[impl TrainingBackend]) {
    for config in [CaseConfig::with_defaults(7), CaseConfig::with_all_options(3)] {
        for batch_size in [1, 5] {
            // Radii for which the projection is active at every update, only initially, and never.
            for radius in [0.05, 3.0, 1e3] {
                check_sgd(backends, config, batch_size, 0.99, Some(radius));
            }
            // The product of an epoch's decays underflows f32, so a lazy scale must be applied to
            // the weights during the epoch.
            check_sgd(backends, config, batch_size, 0.05, None);
            check_sgd(backends, config, batch_size, 0.5, Some(0.1));
        }
    }
}
