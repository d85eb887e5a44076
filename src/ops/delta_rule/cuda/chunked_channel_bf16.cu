// The portable chunked kernels for gates per channel.
#include "ops/delta_rule/cuda/chunked/portable.cuh"

namespace dk::delta_rule::chunked {

template void launch_portable<BFloat16, Gates::kPerChannel>(Scans, const Context&, const Schedule&,
                                                            bool);

}  // namespace dk::delta_rule::chunked
