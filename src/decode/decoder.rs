//! Decoding of encoded sequences, whose attributes and labels are ids.

use std::ops::Deref;

use rayon::prelude::*;

use super::request::normalise_score;
use super::spans::{SPAN_MEMORY_FACTOR, SpanLattice};
use super::{DecodedSequence, Forcing, Request};
use crate::backend::Cpu;
use crate::backend::cpu::inference::{InferenceTables, Lattice, LatticeInput, Workspace};
use crate::corpus::{Batch, LabelledCorpus, Sequences, UNKNOWN};
use crate::eval::{Evaluation, Report, select_gold_label};
use crate::labels::{Constraints, SpanEncoding};
use crate::model::Layout;
use crate::support::error::Diagnostic;
use crate::support::limits::{MAX_LATTICE_SCORES, MAX_PATH_TOKENS};
use crate::support::memory;
use crate::support::message::message;
use crate::{Error, Message, Parameter, Result};

/// The minimum memory use of forward-backward, as a multiple of the size of the lattice scores.
const FORWARD_BACKWARD_MEMORY_FACTOR: usize = 3;

/// The memory of a path, its scores and the score offsets, with a margin for reallocation.
const PATH_BYTES_PER_TOKEN: usize = 24;

/// The memory of one label of an n-best list, with a margin for reallocation.
const NBEST_BYTES_PER_LABEL: usize = 8;

/// The reason that a sequence cannot be decoded.
pub(super) struct DecodeFailure {
    /// The index of the failing token within the sequence.
    pub token: usize,
    pub diagnostic: Diagnostic,
}

impl DecodeFailure {
    fn new(token: usize, message: impl Into<Message>, help: impl Into<Message>) -> Self {
        Self { token, diagnostic: Diagnostic::new(message, help) }
    }

    /// Converts the failure to an error that is located by sequence index and token index.
    fn into_error(self, sequence_index: usize) -> Error {
        self.diagnostic.into_token_error(sequence_index, self.token)
    }
}

pub(super) fn make_overflow_failure(token: usize) -> DecodeFailure {
    let help = "scale down the attribute values";
    DecodeFailure::new(token, "a score is too large for single precision", help)
}

fn make_no_path_failure(token: usize) -> DecodeFailure {
    let message = "no sequence of labels satisfies the constraints and forced labels at this token";
    DecodeFailure::new(
        token,
        message,
        message!["correct the forced labels, or pass ", Parameter::Scheme.with_value("none")],
    )
}

/// Weights prepared for decoding. `W` is `&[f32]` or an owner of the weights; only a small part of
/// them is copied. Any number of threads may share a decoder, each with its own [`Scratch`].
#[derive(Debug)]
pub struct Decoder<W> {
    layout: Layout,
    weights: W,
    tables: InferenceTables,
    span_encoding: Option<SpanEncoding>,
}

/// The reusable buffers of one thread, including its most recent result.
#[derive(Debug, Default)]
pub struct Scratch {
    pub(super) workspace: Workspace,
    span_lattice: SpanLattice,
    decoded: DecodedSequence,
    /// The largest lattice size that has passed the available-memory check.
    checked_bytes: usize,
}

/// Sequences that have been validated against the layout of a [`Decoder`].
#[derive(Debug, Clone, Copy)]
pub struct Lattices<'a> {
    layout: &'a Layout,
    weights: &'a [f32],
    tables: &'a InferenceTables,
    span_encoding: Option<&'a SpanEncoding>,
    sequences: &'a Sequences,
    /// `[T, Y]` or empty: terms to add to the node scores of the only sequence.
    given_scores: &'a [f32],
    /// The text of `sequences`, for the merged scorer of a workspace.
    batch: Option<&'a Batch>,
}

impl<W: Deref<Target = [f32]>> Decoder<W> {
    /// Creates a decoder. Fails if the size of `weights` or `constraints` does not match `layout`.
    pub fn new(layout: &Layout, weights: W, constraints: Option<&Constraints>) -> Result<Self> {
        Self::with_cpu(Cpu::new(), layout, weights, constraints)
    }

