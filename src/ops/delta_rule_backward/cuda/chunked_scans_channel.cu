// The portable backward scans for gates per channel.
#include "ops/delta_rule_backward/cuda/chunked/portable_scans.cuh"

namespace dk::delta_rule::backward {

template void launch_portable_scans<Gates::kPerChannel>(Scans, const Context&, const Schedule&,
                                                        bool);

}  // namespace dk::delta_rule::backward
