#include "ops/mixer/problem.h"

#include <array>

#include "core/arguments.h"
#include "core/describe.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/sequence_checks.h"
#include "core/structs.h"
#include "ops/delta_rule/inputs.h"
#include "ops/mixer/index_checks.h"

namespace dk::mixer {
namespace {

constexpr DTypes kWide = {1U << DK_FLOAT32 | 1U << DK_FLOAT64};
constexpr int64_t kLargestCapacity = 1 << 24;  // A journal's count is a float.
constexpr int64_t kMostCheckpoints = 1 << 16;  // Planning takes a step for each.
constexpr int64_t kWorkspaceMargin = 16;       // A workspace holds a few copies of the states.

void read_norm_options(const dk_mixer_args& args, Problem& p) {
  if (args.reserved != 0) fail(DK_ERROR_VALUE, "reserved: expected 0, got ", args.reserved);
  check_enum("norm_gate", args.norm_gate, {"DK_NORM_GATE_SILU", "DK_NORM_GATE_SIGMOID"});
  forbid("weight_shift", args.weight_shift != 0 && args.norm_weight == nullptr,
         "without norm_weight");
  p.norm_gate = args.norm_gate;
  p.weight_shift = read_finite("weight_shift", args.weight_shift);
  p.eps = read_eps("eps", args.eps);
}

void check_key_heads(const char* name, int64_t key_heads, int64_t value_heads) {
  if (key_heads >= 1 && value_heads % key_heads == 0) return;
  fail(DK_ERROR_SHAPE, name, ": expected an Hk that divides Hv = ", value_heads, ", got ",
       key_heads);
}

// Sets the sizes that follow from the others, which must be set.
void derive_sizes(Problem& p) {
  const delta_rule::Problem& rule = p.rule;
  check_element_count("the states", std::array{rule.sequences.count, rule.value_heads, rule.key_dim,
                                               rule.value_dim, kWorkspaceMargin});
  p.members = rule.value_heads / rule.key_heads;
  p.entry = {p.members, rule.key_dim, rule.value_dim, rule.g_per_channel};
}

// qkv, z and key_heads set the sizes that every other tensor is held to.
void read_tokens(const dk_mixer_args& args, Arguments& arguments, Problem& p) {
  delta_rule::Problem& rule = p.rule;
  require("qkv", args.qkv);
  require("z", args.z);
  arguments.input(p.qkv, "qkv", args.qkv, {kFloating, "B, T, C", {kAnySize, kAnySize, kAnySize}});
  const int64_t batch = args.qkv->shape[0];
  const int64_t tokens = args.qkv->shape[1];
  arguments.input(p.z, "z", args.z,
                  {dtype_of("qkv", p.qkv), "B, T, Hv, V", {batch, tokens, kAnySize, kAnySize}});
  rule.value_heads = size_at_least("z", *args.z, 2, "Hv", 1);
  rule.value_dim = size_at_least("z", *args.z, 3, "V", 1);
  check_key_heads("key_heads", args.key_heads, rule.value_heads);
  rule.key_heads = args.key_heads;
  const int64_t key_channels = args.qkv->shape[2] - rule.value_heads * rule.value_dim;
  if (key_channels <= 0 || key_channels % (2 * rule.key_heads) != 0) {
    fail(DK_ERROR_SHAPE, "qkv: expected C = 2 Hk K + Hv V = ", 2 * rule.key_heads, " K + ",
         rule.value_heads * rule.value_dim, " for some K >= 1, got shape ",
         describe_shape(*args.qkv));
  }
  rule.key_dim = key_channels / (2 * rule.key_heads);
  rule.sequences = read_sequences(arguments, batch, tokens, args.cu_seqlens, args.slots, true);
}

void read_gates(const dk_mixer_args& args, Arguments& arguments, Problem& p) {
  require("g", args.g);
  require("beta", args.beta);
  if (args.beta->ndim != 3) {
    fail(DK_ERROR_SHAPE, "beta: expected shape [B, T, Hv], got ", describe_shape(*args.beta));
  }
  delta_rule::read_options_and_gates({.g = args.g,
                                      .beta = args.beta,
                                      .a_log = args.a_log,
                                      .dt_bias = args.dt_bias,
                                      .scale = args.scale,
                                      .qk_eps = args.qk_eps,
                                      .lower_bound = args.lower_bound,
                                      .decay_form = args.decay_form,
                                      .gate_form = args.gate_form,
                                      .state_layout = args.state_layout,
                                      .head_order = args.head_order,
                                      .normalize_qk = 1},
                                     arguments, p.rule);
}

void read_weights(const dk_mixer_args& args, Arguments& arguments, Problem& p) {
  require("conv_weight", args.conv_weight);
  arguments.input(p.conv_weight, "conv_weight", args.conv_weight,
                  {kFloating, "C, W", {p.channels(), kAnySize}});
  p.width = size_at_least("conv_weight", *args.conv_weight, 1, "W", 1);
  p.columns = p.width - 1;
  arguments.input(p.conv_bias, "conv_bias", args.conv_bias, {kFloating, "C", {p.channels()}});
  arguments.input(p.norm_weight, "norm_weight", args.norm_weight,
                  {kFloating, "V", {p.rule.value_dim}});
}

// Which of the optional tensors go together.
void check_company(const dk_mixer_args& args) {
  if (args.state != nullptr || args.conv_state != nullptr) {
    require("state", args.state);
    require("conv_state", args.conv_state);
  } else {
    forbid("slots", args.slots != nullptr, "without state");
    forbid("journal", args.journal != nullptr, "without state");
    forbid("token_slots", args.token_slots != nullptr, "without state");
    forbid("checkpoints", args.checkpoints != nullptr, "without state");
  }
  forbid("rejected", args.rejected != nullptr && args.journal == nullptr, "without journal");
  forbid("token_slots", args.token_slots != nullptr && args.journal != nullptr, "beside journal");
}

void read_indices(const dk_mixer_args& args, const dk_checkpoints& checkpoints,
                  Arguments& arguments, Problem& p) {
  const int64_t count = p.rule.sequences.count;
  arguments.input(p.rejected, "rejected", args.rejected, {kIndices, "N", {count}});
  arguments.input(p.token_slots, "token_slots", args.token_slots,
                  {kIndices, "N, P", {count, kAnySize}});
  if (p.token_slots) {
    p.slots_per_sequence = size_at_least("token_slots", *args.token_slots, 1, "P", 1);
    if (!p.rule.sequences.read_slots) {
      fail(DK_ERROR_VALUE, "slots.read: expected a tensor beside token_slots, got none");
    }
  }
  if (args.checkpoints == nullptr) return;
  require("checkpoints.positions", checkpoints.positions);
  require("checkpoints.slots", checkpoints.slots);
  arguments.input(p.checkpoints.positions, "checkpoints.positions", checkpoints.positions,
                  {kIndices, "N, P", {count, kAnySize}});
  p.checkpoints.per_sequence = checkpoints.positions->shape[1];
  if (p.checkpoints.per_sequence > kMostCheckpoints) {
    fail(DK_ERROR_SHAPE, "checkpoints.positions: expected P <= ", kMostCheckpoints, ", got shape ",
         describe_shape(*checkpoints.positions));
  }
  arguments.input(p.checkpoints.slots, "checkpoints.slots", checkpoints.slots,
                  {kIndices, "N, P", {count, p.checkpoints.per_sequence}});
}

// The pools and the journal, from the arguments of either op.
template <class Args>
void read_pools(const Args& args, DTypes journal_dtypes, Arguments& arguments, Problem& p) {
  delta_rule::Problem& rule = p.rule;
  delta_rule::read_state(rule.initial_state, {"state", args.state}, args.state_layout, arguments,
                         rule);
  delta_rule::read_state(
      rule.final_state,
      {.name = "state", .tensor = args.state, .output = true, .in_place = "state"},
      args.state_layout, arguments, rule);
  const int64_t slots = args.state->shape[0];
  arguments.output(p.conv_state, "conv_state", args.conv_state,
                   {kFloating, "slots, C, S", {slots, p.channels(), kAnySize}});
  p.columns = args.conv_state->shape[2];
  if (p.columns < p.width - 1) {
    fail(DK_ERROR_SHAPE, "conv_state: expected S >= W - 1 = ", p.width - 1, ", got shape ",
         describe_shape(*args.conv_state));
  }
  if (args.journal == nullptr) return;
  arguments.output(
      p.journal, "journal", args.journal,
      {journal_dtypes, "slots, Hk, L, width", {slots, rule.key_heads, kAnySize, p.entry.width}});
  p.capacity = size_at_least("journal", *args.journal, 2, "L", 1);
  if (p.capacity > kLargestCapacity || p.journal.stride[3] != 1) {
    fail(DK_ERROR_SHAPE, "journal: expected L <= ", kLargestCapacity,
         " and a dense last axis, got shape ", describe_shape(*args.journal),
         " with a last stride of ", p.journal.stride[3]);
  }
}

void read_checkpoint_pools(const dk_checkpoints& given, dk_state_layout layout,
                           Arguments& arguments, Problem& p) {
  Checkpoints& checkpoints = p.checkpoints;
  require("checkpoints.state", given.state);
  require("checkpoints.conv_state", given.conv_state);
  // In the call's own pools, a checkpoint would sit under an older sequence's journal.
  const bool may_share = !p.journal;
  delta_rule::Problem any_size = p.rule;
  any_size.sequences.read_slots = {.dtype = DK_INT64};
  delta_rule::read_state(checkpoints.state,
                         {.name = "checkpoints.state",
                          .tensor = given.state,
                          .output = true,
                          .in_place = may_share ? "state" : nullptr},
                         layout, arguments, any_size);
  if ((kWide.mask >> given.state->dtype & 1U) == 0) {
    fail(DK_ERROR_DTYPE, "checkpoints.state: expected a dtype among float32, float64, got ",
         describe_dtype(given.state->dtype));
  }
  checkpoints.pool_slots = given.state->shape[0];
  arguments.output(checkpoints.conv_state, "checkpoints.conv_state", given.conv_state,
                   {kFloating, "slots, C, S", {checkpoints.pool_slots, p.channels(), p.columns}},
                   may_share ? "conv_state" : nullptr);
}

void finish(const Arguments& arguments, const dk_tensor* state, Problem& p) {
  p.device = p.rule.device = arguments.device();
  check_element_count("the histories", std::array{p.rule.sequences.count, p.channels(), p.columns,
                                                  kWorkspaceMargin});
  attach_states(p.rule.sequences, arguments, state, state);
  if (p.device.type == DK_DEVICE_CPU) check_indices(p);
}

// A commit has no tokens, so its pools and slots set the sizes.
void read_commit_sizes(const dk_mixer_commit_args& args, Arguments& arguments, Problem& p) {
  delta_rule::Problem& rule = p.rule;
  Arguments alone;
  View<4> unused;
  const auto any = {kAnySize, kAnySize, kAnySize, kAnySize};
  alone.input(unused, "state", args.state, {kFloating, "slots, Hv, K, V", any});
  alone.input(unused, "journal", args.journal, {kWide, "slots, Hk, L, width", any});
  const bool value_first = args.state_layout == DK_STATE_VK;
  rule.value_heads = size_at_least("state", *args.state, 1, "Hv", 1);
  rule.key_dim = size_at_least("state", *args.state, value_first ? 3 : 2, "K", 1);
  rule.value_dim = size_at_least("state", *args.state, value_first ? 2 : 3, "V", 1);
  rule.key_heads = args.journal->shape[1];
  check_key_heads("journal", rule.key_heads, rule.value_heads);

  int64_t count = args.state->shape[0];
  if (args.slots != nullptr) {
    const dk_slots slots = read_struct("slots", args.slots);
    const dk_tensor* indices = slots.read != nullptr ? slots.read : slots.write;
    if (indices != nullptr) count = greater<int64_t>(indices->shape[0], 0);
  }
  rule.sequences = read_sequences(arguments, count, 0, nullptr, args.slots, true);
}

}  // namespace

Problem validate(const dk_mixer_args& args) {
  Problem p;
  Arguments arguments;
  check_company(args);
  const dk_checkpoints checkpoints =
      args.checkpoints != nullptr ? read_struct("checkpoints", args.checkpoints) : dk_checkpoints{};
  read_norm_options(args, p);
  read_tokens(args, arguments, p);
  read_gates(args, arguments, p);
  derive_sizes(p);
  read_weights(args, arguments, p);
  read_indices(args, checkpoints, arguments, p);

  const delta_rule::Problem& rule = p.rule;
  require("y", args.y);
  arguments.output(
      p.rule.o, "y", args.y,
      {dtype_of("qkv", p.qkv),
       "B, T, Hv, V",
       {rule.sequences.batch, rule.sequences.tokens, rule.value_heads, rule.value_dim}});
  const DTypes journal_dtype = {1U << (p.qkv.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32)};
  if (args.state != nullptr) read_pools(args, journal_dtype, arguments, p);
  if (args.checkpoints != nullptr) {
    read_checkpoint_pools(checkpoints, args.state_layout, arguments, p);
  }
  finish(arguments, args.state, p);
  return p;
}

Problem validate_commit(const dk_mixer_commit_args& args) {
  require("state", args.state);
  require("conv_state", args.conv_state);
  require("journal", args.journal);
  check_enum("state_layout", args.state_layout, {"DK_STATE_KV", "DK_STATE_VK"});
  check_enum("head_order", args.head_order, {"DK_HEADS_GROUPED", "DK_HEADS_TILED"});
  Problem p = {.width = 1, .commits = true};
  p.rule.tiled_heads = args.head_order == DK_HEADS_TILED;
  p.rule.g_per_channel = args.decay_per_channel != 0;
  Arguments arguments;
  read_commit_sizes(args, arguments, p);
  derive_sizes(p);
  arguments.input(p.rejected, "rejected", args.rejected, {kIndices, "N", {p.rule.sequences.count}});
  read_pools(args, kWide, arguments, p);
  finish(arguments, args.state, p);
  return p;
}

int64_t journal_width(int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim,
                      bool decay_per_channel) {
  const std::array sizes = {key_heads, value_heads, key_dim, value_dim};
  if (value_heads < 1 || key_dim < 1 || value_dim < 1) {
    fail(DK_ERROR_SHAPE, "sizes: expected Hk, Hv, K and V of 1 or more, got ",
         describe_list(sizes));
  }
  check_key_heads("key_heads", key_heads, value_heads);
  check_element_count("sizes", sizes);
  return EntryLayout(value_heads / key_heads, key_dim, value_dim, decay_per_channel).width;
}

}  // namespace dk::mixer
