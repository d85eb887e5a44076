// The backward scans for sm_80 and later.
#pragma once

#include "ops/delta_rule/cuda/chunked/portable.cuh"
#include "ops/delta_rule_backward/cuda/chunked/scans.cuh"

namespace dk::delta_rule::backward {

template <Gates kGates>
void launch_portable_scans(Scans scans, const Context& context, const Schedule& schedule,
                           bool summarises) {
  const auto launch = [&]<class S>(S /*shape*/) {
    launch_scans<S, chunked::Portable<S>>(scans, context, schedule, summarises);
  };
  if (scans.front().key_dim <= 128) {
    launch(chunked::PortableShape<BFloat16, kGates, 128>{});
  } else {
    launch(chunked::PortableShape<BFloat16, kGates, 256>{});
  }
}

}  // namespace dk::delta_rule::backward
