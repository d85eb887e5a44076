// The Hopper chunked kernels for gates per head.
#include "ops/delta_rule/cuda/chunked/sm90.cuh"

namespace dk::delta_rule::chunked {

template void launch_hopper<Gates::kPerHead, 64>(Scans, const Context&, const Schedule&, bool);
template void launch_hopper<Gates::kPerHead, 128>(Scans, const Context&, const Schedule&, bool);

}  // namespace dk::delta_rule::chunked
