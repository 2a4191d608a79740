//! The reference backend: single-threaded, unoptimised f64. The other backends are tested against
//! it.

pub(crate) mod lattice;
#[cfg(feature = "train")]
mod quasi_newton;
#[cfg(feature = "train")]
mod training;

use self::lattice::Lattice;
use super::{Capabilities, Decoding, InferenceBackend, Marginals, Paths};
use crate::Result;
use crate::corpus::{Rows, Sequences};
use crate::model::{Layout, Table};

/// The f64 reference backend.
#[derive(Debug, Clone, Copy, Default)]
pub struct Scalar;

/// Sequences and the layout that they were validated against.
#[derive(Debug, Clone, Copy)]
pub struct Batch<'a> {
    layout: &'a Layout,
    sequences: &'a Sequences,
}

impl Batch<'_> {
    /// Calls `visit(table, row, value, on_arcs)` for each weight row that scores position `t` of
    /// the sequence. `on_arcs` is true if the row scores arcs instead of labels.
    fn visit_rows(
        &self,
        sequence_index: usize,
        t: usize,
        mut visit: impl FnMut(&Table, usize, f64, bool),
    ) {
        let token_range = self.sequences.get_token_range(sequence_index);
        let mut visit_attributes = |table: &Table, rows: &Rows, on_arcs: bool| {
            rows.iter_row(token_range.start + t)
                .for_each(|(id, value)| visit(table, id, f64::from(value), on_arcs));
        };
        visit_attributes(self.layout.get_node_table(), &self.sequences.nodes, false);
        if let Some(edges) = self.sequences.edges.as_ref().filter(|_| t > 0) {
            visit_attributes(self.layout.get_edge_table(), edges, true);
        }
        if t == 0 {
            visit(self.layout.get_boundary_table(), 0, 1.0, false);
        } else {
            visit(self.layout.get_transition_table(), 0, 1.0, true);
        }
        if t + 1 == token_range.len() {
            visit(self.layout.get_boundary_table(), 1, 1.0, false);
        }
    }

    fn build_lattice(&self, sequence_index: usize, get_weight: impl Fn(usize) -> f64) -> Lattice {
        let (label_count, token_count) =
            (self.layout.get_label_count(), self.sequences.get_token_range(sequence_index).len());
        let matrix_len = label_count * label_count;
        let shares_arcs = self.sequences.edges.is_none();
        let mut nodes = vec![0.0; token_count * label_count];
        let mut arcs = vec![0.0; if shares_arcs { matrix_len } else { token_count * matrix_len }];
        for t in 0..token_count {
            self.visit_rows(sequence_index, t, |table, row, value, on_arcs| {
                let scores = match (on_arcs, shares_arcs) {
                    (false, _) => &mut nodes[t * label_count..],
                    (true, false) => &mut arcs[t * matrix_len..],
                    (true, true) if t == 1 => &mut arcs[..],
                    (true, true) => return,
                };
                table.get_row(row).iter_entries().for_each(|(cell, weight_index)| {
                    scores[cell] += value * get_weight(weight_index)
                });
            });
        }
        Lattice::new(self.layout.get_kind(), label_count, nodes, arcs)
    }

    fn build_decoding_lattice(
        &self,
        sequence_index: usize,
        weights: &[f64],
        decoding: Decoding,
    ) -> Lattice {
        let mut lattice = self.build_lattice(sequence_index, |weight_index| weights[weight_index]);
        if decoding == Decoding::Forced {
            let first_token = self.sequences.get_token_range(sequence_index).start;
            lattice.restrict_labels(&|t| self.sequences.get_candidate_labels(first_token + t));
        }
        lattice
    }
}

impl InferenceBackend for Scalar {
    type Vector = Vec<f64>;
    type Batch<'a> = Batch<'a>;

    fn get_name(&self) -> &'static str {
        "scalar"
    }

    fn describe_device(&self) -> String {
        "f64, 1 thread".into()
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            element_bytes: 8,
            supports_f64: true,
            supports_all_algorithms: false,
            can_lose_device: false,
            compiles_kernels_lazily: false,
            prefers_large_sgd_batches: false,
        }
    }

    fn upload_vector(&self, values: &[f32]) -> Result<Vec<f64>> {
        Ok(values.iter().map(|&x| f64::from(x)).collect())
    }

    fn prepare_batch<'a>(&self, layout: &'a Layout, sequences: &'a Sequences) -> Result<Batch<'a>> {
        layout.validate_sequences(sequences)?;
        Ok(Batch { layout, sequences })
    }

    fn compute_marginals(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vec<f64>,
        decoding: Decoding,
    ) -> Result<Marginals> {
        let label_count = batch.layout.get_label_count();
        let mut probabilities = vec![0.0; batch.sequences.get_token_count() * label_count];
        let compute_log_z = |sequence_index| {
            let rows = &mut probabilities
                [batch.sequences.get_token_range(sequence_index).start * label_count..];
            batch.build_decoding_lattice(sequence_index, weights, decoding).compute_marginals(
                &mut |t, nodes, _| {
                    rows[t * label_count..]
                        .iter_mut()
                        .zip(nodes)
                        .for_each(|(output, &probability)| *output = probability as f32);
                },
            )
        };
        let log_z = (0..batch.sequences.len()).map(compute_log_z).collect();
        Ok(Marginals { log_z, probabilities })
    }

    fn run_viterbi(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vec<f64>,
        decoding: Decoding,
    ) -> Result<Paths> {
        let mut paths = Paths::default();
        for sequence_index in 0..batch.sequences.len() {
            let lattice = batch.build_decoding_lattice(sequence_index, weights, decoding);
            let path = lattice.run_viterbi();
            paths.scores.extend((0..path.len()).map(|t| lattice.get_path_score(&path, t) as f32));
            paths.labels.extend(path.iter().map(|&label| label as u32));
        }
        Ok(paths)
    }
}
