//! The feature space: which cells of the weight tables are trainable.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Layout, ModelKind, Table};
use crate::corpus::{Rows, Sequences, Vocabulary};
use crate::support::communicator::ReduceOp;
use crate::support::limits::MAX_WEIGHTS;
use crate::support::memory;
use crate::support::message::message;
use crate::support::parallel::{TASK_ITEMS, map_tasks, split_into_tasks, split_with_offsets};
use crate::{Communicator, Error, Parameter, Result};

/// The approximate number of tokens in one parallel scan task.
const CHUNK_TOKENS: usize = 1 << 14;

/// Which cells of a table have a weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pairs {
    /// The cells that occur in the labelled training data.
    Seen,
    /// All cells.
    All,
}

impl Pairs {
    /// Returns `All` if that gives a small model, and `Seen` otherwise. On a small corpus, an
    /// attribute needs negative weights for the labels it never occurs with, or the transition
    /// weights dominate its score.
    pub fn suited_to(vocabulary: &Vocabulary) -> Self {
        const MAX_ALL_PAIRS_WEIGHTS: usize = 100_000;
        let label_count = vocabulary.labels.len();
        let weight_count =
            (vocabulary.nodes.len() + vocabulary.edges.len() * label_count) * label_count;
        if weight_count <= MAX_ALL_PAIRS_WEIGHTS { Self::All } else { Self::Seen }
    }
}

/// The settings that determine a model's weight layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// The normalisation that converts scores to probabilities.
    pub kind: ModelKind,
    /// Which pairs of attribute and label (or two labels, for an edge attribute) have a weight.
    pub features: Pairs,
    /// Which pairs of labels have a weight; `None` for a model without transitions.
    pub transitions: Option<Pairs>,
    /// Whether a sequence's first and last labels have weights.
    pub boundaries: bool,
}

/// A list of `(row, cell)` pairs for each of [`Layout::get_tables`].
pub(crate) type TableCells = [Vec<(u32, u32)>; 4];

impl Default for Space {
    fn default() -> Self {
        Self {
            kind: ModelKind::Crf,
            features: Pairs::Seen,
            transitions: Some(Pairs::All),
            boundaries: true,
        }
    }
}

impl Space {
    /// Builds the layout for training on `sequences`, whose ids must be below `label_count`,
    /// `node_count` and `edge_count`. A token with a label set counts as an occurrence of each
    /// label in the set; an unconstrained token counts as an occurrence of none.
    pub fn build_layout(
        &self,
        sequences: &Sequences,
        label_count: usize,
        node_count: usize,
        edge_count: usize,
    ) -> Result<Layout> {
        self.build_layout_with_cells(
            sequences,
            label_count,
            node_count,
            edge_count,
            &TableCells::default(),
            Communicator::default(),
        )
    }

