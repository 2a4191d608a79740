//! Converts errors and panics to a status code and a per-thread message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use chaincrf::Error;

/// The outcome of a call. After a failure, `chaincrf_get_last_error` has the cause.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// Success.
    Ok = 0,
    /// A required pointer is null, or a size or a flag is invalid.
    InvalidArgument = 1,
    /// A file cannot be read.
    IoError = 2,
    /// The model is damaged, or the input does not match it or exceeds a limit.
    InvalidData = 3,
    /// The model or the sequence does not fit in memory.
    OutOfMemory = 4,
    /// A bug in the library. The handles remain valid.
    InternalError = 5,
}

pub(crate) struct CallError(pub Status, pub String);

pub(crate) type CallResult<T = ()> = Result<T, CallError>;

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Io { source, .. } if source.kind() != ErrorKind::OutOfMemory => Status::IoError,
            Error::Io { .. } | Error::OutOfMemory(_) => Status::OutOfMemory,
            _ => Status::InvalidData,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `operation`, and converts its error or its panic to a status.
#[inline]
pub(crate) fn run_guarded(operation: impl FnOnce() -> CallResult) -> Status {
    let result = catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(CallError(Status::InternalError, format!("internal error: {message}")))
    });
    let Err(CallError(status, message)) = result else { return Status::Ok };
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // The variable is unavailable in the destructors that run when a thread exits.
    let _ = LAST_ERROR.try_with(|last_error| last_error.replace(message));
    status
}

/// Returns the UTF-8 message of this thread's latest failed call, or "" if there is none. It is
/// valid until this thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn chaincrf_get_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last_error| last_error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_becomes_internal_error() {
        assert_eq!(run_guarded(|| panic!("index 7")), Status::InternalError);
        assert_eq!(LAST_ERROR.take().to_str(), Ok("internal error: index 7"));
    }
}
