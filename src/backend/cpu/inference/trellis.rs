//! The scores of one sequence, and the Viterbi and forward-backward passes that decoders use.

use super::constraint_mask::{ConstraintMask, has_forbidden_mass, soften_forbidden_arcs};
use super::merged_scorer::MergedScorer;
use crate::backend::Decoding;
use crate::backend::cpu::lattice::forward_backward::{
    ForwardBackward, MAX_LOG_RANGE, Moment, RowRange, SequenceGroup, exponentiate_rows,
};
use crate::backend::cpu::lattice::nbest::NBestSearch;
use crate::backend::cpu::lattice::transitions::Transitions;
use crate::backend::cpu::lattice::viterbi::{LatticeView, run_segmented_viterbi, run_viterbi};
use crate::backend::cpu::scoring::padded_weights::AttributeKind;
use crate::backend::cpu::scoring::scores::{Scores, ScoringContext, restrict_labels};
use crate::backend::cpu::simd::buffer::Scratch;
use crate::backend::cpu::simd::lanes::RowShape;
use crate::backend::cpu::simd::vectors::add_scaled;
use crate::corpus::Batch;
use crate::model::ModelKind;
use crate::support::limits::MAX_VALUE;

/// A lattice with more node scores than this is decoded in segments, in half of the memory.
const MAX_UNSEGMENTED_SCORES: usize = 1 << 20;
const SEGMENT_TOKENS: usize = 1024;

/// Reusable buffers for scoring and decoding one sequence at a time.
#[derive(Debug, Clone, Default)]
pub(crate) struct Trellis {
    scores: Scores,
    /// `[T, stride]`, for a MEMM: the log normaliser of position `t + 1` after each label.
    /// Subtracting it from the node scores at `t` converts the lattice to an equivalent CRF.
    normalisers: Scratch,
    /// `[T]` or empty: the value that [`Self::centre_on_max`] subtracted from each token's node
    /// scores.
    offsets: Vec<f64>,
    delta: Scratch,
    nbest: NBestSearch,
    forward_backward: ForwardBackward,
    scratch: [Scratch; 3],
}

fn make_lattice_view<'a>(
    shape: RowShape,
    transitions: &'a Transitions,
    scores: &'a Scores,
) -> LatticeView<'a> {
    let [nodes, arcs] = &scores.values;
    LatticeView { shape, transitions, nodes, arcs }
}

/// Returns the maximum of `row`, and at least `f32::MIN`.
#[inline]
pub(super) fn find_max_score(row: &[f32]) -> f32 {
    row.iter().fold(f32::MIN, |maximum, &score| if score > maximum { score } else { maximum })
}

impl Trellis {
    pub(crate) fn compute_scores(
        &mut self,
        context: ScoringContext<'_>,
        sequence_index: usize,
        decoding: Decoding,
    ) {
        self.compute_scores_with(context, sequence_index, decoding, None);
    }

    /// Like [`Self::compute_scores`], but also scores the merged lines on the text of a batch.
    pub(super) fn compute_scores_with(
        &mut self,
        context: ScoringContext<'_>,
        sequence_index: usize,
        decoding: Decoding,
        merged: Option<(&mut MergedScorer, &Batch)>,
    ) {
        match merged {
            Some((scorer, batch)) if !scorer.has_residual_lines() => {
                self.scores.assign_node_scores(context, sequence_index, |nodes| {
                    scorer.score_sequence(batch, sequence_index, nodes);
                });
            }
            _ => {
                self.scores.compute_scores(context, std::iter::once(sequence_index));
                if let Some((scorer, batch)) = merged {
                    let nodes = &mut self.scores.values[AttributeKind::Nodes as usize];
                    scorer.score_sequence(batch, sequence_index, nodes);
                }
            }
        }
        self.normalisers.resize_and_borrow(0);
        self.offsets.clear();
        if context.layout.get_kind() == ModelKind::Memm {
            self.normalise_memm(context);
        }
        if decoding == Decoding::Forced {
            self.restrict_to_candidates(context, sequence_index);
        }
    }

    /// Sets the node scores to the logarithms of the `[T, Y]` `marginals` of `model`. There are no
    /// arc scores.
    pub(super) fn set_posterior_scores(
        &mut self,
        shape: RowShape,
        model: &Self,
        marginals: &[f32],
    ) {
        let nodes = self.scores.values[AttributeKind::Nodes as usize].assign(model.get_nodes());
        for (row, marginals) in
            nodes.chunks_exact_mut(shape.stride).zip(marginals.chunks_exact(shape.label_count))
        {
            // A label whose marginal has underflowed is still allowed.
            for (score, marginal) in
                row.iter_mut().zip(marginals).filter(|(score, _)| score.is_finite())
            {
                *score = marginal.max(f32::MIN_POSITIVE).ln();
            }
        }
    }

