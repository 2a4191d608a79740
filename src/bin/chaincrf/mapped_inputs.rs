//! Detects that another program has overwritten a memory-mapped input, and exits with an error.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use chaincrf::Error;

use crate::error::print_to_stderr;

/// A compiled corpus that is in use.
struct WatchedFile {
    path: PathBuf,
    /// The open file, which a rename over `path` does not affect.
    file: File,
    trailer: (u64, [u8; 8]),
}

static WATCHED_CORPUS: Mutex<Option<WatchedFile>> = Mutex::new(None);

/// Returns the offset and the value of the checksum with which a compiled corpus ends.
fn read_trailer(mut file: &File) -> io::Result<(u64, [u8; 8])> {
    let (offset, mut checksum) = (file.seek(SeekFrom::End(-8))?, [0; 8]);
    file.read_exact(&mut checksum).map(|()| (offset, checksum))
}

/// Records the compiled corpus at `path` for [`exit_if_corpus_changed`].
pub fn watch_corpus(path: &Path) -> Result<(), Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    let trailer = read_trailer(&file).map_err(Error::io(path))?;
    if let Ok(mut watched) = WATCHED_CORPUS.lock() {
        *watched = Some(WatchedFile { path: path.into(), file, trailer });
    }
    // New contents have not been validated, so their ids can fail a bounds check.
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        exit_if_corpus_changed();
        previous_hook(info);
    }));
    Ok(())
}

/// Exits with status 1 if the watched corpus was truncated or overwritten in place.
pub fn exit_if_corpus_changed() {
    if let Ok(watched) = WATCHED_CORPUS.lock()
        && let Some(WatchedFile { path, file, trailer }) = &*watched
        && read_trailer(file).ok().as_ref() != Some(trailer)
    {
        exit_with_error(&path.display().to_string());
    }
}

fn exit_with_error(name: &str) -> ! {
    print_to_stderr(format_args!(
        "error: {name}: the file was truncated or overwritten, or became unreadable, while in use"
    ));
    signal_hook::low_level::exit(1)
}

/// Makes an access past the end of a truncated file an error that names the file.
#[cfg(unix)]
pub fn install_bus_error_handler() {
    extern "C" fn handle_bus_error(
        _: libc::c_int,
        info: *mut libc::siginfo_t,
        _: *mut libc::c_void,
    ) {
        // Only the first faulting thread reports the error.
        static REPORT_LOCK: Mutex<()> = Mutex::new(());
        let _guard = REPORT_LOCK.lock();
        // SAFETY: with `SA_SIGINFO` the kernel passes a valid `siginfo_t`, and SIGBUS sets its
        // address.
        let address = unsafe { (*info).si_addr() }.addr();
        exit_with_error(&find_mapped_path(address).unwrap_or_else(|| "a mapped input".into()));
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO`
    // requires. It may allocate, because the signal is raised synchronously by an access to a mapped
    // file, which the allocator never makes. It does not return.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (handle_bus_error as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
}

/// Other systems do not allow a mapped file to be truncated.
#[cfg(not(unix))]
pub fn install_bus_error_handler() {}

/// Returns the path of the file that is mapped at `address`. Only Linux provides it.
#[cfg(unix)]
fn find_mapped_path(address: usize) -> Option<String> {
    String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?).lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(line[line.find('/').filter(|_| range.contains(&address))?..].into())
    })
}
