// The host's side of the wide kernels. A call is written once, as steps of a Pipeline, and walked
// twice: to size the workspace, and to launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "ops/linear_attention/cuda/wide/passes.h"
#include "ops/linear_attention/problem.h"

namespace dk::linear_attention::wide {

// `others` are the call's token tensors besides q, k and v.
Verdict supports(const Problem& p, const Context& context, std::initializer_list<View<4>> others);

class Pipeline {
 public:
  Pipeline(const Problem& p, const Context& context, const Multiplier& multiplier, bool launches);

  [[nodiscard]] const Frame& frame() const { return frame_; }
  [[nodiscard]] size_t workspace_bytes() const { return bytes_; }
  [[nodiscard]] int64_t value_heads() const { return p_.shared_value ? 1 : p_.heads; }
  // Whether a state passes from chunk to chunk.
  [[nodiscard]] bool chains() const { return p_.sequences.tokens > frame_.chunks.size; }

  template <class Pass, class... Args>
  void launch(Pass pass, const Args&... args) const {
    if (launches_) pass(frame_, args..., context_);
  }

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(context_.workspace) + bytes_;
    bytes_ += round_up<size_t>(count * sizeof(T), DK_WORKSPACE_ALIGNMENT);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): no base in sizing.
  }

  // Room for each chunk and head: an operand's planes, or floats.
  Matrix take_operand(Rows rows, int64_t channels) {
    return take_matrix(DK_BFLOAT16, rows, p_.heads, channels, frame_.planes);
  }
  Matrix take_floats(Rows rows, int64_t channels) {
    return take_matrix(DK_FLOAT32, rows, p_.heads, channels, 1);
  }

  // A token tensor as an operand: itself if it can be read in place, else a copy.
  Matrix operand(const View<4>& view, int64_t heads, int64_t channels);
  // The same for values. `plain` is their operand without a weight.
  Matrix weighted(const View<4>& view, const Matrix& plain, Weight weight);

  // A product in floats, of a token or state's rows and `columns`.
  Matrix product(const Term& term, Rows rows, int64_t columns);
  // The tiles of a b^T on and below the diagonal.
  Matrix scores(const Matrix& a, const Matrix& b);
  // A product into one of the caller's token tensors.
  void write_product(std::initializer_list<Term> terms, const View<4>& out, int64_t channels);

  // Fills in and runs a Scan, to which each chunk adds keys^T values. Returns its `states`, which
  // are absent if all are zero. `values` is read only if needs_values(end).
  Matrix carry(Scan scan, const View<4>& start, const View<4>& end, const Matrix& keys,
               const Matrix& values);
  [[nodiscard]] bool needs_values(const View<4>& end) const { return end || chains(); }

 private:
  Matrix take_matrix(dk_dtype dtype, Rows rows, int64_t heads, int64_t channels, int copies);
  [[nodiscard]] Matrix given_tokens(const View<4>& view, int64_t heads, int64_t channels) const;
  [[nodiscard]] Matrix given_states(const View<4>& view) const;
  [[nodiscard]] bool is_operand(const Matrix& given) const;
  Matrix staged(const View<4>& view, int64_t heads, int64_t channels, Weight weight);
  Matrix into_floats(const Term& term, Rows rows, int64_t columns, bool triangular);
  [[nodiscard]] Product plan(std::initializer_list<Term> terms, Rows rows, int64_t columns,
                             dk_dtype dtype, bool triangular = false, bool may_split = false) const;
  void run(const Product& product) const;

  const Problem& p_;
  const Context& context_;
  const Multiplier& multiplier_;
  bool launches_;
  Frame frame_;
  size_t bytes_ = 0;
};

// A table row's functions. `kWalk(p, context, multiplier, launches)` returns the workspace's size.
template <class Call, auto kWalk, const Multiplier& kMultiplier>
struct Walks {
  static size_t workspace_bytes(const Call& p, const Context& context) {
    return kWalk(p, context, kMultiplier, false);
  }
  static void run(const Call& p, const Context& context) { kWalk(p, context, kMultiplier, true); }
};

}  // namespace dk::linear_attention::wide
