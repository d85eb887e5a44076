// The step for one token or a few, where moving the state is the whole cost.
//
// A block takes a slice of one head's value columns. It asks for all of its state and inputs before
// it uses any, so that it waits for memory once, and it prepares a token with all its threads.
// At batch 1 the length of a thread's code is the rest of the time, so addresses are worked out
// while the previous kernel still runs.
#include <cstdint>

#include "ops/delta_rule/cuda/decode_inputs.cuh"
#include "ops/delta_rule/kernels.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/operand.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule {
namespace {

using cuda::kWarpSize;
using cuda::Operand;

constexpr int kMaxKeyDim = 256;
constexpr int64_t kMaxTokens = 4;
constexpr int64_t kMaxMeanPackedTokens = 4;

// kKeysDense: the pool is [V, K], not [K, V]. Neighbouring lanes lie along the dense axis.
// kResidentThreads is the most that leaves a thread enough registers not to spill.
template <class T, bool kKeysDenseArg, int kKeysArg, int kColumnsArg = 32,
          int kThreadsArg = kKeysArg, int kResidentThreads = kKeysDenseArg ? 640 : 512>
struct DecodeShape {
  using Element = T;  // Of the pools
  static constexpr bool kKeysDense = kKeysDenseArg;
  static constexpr int kKeys = kKeysArg;
  static constexpr int kColumns = kColumnsArg;
  static constexpr int kThreads = kThreadsArg;
  static constexpr int kResidentBlocks = kResidentThreads / kThreads;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kValues = kKeysDense ? 2 : 4;  // A thread's columns
  static constexpr int kValueLanes = kColumns / kValues;
  static constexpr int kKeyLanes = kThreads / kValueLanes;
  static_assert(kThreads >= kKeys && kThreads >= kColumns, "a thread prepares one channel");
  static_assert((kKeysDense ? kKeyLanes : kValueLanes) <= kWarpSize);

  struct Shared {
    TokenTerms<kKeys, kColumns> terms;
    KeySums sums[kKeys / kWarpSize];
    // Each warp's part of the two reads, where keys are spread over warps.
    float erased[kWarps][kColumns];
    float recalled[kWarps][kColumns];
  };
};

template <class Shape>
class DecodeBlock {
 public:
  // Threads past the last channel read that one again.
  __device__ __forceinline__ explicit DecodeBlock(const DecodeArgs& a)
      : a_(a),
        batch_(a.sequences.cu_seqlens ? 0 : blockIdx.z),
        first_column_(static_cast<int>(blockIdx.x) * Shape::kColumns),
        columns_(lesser(int{Shape::kColumns}, a.values - first_column_)),
        inputs_(a, batch_, lesser(thread(), a.keys - 1),
                first_column_ + lesser(own_column(), columns_ - 1)),
        state_{Shape::kKeysDense ? thread() % Shape::kKeyLanes : thread() / Shape::kValueLanes,
               (Shape::kKeysDense ? thread() / Shape::kKeyLanes : thread() % Shape::kValueLanes) *
                   kValues} {}

  // The previous kernel may still be writing the index tensors, so this guesses without them.
  // Inputs are left alone: many warps ask for each of their lines, which cost 1.8 us on an H100.
  __device__ __forceinline__ void prefetch() {
    const Sequences& sequences = a_.sequences;
    if (!sequences.read_slots && sequences.initial_slots != kNoSlot) {
      for_each_quad(a_.initial_state, blockIdx.z, [](int, T* at) { cuda::prefetch_to_l2(at); });
    }
  }

  __device__ __forceinline__ void run() {
    const Sequence sequence = cuda::fetch_sequence(a_.sequences, blockIdx.z);
    if (sequence.padding) {
      if (thread() == 0) cuda::report_faults(sequence, a_.error_flag);
      zero_slice(a_.o_view, sequence, blockIdx.y, first_column_, columns_);
      return;
    }
    const auto begin = static_cast<int>(sequence.begin);
    const auto end = static_cast<int>(sequence.begin + sequence.length);
    // Outside the loop, or the compiler makes these loads wait for those of the state.
    if (begin < end) inputs_.fetch(begin);
    if (sequence.read_slot != kNoSlot) load_state(sequence.read_slot);
#pragma unroll 1
    for (int token = begin; token < end; ++token) {
      prepare();
      __syncthreads();
      step(token);
      if (token + 1 == end) break;
      inputs_.fetch(token + 1);
      __syncthreads();
    }
    if (sequence.write_slot != kNoSlot) store_state(sequence.write_slot);
  }

