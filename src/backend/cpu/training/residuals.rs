//! Computes the loss and the residuals (model marginals minus empirical marginals) from scores.

use crate::backend::MAX_F32_SEQUENCE_WEIGHT;
use crate::backend::cpu::lattice::forward_backward::{
    ForwardBackward, Moment, RowRange, SequenceGroup, add_f64_marginals, build_f64_lattice,
    clear_rows, compute_log_product, exponentiate_rows,
};
use crate::backend::cpu::lattice::particle_filter::ParticleFilter;
use crate::backend::cpu::lattice::sparse_transitions::TILE_ROWS;
use crate::backend::cpu::scoring::scores::{Scores, ScoringContext, restrict_labels};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::{add_scaled, clear_vectors};
use crate::backend::scalar::lattice::Expectation;
use crate::model::ModelKind;

/// One thread's results and scratch buffers for a set of sequences.
#[derive(Debug, Clone, Default)]
pub(super) struct Residuals {
    /// After [`Self::compute_residuals`]: the weighted residuals of every node and, if there are
    /// edge attributes, of every arc.
    pub(crate) scores: Scores,
    /// The residuals of the transitions and boundaries, in the layout of the padded weights' head.
    /// Only the vectors that have weights are meaningful.
    pub(crate) head: Scratch,
    pub(super) loss: f64,
    forward_backward: ForwardBackward,
    particle_filter: ParticleFilter,
    row_ranges: Vec<RowRange>,
    scratch: [Scratch; 2],
}

/// Returns whether a group that is processed in lockstep is large enough. A group fits in the cache,
/// except with a large dense transition matrix, where each pass over it must be amortised over
/// dozens of sequences.
fn is_group_full(context: ScoringContext<'_>, sequence_count: usize, token_count: usize) -> bool {
    let stride = context.get_shape().stride;
    let is_sparse = context.prepared.transitions.get_pattern().is_some();
    token_count >= if stride > 64 { 2048 } else { 12_288 / stride }
        || (is_sparse && token_count >= 128 && sequence_count.is_multiple_of(TILE_ROWS))
}

