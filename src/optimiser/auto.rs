//! The default algorithm: a few epochs of SGD, then preconditioned L-BFGS.
//!
//! Neither phase gives much speed-up alone. SGD approaches the optimum while keeping the weights
//! near the span of the data, which contains the optimum. Preconditioned steps from a cold start
//! leave that span and return slowly.
//!
//! The SGD phase needs only an approximate solution. It splits long sequences into chunks, so that
//! a corpus of long documents gets enough updates, and applies an L1 penalty only after each pass.
//! The backend may approximate the marginals, and may run the updates in parallel.

use super::batch::lbfgs::{self, Lbfgs, LbfgsConfig};
use super::core::options::Options;
use super::core::preconditioner::ScaleStatistics;
use super::core::state_visitor::{StateVisitor, keys};
use super::core::{IterationOutcome, MemoryUsage, Optimiser, Problem};
use super::stochastic::sgd::SgdState;
use crate::backend::TrainingBackend;
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::message::message;
use crate::{Communicator, Error, Parameter, Result};

/// The number of SGD epochs. Each additional epoch saves less than one L-BFGS pass.
const SGD_EPOCH_COUNT: usize = 6;

/// The number of approximate epochs for a corpus of at least `LARGE_CORPUS_TOKENS`.
const LARGE_CORPUS_EPOCH_COUNT: usize = 4;
const LARGE_CORPUS_TOKENS: usize = 800_000;

/// The minimum number of sequences per epoch. A smaller corpus gets several passes per epoch.
const MIN_SEQUENCES_PER_EPOCH: usize = 32;

/// The multiplier of the calibrated learning rate. A rate that decays to zero can start above the
/// best constant rate.
const LEARNING_RATE_MULTIPLIER: f64 = 1.5;

/// The chunk length. Sequences are split if their token-weighted mean length exceeds twice this.
const CHUNK_TOKENS: usize = 48;

/// On chunks, the backend's learning rate is reduced if the mean run of one label is longer than
/// this, down to `MIN_RUN_RATE_MULTIPLIER`. The tokens of a run err together, so their updates add up.
const MAX_INDEPENDENT_RUN_LEN: f64 = 3.0;
const MIN_RUN_RATE_MULTIPLIER: f64 = 0.14;

/// The maximum number of sequences in a calibration trial.
const MAX_CALIBRATION_SAMPLES: usize = 1 << 15;

/// Returns the default number of correction pairs. More pairs save passes over the corpus, so the
/// number grows with the cost of a pass relative to the cost of a pair.
fn choose_history_size(
    layout: &Layout,
    sequences: &Sequences,
    communicator: Communicator,
) -> usize {
    let postings_per_rank =
        communicator.all_reduce_sum(sequences.nodes.ids.len()) / communicator.get_rank_count();
    let weight_count = layout.get_weight_count().max(1);
    (5 * postings_per_rank.max(1 << 20) / weight_count)
        .clamp(4, if weight_count < 1 << 16 { 16 } else { 7 })
}

/// Returns the chunks for the SGD phase, or `None` if `sequences` are short enough to use directly.
pub(super) fn split_long_sequences(sequences: &Sequences) -> Option<Sequences> {
    let squared_length_sum: f64 = (0..sequences.len())
        .map(|sequence| (sequences.get_token_range(sequence).len() as f64).powi(2))
        .sum();
    (squared_length_sum > (2 * CHUNK_TOKENS * sequences.get_token_count()) as f64)
        .then(|| sequences.split_into_chunks(CHUNK_TOKENS))
}

/// Returns the multiplier of the learning rate for the runs of equal labels in `chunks`.
fn choose_run_multiplier(chunks: &Sequences) -> f64 {
    let run_count = chunks.labels.chunk_by(|a, b| a == b).count() as f64;
    (MAX_INDEPENDENT_RUN_LEN * run_count / chunks.get_token_count() as f64)
        .clamp(MIN_RUN_RATE_MULTIPLIER, 1.0)
}

