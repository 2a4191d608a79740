//! Parallel tagging of a file in constant memory, with output in input order.
//!
//! Each thread takes the next block of sequences, tags it into a private buffer, and writes the
//! buffer once all earlier blocks are written. A thread therefore holds at most one block, and a
//! sequence from a pipe is output as soon as it is complete.

use std::io::{self, Write};
use std::mem::DropGuard;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use super::printer::get_trailing_markers;
use super::{Printer, Request, Scorer, TaggedSequence, Tagger};
use crate::corpus::{Batch, Block, Gold, ReadOptions, Reader};
use crate::eval::Report;
use crate::support::sync::lock_ignoring_poison;
use crate::{Error, Result};

/// The path in the [`Error::Io`] that reports a failed write to a stream's output.
pub const OUTPUT_PATH: &str = "<output>";

/// The size of a block of input for a backend, which has a fixed cost for each call.
const BACKEND_BLOCK_BYTES: usize = 512 << 10;
/// Bounds the memory for the marginals of a block.
const MAX_BLOCK_BYTES_TIMES_LABELS: usize = 32 << 20;

/// A buffer that reaches this size is flushed before its block is complete, because the size of an
/// n-best list has no useful bound.
const FLUSH_THRESHOLD_BYTES: usize = 4 << 20;

pub(super) fn make_output_error(error: io::Error) -> Error {
    Error::io(Path::new(OUTPUT_PATH))(error)
}

/// A block of input, or `None` at the end of the input.
pub(super) type BlockMessage = Option<Result<Block>>;

/// Spawns a thread that reads up to `max_blocks` blocks ahead. The thread is never joined, so an
/// error is reported even while it is blocked on a pipe. Sending `None` through the returned sender
/// wakes the receiver.
pub(super) fn spawn_reader(
    reader: Reader,
    max_blocks: usize,
) -> Result<(SyncSender<BlockMessage>, Receiver<BlockMessage>)> {
    let (sender, receiver) = sync_channel(max_blocks);
    let (waker, path) = (sender.clone(), reader.get_path().to_owned());
    let read_blocks =
        move || reader.map(Some).chain([None]).try_for_each(|block| sender.send(block).ok());
    thread::Builder::new().spawn(read_blocks).map_err(Error::io(&path))?;
    Ok((waker, receiver))
}

/// Writes the output of concurrently processed blocks in block order.
pub(super) struct OrderedWriter<'a> {
    state: Mutex<WriterState<'a>>,
    state_changed: Condvar,
}

struct WriterState<'a> {
    out: &'a mut (dyn Write + Send),
    next_block_index: usize,
    is_cancelled: bool,
}

impl<'a> OrderedWriter<'a> {
    pub(super) fn new(out: &'a mut (dyn Write + Send)) -> Self {
        Self {
            state: Mutex::new(WriterState { out, next_block_index: 0, is_cancelled: false }),
            state_changed: Condvar::new(),
        }
    }

    fn cancel(&self) {
        lock_ignoring_poison(&self.state).is_cancelled = true;
        self.state_changed.notify_all();
    }
}

/// The interface of [`OrderedWriter`], which erases the lifetime of its output.
trait OrderedWrite: Sync {
    /// Waits until all blocks before `block_index` are written, then writes `bytes`. If `is_last`
    /// is set, advances to the next block. Returns `false` without writing if the stream is
    /// cancelled.
    fn write_block(&self, block_index: usize, bytes: &[u8], is_last: bool) -> io::Result<bool>;
}

impl OrderedWrite for OrderedWriter<'_> {
    fn write_block(&self, block_index: usize, bytes: &[u8], is_last: bool) -> io::Result<bool> {
        let wait_result =
            self.state_changed.wait_while(lock_ignoring_poison(&self.state), |state| {
                !state.is_cancelled && state.next_block_index != block_index
            });
        let mut state = wait_result.unwrap_or_else(PoisonError::into_inner);
        if state.is_cancelled {
            return Ok(false);
        }
        state.out.write_all(bytes)?;
        state.out.flush()?;
        if is_last {
            state.next_block_index += 1;
            self.state_changed.notify_all();
        }
        Ok(true)
    }
}

/// The buffered output that a [`Printer`] writes to.
pub struct Sink<'a> {
    buffer: Vec<u8>,
    block_index: usize,
    writer: &'a dyn OrderedWrite,
    /// Whether an earlier block has failed, in which case this block's output is discarded.
    is_cancelled: bool,
}

impl<'a> Sink<'a> {
    pub(super) fn new(writer: &'a OrderedWriter<'_>) -> Self {
        Self { buffer: Vec::new(), block_index: 0, writer, is_cancelled: false }
    }

    fn flush_buffer(&mut self, is_last: bool) -> io::Result<()> {
        let write_result = self.writer.write_block(self.block_index, &self.buffer, is_last);
        self.buffer.clear();
        self.is_cancelled = !write_result?;
        self.block_index += usize::from(is_last);
        if self.is_cancelled { Err(io::Error::other("an earlier block failed")) } else { Ok(()) }
    }

