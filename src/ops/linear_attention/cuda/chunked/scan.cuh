// The serial part of the chunked kernels. A block keeps a tile of one head's state in fp32
// registers, 16 key channels a warp and one panel of values wide:
//
//     S' = total S + (remain K)^T V          in reverse, dS = total dS' + scale (reach Q)^T dO
//
// It leaves a checkpoint for each chunk. With kAttends it holds all keys, and gives the outputs
// instead, by the formula of attend.cuh.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"

namespace dk::linear_attention::chunked {

template <class Platform, bool kAttends>
class ScanProgram {
 public:
  static void launch(const Job& job, const Context& context) {
    launch_program<Platform>(job, context, ScanProgram(job));
  }

  __device__ __forceinline__ void handle_unused(const Job& job) const {
    if constexpr (kAttends) handle_unused_rows(job);
  }

  template <class Function>
  __device__ __forceinline__ void for_steps(const Job& job, Function function) const {
    for (unsigned task = blockIdx.x; task < static_cast<unsigned>(tasks); task += gridDim.x) {
      Step step = {};
      step.kind = Step::kScan;
      step.value = static_cast<int>(task % value_tiles_) * kPanelColumns;
      unsigned rest = task / value_tiles_;
      step.key = static_cast<int>(rest % key_tiles_) * kTokens;
      rest /= key_tiles_;
      step.reverse = !kAttends && first_direction_ + rest % directions_ == 1;
      rest /= directions_;
      step.head = static_cast<int>(rest % job.heads);
      step.sequence = static_cast<int>(rest / job.heads);
      const Sequence sequence = cuda::fetch_sequence(job.p.sequences, step.sequence);
      if (sequence.padding) continue;
      const auto first = static_cast<int>(job.p.sequences.first_tile(step.sequence, kTokens));
      // A sequence without tokens takes a step too, which hands its state on.
      const int count = greater(1, ceil_div(static_cast<int>(sequence.length), kTokens));
      for (int i = 0; i < count; ++i) {
        const int index = step.reverse ? count - 1 - i : i;
        step.place(job, sequence, index, kTokens);
        step.chunk = first + index;
        step.is_last = i == count - 1;
        function(step);
      }
    }
  }

  static __device__ __forceinline__ int panels(const Job& job, const Step& step) {
    return advances(job, step) ? kKeyPanels + 1 : 0;
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    if (i == kKeyPanels) return Request::tokens(job, step, step.reverse ? kGradO : kV, step.value);
    if (kAttends) return Request::one_of_pair(job, step, i % 2 == 1, i / 2 * kPanelColumns);
    return Request::tokens(job, step, step.reverse ? kQ : kK, step.key + i * kPanelColumns);
  }

  __device__ __forceinline__ void work(Workbench<Platform>& bench, Steps<Platform>& steps,
                                       int /*kind*/) const {
    const Job& job = bench.job;
    State state = {};
    visit(bench, steps.stage().step, &Scan::from, state,
          [](const View<4>& view, int64_t at, float& x) {
            x = __uint_as_float(cuda::fetch(view, at));  // All loads are in flight together.
          });
    const dk_dtype dtype = scan_of(job, steps.stage().step).from.dtype;
    state.for_each([&](float& x, int, int) { x = cuda::widen(dtype, __float_as_uint(x)); });
    const auto take_step = [&](const Step& step, Decays<kTokens>& decays) {
      if constexpr (kAttends) {
        attend_and_advance(bench, step, decays, state);
      } else {
        keep_and_advance(bench, step, decays, state);
      }
      if (!step.is_last) return;
      visit(bench, step, &Scan::to, state, [](const View<4>& view, int64_t at, float x) {
        cuda::store_as(view.dtype, static_cast<char*>(view.data) + at * size_of(view.dtype), x);
      });
    };
    while (!steps.take(take_step)) {
    }
  }

  int tasks;

 private:
  static constexpr int kTokens = Platform::kTokens;
  static constexpr int kPanels = kTokens / kPanelColumns;
  static constexpr int kKeyPanels = kAttends ? 2 * kPanels : kPanels;
  using Mma = typename Platform::Mma;
  using State = cuda::Accumulator<kPanelColumns>;
  using Writers = cuda::RegisterTile<BFloat16, kTokens>;

  explicit ScanProgram(const Job& job)
      : key_tiles_(ceil_div(job.keys, kTokens)),
        value_tiles_(ceil_div(job.values, kPanelColumns)),
        first_direction_(kAttends || job.needs_scan(false) ? 0 : 1),
        directions_((job.needs_scan(true) ? 2 : 1) - first_direction_) {
    tasks = static_cast<int>(job.p.sequences.count * job.heads * directions_ * key_tiles_ *
                             value_tiles_);
  }

  static __device__ __forceinline__ const Scan& scan_of(const Job& job, const Step& step) {
    return job.scans[!kAttends && step.reverse ? 1 : 0];
  }

  static __device__ __forceinline__ bool advances(const Job& job, const Step& step) {
    return step.rows > 0 && (kAttends || !step.is_last || scan_of(job, step).to);
  }

