//! Benchmarks the backends on a given corpus, and on synthetic corpora of varying size and label
//! count.
//!
//! The CPU backend first performs an untimed reference run. It sets the target objective that every
//! backend must reach, and provides the weights at which passes are timed and verified. Every
//! measurement is limited to a fraction of [`Plan::time_limit_seconds`], and records a note if it
//! times out.
//!
//! ```no_run
//! use chaincrf::bench::{Plan, Workload};
//! use chaincrf::{model::Pairs, synthetic::SyntheticConfig};
//!
//! let workload = Workload::generate(&SyntheticConfig::default(), Pairs::Seen)?;
//! for result in Plan::default().run(workload, |_| ())?.backends {
//!     println!("{}: {:?}", result.name, result.iteration_seconds);
//! }
//! # Ok::<(), chaincrf::Error>(())
//! ```

mod passes;
mod roofline;
mod summary;
mod sweeps;
mod system_info;
mod target;
mod timer;
mod training;
mod workload;

use std::time::Instant;

use serde::Serialize;

use self::passes::ReferenceResults;
pub use self::passes::{NumericalError, PassTimings};
pub use self::roofline::{KernelTiming, Roofline, ShaderTiming};
pub use self::summary::SummaryTable;
pub(crate) use self::summary::format_significant;
pub use self::sweeps::{Crossover, SizePoint, Sweep};
pub use self::system_info::{HardwareInfo, SoftwareVersions};
pub use self::target::TargetKind;
use self::target::{BenchmarkTarget, with_backend};
use self::timer::Timer;
pub use self::timer::TimingStatistics;
pub use self::training::{TargetObjective, TrainingResult};
pub use self::workload::{Workload, WorkloadSize};
use crate::backend::{Cpu, TrainingBackend};
use crate::support::message::message;
use crate::train::{BackendPreference, Options};
use crate::{Error, Parameter, ParameterFormatter, Result};

/// The configuration of a benchmark: its measurements and their time limits.
#[derive(Debug, Clone)]
pub struct Plan {
    /// The backends to measure. [`BackendPreference::Auto`] selects all available backends.
    pub backends: Vec<BackendPreference>,
    /// The GPU adapter, by its index.
    pub device: Option<usize>,
    /// The options of the timed training runs. The algorithm must be a quasi-Newton method.
    pub options: Options,
    /// The time limit for one backend's training. Each other measurement gets a fraction of it.
    pub time_limit_seconds: f64,
    /// The maximum number of repeats of a measurement, within its time limit.
    pub max_repeat_count: usize,
    /// Whether to measure throughput against the number of labels.
    pub sweep_label_counts: bool,
    /// Whether to measure throughput against the corpus size, which determines the [`Crossover`].
    pub sweep_corpus_sizes: bool,
    /// Whether to compare the kernels with the device's peak bandwidth and arithmetic rate.
    pub profile_kernels: bool,
    /// Names the parameters in the notes about failed measurements.
    pub format_parameter: ParameterFormatter,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            backends: vec![BackendPreference::Auto],
            device: None,
            options: Options::default(),
            time_limit_seconds: 3.0,
            max_repeat_count: 5,
            sweep_label_counts: true,
            sweep_corpus_sizes: true,
            profile_kernels: true,
            format_parameter: Parameter::format_for_rust,
        }
    }
}

/// The results of a [`Plan`]. `chaincrf bench --json` prints this structure.
#[derive(Debug, Clone, Serialize)]
pub struct BenchmarkReport {
    /// The hardware description.
    pub hardware: HardwareInfo,
    /// The software versions.
    pub versions: SoftwareVersions,
    /// The size of the corpus and of its model.
    pub corpus: WorkloadSize,
    /// The objective that each backend had to reach.
    #[serde(rename = "goal")]
    pub target_objective: TargetObjective,
    /// One result per backend, and an additional one for the CPU backend on a single thread.
    pub backends: Vec<BackendResult>,
    /// The error from opening a GPU adapter, if that was attempted and failed.
    #[serde(rename = "gpu_fault")]
    pub gpu_error: Option<String>,
    /// The corpus size from which the GPU is faster than the CPU.
    pub crossover: Crossover,
}