 private:
  using T = typename Shape::Element;
  using Quad = cuda::Vector<T, 4>;  // A run along the pools' dense axis
  static constexpr int kValues = Shape::kValues;
  using State = StateShare<Shape::kKeys, Shape::kKeyLanes, kValues>;
  static constexpr int kQuads = State::kRuns * kValues;

  static __device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }
  // Columns are prepared from the last thread down, away from the keys where there is room.
  static __device__ __forceinline__ int own_column() { return Shape::kThreads - 1 - thread(); }
  static __device__ __forceinline__ typename Shape::Shared& shared() {
    return *cuda::dynamic_shared<typename Shape::Shared>();
  }

  __device__ __forceinline__ float& element(int quad, int i) {
    auto& run = state_.s[quad / kValues];
    if constexpr (Shape::kKeysDense) {
      return run[i][quad % kValues];
    } else {
      return run[quad % kValues][i];
    }
  }

  // Calls `visit(quad, address)` for each of the thread's quads that the problem has.
  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Operand<4>& pool, int64_t slot,
                                                const Visit& visit) const {
    char* first =
        pool.at(slot, blockIdx.y, state_.first_key(0), first_column_ + state_.first_column);
    const int keys_left = a_.keys - state_.first_key(0);
    const int columns_left = columns_ - state_.first_column;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int key = quad / kValues * Shape::kKeyLanes * 4 + (Shape::kKeysDense ? 0 : quad % 4);
      const int column = Shape::kKeysDense ? quad % kValues : 0;
      char* at = Shape::kKeysDense ? first + int64_t{column} * pool.stride[3] + key * sizeof(T)
                                   : first + int64_t{key} * pool.stride[2];
      if (key < keys_left && column < columns_left) visit(quad, reinterpret_cast<T*>(at));
    }
  }

  __device__ __forceinline__ void load_state(int64_t slot) {
    Quad quads[kQuads] = {};
    for_each_quad(a_.initial_state, slot, [&](int quad, T* at) { quads[quad] = Quad::load(at); });
#pragma unroll
    for (int i = 0; i < kQuads * 4; ++i) element(i / 4, i % 4) = quads[i / 4][i % 4];
  }

  __device__ __forceinline__ void store_state(int64_t slot) {
    for_each_quad(a_.final_state, slot, [&](int quad, T* at) {
      const float values[4] = {element(quad, 0), element(quad, 1), element(quad, 2),
                               element(quad, 3)};
      Quad::pack(values).store_global(at);
    });
  }

  __device__ __forceinline__ void prepare() {
    const StepOptions& options = a_.options;
    if (Shape::kThreads == Shape::kKeys || thread() < Shape::kKeys) {
      KeyBits bits = inputs_.key;
      if (thread() >= a_.keys) bits.q = bits.k = 0;
      const float decay = decay_factor(options, bits, inputs_.a_log);
      const KeySums sums = shared().terms.set_key(options, thread(), bits, decay).over_warp();
      if (thread() % kWarpSize == 0) shared().sums[thread() / kWarpSize] = sums;
    }
    if (own_column() < Shape::kColumns) {
      shared().terms.values[own_column()] = ValueTerms::of(options, inputs_.value);
    }
  }

  __device__ __forceinline__ void sum_over_keys(float (&erased)[kValues],
                                                float (&recalled)[kValues]) const {
    constexpr int kStride = Shape::kKeysDense ? 1 : Shape::kValueLanes;
    constexpr int kLanes = lesser(int{Shape::kKeyLanes}, kWarpSize / kStride);
    cuda::warp_sums<kLanes, kStride>(erased);
    cuda::warp_sums<kLanes, kStride>(recalled);
    if constexpr (kLanes < Shape::kKeyLanes) {
      using Run = typename State::Run;
      const int column = state_.first_column;
      if (thread() % kWarpSize < kStride) {
        Run::pack(erased).store(&shared().erased[thread() / kWarpSize][column]);
        Run::pack(recalled).store(&shared().recalled[thread() / kWarpSize][column]);
      }
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < Shape::kWarps; ++warp) {
        const Run erased_part = Run::load(&shared().erased[warp][column]);
        const Run recalled_part = Run::load(&shared().recalled[warp][column]);
#pragma unroll
        for (int j = 0; j < kValues; ++j) {
          erased[j] = warp == 0 ? erased_part[j] : erased[j] + erased_part[j];
          recalled[j] = warp == 0 ? recalled_part[j] : recalled[j] + recalled_part[j];
        }
      }
    }
  }

  __device__ __forceinline__ void step(int token) {
    KeySums sums = shared().sums[0];
#pragma unroll
    for (int warp = 1; warp < Shape::kKeys / kWarpSize; ++warp) sums.add(shared().sums[warp]);
    const Factors factors = Factors::of(a_.options, sums);
    float erased[kValues];
    float recalled[kValues];
    state_.read(a_.options, shared().terms, erased, recalled);
    sum_over_keys(erased, recalled);
    const float output = state_.advance(shared().terms, factors, erased, recalled);
    const int column = state_.first_column + state_.key_lane;
    if (state_.key_lane < kValues && column < columns_) {
      cuda::store_as(a_.options.qkv, a_.o.at(batch_, token, blockIdx.y, first_column_ + column),
                     output);
    }
  }

  const DecodeArgs& a_;
  uint32_t batch_;
  int first_column_;
  int columns_;
  DecodeInputs inputs_;
  State state_;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    decode_kernel(const __grid_constant__ DecodeArgs a) {
  DecodeBlock<Shape> block(a);
  if (a.prefetch) block.prefetch();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  block.run();
  cuda::zero_gaps(a.sequences, a.o_view, gridDim.y, a.values);
}

