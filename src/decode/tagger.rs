//! Decoding of text input.

use std::ops::Deref;
use std::sync::Mutex;

use super::backend_decoder::{BackendDecoder, BatchResults};
use super::printer::SequenceCursor;
use super::{DecodedSequence, Decoder, Forcing, Request, Scratch, Span, TaggedSequence};
use crate::Result;
use crate::backend::cpu::inference::{MergedModel, MergedScorer};
use crate::backend::{Cpu, InferenceBackend};
use crate::corpus::{Batch, Encoder, Sequences, UNKNOWN};
use crate::eval::format_name;
use crate::labels::{Constraints, Scheme, SpanEncoding};
use crate::model::Model;
use crate::support::error::{Diagnostic, escape_for_display};
use crate::support::sync::lock_ignoring_poison;

/// A model that dereferences to its weights. Clones of a model share the weights.
struct ModelWeights(Model);

impl Deref for ModelWeights {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.get_weights()
    }
}

/// A model prepared for tagging text. Threads may share a tagger: each call takes scratch buffers
/// and a cache of summed weights from a pool.
pub struct Tagger {
    model: Model,
    decoder: Decoder<ModelWeights>,
    /// `None` if every attribute is scored by its id.
    merged_model: Option<MergedModel>,
    constraints: Option<Constraints>,
    pub(super) backend_decoder: Option<BackendDecoder>,
    label_names: Vec<String>,
    worker_pool: Mutex<Vec<Box<(Batch, Worker)>>>,
}

/// The per-thread state for encoding and decoding batches.
pub(super) struct Worker {
    encoder: Encoder,
    scratch: Scratch,
}

impl Worker {
    fn new(model: &Model, merged_model: Option<&MergedModel>) -> Self {
        let mut scratch = Scratch::default();
        scratch.workspace.merged_scorer = merged_model.map(MergedScorer::new);
        let vocabulary =
            merged_model.map_or(model.get_vocabulary(), MergedModel::get_residual_vocabulary);
        Self { encoder: Encoder::new(vocabulary), scratch }
    }

    /// Encodes the attributes of `batch` that are not merged and, if `needs_labels`, its labels.
    fn encode(&mut self, batch: &Batch, needs_labels: bool) -> Result<(&Sequences, &mut Scratch)> {
        let Self { encoder, scratch } = self;
        scratch.workspace.merged_scorer.iter_mut().for_each(MergedScorer::begin_batch);
        let encode = if needs_labels { Encoder::encode } else { Encoder::encode_attributes };
        Ok((encode(encoder, batch)?, scratch))
    }
}

