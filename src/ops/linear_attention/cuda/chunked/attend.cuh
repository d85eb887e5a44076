// The outputs of a chunk, given its checkpoint. Chunks are then independent. Row by row,
//
//     O = scale (reach Q S + (mask Q K^T) V)     in reverse, dV = remain K dS' + scale (mask K Q^T)
//     dO
//
// A task takes kTokens value channels, and a step for each head that shares them.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"

namespace dk::linear_attention::chunked {

// Fills in where step.chunk lies. Returns false if that number belongs to no sequence.
template <int kTokens>
__device__ __forceinline__ bool find_chunk(const Job& job, Step& step) {
  const Sequences& sequences = job.p.sequences;
  const int64_t n = sequences.sequence_of_tile(step.chunk, kTokens);
  const auto index = static_cast<int>(step.chunk - sequences.first_tile(n, kTokens));
  step.place(job, cuda::fetch_sequence(sequences, n), index, kTokens);
  return step.rows > 0;
}

template <class Platform, bool kReverse>
struct Attention {
  static constexpr int kTokens = Platform::kTokens;
  static constexpr int kPanels = kTokens / kPanelColumns;
  using Mma = typename Platform::Mma;

  static __device__ __forceinline__ int panels(const Job& job) {
    return 3 * ceil_div(job.keys, kPanelColumns) + kPanels;
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    const int of_values = i - (panels(job) - kPanels);
    if (of_values >= 0) {
      return Request::tokens(job, step, kReverse ? kGradO : kV,
                             step.value + of_values * kPanelColumns);
    }
    const int key = i / 3 * kPanelColumns;
    if (i % 3 < 2) return Request::one_of_pair(job, step, i % 3 == 1, key);
    return Request::checkpoint(job, step, kReverse, key, step.value, /*is_band=*/true);
  }

  static __device__ __forceinline__ void work(Workbench<Platform>& bench, Steps<Platform>& steps) {
    const Job& job = bench.job;
    cuda::Accumulator<kTokens> out = {};
    const auto take_step = [&](const Step& step, Decays<kTokens>& decays) {
      add_head(bench, step, decays, out);
      if (!step.is_last) return;
      const int head = job.out_heads == 1 ? 0 : step.head;
      bench.store(out, 0, job.out, {step.batch, step.token, head, step.value}, step.rows,
                  job.values);
    };
    while (!steps.take(take_step)) {
    }
  }

 private:
  static __device__ __forceinline__ void add_head(Workbench<Platform>& bench, const Step& step,
                                                  Decays<kTokens>& decays,
                                                  cuda::Accumulator<kTokens>& out) {
    const Job& job = bench.job;
    const int row = 16 * bench.warp;
    cuda::Accumulator<kTokens> scores = {};
    cuda::Accumulator<kTokens> read = {};
    int key = 0;
#pragma unroll 1
    do {
      const Panels<Platform> in = bench.acquire(step, 1, 1);
      auto& state = reinterpret_cast<Band<kTokens>&>(in[in.pair]);
      Mma::begin(scores, read);
      Mma::template product<false, false, kPanelColumns>(scores, in.readers(0), row, in.writers(0),
                                                         true);
      Mma::template product<false, true, kPanelColumns>(read, in.readers(0), row, state, true);
      Mma::commit();
      Mma::template wait<0>(scores, read);
      in.release();
      key += kPanelColumns;
    } while (key < job.keys);

    const RowFactors factors(kReverse ? decays.remain() : decays.reach(), bench.warp,
                             kReverse ? 1 : job.scale);
    out = cuda::Accumulator<kTokens>::generate(
        [&](int j, int i) { return out.x[j][i] + factors.x[i / 2] * read.x[j][i]; });
    auto weights =
        Mask<kTokens, kReverse>(decays, bench.warp, job.scale, job.p.strict).apply(scores);
    const Panels<Platform> values = bench.acquire(step, 0, kPanels);
    Mma::begin(out, weights);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Mma::template times<true>(panel_of(out, i), weights, values[i]);
    }
    Mma::commit();
    Mma::template wait<0>(out);
    values.release();
  }
};

template <class Platform>
struct AttendProgram {
  static constexpr int kTokens = Platform::kTokens;
  static constexpr bool kMasks = true;
  static constexpr int kHelperRegisters = 40;  // Workers hold three square accumulators.

  static void launch(const Job& job, const Context& context) {
    const int value_tiles = ceil_div(job.values, kTokens);
    launch_program<Platform>(job, context,
                             AttendProgram{job.chunks * job.heads * value_tiles, value_tiles});
  }

  __device__ __forceinline__ void handle_unused(const Job& job) const { handle_unused_rows(job); }

  template <class Function>
  __device__ __forceinline__ void for_steps(const Job& job, Function function) const {
    for (auto task = static_cast<int>(blockIdx.x); task < tasks; task += gridDim.x) {
      Step step = {};
      step.kind = Step::kAttend;
      step.is_last = true;
      step.value = task % value_tiles * kTokens;
      step.head = task / value_tiles % job.heads;
      step.chunk = task / value_tiles / job.heads;
      if (find_chunk<kTokens>(job, step)) function(step);
    }
  }

  static __device__ __forceinline__ int panels(const Job& job, const Step& /*step*/) {
    return Attention<Platform, false>::panels(job);
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    return Attention<Platform, false>::request(job, step, i);
  }

  __device__ __forceinline__ void work(Workbench<Platform>& bench, Steps<Platform>& steps,
                                       int /*kind*/) const {
    Attention<Platform, false>::work(bench, steps);
  }

  int tasks;
  int value_tiles;
};

}  // namespace dk::linear_attention::chunked
