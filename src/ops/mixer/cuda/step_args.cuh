// What the step kernels share: their arguments and limits.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "ops/delta_rule/cuda/recurrent_step.cuh"
#include "ops/mixer/cuda/step_course.cuh"
#include "platform/cuda/operand.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::mixer::step {

inline constexpr int kThreads = 256;
inline constexpr int kKeys = 128;    // The largest K
inline constexpr int kValues = 128;  // The largest V
inline constexpr int kTaps = 4;      // The largest W and S
inline constexpr int kTile = 4;      // Tokens that are prepared together
inline constexpr int kMostEntries = 16;

using Floats = cuda::Vector<float, 4>;

struct Args {
  Args(const Problem& p, const Context& context)
      : rules(p),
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

  // These take the group and the sequence from the block's place in the grid.
  [[nodiscard]] __device__ __forceinline__ int head(int member) const {
    return static_cast<int>(blockIdx.y) * group_step + member * member_step;
  }
  [[nodiscard]] __device__ __forceinline__ float* logged(int slot, int entry, int element) const {
    return reinterpret_cast<float*>(journal.at(slot, blockIdx.y, entry)) + element;
  }
  // The count in the read slot's journal, if that is read.
  [[nodiscard]] __device__ __forceinline__ const volatile float* count(const Course& turn) const {
    if (rules.capacity == 0 || turn.read_slot == kNoSlot) return nullptr;
    return logged(turn.read_slot, 0, entry_count);
  }
  // The slot for the states after `taken` of the tokens from `time` on.
  [[nodiscard]] __device__ __forceinline__ int target(const Course& turn, int time,
                                                      int taken) const {
    time += taken;
    if (turn.logs) return time == 0 && turn.folds ? turn.write_slot : Course::kNone;
    if (!turn.spreads) return time == turn.length ? turn.write_slot : Course::kNone;
    if (taken == 0) return Course::kNone;
    int32_t faults = 0;
    const int64_t slot = token_slot(token_slots, sequences, blockIdx.z, time - 1, faults);
    cuda::report_faults({.faults = faults}, error_flag);
    return static_cast<int>(slot);
  }
  // Where a state comes from, or null for zeros. The two pools have the same layout.
  [[nodiscard]] __device__ __forceinline__ char* source(const Course& turn, int member) const {
    if (!turn.handed_over)
      return turn.read_slot == kNoSlot ? nullptr : state.at(turn.read_slot, head(member));
    return turn.write_slot == kNoSlot ? nullptr : staged.at(blockIdx.z, head(member));
  }

  // 1 / sqrt(mean(o^2) + eps), from each lane's four columns of o.
  [[nodiscard]] __device__ __forceinline__ float norm_factor(const Floats& o) const {
    const float squares = cuda::warp_sum(o[0] * o[0] + o[1] * o[1] + o[2] * o[2] + o[3] * o[3]);
    return rsqrtf(squares * inverse_values + eps);
  }
  // What else o is multiplied by. `weight` has the bits of the norm's.
  [[nodiscard]] __device__ __forceinline__ float gain(uint32_t weight, float z) const {
    return (cuda::widen(norm_dtype, weight) + weight_shift) * (silu_gate ? z : 1) *
           cuda::fast_sigmoid(z);
  }

  CourseRules rules;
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

// Calls `function<T, kKeysDense>()` with the pool's element and layout.
template <class Function>
void with_pool_type(const Problem& p, const Function& function) {
  const auto with_element = [&]<class T>(T) {
    moves_in_quads(p, 2) ? function.template operator()<T, true>()
                         : function.template operator()<T, false>();
  };
  p.rule.final_state.dtype == DK_BFLOAT16 ? with_element(BFloat16{}) : with_element(float{});
}

}  // namespace dk::mixer::step
