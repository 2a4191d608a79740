//! Skips the GPU tests on a machine without an adapter.

use std::io::Write;

use chaincrf::{Error, Result};

/// Returns the backend, or an empty vector if it failed to open. Panics instead if
/// `CHAINCRF_REQUIRE_GPU` is set.
pub fn unwrap_or_skip<B>(opened: Result<B>) -> Vec<B> {
    Vec::from_iter(unwrap_if_available(opened, std::env::var_os("CHAINCRF_REQUIRE_GPU").is_some()))
}

fn unwrap_if_available<B>(opened: Result<B>, required: bool) -> Option<B> {
    let report_skip = |error: &Error| {
        assert!(!required, "CHAINCRF_REQUIRE_GPU is set, but: {error}");
        let thread = std::thread::current();
        // The test harness captures `eprintln!` output and discards it if the test passes.
        let _ = writeln!(std::io::stderr(), "SKIPPED {}: {error}", thread.name().unwrap_or(""));
    };
    opened.inspect_err(report_skip).ok()
}

#[test]
#[should_panic = "CHAINCRF_REQUIRE_GPU is set"]
fn missing_adapter_panics_when_gpu_is_required() {
    assert_eq!(unwrap_or_skip(Ok("an adapter")), ["an adapter"]);
    unwrap_if_available::<()>(Err(Error::Device("no adapter".into())), true);
}
