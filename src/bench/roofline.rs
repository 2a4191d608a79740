//! Compares each pass of a backend with the memory bandwidth and the peak arithmetic rate of its
//! device: the roofline model of Williams, Waterman and Patterson (2009).
//!
//! A pass's operation count is that of the textbook algorithm, and its byte count is the minimum
//! memory traffic. Both are derived analytically, so they include work that a kernel prunes.

use std::hint::black_box;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use fearless_simd_macros::simd;
use serde::Serialize;

use super::target::{AnyBackend, BenchmarkTarget, with_backend};
use super::timer::{Timer, time_once};
use super::{BackendResult, PassTimings, Plan, Workload};
use crate::backend::{
    DirectionRequest, FloatSliceMut, HistoryUpdate, Orthant, Penalty, Point, TrainingBackend,
};
use crate::corpus::Rows;
use crate::model::Table;
use crate::{MemoryLimit, Result};

/// The problem size is increased until one call takes this many seconds, so that cache effects and
/// launch overhead are negligible.
const MIN_KERNEL_SECONDS: f64 = 0.005;
const MIN_VECTOR_LENGTH: usize = 1 << 21;
const MAX_VECTOR_LENGTH: usize = 1 << 27;

/// The history slots used to time the L-BFGS passes, one per correction pair.
const HISTORY_SLOTS: [usize; 6] = [0, 1, 2, 3, 4, 5];

/// The number of independent accumulators: enough to hide the latency of a multiply-add, and few
/// enough for 16 registers.
const ACCUMULATOR_COUNT: usize = 12;

/// A device's peak bandwidth and arithmetic rate, with the timing of each pass.
#[derive(Debug, Clone, Serialize)]
pub struct Roofline {
    /// The highest bandwidth of `copy`, `axpy` and `dot` on long vectors.
    pub bytes_per_second: f64,
    /// The f32 operation rate of a pure multiply-add loop. A multiply-add counts as two operations.
    pub flops_per_second: f64,
    /// The timing of each pass.
    pub kernels: Vec<KernelTiming>,
    /// The timings of the L-BFGS shaders, slowest first. Empty without GPU timestamp queries.
    pub shaders: Vec<ShaderTiming>,
}

/// The operation count, memory traffic and duration of one pass of a backend.
#[derive(Debug, Clone, Serialize)]
pub struct KernelTiming {
    /// The short name of the [`TrainingBackend`] method.
    pub name: &'static str,
    /// The number of floating-point operations.
    #[serde(rename = "flops")]
    pub flop_count: f64,
    /// The minimum number of bytes read and written.
    #[serde(rename = "bytes")]
    pub byte_count: f64,
    /// The minimum duration, for comparability with the peak rates.
    pub seconds: f64,
}

/// The cost of one shader in L-BFGS, averaged per gradient evaluation.
#[derive(Debug, Clone, Serialize)]
pub struct ShaderTiming {
    /// The name of the shader.
    pub name: &'static str,
    /// The number of dispatches.
    #[serde(rename = "dispatches")]
    pub dispatch_count: f64,
    /// The execution time on the device.
    pub seconds: f64,
}

impl Roofline {
    pub(super) fn measure_target(
        target: &BenchmarkTarget,
        workload: &Workload,
        result: &BackendResult,
        plan: &Plan,
    ) -> Result<Self> {
        let timer = plan.make_timer(16);
        let (mut kernels, length) =
            with_backend!(target, |backend| time_vector_kernels(backend, timer))?;
        let bytes_per_second =
            kernels.iter().map(|kernel| kernel.byte_count / kernel.seconds).fold(0.0, f64::max);
        kernels.retain(|kernel| kernel.flop_count > 0.0);
        kernels.extend(with_backend!(target, |backend| time_lbfgs_kernels(
            backend,
            length / 8,
            timer
        ))?);
        kernels.extend(
            result.passes.iter().flat_map(|timings| derive_lattice_timings(workload, timings)),
        );
        let (flops_per_second, shaders) = match &target.backend {
            #[cfg(feature = "gpu")]
            AnyBackend::Gpu(gpu) => {
                let peak_flops = measure_peak_flops(gpu, timer, |round_count| {
                    gpu.run_multiply_adds(round_count)
                })?;
                let can_profile =
                    result.iteration_seconds.is_some() && gpu.get_adapter().timestamps;
                (
                    peak_flops,
                    if can_profile { profile_shaders(gpu, workload, plan)? } else { Vec::new() },
                )
            }
            AnyBackend::Cpu(cpu) => {
                (measure_peak_flops(cpu, timer, run_cpu_multiply_add)?, Vec::new())
            }
            AnyBackend::Scalar(scalar) => {
                (measure_peak_flops(scalar, timer, run_cpu_multiply_add)?, Vec::new())
            }
        };
        Ok(Self { bytes_per_second, flops_per_second, kernels, shaders })
    }

