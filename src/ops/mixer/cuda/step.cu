// The whole mixer in one launch, for one token or a few, where moving the state is the main cost.
//
// A block takes one group of one sequence, and its members in turn, since they share the history
// and the journal entries of q and k: those are overwritten only after all have read them.
#include <cstddef>
#include <cstdint>

#include "ops/mixer/cuda/step_channels.cuh"
#include "ops/mixer/cuda/step_state.cuh"
#include "ops/mixer/kernels.h"
#include "platform/cuda/launch.cuh"

namespace dk::mixer {
namespace step {
namespace {

template <class State>
class Block : ChannelWorker {
 public:
  __device__ __forceinline__ explicit Block(const Args& a) : ChannelWorker(a) {}

  __device__ __forceinline__ void run() {
    turn_.start(a_.rules, LaneNumber(a_.rules).read());
    const volatile float* count = a_.count(turn_);
    turn_.finish(a_.rules, count != nullptr ? *count : 0);
    if (turn_.padding && thread() == 0)
      cuda::report_faults({.faults = turn_.faults}, a_.error_flag);
#pragma unroll 1
    for (; member_ < a_.members; ++member_) turn_.padding ? skip() : run_member();
  }

 private:
  __device__ __forceinline__ typename State::Place place(char* first,
                                                         const cuda::Operand<4>& pool) const {
    return {first, pool.stride[State::kKeysAreDense ? 3 : 2], a_.keys,
            first != nullptr ? a_.values : 0};
  }

  __device__ __forceinline__ void skip() const {
    if (thread() >= a_.values) return;
#pragma unroll 1
    for (int t = turn_.begin; t < turn_.begin + turn_.length; ++t) {
      cuda::store_as(a_.options.qkv, a_.y.at(turn_.batch, t, a_.head(member_), thread()), 0);
    }
  }

  // The state leaves no registers for the inputs, so it is read after them. Asking L2 for it ahead
  // makes a large batch a tenth slower.
  __device__ __forceinline__ void run_member() {
    fetch_first_tile();
    fetch_pending<kThreads>(a_, turn_, member_, 0, shared().pending);
    prepare_first_tile();
    state_.fetch(place(a_.source(turn_, member_), turn_.handed_over ? a_.staged : a_.state));
    __syncthreads();
    state_.unpack();
    replay(a_, turn_, shared().pending, state_);
    while (true) {
      run_tile(tile().count);
      __syncthreads();
      time_ += kTile;
      if (time_ >= turn_.length) break;
      prepare_later_tile();
      __syncthreads();
    }
  }

  __device__ __forceinline__ void run_tile(int count) {
#pragma unroll 1
    for (int taken = 0;; ++taken) {
      const int slot = shared().targets[taken];
      if (slot != kNoSlot) state_.store(place(a_.state.at(slot, a_.head(member_)), a_.state));
      if (taken == count) break;
      if (!turn_.handed_over) advance(taken);
    }
    __syncthreads();
    if (!turn_.handed_over) write_outputs(tile());
    write_histories(count);
    if (a_.rules.capacity > 0 && turn_.write_slot != kNoSlot) write_journal(count);
  }

  __device__ __forceinline__ void advance(int t) {
    Shared::Token& token = shared().tokens[t];
    const float* q = token.qk;
    const float* k = token.qk + kKeys;
    const auto factors =
        delta_rule::Factors::of(a_.options, {State::dot(q, q), State::dot(k, k), State::dot(q, k)});
    state_.decay(token.decay, a_.decay_size > 1);
    const auto [update, output] =
        state_.read(q, k, factors, Floats::load(token.v + State::column()), shared().beta[t]);
    if (const int j = State::output_column(); j >= 0) {
      shared().outputs[t][State::column() + j] = output;
      if (j == 0) update.store(token.update + State::column());
    }
    state_.add(k, update);
  }

  // y = o / sqrt(mean(o^2) + eps) * gain. Each warp sums the whole row for itself.
  __device__ __forceinline__ void write_outputs(const Tile& tile) const {
    const int at = cuda::lane_index() * 4;
#pragma unroll 1
    for (int t = thread() / kValues; t < tile.count; t += kThreads / kValues) {
      const float* row = shared().outputs[t];
      const float factor = a_.norm_factor(at < a_.values ? Floats::load(row + at) : Floats{});
      if (!column_exists()) continue;
      cuda::store_as(a_.options.qkv,
                     a_.y.at(tile.batch, tile.first + t, a_.head(member_), column()),
                     row[column()] * factor * shared().tokens[t].gain[own_column()]);
    }
  }

  State state_;
};

template <class State>
__global__ void __launch_bounds__(kThreads, 2) step_kernel(const __grid_constant__ Args a) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  Block<State>(a).run();
  cuda::zero_gaps(a.sequences, a.y_view, a.groups * a.members, a.values);
}

constexpr int64_t kLongestMeanDraft = 8;

const char* obstacle(const Problem& p) {
  const delta_rule::Problem& rule = p.rule;
  if (greater(rule.sequences.count, rule.key_heads) > cuda::kMaxGridYZ)
    return "N or Hk is above 65535";
  if (rule.key_dim > kKeys || rule.value_dim > kValues || rule.key_dim % 4 != 0 ||
      rule.value_dim % 4 != 0) {
    return "K and V are not both multiples of 4 up to 128";
  }
  if (greater(p.width, p.columns) > kTaps) return "W or S is above 4";
  if (p.capacity > kMostEntries) return "the journal's L is above 16";
  if (rule.final_state.dtype == DK_FLOAT16) return "the state is float16";
  if (!moves_in_quads(p, 2) && !moves_in_quads(p, 3)) {
    return "the state's rows are not aligned runs of four elements";
  }
  if (p.journal && !p.journal.has_aligned_rows(3, 16)) {
    return "the journal's rows are not aligned to 16 bytes";
  }
  if (!Args::fit(p)) return "a stride within a sequence is above 2 GiB";
  return nullptr;
}

Verdict supports(const Problem& p, const Context& context) {
  const Sequences& sequences = p.rule.sequences;
  const bool computes = !p.commits && p.handover.limit > 0;
  if (context.invariant && (computes || p.journal)) {
    return declines("its bits differ from those of longer calls");
  }
  if (sequences.count == 0) return declines("there are no sequences");
  if (p.checkpoints.per_sequence > 0) return declines("it stores no checkpoints");
  // Only to store states that were handed over, the general kernel is not much slower.
  if (const char* reason = obstacle(p))
    return p.handover.limit == 0 ? declines(reason) : misses(reason);
  const int64_t drafts = greater(p.capacity, p.slots_per_sequence);
  const int64_t longest =
      sequences.cu_seqlens
          ? sequences.count * greater<int64_t>(kTile, lesser(drafts, kLongestMeanDraft))
          : greater<int64_t>(kTile, drafts);
  return p.handover || sequences.tokens <= longest ? accepts() : defers("the sequences are long");
}

void run(const Problem& p, const Context& context) {
  const cuda::LaunchShape shape = {{1, p.rule.key_heads, p.rule.sequences.count},
                                   kThreads,
                                   shared_bytes<Shared>(p),
                                   /*overlap=*/true};
  with_pool_type(p, [&]<class T, bool kKeysDense>() {
    cuda::launch<step_kernel<StateTile<T, kKeysDense>>>(context, shape, Args(p, context));
  });
}

}  // namespace
}  // namespace step

constinit const Kernel<Problem> kCudaStep = {
    .name = "cuda_step", .backend = Backend::kCuda, .supports = step::supports, .run = step::run};

}  // namespace dk::mixer
