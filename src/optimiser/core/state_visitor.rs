//! Saving the state of a run to a checkpoint, and restoring it.
//!
//! Each stateful type lists its fields once, in a `visit_state` method. The same calls both save
//! and restore the fields, so the two directions cannot diverge. Restoring overwrites a value that
//! was initialised as for a new run.

use std::path::Path;

use bytemuck::Pod;

use crate::backend::{FloatSliceMut, HostVisitor, TrainingBackend};
use crate::support::container::{Container, Writer};
use crate::support::message::message;
use crate::{Error, Message, Result};

/// The names of the arrays in a checkpoint. The strings are part of the file format: changing one
/// makes existing checkpoints fail to resume.
pub(crate) mod keys {
    // The training loop and early stopping.
    pub const BACKEND: &str = "backend";
    pub const ITERATION_COUNT: &str = "iterations";
    pub const TOLERANCE_REACHED: &str = "flat";
    pub const BEST_OBJECTIVE_BY_ITERATION: &str = "window";
    pub const BEST_DEV_SCORE: &str = "dev.score";
    pub const BEST_DEV_ITERATION: &str = "dev.iteration";
    pub const BEST_DEV_WEIGHTS: &str = "dev.weights";

    // Several optimisers.
    pub const WEIGHTS: &str = "weights";
    pub const GRADIENT: &str = "gradient";
    pub const EVALUATION_COUNT: &str = "evaluations";
    pub const EPOCH_COUNT: &str = "epochs";
    pub const INITIAL_RATE: &str = "eta";
    pub const BEST_WEIGHTS: &str = "best";
    pub const BEST_OBJECTIVE: &str = "lowest";

    // `lbfgs`, `owlqn` and `auto`.
    pub const PRECONDITIONER: &str = "scale";
    pub const HISTORY: &str = "history";
    pub const HISTORY_SLOTS: &str = "slots";
    pub const PAIR_PRODUCTS: &str = "products";
    pub const SQUARED_GRADIENT_NORM: &str = "square";
    pub const OBJECTIVES: &str = "objectives";
    pub const CURVATURE_SCHEDULE: &str = "schedule";
    pub const BLOCK_LENGTHS: &str = "block.lengths";
    pub const BLOCK_INDICES: &str = "block.indices";
    pub const BLOCK_VALUES: &str = "block.values";
    pub const OBJECTIVE: &str = "objective";
    pub const SGD_PHASE_EPOCH_COUNT: &str = "warm-up";
    pub const SGD_PHASE_FINISHED: &str = "warm";

    // `asgd`, `sgd-l1` and `adagrad`.
    pub const ITERATE_SUM_OFFSETS: &str = "offset";
    pub const AVERAGED_ITERATE_COUNT: &str = "averaged";
    pub const RATE_DECAY: &str = "decay";
    pub const CUMULATIVE_PENALTY: &str = "total";
    pub const APPLIED_PENALTIES: &str = "received";
    pub const SQUARED_GRADIENT_SUMS: &str = "squares";
    pub const PENALISED_UPDATE_COUNTS: &str = "paid";

    // `rprop` and `bcd`.
    pub const WEIGHT_STATES: &str = "memory";
    pub const PREVIOUS_WEIGHTS: &str = "earlier";
    pub const SWEEP_COUNT: &str = "sweeps";
    pub const LOSS: &str = "loss";

    // The margin trainers.
    pub const WEIGHTED_UPDATE_SUMS: &str = "moments";
    pub const MARGIN_CONVERGED: &str = "done";
    pub const REMAINING_STEP_TOTALS: &str = "budgets";
    pub const VISITS_SINCE_UPDATE: &str = "idle";
    pub const EPOCHS_WITHOUT_UPDATE: &str = "quiet epochs";
    pub const VARIANCES: &str = "variances";
}

/// Saves or restores each value that it visits, depending on `mode`.
pub(crate) struct StateVisitor<'a, 'w> {
    pub(crate) path: &'a Path,
    pub(crate) mode: VisitMode<'a, 'w>,
}

pub(crate) enum VisitMode<'a, 'w> {
    Save(&'a mut Writer<'w>),
    Restore(&'a Container),
}

impl StateVisitor<'_, '_> {
    pub(crate) fn is_restoring(&self) -> bool {
        matches!(self.mode, VisitMode::Restore(_))
    }

    /// Returns whether a checkpoint is being restored that lacks the array `key`.
    pub(crate) fn is_missing(&self, key: &str) -> bool {
        matches!(self.mode, VisitMode::Restore(file) if file.get_array::<u8>(key).is_err())
    }

