// The Hopper chunked kernels for gates per channel.
#include "ops/delta_rule/cuda/chunked/sm90.cuh"

namespace dk::delta_rule::chunked {

template void launch_hopper<Gates::kPerChannel, 64>(Scans, const Context&, const Schedule&, bool);
template void launch_hopper<Gates::kPerChannel, 128>(Scans, const Context&, const Schedule&, bool);

}  // namespace dk::delta_rule::chunked
