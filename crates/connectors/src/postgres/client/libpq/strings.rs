//! Converts between Rust strings and libpq's C strings.
//!
//! Invariant: a string from libpq is copied, so no reference outlives its owner.

use std::ffi::{CStr, CString, c_char};

use nightload_core::{Error, Result};

pub fn to_c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::failed("PostgreSQL cannot take text that contains a NUL character"))
}

/// # Safety
///
/// `pointer` is NULL, or points to a NUL-terminated string that is valid during the call.
pub unsafe fn copy_c_string(pointer: *const c_char) -> Option<String> {
    // SAFETY: the pointer is not NULL, and the caller guarantees the rest.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}
