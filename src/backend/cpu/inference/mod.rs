//! The interface of this backend to [`decode`](crate::decode): inference on one sequence's lattice
//! at a time.

mod constraint_mask;
mod merged_scorer;
pub(super) mod trellis;

use std::sync::OnceLock;

use super::Cpu;
use super::lattice::transitions::Transitions;
pub(crate) use super::lattice::viterbi::LatticeView;
use super::scoring::padded_weights::{AttributeKind, PaddedLayout};
use super::scoring::scores::{PreparedWeights, ScoringContext};
use super::simd::lanes::RowShape;
use crate::backend::Decoding;
use crate::corpus::{Batch, Sequences};
use crate::model::{Layout, ModelKind};
use constraint_mask::ConstraintMask;
pub(crate) use merged_scorer::{MergedModel, MergedScorer};
use trellis::{Trellis, find_max_score};

/// The maximum size of the hot rows of each attribute kind. A larger value barely speeds up long
/// inputs, and increases startup time.
const MAX_HOT_FLOATS: usize = 1 << 16;

/// Adding a score above this in f32 gives the other terms a rounding error above 1e-5.
pub(crate) const MAX_ACCURATE_SCORE: f64 = 128.0;

/// Read-only data shared by all threads: the padded weights and the constraints.
#[derive(Debug)]
pub(crate) struct InferenceTables {
    prepared: PreparedWeights,
    mask: Option<ConstraintMask>,
    /// All-zero transitions, for posterior decoding.
    zero_transitions: OnceLock<Transitions>,
}

/// One thread's scratch buffers.
#[derive(Debug, Default)]
pub(crate) struct Workspace {
    model: Trellis,
    posterior: Trellis,
    /// Scores the template lines that the sequences have no attributes for.
    pub(crate) merged_scorer: Option<MergedScorer>,
}

/// Encoded sequences and, if the workspace has a [`MergedScorer`], the batch that they encode.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LatticeInput<'a> {
    pub(crate) sequences: &'a Sequences,
    pub(crate) batch: Option<&'a Batch>,
}

impl InferenceTables {
    /// `allowed` has the layout described in [`ConstraintMask::new`].
    pub(crate) fn new(
        cpu: Cpu,
        layout: &Layout,
        weights: &[f32],
        allowed: Option<&[bool]>,
    ) -> Self {
        let shape = RowShape::new(cpu.instruction_set, layout.get_label_count());
        let get_max_hot_count = |kind: AttributeKind| {
            MAX_HOT_FLOATS / (kind.get_rows_per_attribute(shape) * shape.stride)
        };
        let mut prepared =
            PreparedWeights::new(PaddedLayout::new(shape, layout, get_max_hot_count));
        prepared.load_weights(weights);
        // A stored model has a dense transition table, with zeros for the pairs that had no weight.
        prepared.transitions.infer_pattern();
        let mask = allowed.map(|allowed| ConstraintMask::new(&prepared, allowed));
        Self { prepared, mask, zero_transitions: OnceLock::new() }
    }

    /// Returns the number of scores that a lattice stores for each token.
    pub(crate) fn get_padded_label_count(&self) -> usize {
        self.prepared.padded_layout.shape.stride
    }

    /// Scores one sequence, and adds `given_scores`, which is `[T, Y]` or empty. If a score
    /// overflows, the error is the index of its token.
    pub(crate) fn build_lattice<'a>(
        &'a self,
        layout: &'a Layout,
        weights: &'a [f32],
        LatticeInput { sequences, batch }: LatticeInput<'a>,
        sequence_index: usize,
        given_scores: &'a [f32],
        workspace: &'a mut Workspace,
    ) -> Result<Lattice<'a>, usize> {
        let context = ScoringContext { layout, prepared: &self.prepared, weights, sequences };
        let mut lattice = Lattice {
            tables: self,
            context,
            batch,
            sequence_index,
            given_scores,
            workspace,
            use_posterior: false,
        };
        let (shape, trellis) = (context.get_shape(), lattice.compute_scores(Decoding::Free));
        let mut attribute_rows =
            AttributeKind::ALL.into_iter().filter_map(|kind| kind.get_attributes(sequences));
        if attribute_rows.any(|rows| rows.values.is_some()) {
            if let Some(token) = trellis.find_overflow(shape) {
                return Err(token);
            }
            if layout.get_kind() != ModelKind::Memm {
                trellis.centre_on_max(shape);
            }
        }
        if !given_scores.is_empty() {
            trellis.add_given_scores(shape, given_scores, |_, scores| find_max_score(scores));
        }
        if let Some(mask) = &self.mask {
            trellis.apply_mask(shape, mask);
        }
        Ok(lattice)
    }

    fn get_transitions(&self, use_posterior: bool) -> &Transitions {
        let padded_layout = &self.prepared.padded_layout;
        let make_zero_transitions =
            || Transitions::new(padded_layout.shape, &vec![0.0; padded_layout.get_head_len()]);
        match (&self.mask, use_posterior) {
            (None, false) => &self.prepared.transitions,
            (None, true) => self.zero_transitions.get_or_init(make_zero_transitions),
            (Some(mask), false) => &mask.hard,
            (Some(mask), true) => &mask.constraints_only,
        }
    }
}

/// The scored lattice of one sequence.
pub(crate) struct Lattice<'a> {
    tables: &'a InferenceTables,
    context: ScoringContext<'a>,
    batch: Option<&'a Batch>,
    sequence_index: usize,
    given_scores: &'a [f32],
    workspace: &'a mut Workspace,
    /// Whether paths are ranked by their marginals.
    use_posterior: bool,
}

