//! The magnitudes of the attribute values, and the diagonal scales that are derived from them.

use rayon::prelude::*;

use super::Problem;
use super::options::Options;
use crate::backend::{MAX_F32_SEQUENCE_WEIGHT, TrainingBackend, Transform};
use crate::corpus::Rows;
use crate::model::Table;
use crate::support::communicator::ReduceOp;
use crate::{Communicator, Result};

/// Attribute values whose mean square is in this range need no rescaling.
const WELL_SCALED_RANGE: std::ops::RangeInclusive<f32> = 1e-3..=100.0;

/// Margin trainers do not rescale attribute values whose mean square is in this range.
const WELL_SCALED_MARGIN_RANGE: std::ops::RangeInclusive<f32> = 1e-5..=100.0;

/// A squared value above this multiple of the mean square is an outlier. By Markov's inequality, at
/// most one value in this many qualifies.
const OUTLIER_RATIO: f32 = 100.0;

/// Returns the mean square of each attribute's nonzero values for which `predicate(id, square)`
/// holds, or 1 for an attribute without such values. The result is empty if `rows` has no values.
fn compute_mean_squares(
    table: &Table,
    rows: Option<&Rows>,
    communicator: Communicator,
    predicate: impl Fn(usize, f32) -> bool,
) -> Vec<f32> {
    let Some(Rows { ids, values: Some(values), .. }) = rows else { return Vec::new() };
    let mut sums = vec![[0.0; 2]; table.get_row_count()];
    for (&id, &value) in ids.iter().zip(values.iter()) {
        if value != 0.0 && predicate(id as usize, value * value) {
            let [square, count] = &mut sums[id as usize];
            (*square, *count) = (*square + f64::from(value).powi(2), *count + 1.0);
        }
    }
    communicator.all_reduce(ReduceOp::Sum, sums.as_flattened_mut());
    let mean = |&[square, count]: &[f64; 2]| {
        if count > 0.0 { (square / count).clamp(1e-30, 1e33) as f32 } else { 1.0 }
    };
    sums.iter().map(mean).collect()
}

/// Returns the weight table and the attribute rows for nodes, then for edges.
fn get_tables_and_rows<'a>(problem: &Problem<'a>) -> [(&'a Table, Option<&'a Rows>); 2] {
    let Problem { layout, sequences, .. } = problem;
    [
        (layout.get_node_table(), Some(&sequences.nodes)),
        (layout.get_edge_table(), sequences.edges.as_ref()),
    ]
}

/// Returns, for each weight, `transform` of its attribute's mean square, or 1 if it has none.
fn expand_to_weights(
    problem: &Problem<'_>,
    mean_squares: &[Vec<f32>; 2],
    transform: impl Fn(f32) -> f32,
) -> Vec<f32> {
    let mut values = vec![1.0; problem.layout.get_weight_count()];
    for ((table, _), mean_squares) in get_tables_and_rows(problem).into_iter().zip(mean_squares) {
        for (row, &square) in mean_squares.iter().enumerate() {
            values[table.get_row(row).weight_range].fill(transform(square));
        }
    }
    values
}

/// Statistics on the magnitudes of a corpus's attribute values and sequence weights.
pub(crate) struct ScaleStatistics {
    /// The mean square of each attribute, for nodes and for edges. Empty if all values are 1.
    mean_squares: [Vec<f32>; 2],
    /// The lower bound applied to mean squares. Below it, the L2 penalty dominates the curvature.
    min_mean_square: f32,
    /// Whether some attribute's values or some sequence's weight are so extreme that no single step
    /// size suits all weights.
    pub(crate) is_ill_conditioned: bool,
    /// Whether some sequence weight is large enough to require f64 accumulation.
    pub(crate) needs_f64: bool,
}

impl ScaleStatistics {
    pub(crate) fn from_problem(
        problem: &Problem<'_>,
        options: &Options,
        communicator: Communicator,
    ) -> Self {
        let mean_squares = get_tables_and_rows(problem)
            .map(|(table, rows)| compute_mean_squares(table, rows, communicator, |_, _| true));
        let min_mean_square = options.get_penalty().l2.min(1.0) as f32;
        let has_extreme_values = mean_squares
            .iter()
            .flatten()
            .any(|square| !WELL_SCALED_RANGE.contains(&square.max(min_mean_square)));
        let weights = problem.sequences.weights.as_deref().unwrap_or_default();
        let max_weight = communicator.all_reduce_max(weights.iter().copied().fold(0.0, f32::max));
        let is_ill_conditioned = options.algorithm.is_likelihood_based()
            && (has_extreme_values || max_weight > *WELL_SCALED_RANGE.end());
        Self {
            mean_squares,
            min_mean_square,
            is_ill_conditioned,
            needs_f64: max_weight > MAX_F32_SEQUENCE_WEIGHT,
        }
    }

    /// Returns whether `value` is an outlier among the values of the node attribute `id`.
    pub(crate) fn is_outlier(&self, id: usize, value: f32) -> bool {
        self.mean_squares[0].get(id).is_some_and(|square| value * value > OUTLIER_RATIO * square)
    }

    /// Returns, for each weight, the mean square of its attribute's values, capped at 1. Returns
    /// `None` if all are 1.
    pub(crate) fn compute_small_units(&self, problem: &Problem<'_>) -> Option<Vec<f32>> {
        let get_unit = |square: f32| square.clamp(self.min_mean_square, 1.0);
        let has_small_units =
            self.mean_squares.iter().flatten().any(|&square| get_unit(square) < 1.0);
        has_small_units.then(|| expand_to_weights(problem, &self.mean_squares, get_unit))
    }

    /// Returns, for each weight, the factor that normalises its attribute's values to a mean square
    /// of 1, ignoring outliers. The factor is 1 if the mean square is in
    /// `WELL_SCALED_MARGIN_RANGE`. Returns `None` if all mean squares, including outliers, are in
    /// that range.
    pub(crate) fn compute_margin_scales(&self, problem: &Problem<'_>) -> Option<Vec<f32>> {
        let is_well_scaled = |square: &f32| WELL_SCALED_MARGIN_RANGE.contains(square);
        self.mean_squares.iter().flatten().find(|square| !is_well_scaled(square))?;
        let trimmed = std::array::from_fn(|side| {
            let is_inlier =
                |id: usize, square| square <= OUTLIER_RATIO * self.mean_squares[side][id];
            let (table, rows) = get_tables_and_rows(problem)[side];
            compute_mean_squares(table, rows, Communicator::default(), is_inlier)
        });
        let factor =
            |square: f32| if is_well_scaled(&square) { 1.0 } else { square.sqrt().recip() };
        Some(expand_to_weights(problem, &trimmed, factor))
    }
}

/// Replaces each element `h` of `curvature` with `1 / (h + l2 + damping * unit)`. Each of `units`
/// defaults to 1.
pub(crate) fn invert_curvature<B: TrainingBackend>(
    backend: &B,
    curvature: &mut B::Vector,
    units: Option<&[f32]>,
    l2: f64,
    damping: f64,
) -> Result<()> {
    let (l2, damping) = (l2 as f32, damping as f32);
    let Some(units) = units else {
        return backend.apply_transform(curvature, Transform::Reciprocal { offset: l2 + damping });
    };
    backend.map_to_host(curvature, &mut |slice| {
        slice.modify_as_f32(|values| {
            let elements = values.par_iter_mut().zip(units).with_min_len(1 << 14);
            elements.for_each(|(h, unit)| *h = (h.max(0.0) + l2 + damping * unit).recip());
        });
        Ok(())
    })
}