    pub(super) fn get_view<'a>(
        &'a self,
        shape: RowShape,
        transitions: &'a Transitions,
    ) -> LatticeView<'a> {
        make_lattice_view(shape, transitions, &self.scores)
    }

    fn get_nodes(&self) -> &[f32] {
        &self.scores.values[AttributeKind::Nodes as usize]
    }

    /// Sets the score of every label that is not a candidate of its token to −∞.
    pub(super) fn restrict_to_candidates(
        &mut self,
        context: ScoringContext<'_>,
        sequence_index: usize,
    ) {
        let nodes = &mut self.scores.values[AttributeKind::Nodes as usize];
        restrict_labels(
            context.get_shape(),
            context.sequences,
            context.sequences.get_token_range(sequence_index).start,
            nodes,
        );
    }

    /// Applies `mask` to the first and last tokens, and to the per-position arcs.
    pub(super) fn apply_mask(&mut self, shape: RowShape, mask: &ConstraintMask) {
        let [nodes, arcs] = &mut self.scores.values;
        let (start, end) = mask.constraints_only.get_boundaries();
        let last = nodes.len().saturating_sub(shape.stride);
        add_scaled(shape, 1.0, start, nodes);
        add_scaled(shape, 1.0, end, &mut nodes[last..]);
        for arcs in arcs.chunks_exact_mut(shape.get_matrix_len()) {
            add_scaled(shape, 1.0, mask.constraints_only.get_scores(), arcs);
        }
    }

    /// Subtracts each token's maximum node score from its node scores. Otherwise a score such as
    /// 1e6 would absorb the transition scores added to it in f32.
    pub(super) fn centre_on_max(&mut self, shape: RowShape) {
        self.centre_on(shape, |_, row| find_max_score(row));
    }

    /// Adds the `[T, Y]` `scores` to the node scores, less `get_offset(t, row)` for each token `t`.
    /// Centring first keeps a large score from absorbing the start and end scores. A score below
    /// `-MAX_VALUE` becomes −∞, so that no sum overflows.
    pub(super) fn add_given_scores(
        &mut self,
        shape: RowShape,
        scores: &[f32],
        get_offset: impl Fn(usize, &[f32]) -> f32,
    ) {
        let nodes =
            self.scores.values[AttributeKind::Nodes as usize].chunks_exact_mut(shape.stride);
        for (t, (nodes, row)) in nodes.zip(scores.chunks_exact(shape.label_count)).enumerate() {
            let centre = get_offset(t, row);
            for (node, &score) in nodes.iter_mut().zip(row) {
                *node += if score < -MAX_VALUE { f32::NEG_INFINITY } else { score - centre };
            }
            self.offsets.push(centre.into());
        }
    }

    /// Subtracts `get_offset(t, row)` from the node scores of each token `t`.
    pub(super) fn centre_on(&mut self, shape: RowShape, get_offset: impl Fn(usize, &[f32]) -> f32) {
        let nodes = &mut self.scores.values[AttributeKind::Nodes as usize];
        self.offsets.resize(nodes.len() / shape.stride, 0.0);
        for (t, (row, offset)) in
            nodes.chunks_exact_mut(shape.stride).zip(&mut self.offsets).enumerate()
        {
            let centre = get_offset(t, &row[..shape.label_count]);
            row.iter_mut().for_each(|score| *score -= centre);
            *offset += f64::from(centre);
        }
    }

    /// Returns the value subtracted from each token's node scores; empty if they are not centred.
    pub(super) fn get_offsets(&self) -> &[f64] {
        &self.offsets
    }

    /// Returns the first token with a non-finite score. Call it before applying constraints, which
    /// add −∞.
    pub(super) fn find_overflow(&self, shape: RowShape) -> Option<usize> {
        let is_finite = |row: &[f32]| {
            row[..shape.label_count].iter().fold(true, |all_finite, x| all_finite & x.is_finite())
        };
        AttributeKind::ALL.into_iter().find_map(|kind| {
            let mut rows = self.scores.values[kind as usize].chunks_exact(shape.stride);
            Some(rows.position(|row| !is_finite(row))? / kind.get_rows_per_attribute(shape))
        })
    }

    fn normalise_memm(&mut self, context: ScoringContext<'_>) {
        let shape = context.get_shape();
        // The local softmax is invariant to a per-token shift, so centre to limit rounding error,
        // and discard the offsets.
        self.centre_on_max(shape);
        self.offsets.clear();
        let [nodes, arcs] = &mut self.scores.values;
        let [sums, factors, shifts] = &mut self.scratch;
        let mut log_sum_exp_rows = |scores: &[f32], output: &mut [f32]| {
            exponentiate_rows(
                shape,
                scores,
                factors.resize_and_borrow(scores.len()),
                shifts.resize_and_borrow(scores.len() / shape.stride),
            );
            for ((output, factors), shift) in
                output.iter_mut().zip(factors.chunks_exact(shape.stride)).zip(shifts.iter())
            {
                *output = shift + factors.iter().sum::<f32>().ln();
            }
        };
        let normalisers = self.normalisers.resize_and_zero(nodes.len());
        for (t, (next, output)) in (1..).zip(
            nodes
                .chunks_exact(shape.stride)
                .skip(1)
                .zip(normalisers.chunks_exact_mut(shape.stride)),
        ) {
            let arcs = arcs.get(t * shape.get_matrix_len()..(t + 1) * shape.get_matrix_len());
            let sums = sums.assign(arcs.unwrap_or(context.prepared.transitions.get_scores()));
            sums.chunks_exact_mut(shape.stride).for_each(|row| add_scaled(shape, 1.0, next, row));
            log_sum_exp_rows(sums, output);
        }
        if let Some(first) = nodes.get_mut(..shape.stride) {
            let mut normaliser = [0.0];
            log_sum_exp_rows(first, &mut normaliser);
            first.iter_mut().for_each(|score| *score -= normaliser[0]);
        }
        add_scaled(shape, -1.0, normalisers, nodes);
    }

    /// Writes the best path to `path`, and its per-token scores to `scores` as defined by
    /// [`Paths::scores`](crate::backend::Paths).
    pub(crate) fn run_viterbi(
        &mut self,
        context: ScoringContext<'_>,
        path: &mut [u32],
        scores: &mut [f32],
    ) {
        let (shape, transitions) = (context.get_shape(), &context.prepared.transitions);
        self.find_best_path(shape, transitions, path);
        let token_scores = self.iter_token_scores(shape, transitions, path);
        scores
            .iter_mut()
            .zip(token_scores)
            .for_each(|(score, token_score)| *score = token_score as f32);
    }

    pub(super) fn find_best_path(
        &mut self,
        shape: RowShape,
        transitions: &Transitions,
        path: &mut [u32],
    ) {
        let lattice = make_lattice_view(shape, transitions, &self.scores);
        run_viterbi(lattice, self.delta.resize_and_borrow(lattice.nodes.len()), path);
    }

    /// Finds the best path of a long sequence without storing all of `delta`. Returns `false` if the
    /// sequence is short or has no allowed path.
    pub(super) fn try_find_best_path_in_segments(
        &self,
        shape: RowShape,
        transitions: &Transitions,
        path: &mut [u32],
    ) -> bool {
        let lattice = make_lattice_view(shape, transitions, &self.scores);
        lattice.nodes.len() > MAX_UNSEGMENTED_SCORES
            && run_segmented_viterbi(lattice, SEGMENT_TOKENS, path)
    }

    /// After [`Self::find_best_path`], returns the first token that no allowed path reaches.
    pub(super) fn find_unreachable_token(&self, shape: RowShape) -> Option<usize> {
        let is_unreachable = |row: &[f32]| !row.iter().any(|score| score.is_finite());
        let mut rows = self.delta.chunks_exact(shape.stride);
        rows.clone().next_back().filter(|last| is_unreachable(last))?;
        rows.position(is_unreachable)
    }

    /// After [`Self::find_best_path`] has filled `paths`, appends the next-best paths up to a total
    /// of `path_count`. Returns the best score minus each path's score.
    pub(super) fn append_next_best(
        &mut self,
        shape: RowShape,
        transitions: &Transitions,
        path_count: usize,
        paths: &mut Vec<u32>,
    ) -> &[f64] {
        self.nbest.append_paths(
            make_lattice_view(shape, transitions, &self.scores),
            &self.delta,
            path_count,
            paths,
        )
    }

    /// Iterates over the score of each token of `path`, including its incoming arc and excluding
    /// its offset.
    pub(super) fn iter_token_scores<'a>(
        &'a self,
        shape: RowShape,
        transitions: &'a Transitions,
        path: &'a [u32],
    ) -> impl Iterator<Item = f64> + 'a {
        let lattice = make_lattice_view(shape, transitions, &self.scores);
        let normalisers = &*self.normalisers;
        let get_or_zero =
            |values: &[f32], index: usize| values.get(index).map_or(0.0, |&x| f64::from(x));
        let get_node_index = move |t: usize| t * shape.stride + path[t] as usize;
        (0..path.len()).map(move |t| {
            let mut score = f64::from(lattice.nodes[get_node_index(t)])
                + get_or_zero(normalisers, get_node_index(t));
            if let Some(previous) = t.checked_sub(1) {
                let arc = path[previous] as usize * shape.stride + path[t] as usize;
                score += f64::from(lattice.get_arcs(t)[arc])
                    - get_or_zero(normalisers, get_node_index(previous));
            }
            score
        })
    }

    /// Returns the sum of [`Self::iter_token_scores`].
    pub(super) fn compute_path_score(
        &self,
        shape: RowShape,
        transitions: &Transitions,
        path: &[u32],
    ) -> f64 {
        let lattice = make_lattice_view(shape, transitions, &self.scores);
        if !(lattice.arcs.is_empty() && self.normalisers.is_empty()) {
            return self.iter_token_scores(shape, transitions, path).sum();
        }
        let (mut rows, arcs) = (lattice.nodes.chunks_exact(shape.stride), transitions.get_scores());
        let first = rows.next().zip(path.first()).map_or(0.0, |(row, &label)| row[label as usize]);
        rows.zip(path.array_windows()).fold(f64::from(first), |sum, (row, &[previous, label])| {
            let arc = arcs[previous as usize * shape.stride + label as usize];
            sum + (f64::from(row[label as usize]) + f64::from(arc))
        })
    }

    /// Returns log Z, and writes the `[T, Y]` marginals.
    pub(crate) fn compute_marginals(
        &mut self,
        context: ScoringContext<'_>,
        probabilities: &mut [f32],
    ) -> f64 {
        self.compute_masked_marginals(context, None, probabilities)
    }

    /// Returns log Z over the paths that `mask` allows, and writes their `[T, Y]` marginals unless
    /// `probabilities` is empty. Like [`Self::iter_token_scores`], it excludes the offsets: a very
    /// large offset would absorb the difference between a path's score and log Z.
    pub(super) fn compute_masked_marginals(
        &mut self,
        context: ScoringContext<'_>,
        mask: Option<&ConstraintMask>,
        probabilities: &mut [f32],
    ) -> f64 {
        let (shape, unmasked) = (context.get_shape(), &context.prepared.transitions);
        if let Some(mask) = mask {
            self.run_forward_backward(shape, mask.get_soft_transitions(), Pass::Softened);
            let ([_, arcs, transition_sums], arc_scores) =
                (&self.scratch, &self.scores.values[AttributeKind::Edges as usize]);
            if has_forbidden_mass(arc_scores, arcs)
                || has_forbidden_mass(mask.hard.get_scores(), transition_sums)
            {
                self.run_forward_backward(shape, &mask.hard, Pass::Both);
            }
        } else {
            let pass = if probabilities.is_empty() { Pass::Forward } else { Pass::Both };
            self.run_forward_backward(shape, unmasked, pass);
        }
        let rows = self.scratch[0].chunks_exact(shape.stride);
        for (output, input) in probabilities.chunks_exact_mut(shape.label_count).zip(rows) {
            // Renormalise: rounding error accumulates along a long sequence, by one factor per row.
            let total: f32 = input[..shape.label_count].iter().sum();
            output.iter_mut().zip(input).for_each(|(output, marginal)| *output = marginal / total);
        }
        self.forward_backward.log_z[0]
    }

    /// Writes the marginals of the nodes, the arcs and the shared transitions to `scratch`.
    fn run_forward_backward(&mut self, shape: RowShape, transitions: &Transitions, pass: Pass) {
        let [nodes, arcs, transition_sums] = &mut self.scratch;
        let arcs = arcs.assign(&self.scores.values[AttributeKind::Edges as usize]);
        if pass == Pass::Softened {
            arcs.chunks_exact_mut(shape.get_matrix_len()).for_each(soften_forbidden_arcs);
        }
        let needs_transition_sums = pass == Pass::Softened && arcs.is_empty();
        let mut group = SequenceGroup {
            shape,
            transitions,
            row_ranges: &[RowRange { weight: 1.0, ..self.scores.row_ranges[0] }],
            nodes: nodes.assign(&self.scores.values[AttributeKind::Nodes as usize]),
            arcs,
            transition_sums: transition_sums.resize_and_zero(if needs_transition_sums {
                shape.get_matrix_len()
            } else {
                0
            }),
        };
        if pass != Pass::Forward || !self.forward_backward.run_forward(&group, MAX_LOG_RANGE) {
            self.forward_backward.compute_marginals(&mut group, Moment::Mean);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Only log Z is needed.
    Forward,
    Both,
    /// Both passes, with softened forbidden arcs. Also computes the arc marginals.
    Softened,
}
