//! The implementation of the backend traits for [`Cpu`]. Both run on a [`Batch`] that is partitioned
//! for training; [`decode`](crate::decode) uses the `inference` module directly instead.

use rayon::prelude::*;

use super::batch::Batch;
use super::memory_estimate;
use super::quasi_newton::{self, History};
use crate::backend::cpu::Cpu;
use crate::backend::cpu::inference::trellis::Trellis;
use crate::backend::cpu::lattice::forward_backward::Moment;
use crate::backend::cpu::scoring::scores::ScoringContext;
use crate::backend::cpu::simd::buffer::Vector;
use crate::backend::cpu::simd::vectors;
use crate::backend::{
    Capabilities, Decoding, DirectionRequest, FloatSliceMut, HistoryUpdate, HostMemory,
    HostVisitor, InferenceBackend, InnerProducts, Marginals, Paths, Penalty, Point, SgdEpoch,
    TrainingBackend, TrialStatistics, VectorUsage, validate_subset,
};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::limits::MAX_LATTICE_SCORES;
use crate::{Error, Result};

impl Batch<'_> {
    /// Scores each sequence into a trellis, in parallel, and calls `decode` with that trellis and
    /// the sequence's slice of `rows`, which has `width` elements per token. Returns the results in
    /// sequence order.
    fn decode_sequences<T: Send, R: Send>(
        &mut self,
        weights: &[f32],
        decoding: Decoding,
        mut rows: &mut [T],
        width: usize,
        decode: impl Fn(&mut Trellis, ScoringContext<'_>, &mut [T]) -> R + Sync,
    ) -> Vec<R> {
        self.prepared.load_weights(weights);
        let sequences = self.sequences;
        let context =
            ScoringContext { layout: self.layout, prepared: &self.prepared, weights, sequences };
        let output_slices: Vec<_> = (0..sequences.len())
            .map(|sequence_index| {
                rows.split_off_mut(..sequences.get_token_range(sequence_index).len() * width)
            })
            .collect();
        let decode_sequence =
            |trellis: &mut Trellis, (sequence_index, rows): (usize, Option<&mut [T]>)| {
                trellis.compute_scores(context, sequence_index, decoding);
                decode(trellis, context, rows.unwrap_or_default())
            };
        output_slices
            .into_par_iter()
            .enumerate()
            .map_init(Trellis::default, decode_sequence)
            .collect()
    }
}

impl InferenceBackend for Cpu {
    type Vector = Vector;
    type Batch<'a> = Batch<'a>;

    fn get_name(&self) -> &'static str {
        "cpu"
    }

    fn describe_device(&self) -> String {
        let thread_count = rayon::current_num_threads();
        format!(
            "{}, {thread_count} thread{}",
            self.get_instruction_set_name(),
            if thread_count == 1 { "" } else { "s" }
        )
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            element_bytes: 4,
            supports_f64: true,
            supports_all_algorithms: true,
            can_lose_device: false,
            compiles_kernels_lazily: false,
            prefers_large_sgd_batches: false,
        }
    }

    fn upload_vector(&self, values: &[f32]) -> Result<Vector> {
        let mut vector = Vector::allocate_zeroed(values.len())?;
        vector.copy_from_slice(values);
        Ok(vector)
    }

    fn prepare_batch<'a>(&self, layout: &'a Layout, sequences: &'a Sequences) -> Result<Batch<'a>> {
        layout.validate_sequences(sequences)?;
        let label_count = layout.get_label_count();
        let max_tokens = MAX_LATTICE_SCORES
            / if sequences.edges.is_some() { label_count * label_count } else { label_count };
        if let Some(sequence_index) = (0..sequences.len())
            .find(|&sequence_index| sequences.get_token_range(sequence_index).len() > max_tokens)
        {
            let message = format!(
                "it has {} tokens, but the limit for this model is {max_tokens}; \
                 split it into shorter sequences",
                sequences.get_token_range(sequence_index).len()
            );
            return Err(Error::sequence(sequence_index, None, message));
        }
        Ok(Batch::new(self.instruction_set, layout, sequences))
    }

    fn compute_marginals(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        decoding: Decoding,
    ) -> Result<Marginals> {
        let label_count = batch.layout.get_label_count();
        let mut probabilities = vec![0.0; batch.sequences.get_token_count() * label_count];
        let log_z = batch.decode_sequences(
            weights,
            decoding,
            &mut probabilities,
            label_count,
            Trellis::compute_marginals,
        );
        Ok(Marginals { log_z, probabilities })
    }

    fn run_viterbi(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        decoding: Decoding,
    ) -> Result<Paths> {
        let mut steps = vec![(0, 0.0); batch.sequences.get_token_count()];
        batch.decode_sequences(weights, decoding, &mut steps, 1, |trellis, context, steps| {
            let (mut path, mut scores) = (vec![0; steps.len()], vec![0.0; steps.len()]);
            trellis.run_viterbi(context, &mut path, &mut scores);
            steps
                .iter_mut()
                .zip(path.into_iter().zip(scores))
                .for_each(|(output, step)| *output = step);
        });
        let (labels, scores) = steps.into_iter().unzip();
        Ok(Paths { labels, scores })
    }
}

