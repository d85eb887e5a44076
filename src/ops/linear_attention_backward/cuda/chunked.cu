// The portable kernel of the chunks' gradients.
#include "ops/linear_attention/cuda/chunked/portable.cuh"
#include "ops/linear_attention_backward/cuda/chunked/gradients.cuh"

namespace dk::linear_attention::chunked {

void launch_portable_gradients(const Job& job, const Context& context, const KeyOutputs& outputs) {
  GradientProgram<Portable>::launch(job, context, outputs);
}

}  // namespace dk::linear_attention::chunked
