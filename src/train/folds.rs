//! Splits a corpus into folds, and runs a task on each.
//!
//! One fit scales less than linearly with threads, and hardly at all on a small corpus. So folds run
//! in rounds of as many as the threads and the memory limit allow, each on its own share of the
//! threads. A fit's result does not depend on its thread count, so neither do the scores.

use std::ops::ControlFlow;
use std::sync::Mutex;

use super::device_selection::SelectedBackend;
use super::event::{Event, EventHandler};
use super::memory_estimate;
use super::trainer::{Job, Trainer};
use crate::backend::{Cpu, DistributedBackend};
use crate::corpus::{Corpus, LabelledCorpus};
use crate::optimiser::core::options::Options;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{Problem, Reason};
use crate::support::error::format_count;
use crate::support::memory;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Parameter, Result};

/// Receives the events of fits that may run on other threads. `Break` stops all of them.
pub(super) type FoldCallback<'a> = dyn FnMut(Event<'_>) -> ControlFlow<()> + Send + 'a;

/// Trains on a job and scores on the held-out data; the first argument is the fold's index. Returns
/// `None` if it is interrupted.
pub(super) type FoldTask<'a, T> = dyn Fn(usize, &Job<'_>, &LabelledCorpus, &mut EventHandler<'_>) -> Result<Option<T>>
    + Sync
    + 'a;

/// Adapts `callback` to the handler of one fit.
pub(super) fn make_handler<'a>(
    callback: &'a mut FoldCallback<'_>,
) -> impl FnMut(Event<'_>) -> Result<ControlFlow<Reason>> + 'a {
    |event| Ok(callback(event).map_break(|()| Reason::Interrupted))
}

/// Checks that `fold_count` leaves data on both sides of a split.
pub(super) fn validate_fold_count(fold_count: usize) -> Result<()> {
    let make_error =
        || Error::setting(Parameter::FoldCount, format!("must be at least 2, but is {fold_count}"));
    (fold_count >= 2).then_some(()).ok_or_else(make_error)
}

/// A random partition of the sequences of a corpus.
pub(super) struct Folds<'a> {
    trainer: &'a Trainer,
    corpus: &'a Corpus,
    /// The fold of each sequence.
    fold_indices: Vec<u32>,
    max_concurrent_count: usize,
}

/// The state that concurrent fits share.
struct SharedCallback<'a, 'c> {
    callback: &'a mut FoldCallback<'c>,
    /// The fold whose progress is reported. The iterations of several would be indistinguishable.
    reporting_fold: Option<usize>,
    is_stopped: bool,
}

impl SharedCallback<'_, '_> {
    fn handle_event(&mut self, fold_index: usize, event: Event<'_>) -> ControlFlow<Reason> {
        let is_progress = matches!(event, Event::Start(_) | Event::Iteration(..));
        if !is_progress || *self.reporting_fold.get_or_insert(fold_index) == fold_index {
            self.is_stopped |= (self.callback)(event).is_break();
        }
        match self.is_stopped {
            true => ControlFlow::Break(Reason::Interrupted),
            false => ControlFlow::Continue(()),
        }
    }
}

impl Trainer {
    /// Checks the settings that a run with several fits does not support.
    pub(super) fn validate_for_folds(&self) -> Result<()> {
        if self.checkpoint.is_some() || self.hardware.communicator.get_rank_count() > 1 {
            return Err(Error::Unsupported(
                "tuning and cross-validation do not support checkpoints or multiple MPI ranks"
                    .into(),
            ));
        }
        Ok(())
    }
}

impl<'a> Folds<'a> {
    /// Partitions `corpus`, on all of which `full_job` trains. `options` are those of the fit that
    /// needs the most memory.
    pub fn new(
        corpus: &'a Corpus,
        full_job: &Job<'a>,
        options: &Options,
        fold_count: usize,
    ) -> Result<Self> {
        let (trainer, sequences) = (full_job.trainer, &corpus.sequences);
        if fold_count > sequences.len() {
            let count = format_count(sequences.len(), "sequence");
            return Err(Error::setting(
                Parameter::FoldCount,
                format!("the corpus has only {count}"),
            ));
        }
        let problem = Problem { layout: &full_job.layout, sequences, initial_weights: None };
        let order = problem.shuffle_sequences(options.seed, 0);
        let fold_indices = order.map(|index| (index as usize % fold_count) as u32).collect();

        let (mut max_concurrent_count, hardware) = (1, &trainer.hardware);
        if let (SelectedBackend::Cpu, _) = trainer.select_backend(full_job, options)? {
            let cpu =
                DistributedBackend { backend: Cpu::new(), communicator: hardware.communicator };
            let statistics =
                ScaleStatistics::from_problem(&problem, options, hardware.communicator);
            // If the whole corpus does not fit, a fold still may, and otherwise reports the error.
            if let Ok(bytes) =
                memory_estimate::check_memory_limit(full_job, options, &statistics, &cpu)
            {
                // Half of the limit remains for the whole corpus and for the allocator's arenas.
                let count = (0.5 * hardware.memory_limit.bytes as f64 / bytes) as usize;
                let count = count.clamp(1, fold_count.min(rayon::current_num_threads()));
                if memory::can_allocate(2 * count * bytes as usize, 0) {
                    max_concurrent_count = count;
                }
            }
        }
        Ok(Self { trainer, corpus, fold_indices, max_concurrent_count })
    }

