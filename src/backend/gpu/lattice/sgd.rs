//! An epoch of mini-batch SGD, with no round trip until its end.
//!
//! The weights are `decay_scale * projection_scale * theta`. The host holds `decay_scale`, the
//! product of the decays, in f64. `projection_scale`, the product of the projections, is on the
//! device. Either is multiplied into theta when it has become small, and both at the end.
//!
//! If the whole corpus is on the device, an epoch uploads only the positions of its tokens.
//! Otherwise it uploads the sequences, in its own order.

use rayon::prelude::*;

use super::batch::Batch;
use super::corpus::{PackedCorpus, get_posting_range, list_sides};
use super::plan::{LatticeBatch, Planner, Run, split_into_runs};
use super::sgd_schedule::{MicroBatch, UploadBatch, split_update};
use super::stages::{Pass, Stages, count_workgroups};
use crate::backend::SgdEpoch;
use crate::backend::gpu::runtime::kernels::Shader;
use crate::backend::gpu::runtime::memory::Buffer;
use crate::backend::gpu::runtime::params::{
    APPLY_SCALE, APPLY_UPDATE, LatticeParams, POSTING_LANES, PROJECT, SCALED_ROWS, SCALED_STEPS,
    SCALED_WEIGHTS, SgdState, VectorParams, select_flag,
};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::transfer::Words;
use crate::backend::gpu::vector::partial_sums::PartialSums;
use crate::backend::gpu::vector::{Vector, record_loss_sum};
use crate::backend::step_scales::StepScales;
use crate::corpus::Rows;
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// A `decay_scale` below this is multiplied into theta.
const MIN_DECAY_SCALE: f64 = 1e-4;
/// The number of tokens that owner ids can distinguish.
const MAX_OWNER_TOKENS: usize = (u32::MAX / POSTING_LANES) as usize;

/// What one epoch keeps for the next. An epoch that succeeds leaves the accumulators zero.
#[derive(Debug)]
pub(super) struct SgdCache {
    /// For each sequence, an upper bound on what it adds to the gradient of any attribute.
    gradient_bounds: Vec<f64>,
    /// For each window of each side, its accumulators and its owners; see `scatter.wgsl`.
    window_buffers: Vec<[Buffer; 2]>,
    /// One for each workgroup that applies an update.
    norm_changes: Buffer,
}

impl SgdCache {
    fn new(planner: Planner, pass: &Pass) -> Result<Self> {
        let Planner { device, sequences, .. } = planner;
        let windows = pass.layout.windows[..list_sides(sequences).count()].iter().flatten();
        let lengths =
            windows.clone().flat_map(|window| [2 * window.weight_count, window.rows.len()]);
        let buffers = device.allocate_all(&Vec::from_iter(lengths), "the accumulators of SGD")?;
        let row_quad_count = windows.map(|window| window.row_quad_count).max().unwrap_or(0);
        let invocation_count =
            pass.workspace.size.capacity.token_count * row_quad_count * POSTING_LANES as usize;
        let workgroup_count =
            count_workgroups(invocation_count).max(pass.count_reduction_workgroups());
        let compute_bound = |n| {
            let sum_magnitudes = |rows: &Rows| {
                let postings = get_posting_range(rows, &sequences.get_token_range(n));
                rows.values.as_ref().map_or(postings.len() as f64, |values| {
                    values[postings].iter().map(|value| f64::from(value.abs())).sum()
                })
            };
            list_sides(sequences).map(sum_magnitudes).sum::<f64>()
                * f64::from(sequences.get_weight(n))
        };
        Ok(Self {
            gradient_bounds: (0..sequences.len()).into_par_iter().map(compute_bound).collect(),
            window_buffers: buffers.as_chunks().0.to_vec(),
            norm_changes: device.allocate(workgroup_count, "the accumulators of SGD")?,
        })
    }
}

/// An epoch in progress.
struct EpochRecorder<'a> {
    pass: Pass<'a>,
    epoch: &'a SgdEpoch<'a>,
    cache: &'a SgdCache,
    /// Without `SCALED_STEPS`, any buffer that is only read.
    step_scales: &'a Buffer,
    stamp: &'a mut u32,
    decay_scale: f64,
    /// The number of the update's first token, from 1. It only grows, so owners need no clearing.
    token_offset: usize,
    /// The number of chunks of `partial_sums`, and of elements of `norm_changes`, that are in use.
    chunk_count: usize,
    norm_change_count: usize,
}

