// The general CUDA kernel: the recurrence, token by token, in fp32.
//
// A block keeps a slice of one head's value columns in registers. It works in rounds: each warp
// prepares one token in shared memory, then all warps step through those tokens while the next
// round's loads are in flight. A token's arithmetic does not depend on its place in a round, so the
// bits are the same wherever a sequence is split.
#include <cstdint>

#include "ops/delta_rule/cuda/recurrent_step.cuh"
#include "ops/delta_rule/kernels.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::delta_rule {
namespace {

using cuda::kWarpSize;

constexpr int kMaxKeyDim = 512;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kColumnsPerThread = 2;

template <int kKeys>
class RecurrentBlock {
 public:
  static constexpr int kKeyLanes = greater(8, kKeys / 16);
  static constexpr int kColumns = kThreads / kKeyLanes * kColumnsPerThread;
  static_assert(kColumns <= kWarpSize, "a lane prepares one column");

  struct Token {
    TokenTerms<kKeys, kColumns> terms;
    Factors factors;
  };
  // Two rounds, so that one barrier a round is enough.
  static constexpr int kSharedBytes = 2 * kWarps * sizeof(Token);

  static __device__ __forceinline__ int columns_from(const Problem& p, int64_t first_column) {
    return static_cast<int>(lesser<int64_t>(kColumns, p.value_dim - first_column));
  }

  __device__ __forceinline__ RecurrentBlock(const Problem& p, const Sequence& sequence,
                                            uint32_t head, int64_t first_column)
      : p_(p),
        sequence_(sequence),
        head_(head),
        key_head_(p.key_head(head)),
        first_column_(first_column),
        columns_(columns_from(p, first_column)),
        keys_(static_cast<int>(p.key_dim)),
        state_{static_cast<int>(threadIdx.x % kKeyLanes),
               static_cast<int>(threadIdx.x / kKeyLanes * kColumnsPerThread)} {}

  __device__ __forceinline__ void run(const StepOptions& options) {
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const bool has_columns = warp * (kColumns / kWarps) < columns_;
    if (p_.a_log) a_log_ = cuda::fetch(p_.a_log, p_.a_log.offset(head_));
    fetch(warp);
    if (sequence_.read_slot != kNoSlot) load_state();

    for (int64_t first = 0; first < sequence_.length; first += kWarps) {
      Token* round = cuda::dynamic_shared<Token>() + (first & kWarps);
      const int tokens = static_cast<int>(lesser<int64_t>(kWarps, sequence_.length - first));
      if (warp < tokens) prepare(round[warp], options);
      fetch(first + kWarps + warp);
      __syncthreads();
      if (!has_columns) continue;
#pragma unroll 1
      for (int i = 0; i < tokens; ++i) step(round[i], sequence_.begin + first + i, options);
    }
    if (sequence_.write_slot != kNoSlot) store_state();
  }

 private:
  static constexpr int kKeysPerLane = kKeys / kWarpSize;

  static __device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  __device__ __forceinline__ uint32_t read(const View<4>& view, int64_t token, int64_t head,
                                           int64_t channel) const {
    return view ? cuda::fetch(view, view.offset(sequence_.batch, token, head, channel)) : 0;
  }

  __device__ __forceinline__ void fetch_key(int64_t token, int channel, KeyBits& bits) const {
    bits.q = read(p_.q, token, key_head_, channel);
    bits.k = read(p_.k, token, key_head_, channel);
    bits.erase = read(p_.erase, token, head_, channel);
    if (channel >= kWarpSize && !p_.g_per_channel) return;
    bits.g = read(p_.g, token, head_, channel);
    if (p_.dt_bias) bits.dt_bias = cuda::fetch(p_.dt_bias, p_.dt_bias.offset(head_, channel));
  }

  __device__ __forceinline__ void fetch_value(int64_t token, int64_t channel) {
    value_bits_ = {read(p_.v, token, head_, channel), read(p_.beta, token, head_, channel),
                   read(p_.write, token, head_, channel),
                   read(p_.value_decay, token, head_, channel)};
  }

  __device__ __forceinline__ void fetch(int64_t t) {
    if (t >= sequence_.length) return;
    const int64_t token = sequence_.begin + t;
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const int channel = i * kWarpSize + lane();
      if (channel < keys_) fetch_key(token, channel, key_bits_[i]);
    }
    if (lane() < columns_) fetch_value(token, first_column_ + lane());
  }