    /// Runs `task` on the first `used_count` folds, and returns the results in fold order, or `None`
    /// if `callback` stops a fit.
    pub fn run_tasks<T: Send>(
        &self,
        used_count: usize,
        callback: &mut FoldCallback<'_>,
        task: &FoldTask<'_, T>,
    ) -> Result<Option<Vec<T>>> {
        let shared =
            Mutex::new(SharedCallback { callback, reporting_fold: None, is_stopped: false });
        let run_fold = |fold_index: usize, is_concurrent| {
            let handler = &mut |event: Event<'_>| {
                Ok(lock_ignoring_poison(&shared).handle_event(fold_index, event))
            };
            let is_holdout = |sequence: usize| self.fold_indices[sequence] as usize == fold_index;
            let memory_limit = &self.trainer.hardware.memory_limit;
            let split = self.corpus.split_with_memory_limit(is_holdout, memory_limit);
            let result = split.and_then(|(training, holdout)| {
                let mut job = self.trainer.create_job(&self.corpus.vocabulary, &training)?;
                job.is_concurrent = is_concurrent;
                task(fold_index, &job, &holdout, handler)
            });
            let mut shared = lock_ignoring_poison(&shared);
            shared.reporting_fold.take_if(|reporting_fold| *reporting_fold == fold_index);
            shared.is_stopped |= result.is_err();
            result
        };
        let mut results = Vec::new();
        for first_fold in (0..used_count).step_by(self.max_concurrent_count) {
            let round_results = match self.max_concurrent_count.min(used_count - first_fold) {
                1 => vec![run_fold(first_fold, self.max_concurrent_count.min(used_count) > 1)],
                count => run_on_separate_pools(count, &|index| run_fold(first_fold + index, true))?,
            };
            // The error of one fold takes precedence over the interruptions that it has caused.
            match Option::<Vec<T>>::from_iter(Result::<Vec<_>>::from_iter(round_results)?) {
                Some(values) if !lock_ignoring_poison(&shared).is_stopped => results.extend(values),
                _ => return Ok(None),
            }
        }
        Ok(Some(results))
    }
}

/// Runs `task` for each index below `task_count`, each on a pool with its share of the current
/// pool's threads. On a common pool, a thread that waits within one task could steal another whole
/// task, and stall the first until that ends.
fn run_on_separate_pools<T: Send>(
    task_count: usize,
    task: &(dyn Fn(usize) -> T + Sync),
) -> Result<Vec<T>> {
    let thread_count = rayon::current_num_threads();
    let build_pool = |index| {
        let builder =
            rayon::ThreadPoolBuilder::new().num_threads((thread_count + index) / task_count);
        builder.build().map_err(|error| {
            Error::setting(Parameter::ThreadCount, format!("cannot start a thread pool: {error}"))
        })
    };
    let pools = Result::<Vec<_>>::from_iter((0..task_count).map(build_pool))?;
    let results = Vec::from_iter(pools.iter().map(|_| Mutex::new(None)));
    spawn_tasks(&pools, &|index| {
        let result = task(index);
        *lock_ignoring_poison(&results[index]) = Some(result);
    });
    Ok(results.iter().filter_map(|result| lock_ignoring_poison(result).take()).collect())
}

/// Runs `task(index)` on each `pools[index]`, and waits for all. A scope belongs to one pool, so the
/// scopes are nested.
fn spawn_tasks(pools: &[rayon::ThreadPool], task: &(dyn Fn(usize) + Sync)) {
    if let [others @ .., pool] = pools {
        pool.in_place_scope(|scope| {
            scope.spawn(|_| task(others.len()));
            spawn_tasks(others, task);
        });
    }
}
