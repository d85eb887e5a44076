// Two ways for a preparing warp to get gates that may differ by channel. Each lane takes Patches
// from its first channel in steps of 16: g and erase in turn, and after them write.
#pragma once

#include "ops/delta_rule/cuda/chunked/gates.cuh"
#include "ops/delta_rule/cuda/chunked/stage.cuh"

namespace dk::delta_rule::chunked {

// Two consecutive tokens by four consecutive channels.
using Patch = float[2][4];

// Where a lane's Patch lies: `step` is a multiple of 16 that the warp shares.
struct PatchPlace {
  int row;
  int channel;
  int step;
};

template <class Tile>
__device__ __forceinline__ void load_patch(Tile& tile, PatchPlace at, Patch& patch) {
  using Four = cuda::Vector<typename Tile::Element, 4>;
  Four::load(tile.at(0, at.step, at.row, at.channel)).unpack(patch[0]);
  Four::load(tile.at(0, at.step, at.row + 1, at.channel)).unpack(patch[1]);
}

template <class Tile>
__device__ __forceinline__ void store_patch(Tile& tile, PatchPlace at, const Patch& patch) {
  using Four = cuda::Vector<typename Tile::Element, 4>;
  Four::pack(patch[0]).store(tile.at(0, at.step, at.row, at.channel));
  Four::pack(patch[1]).store(tile.at(0, at.step, at.row + 1, at.channel));
}

// Token by token.
template <class Function>
__device__ __forceinline__ void for_patch(Function function) {
#pragma unroll
  for (int i = 0; i < 8; ++i) function(i / 4, i % 4);
}

// Turns patches of g into decays, as factors. They lie below each other, from `at`.
template <int kCount>
__device__ __forceinline__ void to_decays(const Problem& p, const DecayActivation& activate,
                                          const float* dt_bias, PatchPlace at, Chunk chunk,
                                          Patch (&patches)[kCount]) {
  const auto for_all = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      for_patch([&](int r, int c) {
        patches[i][r][c] = function(patches[i][r][c], at.row + 2 * i + r, c);
      });
    }
  };
  if (p.decay_form == DK_DECAY_LOG) {
    return for_all([](float g, int, int) { return cuda::fast_exp(g); });
  }
  const auto bias = cuda::Vector<float, 4>::load(dt_bias + at.step + at.channel);
  if (p.decay_form == DK_DECAY_SOFTPLUS) {
    for_all([&](float g, int, int c) { return activate.softplus(g + bias[c]); });
  } else {
    for_all([&](float g, int, int c) { return activate.bounded(g + bias[c]); });
  }
  for_all([&](float g, int row, int) { return row < chunk.rows ? cuda::fast_exp2(g) : 1.0F; });
}

__device__ __forceinline__ void apply_gate(const Problem& p, Patch& gate, float ceiling,
                                           Patch& patch) {
  if (p.gate_form != DK_GATE_ACTIVATED) {
    for_patch([&](int r, int c) { gate[r][c] = ceiling * cuda::fast_sigmoid(gate[r][c]); });
  }
  for_patch([&](int r, int c) { patch[r][c] *= gate[r][c]; });
}

template <class GateSource>
__device__ __forceinline__ void apply_erase(const Problem& p, GateSource& gates, PatchPlace at,
                                            Patch& keys) {
  Patch erase;
  gates.take_erase(at, erase);
  apply_gate(p, erase, gate_ceiling(p.gate_form), keys);
}

// To the stage's whole tile of v.
template <class S, class GateSource>
__device__ __forceinline__ void apply_write(const Problem& p, GateSource& gates, int lane,
                                            Stage<S>& stage) {
  PatchPlace at = {lane / 4 * 2, lane % 4 * 4, 0};
  gates.start_write(at);
#pragma unroll 2
  for (; at.step < S::kValues; at.step += 16) {
    Patch v;
    Patch write;
    load_patch(stage.v, at, v);
    gates.take_write(at, write);
    apply_gate(p, write, 1.0F, v);
    store_patch(stage.v, at, v);
  }
}

// From tiles that came with q and k. All gates are per channel, and only g may be fp32.
template <class S>
class StagedGates {
 public:
  __device__ __forceinline__ StagedGates(const Problem& p, const Job& /*job*/, Chunk /*chunk*/,
                                         Stage<S>& stage, PatchPlace /*first*/)
      : stage_(stage), wide_(p.g.dtype == DK_FLOAT32) {}

