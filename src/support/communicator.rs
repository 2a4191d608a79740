//! The MPI ranks of a job, and their collective operations.
//!
//! Every rank must make the same calls in the same order, from the thread that initialised MPI.
//! With a single rank, each call returns immediately.

use bytemuck::Pod;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// The rank of this process and the number of ranks in its job. The default is a single process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Communicator {
    rank: usize,
    rank_count: usize,
    local_rank: usize,
    local_rank_count: usize,
}

impl Default for Communicator {
    fn default() -> Self {
        Self { rank: 0, rank_count: 1, local_rank: 0, local_rank_count: 1 }
    }
}

/// The operator of a reduction across ranks.
#[derive(Clone, Copy)]
pub(crate) enum ReduceOp {
    Sum,
    Max,
    Or,
}

impl Communicator {
    /// Returns the 0-based rank of this process.
    pub fn get_rank(self) -> usize {
        self.rank
    }

    /// Returns the number of ranks.
    pub fn get_rank_count(self) -> usize {
        self.rank_count
    }

    /// Returns the index of this rank among those on its machine, and the number of those ranks.
    pub fn get_local_rank_and_count(self) -> (usize, usize) {
        (self.local_rank, self.local_rank_count)
    }

    /// Returns the number of threads for this rank: the machine's CPU count, or its CPU quota,
    /// divided by the number of local ranks and capped by the parallelism available to the process.
    pub fn get_thread_count(self) -> usize {
        let available_count = std::thread::available_parallelism().map_or(1, usize::from);
        let refresh_kind = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let cpu_count = System::new_with_specifics(refresh_kind)
            .map_or(available_count, |system| system.cpus().len());
        let quota = super::cgroup::read_cpu_quota("/".as_ref()).unwrap_or(cpu_count);
        (cpu_count.min(quota) / self.local_rank_count).clamp(1, available_count)
    }

    /// Replaces each element of `values` with its reduction by `operation` across all ranks.
    pub(crate) fn all_reduce<T: transport::Reducible>(self, operation: ReduceOp, values: &mut [T]) {
        if self.rank_count > 1 {
            transport::all_reduce(operation, values);
        }
    }

    pub(crate) fn all_reduce_sum<T: transport::Reducible>(self, mut value: T) -> T {
        self.all_reduce(ReduceOp::Sum, std::slice::from_mut(&mut value));
        value
    }

    /// Returns the wrapping sum of `value` across all ranks. MPI leaves overflow unspecified, so
    /// the high and low 32 bits are summed separately.
    pub(crate) fn all_reduce_wrapping_sum(self, value: u64) -> u64 {
        (self.all_reduce_sum(value >> 32) << 32)
            .wrapping_add(self.all_reduce_sum(value & 0xffff_ffff))
    }

    pub(crate) fn all_reduce_max<T: transport::Reducible>(self, mut value: T) -> T {
        self.all_reduce(ReduceOp::Max, std::slice::from_mut(&mut value));
        value
    }

    pub(crate) fn all_reduce_any(self, value: bool) -> bool {
        self.all_reduce_max(u64::from(value)) == 1
    }

    /// Broadcasts `values` from `rank` to all ranks.
    pub(crate) fn broadcast_slice<T: Pod>(self, rank: usize, values: &mut [T]) {
        if self.rank_count > 1 {
            transport::broadcast(rank, bytemuck::cast_slice_mut(values));
        }
    }

    /// Returns the `value` of rank 0.
    pub(crate) fn broadcast_from_root<T: Pod>(self, mut value: T) -> T {
        self.broadcast_slice(0, std::slice::from_mut(&mut value));
        value
    }
}

#[cfg(feature = "mpi")]
pub use transport::MpiEnvironment;

#[cfg(feature = "mpi")]
mod transport {
    use mpi::collective::SystemOperation;
    use mpi::environment::Universe;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator as _, CommunicatorCollectives, Equivalence, Root};

    use super::{Communicator, ReduceOp};
    use crate::{Error, Result};

    /// The maximum size of one message. It bounds the send buffer that a reduction allocates.
    const MAX_MESSAGE_BYTES: usize = 4 << 20;

    pub(crate) trait Reducible: Equivalence + Copy {}
    impl<T: Equivalence + Copy> Reducible for T {}

    /// An initialised MPI environment. Dropping it finalises MPI, which waits for the other ranks.
    pub struct MpiEnvironment {
        _universe: Universe,
        communicator: Communicator,
    }

    impl MpiEnvironment {
        /// Initialises MPI, which is allowed once per process. Use the communicator only from the
        /// calling thread.
        pub fn initialise() -> Result<Self> {
            let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
                .ok_or_else(|| Error::data("MPI is already initialised"))?;
            let world = universe.world();
            let local_ranks = world.split_shared(world.rank());
            let [rank, rank_count, local_rank, local_rank_count] =
                [world.rank(), world.size(), local_ranks.rank(), local_ranks.size()]
                    .map(|value| value as usize);
            Ok(Self {
                _universe: universe,
                communicator: Communicator { rank, rank_count, local_rank, local_rank_count },
            })
        }

        /// Returns the communicator of all ranks in the job.
        pub fn get_communicator(&self) -> Communicator {
            self.communicator
        }

        /// Terminates all ranks with the exit code `status`. After a failure on this rank, the
        /// others would otherwise block in their next collective operation.
        pub fn abort(self, status: u8) -> ! {
            SimpleCommunicator::world().abort(status.into())
        }
    }

    pub(super) fn all_reduce<T: Reducible>(operation: ReduceOp, values: &mut [T]) {
        let operation = match operation {
            ReduceOp::Sum => SystemOperation::sum(),
            ReduceOp::Max => SystemOperation::max(),
            ReduceOp::Or => SystemOperation::bitwise_or(),
        };
        let mut send_buffer = Vec::new();
        for values in values.chunks_mut(MAX_MESSAGE_BYTES / size_of::<T>()) {
            values.clone_into(&mut send_buffer);
            SimpleCommunicator::world().all_reduce_into(&send_buffer[..], values, operation);
        }
    }

    pub(super) fn broadcast(rank: usize, bytes: &mut [u8]) {
        for bytes in bytes.chunks_mut(MAX_MESSAGE_BYTES) {
            SimpleCommunicator::world().process_at_rank(rank as i32).broadcast_into(bytes);
        }
    }
}

/// Stubs for builds without MPI, in which there is only one rank.
#[cfg(not(feature = "mpi"))]
mod transport {
    pub(crate) trait Reducible: Copy {}
    impl<T: Copy> Reducible for T {}

    pub(super) fn all_reduce<T>(_: super::ReduceOp, _: &mut [T]) {}

    pub(super) fn broadcast(_: usize, _: &mut [u8]) {}
}
