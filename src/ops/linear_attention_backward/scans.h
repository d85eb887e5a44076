// The gradients of q, k and v as scans.
#pragma once

#include <array>
#include <utility>

#include "ops/linear_attention/scan.h"
#include "ops/linear_attention_backward/problem.h"

namespace dk::linear_attention::backward {

template <int kRank>
View<kRank> transposed(View<kRank> states) {
  std::swap(states.stride[kRank - 2], states.stride[kRank - 1]);
  return states;
}

// An absent gradient's job has no `out`.
inline std::array<recurrent::Job, 3> jobs(const Problem& p) {
  const linear_attention::Problem& f = p.forward;
  const auto scale = static_cast<float>(f.scale);
  const recurrent::Scan of_q = {.reader = p.grad_o,
                                .writer = f.v,
                                .value = f.k,
                                .from = transposed(f.initial_state),
                                .read_scale = scale};
  const recurrent::Scan of_k = {.reader = f.v,
                                .writer = p.grad_o,
                                .value = f.q,
                                .from = transposed(p.grad_final_state),
                                .history = transposed(p.grad_history),
                                .write_scale = scale,
                                .reverse = true};
  const recurrent::Scan of_v = {.reader = f.k,
                                .writer = f.q,
                                .value = p.grad_o,
                                .from = p.grad_final_state,
                                .to = p.grad_initial_state,
                                .history = p.grad_history,
                                .write_scale = scale,
                                .reverse = true};
  return {{{{of_q, of_k}, f.key_is_query ? 2 : 1, p.grad_q, f.heads, f.value_dim, f.key_dim},
           {{of_k}, 1, p.grad_k, f.heads, f.value_dim, f.key_dim},
           {{of_v}, 1, p.grad_v, f.shared_value ? 1 : f.heads, f.key_dim, f.value_dim}}};
}

}  // namespace dk::linear_attention::backward
