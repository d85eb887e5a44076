// A block of cuda_hopper_step.
//
// Its front warps convolve q, k and v, keep the histories and the journal, and apply the norm. Its
// back warps activate the decays, and copy the state to shared memory meanwhile.
//
// At a large batch, a block takes a group's heads in turn. All warps hold the state, and the next
// one arrives while they work.
//
// At a small batch, the time is the length of one warp's code. A block takes a slice of a head, its
// back warps alone hold that, and a cluster takes the group. While the previous kernel still runs,
// they guess the sequence's course and work out their addresses.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/sm90_step_inputs.cuh"
#include "ops/mixer/cuda/sm90_step_memory.cuh"
#include "ops/mixer/cuda/step_state.cuh"
#include "platform/cuda/ptx_cluster.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"
#include "platform/cuda/ptx_tma.cuh"

namespace dk::mixer::step {

// What a course was worked out from.
struct Guess {
  bool open;  // The previous kernel may yet change it.
  int number;
  float count;
  const volatile float* count_at;
};

enum class Side { kFront, kBack, kEither };

template <class State, Side kSideOfWarp>
class HopperBlock {
  static constexpr int kSlices = kValues / State::kBlockColumns;
  static constexpr bool kSliced = kSlices > 1;
  static constexpr bool kHolds = kSideOfWarp != Side::kFront;
  using Cluster = cuda::Cluster<kSliced>;
  using Memory = HopperShared<State>;
  using Staged = StagedState<State>;
  enum FrontWarp { kQ, kK, kV, kGates };
  // The warps of q, k and v ask for their inputs before the back asks for the state. Behind it,
  // they would arrive 0.4 us later on an H100.
  static constexpr int kInOrder = kThreads - cuda::kWarpSize;

