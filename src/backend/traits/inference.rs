//! The operations that tagging needs from a backend.

use super::Capabilities;
use crate::Result;
use crate::corpus::Sequences;
use crate::model::Layout;

/// The best path through each sequence of a batch. Ties resolve to the lowest label index.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Paths {
    /// `[tokens]`
    pub labels: Vec<u32>,
    /// `[tokens]`: the score of each token's label and of the arc into it, start and end
    /// weights included; for a MEMM, the log of the local probability. A path's score is their sum.
    pub scores: Vec<f32>,
}

/// The result of forward-backward for each sequence of a batch.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Marginals {
    /// `[sequences]`: log Z, which is 0 for an empty sequence.
    pub log_z: Vec<f64>,
    /// `[tokens, Y]`: the probability of each label.
    pub probabilities: Vec<f32>,
}

/// Which paths a decoder considers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Decoding {
    /// All paths.
    #[default]
    Free,
    /// Only paths whose label at each token is one of that token's candidate labels in
    /// [`Sequences`].
    Forced,
}

/// What [`LoadedModel::decode`] computes. A result that is not requested is empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BatchRequest {
    /// Requests the best of these paths.
    pub paths: Option<Decoding>,
    /// Requests log Z over these paths.
    pub log_z: Option<Decoding>,
    /// Requests the marginal probabilities over the same paths as log Z.
    pub needs_probabilities: bool,
}

/// A layout and its weights on a backend. Any number of threads can decode with it.
pub trait LoadedModel: Send + Sync {
    /// Validates and decodes `sequences`.
    fn decode(&self, sequences: &Sequences, request: BatchRequest) -> Result<(Paths, Marginals)>;
}

/// The [`LoadedModel`] of a backend that prepares a batch cheaply.
struct UploadedWeights<B: InferenceBackend> {
    backend: B,
    layout: Layout,
    weights: B::Vector,
}

impl<B: InferenceBackend<Vector: Send + Sync> + Send + Sync> LoadedModel for UploadedWeights<B> {
    fn decode(&self, sequences: &Sequences, request: BatchRequest) -> Result<(Paths, Marginals)> {
        let Self { backend, layout, weights } = self;
        let mut batch = backend.prepare_batch(layout, sequences)?;
        let paths = request
            .paths
            .map(|decoding| backend.run_viterbi(&mut batch, weights, decoding))
            .transpose()?;
        let marginals = request
            .log_z
            .map(|decoding| backend.compute_marginals(&mut batch, weights, decoding))
            .transpose()?;
        Ok((paths.unwrap_or_default(), marginals.unwrap_or_default()))
    }
}

/// Viterbi and forward-backward over a batch of sequences, on one device.
///
/// On one machine, results are bit-identical for any thread count. The length of `weights` must
/// equal [`Layout::get_weight_count`] of the batch.
pub trait InferenceBackend {
    /// A vector of floating-point numbers.
    type Vector;
    /// Sequences prepared for this backend, with their scratch buffers.
    type Batch<'a>;

    /// Returns `scalar`, `cpu` or `gpu`.
    fn get_name(&self) -> &'static str;

    /// Returns a human-readable description of the device.
    fn describe_device(&self) -> String;

    /// Returns the properties that callers adapt to.
    fn get_capabilities(&self) -> Capabilities;

    /// Copies `values` into a new vector.
    fn upload_vector(&self, values: &[f32]) -> Result<Self::Vector>;

    /// Validates `sequences` against `layout`, and builds the batch that the other methods take.
    fn prepare_batch<'a>(
        &self,
        layout: &'a Layout,
        sequences: &'a Sequences,
    ) -> Result<Self::Batch<'a>>;

    /// Runs forward-backward: returns log Z and the marginal probability of every label.
    fn compute_marginals(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &Self::Vector,
        decoding: Decoding,
    ) -> Result<Marginals>;

    /// Returns the best path through every sequence.
    fn run_viterbi(
        &self,
        batch: &mut Self::Batch<'_>,
        weights: &Self::Vector,
        decoding: Decoding,
    ) -> Result<Paths>;

    /// Uploads a model once, to decode many batches.
    fn load_model(self, layout: Layout, weights: &[f32]) -> Result<Box<dyn LoadedModel>>
    where
        Self: Sized + Send + Sync + 'static,
        Self::Vector: Send + Sync,
    {
        let weights = self.upload_vector(weights)?;
        Ok(Box::new(UploadedWeights { backend: self, layout, weights }))
    }
}
