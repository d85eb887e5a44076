// A validated call of linear attention. deltakern/linear_attention.h has the formula.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/sequences.h"
#include "core/view.h"
#include "deltakern/linear_attention.h"

namespace dk::linear_attention {

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  Sequences sequences;    // No slot indices: sequence n's slots are n, or kNoSlot without a state.
  int64_t heads = 0;      // H >= 1
  int64_t key_dim = 0;    // K >= 1
  int64_t value_dim = 0;  // V >= 1

  // Indexed [batch, token, head, channel], and always present. A shared v has head stride 0.
  View<4> q, k, v, o;
  // At most one of these two is present.
  View<3> g;      // [batch, token, head]. Given per head, its other strides are 0.
  View<1> decay;  // [head]
  // Indexed [sequence, head, key channel, value channel]. They may be the same view.
  View<4> initial_state, final_state;
  View<5> history;  // [batch, token, head, key channel, value channel]

  double scale = 1;
  bool strict = false;
  bool decay_last = false;
  bool key_is_query = false;  // k was not given, and is q's view.
  bool shared_value = false;  // Several heads share one v.
  bool g_per_token = false;

  // The multiplier of a token's decay step.
  template <class Real>
  DK_INLINE Real gamma(int64_t batch, int64_t token, int64_t head) const {
    if (g) return std::exp(g.load<Real>(g.offset(batch, token, head)));
    return decay ? decay.load<Real>(decay.offset(head)) : Real{1};
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_linear_attention_args& args);

}  // namespace dk::linear_attention
