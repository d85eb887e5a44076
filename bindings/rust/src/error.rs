//! The C statuses as Rust errors.

use crate::sys;
use std::{ffi::CStr, fmt};

/// One of the `DK_ERROR_` statuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    Shape,
    Dtype,
    Device,
    Value,
    Unsupported,
    Workspace,
    Fallback,
    Launch,
    Memory,
    Internal,
}

/// Why a call was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

pub(crate) fn check(status: i32) -> Result<()> {
    let kind = match status {
        sys::DK_OK => return Ok(()),
        sys::DK_ERROR_SHAPE => ErrorKind::Shape,
        sys::DK_ERROR_DTYPE => ErrorKind::Dtype,
        sys::DK_ERROR_DEVICE => ErrorKind::Device,
        sys::DK_ERROR_VALUE => ErrorKind::Value,
        sys::DK_ERROR_UNSUPPORTED => ErrorKind::Unsupported,
        sys::DK_ERROR_WORKSPACE => ErrorKind::Workspace,
        sys::DK_ERROR_FALLBACK => ErrorKind::Fallback,
        sys::DK_ERROR_LAUNCH => ErrorKind::Launch,
        sys::DK_ERROR_MEMORY => ErrorKind::Memory,
        _ => ErrorKind::Internal,
    };
    // SAFETY: the message lasts until this thread's next call.
    Err(Error::new(kind, unsafe { CStr::from_ptr(sys::dk_last_error()) }.to_string_lossy()))
}
