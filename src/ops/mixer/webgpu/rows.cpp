// The mixer and its commit on WebGPU, in three launches: inputs.wgsl, rule.wgsl and outputs.wgsl.
// The second is repeated for each span of a long sequence.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/delta_rule/webgpu/recurrence.h"
#include "ops/mixer/carver.h"
#include "ops/mixer/kernels.h"
#include "platform/webgpu/loops.h"

namespace dk::mixer {
namespace {

using delta_rule::WebGpuRecurrence;
using webgpu::Access;
using webgpu::Launch;

constexpr int kThreads = 128;
constexpr int64_t kTile = 16;
constexpr int64_t kNormLanes = 32;

class Launches {
 public:
  Launches(const Problem& p, const Context& context, uintptr_t workspace)
      : p_(p),
        context_(context),
        sequences_(p.rule.sequences),
        slots_(std::max<int64_t>(sequences_.final_slots, 0)),
        logged_(std::min(p.capacity, sequences_.tokens)),
        carver_(workspace),
        mixed_(carver_.dense(DK_FLOAT32, {sequences_.batch, sequences_.tokens, p.channels()})),
        histories_(carver_.dense(DK_FLOAT32, {sequences_.count, p.columns, p.channels()})),
        counts_(carver_.dense(DK_FLOAT32, {sequences_.count, p.rule.key_heads})),
        entries_(carver_.dense(DK_FLOAT32,
                               {sequences_.count, p.rule.key_heads, logged_, p.entry.width})),
        rule_(rule_on(p, mixed_)),
        recurrence_(rule_, context,
                    WebGpuRecurrence::supports_vectors(rule_, context).kind == Verdict::kAccepts) {
    rule_.o = carver_.dense(
        DK_FLOAT32, {sequences_.batch, sequences_.tokens, rule_.value_heads, rule_.value_dim});
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return carver_.used() + recurrence_.workspace_bytes();
  }

  void run() const {
    run_inputs();
    for (int64_t span = 0; span < recurrence_.spans(); ++span) run_rule(span);
    run_outputs();
  }

 private:
  // What turn.wgsl needs, but for the sequences and the heads.
  void add_turn(Launch& launch, Access journal_access) const {
    const Checkpoints& checkpoints = p_.checkpoints;
    const webgpu::Shape lists = {sequences_.count, checkpoints.per_sequence};
    launch.param("capacity", p_.capacity)
        .param("commits", p_.commits)
        .param("slots_per_sequence", p_.slots_per_sequence)
        .param("checkpoints", checkpoints.per_sequence)
        .param("checkpoint_pool", checkpoints.pool_slots)
        .param("decay_size", p_.entry.decay_size)
        .param("entry_updates", p_.entry.updates)
        .param("entry_inputs", p_.entry.inputs)
        .param("entry_decays", p_.entry.decays)
        .param("entry_count", p_.entry.count)
        .input("rejected", p_.rejected, {sequences_.count})
        .input("token_slots", p_.token_slots, {sequences_.count, p_.slots_per_sequence})
        .input("checkpoint_positions", checkpoints.positions, lists)
        .input("checkpoint_slots", checkpoints.slots, lists)
        .output("journal", p_.journal, {slots_, rule_.key_heads, p_.capacity, p_.entry.width},
                journal_access);
  }

  [[nodiscard]] Launch declare(const char* shader) const {
    Launch launch(context_, shader, kThreads);
    WebGpuRecurrence::add_heads(launch, rule_);
    add_turn(launch, Access::kAny);
    launch.output("counts", counts_, {sequences_.count, rule_.key_heads});
    return launch;
  }

  void add_entries(Launch& launch) const {
    launch.output("entries", entries_,
                  {sequences_.count, rule_.key_heads, logged_, p_.entry.width});
  }

