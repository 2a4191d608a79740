//! Inputs and outputs of the fused optimiser passes.
//!
//! Throughout, for weights `w` and the gradient `g` of the loss alone:
//!
//! ```text
//! v = g + l2 * w + l1 * sign(w)    where w is not 0
//! v = sign(g) * max(0, |g| - l1)   where it is
//! ```
//!
//! is the gradient of the whole objective (OWL-QN's pseudo-gradient when l1 > 0), and `D` is a
//! diagonal preconditioner: a positive scale for each weight, 1 by default. It must be zero on the
//! [subset](crate::backend::TrainingBackend::set_subset) of the history, and nowhere else.

/// The penalty `l1 * |w|₁ + (l2 / 2) * |w|²`.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Penalty {
    /// The coefficient of the L1 norm.
    pub l1: f64,
    /// Twice the coefficient of the squared L2 norm.
    pub l2: f64,
}

impl Penalty {
    /// Returns the penalty for weights with the given `l1_norm` and `squared_norm`.
    pub(crate) fn compute_value(self, l1_norm: f64, squared_norm: f64) -> f64 {
        self.l1 * l1_norm + 0.5 * self.l2 * squared_norm
    }

    /// Returns `v` for the weight `w`, where the gradient of the loss is `g`.
    pub(crate) fn compute_pseudo_gradient(self, w: f64, g: f64) -> f64 {
        if w == 0.0 {
            g.signum() * (g.abs() - self.l1).max(0.0)
        } else {
            g + self.l2 * w + self.l1 * w.signum()
        }
    }
}

/// A weight vector and the gradient of the unpenalised loss at it.
#[derive(Debug)]
pub struct Point<V> {
    /// `w`
    pub weights: V,
    /// `g`
    pub gradient: V,
}

/// How OWL-QN constrains the search direction to an orthant. No effect without an L1 penalty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Orthant {
    /// The published algorithm: `d[i]` is set to zero wherever `d[i] * v[i] >= 0`.
    Strict,
    /// That rule applies only where `w[i] = 0`, and `y[i]` is set to zero wherever `s[i] = 0`.
    Relaxed,
}

/// The input of
/// [`TrainingBackend::update_history`](crate::backend::TrainingBackend::update_history).
#[derive(Debug)]
pub struct HistoryUpdate<'a, V> {
    /// The point at which `v` is evaluated.
    pub point: &'a Point<V>,
    /// The previous point. If given, `s = w - w_previous` and `y = g - g_previous + l2 * s` are
    /// first stored in the last of `slots`, as zeros where `D` is zero.
    pub previous: Option<&'a Point<V>>,
    /// The slots in use, oldest first.
    pub slots: &'a [usize],
    /// `D`
    pub scale: Option<&'a V>,
    /// The penalty in `v` and `y`.
    pub penalty: Penalty,
    /// Selects whether `y[i]` is set to zero where `s[i] = 0`.
    pub orthant: Orthant,
}

/// The inner products of one stored pair (s, y). `newest` is the `y` in the last of
/// [`HistoryUpdate::slots`].
#[derive(Debug, Clone, Copy, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PairProducts {
    /// `s · newest`
    pub s_newest: f64,
    /// `y · D newest`
    pub y_newest: f64,
    /// `s · v`
    pub s_v: f64,
    /// `y · D v`
    pub y_v: f64,
}

impl std::ops::AddAssign for PairProducts {
    fn add_assign(&mut self, other: Self) {
        self.s_newest += other.s_newest;
        self.y_newest += other.y_newest;
        self.s_v += other.s_v;
        self.y_v += other.y_v;
    }
}

/// The output of
/// [`TrainingBackend::update_history`](crate::backend::TrainingBackend::update_history).
#[derive(Debug, Clone, Default, PartialEq)]
pub struct InnerProducts {
    /// One entry for each of [`HistoryUpdate::slots`], in the same order.
    pub pairs: Vec<PairProducts>,
    /// `v · v`
    pub v_v: f64,
    /// `(w, g)` for each weight in the subset of the history.
    pub subset: Vec<[f64; 2]>,
}

/// The input of
/// [`TrainingBackend::compute_direction`](crate::backend::TrainingBackend::compute_direction),
/// which computes `d = sum(s_factors[i] * s[i]) + D * (v_factor * v + sum(y_factors[i] * y[i]))`
/// and then applies the `orthant` constraint.
#[derive(Debug)]
pub struct DirectionRequest<'a, V> {
    /// The point at which `v` is evaluated and from which the step starts.
    pub origin: &'a Point<V>,
    /// The slots of the pairs to combine.
    pub slots: &'a [usize],
    /// The coefficient of `s` for each of `slots`.
    pub s_factors: &'a [f64],
    /// The coefficient of `y` for each of `slots`.
    pub y_factors: &'a [f64],
    /// The coefficient of `v`.
    pub v_factor: f64,
    /// `d` for each weight in the subset of the history, before the `orthant` constraint.
    pub subset_direction: &'a [f64],
    /// `D`
    pub scale: Option<&'a V>,
    /// The penalty in `v`.
    pub penalty: Penalty,
    /// Selects which elements of `d` are set to zero.
    pub orthant: Orthant,
    /// The step size of the first trial point.
    pub step_size: f64,
}

/// Statistics of a line-search trial point.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TrialStatistics {
    /// `v · (trial - w)`: the first-order prediction of the change in the objective.
    pub predicted_change: f64,
    /// `|trial|₁`
    pub l1_norm: f64,
    /// `|trial|²`
    pub squared_norm: f64,
    /// The number of nonzero elements of `trial`.
    pub nonzero_count: usize,
}

/// The output of
/// [`TrainingBackend::evaluate_first_trial`](crate::backend::TrainingBackend::evaluate_first_trial).
#[derive(Debug, Clone, PartialEq)]
pub struct TrialEvaluation {
    /// The statistics of the trial point.
    pub statistics: TrialStatistics,
    /// The loss there, without penalties.
    pub loss: f64,
    /// The inner products, with the pair that leads to the trial point as the newest.
    pub products: InnerProducts,
}

/// One SGD update: `w = decay * w - learning_rate * gradient`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SgdStep {
    /// The coefficient of the mini-batch's summed gradient.
    pub learning_rate: f64,
    /// The weight decay multiplier, in (0, 1].
    pub decay: f64,
}

/// The input of [`TrainingBackend::run_sgd_epoch`](crate::backend::TrainingBackend::run_sgd_epoch).
#[derive(Debug, Clone, Copy)]
pub struct SgdEpoch<'a> {
    /// The indices of the sequences to process, in order. May be a subset of the batch.
    pub order: &'a [u32],
    /// The number of consecutive entries of `order` in each mini-batch.
    pub batch_size: usize,
    /// One entry for each mini-batch.
    pub steps: &'a [SgdStep],
    /// If set, the weights are projected onto the L2 ball of this radius after each update.
    pub radius: Option<f64>,
}
