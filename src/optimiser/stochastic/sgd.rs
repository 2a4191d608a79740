//! SGD with an L2 penalty, after Pegasos (Shalev-Shwartz, Singer and Srebro, 2007).
//!
//! With `lambda = l2 / N`, the update for the k-th sequence seen is
//!
//! ```text
//! w = (1 - eta lambda) w - eta gradient,      eta = eta0 / (1 + lambda eta0 k)
//! ```
//!
//! followed by projection onto the ball `|w|² <= F(0) / l2`, which contains the optimum because the
//! objective `F` is strongly convex. The result is the weights of the epoch with the lowest
//! objective.

use super::calibration::calibrate_learning_rate;
use crate::backend::{Penalty, Point, SgdEpoch, SgdStep, TrainingBackend, Transform};
use crate::optimiser::core::options::{Algorithm, Options};
use crate::optimiser::core::state_visitor::{StateVisitor, keys};
use crate::optimiser::core::{Iteration, IterationOutcome, MemoryUsage, Optimiser, Problem};
use crate::{Error, Parameter, Result};

/// The default number of sequences in a calibration trial.
pub(super) const DEFAULT_CALIBRATION_SAMPLES: usize = 1000;

/// On the CPU, a mini-batch has about one token per label, and at least this many tokens in `auto`,
/// provided that an epoch still has `MIN_UPDATES_PER_EPOCH` updates.
const MIN_BATCH_TOKENS: usize = 48;
const MIN_UPDATES_PER_EPOCH: usize = 64;

/// On a GPU, an update has about the latency of a full pass over 50,000 tokens. So `auto`, whose
/// later passes make up for a coarse start, takes this many tokens in an update, within a range of
/// updates per epoch.
const GPU_BATCH_TOKENS: usize = 2400;
const GPU_UPDATES_PER_EPOCH: std::ops::RangeInclusive<usize> = 40..=1024;

/// Converts learning rates into the update steps of an epoch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Schedule {
    /// The L2 penalty per sequence.
    pub(super) lambda: f64,
    pub(crate) batch_size: usize,
}

impl Schedule {
    /// Returns the maximum learning rate, at which weight decay alone cannot overshoot zero.
    pub(crate) fn get_max_rate(self) -> f64 {
        0.5 / self.lambda
    }