/// One backend's results. A field is `None` if it was not measured; if the measurement was
/// requested, `notes` gives the reason.
#[derive(Debug, Clone, Default, Serialize)]
pub struct BackendResult {
    /// The display name in tables and plots. It is never `gpu` for a software adapter.
    pub name: &'static str,
    /// The role of the backend in the benchmark.
    #[serde(skip)]
    pub kind: TargetKind,
    /// `cpu`, `scalar` or `gpu`.
    pub backend: &'static str,
    /// A description of the device.
    pub device: String,
    /// Whether the device is a software adapter, whose timings are not representative of a GPU.
    #[serde(rename = "software")]
    pub is_software: bool,
    /// The time to open the device.
    pub open_seconds: f64,
    /// The pass timings on the corpus, or on a sample if the corpus would exceed the time limit.
    pub passes: Option<PassTimings>,
    /// The duration of one iteration of L-BFGS or OWL-QN.
    pub iteration_seconds: Option<TimingStatistics>,
    /// The training runs to the target objective.
    pub training: Option<TrainingResult>,
    /// The peak increase of the process's resident memory, sampled every 10 ms.
    pub peak_memory_bytes: Option<u64>,
    /// The peak GPU memory allocation.
    pub device_memory_bytes: Option<u64>,
    /// The error relative to the f64 backend.
    pub error: Option<NumericalError>,
    /// The pass timings on synthetic corpora with 2 to 1,024 labels.
    #[serde(rename = "labels")]
    pub label_count_sweep: Option<Sweep<PassTimings>>,
    /// The iteration timings on synthetic corpora of increasing size, shaped like the workload.
    #[serde(rename = "sizes")]
    pub corpus_size_sweep: Option<Sweep<SizePoint>>,
    /// The kernel timings, and the device's peak rates.
    pub roofline: Option<Roofline>,
    /// Messages about measurements that timed out or failed.
    pub notes: Vec<String>,
}

impl BackendResult {
    /// Returns the value of `result`, or records its error in `notes` so that the remaining
    /// measurements still run.
    fn unwrap_or_note<T>(
        &mut self,
        plan: &Plan,
        description: &str,
        result: Result<T>,
    ) -> Option<T> {
        let render = |error: Error| error.to_message().render(plan.format_parameter);
        result
            .map_err(|error| self.notes.push(format!("{description} failed: {}", render(error))))
            .ok()
    }
}

impl Plan {
    /// Validates the settings. [`Self::run`] also calls this.
    pub fn validate(&self) -> Result<()> {
        self.options.validate()?;
        let Self { time_limit_seconds, max_repeat_count, .. } = *self;
        let algorithm = self.options.algorithm;
        let (parameter, message) = if !(1e-3..=1e6).contains(&time_limit_seconds) {
            (
                Parameter::TimeLimitSeconds,
                format!("found {time_limit_seconds}; expected 0.001 to 1,000,000").into(),
            )
        } else if max_repeat_count == 0 {
            (Parameter::MaxRepeatCount, "found 0; expected 1 or more".into())
        } else if !algorithm.is_quasi_newton() {
            (
                Parameter::Algorithm,
                format!(
                    "found {algorithm}; expected auto, lbfgs or owlqn, which compute the exact \
                     objective in each iteration"
                )
                .into(),
            )
        } else if self.device.is_some() && !self.includes_backend(BackendPreference::Gpu) {
            (
                Parameter::AdapterIndex,
                message!["selects a GPU adapter, but ", Parameter::Backend, " excludes gpu"],
            )
        } else {
            return Ok(());
        };
        Err(Error::Setting { parameter, message })
    }

    fn includes_backend(&self, backend: BackendPreference) -> bool {
        self.backends.iter().any(|&choice| choice == backend || choice == BackendPreference::Auto)
    }

    /// Returns a timer whose limit is `time_limit_seconds / divisor`.
    fn make_timer(&self, divisor: u32) -> Timer {
        Timer {
            limit_seconds: self.time_limit_seconds / f64::from(divisor),
            max_repeat_count: self.max_repeat_count,
        }
    }

    /// Runs the benchmark on the current rayon pool. Calls `report_progress` at the start of each
    /// stage.
    pub fn run(
        &self,
        workload: Workload,
        mut report_progress: impl FnMut(&str),
    ) -> Result<BenchmarkReport> {
        self.run_measurements(workload, &mut report_progress)
    }

