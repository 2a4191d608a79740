//! The gradient and the diagonal of the Hessian.

use super::batch::Batch;
use super::corpus::list_sides;
use super::index::InvertedIndex;
use super::stages::{MAX_TERMS, Pass, Stages, count_workgroups, split_dispatches};
use super::workspace::Workspace;
use crate::Result;
use crate::backend::gpu::runtime::kernels::{Kernel, Shader};
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::{
    CONSTRAINED, CURVATURE, GOLD, LatticeParams, PARTIAL_SUM, REAL_VALUES, SUM_ENDS, SUM_STARTS,
    TRAINING, select_flag,
};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::specialisation::get_reduction_columns;
use crate::backend::gpu::runtime::split_range;
use crate::backend::gpu::vector::lbfgs::list_lbfgs_kernels;
use crate::backend::gpu::vector::partial_sums::PartialSums;
use crate::backend::gpu::vector::{Vector, check_lengths, record_loss_sum};
use crate::corpus::Sequences;

/// The maximum number of invocations in a dispatch of `gather`.
const MAX_GATHER_INVOCATIONS: usize = 1 << 26;

impl Pass<'_> {
    /// The number of tokens in each chunk of `transition_gradient`, and the number of chunks that
    /// `token_count` tokens fill.
    pub(super) fn split_into_chunks(&self, token_count: usize) -> (usize, usize) {
        let max_chunks = self.workspace.size.chunk_count;
        // With many labels, writing a chunk's sums costs as much as adding dozens of tokens.
        let min_tokens = (self.layout.stride / 4).max(16);
        let chunk_tokens = token_count.div_ceil(max_chunks).clamp(min_tokens, MAX_TERMS);
        (chunk_tokens, token_count.div_ceil(chunk_tokens).min(max_chunks))
    }

    /// The number of workgroups of `reduce_transition_gradient`.
    pub(super) fn count_reduction_workgroups(&self) -> usize {
        let stride = self.layout.stride;
        ((stride + 2) * stride / 4).div_ceil(get_reduction_columns(stride))
    }

    /// Sums the first `params.item_count` chunks of `partial_sums` into `output`.
    pub(super) fn reduce_transition_gradient(
        &self,
        recorder: &mut Recorder,
        params: &LatticeParams,
        output: &Vector,
        [norm_changes, step_scales]: [&Buffer; 2],
    ) -> Result<()> {
        let Workspace { sgd_state, partial_sums, .. } = &*self.workspace;
        let buffers = [
            &self.layout.transition_indices,
            sgd_state,
            partial_sums,
            &output.parts[0],
            norm_changes,
            step_scales,
        ];
        let workgroup_count = self.count_reduction_workgroups();
        self.dispatch(recorder, Shader::ReduceTransitionGradient, params, &buffers, workgroup_count)
    }

    /// The kernels that training on `sequences` usually runs, so that they can compile together.
    pub(super) fn list_training_kernels(
        &self,
        sequences: &Sequences,
        has_sgd: bool,
    ) -> Vec<Kernel> {
        use Shader::*;
        let shaders =
            [ExpTransitions, Recursion, Marginals, TransitionGradient, ReduceTransitionGradient];
        let mut kernels = Vec::from_iter(shaders.map(|shader| self.make_kernel(shader, 0)));
        kernels.extend(has_sgd.then(|| self.make_kernel(FinishSgdStep, 0)));
        let window_shaders =
            &[Scores, Gather, PadWeights, Scatter, ApplySgdUpdate][..if has_sgd { 5 } else { 3 }];
        for (rows, windows) in list_sides(sequences).zip(&self.layout.windows) {
            for window in windows {
                let flags = window.add_params(self.params).flags
                    | select_flag(rows.values.is_some(), REAL_VALUES);
                kernels
                    .extend(window_shaders.iter().map(|&shader| self.make_kernel(shader, flags)));
            }
        }
        kernels.extend(list_lbfgs_kernels());
        kernels
    }
}

impl Stages<'_, '_> {
    /// Adds one expectation to the residuals and to `partial_sums`.
    fn add_expectation(&mut self, flags: u32) -> Result<()> {
        self.compute_marginals(flags | TRAINING)?;
        if self.is_forward_only {
            return Ok(());
        }
        let Workspace {
            token_terms,
            wide_range_stamp,
            tables,
            arc_scores,
            forward,
            backward,
            residual,
            arc_residual,
            partial_sums,
            ..
        } = &*self.pass.workspace;
        let buffers = [
            token_terms,
            self.plan_buffer,
            wide_range_stamp,
            tables,
            arc_scores,
            forward,
            backward,
            residual,
            arc_residual,
            partial_sums,
        ];
        // The boundaries are summed from the residuals, once those are final.
        let is_final = flags & (GOLD | CONSTRAINED | CURVATURE) != 0;
        let (slice, token_count) = (self.batch.slice, self.batch.token_count);
        let flags = flags
            | select_flag(is_final && slice.is_none_or(|slice| slice.index == 0), SUM_STARTS)
            | select_flag(is_final && slice.is_none_or(|slice| slice.is_last), SUM_ENDS);
        let (chunk_tokens, chunk_count) = self.pass.split_into_chunks(token_count);
        let base = LatticeParams {
            chunk_token_count: chunk_tokens as u32,
            item_count: chunk_count as u32,
            ..self.make_params(flags)
        };
        let workgroup_count = count_workgroups(chunk_count * self.pass.layout.count_tiles());
        split_dispatches(base, token_count, chunk_tokens * chunk_count).try_for_each(|params| {
            self.dispatch(Shader::TransitionGradient, &params, &buffers, workgroup_count)
        })
    }

