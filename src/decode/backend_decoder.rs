//! Decoding through an [`InferenceBackend`], which takes a whole batch of sequences in each call.

use super::request::normalise_score;
use super::{DecodedSequence, Forcing, Request};
use crate::backend::cpu::inference::MAX_ACCURATE_SCORE;
use crate::backend::{BatchRequest, Decoding, InferenceBackend, LoadedModel, Marginals, Paths};
use crate::corpus::{Rows, Sequences};
use crate::labels::Constraints;
use crate::model::{Layout, Model, ModelKind, Table};
use crate::support::message::message;
use crate::{Error, Parameter, Result};

/// The weight of a transition that the constraints forbid. Not every GPU supports infinities.
const FORBIDDEN_WEIGHT: f32 = -1e30;

/// Returns a model that equals `model` on the paths that `constraints` allow, and gives the other
/// paths a probability of zero.
fn apply_constraints(model: &Model, constraints: &Constraints) -> Result<(Layout, Vec<f32>)> {
    let (layout, weights) = (model.get_layout(), model.get_weights());
    let [transitions, boundaries, edges, nodes] = layout.get_tables();
    let label_count = layout.get_label_count();
    let mut constrained = vec![0.0; (label_count + 2) * label_count];
    for (first_row, table, row) in
        [(0, transitions, 0), (label_count, boundaries, 0), (label_count + 1, boundaries, 1)]
    {
        for (cell, index) in table.get_row(row).iter_entries() {
            constrained[first_row * label_count + cell] = weights[index];
        }
    }
    for (weight, _) in
        constrained.iter_mut().zip(&constraints.allowed).filter(|(_, is_allowed)| !**is_allowed)
    {
        *weight = FORBIDDEN_WEIGHT;
    }
    constrained.extend_from_slice(&weights[edges.get_weight_range().start..]);
    let (transitions, boundaries) =
        (Table::new_dense(1, label_count * label_count), Table::new_dense(2, label_count));
    Ok((
        Layout::new(layout.get_kind(), transitions, boundaries, edges.clone(), nodes.clone())?,
        constrained,
    ))
}

/// A model on a backend.
pub(super) struct BackendDecoder {
    backend_name: &'static str,
    loaded_model: Box<dyn LoadedModel>,
}

impl BackendDecoder {
    pub fn new<B>(backend: B, model: &Model, constraints: Option<&Constraints>) -> Result<Self>
    where
        B: InferenceBackend<Vector: Send + Sync> + Send + Sync + 'static,
    {
        let backend_name = backend.get_name();
        let loaded_model = match constraints {
            None => backend.load_model(model.get_layout().clone(), model.get_weights())?,
            // A MEMM normalises each token's scores before the constraints apply.
            Some(_) if model.get_layout().get_kind() == ModelKind::Memm => {
                let cause =
                    format!("the {backend_name} backend cannot apply a scheme to a MEMM; use ");
                return Err(Error::Unsupported(message![
                    cause,
                    Parameter::Backend.with_value("cpu")
                ]));
            }
            Some(constraints) => {
                let (layout, weights) = apply_constraints(model, constraints)?;
                backend.load_model(layout, &weights)?
            }
        };
        Ok(Self { backend_name, loaded_model })
    }

    pub fn check_request(&self, request: &Request) -> Result<()> {
        if request.paths > 1 {
            let cause = format!("the {} backend finds only the best path; use ", self.backend_name);
            return Err(Error::setting(
                Parameter::Paths,
                message![cause, Parameter::Backend.with_value("cpu")],
            ));
        }
        Ok(())
    }

    /// `request` must be [normalised](Request::normalise).
    pub fn decode(&self, sequences: &Sequences, request: &Request) -> Result<(Paths, Marginals)> {
        self.check_request(request)?;
        let select_decoding = |is_forced| if is_forced { Decoding::Forced } else { Decoding::Free };
        let batch_request = BatchRequest {
            paths: (!request.posterior).then(|| select_decoding(request.forcing != Forcing::Free)),
            log_z: request
                .probabilities
                .then(|| select_decoding(request.forcing == Forcing::Conditioned)),
            needs_probabilities: request.marginals,
        };
        self.loaded_model.decode(sequences, batch_request)
    }
}

/// The results of a [`BackendDecoder`] for one batch.
pub(super) struct BatchResults<'a> {
    pub model: &'a Model,
    pub constraints: Option<&'a Constraints>,
    pub sequences: &'a Sequences,
    pub request: &'a Request,
    pub paths: Paths,
    pub marginals: Marginals,
}