    /// Like [`Self::new`], but uses the SIMD width of `cpu`.
    pub fn with_cpu(
        cpu: Cpu,
        layout: &Layout,
        weights: W,
        constraints: Option<&Constraints>,
    ) -> Result<Self> {
        let (weight_count, label_count) = (layout.get_weight_count(), layout.get_label_count());
        if weights.len() != weight_count {
            return Err(Error::data(format!(
                "found {} weights, but the layout has {weight_count}",
                weights.len()
            )));
        }
        if let Some(constraints) = constraints
            && constraints.label_count != label_count
        {
            return Err(Error::data(format!(
                "the constraints have {} labels, but the layout has {label_count}",
                constraints.label_count
            )));
        }
        let tables = InferenceTables::new(
            cpu,
            layout,
            &weights,
            constraints.map(|constraints| &constraints.allowed[..]),
        );
        Ok(Self { layout: layout.clone(), weights, tables, span_encoding: None })
    }

    /// Sets the `encoding` that [`Request::spans`] requires. Fails if its label count does not match
    /// the layout.
    pub fn with_span_encoding(self, encoding: SpanEncoding) -> Result<Self> {
        let (found, expected) = (encoding.get_label_count(), self.layout.get_label_count());
        if found != expected {
            return Err(Error::data(format!(
                "the span encoding has {found} labels, but the layout has {expected}"
            )));
        }
        Ok(Self { span_encoding: Some(encoding), ..self })
    }

    pub(super) fn get_span_encoding(&self) -> Option<&SpanEncoding> {
        self.span_encoding.as_ref()
    }

    /// Validates every id in `sequences` once, and returns a handle for decoding any of them.
    pub fn bind_sequences<'a>(&'a self, sequences: &'a Sequences) -> Result<Lattices<'a>> {
        self.layout.validate_sequences(sequences)?;
        Ok(self.bind_unchecked(sequences, None))
    }

    /// Like [`Self::bind_sequences`], but without validation. `sequences` must come from the
    /// model's own encoder.
    pub(super) fn bind_unchecked<'a>(
        &'a self,
        sequences: &'a Sequences,
        batch: Option<&'a Batch>,
    ) -> Lattices<'a> {
        Lattices {
            layout: &self.layout,
            weights: &self.weights,
            tables: &self.tables,
            span_encoding: self.span_encoding.as_ref(),
            sequences,
            given_scores: &[],
            batch,
        }
    }

    /// Evaluates the best paths of `data` against its gold labels, on the current rayon pool. A
    /// token with a label set is correct if its prediction is in the set; an unconstrained token is
    /// not counted.
    pub fn evaluate(&self, data: &LabelledCorpus) -> Result<Report> {
        let (lattices, sequences) = (self.bind_sequences(&data.sequences)?, &data.sequences);
        if data.gold.len() != sequences.get_token_count() {
            return Err(Error::data(format!(
                "found {} gold labels, but the sequences have {} tokens",
                data.gold.len(),
                sequences.get_token_count()
            )));
        }
        let empty_evaluation = match &self.span_encoding {
            Some(encoding) => Evaluation::with_encoding(data.labels.iter(), encoding),
            None => Evaluation::new(data.labels.iter()),
        };
        let make_evaluation = || empty_evaluation.clone();
        let chunk_size = sequences.len().div_ceil(4 * rayon::current_num_threads()).max(1);
        let evaluate_chunk = |chunk_start: usize| {
            let (mut evaluation, mut scratch, mut gold) =
                (make_evaluation(), Scratch::default(), Vec::new());
            for sequence_index in chunk_start..sequences.len().min(chunk_start + chunk_size) {
                let path = lattices
                    .decode(sequence_index, &Request::default(), &mut scratch)?
                    .get_best_path()
                    .labels;
                gold.clear();
                for (token, &predicted) in sequences.get_token_range(sequence_index).zip(path) {
                    gold.push(match data.gold[token] {
                        UNKNOWN => {
                            select_gold_label(sequences.get_candidate_labels(token), predicted)
                        }
                        label => label,
                    });
                }
                evaluation.add_sequence_ids(&gold, path)?;
            }
            Ok(evaluation)
        };
        let chunk_starts = (0..sequences.len()).into_par_iter().step_by(chunk_size);
        let mut total = make_evaluation();
        for evaluation in chunk_starts.map(evaluate_chunk).collect::<Vec<Result<_>>>() {
            total.merge(&evaluation?);
        }
        Ok(total.build_report())
    }
}

