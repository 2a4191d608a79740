//! The training passes of the reference backend.

use super::lattice::{Expectation, Lattice};
use super::{Batch, Scalar, quasi_newton};
use crate::Result;
use crate::backend::{
    DirectionRequest, FloatSliceMut, HistoryUpdate, HostMemory, HostVisitor, InnerProducts,
    Penalty, Point, SgdEpoch, TrainingBackend, TrialStatistics, VectorUsage, validate_subset,
};
use crate::corpus::Sequences;
use crate::model::Layout;

impl Batch<'_> {
    /// Calls `add(weight_index, expectation, value, probability)` for every occurrence of a weight
    /// in the sequence, once for each expectation. Returns the unweighted loss.
    fn visit_expectations(
        &self,
        sequence_index: usize,
        lattice: Lattice,
        mut add: impl FnMut(usize, Expectation, f64, f64),
    ) -> f64 {
        let first_token = self.sequences.get_token_range(sequence_index).start;
        lattice.compute_loss(
            &|t| self.sequences.get_candidate_labels(first_token + t),
            &mut |expectation, t, nodes, arcs| {
                self.visit_rows(sequence_index, t, |table, row, value, on_arcs| {
                    let probabilities = if on_arcs { arcs } else { nodes };
                    table.get_row(row).iter_entries().for_each(|(cell, weight_index)| {
                        add(weight_index, expectation, value, probabilities[cell])
                    });
                });
            },
        )
    }

    /// Calls `add(weight_index, term)` with each term of `factor` times the sequence's gradient.
    /// Returns the sequence's weighted loss.
    fn accumulate_gradient(
        &self,
        sequence_index: usize,
        lattice: Lattice,
        factor: f64,
        mut add: impl FnMut(usize, f64),
    ) -> f64 {
        let weight = f64::from(self.sequences.get_weight(sequence_index));
        weight
            * self.visit_expectations(
                sequence_index,
                lattice,
                |weight_index, expectation, value, probability| {
                    add(
                        weight_index,
                        factor * weight * expectation.get_sign() * value * probability,
                    )
                },
            )
    }
}

impl TrainingBackend for Scalar {
    type History = quasi_newton::History;

    fn estimate_host_memory(
        &self,
        layout: &Layout,
        sequences: &Sequences,
        usage: VectorUsage,
    ) -> HostMemory {
        let label_count = layout.get_label_count();
        let lengths = (0..sequences.len()).map(|index| sequences.get_token_range(index).len());
        // Per token: the node scores, alpha and a MEMM's normalisers, and any arc scores.
        let floats_per_token =
            3 * label_count + if sequences.edges.is_some() { label_count * label_count } else { 0 };
        let vector_count = usage.vector_count + 2 * usage.pair_count;
        HostMemory {
            weight_bytes: 8.0 * vector_count as f64 * layout.get_weight_count() as f64,
            batch_bytes: 8.0 * floats_per_token as f64 * lengths.max().unwrap_or(0) as f64,
        }
    }

    fn allocate_vector(&self, len: usize) -> Result<Vec<f64>> {
        Ok(vec![0.0; len])
    }

    fn download_vector(&self, x: &Vec<f64>) -> Result<Vec<f32>> {
        Ok(x.iter().map(|&x| x as f32).collect())
    }

    fn map_to_host(&self, x: &mut Vec<f64>, visitor: &mut HostVisitor<'_>) -> Result<()> {
        visitor(FloatSliceMut::F64(x))
    }

    fn map_history_to_host(
        &self,
        history: &mut Self::History,
        visitor: &mut HostVisitor<'_>,
    ) -> Result<()> {
        let mut vectors = history.pairs.iter_mut().flat_map(|pair| [&mut pair.s, &mut pair.y]);
        vectors.try_for_each(|x| self.map_to_host(x, visitor))
    }

    fn copy_vector(&self, x: &Vec<f64>, y: &mut Vec<f64>) -> Result<()> {
        y.copy_from_slice(x);
        Ok(())
    }

    fn axpy(&self, a: f64, x: &Vec<f64>, y: &mut Vec<f64>) -> Result<()> {
        y.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
        Ok(())
    }

    fn dot(&self, x: &Vec<f64>, y: &Vec<f64>) -> Result<f64> {
        Ok(x.iter().zip(y).map(|(x, y)| x * y).sum())
    }

