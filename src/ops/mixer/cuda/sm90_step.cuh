// A block of cuda_hopper_step, which runs each tile that its TilePreparer has brought.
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

#include "ops/mixer/cuda/sm90_step_prepare.cuh"
#include "ops/mixer/cuda/step_state.cuh"
#include "platform/cuda/ptx_cluster.cuh"
#include "platform/cuda/ptx_global.cuh"
#include "platform/cuda/ptx_tma.cuh"

namespace dk::mixer::step {

template <class State, Side kSideOfWarp>
class HopperBlock : TilePreparer<HopperWarp<State, kSideOfWarp>> {
  using Warp = HopperWarp<State, kSideOfWarp>;
  using Preparer = TilePreparer<Warp>;
  using Preparer::a_, Preparer::warp_, Preparer::channels_, Preparer::shared;
  static constexpr bool kSliced = Warp::kSliced;
  using Cluster = typename Warp::Cluster;
  using Memory = typename Warp::Memory;
  using Staged = typename Warp::Staged;

 public:
  __device__ __forceinline__ explicit HopperBlock(const Args& a) : Preparer(a) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) Cluster::share(shared().arrived);
    if (!kSliced) {
      Cluster::sync_block();
      cuda::wait_for_previous_grid();
      cuda::allow_next_grid();
    }
    Preparer::start();
    typename State::Parking parking;
    do {
      Preparer::prepare();
      if (warp_.turn.padding) return skip();
      run_tile(parking);
    } while (next_tile());
  }

 private:
  __device__ __forceinline__ void run_tile(typename State::Parking& parking) {
    const Stint s = warp_.stint(warp_.member);
    Cluster::sync_block();
    Cluster::arrive();
    if (!kSliced && warp_.in_front()) record(s);
    // A whole head's gains were fetched with the other inputs, and a slice has time for them here.
    Gains gains = warp_.gains(s, kSliced);
    gains.fetch(a_);
    if (Warp::kHolds && warp_.tile == 0) {
      wait_for_state();
      state_.fetch({reinterpret_cast<char*>(&shared().staged), sizeof(Staged::pieces[0]), kKeys,
                    warp_.source(warp_.member) != nullptr ? State::kBlockColumns : 0});
      state_.unpack();
      replay(a_, warp_.turn, shared().pending, state_);
    } else if (!kSliced) {
      state_.resume(parking);
    }
    const delta_rule::Factors factors = Warp::kHolds ? own_factors() : delta_rule::Factors{};
    // From here on, all have read what the group shares, and the staged state.
    Cluster::wait();
    if (kSliced && warp_.in_front()) record(s);
    gains.store(a_, warp_.gain_row());
    if (!kSliced && warp_.tile == 0 && warp_.member + 1 < a_.members)
      Preparer::fetch_ahead(warp_.member + 1);
    if (Warp::kHolds) run_tokens(s, factors);
    // With a whole head, preparing a tile needs the state's registers.
    if (!kSliced && s.time + kTile < warp_.turn.length) state_.park(parking);
    if (!kSliced) Cluster::sync_block();
    if (warp_.normalises(s)) normalise(s);
  }

  __device__ __forceinline__ void wait_for_state() const {
    if (!kSliced && warp_.source(warp_.member) != nullptr) shared().arrived.wait(warp_.member % 2);
  }

  __device__ __forceinline__ void normalise(const Stint& s) const {
    const int own = 4 * cuda::lane_index();
    BFloat16* to = own_columns(s, a_.y, warp_.index);
    const Floats gain = Floats::load(shared().tokens[warp_.index].gain + own);
    if (kSliced) {
      cuda::Barrier& arrived = shared().arrived;
      if (threadIdx.x == 0) cuda::arrive_expecting(arrived, s.count * sizeof(Memory::outputs[0]));
      arrived.wait(warp_.tile % 2);
    }
    const Floats o = Floats::load(shared().outputs[warp_.index] + own);
    const float factor = a_.norm_factor(o);
    float y[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) y[c] = o[c] * factor * gain[c];
    Halves::pack(y).store_global(to);
  }

  // Writes the histories and the journal, but for the updates.
  __device__ __forceinline__ void record(const Stint& s) {
    const int lane = cuda::lane_index();
    if (warp_.index != kGates) {
      if (warp_.index == kV ? Warp::slice() == 0 : warp_.leads())
        channels_.store(s, shared().targets);
      return;
    }
    if (a_.rules.capacity == 0 || warp_.turn.write_slot == kNoSlot || Warp::slice() != 0) return;
    if (warp_.leads() && lane == 0)
      *a_.logged(warp_.turn.write_slot, 0, a_.entry_count) = warp_.turn.entries();
#pragma unroll 1
    for (int t = 0; warp_.turn.logs && t < s.count; ++t) {
      const typename Memory::Token& token = shared().tokens[t];
      float* entry = s.entry(t, 0);
      float* decays = entry + (a_.entry_decays + warp_.member * a_.decay_size);
      if (warp_.leads()) Floats::load(token.vectors[kK] + 4 * lane).store_global(entry + 4 * lane);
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
    return delta_rule::Factors::normalising(
        a_.options,
        {token.squares[kQ], token.squares[kK], State::dot(token.vectors[kQ], token.vectors[kK])});
  }

  __device__ __forceinline__ void run_tokens(const Stint& s, const delta_rule::Factors& own) {
    const int column = Warp::first_column() + State::column();
    const int j = State::output_column();
    const bool logs = warp_.turn.logs && j == 0;
    float* logged = s.entry(0, kKeys + warp_.member * kValues + column);
    const uint32_t stores = __ballot_sync(
        cuda::kAllLanes, shared().targets[lesser(cuda::lane_index(), s.count)] != kNoSlot);
#pragma unroll 1
    for (int t = 0;; ++t) {
      if ((stores >> t & 1U) != 0) {
        const int slot = shared().targets[t];
        char* head = a_.state.at(slot, a_.head(warp_.member));
        state_.store({head + Warp::first_column() * Staged::kColumnBytes, Staged::kPoolRowBytes,
                      kKeys, State::kBlockColumns});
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
        if (kSliced) Cluster::send(Cluster::rank() - Warp::slice(), to, output, shared().arrived);
        if (!kSliced) to = output;
      }
      if (logs) update.store_global(cuda::advance(logged, t, a_.journal.stride[2]));
      if (warp_.turn.logs && s.time + t + 1 == warp_.turn.length) break;
      state_.add(token.vectors[kK], update);
    }
  }

  __device__ __forceinline__ bool next_tile() {
    if (warp_.stint(warp_.member).time + kTile < warp_.turn.length) {
      ++warp_.tile;
      if (kSliced) {
        Cluster::sync_block();
        // compute-sanitizer's racecheck does not count the block's barrier alone.
        Cluster::arrive();
        Cluster::wait();
      }
      return true;
    }
    warp_.tile = 0;
    return !kSliced && ++warp_.member < a_.members;
  }

  __device__ __forceinline__ void skip() {
    wait_for_state();  // It may have been asked for before the journal showed a fault.
    if (threadIdx.x == 0) cuda::report_faults({.faults = warp_.turn.faults}, a_.error_flag);
    if (!warp_.in_front() || Warp::slice() != 0) return;
    do {
#pragma unroll 1
      for (int t = warp_.index; t < warp_.turn.length; t += kTile)
        Halves{}.store_global(own_columns({a_, warp_.turn, warp_.member, 0, 0}, a_.y, t));
    } while (!kSliced && ++warp_.member < a_.members);
  }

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
