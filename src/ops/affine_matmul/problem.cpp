#include "ops/affine_matmul/problem.h"

#include <bit>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/error.h"

namespace dk::affine_matmul {
namespace {

// Some frameworks have no unsigned words, and keep the same bits in signed ones.
constexpr DTypes kWords = {1U << DK_UINT32 | 1U << DK_INT32};

void check_options(const dk_affine_matmul_args& args) {
  require("x", args.x);
  require("weight", args.weight);
  require("y", args.y);
  if (args.bits == 0) {
    constexpr const char* kDense = "without bits";
    forbid("scales", args.scales != nullptr, kDense);
    forbid("biases", args.biases != nullptr, kDense);
    forbid("group_size", args.group_size != 0, kDense);
    return;
  }
  if (args.bits < 2 || args.bits == 7 || args.bits > 8) {
    fail(DK_ERROR_VALUE, "bits: expected 2, 3, 4, 5, 6 or 8, got ", args.bits);
  }
  if (args.group_size != 32 && args.group_size != 64 && args.group_size != 128) {
    fail(DK_ERROR_VALUE, "group_size: expected 32, 64 or 128, got ", args.group_size);
  }
  require("scales", args.scales);
  require("biases", args.biases);
}

void read_dense(const dk_affine_matmul_args& args, Arguments& arguments, Problem& p) {
  arguments.input(p.weight, "weight", args.weight, {kFloating, "N, K", {kAnySize, p.depth}});
  p.rows = size_at_least("weight", *args.weight, 0, "N", 1);
}

void read_quantized(const dk_affine_matmul_args& args, Arguments& arguments, Problem& p) {
  if (p.depth % args.group_size != 0) {
    fail(DK_ERROR_SHAPE, "x: expected K to be a multiple of group_size = ", args.group_size,
         ", got shape ", describe_shape(*args.x));
  }
  p.bits = args.bits;
  p.group_shift = std::countr_zero(static_cast<uint32_t>(args.group_size));
  arguments.input(p.weight, "weight", args.weight,
                  {kWords, "N, K * bits / 32", {kAnySize, p.row_length()}});
  p.rows = size_at_least("weight", *args.weight, 0, "N", 1);
  constexpr const char* kAxes = "N, K / group_size";
  arguments.input(p.scales, "scales", args.scales, {kFloating, kAxes, {p.rows, p.groups()}});
  arguments.input(p.biases, "biases", args.biases,
                  {dtype_of("scales", p.scales), kAxes, {p.rows, p.groups()}});
}

}  // namespace

Problem validate(const dk_affine_matmul_args& args) {
  check_options(args);
  Problem p;
  Arguments arguments;
  arguments.input(p.x, "x", args.x, {kFloating, "M, K", {kAnySize, kAnySize}});
  p.tokens = args.x->shape[0];
  p.depth = size_at_least("x", *args.x, 1, "K", 1);
  args.bits == 0 ? read_dense(args, arguments, p) : read_quantized(args, arguments, p);
  arguments.output(p.y, "y", args.y, {kFloating, "M, N", {p.tokens, p.rows}});
  p.constant_weights = args.constant_weights != 0;
  p.device = arguments.device();
  return p;
}

}  // namespace dk::affine_matmul
