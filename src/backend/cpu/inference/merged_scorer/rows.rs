//! The summed weights of the keys of a [`MergePlan`], and the kernels that add them to scores.
//!
//! A key's record is dense, with one padded row for each offset of its group, or sparse: a list of
//! weights with their cells. The form depends on the key alone, so the order of every sum does too.

use fearless_simd_macros::simd;

use crate::backend::cpu::simd::buffer::{CACHE_LINE_FLOATS, Scratch};
use crate::backend::cpu::simd::lanes::{Lanes, RowShape, dispatch, for_each_tile};
use crate::corpus::{KeyStore, LineGroup, MergePlan, Segment, UNKNOWN};
use crate::model::{Model, Row};
use crate::support::memory::prefetch;

/// A handle has the start of its record in units of this many floats, then `CHUNK_COUNT_BITS` for
/// the number of sparse chunks, which is 0 for a dense record. Handle 0 is a record of zeros.
const START_UNIT_FLOATS: usize = 4;
const CHUNK_COUNT_BITS: u32 = 7;

/// The size that handles can address.
pub(super) const MAX_STORE_BYTES: usize =
    (START_UNIT_FLOATS * size_of::<f32>()) << (31 - CHUNK_COUNT_BITS);

/// A sparse chunk is this many cells, as the bits of floats, followed by their weights.
const CHUNK_ENTRIES: usize = 4;
const CHUNK_FLOATS: usize = 2 * CHUNK_ENTRIES;

/// Adding a sparse entry takes as long as adding this many cells of a dense record.
const SPARSE_ENTRY_COST: usize = 6;

/// The number of tokens whose dense rows are summed together, if rows are short.
pub(super) const BLOCK_TOKENS: usize = 4;

/// With longer rows than this, it pays to test each for being absent.
const MAX_SHORT_ROW_FLOATS: usize = 64;

/// The successive capacities of the store, in floats.
const RESERVED_LENS: [usize; 4] = [1 << 15, 1 << 18, 1 << 21, 17 << 20];

/// A larger group of records is unlikely to be in the CPU cache, so it is prefetched.
const PREFETCH_THRESHOLD_BYTES: usize = 256 << 10;

/// The hardware prefetches the rest of a longer record.
const MAX_PREFETCH_FLOATS: usize = 8 * CACHE_LINE_FLOATS;

/// The records of the keys that have occurred.
pub(super) struct MergedRows {
    model: Model,
    shape: RowShape,
    right_context: usize,
    /// The length of the record of zeros, which is at least that of every dense record.
    zero_len: usize,
    values: Scratch,
    /// Zeros, and −∞ in the padding.
    base_row: Scratch,
}

/// One dense row that scores every token.
#[derive(Clone, Copy)]
pub(super) struct RowTerm {
    /// The index in the tile's record starts, for the token at position `left_context`.
    pub start_index: usize,
    /// The offset of the row in its record.
    pub row_start: usize,
}

/// The handle of a sparse record, and the position of its key.
pub(super) type SparseTerm = (u32, u32);

#[inline(always)]
fn split_handle(handle: u32) -> (usize, usize) {
    let start = (handle >> CHUNK_COUNT_BITS) as usize * START_UNIT_FLOATS;
    (start, handle as usize % (1 << CHUNK_COUNT_BITS))
}

fn make_handle(start: usize, chunk_count: usize) -> u32 {
    ((start / START_UNIT_FLOATS) << CHUNK_COUNT_BITS | chunk_count) as u32
}

impl MergedRows {
    pub fn new(model: &Model, plan: &MergePlan, shape: RowShape) -> Self {
        let max_row_count = plan.groups.iter().map(|group| group.row_offsets.len()).max();
        let mut rows = Self {
            model: model.clone(),
            shape,
            right_context: plan.right_context,
            zero_len: max_row_count.unwrap_or(0) * shape.stride,
            values: Scratch::default(),
            base_row: Scratch::default(),
        };
        rows.base_row.resize_and_zero(shape.stride)[shape.label_count..].fill(f32::NEG_INFINITY);
        rows.clear();
        rows
    }