impl Residuals {
    /// Computes the loss and residuals of `sequence_indices`. With [`Moment::Variance`], the rows
    /// contain `P (1 - P)` instead of residuals, and `loss` is not meaningful.
    pub(super) fn compute_residuals(
        &mut self,
        context: ScoringContext<'_>,
        sequence_indices: impl Iterator<Item = usize>,
        moment: Moment,
    ) {
        let (shape, layout) = (context.get_shape(), context.layout);
        self.scores.cold.iter_mut().for_each(|postings| postings.keeps_weights = true);
        self.scores.compute_scores(context, sequence_indices);
        self.loss = 0.0;
        let Scores { sequence_indices, row_ranges, values: [nodes, arcs], .. } = &mut self.scores;
        let head = self.head.resize_and_borrow(context.prepared.padded_layout.get_head_len());
        clear_vectors(shape, context.prepared.transitions.get_vector_offsets(), head);
        let (transition_sums, boundaries) = head.split_at_mut(shape.get_matrix_len());
        let has_transitions =
            !layout.get_transition_table().get_weight_range().is_empty() || !arcs.is_empty();
        let needs_f64 = |index: usize| row_ranges[index].weight > MAX_F32_SEQUENCE_WEIGHT;
        let is_batchable = |index: usize| {
            context.sequences.get_gold_labels(sequence_indices[index]).is_some()
                && !needs_f64(index)
        };

        let mut next = 0;
        while next < sequence_indices.len() {
            // A group is either several fully labelled sequences, or a single sequence that is
            // partially labelled or needs f64.
            let (first, row, is_fully_labelled) =
                (next, row_ranges[next].start, is_batchable(next));
            next += 1;
            while is_fully_labelled
                && next < sequence_indices.len()
                && !is_group_full(context, next - first, row_ranges[next].start - row)
                && is_batchable(next)
            {
                next += 1;
            }
            self.row_ranges.clear();
            self.row_ranges.extend(
                row_ranges[first..next]
                    .iter()
                    .map(|row_range| RowRange { start: row_range.start - row, ..*row_range }),
            );
            let get_range = |row_stride: usize| {
                row * row_stride..row_ranges[next - 1].to_range().end * row_stride
            };
            let mut group = SequenceGroup {
                shape,
                transitions: &context.prepared.transitions,
                row_ranges: &self.row_ranges,
                nodes: &mut nodes[get_range(shape.stride)],
                arcs: arcs.get_mut(get_range(shape.get_matrix_len())).unwrap_or_default(),
                transition_sums,
            };
            let sequence_indices = &sequence_indices[first..next];
            let gold = sequence_indices.iter().map(|&sequence_index| {
                &context.sequences.labels[context.sequences.get_token_range(sequence_index)]
            });
            let is_memm = layout.get_kind() == ModelKind::Memm;
            self.loss += match (is_fully_labelled, moment) {
                (true, _) if is_memm || !has_transitions => {
                    compute_local_residuals(&mut group, gold, moment, &mut self.scratch)
                }
                (false, _) if is_memm || needs_f64(first) => {
                    compute_f64_residuals(&mut group, context, sequence_indices[0], moment)
                }
                (true, _)
                    if context.prepared.approximate && ParticleFilter::is_applicable(&group) =>
                {
                    estimate_crf_residuals(&mut group, gold, moment, &mut self.particle_filter)
                }
                (_, Moment::Variance) => {
                    self.forward_backward.compute_marginals(&mut group, moment);
                    0.0
                }
                (true, Moment::Mean) => compute_crf_residuals(
                    &mut group,
                    gold,
                    &mut self.forward_backward,
                    &mut self.scratch[0],
                ),
                (false, Moment::Mean) => compute_partial_crf_residuals(
                    &mut group,
                    context,
                    sequence_indices[0],
                    &mut self.forward_backward,
                    &mut self.scratch,
                ),
            };
        }

        arcs.chunks_exact(shape.get_matrix_len())
            .for_each(|arcs| add_scaled(shape, 1.0, arcs, transition_sums));
        for row_range in row_ranges.iter().filter(|row_range| row_range.len > 0) {
            for (row, sums) in [row_range.start, row_range.start + row_range.len - 1]
                .into_iter()
                .zip(boundaries.chunks_exact_mut(shape.stride))
            {
                add_scaled(shape, 1.0, &nodes[row * shape.stride..], sums);
            }
        }
    }
}

/// Calls `visit(node, arc)` for each row in `row_range`, with the padded indices of the gold label
/// and of the gold arc into it. `arc` is `None` for the first row.
#[inline]
fn visit_gold_path(
    shape: RowShape,
    has_position_arcs: bool,
    row_range: RowRange,
    gold: &[u32],
    mut visit: impl FnMut(usize, Option<usize>),
) {
    let row_stride = if has_position_arcs { shape.get_matrix_len() } else { 0 };
    let mut previous = None;
    for (row, &label) in row_range.to_range().zip(gold) {
        let label = label as usize;
        visit(
            row * shape.stride + label,
            previous.map(|previous| row * row_stride + previous * shape.stride + label),
        );
        previous = Some(label);
    }
}

