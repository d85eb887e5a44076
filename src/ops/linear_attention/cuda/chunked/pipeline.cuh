// How the warps of a chunked kernel share a block's steps.
//
// One warp streams the steps' operands through a ring of panels. Three take turns to describe a
// step and its decays. The rest, the workers, each own 16 rows of every product. A Program says
// which steps a block has (for_steps), what they read (panels, request), and what workers do
// (work).
#pragma once

#include <cstdint>
#include <numeric>

#include "ops/linear_attention/cuda/chunked/helpers.cuh"
#include "ops/linear_attention/cuda/chunked/workbench.cuh"
#include "platform/cuda/device.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention::chunked {

template <class Platform>
inline constexpr int kThreads = (kHelperWarps + Shared<Platform>::kWorkers) * cuda::kWarpSize;

template <class Platform, class Program>
__global__ void __launch_bounds__(kThreads<Platform>, Platform::kBlocksPerMultiprocessor)
    chunked_kernel(const __grid_constant__ Job job, const __grid_constant__ Program program,
                   const __grid_constant__ typename Platform::Maps maps) {
  constexpr int kWorkerThreads = Shared<Platform>::kWorkers * cuda::kWarpSize;
  auto& shared = *cuda::dynamic_shared<Shared<Platform>>();
  const auto thread = static_cast<int>(threadIdx.x);
  maps.prefetch(job, thread - cuda::kWarpSize);
  if (thread < Platform::kRingPanels) {
    shared.loaded[thread].init(cuda::kWarpSize);
    shared.released[thread].init(kWorkerThreads);
  }
  if (thread < kPlanners) {
    shared.planned[thread].init(cuda::kWarpSize);
    shared.done[thread].init(kWorkerThreads);
  }
  if (thread == 0) shared.workers.init(kWorkerThreads);
  Platform::Mma::publish_tiles();
  __syncthreads();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  if (job.p.sequences.cu_seqlens) program.handle_unused(job);

  const int warp = cuda::warp_index();
  if (warp < kHelperWarps) {
    Platform::template become_helper<Program::kHelperRegisters>();
    if (warp == kPlanners) {
      load_steps<Platform>(job, program, maps);
    } else {
      plan_steps<Platform>(job, program, warp);
    }
  } else {
    Platform::template become_worker<Program::kHelperRegisters>();
    Workbench<Platform> bench(job, warp - kHelperWarps);
    Steps<Platform> steps;
    for (int kind = steps.kind(); kind != Step::kEnd; kind = steps.kind()) {
      program.work(bench, steps, kind);
    }
  }
}

// Reports the faulty sequences of a packed call, and zeroes the rows of job.out between sequences.
__device__ __forceinline__ void handle_unused_rows(const Job& job) {
  const Sequences& sequences = job.p.sequences;
  const cuda::Share share = cuda::share_of_grid();
  for (int64_t n = share.index; n < sequences.count; n += share.count) {
    cuda::report_faults(sequences[n], job.error_flag);
  }
  cuda::zero_gaps(sequences, job.out, job.out_heads, job.values);
}

// Blocks stay, and take every so-manieth task. Where the kinds of task repeat with `period`, the
// number of blocks is made coprime to it, so that each gets all kinds.
template <class Platform, class Program>
void launch_program(const Job& job, const Context& context, const Program& program,
                    int period = 1) {
  static_assert(sizeof(Shared<Platform>) <= Platform::kSharedLimit);
  int blocks =
      Platform::kBlocksPerMultiprocessor * cuda::device_info(context.device.index).multiprocessors;
  while (blocks < program.tasks && std::gcd(blocks, period) > 1) --blocks;
  const cuda::LaunchShape shape = {lesser(blocks, program.tasks), kThreads<Platform>,
                                   sizeof(Shared<Platform>), /*overlap=*/true};
  cuda::launch<chunked_kernel<Platform, Program>>(context, shape, job, program,
                                                  typename Platform::Maps(job));
}

}  // namespace dk::linear_attention::chunked
