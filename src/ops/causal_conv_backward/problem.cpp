#include "ops/causal_conv_backward/problem.h"

#include "core/sequence_checks.h"
#include "ops/causal_conv/inputs.h"

namespace dk::causal_conv::backward {
namespace {

void check_presence(const dk_causal_conv_backward_args& args, const dk_causal_conv_args& forward) {
  forbid("ring_positions", forward.ring_positions != nullptr, "in a backward pass");
  forbid("grad_bias", args.grad_bias != nullptr && forward.bias == nullptr, "without bias");
  if (forward.weight != nullptr) return require("grad_y", args.grad_y);
  forbid("grad_y", args.grad_y != nullptr, "without weight");
  forbid("grad_weight", args.grad_weight != nullptr, "without weight");
  forbid("grad_residual", args.grad_residual != nullptr, "without weight");
  require("grad_final_state", args.grad_final_state);
}

void read_gradients(const dk_causal_conv_backward_args& args, Arguments& arguments, Problem& p) {
  const causal_conv::Problem& f = p.forward;
  const int64_t count = f.sequences.count;
  const Expected like_x = {
      dtype_of("x", f.x), "B, T, D", {f.sequences.batch, f.sequences.tokens, f.channels}};
  arguments.input(p.grad_y, "grad_y", args.grad_y, like_x);
  arguments.input(p.grad_final_state, "grad_final_state", args.grad_final_state,
                  {kFloating, "N, D, S", {count, f.channels, kAnySize}});
  p.final_columns = state_columns("grad_final_state", args.grad_final_state, f);

  arguments.output(p.grad_x, "grad_x", args.grad_x, like_x);
  arguments.output(p.grad_weight, "grad_weight", args.grad_weight,
                   {kFloating, "D, W", {f.channels, f.width}});
  arguments.output(p.grad_bias, "grad_bias", args.grad_bias, {kFloating, "D", {f.channels}});
  arguments.output(p.grad_residual, "grad_residual", args.grad_residual, like_x);
  const int64_t columns = f.initial_state ? f.initial_columns : kAnySize;
  arguments.output(p.grad_initial_state, "grad_initial_state", args.grad_initial_state,
                   {kFloating, "N, D, S", {count, f.channels, columns}});
  p.initial_columns = state_columns("grad_initial_state", args.grad_initial_state, f);
}

}  // namespace

Problem validate(const dk_causal_conv_backward_args& args) {
  dk_causal_conv_args forward = *args.forward;
  forward.residual = nullptr;
  check_presence(args, forward);
  Problem p;
  Arguments arguments;
  read_inputs(forward, /*stores_state=*/true, arguments, p.forward);
  read_gradients(args, arguments, p);
  attach_states(p.forward.sequences, arguments, forward.initial_state, nullptr);
  p.device = arguments.device();
  return p;
}

}  // namespace dk::causal_conv::backward