fn compute_crf_residuals<'a>(
    group: &mut SequenceGroup<'_>,
    gold: impl Iterator<Item = &'a [u32]> + Clone,
    forward_backward: &mut ForwardBackward,
    factors: &mut Scratch,
) -> f64 {
    let (shape, has_position_arcs) = (group.shape, !group.arcs.is_empty());
    let mut loss = 0.0;
    for (&row_range, gold) in group.row_ranges.iter().zip(gold.clone()) {
        let mut score = 0.0;
        visit_gold_path(shape, has_position_arcs, row_range, gold, |node, arc| {
            score += f64::from(group.nodes[node]);
            if let Some(arc) = arc.filter(|_| has_position_arcs) {
                score += f64::from(group.arcs[arc]);
            }
        });
        loss -= f64::from(row_range.weight) * score;
    }
    // The rounding error in a shared transition's exponential biases log Z in the same direction at
    // every token. Scoring the gold path with the same rounded factors cancels that bias, which
    // would otherwise break the line search.
    let rounded = (forward_backward.compute_marginals(group, Moment::Mean) && !has_position_arcs)
        .then(|| group.transitions.get_factors());
    let transition_values =
        rounded.map_or(group.transitions.get_scores(), |rounded| &rounded.forward);
    let arcs = if has_position_arcs { &mut *group.arcs } else { &mut *group.transition_sums };
    for ((&row_range, gold), log_z) in
        group.row_ranges.iter().zip(gold).zip(&forward_backward.log_z)
    {
        let mut gold_factors = factors
            .resize_and_borrow(if has_position_arcs { 0 } else { row_range.len.saturating_sub(1) })
            .iter_mut();
        visit_gold_path(shape, has_position_arcs, row_range, gold, |node, arc| {
            group.nodes[node] -= row_range.weight;
            if let Some(arc) = arc {
                arcs[arc] -= row_range.weight;
                gold_factors.next().into_iter().for_each(|factor| *factor = transition_values[arc]);
            }
        });
        let score = match rounded {
            Some(rounded) => {
                compute_log_product(factors) + f64::from(rounded.range.shift) * factors.len() as f64
            }
            None => factors.iter().map(|&score| f64::from(score)).sum(),
        };
        loss += f64::from(row_range.weight) * (log_z - score);
    }
    loss
}

fn estimate_crf_residuals<'a>(
    group: &mut SequenceGroup<'_>,
    gold: impl Iterator<Item = &'a [u32]>,
    moment: Moment,
    particle_filter: &mut ParticleFilter,
) -> f64 {
    let (shape, arcs, mut loss) = (group.shape, group.transitions.get_scores(), 0.0);
    for (&row_range, gold) in group.row_ranges.iter().zip(gold) {
        let mut score = 0.0;
        visit_gold_path(shape, false, row_range, gold, |node, arc| {
            score += f64::from(group.nodes[node] + arc.map_or(0.0, |arc| arcs[arc]));
        });
        loss += f64::from(row_range.weight)
            * (particle_filter.estimate_marginals(group, row_range, gold, moment) - score);
        if moment == Moment::Mean {
            visit_gold_path(shape, false, row_range, gold, |node, arc| {
                group.nodes[node] -= row_range.weight;
                arc.into_iter().for_each(|arc| group.transition_sums[arc] -= row_range.weight);
            });
        }
    }
    loss
}

/// Computes the unconstrained marginals minus the marginals restricted to the candidate labels, for
/// a group of one sequence. Returns its weighted loss.
fn compute_partial_crf_residuals(
    group: &mut SequenceGroup<'_>,
    context: ScoringContext<'_>,
    sequence_index: usize,
    forward_backward: &mut ForwardBackward,
    [nodes, arcs]: &mut [Scratch; 2],
) -> f64 {
    let (shape, row_range) = (group.shape, group.row_ranges[0]);
    restrict_labels(
        shape,
        context.sequences,
        context.sequences.get_token_range(sequence_index).start,
        nodes.assign(group.nodes),
    );
    let row_ranges = &[RowRange { weight: -row_range.weight, ..row_range }];
    forward_backward.compute_marginals(
        &mut SequenceGroup {
            row_ranges,
            nodes,
            arcs: arcs.assign(group.arcs),
            transition_sums: group.transition_sums,
            ..*group
        },
        Moment::Mean,
    );
    let restricted_log_z = forward_backward.log_z[0];
    forward_backward.compute_marginals(group, Moment::Mean);
    add_scaled(shape, 1.0, nodes, group.nodes);
    add_scaled(shape, 1.0, arcs, group.arcs);
    f64::from(row_range.weight) * (forward_backward.log_z[0] - restricted_log_z)
}

