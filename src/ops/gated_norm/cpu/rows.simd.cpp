// The gated norm in vectors of float32, threaded over groups of rows.
#include "ops/gated_norm/cpu/rows.h"

#include "ops/gated_norm/cpu/stage.h"
#include "platform/cpu/threads.h"

namespace dk::gated_norm::DK_ISA {
namespace {

// Elements for which a thread is worth waking, and the most that one task takes.
constexpr int64_t kLeastTaskElements = 8192;
constexpr int64_t kMostTaskElements = 131072;

// Replaces the floats from `begin` to `end`, in whole groups of vectors. Returns where it stopped.
DK_INLINE int64_t activate(dk_norm_gate gate, float* z, int64_t begin, int64_t end) {
  for (; begin < end; begin += kGateVectors * kLanes) {
    Floats powers[kGateVectors];
    DK_UNROLL for (int i = 0; i < kGateVectors; ++i) powers[i] =
        -simd::load(z + begin + i * kLanes);
    simd::exp_each(powers);
    DK_UNROLL for (int i = 0; i < kGateVectors; ++i) {
      float* at = z + begin + i * kLanes;
      simd::store(at, (gate == DK_NORM_GATE_SILU ? simd::load(at) : simd::broadcast(1)) /
                          (1.0F + powers[i]));
    }
  }
  return begin;
}

void run_stage(const Problem& p, const Stage& stage) {
  float inverses[Stage::kMostRows];
  for (int64_t row = 0, activated = 0; row < stage.rows; ++row) {
    stage.prefetch(p.x, row);
    stage.prefetch(p.z, row);
    stage.prefetch(p.y, row);
    Floats squares = {};
    for (int64_t i = row * stage.stride; i < (row + 1) * stage.stride; i += kLanes) {
      squares = simd::multiply_add(simd::load(stage.sum + i), simd::load(stage.sum + i), squares);
    }
    inverses[row] = stage.inverse_rms(simd::sum_lanes(squares, squares).first);
    activated = activate(p.gate, stage.z, activated, (row + 1) * stage.stride);
  }
  for (int64_t row = 0; row < stage.rows; ++row) {
    const float* sum = stage.sum + row * stage.stride;
    float* z = stage.z + row * stage.stride;
    const float inverse = inverses[row];
    for (int64_t d = 0; d < stage.stride; d += kLanes) {
      const Floats affine = simd::multiply_add(
          simd::load(sum + d) * inverse, simd::load(stage.scale + d), simd::load(stage.offset + d));
      simd::store(z + d, affine * simd::load(z + d));
    }
  }
  stage.store(p.y, stage.z);
  stage.store(p.sum, stage.sum);
}

size_t scratch_bytes(const Problem& p) {
  cpu::Arena<float> arena;
  const Stage unused(p, arena);
  return arena.bytes();
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& /*context*/) {
  return cpu::workspace_for(scratch_bytes(p));
}

void run(const Problem& p, const Context& context) {
  const int64_t share = ceil_div(p.rows, cpu::thread_count(context));
  const int64_t rows = lesser(greater(share, ceil_div(kLeastTaskElements, p.channels)),
                              ceil_div(kMostTaskElements, p.channels));
  const auto task = [&](int64_t index, void* scratch) {
    cpu::Arena<float> arena{static_cast<float*>(scratch)};
    Stage stage(p, arena);
    stage.load_affine();
    const int64_t end = lesser((index + 1) * rows, p.rows);
    for (int64_t row = index * rows; row < end; row += stage.rows) {
      stage.load_inputs(row, end);
      run_stage(p, stage);
    }
  };
  cpu::run_tasks(context, ceil_div(p.rows, rows), scratch_bytes(p), task);
}

}  // namespace dk::gated_norm::DK_ISA
