// The vector kernels of the mixer and its commit, for their tables.
#pragma once

#include <cstdint>

#include "ops/delta_rule/cpu/rows.h"
#include "ops/mixer/problem.h"
#include "platform/cpu/isa.h"

namespace dk::mixer {

// The longest sequence that goes token by token. Others are faster in chunks.
DK_INLINE int64_t longest_step(const Problem& p, int64_t decode = 4) {
  return greater(greater(p.capacity, p.slots_per_sequence), decode);
}

// Only the mean length counts, so that a plan holds for any lengths. It can hide a long sequence.
DK_INLINE bool is_decode(const Problem& p) {
  const Sequences& all = p.rule.sequences;
  const int64_t longest = all.cu_seqlens && all.count > 1 ? longest_step(p, 2) : longest_step(p);
  return p.handover || all.batch * all.tokens <= all.count * longest;
}

inline Verdict simd_supports(const Problem& p, const Context& context) {
  if ((p.commits ? p.journal.dtype : p.qkv.dtype) == DK_FLOAT64) {
    return declines("it computes in float32");
  }
  if (context.invariant) return declines("its bits depend on what the journal holds");
  if (p.rule.key_dim % delta_rule::kRowsAtOnce != 0 ||
      p.rule.value_dim % delta_rule::kRowsAtOnce != 0) {
    return declines("K and V must be multiples of 4");
  }
  constexpr int64_t kAmpleGroups = 8;
  if (is_decode(p) || p.rule.sequences.count * p.rule.key_heads >= kAmpleGroups) return accepts();
  return defers("the three ops share a few long heads among more threads");
}

DK_FOR_EACH_ISA(DK_DECLARE_SIMD_KERNEL)

}  // namespace dk::mixer
