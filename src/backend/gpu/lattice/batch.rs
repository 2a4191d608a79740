//! A corpus that is prepared for the device, and the loop over its blocks.
//!
//! If the whole corpus fits in one buffer, it is uploaded once in its own order, and a block holds
//! only its jobs and its inverted index. Otherwise each block holds its sequences too. A block is
//! packed when a pass first needs it, and stays on the device if there is free memory. If not, or
//! once it has been evicted, it stays on the host and is uploaded on every pass.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::corpus::{PackedCorpus, SequenceRange, list_sides};
use super::index::InvertedIndex;
use super::layout::DeviceLayout;
use super::plan::{LatticeBatch, Planner, ScheduledRun, schedule_runs};
use super::sgd::SgdCache;
use super::stages::{Pass, Stages};
use super::workspace::{Workspace, WorkspaceSize};
use crate::Result;
use crate::backend::gpu::runtime::adapter::Shape;
use crate::backend::gpu::runtime::device::Device;
use crate::backend::gpu::runtime::memory::{Buffer, EvictableBuffer};
use crate::backend::gpu::runtime::recorder::Recorder;
use crate::backend::gpu::runtime::transfer::Words;
use crate::corpus::{Rows, Sequences};

/// Every sequence, in the order of the corpus.
#[derive(Debug, Default)]
pub(super) struct WholeCorpus(OnceLock<Option<(PackedCorpus, EvictableBuffer)>>);

impl WholeCorpus {
    /// Uploads the corpus on the first call, if it fits.
    pub fn upload(&self, planner: Planner) -> Result<()> {
        let Planner { device, sequences, stride } = planner;
        if self.0.get().is_some() {
            return Ok(());
        }
        let count_postings =
            |rows: &Rows| rows.ids.len() * (1 + usize::from(rows.values.is_some()));
        let word_count = sequences.get_token_count()
            * PackedCorpus::count_token_words(sequences, stride)
            + list_sides(sequences).map(count_postings).sum::<usize>();
        let mut corpus = None;
        if word_count < device.binding_words
            && 4 * word_count as u64 <= device.get_memory_capacity() / 2
        {
            let make_range = |n| SequenceRange::from_sequence(sequences, n);
            let ranges: Vec<_> =
                (0..sequences.len()).into_par_iter().with_min_len(4096).map(make_range).collect();
            let mut words = Words::default();
            let packed = PackedCorpus::pack(sequences, stride, &ranges, &mut words);
            corpus = Some((packed, device.upload_evictable(&words)?));
        }
        let _ = self.0.set(corpus);
        Ok(())
    }

    /// Returns `None` unless the corpus is on the device.
    pub fn get(&self) -> Option<(&PackedCorpus, Buffer)> {
        let (corpus, buffer) = self.0.get()?.as_ref()?;
        Some((corpus, buffer.get()?))
    }
}

#[derive(Debug)]
pub(super) struct PackedBlock<'a> {
    /// `None` if the block refers to the [`WholeCorpus`].
    corpus: Option<PackedCorpus>,
    pub batch: LatticeBatch,
    /// One for each side, or none if the block was packed only for decoding.
    pub indexes: Vec<InvertedIndex>,
    resident_words: EvictableBuffer,
    /// The words, unless they were uploaded to `resident_words`.
    host_words: Option<Words<'a>>,
}

#[derive(Debug)]
struct Block<'a> {
    /// Its part of [`Batch::ranges`].
    range_indices: Range<usize>,
    packed: Option<PackedBlock<'a>>,
}

/// What a pass requires of its blocks, and what they can rely on.
#[derive(Debug, Clone, Copy)]
struct PackingOptions {
    needs_index: bool,
    has_whole_corpus: bool,
    keeps_blocks: bool,
}

