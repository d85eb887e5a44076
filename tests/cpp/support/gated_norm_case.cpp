#include "support/gated_norm_case.h"

#include <cmath>

#include "core/error.h"

namespace dk::test {

std::string GatedNormCase::describe() const {
  std::string text =
      concat(name_of_dtype(dtype), text_of(shape), " gate=", gate, has_weight ? " weight" : "",
             has_bias ? " bias" : "", optional_gradients ? "" : " few gradients",
             " shift=", weight_shift, " eps=", eps, " seed=", seed);
  const auto add = [&](const char* name, dk_dtype type) {
    if (type != 0) text += concat(" ", name, "=", name_of_dtype(type));
  };
  add("residual", residual_dtype);
  add("sum", sum_dtype);
  add("z", z_dtype);
  add("weight", weight_dtype);
  return text;
}

GatedNormCall::GatedNormCall(const GatedNormCase& spec, bool is_backward) : spec_(spec) {
  description = spec.describe();
  dtype = spec.dtype;
  backward = is_backward;
  Random random(spec.seed);
  const auto normal = [&](dk_dtype type, const Integers& shape) {
    Tensor tensor(type != 0 ? type : dtype, shape);
    tensor.generate([&](int64_t) { return random.normal(); });
    return tensor;
  };
  x = normal(dtype, spec.shape);
  z = normal(spec.z_dtype, spec.shape);
  if (spec.has_weight) weight = normal(spec.weight_dtype, {spec.shape.back()});
  if (spec.has_bias) bias = normal(spec.weight_dtype, {spec.shape.back()});
  if (spec.residual_dtype != 0) residual = normal(spec.residual_dtype, spec.shape);
  output = Tensor(dtype, spec.shape, NAN);
  if (!backward) {
    if (spec.sum_dtype != 0) gradients.push_back({"sum", Tensor(spec.sum_dtype, spec.shape, NAN)});
    return;
  }
  grad_output = normal(dtype, spec.shape);
  if (spec.sum_dtype != 0) grad_sum = normal(spec.sum_dtype, spec.shape);
  add_gradient("grad_z", z);
  if (!spec.optional_gradients) return;
  add_gradient("grad_residual", residual);
  add_gradient("grad_weight", weight, /*per_token=*/false);
  add_gradient("grad_bias", bias, /*per_token=*/false);
}

std::unique_ptr<Call> GatedNormCall::clone() const {
  return std::make_unique<GatedNormCall>(*this);
}

std::vector<Tensor*> GatedNormCall::token_inputs() {
  return {&x, &z, &residual, &grad_output, &grad_sum};
}

void GatedNormCall::overwrite_inputs() {
  overwrites_ = true;
  output = backward ? grad_output : x;
  if (!backward && residual) gradients = {{"sum", residual}};
}

Entry GatedNormCall::bind(Placer& placer) const {
  dk_gated_norm_args args = {.struct_size = sizeof(args),
                             .x = placer.input("x", x),
                             .z = placer.input("z", z),
                             .weight = placer.input("weight", weight),
                             .bias = placer.input("bias", bias),
                             .residual = placer.input("residual", residual),
                             .eps = &spec_.eps,
                             .weight_shift = spec_.weight_shift,
                             .gate = spec_.gate};
  if (!backward) {
    args.y = placer.output();
    args.sum = placer.gradient("sum");
    if (overwrites_) args.x = args.y;
    if (overwrites_ && residual) args.residual = args.sum;
    return [args](const dk_call* call, dk_plan* plan) {
      return plan != nullptr ? dk_gated_norm_plan(&args, call, plan) : dk_gated_norm(&args, call);
    };
  }
  const dk_gated_norm_backward_args gradient_args = {
      .struct_size = sizeof(gradient_args),
      .grad_y = overwrites_ ? placer.output() : placer.input("grad_y", grad_output),
      .grad_sum = placer.input("grad_sum", grad_sum),
      .grad_x = placer.output(),
      .grad_z = placer.gradient("grad_z"),
      .grad_weight = placer.gradient("grad_weight"),
      .grad_bias = placer.gradient("grad_bias"),
      .grad_residual = placer.gradient("grad_residual")};
  return [args, gradient_args](const dk_call* call, dk_plan* plan) {
    dk_gated_norm_backward_args whole = gradient_args;
    whole.forward = &args;
    return plan != nullptr ? dk_gated_norm_backward_plan(&whole, call, plan)
                           : dk_gated_norm_backward(&whole, call);
  };
}

}  // namespace dk::test
