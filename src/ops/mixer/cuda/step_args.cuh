// The arguments of cuda_step, and its limits.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/delta_rule/cuda/recurrent_step.cuh"
#include "ops/mixer/turn.h"
#include "platform/cuda/operand.cuh"

namespace dk::mixer::step {

inline constexpr int kThreads = 256;
inline constexpr int kKeys = 128;    // The largest K
inline constexpr int kValues = 128;  // The largest V
inline constexpr int kTaps = 4;      // The largest W and S
inline constexpr int kTile = 4;      // Tokens that are prepared together
inline constexpr int kMostEntries = 16;
inline constexpr int kMostClusteredMembers = 4;

struct Args {
  Args(const Problem& p, const Context& context, bool starts_early)
      : sequences(p.rule.sequences),
        rules(p),
        prefetch(starts_early),
        slices(p.rule.value_dim > kValues / 2 ? 2 : 1),
        keys(static_cast<int>(p.rule.key_dim)),
        values(static_cast<int>(p.rule.value_dim)),
        members(static_cast<int>(p.members)),
        groups(static_cast<int>(p.rule.key_heads)),
        group_step(p.rule.tiled_heads ? 1 : members),
        member_step(p.rule.tiled_heads ? groups : 1),
        width(static_cast<int>(p.width)),
        columns(static_cast<int>(p.columns)),
        weight_dtype(p.conv_weight.dtype),
        bias_dtype(p.conv_bias.dtype),
        history_dtype(p.conv_state.dtype),
        norm_dtype(p.norm_weight.dtype),
        eps(static_cast<float>(p.eps)),
        weight_shift(p.norm_weight ? static_cast<float>(p.weight_shift) : 1),
        inverse_values(1.0F / static_cast<float>(values)),
        silu_gate(p.norm_gate == DK_NORM_GATE_SILU),
        options(p.rule),
        qkv(p.qkv, nullptr),
        conv_state(p.conv_state, nullptr),
        conv_weight(p.conv_weight, nullptr),
        dt_bias(p.rule.dt_bias, nullptr),
        conv_bias(p.conv_bias, nullptr),
        a_log(p.rule.a_log, nullptr),
        norm_weight(p.norm_weight, nullptr),
        z(p.z, nullptr),
        g(p.rule.g, nullptr),
        beta(p.rule.beta, nullptr),
        y(p.rule.o, nullptr),
        state(p.rule.final_state, nullptr),
        journal(p.journal, nullptr),
        decay_size(static_cast<int>(p.entry.decay_size)),
        entry_inputs(static_cast<int>(p.entry.inputs)),
        entry_decays(static_cast<int>(p.entry.decays)),
        entry_count(static_cast<int>(p.entry.count)),
        rejected(p.rejected),
        token_slots(p.token_slots),
        staged(p.handover.staged, nullptr),
        y_view(p.rule.o),
        error_flag(context.error_flag) {
    options.qkv = p.qkv.dtype;
  }

  static bool fit(const Problem& p) {
    const delta_rule::Problem& rule = p.rule;
    for (const View<4>* view :
         {&p.z, &rule.g, &rule.beta, &rule.o, &rule.final_state, &p.journal, &p.handover.staged}) {
      if (!cuda::Operand<4>::fits(*view)) return false;
    }
    return cuda::Operand<3>::fits(p.qkv) && cuda::Operand<3>::fits(p.conv_state) &&
           cuda::Operand<2>::fits(p.conv_weight) && cuda::Operand<2>::fits(rule.dt_bias) &&
           greater(rule.sequences.tokens, p.channels()) <= INT32_MAX / 4 &&
           rule.sequences.final_slots <= INT32_MAX;
  }

  Sequences sequences;
  TurnRules rules;
  bool prefetch;  // While the previous kernel still runs
  int slices;     // Blocks for a head, in a cluster
  int keys, values, members, groups;
  int group_step, member_step;  // Between value heads
  int width, columns;
  dk_dtype weight_dtype, bias_dtype, history_dtype, norm_dtype;
  float eps, weight_shift, inverse_values;
  bool silu_gate;
  delta_rule::StepOptions options;
  cuda::Operand<3> qkv, conv_state;
  cuda::Operand<2> conv_weight, dt_bias;
  cuda::Operand<1> conv_bias, a_log, norm_weight;
  cuda::Operand<4> z, g, beta, y, state, journal;
  int decay_size, entry_inputs, entry_decays, entry_count;  // See EntryLayout.
  View<1> rejected;
  View<2> token_slots;
  cuda::Operand<4> staged;
  View<4> y_view;  // For zeroing rows
  int32_t* error_flag;
};

// Whether the pool can be moved in runs of four along its axis of keys (2) or values (3).
inline bool moves_in_quads(const Problem& p, int axis) {
  const View<4>& pool = p.rule.final_state;
  return !pool || pool.has_aligned_rows(axis, 4 * size_of(pool.dtype));
}

// Launches the build whose blocks take a group's heads in turn.
void launch_whole(const Problem& p, const Context& context, bool prefetch);

// Launches the build whose blocks take half of a head each. It needs an sm_90 card, and
// at most kMostClusteredMembers.
void launch_halves(const Problem& p, const Context& context, bool prefetch);

}  // namespace dk::mixer::step