 public:
  __device__ __forceinline__ explicit HopperBlock(const Args& a)
      : a_(a), member_(Cluster::rank() / kSlices) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) Cluster::share(shared().arrived);
    if (!kSliced) {
      Cluster::sync_block();
      cuda::wait_for_previous_grid();
      cuda::allow_next_grid();
    }
    guess_ = find_course();
    typename State::Parking parking;
    do {
      prepare();
      if (turn_.padding) return skip();
      run_tile(parking);
    } while (next_tile());
  }

 private:
  static __device__ __forceinline__ Memory& shared() { return Cluster::template shared<Memory>(); }
  static __device__ __forceinline__ int slice() { return Cluster::rank() % kSlices; }
  static __device__ __forceinline__ int first_column() { return slice() * State::kBlockColumns; }
  __device__ __forceinline__ bool in_front() const {
    return kSideOfWarp == Side::kEither ? warp_ <= kGates : kSideOfWarp == Side::kFront;
  }
  // Whether this is the one that writes what the group shares.
  __device__ __forceinline__ bool leads() const {
    return member_ == a_.members - 1 && slice() == 0;
  }
  // Of a sequence that is handed over, only the end matters.
  __device__ __forceinline__ int first_time() const { return turn_.handed_over ? turn_.length : 0; }
  __device__ __forceinline__ Stint stint(int member) const {
    const int time = first_time() + tile_ * kTile;
    return {a_, turn_, member, time, turn_.padding ? 0 : lesser(turn_.length - time, int{kTile})};
  }

  __device__ __forceinline__ Guess find_course() {
    const int number = LaneNumber(a_.rules).read();
    turn_.start(a_.rules, number);
    const volatile float* at = a_.count(turn_);
    const float count = at != nullptr ? *at : 0;
    if (!kSliced && !in_front()) stage(source(member_));
    turn_.finish(a_.rules, count);
    if (!kSliced && !in_front()) fetch_pending<kSide>(a_, turn_, member_, 0, shared().pending);
    return {kSliced, number, count, at};
  }

  __device__ __forceinline__ const char* source(int member) const {
    const char* head = a_.source(turn_, member);
    return head != nullptr ? head + first_column() * Staged::kColumnBytes : nullptr;
  }

  static __device__ __forceinline__ void stage(const char* from) {
    if (from == nullptr) return;
    kSliced ? shared().staged.start_copies(from)
            : shared().staged.start_rows(from, shared().arrived);
  }

  __device__ __forceinline__ void wait_for_state() const {
    if (!kSliced && source(member_) != nullptr) shared().arrived.wait(member_ % 2);
  }

  __device__ __forceinline__ Channels channels(const Stint& s) const {
    const int own = 4 * cuda::lane_index();
    const auto group = static_cast<int>(blockIdx.y);
    const int vector = warp_ < kV ? warp_ * a_.groups + group : kV * a_.groups + a_.head(s.member);
    const int logged = warp_ < kV ? warp_ : kV + s.member;
    return {s, vector * kKeys + own, a_.entry_inputs + logged * kKeys + own};
  }

  // Calls `work(is a guess)`, which writes only shared memory, and returns whether it had the right
  // course. A guess first waits for the previous kernel, and is checked by loads that go ahead of
  // the others.
  template <class Prefetch, class Work>
  __device__ __forceinline__ bool attempt(const Prefetch& prefetch, const Work& work) {
    const Guess guess = guess_;
    const LaneNumber number(a_.rules);
    LaneNumber::Bits bits = {};
    float count = 0;
    guess_ = {};
    if (guess.open) {
      prefetch();
      cuda::wait_for_previous_grid();
      cuda::allow_next_grid();
      bits = number.fetch();
      if (guess.count_at != nullptr) count = *guess.count_at;
    }
    work(kSliced && guess.open);
    const bool same = number.value(bits) == guess.number &&
                      __float_as_uint(count) == __float_as_uint(guess.count);
    return !guess.open || __all_sync(cuda::kAllLanes, same);
  }

  // Fetches the tile and puts its terms in shared memory.
  __device__ __forceinline__ void prepare() {
    while (true) {
      const Stint s = stint(member_);
      channels_ = {};
      Gains gains(s, warp_, normalises(s));
      kSliced ? gains.prefetch(a_) : gains.fetch(a_);
      const bool right = !in_front() ? prepare_back(s)
                                     : (warp_ == kGates ? prepare_gates(s) : prepare_channels(s));
      if (!kSliced) gains.store(a_, shared().tokens[warp_ % kTile].gain);
      if (right) return;
      find_course();
    }
  }

  __device__ __forceinline__ bool prepare_channels(const Stint& s) {
    channels_ = channels(s);
    return attempt([&] { channels_.prefetch(s); },
                   [&](bool first) {
                     channels_.fetch(s);
                     if (first) Cluster::template go_ahead<kInOrder>();
                     float squares[kTile] = {};
                     channels_.convolve(s, [&](int t, const Floats& x) {
                       x.store(shared().tokens[t].vectors[warp_] + 4 * cuda::lane_index());
                       squares[t] = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
                     });
                     cuda::warp_sums<cuda::kWarpSize>(squares);
#pragma unroll
                     for (int t = 0; t < kTile; ++t) shared().tokens[t].squares[warp_] = squares[t];
                   });
  }

  // A lane takes a token.
  __device__ __forceinline__ bool prepare_gates(const Stint& s) {
    const int t = cuda::lane_index();
    const bool exists = t < s.count;
    const char* beta = s.at(a_.beta, t, a_.head(member_));
    Decays decays(s, 0, t, exists && a_.decay_size == 1 ? 1 : 0);
    const auto prefetch = [&] {
      decays.prefetch(a_);
      if (exists) cuda::prefetch_to_l2(beta);
    };
    const bool right = attempt(prefetch, [&](bool /*first*/) {
      if (!exists) return;
      const delta_rule::StepOptions& options = a_.options;
      const uint32_t bits = cuda::fetch(options.beta, beta);
      decays.fetch(a_);
      typename Memory::Token& token = shared().tokens[t];
      token.beta = delta_rule::gate_factor(options.gate_form, options.beta, bits, true);
      decays.activate(a_, [&](int, float x) {
        const float four[] = {x, x, x, x};
        Floats::pack(four).store(token.decay);
      });
    });
    if (right && t <= s.count && !turn_.padding) shared().targets[t] = a_.target(turn_, s.time, t);
    return right;
  }

  // A thread takes a key's decays, if keys have their own.
  __device__ __forceinline__ bool prepare_back(const Stint& s) {
    const auto key = static_cast<int>(threadIdx.x % kSide);
    const bool per_key = a_.decay_size > 1;
    Decays decays(s, key, 0, per_key ? s.count : 0);
    const bool stages = kSliced && tile_ == 0;
    const char* state = stages ? source(member_) : nullptr;
    const auto prefetch = [&] {
      if (per_key) decays.prefetch(a_);
      if (state == nullptr) return;
      shared().staged.prefetch(state);
      prefetch_pending();
    };
    return attempt(prefetch, [&](bool first) {
      if (per_key) decays.fetch(a_);
      if (first) Cluster::template follow<kInOrder>();
      stage(state);
      if (stages) fetch_pending<kSide>(a_, turn_, member_, first_column(), shared().pending);
      if (per_key) decays.activate(a_, [&](int t, float x) { shared().tokens[t].decay[key] = x; });
      if (tile_ == 0) cuda::wait_for_copies();
    });
  }

  __device__ __forceinline__ void prefetch_pending() const {
#pragma unroll 1
    for (int e = Cluster::rank(); e < turn_.pending; e += a_.members * kSlices) {
#pragma unroll 1
      for (int at = static_cast<int>(threadIdx.x % kSide) * 8; at < a_.entry_count;
           at += 8 * kSide) {
        cuda::prefetch_to_l2(a_.logged(turn_.read_slot, e, at));
      }
    }
  }

  __device__ __forceinline__ void run_tile(typename State::Parking& parking) {
    const Stint s = stint(member_);
    Cluster::sync_block();
    Cluster::arrive();
    if (!kSliced && in_front()) record(s);
    // A whole head's gains were fetched with the other inputs, and a slice has time for them here.
    Gains gains(s, warp_, kSliced && normalises(s));
    gains.fetch(a_);
    if (kHolds && tile_ == 0) {
      wait_for_state();
      state_.fetch({reinterpret_cast<char*>(&shared().staged), sizeof(Staged::pieces[0]), kKeys,
                    source(member_) != nullptr ? State::kBlockColumns : 0});
      state_.unpack();
      replay(a_, turn_, shared().pending, state_);
    } else if (!kSliced) {
      state_.resume(parking);
    }
    const delta_rule::Factors factors = kHolds ? own_factors() : delta_rule::Factors{};
    // From here on, all have read what the group shares, and the staged state.
    Cluster::wait();
    if (kSliced && in_front()) record(s);
    gains.store(a_, shared().tokens[warp_ % kTile].gain);
    if (!kSliced && tile_ == 0 && member_ + 1 < a_.members) fetch_ahead(member_ + 1);
    if (kHolds) run_tokens(s, factors);
    // With a whole head, preparing a tile needs the state's registers.
    if (!kSliced && s.time + kTile < turn_.length) state_.park(parking);
    if (!kSliced) Cluster::sync_block();
    if (normalises(s)) normalise(s);
  }

  // A front warp takes a token.
  __device__ __forceinline__ bool normalises(const Stint& s) const {
    return in_front() && slice() == 0 && warp_ < s.count;
  }

  __device__ __forceinline__ void normalise(const Stint& s) const {
    const int own = 4 * cuda::lane_index();
    BFloat16* to = own_columns(s, a_.y, warp_);
    const Floats gain = Floats::load(shared().tokens[warp_].gain + own);
    if (kSliced) {
      cuda::Barrier& arrived = shared().arrived;
      if (threadIdx.x == 0) cuda::arrive_expecting(arrived, s.count * sizeof(Memory::outputs[0]));
      arrived.wait(tile_ % 2);
    }
    const Floats o = Floats::load(shared().outputs[warp_] + own);
    const float factor = a_.norm_factor(o);
    float y[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) y[c] = o[c] * factor * gain[c];
    Halves::pack(y).store_global(to);
  }

  __device__ __forceinline__ void fetch_ahead(int member) const {
    if (in_front()) {
      const Stint s = stint(member);
      if (warp_ == kV) channels(s).prefetch(s);
      Gains(s, warp_, normalises(s)).prefetch(a_);
      return;
    }
    stage(source(member));
    fetch_pending<kSide>(a_, turn_, member, 0, shared().pending);
  }

  // Writes the histories and the journal, but for the updates.
  __device__ __forceinline__ void record(const Stint& s) {
    const int lane = cuda::lane_index();
    if (warp_ != kGates) {
      if (warp_ == kV ? slice() == 0 : leads()) channels_.store(s, shared().targets);
      return;
    }
    if (a_.rules.capacity == 0 || turn_.write_slot == kNoSlot || slice() != 0) return;
    if (leads() && lane == 0) *a_.logged(turn_.write_slot, 0, a_.entry_count) = turn_.entries();
#pragma unroll 1
    for (int t = 0; turn_.logs && t < s.count; ++t) {
      const typename Memory::Token& token = shared().tokens[t];
      float* entry = s.entry(t, 0);
      float* decays = entry + (a_.entry_decays + member_ * a_.decay_size);
      if (leads()) Floats::load(token.vectors[kK] + 4 * lane).store_global(entry + 4 * lane);
      if (a_.decay_size > 1) {
        Floats::load(token.decay + 4 * lane).store_global(decays + 4 * lane);
      } else if (lane == 0) {
        *decays = token.decay[0];
      }
    }
  }

  // Those of the token that has the lane's column_lane(). It may lie past the tile's last.
  __device__ __forceinline__ delta_rule::Factors own_factors() const {
    static_assert(State::kColumnLanes == kTile);
    const typename Memory::Token& token = shared().tokens[State::column_lane()];
    return {a_.options.scale * rsqrtf(token.squares[kQ] + a_.options.qk_eps),
            rsqrtf(token.squares[kK] + a_.options.qk_eps),
            State::dot(token.vectors[kQ], token.vectors[kK])};
  }

  __device__ __forceinline__ void run_tokens(const Stint& s, const delta_rule::Factors& own) {
    const int column = first_column() + State::column();
    const int j = State::output_column();
    const bool logs = turn_.logs && j == 0;
    float* logged = s.entry(0, kKeys + member_ * kValues + column);
    const uint32_t stores = __ballot_sync(
        cuda::kAllLanes, shared().targets[lesser(cuda::lane_index(), s.count)] != kNoSlot);
#pragma unroll 1
    for (int t = 0;; ++t) {
      if ((stores >> t & 1U) != 0) {
        const int slot = shared().targets[t];
        char* head = a_.state.at(slot, a_.head(member_));
        state_.store({head + first_column() * Staged::kColumnBytes, Staged::kPoolRowBytes, kKeys,
                      State::kBlockColumns});
      }
      if (t == s.count) break;
      const typename Memory::Token& token = shared().tokens[t];
      const auto of_token = [&](float x) {
        return __shfl_sync(cuda::kAllLanes, x, State::first_lane(t));
      };
      const delta_rule::Factors factors = {of_token(own.q), of_token(own.k), of_token(own.qk)};
      state_.decay(token.decay, a_.decay_size > 1);
      const auto [update, output] =
          state_.read(token.vectors[kQ], token.vectors[kK], factors,
                      Floats::load(token.vectors[kV] + column), token.beta);
      if (j >= 0) {
        float& to = shared().outputs[t][column + j];
        if (kSliced) Cluster::send(Cluster::rank() - slice(), to, output, shared().arrived);
        if (!kSliced) to = output;
      }
      if (logs) update.store_global(cuda::advance(logged, t, a_.journal.stride[2]));
      if (turn_.logs && s.time + t + 1 == turn_.length) break;
      state_.add(token.vectors[kK], update);
    }
  }

  __device__ __forceinline__ bool next_tile() {
    if (stint(member_).time + kTile < turn_.length) {
      ++tile_;
      if (kSliced) {
        Cluster::sync_block();
        // compute-sanitizer's racecheck does not count the block's barrier alone.
        Cluster::arrive();
        Cluster::wait();
      }
      return true;
    }
    tile_ = 0;
    return !kSliced && ++member_ < a_.members;
  }

  __device__ __forceinline__ void skip() {
    wait_for_state();  // It may have been asked for before the journal showed a fault.
    if (threadIdx.x == 0) cuda::report_faults({.faults = turn_.faults}, a_.error_flag);
    if (!in_front() || slice() != 0) return;
    do {
#pragma unroll 1
      for (int t = warp_; t < turn_.length; t += kTile)
        Halves{}.store_global(own_columns({a_, turn_, member_, 0, 0}, a_.y, t));
    } while (!kSliced && ++member_ < a_.members);
  }

  const Args& a_;
  const int warp_ = cuda::warp_index();
  Guess guess_ = {};
  Course turn_ = {};
  int member_;
  int tile_ = 0;
  Channels channels_;
  State state_;
};

template <class State>
__global__ void __launch_bounds__(kThreads, 2) hopper_step_kernel(const __grid_constant__ Args a) {
  if constexpr (State::kBlockColumns == kValues) {
    HopperBlock<State, Side::kEither>(a).run();
  } else if (cuda::warp_index() < kSide / cuda::kWarpSize) {
    HopperBlock<State, Side::kFront>(a).run();
  } else {
    HopperBlock<State, Side::kBack>(a).run();
  }
  cuda::zero_gaps(a.sequences, a.y_view, a.groups * a.members, kValues);
}

template <class State>
void launch_hopper_step(const Problem& p, const Context& context) {
  constexpr int kSlices = kValues / State::kBlockColumns;
  const cuda::Extent grid(kSlices > 1 ? kSlices * p.members : 1, p.rule.key_heads,
                          p.rule.sequences.count);
  cuda::launch_clusters<hopper_step_kernel<State>>(
      context, {grid, kThreads, shared_bytes<HopperShared<State>>(p), /*overlap=*/true},
      Args(p, context));
}

}  // namespace dk::mixer::step
