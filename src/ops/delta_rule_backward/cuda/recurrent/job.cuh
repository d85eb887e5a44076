// What the launches of cuda_recurrent hand to each other, and how they read it.
#pragma once

#include <cstdint>

#include "ops/delta_rule_backward/derivatives.h"
#include "ops/delta_rule_backward/problem.h"
#include "platform/cuda/math.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/vector.cuh"

namespace dk::delta_rule::backward::recurrent {

using cuda::kWarpSize;
using Four = cuda::Vector<float, 4>;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kSegment = 64;      // Tokens between checkpoints.
inline constexpr int kFinishTokens = 8;  // Tokens whose gradients one warp stores.

struct Head {
  int64_t value;
  int64_t key;
};

// A dense float32 array [token, head, channel] in the workspace. Tokens count through the batch.
struct Plane {
  float* data = nullptr;  // nullptr: absent
  int64_t heads = 0;
  int64_t width = 0;  // A multiple of 4. Channels past the problem's hold zeros.
  bool by_key_head = false;
  bool uniform = false;  // One value, four times over, stands for every channel.

  __device__ __forceinline__ int64_t token_stride() const { return heads * width; }
  __device__ __forceinline__ bool has(int64_t channel) const {
    return data != nullptr && (uniform || channel < width);
  }
  __device__ __forceinline__ float* at(int64_t token, Head head, int64_t channel) const {
    return data + (token * heads + (by_key_head ? head.key : head.value)) * width +
           (uniform ? 0 : channel);
  }
};

// Brings four channels of one head from a plane to shared memory, for any token from `first` on.
class Feed {
 public:
  __device__ __forceinline__ Feed(const Plane& plane, int64_t first, Head head, int64_t channel)
      : from_(plane.has(channel) ? plane.at(first, head, channel) : nullptr),
        stride_(plane.token_stride()) {}

  // Only starts the copy. What the plane lacks becomes `neutral`.
  __device__ __forceinline__ void stage(float* to, int64_t t, float neutral,
                                        bool has_token = true) const {
    if (has_token && from_ != nullptr) {
      cuda::copy_async(to, from_ + t * stride_, true);
    } else {
      const float fill[] = {neutral, neutral, neutral, neutral};
      Four::pack(fill).store(to);
    }
  }

 private:
  const float* from_;
  int64_t stride_;
};

// One axis of the state S and of its gradient D. With the key axis on the left of each product:
//
//     A = (decay decay^T) * S        S' = A + update update^T
//     D <- (decay decay^T) * (D + query query^T - erase erase^T)
struct Axis {
  int64_t size = 0;
  Plane decay;   // exp(g)        | exp(value_decay)
  Plane update;  // k             | write * v, then write * v - A^T (erase * k), then u
  Plane query;   // scale * q     | grad_o
  Plane erase;   // erase * k     | the gradient of u, then beta times that
};

// Gradients of an axis's planes; that of decay is taken by its logarithm. Each may be absent.
struct AxisGradients {
  Plane decay, update, query;
  Plane erase;  // If absent, it is added to that of `update`.
};

struct Job {
  Problem p;
  Axis keys, values;
  Plane beta;
  AxisGradients key_gradients, value_gradients;
  // S and D between the segments of a sequence: [token / kSegment, head, key, value].
  View<4> states, grad_states;
  // What each tile of kFinishTokens adds to the parameters' gradients: [head, channel of g, tile].
  DecayGradient<float>* shares = nullptr;
  int32_t* error_flag = nullptr;

  __device__ __forceinline__ Head head(int64_t value_head) const {
    return {value_head, p.forward.key_head(static_cast<uint32_t>(value_head))};
  }
  DK_INLINE int64_t decay_channels() const { return p.forward.g_per_channel ? keys.size : 1; }
};

// A sequence's first token in the planes.
__device__ __forceinline__ int64_t first_token(const Sequences& sequences,
                                               const Sequence& sequence) {
  return sequence.batch * sequences.tokens + sequence.begin;
}

// Up to `size` tokens of one sequence, by Sequences' numbering of tiles.
struct Tile {
  __device__ __forceinline__ Tile(const Sequences& sequences, int64_t number, int size)
      : n(sequences.sequence_of_tile(number, size)),
        sequence(sequences[n]),
        offset((number - sequences.first_tile(n, size)) * size),
        first(first_token(sequences, sequence) + offset),
        tokens(offset < 0 ? 0
                          : static_cast<int>(greater<int64_t>(
                                0, lesser<int64_t>(size, sequence.length - offset)))) {}

  int64_t n;
  Sequence sequence;
  int64_t offset;  // In the sequence.
  int64_t first;   // In the planes.
  int tokens;      // 0 if the number belongs to no tile.
};

}  // namespace dk::delta_rule::backward::recurrent
