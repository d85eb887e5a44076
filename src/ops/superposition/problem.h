// Validated calls of the stream superposition and its gradients. deltakern/block_index.h has the
// formula.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/view.h"
#include "deltakern/block_index.h"

namespace dk::superposition {

inline constexpr int kStreams = 3;

// A row's place in tensors of shape [batch, head, token, channel].
struct RowIndex {
  int64_t batch, head, token;

  DK_INLINE int64_t offset(const View<4>& view, int64_t channel = 0) const {
    return view.offset(batch, head, token, channel);
  }
};

// Plain data, so it can be a CUDA kernel argument.
struct Problem {
  dk_device device = {};
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t tokens = 0;
  int64_t channels = 0;  // D >= 1

  View<4> streams[kStreams], output;  // [batch, head, token, channel]
  View<4> gates;                      // [batch, head, token, stream]; optional
  bool softmax = false;               // The gates are logits.
  bool shared_gates = false;          // They came without an axis of heads.

  DK_INLINE int64_t rows() const { return batch * heads * tokens; }
  DK_INLINE RowIndex locate(int64_t row) const {
    return {row / tokens / heads, row / tokens % heads, row % tokens};
  }

  template <class Real>
  DK_INLINE void load_weights(RowIndex row, Real (&w)[kStreams]) const {
    for (int s = 0; s < kStreams; ++s) {
      w[s] = gates ? gates.load<Real>(row.offset(gates, s)) : Real{1} / kStreams;
    }
    if (!softmax) return;
    const Real most = greater(w[0], greater(w[1], w[2]));
    for (Real& each : w) {
      if constexpr (sizeof(Real) == sizeof(float)) {
        each = expf(each - most);
      } else {
        each = std::exp(each - most);
      }
    }
    const Real inverse = 1 / (w[0] + w[1] + w[2]);
    for (Real& each : w) each *= inverse;
  }
};

// The only validation of this op. Throws Error.
Problem validate(const dk_superposition_args& args);

namespace backward {

// Each gradient is indexed like its tensor. All but `grad_output` are optional.
struct Problem {
  dk_device device = {};
  superposition::Problem forward;  // Without its output.
  View<4> grad_output, grad_streams[kStreams], grad_gates;

  // A group is the rows that share a gate: consecutive heads of one token. It may be empty.
  DK_INLINE int64_t group_heads() const { return forward.shared_gates ? forward.heads : 1; }
  DK_INLINE int64_t groups() const {
    return forward.shared_gates ? forward.batch * forward.tokens : forward.rows();
  }
  DK_INLINE RowIndex first_row(int64_t group) const {
    if (!forward.shared_gates) return forward.locate(group);
    return {group / forward.tokens, 0, group % forward.tokens};
  }

  // `dots` are those of grad_output with each stream, over a group.
  template <class Real>
  DK_INLINE void store_grad_gates(RowIndex row, const Real (&w)[kStreams],
                                  const Real (&dots)[kStreams]) const {
    for (int s = 0; s < kStreams; ++s) {
      // As differences, which keep their digits where one weight is nearly 1.
      const int a = (s + 1) % kStreams;
      const int b = (s + 2) % kStreams;
      const Real by_logit = w[s] * (w[a] * (dots[s] - dots[a]) + w[b] * (dots[s] - dots[b]));
      grad_gates.store(row.offset(grad_gates, s), forward.softmax ? by_logit : dots[s]);
    }
  }
};

Problem validate(const dk_superposition_backward_args& args);

}  // namespace backward
}  // namespace dk::superposition
