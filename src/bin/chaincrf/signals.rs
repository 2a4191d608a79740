//! Signals that ask training to stop, save its model and then terminate.

use std::ffi::c_int;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::emulate_default_handler;

/// The number of the signal by which the process must terminate, or 0.
static PENDING_SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

static ARE_HANDLERS_ENABLED: AtomicBool = AtomicBool::new(true);

/// Makes [`install_stop_handlers`] do nothing, for a process whose signals belong to another program.
pub fn disable_stop_handlers() {
    ARE_HANDLERS_ENABLED.store(false, Ordering::Relaxed);
}

/// Makes SIGINT, SIGTERM and SIGHUP request a stop, unless they were ignored at start-up. Only a
/// second Ctrl-C terminates the process at once. If installation fails, a signal keeps its default
/// action.
pub fn install_stop_handlers() {
    if ARE_HANDLERS_ENABLED.load(Ordering::Relaxed) {
        register_handlers();
    }
}

#[cfg(unix)]
fn register_handlers() {
    use std::time::{Duration, Instant};

    /// A wrapper such as `timeout` delivers one signal twice in quick succession.
    const MIN_REPEAT_INTERVAL: Duration = Duration::from_millis(500);

    let stop_signals = [SIGINT, SIGTERM, libc::SIGHUP].into_iter().filter(|&it| !is_ignored(it));
    let Ok(mut signals) = signal_hook::iterator::Signals::new(None::<c_int>) else { return };
    let handle = signals.handle();
    let receive_signals = move || {
        let mut first_interrupt_time = None;
        for signal in signals.forever() {
            if signal == SIGINT
                && first_interrupt_time.get_or_insert_with(Instant::now).elapsed()
                    >= MIN_REPEAT_INTERVAL
            {
                let _ = emulate_default_handler(SIGINT);
            }
            if PENDING_SIGNAL.swap(signal as usize, Ordering::Relaxed) == 0 {
                let hint = match signal {
                    SIGINT => "; press Ctrl-C again to quit without saving",
                    _ => "",
                };
                crate::error::print_to_stderr(format_args!(
                    "\nstopping after this iteration{hint}"
                ));
            }
        }
    };
    if std::thread::Builder::new().stack_size(128 << 10).spawn(receive_signals).is_ok() {
        stop_signals.for_each(|signal| _ = handle.add_signal(signal));
    }
}

#[cfg(not(unix))]
fn register_handlers() {
    use signal_hook::flag;

    let has_interrupt = Arc::default();
    let _ = flag::register_conditional_default(SIGINT, Arc::clone(&has_interrupt));
    let _ = flag::register(SIGINT, has_interrupt);
    for signal in [SIGINT, SIGTERM] {
        let _ = flag::register_usize(signal, Arc::clone(&PENDING_SIGNAL), signal as usize);
    }
}

#[cfg(unix)]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`. With a null second argument, the call only writes
    // the current action to the live value that the third points to.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns whether a signal has requested a stop.
pub fn is_stop_requested() -> bool {
    PENDING_SIGNAL.load(Ordering::Relaxed) != 0
}

/// Makes the process exit normally if the request to stop was a SIGINT.
pub fn discard_pending_interrupt() {
    let _ =
        PENDING_SIGNAL.compare_exchange(SIGINT as usize, 0, Ordering::Relaxed, Ordering::Relaxed);
}

/// Terminates the process by the signal that requested a stop, if there was one. A shell ends a
/// loop only if its child was terminated by the signal.
pub fn raise_pending_signal() {
    if let signal @ 1.. = PENDING_SIGNAL.load(Ordering::Relaxed) {
        let _ = io::stdout().flush();
        let _ = emulate_default_handler(signal as c_int);
    }
}