    fn allocate_history(&self, len: usize, slot_count: usize) -> Result<Self::History> {
        let pairs = vec![quasi_newton::Pair::new_zeroed(len); slot_count];
        Ok(quasi_newton::History { pairs, len, subset: Vec::new() })
    }

    fn set_subset(&self, history: &mut Self::History, indices: &[usize]) -> Result<()> {
        validate_subset(indices, history.len).map(|()| history.subset = indices.to_vec())
    }

    fn clear_subset(&self, history: &Self::History, x: &mut Vec<f64>) -> Result<()> {
        history.subset.iter().for_each(|&index| x[index] = 0.0);
        Ok(())
    }

    fn update_history(
        &self,
        history: &mut Self::History,
        update: &HistoryUpdate<'_, Vec<f64>>,
    ) -> Result<InnerProducts> {
        Ok(quasi_newton::update_history(history, update))
    }

    fn compute_direction(
        &self,
        history: &Self::History,
        request: &DirectionRequest<'_, Vec<f64>>,
        direction: &mut Vec<f64>,
        trial: &mut Vec<f64>,
    ) -> Result<TrialStatistics> {
        quasi_newton::compute_direction(history, request, direction);
        self.compute_trial_point(
            request.origin,
            direction,
            request.step_size,
            request.penalty,
            trial,
        )
    }

    fn compute_trial_point(
        &self,
        origin: &Point<Vec<f64>>,
        direction: &Vec<f64>,
        step_size: f64,
        penalty: Penalty,
        trial: &mut Vec<f64>,
    ) -> Result<TrialStatistics> {
        Ok(quasi_newton::compute_trial_point(origin, direction, step_size, penalty, trial))
    }

    fn compute_gradient(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vec<f64>,
        gradient: &mut Vec<f64>,
    ) -> Result<f64> {
        gradient.fill(0.0);
        let compute_loss = |sequence_index| {
            batch.accumulate_gradient(
                sequence_index,
                batch.build_lattice(sequence_index, |weight_index| weights[weight_index]),
                1.0,
                |weight_index, term| gradient[weight_index] += term,
            )
        };
        Ok((0..batch.sequences.len()).map(compute_loss).sum())
    }

    fn compute_hessian_diagonal(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vec<f64>,
        diagonal: &mut Vec<f64>,
    ) -> Result<()> {
        diagonal.fill(0.0);
        for sequence_index in 0..batch.sequences.len() {
            let weight = f64::from(batch.sequences.get_weight(sequence_index));
            batch.visit_expectations(
                sequence_index,
                batch.build_lattice(sequence_index, |weight_index| weights[weight_index]),
                |weight_index, expectation, value, probability| {
                    if expectation == Expectation::Model {
                        diagonal[weight_index] +=
                            weight * value * value * probability * (1.0 - probability);
                    }
                },
            );
        }
        Ok(())
    }

    fn run_sgd_epoch(
        &self,
        batch: &mut Batch<'_>,
        weights: &mut Vec<f64>,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64> {
        // The effective weights are `scale * weights`, so that decay updates only `scale`.
        let (mut loss, mut scale, mut squared_norm) = (0.0, 1.0, self.dot(weights, weights)?);
        for (mini_batch, step) in epoch.order.chunks(epoch.batch_size).zip(epoch.steps) {
            let mini_batch = mini_batch.iter().map(|&sequence_index| sequence_index as usize);
            let lattices: Vec<_> = mini_batch
                .map(|sequence_index| {
                    (
                        sequence_index,
                        batch.build_lattice(sequence_index, |weight_index| {
                            scale * weights[weight_index]
                        }),
                    )
                })
                .collect();
            scale *= step.decay;
            for (sequence_index, lattice) in lattices {
                loss += batch.accumulate_gradient(
                    sequence_index,
                    lattice,
                    -step.learning_rate / scale,
                    |weight_index, change| {
                        squared_norm += change * (2.0 * weights[weight_index] + change);
                        weights[weight_index] += change;
                    },
                );
            }
            if let Some(radius) = epoch.radius {
                scale = scale.min(radius / squared_norm.sqrt());
            }
            if scale < 1e-4 {
                weights.iter_mut().for_each(|w| *w *= scale);
                (scale, squared_norm) = (1.0, self.dot(weights, weights)?);
            }
        }
        weights.iter_mut().for_each(|w| *w *= scale);
        Ok(loss)
    }
}
