// The arguments of cuda_step, and its limits.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/delta_rule/cuda/recurrent_step.cuh"
#include "ops/mixer/cuda/step_course.cuh"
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
      : rules(p),
        prefetch(starts_early),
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
        sequences(p.rule.sequences),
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
           p.channels() <= INT32_MAX / 4 && CourseRules::fit(rule.sequences);
  }

  CourseRules rules;
  bool prefetch;  // While the previous kernel still runs
  int keys, values, members, groups;
  int group_step, member_step;  // Between value heads
  int width, columns;
  dk_dtype weight_dtype, bias_dtype, history_dtype, norm_dtype;
  float eps, weight_shift, inverse_values;
  bool silu_gate;
  bool whole_filters = false;  // A channel's four bfloat16 taps can be read at once.
  delta_rule::StepOptions options;
  cuda::Operand<3> qkv, conv_state;
  cuda::Operand<2> conv_weight, dt_bias;
  cuda::Operand<1> conv_bias, a_log, norm_weight;
  cuda::Operand<4> z, g, beta, y, state, journal;
  int decay_size, entry_inputs, entry_decays, entry_count;  // See EntryLayout.
  Sequences sequences;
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

// What today's models ask for: bfloat16, K = V = 128, W = 4, and dense rows. With these known, a
// thread runs less than half the instructions.
inline bool is_usual(const Problem& p) {
  const delta_rule::Problem& rule = p.rule;
  const View<4>& pool = rule.final_state;
  const auto is_dense = [](const auto& view, int axis) {
    return view.dtype == DK_BFLOAT16 && view.stride[axis] == 1;
  };
  return rule.key_dim == kKeys && rule.value_dim == kValues && p.width == kTaps && !p.conv_bias &&
         is_dense(p.qkv, 2) && is_dense(p.z, 3) && is_dense(rule.o, 3) &&
         is_dense(p.conv_weight, 1) && p.conv_weight.stride[0] == kTaps &&
         p.conv_weight.has_aligned_rows(1, 8) && p.conv_state.dtype == DK_BFLOAT16 &&
         greater(pool.stride[2], pool.stride[3]) == kKeys &&
         lesser(pool.stride[2], pool.stride[3]) == 1;
}

// A usual call's arguments, with what is known of them as constants.
template <class T, bool kKeysDense>
__device__ __forceinline__ Args as_usual(const Args& given) {
  constexpr int kBytes = sizeof(BFloat16);
  Args a = given;
  a.keys = kKeys;
  a.values = kValues;
  a.width = kTaps;
  a.columns = given.columns == kTaps ? kTaps : kTaps - 1;
  a.options.qkv = a.weight_dtype = a.history_dtype = DK_BFLOAT16;
  a.options.normalize_qk = true;
  a.bias_dtype = 0;
  a.whole_filters = true;
  a.qkv.stride[2] = a.z.stride[3] = a.y.stride[3] = kBytes;
  a.conv_weight.outer = kTaps * kBytes;
  a.state.stride[2] = a.staged.stride[2] = sizeof(T) * (kKeysDense ? 1 : kValues);
  a.state.stride[3] = a.staged.stride[3] = sizeof(T) * (kKeysDense ? kKeys : 1);
  return a;
}

// The builds for usual calls on an sm_90 card. All but the first use clusters, which take groups of
// at most kMostClusteredMembers.
enum class Build { kWholeHeads, kHalfHeads, kRolesApart };
void launch_usual(const Problem& p, const Context& context, Build build, bool prefetch);

}  // namespace dk::mixer::step
