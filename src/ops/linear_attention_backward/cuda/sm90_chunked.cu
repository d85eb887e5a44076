// The Hopper kernel of the chunks' gradients.
#include "ops/linear_attention/cuda/chunked/sm90.cuh"
#include "ops/linear_attention_backward/cuda/chunked/gradients.cuh"

namespace dk::linear_attention::chunked {

void launch_hopper_gradients(const Job& job, const Context& context, const KeyOutputs& outputs) {
  GradientProgram<Hopper>::launch(job, context, outputs);
}

}  // namespace dk::linear_attention::chunked
