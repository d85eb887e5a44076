// The vector kernels of the mixer and its commit, for their tables.
#pragma once

#include <cstdint>

#include "ops/mixer/problem.h"
#include "platform/cpu/isa.h"

namespace dk::mixer {

// The rows of a state that a pass reads side by side.
inline constexpr int kRowsAtOnce = 4;

inline Verdict simd_supports(const Problem& p, const Context& context) {
  if ((p.commits ? p.journal.dtype : p.qkv.dtype) == DK_FLOAT64) {
    return declines("it computes in float32");
  }
  if (context.invariant) return declines("its bits depend on what the journal holds");
  if (p.rule.key_dim % kRowsAtOnce != 0 || p.rule.value_dim % kRowsAtOnce != 0) {
    return declines("K and V must be multiples of 4");
  }
  const Sequences& all = p.rule.sequences;
  // Only the mean length counts, so that a plan holds for any lengths. It can hide a long sequence.
  const int64_t decode = all.cu_seqlens && all.count > 1 ? 2 : 4;
  const int64_t longest = greater(greater(p.capacity, p.slots_per_sequence), decode);
  const bool is_short = p.handover || all.batch * all.tokens <= all.count * longest;
  return is_short ? accepts() : defers("long sequences are faster in chunks");
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace dk::mixer