  __device__ __forceinline__ void prepare(Token& token, const StepOptions& options) const {
    KeySums sums = {};
    float decay = 1;
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const KeyBits& bits = key_bits_[i];
      if (i == 0 || p_.g_per_channel) decay = decay_factor(options, bits, a_log_);
      sums.add(token.terms.set_key(options, i * kWarpSize + lane(), bits, decay));
    }
    if (lane() < kColumns) token.terms.values[lane()] = ValueTerms::of(options, value_bits_);
    sums = sums.over_warp();
    if (lane() == 0) token.factors = Factors::of(options, sums);
  }

  __device__ __forceinline__ void step(const Token& token, int64_t position,
                                       const StepOptions& options) {
    float erased[kColumnsPerThread];
    float recalled[kColumnsPerThread];
    state_.read(options, token.terms, erased, recalled);
    cuda::warp_sums<kKeyLanes>(erased);
    cuda::warp_sums<kKeyLanes>(recalled);
    const float output = state_.advance(token.terms, token.factors, erased, recalled);
    const int column = state_.first_column + state_.key_lane;
    if (p_.o && state_.key_lane < kColumnsPerThread && column < columns_) {
      p_.o.store(p_.o.offset(sequence_.batch, position, head_, first_column_ + column), output);
    }
  }

  // Calls `visit(stored, element)` for each element of the state that the problem has.
  template <class Visit>
  __device__ __forceinline__ void pair_with(const View<4>& pool, int64_t slot, const Visit& visit) {
    cuda::with_element_type(pool.dtype, [&]<class T>(T) {
      T* slice = pool.pointer<T>(slot, head_, 0, first_column_);
      state_.for_each([&](int key, int column, float& element) {
        if (key < keys_ && column < columns_) visit(slice[pool.offset(0, 0, key, column)], element);
      });
    });
  }

  __device__ __forceinline__ void load_state() {
    pair_with(p_.initial_state, sequence_.read_slot,
              [](auto stored, float& element) { element = to_float(stored); });
  }

  __device__ __forceinline__ void store_state() {
    pair_with(p_.final_state, sequence_.write_slot,
              []<class T>(T& stored, float element) { stored = from_float<T>(element); });
  }

  const Problem& p_;
  Sequence sequence_;
  uint32_t head_;
  uint32_t key_head_;
  int64_t first_column_;
  int columns_;
  int keys_;
  StateShare<kKeys, kKeyLanes, kColumnsPerThread> state_;
  uint32_t a_log_ = 0;
  KeyBits key_bits_[kKeysPerLane];
  ValueBits value_bits_;
};

template <int kKeys>
__global__ void __launch_bounds__(kThreads)
    recurrent_kernel(const __grid_constant__ Problem p, const __grid_constant__ StepOptions options,
                     int32_t* error_flag) {
  using Block = RecurrentBlock<kKeys>;
  const int64_t slices = ceil_div<int64_t>(p.value_dim, Block::kColumns);
  const int64_t tasks = p.sequences.count * p.value_heads * slices;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int64_t first_column = task % slices * Block::kColumns;
    const auto head = static_cast<uint32_t>(task / slices % p.value_heads);
    const Sequence sequence = p.sequences[task / slices / p.value_heads];
    if (sequence.padding) {
      if (threadIdx.x == 0) cuda::report_faults(sequence, error_flag);
      if (p.o) zero_slice(p.o, sequence, head, first_column, Block::columns_from(p, first_column));
    } else {
      Block(p, sequence, head, first_column).run(options);
      __syncthreads();
    }
  }
  if (p.o) cuda::zero_gaps(p.sequences, p.o, p.value_heads, p.value_dim);
}

template <int kKeys>
void launch_recurrent(const Problem& p, const Context& context) {
  using Block = RecurrentBlock<kKeys>;
  const int64_t slices = ceil_div<int64_t>(p.value_dim, Block::kColumns);
  const int64_t tasks = p.sequences.count * p.value_heads * slices;
  const int64_t blocks = lesser(greater<int64_t>(tasks, 1), cuda::kMaxGridX);
  cuda::launch<recurrent_kernel<kKeys>>(context, {blocks, kThreads, Block::kSharedBytes}, p,
                                        StepOptions(p), context.error_flag);
}

Verdict supports(const Problem& p, const Context& /*context*/) {
  return p.key_dim <= kMaxKeyDim ? accepts() : declines("K is above 512, the limit on CUDA");
}

void run(const Problem& p, const Context& context) {
  if (p.key_dim <= 64) {
    launch_recurrent<64>(p, context);
  } else if (p.key_dim <= 128) {
    launch_recurrent<128>(p, context);
  } else if (p.key_dim <= 256) {
    launch_recurrent<256>(p, context);
  } else {
    launch_recurrent<kMaxKeyDim>(p, context);
  }
}

}  // namespace

constinit const Kernel<Problem> kCudaRecurrent = {.name = "cuda_recurrent",
                                                  .backend = Backend::kCuda,
                                                  .general = true,
                                                  .supports = supports,
                                                  .run = run};

}  // namespace dk::delta_rule
