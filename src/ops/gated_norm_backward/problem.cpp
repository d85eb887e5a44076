#include "ops/gated_norm_backward/problem.h"

#include "ops/gated_norm/inputs.h"

namespace dk::gated_norm::backward {

Problem validate(const dk_gated_norm_backward_args& args) {
  Problem p;
  Arguments arguments;
  RowArguments rows(*args.forward, arguments, p.forward);
  p.device = p.forward.device;
  require("grad_y", args.grad_y);
  require("grad_x", args.grad_x);
  require("grad_z", args.grad_z);
  forbid("grad_weight", args.grad_weight != nullptr && !p.forward.weight, "without weight");
  forbid("grad_bias", args.grad_bias != nullptr && !p.forward.bias, "without bias");
  forbid("grad_residual", args.grad_residual != nullptr && !p.forward.residual, "without residual");

  const DTypes like_x = dtype_of("x", p.forward.x);
  rows.input(p.grad_y, "grad_y", args.grad_y, like_x);
  rows.input(p.grad_sum, "grad_sum", args.grad_sum, kFloating);
  rows.output(p.grad_x, "grad_x", args.grad_x, like_x, "grad_y");
  rows.output(p.grad_z, "grad_z", args.grad_z, kFloating);
  const int64_t channels = p.forward.channels;
  arguments.output(p.grad_weight, "grad_weight", args.grad_weight, {kFloating, "D", {channels}});
  arguments.output(p.grad_bias, "grad_bias", args.grad_bias, {kFloating, "D", {channels}});
  rows.output(p.grad_residual, "grad_residual", args.grad_residual, kFloating);
  return p;
}

}  // namespace dk::gated_norm::backward
