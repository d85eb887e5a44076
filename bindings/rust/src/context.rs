//! How calls run: their back end, stream and workspace.

use crate::{error::check, sys, Error, ErrorKind, Result};
use std::ffi::{c_void, CString};

#[derive(Clone, Copy)]
#[repr(C, align(256))]
struct Block([u8; sys::DK_WORKSPACE_ALIGNMENT]);

/// Keep one for each thread. The default is for host tensors, and grows its own workspace.
#[derive(Default)]
pub struct Context {
    call: sys::dk_call,
    on_device: bool,
    backend: Option<CString>,
    blocks: Vec<Block>,
    needed: usize,
}

// SAFETY: it points to its own memory, or to what the caller of `cuda` lent it.
unsafe impl Send for Context {}

impl Context {
    /// For CUDA tensors. `error_flag` may be null. If the workspace is too small, a call fails with
    /// [`ErrorKind::Workspace`], and [`workspace_needed`](Self::workspace_needed) has the size.
    ///
    /// # Safety
    /// The three pointers must be as `dk_call` describes them, and stay so while work is under way.
    /// The work on a [`State`](crate::State) must be ordered, as it is on one stream.
    pub unsafe fn cuda(
        stream: *mut c_void,
        workspace: *mut c_void,
        workspace_bytes: usize,
        error_flag: *mut i32,
    ) -> Self {
        let call =
            sys::dk_call { stream, workspace, workspace_bytes, error_flag, ..Default::default() };
        Self { call, on_device: true, ..Default::default() }
    }

    /// Requests a back end, such as "reference", for this context's calls.
    pub fn with_backend(mut self, name: &str) -> Result<Self> {
        self.backend = Some(c_string("backend", name.as_bytes())?);
        Ok(self)
    }

    /// Makes a sequence's bits independent of its batch, and of where its calls were split.
    pub fn invariant(mut self) -> Self {
        self.call.flags |= sys::DK_CALL_INVARIANT;
        self
    }

    /// The bytes that the last call to outgrow the workspace needed.
    pub fn workspace_needed(&self) -> usize {
        self.needed
    }

    pub(crate) fn stream(&self) -> *mut c_void {
        self.call.stream
    }

    /// Plans only when the workspace is too small: that error comes before any write.
    pub(crate) fn run(
        &mut self,
        op: impl Fn(&sys::dk_call) -> i32,
        plan: impl Fn(&sys::dk_call, &mut sys::dk_plan) -> i32,
    ) -> Result<()> {
        let error = match check(op(&self.raw())) {
            Err(error) if error.kind == ErrorKind::Workspace => error,
            result => return result,
        };
        let mut planned = sys::dk_plan::default();
        check(plan(&self.raw(), &mut planned))?;
        self.needed = planned.workspace_bytes;
        if self.on_device {
            return Err(error);
        }
        let count = self.needed / sys::DK_WORKSPACE_ALIGNMENT + 1;
        self.blocks = Vec::new();
        self.blocks
            .try_reserve_exact(count)
            .map_err(|error| Error::new(ErrorKind::Memory, format!("workspace: {error}")))?;
        check(op(&self.raw()))
    }

    fn raw(&mut self) -> sys::dk_call {
        let mut call = self.call;
        if let Some(name) = &self.backend {
            call.backend = name.as_ptr();
        }
        // A workspace may have any contents, so spare capacity serves.
        if self.blocks.capacity() > 0 {
            call.workspace = self.blocks.as_mut_ptr().cast();
            call.workspace_bytes = self.blocks.capacity() * sys::DK_WORKSPACE_ALIGNMENT;
        }
        call
    }
}

pub(crate) fn c_string(name: &str, bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|error| Error::new(ErrorKind::Value, format!("{name}: {error}")))
}
