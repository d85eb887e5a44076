// The tile kernel for Hopper.
#include "ops/delta_rule_backward/cuda/chunked/tile_kernel.cuh"
#include "platform/cuda/sm90_tiles.cuh"

namespace dk::delta_rule::backward {

void launch_hopper_tiles(const Problem& p, const Context& context, const TileWork& work) {
  launch_tiles<cuda::WarpgroupMma>(p, context, work);
}

}  // namespace dk::delta_rule::backward
