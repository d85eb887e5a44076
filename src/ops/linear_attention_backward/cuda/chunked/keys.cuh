// A chunk's gradients of kTokens channels of q and k, given both checkpoints. They come from one
// pass over the values: with W = scale (mask dO V^T),
//
//     dQ = scale reach dO S^T + W K          dK = remain V dS'^T + W^T Q
#pragma once

#include "ops/linear_attention_backward/cuda/chunked/builds.h"
#include "ops/linear_attention_backward/cuda/chunked/decay_terms.cuh"

namespace dk::linear_attention::chunked {

template <class Platform>
class KeyGradients {
 public:
  static constexpr int kTokens = Platform::kTokens;

  static __device__ __forceinline__ int panels(const Job& job) {
    return 4 * ceil_div(job.values, kPanelColumns) + 2 * kPanels;
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    const int of_keys = i - (panels(job) - 2 * kPanels);
    if (of_keys >= 0) {
      return Request::one_of_pair(job, step, i % 2 == 1, step.key + of_keys / 2 * kPanelColumns);
    }
    const int value = i / 4 * kPanelColumns;
    if (i % 2 == 0) return Request::tokens(job, step, i % 4 == 0 ? kGradO : kV, value);
    return Request::checkpoint(job, step, i % 4 == 3, step.key, value, /*is_band=*/false);
  }

  static __device__ __forceinline__ void work(Workbench<Platform>& bench, const KeyOutputs& outputs,
                                              const Step& step, Decays<kTokens>& decays) {
    const Job& job = bench.job;
    const bool wants_decay = outputs.decay.parts > 0;
    const int row = 16 * bench.warp;
    Square scores = {};
    Square grad_q = {};
    Square grad_k = {};
    const float through = read_values(bench, step, wants_decay, scores, grad_q, grad_k);

    // W goes through shared memory, since the keys' gradient needs its transpose.
    auto& weights = bench.shared().scratch;
    const Mask<kTokens, false> mask(decays, bench.warp, job.scale, job.p.strict);
    const Mask<kTokens, false> slope(decays, bench.warp, job.scale, true, job.p.decay.dtype != 0);
    cuda::RegisterTile<BFloat16, 16> slopes[kTokens / 16];
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kTokens / 16; ++block) {
      slopes[block] = slope.apply(scores, block);
      bench.put(weights, 16 * block, mask.apply(scores, block));
    }
    Mma::publish_tiles();
    bench.arrive();
    const Panels<Platform> in = bench.acquire(step, kPanels, 0);

    // The decay's terms are found while the tensor cores work on the gradients. Q K^T comes a panel
    // at a time, since no more would fit the registers.
    Paths paths;
    start_paths(in, row, 0, paths);
    float ending[2] = {};
    float leaving[2] = {};
    add_rows(in, row, grad_q, grad_k, ending, leaving);
    const int skipped = job.p.decay ? 1 : 0;
    const RowFactors reach(decays.reach() - skipped, bench.warp, job.scale);
    const RowFactors remain(decays.remain() + skipped, bench.warp, 1);
    RowFactors(decays.reach(), bench.warp, job.scale).apply(grad_q);
    RowFactors(decays.remain(), bench.warp, 1).apply(grad_k);
    bench.wait_for_workers();
    terms().through[bench.warp] = cuda::warp_sum(through);
    terms().set_rows(terms().leaving, row, remain.x[0] * leaving[0], remain.x[1] * leaving[1]);
    ending[0] *= reach.x[0];
    ending[1] *= reach.x[1];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      if (i > 0) start_paths(in, row, i, paths);
      Mma::begin(panel_of(grad_q, i), panel_of(grad_k, i));
      Mma::template product<false, true, kTokens>(panel_of(grad_q, i), weights, row, in.writers(i),
                                                  true);
      Mma::template product<true, true, kTokens>(panel_of(grad_k, i), weights, row, in.readers(i),
                                                 true);
      Mma::commit();
      Mma::template wait<1>(paths);
      terms().add_pairs(Paths::generate([&](int j, int n) {
                          return paths.x[j][n] * slopes[4 * i + j / 2].get(j % 2, n);
                        }),
                        bench.warp, i * kPanelColumns, ending);
    }
    terms().set_rows(terms().ending, row, ending[0], ending[1]);
    Mma::template wait<0>(grad_q, grad_k);
    bench.arrive();
    in.release();
    const cuda::BoxOrigin at = {step.batch, step.token, step.head, step.key};
    const int rows = step.rows;
    bench.wait_for_workers();

