// The portable chunked kernels for gates per head.
#include "ops/delta_rule/cuda/chunked/portable.cuh"

namespace dk::delta_rule::chunked {

template void launch_portable<BFloat16, Gates::kPerHead>(Scans, const Context&, const Schedule&,
                                                         bool);

}  // namespace dk::delta_rule::chunked
