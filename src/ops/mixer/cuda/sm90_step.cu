// The builds of cuda_step for usual calls.
#include "ops/mixer/cuda/step.cuh"

namespace dk::mixer::step {

void launch_usual(const Problem& p, const Context& context, Build build, bool prefetch) {
  if (build == Build::kWholeHeads) launch<8, true, false>(p, context, prefetch);
  if (build == Build::kHalfHeads) launch<16, true, false>(p, context, prefetch);
  if (build == Build::kRolesApart) launch<16, true, true>(p, context, prefetch);
}

}  // namespace dk::mixer::step