    fn run_measurements(
        &self,
        mut workload: Workload,
        report_progress: &mut dyn FnMut(&str),
    ) -> Result<BenchmarkReport> {
        self.validate()?;
        let requires_gpu = self.backends.contains(&BackendPreference::Gpu) || self.device.is_some();
        if requires_gpu {
            target::check_gpu_available(self.device)?;
        }

        report_progress("finding the common objective");
        let target_objective;
        (target_objective, workload.weights) =
            TargetObjective::from_reference_run(&Cpu::new(), &workload, self)?;
        let reference = ReferenceResults::new(&workload, self.make_timer(8));
        let openers: [(bool, &dyn Fn() -> Result<BenchmarkTarget>); 4] = [
            (self.includes_backend(BackendPreference::Cpu), &|| Ok(BenchmarkTarget::from_cpu())),
            (
                self.includes_backend(BackendPreference::Cpu) && rayon::current_num_threads() > 1,
                &BenchmarkTarget::from_single_thread_cpu,
            ),
            (self.includes_backend(BackendPreference::Scalar), &|| {
                Ok(BenchmarkTarget::from_scalar())
            }),
            (self.includes_backend(BackendPreference::Gpu), &|| {
                BenchmarkTarget::open_gpu(self.device)
            }),
        ];
        let (mut backends, mut gpu_error) = (Vec::new(), None);
        for (_, open_target) in openers.into_iter().filter(|(is_selected, _)| *is_selected) {
            let (opened, peak_memory_bytes) = system_info::measure_peak_memory_growth(|| {
                let start_time = Instant::now();
                let target = open_target()?;
                let open_seconds = start_time.elapsed().as_secs_f64();
                let mut result = BackendResult { open_seconds, ..target.make_empty_result() };
                report_progress(&format!("timing {} ({})", result.name, result.device));
                with_backend!(target, |backend| self.measure_workload(
                    backend,
                    &workload,
                    &target_objective,
                    &mut result
                ));
                Ok::<_, Error>((target, result))
            });
            let (target, mut result) = match opened {
                Err(Error::Device(message)) if !requires_gpu => {
                    gpu_error = Some(message.render(self.format_parameter));
                    continue;
                }
                opened => opened?,
            };
            if result.training.is_some() {
                result.peak_memory_bytes = peak_memory_bytes;
                result.device_memory_bytes = target.get_peak_device_memory();
            }
            if result.kind != TargetKind::Scalar {
                let error = match &reference {
                    Ok(reference) => {
                        with_backend!(target, |backend| reference.measure_error(backend, &workload))
                    }
                    Err(error) => Err(Error::Data(error.to_message())),
                };
                result.error = result.unwrap_or_note(self, "the comparison with f64", error);
            }
            if target.pool.is_none() {
                self.measure_synthetic(&target, &workload, &mut result, report_progress);
            }
            backends.push(result);
        }
        Ok(BenchmarkReport {
            crossover: Crossover::from_results(&backends, target_objective.pass_count),
            versions: SoftwareVersions::from_system(),
            corpus: workload.get_size(),
            // Listing the adapters loads their drivers, so doing it earlier would understate the
            // setup time.
            hardware: HardwareInfo::from_system(),
            gpu_error,
            target_objective,
            backends,
        })
    }

    /// Times the passes, one iteration and full training on `workload`, and stores them in
    /// `result`.
    fn measure_workload(
        &self,
        backend: &(impl TrainingBackend + Clone),
        workload: &Workload,
        target_objective: &TargetObjective,
        result: &mut BackendResult,
    ) {
        // Training is timed only if four passes fit in the time limit. The CPU backend is exempt,
        // because it has already completed the reference run.
        let max_pass_seconds = if result.kind == TargetKind::Cpu {
            f64::INFINITY
        } else {
            target_objective.limit_seconds / 4.0
        };
        let passes = passes::time_passes(backend, workload, max_pass_seconds, self.make_timer(8));
        result.passes = result.unwrap_or_note(self, "the passes", passes);
        let Some(token_count) = result.passes.as_ref().map(|passes| passes.token_count) else {
            return;
        };
        if token_count < workload.sequences.get_token_count() {
            result.notes.push(format!(
                "training skipped: it would exceed the time limit; passes were timed on a sample \
                 of {token_count} tokens"
            ));
            return;
        }
        let iteration =
            training::time_iteration(backend, workload, &self.options, self.make_timer(4));
        result.iteration_seconds = result.unwrap_or_note(self, "L-BFGS", iteration);
        result.training = result.unwrap_or_note(
            self,
            "training",
            target_objective.time_training(backend, workload, self),
        );
        result.notes.extend(result.training.as_ref().and_then(TrainingResult::describe_failure));
    }

    /// Runs the enabled sweeps and the kernel profile, and stores them in `result`.
    fn measure_synthetic(
        &self,
        target: &BenchmarkTarget,
        workload: &Workload,
        result: &mut BackendResult,
        report_progress: &mut dyn FnMut(&str),
    ) {
        let name = result.name;
        if self.sweep_label_counts {
            report_progress(&format!("timing {name} against the number of labels"));
            let sweep = with_backend!(target, |backend| sweeps::sweep_label_counts(
                backend,
                self.make_timer(1)
            ));
            result.notes.extend(sweep.describe_truncation("labels", |point| point.label_count));
            result.label_count_sweep = Some(sweep);
        }
        if self.sweep_corpus_sizes {
            report_progress(&format!("timing {name} against the size of the corpus"));
            let timer = self.make_timer(1);
            let sweep = with_backend!(target, |backend| sweeps::sweep_corpus_sizes(
                backend,
                workload,
                &self.options,
                timer
            ));
            result.notes.extend(sweep.describe_truncation("tokens", |point| point.token_count));
            result.corpus_size_sweep = Some(sweep);
        }
        if self.profile_kernels && result.kind != TargetKind::Scalar {
            report_progress(&format!("timing the kernels of {name}"));
            let roofline = Roofline::measure_target(target, workload, result, self);
            result.roofline = result.unwrap_or_note(self, "timing the kernels", roofline);
        }
    }
}