    /// Removes every record, and keeps the allocation.
    pub fn clear(&mut self) {
        self.values.resize_and_zero(self.zero_len);
    }

    pub fn get_size_bytes(&self) -> usize {
        size_of_val(&self.values[..])
    }

    /// Prefetches the records of `handles`, if those of all keys of `group` take `group_bytes`.
    pub fn prefetch_records(&self, group: &LineGroup, group_bytes: usize, handles: &[u32]) {
        if group_bytes < PREFETCH_THRESHOLD_BYTES {
            return;
        }
        let (values, dense_len) = (&*self.values, group.row_offsets.len() * self.shape.stride);
        for &handle in handles {
            let (start, chunk_count) = split_handle(handle);
            let dense_start = std::hint::select_unpredictable(chunk_count > 0, 0, start);
            prefetch(values, start);
            for line in 1..dense_len.min(MAX_PREFETCH_FLOATS).div_ceil(CACHE_LINE_FLOATS) {
                prefetch(values, dense_start + line * CACHE_LINE_FLOATS);
            }
        }
    }

    /// Replaces each of `handles` with the start of a dense record. Sparse records are replaced
    /// with zeros, and written to `sparse_terms`. Returns their number.
    pub fn partition_handles(handles: &mut [u32], sparse_terms: &mut [SparseTerm]) -> usize {
        let mut sparse_count = 0;
        for (position, handle) in (0..).zip(handles) {
            let (start, chunk_count) = split_handle(*handle);
            sparse_terms[sparse_count] = (*handle, position);
            sparse_count += usize::from(chunk_count > 0);
            *handle = std::hint::select_unpredictable(chunk_count > 0, 0, start as u32);
        }
        sparse_count
    }

    /// Writes the sum of the dense rows of each token of `segments`, with −∞ in the padding, to the
    /// row of `scores` at its position minus `left_context`.
    /// Up to `BLOCK_TOKENS - 1` rows after a segment are overwritten.
    pub fn sum_dense_rows(
        &self,
        terms: &[RowTerm],
        record_starts: &[u32],
        segments: &[Segment],
        left_context: usize,
        scores: &mut [f32],
    ) {
        let rows = DenseRows { values: &self.values, base: &self.base_row, terms, record_starts };
        dispatch!(self.shape, sum_dense_kernel(rows, segments, left_context, scores));
    }

    /// Adds sparse records to `scores`, whose row for a position is `right_context` after it.
    pub fn add_sparse_records(&self, sparse_terms: &[SparseTerm], scores: &mut [f32]) {
        let values = &*self.values;
        for &(handle, position) in sparse_terms {
            let (start, chunk_count) = split_handle(handle);
            let scores = &mut scores[position as usize * self.shape.stride..];
            for chunk in &values[start..].as_chunks::<CHUNK_FLOATS>().0[..chunk_count] {
                let (cells, weights) = chunk.split_at(CHUNK_ENTRIES);
                for (cell, weight) in cells.iter().zip(weights) {
                    scores[cell.to_bits() as usize] += weight;
                }
            }
        }
    }
}

impl KeyStore for MergedRows {
    fn store_keys(&mut self, group: &LineGroup, attribute_ids: &[u32], handles: &mut Vec<u32>) {
        let table = self.model.get_layout().get_node_table();
        let weights = self.model.get_weights();
        // The rows are scattered over the model, so their cache misses are overlapped.
        for &id in attribute_ids {
            prefetch(
                table.get_row_starts(),
                (id as usize).wrapping_sub(table.get_dense_row_count()),
            );
        }
        let get_row = |id: u32| match id {
            UNKNOWN => Row { weight_range: 0..0, cells: Some(&[]) },
            _ => table.get_row(id as usize),
        };
        let rows = Vec::from_iter(attribute_ids.iter().map(|&id| get_row(id)).inspect(|row| {
            prefetch(weights, row.weight_range.start);
            prefetch(row.cells.unwrap_or_default(), 0);
        }));
        // An aligned buffer is copied when it grows, so it grows in few steps.
        let max_record_len = group.row_offsets.len() * self.shape.stride + CACHE_LINE_FLOATS;
        let max_len = self.values.len() + rows.len() / group.line_rows.len() * max_record_len;
        let capacity = RESERVED_LENS.into_iter().find(|&len| len >= max_len);
        self.values.reserve(capacity.unwrap_or(max_len));
        let records = NewRecords { group, rows: &rows, weights, right_context: self.right_context };
        dispatch!(any self.shape, store_kernel(records, &mut self.values, handles));
    }
}

