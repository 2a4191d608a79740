//! Estimates diagonal blocks of the Hessian of the loss from the marginals `P` of a sample.
//!
//! With `x[t]` the attribute values of token `t`, the block of label `y` is
//!
//! ```text
//! H = sum_t P[t, y] (1 - P[t, y]) x[t] x[t]ᵀ
//! ```
//!
//! restricted to the attributes with the most curvature. A model with few weights has one block
//! for all of them, which sums the covariance of each token's features under `P[t]`. The features
//! then include the arcs to the token's neighbours, whose labels are held fixed. That block also
//! has the directions in which the labels, or the transitions and a bias, cancel each other.
//!
//! The work is bounded by importance sampling: a term whose variance is below a threshold is kept
//! with a probability in proportion to it, and is scaled up to the threshold.

use foldhash::HashMap;
use rayon::prelude::*;

use super::cholesky::get_row_offset;
use super::sample::Sample;
use crate::corpus::UNKNOWN;
use crate::model::{Layout, ModelKind, Table};
use crate::optimiser::core::Problem;
use crate::support::random::Random;

/// A model with at most this many weights has one block for all labels.
const MAX_JOINT_WEIGHTS: usize = 512;

/// The maximum number of weights in the block of a label, and in all blocks.
const MAX_BLOCK_LEN: usize = 400;
const MAX_TOTAL_LEN: usize = 1 << 14;

/// The blocks have as many cells as the model has weights, and at least this many for binary and
/// for real values.
const MIN_CELL_COUNTS: [usize; 2] = [1 << 17, 1 << 20];

/// The number of products to spend on all blocks, unless that gives a block fewer than
/// `MIN_TERMS_PER_WEIGHT` terms for each of its weights.
const PRODUCT_COUNT: f64 = 2e7;
const MIN_TERMS_PER_WEIGHT: f64 = 8.0;

/// The diagonal is raised by this fraction, below which f32 gradients are rounding error.
const RELATIVE_RIDGE: f64 = 1e-9;

/// One diagonal block of the Hessian of the loss.
#[derive(Debug, Clone, Default)]
pub(super) struct BlockHessian {
    /// The index of each weight in the weight vector.
    pub(super) indices: Vec<usize>,
    /// The label that each weight scores.
    pub(super) labels: Vec<usize>,
    /// The mean square of the values of each weight's attribute, capped at 1.
    pub(super) units: Vec<f64>,
    /// The packed lower triangle. The diagonal is positive.
    pub(super) cells: Vec<f64>,
}

/// A token that contributes to a block.
#[derive(Clone, Copy)]
struct Term {
    token: usize,
    sequence: usize,
    /// The factor on the token's covariance.
    weight: f64,
    /// The trace of the covariance of the block's labels, times `weight`.
    variance: f64,
    /// The part of `weight` that is due to sampling.
    multiplicity: f64,
    /// `weight * (1 - P)` if the block's label is the gold label, and otherwise 0.
    error: f64,
}

/// Returns whether one block covers every weight of `problem`.
pub(crate) fn has_joint_block(problem: &Problem<'_>) -> bool {
    problem.layout.get_weight_count() <= MAX_JOINT_WEIGHTS
}

/// Returns the maximum number of weights in each block, and the number of blocks.
pub(super) fn choose_block_shape(problem: &Problem<'_>) -> (usize, usize) {
    let (weight_count, label_count) =
        (problem.layout.get_weight_count(), problem.layout.get_label_count());
    if has_joint_block(problem) {
        return (weight_count, 1);
    }
    let min_cell_count = MIN_CELL_COUNTS[usize::from(problem.sequences.nodes.values.is_some())];
    let len = (2 * weight_count.max(min_cell_count) / label_count).isqrt();
    let attribute_count = problem.layout.get_node_table().get_row_count();
    (len.min(MAX_BLOCK_LEN).min(MAX_TOTAL_LEN / label_count).min(attribute_count), label_count)
}

