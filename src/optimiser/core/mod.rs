//! The interface between the optimisers and the training loop, and the problem definition.

pub(crate) mod options;
pub(crate) mod preconditioner;
pub(crate) mod state_visitor;

use serde::Serialize;

use crate::backend::{Penalty, SgdStep, TrainingBackend, VectorUsage};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::random::Random;
use crate::{Communicator, Result};
use state_visitor::StateVisitor;

/// The target number of tokens in a shuffle segment. The weight count is used instead if it is
/// larger, because each segment costs one pass over the weights.
const SEGMENT_TOKENS: usize = 1 << 21;

/// The number of blocks of consecutive sequences in one shuffle segment.
const BLOCKS_PER_SEGMENT: usize = 256;

/// The reason that training terminated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The gap to the optimum was verified, a margin trainer's loss reached its tolerance, or the
    /// callback's own test passed.
    Converged,
    /// The objective fell by less than the tolerance over the period. The gap is not verified.
    ToleranceReached,
    /// The iteration limit was reached before convergence.
    MaxIterations,
    /// The algorithm stopped improving short of the optimum.
    Stalled,
    /// The objective ended above its value at zero weights.
    Diverged,
    /// The score on the development data stopped improving.
    EarlyStopping,
    /// The callback requested a stop.
    Interrupted,
    /// The GPU failed.
    DeviceLost,
}

/// The metrics of one iteration or epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Iteration {
    /// The objective, including penalties. For a stochastic epoch, the loss term is the sum of the
    /// losses computed before each update. A margin trainer reports its own loss.
    pub objective: f64,
    /// The number of passes over the corpus so far.
    #[serde(rename = "evaluations")]
    pub evaluation_count: usize,
    /// The number of nonzero weights.
    #[serde(rename = "active")]
    pub nonzero_count: usize,
    /// The Euclidean norm of the weights.
    pub weight_norm: f64,
    /// The norm of the objective's gradient, if the algorithm computes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gradient_norm: Option<f64>,
    /// The step length or learning rate, if the algorithm has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<f64>,
    /// The estimated distance of the objective from its minimum, as a fraction of the objective.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<f64>,
    /// The estimated number of iterations until `gap` reaches its target.
    #[serde(skip)]
    pub remaining_iterations: Option<usize>,
}

impl Iteration {
    /// Computes the metrics at `weights`. `loss` excludes the penalty.
    pub(super) fn from_weights(
        weights: &[f32],
        loss: f64,
        penalty: Penalty,
        evaluation_count: usize,
    ) -> Self {
        let (mut l1_norm, mut squared_norm, mut nonzero_count) = (0.0, 0.0, 0);
        for &weight in weights {
            l1_norm += f64::from(weight.abs());
            squared_norm += f64::from(weight) * f64::from(weight);
            nonzero_count += usize::from(weight != 0.0);
        }
        Self {
            // Rounding error can make a near-zero loss negative.
            objective: if loss < 0.0 { 0.0 } else { loss }
                + penalty.compute_value(l1_norm, squared_norm),
            evaluation_count,
            nonzero_count,
            weight_norm: squared_norm.sqrt(),
            ..Self::default()
        }
    }
}

/// The outcome of [`Optimiser::run_iteration`].
pub(crate) enum IterationOutcome {
    /// An iteration completed, and the loop applies its convergence test.
    Completed(Iteration),
    /// An iteration completed, and the loop skips its convergence test: the algorithm has its own,
    /// or is in its warm-up phase.
    CompletedUnchecked(Iteration),
    /// No iteration was run, and the optimiser has terminated.
    Terminated(Reason),
}

/// One training algorithm. The training loop handles stopping, progress and checkpoints.
pub(crate) trait Optimiser {
    fn run_iteration(&mut self) -> Result<IterationOutcome>;

    /// Returns a copy of the weights that would be the result if training ended now.
    fn copy_weights(&self) -> Result<Vec<f32>>;

    /// Returns the final weights. An implementation can free large buffers before making the copy.
    fn into_weights(self: Box<Self>) -> Result<Vec<f32>> {
        self.copy_weights()
    }

    /// Saves or restores all state that persists between iterations.
    fn visit_state(&mut self, visitor: &mut StateVisitor<'_, '_>) -> Result<()>;

    /// Returns the objective at [`Self::copy_weights`], if it is known without a pass over the
    /// corpus.
    fn get_objective(&self) -> Option<f64> {
        None
    }

    /// Returns the latest estimate of [`Iteration::gap`], if the algorithm makes one.
    fn get_gap(&self) -> Option<f64> {
        None
    }
}

/// The memory that an optimiser allocates. Each algorithm's file declares its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MemoryUsage {
    pub(crate) vectors: VectorUsage,
    pub(crate) bytes_per_attribute: usize,
    pub(crate) bytes_per_sequence: usize,
    /// The host memory that is in proportion to none of the above.
    pub(crate) fixed_bytes: usize,
}

impl MemoryUsage {
    /// Returns the usage of an optimiser that has only `vector_count` floats per weight.
    pub(super) const fn from_vector_count(vector_count: usize) -> Self {
        let vectors = VectorUsage { vector_count, pair_count: 0 };
        Self { vectors, bytes_per_attribute: 0, bytes_per_sequence: 0, fixed_bytes: 0 }
    }

