//! What one layer remembers.

use crate::{error::check, sys, Context, Result};
use std::ptr;

/// The states of sequences that advance together, from [`make_state`](crate::Layer::make_state).
#[derive(Debug)]
pub struct State(pub(crate) *mut sys::dk_state);

// SAFETY: here and below, the handle is live and owned, and only `&mut self` changes it.
unsafe impl Send for State {}
unsafe impl Sync for State {}

impl State {
    pub(crate) fn create(config: &sys::dk_state_config) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(unsafe { sys::dk_state_create(config, &mut handle) })?;
        Ok(Self(handle))
    }

    /// The number of tokens that each sequence has seen.
    pub fn offset(&self) -> Result<usize> {
        let mut offset = 0;
        check(unsafe { sys::dk_state_get_offset(self.0, &mut offset) })?;
        Ok(offset as usize)
    }

    pub fn reset(&mut self, context: &Context) -> Result<()> {
        check(unsafe { sys::dk_state_reset(self.0, context.stream()) })
    }

    /// A copy on the same device.
    pub fn snapshot(&self, context: &Context) -> Result<Self> {
        let mut config = sys::dk_state_config::default();
        check(unsafe { sys::dk_state_get_config(self.0, &mut config) })?;
        let mut copy = Self::create(&config)?;
        copy.restore(context, self)?;
        Ok(copy)
    }

    /// Becomes a copy of a state with the same sizes.
    pub fn restore(&mut self, context: &Context, from: &Self) -> Result<()> {
        check(unsafe { sys::dk_state_copy(self.0, from.0, context.stream()) })
    }
}

impl Drop for State {
    fn drop(&mut self) {
        unsafe { sys::dk_state_destroy(self.0) }
    }
}