/// Estimates every block, in parallel. The result does not depend on the thread count.
pub(super) fn estimate_blocks(problem: &Problem<'_>, sample: &Sample<'_>) -> Vec<BlockHessian> {
    let (max_len, block_count) = choose_block_shape(problem);
    let estimator = Estimator {
        layout: problem.layout,
        sample,
        max_len,
        product_count: PRODUCT_COUNT / block_count as f64,
    };
    if has_joint_block(problem) {
        return vec![estimator.estimate_joint_block()];
    }
    let labels = (0..block_count).into_par_iter().with_max_len(1);
    labels.map(|label| estimator.estimate_label_block(label)).collect()
}

struct Estimator<'a> {
    layout: &'a Layout,
    sample: &'a Sample<'a>,
    max_len: usize,
    /// The number of products to spend on one block.
    product_count: f64,
}

impl Estimator<'_> {
    fn get_probabilities(&self, token: usize) -> &[f32] {
        let label_count = self.layout.get_label_count();
        &self.sample.probabilities[token * label_count..][..label_count]
    }

    fn get_attributes_per_token(&self) -> f64 {
        let sequences = &self.sample.sequences;
        sequences.nodes.ids.len() as f64 / sequences.get_token_count().max(1) as f64
    }

    /// Samples the tokens for a block in which a token has about `feature_count` features.
    /// `get_moments` returns a token's variance and error, before weighting.
    fn sample_terms(
        &self,
        stream: usize,
        feature_count: f64,
        get_moments: impl Fn(usize) -> (f32, f32),
    ) -> Vec<Term> {
        let (sequences, get_moments) = (&*self.sample.sequences, &get_moments);
        let iter_terms = || {
            self.sample.multiplicities.iter().enumerate().flat_map(
                move |(sequence, &multiplicity)| {
                    let weight = multiplicity * f64::from(sequences.get_weight(sequence));
                    sequences.get_token_range(sequence).map(move |token| {
                        let (variance, error) = get_moments(token);
                        let [variance, error] = [variance, error].map(|it| weight * f64::from(it));
                        Term { token, sequence, weight, variance, multiplicity, error }
                    })
                },
            )
        };
        let term_count = (2.0 * self.product_count
            / feature_count.min(self.max_len as f64).powi(2))
        .max(MIN_TERMS_PER_WEIGHT * self.max_len as f64);
        let get_importance = |term: &Term| term.variance.max(0.0) + 0.25 * term.error;
        let threshold = match sequences.get_token_count() as f64 {
            token_count if token_count <= term_count => 0.0,
            _ => iter_terms().map(|term| get_importance(&term)).sum::<f64>() / term_count,
        };
        // Each term is drawn when the running sum of importances passes a random point.
        let mut random = Random::new(0, stream as u64);
        let mut draw_distance = move || threshold * (0.5 + random.next_f64());
        let mut distance = draw_distance();
        let draw = |term: Term| {
            let importance = get_importance(&term);
            if importance >= threshold {
                return (importance > 0.0).then_some(term);
            }
            distance -= importance;
            (distance < 0.0).then(|| {
                distance += draw_distance();
                let scale = threshold / importance;
                Term {
                    weight: scale * term.weight,
                    variance: scale * term.variance,
                    multiplicity: scale * term.multiplicity,
                    error: scale * term.error,
                    ..term
                }
            })
        };
        iter_terms().filter_map(draw).collect()
    }

    fn estimate_label_block(&self, label: usize) -> BlockHessian {
        let (sequences, table) = (&*self.sample.sequences, self.layout.get_node_table());
        let terms = self.sample_terms(label, self.get_attributes_per_token(), |token| {
            let probability = self.get_probabilities(token)[label].min(1.0);
            let is_gold = sequences.labels.get(token) == Some(&(label as u32));
            (probability * (1.0 - probability), if is_gold { 1.0 - probability } else { 0.0 })
        });

        // The errors rank the attributes of a label that the model does not yet predict.
        let mut importances = HashMap::<usize, f64>::default();
        for term in &terms {
            for (attribute, _) in sequences.nodes.iter_row(term.token) {
                *importances.entry(attribute).or_default() += term.variance + 0.25 * term.error;
            }
        }
        let mut ranking = Vec::from_iter(importances);
        ranking.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let find_weight = |(attribute, _): (usize, f64)| {
            Some((attribute, table.get_row(attribute).find_weight_index(label)?))
        };
        let mut selected =
            Vec::from_iter(ranking.into_iter().filter_map(find_weight).take(self.max_len));
        selected.sort_unstable();
        let positions =
            HashMap::from_iter(selected.iter().zip(0..).map(|(it, position)| (it.0, position)));

        let (mut sums, mut features) = (OuterProductSum::new(selected.len()), Vec::new());
        for term in &terms {
            let find_position = |(attribute, value): (usize, f32)| {
                Some((*positions.get(&attribute)?, f64::from(value)))
            };
            features.clear();
            features.extend(sequences.nodes.iter_row(term.token).filter_map(find_position));
            sums.add_outer_product(term.variance, &mut features);
            sums.count_features(term, term.variance, &features);
        }
        sums.into_block(|position| (selected[position].1, label))
    }

    fn estimate_joint_block(&self) -> BlockHessian {
        let label_count = self.layout.get_label_count();
        let feature_count = (self.get_attributes_per_token() + 2.0) * label_count as f64;
        let terms = self.sample_terms(0, feature_count, |token| {
            (self.get_probabilities(token).iter().map(|p| p * (1.0 - p.min(1.0))).sum(), 0.0)
        });
        let mut sums = OuterProductSum::new(self.max_len);
        let (mut features, mut mean) = (Vec::new(), Vec::new());
        for term in &terms {
            // The covariance is semi-definite only if the probabilities sum to 1 in f64.
            let probabilities = self.get_probabilities(term.token);
            let total: f64 = probabilities.iter().copied().map(f64::from).sum();
            mean.clear();
            for (label, &probability) in probabilities.iter().enumerate() {
                let probability = f64::from(probability) / total;
                self.list_features(term, label, &mut features);
                sums.add_outer_product(term.weight * probability, &mut features);
                let variance = term.weight * probability * (1.0 - probability);
                sums.count_features(term, variance, &features);
                mean.extend(features.iter().map(|&(index, value)| (index, probability * value)));
            }
            sums.add_outer_product(-term.weight, &mut mean);
        }
        let mut labels = vec![0; self.max_len];
        for table in self.layout.get_tables() {
            let entries =
                (0..table.get_row_count()).flat_map(|row| table.get_row(row).iter_entries());
            entries.for_each(|(cell, index)| labels[index] = cell % label_count);
        }
        sums.into_block(|index| (index, labels[index]))
    }

    /// Returns the gold label of `token`, or its most probable label if it has none.
    fn get_fixed_label(&self, token: usize) -> usize {
        match self.sample.sequences.labels.get(token) {
            Some(&label) if label != UNKNOWN => label as usize,
            _ => {
                let probabilities = self.get_probabilities(token).iter().enumerate();
                probabilities.max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(label, _)| label)
            }
        }
    }

    /// Overwrites `features` with the weight index and value of each feature that depends on the
    /// label of the token of `term`, when that is `label`.
    fn list_features(&self, term: &Term, label: usize, features: &mut Vec<(usize, f64)>) {
        let (layout, sequences, token) = (self.layout, &*self.sample.sequences, term.token);
        let (tokens, label_count) =
            (sequences.get_token_range(term.sequence), layout.get_label_count());
        features.clear();
        let mut push = |table: &Table, (row, value): (usize, f32), cell: usize| {
            let index = table.get_row(row).find_weight_index(cell);
            features.extend(index.map(|index| (index, f64::from(value))));
        };
        sequences
            .nodes
            .iter_row(token)
            .for_each(|entry| push(layout.get_node_table(), entry, label));
        let arcs = [
            (token > tokens.start)
                .then(|| (token, self.get_fixed_label(token - 1) * label_count + label)),
            (token + 1 < tokens.end)
                .then(|| (token + 1, label * label_count + self.get_fixed_label(token + 1))),
        ];
        for (side, arc) in arcs.into_iter().enumerate() {
            match arc {
                None => push(layout.get_boundary_table(), (side, 1.0), label),
                // A MEMM normalises each token without its successor.
                Some(_) if side == 1 && layout.get_kind() == ModelKind::Memm => {}
                Some((target, cell)) => {
                    push(layout.get_transition_table(), (0, 1.0), cell);
                    let entries = sequences.edges.iter().flat_map(|rows| rows.iter_row(target));
                    entries.for_each(|entry| push(layout.get_edge_table(), entry, cell));
                }
            }
        }
    }
}

