//! The types of input, and checked conversions of C pointers.

use std::ffi::c_char;

use crate::error::{CallError, CallResult, Status};

/// `length` bytes at `data`. Input needs no terminator, and `data` may be null if `length` is 0.
/// A string that the library returns is also NUL-terminated.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ByteString {
    /// The first byte.
    pub data: *const c_char,
    /// The number of bytes, without a terminator.
    pub length: usize,
}

/// One attribute of a token.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Attribute {
    /// The name, without escapes.
    pub name: ByteString,
    /// The multiplier of the attribute's weights; 1 for a binary attribute.
    pub value: f32,
}

impl ByteString {
    /// Points to `bytes`, whose last byte is the terminator.
    pub(crate) fn from_terminated(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), length: bytes.len() - 1 }
    }

    /// # Safety
    ///
    /// As for [`borrow_slice`].
    #[inline]
    pub(crate) unsafe fn borrow_bytes<'a>(self, name: &str) -> CallResult<&'a [u8]> {
        // SAFETY: the caller guarantees `data` and `length`.
        unsafe { borrow_slice(name, self.data.cast(), self.length) }
    }
}

#[cold]
pub(crate) fn make_argument_error(name: &str, problem: &str) -> CallError {
    CallError(Status::InvalidArgument, format!("{name} {problem}"))
}

/// Fails if `reference`, which is the argument `name`, was a null pointer.
#[inline]
pub(crate) fn require_pointer<T>(name: &str, reference: Option<T>) -> CallResult<T> {
    reference.ok_or_else(|| make_argument_error(name, "is null"))
}

/// Borrows the array argument `name`, which may be null if `length` is 0.
///
/// # Safety
///
/// Unless it is null, `data` must point to `length` values that do not change during `'a`.
#[inline]
pub(crate) unsafe fn borrow_slice<'a, T>(
    name: &str,
    data: *const T,
    length: usize,
) -> CallResult<&'a [T]> {
    match length {
        0 => Ok(&[]),
        _ if data.is_null() => Err(make_argument_error(name, "is null, but its length is not 0")),
        _ if length > isize::MAX as usize / size_of::<T>() => {
            Err(make_argument_error(name, "has a length that exceeds the address space"))
        }
        // SAFETY: the caller guarantees the values, and `data` and the size were checked above.
        _ => Ok(unsafe { std::slice::from_raw_parts(data, length) }),
    }
}
