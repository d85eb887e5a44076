// The backward scans for Hopper.
#pragma once

#include "ops/delta_rule/cuda/chunked/sm90.cuh"
#include "ops/delta_rule_backward/cuda/chunked/scans.cuh"

namespace dk::delta_rule::backward {

template <Gates kGates, int kValues>
void launch_hopper_scans(Scans scans, const Context& context, const Schedule& schedule,
                         bool summarises) {
  using S = chunked::HopperShape<kGates, kValues>;
  launch_scans<S, chunked::Hopper<S>>(scans, context, schedule, summarises);
}

}  // namespace dk::delta_rule::backward
