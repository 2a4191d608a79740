//! The GPU backend: WGSL kernels on Vulkan, Metal or DX12, through wgpu.
//!
//! Vectors stay on the device, and so does the corpus while there is memory for it. Every sum has a
//! fixed order, so the same calls give the same bits on one adapter with one [`Options::memory`].
//!
//! ```
//! use chaincrf::backend::{InferenceBackend, TrainingBackend};
//! use chaincrf::backend::gpu::{Gpu, Options};
//!
//! // Without a GPU, this returns an error that gives the reason.
//! if let Ok(gpu) = Gpu::open(&Options::default()) {
//!     assert_eq!(gpu.compute_norm(&gpu.upload_vector(&[3.0, 4.0])?)?, 5.0);
//! }
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod lattice;
pub(crate) mod memory_estimate;
mod resident_model;
mod runtime;
mod vector;

use std::sync::Arc;

pub use self::lattice::batch::Batch;
use self::lattice::layout::DeviceLayout;
use self::resident_model::ResidentModel;
pub use self::runtime::adapter::{Adapter, Limits, Options, Shape, list_adapters};
use self::runtime::device::Device;
use self::runtime::params::{SOFT_THRESHOLD, VectorParams};
pub use self::runtime::profile::KernelTime;
use self::runtime::recorder::Recorder;
pub use self::vector::Vector;
pub use self::vector::history::History;
use self::vector::lbfgs::{
    decode_products, decode_trial, record_direction, record_step, record_update,
};
use self::vector::partial_sums::PartialSums;
use super::{
    Capabilities, Decoding, DirectionRequest, FloatSliceMut, HistoryUpdate, HostMemory,
    HostVisitor, InferenceBackend, InnerProducts, LoadedModel, Marginals, Paths, Penalty, Point,
    SgdEpoch, TrainingBackend, Transform, TrialEvaluation, TrialStatistics, VectorUsage,
};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Result};

/// An open GPU. Clones share the device.
///
/// A missing or lost device, or a failed allocation, is an [`Error::Device`]. After a loss every
/// call fails; after a failed allocation the device is still usable.
#[derive(Debug, Clone)]
pub struct Gpu {
    device: Arc<Device>,
}

impl Gpu {
    /// Opens an adapter.
    pub fn open(options: &Options) -> Result<Self> {
        Ok(Self { device: Arc::new(Device::open(options)?) })
    }

    /// The adapter in use.
    pub fn get_adapter(&self) -> &Adapter {
        &self.device.adapter
    }

    /// The largest number of bytes of device memory that have been allocated at once.
    pub fn get_peak_memory(&self) -> u64 {
        self.device.allocator.get_peak_bytes()
    }

    /// Runs `work`, and returns the device's time in each kernel during it, slowest first.
    /// The host then waits after each submission, so `work` itself takes longer.
    pub fn profile<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<KernelTime>)> {
        if !self.get_adapter().timestamps {
            return Err(Error::Unsupported(
                format!("{} cannot time kernels", self.describe_device()).into(),
            ));
        }
        *lock_ignoring_poison(&self.device.profile) = Some(Default::default());
        let result = work();
        let profile = lock_ignoring_poison(&self.device.profile).take().unwrap_or_default();
        Ok((result?, profile.into_times()))
    }

    /// Runs only arithmetic, in proportion to `round_count`. Returns the number of operations.
    pub(crate) fn run_multiply_adds(&self, round_count: u32) -> Result<f64> {
        vector::run_multiply_adds(&self.device, round_count)
    }

    /// Destroys the device, as a driver's reset would, to test how a caller handles that.
    pub fn lose_device(&self) {
        self.device.raw.destroy();
        // The wait delivers the loss, which then becomes the device's error.
        let _ = self.device.wait_until_idle();
    }

    /// Submits what `record` records, without waiting for it.
    fn submit(&self, record: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
        let mut recorder = Recorder::new(&self.device);
        record(&mut recorder)?;
        recorder.submit()
    }

    /// Runs what `record` records, and returns the totals from the index that it returns.
    fn compute_totals(
        &self,
        record: impl FnOnce(&mut Recorder, &mut PartialSums) -> Result<usize>,
    ) -> Result<Vec<[f64; 4]>> {
        let (mut recorder, mut sums) = (Recorder::new(&self.device), PartialSums::default());
        let first_total = record(&mut recorder, &mut sums)?;
        Ok(sums.read_totals(&mut recorder)?[first_total..].to_vec())
    }
}

