//! One block of the preconditioner: its factor, and its part of the point and of the history.
//!
//! Under an L1 penalty the factor covers only the free weights, which are nonzero or have a nonzero
//! pseudo-gradient, and is recomputed when that set changes. Setting a weight to zero at the border
//! of its orthant would undo the cancellation between correlated weights, so a step is projected
//! onto the orthant in the metric of the block, and likewise a stored step onto the free weights.

use super::cholesky::{Cholesky, axpy, dot, get_row_offset};
use super::hessian::BlockHessian;
use crate::backend::{PairProducts, Penalty};

/// The maximum number of orthants in which [`Block::minimise_model`] takes a step.
const MAX_ORTHANT_COUNT: usize = 8;

/// The coefficients of the search direction, as in a
/// [`DirectionRequest`](crate::backend::DirectionRequest).
#[derive(Debug)]
pub(crate) struct DirectionCoefficients {
    pub(crate) s: Vec<f64>,
    pub(crate) y: Vec<f64>,
    pub(crate) v: f64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Pair {
    pub(super) s: Vec<f64>,
    pub(super) y: Vec<f64>,
    /// It is `None` until it has been computed for the current factor.
    free: Option<FreePair>,
}

/// A pair on the free weights.
#[derive(Debug, Clone)]
struct FreePair {
    /// The step of the free weights alone that changes their gradient by `y`.
    s: Vec<f64>,
    y: Vec<f64>,
    /// `L⁻¹ y`
    solved_y: Vec<f64>,
}

/// The weights of a block, and the gradient of the loss.
#[derive(Debug, Clone, Default)]
pub(super) struct BlockPoint {
    pub(super) weights: Vec<f64>,
    pub(super) gradient: Vec<f64>,
}

impl BlockPoint {
    fn compute_pseudo_gradient(&self, penalty: Penalty) -> Vec<f64> {
        let compute = |(&w, &g): (&f64, &f64)| penalty.compute_pseudo_gradient(w, g);
        self.weights.iter().zip(&self.gradient).map(compute).collect()
    }

    /// Returns the positions of the weights that a step may change.
    fn list_free(&self, v: &[f64], penalty: Penalty) -> Vec<usize> {
        let is_free = |&k: &usize| penalty.l1 == 0.0 || self.weights[k] != 0.0 || v[k] != 0.0;
        (0..v.len()).filter(is_free).collect()
    }
}

/// The factor of a block's damped Hessian, restricted to some of its weights.
#[derive(Debug, Default)]
struct Factor {
    free: Vec<usize>,
    cholesky: Cholesky,
}

impl Factor {
    fn new(hessian: &BlockHessian, free: Vec<usize>, l2: f64, damping: f64) -> Self {
        let cholesky = Cholesky::factorise(free.len(), |i, j| {
            let ridge = if i == j { l2 + damping * hessian.units[free[i]] } else { 0.0 };
            hessian.cells[get_row_offset(free[i]) + free[j]] + ridge
        });
        Self { free, cholesky }
    }

    fn select_free(&self, x: &[f64]) -> Vec<f64> {
        self.free.iter().map(|&k| x[k]).collect()
    }

    fn restrict_pair(&self, hessian: &BlockHessian, pair: &Pair) -> FreePair {
        let (mut s, y) = (self.select_free(&pair.s), self.select_free(&pair.y));
        let is_dropped = |k: &usize| pair.s[*k] != 0.0 && self.free.binary_search(k).is_err();
        let dropped = Vec::from_iter((0..pair.s.len()).filter(is_dropped));
        if !dropped.is_empty() {
            let get_cell = |i: usize, j: usize| hessian.cells[get_row_offset(i.max(j)) + i.min(j)];
            let multiply_row =
                |&i: &usize| dropped.iter().map(|&j| get_cell(i, j) * pair.s[j]).sum();
            let mut correction: Vec<f64> = self.free.iter().map(multiply_row).collect();
            self.cholesky.solve(&mut correction);
            axpy(1.0, &correction, &mut s);
        }
        let mut solved_y = y.clone();
        self.cholesky.solve_lower(&mut solved_y);
        FreePair { s, y, solved_y }
    }