    /// Rejects an `options.eta` so large that weight decay would flip the signs of the weights.
    pub(super) fn validate_rate(options: &Options, lambda: f64) -> Result<()> {
        match options.eta {
            Some(eta) if eta * lambda >= 1.0 => Err(Error::setting(
                Parameter::Eta,
                format!(
                    "must be less than the sequence count / l2, which is {}, but is {eta}",
                    lambda.recip()
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Returns the update steps for `sequence_count` sequences. The k-th sequence has the learning
    /// rate `get_rate(k)`.
    pub(super) fn build_steps(
        self,
        sequence_count: usize,
        get_rate: &dyn Fn(usize) -> f64,
    ) -> Vec<SgdStep> {
        let make_step = |k: usize| {
            let (learning_rate, batch_len) = (get_rate(k), self.batch_size.min(sequence_count - k));
            SgdStep {
                learning_rate,
                decay: (1.0 - learning_rate * self.lambda).powf(batch_len as f64).max(1e-3),
            }
        };
        (0..sequence_count).step_by(self.batch_size).map(make_step).collect()
    }
}

/// Returns the number of sequences per update. On the CPU, a small batch amortises the fixed cost of
/// an update, which grows with the label count. `auto` runs few epochs, so it uses the smallest such
/// batch. On a GPU, `sgd` uses the largest batch that leaves several hundred updates per epoch, up
/// to a size beyond which the frequent attributes force a much lower learning rate.
pub(super) fn choose_batch_size(
    backend: &impl TrainingBackend,
    problem: &Problem<'_>,
    options: &Options,
) -> usize {
    let sequence_count = problem.sequences.len();
    let batch_size_for = |token_count: usize| {
        (token_count * sequence_count)
            .div_ceil(problem.sequences.get_token_count())
            .min(sequence_count / MIN_UPDATES_PER_EPOCH)
    };
    let label_count = problem.layout.get_label_count();
    let is_sgd = options.algorithm == Algorithm::Sgd;
    options.batch_size.unwrap_or(
        match (backend.get_capabilities().prefers_large_sgd_batches, is_sgd) {
            (true, true) => (sequence_count / 512).clamp(1, 128),
            (true, false) => {
                let (min_updates, max_updates) = GPU_UPDATES_PER_EPOCH.into_inner();
                let update_count = problem.sequences.get_token_count() / GPU_BATCH_TOKENS;
                sequence_count.div_ceil(update_count.clamp(min_updates, max_updates)).max(1)
            }
            (false, true) => (sequence_count / 1024).clamp(1, 8).max(batch_size_for(label_count)),
            (false, false) => batch_size_for(label_count.max(MIN_BATCH_TOKENS)).max(1),
        },
    )
}

/// The weights and epoch counter of mini-batch SGD, shared by `sgd` and `auto`.
pub(crate) struct SgdState<'a, B: TrainingBackend> {
    pub(crate) backend: &'a B,
    pub(crate) batch: B::Batch<'a>,
    problem: Problem<'a>,
    penalty: Penalty,
    seed: u64,
    pub(crate) schedule: Schedule,
    /// The weights, with a zero gradient. Their norms are computed by a step of length 0 from this
    /// point.
    pub(crate) point: Point<B::Vector>,
    /// The output buffer of that step.
    scratch: B::Vector,
    pub(crate) epoch_count: usize,
}

impl<'a, B: TrainingBackend> SgdState<'a, B> {
    pub(crate) fn new(backend: &'a B, problem: Problem<'a>, options: &Options) -> Result<Self> {
        let (weight_count, penalty) = (problem.layout.get_weight_count(), options.get_penalty());
        let lambda =
            penalty.l2 / backend.get_communicator().all_reduce_sum(problem.sequences.len()) as f64;
        Schedule::validate_rate(options, lambda)?;
        Ok(Self {
            backend,
            batch: backend.prepare_batch(problem.layout, problem.sequences)?,
            problem,
            penalty,
            seed: options.seed,
            schedule: Schedule {
                lambda,
                batch_size: choose_batch_size(backend, &problem, options),
            },
            point: Point {
                weights: problem.allocate_initial_weights(backend)?,
                gradient: backend.allocate_vector(weight_count)?,
            },
            scratch: backend.allocate_vector(weight_count)?,
            epoch_count: 0,
        })
    }

    pub(crate) fn calibrate_learning_rate(
        &mut self,
        options: &Options,
        sample_count: usize,
    ) -> Result<f64> {
        calibrate_learning_rate(
            self.backend,
            &mut self.batch,
            &self.problem,
            options,
            sample_count,
            self.schedule,
        )
    }

    pub(crate) fn get_sequence_count(&self) -> usize {
        self.problem.sequences.len()
    }

    pub(crate) fn into_parts(self) -> (&'a B, B::Batch<'a>, Point<B::Vector>) {
        (self.backend, self.batch, self.point)
    }

    pub(crate) fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        visitor.visit_backend_vector(keys::WEIGHTS, self.backend, &mut self.point.weights)?;
        visitor.visit_epoch_count(&mut self.epoch_count)
    }

    /// Runs one shuffled pass. The k-th sequence since the start of training has the learning rate
    /// `get_rate(k)`.
    pub(crate) fn run_epoch(&mut self, get_rate: &dyn Fn(f64) -> f64) -> Result<Iteration> {
        let (communicator, sequence_count) =
            (self.backend.get_communicator(), self.get_sequence_count());
        let squared_radius = self.problem.compute_zero_weight_loss(communicator) / self.penalty.l2;
        let radius =
            (squared_radius > 0.0 && squared_radius.is_finite()).then(|| squared_radius.sqrt());
        let (mut seen_count, mut loss, mut last_rate) =
            (self.epoch_count * sequence_count, 0.0, None);
        for order in self.problem.shuffle_in_segments(self.seed, self.epoch_count, communicator) {
            let steps =
                self.schedule.build_steps(order.len(), &|k| get_rate((seen_count + k) as f64));
            let epoch = SgdEpoch {
                order: &order,
                batch_size: self.schedule.batch_size,
                steps: &steps,
                radius,
            };
            loss += self.backend.run_sgd_epoch(&mut self.batch, &mut self.point.weights, &epoch)?;
            seen_count += order.len();
            last_rate = steps.last().map(|step| step.learning_rate);
        }
        if self.penalty.l1 > 0.0 {
            // Only `auto` has an L1 penalty. The ranks' weights are averaged, which divides the
            // effective rate by the rank count.
            let midpoint_rate = get_rate((self.epoch_count as f64 + 0.5) * sequence_count as f64)
                / communicator.get_rank_count() as f64;
            let threshold = (self.penalty.l1 * midpoint_rate) as f32;
            self.backend
                .apply_transform(&mut self.point.weights, Transform::SoftThreshold { threshold })?;
        }
        let norms = self.backend.compute_trial_point(
            &self.point,
            &self.point.gradient,
            0.0,
            Penalty::default(),
            &mut self.scratch,
        )?;
        self.epoch_count += 1;
        Ok(Iteration {
            objective: loss + self.penalty.compute_value(norms.l1_norm, norms.squared_norm),
            evaluation_count: self.epoch_count,
            nonzero_count: norms.nonzero_count,
            weight_norm: norms.squared_norm.sqrt(),
            step: last_rate,
            ..Iteration::default()
        })
    }
}

/// The three vectors of `SgdState`, the best weights and the result.
pub(crate) const MEMORY_USAGE: MemoryUsage = MemoryUsage::from_vector_count(5);

pub(crate) struct Sgd<'a, B: TrainingBackend> {
    sgd_state: SgdState<'a, B>,
    initial_rate: f64,
    best_weights: B::Vector,
    best_objective: f64,
}

impl<'a, B: TrainingBackend> Sgd<'a, B> {
    pub(crate) fn new(backend: &'a B, problem: Problem<'a>, options: &Options) -> Result<Self> {
        let mut sgd_state = SgdState::new(backend, problem, options)?;
        let initial_rate = sgd_state.calibrate_learning_rate(
            options,
            DEFAULT_CALIBRATION_SAMPLES * sgd_state.schedule.batch_size.div_ceil(32),
        )?;
        Ok(Self {
            sgd_state,
            initial_rate,
            best_weights: problem.allocate_initial_weights(backend)?,
            best_objective: f64::INFINITY,
        })
    }
}

impl<B: TrainingBackend> Optimiser for Sgd<'_, B> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        let (eta0, lambda) = (self.initial_rate, self.sgd_state.schedule.lambda);
        let metrics = self.sgd_state.run_epoch(&|k| eta0 / (1.0 + lambda * eta0 * k))?;
        if metrics.objective < self.best_objective {
            self.best_objective = metrics.objective;
            self.sgd_state
                .backend
                .copy_vector(&self.sgd_state.point.weights, &mut self.best_weights)?;
        }
        Ok(IterationOutcome::Completed(metrics))
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        self.sgd_state.visit_state(visitor)?;
        visitor.visit_f64(keys::INITIAL_RATE, &mut self.initial_rate)?;
        visitor.visit_backend_vector(
            keys::BEST_WEIGHTS,
            self.sgd_state.backend,
            &mut self.best_weights,
        )?;
        visitor.visit_f64(keys::BEST_OBJECTIVE, &mut self.best_objective)
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        self.sgd_state.backend.download_vector(&self.best_weights)
    }
}
