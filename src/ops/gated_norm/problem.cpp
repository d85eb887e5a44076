#include "ops/gated_norm/problem.h"

#include <algorithm>

#include "core/describe.h"
#include "core/error.h"
#include "core/numbers.h"
#include "ops/gated_norm/inputs.h"

namespace dk::gated_norm {
namespace {

void read_options(const dk_gated_norm_args& args, Problem& p) {
  check_enum("gate", args.gate, {"DK_NORM_GATE_SILU", "DK_NORM_GATE_SIGMOID"});
  if (args.reserved != 0) fail(DK_ERROR_VALUE, "reserved: expected 0, got ", args.reserved);
  p.gate = args.gate;
  p.eps = read_eps("eps", args.eps);
  p.weight_shift = read_finite("weight_shift", args.weight_shift);
  forbid("weight_shift", p.weight_shift != 0 && args.weight == nullptr, "without weight");
}

}  // namespace

template <class Read>
void RowArguments::read(View<4>& view, DTypes dtypes, Read action) const {
  const auto [batch, tokens, heads, channels] = shape_;
  if (rank_ == 4) return action({dtypes, "B, T, H, D", {batch, tokens, heads, channels}});
  if (rank_ == 3) action({dtypes, "T, H, D", {tokens, heads, channels}});
  if (rank_ == 2) action({dtypes, "N, D", {heads, channels}});
  if (rank_ == 1) action({dtypes, "D", {channels}});
  std::rotate(view.stride, view.stride + rank_, view.stride + 4);
}

RowArguments::RowArguments(const dk_gated_norm_args& args, Arguments& arguments, Problem& p)
    : arguments_(arguments) {
  read_options(args, p);
  require("x", args.x);
  require("z", args.z);
  rank_ = args.x->ndim;
  if (rank_ < 1 || rank_ > 4) {
    fail(DK_ERROR_SHAPE, "x: expected shape [..., D] with 1 to 4 axes, got ",
         describe_shape(*args.x));
  }
  input(p.x, "x", args.x, kFloating);
  p.channels = size_at_least("x", *args.x, rank_ - 1, "D", 1);
  std::fill(shape_, shape_ + 4, 1);
  std::copy_n(args.x->shape, rank_, shape_ + 4 - rank_);
  p.tokens = shape_[1];
  p.heads = shape_[2];
  p.rows = shape_[0] * p.tokens * p.heads;
  p.device = arguments.device();

  input(p.z, "z", args.z, kFloating);
  arguments.input(p.weight, "weight", args.weight, {kFloating, "D", {p.channels}});
  arguments.input(p.bias, "bias", args.bias, {kFloating, "D", {p.channels}});
  input(p.residual, "residual", args.residual, kFloating);
}

void RowArguments::input(View<4>& view, const char* name, const dk_tensor* tensor, DTypes dtypes) {
  if (tensor == nullptr) return;
  read(view, dtypes,
       [&](const Expected& expected) { arguments_.input(view, name, tensor, expected); });
}

void RowArguments::output(View<4>& view, const char* name, const dk_tensor* tensor, DTypes dtypes,
                          const char* in_place) {
  if (tensor == nullptr) return;
  read(view, dtypes, [&](const Expected& expected) {
    arguments_.output(view, name, tensor, expected, in_place);
  });
}

Problem validate(const dk_gated_norm_args& args) {
  Problem p;
  Arguments arguments;
  RowArguments rows(args, arguments, p);
  require("y", args.y);
  rows.output(p.y, "y", args.y, dtype_of("x", p.x), "x");
  rows.output(p.sum, "sum", args.sum, kFloating, "residual");
  return p;
}

}  // namespace dk::gated_norm
