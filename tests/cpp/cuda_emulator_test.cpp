// The emulator's own promises, which the tests of the kernels rely on, and the launch helpers.
#ifdef DK_CUDA_EMULATED
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <set>
#include <vector>

#include "core/error.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/operand.cuh"

namespace dk::cuda {
namespace {

constexpr int kThreads = 128;

// Each thread reads what its mirror image in another warp wrote.
__global__ void mirror(float* out, bool with_barrier) {
  auto* shared = dynamic_shared<float>();
  shared[threadIdx.x] = warp_sum(static_cast<float>(threadIdx.x));
  if (with_barrier) __syncthreads();
  out[blockIdx.x * kThreads + threadIdx.x] = shared[kThreads - 1 - threadIdx.x];
}

// Warp 1 waits at a named barrier for warp 0, and warp 2 for a word that warp 1 sets.
__global__ void relay(int* out) {
  auto* words = dynamic_shared<int>();
  const unsigned warp = threadIdx.x / kWarpSize;
  int& own = emulator::thread_slot<int>();
  own += static_cast<int>(threadIdx.x);
  if (warp == 0) {
    words[0] = 5;
    emulator::barrier_arrive(1, 2 * kWarpSize);
  } else if (warp == 1) {
    emulator::barrier_sync(1, 2 * kWarpSize);
    words[1] = words[0] + 1;
  } else {
    emulator::wait_until([&] { return words[1] != -1; });
    out[blockIdx.x] = words[1] + emulator::exchange(own)[3];
  }
}

__global__ void stall() {
  emulator::wait_until([] { return false; });
}

dk_status status_of(const LaunchShape& shape) {
  try {
    launch<stall>({}, shape);
  } catch (const Error& error) {
    return error.status();
  }
  return DK_OK;
}

TEST(Emulator, ShufflesAndBarriersExchangeValues) {
  std::vector<float> out(size_t{6} * kThreads);
  launch<mirror>({}, {6, kThreads, kThreads * sizeof(float)}, out.data(), true);
  for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(out[i], 496 + 1024 * (3 - i / 32 % 4)) << i;
}

TEST(Emulator, AMissingBarrierShowsInEveryWarp) {
  std::vector<float> out(size_t{6} * kThreads);
  launch<mirror>({}, {6, kThreads, kThreads * sizeof(float)}, out.data(), false);
  std::set<size_t> warps;
  for (size_t i = 0; i < out.size(); ++i) {
    if (std::isnan(out[i])) warps.insert(i / 32 % 4);
  }
  EXPECT_EQ(warps.size(), 4);
}

TEST(Emulator, NamedBarriersAndPredicatesOrderWarps) {
  std::vector<int> out(6);
  launch<relay>({}, {6, 96, 2 * sizeof(int)}, out.data());
  EXPECT_EQ(out, std::vector<int>(6, 6 + 67));
}

TEST(EmulatorDeathTest, ReportsADeadlock) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(launch<stall>({}, {1, kThreads}), "deadlock");
}

TEST(CudaLaunch, ChecksItsLimits) {
  EXPECT_EQ(status_of({0, kThreads}), DK_OK);
  EXPECT_EQ(status_of({1, 1025}), DK_ERROR_LAUNCH);
  EXPECT_EQ(status_of({1, kThreads, 228 << 10}), DK_ERROR_LAUNCH);
  EXPECT_EQ(status_of({{1, kMaxGridYZ + 1}, kThreads}), DK_ERROR_UNSUPPORTED);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST(CudaLaunch, DivisorIsExact) {
  constexpr uint32_t kTop = INT32_MAX;
  for (const uint32_t d : {1U, 2U, 3U, 7U, 641U, 65535U, 65537U, (1U << 30U) + 1, kTop}) {
    for (const uint32_t n : {0U, 1U, d - 1, d, kTop / d * d - 1, kTop / d * d, kTop}) {
      EXPECT_EQ(Divisor(d).quotient(n), n / d) << n << " / " << d;
      EXPECT_EQ(Divisor(d).remainder(n), n % d) << n << " % " << d;
    }
  }
}

}  // namespace
}  // namespace dk::cuda
#endif