/// The model's weights for some keys of one group.
#[derive(Clone, Copy)]
struct NewRecords<'a> {
    group: &'a LineGroup,
    /// `[keys, lines]`
    rows: &'a [Row<'a>],
    weights: &'a [f32],
    right_context: usize,
}

#[simd]
fn store_kernel<L: Lanes>(
    lanes: L,
    records: NewRecords<'_>,
    values: &mut Scratch,
    handles: &mut Vec<u32>,
) {
    let NewRecords { group, rows, weights, right_context } = records;
    let (stride, line_count) = (lanes.get_stride(), group.line_rows.len());
    let dense_len = group.row_offsets.len() * stride;
    let dense_alignment = (1 << dense_len.trailing_zeros()).min(CACHE_LINE_FLOATS);
    let max_sparse_entry_count = if dense_len <= CACHE_LINE_FLOATS {
        0
    } else {
        (dense_len / SPARSE_ENTRY_COST).min(CHUNK_ENTRIES * ((1 << CHUNK_COUNT_BITS) - 1))
    };
    for rows in rows.chunks_exact(line_count) {
        let entry_count: usize = rows.iter().map(|row| row.weight_range.len()).sum();
        if entry_count == 0 {
            handles.push(0);
        } else if entry_count <= max_sparse_entry_count {
            let chunk_count = entry_count.div_ceil(CHUNK_ENTRIES);
            let (start, record) = append_zeros(values, chunk_count * CHUNK_FLOATS, CHUNK_FLOATS);
            // The unused entries add zero. Distinct cells keep those additions independent.
            record[(chunk_count - 1) * CHUNK_FLOATS..][..CHUNK_ENTRIES]
                .copy_from_slice(&[0, 1, 2, 3].map(f32::from_bits));
            let mut entry_index = 0;
            for (row, &row_index) in rows.iter().zip(&group.line_rows) {
                let first_cell =
                    right_context.wrapping_sub_signed(group.row_offsets[row_index]) * stride;
                for (label, weight_index) in row.clone().iter_entries() {
                    let index =
                        entry_index / CHUNK_ENTRIES * CHUNK_FLOATS + entry_index % CHUNK_ENTRIES;
                    record[index] = f32::from_bits((first_cell + label) as u32);
                    record[index + CHUNK_ENTRIES] = weights[weight_index];
                    entry_index += 1;
                }
            }
            handles.push(make_handle(start, chunk_count));
        } else {
            let (start, record) = append_zeros(values, dense_len, dense_alignment);
            for (row, &row_index) in rows.iter().zip(&group.line_rows) {
                let (sums, weights) =
                    (lanes.get_row_mut(record, row_index), &weights[row.weight_range.clone()]);
                match row.cells {
                    Some(cells) => {
                        for (&label, weight) in cells.iter().zip(weights) {
                            sums[label as usize] += weight;
                        }
                    }
                    None => {
                        for (sum, weight) in sums.iter_mut().zip(weights) {
                            *sum += weight;
                        }
                    }
                }
            }
            handles.push(make_handle(start, 0));
        }
    }
}

