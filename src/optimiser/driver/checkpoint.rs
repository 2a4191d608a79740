//! Checkpoint files: opening, the save schedule, and atomic replacement.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::fingerprint::{RunDescription, RunFingerprint};
use crate::corpus::Template;
use crate::labels::Scheme;
use crate::model::{Model, Pairs};
use crate::optimiser::core::state_visitor::{StateVisitor, VisitMode, make_run_mismatch_error};
use crate::support::container::{Container, Signature, Writer, map_bytes, map_file};
use crate::support::file_lock::FileLock;
use crate::support::message::message;
use crate::support::output::is_nonempty_file;
use crate::support::sync::lock_ignoring_poison;
use crate::{Communicator, Error, FileKind, Message, OutputFile, Parameter, Result};

const SIGNATURE: Signature = Signature { kind: "checkpoint", version: 1 };

/// The optional array that holds the initial model of a warm start, in the native format.
pub(crate) const INITIAL_MODEL_KEY: &str = "init.model";

/// By default, the interval between checkpoints is this multiple of the duration of the last save,
/// and at least `MIN_INTERVAL`.
const INTERVAL_MULTIPLIER: u32 = 50;
const MIN_INTERVAL: Duration = Duration::from_secs(30);

/// The checkpoint settings of a run. A resumed run produces a model that is byte-identical to that
/// of an uninterrupted run, on the same kind of processor and with any number of threads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CheckpointConfig {
    /// The path of the checkpoint file, which each save replaces atomically.
    pub path: PathBuf,
    /// The number of iterations between checkpoints. By default the schedule is time-based, and
    /// saving takes at most 2% of the run time. A checkpoint is also written when the run is
    /// interrupted or reaches its iteration limit.
    pub interval: Option<usize>,
    /// Whether to resume from the file if it exists. The data and settings must match those of the
    /// saved run, except that the iteration limit may be higher. Otherwise an existing file is an
    /// error.
    pub resume: bool,
}

impl CheckpointConfig {
    /// Checks that the path is writable, is not in use by another run, and has no contents that
    /// the run would discard. Training also checks this.
    pub fn validate(&self) -> Result<()> {
        CheckpointFile::acquire(self, Communicator::default()).map(drop)
    }

    /// Returns whether the run resumes from an existing file.
    pub fn is_resuming(&self) -> bool {
        self.resume && is_nonempty_file(&self.path)
    }

    /// Returns the initial model that the checkpoint to resume from has stored, if any. See
    /// [`WarmStart::store_in_checkpoints`](crate::train::WarmStart::store_in_checkpoints).
    pub fn read_initial_model(&self) -> Result<Option<Model>> {
        let (path, Some((file, _))) = (&self.path, self.open_stored()?) else { return Ok(None) };
        let read_model = || {
            let map = map_bytes(&file.get_array(INITIAL_MODEL_KEY)?).map_err(Error::io(path))?;
            Model::read_native(path, map)
        };
        file.has_array(INITIAL_MODEL_KEY).then(read_model).transpose()
    }

    /// Returns whether the run of the checkpoint to resume from had a prior, if there is one.
    pub fn read_has_prior(&self) -> Result<Option<bool>> {
        Ok(self.open_stored()?.map(|(_, fingerprint)| fingerprint.has_prior()))
    }

    /// Returns which label pairs had a weight in the run of the checkpoint to resume from, if any.
    pub fn read_transitions(&self) -> Result<Option<Pairs>> {
        Ok(self.open_stored()?.and_then(|(_, fingerprint)| fingerprint.get_transitions()))
    }

    /// Returns the scheme of the run of the checkpoint to resume from, if there is such a run.
    pub fn read_scheme(&self) -> Result<Option<Option<Scheme>>> {
        Ok(self.open_stored()?.map(|(_, fingerprint)| fingerprint.scheme))
    }

    /// Returns the template of the run of the checkpoint to resume from, if it was the built-in
    /// template of an earlier release.
    pub fn read_earlier_builtin_template(&self) -> Result<Option<Template>> {
        Ok(self.open_stored()?.and_then(|(_, fingerprint)| fingerprint.find_version_1_template()))
    }

    fn open_stored(&self) -> Result<Option<(Container, RunFingerprint)>> {
        let path = &self.path;
        let open = || Container::open(path, map_file(path).map_err(Error::io(path))?, SIGNATURE);
        self.is_resuming().then(open).transpose()
    }
}

/// The checkpoint path of a run, which is locked for as long as this value exists.
pub(crate) struct CheckpointFile<'a> {
    config: &'a CheckpointConfig,
    /// `None` except on rank 0.
    output: Option<(OutputFile, FileLock)>,
    /// The error of the last save, if it failed. Training continues, so that the model is not lost
    /// as well.
    pub(crate) save_error: Mutex<Option<Error>>,
}