impl Tagger {
    /// Creates a tagger that enforces the scheme stored in `model`, if there is one.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_scheme(model, model.get_settings().scheme)
    }

    /// Creates a tagger that enforces `scheme` instead of the scheme stored in `model`.
    pub fn with_scheme(model: &Model, scheme: Option<Scheme>) -> Result<Self> {
        let build_constraints =
            |scheme| Constraints::from_scheme(scheme, model.get_vocabulary().labels.iter());
        Self::build(model, scheme.map(build_constraints).transpose()?.as_ref(), scheme)
    }

    /// Creates a tagger that enforces `constraints` instead of the scheme stored in `model`.
    pub fn with_constraints(model: &Model, constraints: Option<&Constraints>) -> Result<Self> {
        Self::build(model, constraints, None)
    }

    fn build(
        model: &Model,
        constraints: Option<&Constraints>,
        scheme: Option<Scheme>,
    ) -> Result<Self> {
        let labels = model.get_vocabulary().labels.iter();
        let span_encoding = SpanEncoding::new(labels, scheme.or(model.get_settings().scheme));
        Ok(Self {
            decoder: Decoder::new(model.get_layout(), ModelWeights(model.clone()), constraints)?
                .with_span_encoding(span_encoding)?,
            merged_model: MergedModel::new(Cpu::new(), model),
            constraints: constraints.cloned(),
            backend_decoder: None,
            label_names: model.get_vocabulary().labels.iter().map(format_name).collect(),
            model: model.clone(),
            worker_pool: Mutex::default(),
        })
    }

    /// Uploads the model to `backend`, which then decodes each batch in one call. A backend finds
    /// only the best path, so a request for several is an error. Spans are decoded on the CPU.
    pub fn with_backend<B>(self, backend: B) -> Result<Self>
    where
        B: InferenceBackend<Vector: Send + Sync> + Send + Sync + 'static,
    {
        let backend_decoder = BackendDecoder::new(backend, &self.model, self.constraints.as_ref())?;
        // A backend needs the id of every attribute.
        let (merged_model, worker_pool) = Default::default();
        Ok(Self { backend_decoder: Some(backend_decoder), merged_model, worker_pool, ..self })
    }

    /// Returns the model.
    pub fn get_model(&self) -> &Model {
        &self.model
    }

    /// Returns how the model's labels encode spans.
    pub fn get_span_encoding(&self) -> &SpanEncoding {
        self.decoder.get_span_encoding().expect("every constructor sets the span encoding")
    }

    /// Returns the label names, indexed by id. Bytes that are not UTF-8 are escaped.
    pub fn get_label_names(&self) -> &[String] {
        &self.label_names
    }

    /// Returns the best labels for one sequence. Each of `rows` has the columns that the template
    /// reads.
    pub fn tag<R>(&self, rows: impl IntoIterator<Item = R>) -> Result<Vec<&str>>
    where
        R: IntoIterator<Item: AsRef<[u8]>>,
    {
        self.tag_sequence(|batch| batch.push_rows(rows))
    }

    /// Returns the best labels for one sequence. Each of `items` lists the `(attribute, value)`
    /// pairs of one token.
    pub fn tag_items<I, K>(&self, items: impl IntoIterator<Item = I>) -> Result<Vec<&str>>
    where
        I: IntoIterator<Item = (K, f32)>,
        K: AsRef<[u8]>,
    {
        self.tag_sequence(|batch| batch.push_items(items))
    }

    /// Returns the spans of the best labels for one sequence, with their probabilities. `rows` is as
    /// in [`Self::tag`].
    pub fn find_spans<R>(&self, rows: impl IntoIterator<Item = R>) -> Result<Vec<Span>>
    where
        R: IntoIterator<Item: AsRef<[u8]>>,
    {
        let (request, mut spans) = (Request { spans: true, ..Request::default() }, Vec::new());
        self.with_worker(|batch, worker| {
            batch.clear();
            batch.push_rows(rows)?;
            self.decode_each(worker, batch, &request, |tagged| {
                spans.extend_from_slice(tagged.decoded.get_spans());
                Ok(())
            })
        })?;
        Ok(spans)
    }

    fn tag_sequence(&self, fill_batch: impl FnOnce(&mut Batch) -> Result<()>) -> Result<Vec<&str>> {
        let mut labels = Vec::new();
        self.with_worker(|batch, worker| {
            batch.clear();
            fill_batch(batch)?;
            self.decode_each(worker, batch, &Request::default(), |tagged| {
                let path = tagged.decoded.get_best_path().labels.iter();
                labels.extend(path.map(|&label| &*self.label_names[label as usize]));
                Ok(())
            })
        })?;
        Ok(labels)
    }

    /// Decodes each sequence of `batch` with `request` on the calling thread, and returns the
    /// result of `convert` for each.
    pub fn decode<T>(
        &self,
        batch: &Batch,
        request: &Request,
        mut convert: impl FnMut(&TaggedSequence<'_>) -> T,
    ) -> Result<Vec<T>> {
        let (request, mut results) = (request.normalise()?, Vec::with_capacity(batch.len()));
        self.with_worker(|_, worker| {
            self.decode_each(worker, batch, &request, |tagged| {
                results.push(convert(&tagged));
                Ok(())
            })
        })?;
        Ok(results)
    }

    /// Returns the log probability of the input labels of each sequence of `batch`. Fails if a
    /// label is not in the model.
    pub fn log_probabilities(&self, batch: &Batch) -> Result<Vec<f64>> {
        self.with_worker(|_, worker| {
            let (sequences, scratch) = worker.encode(batch, true)?;
            let get_label = |token| sequences.labels.get(token).copied().unwrap_or(UNKNOWN);
            if let Some(token) =
                (0..batch.get_token_count()).find(|&token| get_label(token) == UNKNOWN)
            {
                let name = escape_for_display(batch.get_gold_label(token).unwrap_or_default());
                let message = format!("the model has no label `{name}`");
                return Err(
                    batch.make_token_error(token, Diagnostic::new(message, "correct the label"))
                );
            }
            let lattices = self.decoder.bind_unchecked(sequences, Some(batch));
            let compute_for_sequence = |sequence_index| {
                lattices.compute_log_probability(
                    sequence_index,
                    &sequences.labels[batch.get_token_range(sequence_index)],
                    scratch,
                )
            };
            (0..batch.len()).map(compute_for_sequence).collect()
        })
    }

    /// Calls `operation` with a reusable batch and a worker from the pool.
    pub(super) fn with_worker<T>(&self, operation: impl FnOnce(&mut Batch, &mut Worker) -> T) -> T {
        let lock_pool = || lock_ignoring_poison(&self.worker_pool);
        let pool_entry = lock_pool().pop();
        let mut pool_entry = pool_entry.unwrap_or_else(|| {
            Box::new((Batch::default(), Worker::new(&self.model, self.merged_model.as_ref())))
        });
        let (batch, worker) = &mut *pool_entry;
        let result = operation(batch, worker);
        lock_pool().push(pool_entry);
        result
    }

    /// Decodes each sequence of `batch`, and calls `visit` with the result. `request` must be
    /// [normalised](Request::normalise).
    pub(super) fn decode_each(
        &self,
        worker: &mut Worker,
        batch: &Batch,
        request: &Request,
        mut visit: impl FnMut(TaggedSequence<'_>) -> Result<()>,
    ) -> Result<()> {
        let (sequences, scratch) = worker.encode(batch, request.forcing != Forcing::Free)?;
        let (lattices, mut cursor) =
            (self.decoder.bind_unchecked(sequences, Some(batch)), SequenceCursor::new(batch));
        let backend_decoder = self.backend_decoder.as_ref().filter(|_| !request.spans);
        let results = backend_decoder.map(|decoder| decoder.decode(sequences, request));
        let (model, constraints) = (&self.model, self.constraints.as_ref());
        let results = results.transpose()?.map(|(paths, marginals)| BatchResults {
            model,
            constraints,
            sequences,
            request,
            paths,
            marginals,
        });
        let mut assembled = DecodedSequence::default();
        for sequence_index in 0..batch.len() {
            let decoded =
                match results.as_ref().and_then(|it| it.assemble(sequence_index, &mut assembled)) {
                    Some(decoded) => decoded,
                    None => lattices
                        .decode_unchecked(sequence_index, request, scratch)
                        .map_err(|failure| cursor.make_error(failure))?,
                };
            visit(cursor.next_tagged(&self.model, decoded))?;
        }
        Ok(())
    }
}
