#include "ops/causal_conv/problem.h"

#include "core/describe.h"
#include "core/error.h"
#include "core/sequence_checks.h"
#include "ops/causal_conv/inputs.h"

namespace dk::causal_conv {
namespace {

void check_options(const dk_causal_conv_args& args) {
  check_enum("activation", args.activation,
             {"DK_ACTIVATION_IDENTITY", "DK_ACTIVATION_SILU", "DK_ACTIVATION_RELU"});
  if (args.reserved != 0) fail(DK_ERROR_VALUE, "reserved: expected 0, got ", args.reserved);
  require("x", args.x);
  if (args.weight == nullptr) {
    constexpr const char* kStateOnly = "without weight and y";
    forbid("bias", args.bias != nullptr, kStateOnly);
    forbid("residual", args.residual != nullptr, kStateOnly);
    forbid("activation", args.activation != DK_ACTIVATION_IDENTITY, kStateOnly);
  }
}

void require_tensors(const dk_causal_conv_args& args) {
  require("x", args.x);
  if (args.weight != nullptr || args.y != nullptr || args.final_state == nullptr) {
    require("weight", args.weight);
    require("y", args.y);
  }
  const bool has_state = args.initial_state != nullptr || args.final_state != nullptr;
  forbid("ring_positions", args.ring_positions != nullptr && !has_state, "without a state");
}

void read_outputs(const dk_causal_conv_args& args, Arguments& arguments, Problem& p) {
  arguments.output(
      p.y, "y", args.y,
      {dtype_of("x", p.x), "B, T, D", {p.sequences.batch, p.sequences.tokens, p.channels}});
  const int64_t slots = expected_slots(p.sequences);
  const int64_t columns = p.ring_positions && p.initial_state ? p.initial_columns : kAnySize;
  arguments.output(p.final_state, "final_state", args.final_state,
                   {kFloating, "slots, D, S", {slots, p.channels, columns}}, "initial_state");
  p.final_columns = state_columns("final_state", args.final_state, p);
}

}  // namespace

int64_t state_columns(const char* name, const dk_tensor* state, const Problem& p) {
  if (state == nullptr) return 0;
  if (p.ring_positions) size_at_least(name, *state, 2, "a ring of S", 1);
  if (state->shape[2] < p.width - 1) {
    fail(DK_ERROR_SHAPE, name, ": expected S >= W - 1 = ", p.width - 1, ", got shape ",
         describe_shape(*state));
  }
  return state->shape[2];
}

// x and weight set the sizes that every other tensor is held to.
void read_inputs(const dk_causal_conv_args& args, bool stores_state, Arguments& arguments,
                 Problem& p) {
  check_options(args);
  arguments.input(p.x, "x", args.x, {kFloating, "B, T, D", {kAnySize, kAnySize, kAnySize}});
  const int64_t batch = args.x->shape[0];
  const int64_t tokens = args.x->shape[1];
  p.channels = size_at_least("x", *args.x, 2, "D", 1);
  arguments.input(p.weight, "weight", args.weight, {kFloating, "D, W", {p.channels, kAnySize}});
  p.width = p.weight ? size_at_least("weight", *args.weight, 1, "W", 1) : 1;
  arguments.input(p.bias, "bias", args.bias, {kFloating, "D", {p.channels}});
  arguments.input(p.residual, "residual", args.residual,
                  {dtype_of("x", p.x), "B, T, D", {batch, tokens, p.channels}});
  arguments.input(p.seq_idx, "seq_idx", args.seq_idx, {kIndices, "B, T", {batch, tokens}});
  p.sequences = read_sequences(arguments, batch, tokens, args.cu_seqlens, args.slots, stores_state);
  arguments.input(p.ring_positions, "ring_positions", args.ring_positions,
                  {kIndices, "N", {p.sequences.count}});
  arguments.input(p.initial_state, "initial_state", args.initial_state,
                  {kFloating, "slots, D, S", {expected_slots(p.sequences), p.channels, kAnySize}});
  p.initial_columns = state_columns("initial_state", args.initial_state, p);
  p.activation = args.activation;
  p.device = arguments.device();
}

Problem validate(const dk_causal_conv_args& args) {
  require_tensors(args);
  Problem p;
  Arguments arguments;
  read_inputs(args, args.final_state != nullptr, arguments, p);
  read_outputs(args, arguments, p);
  attach_states(p.sequences, arguments, args.initial_state, args.final_state);
  return p;
}

}  // namespace dk::causal_conv
