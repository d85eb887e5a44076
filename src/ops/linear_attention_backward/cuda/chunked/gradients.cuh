// The gradients of a chunk, given both checkpoints. v's is attend.cuh in reverse. Those of kTokens
// key channels come from one pass over the values: with W = scale (mask dO V^T),
//
//     dQ = scale reach dO S^T + W K          dK = remain V dS'^T + W^T Q
#pragma once

#include "ops/linear_attention/cuda/chunked/attend.cuh"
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
    Slots slots;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      slots.queries[i] = bench.acquire();
      slots.keys[i] = bench.acquire_other(slots.queries[i]);
    }
    bench.receive(step);
    bench.wait_for_workers();
    if (wants_decay) find_terms(bench, decays, slots, slopes, grad_q, grad_k, through);

    RowFactors(decays.reach(), bench.warp, job.scale).apply(grad_q);
    RowFactors(decays.remain(), bench.warp, 1).apply(grad_k);
    Mma::begin(grad_q, grad_k);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Mma::template product<false, true, kTokens>(panel_of(grad_q, i), weights, row,
                                                  bench.panel(slots.keys[i]), true);
      Mma::template product<true, true, kTokens>(panel_of(grad_k, i), weights, row,
                                                 bench.panel(slots.queries[i]), true);
    }
    Mma::commit();
    Mma::template wait<0>(grad_q, grad_k);
    bench.arrive();
#pragma unroll
    for (int i = 0; i < kPanels; ++i) bench.release_both(slots.queries[i], slots.keys[i]);
    bench.wait_for_workers();

    if (outputs.grad_k) {
      store(bench, step, grad_k, outputs.grad_k);
    } else {
      grad_q = Square::generate([&](int j, int i) { return grad_q.x[j][i] + grad_k.x[j][i]; });
    }
    store(bench, step, grad_q, outputs.grad_q);
    if (!wants_decay || bench.warp != 0) return;
    const int64_t position = step.batch * job.p.sequences.tokens + step.token;
    terms().finish(job.p, decays, step.rows,
                   outputs.decay.at(step.key / kTokens, step.head, position));
  }

 private:
  static constexpr int kPanels = kTokens / kPanelColumns;
  using Mma = typename Platform::Mma;
  using Square = cuda::Accumulator<kTokens>;

  struct Slots {
    int queries[kPanels];
    int keys[kPanels];
  };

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
      const int grad_o = bench.acquire();
      const int state = bench.acquire();
      const int values = bench.acquire();
      const int gradient = bench.acquire();
      bench.receive(step);
      const auto add = [&](Square& to, int left, int right) {
        Mma::template product<false, false, kPanelColumns>(to, bench.panel(left), row,
                                                           bench.panel(right), true);
      };
      Mma::begin(scores, grad_q, grad_k);
      add(grad_q, grad_o, state);
      add(scores, grad_o, values);
      add(grad_k, values, gradient);
      Mma::commit();
      if (wants_decay) {
#pragma unroll 1
        for (int i = 0; i < 4; ++i) {
          const int at = (4 * bench.warp + i) * cuda::kWarpSize + cuda::fresh_lane();
          using Piece = cuda::Vector<BFloat16>;
          const Piece a = reinterpret_cast<const Piece*>(&bench.panel(state))[at];
          const Piece b = reinterpret_cast<const Piece*>(&bench.panel(gradient))[at];
#pragma unroll
          for (int j = 0; j < 8; ++j) through += a[j] * b[j];
        }
      }
      Mma::template wait<0>(scores, grad_q, grad_k);
      bench.release_both(grad_o, state);
      bench.release_both(values, gradient);
      value += kPanelColumns;
    } while (value < bench.job.values);
    return through;
  }

  // Adds this lane's products of `reads` with the panels in `slots` to its rows' sums.
  static __device__ __forceinline__ void add_rows(const Workbench<Platform>& bench,
                                                  const int (&slots)[kPanels], const Square& reads,
                                                  float (&sums)[2]) {
    const int lane = cuda::fresh_lane();
#pragma unroll
    for (int block = 0; block < kTokens / 16; ++block) {
      const auto part =
          cuda::load_left(bench.panel(slots[block / 4]), 16 * bench.warp, block % 4 * 16, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i / 2 % 2] += part.get(i / 4, i % 4) * reads.x[2 * block + i / 4][i % 4];
      }
    }
  }

  // `slopes` is the scores under the mask's derivative; the gradients hold only the states' parts.
  static __device__ __forceinline__ void find_terms(
      Workbench<Platform>& bench, Decays<kTokens>& decays, const Slots& slots,
      const cuda::RegisterTile<BFloat16, 16> (&slopes)[kTokens / 16], const Square& grad_q,
      const Square& grad_k, float through) {
    const int skipped = bench.job.p.decay ? 1 : 0;
    float ending[2] = {};
    float leaving[2] = {};
    add_rows(bench, slots.queries, grad_q, ending);
    add_rows(bench, slots.keys, grad_k, leaving);
    const RowFactors reach(decays.reach() - skipped, bench.warp, bench.job.scale);
    const RowFactors remain(decays.remain() + skipped, bench.warp, 1);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ending[h] *= reach.x[h];
      terms().leaving[16 * bench.warp + cuda::lane_index() / 4 + 8 * h] =
          remain.x[h] * cuda::warp_sum<4>(leaving[h]);
    }
    terms().through[bench.warp] = cuda::warp_sum(through);