  // Patches that lie below each other, from `at`.
  template <bool kHasErase, int kCount>
  __device__ __forceinline__ void take_g(PatchPlace at, Patch (&patches)[kCount]) const {
    const auto load = [&](auto& tile) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        load_patch(tile, {at.row + 2 * i, at.channel, at.step}, patches[i]);
      }
    };
    if (wide_) {
      load(stage_.wide_g);
    } else if (kHasErase) {
      load(stage_.g);
    } else {
      load(stage_.erase());
    }
  }
  __device__ __forceinline__ void take_erase(PatchPlace at, Patch& patch) const {
    load_patch(stage_.erase(), at, patch);
  }
  __device__ __forceinline__ void start_write(PatchPlace /*first*/) const {}
  __device__ __forceinline__ void take_write(PatchPlace at, Patch& patch) const {
    load_patch(stage_.write, at, patch);
  }

 private:
  Stage<S>& stage_;
  bool wide_;
};

// Streams a gate of any dtype, one Patch a lane. A gate given per head is repeated; one that is
// absent or past the chunk's end is 0.
class GateStream {
 public:
  // The lane's tokens begin at `row`.
  __device__ __forceinline__ GateStream(Rows gate, bool per_channel, Chunk chunk, int row,
                                        int channels)
      : dtype_(per_channel ? gate.dtype : DK_FLOAT32) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float repeated =
          per_channel ? 0.0F : cuda::widen(gate.dtype, fetch_gate(gate, chunk, row + r));
      for (uint32_t& word : raw_[r].words) word = bit_cast<uint32_t>(repeated);
      channels_[r] = per_channel && row + r < chunk.rows ? channels : 0;
      rows_[r] = gate.at(chunk.token + row + r);
    }
  }

  // Starts loading. Past the last channel, the previous values stay.
  __device__ __forceinline__ void fetch(int channel) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (channel >= channels_[r]) continue;
      if (dtype_ == DK_FLOAT32) {
        const uint4 words = __ldg(reinterpret_cast<const uint4*>(rows_[r]) + channel / 4);
        raw_[r] = {{words.x, words.y, words.z, words.w}};
      } else {
        const uint2 words = __ldg(reinterpret_cast<const uint2*>(rows_[r]) + channel / 4);
        raw_[r].words[0] = words.x;
        raw_[r].words[1] = words.y;
      }
    }
  }

  __device__ __forceinline__ void take(Patch& values) const {
    if (dtype_ == DK_FLOAT32) {
      raw_[0].unpack(values[0]);
      raw_[1].unpack(values[1]);
    } else if (dtype_ == DK_BFLOAT16) {
      unpack<BFloat16>(values);
    } else {
      unpack<Float16>(values);
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ void unpack(Patch& values) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i / 4][i % 4] = cuda::unpack_half<T>(raw_[i / 4].words[i % 4 / 2], i % 2);
    }
  }

  dk_dtype dtype_;
  int channels_[2];
  const char* rows_[2];
  cuda::Vector<float, 4> raw_[2];
};

// From global memory, one Patch ahead. This takes any gates, and no shared memory.
template <class S>
class StreamedGates {
 public:
  __device__ __forceinline__ StreamedGates(const Problem& p, const Job& job, Chunk chunk,
                                           Stage<S>& /*stage*/, PatchPlace first)
      : p_(p),
        job_(job),
        chunk_(chunk),
        g_(job.g, p.g_per_channel, chunk, first.row, static_cast<int>(p.key_dim)),
        gate_(job.erase, p.erase_per_channel, chunk, first.row, static_cast<int>(p.key_dim)) {
    g_.fetch(first.channel);
    gate_.fetch(first.channel);
  }

  template <bool kHasErase>
  __device__ __forceinline__ void take_g(PatchPlace at, Patch (&patches)[1]) {
    next(g_, at, patches[0]);
  }
  __device__ __forceinline__ void take_erase(PatchPlace at, Patch& patch) {
    next(gate_, at, patch);
  }
  __device__ __forceinline__ void start_write(PatchPlace first) {
    gate_ = GateStream(job_.write, p_.write_per_channel, chunk_, first.row, job_.columns);
    gate_.fetch(first.channel);
  }
  __device__ __forceinline__ void take_write(PatchPlace at, Patch& patch) {
    next(gate_, at, patch);
  }

 private:
  static __device__ __forceinline__ void next(GateStream& stream, PatchPlace at, Patch& patch) {
    stream.take(patch);
    stream.fetch(at.step + at.channel + 16);
  }

  const Problem& p_;
  const Job& job_;
  Chunk chunk_;
  GateStream g_;
  GateStream gate_;  // erase, and later write
};

}  // namespace dk::delta_rule::chunked