  void run_inputs() const {
    const int64_t channels = p_.channels();
    const int64_t tiles = sequences_.tokens >= p_.width ? sequences_.tile_count(kTile) : 0;
    const int64_t threads = (sequences_.count + tiles) * channels;
    const webgpu::Shape shape = {sequences_.batch, sequences_.tokens, channels};
    declare("ops/mixer/webgpu/inputs.wgsl")
        .constant("TILE", kTile)
        .param("threads", threads)
        .param("channels", channels)
        .param("width", p_.width)
        .param("columns", p_.columns)
        .input("qkv", p_.qkv, shape)
        .input("conv_weight", p_.conv_weight, {channels, p_.width})
        .input("conv_bias", p_.conv_bias, {channels})
        .output("mixed", mixed_, shape)
        .output("histories", histories_, {sequences_.count, p_.columns, channels})
        .output("conv_state", p_.conv_state, {slots_, channels, p_.columns})
        .output("checkpoint_history", p_.checkpoints.conv_state,
                {p_.checkpoints.pool_slots, channels, p_.columns})
        .run(ceil_div<int64_t>(threads, kThreads));
  }

  void run_rule(int64_t span) const {
    Launch launch = recurrence_.declare("ops/mixer/webgpu/rule.wgsl", span, carver_.next());
    add_turn(launch, recurrence_.access());
    add_entries(launch);
    recurrence_.add_pool(launch, "checkpoint_state", p_.checkpoints.state,
                         p_.checkpoints.pool_slots, /*output=*/true);
    launch.run(recurrence_.groups(span));
  }

  void run_outputs() const {
    const int64_t rows = sequences_.batch * sequences_.tokens * rule_.value_heads;
    const int64_t norm_groups = ceil_div(rows, kThreads / kNormLanes);
    const webgpu::Shape shape = {sequences_.batch, sequences_.tokens, rule_.value_heads,
                                 rule_.value_dim};
    webgpu::check_loops(context_, std::max(2 * (rule_.value_dim / kNormLanes),
                                           logged_ * (p_.entry.width / kThreads + 3)));
    Launch launch = declare("ops/mixer/webgpu/outputs.wgsl");
    add_entries(launch);
    launch.constant("LANES", kNormLanes)
        .param("rows", rows)
        .param("norm_groups", norm_groups)
        .param("eps", p_.eps)
        .param("weight_shift", p_.weight_shift)
        .param("silu", p_.norm_gate == DK_NORM_GATE_SILU)
        .input("o", rule_.o, shape)
        .input("z", p_.z, shape)
        .input("norm_weight", p_.norm_weight, {rule_.value_dim})
        .output("y", p_.rule.o, shape)
        .run(norm_groups + (p_.journal ? sequences_.count * rule_.key_heads : 0));
  }

  const Problem& p_;
  const Context& context_;
  const Sequences& sequences_;
  int64_t slots_;
  int64_t logged_;  // The most entries that a sequence adds.
  Carver carver_;
  View<3> mixed_;      // The convolution's output
  View<3> histories_;  // [sequence, column, channel]
  View<2> counts_;     // [sequence, group]
  View<4> entries_;    // [sequence, group, token, element]
  delta_rule::Problem rule_;
  WebGpuRecurrence recurrence_;
};

// These bound a thread's loops, which lavapipe ends after 65,535 iterations.
Verdict supports(const Problem& p, const Context& context) {
  constexpr int64_t kMaxColumns = 64;
  constexpr int64_t kMaxKept = 256;
  if (p.columns > kMaxColumns) return declines("S or W - 1 is above 64, the limit on WebGPU");
  if (std::max(p.capacity, p.slots_per_sequence) + p.checkpoints.per_sequence > kMaxKept) {
    return declines(
        "a sequence has over 256 journal entries, token slots and checkpoints, the limit on "
        "WebGPU");
  }
  return WebGpuRecurrence::supports(p.rule, context);
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return Launches(p, context, DK_WORKSPACE_ALIGNMENT).workspace_bytes();
}

void run(const Problem& p, const Context& context) {
  Launches(p, context, reinterpret_cast<uintptr_t>(context.workspace)).run();
}

}  // namespace

constinit const Kernel<Problem> kWebGpuGeneral = {.name = "webgpu_general",
                                                  .backend = Backend::kWebGpu,
                                                  .general = true,
                                                  .supports = supports,
                                                  .workspace_bytes = workspace_bytes,
                                                  .run = run};

}  // namespace dk::mixer
