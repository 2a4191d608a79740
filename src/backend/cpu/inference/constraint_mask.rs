//! Constraints on start labels, arcs and end labels.
//!
//! Viterbi scores a forbidden arc as −∞. The f32 forward-backward cannot, because its underflow
//! bound requires a limited spread of arc scores. It therefore runs with a large finite penalty on
//! forbidden arcs, and reports their total marginal probability. If that is negligible, the result
//! equals that of the hard constraints; otherwise it is recomputed in f64 with −∞.

use std::sync::OnceLock;

use crate::backend::cpu::lattice::transitions::Transitions;
use crate::backend::cpu::scoring::scores::PreparedWeights;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::add_scaled;

/// A softened arc scores this much less than the best arc. This leaves a third of `MAX_LOG_RANGE`
/// for the normalisers of the forward pass.
const FORBIDDEN_ARC_PENALTY: f32 = 45.0;

/// The largest total probability of forbidden arcs that counts as negligible.
const MAX_FORBIDDEN_MASS: f32 = 1e-7;

/// A model's transitions under constraints.
#[derive(Debug)]
pub(super) struct ConstraintMask {
    shape: RowShape,
    /// 0 where allowed, and −∞ where not.
    pub(super) constraints_only: Transitions,
    /// The sum of `constraints_only` and the model's transition scores.
    pub(super) hard: Transitions,
    soft: OnceLock<Transitions>,
}

impl ConstraintMask {
    /// `allowed` is `[Y + 2, Y]`: the arcs indexed by previous label, then the start and end
    /// labels.
    pub(crate) fn new(prepared: &PreparedWeights, allowed: &[bool]) -> Self {
        let shape = prepared.padded_layout.shape;
        let mut head = vec![0.0; prepared.padded_layout.get_head_len()];
        for (row, allowed) in head.chunks_mut(shape.stride).zip(allowed.chunks(shape.label_count)) {
            for (score, &allowed) in row.iter_mut().zip(allowed) {
                *score = if allowed { 0.0 } else { f32::NEG_INFINITY };
            }
        }
        let constraints_only = Transitions::new(shape, &head);
        add_scaled(shape, 1.0, prepared.transitions.get_scores(), &mut head);
        Self {
            shape,
            constraints_only,
            hard: Transitions::new(shape, &head),
            soft: OnceLock::new(),
        }
    }

    pub(super) fn get_soft_transitions(&self) -> &Transitions {
        self.soft.get_or_init(|| {
            let mut scores = self.hard.get_scores().to_vec();
            soften_forbidden_arcs(&mut scores);
            scores.resize(scores.len() + 2 * self.shape.stride, 0.0);
            Transitions::new(self.shape, &scores)
        })
    }
}

/// Replaces −∞ in the `arcs` of one position with their maximum minus `FORBIDDEN_ARC_PENALTY`.
pub(super) fn soften_forbidden_arcs(arcs: &mut [f32]) {
    let softened_score = arcs.iter().copied().fold(f32::MIN, f32::max) - FORBIDDEN_ARC_PENALTY;
    arcs.iter_mut()
        .for_each(|arc| *arc = if *arc == f32::NEG_INFINITY { softened_score } else { *arc });
}

/// Returns whether the `marginals` of the forbidden `arcs` sum to NaN or to more than
/// `MAX_FORBIDDEN_MASS`.
pub(super) fn has_forbidden_mass(arcs: &[f32], marginals: &[f32]) -> bool {
    let forbidden = arcs.iter().zip(marginals).filter(|(arc, _)| **arc == f32::NEG_INFINITY);
    let mass: f64 = forbidden.map(|(_, &marginal)| f64::from(marginal)).sum();
    mass.is_nan() || mass > f64::from(MAX_FORBIDDEN_MASS)
}
