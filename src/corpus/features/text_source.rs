//! Assigns an id to the text of a [`Source`] at each position of a tile.

use std::ops::Range;

use foldhash::HashMap;

use super::merge_plan::{MergePlan, Source};
use crate::corpus::Batch;
use crate::corpus::normalisation::to_nfc;
use crate::corpus::reader::batch::Token;
use crate::corpus::storage::dictionary::StringArena;
use crate::corpus::storage::short_string::{MAX_SHORT_BYTES, ShortStringMap};

/// The approximate size of one text's entries in all tables, without the text itself.
const BYTES_PER_TEXT: usize = 80;

/// With more texts than this, the map is unlikely to be in the CPU cache, so it is prefetched.
const PREFETCH_THRESHOLD_TEXTS: usize = 1024;

/// Consecutive tokens of one sequence. A tile is a list of segments. Each takes one position for
/// each of its tokens, and for the context of a [`MergePlan`] on both sides.
#[derive(Debug, Clone)]
pub(crate) struct Segment {
    /// The token ranges of the segment and of its whole sequence.
    pub tokens: Range<usize>,
    pub sequence: Range<usize>,
    /// The position of the segment's first token in the tile.
    pub first_position: usize,
}

/// Distinct texts, with ids in order of first occurrence.
#[derive(Default)]
struct TextTable {
    /// Whether `texts` has the NFC form of each key. Two ids can then have equal texts.
    is_normalised: bool,
    texts: StringArena,
    short_ids: ShortStringMap,
    long_ids: HashMap<Box<[u8]>, u32>,
}

impl TextTable {
    #[inline(always)]
    fn intern(&mut self, text: &[u8], range: Range<usize>) -> u32 {
        let Self { is_normalised, texts, short_ids, long_ids } = self;
        short_ids.get_or_insert_with(text, range, |text| {
            Self::insert(texts, long_ids, text, *is_normalised)
        })
    }

    /// Returns the id of a new short `text`, or of any long one.
    #[inline(never)]
    fn insert(
        texts: &mut StringArena,
        long_ids: &mut HashMap<Box<[u8]>, u32>,
        text: &[u8],
        is_normalised: bool,
    ) -> u32 {
        let next_id = texts.len() as u32;
        if text.len() > MAX_SHORT_BYTES {
            if let Some(&id) = long_ids.get(text) {
                return id;
            }
            long_ids.insert(text.into(), next_id);
        }
        texts.push(&if is_normalised { to_nfc(text) } else { text.into() });
        next_id
    }
}

/// The texts of one source.
#[derive(Default)]
pub(super) struct TextSource {
    table: TextTable,
    /// The text id at each position of the current tile.
    pub ids: Vec<u32>,
    /// For a field, the ids of the boundary tokens before a sequence, then those after it. For a
    /// function, the id of its result for each id of its field.
    cached_ids: Vec<u32>,
}

impl TextSource {
    pub fn new(plan: &MergePlan, source: &Source) -> Self {
        let mut result = Self::default();
        if let Source::Field(_) = source {
            result.table.is_normalised = plan.is_normalised;
            let dialect = plan.template.get_dialect();
            for distance in
                (-(plan.left_context as isize)..0).chain(1..=plan.right_context as isize)
            {
                let text = dialect.format_boundary_token(distance);
                result.cached_ids.push(result.table.intern(text.as_bytes(), 0..text.len()));
            }
        }
        result
    }

    /// Returns the text of each id.
    pub fn get_texts(&self) -> &StringArena {
        &self.table.texts
    }

    /// Returns the approximate size of the tables.
    pub fn get_size_bytes(&self) -> usize {
        2 * self.table.texts.get_size_bytes()
            + BYTES_PER_TEXT * self.table.texts.len()
            + size_of_val(&self.cached_ids[..])
    }

    /// Fills `ids` for `segments`, which must be done for `earlier_sources` first.
    pub fn compute_ids(
        &mut self,
        plan: &MergePlan,
        earlier_sources: &[Self],
        batch: &Batch,
        segments: &[Segment],
    ) {
        self.ids.clear();
        match plan.sources[earlier_sources.len()] {
            Source::Field(column) => {
                for segment in segments.iter().filter(|segment| !segment.tokens.is_empty()) {
                    self.append_field_ids(plan, batch, column, segment);
                }
            }
            Source::Mapped(field, ref function) => {
                let (field, mut result) = (&earlier_sources[field], Vec::new());
                for id in self.cached_ids.len()..field.get_texts().len() {
                    function.apply(field.get_texts().get(id as u32), &mut result);
                    self.cached_ids.push(self.table.intern(&result, 0..result.len()));
                }
                let cached_ids = &self.cached_ids[..];
                self.ids.extend(field.ids.iter().map(|&id| cached_ids[id as usize]));
            }
        }
    }

    fn append_field_ids(
        &mut self,
        plan: &MergePlan,
        batch: &Batch,
        column: usize,
        Segment { tokens, sequence, .. }: &Segment,
    ) {
        let Self { table, ids, cached_ids } = self;
        let left_token_count = plan.left_context.min(tokens.start - sequence.start);
        let right_token_count = plan.right_context.min(sequence.end - tokens.end);
        let (left_boundary, right_boundary) = cached_ids.split_at(plan.left_context);
        let (text, fields) = (&batch.text[..], &batch.fields[..]);
        let get_range = |token: &Token| fields[token.fields.start as usize + column].to_range();
        let tokens = &batch.tokens[tokens.start - left_token_count..tokens.end + right_token_count];
        if table.texts.len() > PREFETCH_THRESHOLD_TEXTS {
            tokens.iter().for_each(|token| table.short_ids.prefetch(text, get_range(token)));
        }
        ids.extend_from_slice(&left_boundary[left_token_count..]);
        let start = ids.len();
        ids.resize(start + tokens.len(), 0);
        for (id, token) in ids[start..].iter_mut().zip(tokens) {
            *id = table.intern(text, get_range(token));
        }
        ids.extend_from_slice(&right_boundary[..plan.right_context - right_token_count]);
    }
}