/// The statistics of one weight's occurrences in the terms.
#[derive(Debug, Clone, Copy, Default)]
struct Occurrences {
    count: f64,
    variance_sum: f64,
    /// The sum of the variances times the squared values.
    curvature: f64,
    /// The part of `curvature` that is extrapolated to tokens outside the sample.
    extrapolated_curvature: f64,
}

struct OuterProductSum {
    /// The packed lower triangle.
    cells: Vec<f64>,
    occurrences: Vec<Occurrences>,
}

impl OuterProductSum {
    fn new(len: usize) -> Self {
        Self {
            cells: vec![0.0; get_row_offset(len)],
            occurrences: vec![Occurrences::default(); len],
        }
    }

    /// Adds `factor * x xᵀ`. `x` has positions and values, and is sorted and merged first.
    fn add_outer_product(&mut self, factor: f64, x: &mut Vec<(usize, f64)>) {
        x.sort_by_key(|&(position, _)| position);
        x.dedup_by(|next, kept| {
            let is_repeated = next.0 == kept.0;
            if is_repeated {
                kept.1 += next.1;
            }
            is_repeated
        });
        // Dense attributes have the leading positions, and their loop vectorises.
        let dense_len = x.iter().zip(0..).take_while(|(entry, index)| entry.0 == *index).count();
        for (index, &(position, value)) in x.iter().enumerate() {
            let (row, factor) = (&mut self.cells[get_row_offset(position)..], factor * value);
            let (dense, sparse) = x[..=index].split_at(dense_len.min(index + 1));
            row.iter_mut().zip(dense).for_each(|(cell, entry)| *cell += factor * entry.1);
            sparse.iter().for_each(|&(column, value)| row[column] += factor * value);
        }
    }