    /// Modifies `step`, on the free weights, so that it ends in the orthant of `weights`. The weight
    /// that leaves the orthant first is fixed at zero and the others compensate, until none leaves.
    fn project_onto_orthant(&self, weights: &[f64], v: &[f64], step: &mut [f64]) {
        // The columns of the Cholesky factor of the inverse Hessian, pivoted on the fixed weights.
        let (mut columns, mut is_fixed) = (Vec::<Vec<f64>>::new(), vec![false; step.len()]);
        // A step within the orthant, which moves towards `step` until a weight reaches zero.
        let mut feasible = vec![0.0; step.len()];
        loop {
            let find_crossing = |(i, &k): (usize, &usize)| {
                let orthant = if weights[k] == 0.0 { -v[k] } else { weights[k] };
                (!is_fixed[i] && (weights[k] + step[i]) * orthant < 0.0)
                    .then(|| (i, (weights[k] + feasible[i]) / (feasible[i] - step[i])))
            };
            let crossings = self.free.iter().enumerate().filter_map(find_crossing);
            let Some((i, fraction)) = crossings.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            let fraction = if fraction > 0.0 { fraction.min(1.0) } else { 0.0 };
            feasible.iter_mut().zip(&*step).for_each(|(x, end)| *x += fraction * (end - *x));
            let mut column = vec![0.0; step.len()];
            column[i] = 1.0;
            self.cholesky.solve(&mut column);
            columns.iter().for_each(|earlier| axpy(-earlier[i], earlier, &mut column));
            is_fixed[i] = true;
            if column[i] > 0.0 {
                axpy(-(weights[self.free[i]] + step[i]) / column[i], &column, step);
                let scale = column[i].sqrt().recip();
                columns.push(column.iter().map(|x| scale * x).collect());
            }
        }
        for (i, &k) in self.free.iter().enumerate().filter(|&(i, _)| is_fixed[i]) {
            step[i] = -weights[k];
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Block {
    pub(super) hessian: BlockHessian,
    /// The position of each weight in the sorted indices of all blocks.
    pub(super) positions: Vec<usize>,
    pub(super) point: BlockPoint,
    /// The correction pairs, by slot.
    pub(super) pairs: Vec<Pair>,
    factor: Factor,
    /// `L⁻¹ v` on the free weights, as of the last [`Self::compute_products`].
    solved_v: Vec<f64>,
}

impl Block {
    pub(super) fn new(hessian: BlockHessian, positions: Vec<usize>) -> Self {
        Self { hessian, positions, ..Self::default() }
    }

    /// Returns this block's part of `values`, which has `(w, g)` for the weights of all blocks.
    pub(super) fn select_point(&self, values: &[[f64; 2]]) -> BlockPoint {
        let (weights, gradient) =
            self.positions.iter().map(|&k| (values[k][0], values[k][1])).unzip();
        BlockPoint { weights, gradient }
    }

    /// Returns the pair that leads from the current point to `next`.
    pub(super) fn make_pair(&self, next: &BlockPoint, penalty: Penalty) -> Pair {
        let compute = |k: usize| {
            let s = next.weights[k] - self.point.weights[k];
            let y = next.gradient[k] - self.point.gradient[k] + penalty.l2 * s;
            (s, y)
        };
        let (s, y) = (0..self.positions.len()).map(compute).unzip();
        Pair { s, y, free: None }
    }

    /// Returns `s·y`, and `s·v` at `next`, for the pair that leads there.
    pub(super) fn measure_step(&self, next: &BlockPoint, penalty: Penalty) -> [f64; 2] {
        let Pair { s, y, .. } = self.make_pair(next, penalty);
        [dot(&s, &y), dot(&s, &next.compute_pseudo_gradient(penalty))]
    }

    /// Returns this block's terms of the Gram matrix of the pairs in `slots`: for each pair `j`,
    /// the products of the pairs `i <= j` with `y[j]`, and in the last column also with `v`.
    pub(super) fn compute_products(
        &mut self,
        slots: &[usize],
        penalty: Penalty,
        damping: f64,
    ) -> Vec<PairProducts> {
        let v = self.point.compute_pseudo_gradient(penalty);
        let free = self.point.list_free(&v, penalty);
        if free != self.factor.free {
            self.factor = Factor::new(&self.hessian, free, penalty.l2, damping);
            self.pairs.iter_mut().for_each(|pair| pair.free = None);
        }
        let v = self.factor.select_free(&v);
        self.solved_v.clone_from(&v);
        self.factor.cholesky.solve_lower(&mut self.solved_v);
        for &slot in slots {
            if self.pairs[slot].free.is_none() {
                self.pairs[slot].free =
                    Some(self.factor.restrict_pair(&self.hessian, &self.pairs[slot]));
            }
        }
        let mut products = Vec::with_capacity(get_row_offset(slots.len()));
        for (j, newest) in self.iter_free_pairs(slots).enumerate() {
            let is_last = j + 1 == slots.len();
            products.extend(self.iter_free_pairs(&slots[..=j]).map(|pair| PairProducts {
                s_newest: dot(&pair.s, &newest.y),
                y_newest: dot(&pair.solved_y, &newest.solved_y),
                s_v: if is_last { dot(&pair.s, &v) } else { 0.0 },
                y_v: if is_last { dot(&pair.solved_y, &self.solved_v) } else { 0.0 },
            }));
        }
        products
    }

    fn iter_free_pairs(&self, slots: &[usize]) -> impl Iterator<Item = &FreePair> {
        slots.iter().flat_map(|&slot| &self.pairs[slot].free)
    }

    /// Returns the position of each free weight among all blocks, with its element of the search
    /// direction. [`Self::compute_products`] must have run for `slots`.
    pub(super) fn compute_direction(
        &self,
        slots: &[usize],
        coefficients: &DirectionCoefficients,
        penalty: Penalty,
    ) -> Vec<(usize, f64)> {
        let Factor { free, cholesky } = &self.factor;
        let mut direction = Vec::from_iter(self.solved_v.iter().map(|x| coefficients.v * x));
        for (pair, &factor) in self.iter_free_pairs(slots).zip(&coefficients.y) {
            axpy(factor, &pair.solved_y, &mut direction);
        }
        cholesky.solve_upper(&mut direction);
        for (pair, &factor) in self.iter_free_pairs(slots).zip(&coefficients.s) {
            axpy(factor, &pair.s, &mut direction);
        }
        if penalty.l1 > 0.0 {
            let v = self.point.compute_pseudo_gradient(penalty);
            self.factor.project_onto_orthant(&self.point.weights, &v, &mut direction);
        }
        free.iter().map(|&k| self.positions[k]).zip(direction).collect()
    }

    /// Minimises the undamped quadratic model of the objective over this block. Returns the
    /// decrease, as one term for each weight.
    pub(super) fn minimise_model(&self, penalty: Penalty) -> Vec<f64> {
        let (mut point, len) = (self.point.clone(), self.positions.len());
        let mut decreases = vec![0.0; len];
        for _ in 0..if penalty.l1 > 0.0 { MAX_ORTHANT_COUNT } else { 1 } {
            let v = point.compute_pseudo_gradient(penalty);
            let factor = Factor::new(&self.hessian, point.list_free(&v, penalty), penalty.l2, 0.0);
            let mut free_step = Vec::from_iter(factor.free.iter().map(|&k| -v[k]));
            factor.cholesky.solve(&mut free_step);
            if penalty.l1 > 0.0 {
                factor.project_onto_orthant(&point.weights, &v, &mut free_step);
            }
            let (mut step, mut change) = (vec![0.0; len], vec![0.0; len]);
            factor.free.iter().zip(free_step).for_each(|(&k, d)| step[k] = d);
            for i in 0..len {
                let row = &self.hessian.cells[get_row_offset(i)..][..=i];
                change[i] += dot(row, &step[..=i]);
                axpy(step[i], &row[..i], &mut change);
            }
            let compute_decrease =
                |k: usize| -step[k] * (v[k] + 0.5 * (change[k] + penalty.l2 * step[k]));
            let step_decreases = Vec::from_iter((0..len).map(compute_decrease));
            let (decrease, total): (f64, f64) =
                (step_decreases.iter().sum(), decreases.iter().sum());
            if decrease <= 0.05 * total {
                break;
            }
            axpy(1.0, &step_decreases, &mut decreases);
            axpy(1.0, &step, &mut point.weights);
            axpy(1.0, &change, &mut point.gradient);
        }
        decreases
    }
}
