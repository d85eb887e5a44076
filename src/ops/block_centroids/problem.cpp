#include "ops/block_centroids/problem.h"

#include "core/arguments.h"
#include "core/error.h"

namespace dk::block_centroids {
namespace {

void read_inputs(const dk_block_centroids_args& args, Arguments& arguments, Problem& p) {
  p.pad_zeros = args.pad_zeros != 0;
  require("keys", args.keys);
  arguments.input(p.keys, "keys", args.keys,
                  {kFloating, "B, T, D", {kAnySize, kAnySize, kAnySize}});
  p.batch = args.keys->shape[0];
  p.tokens = args.keys->shape[1];
  p.channels = size_at_least("keys", *args.keys, 2, "D", 1);
  p.device = arguments.device();
  p.positions = read_positions(arguments, p.batch, args.block_size, args.offset, args.offsets);
}

// `name` is the tensor that has N blocks.
void check_room(const Problem& p, const char* name) {
  const auto check = [&](int64_t first) {
    if (first < 0 || p.fits(first)) return;
    fail(DK_ERROR_SHAPE, name,
         ": expected N >= ", ceil_div(first + p.tokens, p.positions.block_size), " for ", p.tokens,
         " tokens from position ", first, ", got N = ", p.blocks);
  };
  if (!p.positions.offsets) return check(p.positions.offset);
  if (p.device.type != DK_DEVICE_CPU) return;
  for (int64_t row = 0; row < p.batch; ++row) check(p.positions.first(row));
}

}  // namespace

Problem validate(const dk_block_centroids_args& args) {
  Problem p;
  Arguments arguments;
  read_inputs(args, arguments, p);
  if (args.initial_state == nullptr &&
      (args.offsets != nullptr || args.offset % args.block_size != 0)) {
    fail(DK_ERROR_VALUE, "initial_state: expected a tensor with ",
         args.offsets != nullptr ? "offsets" : "an offset inside a block", ", got none");
  }
  const DTypes wide = {p.keys.dtype == DK_FLOAT64 ? 1U << DK_FLOAT64 : 1U << DK_FLOAT32};
  const Expected state = {wide, "B, 2, D", {p.batch, 2, p.channels}};
  arguments.input(p.initial_state, "initial_state", args.initial_state, state);
  require("centroids", args.centroids);
  arguments.output(p.centroids, "centroids", args.centroids,
                   {kFloating, "B, N, D", {p.batch, kAnySize, p.channels}});
  arguments.output(p.final_state, "final_state", args.final_state, state, "initial_state");
  p.blocks = args.centroids->shape[1];
  check_room(p, "centroids");
  return p;
}

backward::Problem backward::validate(const dk_block_centroids_backward_args& args) {
  Problem p;
  Arguments arguments;
  block_centroids::Problem& f = p.forward;
  read_inputs(*args.forward, arguments, f);
  p.device = f.device;
  forbid("offset", args.forward->offset != 0, "in a backward pass");
  forbid("offsets", args.forward->offsets != nullptr, "in a backward pass");
  forbid("initial_state", args.forward->initial_state != nullptr, "in a backward pass");
  require("grad_centroids", args.grad_centroids);
  require("grad_keys", args.grad_keys);
  arguments.input(p.grad_centroids, "grad_centroids", args.grad_centroids,
                  {kFloating, "B, N, D", {f.batch, kAnySize, f.channels}});
  f.blocks = args.grad_centroids->shape[1];
  check_room(f, "grad_centroids");
  arguments.output(p.grad_keys, "grad_keys", args.grad_keys,
                   {dtype_of("keys", f.keys), "B, T, D", {f.batch, f.tokens, f.channels}});
  return p;
}

}  // namespace dk::block_centroids
