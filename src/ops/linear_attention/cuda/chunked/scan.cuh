// The serial part of the chunked kernels. A block keeps a tile of one head's state in fp32
// registers, 16 key channels a warp and one panel of values wide:
//
//     S' = total S + (remain K)^T V          in reverse, dS = total dS' + scale (reach Q)^T dO
//
// It leaves a checkpoint for each chunk. With kAttends it holds all keys, and gives the outputs
// instead, by the formula of attend.cuh, for the chunks of its piece.
#pragma once

#include "ops/linear_attention/cuda/chunked/pipeline.cuh"

namespace dk::linear_attention::chunked {

template <class Platform, bool kAttends>
class ScanProgram {
 public:
  static constexpr bool kMasks = kAttends;
  static constexpr int kHelperRegisters = kAttends ? 72 : 120;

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
      step.value = static_cast<int>(task % value_tiles_) * kPanelColumns;
      unsigned rest = task / value_tiles_;
      step.key = static_cast<int>(rest % key_tiles_) * kTokens;
      rest /= key_tiles_;
      step.reverse = !kAttends && first_direction_ + rest % directions_ == 1;
      rest /= directions_;
      step.head = static_cast<int>(rest % job.heads);
      rest /= job.heads;
      const int piece = kAttends ? static_cast<int>(rest % job.pieces.count) : 0;
      step.sequence = static_cast<int>(kAttends ? rest / job.pieces.count : rest);
      const Sequence sequence = cuda::fetch_sequence(job.p.sequences, step.sequence);
      if (sequence.padding) continue;
      const auto first = static_cast<int>(job.p.sequences.first_tile(step.sequence, kTokens));
      // A sequence without tokens takes a step too, which hands its state on.
      const int count = greater(1, ceil_div(static_cast<int>(sequence.length), kTokens));
      const int begin = kAttends ? job.pieces.boundary(piece, count) : count;
      const int end = kAttends ? job.pieces.boundary(piece + 1, count) : count;
      if (kAttends && begin == end) continue;
      for (int i = 0; i < end; ++i) {
        const int index = step.reverse ? count - 1 - i : i;
        step.place(job, sequence, index, kTokens);
        step.chunk = first + index;
        step.kind = i < begin ? Step::kScan : Step::kAttend;
        step.is_last = i == end - 1;
        step.is_final = i == count - 1;
        function(step);
      }
    }
  }

  static __device__ __forceinline__ int panels(const Job& job, const Step& step) {
    return advances(job, step) ? key_panels(step) + 1 : 0;
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    if (i == key_panels(step)) {
      return Request::tokens(job, step, step.reverse ? kGradO : kV, step.value);
    }
    if (attends(step)) return Request::one_of_pair(job, step, i % 2 == 1, i / 2 * kPanelColumns);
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
      const bool is_final = step.is_final;
      const int work = cuda::uniform(advances(job, step) ? step.kind : Step::kEnd);
      if (!kAttends && step.rows > 0 && step.has_checkpoint(step.reverse)) {
        bench.store(state, 0, job.sources[step.reverse ? kGradients : kStates].view,
                    {step.chunk, step.key, step.head, step.value}, job.keys - step.key, job.values);
      }
      if (work == Step::kScan) advance(bench, step, decays, state);
      if constexpr (kAttends) {
        if (work == Step::kAttend) attend_and_advance(bench, step, decays, state);
      }
      if (!is_final) return;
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
  using Mma = typename Platform::Mma;
  using State = cuda::Accumulator<kPanelColumns>;
  using Writers = cuda::RegisterTile<BFloat16, kTokens>;

  explicit ScanProgram(const Job& job)
      : key_tiles_(ceil_div(job.keys, kTokens)),
        value_tiles_(ceil_div(job.values, kPanelColumns)),
        first_direction_(kAttends || job.needs_scan(false) ? 0 : 1),
        directions_((job.needs_scan(true) ? 2 : 1) - first_direction_) {
    tasks = static_cast<int>(job.p.sequences.count * (kAttends ? job.pieces.count : 1) * job.heads *
                             directions_ * key_tiles_ * value_tiles_);
  }

  static __device__ __forceinline__ const Scan& scan_of(const Job& job, const Step& step) {
    return job.scans[!kAttends && step.reverse ? 1 : 0];
  }

  static __device__ __forceinline__ bool attends(const Step& step) {
    return kAttends && step.kind == Step::kAttend;
  }

  static __device__ __forceinline__ int key_panels(const Step& step) {
    return attends(step) ? 2 * kPanels : kPanels;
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

  // This warp's channels of the keys, transposed, and a factor for each token.
  struct Keys {
    __device__ __forceinline__ Keys(Panel<kTokens>& panel, int warp, const float* all_factors)
        : bits(cuda::load_transposed(panel, warp % 4 * 16)), factors(all_factors) {}

    [[nodiscard]] __device__ __forceinline__ Writers weigh(float scale) const {
      return cuda::round_to<BFloat16>(cuda::Accumulator<kTokens>::generate(
          [&](int j, int i) { return bits.get(j, i) * (scale * factors.get(j, i)); }));
    }

    Writers bits;
    cuda::ColumnFactors<kTokens> factors;
  };

  static __device__ __forceinline__ void advance(Workbench<Platform>& bench, const Step& step,
                                                 Decays<kTokens>& decays, State& state) {
    const bool reverse = !kAttends && step.reverse;
    const Panels<Platform> in = bench.acquire(step, 0, kPanels + 1);
    const Keys keys(in[bench.warp / 4], bench.warp, reverse ? decays.reach() : decays.remain());
    state.scale(decays.total());
    Writers writers = keys.weigh(reverse ? bench.job.scale : 1);
    Mma::begin(state, writers);
    Mma::template times<true>(state, writers, in[kPanels]);
    Mma::commit();
    Mma::template wait<0>(state);
    in.release();
  }

  // Products fill the bandwidth of shared memory, so loads come before them where they can.
  static __device__ __forceinline__ void attend_and_advance(Workbench<Platform>& bench,
                                                            const Step& step,
                                                            Decays<kTokens>& decays, State& state) {
    const Job& job = bench.job;
    // One scratch panel hands the state to all workers. Behind that barrier nobody reads the other
    // one any more, so it can carry the outputs.
    const int turn = bench.barrier_parity();
    bench.put(turn, state);
    const Panels<Platform> in = bench.acquire(step, kPanels, 1);
    Panel<kTokens>& values = in[in.count - 1];
    const Keys keys(in.writers(bench.warp / 4), bench.warp, decays.remain());
    const Mask<kTokens, false> mask(decays, bench.warp, job.scale, job.p.strict);
    const RowFactors reach(decays.reach(), bench.warp, job.scale);
    const float total = decays.total();
    Mma::publish_tiles();
    bench.arrive();

    const int row = 16 * bench.warp;
    cuda::Accumulator<kTokens> scores;
    Mma::begin();
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Mma::template product<false, false, kPanelColumns>(scores, in.readers(i), row, in.writers(i),
                                                         i > 0);
    }
    Mma::commit();
    Writers writers = keys.weigh(1);
    state.scale(total);

    // Read and write the state, and mask the scores meanwhile.
    State out;
    bench.wait_for_workers();
    Mma::begin(state, writers);
    Mma::template times<true>(state, writers, values);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      auto& rows = reinterpret_cast<Panel<kPanelColumns>*>(&bench.scratch(turn))[i];
      Mma::template product<false, true, kPanelColumns>(out, in.readers(i), row, rows, i > 0);
    }
    Mma::commit();
    Mma::template wait<1>(scores);
    auto weights = mask.apply(scores);
    Mma::template wait<0>(out, state);
    in.release(0, in.count - 1);

    reach.apply(out);
    Mma::begin(out, weights);
    Mma::template times<true>(out, weights, values);
    Mma::commit();
    const cuda::BoxOrigin at = {step.batch, step.token, step.head, step.value};
    const int rows = step.rows;
    Mma::template wait<0>(out);
    in.release(in.count - 1, in.count);
    bench.store(out, 1 - turn, job.out, at, rows, job.values);
  }

  unsigned key_tiles_, value_tiles_;
  unsigned first_direction_, directions_;
};

}  // namespace dk::linear_attention::chunked
