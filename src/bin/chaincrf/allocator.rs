//! A wrapper of the system allocator that reports a failed allocation and exits with status 1,
//! instead of aborting. The Python package links it too, and enables it only to run the command.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

struct ExitOnFailureAllocator;

#[global_allocator]
static ALLOCATOR: ExitOnFailureAllocator = ExitOnFailureAllocator;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

pub fn enable_exit_on_failure() {
    IS_ENABLED.store(true, Ordering::Relaxed);
}

#[inline]
fn exit_if_null(pointer: *mut u8, byte_count: usize) -> *mut u8 {
    if pointer.is_null() && IS_ENABLED.load(Ordering::Relaxed) {
        // Standard error is unbuffered, so this write does not allocate.
        let _ =
            writeln!(io::stderr(), "error: out of memory: failed to allocate {byte_count} bytes");
        std::process::exit(1);
    }
    pointer
}

// SAFETY: every method forwards its arguments unchanged to `System`, and none unwinds.
unsafe impl GlobalAlloc for ExitOnFailureAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the `GlobalAlloc` contract.
        exit_if_null(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the `GlobalAlloc` contract.
        exit_if_null(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, byte_count: usize) -> *mut u8 {
        // SAFETY: the caller upholds the `GlobalAlloc` contract, and `System` allocated `pointer`.
        exit_if_null(unsafe { System.realloc(pointer, layout, byte_count) }, byte_count)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the `GlobalAlloc` contract, and `System` allocated `pointer`.
        unsafe { System.dealloc(pointer, layout) }
    }
}
