// The builds of the chunked kernel. Each is instantiated in a file of its own, to compile in
// parallel.
#pragma once

#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/box.h"

namespace dk::delta_rule::chunked {

enum class Gates { kPerHead, kPerChannel };

template <class T, Gates kGates>
void launch_portable(const Problem& p, const Context& context, const Schedule& schedule,
                     bool summarises);

template <Gates kGates, int kValues>
void launch_hopper(const Problem& p, const Context& context, const Schedule& schedule,
                   bool summarises);

inline cuda::BoxedTensor boxed_keys(const Problem& p, const View<4>& view, int box_tokens) {
  return {view, {p.sequences.batch, p.sequences.tokens, p.key_heads, p.key_dim}, box_tokens};
}

inline cuda::BoxedTensor boxed_values(const Problem& p, int box_tokens) {
  return {p.v, {p.sequences.batch, p.sequences.tokens, p.value_heads, p.value_dim}, box_tokens};
}

}  // namespace dk::delta_rule::chunked
