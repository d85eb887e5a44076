#include "simd_probe.h"

#include "platform/cpu/simd_math.h"

namespace dk::cpu::DK_ISA {
namespace {

void apply(Function function, float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats x[] = {load(values + i)};
    if (function == Function::kExp) exp_each(x);
    if (function == Function::kSigmoid) x[0] = sigmoid(x[0]);
    if (function == Function::kSilu) silu_each(x);
    if (function == Function::kSoftplus) x[0] = softplus(x[0]);
    store(values + i, x[0]);
  }
}

void sum_two(const float* two_vectors, float* two_sums) {
  const Sums sums = sum_lanes(load(two_vectors), load(two_vectors + kLanes));
  two_sums[0] = sums.first;
  two_sums[1] = sums.second;
}

}  // namespace

constinit const Probe kProbe = {kLanes, apply, sum_two, load_tile, store_tile};

}  // namespace dk::cpu::DK_ISA
