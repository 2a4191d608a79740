//! Concatenates the encoded blocks in input order, and rewrites their attribute ids.

use super::worker::EncodedBlock;
use std::collections::BTreeMap;

use rayon::prelude::*;

use super::spill_buffer::SequenceSpillBuffer;
use crate::corpus::Rows;
use crate::corpus::normalisation::to_nfc;
use crate::corpus::storage::dictionary::Interner;
use crate::corpus::storage::short_string::ShortStringMap;
use crate::{Error, Result};

/// The concatenated blocks, each with the local attribute ids of the worker that encoded it.
pub(super) struct ConcatenatedBlocks {
    pub(super) sequences: SequenceSpillBuffer,
    pub(super) labels: Interner,
    /// In a normalised corpus, merges canonically equivalent labels under their first spelling.
    pub(super) label_ids_by_nfc: Option<BTreeMap<Vec<u8>, u32>>,
    pub(super) label_cache: ShortStringMap,
    /// For each block, its counter id and its numbers of node and edge attribute ids.
    pub(super) block_layouts: Vec<(usize, [usize; 2])>,
}

impl ConcatenatedBlocks {
    pub(super) fn append(&mut self, counter_id: usize, encoded: &mut EncodedBlock) -> Result<()> {
        let Self { labels, label_ids_by_nfc, .. } = self;
        encoded.batch.encode_labels(&mut encoded.sequences, &mut self.label_cache, |label| {
            match label_ids_by_nfc.as_mut().filter(|_| !label.is_ascii()) {
                Some(ids) => {
                    *ids.entry(to_nfc(label).into()).or_insert_with(|| labels.intern(label))
                }
                None => labels.intern(label),
            }
        })?;
        self.sequences.append(&encoded.sequences)?;
        self.block_layouts.push((counter_id, encoded.get_attribute_ids().map(<[u32]>::len)));
        Ok(())
    }
}

/// Restores the input order of encoded blocks, so that the first error in the file is reported.
pub(super) struct ReorderQueue<'a> {
    pub(super) concatenated: &'a mut ConcatenatedBlocks,
    pub(super) pending: BTreeMap<usize, Result<(usize, EncodedBlock)>>,
    pub(super) free_buffers: Vec<EncodedBlock>,
    pub(super) error: Option<Error>,
    /// Whether the workers should end the current round, so that the slowest can finish its block.
    pub(super) is_backlogged: bool,
}

impl ReorderQueue<'_> {
    /// Queues the result for `block_index`, and appends all blocks that are now in order.
    pub(super) fn submit_block(
        &mut self,
        block_index: usize,
        result: Result<(usize, EncodedBlock)>,
    ) {
        self.pending.insert(block_index, result);
        while self.error.is_none()
            && let Some(result) = self.pending.remove(&self.concatenated.block_layouts.len())
        {
            let append_result = result.and_then(|(counter_id, mut encoded)| {
                self.concatenated.append(counter_id, &mut encoded)?;
                self.free_buffers.push(encoded);
                Ok(())
            });
            self.error = append_result.err();
        }
    }

    /// Returns buffers for the next block, or `None` after an error or once more than `max_backlog`
    /// blocks have been pending in this round.
    pub(super) fn acquire_buffers(&mut self, max_backlog: usize) -> Option<EncodedBlock> {
        self.is_backlogged |= self.pending.len() > max_backlog;
        let can_continue = self.error.is_none() && !self.is_backlogged;
        can_continue.then(|| self.free_buffers.pop().unwrap_or_default())
    }
}

pub(super) fn remap_block_ids(
    rows: &mut Rows,
    block_layouts: &[(usize, [usize; 2])],
    kind: usize,
    id_maps: &[&[u32]],
) {
    let mut remaining_ids = rows.ids.make_mut_slice();
    let block_ids = block_layouts.iter().filter_map(|(counter_id, id_counts)| {
        Some((*counter_id, remaining_ids.split_off_mut(..id_counts[kind])?))
    });
    block_ids.collect::<Vec<_>>().into_par_iter().for_each(|(counter_id, ids)| {
        let id_map = id_maps[counter_id];
        ids.iter_mut().for_each(|id| *id = id_map[*id as usize]);
    });
}
