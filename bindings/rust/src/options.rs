//! The choices of a mixer, under the names of C's enums.

use crate::sys;

/// How `g` becomes the log decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum DecayForm {
    #[default]
    Log,
    /// `-exp(a_log) * softplus(g + dt_bias)`
    Softplus,
    /// `lower_bound * sigmoid(exp(a_log) * (g + dt_bias))`, with this lower bound.
    Bounded(f64),
}

impl DecayForm {
    /// C's `decay_form` and `lower_bound`.
    pub(crate) fn raw(self) -> (i32, f64) {
        match self {
            Self::Log => (sys::DK_DECAY_LOG, 0.0),
            Self::Softplus => (sys::DK_DECAY_SOFTPLUS, 0.0),
            Self::Bounded(bound) => (sys::DK_DECAY_BOUNDED, bound),
        }
    }
}

/// What is applied to `beta`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GateForm {
    #[default]
    Activated = sys::DK_GATE_ACTIVATED as isize,
    Sigmoid = sys::DK_GATE_SIGMOID as isize,
    TwiceSigmoid = sys::DK_GATE_TWICE_SIGMOID as isize,
}

/// Which key head each value head uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeadOrder {
    /// 0, 0, 1, 1
    #[default]
    Grouped = sys::DK_HEADS_GROUPED as isize,
    /// 0, 1, 0, 1
    Tiled = sys::DK_HEADS_TILED as isize,
}

/// What the norm applies to `z`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormGate {
    #[default]
    Silu = sys::DK_NORM_GATE_SILU as isize,
    Sigmoid = sys::DK_NORM_GATE_SIGMOID as isize,
}

/// The axes of a recurrent state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StateLayout {
    /// `[slots, Hv, K, V]`
    #[default]
    Kv = sys::DK_STATE_KV as isize,
    /// `[slots, Hv, V, K]`
    Vk = sys::DK_STATE_VK as isize,
}
