//! Thread pools that run tasks while the calling thread runs Python code, or waits without the GIL.
//!
//! Rayon's global pool is never used, because a forked child would inherit it without its threads.
//! Each call leases a pool exclusively, so that concurrent calls do not block each other.

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// The maximum number of pools that are cached between calls.
const MAX_IDLE_POOLS: usize = 8;

/// The stack of a thread, and a margin for its first allocations.
const THREAD_BYTES: usize = 4 << 20;

/// The interval at which a blocked caller checks for signals such as Ctrl-C.
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Cached pools, each with the id of the process that created it. The mutex is locked only under
/// the GIL, which `os.fork` holds, so a forked child never inherits it in the locked state.
static IDLE_POOLS: Mutex<Vec<(u32, ThreadPool)>> = Mutex::new(Vec::new());

/// Exclusive use of a thread pool, which returns to [`IDLE_POOLS`] on drop.
pub struct PoolLease<'py> {
    /// Guarantees that the GIL is held on drop.
    _gil_token: Python<'py>,
    pool: Option<(u32, ThreadPool)>,
}

impl<'py> PoolLease<'py> {
    pub fn new(py: Python<'py>, thread_count: usize) -> PyResult<Self> {
        let thread_count = chaincrf::limit_thread_count(thread_count);
        let mut idle_pools = IDLE_POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        let process_id = std::process::id();
        // Leak the pools inherited from a parent process. Dropping one would take locks that the
        // parent's threads, which do not exist here, may have held at the fork.
        idle_pools
            .extract_if(.., |(owner_id, _)| *owner_id != process_id)
            .for_each(std::mem::forget);
        let cached_index =
            idle_pools.iter().position(|(_, pool)| pool.current_num_threads() == thread_count);
        let pool = match cached_index {
            Some(index) => idle_pools.remove(index).1,
            None => {
                crate::convert::check_memory(thread_count * THREAD_BYTES)?;
                // Without a handler, a panic aborts the process. With one, it only disconnects the
                // task's channel.
                let builder =
                    ThreadPoolBuilder::new().num_threads(thread_count).panic_handler(drop);
                builder.build().map_err(|error| {
                    PyRuntimeError::new_err(format!("cannot start {thread_count} threads: {error}"))
                })?
            }
        };
        Ok(Self { _gil_token: py, pool: Some((process_id, pool)) })
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> TaskHandle<T> {
        let (sender, receiver) = channel();
        if let Some((_, pool)) = &self.pool {
            pool.spawn(move || _ = sender.send(task()));
        }
        TaskHandle { receiver, result: None }
    }

    /// Drops the pool instead of caching it. Its threads exit when their tasks finish.
    pub fn discard_pool(mut self) {
        self.pool = None;
    }
}

impl Drop for PoolLease<'_> {
    fn drop(&mut self) {
        let mut idle_pools = IDLE_POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        if idle_pools.len() == MAX_IDLE_POOLS {
            idle_pools.remove(0);
        }
        idle_pools.extend(self.pool.take());
    }
}

/// A handle to the result of a spawned task.
pub struct TaskHandle<T> {
    receiver: Receiver<T>,
    result: Option<T>,
}

impl<T: Send> TaskHandle<T> {
    /// Returns a handle that is already finished.
    pub fn from_result(result: T) -> Self {
        Self { receiver: channel().1, result: Some(result) }
    }

    pub fn is_finished(&mut self) -> bool {
        self.result = self.result.take().or_else(|| self.receiver.try_recv().ok());
        self.result.is_some()
    }

    pub fn join(mut self, py: Python<'_>) -> PyResult<T> {
        let result = if self.is_finished() {
            self.result
        } else {
            receive_interruptibly(py, &mut self.receiver)?
        };
        result.ok_or_else(|| PyRuntimeError::new_err("a chaincrf thread panicked"))
    }
}

/// Waits for the next message with the GIL released. Returns `None` if the channel is
/// disconnected, and an error if a Python signal handler raises an exception.
pub fn receive_interruptibly<T: Send>(
    py: Python<'_>,
    receiver: &mut Receiver<T>,
) -> PyResult<Option<T>> {
    loop {
        py.check_signals()?;
        let receiver = &mut *receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL)) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return Ok(received.ok()),
        }
    }
}

/// Runs `task`, which may use rayon, on a pool of `thread_count` threads, and returns its result.
pub fn run_on_pool<T: Send + 'static>(
    py: Python<'_>,
    thread_count: usize,
    task: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    PoolLease::new(py, thread_count)?.spawn(task).join(py)
}
