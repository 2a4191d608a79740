//! Measures throughput against the label count and the corpus size, and finds the size from which
//! the GPU is faster than the CPU.

use std::time::Instant;

use serde::Serialize;

use super::passes::{PassTimings, PreparedPass, SAMPLE_GROWTH_FACTOR};
use super::timer::{Timer, TimingStatistics};
use super::{BackendResult, TargetKind, Workload, training};
use crate::backend::TrainingBackend;
use crate::model::Pairs;
use crate::synthetic::SyntheticConfig;
use crate::train::Options;
use crate::{MemoryLimit, Result};

const LABEL_COUNTS: [usize; 10] = [2, 4, 8, 16, 32, 64, 128, 256, 512, 1024];

/// The bounds on the token count at each point of the label sweep. Below the minimum, the
/// transition precomputation would dominate the pass.
const MIN_SWEEP_TOKEN_COUNT: usize = 2000;
const MAX_SWEEP_TOKEN_COUNT: usize = 1 << 17;

const TOKEN_COUNTS: [usize; 8] =
    [1000, 4000, 16_000, 64_000, 256_000, 1_000_000, 4_000_000, 16_000_000];

/// An upper estimate of the bytes that a backend allocates per attribute occurrence.
const POSTING_BYTES: u64 = 32;

/// Measurements at increasing values of one parameter, up to a time limit.
#[derive(Debug, Clone, Serialize)]
pub struct Sweep<P> {
    /// The measurements, in ascending order of the parameter.
    pub points: Vec<P>,
    /// The reason why the sweep stopped before its last step, if it did.
    #[serde(rename = "cut_short")]
    pub truncation_reason: Option<String>,
}

/// The L-BFGS timings on a synthetic corpus of one size.
#[derive(Debug, Clone, Serialize)]
pub struct SizePoint {
    /// The number of tokens.
    #[serde(rename = "tokens")]
    pub token_count: usize,
    /// The number of weights.
    #[serde(rename = "weights")]
    pub weight_count: usize,
    /// See [`PassTimings::setup_seconds`].
    pub setup_seconds: f64,
    /// The duration of one iteration.
    pub iteration_seconds: TimingStatistics,
    /// `token_count` divided by the median of `iteration_seconds`.
    pub tokens_per_second: f64,
}

impl<P> Sweep<P> {
    /// Calls `measure` for each of `steps`. Stops if the next step, estimated at `growth_factor`
    /// times the duration of the previous one, would exceed `limit_seconds`.
    fn measure_steps(
        steps: &[usize],
        growth_factor: f64,
        limit_seconds: f64,
        mut measure: impl FnMut(usize) -> Result<P>,
    ) -> Self {
        let (start_time, mut points, mut last_step_seconds) = (Instant::now(), Vec::new(), 0.0);
        for &step in steps {
            let elapsed_seconds = start_time.elapsed().as_secs_f64();
            if !points.is_empty()
                && elapsed_seconds + growth_factor * last_step_seconds > limit_seconds
            {
                return Self { points, truncation_reason: Some("time limit reached".into()) };
            }
            match measure(step) {
                Ok(point) => points.push(point),
                Err(error) => return Self { points, truncation_reason: Some(error.to_string()) },
            }
            last_step_seconds = start_time.elapsed().as_secs_f64() - elapsed_seconds;
        }
        Self { points, truncation_reason: None }
    }

    /// Returns a note if the sweep was truncated. `get_count` returns a point's parameter value, in
    /// units of `unit_name`.
    pub(super) fn describe_truncation(
        &self,
        unit_name: &str,
        get_count: impl Fn(&P) -> usize,
    ) -> Option<String> {
        let (reason, last_count) =
            (self.truncation_reason.as_ref()?, self.points.last().map_or(0, get_count));
        Some(format!("sweep stopped after {last_count} {unit_name}: {reason}"))
    }
}

/// Times the passes at each of `LABEL_COUNTS`, on as many tokens as each point's time limit allows.
pub(super) fn sweep_label_counts(
    backend: &(impl TrainingBackend + Clone),
    timer: Timer,
) -> Sweep<PassTimings> {
    // Each point runs about ten passes, including the warm-up.
    let (pass_timer, mut next_token_count) =
        (timer.divide_limit(10 * LABEL_COUNTS.len()), MAX_SWEEP_TOKEN_COUNT);
    Sweep::measure_steps(&LABEL_COUNTS, 2.0, timer.limit_seconds, |label_count| {
        // Pass time increases with the label count, so only the first point has to grow its token
        // count from the minimum.
        let is_first_point = label_count == LABEL_COUNTS[0];
        let mut token_count = if is_first_point { MIN_SWEEP_TOKEN_COUNT } else { next_token_count };
        loop {
            let config = SyntheticConfig { token_count, label_count, ..SyntheticConfig::default() };
            let workload = Workload::generate(&config, Pairs::Seen)?;
            let prepared = PreparedPass::new(backend, &workload, &workload.sequences)?;
            let max_token_count =
                (token_count as f64 * pass_timer.limit_seconds / prepared.pass_seconds) as usize;
            if is_first_point
                && max_token_count >= 2 * token_count
                && token_count < MAX_SWEEP_TOKEN_COUNT
            {
                token_count = max_token_count
                    .min(SAMPLE_GROWTH_FACTOR * token_count)
                    .min(MAX_SWEEP_TOKEN_COUNT);
                continue;
            }
            next_token_count =
                (max_token_count / 3).clamp(MIN_SWEEP_TOKEN_COUNT, MAX_SWEEP_TOKEN_COUNT);
            return prepared.time_reductions(pass_timer);
        }
    })
}