    /// Returns the attainable operations per second at `intensity` operations per byte.
    pub(crate) fn get_attainable_flops(&self, intensity: f64) -> f64 {
        self.flops_per_second.min(intensity * self.bytes_per_second)
    }
}

#[cfg(feature = "gpu")]
fn profile_shaders(
    gpu: &crate::backend::gpu::Gpu,
    workload: &Workload,
    plan: &Plan,
) -> Result<Vec<ShaderTiming>> {
    let run_iterations = || {
        super::training::run_lbfgs_iterations(
            gpu,
            workload,
            &plan.options,
            plan.make_timer(8).limit_seconds,
        )
    };
    let ((gradient_count, _), times) = gpu.profile(run_iterations)?;
    let average_per_gradient = |total: f64| total / gradient_count.max(1) as f64;
    let make_timing = |time: crate::backend::gpu::KernelTime| ShaderTiming {
        name: time.kernel,
        dispatch_count: average_per_gradient(time.dispatches as f64),
        seconds: average_per_gradient(time.seconds),
    };
    Ok(times.into_iter().map(make_timing).collect())
}

/// Returns a vector filled with `value`, which must be nonzero: untouched pages all map to one zero
/// page, which would inflate the measured bandwidth.
fn make_filled_vector<B: TrainingBackend>(
    backend: &B,
    length: usize,
    value: f32,
) -> Result<B::Vector> {
    backend.upload_vector(&vec![value; length])
}

/// Times `copy`, `axpy` and `dot`. Also returns the vector length that was used.
fn time_vector_kernels(
    backend: &impl TrainingBackend,
    timer: Timer,
) -> Result<(Vec<KernelTiming>, usize)> {
    let (mut length, max_length) =
        (MIN_VECTOR_LENGTH, MAX_VECTOR_LENGTH.min(MemoryLimit::default().get_fraction_bytes(64)));
    loop {
        let (x, mut y) =
            (make_filled_vector(backend, length, 1.0)?, make_filled_vector(backend, length, 2.0)?);
        let axpy_seconds = timer.warm_up_and_time(backend, || backend.axpy(1e-3, &x, &mut y))?.min;
        if axpy_seconds < MIN_KERNEL_SECONDS.min(timer.limit_seconds / 8.0)
            && 4 * length <= max_length
        {
            length *= 4;
            continue;
        }
        let dot_seconds = timer.warm_up_and_time(backend, || backend.dot(&x, &y))?.min;
        let copy_seconds = timer.warm_up_and_time(backend, || backend.copy_vector(&x, &mut y))?.min;
        let make_timing =
            |name, flops_per_element: usize, vector_count: usize, seconds| KernelTiming {
                name,
                flop_count: (flops_per_element * length) as f64,
                byte_count: (4 * vector_count * length) as f64,
                seconds,
            };
        let kernels = vec![
            make_timing("copy", 0, 2, copy_seconds),
            make_timing("axpy", 2, 3, axpy_seconds),
            make_timing("dot", 2, 2, dot_seconds),
        ];
        return Ok((kernels, length));
    }
}

/// Times the two fused passes of L-BFGS, with a full history.
fn time_lbfgs_kernels(
    backend: &impl TrainingBackend,
    length: usize,
    timer: Timer,
) -> Result<[KernelTiming; 2]> {
    let make_point = |value| -> Result<_> {
        let (weights, gradient) = (
            make_filled_vector(backend, length, value)?,
            make_filled_vector(backend, length, value)?,
        );
        Ok(Point { weights, gradient })
    };
    let (before, point) = (&make_point(1.0)?, &make_point(2.0)?);
    let (penalty, orthant) = (Penalty { l1: 0.0, l2: 1.0 }, Orthant::Strict);
    let make_update = |slots| HistoryUpdate {
        point,
        previous: Some(before),
        slots,
        scale: None,
        penalty,
        orthant,
    };
    let (mut history, mut history_bytes) =
        (backend.allocate_history(length, HISTORY_SLOTS.len())?, 0);
    for slot in HISTORY_SLOTS {
        backend.update_history(&mut history, &make_update(&HISTORY_SLOTS[slot..=slot]))?;
    }
    backend.map_history_to_host(&mut history, &mut |slice| {
        history_bytes += match slice {
            FloatSliceMut::F32(values) => size_of_val(values),
            FloatSliceMut::F64(values) => size_of_val(values),
        };
        Ok(())
    })?;
    let update_timing = timer.warm_up_and_time(backend, || {
        backend.update_history(&mut history, &make_update(&HISTORY_SLOTS))
    })?;

    let factors = &HISTORY_SLOTS.map(|_| 0.1);
    let request = DirectionRequest {
        origin: point,
        slots: &HISTORY_SLOTS,
        s_factors: factors,
        y_factors: factors,
        v_factor: -1.0,
        subset_direction: &[],
        scale: None,
        penalty,
        orthant,
        step_size: 1.0,
    };
    let (mut direction, mut trial) =
        (backend.allocate_vector(length)?, backend.allocate_vector(length)?);
    let direction_timing = timer.warm_up_and_time(backend, || {
        backend.compute_direction(&history, &request, &mut direction, &mut trial)
    })?;
    // Each pass accesses the history and four vectors. Per correction pair, the update computes
    // four dot products, and the direction adds two scaled vectors.
    let make_timing = |name, products_per_pair: usize, seconds| KernelTiming {
        name,
        flop_count: (2 * (products_per_pair * HISTORY_SLOTS.len() + 5) * length) as f64,
        byte_count: (history_bytes + 4 * 4 * length) as f64,
        seconds,
    };
    Ok([
        make_timing("update", 4, update_timing.min),
        make_timing("direction", 2, direction_timing.min),
    ])
}