    /// Computes the model's expectation minus that of the labels. With partial labels, the second
    /// takes its own recursion.
    pub(super) fn compute_residuals(&mut self) -> Result<()> {
        if self.batch.is_gold {
            return self.add_expectation(GOLD);
        }
        self.add_expectation(0)?;
        if self.batch.slice.is_some() {
            // `join_slices` has added the messages of the first recursion to the scores.
            self.compute_scores()?;
        }
        self.mask_labels()?;
        self.add_expectation(CONSTRAINED)
    }

    /// Adds the residuals to the attributes' elements of `output`.
    fn gather(&mut self, indexes: &[InvertedIndex], flags: u32, output: &Vector) -> Result<()> {
        for (side, (index, windows)) in indexes.iter().zip(&self.pass.layout.windows).enumerate() {
            let levels = index.levels.iter().map(|tasks| (tasks, &windows[0], flags | PARTIAL_SUM));
            let last_levels =
                index.windows.iter().zip(windows).map(|(tasks, window)| (tasks, window, flags));
            for (tasks, window, flags) in levels.chain(last_levels) {
                let base = window.add_params(index.add_params(self.make_params(flags)));
                let residual = self.pass.workspace.get_residual(side);
                let buffers =
                    [self.plan_buffer, &window.directory, residual, &output.parts[window.part]];
                for range in split_range(
                    tasks.len(),
                    (MAX_GATHER_INVOCATIONS / window.row_quad_count).max(1),
                ) {
                    let first_item = (tasks.start + range.start) as u32;
                    let params =
                        LatticeParams { first_item, item_count: range.len() as u32, ..base };
                    let workgroup_count = count_workgroups(range.len() * window.row_quad_count);
                    self.dispatch(Shader::Gather, &params, &buffers, workgroup_count)?;
                }
            }
        }
        Ok(())
    }
}

impl Batch<'_> {
    /// Overwrites `output` with the gradient or, if `flags` is [`CURVATURE`], the Hessian's diagonal.
    fn record_derivative(
        &mut self,
        recorder: &mut Recorder,
        weights: &Vector,
        flags: u32,
        output: &Vector,
    ) -> Result<()> {
        check_lengths(self.layout.weight_count, [output])?;
        let mut pass = self.begin_pass(weights)?;
        self.step_scales = None;
        if !self.is_indexed() {
            // The blocks are about to be allocated, and SGD has usually ended.
            self.sgd_cache = None;
            let kernels = pass.list_training_kernels(self.sequences, false);
            recorder.device.compile_during(&kernels, || self.prepare_blocks(true))?;
        }
        let Workspace { token_terms, partial_sums, .. } = &*pass.workspace;
        output
            .parts
            .iter()
            .chain([token_terms, partial_sums])
            .for_each(|buffer| recorder.clear(buffer));
        pass.load_weights(recorder, &mut self.stamp, self.sequences.get_token_count())?;
        self.visit_blocks(recorder, &pass, true, |stages, block, _| {
            if flags == CURVATURE {
                stages.add_expectation(flags)
            } else {
                stages.compute_residuals()
            }?;
            if stages.is_forward_only {
                Ok(())
            } else {
                stages.gather(&block.indexes, flags, output)
            }
        })?;
        let params =
            LatticeParams { item_count: pass.workspace.size.chunk_count as u32, ..pass.params };
        // A writable buffer cannot be bound twice, and without `APPLY_UPDATE` neither is used.
        let unused_buffers = [recorder.get_placeholder()?, &pass.layout.transition_indices];
        pass.reduce_transition_gradient(recorder, &params, output, unused_buffers)
    }

    /// Returns the index of the total whose components sum to the loss.
    pub(in crate::backend::gpu) fn record_gradient(
        &mut self,
        recorder: &mut Recorder,
        sums: &mut PartialSums,
        weights: &Vector,
        gradient: &Vector,
    ) -> Result<usize> {
        self.record_derivative(recorder, weights, 0, gradient)?;
        record_loss_sum(recorder, sums, &self.workspace.token_terms)
    }

    pub(in crate::backend::gpu) fn record_hessian_diagonal(
        &mut self,
        recorder: &mut Recorder,
        weights: &Vector,
        diagonal: &Vector,
    ) -> Result<()> {
        self.record_derivative(recorder, weights, CURVATURE, diagonal)
    }
}