    /// Like [`Self::build_layout`], but the seen cells also include `required_cells` and the cells
    /// seen by the other ranks of `communicator`.
    pub(crate) fn build_layout_with_cells(
        &self,
        sequences: &Sequences,
        label_count: usize,
        node_count: usize,
        edge_count: usize,
        required_cells: &TableCells,
        communicator: Communicator,
    ) -> Result<Layout> {
        sequences.validate(label_count, node_count, edge_count)?;
        let [required_transitions, _, required_edges, required_nodes] = required_cells;
        let (pair_count, scanner) =
            (label_count * label_count, CellScanner { sequences, communicator });
        let has_transitions = self.kind != ModelKind::Maxent;
        let transition_table = match self.transitions.filter(|_| has_transitions) {
            None => Table::new_empty(1, pair_count),
            Some(Pairs::All) => Table::new_dense(1, pair_count),
            Some(Pairs::Seen) => scanner.build_table(
                1,
                pair_count,
                required_transitions,
                |sequence_range, seen_cells| {
                    visit_transitions(sequences, sequence_range, label_count, |_, cell| {
                        seen_cells.mark_cell(0, cell)
                    })
                },
            )?,
        };
        let make_boundary_table =
            if self.boundaries && has_transitions { Table::new_dense } else { Table::new_empty };
        let edge_table = match (sequences.edges.as_ref().filter(|_| has_transitions), self.features)
        {
            (None, _) => Table::new_empty(edge_count, pair_count),
            (Some(_), Pairs::All) => Table::new_dense(edge_count, pair_count),
            (Some(rows), Pairs::Seen) => scanner.build_table(
                edge_count,
                pair_count,
                required_edges,
                |sequence_range, seen_cells| {
                    visit_transitions(sequences, sequence_range, label_count, |token, cell| {
                        seen_cells.mark_token_attributes(rows, token, cell)
                    });
                },
            )?,
        };
        let node_table = match self.features {
            Pairs::All => Table::new_dense(node_count, label_count),
            Pairs::Seen => scanner.build_table(
                node_count,
                label_count,
                required_nodes,
                |sequence_range, seen_cells| {
                    for token in sequence_range
                        .flat_map(|sequence_index| sequences.get_token_range(sequence_index))
                    {
                        for &label in sequences.get_candidate_labels(token) {
                            seen_cells.mark_token_attributes(
                                &sequences.nodes,
                                token,
                                label as usize,
                            );
                        }
                    }
                },
            )?,
        };
        let layout = Layout::new(
            self.kind,
            transition_table,
            make_boundary_table(2, label_count),
            edge_table,
            node_table,
        )?;
        if layout.get_weight_count() > MAX_WEIGHTS {
            return Err(make_weight_limit_error(layout.get_weight_count()));
        }
        Ok(layout)
    }
}

fn make_weight_limit_error(weight_count: usize) -> Error {
    let help = message![
        "reduce it with ",
        Parameter::Features.with_value("seen"),
        ", ",
        Parameter::MinCount,
        " or a smaller template"
    ];
    let cause = format!(
        "the model would have at least {weight_count} weights, which exceeds the limit of \
         {MAX_WEIGHTS}; "
    );
    Error::Data(message![cause, help])
}

/// Calls `visit(token, cell)` for each label transition in the sequences of `sequence_range`, where
/// `token` is the transition's target token.
fn visit_transitions(
    sequences: &Sequences,
    sequence_range: Range<usize>,
    label_count: usize,
    mut visit: impl FnMut(usize, usize),
) {
    for token in
        sequence_range.flat_map(|sequence_index| sequences.get_token_range(sequence_index).skip(1))
    {
        for &from in sequences.get_candidate_labels(token - 1) {
            for &to in sequences.get_candidate_labels(token) {
                visit(token, from as usize * label_count + to as usize);
            }
        }
    }
}

/// The cells that one thread has seen. Cells below 64 are bits in a per-row mask shared by all
/// threads. Higher cells are stored in a hash set, so that memory is proportional to the number of
/// seen pairs rather than to rows × width.
struct SeenCells<'a> {
    low_masks: &'a [AtomicU64],
    /// Each entry is `row << 32 | cell`.
    high_pairs: foldhash::HashSet<u64>,
}

impl SeenCells<'_> {
    #[inline]
    fn mark_cell(&mut self, row: usize, cell: usize) {
        if cell >= 64 {
            self.high_pairs.insert((row as u64) << 32 | cell as u64);
        } else if self.low_masks[row].load(Relaxed) & (1 << cell) == 0 {
            self.low_masks[row].fetch_or(1 << cell, Relaxed);
        }
    }

    #[inline]
    fn mark_token_attributes(&mut self, rows: &Rows, token: usize, cell: usize) {
        rows.ids[rows.get_id_range(token)].iter().for_each(|&id| self.mark_cell(id as usize, cell));
    }
}

/// Finds the cells that occur in the sequences of all ranks.
struct CellScanner<'a> {
    sequences: &'a Sequences,
    communicator: Communicator,
}