impl<'a> Lattices<'a> {
    /// Adds the `[T, Y]` `given_scores` to the node scores of the only sequence.
    pub(super) fn with_given_scores(self, given_scores: &'a [f32]) -> Self {
        Self { given_scores, ..self }
    }

    /// Decodes the sequence at `sequence_index`. Fails if no path satisfies the constraints and the
    /// forced labels.
    pub fn decode<'s>(
        self,
        sequence_index: usize,
        request: &Request,
        scratch: &'s mut Scratch,
    ) -> Result<&'s DecodedSequence> {
        self.check_index(sequence_index)?;
        if request.spans && self.span_encoding.is_none() {
            return Err(Error::data("Request::spans requires Decoder::with_span_encoding"));
        }
        self.decode_unchecked(sequence_index, &request.normalise()?, scratch)
            .map_err(|failure| failure.into_error(sequence_index))
    }

    /// Computes the log probability of `path` for the sequence at `sequence_index`. Returns −∞ if
    /// the constraints forbid `path`.
    pub fn compute_log_probability(
        self,
        sequence_index: usize,
        path: &[u32],
        scratch: &mut Scratch,
    ) -> Result<f64> {
        self.check_index(sequence_index)?;
        let (token_count, label_count) =
            (self.sequences.get_token_range(sequence_index).len(), self.layout.get_label_count());
        if path.len() != token_count || path.iter().any(|&label| label as usize >= label_count) {
            let message =
                format!("the path must have {token_count} label ids, each below {label_count}");
            return Err(Error::sequence(sequence_index, None, message));
        }
        let mut lattice = self
            .build_lattice(
                sequence_index,
                FORWARD_BACKWARD_MEMORY_FACTOR,
                &mut scratch.workspace,
                &mut scratch.checked_bytes,
            )
            .map_err(|failure| failure.into_error(sequence_index))?;
        lattice.apply_conditioning(false);
        let score = lattice.compute_path_score(path);
        Ok(if score.is_finite() {
            normalise_score(score, lattice.compute_marginals(&mut []))
        } else {
            score
        })
    }

    fn check_index(self, sequence_index: usize) -> Result<()> {
        let sequence_count = self.sequences.len();
        let make_error = || {
            Error::data(format!(
                "sequence index {sequence_index} is out of range for {sequence_count} sequences"
            ))
        };
        (sequence_index < sequence_count).then_some(()).ok_or_else(make_error)
    }

    /// Builds the lattice of a sequence, after checking that `memory_factor` times the size of its
    /// scores can be allocated.
    fn build_lattice<'s>(
        self,
        sequence_index: usize,
        memory_factor: usize,
        workspace: &'s mut Workspace,
        checked_bytes: &mut usize,
    ) -> Result<Lattice<'s>, DecodeFailure>
    where
        'a: 's,
    {
        let label_order = if self.sequences.edges.is_some() { 2 } else { 1 };
        let (token_count, scores_per_token) = (
            self.sequences.get_token_range(sequence_index).len(),
            self.layout.get_label_count().pow(label_order),
        );
        let max_token_count = MAX_LATTICE_SCORES / scores_per_token;
        if token_count > max_token_count {
            let message = format!(
                "the sequence has {token_count} tokens, which exceeds this model's \
                 limit of {max_token_count}"
            );
            return Err(DecodeFailure::new(
                max_token_count,
                message,
                "leave a blank line after each sequence",
            ));
        }
        let padded_score_count =
            scores_per_token / self.layout.get_label_count() * self.tables.get_padded_label_count();
        let bytes_per_token =
            padded_score_count * memory_factor * size_of::<f32>() + PATH_BYTES_PER_TOKEN;
        let required_bytes = token_count.saturating_mul(bytes_per_token);
        if required_bytes > *checked_bytes {
            memory::check_sequence_memory(required_bytes, *checked_bytes, token_count)
                .map_err(|diagnostic| DecodeFailure { token: 0, diagnostic })?;
            *checked_bytes = required_bytes;
        }
        let input = LatticeInput { sequences: self.sequences, batch: self.batch };
        self.tables
            .build_lattice(
                self.layout,
                self.weights,
                input,
                sequence_index,
                self.given_scores,
                workspace,
            )
            .map_err(make_overflow_failure)
    }

    /// Decodes the sequence at `sequence_index`. `request` must be
    /// [normalised](Request::normalise).
    pub(super) fn decode_unchecked<'s>(
        self,
        sequence_index: usize,
        request: &Request,
        scratch: &'s mut Scratch,
    ) -> Result<&'s DecodedSequence, DecodeFailure> {
        let (token_count, decoded) =
            (self.sequences.get_token_range(sequence_index).len(), &mut scratch.decoded);
        if token_count.saturating_mul(request.paths) > MAX_PATH_TOKENS {
            let message = format!(
                "{} paths of {token_count} tokens exceed the limit of {MAX_PATH_TOKENS} labels",
                request.paths
            );
            return Err(DecodeFailure::new(0, message, "request fewer paths"));
        }
        // Without edge attributes, the Viterbi table, alpha and the marginals are each as large as
        // the scores. A long sequence needs the table only for an n-best list.
        let memory_factor = match (self.sequences.edges.is_some(), request.probabilities) {
            (true, false) => 1,
            (true, true) => FORWARD_BACKWARD_MEMORY_FACTOR,
            (false, false) => 1 + usize::from(request.paths > 1),
            (false, true) => FORWARD_BACKWARD_MEMORY_FACTOR + 2 + usize::from(request.marginals),
        };
        if request.paths > 1 {
            let label_count = self.layout.get_label_count();
            let path_count = request.paths.min(label_count.saturating_pow(token_count as u32));
            let required_bytes =
                token_count * (path_count * NBEST_BYTES_PER_LABEL + 8 * label_count);
            memory::check_sequence_memory(required_bytes, 0, token_count)
                .map_err(|diagnostic| DecodeFailure { token: 0, diagnostic })?;
        }
        let mut lattice = self.build_lattice(
            sequence_index,
            memory_factor
                + usize::from(request.spans && self.sequences.edges.is_none()) * SPAN_MEMORY_FACTOR,
            &mut scratch.workspace,
            &mut scratch.checked_bytes,
        )?;
        decoded.reset(token_count);
        lattice.apply_conditioning(request.forcing == Forcing::Conditioned);
        let mut centred_log_z = None;
        if request.probabilities {
            decoded.marginals.resize(
                usize::from(request.marginals) * token_count * self.layout.get_label_count(),
                0.0,
            );
            centred_log_z = Some(lattice.compute_marginals(&mut decoded.marginals));
            decoded.log_z = centred_log_z.map(|log_z| log_z + lattice.get_score_offset());
        }
        if request.spans {
            scratch.span_lattice.run_forward(lattice.get_view());
        }
        if request.forcing == Forcing::PathsOnly {
            lattice.restrict_to_candidates();
        }
        // If no path exists, log Z is not finite and the marginals are undefined. Viterbi then
        // reports the failing token.
        let is_log_z_valid = decoded.log_z.is_none_or(f64::is_finite);
        if request.posterior && is_log_z_valid {
            lattice.rank_by_marginals(&decoded.marginals);
        }
        let score_gaps = lattice
            .find_best_paths(request.paths, &mut decoded.labels)
            .map_err(make_no_path_failure)?;
        decoded.path_scores.extend(score_gaps.iter().map(|&gap| (-gap, None)));

        let best_score = lattice.compute_ranking_score(&decoded.labels[..token_count]);
        if !(is_log_z_valid && best_score.is_finite()) {
            return Err(make_overflow_failure(0));
        }
        let centred = centred_log_z
            .map(|log_z| (lattice.compute_path_score(&decoded.labels[..token_count]), log_z));
        for rank in 0..decoded.path_scores.len() {
            let (path, relative_score) =
                (&decoded.labels[rank * token_count..][..token_count], decoded.path_scores[rank].0);
            let log_probability = centred.map(|(centred_score, log_z)| {
                normalise_score(
                    if request.posterior {
                        lattice.compute_path_score(path)
                    } else {
                        centred_score + relative_score
                    },
                    log_z,
                )
            });
            decoded.path_scores[rank] = (best_score + relative_score, log_probability);
            if request.scores {
                decoded
                    .token_scores
                    .extend(lattice.iter_token_scores(path).map(|token_score| token_score as f32));
            }
        }
        if let Some(encoding) = self.span_encoding.filter(|_| request.spans) {
            let path = &decoded.labels[..token_count];
            scratch.span_lattice.find_spans(lattice.get_view(), encoding, path, &mut decoded.spans);
        }
        Ok(decoded)
    }
}
