// Fills each op's argument struct. The reads follow the op's `Operation` in
// python/deltakern/torch: inputs, options, results. A backward pass's inputs are those of its
// forward and then the gradients of its results. JAX finds the same arguments by their names.
#include <algorithm>
#include <cstdint>

#include "common/attention_ops.h"
#include "common/call.h"
#include "deltakern/affine_matmul.h"
#include "deltakern/causal_conv.h"
#include "deltakern/delta_rule.h"
#include "deltakern/gated_norm.h"
#include "deltakern/mixer.h"

namespace dk::bindings {
namespace {

// Nullptr if the call has no use for `slots`, whose tensors have been read.
const dk_slots* finish_slots(Call& call, dk_slots& slots) {
  slots.first_valid = call.integer("first_valid_slot");
  const bool used = slots.read != nullptr || slots.write != nullptr || slots.fresh != nullptr ||
                    slots.first_valid != 0;
  return used ? &slots : nullptr;
}

// A forward call's arguments, and the struct that they point to.
template <class Args>
struct WithSlots : Args {
  WithSlots() : Args(make<Args>()) {}
  WithSlots(const WithSlots&) = delete;
  WithSlots& operator=(const WithSlots&) = delete;

  // These end the inputs.
  void read_sequences(Call& call) {
    this->cu_seqlens = call.tensor("cu_seqlens");
    own_slots.read = call.tensor("read_slots");
    own_slots.write = call.tensor("write_slots");
    own_slots.fresh = call.tensor("fresh");
    this->initial_state = call.tensor("initial_state");
  }

  // This ends the options.
  void read_first_valid_slot(Call& call) { this->slots = finish_slots(call, own_slots); }

  [[nodiscard]] const Args& args() const { return *this; }

