//! One thread's part of building a corpus: expanding blocks and counting their attributes.

use std::sync::Mutex;

use super::attribute_counter::{AttributeCounter, make_attribute_limit_error};
use super::external_merge::{SortedCounter, SpilledCounters};
use crate::Result;
use crate::corpus::features::expand::Expander;
use crate::corpus::{Batch, Block, Schema, Sequences, Template};
use crate::support::limits::MAX_ATTRIBUTES;
use crate::support::sync::lock_ignoring_poison;

/// Maximum size of a worker's expansion cache. Clearing the cache affects only speed.
const MAX_CACHE_BYTES: usize = 256 << 20;

/// The parsed text of one block and its encoded sequences. The buffers are reused between blocks.
#[derive(Default)]
pub(super) struct EncodedBlock {
    pub(super) batch: Batch,
    pub(super) sequences: Sequences,
}

impl EncodedBlock {
    pub(super) fn get_attribute_ids(&self) -> [&[u32]; 2] {
        let Sequences { nodes, edges, .. } = &self.sequences;
        [&nodes.ids, edges.as_ref().map_or(&[], |edges| &edges.ids)]
    }
}

/// The spilled counters of all workers, indexed by attribute kind.
pub(super) struct CounterSpillStore {
    pub(super) by_kind: [SpilledCounters; 2],
    /// The number of counter ids allocated so far.
    pub(super) counter_count: usize,
}

impl CounterSpillStore {
    pub(super) fn allocate_counter_id(&mut self) -> usize {
        self.counter_count += 1;
        self.counter_count - 1
    }
}

/// The per-thread state that persists between blocks.
pub(super) struct Worker {
    /// Identifies `counters`. Equal to the worker's index until the worker first spills.
    pub(super) counter_id: usize,
    pub(super) expander: Expander,
    pub(super) counters: [AttributeCounter; 2],
}

impl Worker {
    pub(super) fn new(
        template: Option<&Template>,
        schema: &Schema,
        counter_limit_bytes: usize,
        counter_id: usize,
    ) -> Self {
        let expander = Expander::new(template, schema, counter_limit_bytes.min(MAX_CACHE_BYTES));
        Self { counter_id, expander, counters: Default::default() }
    }

    pub(super) fn spill_counters(self, spill_store: &Mutex<&mut CounterSpillStore>) -> Result<()> {
        drop(self.expander);
        for (kind, counter) in self.counters.into_iter().enumerate() {
            let sorted = SortedCounter::new(counter);
            lock_ignoring_poison(spill_store).by_kind[kind].store(self.counter_id, sorted)?;
        }
        Ok(())
    }

    pub(super) fn encode_block(
        &mut self,
        block_index: usize,
        block: &Block,
        encoded: &mut EncodedBlock,
    ) -> Result<()> {
        encoded.batch.parse(block)?;
        self.expand_and_count(block_index, encoded)
    }

    pub(super) fn expand_and_count(
        &mut self,
        block_index: usize,
        encoded: &mut EncodedBlock,
    ) -> Result<()> {
        self.expander.expand(&encoded.batch, &mut self.counters, &mut encoded.sequences)?;
        for (counter, ids) in self.counters.iter_mut().zip(encoded.get_attribute_ids()) {
            if counter.len() > MAX_ATTRIBUTES {
                return Err(make_attribute_limit_error());
            }
            counter.count_block(block_index, ids);
        }
        Ok(())
    }
}
