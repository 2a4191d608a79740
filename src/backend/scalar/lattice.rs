//! Forward-backward and Viterbi for one sequence, in f64.
//!
//! With `psi[t, i, j] = arcs[t, i, j] + nodes[t, j]`, the forward recursion is
//!
//! ```text
//! alpha[t, j] = log sum_i exp(alpha[t-1, i] + psi[t, i, j]),    log Z = log sum_j exp(alpha[T-1, j])
//! ```
//!
//! In the backward pass, the arc into `(t, j)` comes from `i` with probability
//! `exp(alpha[t-1, i] + psi[t, i, j] - alpha[t, j])`, which converts the marginals at `t` into the
//! arc marginals and the marginals at `t - 1`. Viterbi is the same recursion with `max` instead of
//! the sum. Scores of any magnitude, including −∞, are handled without overflow or underflow, so
//! the other backends fall back to this module where f32 is insufficient.

use crate::model::ModelKind;

/// A callback that takes a position, its label marginals `[Y]` and the marginals of its incoming
/// arcs `[Y, Y]`.
pub(crate) type MarginalVisitor<'a> = dyn FnMut(usize, &[f64], &[f64]) + 'a;

/// Like [`MarginalVisitor`], but also takes the expectation that the marginals belong to.
pub(crate) type ExpectationVisitor<'a> = dyn FnMut(Expectation, usize, &[f64], &[f64]) + 'a;

/// Returns the allowed labels at a position. An empty slice allows all labels.
pub(crate) type Candidates<'a> = dyn Fn(usize) -> &'a [u32] + 'a;

/// The two expectations whose difference is the gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Expectation {
    Model,
    Empirical,
}

impl Expectation {
    pub(crate) fn get_sign(self) -> f64 {
        match self {
            Self::Model => 1.0,
            Self::Empirical => -1.0,
        }
    }
}

/// A sum of products below this may have lost terms to underflow, and is recomputed in log space.
const MIN_SAFE_SUM: f64 = 1e-250;

/// The scores of one sequence.
#[derive(Debug, Clone)]
pub(crate) struct Lattice {
    kind: ModelKind,
    label_count: usize,
    /// `[T, Y]`
    nodes: Vec<f64>,
    /// `[Y, Y]` for all positions, or `[T, Y, Y]`.
    arcs: Vec<f64>,
    /// `[T, Y]`, for a MEMM: the log normaliser of position `t` after label `i`.
    normalisers: Vec<f64>,
}

/// `exp(arcs - shift)` for one position; cached if all positions share their arc scores.
#[derive(Default)]
struct Factors {
    shift: f64,
    values: Vec<f64>,
}

fn find_max(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max)
}

fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max_value = values.clone().fold(f64::MIN, f64::max);
    max_value + values.map(|x| (x - max_value).exp()).sum::<f64>().ln()
}

/// Returns the first index of the maximum, and the maximum.
fn find_argmax(values: impl Iterator<Item = f64>) -> (usize, f64) {
    values
        .enumerate()
        .fold((0, f64::NEG_INFINITY), |best, next| if next.1 > best.1 { next } else { best })
}

impl Lattice {
    pub(crate) fn new(
        kind: ModelKind,
        label_count: usize,
        nodes: Vec<f64>,
        arcs: Vec<f64>,
    ) -> Self {
        let mut lattice = Self { kind, label_count, nodes, arcs, normalisers: Vec::new() };
        lattice.normalisers = (0..lattice.nodes.len())
            .map(|cell| match kind {
                ModelKind::Memm => log_sum_exp(
                    (0..label_count)
                        .map(|j| lattice.get_raw_score(cell / label_count, cell % label_count, j)),
                ),
                ModelKind::Crf | ModelKind::Maxent => 0.0,
            })
            .collect();
        lattice
    }

    fn get_token_count(&self) -> usize {
        self.nodes.len() / self.label_count
    }

