#include "ops/linear_attention/cuda/wide/passes.cuh"
#include "ops/linear_attention_backward/cuda/wide_decay.h"

namespace dk::linear_attention::wide {
namespace {

// A head's gradient is the sum of all shares. A token's is the sum of those whose span holds it: a
// share starts to count at its writer and stops at its reader, which makes it a running sum.
__global__ void __launch_bounds__(kPassThreads)
    gather_kernel(const __grid_constant__ Frame frame, const __grid_constant__ DecayShares s) {
  __shared__ double changes[kMostChunkTokens];
  begin_pass();
  const Block block(frame.chunks, frame.chunks.heads, 1);
  const Chunk& chunk = block.chunk;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto row_of = [&](const Matrix& shares, int t) {
    return shares.pointer<float>(shares.origin(chunk, block.head, t));
  };

  double total = 0;  // Per token: what counts from the chunk's start.
  if (s.dots != nullptr && chunk.length > 0) {
    const float* dots = s.dots + blockIdx.x * s.dots_each;
#pragma unroll 8
    for (int64_t i = thread; i < s.dots_each; i += kPassThreads) total += dots[i];
    const ChunkDecay decay(frame, chunk, block.head);
    total *= decay.slope(decay.whole());
  }
  const int squares = ceil_div(chunk.length, kSide);
  for (int t = thread; t < chunk.length; t += kPassThreads) {
    const double read = s.reads ? *row_of(s.reads, t) : 0;
    const double write = s.writes ? *row_of(s.writes, t) : 0;
    const float* within = row_of(s.within, t);
    double as_reader = 0;
    double as_writer = 0;
#pragma unroll 4
    for (int j = 0; j <= squares; ++j) {
      const double share = within[j];
      as_reader += j <= t / kSide ? share : 0;
      as_writer += j <= t / kSide ? 0 : share;
    }
    total += s.per_token ? read : read + write + as_reader;
    changes[t] = write + as_writer - read - as_reader;
  }
  total = block_sum(total);
  if (s.per_chunk && thread == 0) {
    s.per_chunk.store(s.per_chunk.offset(blockIdx.x / frame.chunks.heads, block.head), total);
  }
  if (!s.per_token || thread >= cuda::kWarpSize) return;

  for (int first = 0; first < chunk.length; first += cuda::kWarpSize) {
    const int t = first + thread;
    const int latest = t - 1 + frame.decay.last;  // The last token that acts before t's decay.
    total += running_sum(t < chunk.length && latest >= 0 ? changes[latest] : 0);
    if (t < chunk.length) {
      s.per_token.store(s.per_token.offset(chunk.batch, chunk.token + t, block.head), total);
    }
    total = __shfl_sync(cuda::kAllLanes, total, cuda::kWarpSize - 1);
  }
}

__global__ void __launch_bounds__(kPassThreads)
    add_kernel(int slots, const View<2> per_chunk, const View<1> per_head) {
  begin_pass();
  double total = 0;
  for (auto slot = static_cast<int>(threadIdx.x); slot < slots; slot += kPassThreads) {
    total += *per_chunk.pointer<float>(slot, blockIdx.x);
  }
  total = block_sum(total);
  if (threadIdx.x == 0) per_head.store(per_head.offset(blockIdx.x), total);
}

}  // namespace

void gather_shares(const Frame& frame, const DecayShares& shares, const Context& context) {
  launch_pass<gather_kernel>(context, int64_t{frame.chunks.slots} * frame.chunks.heads, frame,
                             shares);
}

void add_chunks(const Frame& frame, const View<2>& per_chunk, const View<1>& per_head,
                const Context& context) {
  launch_pass<add_kernel>(context, frame.chunks.heads, frame.chunks.slots, per_chunk, per_head);
}

}  // namespace dk::linear_attention::wide