    /// Returns the usage of an optimiser with an `OnlineModel`, and `vector_count` more floats per
    /// weight. The model's weights and their copy are two vectors. Each attribute has a local id,
    /// and may have a counter for lazy updates.
    pub(super) const fn from_online_vector_count(vector_count: usize) -> Self {
        Self { bytes_per_attribute: 12, ..Self::from_vector_count(2 + vector_count) }
    }
}

/// A minimisation problem and its starting point.
#[derive(Debug, Clone, Copy)]
pub struct Problem<'a> {
    /// The weight layout of the model.
    pub layout: &'a Layout,
    /// The training data.
    pub sequences: &'a Sequences,
    /// The initial weights; zeros if `None`.
    pub initial_weights: Option<&'a [f32]>,
}

impl Problem<'_> {
    pub(super) fn allocate_initial_weights<B: TrainingBackend>(
        &self,
        backend: &B,
    ) -> Result<B::Vector> {
        self.initial_weights.map_or_else(
            || backend.allocate_vector(self.layout.get_weight_count()),
            |weights| backend.upload_vector(weights),
        )
    }

    /// Returns the loss of the sequences in `indices` when all paths are equally likely, which is
    /// an upper bound on the optimum.
    pub(super) fn compute_uniform_loss(&self, indices: impl Iterator<Item = usize>) -> f64 {
        let weighted_lengths = indices.map(|sequence| {
            f64::from(self.sequences.get_weight(sequence))
                * self.sequences.get_token_range(sequence).len() as f64
        });
        weighted_lengths.sum::<f64>() * (self.layout.get_label_count() as f64).ln()
    }

    /// Returns [`Self::compute_uniform_loss`] of the sequences of all ranks.
    pub(super) fn compute_zero_weight_loss(&self, communicator: Communicator) -> f64 {
        communicator.all_reduce_sum(self.compute_uniform_loss(0..self.sequences.len()))
    }

    /// Estimates the bytes of one segment of the shuffled order, and of its SGD steps.
    pub(crate) fn estimate_shuffle_bytes(&self) -> f64 {
        let segment_count = self.sequences.get_token_count().div_ceil(SEGMENT_TOKENS).max(1);
        (size_of::<u32>() + size_of::<SgdStep>()) as f64 * self.sequences.len() as f64
            / segment_count as f64
    }

    /// Returns the sequence indices in the order for `epoch`, which is independent of earlier
    /// epochs.
    pub(crate) fn shuffle_sequences(
        &self,
        seed: u64,
        epoch: usize,
    ) -> impl Iterator<Item = u32> + use<> {
        self.shuffle_in_segments(seed, epoch, Communicator::default()).flatten()
    }

    /// Returns the order of [`Self::shuffle_sequences`] in segments. All ranks of `communicator`
    /// get the same number of segments. A large corpus is split into blocks of consecutive
    /// sequences, and each segment shuffles the sequences of a random subset of the blocks. A
    /// mapped file is therefore read in long runs, and the full permutation is never in memory.
    pub(super) fn shuffle_in_segments(
        &self,
        seed: u64,
        epoch: usize,
        communicator: Communicator,
    ) -> impl Iterator<Item = Vec<u32>> + use<> {
        let (sequence_count, token_count) =
            (self.sequences.len(), self.sequences.get_token_count());
        let segment_count = communicator.all_reduce_max(
            token_count.div_ceil(SEGMENT_TOKENS.max(self.layout.get_weight_count())).max(1),
        );
        let block_len = if segment_count == 1 {
            sequence_count
        } else {
            sequence_count / (segment_count * BLOCKS_PER_SEGMENT)
        }
        .max(1);
        let mut random = Random::new(seed, epoch as u64);
        let mut block_starts = Vec::from_iter((0..sequence_count).step_by(block_len));
        random.shuffle(&mut block_starts);
        (0..segment_count).map(move |segment| {
            let segment_starts = &block_starts[segment * block_starts.len() / segment_count
                ..(segment + 1) * block_starts.len() / segment_count];
            let indices = segment_starts
                .iter()
                .flat_map(|&start| start as u32..sequence_count.min(start + block_len) as u32);
            let mut order = Vec::with_capacity(segment_starts.len() * block_len);
            order.extend(indices);
            random.shuffle(&mut order);
            order
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ModelKind, Table};

    #[test]
    fn segmented_shuffle_visits_each_sequence_once() {
        let sequence_count = 100_003;
        let starts = (0..=sequence_count as u64).map(|index| index * 100).collect();
        let sequences = Sequences { starts, ..Sequences::default() };
        let [one_row, two_rows, empty] = [1, 2, 0].map(|row_count| Table::new_dense(row_count, 1));
        let layout = Layout::new(ModelKind::Crf, one_row, two_rows, empty.clone(), empty).unwrap();
        let problem = Problem { layout: &layout, sequences: &sequences, initial_weights: None };
        let segments = Vec::from_iter(problem.shuffle_in_segments(1, 0, Communicator::default()));
        assert_eq!(segments.len(), 5);
        for segment in &segments {
            let mut sorted = segment.clone();
            sorted.sort_unstable();
            let count_runs = |order: &[u32]| order.chunk_by(|a, b| a + 1 == *b).count();
            assert!((150..=BLOCKS_PER_SEGMENT + 2).contains(&count_runs(&sorted)));
            assert!(count_runs(segment) > segment.len() - 10);
        }
        let mut order = segments.concat();
        assert!(!problem.shuffle_sequences(1, 1).eq(order.iter().copied()));
        order.sort_unstable();
        assert!(order.into_iter().eq(0..sequence_count));
    }
}
