// The norm's gradients in vectors of float32. reference.cpp has the formulas.
#include "ops/gated_norm_backward/cpu/rows.h"

#include "ops/gated_norm/cpu/stage.h"
#include "ops/gated_norm_backward/cpu/parts.h"

namespace dk::gated_norm::backward::DK_ISA {
namespace {

namespace simd = cpu::DK_ISA;
using gated_norm::DK_ISA::kGateVectors;
using gated_norm::DK_ISA::Stage;
using simd::Floats;
using simd::kLanes;
using simd::load;
using simd::multiply_add;
using simd::store;

// Sums over rows move from float32 to float64 this often.
constexpr int64_t kRowsPerFlush = 256;

class Gradients {
 public:
  Gradients(const Problem& p, cpu::Arena<float>& arena)
      : p_(p),
        stage_(p.forward, arena),
        grad_(stage_.take_array(arena)),
        sums_(arena.take(2 * stage_.stride)) {}

  void run(const Part& part) {
    stage_.load_affine();
    for (int64_t row = part.begin; row < part.end;) {
      for (int64_t i = 0; i < 2 * stage_.stride; i += kLanes) store(sums_ + i, Floats{});
      for (const int64_t end = lesser(row + kRowsPerFlush, part.end); row < end;
           row += stage_.rows) {
        stage_.load_inputs(row, end);
        run_stage();
      }
      const int64_t channels = p_.forward.channels;
      for (int64_t d = 0; part.sums != nullptr && d < channels; ++d) {
        part.sums[d] += sums_[d];
        part.sums[channels + d] += sums_[stage_.stride + d];
      }
    }
  }

 private:
  void run_stage() const {
    stage_.load(p_.grad_y, grad_);
    simd::Sums totals[Stage::kMostRows];
    for (int64_t row = 0, activated = 0; row < stage_.rows; ++row) {
      stage_.prefetch(p_.forward.x, row);
      stage_.prefetch(p_.forward.z, row);
      stage_.prefetch(p_.grad_y, row);
      activated = activate(activated, (row + 1) * stage_.stride);
      totals[row] = apply_gate(row * stage_.stride);
    }
    for (int64_t row = 0; row < stage_.rows; ++row) {
      stage_.prefetch(p_.grad_x, row);
      stage_.prefetch(p_.grad_z, row);
      finish_row(row * stage_.stride, totals[row]);
    }
    stage_.add(p_.grad_sum, grad_);
    stage_.store(p_.grad_x, grad_);
    stage_.store(p_.grad_residual, grad_);
    stage_.store(p_.grad_z, stage_.z);
  }

  // Puts the gate in `spare` and its slope in `z`, in whole groups of vectors. Returns where it
  // stopped. Both tails of the sigmoid come from exp(-|z|), as 1 minus one of them would cancel.
  [[nodiscard]] DK_INLINE int64_t activate(int64_t begin, int64_t end) const {
    const bool silu = p_.forward.gate == DK_NORM_GATE_SILU;
    for (; begin < end; begin += kGateVectors * kLanes) {
      Floats powers[kGateVectors];
      DK_UNROLL for (int i = 0; i < kGateVectors; ++i) {
        const auto bits = bit_cast<simd::Words>(load(stage_.z + begin + i * kLanes));
        powers[i] = bit_cast<Floats>(bits | 0x80000000U);
      }
      simd::exp_each(powers);
      DK_UNROLL for (int i = 0; i < kGateVectors; ++i) {
        const int64_t at = begin + i * kLanes;
        const Floats z = load(stage_.z + at);
        const Floats upper = 1.0F / (1.0F + powers[i]);
        const Floats lower = powers[i] * upper;
        const Floats sigmoid = z < 0 ? lower : upper;
        store(stage_.spare + at, silu ? z * sigmoid : sigmoid);
        store(stage_.z + at, silu ? multiply_add(z, lower * upper, sigmoid) : lower * upper);
      }
    }
    return begin;
  }

  // Leaves grad_y * gate(z) in `grad_` and grad_y * gate'(z) in `z`. Returns the row's sum of
  // squares, and its product with grad_n.
  [[nodiscard]] DK_INLINE simd::Sums apply_gate(int64_t first) const {
    Floats squares = {};
    Floats product = {};
    for (int64_t d = 0, at = first; d < stage_.stride; d += kLanes, at += kLanes) {
      const Floats sum = load(stage_.sum + at);
      const Floats grad_y = load(grad_ + at);
      const Floats grad_affine = grad_y * load(stage_.spare + at);
      store(grad_ + at, grad_affine);
      store(stage_.z + at, grad_y * load(stage_.z + at));
      squares = multiply_add(sum, sum, squares);
      product = multiply_add(grad_affine * load(stage_.scale + d), sum, product);
    }
    return simd::sum_lanes(squares, product);
  }

  DK_INLINE void finish_row(int64_t first, simd::Sums totals) const {
    const float inverse = stage_.inverse_rms(totals.first);
    const float mean = totals.second * inverse / static_cast<float>(p_.forward.channels);
    float* grad_bias = sums_ + stage_.stride;
    for (int64_t d = 0, at = first; d < stage_.stride; d += kLanes, at += kLanes) {
      const Floats n = load(stage_.sum + at) * inverse;
      const Floats scale = load(stage_.scale + d);
      const Floats grad_affine = load(grad_ + at);
      store(grad_ + at, multiply_add(grad_affine, scale, n * -mean) * inverse);
      store(stage_.z + at, load(stage_.z + at) * multiply_add(n, scale, load(stage_.offset + d)));
      store(sums_ + d, multiply_add(grad_affine, n, load(sums_ + d)));
      store(grad_bias + d, load(grad_bias + d) + grad_affine);
    }
  }

  const Problem& p_;
  Stage stage_;
  float* grad_;  // grad_y at first, grad_x at last
  float* sums_;  // grad_weight, then grad_bias
};

size_t scratch_bytes(const Problem& p) {
  cpu::Arena<float> arena;
  const Gradients unused(p, arena);
  return arena.bytes();
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& context) {
  return sums_bytes(p, context) + cpu::workspace_for(scratch_bytes(p));
}

void run(const Problem& p, const Context& context) {
  Context after_sums = context;
  after_sums.workspace = static_cast<char*>(context.workspace) + sums_bytes(p, context);
  cpu::run_tasks(after_sums, part_count(p), scratch_bytes(p), [&](int64_t index, void* scratch) {
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Gradients(p, arena).run(start_part(p, index, context.workspace));
  });
  finish_parts(p, context.workspace);
}

}  // namespace dk::gated_norm::backward::DK_ISA