/// Sums `token_scores`, unless one is so large that f32 has rounded away the differences between
/// paths. That includes the score of a forbidden transition, and a score that is not finite.
fn sum_accurate_scores(mut token_scores: impl Iterator<Item = f64>) -> Option<f64> {
    token_scores
        .try_fold(0.0, |sum, score| (score.abs() <= MAX_ACCURATE_SCORE).then_some(sum + score))
}

impl BatchResults<'_> {
    /// The score that position `t` of `path` adds, where `token` is its index in the batch.
    fn score_token(&self, path: &[u32], t: usize, token: usize) -> f64 {
        let (layout, weights) = (self.model.get_layout(), self.model.get_weights());
        let [transitions, boundaries, edges, nodes] = layout.get_tables();
        let get_weight = |table: &Table, row, cell| {
            table
                .get_row(row)
                .find_weight_index(cell)
                .map_or(0.0, |index| f64::from(weights[index]))
        };
        let sum_attributes = |table: &Table, rows: &Rows, cell| -> f64 {
            rows.iter_row(token)
                .map(|(id, value)| f64::from(value) * get_weight(table, id, cell))
                .sum()
        };
        let label = path[t] as usize;
        let incoming =
            match t.checked_sub(1).map(|t| path[t] as usize * layout.get_label_count() + label) {
                Some(cell) => {
                    let edge_score = self
                        .sequences
                        .edges
                        .as_ref()
                        .map_or(0.0, |rows| sum_attributes(edges, rows, cell));
                    get_weight(transitions, 0, cell) + edge_score
                }
                None => get_weight(boundaries, 0, label),
            };
        let end = if t + 1 == path.len() { get_weight(boundaries, 1, label) } else { 0.0 };
        sum_attributes(nodes, &self.sequences.nodes, label) + incoming + end
    }

    /// Fills the path and the token scores of `decoded` with the most probable label of each token.
    /// Returns the path's ranking score and its score under the model, or `None` if it is not allowed.
    fn find_posterior_path(
        &self,
        first_token: usize,
        decoded: &mut DecodedSequence,
    ) -> Option<(f64, f64)> {
        let layout = self.model.get_layout();
        let mut ranking_score = 0.0;
        for (token, row) in (first_token..).zip(decoded.marginals.chunks(layout.get_label_count()))
        {
            // The last maximum of the reversed row is the lowest label.
            let (label, probability) =
                row.iter().enumerate().rev().max_by(|a, b| a.1.total_cmp(b.1))?;
            let candidates = self.sequences.get_candidate_labels(token);
            if self.request.forcing != Forcing::Free
                && !candidates.is_empty()
                && !candidates.contains(&(label as u32))
            {
                return None;
            }
            decoded.labels.push(label as u32);
            decoded.token_scores.extend(self.request.scores.then(|| probability.ln()));
            ranking_score += f64::from(probability.ln());
        }
        let path = &decoded.labels;
        let is_allowed =
            self.constraints.is_none_or(|constraints| constraints.is_path_allowed(path));
        if !is_allowed || layout.get_kind() == ModelKind::Memm {
            return None;
        }
        let token_scores = (0..path.len()).map(|t| self.score_token(path, t, first_token + t));
        Some((ranking_score, sum_accurate_scores(token_scores)?))
    }

    /// Fills `decoded` with the result for one sequence. Returns `None` if the results do not
    /// determine it accurately, so that the CPU decoder must compute it or report the error.
    pub fn assemble<'d>(
        &self,
        sequence_index: usize,
        decoded: &'d mut DecodedSequence,
    ) -> Option<&'d DecodedSequence> {
        let tokens = self.sequences.get_token_range(sequence_index);
        let label_count = self.model.get_layout().get_label_count();
        decoded.reset(tokens.len());
        decoded.log_z = self.marginals.log_z.get(sequence_index).copied();
        if self.request.marginals {
            decoded.marginals.extend(
                &self.marginals.probabilities[tokens.start * label_count..tokens.end * label_count],
            );
        }
        let (ranking_score, score) = if self.request.posterior {
            self.find_posterior_path(tokens.start, decoded)?
        } else {
            let token_scores = &self.paths.scores[tokens.clone()];
            decoded.labels.extend(&self.paths.labels[tokens]);
            decoded.token_scores.extend(if self.request.scores { token_scores } else { &[] });
            let score = sum_accurate_scores(token_scores.iter().map(|&score| f64::from(score)))?;
            (score, score)
        };
        let log_probability = decoded.log_z.map(|log_z| normalise_score(score, log_z));
        decoded.path_scores.push((ranking_score, log_probability));
        (ranking_score + decoded.log_z.unwrap_or(0.0)).is_finite().then_some(decoded)
    }
}
