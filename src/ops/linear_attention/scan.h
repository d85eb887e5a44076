// The GPUs' token-by-token scan. With its tensors in other roles, it also gives the gradients.
#pragma once

#include <cstdint>

#include "ops/linear_attention/problem.h"

namespace dk::linear_attention::recurrent {

// Each token adds write_scale * writer value^T to a state of depth x width, and gives
// read_scale * state^T reader. The problem says how it decays, and whether reads are strict.
struct Scan {
  View<4> reader, writer, value;
  View<4> from, to;  // [sequence, head, depth, width]; either may be absent.
  View<5> history;   // Optional. A scan stores it, and a reverse scan adds it to the state.
  float write_scale = 1;
  float read_scale = 1;
  bool reverse = false;
};

// `out` is the sum of one or two scans, and of the heads if it has only one.
struct Job {
  Scan scans[2];
  int scan_count = 1;
  View<4> out;
  int64_t out_heads = 0;
  int64_t depth = 0;
  int64_t width = 0;
};

inline Job forward_job(const Problem& p) {
  return {.scans = {{.reader = p.q,
                     .writer = p.k,
                     .value = p.v,
                     .from = p.initial_state,
                     .to = p.final_state,
                     .history = p.history,
                     .read_scale = static_cast<float>(p.scale)}},
          .out = p.o,
          .out_heads = p.heads,
          .depth = p.key_dim,
          .width = p.value_dim};
}

}  // namespace dk::linear_attention::recurrent
