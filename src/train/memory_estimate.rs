//! An estimate of a job's host memory use, computed before it allocates: the sum of the job's own
//! data and of what its optimiser and its backend report. docs/scale.md documents the formula.

use super::trainer::Job;
use crate::backend::Cpu;
use crate::model::Pairs;
use crate::optimiser::core::options::Options;
use crate::optimiser::core::preconditioner::ScaleStatistics;
use crate::optimiser::core::{MemoryUsage, Problem};
use crate::optimiser::driver::dyn_backend::DynBackend;
use crate::optimiser::driver::factory::get_memory_usage;
use crate::optimiser::driver::phases::get_continuation_options;
use crate::support::memory;
use crate::support::message::message;
use crate::{Error, Message, Parameter, Result};

const MIB: f64 = (1 << 20) as f64;

/// The memory use of the program itself, and the stack size of each thread.
const BASE_BYTES: f64 = 6.0 * MIB;
const STACK_BYTES: f64 = 2.0 * MIB;

/// Returns a reason for automatic selection to avoid the GPU, if its estimated host memory use
/// exceeds the limit. The GPU backend does not enforce that limit itself.
#[cfg(feature = "gpu")]
pub(super) fn describe_gpu_memory_risk(job: &Job<'_>) -> Option<Message> {
    use crate::backend::gpu::memory_estimate::estimate_max_host_bytes;

    let (hardware, required_bytes) =
        (&job.trainer.hardware, estimate_max_host_bytes(&job.layout, job.sequences));
    let is_at_risk = hardware.preference == super::BackendPreference::Auto
        && required_bytes > hardware.memory_limit.bytes as f64;
    is_at_risk.then(|| {
        message![
            "the GPU backend could use ",
            format_size(required_bytes),
            " of host memory, which exceeds ",
            Parameter::MemoryLimit
        ]
    })
}

#[cfg(not(feature = "gpu"))]
pub(super) fn describe_gpu_memory_risk(_: &Job<'_>) -> Option<Message> {
    None
}

fn format_size(bytes: f64) -> String {
    match bytes / MIB {
        ..1.0 => format!("{}K", (bytes / 1024.0).ceil()),
        mib @ ..10240.0 => format!("{}M", mib.ceil()),
        mib => format!("{}G", (mib / 1024.0).ceil()),
    }
}

/// Returns the bytes that the job's corpus, layout and initial model already occupy.
fn count_allocated_bytes(job: &Job<'_>) -> usize {
    let Job { trainer, vocabulary, sequences, layout, .. } = job;
    let table_lengths =
        layout.get_tables().map(|table| table.get_row_starts().len() + table.get_cells().len());
    sequences.get_resident_bytes()
        + vocabulary.nodes.get_resident_bytes()
        + vocabulary.edges.get_resident_bytes()
        + trainer.dev.as_ref().map_or(0, |dev| dev.sequences.get_resident_bytes())
        + trainer.init.as_ref().map_or(0, |init| 12 * init.cells.iter().flatten().count())
        + 4 * table_lengths.iter().sum::<usize>()
}

/// Returns the bytes that `job` requires on `backend`, or an error if they exceed its memory limit.
pub(super) fn check_memory_limit(
    job: &Job<'_>,
    options: &Options,
    statistics: &ScaleStatistics,
    backend: &dyn DynBackend,
) -> Result<f64> {
    let Job { trainer, vocabulary, sequences, layout, .. } = job;
    let (problem, communicator) =
        (Problem { layout, sequences, initial_weights: None }, trainer.hardware.communicator);
    let (weight_count, attribute_count) = (
        layout.get_weight_count() as f64,
        (vocabulary.nodes.len() + vocabulary.edges.len()) as f64,
    );
    let mut usage = get_memory_usage(&problem, options, communicator);
    let mut host_memory = backend.estimate_host_memory(layout, sequences, usage.vectors);
    if let Some(options) = get_continuation_options(backend, options, statistics) {
        // `auto` continues while the first solution is still allocated.
        let MemoryUsage { vectors, fixed_bytes, .. } =
            get_memory_usage(&problem, &options, communicator);
        usage.fixed_bytes = fixed_bytes;
        let continuation = if statistics.needs_f64 && !backend.get_capabilities().supports_f64 {
            Cpu::new().estimate_host_memory(layout, sequences, vectors)
        } else {
            backend.estimate_host_memory(layout, sequences, vectors)
        };
        host_memory.weight_bytes =
            host_memory.weight_bytes.max(continuation.weight_bytes + 4.0 * weight_count);
        host_memory.batch_bytes = host_memory.batch_bytes.max(continuation.batch_bytes);
    }
    let has_values =
        sequences.get_all_rows().into_iter().flatten().any(|rows| rows.values.is_some());
    // The scale statistics, the initial weights, the vectors of a prior and the best weights of
    // early stopping.
    let extra_vector_count = 2 * u8::from(has_values)
        + u8::from(trainer.init.is_some())
        + 3 * u8::from(layout.get_base_weights().is_some())
        + u8::from(trainer.patience.is_some());
    let training_bytes = host_memory.weight_bytes
        + host_memory.batch_bytes
        + 4.0 * f64::from(extra_vector_count) * weight_count
        + usage.bytes_per_attribute as f64 * attribute_count
        + usage.bytes_per_sequence as f64 * sequences.len() as f64
        + usage.fixed_bytes as f64
        + problem.estimate_shuffle_bytes()
        + rayon::current_num_threads() as f64 * STACK_BYTES;
    let name_bytes = vocabulary.nodes.as_arrays().0.len() + vocabulary.edges.as_arrays().0.len();
    let saving_bytes = 12.0 * weight_count + 48.0 * attribute_count + name_bytes as f64;
    let (allocated_bytes, limit_bytes) =
        (count_allocated_bytes(job), trainer.hardware.memory_limit.bytes);
    let required_bytes = BASE_BYTES + allocated_bytes as f64 + training_bytes.max(saving_bytes);
    let reason = if required_bytes > limit_bytes as f64 {
        message![Parameter::MemoryLimit, " is ", format_size(limit_bytes as f64)]
    } else if !memory::can_allocate(required_bytes as usize, BASE_BYTES as usize + allocated_bytes)
    {
        "the system cannot allocate that much".into()
    } else {
        return Ok(required_bytes);
    };
    let suggestions = [
        (job.space.features == Pairs::All, Parameter::Features.with_value("seen")),
        (host_memory.batch_bytes > 0.5 * required_bytes, "shorter sequences".into()),
        (true, message!["a higher ", Parameter::MinCount]),
        (usage.vectors.pair_count > 1, message!["a lower ", Parameter::History]),
        (
            usage.vectors.pair_count > 0 && !statistics.is_ill_conditioned,
            Parameter::Algorithm.with_value("sgd"),
        ),
        (rayon::current_num_threads() > 1, message!["fewer ", Parameter::ThreadCount]),
    ];
    let suggestions = Vec::from_iter(
        suggestions.into_iter().filter_map(|(applies, text)| applies.then_some(text)),
    );
    let requirement = format!(
        "training {} weights needs about {} of memory, and ",
        layout.get_weight_count(),
        format_size(required_bytes)
    );
    Err(Error::OutOfMemory(message![
        requirement,
        reason,
        "; to reduce it, try: ",
        Message::join(suggestions, ", ")
    ]))
}