impl TrainingBackend for Cpu {
    type History = History;

    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory {
        memory_estimate::estimate_host_memory(layout, sequences, usage)
    }

    fn allocate_vector(&self, len: usize) -> Result<Vector> {
        Vector::allocate_zeroed(len)
    }

    fn download_vector(&self, x: &Vector) -> Result<Vec<f32>> {
        Ok(x.to_vec())
    }

    fn map_to_host(&self, x: &mut Vector, visitor: &mut HostVisitor<'_>) -> Result<()> {
        visitor(FloatSliceMut::F32(x))
    }

    fn map_history_to_host(
        &self,
        history: &mut History,
        visitor: &mut HostVisitor<'_>,
    ) -> Result<()> {
        visitor(FloatSliceMut::F32(&mut history.words))
    }

    fn copy_vector(&self, x: &Vector, y: &mut Vector) -> Result<()> {
        y.par_chunks_mut(vectors::CHUNK_LEN)
            .zip(x.par_chunks(vectors::CHUNK_LEN))
            .for_each(|(y, x)| y.copy_from_slice(x));
        Ok(())
    }

    fn axpy(&self, a: f64, x: &Vector, y: &mut Vector) -> Result<()> {
        vectors::axpy(self.get_flat_shape(), a as f32, x.as_padded(), y.as_padded_mut());
        Ok(())
    }

    fn dot(&self, x: &Vector, y: &Vector) -> Result<f64> {
        Ok(vectors::dot(self.get_flat_shape(), x.as_padded(), y.as_padded()))
    }

    fn allocate_history(&self, len: usize, slot_count: usize) -> Result<History> {
        History::new(len, slot_count)
    }

    fn set_subset(&self, history: &mut History, indices: &[usize]) -> Result<()> {
        validate_subset(indices, history.len).map(|()| history.subset = indices.to_vec())
    }

    fn clear_subset(&self, history: &History, x: &mut Vector) -> Result<()> {
        history.subset.iter().for_each(|&index| x[index] = 0.0);
        Ok(())
    }

    fn update_history(
        &self,
        history: &mut History,
        update: &HistoryUpdate<'_, Vector>,
    ) -> Result<InnerProducts> {
        Ok(quasi_newton::update_history(self.get_flat_shape(), history, update))
    }

    fn compute_direction(
        &self,
        history: &History,
        request: &DirectionRequest<'_, Vector>,
        direction: &mut Vector,
        trial: &mut Vector,
    ) -> Result<TrialStatistics> {
        Ok(quasi_newton::compute_direction(
            self.get_flat_shape(),
            history,
            request,
            direction,
            trial,
        ))
    }

    fn compute_trial_point(
        &self,
        origin: &Point<Vector>,
        direction: &Vector,
        step_size: f64,
        penalty: Penalty,
        trial: &mut Vector,
    ) -> Result<TrialStatistics> {
        Ok(quasi_newton::compute_trial_point(
            self.get_flat_shape(),
            origin,
            direction,
            step_size,
            penalty,
            trial,
        ))
    }

    fn allow_estimates(&self, batch: &mut Batch<'_>, allowed: bool) {
        batch.prepared.approximate = allowed;
    }

    fn enable_approximate_sgd(
        &self,
        batch: &mut Batch<'_>,
        batch_size: usize,
    ) -> Result<Option<f64>> {
        Ok(Some(batch.enable_sharded_sgd(batch_size)))
    }

    fn compute_gradient(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        gradient: &mut Vector,
    ) -> Result<f64> {
        Ok(batch.accumulate_gradient(weights, Moment::Mean, gradient))
    }

    fn compute_hessian_diagonal(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        diagonal: &mut Vector,
    ) -> Result<()> {
        batch.accumulate_gradient(weights, Moment::Variance, diagonal);
        Ok(())
    }

    fn run_sgd_epoch(
        &self,
        batch: &mut Batch<'_>,
        weights: &mut Vector,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64> {
        Ok(batch.run_sgd_epoch(weights, epoch))
    }
}
