// The gradients of a block of channels, a strip of times at a time. Vectors run along channels.
#pragma once

#include "ops/causal_conv/cpu/stager.h"
#include "ops/causal_conv_backward/cpu/filter.h"
#include "ops/causal_conv_backward/problem.h"

namespace dk::causal_conv::backward::DK_ISA {

using causal_conv::DK_ISA::Tiling;

class Block : public causal_conv::DK_ISA::Stager {
 public:
  // The terms of grad_bias and grad_weight are added to `totals`, [1 + W, channels], if given.
  Block(const Problem& p, Tiling tiling, float* totals, cpu::Arena<float>& arena);

  // Does the times [begin, end) of sequence n. Those before 0 are the initial state's.
  void run(int64_t n, const Sequence& sequence, int64_t begin, int64_t end);

 private:
  [[nodiscard]] float* grad_row(int64_t t) const;
  [[nodiscard]] Token token(int64_t t) const;
  [[nodiscard]] bool has_output(int64_t t) const;
  void zero_row(int64_t t) const;
  [[nodiscard]] const void* piece(const View<3>& view, int64_t first, int64_t index) const;

  void stage_outputs(int64_t end);
  void through_activation(int64_t end) const;
  void through_filter() const;
  void add_final_state();
  void store_inputs() const;

  const Problem& gradients_;
  int64_t halo_;  // W - 1
  float* totals_;
  float* sums_;   // One strip's share of the totals: short sums round less.
  float* grads_;  // By time: grad_y, then the gradient of the sums, then that of the inputs.
  int64_t* ids_;
  int64_t n_ = 0;
  TokenRange strip_;  // Wholly on one side of time 0.
};

}  // namespace dk::causal_conv::backward::DK_ISA