  dk_slots own_slots = make<dk_slots>();
};

// ---- Delta rule ----

using DeltaRule = WithSlots<dk_delta_rule_args>;

// The gates, which the delta rule and its summary share.
template <class Args>
void read_gates(Call& call, Args& args) {
  args.g = call.tensor("g");
  args.beta = call.tensor("beta");
  args.erase = call.tensor("erase");
  args.write = call.tensor("write");
  args.value_decay = call.tensor("value_decay");
  args.a_log = call.tensor("A_log");
  args.dt_bias = call.tensor("dt_bias");
}

template <class Args>
void read_layouts(Call& call, Args& args) {
  args.state_layout = call.choice("state_layout", {"kv", "vk"});
  args.head_order = call.choice("head_order", {"grouped", "tiled"});
}

template <class Args>
void read_forms(Call& call, Args& args) {
  args.decay_form = call.choice("decay_form", {"log", "softplus", "bounded"});
  if (const double* bound = call.number("lower_bound")) args.lower_bound = *bound;
  args.gate_form = call.choice("gate_form", {"activated", "sigmoid", "twice_sigmoid"});
  read_layouts(call, args);
}

// The options of the delta rule and its summary.
template <class Args>
void read_rule_options(Call& call, Args& args) {
  args.normalize_qk = call.flag("normalize_qk") ? 1 : 0;
  args.qk_eps = call.number("qk_eps");
  read_forms(call, args);
}

void read_inputs(Call& call, DeltaRule& rule) {
  rule.q = call.tensor("q");
  rule.k = call.tensor("k");
  rule.v = call.tensor("v");
  read_gates(call, rule);
  rule.read_sequences(call);
}

void read_options(Call& call, DeltaRule& rule) {
  rule.scale = call.number("scale");
  read_rule_options(call, rule);
  rule.read_first_valid_slot(call);
}

void delta_rule(Call& call) {
  DeltaRule rule;
  read_inputs(call, rule);
  read_options(call, rule);
  rule.o = call.tensor("out");
  rule.final_state = call.tensor("final_state");
  call.finish<dk_delta_rule_plan, dk_delta_rule>(rule.args());
}

void delta_rule_backward(Call& call) {
  DeltaRule rule;
  auto args = make<dk_delta_rule_backward_args>();
  args.forward = &rule;
  read_inputs(call, rule);
  args.grad_o = call.tensor("grad_out");
  args.grad_final_state = call.tensor("grad_final_state");
  read_options(call, rule);
  args.grad_q = call.tensor("grad_q");
  args.grad_k = call.tensor("grad_k");
  args.grad_v = call.tensor("grad_v");
  args.grad_g = call.tensor("grad_g");
  args.grad_beta = call.tensor("grad_beta");
  args.grad_erase = call.tensor("grad_erase");
  args.grad_write = call.tensor("grad_write");
  args.grad_value_decay = call.tensor("grad_value_decay");
  args.grad_a_log = call.tensor("grad_A_log");
  args.grad_dt_bias = call.tensor("grad_dt_bias");
  args.grad_initial_state = call.tensor("grad_initial_state");
  call.finish<dk_delta_rule_backward_plan, dk_delta_rule_backward>(args);
}

void delta_rule_summary(Call& call) {
  auto args = make<dk_delta_rule_summary_args>();
  args.k = call.tensor("k");
  args.v = call.tensor("v");
  read_gates(call, args);
  args.cu_seqlens = call.tensor("cu_seqlens");
  read_rule_options(call, args);
  args.transition = call.tensor("transition");
  args.offset = call.tensor("offset");
  call.finish<dk_delta_rule_summary_plan, dk_delta_rule_summary>(args);
}

// ---- Convolution ----

using CausalConv = WithSlots<dk_causal_conv_args>;

void read_inputs(Call& call, CausalConv& conv) {
  conv.x = call.tensor("x");
  conv.weight = call.tensor("weight");
  conv.bias = call.tensor("bias");
  conv.residual = call.tensor("residual");
  conv.seq_idx = call.tensor("seq_idx");
  conv.ring_positions = call.tensor("ring_positions");
  conv.read_sequences(call);
}

void read_options(Call& call, CausalConv& conv) {
  conv.activation = call.choice("activation", {"identity", "silu", "relu"});
  conv.read_first_valid_slot(call);
}

void causal_conv(Call& call) {
  CausalConv conv;
  read_inputs(call, conv);
  read_options(call, conv);
  conv.y = call.tensor("out");
  conv.final_state = call.tensor("final_state");
  call.finish<dk_causal_conv_plan, dk_causal_conv>(conv.args());
}

void causal_conv_backward(Call& call) {
  CausalConv conv;
  auto args = make<dk_causal_conv_backward_args>();
  args.forward = &conv;
  read_inputs(call, conv);
  args.grad_y = call.tensor("grad_out");
  args.grad_final_state = call.tensor("grad_final_state");
  read_options(call, conv);
  args.grad_x = call.tensor("grad_x");
  args.grad_weight = call.tensor("grad_weight");
  args.grad_bias = call.tensor("grad_bias");
  args.grad_residual = call.tensor("grad_residual");
  args.grad_initial_state = call.tensor("grad_initial_state");
  call.finish<dk_causal_conv_backward_plan, dk_causal_conv_backward>(args);
}

// ---- Gated norm ----

void read_inputs(Call& call, dk_gated_norm_args& norm) {
  norm.x = call.tensor("x");
  norm.z = call.tensor("z");
  norm.weight = call.tensor("weight");
  norm.bias = call.tensor("bias");
  norm.residual = call.tensor("residual");
}

void read_options(Call& call, dk_gated_norm_args& norm) {
  norm.eps = call.number("eps");
  norm.gate = call.choice("activation", {"silu", "sigmoid"});
  if (const double* shift = call.number("weight_shift")) norm.weight_shift = *shift;
  call.skip("sum_dtype");
}

void gated_norm(Call& call) {
  auto norm = make<dk_gated_norm_args>();
  read_inputs(call, norm);
  read_options(call, norm);
  norm.y = call.tensor("out");
  norm.sum = call.tensor("sum");
  call.finish<dk_gated_norm_plan, dk_gated_norm>(norm);
}

void gated_norm_backward(Call& call) {
  auto norm = make<dk_gated_norm_args>();
  auto args = make<dk_gated_norm_backward_args>();
  args.forward = &norm;
  read_inputs(call, norm);
  args.grad_y = call.tensor("grad_out");
  args.grad_sum = call.tensor("grad_sum");
  read_options(call, norm);
  args.grad_x = call.tensor("grad_x");
  args.grad_z = call.tensor("grad_z");
  args.grad_weight = call.tensor("grad_weight");
  args.grad_bias = call.tensor("grad_bias");
  args.grad_residual = call.tensor("grad_residual");
  call.finish<dk_gated_norm_backward_plan, dk_gated_norm_backward>(args);
}

// ---- Mixer ----

template <class Args>
void read_pools(Call& call, Args& args) {
  args.state = call.tensor("recurrent");
  args.conv_state = call.tensor("history");
  args.journal = call.tensor("journal");
}

void mixer(Call& call) {
  auto args = make<dk_mixer_args>();
  auto slots = make<dk_slots>();
  auto checkpoints = make<dk_checkpoints>();
  args.qkv = call.tensor("qkv");
  args.z = call.tensor("z");
  args.g = call.tensor("a");
  args.beta = call.tensor("b");
  args.conv_weight = call.tensor("conv_weight");
  args.a_log = call.tensor("A_log");
  args.dt_bias = call.tensor("dt_bias");
  args.norm_weight = call.tensor("norm_weight");
  args.conv_bias = call.tensor("conv_bias");
  args.cu_seqlens = call.tensor("cu_seqlens");
  slots.fresh = call.tensor("fresh");
  slots.read = call.tensor("read_slots");
  slots.write = call.tensor("write_slots");
  args.rejected = call.tensor("rejected");
  args.token_slots = call.tensor("token_slots");
  checkpoints.positions = call.tensor("checkpoint_positions");
  checkpoints.slots = call.tensor("checkpoint_slots");

  args.key_heads = call.integer("key_heads");
  args.scale = call.number("scale");
  args.qk_eps = call.number("qk_eps");
  read_forms(call, args);
  args.eps = call.number("eps");
  args.norm_gate = call.choice("norm_gate", {"silu", "sigmoid"});
  if (const double* shift = call.number("weight_shift")) args.weight_shift = *shift;
  args.slots = finish_slots(call, slots);

  args.y = call.tensor("out");
  read_pools(call, args);
  checkpoints.state = call.tensor("checkpoint_recurrent");
  checkpoints.conv_state = call.tensor("checkpoint_history");
  const bool elsewhere = checkpoints.state != nullptr;
  if (elsewhere || checkpoints.positions != nullptr || checkpoints.slots != nullptr) {
    args.checkpoints = &checkpoints;
  }
  if (!elsewhere) {
    checkpoints.state = args.state;
    checkpoints.conv_state = args.conv_state;
  }
  call.finish<dk_mixer_plan, dk_mixer>(args);
}

void mixer_commit(Call& call) {
  auto args = make<dk_mixer_commit_args>();
  auto slots = make<dk_slots>();
  call.tensor("state");  // `recurrent` again, as the first argument must tell the device.
  slots.read = call.tensor("read_slots");
  slots.write = call.tensor("write_slots");
  args.rejected = call.tensor("rejected");
  args.decay_per_channel = call.flag("decay_per_channel") ? 1 : 0;
  read_layouts(call, args);
  args.slots = finish_slots(call, slots);
  read_pools(call, args);
  call.finish<dk_mixer_commit_plan, dk_mixer_commit>(args);
}

// ---- Quantised projection ----

void affine_matmul(Call& call) {
  // Clamped, as a value that wrapped could pass for a valid one.
  const auto small_integer = [&](const char* name) {
    return static_cast<int32_t>(std::clamp<int64_t>(call.integer(name), INT32_MIN, INT32_MAX));
  };
  auto args = make<dk_affine_matmul_args>();
  args.x = call.tensor("x");
  args.weight = call.tensor("weight");
  args.scales = call.tensor("scales");
  args.biases = call.tensor("biases");
  args.bits = small_integer("bits");
  args.group_size = small_integer("group_size");
  args.constant_weights = call.flag("constant_weights") ? 1 : 0;
  args.y = call.tensor("out");
  call.finish<dk_affine_matmul_plan, dk_affine_matmul>(args);
}

}  // namespace

std::span<const Op> ops() {
  static constexpr Op kOps[] = {
      {"delta_rule", delta_rule},
      {"delta_rule_backward", delta_rule_backward},
      {"delta_rule_summary", delta_rule_summary},
      {"causal_conv", causal_conv},
      {"causal_conv_backward", causal_conv_backward},
      {"gated_norm", gated_norm},
      {"gated_norm_backward", gated_norm_backward},
      {"mixer", mixer},
      {"mixer_commit", mixer_commit},
      {"affine_matmul", affine_matmul},
      {"linear_attention", linear_attention},
      {"linear_attention_backward", linear_attention_backward},
      {"block_centroids", block_centroids},
      {"block_centroids_backward", block_centroids_backward},
      {"block_topk", block_topk},
      {"superposition", superposition},
      {"superposition_backward", superposition_backward},
  };
  return kOps;
}

}  // namespace dk::bindings