/// Returns the usage of the L-BFGS phase, which is the larger phase.
pub(crate) fn get_memory_usage(
    problem: &Problem<'_>,
    options: &Options,
    communicator: Communicator,
) -> MemoryUsage {
    let default_history_size = choose_history_size(problem.layout, problem.sequences, communicator);
    lbfgs::get_memory_usage(problem, options.history.unwrap_or(default_history_size))
}

pub(crate) struct Auto<'a, B: TrainingBackend> {
    problem: Problem<'a>,
    options: Options,
    statistics: &'a ScaleStatistics,
    /// Whether the SGD phase runs on chunks.
    uses_chunks: bool,
    /// The initial learning rate, which decays linearly to zero over `sgd_epoch_count` epochs.
    initial_rate: f64,
    sgd_epoch_count: usize,
    /// The bound on `sgd_epoch_count` that follows from the options.
    max_epoch_count: usize,
    passes_per_epoch: usize,
    /// Exactly one phase is `Some`, unless the switch from SGD to L-BFGS failed.
    sgd_phase: Option<SgdState<'a, B>>,
    lbfgs_phase: Option<Lbfgs<'a, B>>,
}

impl<'a, B: TrainingBackend> Auto<'a, B> {
    pub(crate) fn new(
        backend: &'a B,
        problem: Problem<'a>,
        chunks: Option<&'a Sequences>,
        options: &Options,
        statistics: &'a ScaleStatistics,
    ) -> Result<Self> {
        // Initial weights are already near the optimum, and no single learning rate suits
        // ill-conditioned data.
        let skip_sgd = problem.initial_weights.is_some() || statistics.is_ill_conditioned;
        let has_sgd_options = options.eta.is_some() || options.batch_size.is_some();
        let use_sgd = !skip_sgd || has_sgd_options;
        let max_epoch_count = if use_sgd {
            SGD_EPOCH_COUNT.min(options.max_iterations.unwrap_or(usize::MAX).div_ceil(2))
        } else {
            0
        };
        let chunks = chunks.filter(|_| use_sgd);
        let sequences = chunks.unwrap_or(problem.sequences);
        let mut sgd = SgdState::new(backend, Problem { sequences, ..problem }, options)?;
        let sample_count = (sequences.len() / 16)
            .clamp(16, MAX_CALIBRATION_SAMPLES)
            .max(8 * sgd.schedule.batch_size);
        let approximate_rate = (use_sgd && !has_sgd_options)
            .then(|| backend.enable_approximate_sgd(&mut sgd.batch, sgd.schedule.batch_size))
            .transpose()?
            .flatten();
        let token_count = backend.get_communicator().all_reduce_sum(sequences.get_token_count());
        let sgd_epoch_count = match approximate_rate {
            Some(_) if token_count >= LARGE_CORPUS_TOKENS => {
                max_epoch_count.min(LARGE_CORPUS_EPOCH_COUNT)
            }
            _ => max_epoch_count,
        };
        let multiplier = match chunks {
            Some(_) => choose_run_multiplier(sequences),
            None => 1.0,
        };
        let approximate_rate =
            approximate_rate.map(|rate| (multiplier * rate).min(sgd.schedule.get_max_rate()));
        let initial_rate = match options.eta.or(approximate_rate) {
            None if use_sgd => (sgd.calibrate_learning_rate(options, sample_count)?
                * LEARNING_RATE_MULTIPLIER)
                .min(sgd.schedule.get_max_rate()),
            eta => eta.unwrap_or(0.0),
        };
        backend.allow_estimates(&mut sgd.batch, true);
        Ok(Self {
            problem,
            options: options.clone(),
            statistics,
            uses_chunks: chunks.is_some(),
            initial_rate,
            sgd_epoch_count,
            max_epoch_count,
            passes_per_epoch: MIN_SEQUENCES_PER_EPOCH
                .div_ceil(backend.get_communicator().all_reduce_sum(sequences.len())),
            sgd_phase: Some(sgd),
            lbfgs_phase: None,
        })
    }

