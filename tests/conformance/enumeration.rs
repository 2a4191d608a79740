//! Reference results for short sequences, computed by scoring every path in f64.

use chaincrf::model::ModelKind;

use crate::case::{Case, Sequence};
use crate::outputs::Decoded;

/// The scores of all paths through one sequence.
pub struct Enumeration {
    label_count: usize,
    /// `[T][Y * Y]`: the score of label j after label i. At the first position i is 0.
    pub psi: Vec<Vec<f64>>,
    /// `[paths]`: each path's score, or −∞ if it is not allowed. The label at position t is digit t
    /// of the path index in base Y.
    pub scores: Vec<f64>,
}

pub fn log_sum_exp(scores: &[f64]) -> f64 {
    let max_score = scores.iter().copied().fold(f64::MIN, f64::max);
    max_score + scores.iter().map(|score| (score - max_score).exp()).sum::<f64>().ln()
}

/// Returns the scores of `sequence` in the layout of [`Enumeration::psi`].
pub fn compute_psi(case: &Case, sequence: &Sequence, weights: &[f64]) -> Vec<Vec<f64>> {
    let label_count = case.config.label_count;
    let score_position = |t| {
        let mut psi = vec![0.0; if t == 0 { label_count } else { label_count * label_count }];
        for term in case.get_occurrences(sequence, t) {
            let stride = if term.on_arcs { psi.len() } else { label_count };
            for &(cell, weight_index) in term.entries {
                psi[cell..]
                    .iter_mut()
                    .step_by(stride)
                    .for_each(|score| *score += term.value * weights[weight_index]);
            }
        }
        if case.config.kind == ModelKind::Memm {
            for row in psi.chunks_mut(label_count) {
                let normaliser = log_sum_exp(row);
                row.iter_mut().for_each(|score| *score -= normaliser);
            }
        }
        psi
    };
    (0..sequence.tokens.len()).map(score_position).collect()
}

impl Enumeration {
    pub fn new(case: &Case, sequence: &Sequence, weights: &[f64], forced: bool) -> Self {
        let label_count = case.config.label_count;
        let psi = compute_psi(case, sequence, weights);
        let mut enumeration = Self { label_count, psi, scores: Vec::new() };
        let score_path = |path| {
            let score_cell = |(t, cell): (usize, usize)| {
                let candidates = &sequence.tokens[t].candidates;
                let free = !forced || candidates.is_empty();
                let allowed = free || candidates.contains(&(cell % label_count));
                if allowed { enumeration.psi[t][cell] } else { f64::NEG_INFINITY }
            };
            enumeration.iter_cells(path).map(score_cell).sum()
        };
        enumeration.scores =
            (0..label_count.pow(sequence.tokens.len() as u32)).map(score_path).collect();
        enumeration
    }

    /// Iterates over each position of the path with index `path`, with its cell `i * Y + j`.
    pub fn iter_cells(&self, mut path: usize) -> impl Iterator<Item = (usize, usize)> {
        let mut label = 0;
        (0..self.psi.len()).map(move |t| {
            let previous = label;
            (label, path) = (path % self.label_count, path / self.label_count);
            (t, previous * self.label_count + label)
        })
    }

    /// Returns the marginals of the labels `[T][Y]` and of the label pairs `[T][Y * Y]`.
    pub fn compute_marginals(&self) -> [Vec<Vec<f64>>; 2] {
        let log_z = log_sum_exp(&self.scores);
        let [mut nodes, mut arcs] =
            [1, 2].map(|power| vec![vec![0.0; self.label_count.pow(power)]; self.psi.len()]);
        for (path, score) in self.scores.iter().enumerate() {
            let probability = (score - log_z).exp();
            for (t, cell) in self.iter_cells(path) {
                nodes[t][cell % self.label_count] += probability;
                arcs[t][cell] += probability;
            }
        }
        [nodes, arcs]
    }

    /// Returns the lowest index among the best paths: ties resolve to the lowest last label, then
    /// to the lowest preceding label, and so on.
    fn find_best_path(&self) -> usize {
        let max_score = self.scores.iter().copied().fold(f64::MIN, f64::max);
        self.scores.iter().position(|&score| score == max_score).unwrap()
    }
}

pub fn decode_case(case: &Case, forced: bool) -> Decoded {
    let mut decoded = Decoded::default();
    for sequence in &case.data {
        let enumeration = Enumeration::new(case, sequence, &case.weights, forced);
        decoded.log_z.push(log_sum_exp(&enumeration.scores));
        decoded.probabilities.extend(enumeration.compute_marginals()[0].concat());
        for (t, cell) in enumeration.iter_cells(enumeration.find_best_path()) {
            decoded.labels.push(cell % enumeration.label_count);
            decoded.scores.push(enumeration.psi[t][cell]);
        }
    }
    decoded
}

pub fn compute_loss(case: &Case, weights: &[f64]) -> f64 {
    let compute_sequence_loss = |sequence: &Sequence| {
        let [free, forced] = [false, true]
            .map(|forced| log_sum_exp(&Enumeration::new(case, sequence, weights, forced).scores));
        sequence.weight * (free - forced)
    };
    case.data.iter().map(compute_sequence_loss).sum()
}

/// Returns the gradient and the Hessian diagonal of a CRF, from the probabilities of all paths.
pub fn compute_derivatives(case: &Case) -> (Vec<f64>, Vec<f64>) {
    let [mut gradient, mut curvature] = [0; 2].map(|_| vec![0.0; case.weights.len()]);
    for sequence in &case.data {
        let [free, forced] = [false, true].map(|forced| {
            Enumeration::new(case, sequence, &case.weights, forced).compute_marginals()
        });
        for t in 0..sequence.tokens.len() {
            for term in case.get_occurrences(sequence, t) {
                let (table, value) = (usize::from(term.on_arcs), term.value);
                for &(cell, weight_index) in term.entries {
                    let marginal = free[table][t][cell];
                    gradient[weight_index] +=
                        sequence.weight * value * (marginal - forced[table][t][cell]);
                    curvature[weight_index] +=
                        sequence.weight * value * value * marginal * (1.0 - marginal);
                }
            }
        }
    }
    (gradient, curvature)
}

/// Returns the derivative of the loss along `direction`, by central differences. With this `STEP`,
/// the truncation and rounding errors are each about 1e-8 for losses up to 1e4.
pub fn compute_directional_derivative(case: &Case, direction: &[f64]) -> f64 {
    const STEP: f64 = 1e-4;
    let compute_loss_at = |step: f64| {
        let perturbed: Vec<_> =
            case.weights.iter().zip(direction).map(|(w, d)| w + step * d).collect();
        compute_loss(case, &perturbed)
    };
    (compute_loss_at(STEP) - compute_loss_at(-STEP)) / (2.0 * STEP)
}