impl EpochRecorder<'_> {
    fn get_projection_flag(&self) -> u32 {
        select_flag(self.epoch.radius.is_some(), PROJECT)
    }

    /// Runs `finish_sgd_step` with `flags`, and multiplies theta by the factor that it computes.
    fn finish_step(&mut self, recorder: &mut Recorder, flags: u32) -> Result<()> {
        let (decay_scale, item_count) =
            (self.decay_scale as f32, std::mem::take(&mut self.norm_change_count) as u32);
        let params = LatticeParams { flags, decay_scale, item_count, ..self.pass.params };
        let state = &self.pass.workspace.sgd_state;
        self.pass.dispatch(
            recorder,
            Shader::FinishSgdStep,
            &params,
            &[state, &self.cache.norm_changes],
            1,
        )?;
        if flags == APPLY_SCALE {
            self.decay_scale = 1.0;
        }
        let settings = VectorParams { flags: APPLY_SCALE, ..Default::default() };
        self.pass.weights.record_transform(recorder, settings, state)
    }

    fn begin_update(&mut self, recorder: &mut Recorder, batch: &MicroBatch) -> Result<()> {
        let usage = batch.update_usage;
        if usage.token_count >= MAX_OWNER_TOKENS {
            let cause = format!(
                "a mini-batch has {} tokens, but the limit is {MAX_OWNER_TOKENS}; lower ",
                usage.token_count
            );
            return Err(Error::Device(message![cause, Parameter::BatchSize]));
        }
        if self.token_offset + usage.token_count > MAX_OWNER_TOKENS {
            self.cache.window_buffers.iter().for_each(|[_, owners]| recorder.clear(owners));
            self.token_offset = 1;
        }
        let sequences =
            self.epoch.order.chunks(self.epoch.batch_size).nth(batch.update).unwrap_or_default();
        let bound: f64 = sequences.iter().map(|&n| self.cache.gradient_bounds[n as usize]).sum();
        // Neither word of an accumulator can overflow, even if every posting is of one attribute.
        let posting_count = usage.posting_counts.iter().sum::<usize>().next_power_of_two();
        self.pass.params.coarse_scale = (f64::from(1 << 29) / bound.max(1e-20)) as f32;
        self.pass.params.fine_scale = ((1 << 30) / posting_count).max(1) as f32;
        self.pass.params.decay_scale = self.decay_scale as f32;
        // A sparse row of up to 32 labels is found without a search, so padding it gains little.
        let padded_token_count = if self.pass.layout.stride > 32 { usage.token_count } else { 0 };
        self.pass.load_weights(recorder, self.stamp, padded_token_count)
    }

    /// Runs `scatter`, or `apply_sgd_update` if `flags` has [`APPLY_UPDATE`], on every window.
    /// Returns the largest workgroup count.
    fn dispatch_postings(
        &self,
        stages: &mut Stages,
        batch: &MicroBatch,
        flags: u32,
    ) -> Result<usize> {
        let Pass { layout, workspace, weights, .. } = &self.pass;
        let windows = layout
            .windows
            .iter()
            .enumerate()
            .flat_map(|(side, all)| all.iter().map(move |it| (side, it)));
        let first_owner_id = (self.token_offset + batch.token_offset) as u32 * POSTING_LANES;
        let mut max_workgroup_count = 0;
        for ((side, window), [accumulators, owners]) in windows.zip(&self.cache.window_buffers) {
            let mut buffers = vec![stages.corpus_buffer, stages.plan_buffer, &window.directory];
            let shader = if flags & APPLY_UPDATE == 0 {
                buffers.extend([workspace.get_residual(side), accumulators, owners]);
                Shader::Scatter
            } else {
                let part = &weights.parts[window.part];
                buffers.extend([
                    &workspace.sgd_state,
                    accumulators,
                    owners,
                    part,
                    &self.cache.norm_changes,
                    self.step_scales,
                ]);
                Shader::ApplySgdUpdate
            };
            let workgroup_count = count_workgroups(
                batch.usage.token_count * window.row_quad_count * POSTING_LANES as usize,
            );
            for params in stages.split_postings(side, window, flags) {
                stages.dispatch(
                    shader,
                    &LatticeParams { first_owner_id, ..params },
                    &buffers,
                    workgroup_count,
                )?;
            }
            max_workgroup_count = max_workgroup_count.max(workgroup_count);
        }
        Ok(max_workgroup_count)
    }

    /// Decays the weights, and sets the rate of the update.
    fn decay_weights(&mut self, recorder: &mut Recorder, update: usize) -> Result<()> {
        let step = self.epoch.steps[update];
        self.decay_scale *= step.decay;
        if self.decay_scale < MIN_DECAY_SCALE {
            self.finish_step(recorder, APPLY_SCALE)?;
        }
        self.pass.params.learning_rate = (step.learning_rate / self.decay_scale) as f32;
        Ok(())
    }

    /// Updates the transitions, and projects the weights.
    fn end_update(&mut self, recorder: &mut Recorder, batch: &MicroBatch) -> Result<()> {
        let (flags, item_count) = (
            self.pass.params.flags | APPLY_UPDATE | self.get_projection_flag(),
            std::mem::take(&mut self.chunk_count) as u32,
        );
        let params = LatticeParams { flags, item_count, ..self.pass.params };
        self.pass.reduce_transition_gradient(
            recorder,
            &params,
            self.pass.weights,
            [&self.cache.norm_changes, self.step_scales],
        )?;
        self.norm_change_count = self.norm_change_count.max(self.pass.count_reduction_workgroups());
        self.token_offset += batch.update_usage.token_count;
        if flags & PROJECT == 0 { Ok(()) } else { self.finish_step(recorder, PROJECT) }
    }

    fn record_micro_batch<'d>(
        &mut self,
        recorder: &mut Recorder<'d>,
        batch: &MicroBatch,
        location: &MicroBatchLocation,
    ) -> Result<()> {
        if batch.accumulates && batch.is_first {
            self.begin_update(recorder, batch)?;
        }
        if batch.accumulates && batch.usage.token_count > 0 {
            let mut stages = location.make_stages(recorder, &self.pass, batch);
            stages.compute_scores()?;
            stages.compute_residuals()?;
            if !batch.is_forward_only {
                self.dispatch_postings(&mut stages, batch, 0)?;
                self.chunk_count =
                    self.chunk_count.max(self.pass.split_into_chunks(batch.usage.token_count).1);
            }
        }
        if !batch.applies {
            return Ok(());
        }
        if batch.is_first {
            self.decay_weights(recorder, batch.update)?;
        }
        let mut stages = location.make_stages(recorder, &self.pass, batch);
        let workgroup_count =
            self.dispatch_postings(&mut stages, batch, APPLY_UPDATE | self.get_projection_flag())?;
        self.norm_change_count = self.norm_change_count.max(workgroup_count);
        if batch.is_last { self.end_update(recorder, batch) } else { Ok(()) }
    }
}