impl InferenceBackend for Gpu {
    type Vector = Vector;
    type Batch<'a> = Batch<'a>;

    fn get_name(&self) -> &'static str {
        "gpu"
    }

    fn describe_device(&self) -> String {
        let Adapter { name, api, software, .. } = self.get_adapter();
        format!("{name} ({api}{})", if *software { ", software" } else { "" })
    }

    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            element_bytes: 4,
            supports_f64: false,
            supports_all_algorithms: false,
            can_lose_device: true,
            compiles_kernels_lazily: true,
            prefers_large_sgd_batches: true,
        }
    }

    fn upload_vector(&self, values: &[f32]) -> Result<Vector> {
        Vector::upload(&self.device, values)
    }

    fn prepare_batch<'a>(&self, layout: &'a Layout, sequences: &'a Sequences) -> Result<Batch<'a>> {
        Batch::new(&self.device, Arc::new(DeviceLayout::upload(&self.device, layout)?), sequences)
    }

    fn compute_marginals(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        decoding: Decoding,
    ) -> Result<Marginals> {
        batch.compute_marginals(weights, decoding, true)
    }

    fn run_viterbi(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        decoding: Decoding,
    ) -> Result<Paths> {
        batch.run_viterbi(weights, decoding)
    }

    fn load_model(self, layout: Layout, weights: &[f32]) -> Result<Box<dyn LoadedModel>> {
        Ok(Box::new(ResidentModel::upload(self.device, &layout, weights)?))
    }
}

impl TrainingBackend for Gpu {
    type History = History;

    fn estimate_host_memory(&self, layout: &Layout, _: &Sequences, _: VectorUsage) -> HostMemory {
        memory_estimate::estimate_host_memory(layout)
    }

    fn allocate_vector(&self, len: usize) -> Result<Vector> {
        Vector::allocate(&self.device, len)
    }

    fn download_vector(&self, x: &Vector) -> Result<Vec<f32>> {
        x.download(&self.device)
    }

    fn map_to_host(&self, x: &mut Vector, visitor: &mut HostVisitor<'_>) -> Result<()> {
        let mut values = x.download(&self.device)?;
        visitor(FloatSliceMut::F32(&mut values))?;
        x.write(&self.device, &values)
    }

    fn map_history_to_host(
        &self,
        history: &mut History,
        visitor: &mut HostVisitor<'_>,
    ) -> Result<()> {
        history.map_to_host(&self.device, visitor)
    }

    fn wait_for_device(&self) -> Result<()> {
        self.device.wait_until_idle()
    }

    fn copy_vector(&self, x: &Vector, y: &mut Vector) -> Result<()> {
        self.submit(|recorder| x.record_copy(recorder, y))
    }

    fn axpy(&self, a: f64, x: &Vector, y: &mut Vector) -> Result<()> {
        self.submit(|recorder| x.record_axpy(recorder, a, y))
    }

    fn dot(&self, x: &Vector, y: &Vector) -> Result<f64> {
        x.compute_dot(&mut Recorder::new(&self.device), y)
    }

    fn apply_transform(&self, x: &mut Vector, transform: Transform) -> Result<()> {
        let settings = match transform {
            Transform::SoftThreshold { threshold } => {
                VectorParams { flags: SOFT_THRESHOLD, l1: threshold, ..Default::default() }
            }
            Transform::Reciprocal { offset } => VectorParams { l2: offset, ..Default::default() },
        };
        self.submit(|recorder| x.record_transform(recorder, settings, recorder.get_placeholder()?))
    }

    fn allocate_history(&self, len: usize, slot_count: usize) -> Result<History> {
        History::allocate(&self.device, len, slot_count)
    }