template <class Shape>
void launch_decode(const Problem& p, const Context& context) {
  const cuda::Extent grid(ceil_div<int64_t>(p.value_dim, Shape::kColumns), p.value_heads,
                          p.sequences.count);
  cuda::launch<decode_kernel<Shape>>(
      context, {grid, Shape::kThreads, sizeof(typename Shape::Shared), /*overlap=*/true},
      DecodeArgs(p, context, cuda::starts_early(context, grid)));
}

dk_dtype pool_dtype(const Problem& p) {
  if (p.initial_state) return p.initial_state.dtype;
  return p.final_state ? p.final_state.dtype : DK_FLOAT32;
}

// Whether both states can be moved in runs of four along `axis`, which has `size` elements.
bool moves_in_quads(const Problem& p, int axis, int64_t size) {
  const auto fits = [&](const View<4>& pool) {
    return !pool || (size % 4 == 0 && pool.has_aligned_rows(axis, 4 * size_of(pool.dtype)));
  };
  return fits(p.initial_state) && fits(p.final_state);
}

bool keys_are_dense(const Problem& p) { return moves_in_quads(p, 2, p.key_dim); }

Verdict supports(const Problem& p, const Context& context) {
  const Sequences& sequences = p.sequences;
  if (context.invariant) return declines("its bits differ from those of longer calls");
  if (!p.o) return declines("there are no outputs");
  if (p.key_dim > kMaxKeyDim) return declines("K is above 256");
  if (sequences.count == 0) return declines("there are no sequences");
  if (greater(greater(sequences.count, p.value_heads), p.value_dim) > cuda::kMaxGridYZ) {
    return declines("N, Hv or V is above 65535");
  }
  if (!DecodeArgs::fit(p)) return declines("a stride within a sequence is above 2 GiB");
  if (pool_dtype(p) == DK_FLOAT16 || (p.final_state && p.final_state.dtype != pool_dtype(p))) {
    return declines("the states are not both float32 or both bfloat16");
  }
  if (!keys_are_dense(p) && !moves_in_quads(p, 3, p.value_dim)) {
    return declines("the states' rows are not aligned runs of four elements");
  }
  const int64_t packed_limit = sequences.cu_seqlens ? kMaxMeanPackedTokens * sequences.count : 0;
  if (sequences.tokens > greater(kMaxTokens, packed_limit)) return defers("the sequences are long");
  return accepts();
}

template <class T, bool kKeysDense>
void run_layout(const Problem& p, const Context& context) {
  if (p.key_dim <= 64) {
    launch_decode<DecodeShape<T, kKeysDense, 64>>(p, context);
  } else if (p.key_dim <= 128) {
    launch_decode<DecodeShape<T, kKeysDense, 128>>(p, context);
  } else {
    launch_decode<DecodeShape<T, kKeysDense, kMaxKeyDim>>(p, context);
  }
}

template <class T>
void run_dtype(const Problem& p, const Context& context) {
  (keys_are_dense(p) ? run_layout<T, true> : run_layout<T, false>)(p, context);
}

void run(const Problem& p, const Context& context) {
  (pool_dtype(p) == DK_FLOAT32 ? run_dtype<float> : run_dtype<BFloat16>)(p, context);
}

}  // namespace

constinit const Kernel<Problem> kCudaDecode = {
    .name = "cuda_decode", .backend = Backend::kCuda, .supports = supports, .run = run};

}  // namespace dk::delta_rule
