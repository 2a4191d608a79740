//! The memory that the CPU backend uses for training. docs/scale.md documents the formula.

use super::batch::{MAX_HOT_FLOATS, choose_task_tokens};
use crate::backend::cpu::scoring::hot_attributes::SHORT_STRIDE;
use crate::backend::{HostMemory, VectorUsage};
use crate::corpus::Sequences;
use crate::model::Layout;

/// Each thread has a task that it is computing, and one that is being added to the gradient.
const TASKS_PER_THREAD: usize = 2;

/// With short rows every attribute has a padded row in each of this many arrays: the weights, the
/// gradient and the SGD mask.
const PADDED_ARRAY_COUNT: usize = 3;

pub(super) fn estimate_host_memory(
    layout: &Layout,
    sequences: &Sequences,
    usage: VectorUsage,
) -> HostMemory {
    // A pair of the history is two bfloat16 values.
    let vector_count = usage.vector_count + usage.pair_count;
    let weight_count = layout.get_weight_count() as f64;
    let mut float_count = vector_count as f64 * weight_count;
    if layout.get_label_count() <= SHORT_STRIDE {
        let attribute_count =
            layout.get_node_table().get_row_count() + layout.get_edge_table().get_row_count();
        // Each weight also has a padded index.
        float_count +=
            (PADDED_ARRAY_COUNT * SHORT_STRIDE) as f64 * attribute_count as f64 + weight_count;
    }
    HostMemory {
        weight_bytes: 4.0 * float_count,
        batch_bytes: estimate_batch_bytes(layout, sequences),
    }
}

/// Returns the total size of the sequence order, and of the tasks' lattices and partial sums.
fn estimate_batch_bytes(layout: &Layout, sequences: &Sequences) -> f64 {
    let label_count = layout.get_label_count();
    let stride =
        label_count.next_multiple_of(if label_count <= SHORT_STRIDE { SHORT_STRIDE } else { 8 });
    let floats_per_token = if sequences.edges.is_some() { stride * label_count } else { stride };
    let task_count = (TASKS_PER_THREAD * rayon::current_num_threads()).min(sequences.len());
    let task_tokens = choose_task_tokens(sequences, floats_per_token);
    let (long_sequence_tokens, max_len) = (0..sequences.len())
        .map(|sequence| sequences.get_token_range(sequence).len())
        .filter(|&len| len > task_tokens)
        .fold((0, 0), |(sum, max_len), len| (sum + len, len.max(max_len)));
    let token_count = sequences.get_token_count();
    let buffered_tokens =
        token_count.min(task_count * task_tokens + long_sequence_tokens.min(task_count * max_len));
    // The cold postings, their flattened weights and the shards' copies are about twice as many.
    // Short rows are not flattened.
    let posting_copies = if label_count <= SHORT_STRIDE { 1.0 } else { 2.0 };
    let postings_per_token = sequences.nodes.ids.len() as f64 / token_count.max(1) as f64;
    let partial_sum_floats = MAX_HOT_FLOATS
        .min(floats_per_token.saturating_mul(layout.get_node_table().get_row_count()))
        + stride * label_count;
    4.0 * sequences.len() as f64
        + buffered_tokens as f64
            * 12.0
            * (floats_per_token as f64 + posting_copies * postings_per_token)
        + (task_count + 5) as f64 * 4.0 * partial_sum_floats as f64
}