    fn set_subset(&self, history: &mut History, indices: &[usize]) -> Result<()> {
        history.set_subset(&self.device, indices)
    }

    fn clear_subset(&self, history: &History, x: &mut Vector) -> Result<()> {
        self.submit(|recorder| history.record_clear_subset(recorder, x))
    }

    fn update_history(
        &self,
        history: &mut History,
        update: &HistoryUpdate<'_, Vector>,
    ) -> Result<InnerProducts> {
        let totals =
            self.compute_totals(|recorder, sums| record_update(recorder, sums, history, update))?;
        Ok(decode_products(&totals, update.slots.len()))
    }

    fn compute_direction(
        &self,
        history: &History,
        request: &DirectionRequest<'_, Vector>,
        direction: &mut Vector,
        trial: &mut Vector,
    ) -> Result<TrialStatistics> {
        let totals = self.compute_totals(|recorder, sums| {
            record_direction(recorder, sums, history, request, direction, trial)
        })?;
        Ok(decode_trial(totals[0]))
    }

    fn evaluate_first_trial(
        &self,
        batch: &mut Batch<'_>,
        history: &mut History,
        request: &DirectionRequest<'_, Vector>,
        direction: &mut Vector,
        trial: &mut Point<Vector>,
        slots: &[usize],
    ) -> Result<Option<TrialEvaluation>> {
        let (mut recorder, mut sums) = (Recorder::new(&self.device), PartialSums::default());
        let trial_total = record_direction(
            &mut recorder,
            &mut sums,
            history,
            request,
            direction,
            &trial.weights,
        )?;
        // The device computes the direction while the host encodes the other commands, unless the
        // upload of the subset's direction has already been a submission.
        if request.subset_direction.is_empty() {
            recorder.submit()?;
        }
        let loss_total =
            batch.record_gradient(&mut recorder, &mut sums, &trial.weights, &trial.gradient)?;
        let DirectionRequest { origin, scale, penalty, orthant, .. } = *request;
        let update = HistoryUpdate {
            point: &*trial,
            previous: Some(origin),
            slots,
            scale,
            penalty,
            orthant,
        };
        let first_product = record_update(&mut recorder, &mut sums, history, &update)?;
        let totals = sums.read_totals(&mut recorder)?;
        Ok(Some(TrialEvaluation {
            statistics: decode_trial(totals[trial_total]),
            loss: totals[loss_total].iter().sum(),
            products: decode_products(&totals[first_product..], slots.len()),
        }))
    }

    fn compute_trial_point(
        &self,
        origin: &Point<Vector>,
        direction: &Vector,
        step_size: f64,
        penalty: Penalty,
        trial: &mut Vector,
    ) -> Result<TrialStatistics> {
        let totals = self.compute_totals(|recorder, sums| {
            record_step(recorder, sums, origin, direction, step_size, penalty, trial)
        })?;
        Ok(decode_trial(totals[0]))
    }

    fn enable_approximate_sgd(
        &self,
        batch: &mut Batch<'_>,
        batch_size: usize,
    ) -> Result<Option<f64>> {
        batch.enable_scaled_sgd(batch_size).map(Some)
    }

    fn compute_gradient(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        gradient: &mut Vector,
    ) -> Result<f64> {
        let totals = self.compute_totals(|recorder, sums| {
            batch.record_gradient(recorder, sums, weights, gradient)
        })?;
        Ok(totals[0].iter().sum())
    }

    fn compute_hessian_diagonal(
        &self,
        batch: &mut Batch<'_>,
        weights: &Vector,
        diagonal: &mut Vector,
    ) -> Result<()> {
        self.submit(|recorder| batch.record_hessian_diagonal(recorder, weights, diagonal))
    }

    fn run_sgd_epoch(
        &self,
        batch: &mut Batch<'_>,
        weights: &mut Vector,
        epoch: &SgdEpoch<'_>,
    ) -> Result<f64> {
        batch.run_sgd_epoch(weights, epoch)
    }
}
