// What the element-wise launches share: a chunk's decay, and runs of eight channels.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/linear_attention/cuda/wide/passes.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/math.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::linear_attention::wide {

inline constexpr int kPassThreads = 256;
inline constexpr int kPassWarps = kPassThreads / cuda::kWarpSize;

template <auto kKernel, class... Args>
void launch_pass(const Context& context, int64_t blocks, const Args&... args) {
  cuda::launch<kKernel>(context, {blocks, kPassThreads, 0, true}, args...);
}

__device__ __forceinline__ void begin_pass() {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
}

// Keeps a log2 finite, so that it can be subtracted and multiplied by 0. NaN stays.
template <class Real>
__device__ __forceinline__ Real above_nothing(Real log2) {
  constexpr Real kNothing = -4096;
  return log2 < kNothing ? kNothing : log2;
}

// The decay of one chunk and head.
class ChunkDecay {
 public:
  __device__ __forceinline__ ChunkDecay(const Frame& frame, const Chunk& chunk, int head)
      : logarithmic_(frame.decay.logarithmic), next_(1 - frame.decay.last), length_(chunk.length) {
    const Decay& decay = frame.decay;
    if (decay.levels != nullptr) {
      levels_ = decay.levels +
                (int64_t{chunk.slot} * frame.chunks.heads + head) * (frame.chunks.size + 1);
    } else if (decay.per_head) {
      const auto given = decay.per_head.load<float>(decay.per_head.offset(head));
      rate_ = above_nothing(logarithmic_ ? given * cuda::kLog2E : log2f(fabsf(given)));
      negative_ = !logarithmic_ && given < 0;
    }
  }

  // The tokens [begin, end), whose decays multiply.
  struct Span {
    int begin, end;
  };

  [[nodiscard]] __device__ __forceinline__ Span whole() const { return {0, length_}; }
  [[nodiscard]] __device__ __forceinline__ Span between(int writer, int reader) const {
    return {writer + next_, reader + next_};
  }
  [[nodiscard]] __device__ __forceinline__ Span of(Weight weight, int token) const {
    const bool reads = weight == Weight::kRead;
    return {reads ? 0 : token + next_, reads ? token + next_ : length_};
  }

  [[nodiscard]] __device__ __forceinline__ float factor(Span span) const {
    if (levels_ == nullptr) return power(span.end - span.begin);
    return cuda::fast_exp2(static_cast<float>(levels_[span.end] - levels_[span.begin]));
  }

  // The factor's derivative by the head's g or multiplier, or by the g of any token of the span.
  [[nodiscard]] __device__ __forceinline__ float slope(Span span) const {
    const int count = span.end - span.begin;
    if (count == 0) return 0;
    if (levels_ != nullptr) return factor(span);
    return static_cast<float>(count) * power(logarithmic_ ? count : count - 1);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float power(int count) const {
    const float size = cuda::fast_exp2(static_cast<float>(count) * rate_);
    return negative_ && count % 2 != 0 ? -size : size;
  }

  const double* levels_ = nullptr;
  float rate_ = 0;
  bool negative_ = false;
  bool logarithmic_;
  int next_, length_;
};

// Channels from a multiple of 8. Those past a tensor's end are zero.
struct Eight {
  float x[8] = {};

  static __device__ __forceinline__ Eight load(const float* from) {
    Eight eight;
    cuda::Vector<float, 8>::load(from).unpack(eight.x);
    return eight;
  }

  static __device__ __forceinline__ Eight load(const Given& from, int64_t offset, int channel) {
    Eight eight;
    offset += channel * from.view.stride[3];
    if (from.aligned) {
      cuda::with_element_type(from.view.dtype, [&]<class T>(T) {
        cuda::Vector<T, 8>::load(static_cast<const T*>(from.view.data) + offset).unpack(eight.x);
      });
      return eight;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, offset += from.view.stride[3]) {
      if (channel + i < from.channels) eight.x[i] = from.view.load<float>(offset);
    }
    return eight;
  }

  static __device__ __forceinline__ Eight load_planes(const Matrix& from, cuda::BoxOrigin at,
                                                      int planes) {
    Eight sum;
    for (int plane = 0; plane < planes; ++plane, at.batch += from.batches) {
      Eight part;
      cuda::Vector<BFloat16>::load(from.pointer<BFloat16>(at)).unpack(part.x);
      sum.add(1, part);
    }
    return sum;
  }

  __device__ __forceinline__ void store(const Given& to, int64_t offset, int channel) const {
    offset += channel * to.view.stride[3];
    if (to.aligned) {
      cuda::with_element_type(to.view.dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < 8; i += cuda::kVectorSize<T>) {
          cuda::Vector<T>::pack(x + i).store_global(static_cast<T*>(to.view.data) + offset + i);
        }
      });
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i, offset += to.view.stride[3]) {
      if (channel + i < to.channels) to.view.store(offset, x[i]);
    }
  }

  // Each plane takes what the ones before it left.
  __device__ __forceinline__ void store_planes(const Matrix& to, cuda::BoxOrigin at,
                                               int planes) const {
    Eight rest = *this;
#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane, at.batch += to.batches) {
      const auto rounded = cuda::Vector<BFloat16>::pack(rest.x);
      rounded.store_global(to.pointer<BFloat16>(at));
#pragma unroll
      for (int i = 0; i < 8; ++i) rest.x[i] -= rounded[i];
    }
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float& value : x) value *= factor;
  }

  __device__ __forceinline__ void add(float factor, const Eight& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] += factor * other.x[i];
  }

  [[nodiscard]] __device__ __forceinline__ float dot(const Eight& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += x[i] * other.x[i];
    return sum;
  }
};

// Every thread of the block calls it, and gets the same bits.
template <class Real>
__device__ __forceinline__ Real block_sum(Real x) {
  __shared__ Real warps[kPassWarps];
#pragma unroll
  for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
    x += __shfl_xor_sync(cuda::kAllLanes, x, distance);
  }
  __syncthreads();
  if (threadIdx.x % cuda::kWarpSize == 0) warps[threadIdx.x / cuda::kWarpSize] = x;
  __syncthreads();
  Real sum = 0;
  for (const Real part : warps) sum += part;
  return sum;
}

// The sum over this lane and those before it.
__device__ __forceinline__ double running_sum(double x) {
#pragma unroll
  for (unsigned distance = 1; distance < cuda::kWarpSize; distance *= 2) {
    const double before = __shfl_up_sync(cuda::kAllLanes, x, distance);
    if (threadIdx.x % cuda::kWarpSize >= distance) x += before;
  }
  return x;
}

// In a grid of [slot][head][count] blocks.
struct Block {
  __device__ __forceinline__ Block(const Chunks& chunks, unsigned heads, unsigned count)
      : chunk(chunks[static_cast<int>(blockIdx.x / count / heads)]),
        head(static_cast<int>(blockIdx.x / count % heads)),
        index(static_cast<int>(blockIdx.x % count)) {}

  Chunk chunk;
  int head, index;
};

}  // namespace dk::linear_attention::wide
