//! Splits an epoch of SGD into micro-batches that fit the lattice, and packs them for upload.

use super::corpus::{PackedCorpus, SequenceRange};
use super::plan::{
    LatticeBatch, Planner, ResourceUsage, ScheduledRun, schedule_runs, split_into_runs,
};
use crate::backend::gpu::runtime::transfer::Words;

/// One visit to some sequences of an update. An update that is too large for the lattice first
/// accumulates the gradient of each part, so that all see the same weights, and then visits the
/// parts again to apply it.
#[derive(Debug)]
pub struct MicroBatch {
    /// The index of the update in the epoch.
    pub update: usize,
    pub ranges: Vec<SequenceRange>,
    pub usage: ResourceUsage,
    /// The index of its first token in the update.
    pub token_offset: usize,
    pub update_usage: ResourceUsage,
    pub is_forward_only: bool,
    pub accumulates: bool,
    pub applies: bool,
    /// Whether it is the first, and whether the last, of the update's visits in its role.
    pub is_first: bool,
    pub is_last: bool,
}

/// The micro-batches of update `update`, which takes `sequences`.
pub fn split_update(
    planner: Planner,
    capacity: ResourceUsage,
    update: usize,
    sequences: &[u32],
) -> Vec<MicroBatch> {
    let ranges = planner.list_ranges(sequences.iter().map(|&n| n as usize));
    let usages = ranges.iter().map(|range| planner.measure_usage(range));
    let mut runs =
        split_into_runs(usages, |usage| usage.slice_count == 0 && usage.fits_in(capacity));
    let mut accumulation = schedule_runs(&ranges, &runs);
    let visit_fully = |run| ScheduledRun { run, is_forward_only: false };
    if runs.is_empty() {
        // The weights decay even if the sequences are empty.
        (runs, accumulation) = (vec![(0..0, ResourceUsage::default())], vec![visit_fully(0)]);
    }
    let (mut update_usage, mut token_offsets) = (ResourceUsage::default(), Vec::new());
    for (_, usage) in &runs {
        token_offsets.push(update_usage.token_count);
        update_usage = update_usage + *usage;
    }

    let is_split = runs.len() > 1;
    let application = Vec::from_iter((0..runs.len()).filter(|_| is_split).map(visit_fully));
    let mut batches = Vec::new();
    for (visits, accumulates, applies) in
        [(accumulation, true, !is_split), (application, false, true)]
    {
        batches.extend(visits.iter().enumerate().map(|(index, visit)| MicroBatch {
            update,
            ranges: ranges[runs[visit.run].0.clone()].to_vec(),
            usage: runs[visit.run].1,
            token_offset: token_offsets[visit.run],
            update_usage,
            is_forward_only: visit.is_forward_only,
            accumulates,
            applies,
            is_first: index == 0,
            is_last: index + 1 == visits.len(),
        }));
    }
    batches
}

/// Micro-batches that are uploaded together.
pub struct UploadBatch<'a> {
    pub words: Words<'a>,
    /// Their sequences, unless the whole corpus is on the device.
    pub corpus: Option<PackedCorpus>,
    /// One for each micro-batch.
    pub lattice_batches: Vec<LatticeBatch>,
}

impl<'a> UploadBatch<'a> {
    pub fn pack(planner: Planner<'a, '_>, batches: &[MicroBatch], has_whole_corpus: bool) -> Self {
        let mut words = Words::default();
        let all_ranges = batches.iter().flat_map(|batch| &batch.ranges);
        let corpus = (!has_whole_corpus).then(|| {
            let ranges = Vec::from_iter(all_ranges.clone().cloned());
            PackedCorpus::pack(planner.sequences, planner.stride, &ranges, &mut words)
        });
        let mut packed_token_count = 0;
        let mut origins = all_ranges.map(|SequenceRange { tokens, .. }| {
            packed_token_count += tokens.len();
            if has_whole_corpus { tokens.start } else { packed_token_count - tokens.len() }
        });
        let pack =
            |batch: &MicroBatch| planner.pack_batch(&batch.ranges, Some(&mut origins), &mut words);
        let lattice_batches = batches.iter().map(pack).collect();
        Self { words, corpus, lattice_batches }
    }
}
