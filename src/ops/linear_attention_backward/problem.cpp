#include "ops/linear_attention_backward/problem.h"

#include "core/arguments.h"
#include "core/sequence_checks.h"
#include "ops/linear_attention/inputs.h"

namespace dk::linear_attention::backward {
namespace {

void read_decay_gradient(const dk_linear_attention_backward_args& args, Arguments& arguments,
                         Problem& p) {
  const linear_attention::Problem& f = p.forward;
  forbid("grad_g", args.grad_g != nullptr && !f.g, "without its input");
  forbid("grad_decay", args.grad_decay != nullptr && !f.decay, "without its input");
  if (f.g_per_token) {
    arguments.output(p.grad_g, "grad_g", args.grad_g,
                     {kFloating, "B, T, H", {f.sequences.batch, f.sequences.tokens, f.heads}});
  } else {
    arguments.output(p.grad_per_head, f.g ? "grad_g" : "grad_decay",
                     f.g ? args.grad_g : args.grad_decay, {kFloating, "H", {f.heads}});
  }
}

}  // namespace

Problem validate(const dk_linear_attention_backward_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(*args.forward, arguments, p.forward);
  attach_states(p.forward.sequences, arguments, args.forward->initial_state, nullptr);
  p.device = arguments.device();

  const linear_attention::Problem& f = p.forward;
  const int64_t batch = f.sequences.batch;
  const int64_t tokens = f.sequences.tokens;
  const DTypes dtype = dtype_of("q", f.q);
  const Expected keys = {dtype, "B, T, H, K", {batch, tokens, f.heads, f.key_dim}};
  const Expected values = {dtype, "B, T, H, V", {batch, tokens, f.heads, f.value_dim}};
  const Expected shared_values = {dtype, "B, T, 1, V", {batch, tokens, 1, f.value_dim}};
  const Expected states = {
      kFloating, "N, H, K, V", {f.sequences.count, f.heads, f.key_dim, f.value_dim}};
  require("grad_o", args.grad_o);
  require("grad_q", args.grad_q);
  if (!f.key_is_query) require("grad_k", args.grad_k);
  forbid("grad_k", args.grad_k != nullptr && f.key_is_query, "without its input");
  require("grad_v", args.grad_v);

  arguments.input(p.grad_o, "grad_o", args.grad_o, values);
  arguments.input(p.grad_final_state, "grad_final_state", args.grad_final_state, states);
  arguments.input(p.grad_history, "grad_history", args.grad_history,
                  {kFloating, "B, T, H, K, V", {batch, tokens, f.heads, f.key_dim, f.value_dim}});
  arguments.output(p.grad_q, "grad_q", args.grad_q, keys);
  arguments.output(p.grad_k, "grad_k", args.grad_k, keys);
  arguments.output(p.grad_v, "grad_v", args.grad_v, f.shared_value ? shared_values : values);
  read_decay_gradient(args, arguments, p);
  arguments.output(p.grad_initial_state, "grad_initial_state", args.grad_initial_state, states);
  return p;
}

}  // namespace dk::linear_attention::backward
