//! The mixer, over pools that the caller owns. `mixer.h` has the shapes and the rules.

use crate::tensor::{input, pointer};
use crate::{error::check, sys, Context, Result, Tensor, TensorMut};
use crate::{DecayForm, GateForm, HeadOrder, NormGate, StateLayout};
use std::ptr;

/// One layer's weights and options.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Mixer<'a> {
    pub conv_weight: Tensor<'a>,
    pub key_heads: usize,
    pub conv_bias: Option<Tensor<'a>>,
    pub a_log: Option<Tensor<'a>>,
    pub dt_bias: Option<Tensor<'a>>,
    pub norm_weight: Option<Tensor<'a>>,
    pub scale: Option<f64>,
    pub qk_eps: Option<f64>,
    pub eps: Option<f64>,
    pub weight_shift: f64,
    pub decay_form: DecayForm,
    pub gate_form: GateForm,
    pub head_order: HeadOrder,
    pub norm_gate: NormGate,
}

/// The projections of one call's tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tokens<'a> {
    pub qkv: Tensor<'a>,
    pub z: Tensor<'a>,
    pub g: Tensor<'a>,
    pub beta: Tensor<'a>,
    pub cu_seqlens: Option<Tensor<'a>>,
}

/// The pools of states, and how one call uses them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pools<'a> {
    pub state: TensorMut<'a>,
    pub conv_state: TensorMut<'a>,
    pub state_layout: StateLayout,
    pub read_slots: Option<Tensor<'a>>,
    pub write_slots: Option<Tensor<'a>>,
    pub fresh: Option<Tensor<'a>>,
    pub first_valid_slot: i64,
    pub journal: Option<TensorMut<'a>>,
    /// How many of each sequence's newest tokens to take back.
    pub rejected: Option<Tensor<'a>>,
    pub token_slots: Option<Tensor<'a>>,
    pub checkpoints: Option<Checkpoints<'a>>,
}

/// Copies of both states from within a call.
#[derive(Debug)]
#[non_exhaustive]
pub struct Checkpoints<'a> {
    pub positions: Tensor<'a>,
    pub slots: Tensor<'a>,
    /// Pools for the state and the history. `None`: the call's own.
    pub pools: Option<(TensorMut<'a>, TensorMut<'a>)>,
}

impl<'a> Tokens<'a> {
    pub fn new(qkv: Tensor<'a>, z: Tensor<'a>, g: Tensor<'a>, beta: Tensor<'a>) -> Self {
        Self { qkv, z, g, beta, cu_seqlens: None }
    }
}

impl<'a> Checkpoints<'a> {
    pub fn new(positions: Tensor<'a>, slots: Tensor<'a>) -> Self {
        Self { positions, slots, pools: None }
    }
}

impl<'a> Pools<'a> {
    pub fn new(state: TensorMut<'a>, conv_state: TensorMut<'a>) -> Self {
        Self {
            state,
            conv_state,
            state_layout: StateLayout::Kv,
            read_slots: None,
            write_slots: None,
            fresh: None,
            first_valid_slot: 0,
            journal: None,
            rejected: None,
            token_slots: None,
            checkpoints: None,
        }
    }

    fn raw_journal(&self) -> *const sys::dk_tensor {
        pointer(self.journal.as_ref().map(|journal| &journal.0))
    }

    fn raw_slots(&self) -> Option<sys::dk_slots> {
        let given = self.read_slots.or(self.write_slots).or(self.fresh).is_some();
        (given || self.first_valid_slot != 0).then(|| sys::dk_slots {
            read: input(&self.read_slots),
            write: input(&self.write_slots),
            fresh: input(&self.fresh),
            first_valid: self.first_valid_slot,
            ..Default::default()
        })
    }

    fn raw_checkpoints(&self) -> Option<sys::dk_checkpoints> {
        let checkpoints = self.checkpoints.as_ref()?;
        let (state, conv_state) = match &checkpoints.pools {
            Some((state, conv_state)) => (state, conv_state),
            None => (&self.state, &self.conv_state),
        };
        Some(sys::dk_checkpoints {
            positions: &checkpoints.positions.0,
            slots: &checkpoints.slots.0,
            state: &state.0,
            conv_state: &conv_state.0,
            ..Default::default()
        })
    }
}

