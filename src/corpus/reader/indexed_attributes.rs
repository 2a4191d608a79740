//! Indexed attributes: the columns of a dense or sparse matrix, named by a prefix and an index.

use std::ops::Range;

use super::batch::CompactRange;

/// Consecutive indexed attributes of one token that share a prefix.
#[derive(Debug, Clone)]
pub(crate) struct IndexedRun {
    pub token: usize,
    pub prefix: CompactRange,
    /// A range of [`IndexedAttributes::indices`] and [`IndexedAttributes::values`].
    pub entries: Range<usize>,
}

/// The indexed attributes of a batch, in token order.
#[derive(Debug, Clone, Default)]
pub(crate) struct IndexedAttributes {
    pub runs: Vec<IndexedRun>,
    pub indices: Vec<u32>,
    pub values: Vec<f32>,
}

impl IndexedAttributes {
    pub fn iter_token_runs(&self, token: usize) -> impl Iterator<Item = &IndexedRun> {
        let remaining_runs = &self.runs[self.runs.partition_point(|run| run.token < token)..];
        remaining_runs.iter().take_while(move |run| run.token == token)
    }

    pub fn iter_entries(&self, run: &IndexedRun) -> impl Iterator<Item = (u32, f32)> + use<'_> {
        run.entries.clone().map(|entry| (self.indices[entry], self.values[entry]))
    }

    /// Keeps only the attributes of the first `token_count` tokens.
    pub fn truncate(&mut self, token_count: usize) {
        self.runs.truncate(self.runs.partition_point(|run| run.token < token_count));
        let end = self.runs.last().map_or(0, |run| run.entries.end);
        self.indices.truncate(end);
        self.values.truncate(end);
    }
}

pub(crate) fn format_indexed_name(prefix: &[u8], index: u32) -> Vec<u8> {
    [prefix, index.format_into(&mut std::fmt::NumBuffer::new()).as_bytes()].concat()
}
