//! The C declarations that the wrapper uses. `Default` zeroes a struct and sets its `struct_size`.
#![allow(non_camel_case_types)]

#[macro_use]
mod declare;

use std::os::raw::{c_char, c_void};

constants! {
    DK_OK: i32 = 0;
    DK_ERROR_SHAPE: i32 = 1;
    DK_ERROR_DTYPE: i32 = 2;
    DK_ERROR_DEVICE: i32 = 3;
    DK_ERROR_VALUE: i32 = 4;
    DK_ERROR_UNSUPPORTED: i32 = 5;
    DK_ERROR_WORKSPACE: i32 = 6;
    DK_ERROR_FALLBACK: i32 = 7;
    DK_ERROR_LAUNCH: i32 = 8;
    DK_ERROR_MEMORY: i32 = 9;
    DK_ERROR_INTERNAL: i32 = 10;
    DK_FLOAT32: i32 = 1;
    DK_BFLOAT16: i32 = 2;
    DK_FLOAT16: i32 = 3;
    DK_FLOAT64: i32 = 4;
    DK_INT32: i32 = 5;
    DK_INT64: i32 = 6;
    DK_BOOL: i32 = 7;
    DK_UINT32: i32 = 8;
    DK_DEVICE_CPU: i32 = 0;
    DK_DEVICE_CUDA: i32 = 1;
    DK_MAX_DIMS: usize = 6;
    DK_CALL_INVARIANT: u64 = 1;
    DK_WORKSPACE_ALIGNMENT: usize = 256;
    DK_DECAY_LOG: i32 = 0;
    DK_DECAY_SOFTPLUS: i32 = 1;
    DK_DECAY_BOUNDED: i32 = 2;
    DK_GATE_ACTIVATED: i32 = 0;
    DK_GATE_SIGMOID: i32 = 1;
    DK_GATE_TWICE_SIGMOID: i32 = 2;
    DK_STATE_KV: i32 = 0;
    DK_STATE_VK: i32 = 1;
    DK_HEADS_GROUPED: i32 = 0;
    DK_HEADS_TILED: i32 = 1;
    DK_NORM_GATE_SILU: i32 = 0;
    DK_NORM_GATE_SIGMOID: i32 = 1;
}

structs! {
    dk_device {
        r#type: i32,
        index: i32,
    }
    dk_tensor {
        data: *mut c_void,
        byte_offset: i64,
        device: dk_device,
        dtype: i32,
        ndim: i32,
        shape: [i64; DK_MAX_DIMS],
        strides: [i64; DK_MAX_DIMS],
    }
    dk_call {
        struct_size: usize,
        stream: *mut c_void,
        workspace: *mut c_void,
        workspace_bytes: usize,
        backend: *const c_char,
        kernel: *const c_char,
        thread_pool: *const c_void,
        error_flag: *mut i32,
        flags: u64,
    }
    dk_plan {
        struct_size: usize,
        kernel: *const c_char,
        workspace_bytes: usize,
        declined: *const c_char,
    }
    dk_slots {
        struct_size: usize,
        read: *const dk_tensor,
        write: *const dk_tensor,
        fresh: *const dk_tensor,
        first_valid: i64,
    }
    dk_checkpoints {
        struct_size: usize,
        positions: *const dk_tensor,
        slots: *const dk_tensor,
        state: *const dk_tensor,
        conv_state: *const dk_tensor,
    }
    dk_mixer_args {
        struct_size: usize,
        qkv: *const dk_tensor,
        z: *const dk_tensor,
        g: *const dk_tensor,
        beta: *const dk_tensor,
        conv_weight: *const dk_tensor,
        conv_bias: *const dk_tensor,
        a_log: *const dk_tensor,
        dt_bias: *const dk_tensor,
        norm_weight: *const dk_tensor,
        cu_seqlens: *const dk_tensor,
        y: *const dk_tensor,
        state: *const dk_tensor,
        conv_state: *const dk_tensor,
        slots: *const dk_slots,
        journal: *const dk_tensor,
        rejected: *const dk_tensor,
        token_slots: *const dk_tensor,
        checkpoints: *const dk_checkpoints,
        key_heads: i64,
        scale: *const f64,
        qk_eps: *const f64,
        eps: *const f64,
        weight_shift: f64,
        lower_bound: f64,
        decay_form: i32,
        gate_form: i32,
        state_layout: i32,
        head_order: i32,
        norm_gate: i32,
        reserved: i32,
    }
    dk_mixer_commit_args {
        struct_size: usize,
        state: *const dk_tensor,
        conv_state: *const dk_tensor,
        slots: *const dk_slots,
        journal: *const dk_tensor,
        rejected: *const dk_tensor,
        decay_per_channel: i64,
        state_layout: i32,
        head_order: i32,
    }
    dk_state_config {
        struct_size: usize,
        batch: i64,
        key_heads: i64,
        value_heads: i64,
        key_dim: i64,
        value_dim: i64,
        conv_width: i64,
        device: dk_device,
        dtype: i32,
        state_layout: i32,
    }
    dk_layer_config {
        struct_size: usize,
        hidden_size: i64,
        key_heads: i64,
        value_heads: i64,
        key_dim: i64,
        value_dim: i64,
        conv_width: i64,
        qk_eps: *const f64,
        eps: *const f64,
        device: dk_device,
    }
    dk_projection {
        struct_size: usize,
        weight: *const dk_tensor,
        scales: *const dk_tensor,
        biases: *const dk_tensor,
        bits: i32,
        group_size: i32,
    }
    dk_layer_weights {
        struct_size: usize,
        in_proj_qkv: *const dk_projection,
        in_proj_z: *const dk_projection,
        in_proj_a: *const dk_projection,
        in_proj_b: *const dk_projection,
        out_proj: *const dk_projection,
        conv_weight: *const dk_tensor,
        a_log: *const dk_tensor,
        dt_bias: *const dk_tensor,
        norm_weight: *const dk_tensor,
    }
    dk_layer_source {
        struct_size: usize,
        directory: *const c_char,
        index: i64,
        qk_eps: *const f64,
        device: dk_device,
    }
    dk_layer_args {
        struct_size: usize,
        x: *const dk_tensor,
        y: *const dk_tensor,
    }
}