    /// Visits a slice whose length is determined by the settings and the data.
    pub(crate) fn visit_slice<T: Pod>(&mut self, key: &str, elements: &mut [T]) -> Result<()> {
        match &mut self.mode {
            VisitMode::Save(file) => file.write_array(key, elements).map_err(Error::io(self.path)),
            VisitMode::Restore(file) => {
                let stored = file.get_array(key)?;
                self.validate_restored(stored.len() == elements.len(), key)?;
                elements.copy_from_slice(&stored);
                Ok(())
            }
        }
    }

    /// Visits a vector, resizing it to the stored length when restoring.
    pub(crate) fn visit_vec<T: Pod>(&mut self, key: &str, elements: &mut Vec<T>) -> Result<()> {
        if let VisitMode::Restore(file) = self.mode {
            elements.resize(file.get_array::<T>(key)?.len(), T::zeroed());
        }
        self.visit_slice(key, elements)
    }

    pub(crate) fn visit_f64(&mut self, key: &str, value: &mut f64) -> Result<()> {
        self.visit_slice(key, std::slice::from_mut(value))
    }

    pub(crate) fn visit_count(&mut self, key: &str, count: &mut usize) -> Result<()> {
        self.visit_slice(key, std::slice::from_mut(count))?;
        self.validate_restored(u64::try_from(*count).is_ok_and(|count| count < 1 << 62), key)
    }

    /// Visits an epoch count. It must fit in `i32`, because callers multiply it by the sequence
    /// count.
    pub(crate) fn visit_epoch_count(&mut self, epoch_count: &mut usize) -> Result<()> {
        self.visit_count(keys::EPOCH_COUNT, epoch_count)?;
        self.validate_restored(i32::try_from(*epoch_count).is_ok(), keys::EPOCH_COUNT)
    }

    pub(crate) fn visit_bool(&mut self, key: &str, flag: &mut bool) -> Result<()> {
        let mut byte = [u8::from(*flag)];
        self.visit_slice(key, &mut byte)?;
        *flag = byte != [0];
        Ok(())
    }

    pub(crate) fn visit_backend_vector<B: TrainingBackend>(
        &mut self,
        key: &str,
        backend: &B,
        vector: &mut B::Vector,
    ) -> Result<()> {
        self.visit_parts(key, |visit| backend.map_to_host(vector, visit))
    }

    /// Visits each slice that `map_to_host` yields, under the keys `{key}.0`, `{key}.1` and so on.
    pub(crate) fn visit_parts(
        &mut self,
        key: &str,
        map_to_host: impl FnOnce(&mut HostVisitor<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut part_index = 0;
        map_to_host(&mut |slice| {
            let key = format!("{key}.{part_index}");
            part_index += 1;
            match slice {
                FloatSliceMut::F32(part) => self.visit_slice(&key, part),
                FloatSliceMut::F64(part) => self.visit_slice(&key, part),
            }
        })
    }

    /// Returns the total size of the slices that [`Self::visit_parts`] saved under `key`, or `None`
    /// when saving.
    pub(crate) fn get_stored_bytes(&self, key: &str) -> Option<usize> {
        let VisitMode::Restore(file) = self.mode else { return None };
        let parts = (0..).map_while(|part| file.get_array::<u8>(&format!("{key}.{part}")).ok());
        Some(parts.map(|part| part.len()).sum())
    }

    /// Saves `current`, or checks that it equals the stored value. This is for settings that are
    /// known only after the run has started. `description` names the setting in the error message.
    pub(crate) fn visit_setting(
        &mut self,
        key: &str,
        description: Message,
        current: impl ToString,
    ) -> Result<()> {
        let current = current.to_string();
        let mut stored = current.clone().into_bytes();
        self.visit_vec(key, &mut stored)?;
        if stored != current.as_bytes() {
            let stored = crate::support::error::escape_for_display(&stored);
            return Err(make_run_mismatch_error(
                self.path,
                message![description, format!(" was {stored} and is now {current}")],
            ));
        }
        Ok(())
    }

    /// When restoring, returns a corruption error for the array `key` unless `is_valid`.
    pub(crate) fn validate_restored(&self, is_valid: bool, key: &str) -> Result<()> {
        match self.mode {
            VisitMode::Restore(file) if !is_valid => Err(file.make_corruption_error(format!(
                "its array `{key}` has an invalid length or value for this run"
            ))),
            _ => Ok(()),
        }
    }
}

pub(crate) fn make_run_mismatch_error(path: &Path, differences: Message) -> Error {
    let advice = "use the original data and settings, or delete the file to start a new run";
    Error::file(
        path,
        message!["the checkpoint belongs to a different run: ", differences, "; ", advice],
    )
}
