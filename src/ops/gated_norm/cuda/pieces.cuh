// What the tuned kernels of both passes share. A thread keeps the same piece of 8 channels for all
// its rows, and reads each element once. A block steps through the rows by the size of the grid.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <type_traits>

#include "ops/gated_norm/cuda/gate.cuh"
#include "ops/gated_norm/problem.h"
#include "platform/cuda/device.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/launch.cuh"

namespace dk::gated_norm {

inline constexpr int kPiece = 8;
inline constexpr int kLeastThreads = 128;
inline constexpr int kMostThreads = 512;
inline constexpr int kUnitBits = 2;  // Aligned rows start on multiples of 4 elements.

// In place of an element type: each tensor has its own, and the residual and the sum may be there.
struct Mixed {};

template <class T>
inline constexpr bool kIsMixed = std::is_same_v<T, Mixed>;

// A piece as it is in memory. Unpacking waits for the load, so it is a step of its own.
template <class T>
struct Piece {
  using Vector = cuda::Vector<T>;
  static constexpr int kSize = cuda::kVectorSize<T>;
  Vector vectors[kPiece / kSize] = {};

  __device__ __forceinline__ void load(const View<4>& view, int64_t at) {
    const T* from = static_cast<const T*>(view.data) + at;
#pragma unroll
    for (int i = 0; i < kPiece / kSize; ++i) vectors[i] = Vector::load(from + i * kSize);
  }

  __device__ __forceinline__ void unpack(dk_dtype /*dtype*/, float* values) const {
#pragma unroll
    for (int i = 0; i < kPiece / kSize; ++i) vectors[i].unpack(values + i * kSize);
  }

  static __device__ __forceinline__ void store(const View<4>& view, int64_t at,
                                               const float* values) {
    T* to = static_cast<T*>(view.data) + at;
#pragma unroll
    for (int i = 0; i < kPiece; i += kSize) Vector::pack(values + i).store_global(to + i);
  }
};

// An absent tensor reads as zeros, and takes no stores.
template <>
struct Piece<Mixed> {
  using Words = cuda::Vector<float>;
  Piece<float> bits;

  __device__ __forceinline__ void load(const View<4>& view, int64_t at) {
    const bool wide = view.dtype == DK_FLOAT32;
    const float* from = static_cast<const float*>(view.data) + (wide ? at : at >> 1);
    if (view) bits.vectors[0] = Words::load(from);
    if (wide) bits.vectors[1] = Words::load(from + Words::kWords);
  }

  __device__ __forceinline__ void unpack(dk_dtype dtype, float* values) const {
    if (dtype == DK_BFLOAT16) {
      bit_cast<cuda::Vector<BFloat16>>(bits.vectors[0]).unpack(values);
    } else if (dtype == DK_FLOAT16) {
      bit_cast<cuda::Vector<Float16>>(bits.vectors[0]).unpack(values);
    } else {
      bits.unpack(dtype, values);
    }
  }

  static __device__ __forceinline__ void store(const View<4>& view, int64_t at,
                                               const float* values) {
    if (view.dtype == DK_BFLOAT16) Piece<BFloat16>::store(view, at, values);
    if (view.dtype == DK_FLOAT16) Piece<Float16>::store(view, at, values);
    if (view.dtype == DK_FLOAT32) Piece<float>::store(view, at, values);
  }
};

struct Geometry {
  int lane_bits;  // A row has 2^lane_bits threads, some of them idle unless D is a power of two.
  int threads;
  int64_t blocks;
};

inline int lane_bits_of(const Problem& p) {
  int bits = 0;
  while (kPiece << bits < p.channels) ++bits;
  return bits;
}

// `threads_per_multiprocessor` bounds the grid.
inline Geometry choose_geometry(const Problem& p, const Context& context,
                                int threads_per_multiprocessor) {
  const int lane_bits = lane_bits_of(p);
  const int threads = greater(1 << lane_bits, kLeastThreads);
  const int64_t most = cuda::device_info(context.device.index).multiprocessors *
                       greater(threads_per_multiprocessor / threads, 1);
  return {lane_bits, threads, lesser(ceil_div<int64_t>(p.rows, threads >> lane_bits), most)};
}

inline bool has_short_offsets(const Problem& p, RowIndex last, const View<4>& view) {
  const int64_t reach = last.batch * std::abs(view.stride[0]) +
                        last.token * std::abs(view.stride[1]) +
                        last.head * std::abs(view.stride[2]);
  return (reach + p.channels) >> kUnitBits <= INT32_MAX;
}

inline Verdict supports_pieces(const Problem& p, std::initializer_list<const View<4>*> others) {
  // A fall to the general kernel is worth a warning once the tensors are large.
  const auto refuse = p.rows * p.channels >= int64_t{1} << 22 ? misses : declines;
  if (p.channels % kPiece != 0 || p.channels > kPiece * kMostThreads) {
    return refuse("D is not a multiple of 8 up to 4096");
  }
  if (p.rows > INT32_MAX) return refuse("there are 2^31 rows or more");
  if (p.rows == 0) return accepts();
  const RowIndex last = p.locate(p.rows - 1);
  for (const auto& views : {{&p.x, &p.z, &p.residual}, others}) {
    for (const View<4>* view : views) {
      if (*view && !view->has_aligned_rows(3, 16)) {
        return refuse("a tensor's rows are not dense and aligned to 16 bytes");
      }
      if (!has_short_offsets(p, last, *view)) return refuse("a tensor spans 2^33 elements or more");
    }
  }
  return accepts();
}

// A thread's way through the rows. All threads of a block take the same number of steps. Indices
// and offsets have 32 bits: with 64, they would cost as much as the arithmetic.
class Walk {
 public:
  __device__ __forceinline__ Walk(const Problem& p, int lane_bits)
      : p_(&p),
        lane_bits_(lane_bits),
        channel_(static_cast<int>(threadIdx.x & ((1U << lane_bits) - 1)) * kPiece) {
    move_to(blockIdx.x * (blockDim.x >> lane_bits));
  }