#[repr(C)]
pub struct dk_state {
    _opaque: [u8; 0],
}

#[repr(C)]
pub struct dk_layer {
    _opaque: [u8; 0],
}

extern "C" {
    pub fn dk_last_error() -> *const c_char;
    pub fn dk_mixer(args: *const dk_mixer_args, call: *const dk_call) -> i32;
    pub fn dk_mixer_plan(
        args: *const dk_mixer_args,
        call: *const dk_call,
        plan: *mut dk_plan,
    ) -> i32;
    pub fn dk_mixer_journal_width(
        key_heads: i64,
        value_heads: i64,
        key_dim: i64,
        value_dim: i64,
        decay_per_channel: i64,
        width: *mut i64,
    ) -> i32;
    pub fn dk_mixer_commit(args: *const dk_mixer_commit_args, call: *const dk_call) -> i32;
    pub fn dk_mixer_commit_plan(
        args: *const dk_mixer_commit_args,
        call: *const dk_call,
        plan: *mut dk_plan,
    ) -> i32;
    pub fn dk_state_create(config: *const dk_state_config, state: *mut *mut dk_state) -> i32;
    pub fn dk_state_destroy(state: *mut dk_state);
    pub fn dk_state_get_config(state: *const dk_state, config: *mut dk_state_config) -> i32;
    pub fn dk_state_get_offset(state: *const dk_state, offset: *mut i64) -> i32;
    pub fn dk_state_reset(state: *mut dk_state, stream: *mut c_void) -> i32;
    pub fn dk_state_copy(to: *mut dk_state, from: *const dk_state, stream: *mut c_void) -> i32;
    pub fn dk_layer_create(
        config: *const dk_layer_config,
        weights: *const dk_layer_weights,
        layer: *mut *mut dk_layer,
    ) -> i32;
    pub fn dk_layer_load(source: *const dk_layer_source, layer: *mut *mut dk_layer) -> i32;
    pub fn dk_layer_destroy(layer: *mut dk_layer);
    pub fn dk_layer_get_state_config(layer: *const dk_layer, config: *mut dk_state_config) -> i32;
    pub fn dk_layer_forward(
        layer: *const dk_layer,
        state: *mut dk_state,
        args: *const dk_layer_args,
        call: *const dk_call,
    ) -> i32;
    pub fn dk_layer_forward_plan(
        layer: *const dk_layer,
        state: *const dk_state,
        args: *const dk_layer_args,
        call: *const dk_call,
        plan: *mut dk_plan,
    ) -> i32;
}