  // Calls `function(view, offset, register)` for this lane's elements of a state in memory.
  template <class Function>
  static __device__ __forceinline__ void visit(const Workbench<Platform>& bench, const Step& step,
                                               View<4> Scan::*which, State& state,
                                               Function function) {
    const Job& job = bench.job;
    const View<4>& view = scan_of(job, step).*which;
    if (!view) return;
    const int lane = cuda::fresh_lane();
    const int key = step.key + 16 * bench.warp + lane / 4;
    const int columns = job.values - step.value;  // Like the keys, a multiple of 8.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (key + i / 2 * 8 >= job.keys) continue;
      int64_t at =
          view.offset(step.sequence, step.head, key + i / 2 * 8, step.value + lane % 4 * 2 + i % 2);
#pragma unroll
      for (int j = 0; j < kPanelColumns / 8; ++j, at += 8 * view.stride[3]) {
        if (8 * j < columns) function(view, at, state.x[j][i]);
      }
    }
  }

  // This warp's channels of the keys, transposed, each token's times its factor.
  static __device__ __forceinline__ Writers weigh(const Workbench<Platform>& bench,
                                                  const int (&keys)[kPanels], const float* factors,
                                                  float scale) {
    const int slot = bench.warp < 4 ? keys[0] : keys[kPanels - 1];
    Writers writers = cuda::load_transposed(bench.panel(slot), bench.warp % 4 * 16);
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      const cuda::ColumnFactors<8> pair(factors + 8 * j);
      const float left = scale * pair.get(0, 0);
      const float right = scale * pair.get(0, 1);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        writers.x[j / 2][j % 2 * 2 + h] = cuda::pack_pair<BFloat16>(
            writers.get(j, 2 * h) * left, writers.get(j, 2 * h + 1) * right);
      }
    }
    return writers;
  }

  static __device__ __forceinline__ void keep_and_advance(Workbench<Platform>& bench,
                                                          const Step& step, Decays<kTokens>& decays,
                                                          State& state) {
    const Job& job = bench.job;
    if (step.rows > 0 && step.has_checkpoint(step.reverse)) {
      bench.store(state, bench.scratch(0), job.sources[step.reverse ? kGradients : kStates].view,
                  {step.chunk, step.key, step.head, step.value}, job.keys - step.key, job.values);
    }
    if (cuda::uniform(advances(job, step) ? 1 : 0) == 0) return;
    int keys[kPanels];
#pragma unroll
    for (int& slot : keys) slot = bench.acquire();
    Writers writers = weigh(bench, keys, step.reverse ? decays.reach() : decays.remain(),
                            step.reverse ? job.scale : 1);
#pragma unroll
    for (const int slot : keys) bench.release(slot);
    state.scale(decays.total());
    const int values = bench.acquire();
    bench.receive(step);
    Mma::begin(state, writers);
    Mma::template times<true>(state, writers, bench.panel(values));
    Mma::commit();
    Mma::template wait<0>(state);
    bench.release(values);
  }

  static __device__ __forceinline__ void attend_and_advance(Workbench<Platform>& bench,
                                                            const Step& step,
                                                            Decays<kTokens>& decays, State& state) {
    const Job& job = bench.job;
    if (cuda::uniform(step.rows) == 0) return;
    // One scratch panel hands the state to all workers. Behind that barrier nobody reads the other
    // one any more, so it can carry the outputs.
    const int turn = bench.barrier_parity();
    bench.put(bench.scratch(turn), state);
    Mma::publish_tiles();
    bench.arrive();

    const int row = 16 * bench.warp;
    int queries[kPanels];
    int keys[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      queries[i] = bench.acquire();
      keys[i] = bench.acquire_other(queries[i]);
    }
    const int values = bench.acquire();
    bench.receive(step);
    state.scale(decays.total());
    cuda::Accumulator<kTokens> scores;
    Mma::begin(state);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Mma::template product<false, false, kPanelColumns>(scores, bench.panel(queries[i]), row,
                                                         bench.panel(keys[i]), i > 0);
    }
    Mma::commit();
    Writers writers = weigh(bench, keys, decays.remain(), 1);

    // Read and write the state, and mask the scores meanwhile.
    State out;
    bench.wait_for_workers();
    Mma::begin(writers);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      auto& rows = reinterpret_cast<Panel<kPanelColumns>*>(&bench.scratch(turn))[i];
      Mma::template product<false, true, kPanelColumns>(out, bench.panel(queries[i]), row, rows,
                                                        i > 0);
    }
    Mma::template times<true>(state, writers, bench.panel(values));
    Mma::commit();
    const Mask<kTokens, false> mask(decays, bench.warp, job.scale, job.p.strict);
    Mma::template wait<1>(scores);
    auto weights = mask.apply(scores);
    Mma::template wait<0>(out, state);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) bench.release_both(queries[i], keys[i]);

    RowFactors(decays.reach(), bench.warp, job.scale).apply(out);
    Mma::begin(out, weights);
    Mma::template times<true>(out, weights, bench.panel(values));
    Mma::commit();
    Mma::template wait<0>(out);
    bench.release(values);
    bench.store(out, bench.scratch(1 - turn), job.out,
                {step.batch, step.token, step.head, step.value}, step.rows, job.values);
  }

  unsigned key_tiles_, value_tiles_;
  unsigned first_direction_, directions_;
};

}  // namespace dk::linear_attention::chunked