    fn count_features(&mut self, term: &Term, variance: f64, features: &[(usize, f64)]) {
        for &(position, value) in features {
            let (sums, curvature) = (&mut self.occurrences[position], variance * value * value);
            sums.count += 1.0;
            sums.variance_sum += variance;
            sums.curvature += curvature;
            sums.extrapolated_curvature += curvature * (1.0 - term.multiplicity.recip());
        }
    }

    /// Returns the block of the weights that have curvature. `describe` returns the weight index
    /// and the label at a position.
    fn into_block(self, describe: impl Fn(usize) -> (usize, usize)) -> BlockHessian {
        let has_curvature = |&position: &usize| self.occurrences[position].curvature.is_normal();
        let positions = Vec::from_iter((0..self.occurrences.len()).filter(has_curvature));
        let (indices, labels) = positions.iter().copied().map(describe).unzip();
        let (mut units, mut cells) =
            (Vec::new(), Vec::with_capacity(get_row_offset(positions.len())));
        for (index, &position) in positions.iter().enumerate() {
            let (row, sums) = (&self.cells[get_row_offset(position)..], self.occurrences[position]);
            cells.extend(positions[..index].iter().map(|&column| row[column]));
            // Weights with few sampled terms can be collinear in the sample but not in the corpus.
            let sampling_ridge = sums.extrapolated_curvature / sums.count.powi(2);
            cells.push(row[position].max(0.0) + RELATIVE_RIDGE * sums.curvature + sampling_ridge);
            units.push((sums.curvature / sums.variance_sum).min(1.0));
        }
        BlockHessian { indices, labels, units, cells }
    }
}
