// Chains the summaries of a split sequence: N becomes M S + N, with S the state before its piece.
// Value columns are independent, so a block takes eight of them through all pieces, in fp32.
#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::delta_rule::chunked {
namespace {

constexpr int kColumns = 8;
constexpr int kTerms = 32;  // Of each sum over K, for one thread.
constexpr int kMaxThreads = 512;

// Thread (key, group) adds up the terms from kTerms * group, and again kTerms * groups further on.
__global__ void __launch_bounds__(kMaxThreads, 1)
    chain_kernel(const __grid_constant__ Problem p, const __grid_constant__ Schedule schedule) {
  const int64_t anchor = blockIdx.x / p.value_heads;
  const int64_t head = blockIdx.x % p.value_heads;
  const Piece piece = schedule.piece(p.sequences, anchor);
  if (piece.index != 0 || piece.count < 3) return;

  const auto keys = static_cast<int>(p.key_dim);
  const int padded_keys = round_up(keys, kTerms);
  const int groups = static_cast<int>(blockDim.x) / padded_keys;
  const int key = static_cast<int>(threadIdx.x) % padded_keys;
  const int group = static_cast<int>(threadIdx.x) / padded_keys;
  float* state = cuda::dynamic_shared<float>();    // [column, key]
  float* shares = state + kColumns * padded_keys;  // [group, column, key]
  const auto columns_of = [&](int64_t index) {
    return schedule.summary(p, anchor + index, head) + int64_t{blockIdx.y} * kColumns * keys + key;
  };
  float m[kTerms];
  const auto load_transition = [&](int64_t index, int first) {
    const float* from = schedule.summary(p, anchor + index, head) + p.value_dim * keys + key;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      m[i] = key < keys && first + i < keys ? from[(first + i) * keys] : 0.0F;
    }
  };

  load_transition(1, kTerms * group);
  for (int c = group; c < kColumns; c += groups) {
    state[c * padded_keys + key] = key < keys ? columns_of(0)[c * keys] : 0.0F;
  }
  for (int64_t index = 1; index < piece.count - 1; ++index) {
    float* result = columns_of(index);
    float added[kColumns];
    float sums[kColumns] = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c)
      added[c] = group == 0 && key < keys ? result[c * keys] : 0.0F;
    __syncthreads();
    for (int first = kTerms * group; first < keys; first += kTerms * groups) {
      if (first != kTerms * group) load_transition(index, first);
#pragma unroll
      for (int i = 0; i < kTerms; i += 4) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          const auto s = cuda::Vector<float>::load(state + c * padded_keys + first + i);
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[c] += m[i + j] * s[j];
        }
      }
    }
    if (index + 2 < piece.count) load_transition(index + 1, kTerms * group);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      shares[(group * kColumns + c) * padded_keys + key] = sums[c] + added[c];
    }
    __syncthreads();
    for (int c = group; c < kColumns; c += groups) {
      float sum = 0.0F;
      for (int g = 0; g < groups; ++g) sum += shares[(g * kColumns + c) * padded_keys + key];
      state[c * padded_keys + key] = sum;
      if (key < keys) result[c * keys] = sum;
    }
  }
}

}  // namespace

void chain_summaries(const Problem& p, const Context& context, const Schedule& schedule) {
  const int64_t padded_keys = round_up<int64_t>(p.key_dim, kTerms);
  const int64_t groups = lesser(padded_keys / kTerms, kMaxThreads / padded_keys);
  const int64_t shared_bytes = (groups + 1) * kColumns * padded_keys * int64_t{sizeof(float)};
  cuda::launch<chain_kernel>(context,
                             {{schedule.anchors * p.value_heads, p.value_dim / kColumns},
                              groups * padded_keys,
                              shared_bytes},
                             p, schedule);
}

}  // namespace dk::delta_rule::chunked
