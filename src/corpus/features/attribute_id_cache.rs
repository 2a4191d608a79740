//! Resolves indexed attributes to ids without formatting each name again.

use foldhash::HashMap;

use super::expand::AttributeResolver;
use crate::corpus::reader::indexed_attributes::format_indexed_name;
use crate::corpus::storage::sequences::NODES;
use crate::corpus::{Batch, Rows, UNKNOWN};

/// Indices at or above this are not cached, which bounds the size of each prefix's table.
const MAX_CACHED_INDICES: usize = 1 << 22;

/// The cache is cleared when a new prefix would exceed this count.
const MAX_PREFIXES: usize = 64;

/// Marks an index that has not been looked up yet. It is never a valid attribute id.
const UNRESOLVED: u32 = UNKNOWN - 1;

/// Caches the attribute id of each prefix and index. Valid for a single resolver only.
#[derive(Default)]
pub(super) struct AttributeIdCache(HashMap<Vec<u8>, Vec<u32>>);

impl AttributeIdCache {
    /// Fills `rows`, which must be empty, with each token's indexed attributes followed by its
    /// named attributes.
    pub fn expand(
        &mut self,
        batch: &Batch,
        resolver: &mut impl AttributeResolver,
        rows: &mut Rows,
    ) {
        let mut named_ids = Vec::new();
        resolver.resolve(
            NODES,
            batch.fields.iter().map(|&range| batch.get_text(range)),
            &mut named_ids,
        );
        let (indexed, ids) = (&batch.indexed, rows.ids.to_mut());
        let mut values = Vec::with_capacity(indexed.values.len() + named_ids.len());
        let mut runs = indexed.runs.iter().peekable();
        for (token_index, token) in batch.tokens.iter().enumerate() {
            while let Some(run) = runs.next_if(|run| run.token == token_index) {
                let indices = &indexed.indices[run.entries.clone()];
                self.resolve_indices(batch.get_text(run.prefix), indices, resolver, ids);
                values.extend_from_slice(&indexed.values[run.entries.clone()]);
            }
            ids.extend_from_slice(&named_ids[token.fields.to_range()]);
            values.extend_from_slice(&batch.values[token.fields.to_range()]);
            rows.starts.to_mut().push(ids.len() as u64);
        }
        rows.values = values.iter().any(|&value| value != 1.0).then(|| values.into());
    }

    fn resolve_indices(
        &mut self,
        prefix: &[u8],
        indices: &[u32],
        resolver: &mut impl AttributeResolver,
        ids: &mut Vec<u32>,
    ) {
        let cached_ids = match self.0.get_mut(prefix) {
            Some(cached_ids) => cached_ids,
            None => {
                if self.0.len() == MAX_PREFIXES {
                    self.0.clear();
                }
                self.0.entry(prefix.to_vec()).or_default()
            }
        };
        let start = ids.len();
        ids.extend(
            indices
                .iter()
                .map(|&index| cached_ids.get(index as usize).copied().unwrap_or(UNRESOLVED)),
        );
        if !ids[start..].contains(&UNRESOLVED) {
            return;
        }
        let mut resolved_ids = Vec::new();
        for (id, &index) in
            ids[start..].iter_mut().zip(indices).filter(|(id, _)| **id == UNRESOLVED)
        {
            resolved_ids.clear();
            resolver.resolve(
                NODES,
                [&format_indexed_name(prefix, index)[..]].into_iter(),
                &mut resolved_ids,
            );
            *id = resolved_ids[0];
            if let slot @ ..MAX_CACHED_INDICES = index as usize {
                cached_ids.resize(cached_ids.len().max(slot + 1), UNRESOLVED);
                cached_ids[slot] = *id;
            }
        }
    }
}
