// Brings what a tile of cuda_hopper_step needs into shared memory: the convolved q, k and v, the
// gates, the state and its journal.
#pragma once

#include <cstdint>

#include "ops/mixer/cuda/sm90_step_warp.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"

namespace dk::mixer::step {

// What a course was worked out from.
struct Guess {
  bool open;  // The previous kernel may yet change it.
  int number;
  float count;
  const volatile float* count_at;
};

template <class Warp>
class TilePreparer {
  static constexpr bool kSliced = Warp::kSliced;
  using Cluster = typename Warp::Cluster;
  using Memory = typename Warp::Memory;
  // The warps of q, k and v ask for their inputs before the back asks for the state. Behind it,
  // they would arrive 0.4 us later on an H100.
  static constexpr int kInOrder = kThreads - cuda::kWarpSize;

 protected:
  __device__ __forceinline__ explicit TilePreparer(const Args& a) : a_(a), warp_{a} {}

  __device__ __forceinline__ void start() { guess_ = find_course(); }

  // Fetches the tile and puts its terms in shared memory.
  __device__ __forceinline__ void prepare() {
    while (true) {
      const Stint s = warp_.stint(warp_.member);
      channels_ = {};
      Gains gains = warp_.gains(s);
      kSliced ? gains.prefetch(a_) : gains.fetch(a_);
      const bool right = !warp_.in_front()
                             ? prepare_back(s)
                             : (warp_.index == kGates ? prepare_gates(s) : prepare_channels(s));
      if (!kSliced) gains.store(a_, warp_.gain_row());
      if (right) return;
      find_course();
    }
  }

  // Asks for the next member's inputs, once all have read the staged state.
  __device__ __forceinline__ void fetch_ahead(int member) const {
    if (warp_.in_front()) {
      const Stint s = warp_.stint(member);
      if (warp_.index == kV) channels_of(s).prefetch(s);
      warp_.gains(s).prefetch(a_);
      return;
    }
    stage(warp_.source(member));
    fetch_pending<kSide>(a_, warp_.turn, member, 0, shared().pending);
  }

  static __device__ __forceinline__ Memory& shared() { return Warp::shared(); }

  const Args& a_;
  Warp warp_;
  Channels channels_;  // What a warp of q, k or v has read of the tile

 private:
  __device__ __forceinline__ Guess find_course() {
    const int number = LaneNumber(a_.rules).read();
    warp_.turn.start(a_.rules, number);
    const volatile float* at = a_.count(warp_.turn);
    const float count = at != nullptr ? *at : 0;
    if (!kSliced && !warp_.in_front()) stage(warp_.source(warp_.member));
    warp_.turn.finish(a_.rules, count);
    if (!kSliced && !warp_.in_front())
      fetch_pending<kSide>(a_, warp_.turn, warp_.member, 0, shared().pending);
    return {kSliced, number, count, at};
  }

  static __device__ __forceinline__ void stage(const char* from) {
    if (from == nullptr) return;
    kSliced ? shared().staged.start_copies(from)
            : shared().staged.start_rows(from, shared().arrived);
  }

  __device__ __forceinline__ Channels channels_of(const Stint& s) const {
    const int own = 4 * cuda::lane_index();
    const auto group = static_cast<int>(blockIdx.y);
    const int vector =
        warp_.index < kV ? warp_.index * a_.groups + group : kV * a_.groups + a_.head(s.member);
    const int logged = warp_.index < kV ? warp_.index : kV + s.member;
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

  __device__ __forceinline__ bool prepare_channels(const Stint& s) {
    channels_ = channels_of(s);
    return attempt([&] { channels_.prefetch(s); },
                   [&](bool first) {
                     channels_.fetch(s);
                     if (first) Cluster::template go_ahead<kInOrder>();
                     float squares[kTile] = {};
                     channels_.convolve(s, [&](int t, const Floats& x) {
                       x.store(shared().tokens[t].vectors[warp_.index] + 4 * cuda::lane_index());
                       squares[t] = x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
                     });
                     cuda::warp_sums<cuda::kWarpSize>(squares);
#pragma unroll
                     for (int t = 0; t < kTile; ++t)
                       shared().tokens[t].squares[warp_.index] = squares[t];
                   });
  }

  // A lane takes a token.
  __device__ __forceinline__ bool prepare_gates(const Stint& s) {
    const int t = cuda::lane_index();
    const bool exists = t < s.count;
    const char* beta = s.at(a_.beta, t, a_.head(warp_.member));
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
    if (right && t <= s.count && !warp_.turn.padding)
      shared().targets[t] = a_.target(warp_.turn, s.time, t);
    return right;
  }

  // A thread takes a key's decays, if keys have their own.
  __device__ __forceinline__ bool prepare_back(const Stint& s) {
    const auto key = static_cast<int>(threadIdx.x % kSide);
    const bool per_key = a_.decay_size > 1;
    Decays decays(s, key, 0, per_key ? s.count : 0);
    const bool stages = kSliced && warp_.tile == 0;
    const char* state = stages ? warp_.source(warp_.member) : nullptr;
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
      if (stages)
        fetch_pending<kSide>(a_, warp_.turn, warp_.member, Warp::first_column(), shared().pending);
      if (per_key) decays.activate(a_, [&](int t, float x) { shared().tokens[t].decay[key] = x; });
      if (warp_.tile == 0) cuda::wait_for_copies();
    });
  }

  __device__ __forceinline__ void prefetch_pending() const {
#pragma unroll 1
    for (int e = Cluster::rank(); e < warp_.turn.pending; e += a_.members * Warp::kSlices) {
#pragma unroll 1
      for (int at = static_cast<int>(threadIdx.x % kSide) * 8; at < a_.entry_count;
           at += 8 * kSide) {
        cuda::prefetch_to_l2(a_.logged(warp_.turn.read_slot, e, at));
      }
    }
  }

  Guess guess_ = {};
};

}  // namespace dk::mixer::step
