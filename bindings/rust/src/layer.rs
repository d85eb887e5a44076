//! A whole Gated DeltaNet layer. `layer.h` has the shapes.

use crate::tensor::pointer;
use crate::{context::c_string, error::check, sys};
use crate::{Context, Device, Result, State, Tensor, TensorMut};
use std::{os::unix::ffi::OsStrExt, path::Path, ptr};

/// A layer's sizes and place.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerConfig {
    pub hidden_size: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub conv_width: usize,
    pub qk_eps: Option<f64>,
    pub eps: Option<f64>,
    pub device: Device,
}

impl LayerConfig {
    /// On the CPU, with C's default epsilons.
    pub fn new(
        hidden_size: usize,
        key_heads: usize,
        value_heads: usize,
        key_dim: usize,
        value_dim: usize,
        conv_width: usize,
    ) -> Self {
        Self {
            hidden_size,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            conv_width,
            qk_eps: None,
            eps: None,
            device: Device::Cpu,
        }
    }
}

/// A matrix, dense or in MLX's affine format.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant)] // It lives only until the layer is made.
pub enum Projection<'a> {
    Dense(Tensor<'a>),
    Affine {
        weight: Tensor<'a>,
        scales: Tensor<'a>,
        biases: Tensor<'a>,
        bits: i32,
        group_size: i32,
    },
}

impl Projection<'_> {
    fn raw(&self) -> sys::dk_projection {
        match self {
            Self::Dense(weight) => sys::dk_projection { weight: &weight.0, ..Default::default() },
            Self::Affine { weight, scales, biases, bits, group_size } => sys::dk_projection {
                weight: &weight.0,
                scales: &scales.0,
                biases: &biases.0,
                bits: *bits,
                group_size: *group_size,
                ..Default::default()
            },
        }
    }
}

/// Named as in Qwen3.5's checkpoints. It is written as a literal, so it never gains a field.
#[derive(Clone, Copy, Debug)]
pub struct LayerWeights<'a> {
    pub in_proj_qkv: Projection<'a>,
    pub in_proj_z: Projection<'a>,
    pub in_proj_a: Projection<'a>,
    pub in_proj_b: Projection<'a>,
    pub out_proj: Projection<'a>,
    pub conv_weight: Tensor<'a>,
    pub a_log: Tensor<'a>,
    pub dt_bias: Tensor<'a>,
    pub norm_weight: Tensor<'a>,
}

/// Owns a copy of its weights. Threads may share it.
#[derive(Debug)]
pub struct Layer(*mut sys::dk_layer);

// SAFETY: here and below, the handle is live and owned, and a layer never changes.
unsafe impl Send for Layer {}
unsafe impl Sync for Layer {}

impl Layer {
    pub fn new(config: &LayerConfig, weights: &LayerWeights) -> Result<Self> {
        let raw_config = sys::dk_layer_config {
            hidden_size: config.hidden_size as i64,
            key_heads: config.key_heads as i64,
            value_heads: config.value_heads as i64,
            key_dim: config.key_dim as i64,
            value_dim: config.value_dim as i64,
            conv_width: config.conv_width as i64,
            qk_eps: pointer(config.qk_eps.as_ref()),
            eps: pointer(config.eps.as_ref()),
            device: config.device.raw(),
            ..Default::default()
        };
        let (qkv, z) = (weights.in_proj_qkv.raw(), weights.in_proj_z.raw());
        let (a, b, out) =
            (weights.in_proj_a.raw(), weights.in_proj_b.raw(), weights.out_proj.raw());
        let raw_weights = sys::dk_layer_weights {
            in_proj_qkv: &qkv,
            in_proj_z: &z,
            in_proj_a: &a,
            in_proj_b: &b,
            out_proj: &out,
            conv_weight: &weights.conv_weight.0,
            a_log: &weights.a_log.0,
            dt_bias: &weights.dt_bias.0,
            norm_weight: &weights.norm_weight.0,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        check(unsafe { sys::dk_layer_create(&raw_config, &raw_weights, &mut handle) })?;
        Ok(Self(handle))
    }

    /// Loads layer `index` of a model that transformers or MLX saved.
    pub fn load(directory: impl AsRef<Path>, index: usize, device: Device) -> Result<Self> {
        let directory = c_string("directory", directory.as_ref().as_os_str().as_bytes())?;
        let source = sys::dk_layer_source {
            directory: directory.as_ptr(),
            index: index as i64,
            device: device.raw(),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        check(unsafe { sys::dk_layer_load(&source, &mut handle) })?;
        Ok(Self(handle))
    }

    /// A new state for `batch` sequences.
    pub fn make_state(&self, batch: usize) -> Result<State> {
        let mut config = sys::dk_state_config::default();
        check(unsafe { sys::dk_layer_get_state_config(self.0, &mut config) })?;
        config.batch = batch as i64;
        State::create(&config)
    }

    /// Runs T more tokens of the state's sequences. `x` and `y` are `[B, T, H]`.
    pub fn forward(
        &self,
        context: &mut Context,
        state: &mut State,
        x: &Tensor,
        y: &mut TensorMut,
    ) -> Result<()> {
        let args = sys::dk_layer_args { x: &x.0, y: &y.0, ..Default::default() };
        context.run(
            |call| unsafe { sys::dk_layer_forward(self.0, state.0, &args, call) },
            |call, plan| unsafe { sys::dk_layer_forward_plan(self.0, state.0, &args, call, plan) },
        )
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        unsafe { sys::dk_layer_destroy(self.0) }
    }
}
