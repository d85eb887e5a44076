// The portable chunked kernels for fp16, with any gates.
#include "ops/delta_rule/cuda/chunked/portable.cuh"

namespace dk::delta_rule::chunked {

template void launch_portable<Float16, Gates::kPerChannel>(Scans, const Context&, const Schedule&,
                                                           bool);

}  // namespace dk::delta_rule::chunked