impl<'a> Mixer<'a> {
    /// A mixer with C's defaults: `g` is the log decay, and `beta` is used as it is.
    pub fn new(conv_weight: Tensor<'a>, key_heads: usize) -> Self {
        Self {
            conv_weight,
            key_heads,
            conv_bias: None,
            a_log: None,
            dt_bias: None,
            norm_weight: None,
            scale: None,
            qk_eps: None,
            eps: None,
            weight_shift: 0.0,
            decay_form: DecayForm::Log,
            gate_form: GateForm::Activated,
            head_order: HeadOrder::Grouped,
            norm_gate: NormGate::Silu,
        }
    }

    /// The size of a journal's last axis.
    pub fn journal_width(
        key_heads: usize,
        value_heads: usize,
        key_dim: usize,
        value_dim: usize,
        decay_per_channel: bool,
    ) -> Result<usize> {
        let [hk, hv, k, v] = [key_heads, value_heads, key_dim, value_dim].map(|size| size as i64);
        let mut width = 0;
        // SAFETY: `width` is the only pointer.
        check(unsafe {
            sys::dk_mixer_journal_width(hk, hv, k, v, decay_per_channel.into(), &mut width)
        })?;
        Ok(width as usize)
    }

    /// Writes `y` and advances the pools. Without pools, it starts from zeros and stores nothing.
    pub fn run(
        &self,
        context: &mut Context,
        tokens: &Tokens,
        y: &mut TensorMut,
        pools: Option<&mut Pools>,
    ) -> Result<()> {
        let pools = pools.as_deref();
        let slots = pools.and_then(Pools::raw_slots);
        let checkpoints = pools.and_then(Pools::raw_checkpoints);
        let (decay_form, lower_bound) = self.decay_form.raw();
        let args = sys::dk_mixer_args {
            qkv: &tokens.qkv.0,
            z: &tokens.z.0,
            g: &tokens.g.0,
            beta: &tokens.beta.0,
            conv_weight: &self.conv_weight.0,
            conv_bias: input(&self.conv_bias),
            a_log: input(&self.a_log),
            dt_bias: input(&self.dt_bias),
            norm_weight: input(&self.norm_weight),
            cu_seqlens: input(&tokens.cu_seqlens),
            y: &y.0,
            state: pointer(pools.map(|pools| &pools.state.0)),
            conv_state: pointer(pools.map(|pools| &pools.conv_state.0)),
            slots: pointer(slots.as_ref()),
            journal: pools.map_or(ptr::null(), Pools::raw_journal),
            rejected: pools.map_or(ptr::null(), |pools| input(&pools.rejected)),
            token_slots: pools.map_or(ptr::null(), |pools| input(&pools.token_slots)),
            checkpoints: pointer(checkpoints.as_ref()),
            key_heads: self.key_heads as i64,
            scale: pointer(self.scale.as_ref()),
            qk_eps: pointer(self.qk_eps.as_ref()),
            eps: pointer(self.eps.as_ref()),
            weight_shift: self.weight_shift,
            lower_bound,
            decay_form,
            gate_form: self.gate_form as i32,
            state_layout: pools.map_or(StateLayout::Kv, |pools| pools.state_layout) as i32,
            head_order: self.head_order as i32,
            norm_gate: self.norm_gate as i32,
            ..Default::default()
        };
        // SAFETY: every view is borrowed and in bounds, and the library checks the host's indices.
        context.run(
            |call| unsafe { sys::dk_mixer(&args, call) },
            |call, plan| unsafe { sys::dk_mixer_plan(&args, call, plan) },
        )
    }

    /// Applies the journal, less its rejected tokens, so that the states stand alone. It stores no
    /// checkpoints or token slots.
    pub fn commit(
        &self,
        context: &mut Context,
        pools: &mut Pools,
        decay_per_channel: bool,
    ) -> Result<()> {
        let slots = pools.raw_slots();
        let args = sys::dk_mixer_commit_args {
            state: &pools.state.0,
            conv_state: &pools.conv_state.0,
            slots: pointer(slots.as_ref()),
            journal: pools.raw_journal(),
            rejected: input(&pools.rejected),
            decay_per_channel: decay_per_channel.into(),
            state_layout: pools.state_layout as i32,
            head_order: self.head_order as i32,
            ..Default::default()
        };
        // SAFETY: as in `run`.
        context.run(
            |call| unsafe { sys::dk_mixer_commit(&args, call) },
            |call, plan| unsafe { sys::dk_mixer_commit_plan(&args, call, plan) },
        )
    }
}