#pragma unroll
    for (int half = 0; half < kPanels; ++half) {  // Both at once would not fit the registers.
      cuda::Accumulator<kPanelColumns> paths;
      Mma::begin();
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        auto& keys = reinterpret_cast<Panel<kPanelColumns>*>(&bench.panel(slots.keys[i]))[half];
        Mma::template product<false, false, kPanelColumns>(paths, bench.panel(slots.queries[i]),
                                                           16 * bench.warp, keys, i > 0);
      }
      Mma::commit();
      Mma::template wait<0>(paths);
      paths = cuda::Accumulator<kPanelColumns>::generate(
          [&](int j, int i) { return paths.x[j][i] * slopes[4 * half + j / 2].get(j % 2, i); });
      terms().add_pairs(paths, bench.warp, half * kPanelColumns, ending);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      terms().ending[16 * bench.warp + cuda::lane_index() / 4 + 8 * h] =
          cuda::warp_sum<4>(ending[h]);
    }
  }

  static __device__ __forceinline__ void store(Workbench<Platform>& bench, const Step& step,
                                               Square& results, const View<4>& to) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      bench.store(panel_of(results, i), bench.scratch(i), to,
                  {step.batch, step.token, step.head, step.key + i * kPanelColumns}, step.rows,
                  bench.job.keys);
    }
  }
};

// The tasks of one chunk and one head of v are neighbours, so that they meet in the L2 cache.
template <class Platform>
struct GradientProgram {
  static constexpr int kTokens = Platform::kTokens;

  static void launch(const Job& job, const Context& context, const KeyOutputs& outputs) {
    const int value_tiles = ceil_div(job.values, kTokens);
    const int sharing = job.heads / job.out_heads;
    const int period = value_tiles + sharing * ceil_div(job.keys, kTokens);
    const GradientProgram program = {job.chunks * job.out_heads * period, period, value_tiles,
                                     sharing, outputs};
    launch_program<Platform>(job, context, program, period);
  }

  __device__ __forceinline__ void handle_unused(const Job& job) const {
    handle_unused_rows(job);
    cuda::zero_gaps(job.p.sequences, outputs.grad_q, job.heads, job.keys);
    if (outputs.grad_k) cuda::zero_gaps(job.p.sequences, outputs.grad_k, job.heads, job.keys);
  }

  template <class Function>
  __device__ __forceinline__ void for_steps(const Job& job, Function function) const {
    for (auto task = static_cast<int>(blockIdx.x); task < tasks; task += gridDim.x) {
      Step step = {};
      step.head = task / period % job.out_heads;
      step.chunk = task / period / job.out_heads;
      if (!find_chunk<kTokens>(job, step)) continue;
      const int of_keys = task % period - value_tiles;
      step.reverse = of_keys < 0;
      step.kind = step.reverse ? Step::kAttend : Step::kKeyGradients;
      step.value = task % period * kTokens;
      step.key = of_keys / sharing * kTokens;
      step.head += step.reverse ? 0 : of_keys % sharing;
      for (int left = step.reverse ? sharing : 1; left > 0; --left, ++step.head) {
        step.is_last = left == 1;
        function(step);
      }
    }
  }

  static __device__ __forceinline__ int panels(const Job& job, const Step& step) {
    return step.reverse ? Attention<Platform, true>::panels(job)
                        : KeyGradients<Platform>::panels(job);
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    if (step.reverse) return Attention<Platform, true>::request(job, step, i);
    return KeyGradients<Platform>::request(job, step, i);
  }

  __device__ __forceinline__ void work(Workbench<Platform>& bench, Steps<Platform>& steps,
                                       int kind) const {
    if (kind == Step::kAttend) {
      Attention<Platform, true>::work(bench, steps);
    } else {
      steps.take([&](const Step& step, Decays<kTokens>& decays) {
        KeyGradients<Platform>::work(bench, outputs, step, decays);
      });
    }
  }

  int tasks;
  int period;
  int value_tiles;
  int sharing;  // Heads for each head of v
  KeyOutputs outputs;
};

}  // namespace dk::linear_attention::chunked
