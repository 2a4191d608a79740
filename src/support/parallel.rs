//! Parallel loops that leave the thread pool untouched when the input is small.

use std::ops::Range;

use rayon::prelude::*;

/// The number of items in one task of a loop that does little work for each.
pub(crate) const TASK_ITEMS: usize = 1 << 16;

/// Returns `requested_count`, limited to four threads per core or 16. More threads give the same
/// results, and the time that idle ones spend looking for work grows with the square of the count.
pub fn limit_thread_count(requested_count: usize) -> usize {
    match requested_count {
        ..=16 => requested_count,
        _ => requested_count
            .min((4 * std::thread::available_parallelism().map_or(1, usize::from)).max(16)),
    }
}

/// Splits `0..item_count` into ranges of [`TASK_ITEMS`].
pub(crate) fn split_into_tasks(item_count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..item_count).step_by(TASK_ITEMS).map(move |start| start..item_count.min(start + TASK_ITEMS))
}

/// Returns the result of `run` for each of `tasks`, in order. A single task runs on this thread.
pub(crate) fn map_tasks<T: Send, R: Send>(
    tasks: impl IntoIterator<Item = T>,
    run: impl Fn(T) -> R + Sync + Send,
) -> Vec<R> {
    let tasks = Vec::from_iter(tasks);
    match tasks.len() {
        0 | 1 => tasks.into_iter().map(run).collect(),
        _ => tasks.into_par_iter().map(run).collect(),
    }
}

/// Splits `slice` into consecutive parts of the given lengths, whose sum must not exceed its own.
pub(crate) fn split_by_lengths<T>(
    mut slice: &mut [T],
    lengths: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = &mut [T]> {
    lengths.into_iter().map(move |length| {
        let part;
        (part, slice) = std::mem::take(&mut slice).split_at_mut(length);
        part
    })
}

/// Like [`split_by_lengths`], with the offset of each part.
pub(crate) fn split_with_offsets<T>(
    slice: &mut [T],
    lengths: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = (usize, &mut [T])> {
    let mut end = 0;
    split_by_lengths(slice, lengths).map(move |part| {
        end += part.len();
        (end - part.len(), part)
    })
}
