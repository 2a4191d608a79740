//! Training a model from a corpus: weight layout, backend selection, early stopping and the result.

use std::ops::ControlFlow;

use super::curve::CurvePoint;
use super::device_selection::SelectedBackend;
use super::event::{Event, EventHandler, Note, StartInfo, Warning};
use super::monitor::Monitor;
use super::rare_features::remove_rare_features;
use super::warm_start::{InitAs, WarmStart};
use super::{BackendPreference, DeviceConfig, memory_estimate};
use crate::backend::{Cpu, DistributedBackend, Scalar};
use crate::corpus::{Corpus, LabelledCorpus, Sequences, Vocabulary};
use crate::decode::Decoder;
use crate::eval::Report;
use crate::labels::{ConfusableLabels, Constraints, Scheme, SpanEncoding};
use crate::model::{Layout, Model, ModelKind, Settings, Space};
use crate::optimiser::core::options::{Algorithm, Options};
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{Problem, Reason};
use crate::optimiser::driver::checkpoint::{CheckpointConfig, CheckpointFile, CheckpointManager};
use crate::optimiser::driver::dyn_backend::DynBackend;
use crate::optimiser::driver::fingerprint::RunDescription;
use crate::optimiser::driver::phases::{get_measurement_options, minimise_with_checkpoints};
use crate::optimiser::driver::training_loop::{Solution, compute_objective};
use crate::support::memory;
use crate::support::message::message;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Message, Parameter, Result};

/// The complete configuration for training a model.
///
/// [`Self::new`] resolves the model's structure from a corpus and an initial model, as the command
/// does. `default` uses [`Space::default`] whatever the corpus.
#[derive(Debug, Default)]
pub struct Trainer {
    /// The algorithm and its settings.
    pub options: Options,
    /// The feature space of the model. A template without a `B` line overrides `transitions`.
    pub space: Space,
    /// Remove the attribute-label pairs and transitions that occur less often than this. Each
    /// occurrence counts with the weight of its sequence. Not supported with several ranks.
    pub min_feature_frequency: f64,
    /// The labelling scheme that constrains the model's decoding.
    pub scheme: Option<Scheme>,
    /// The backend, device and memory settings.
    pub hardware: DeviceConfig,
    /// The initial weights, taken from an existing model.
    pub init: Option<WarmStart>,
    /// Development data to evaluate during and after training, encoded with the corpus's
    /// vocabulary.
    pub dev: Option<LabelledCorpus>,
    /// Evaluate `dev` after every iteration. Otherwise, without `patience`, evaluation takes at most
    /// a tenth of the run time.
    pub evaluates_every_iteration: bool,
    /// Stop when the [score](Report::get_primary_score) on `dev` has not improved for this many
    /// iterations, and keep the weights with the best score.
    pub patience: Option<usize>,
    /// The checkpoint file, and whether to resume from it.
    pub checkpoint: Option<CheckpointConfig>,
}

/// A trained model and the outcome of its training run.
#[derive(Debug)]
pub struct TrainingResult {
    /// The model.
    pub model: Model,
    /// The reason for termination.
    pub reason: Reason,
    /// The number of completed iterations or epochs.
    pub iterations: usize,
    /// The objective at the model's weights.
    pub objective: f64,
    /// The estimated distance of `objective` from its minimum, as a fraction of `objective`.
    pub gap: Option<f64>,
    /// The model's scores on the development data.
    pub dev: Option<Report>,
    /// The device error, if `reason` is [`Reason::DeviceLost`].
    pub device_error: Option<Error>,
    /// The error of the last attempt to save a checkpoint, if it failed.
    pub checkpoint_error: Option<Error>,
    /// The iterations of a run with checkpoints, including those before it resumed.
    #[cfg_attr(not(feature = "report"), expect(dead_code))]
    pub(crate) curve: Vec<CurvePoint>,
}

impl TrainingResult {
    /// Returns whether an interrupt or a lost device ended training prematurely.
    pub fn is_partial(&self) -> bool {
        matches!(self.reason, Reason::Interrupted | Reason::DeviceLost)
    }
}

/// The training sequences, and the weight layout built for them.
pub(super) struct Job<'a> {
    pub(super) trainer: &'a Trainer,
    pub(super) vocabulary: &'a Vocabulary,
    pub(super) sequences: &'a Sequences,
    pub(super) layout: Layout,
    pub(super) space: Space,
    /// Whether other jobs run at the same time, so that automatic selection must use the CPU.
    pub(super) is_concurrent: bool,
    constraints: Option<Constraints>,
}