    fn get_arcs(&self, t: usize) -> &[f64] {
        let matrix_len = self.label_count * self.label_count;
        &self.arcs[if self.arcs.len() > matrix_len { t * matrix_len } else { 0 }..][..matrix_len]
    }

    fn get_raw_score(&self, t: usize, i: usize, j: usize) -> f64 {
        let arc = if t > 0 { self.get_arcs(t)[i * self.label_count + j] } else { 0.0 };
        arc + self.nodes[t * self.label_count + j]
    }

    /// Returns the score of label `j` at `t` after label `i`. `i` is ignored if `t` is 0.
    fn get_psi(&self, t: usize, i: usize, j: usize) -> f64 {
        self.get_raw_score(t, i, j) - self.normalisers[t * self.label_count + i]
    }

    /// Returns the score of `path` at position `t`.
    pub(crate) fn get_path_score(&self, path: &[usize], t: usize) -> f64 {
        self.get_psi(t, path[t.saturating_sub(1)], path[t])
    }

    /// Sets the score of every label outside `candidates` to −∞.
    pub(crate) fn restrict_labels(&mut self, candidates: &Candidates<'_>) {
        for (t, row) in self.nodes.chunks_exact_mut(self.label_count).enumerate() {
            let allowed = candidates(t);
            for (label, score) in (0..).zip(row) {
                if !allowed.is_empty() && !allowed.contains(&label) {
                    *score = f64::NEG_INFINITY;
                }
            }
        }
    }

    /// Factorises the sums over `i` at position `t` as
    /// `exp(shift) * sum_i left[i] * factors[i, j]`, which needs Y exponentials instead of the Y²
    /// of log space. Returns `left` and `shift`.
    fn factorise_step(
        &self,
        t: usize,
        previous_alpha: &[f64],
        factors: &mut Factors,
    ) -> (Vec<f64>, f64) {
        if factors.values.is_empty() || self.arcs.len() > factors.values.len() {
            factors.shift = find_max(self.get_arcs(t));
            factors.values =
                self.get_arcs(t).iter().map(|value| (value - factors.shift).exp()).collect();
        }
        let normalisers = &self.normalisers[t * self.label_count..];
        let left: Vec<_> = previous_alpha
            .iter()
            .zip(normalisers)
            .map(|(value, normaliser)| value - normaliser)
            .collect();
        let max_value = find_max(&left);
        (left.iter().map(|value| (value - max_value).exp()).collect(), max_value + factors.shift)
    }

    /// Returns log Z, and calls `visit` with the marginals of each position, from last to first.
    pub(crate) fn compute_marginals(&self, visit: &mut MarginalVisitor<'_>) -> f64 {
        let (label_count, token_count) = (self.label_count, self.get_token_count());
        if token_count == 0 {
            return 0.0;
        }
        let mut factors = Factors::default();
        let mut alpha: Vec<_> = (0..label_count).map(|j| self.get_psi(0, 0, j)).collect();
        let mut sums = vec![0.0; token_count * label_count];
        for t in 1..token_count {
            let previous_alpha = alpha[(t - 1) * label_count..].to_vec();
            let (left, shift) = self.factorise_step(t, &previous_alpha, &mut factors);
            let sums = &mut sums[t * label_count..][..label_count];
            for (value, row) in left.iter().zip(factors.values.chunks_exact(label_count)) {
                sums.iter_mut().zip(row).for_each(|(sum, factor)| *sum += value * factor);
            }
            alpha.extend((0..label_count).map(|j| match sums[j] {
                sum if sum > MIN_SAFE_SUM => sum.ln() + shift + self.nodes[t * label_count + j],
                _ => {
                    log_sum_exp((0..label_count).map(|i| previous_alpha[i] + self.get_psi(t, i, j)))
                }
            }));
        }

        let last = &alpha[(token_count - 1) * label_count..];
        let log_z = log_sum_exp(last.iter().copied());
        let mut nodes: Vec<_> = last.iter().map(|value| (value - log_z).exp()).collect();
        let mut arcs = vec![0.0; label_count * label_count];
        for t in (1..token_count).rev() {
            let previous_alpha = &alpha[(t - 1) * label_count..][..label_count];
            let (left, _) = self.factorise_step(t, previous_alpha, &mut factors);
            let sums = &sums[t * label_count..][..label_count];
            let right: Vec<_> =
                nodes.iter().zip(sums).map(|(p, sum)| p / sum.max(MIN_SAFE_SUM)).collect();
            for ((row, value), factors) in arcs
                .chunks_exact_mut(label_count)
                .zip(left)
                .zip(factors.values.chunks_exact(label_count))
            {
                row.iter_mut()
                    .zip(factors)
                    .zip(&right)
                    .for_each(|((p, factor), right_value)| *p = value * factor * right_value);
            }
            for j in (0..label_count).filter(|&j| sums[j] <= MIN_SAFE_SUM && nodes[j] > 0.0) {
                for i in 0..label_count {
                    arcs[i * label_count + j] = nodes[j]
                        * (previous_alpha[i] + self.get_psi(t, i, j) - alpha[t * label_count + j])
                            .exp();
                }
            }
            visit(t, &nodes, &arcs);
            nodes = arcs.chunks_exact(label_count).map(|row| row.iter().sum()).collect();
        }
        visit(0, &nodes, &[]);
        log_z
    }