impl<'a> Block<'a> {
    fn get_packed(&self, options: PackingOptions) -> Option<&PackedBlock<'a>> {
        self.packed.as_ref().filter(|packed| {
            (!options.needs_index || !packed.indexes.is_empty())
                && (options.has_whole_corpus || packed.corpus.is_some())
                && (packed.host_words.is_some() || packed.resident_words.get().is_some())
        })
    }

    fn pack(
        &mut self,
        planner: Planner<'a, '_>,
        layout: &DeviceLayout,
        all_ranges: &[SequenceRange],
        options: PackingOptions,
    ) -> Result<()> {
        // An evicted block stays on the host, or it would take the memory back on every pass.
        let was_evicted = self.packed.take().is_some_and(|old| old.resident_words.get().is_none());
        let (ranges, mut words) = (&all_ranges[self.range_indices.clone()], Words::default());
        let corpus = (!options.has_whole_corpus)
            .then(|| PackedCorpus::pack(planner.sequences, planner.stride, ranges, &mut words));
        let origins: &mut dyn Iterator<Item = _> =
            &mut ranges.iter().map(|range| range.tokens.start);
        let batch = planner.pack_batch(ranges, corpus.is_none().then_some(origins), &mut words);
        let pack_index = |(side, rows)| {
            let (row_count, windows): (_, &Vec<_>) =
                (layout.row_counts[side], &layout.windows[side]);
            InvertedIndex::pack(rows, row_count, ranges, windows, &mut words)
        };
        let sides = list_sides(planner.sequences).enumerate().filter(|_| options.needs_index);
        let indexes = sides.map(pack_index).collect();
        let resident_words = match options.keeps_blocks && !was_evicted {
            true => planner.device.upload_evictable(&words)?,
            false => EvictableBuffer::default(),
        };
        let host_words = resident_words.get().is_none().then_some(words);
        self.packed = Some(PackedBlock { corpus, batch, indexes, resident_words, host_words });
        Ok(())
    }
}

/// Sequences that are prepared for a [`Gpu`](crate::backend::gpu::Gpu).
#[derive(Debug)]
pub struct Batch<'a> {
    pub(super) device: Arc<Device>,
    pub(super) sequences: &'a Sequences,
    pub(super) layout: Arc<DeviceLayout>,
    pub(super) workspace: Arc<Workspace>,
    pub(super) whole_corpus: WholeCorpus,
    pub(super) sgd_cache: Option<SgdCache>,
    /// If SGD scales its steps, the table of `step_scale.wgsl`.
    pub(super) step_scales: Option<Buffer>,
    /// The number of runs of `exp_transitions` so far.
    pub(super) stamp: u32,
    /// Whether the sequences stay on the device between passes.
    is_resident: bool,
    ranges: Vec<SequenceRange>,
    blocks: Vec<Block<'a>>,
    schedule: Vec<ScheduledRun>,
}

impl<'a> Batch<'a> {
    /// Prepares `sequences` for repeated passes.
    pub(in crate::backend::gpu) fn new(
        device: &Arc<Device>,
        layout: Arc<DeviceLayout>,
        sequences: &'a Sequences,
    ) -> Result<Self> {
        let allocate = |layout: &DeviceLayout, size| Workspace::allocate(device, layout, size);
        Self::with_workspace(device, layout, sequences, true, allocate)
    }

    /// Prepares `sequences` to be decoded once, if possible in the workspace of an earlier batch.
    pub(in crate::backend::gpu) fn for_decoding(
        device: &Arc<Device>,
        layout: Arc<DeviceLayout>,
        sequences: &'a Sequences,
        previous: Option<Workspace>,
    ) -> Result<Self> {
        Self::with_workspace(device, layout, sequences, false, |layout, size| {
            Workspace::reuse_for_decoding(device, layout, size, previous)
        })
    }

    fn with_workspace(
        device: &Arc<Device>,
        layout: Arc<DeviceLayout>,
        sequences: &'a Sequences,
        is_resident: bool,
        get_workspace: impl FnOnce(&DeviceLayout, WorkspaceSize) -> Result<Workspace>,
    ) -> Result<Self> {
        sequences.validate(layout.label_count, layout.row_counts[0], layout.row_counts[1])?;
        let planner = Planner { device, sequences, stride: layout.stride };
        let ranges = planner.list_ranges(0..sequences.len());
        let runs = planner.split_into_blocks(&ranges);
        let workspace = get_workspace(&layout, WorkspaceSize::new(planner, &layout, &runs))?;
        Ok(Self {
            device: Arc::clone(device),
            sequences,
            layout,
            workspace: Arc::new(workspace),
            whole_corpus: WholeCorpus::default(),
            sgd_cache: None,
            step_scales: None,
            stamp: 0,
            is_resident,
            schedule: schedule_runs(&ranges, &runs),
            blocks: runs
                .into_iter()
                .map(|run| Block { range_indices: run.0, packed: None })
                .collect(),
            ranges,
        })
    }