    fn start_lbfgs_phase(&mut self, sgd: SgdState<'a, B>) -> Result<Lbfgs<'a, B>> {
        let pass_count = sgd.epoch_count;
        let (backend, mut batch, point) = sgd.into_parts();
        if self.uses_chunks {
            drop(batch);
            batch = backend.prepare_batch(self.problem.layout, self.problem.sequences)?;
        }
        backend.allow_estimates(&mut batch, false);
        let Problem { layout, sequences, .. } = self.problem;
        let config = LbfgsConfig {
            statistics: self.statistics,
            starts_preconditioned: true,
            default_history_size: choose_history_size(
                layout,
                sequences,
                backend.get_communicator(),
            ),
        };
        let mut lbfgs =
            Lbfgs::new(backend, batch, self.problem, &self.options, config, point, pass_count)?;
        if pass_count > 0 {
            lbfgs.discard_poor_start()?;
        }
        Ok(lbfgs)
    }
}

fn make_failed_state_error() -> Error {
    Error::data("the optimiser cannot continue after an earlier error")
}

impl<B: TrainingBackend> Optimiser for Auto<'_, B> {
    fn run_iteration(&mut self) -> Result<IterationOutcome> {
        let pass_count = self.sgd_epoch_count * self.passes_per_epoch;
        if let Some(sgd) = self.sgd_phase.take_if(|sgd| sgd.epoch_count >= pass_count) {
            self.lbfgs_phase = Some(self.start_lbfgs_phase(sgd)?);
        }
        match &mut self.sgd_phase {
            Some(sgd) => {
                let (initial_rate, total_count) =
                    (self.initial_rate, (pass_count * sgd.get_sequence_count()) as f64);
                let mut run_pass =
                    || sgd.run_epoch(&|seen_count| initial_rate * (1.0 - seen_count / total_count));
                (1..self.passes_per_epoch).try_for_each(|_| run_pass().map(drop))?;
                run_pass().map(IterationOutcome::CompletedUnchecked)
            }
            None => self.lbfgs_phase.as_mut().ok_or_else(make_failed_state_error)?.run_iteration(),
        }
    }

    fn copy_weights(&self) -> Result<Vec<f32>> {
        match &self.sgd_phase {
            Some(sgd) => sgd.backend.download_vector(&sgd.point.weights),
            None => self.lbfgs_phase.as_ref().ok_or_else(make_failed_state_error)?.copy_weights(),
        }
    }

    fn into_weights(self: Box<Self>) -> Result<Vec<f32>> {
        match self.lbfgs_phase {
            Some(lbfgs) => Box::new(lbfgs).into_weights(),
            None => self.copy_weights(),
        }
    }

    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()> {
        let description = message![
            "the number of SGD epochs (reduced by a ",
            Parameter::MaxIterations,
            " below 11)"
        ];
        visitor.visit_setting(keys::SGD_PHASE_EPOCH_COUNT, description, self.max_epoch_count)?;
        let mut sgd_finished = self.sgd_phase.is_none();
        visitor.visit_bool(keys::SGD_PHASE_FINISHED, &mut sgd_finished)?;
        if let Some(sgd) = self.sgd_phase.take_if(|_| sgd_finished) {
            self.lbfgs_phase = Some(self.start_lbfgs_phase(sgd)?);
        }
        match &mut self.sgd_phase {
            Some(sgd) => {
                visitor.visit_f64(keys::INITIAL_RATE, &mut self.initial_rate)?;
                sgd.visit_state(visitor)?;
                visitor.validate_restored(
                    sgd.epoch_count <= self.max_epoch_count * self.passes_per_epoch,
                    keys::EPOCH_COUNT,
                )
            }
            None => {
                self.lbfgs_phase.as_mut().ok_or_else(make_failed_state_error)?.visit_state(visitor)
            }
        }
    }

    fn get_objective(&self) -> Option<f64> {
        self.lbfgs_phase.as_ref().and_then(Lbfgs::get_objective)
    }

    fn get_gap(&self) -> Option<f64> {
        self.lbfgs_phase.as_ref().and_then(Lbfgs::get_gap)
    }
}