impl Job<'_> {
    /// Returns the vector from which the optimiser starts, if the job is a warm start.
    pub(super) fn build_initial_weights(&self) -> Option<Vec<f32>> {
        self.trainer.init.as_ref().map(|init| match self.layout.get_base_weights() {
            Some(base_weights) => vec![0.0; base_weights.len()],
            None => init.build_weights(&self.layout),
        })
    }

    /// Evaluates the optimiser's vector `weights` on `data`.
    pub(super) fn evaluate_weights(
        &self,
        weights: &[f32],
        data: &LabelledCorpus,
    ) -> Result<Report> {
        let weights = self.layout.add_base_weights(weights.into());
        let encoding = SpanEncoding::new(self.vocabulary.labels.iter(), self.trainer.scheme);
        Decoder::new(&self.layout, &*weights, self.constraints.as_ref())?
            .with_span_encoding(encoding)?
            .evaluate(data)
    }
}

impl Trainer {
    /// Trains a model on `corpus`.
    pub fn train(&self, corpus: &Corpus) -> Result<TrainingResult> {
        self.train_with(corpus, |_| ControlFlow::Continue(()))
    }

    /// Trains a model on `corpus`, reporting progress to `callback`. If `callback` returns `Break`
    /// after an iteration, training ends with the last accepted weights and
    /// [`Reason::Interrupted`].
    pub fn train_with(
        &self,
        corpus: &Corpus,
        mut callback: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<TrainingResult> {
        self.try_train_with(corpus, |event| Ok(callback(event).map_break(|()| Reason::Interrupted)))
    }

    /// Like [`Self::train_with`], but `handler` gives its reason for stopping, such as
    /// [`Reason::Converged`] from its own convergence test. An error from `handler` aborts training.
    pub fn try_train_with(
        &self,
        corpus: &Corpus,
        mut handler: impl FnMut(Event<'_>) -> Result<ControlFlow<Reason>>,
    ) -> Result<TrainingResult> {
        self.train_corpus(corpus, &mut handler)
    }

    fn train_corpus(
        &self,
        corpus: &Corpus,
        handler: &mut EventHandler<'_>,
    ) -> Result<TrainingResult> {
        let acquire_file = |config| CheckpointFile::acquire(config, self.hardware.communicator);
        let checkpoint_file = self.checkpoint.as_ref().map(acquire_file).transpose()?;
        let job = self.create_job(&corpus.vocabulary, &corpus.sequences)?;
        self.emit_warnings(&job, handler)?;
        let initial_weights = job.build_initial_weights();
        self.train_job(
            &job,
            &self.options,
            initial_weights.as_deref(),
            checkpoint_file.as_ref(),
            handler,
        )
    }

    /// Validates the settings that do not depend on a corpus. Training also calls this.
    pub fn validate(&self) -> Result<()> {
        self.options.validate()?;
        if self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.interval == Some(0)) {
            let message = "must be at least 1, but is 0";
            return Err(Error::setting(Parameter::CheckpointInterval, message));
        }
        if self.min_feature_frequency > 0.0 && self.hardware.communicator.get_rank_count() > 1 {
            let message = "a minimum feature frequency is not supported with several ranks";
            return Err(Error::setting(Parameter::Communicator, message));
        }
        let message = match self.patience {
            Some(0) => "must be at least 1, but is 0".into(),
            Some(_) if self.dev.is_none() => message!["early stopping requires ", Parameter::Dev],
            _ => return Ok(()),
        };
        Err(Error::setting(Parameter::Patience, message))
    }

    pub(super) fn create_job<'a>(
        &'a self,
        vocabulary: &'a Vocabulary,
        sequences: &'a Sequences,
    ) -> Result<Job<'a>> {
        self.validate()?;
        let space = Space {
            transitions: self.space.transitions.filter(|_| vocabulary.has_transitions()),
            ..self.space
        };
        let counts @ [label_count, node_count, edge_count] =
            [vocabulary.labels.len(), vocabulary.nodes.len(), vocabulary.edges.len()];
        if self.hardware.communicator.broadcast_from_root(counts) != counts {
            return Err(Error::data(
                "the ranks read different corpora: their label or attribute counts differ",
            ));
        }
        let has_scheme = u8::from(self.scheme.is_some());
        let has_other_scheme =
            self.hardware.communicator.broadcast_from_root(has_scheme) != has_scheme;
        if self.hardware.communicator.all_reduce_any(has_other_scheme) {
            let message = "the ranks have different schemes; use `Trainer::new_distributed`";
            return Err(Error::setting(Parameter::Scheme, message));
        }
        let empty_warm_start = WarmStart::default();
        let layout = space.build_layout_with_cells(
            sequences,
            label_count,
            node_count,
            edge_count,
            &self.init.as_ref().unwrap_or(&empty_warm_start).cells,
            self.hardware.communicator,
        )?;
        if self.init.is_some() || self.min_feature_frequency > 0.0 {
            // The frequencies and the cells of a filtered layout, or the initial weights.
            memory::check_available_memory(24 * layout.get_weight_count())?;
        }
        let prior = self.init.as_ref().filter(|init| init.is_prior_for(self.options.algorithm));
        let mut layout =
            remove_rare_features(layout, sequences, self.min_feature_frequency, prior)?;
        if let Some(prior) = prior {
            layout.set_base_weights(prior.build_weights(&layout));
        }
        let constraints = self
            .scheme
            .map(|scheme| Constraints::from_scheme(scheme, vocabulary.labels.iter()))
            .transpose()?;
        Ok(Job {
            trainer: self,
            vocabulary,
            sequences,
            layout,
            space,
            is_concurrent: false,
            constraints,
        })
    }

    pub(super) fn emit_warnings(
        &self,
        job: &Job<'_>,
        handler: &mut EventHandler<'_>,
    ) -> Result<()> {
        if job.space.transitions.is_none()
            && job.space.kind != ModelKind::Maxent
            && job.sequences.edges.is_none()
        {
            let _ = handler(Event::Warning(&Warning::NoTransitions))?;
        }
        if self.init.as_ref().is_some_and(|init| init.init_as == InitAs::Prior)
            && self.options.algorithm.is_likelihood_based()
            && job.layout.get_base_weights().is_none()
        {
            let _ = handler(Event::Warning(&Warning::PriorUnsupported(self.options.algorithm)))?;
        }
        if job.vocabulary.labels.len() == 1 {
            let _ = handler(Event::Warning(&Warning::SingleLabel))?;
        }
        if let Some(labels) = ConfusableLabels::find(job.vocabulary.labels.iter()) {
            let _ = handler(Event::Warning(&Warning::ConfusableLabels(labels)))?;
        }
        let Some(constraints) = &job.constraints else { return Ok(()) };
        let violates_scheme = |labels: &&[u32]| !constraints.is_path_allowed(labels);
        let gold = (0..job.sequences.len()).filter_map(|sequence| {
            job.sequences.get_gold_labels(sequence).filter(|labels| !labels.is_empty())
        });
        if let sequence_count @ 1.. =
            self.hardware.communicator.all_reduce_sum(gold.filter(violates_scheme).count())
        {
            let _ = handler(Event::Warning(&Warning::SchemeViolations { sequence_count }))?;
        }
        Ok(())
    }

    /// Trains with evaluation and early stopping on the development data, and builds the model.
    pub(super) fn train_job(
        &self,
        job: &Job<'_>,
        options: &Options,
        initial_weights: Option<&[f32]>,
        checkpoint_file: Option<&CheckpointFile<'_>>,
        handler: &mut EventHandler<'_>,
    ) -> Result<TrainingResult> {
        let mut monitor = Monitor::new(job, self.dev.as_ref(), handler);
        monitor.checkpoint_file = checkpoint_file;
        let mut solution = self.solve(options, initial_weights, &mut monitor)?;
        let (communicator, best) = (self.hardware.communicator, std::mem::take(&mut monitor.best));
        if ![0, solution.iteration_count].contains(&best.iteration) {
            monitor.report_event(Event::Note(Note::KeepingIteration(best.iteration)))?;
            let problem =
                Problem { layout: &job.layout, sequences: job.sequences, initial_weights: None };
            let cpu = DistributedBackend { backend: Cpu::new(), communicator };
            solution.objective = compute_objective(&cpu, &problem, options, &best.weights)?;
            (solution.weights, solution.gap) = (best.weights, None);
        }

        let Solution { weights, reason, iteration_count, objective, gap, device_error } = solution;
        if let Some(warning) = Warning::from_reason(reason, options) {
            monitor.report_event(Event::Warning(&warning))?;
        }
        let dev = self.dev.as_ref().map(|dev| job.evaluate_weights(&weights, dev)).transpose()?;
        let (weights, penalty) =
            (job.layout.add_base_weights(weights.into()), options.get_penalty());
        let attribute_weights = [job.layout.get_node_table(), job.layout.get_edge_table()]
            .map(|table| &weights[table.get_weight_range()]);
        if penalty.l1 > 0.0
            && job.layout.get_label_count() > 1
            && attribute_weights.iter().copied().flatten().all(|&weight| weight == 0.0)
        {
            monitor.report_event(Event::Warning(&Warning::NoAttributeWeights))?;
        }
        // Every setting that was given is stored, so that the model can be trained again.
        let mut training_metadata = options.with_penalty(penalty).to_json();
        training_metadata.extend([
            ("iterations".into(), iteration_count.into()),
            ("reason".into(), serde_json::json!(reason)),
            ("objective".into(), objective.into()),
        ]);
        training_metadata.extend(self.patience.map(|count| ("patience".into(), count.into())));
        if self.min_feature_frequency > 0.0 {
            training_metadata.insert("min_freq".into(), self.min_feature_frequency.into());
        }
        if job.layout.get_base_weights().is_some() {
            training_metadata.insert("init_as".into(), "prior".into());
        }
        let settings =
            Settings { space: job.space, scheme: self.scheme, training: training_metadata.into() };
        Ok(TrainingResult {
            model: Model::new(job.vocabulary, &job.layout, &weights, settings)?,
            reason,
            iterations: iteration_count,
            objective,
            gap,
            dev,
            device_error,
            checkpoint_error: checkpoint_file
                .and_then(|file| lock_ignoring_poison(&file.save_error).take()),
            curve: monitor.curve,
        })
    }

    /// Minimises on the selected backend. With automatic selection, falls back to the CPU if the GPU
    /// fails.
    pub(super) fn solve(
        &self,
        options: &Options,
        initial_weights: Option<&[f32]>,
        monitor: &mut Monitor<'_, '_>,
    ) -> Result<Solution> {
        let (selected_backend, selection_reason) = self.select_backend(monitor.job, options)?;
        self.solve_with_fallback(
            selected_backend,
            selection_reason,
            options,
            initial_weights,
            monitor,
        )
    }

    /// Returns the backend for `job`, and the reason if it was selected automatically.
    pub(super) fn select_backend(
        &self,
        job: &Job<'_>,
        options: &Options,
    ) -> Result<(SelectedBackend, Option<Message>)> {
        let gpu_unsupported_reason = match options.algorithm {
            algorithm if !algorithm.supports_all_backends() => {
                Some(message![Parameter::Algorithm.with_value(algorithm), " does not run on a GPU"])
            }
            _ if job.is_concurrent => Some("several folds train at once".into()),
            _ => (job.layout.get_kind() == ModelKind::Memm)
                .then(|| message![Parameter::Kind, " memm does not run on a GPU"])
                .or_else(|| memory_estimate::describe_gpu_memory_risk(job)),
        };
        let typical_pass_count =
            if matches!(options.algorithm, Algorithm::Lbfgs | Algorithm::Owlqn) { 200 } else { 60 };
        let pass_count = options
            .get_iteration_limit()
            .map_or(typical_pass_count, |limit| limit.min(typical_pass_count));
        let (selected_backend, selection_reason) = self.hardware.select_backend(
            &job.layout,
            job.sequences,
            pass_count,
            gpu_unsupported_reason,
        )?;
        Ok(self.hardware.synchronise_selection(selected_backend, selection_reason))
    }

    fn solve_with_fallback(
        &self,
        selected_backend: SelectedBackend,
        selection_reason: Option<Message>,
        options: &Options,
        initial_weights: Option<&[f32]>,
        monitor: &mut Monitor<'_, '_>,
    ) -> Result<Solution> {
        let communicator = self.hardware.communicator;
        let cpu = DistributedBackend { backend: Cpu::new(), communicator };
        let backend: &dyn DynBackend = match selected_backend {
            SelectedBackend::Cpu => &cpu,
            SelectedBackend::Scalar => &DistributedBackend { backend: Scalar, communicator },
            #[cfg(feature = "gpu")]
            SelectedBackend::Gpu(gpu) => &DistributedBackend { backend: gpu, communicator },
        };
        let result = solve_on_backend(backend, selection_reason, options, initial_weights, monitor);
        if self.hardware.preference != BackendPreference::Auto || communicator.get_rank_count() > 1
        {
            return result;
        }
        match result {
            Err(error @ Error::Device(_)) => {
                solve_on_backend(&cpu, Some(error.into()), options, initial_weights, monitor)
            }
            // A run with checkpoints terminates instead, because it can be resumed exactly.
            Ok(Solution { device_error: Some(error), weights, iteration_count, .. })
                if self.checkpoint.is_none() =>
            {
                monitor.completed_iterations = iteration_count;
                let max_iterations = options
                    .get_iteration_limit()
                    .map(|limit| limit.saturating_sub(iteration_count).max(1));
                let options = Options { max_iterations, ..options.clone() };
                solve_on_backend(&cpu, Some(error.into()), &options, Some(&weights), monitor)
            }
            result => result,
        }
    }
}