/// Derives the gradient and Viterbi entries from `timings`, which were measured on the corpus or on
/// a sample of it.
fn derive_lattice_timings(
    Workload { layout, sequences, .. }: &Workload,
    timings: &PassTimings,
) -> [KernelTiming; 2] {
    let sample_fraction = timings.token_count as f64 / sequences.get_token_count() as f64;
    let (mut weight_access_count, mut posting_bytes) = (0, 0);
    let mut count_accesses = |rows: &Rows, table: &Table| {
        weight_access_count +=
            rows.ids.iter().map(|&id| table.get_row(id as usize).weight_range.len()).sum::<usize>();
        posting_bytes += 4 * rows.ids.len() * (1 + usize::from(rows.values.is_some()));
    };
    count_accesses(&sequences.nodes, layout.get_node_table());
    sequences.edges.iter().for_each(|edges| count_accesses(edges, layout.get_edge_table()));
    let arc_count = (timings.token_count * layout.get_label_count().pow(2)) as f64;
    // A gradient computes three products with the transition matrix, and makes two passes over the
    // weights: it reads them, and accumulates their gradient.
    let make_timing = |name, product_count: f64, weight_pass_count: f64, seconds| KernelTiming {
        name,
        flop_count: 2.0
            * (product_count * arc_count
                + weight_pass_count * sample_fraction * weight_access_count as f64),
        byte_count: sample_fraction * posting_bytes as f64
            + weight_pass_count * 4.0 * layout.get_weight_count() as f64,
        seconds,
    };
    [
        make_timing("gradient", 3.0, 2.0, timings.gradient_seconds.min),
        make_timing("viterbi", 1.0, 1.0, timings.viterbi_seconds.min),
    ]
}

/// Returns the highest operations per second of `operation`, which takes a round count and returns
/// the number of floating-point operations that it executed.
fn measure_peak_flops(
    backend: &impl TrainingBackend,
    timer: Timer,
    operation: impl Fn(u32) -> Result<f64>,
) -> Result<f64> {
    let mut round_count = 4;
    operation(round_count)?;
    while round_count < 1 << 14
        && time_once(backend, || operation(round_count))? < MIN_KERNEL_SECONDS
    {
        round_count *= 4;
    }
    Ok(operation(round_count)? / timer.time_operation(backend, || operation(round_count))?.min)
}

/// Runs the in-register multiply-add loop on every thread of the pool, and returns the total
/// operation count.
fn run_cpu_multiply_add(round_count: u32) -> Result<f64> {
    let step_count = 1024 * round_count as usize;
    let lane_counts = rayon::broadcast(
        |_| dispatch!(Level::new(), simd => run_multiply_add_loop(simd, step_count)),
    );
    Ok(2.0 * (ACCUMULATOR_COUNT * lane_counts.iter().sum::<usize>()) as f64 * step_count as f64)
}

/// Runs `step_count` multiply-adds on each accumulator, and returns the SIMD lane count.
#[simd]
fn run_multiply_add_loop<S: Simd>(simd: S, step_count: usize) -> usize {
    let [factor, addend] = black_box([0.5, 1.0]);
    let (factor, addend) = (S::f32s::splat(simd, factor), S::f32s::splat(simd, addend));
    // Unrolled by macro, so that the accumulators stay in registers at any optimisation level.
    macro_rules! accumulate {
        ($($sum:ident)*) => {
            let [$(mut $sum),*] = black_box([addend; ACCUMULATOR_COUNT]);
            for _ in 0..step_count {
                $($sum = $sum.mul_add(factor, addend);)*
            }
            black_box([$($sum),*]);
        };
    }
    accumulate!(a b c d e f g h i j k l);
    S::f32s::LEN
}
