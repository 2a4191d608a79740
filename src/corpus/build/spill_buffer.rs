//! Accumulates sequences within a memory limit by spilling them to disk.

use crate::corpus::{Rows, Sequences, UNKNOWN};
use crate::support::memory_limit::SpillBuffer;
use crate::{Array, MemoryLimit, Result};

/// Concatenates sequences as [`Sequences::append`] does. They stay in memory until they exceed one
/// eighth of the memory limit, and are then spilled to temporary files.
pub(super) struct SequenceSpillBuffer {
    memory_limit: MemoryLimit,
    in_memory: Sequences,
    spilled: Option<SpilledSequences>,
    sequence_count: usize,
}

impl SequenceSpillBuffer {
    pub fn new(memory_limit: &MemoryLimit) -> Self {
        Self {
            memory_limit: memory_limit.clone(),
            in_memory: Sequences::default(),
            spilled: None,
            sequence_count: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.sequence_count
    }

    pub fn append(&mut self, other: &Sequences) -> Result<()> {
        self.sequence_count += other.len();
        if let Some(spilled) = &mut self.spilled {
            return spilled.append(other, &self.memory_limit);
        }
        self.in_memory.append(other);
        if self.in_memory.get_resident_bytes() > self.memory_limit.get_fraction_bytes(8) {
            let spilled = self.spilled.insert(SpilledSequences::new(&self.memory_limit));
            spilled.append(&std::mem::take(&mut self.in_memory), &self.memory_limit)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Sequences> {
        self.spilled.map_or(Ok(self.in_memory), SpilledSequences::finish)
    }
}

/// The offsets of consecutive ranges, and multipliers (attribute values or sequence weights) that
/// are not stored while all are 1.
struct SpilledRanges {
    starts: SpillBuffer<u64>,
    end: u64,
    multipliers: SpillBuffer<f32>,
}

impl SpilledRanges {
    fn new(memory_limit: &MemoryLimit) -> Self {
        Self {
            starts: memory_limit.create_spill_buffer(),
            end: 0,
            multipliers: memory_limit.create_spill_buffer(),
        }
    }

    /// Pads with empty ranges to `range_count`, then appends the ranges that `starts` delimits.
    fn append(&mut self, range_count: usize, starts: &[u64]) -> Result<()> {
        self.starts.pad_to_len(range_count + 1, self.end)?;
        self.starts.extend(starts[1..].iter().map(|start| self.end + start))?;
        self.end += starts[starts.len() - 1];
        Ok(())
    }

    fn append_multipliers(
        &mut self,
        existing_count: usize,
        multipliers: Option<&[f32]>,
    ) -> Result<()> {
        let Some(multipliers) = multipliers else { return Ok(()) };
        self.multipliers.pad_to_len(existing_count, 1.0)?;
        self.multipliers.write(multipliers)
    }

    fn finish(
        mut self,
        range_count: usize,
        multiplier_count: usize,
    ) -> Result<(Array<u64>, Option<Array<f32>>)> {
        self.starts.pad_to_len(range_count + 1, self.end)?;
        if self.multipliers.len() == 0 {
            return Ok((self.starts.finish()?, None));
        }
        self.multipliers.pad_to_len(multiplier_count, 1.0)?;
        Ok((self.starts.finish()?, Some(self.multipliers.finish()?)))
    }
}

struct SpilledRows {
    ranges: SpilledRanges,
    ids: SpillBuffer<u32>,
}

impl SpilledRows {
    fn append(&mut self, token_count: usize, rows: &Rows) -> Result<()> {
        self.ranges.append(token_count, &rows.starts)?;
        self.ranges.append_multipliers(self.ids.len(), rows.values.as_deref())?;
        self.ids.write(&rows.ids)
    }

    fn finish(self, token_count: usize) -> Result<Rows> {
        let (starts, values) = self.ranges.finish(token_count, self.ids.len())?;
        Ok(Rows { starts, ids: self.ids.finish()?, values })
    }
}

struct SpilledSequences {
    ranges: SpilledRanges,
    sequence_count: usize,
    /// In the order of [`Sequences::get_all_rows`].
    rows: [Option<SpilledRows>; 3],
    labels: SpillBuffer<u32>,
}

impl SpilledSequences {
    fn new(memory_limit: &MemoryLimit) -> Self {
        Self {
            ranges: SpilledRanges::new(memory_limit),
            sequence_count: 0,
            rows: Default::default(),
            labels: memory_limit.create_spill_buffer(),
        }
    }

    fn append(&mut self, other: &Sequences, memory_limit: &MemoryLimit) -> Result<()> {
        let token_count = self.ranges.end as usize;
        self.ranges.append(self.sequence_count, &other.starts)?;
        self.ranges.append_multipliers(self.sequence_count, other.weights.as_deref())?;
        self.sequence_count += other.len();
        for (target, source) in self.rows.iter_mut().zip(other.get_all_rows()) {
            let Some(source) = source else { continue };
            let make_empty_rows = || SpilledRows {
                ranges: SpilledRanges::new(memory_limit),
                ids: memory_limit.create_spill_buffer(),
            };
            target.get_or_insert_with(make_empty_rows).append(token_count, source)?;
        }
        if !other.labels.is_empty() {
            self.labels.pad_to_len(token_count, UNKNOWN)?;
        }
        self.labels.write(&other.labels)
    }

    fn finish(mut self) -> Result<Sequences> {
        let token_count = self.ranges.end as usize;
        if self.labels.len() > 0 {
            self.labels.pad_to_len(token_count, UNKNOWN)?;
        }
        let (starts, weights) = self.ranges.finish(self.sequence_count, self.sequence_count)?;
        let [nodes, edges, allowed] =
            self.rows.map(|rows| rows.map(|rows| rows.finish(token_count)).transpose());
        Ok(Sequences {
            starts,
            nodes: nodes?.unwrap_or_default(),
            edges: edges?,
            labels: self.labels.finish()?,
            allowed: allowed?,
            weights,
        })
    }
}
