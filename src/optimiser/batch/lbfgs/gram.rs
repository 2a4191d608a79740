//! The L-BFGS two-loop recursion, run on inner products instead of vectors.
//!
//! With correction pairs `(s[i], y[i])` from oldest to newest (`m`), the gradient `v` and the
//! initial inverse Hessian `gamma * D`:
//!
//! ```text
//! gamma = s[m]·y[m] / y[m]·D y[m]
//! a[i]  = -(s[i]·v + sum_{j>i} a[j] s[i]·y[j]) / s[i]·y[i]                            i = m..1
//! b[i]  = a[i] + (gamma (y[i]·D v + sum_j a[j] y[i]·D y[j]) - sum_{j<i} b[j] s[j]·y[i]) / s[i]·y[i]
//! d     = sum_i b[i] s[i] - gamma D (v + sum_i a[i] y[i])
//! ```
//!
//! An iteration therefore makes two passes over the history, instead of four per pair. The method
//! is from Chen, Wang and Zhou, "Large-scale L-BFGS using MapReduce" (2014).

use crate::Result;
use crate::backend::PairProducts;
use crate::optimiser::batch::blocks::DirectionCoefficients;
use crate::optimiser::core::state_visitor::{StateVisitor, keys};

/// The Gram matrix of the correction pairs in a backend's history.
#[derive(Debug, Clone, Default)]
pub(super) struct Gram {
    /// The slot of each pair, oldest first.
    slots: Vec<usize>,
    /// `columns[j][i]`, for `i <= j`: the products of pair `i` with `y[j]`. The last column also
    /// has each pair's products with the current `v`.
    columns: Vec<Vec<PairProducts>>,
}

impl Gram {
    pub(super) fn get_slots(&self) -> &[usize] {
        &self.slots
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn visit_state(
        &mut self,
        capacity: usize,
        visitor: &mut StateVisitor<'_, '_>,
    ) -> Result<()> {
        visitor.visit_vec(keys::HISTORY_SLOTS, &mut self.slots)?;
        let slots = &self.slots;
        let is_valid_slot = |k: usize| slots[k] < capacity && !slots[..k].contains(&slots[k]);
        visitor.validate_restored((0..slots.len()).all(is_valid_slot), keys::HISTORY_SLOTS)?;
        self.columns.resize(slots.len(), Vec::new());
        for (j, column) in self.columns.iter_mut().enumerate() {
            column.resize(j + 1, PairProducts::default());
            visitor.visit_slice(&format!("{}.{j}", keys::PAIR_PRODUCTS), column)?;
        }
        Ok(())
    }

    /// Reserves a slot for a new pair, evicting the oldest pair if all `capacity` slots are in use.
    /// Returns the occupied slots, followed by the reserved one.
    pub(super) fn reserve_slot(&mut self, capacity: usize) -> Vec<usize> {
        if self.slots.len() == capacity {
            self.slots.remove(0);
            self.columns.remove(0);
            self.columns.iter_mut().for_each(|column| _ = column.remove(0));
        }
        let free_slot = (0..capacity).find(|slot| !self.slots.contains(slot));
        self.slots.iter().copied().chain(free_slot).collect()
    }

    /// Records the `products` for the `slots` that [`Self::reserve_slot`] returned. The new pair is
    /// discarded unless `is_pair_usable`.
    pub(super) fn record_pair(
        &mut self,
        slots: &[usize],
        products: Vec<PairProducts>,
        is_pair_usable: bool,
    ) {
        if is_pair_usable {
            self.slots = slots.to_vec();
            self.columns.push(products);
        } else if let Some(last) = self.columns.last_mut() {
            for (pair, current) in last.iter_mut().zip(products) {
                (pair.s_v, pair.y_v) = (current.s_v, current.y_v);
            }
        }
    }

    /// Returns the coefficients of the quasi-Newton direction, which is `-D v` if there are no
    /// pairs. Each of `block_products` has further terms of the columns, concatenated.
    pub(super) fn compute_coefficients(
        &self,
        block_products: &[Vec<PairProducts>],
    ) -> DirectionCoefficients {
        let mut columns = self.columns.clone();
        for terms in block_products {
            columns.iter_mut().flatten().zip(terms).for_each(|(sum, &term)| *sum += term);
        }
        let Some(current) = columns.last() else {
            return DirectionCoefficients { s: Vec::new(), y: Vec::new(), v: -1.0 };
        };
        let m = current.len();
        let s_y = |i: usize, j: usize| columns[j][i].s_newest;
        let y_y = |i: usize, j: usize| columns[i.max(j)][i.min(j)].y_newest;
        // A pair can lose its curvature when weights become fixed at zero, and is then skipped.
        let usable = Vec::from_iter((0..m).filter(|&i| s_y(i, i) > 0.0 && y_y(i, i) > 0.0));
        let gamma = usable.last().map_or(1.0, |&i| s_y(i, i) / y_y(i, i));
        let (mut a, mut b) = (vec![0.0; m], vec![0.0; m]);
        for &i in usable.iter().rev() {
            a[i] =
                -(current[i].s_v + (i + 1..m).map(|j| a[j] * s_y(i, j)).sum::<f64>()) / s_y(i, i);
        }
        for &i in &usable {
            let scaled = current[i].y_v + (0..m).map(|j| a[j] * y_y(i, j)).sum::<f64>();
            b[i] =
                a[i] + (gamma * scaled - (0..i).map(|j| b[j] * s_y(j, i)).sum::<f64>()) / s_y(i, i);
        }
        DirectionCoefficients { s: b, y: a.iter().map(|a| -gamma * a).collect(), v: -gamma }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::random::Random;

    /// A recursion with its loops in the wrong order still converges, but fails this test.
    #[test]
    fn direction_satisfies_secant_equation_of_newest_pair() {
        const LEN: usize = 9;
        let mut random = Random::new(1, 0);
        let mut random_vector =
            || -> [f64; LEN] { std::array::from_fn(|_| random.next_f64() + 0.1) };
        let (scale, hessian) = (random_vector(), random_vector());
        let dot = |x: [f64; LEN], y: [f64; LEN], d: [f64; LEN]| {
            (0..LEN).map(|k| x[k] * y[k] * d[k]).sum::<f64>()
        };
        let (mut gram, mut stored) = (Gram::default(), [([0.0; LEN], [0.0; LEN]); 3]);
        for _ in 0..7 {
            let s = random_vector().map(|x| x - 0.6);
            let v = std::array::from_fn(|k| s[k] * hessian[k]);
            let slots = gram.reserve_slot(stored.len());
            stored[slots[slots.len() - 1]] = (s, v);
            let products = slots.iter().map(|&slot| {
                let (s_v, y_v) =
                    (dot(stored[slot].0, v, [1.0; LEN]), dot(stored[slot].1, v, scale));
                PairProducts { s_newest: s_v, y_newest: y_v, s_v, y_v }
            });
            gram.record_pair(&slots, products.collect(), true);
            let coefficients = gram.compute_coefficients(&[]);
            for k in 0..LEN {
                let pairs = slots.iter().enumerate().map(|(i, &slot)| {
                    coefficients.s[i] * stored[slot].0[k]
                        + scale[k] * coefficients.y[i] * stored[slot].1[k]
                });
                let d = pairs.sum::<f64>() + scale[k] * coefficients.v * v[k];
                assert!((d + s[k]).abs() < 1e-12, "found {d}, expected {}", -s[k]);
            }
        }
    }
}