impl CellScanner<'_> {
    /// Builds a sparse table of `required_cells` and the cells that `mark_cells` marks.
    /// `mark_cells` is called in parallel on disjoint ranges of sequence indices.
    fn build_table(
        &self,
        row_count: usize,
        width: usize,
        required_cells: &[(u32, u32)],
        mark_cells: impl Fn(Range<usize>, &mut SeenCells<'_>) + Sync,
    ) -> Result<Table> {
        let mut low_masks = memory::allocate_zeroed(row_count);
        let shared_masks = &*AtomicU64::from_mut_slice(&mut low_masks);
        let make_seen_cells =
            || SeenCells { low_masks: shared_masks, high_pairs: Default::default() };
        let mut seen_cells = make_seen_cells();
        required_cells
            .iter()
            .for_each(|&(row, cell)| seen_cells.mark_cell(row as usize, cell as usize));
        let (required_pairs, sequence_count) = (seen_cells.high_pairs, self.sequences.len());
        let chunk_count = self.sequences.get_token_count().div_ceil(CHUNK_TOKENS).max(1);
        let scan_chunk = |chunk_index: usize| {
            let mut seen_cells = make_seen_cells();
            mark_cells(
                sequence_count * chunk_index / chunk_count
                    ..sequence_count * (chunk_index + 1) / chunk_count,
                &mut seen_cells,
            );
            Vec::from_iter(seen_cells.high_pairs)
        };
        let mut high_pairs = map_tasks(0..chunk_count, scan_chunk).concat();
        high_pairs.extend(required_pairs);
        self.communicator.all_reduce(ReduceOp::Or, &mut low_masks);
        build_sparse_table(width, &low_masks, &self.all_gather_union(high_pairs))
    }

    /// Returns the union of every rank's `local_pairs`, in ascending order.
    fn all_gather_union(&self, mut local_pairs: Vec<u64>) -> Vec<u64> {
        if local_pairs.len() > TASK_ITEMS {
            local_pairs.par_sort_unstable()
        } else {
            local_pairs.sort_unstable()
        }
        local_pairs.dedup();
        let mut merged_pairs = Vec::new();
        for rank in 0..self.communicator.get_rank_count() {
            let mut pairs = if rank == self.communicator.get_rank() {
                std::mem::take(&mut local_pairs)
            } else {
                Vec::new()
            };
            let mut pair_count = [pairs.len()];
            self.communicator.broadcast_slice(rank, &mut pair_count);
            pairs.resize(pair_count[0], 0);
            self.communicator.broadcast_slice(rank, &mut pairs);
            merged_pairs.append(&mut pairs);
            // This sort merges the two ascending runs in one pass.
            merged_pairs.sort();
            merged_pairs.dedup();
        }
        merged_pairs
    }
}

/// Builds the table with the cells of [`SeenCells`]. `high_pairs` must be strictly ascending.
fn build_sparse_table(width: usize, low_masks: &[u64], high_pairs: &[u64]) -> Result<Table> {
    let tasks = split_into_tasks(low_masks.len()).map(|rows| {
        let [start, end] = [rows.start, rows.end]
            .map(|row| high_pairs.partition_point(|pair| pair >> 32 < row as u64));
        (rows, &high_pairs[start..end])
    });
    let cell_counts = map_tasks(tasks.clone(), |(rows, high_pairs)| {
        high_pairs.len()
            + low_masks[rows].iter().map(|mask| mask.count_ones() as usize).sum::<usize>()
    });
    let cell_count = cell_counts.iter().sum();
    u32::try_from(cell_count).map_err(|_| make_weight_limit_error(cell_count))?;
    let (mut row_starts, mut cells) =
        (memory::allocate_zeroed(low_masks.len() + 1), memory::allocate_zeroed(cell_count));
    let outputs =
        split_with_offsets(&mut cells, cell_counts).zip(row_starts[1..].chunks_mut(TASK_ITEMS));
    map_tasks(tasks.zip(outputs), |((rows, high_pairs), ((offset, cells), row_ends))| {
        let (mut high_pairs, mut position) = (high_pairs.iter().peekable(), 0);
        for (row, row_end) in rows.zip(row_ends) {
            let mut mask = low_masks[row];
            while mask != 0 {
                cells[position] = mask.trailing_zeros();
                (position, mask) = (position + 1, mask & (mask - 1));
            }
            while let Some(&pair) = high_pairs.next_if(|&pair| pair >> 32 == row as u64) {
                cells[position] = pair as u32;
                position += 1;
            }
            *row_end = (offset + position) as u32;
        }
    });
    Table::new(width, 0, row_starts.into(), cells.into())
}
