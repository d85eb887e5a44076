// cuda_step with clusters, whose blocks take half of a head each.
#include "ops/mixer/cuda/step.cuh"

namespace dk::mixer::step {

void launch_halves(const Problem& p, const Context& context, bool prefetch) {
  launch<16>(p, context, prefetch);
}

}  // namespace dk::mixer::step
