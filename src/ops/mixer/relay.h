// The convolution, the rule and the norm at the same time, on Hopper.
//
// A scan is serial, so a few sequences leave many SMs idle however long they are. There the
// convolution runs ahead of the scan and the norm behind it, a tile of tokens at a time.
#pragma once

#include "core/kernel.h"
#include "ops/causal_conv/problem.h"
#include "ops/delta_rule/problem.h"
#include "ops/gated_norm/problem.h"

namespace dk::mixer {

// Each reads the output of the one before. The convolution stores no state.
struct Trio {
  causal_conv::Problem convolution;
  delta_rule::Problem rule;
  gated_norm::Problem norm;
};

// It is in no table, as it leaves the states to the row that runs it.
extern const Kernel<Trio> kHopperRelay;

}  // namespace dk::mixer
