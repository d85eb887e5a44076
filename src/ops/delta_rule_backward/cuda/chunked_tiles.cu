// The tile kernel for sm_80 and later.
#include "ops/delta_rule_backward/cuda/chunked/tile_kernel.cuh"

namespace dk::delta_rule::backward {

void launch_portable_tiles(const Problem& p, const Context& context, const TileWork& work) {
  launch_tiles<cuda::WarpMma>(p, context, work);
}

}  // namespace dk::delta_rule::backward