impl Lattice<'_> {
    /// Scores the sequence, and returns its trellis.
    fn compute_scores(&mut self, decoding: Decoding) -> &mut Trellis {
        let Workspace { model, merged_scorer, .. } = self.workspace;
        let merged = merged_scorer.as_mut().zip(self.batch);
        model.compute_scores_with(self.context, self.sequence_index, decoding, merged);
        model
    }

    /// Excludes the paths that are inconsistent with the sequence's candidate labels.
    pub(crate) fn restrict_to_candidates(&mut self) {
        self.workspace.model.restrict_to_candidates(self.context, self.sequence_index);
    }

    /// If `is_forced`, restricts the lattice to the candidate labels. Call it before computing
    /// marginals. The restriction or the constraint mask may exclude a label whose very large score
    /// absorbed the others during centring. In that case the sequence is rescored, and centred on
    /// the best remaining path.
    pub(crate) fn apply_conditioning(&mut self, is_forced: bool) {
        let (shape, mask) = (self.context.get_shape(), self.tables.mask.as_ref());
        if is_forced {
            self.restrict_to_candidates();
        }
        let offsets = self.workspace.model.get_offsets();
        if offsets.is_empty() || !is_forced && mask.is_none() {
            return;
        }
        let mut path = Vec::new();
        if offsets.iter().any(|offset| offset.abs() > MAX_ACCURATE_SCORE)
            && self.find_best_paths(1, &mut path).is_ok()
        {
            let given_scores = self.given_scores;
            let trellis =
                self.compute_scores(if is_forced { Decoding::Forced } else { Decoding::Free });
            if given_scores.is_empty() {
                trellis.centre_on(shape, |t, nodes| nodes[path[t] as usize]);
            } else {
                let get_centre = |t: usize, scores: &[f32]| scores[path[t] as usize];
                trellis.add_given_scores(shape, given_scores, get_centre);
            }
            mask.into_iter().for_each(|mask| trellis.apply_mask(shape, mask));
        } else if is_forced {
            self.workspace.model.centre_on_max(shape);
        }
    }

    /// Returns the offset common to all path scores. [`Self::compute_marginals`] and
    /// [`Self::compute_path_score`] exclude it.
    pub(crate) fn get_score_offset(&self) -> f64 {
        self.workspace.model.get_offsets().iter().sum()
    }

    /// Returns the model's scores, in which forbidden labels and arcs are −∞.
    pub(crate) fn get_view(&self) -> LatticeView<'_> {
        self.workspace.model.get_view(self.context.get_shape(), self.tables.get_transitions(false))
    }

    /// Returns log Z, and writes the `[T, Y]` marginals unless `marginals` is empty.
    pub(crate) fn compute_marginals(&mut self, marginals: &mut [f32]) -> f64 {
        self.workspace.model.compute_masked_marginals(
            self.context,
            self.tables.mask.as_ref(),
            marginals,
        )
    }

    /// Switches to ranking paths by the sum of the logarithms of `marginals`.
    pub(crate) fn rank_by_marginals(&mut self, marginals: &[f32]) {
        let Workspace { model, posterior, .. } = self.workspace;
        posterior.set_posterior_scores(self.context.get_shape(), model, marginals);
        self.use_posterior = true;
    }

    /// Overwrites `paths` with the best `path_count` paths, concatenated, and returns the best
    /// score minus each path's score. If no path is allowed, the error is the first unreachable
    /// token.
    pub(crate) fn find_best_paths(
        &mut self,
        path_count: usize,
        paths: &mut Vec<u32>,
    ) -> Result<&[f64], usize> {
        let (shape, transitions) =
            (self.context.get_shape(), self.tables.get_transitions(self.use_posterior));
        let Workspace { model, posterior, .. } = self.workspace;
        let trellis = if self.use_posterior { posterior } else { model };
        paths.resize(self.context.sequences.get_token_range(self.sequence_index).len(), 0);
        if path_count == 1 && trellis.try_find_best_path_in_segments(shape, transitions, paths) {
            return Ok(&[0.0]);
        }
        trellis.find_best_path(shape, transitions, paths);
        match trellis.find_unreachable_token(shape) {
            Some(token) => Err(token),
            None => Ok(trellis.append_next_best(shape, transitions, path_count, paths)),
        }
    }

    /// Iterates over the per-token terms of the score by which `path` is ranked.
    pub(crate) fn iter_token_scores<'s>(
        &'s self,
        path: &'s [u32],
    ) -> impl Iterator<Item = f64> + 's {
        let Workspace { model, posterior, .. } = &*self.workspace;
        let trellis = if self.use_posterior { posterior } else { model };
        let offsets = trellis.get_offsets().iter().chain(std::iter::repeat(&0.0));
        let token_scores = trellis.iter_token_scores(
            self.context.get_shape(),
            self.tables.get_transitions(self.use_posterior),
            path,
        );
        token_scores.zip(offsets).map(|(token_score, offset)| token_score + offset)
    }

    /// Returns the score by which `path` is ranked.
    pub(crate) fn compute_ranking_score(&self, path: &[u32]) -> f64 {
        if self.use_posterior {
            return self.iter_token_scores(path).sum();
        }
        self.compute_path_score(path) + self.get_score_offset()
    }

    /// Returns the model's score of `path`, or −∞ if the path is forbidden.
    pub(crate) fn compute_path_score(&self, path: &[u32]) -> f64 {
        self.workspace.model.compute_path_score(
            self.context.get_shape(),
            self.tables.get_transitions(false),
            path,
        )
    }
}
