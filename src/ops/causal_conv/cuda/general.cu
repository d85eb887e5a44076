// The general CUDA convolution: any width, strides and dtypes, a thread to a channel.
#include <cstdint>

#include "ops/causal_conv/cuda/channel.cuh"
#include "ops/causal_conv/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"

namespace dk::causal_conv {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kTileTokens = 16;
constexpr int64_t kBlocksPerMultiprocessor = 32;

// Each sequence's start comes first, then the tiles.
DK_INLINE int64_t task_count(const Problem& p) {
  return (p.sequences.count + (p.y ? p.sequences.tile_count(kTileTokens) : 0)) * p.channels;
}

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Problem p, int32_t* error_flag) {
  const Sequences& sequences = p.sequences;
  const cuda::Share share = cuda::share_of_grid();
  const int64_t tasks = task_count(p);
  for (int64_t task = share.index; task < tasks; task += share.count) {
    const int64_t tile = task / p.channels - sequences.count;
    const bool is_start = tile < 0;
    const int64_t n = is_start ? task / p.channels : sequences.sequence_of_tile(tile, kTileTokens);
    const Channel channel(p, n, task % p.channels);
    int64_t begin = 0;
    int64_t end = p.width - 1;
    if (!is_start) {
      const int64_t first = (tile - sequences.first_tile(n, kTileTokens)) * kTileTokens;
      begin = greater(first, p.width - 1);
      end = first + kTileTokens;
    }
    end = lesser(end, channel.sequence().length);
    for (int64_t t = begin; t < end; ++t) channel.write_output(t);
    if (is_start) {
      channel.write_state();
      if (task % p.channels == 0) cuda::report_faults(channel.sequence(), error_flag);
    }
  }
  zero_gaps(p);
}

void run(const Problem& p, const Context& context) {
  const int64_t most =
      kBlocksPerMultiprocessor * cuda::device_info(context.device.index).multiprocessors;
  const int64_t blocks = greater<int64_t>(ceil_div<int64_t>(task_count(p), kThreads), 1);
  cuda::launch<general_kernel>(context, {lesser(blocks, most), kThreads}, p, context.error_flag);
}

}  // namespace

constinit const Kernel<Problem> kCudaGeneral = {
    .name = "cuda_general", .backend = Backend::kCuda, .general = true, .run = run};

}  // namespace dk::causal_conv