/// Appends `len` zeros to `values` at a multiple of `alignment`, and returns their start and them.
#[inline(always)]
fn append_zeros(values: &mut Scratch, len: usize, alignment: usize) -> (usize, &mut [f32]) {
    let start = (values.len() + alignment - 1) & !(alignment - 1);
    let record = &mut values.resize_and_borrow(start + len)[start..];
    record.fill(0.0);
    (start, record)
}

/// The dense rows of a tile.
#[derive(Clone, Copy)]
struct DenseRows<'a> {
    values: &'a [f32],
    base: &'a [f32],
    terms: &'a [RowTerm],
    record_starts: &'a [u32],
}

#[simd]
fn sum_dense_kernel<L: Lanes>(
    lanes: L,
    rows: DenseRows<'_>,
    segments: &[Segment],
    left_context: usize,
    scores: &mut [f32],
) {
    let mut present_rows = Vec::new();
    for segment in segments {
        let first_index = segment.first_position - left_context;
        let indices = first_index..first_index + segment.tokens.len();
        if lanes.get_stride() <= MAX_SHORT_ROW_FLOATS {
            for index in indices.step_by(BLOCK_TOKENS) {
                sum_short_rows(lanes, rows, index, &mut scores[index * lanes.get_stride()..]);
            }
        } else {
            for index in indices {
                let scores = lanes.get_row_mut(scores, index);
                sum_long_rows(lanes, rows, index, &mut present_rows, scores);
            }
        }
    }
}

#[inline(always)]
fn load_tile<L: Lanes, const W: usize>(lanes: L, row: &[f32], column: usize) -> [L::V; W] {
    let mut tile = [lanes.splat(0.0); W];
    for (vector_index, vector) in tile.iter_mut().enumerate() {
        *vector = lanes.load(row, column + vector_index * L::LEN);
    }
    tile
}

/// Sums the rows of `BLOCK_TOKENS` tokens from `index`, without a branch that depends on them.
#[inline(always)]
fn sum_short_rows<L: Lanes>(lanes: L, rows: DenseRows<'_>, index: usize, scores: &mut [f32]) {
    for_each_tile!(lanes, 3, |W, column| {
        let mut sums = [load_tile::<L, W>(lanes, rows.base, column); BLOCK_TOKENS];
        for term in rows.terms {
            let starts = &rows.record_starts[term.start_index + index..][..BLOCK_TOKENS];
            let values = &rows.values[term.row_start + column..];
            for (sums, &start) in sums.iter_mut().zip(starts) {
                let row = &values[start as usize..start as usize + W * L::LEN];
                for (vector_index, sum) in sums.iter_mut().enumerate() {
                    *sum += lanes.load(row, vector_index * L::LEN);
                }
            }
        }
        for (token, sums) in sums.into_iter().enumerate() {
            for (vector_index, sum) in sums.into_iter().enumerate() {
                lanes.store(
                    sum,
                    scores,
                    token * lanes.get_stride() + column + vector_index * L::LEN,
                );
            }
        }
    });
}

/// Sums the rows of the token at `index`, except those of the record of zeros.
#[inline(always)]
fn sum_long_rows<'a, L: Lanes>(
    lanes: L,
    rows: DenseRows<'a>,
    index: usize,
    present_rows: &mut Vec<&'a [f32]>,
    scores: &mut [f32],
) {
    present_rows.clear();
    for term in rows.terms {
        let start = rows.record_starts[term.start_index + index] as usize;
        if start != 0 {
            present_rows.push(&rows.values[start + term.row_start..][..lanes.get_stride()]);
        }
    }
    for_each_tile!(lanes, 4, |W, column| {
        let mut sums = load_tile::<L, W>(lanes, rows.base, column);
        for row in &*present_rows {
            let row = &row[column..column + W * L::LEN];
            for (vector_index, sum) in sums.iter_mut().enumerate() {
                *sum += lanes.load(row, vector_index * L::LEN);
            }
        }
        for (vector_index, sum) in sums.into_iter().enumerate() {
            lanes.store(sum, scores, column + vector_index * L::LEN);
        }
    });
}