impl<'a> CheckpointFile<'a> {
    pub(crate) fn acquire(
        config: &'a CheckpointConfig,
        communicator: Communicator,
    ) -> Result<Self> {
        let path = &config.path;
        let open_output = || {
            let output = OutputFile::new(path, FileKind::Checkpoint, None::<&Path>)?;
            let lock = FileLock::try_acquire(path).ok_or_else(|| {
                Error::file(path, "the checkpoint is in use by another run; choose another path")
            })?;
            if output.has_contents() && !config.resume {
                let message = message![
                    "the checkpoint exists; add ",
                    Parameter::Resume,
                    ", or delete the file"
                ];
                return Err(Error::file(path, message));
            }
            Ok((output, lock))
        };
        let output = (communicator.get_rank() == 0).then(open_output).transpose()?;
        Ok(Self { config, output, save_error: Mutex::default() })
    }
}

/// Saves and restores the checkpoints of one run. With MPI, every rank reads the file and only rank
/// 0 writes it.
pub(crate) struct CheckpointManager<'a> {
    config: &'a CheckpointConfig,
    file: &'a CheckpointFile<'a>,
    fingerprint: RunFingerprint,
    /// The checkpoint to resume from; `None` once it has been restored.
    stored: Option<Container>,
    next_save_time: Instant,
}

impl<'a> CheckpointManager<'a> {
    pub(crate) fn open(file: &'a CheckpointFile<'a>, run: &RunDescription<'_>) -> Result<Self> {
        let (config, path, communicator) = (file.config, &file.config.path, run.communicator);
        let fingerprint = RunFingerprint::from_description(run);
        let map =
            config.is_resuming().then(|| map_file(path)).transpose().map_err(Error::io(path))?;
        if communicator.all_reduce_any(map.is_some()) && map.is_none() {
            return Err(Error::file(
                path,
                "the checkpoint exists on only some ranks; use a path on a shared file system",
            ));
        }
        let mut stored = None;
        if let Some(map) = map {
            let (file, stored_fingerprint) =
                Container::open_distributed(path, map, SIGNATURE, communicator)?;
            let differences = fingerprint.describe_differences(&stored_fingerprint);
            if !differences.is_empty() {
                return Err(make_run_mismatch_error(path, Message::join(differences, ", ")));
            }
            stored = Some(file);
        }
        Ok(Self {
            config,
            file,
            fingerprint,
            stored,
            next_save_time: Instant::now() + MIN_INTERVAL,
        })
    }

    /// Returns whether there is a checkpoint to resume from.
    pub(crate) fn has_stored_state(&self) -> bool {
        self.stored.is_some()
    }

    /// Restores the stored state with `visit_state`. Returns `false` if there is no stored state.
    pub(super) fn restore(
        &mut self,
        visit_state: impl FnOnce(&mut StateVisitor<'_, '_>) -> Result<()>,
    ) -> Result<bool> {
        let Some(file) = self.stored.take() else { return Ok(false) };
        visit_state(&mut StateVisitor { path: &self.config.path, mode: VisitMode::Restore(&file) })
            .map(|()| true)
    }

    pub(super) fn is_due(&self, iteration: usize) -> bool {
        match self.config.interval {
            Some(interval) => iteration.is_multiple_of(interval),
            None => Instant::now() >= self.next_save_time,
        }
    }

    /// Replaces the checkpoint file with the state that `visit_state` saves. An I/O error is
    /// recorded in [`CheckpointFile::save_error`] instead of being returned.
    pub(super) fn save(
        &mut self,
        visit_state: impl FnOnce(&mut StateVisitor<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        let (Some((output, _)), start_time) = (&self.file.output, Instant::now()) else {
            return Ok(());
        };
        let result = output.write(|writer| {
            let mut file = Writer::new(writer, SIGNATURE)?;
            visit_state(&mut StateVisitor {
                path: output.get_path(),
                mode: VisitMode::Save(&mut file),
            })
            .map_err(io::Error::other)?;
            file.finish(&self.fingerprint)
        });
        self.next_save_time =
            Instant::now() + (start_time.elapsed() * INTERVAL_MULTIPLIER).max(MIN_INTERVAL);
        let result = result.map_err(|error| match error {
            Error::Io { path, source } => source.downcast().unwrap_or_else(Error::io(&path)),
            error => error,
        });
        *lock_ignoring_poison(&self.file.save_error) = match result {
            Err(error @ Error::Io { .. }) => Some(error),
            result => result.map(|()| None)?,
        };
        Ok(())
    }
}
