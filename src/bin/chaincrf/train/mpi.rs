//! `chaincrf train --mpi`

use chaincrf::Communicator;

use crate::error::{CliError, CliResult};

/// Runs `train_model` as one rank of an MPI job. An error on any rank aborts the whole job.
#[cfg(feature = "mpi")]
pub fn run_as_rank(train_model: impl FnOnce(Communicator) -> CliResult) -> CliResult {
    let mpi_environment = chaincrf::MpiEnvironment::initialise()?;
    // Unwinding would finalise MPI, which deadlocks while other ranks are waiting for this one.
    let (communicator, panic_exit_code) = (mpi_environment.get_communicator(), 101);
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| train_model(communicator))) {
        Ok(result @ (Ok(()) | Err(CliError::Interrupted))) => result,
        Ok(Err(error)) => {
            let is_usage_error = error.is_usage_error();
            let _ = error.report_error();
            // The launcher discards unforwarded output on abort, so allow time to forward the
            // message.
            std::thread::sleep(std::time::Duration::from_millis(200));
            mpi_environment.abort(if is_usage_error { 2 } else { 1 })
        }
        Err(_) => mpi_environment.abort(panic_exit_code),
    }
}

#[cfg(not(feature = "mpi"))]
pub fn run_as_rank(_: impl FnOnce(Communicator) -> CliResult) -> CliResult {
    Err(CliError::from_invalid_flag(
        "mpi",
        "this build has no MPI support; build with `--features mpi`",
    ))
}
