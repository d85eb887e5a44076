//! Safe bindings to deltakern's serving API: the [`Mixer`] over pools of states, and the whole
//! [`Layer`] with its [`State`]. The C headers say what each argument means.
//!
//! Calls on host memory are safe. Device memory comes in through [`Tensor::from_raw`],
//! [`TensorMut::from_raw`] and [`Context::cuda`], which are not.

mod context;
mod error;
mod layer;
mod mixer;
mod options;
mod state;
pub mod sys;
mod tensor;

pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use layer::{Layer, LayerConfig, LayerWeights, Projection};
pub use mixer::{Checkpoints, Mixer, Pools, Tokens};
pub use options::{DecayForm, GateForm, HeadOrder, NormGate, StateLayout};
pub use state::State;
pub use tensor::{Bf16, Device, Element, Tensor, TensorMut, F16};