/// Computes the residuals of a group of one sequence in f64, and returns its weighted loss. Used
/// for a MEMM with partial labels, which is rare, and for a sequence weight above
/// `MAX_F32_SEQUENCE_WEIGHT`, which would amplify the rounding error of probabilities near 1.
fn compute_f64_residuals(
    group: &mut SequenceGroup<'_>,
    context: ScoringContext<'_>,
    sequence_index: usize,
    moment: Moment,
) -> f64 {
    let (row_range, first_token) =
        (group.row_ranges[0], context.sequences.get_token_range(sequence_index).start);
    let lattice = build_f64_lattice(group, row_range, context.layout.get_kind());
    let (label_count, has_position_arcs) = (group.shape.label_count, !group.arcs.is_empty());
    let mut nodes = vec![0.0; row_range.len * label_count];
    let mut arcs =
        vec![0.0; if has_position_arcs { row_range.len } else { 1 } * label_count * label_count];
    let loss = lattice.compute_loss(
        &|t| context.sequences.get_candidate_labels(first_token + t),
        &mut |expectation, t, node_marginals, arc_marginals| {
            let arcs = &mut arcs[usize::from(has_position_arcs) * t * label_count * label_count..];
            let arcs = arcs.iter_mut().zip(if t > 0 { arc_marginals } else { &[] });
            for (sum, marginal) in
                nodes[t * label_count..].iter_mut().zip(node_marginals).chain(arcs)
            {
                *sum += match (moment, expectation) {
                    (Moment::Mean, _) => expectation.get_sign() * marginal,
                    (Moment::Variance, Expectation::Model) => marginal * (1.0 - marginal),
                    (Moment::Variance, Expectation::Empirical) => 0.0,
                };
            }
        },
    );
    clear_rows(group, row_range);
    let mut arcs = arcs.chunks(label_count * label_count);
    for (t, nodes) in nodes.chunks(label_count).enumerate() {
        add_f64_marginals(
            group,
            t,
            nodes,
            arcs.next().unwrap_or_default(),
            row_range.weight,
            Moment::Mean,
        );
    }
    f64::from(row_range.weight) * loss
}

/// Computes one softmax per token, conditioned on the previous gold label, and returns the weighted
/// loss. Used for a MEMM and for any model without transitions.
fn compute_local_residuals<'a>(
    group: &mut SequenceGroup<'_>,
    gold: impl Iterator<Item = &'a [u32]>,
    moment: Moment,
    [factors, shifts]: &mut [Scratch; 2],
) -> f64 {
    let (shape, has_position_arcs) = (group.shape, !group.arcs.is_empty());
    let stride = shape.stride;
    let mut loss = 0.0;
    for (&row_range, gold) in group.row_ranges.iter().zip(gold) {
        let arcs = if has_position_arcs { &*group.arcs } else { group.transitions.get_scores() };
        let mut score = 0.0;
        visit_gold_path(shape, has_position_arcs, row_range, gold, |node, arc| {
            if let Some(arc) = arc {
                add_scaled(
                    shape,
                    1.0,
                    &arcs[arc - node % stride..][..stride],
                    &mut group.nodes[node - node % stride..],
                );
            }
            score += f64::from(group.nodes[node]);
        });
        let nodes = &mut group.nodes[row_range.start * stride..][..row_range.len * stride];
        exponentiate_rows(
            shape,
            nodes,
            factors.resize_and_borrow(nodes.len()),
            shifts.resize_and_borrow(row_range.len),
        );
        nodes.fill(0.0);
        for ((nodes, factors), shift) in
            nodes.chunks_exact_mut(stride).zip(factors.chunks_exact(stride)).zip(shifts.iter_mut())
        {
            score -= f64::from(*shift);
            *shift = factors.iter().sum();
            add_scaled(shape, row_range.weight / *shift, factors, nodes);
        }
        loss += f64::from(row_range.weight) * (compute_log_product(shifts) - score);
        if moment == Moment::Variance {
            nodes.iter_mut().for_each(|marginal| {
                *marginal = moment.compute_weighted(*marginal, row_range.weight)
            });
        }
        let arcs = if has_position_arcs { &mut *group.arcs } else { &mut *group.transition_sums };
        if has_position_arcs {
            arcs[row_range.start * shape.get_matrix_len()..]
                [..row_range.len * shape.get_matrix_len()]
                .fill(0.0);
        }
        visit_gold_path(shape, has_position_arcs, row_range, gold, |node, arc| {
            if moment == Moment::Mean {
                group.nodes[node] -= row_range.weight;
            }
            if let Some(arc) = arc {
                add_scaled(
                    shape,
                    1.0,
                    &group.nodes[node - node % stride..][..stride],
                    &mut arcs[arc - node % stride..],
                );
            }
        });
    }
    loss
}