fn solve_on_backend(
    backend: &dyn DynBackend,
    selection_reason: Option<Message>,
    options: &Options,
    initial_weights: Option<&[f32]>,
    monitor: &mut Monitor<'_, '_>,
) -> Result<Solution> {
    let job @ Job { trainer, vocabulary, sequences, layout, .. } = monitor.job;
    let communicator = trainer.hardware.communicator;
    let problem = Problem { layout, sequences, initial_weights };
    let statistics = &ScaleStatistics::from_problem(&problem, options, communicator);
    memory_estimate::check_memory_limit(job, options, statistics, backend)?;
    let may_measure_gap = get_measurement_options(options).is_some_and(|options| {
        let result = memory_estimate::check_memory_limit(job, &options, statistics, backend);
        !communicator.all_reduce_any(result.is_err())
    });
    let run = RunDescription {
        options,
        space: job.space,
        min_feature_frequency: trainer.min_feature_frequency,
        vocabulary,
        sequences,
        initial_weights: layout.get_base_weights().or(initial_weights),
        has_prior: layout.get_base_weights().is_some(),
        dev_sequences: trainer.dev.as_ref().map(|dev| &dev.sequences),
        patience: trainer.patience,
        scheme: trainer.scheme,
        communicator,
    };
    let open_checkpoint = |file| CheckpointManager::open(file, &run);
    let checkpoint_manager = monitor.checkpoint_file.map(open_checkpoint).transpose()?;
    monitor.report_event(Event::Start(&StartInfo {
        sequence_count: communicator.all_reduce_sum(sequences.len()),
        token_count: communicator.all_reduce_sum(sequences.get_token_count()),
        label_count: layout.get_label_count(),
        attribute_count: vocabulary.nodes.len() + vocabulary.edges.len(),
        weight_count: layout.get_weight_count(),
        backend: backend.get_name(),
        device: backend.describe_device(),
        selection_reason,
    }))?;
    if let Some(CheckpointConfig { path, resume: true, .. }) = &trainer.checkpoint {
        let is_resuming =
            checkpoint_manager.as_ref().is_some_and(CheckpointManager::has_stored_state);
        let note = if is_resuming { Note::Resuming(path) } else { Note::CheckpointMissing(path) };
        monitor.report_event(Event::Note(note))?;
    }
    let solution = minimise_with_checkpoints(
        backend,
        problem,
        options,
        statistics,
        may_measure_gap,
        checkpoint_manager,
        monitor,
    )?;
    Ok(Solution {
        iteration_count: monitor.completed_iterations + solution.iteration_count,
        ..solution
    })
}

