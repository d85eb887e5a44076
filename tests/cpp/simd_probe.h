// Lets tests built for the baseline call the SIMD layer of each instruction set.
#pragma once

#include "platform/cpu/isa.h"
#include "platform/cpu/tile.h"

namespace dk::cpu {

enum class Function { kExp, kSigmoid, kSilu, kSoftplus };

struct Probe {
  int64_t lanes;
  void (*apply)(Function function, float* values, int64_t count);  // On whole vectors.
  void (*sum_lanes)(const float* two_vectors, float* two_sums);
  void (*load_tile)(const Tile& from, float* to, int64_t stride);
  void (*store_tile)(const Tile& to, const float* from, int64_t stride);
};

#define DK_DECLARE_PROBE(isa) \
  namespace isa {             \
  extern const Probe kProbe;  \
  }
DK_FOR_EACH_ISA(DK_DECLARE_PROBE)

}  // namespace dk::cpu