    pub(in crate::backend::gpu) fn into_workspace(self) -> Option<Workspace> {
        Arc::into_inner(self.workspace)
    }

    fn list_packed_blocks(&self) -> impl Iterator<Item = &PackedBlock<'a>> {
        self.blocks.iter().filter_map(|block| block.packed.as_ref())
    }

    /// The shape of each block that a pass has reached, longest sequences first.
    pub fn list_shapes(&self) -> Vec<Shape> {
        self.list_packed_blocks().map(|packed| packed.batch.shape).collect()
    }

    /// How many of those blocks are uploaded on every pass.
    pub fn count_streamed_blocks(&self) -> usize {
        self.list_packed_blocks().filter(|packed| packed.resident_words.get().is_none()).count()
    }

    /// Whether the first block has been packed with its index.
    pub(super) fn is_indexed(&self) -> bool {
        self.list_packed_blocks().next().is_some_and(|packed| !packed.indexes.is_empty())
    }

    /// Packs the blocks from `first` that need it, enough of them to occupy every thread.
    fn pack_blocks(&mut self, first: usize, options: PackingOptions) -> Result<()> {
        let Self { device, sequences, layout, ranges, blocks, .. } = self;
        let planner = Planner { device, sequences, stride: layout.stride };
        (blocks[first..].par_iter_mut().take(4 * rayon::current_num_threads()).with_max_len(1))
            .filter(|block| block.get_packed(options).is_none())
            .try_for_each(|block| block.pack(planner, layout, ranges, options))?;
        Ok(())
    }

    fn get_packing_options(&self, needs_index: bool) -> PackingOptions {
        let has_whole_corpus = self.whole_corpus.get().is_some();
        PackingOptions { needs_index, has_whole_corpus, keeps_blocks: self.is_resident }
    }

    /// Uploads the corpus and packs the first blocks, unless that has been done.
    pub(super) fn prepare_blocks(&mut self, needs_index: bool) -> Result<()> {
        if self.is_resident {
            let (device, stride) = (&*self.device, self.layout.stride);
            self.whole_corpus.upload(Planner { device, sequences: self.sequences, stride })?;
        }
        let options = self.get_packing_options(needs_index);
        match self.blocks.first().is_some_and(|block| block.get_packed(options).is_none()) {
            true => self.pack_blocks(0, options),
            false => Ok(()),
        }
    }

    /// Computes the scores of each block, and calls `work` with its stages and its sequences. The
    /// commands of the last block are not submitted.
    pub(super) fn visit_blocks(
        &mut self,
        recorder: &mut Recorder,
        pass: &Pass,
        needs_index: bool,
        mut work: impl FnMut(&mut Stages, &PackedBlock, &[SequenceRange]) -> Result<()>,
    ) -> Result<()> {
        let mut position = 0;
        while let Some(&ScheduledRun { run, is_forward_only }) = self.schedule.get(position) {
            let options = self.get_packing_options(needs_index);
            let Some(packed) = self.blocks[run].get_packed(options) else {
                // The device runs the earlier blocks meanwhile.
                recorder.submit()?;
                self.pack_blocks(run, options)?;
                continue;
            };
            if position > 0 || packed.host_words.is_some() {
                recorder.submit()?;
            }
            let upload = |words| pass.workspace.upload_buffer.write(&self.device, words);
            let block_buffer = packed.host_words.as_ref().map(upload).transpose()?;
            // That allocation or another thread can have evicted a buffer since it was checked.
            let Some(block_buffer) = block_buffer.or_else(|| packed.resident_words.get()) else {
                continue;
            };
            let own_corpus = packed.corpus.as_ref().map(|corpus| (corpus, block_buffer.clone()));
            let Some((corpus, corpus_buffer)) = own_corpus.or_else(|| self.whole_corpus.get())
            else {
                continue;
            };
            let mut stages = Stages {
                recorder,
                pass,
                corpus,
                corpus_buffer: &corpus_buffer,
                batch: &packed.batch,
                plan_buffer: &block_buffer,
                is_forward_only,
            };
            stages.compute_scores()?;
            work(&mut stages, packed, &self.ranges[self.blocks[run].range_indices.clone()])?;
            position += 1;
        }
        Ok(())
    }
}
