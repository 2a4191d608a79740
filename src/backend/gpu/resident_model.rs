//! A model that stays on the device while threads decode many batches with it.

use std::mem::DropGuard;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::lattice::batch::Batch;
use super::lattice::layout::DeviceLayout;
use super::lattice::workspace::Workspace;
use super::runtime::device::Device;
use super::vector::Vector;
use crate::Result;
use crate::backend::{BatchRequest, LoadedModel, Marginals, Paths};
use crate::corpus::Sequences;
use crate::model::Layout;
use crate::support::sync::lock_ignoring_poison;

/// The number of threads that use the device at once. It bounds the scratch memory, and is enough
/// to overlap packing and uploading with the kernels.
const WORKSPACE_COUNT: usize = 4;

/// A layout and its weights on the device.
#[derive(Debug)]
pub(super) struct ResidentModel {
    device: Arc<Device>,
    layout: Arc<DeviceLayout>,
    weights: Vector,
    /// One entry for each further thread that may start. It is `None` until its first use.
    free_workspaces: Mutex<Vec<Option<Workspace>>>,
    workspace_returned: Condvar,
}

impl ResidentModel {
    pub fn upload(device: Arc<Device>, layout: &Layout, weights: &[f32]) -> Result<Self> {
        Ok(Self {
            layout: Arc::new(DeviceLayout::upload(&device, layout)?),
            weights: Vector::upload(&device, weights)?,
            device,
            free_workspaces: Mutex::new((0..WORKSPACE_COUNT).map(|_| None).collect()),
            workspace_returned: Condvar::new(),
        })
    }

    fn acquire_workspace(&self) -> Option<Workspace> {
        let free = lock_ignoring_poison(&self.free_workspaces);
        let free = self.workspace_returned.wait_while(free, |free| free.is_empty());
        free.unwrap_or_else(PoisonError::into_inner).pop().flatten()
    }
}

impl LoadedModel for ResidentModel {
    fn decode(&self, sequences: &Sequences, request: BatchRequest) -> Result<(Paths, Marginals)> {
        let mut workspace = DropGuard::new(self.acquire_workspace(), |workspace| {
            lock_ignoring_poison(&self.free_workspaces).push(workspace);
            self.workspace_returned.notify_one();
        });
        let layout = Arc::clone(&self.layout);
        let mut batch = Batch::for_decoding(&self.device, layout, sequences, workspace.take())?;
        let paths =
            request.paths.map(|decoding| batch.run_viterbi(&self.weights, decoding)).transpose()?;
        let compute_marginals = |decoding| {
            batch.compute_marginals(&self.weights, decoding, request.needs_probabilities)
        };
        let marginals = request.log_z.map(compute_marginals).transpose()?;
        *workspace = batch.into_workspace();
        Ok((paths.unwrap_or_default(), marginals.unwrap_or_default()))
    }
}