  [[nodiscard]] __device__ __forceinline__ int channel() const { return channel_; }
  [[nodiscard]] __device__ __forceinline__ bool has_channels() const {
    return channel_ < static_cast<int>(p_->channels);
  }
  [[nodiscard]] __device__ __forceinline__ bool done() const { return first_row_ >= rows(); }
  [[nodiscard]] __device__ __forceinline__ bool active() const { return active_; }

  [[nodiscard]] __device__ __forceinline__ Walk next() const {
    Walk walk = *this;
    walk.move_to(first_row_ + gridDim.x * (blockDim.x >> lane_bits_));
    walk.odd_step_ = !odd_step_;
    return walk;
  }

  // Of this thread's piece.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const View<4>& view) const {
    uint32_t units = channel_ >> kUnitBits;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      units += index_[axis] * static_cast<uint32_t>(view.stride[axis] >> kUnitBits);
    }
    return int64_t{static_cast<int32_t>(units)} * (1 << kUnitBits);
  }

  // Sums over the threads of the row. The whole block must call it, once in each step.
  template <int kCount>
  __device__ __forceinline__ void sum_over_row(float (&values)[kCount]) const {
#pragma unroll
    for (int bit = 0; bit < kWarpBits; ++bit) {
      if (bit >= lane_bits_) return;
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(cuda::kAllLanes, value, 1 << bit);
    }
    if (lane_bits_ == kWarpBits) return;
    // Steps take turns with two buffers, so that one barrier is enough.
    __shared__ float buffers[2][kMostThreads / cuda::kWarpSize][kCount];
    auto& sums = buffers[odd_step_ ? 1 : 0];
    const unsigned warp = threadIdx.x / cuda::kWarpSize;
    const unsigned warps = 1U << (lane_bits_ - kWarpBits);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (threadIdx.x % cuda::kWarpSize == 0) sums[warp][i] = values[i];
      values[i] = 0;
    }
    __syncthreads();
#pragma unroll 2
    for (unsigned other = 0; other < warps; ++other) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += sums[(warp & -warps) + other][i];
    }
  }

 private:
  static constexpr int kWarpBits = 5;

  [[nodiscard]] __device__ __forceinline__ uint32_t rows() const { return p_->rows; }

  __device__ __forceinline__ void move_to(uint32_t first_row) {
    const auto heads = static_cast<uint32_t>(p_->heads);
    const auto tokens = static_cast<uint32_t>(p_->tokens);
    const uint32_t row = first_row + (threadIdx.x >> lane_bits_);
    first_row_ = first_row;
    active_ = has_channels() && row < rows();
    index_[0] = row / heads / tokens;
    index_[1] = row / heads % tokens;
    index_[2] = row % heads;
  }

  const Problem* p_;
  int lane_bits_;
  int channel_;
  uint32_t first_row_;  // The block's
  uint32_t index_[3];
  bool active_;
  bool odd_step_ = false;
};

// A thread's pieces of x, z and the residual. Those of a thread without channels stay zero.
template <class T>
struct Inputs {
  Piece<T> x, z, residual;

  __device__ __forceinline__ void load(const Problem& p, const Walk& walk) {
    x.load(p.x, walk.offset(p.x));
    z.load(p.z, walk.offset(p.z));
    if constexpr (kIsMixed<T>) residual.load(p.residual, walk.offset(p.residual));
  }

  __device__ __forceinline__ void unpack(const Problem& p, float* sums, float* gates) const {
    x.unpack(p.x.dtype, sums);
    z.unpack(p.z.dtype, gates);
    if constexpr (kIsMixed<T>) {
      if (!p.residual) return;
      float others[kPiece];
      residual.unpack(p.residual.dtype, others);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) sums[i] += others[i];
    }
  }
};

// A thread's piece of weight + weight_shift and of the bias.
struct Affine {
  float scale[kPiece];
  float offset[kPiece];

  // The piece begins at `channel`, which may lie past the last.
  __device__ __forceinline__ Affine(const Problem& p, int channel) {
    uint32_t weights[kPiece] = {};
    uint32_t biases[kPiece] = {};
    if (channel < static_cast<int>(p.channels)) {
      fetch(p.weight, channel, weights);
      fetch(p.bias, channel, biases);
    }
    const float shift = p.weight ? static_cast<float>(p.weight_shift) : 1.0F;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      scale[i] = cuda::widen(p.weight.dtype, weights[i]) + shift;
      offset[i] = cuda::widen(p.bias.dtype, biases[i]);
    }
  }

  // Replaces the piece of z with that of y. `inverse` normalises the row of x.
  __device__ __forceinline__ void apply(dk_norm_gate gate, const float* x, float inverse,
                                        float* z) const {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      z[i] = (x[i] * inverse * scale[i] + offset[i]) * activate(gate, z[i]);
    }
  }

  static __device__ __forceinline__ void fetch(const View<1>& view, int channel, uint32_t* bits) {
    if (!view) return;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) bits[i] = cuda::fetch(view, view.offset(channel + i));
  }
};

}  // namespace dk::gated_norm