    /// Returns the best path. Ties resolve to the lowest label index.
    pub(crate) fn run_viterbi(&self) -> Vec<usize> {
        let (label_count, token_count) = (self.label_count, self.get_token_count());
        if token_count == 0 {
            return Vec::new();
        }
        let mut delta: Vec<_> = (0..label_count).map(|j| self.get_psi(0, 0, j)).collect();
        let mut backpointers = Vec::with_capacity(token_count * label_count);
        for t in 1..token_count {
            let find_predecessor =
                |j| find_argmax((0..label_count).map(|i| delta[i] + self.get_psi(t, i, j)));
            let (predecessors, next): (Vec<_>, Vec<_>) =
                (0..label_count).map(find_predecessor).unzip();
            backpointers.extend(predecessors);
            delta = next;
        }
        let mut path = vec![find_argmax(delta.into_iter()).0; token_count];
        for t in (1..token_count).rev() {
            path[t - 1] = backpointers[(t - 1) * label_count + path[t]];
        }
        path
    }

    /// Returns −log p(candidates), and calls `visit` with the marginals of both expectations in its
    /// gradient.
    pub(crate) fn compute_loss(
        self,
        candidates: &Candidates<'_>,
        visit: &mut ExpectationVisitor<'_>,
    ) -> f64 {
        let label_count = self.label_count;
        let mut restricted = self.clone();
        restricted.restrict_labels(candidates);
        if self.kind != ModelKind::Memm {
            let log_z = self
                .compute_marginals(&mut |t, nodes, arcs| visit(Expectation::Model, t, nodes, arcs));
            return log_z
                - restricted.compute_marginals(&mut |t, nodes, arcs| {
                    visit(Expectation::Empirical, t, nodes, arcs)
                });
        }
        // A MEMM's model expectation at t is conditioned on the empirical marginals at t - 1.
        -restricted.compute_marginals(&mut |t, nodes, arcs| {
            visit(Expectation::Empirical, t, nodes, arcs);
            let (mut model_nodes, mut model_arcs) =
                (vec![0.0; label_count], vec![0.0; label_count * label_count]);
            for i in 0..if t > 0 { label_count } else { 1 } {
                let mass =
                    if t > 0 { arcs[i * label_count..][..label_count].iter().sum() } else { 1.0 };
                for j in (0..label_count).filter(|_| mass > 0.0) {
                    model_arcs[i * label_count + j] = mass * self.get_psi(t, i, j).exp();
                    model_nodes[j] += model_arcs[i * label_count + j];
                }
            }
            visit(Expectation::Model, t, &model_nodes, &model_arcs);
        })
    }
}
