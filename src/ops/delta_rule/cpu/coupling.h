// The products of one token's probe and query with the keys of its chunk, for both passes.
#pragma once

#include "platform/cpu/simd.h"

namespace dk::delta_rule::DK_ISA {

using namespace cpu::DK_ISA;  // NOLINT(google-build-using-namespace)

struct Coupling {
  int64_t depth;
  const float* probe;   // [2, depth]: the probe, then the query
  const float* decays;  // [depth]: the token's own
  float* keys;          // [count, depth]
  float* erased;        // [count]: the probe's products
  float* attended;      // [count]: the query's

  // With kDecays, the keys, all earlier ones, first take the token's decay.
  template <bool kDecays>
  DK_INLINE void with_keys(int64_t count) const {
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) with_block<4, kDecays>(j);
    if (count - j == 3) with_block<3, kDecays>(j);
    if (count - j == 2) with_block<2, kDecays>(j);
    if (count - j == 1) with_block<1, kDecays>(j);
  }

  template <int kKeys, bool kDecays>
  DK_INLINE void with_block(int64_t first) const {
    float* block = keys + first * depth;
    Floats with_probe[kKeys] = {};
    Floats with_query[kKeys] = {};
    for (int64_t d = 0; d < depth; d += kLanes) {
      const Floats e = load(probe + d);
      const Floats q = load(probe + depth + d);
      const Floats decay = kDecays ? load(decays + d) : Floats{};
      DK_UNROLL for (int j = 0; j < kKeys; ++j) {
        Floats key = load(block + j * depth + d);
        if constexpr (kDecays) store(block + j * depth + d, key *= decay);
        with_probe[j] = multiply_add(e, key, with_probe[j]);
        with_query[j] = multiply_add(q, key, with_query[j]);
      }
    }
    DK_UNROLL for (int j = 0; j < kKeys; ++j) {
      const Sums sums = sum_lanes(with_probe[j], with_query[j]);
      erased[first + j] = sums.first;
      attended[first + j] = sums.second;
    }
  }
};

}  // namespace dk::delta_rule::DK_ISA
