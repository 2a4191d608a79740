//! Posting lists: the occurrences of cold attributes, filtered with branch-free SIMD compression.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::hot_attributes::TokenAttributes;
use crate::backend::cpu::simd::buffer::CACHE_LINE_FLOATS;
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch};

/// Occurrences of attributes, as parallel arrays. Each array has one SIMD vector of extra capacity,
/// so that an append can store a whole vector and then advance `len` by the number of selected
/// lanes.
#[derive(Debug, Clone, Default)]
pub(crate) struct Postings {
    ids: Vec<u32>,
    /// The token's row in the scores or residuals.
    rows: Vec<u32>,
    values: Vec<f32>,
    len: usize,
}

impl Postings {
    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the ids, rows and values.
    #[inline(always)]
    pub(super) fn get_arrays(&self) -> (&[u32], &[u32], &[f32]) {
        (&self.ids[..self.len], &self.rows[..self.len], &self.values[..self.len])
    }

    pub(super) fn get_arrays_mut(&mut self) -> (&mut [u32], &mut [u32], &mut [f32]) {
        (&mut self.ids[..self.len], &mut self.rows[..self.len], &mut self.values[..self.len])
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Truncates the postings, or extends them into what [`Self::reserve_spare`] returned.
    pub(super) fn set_len(&mut self, len: usize) {
        self.len = len;
    }

    /// Returns the `N` elements after the ids, rows and values, as the bits of floats.
    #[inline(always)]
    pub(super) fn reserve_spare<const N: usize>(&mut self) -> [&mut [f32]; 3] {
        self.reserve(N);
        [
            &mut bytemuck::cast_slice_mut(&mut self.ids)[self.len..][..N],
            &mut bytemuck::cast_slice_mut(&mut self.rows)[self.len..][..N],
            &mut self.values[self.len..][..N],
        ]
    }

    pub(crate) fn square_values(&mut self) {
        self.values[..self.len].iter_mut().for_each(|value| *value *= *value);
    }

    fn reserve(&mut self, additional: usize) {
        let capacity = self.len + additional + CACHE_LINE_FLOATS;
        if self.ids.len() < capacity {
            self.ids.resize(capacity, 0);
            self.rows.resize(capacity, 0);
            self.values.resize(capacity, 0.0);
        }
    }

    /// Appends the attributes with `id >= hot_count`. The first token has row `first_row`.
    pub(crate) fn append_cold(
        &mut self,
        shape: RowShape,
        tokens: TokenAttributes<'_>,
        hot_count: usize,
        first_row: usize,
    ) {
        // Most attributes are hot, so reserve worst-case capacity for only one chunk at a time.
        const CHUNK_TOKENS: usize = 256;
        for (tokens, row) in
            tokens.chunks(CHUNK_TOKENS).zip((first_row as u32..).step_by(CHUNK_TOKENS))
        {
            self.reserve(tokens.get_posting_count());
            dispatch!(any shape.to_flat(), append_cold_kernel(self, tokens, hot_count as u32, row));
        }
    }

    /// Replaces the contents with the postings of `source` whose attribute id is in `ids`.
    pub(crate) fn assign_filtered(&mut self, shape: RowShape, source: &Self, ids: Range<usize>) {
        self.clear();
        // Few postings are selected, so reserve worst-case capacity for only one chunk at a time.
        const CHUNK_POSTINGS: usize = 2048;
        for start in (0..source.len).step_by(CHUNK_POSTINGS) {
            self.reserve(CHUNK_POSTINGS);
            let range = start..source.len.min(start + CHUNK_POSTINGS);
            dispatch!(any shape.to_flat(), filter_kernel(self, source, range, ids.clone()));
        }
    }
}

type IdVector<L> = <<L as Lanes>::V as SimdFloat<<L as ExtractToken>::S>>::Bits;

/// The arrays of a [`Postings`] while a kernel appends to them.
struct Appender<'a> {
    ids: &'a mut [f32],
    rows: &'a mut [f32],
    values: &'a mut [f32],
    len: usize,
}

impl<'a> Appender<'a> {
    #[inline(always)]
    fn new(postings: &'a mut Postings) -> Self {
        let capacity = postings.ids.len();
        let (ids, rows) = (
            bytemuck::cast_slice_mut(&mut postings.ids),
            bytemuck::cast_slice_mut(&mut postings.rows[..capacity]),
        );
        Self { ids, rows, values: &mut postings.values[..capacity], len: postings.len }
    }

    /// Of the first `count` lanes, appends those whose id is in `first_id..=first_id + max_offset`.
    #[inline(always)]
    fn push<L: Lanes>(
        &mut self,
        lanes: L,
        [ids, rows, values]: [L::V; 3],
        count: usize,
        first_id: u32,
        max_offset: u32,
    ) {
        const LANE_INDICES: [f32; CACHE_LINE_FLOATS] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let selected = (ids.to_bits() - first_id)
            .simd_le(IdVector::<L>::splat(lanes.token(), max_offset))
            & lanes.load(&LANE_INDICES, 0).simd_lt(lanes.splat(count as i32 as f32));
        lanes.store(ids.compress(selected), self.ids, self.len);
        lanes.store(rows.compress(selected), self.rows, self.len);
        lanes.store(values.compress(selected), self.values, self.len);
        self.len += selected.to_bitmask().count_ones() as usize;
    }
}

#[simd]
fn append_cold_kernel<L: Lanes>(
    lanes: L,
    postings: &mut Postings,
    tokens: TokenAttributes<'_>,
    hot_count: u32,
    first_row: u32,
) {
    let mut appender = Appender::new(postings);
    let ids = bytemuck::cast_slice(tokens.ids);
    for (id_range, row) in tokens.iter_id_ranges().zip(first_row..) {
        let mut offset = id_range.start;
        while offset < id_range.end {
            let values = match tokens.values {
                Some(values) => lanes.load_clipped(values, offset),
                None => lanes.splat(1.0),
            };
            appender.push(
                lanes,
                [lanes.load_clipped(ids, offset), lanes.splat(f32::from_bits(row)), values],
                id_range.end - offset,
                hot_count,
                u32::MAX - hot_count,
            );
            offset += L::LEN;
        }
    }
    postings.len = appender.len;
}

#[simd]
fn filter_kernel<L: Lanes>(
    lanes: L,
    postings: &mut Postings,
    source: &Postings,
    range: Range<usize>,
    id_range: Range<usize>,
) {
    let Some(max_offset) = id_range.len().checked_sub(1) else { return };
    let mut appender = Appender::new(postings);
    let (ids, rows) = (bytemuck::cast_slice(&source.ids), bytemuck::cast_slice(&source.rows));
    for offset in range.clone().step_by(L::LEN) {
        let vectors =
            [lanes.load(ids, offset), lanes.load(rows, offset), lanes.load(&source.values, offset)];
        appender.push(
            lanes,
            vectors,
            L::LEN.min(range.end - offset),
            id_range.start as u32,
            max_offset as u32,
        );
    }
    postings.len = appender.len;
}