    if (outputs.grad_k) {
      bench.store(grad_k, 0, outputs.grad_k, at, rows, job.keys);
    } else {
      grad_q = Square::generate([&](int j, int i) { return grad_q.x[j][i] + grad_k.x[j][i]; });
    }
    bench.store(grad_q, 0, outputs.grad_q, at, rows, job.keys);
    if (!wants_decay || bench.warp != 0) return;
    const int64_t position = step.batch * job.p.sequences.tokens + step.token;
    terms().finish(job.p, decays, step.rows,
                   outputs.decay.at(step.key / kTokens, step.head, position));
  }

 private:
  static constexpr int kPanels = kTokens / kPanelColumns;
  using Mma = typename Platform::Mma;
  using Square = cuda::Accumulator<kTokens>;
  using Paths = cuda::Accumulator<kPanelColumns>;

  static __device__ __forceinline__ DecayTerms<kTokens>& terms() {
    static_assert(sizeof(DecayTerms<kTokens>) <= sizeof(Shared<Platform>::sums));
    return *reinterpret_cast<DecayTerms<kTokens>*>(Workbench<Platform>::shared().sums);
  }

  // Adds dO V^T, dO S^T and V dS'^T. Returns this thread's share of <S, dS'>, if it is wanted.
  static __device__ __forceinline__ float read_values(Workbench<Platform>& bench, const Step& step,
                                                      bool wants_decay, Square& scores,
                                                      Square& grad_q, Square& grad_k) {
    const int row = 16 * bench.warp;
    float through = 0;
    int value = 0;
#pragma unroll 1
    do {
      enum { kOfGradO, kOfState, kOfV, kOfGradient };
      const Panels<Platform> in = bench.acquire(step, 0, 4);
      const auto add = [&](Square& to, int left, int right) {
        Mma::template product<false, false, kPanelColumns>(to, in[left], row, in[right], true);
      };
      Mma::begin(scores, grad_q, grad_k);
      add(grad_q, kOfGradO, kOfState);
      add(scores, kOfGradO, kOfV);
      add(grad_k, kOfV, kOfGradient);
      Mma::commit();
      if (wants_decay) {
#pragma unroll 1
        for (int i = 0; i < 4; ++i) {
          const int at = (4 * bench.warp + i) * cuda::kWarpSize + cuda::fresh_lane();
          using Piece = cuda::Vector<BFloat16>;
          const Piece a = reinterpret_cast<const Piece*>(&in[kOfState])[at];
          const Piece b = reinterpret_cast<const Piece*>(&in[kOfGradient])[at];
#pragma unroll
          for (int j = 0; j < 8; ++j) through += a[j] * b[j];
        }
      }
      Mma::template wait<0>(scores, grad_q, grad_k);
      in.release();
      value += kPanelColumns;
    } while (value < bench.job.values);
    return through;
  }

  // Adds this lane's products of what the checkpoints gave with the queries, and with the keys.
  static __device__ __forceinline__ void add_rows(const Panels<Platform>& in, int row,
                                                  const Square& grad_q, const Square& grad_k,
                                                  float (&of_q)[2], float (&of_k)[2]) {
    const int lane = cuda::fresh_lane();
#pragma unroll
    for (int block = 0; block < kTokens / 16; ++block) {
      const auto q = cuda::load_left(in.readers(block / 4), row, block % 4 * 16, lane);
      const auto k = cuda::load_left(in.writers(block / 4), row, block % 4 * 16, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        of_q[i / 2 % 2] += q.get(i / 4, i % 4) * grad_q.x[2 * block + i / 4][i % 4];
        of_k[i / 2 % 2] += k.get(i / 4, i % 4) * grad_k.x[2 * block + i / 4][i % 4];
      }
    }
  }

  // Q K^T, for the keys of the tokens from 64 * part.
  static __device__ __forceinline__ void start_paths(const Panels<Platform>& in, int row, int part,
                                                     Paths& paths) {
    Mma::begin();
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      auto& keys = reinterpret_cast<Panel<kPanelColumns>*>(&in.writers(i))[part];
      Mma::template product<false, false, kPanelColumns>(paths, in.readers(i), row, keys, i > 0);
    }
    Mma::commit();
  }
};

}  // namespace dk::linear_attention::chunked