#[cfg(all(test, feature = "gpu"))]
mod tests {
    use super::*;
    use crate::backend::gpu::{self, Gpu};
    use crate::corpus::{CorpusBuilder, ReadOptions};

    /// Automatic selection never selects the software adapter that tests use, so this test passes it
    /// in.
    #[test]
    fn training_falls_back_to_cpu_when_gpu_is_too_small_or_lost() {
        let mut builder = CorpusBuilder::new(&ReadOptions::default());
        builder.push_rows([["dogs"], ["bark"], ["loudly"]], ["N", "V", "A"]).unwrap();
        let (corpus, trainer) = (builder.finish().unwrap(), Trainer::default());
        let job = trainer.create_job(&corpus.vocabulary, &corpus.sequences).unwrap();
        let optimum = trainer.train(&corpus).unwrap().objective;
        for memory in [None, Some(1)] {
            let gpu = match Gpu::open(&gpu::Options {
                memory,
                allow_software: true,
                ..Default::default()
            }) {
                Ok(gpu) => gpu,
                Err(error) => {
                    return assert!(std::env::var_os("CHAINCRF_REQUIRE_GPU").is_none(), "{error}");
                }
            };
            let mut backends = Vec::new();
            let mut handler = |event: Event<'_>| {
                match event {
                    Event::Start(start) => backends.push(start.backend),
                    _ => gpu.lose_device(),
                }
                Ok(ControlFlow::Continue(()))
            };
            let monitor = &mut Monitor::new(&job, None, &mut handler);
            let selected = SelectedBackend::Gpu(gpu.clone());
            let solution =
                trainer.solve_with_fallback(selected, None, &trainer.options, None, monitor);
            let solution = solution.unwrap();
            assert_eq!((backends, solution.reason), (vec!["gpu", "cpu"], Reason::Converged));
            assert!((solution.objective / optimum - 1.0).abs() < 3e-2);
        }
    }
}