/// Where a micro-batch lies on the device.
struct MicroBatchLocation<'a> {
    corpus: &'a PackedCorpus,
    corpus_buffer: &'a Buffer,
    batch: &'a LatticeBatch,
    plan_buffer: &'a Buffer,
}

impl<'a> MicroBatchLocation<'a> {
    fn make_stages<'d>(
        &self,
        recorder: &'a mut Recorder<'d>,
        pass: &'a Pass,
        micro_batch: &MicroBatch,
    ) -> Stages<'a, 'd> {
        let Self { corpus, corpus_buffer, batch, plan_buffer } = *self;
        let is_forward_only = micro_batch.is_forward_only;
        Stages { recorder, pass, corpus, corpus_buffer, batch, plan_buffer, is_forward_only }
    }
}

impl Batch<'_> {
    /// Makes later epochs scale their steps, and returns their initial learning rate.
    pub(in crate::backend::gpu) fn enable_scaled_sgd(&mut self, batch_size: usize) -> Result<f64> {
        let (label_count, stride) = (self.layout.label_count, self.layout.stride);
        let row_count = SCALED_ROWS as usize;
        let scales = StepScales::estimate(self.sequences, label_count, [row_count; 2], batch_size);
        let mut table = vec![1f32; 2 * row_count + (stride + 2) * stride];
        for (output, scales) in table.chunks_mut(row_count).zip(&scales.attributes) {
            output[..scales.len()].copy_from_slice(scales);
        }
        scales.scale_head(&mut table[2 * row_count..], stride);
        let words = Words::new(bytemuck::cast_slice::<f32, u32>(&table));
        self.step_scales = Some(self.device.upload(&words, "the step scales of SGD")?);
        Ok(scales.learning_rate)
    }

    pub(in crate::backend::gpu) fn run_sgd_epoch(
        &mut self,
        weights: &Vector,
        epoch: &SgdEpoch,
    ) -> Result<f64> {
        let mut pass = self.begin_pass(weights)?;
        let (device, sequences) = (&*self.device, self.sequences);
        if epoch.batch_size == 0 || epoch.order.iter().any(|&n| n as usize >= sequences.len()) {
            return Err(Error::data("an epoch's batch size or order is out of range"));
        }
        // The rate of scaled steps cannot diverge, so the weights need no projection.
        let epoch =
            &SgdEpoch { radius: epoch.radius.filter(|_| self.step_scales.is_none()), ..*epoch };
        let planner = Planner { device, sequences, stride: self.layout.stride };
        let cache = match self.sgd_cache.take() {
            Some(cache) => cache,
            None => device.compile_during(&pass.list_training_kernels(sequences, true), || {
                let cache = SgdCache::new(planner, &pass)?;
                self.whole_corpus.upload(planner).map(|()| cache)
            })?,
        };

        let (workspace, mut recorder) = (&self.workspace, Recorder::new(device));
        let squared_norm =
            epoch.radius.map_or(Ok(0.0), |_| weights.compute_dot(&mut recorder, weights))?;
        let state = [SgdState {
            projection_scale: 1.0,
            squared_norm: squared_norm as f32,
            pending_scale: 1.0,
        }];
        device.write(&workspace.sgd_state, 0, &Words::new(bytemuck::cast_slice(&state)))?;
        let owners = cache.window_buffers.iter().map(|[_, owners]| owners);
        owners
            .chain([&workspace.token_terms, &workspace.partial_sums])
            .for_each(|it| recorder.clear(it));
        pass.params.flags |= SCALED_WEIGHTS | select_flag(self.step_scales.is_some(), SCALED_STEPS);
        pass.params.radius = epoch.radius.map_or(0.0, |radius| radius.min(f32::MAX.into()) as f32);
        let mut state = EpochRecorder {
            pass,
            epoch,
            cache: &cache,
            step_scales: self.step_scales.as_ref().unwrap_or(&self.layout.transition_indices),
            stamp: &mut self.stamp,
            decay_scale: 1.0,
            token_offset: 1,
            chunk_count: 0,
            norm_change_count: 0,
        };

        let capacity = workspace.size.capacity;
        let updates = epoch.order.par_chunks(epoch.batch_size).take(epoch.steps.len()).enumerate();
        let batches: Vec<_> = updates
            .flat_map_iter(|(update, order)| split_update(planner, capacity, update, order))
            .collect();
        let runs =
            split_into_runs(batches.iter().map(|it| it.usage), |usage| usage.fits_in(capacity));
        let mut remaining = &runs[..];
        while !remaining.is_empty() {
            let has_whole_corpus = self.whole_corpus.get().is_some();
            let pack = |(indices, _): &Run| {
                UploadBatch::pack(planner, &batches[indices.clone()], has_whole_corpus)
            };
            let uploads: Vec<_> =
                remaining.par_iter().take(rayon::current_num_threads()).map(pack).collect();
            for upload in uploads {
                recorder.submit()?;
                let plan_buffer = &workspace.upload_buffer.write(device, &upload.words)?;
                let own_corpus = upload.corpus.as_ref().map(|corpus| (corpus, plan_buffer.clone()));
                // If the corpus has been evicted, the remaining micro-batches are packed again.
                let Some((corpus, corpus_buffer)) = &own_corpus.or_else(|| self.whole_corpus.get())
                else {
                    break;
                };
                for (micro_batch, batch) in
                    batches[remaining[0].0.clone()].iter().zip(&upload.lattice_batches)
                {
                    let location = MicroBatchLocation { corpus, corpus_buffer, batch, plan_buffer };
                    state.record_micro_batch(&mut recorder, micro_batch, &location)?;
                }
                remaining = &remaining[1..];
            }
        }
        state.finish_step(&mut recorder, APPLY_SCALE)?;
        let mut sums = PartialSums::default();
        let total = record_loss_sum(&mut recorder, &mut sums, &workspace.token_terms)?;
        let loss = sums.read_totals(&mut recorder)?[total].iter().sum();
        self.sgd_cache = Some(cache);
        Ok(loss)
    }
}
