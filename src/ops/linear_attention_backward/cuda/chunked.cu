// The portable kernels of the chunks' gradients.
#include "ops/linear_attention/cuda/chunked/portable.cuh"
#include "ops/linear_attention/cuda/common.h"
#include "ops/linear_attention_backward/cuda/chunked/gradients.cuh"

namespace dk::linear_attention::chunked {
namespace {

using Piece = cuda::Vector<BFloat16>;
constexpr int kPieceSize = cuda::kVectorSize<BFloat16>;
constexpr int kSumThreads = 128;

__global__ void __launch_bounds__(kSumThreads)
    add_heads_kernel(const __grid_constant__ Job job, View<4> grad_v) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const Sequences& sequences = job.p.sequences;
  const int64_t first = cuda::share_of_grid().index * kPieceSize;
  const int64_t position = first / job.values;
  const int64_t channel = first % job.values;
  const int64_t batch = position / sequences.tokens;
  const int64_t token = position % sequences.tokens;
  if (batch >= sequences.batch) return;
  const int heads = is_in_sequence(sequences, position) ? job.heads : 0;
  float sums[kPieceSize] = {};
#pragma unroll 8
  for (int head = 0; head < heads; ++head) {
    const Piece piece = Piece::load(job.out.pointer<BFloat16>(batch, token, head, channel));
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) sums[i] += piece[i];
  }
  Piece::pack(sums).store_global(grad_v.pointer<BFloat16>(batch, token, 0, channel));
}

}  // namespace

void launch_head_sums(const Job& job, const Context& context, const View<4>& grad_v) {
  const int64_t pieces = job.p.sequences.batch * job.p.sequences.tokens * job.values / kPieceSize;
  cuda::launch<add_heads_kernel>(
      context, {ceil_div<int64_t>(pieces, kSumThreads), kSumThreads, 0, /*overlap=*/true}, job,
      grad_v);
}

void launch_portable_gradients(const Job& job, const Context& context, const KeyOutputs& outputs) {
  GradientProgram<Portable>::launch(job, context, outputs);
}

}  // namespace dk::linear_attention::chunked