pub(super) fn sweep_corpus_sizes(
    backend: &(impl TrainingBackend + Clone),
    prototype: &Workload,
    options: &Options,
    timer: Timer,
) -> Sweep<SizePoint> {
    let SyntheticConfig { attributes_per_token, edge_attributes_per_token, .. } =
        prototype.make_synthetic_config(0);
    let max_token_count = MemoryLimit::default().bytes
        / POSTING_BYTES
        / (attributes_per_token + edge_attributes_per_token) as u64;
    Sweep::measure_steps(&TOKEN_COUNTS, 3.0, timer.limit_seconds, |token_count| {
        if token_count as u64 > max_token_count {
            return Err(crate::Error::OutOfMemory(
                format!("a corpus of {token_count} tokens could exceed the available memory")
                    .into(),
            ));
        }
        let workload =
            Workload::generate(&prototype.make_synthetic_config(token_count), prototype.features)?;
        let setup_seconds =
            PreparedPass::new(backend, &workload, &workload.sequences)?.setup_seconds;
        let iteration_seconds =
            training::time_iteration(backend, &workload, options, timer.divide_limit(32))?;
        Ok(SizePoint {
            token_count,
            weight_count: workload.weights.len(),
            setup_seconds,
            iteration_seconds,
            tokens_per_second: token_count as f64 / iteration_seconds.median,
        })
    })
}

/// The corpus size from which the GPU is faster than the CPU, on synthetic corpora shaped like the
/// workload.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Crossover {
    /// The corpus size sweep did not run on both the CPU and a GPU.
    NotMeasured,
    /// The adapter is a software implementation, so its timings are not representative of a GPU.
    Software,
    /// Both were measured. Each threshold is the smallest token count from which the GPU was faster
    /// at every tested size, or `None` if there is no such count.
    Measured {
        /// The most tokens on which both backends were timed.
        #[serde(rename = "largest_tokens")]
        max_token_count: usize,
        /// The threshold for one iteration.
        #[serde(rename = "iteration_tokens")]
        iteration_token_count: Option<usize>,
        /// The threshold for a full run: opening the device, setup, and
        /// [`pass_count`](super::TargetObjective::pass_count) iterations.
        #[serde(rename = "training_tokens")]
        training_token_count: Option<usize>,
    },
}

impl Crossover {
    pub(super) fn from_results(backends: &[BackendResult], pass_count: usize) -> Self {
        let find_result = |kind| backends.iter().find(|result| result.kind == kind);
        let get_sweep = |kind| {
            find_result(kind)
                .and_then(|result| Some((result.open_seconds, result.corpus_size_sweep.as_ref()?)))
        };
        if find_result(TargetKind::Gpu).is_some_and(|gpu| gpu.is_software) {
            return Self::Software;
        }
        let (Some((_, cpu)), Some((open_seconds, gpu))) =
            (get_sweep(TargetKind::Cpu), get_sweep(TargetKind::Gpu))
        else {
            return Self::NotMeasured;
        };
        let iterate_point_pairs = || cpu.points.iter().zip(&gpu.points).rev();
        let Some((largest, _)) = iterate_point_pairs().next() else { return Self::NotMeasured };
        let find_threshold = |get_seconds: &dyn Fn(&SizePoint) -> f64, open_seconds: f64| {
            let faster_points = iterate_point_pairs()
                .take_while(|(cpu, gpu)| open_seconds + get_seconds(gpu) < get_seconds(cpu));
            faster_points.last().map(|(cpu, _)| cpu.token_count)
        };
        let estimate_training_seconds = |point: &SizePoint| {
            point.setup_seconds + pass_count as f64 * point.iteration_seconds.median
        };
        Self::Measured {
            max_token_count: largest.token_count,
            iteration_token_count: find_threshold(&|point| point.iteration_seconds.median, 0.0),
            training_token_count: find_threshold(&estimate_training_seconds, open_seconds),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_sweep_result(kind: TargetKind, open_seconds: f64, times: &[f64]) -> BackendResult {
        let make_point = |(&token_count, &seconds)| SizePoint {
            token_count,
            weight_count: 0,
            setup_seconds: 0.0,
            iteration_seconds: TimingStatistics::from_samples(vec![seconds]).unwrap(),
            tokens_per_second: 0.0,
        };
        let points = TOKEN_COUNTS.iter().zip(times).map(make_point).collect();
        let corpus_size_sweep = Some(Sweep { points, truncation_reason: None });
        BackendResult { kind, open_seconds, corpus_size_sweep, ..BackendResult::default() }
    }

    #[test]
    fn crossover_requires_faster_gpu_at_all_larger_sizes_including_open_time() {
        let cpu = make_sweep_result(TargetKind::Cpu, 0.0, &[2.0, 2.0, 4.0, 16.0]);
        let compute_crossover = |gpu| Crossover::from_results(&[cpu.clone(), gpu], 10);
        let make_crossover = |iteration_token_count, training_token_count| Crossover::Measured {
            max_token_count: 64_000,
            iteration_token_count,
            training_token_count,
        };
        // Ten iterations save 10 s at the third size, and 120 s at the fourth.
        let gpu = make_sweep_result(TargetKind::Gpu, 50.0, &[1.0, 3.0, 3.0, 4.0, 5.0]);
        assert_eq!(compute_crossover(gpu.clone()), make_crossover(Some(16_000), Some(64_000)));
        assert_eq!(
            compute_crossover(make_sweep_result(TargetKind::Gpu, 0.0, &[1.0, 1.0, 1.0, 17.0])),
            make_crossover(None, None)
        );
        assert_eq!(
            compute_crossover(BackendResult { is_software: true, ..gpu }),
            Crossover::Software
        );
        assert_eq!(
            compute_crossover(make_sweep_result(TargetKind::Gpu, 0.0, &[])),
            Crossover::NotMeasured
        );
    }
}
