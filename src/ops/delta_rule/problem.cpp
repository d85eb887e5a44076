#include "ops/delta_rule/problem.h"

#include <array>
#include <cmath>
#include <utility>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/sequence_checks.h"
#include "ops/delta_rule/inputs.h"

namespace dk::delta_rule {
namespace {

void read_decay_options(const dk_delta_rule_args& args, Problem& p) {
  check_enum("decay_form", args.decay_form,
             {"DK_DECAY_LOG", "DK_DECAY_SOFTPLUS", "DK_DECAY_BOUNDED"});
  if (args.decay_form == DK_DECAY_LOG) {
    forbid("a_log", args.a_log != nullptr, "when g is a log decay (DK_DECAY_LOG)");
    forbid("dt_bias", args.dt_bias != nullptr, "when g is a log decay (DK_DECAY_LOG)");
  } else if (args.g == nullptr) {
    fail(DK_ERROR_VALUE, "g: expected a tensor with a raw decay_form, got none");
  }
  if (args.decay_form != DK_DECAY_BOUNDED) {
    forbid("lower_bound", args.lower_bound != 0, "unless decay_form is DK_DECAY_BOUNDED");
  } else if (!(args.lower_bound < 0 && std::isfinite(static_cast<float>(args.lower_bound)))) {
    fail(DK_ERROR_VALUE, "lower_bound: expected a finite negative number, got ", args.lower_bound);
  }
  p.decay_form = args.decay_form;
  p.lower_bound = args.lower_bound;
}

void read_gate_options(const dk_delta_rule_args& args, Problem& p) {
  check_enum("gate_form", args.gate_form,
             {"DK_GATE_ACTIVATED", "DK_GATE_SIGMOID", "DK_GATE_TWICE_SIGMOID"});
  const bool separate_gates = args.erase != nullptr || args.write != nullptr;
  forbid("beta", args.beta != nullptr && separate_gates, "beside erase or write");
  if (args.gate_form != DK_GATE_ACTIVATED && args.beta == nullptr && !separate_gates) {
    fail(DK_ERROR_VALUE, "gate_form: expected DK_GATE_ACTIVATED without beta, erase or write, got ",
         args.gate_form);
  }
  p.gate_form = args.gate_form;
}

void read_query_options(const dk_delta_rule_args& args, Problem& p) {
  check_enum("head_order", args.head_order, {"DK_HEADS_GROUPED", "DK_HEADS_TILED"});
  p.tiled_heads = args.head_order == DK_HEADS_TILED;
  p.scale = read_scale(args.scale, p.key_dim);
  p.normalize_qk = args.normalize_qk != 0;
  forbid("qk_eps", args.qk_eps != nullptr && !p.normalize_qk, "without normalize_qk");
  p.qk_eps = read_eps("qk_eps", args.qk_eps);
}

// q and v set the sizes that every other tensor is held to.
void read_tokens(const dk_delta_rule_args& args, const char* q_name, Arguments& arguments,
                 Problem& p) {
  require(q_name, args.q);
  require("k", args.k);
  require("v", args.v);
  arguments.input(p.q, q_name, args.q,
                  {kFloating, "B, T, Hk, K", {kAnySize, kAnySize, kAnySize, kAnySize}});
  const int64_t batch = args.q->shape[0];
  const int64_t tokens = args.q->shape[1];
  p.key_heads = size_at_least(q_name, *args.q, 2, "Hk", 1);
  p.key_dim = size_at_least(q_name, *args.q, 3, "K", 1);
  const DTypes dtype = dtype_of(q_name, p.q);
  arguments.input(p.k, "k", args.k,
                  {dtype, "B, T, Hk, K", {batch, tokens, p.key_heads, p.key_dim}});
  arguments.input(p.v, "v", args.v, {dtype, "B, T, Hv, V", {batch, tokens, kAnySize, kAnySize}});
  p.value_heads = size_at_least("v", *args.v, 2, "Hv", 1);
  p.value_dim = size_at_least("v", *args.v, 3, "V", 1);
  if (p.value_heads % p.key_heads != 0) {
    fail(DK_ERROR_SHAPE, "v: expected a multiple of Hk = ", p.key_heads, " heads, got shape ",
         describe_shape(*args.v));
  }
  p.sequences = read_sequences(arguments, batch, tokens, args.cu_seqlens, args.slots,
                               args.final_state != nullptr);
  check_element_count("the states of k and v",
                      std::array{p.sequences.count, p.value_heads, p.key_dim, p.value_dim});
}

void read_gates(const dk_delta_rule_args& args, Arguments& arguments, Problem& p) {
  const int64_t batch = p.sequences.batch;
  const int64_t tokens = p.sequences.tokens;
  const int64_t heads = p.value_heads;
  // Returns whether the gate has a channel axis.
  const auto gate = [&](View<4>& view, const char* name, const dk_tensor* tensor, const char* axes,
                        int64_t channels) {
    const bool per_channel = tensor != nullptr && tensor->ndim > 3;
    if (per_channel) {
      arguments.input(view, name, tensor, {kFloating, axes, {batch, tokens, heads, channels}});
    } else {
      arguments.input(view, name, tensor, {kFloating, "B, T, Hv", {batch, tokens, heads}});
    }
    return per_channel;
  };
  p.g_per_channel = gate(p.g, "g", args.g, "B, T, Hv, K", p.key_dim);
  p.beta_per_channel = gate(p.beta, "beta", args.beta, "B, T, Hv, V", p.value_dim);
  p.erase_per_channel = gate(p.erase, "erase", args.erase, "B, T, Hv, K", p.key_dim);
  p.write_per_channel = gate(p.write, "write", args.write, "B, T, Hv, V", p.value_dim);
  arguments.input(p.value_decay, "value_decay", args.value_decay,
                  {kFloating, "B, T, Hv, V", {batch, tokens, heads, p.value_dim}});
  arguments.input(p.a_log, "a_log", args.a_log, {kFloating, "Hv", {heads}});
  if (p.g_per_channel && args.dt_bias != nullptr && args.dt_bias->ndim > 1) {
    arguments.input(p.dt_bias, "dt_bias", args.dt_bias, {kFloating, "Hv, K", {heads, p.key_dim}});
  } else {
    arguments.input(p.dt_bias, "dt_bias", args.dt_bias, {kFloating, "Hv", {heads}});
  }
}

void read_states_and_output(const dk_delta_rule_args& args, Arguments& arguments, Problem& p) {
  read_state(p.initial_state, {"initial_state", args.initial_state}, args.state_layout, arguments,
             p);
  require("o", args.o);
  arguments.output(p.o, "o", args.o,
                   {dtype_of("q", p.q),
                    "B, T, Hv, V",
                    {p.sequences.batch, p.sequences.tokens, p.value_heads, p.value_dim}});
  read_state(p.final_state,
             {.name = "final_state",
              .tensor = args.final_state,
              .output = true,
              .in_place = "initial_state"},
             args.state_layout, arguments, p);
  attach_states(p.sequences, arguments, args.initial_state, args.final_state);
}

}  // namespace

void read_inputs(const dk_delta_rule_args& args, const char* q_name, Arguments& arguments,
                 Problem& p) {
  read_tokens(args, q_name, arguments, p);
  read_options_and_gates(args, arguments, p);
}

void read_options_and_gates(const dk_delta_rule_args& args, Arguments& arguments, Problem& p) {
  read_query_options(args, p);
  read_decay_options(args, p);
  read_gate_options(args, p);
  read_gates(args, arguments, p);
  check_enum("state_layout", args.state_layout, {"DK_STATE_KV", "DK_STATE_VK"});
}

void read_state(View<4>& view, const StateArgument& state, dk_state_layout layout,
                Arguments& arguments, const Problem& p) {
  const bool value_first = layout == DK_STATE_VK;
  const char* pool_axes = value_first ? "slots, Hv, V, K" : "slots, Hv, K, V";
  const char* sequence_axes = value_first ? "N, Hv, V, K" : "N, Hv, K, V";
  const Expected expected = {
      kFloating,
      state.per_sequence ? sequence_axes : pool_axes,
      {state.per_sequence ? p.sequences.count : expected_slots(p.sequences), p.value_heads,
       value_first ? p.value_dim : p.key_dim, value_first ? p.key_dim : p.value_dim}};
  if (state.output) {
    arguments.output(view, state.name, state.tensor, expected, state.in_place);
  } else {
    arguments.input(view, state.name, state.tensor, expected);
  }
  if (value_first) std::swap(view.stride[2], view.stride[3]);
}

Problem validate(const dk_delta_rule_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(args, "q", arguments, p);
  read_states_and_output(args, arguments, p);
  p.device = arguments.device();
  return p;
}

}  // namespace dk::delta_rule