    pub(super) fn print_sequence(
        &mut self,
        printer: &mut impl Printer,
        tagged: &TaggedSequence<'_>,
    ) -> Result<()> {
        let marker_result = tagged
            .leading_markers
            .iter()
            .try_for_each(|&marker| printer.print_marker(marker, self));
        marker_result.and_then(|()| printer.print_sequence(tagged, self)).map_err(make_output_error)
    }

    /// Prints the trailing markers of `batch`, and writes the rest of the block's output.
    pub(super) fn finish_block(&mut self, printer: &mut impl Printer, batch: &Batch) -> Result<()> {
        let marker_result =
            get_trailing_markers(batch).try_for_each(|marker| printer.print_marker(marker, self));
        marker_result.and_then(|()| self.flush_buffer(true)).map_err(make_output_error)
    }
}

impl Write for Sink<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() < FLUSH_THRESHOLD_BYTES { Ok(()) } else { self.flush_buffer(false) }
    }

    /// Does nothing: the stream flushes after every block.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tagger {
    /// Opens a file to tag with this model; `-` is standard input.
    pub fn open_reader(&self, path: impl AsRef<Path>, options: &ReadOptions) -> Result<Reader> {
        Reader::open(path, self.get_model().get_vocabulary(), options)
    }

    /// Decodes every sequence of `reader` with `request` and prints the results to `out`, using as
    /// many threads as the current rayon pool has. Returns each thread's clone of `printer`.
    pub fn stream<P: Printer>(
        &self,
        mut reader: Reader,
        request: &Request,
        printer: P,
        mut out: impl Write + Send,
    ) -> Result<Vec<P>> {
        let (request, writer) = (request.normalise()?, OrderedWriter::new(&mut out));
        if let Some(decoder) = &self.backend_decoder {
            decoder.check_request(&request)?;
            let label_count = if request.marginals { self.get_label_names().len() } else { 1 };
            reader.set_block_bytes(
                BACKEND_BLOCK_BYTES.min(MAX_BLOCK_BYTES_TIMES_LABELS / label_count),
            );
        }
        let thread_count = rayon::current_num_threads();
        if thread_count == 1 {
            let blocks = Mutex::new(reader.enumerate());
            return Ok(vec![self.run_worker(&blocks, &request, printer, &writer, None)?]);
        }
        let (waker, receiver) = spawn_reader(reader, 2 * thread_count)?;
        let blocks = Mutex::new(receiver.into_iter().map_while(|block| block).fuse().enumerate());
        let run = |printer| self.run_worker(&blocks, &request, printer, &writer, Some(&waker));
        thread::scope(|scope| {
            // If a thread cannot be spawned, the threads already running process all blocks.
            let spawn_worker =
                |printer| thread::Builder::new().spawn_scoped(scope, move || run(printer));
            let handles: Vec<_> =
                (1..thread_count).map_while(|_| spawn_worker(printer.clone()).ok()).collect();
            let local_result = run(printer);
            let join = |handle: thread::ScopedJoinHandle<'_, _>| {
                handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            handles.into_iter().map(join).chain([local_result]).collect()
        })
    }

    /// Processes blocks on one thread until the input ends. Among all threads, only the one with
    /// the first error in input order returns an error.
    fn run_worker<P: Printer>(
        &self,
        blocks: &Mutex<impl Iterator<Item = (usize, Result<Block>)>>,
        request: &Request,
        mut printer: P,
        writer: &OrderedWriter<'_>,
        waker: Option<&SyncSender<BlockMessage>>,
    ) -> Result<P> {
        // Cancels the other threads if this one exits with an error or a panic.
        let cancel_guard = DropGuard::new(writer, |writer| {
            writer.cancel();
            // If the channel is full, no receiver is blocked on it.
            let _ = waker.map(|waker| waker.try_send(None));
        });
        let mut sink = Sink::new(writer);
        let next_block = || blocks.lock().ok()?.next();
        let result = self.with_worker(|batch, worker| {
            while let Some((block_index, block)) = next_block() {
                sink.block_index = block_index;
                batch.parse(&block?)?;
                self.decode_each(worker, batch, request, |tagged| {
                    sink.print_sequence(&mut printer, &tagged)
                })?;
                sink.finish_block(&mut printer, batch)?;
            }
            Ok(())
        });
        if result.is_ok() {
            DropGuard::dismiss(cancel_guard);
        } else if !sink.is_cancelled {
            // Write the output that precedes the error. This waits for earlier blocks, so an error
            // in one of them takes precedence.
            let _ = sink.flush_buffer(false);
        }
        match result {
            Err(error) if !sink.is_cancelled => Err(error),
            _ => Ok(printer),
        }
    }

    /// Evaluates the best paths of a labelled file. A gold label that is not in the model counts as
    /// a misclassified token.
    pub fn evaluate(&self, path: impl AsRef<Path>, options: &ReadOptions) -> Result<Report> {
        let reader =
            self.open_reader(path, &ReadOptions { gold: Gold::Required, ..options.clone() })?;
        let scorer = Scorer::from_tagger(self);
        Ok(Scorer::build_report(&self.stream(reader, &Request::default(), scorer, io::sink())?))
    }
}
