#include "ops/delta_rule_backward/problem.h"

#include <array>

#include "core/arguments.h"
#include "core/error.h"
#include "core/sequence_checks.h"
#include "core/structs.h"
#include "ops/delta_rule/inputs.h"

namespace dk::delta_rule::backward {
namespace {

void read_forward(dk_delta_rule_args args, Arguments& arguments, delta_rule::Problem& p) {
  args.final_state = nullptr;
  dk_slots slots = {};
  if (args.slots != nullptr) {
    slots = read_struct("slots", args.slots);
    // Write slots matter only where they stand for the read slots.
    if (slots.read != nullptr) slots.write = nullptr;
    args.slots = &slots;
  }
  read_inputs(args, "q", arguments, p);
  read_state(p.initial_state, {"initial_state", args.initial_state}, args.state_layout, arguments,
             p);
  // Kernels size their workspaces by parts of this product.
  check_element_count(
      "the states of all tokens",
      std::array{p.sequences.batch, p.sequences.tokens, p.value_heads, p.key_dim, p.value_dim});
  attach_states(p.sequences, arguments, args.initial_state, nullptr);
  p.device = arguments.device();
}

void read_token_gradients(const dk_delta_rule_backward_args& args, Arguments& arguments,
                          Problem& p) {
  const delta_rule::Problem& f = p.forward;
  const int64_t batch = f.sequences.batch;
  const int64_t tokens = f.sequences.tokens;
  const DTypes dtype = dtype_of("q", f.q);
  const Expected keys = {dtype, "B, T, Hk, K", {batch, tokens, f.key_heads, f.key_dim}};
  const Expected values = {dtype, "B, T, Hv, V", {batch, tokens, f.value_heads, f.value_dim}};
  require("grad_o", args.grad_o);
  require("grad_q", args.grad_q);
  require("grad_k", args.grad_k);
  require("grad_v", args.grad_v);
  arguments.input(p.grad_o, "grad_o", args.grad_o, values);
  arguments.output(p.grad_q, "grad_q", args.grad_q, keys);
  arguments.output(p.grad_k, "grad_k", args.grad_k, keys);
  arguments.output(p.grad_v, "grad_v", args.grad_v, values);
}

void read_gate_gradients(const dk_delta_rule_backward_args& args, Arguments& arguments,
                         Problem& p) {
  const dk_delta_rule_args& forward = *args.forward;
  // `axes` names the sizes of an input with a channel axis.
  const auto gate = [&](View<4>& view, const char* name, const dk_tensor* gradient,
                        const dk_tensor* input, const char* axes) {
    if (gradient == nullptr) return;
    forbid(name, input == nullptr, "without its input");
    const int64_t* size = input->shape;
    if (input->ndim > 3) {
      arguments.output(view, name, gradient,
                       {kFloating, axes, {size[0], size[1], size[2], size[3]}});
    } else {
      arguments.output(view, name, gradient, {kFloating, "B, T, Hv", {size[0], size[1], size[2]}});
    }
  };
  gate(p.grad_g, "grad_g", args.grad_g, forward.g, "B, T, Hv, K");
  gate(p.grad_beta, "grad_beta", args.grad_beta, forward.beta, "B, T, Hv, V");
  gate(p.grad_erase, "grad_erase", args.grad_erase, forward.erase, "B, T, Hv, K");
  gate(p.grad_write, "grad_write", args.grad_write, forward.write, "B, T, Hv, V");
  gate(p.grad_value_decay, "grad_value_decay", args.grad_value_decay, forward.value_decay,
       "B, T, Hv, V");
}

void read_parameter_gradients(const dk_delta_rule_backward_args& args, Arguments& arguments,
                              Problem& p) {
  const delta_rule::Problem& f = p.forward;
  forbid("grad_a_log", args.grad_a_log != nullptr && !f.a_log, "without its input");
  forbid("grad_dt_bias", args.grad_dt_bias != nullptr && !f.dt_bias, "without its input");
  const Expected per_head = {kFloating, "Hv", {f.value_heads}};
  const Expected per_channel = {kFloating, "Hv, K", {f.value_heads, f.key_dim}};
  p.dt_bias_per_channel = f.dt_bias && args.forward->dt_bias->ndim > 1;
  arguments.output(p.grad_a_log, "grad_a_log", args.grad_a_log, per_head);
  arguments.output(p.grad_dt_bias, "grad_dt_bias", args.grad_dt_bias,
                   p.dt_bias_per_channel ? per_channel : per_head);
}

}  // namespace

Problem validate(const dk_delta_rule_backward_args& args) {
  Problem p;
  Arguments arguments;
  read_forward(*args.forward, arguments, p.forward);
  const dk_state_layout layout = args.forward->state_layout;
  read_state(p.grad_final_state,
             {.name = "grad_final_state", .tensor = args.grad_final_state, .per_sequence = true},
             layout, arguments, p.forward);
  read_token_gradients(args, arguments, p);
  read_gate_gradients(args, arguments, p);
  read_parameter_gradients(args, arguments, p);
  read_state(p.grad_initial_state,
             {.name = "grad_initial_state",
              .tensor = args.grad_initial_state,
              .per_sequence = true,
              .output = true},
             layout, arguments, p.forward);
  p.device = arguments.device();
  return p;
}

}  // namespace dk::delta_rule::backward
