// The Hopper backward scans for gates per head.
#include "ops/delta_rule_backward/cuda/chunked/sm90_scans.cuh"

namespace dk::delta_rule::backward {

template void launch_hopper_scans<Gates::kPerHead, 64>(Scans, const Context&, const Schedule&,
                                                       bool);
template void launch_hopper_scans<Gates::kPerHead, 128>(Scans, const Context&, const Schedule&,
                                                        bool);

}  // namespace dk::delta_rule::backward
