// The kernels of wide/passes.h.
#include <numbers>

#include "ops/linear_attention/cuda/wide/passes.cuh"
#include "platform/cuda/sequences.cuh"

namespace dk::linear_attention::wide {
namespace {

constexpr int kStagedEights = 4 * kPassThreads;  // By a block
constexpr int kPartLanes = 8;                    // Threads that share one sum of parts

__device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }

__device__ __forceinline__ float scale_of(const Frame& frame, Weight weight) {
  return weight == Weight::kRead ? frame.scale : 1;
}

// In double, so that a difference of two is right after a very strong decay.
__global__ void levels_kernel(const __grid_constant__ Frame frame, const View<3> g,
                              double* levels) {
  begin_pass();
  const auto [chunk, head, index] = Block(frame.chunks, frame.chunks.heads, 1);
  levels += int64_t{blockIdx.x} * (frame.chunks.size + 1);
  if (thread() == 0) levels[0] = 0;
  double level = 0;
  for (int first = 0; first < chunk.length; first += cuda::kWarpSize) {
    const int t = first + thread();
    const double step =
        t < chunk.length ? g.load<float>(g.offset(chunk.batch, chunk.token + t, head)) : 0;
    level += running_sum(above_nothing(step * std::numbers::log2e));
    levels[t + 1] = level;
    level = __shfl_sync(cuda::kAllLanes, level, cuda::kWarpSize - 1);
  }
}

__global__ void __launch_bounds__(kPassThreads)
    gaps_kernel(const __grid_constant__ Sequences sequences, const __grid_constant__ Gaps gaps,
                int32_t* error_flag) {
  begin_pass();
  const cuda::Share share = cuda::share_of_grid();
  for (int64_t n = share.index; n < sequences.count; n += share.count) {
    cuda::report_faults(sequences[n], error_flag);
  }
#pragma unroll 1
  for (int i = 0; i < Gaps::kMost; ++i) {
    const Given& out = gaps.outputs[i];
    if (out) cuda::zero_gaps(sequences, out.view, gaps.heads[i], out.channels);
  }
}

__global__ void __launch_bounds__(kPassThreads)
    stage_kernel(const __grid_constant__ Frame frame, const __grid_constant__ Staging s,
                 int blocks_each, int block_eights) {
  begin_pass();
  const auto [chunk, head, index] = Block(frame.chunks, s.to.tensor.size[2], blocks_each);
  const ChunkDecay decay(frame, chunk, head);
  const auto row_eights = static_cast<int>(s.to.tensor.size[3] / 8);
  const int end = lesser((index + 1) * block_eights, round_up(chunk.length, kSide) * row_eights);
#pragma unroll 1
  for (int i = index * block_eights + thread(); i < end; i += kPassThreads) {
    const int t = i / row_eights;
    const int channel = i % row_eights * 8;
    Eight eight;
    if (t < chunk.length) {
      eight = Eight::load(s.from, s.from.view.offset(chunk.batch, chunk.token + t, head), channel);
      if (s.weight != Weight::kNone) {
        eight.scale(scale_of(frame, s.weight) * decay.factor(decay.of(s.weight, t)));
      }
    }
    eight.store_planes(s.to, s.to.origin(chunk, head, t, channel), frame.planes);
  }
}

__global__ void __launch_bounds__(kPassThreads)
    parts_kernel(float* sums, int parts, int64_t part_elements) {
  using Four = cuda::Vector<float>;
  constexpr int kFours = kPassThreads / kPartLanes;
  __shared__ Four shared[kPartLanes][kFours];
  begin_pass();
  const int64_t at = (int64_t{blockIdx.x} * kFours + thread() % kFours) * 4;
  float sum[4] = {};
  const auto add = [&](const Four& four) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += four[i];
  };
  if (at < part_elements) {
#pragma unroll 8
    for (int part = thread() / kFours; part < parts; part += kPartLanes) {
      add(Four::load(sums + part * part_elements + at));
    }
  }
  shared[thread() / kFours][thread() % kFours] = Four::pack(sum);
  __syncthreads();
  if (thread() >= kFours || at >= part_elements) return;
  for (int lane = 1; lane < kPartLanes; ++lane) add(shared[lane][thread()]);
  Four::pack(sum).store_global(sums + at);
}

// A block takes a square on or below the diagonal, and a thread eight columns of two rows.
class MaskedSquare {
 public:
  __device__ __forceinline__ MaskedSquare(const Frame& frame, const Masking& m, const Block& block)
      : frame_(frame), m_(m), chunk_(block.chunk), head_(block.head), across_(block.index) {
    for (; across_ > down_; ++down_) across_ -= down_ + 1;
  }

  __device__ __forceinline__ void run() const {
    __shared__ float grads[kSide][kSide + 1];
    __shared__ float shares[kSide][kSide + 1];
    if (down_ * kSide >= chunk_.length) return;
    const ChunkDecay decay(frame_, chunk_, head_);
    const int column = thread() % 8 * 8;
    Eight scores[2];
    Eight grad_scores[2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const cuda::BoxOrigin at = origin(down_, across_, row(n), column);
      scores[n] = Eight::load(m_.scores.pointer<float>(at));
      if (m_.grad_scores) grad_scores[n] = Eight::load(m_.grad_scores.pointer<float>(at));
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int t = down_ * kSide + row(n);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int s = across_ * kSide + column + i;
        // What lies outside the mask may be another sequence's NaN, so it is not multiplied by 0.
        const bool seen = t < chunk_.length && s + int{frame_.strict} <= t;
        const ChunkDecay::Span span = decay.between(seen ? s : 0, seen ? t : 0);
        const float score = seen ? frame_.scale * scores[n].x[i] : 0;
        const float grad = seen ? grad_scores[n].x[i] : 0;
        const float factor = decay.factor(span);
        scores[n].x[i] = factor * score;
        grad_scores[n].x[i] = frame_.scale * factor * grad;
        if (m_.symmetric) grads[row(n)][column + i] = grad_scores[n].x[i];
        if (m_.shares) shares[row(n)][column + i] = decay.slope(span) * score * grad;
      }
      store(m_.masked, scores[n], row(n), column, true);
    }
    if (!m_.grad_scores) return;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if (m_.symmetric) {
        Eight mirrored;
#pragma unroll
        for (int i = 0; i < 8; ++i) mirrored.x[i] = grads[column + i][row(n)];
        if (down_ == across_) {
          grad_scores[n].add(1, mirrored);
        } else {
          mirrored.store_planes(m_.grad_masked, origin(across_, down_, row(n), column),
                                frame_.planes);
        }
      }
      store(m_.grad_masked, grad_scores[n], row(n), column, !m_.symmetric);
    }
    if (m_.shares && thread() < 2 * kSide) sum_shares(shares);
  }

 private:
  static __device__ __forceinline__ int row(int n) { return thread() / 8 + n * (kSide / 2); }

  [[nodiscard]] __device__ __forceinline__ cuda::BoxOrigin origin(int down, int across, int row,
                                                                  int column) const {
    return {chunk_.batch, chunk_.position + down * kSide + row, head_, across * kSide + column};
  }

  // A product's tile on the diagonal has one square above it, which must be zero in a triangle.
  __device__ __forceinline__ void store(const Matrix& to, const Eight& eight, int row, int column,
                                        bool triangle) const {
    eight.store_planes(to, origin(down_, across_, row, column), frame_.planes);
    if (triangle && down_ % 2 == 1 && across_ == down_ - 1) {
      Eight().store_planes(to, origin(across_, down_, row, column), frame_.planes);
    }
  }

  __device__ __forceinline__ void sum_shares(const float (&shares)[kSide][kSide + 1]) const {
    const bool of_row = thread() < kSide;
    const int own = thread() % kSide;
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < kSide; ++i) sum += shares[of_row ? own : i][of_row ? i : own];
    *m_.shares.pointer<float>(
        origin(of_row ? down_ : across_, 0, own, of_row ? across_ : down_ + 1)) = sum;
  }

  const Frame& frame_;
  const Masking& m_;
  Chunk chunk_;
  int head_, across_;
  int down_ = 0;
};

__global__ void __launch_bounds__(kPassThreads)
    mask_kernel(const __grid_constant__ Frame frame, const __grid_constant__ Masking masking,
                int squares) {
  begin_pass();
  MaskedSquare(frame, masking, Block(frame.chunks, frame.chunks.heads, squares)).run();
}

// A thread carries eight elements of a state.
__global__ void __launch_bounds__(kPassThreads)
    scan_kernel(const __grid_constant__ Frame frame, const __grid_constant__ Scan s,
                unsigned blocks_each) {
  begin_pass();
  const Chunks& chunks = frame.chunks;
  const int64_t n = blockIdx.x / blocks_each / chunks.heads;
  const auto head = static_cast<int>(blockIdx.x / blocks_each % chunks.heads);
  const unsigned own = blockIdx.x % blocks_each * kPassThreads + threadIdx.x;
  const unsigned row_eights = ceil_div(s.end.channels, 8);
  const auto key = static_cast<int>(own / row_eights);
  const auto channel = static_cast<int>(own % row_eights * 8);
  const bool inside = key < s.keys;
  const Sequence sequence = chunks.sequences[n];
  if (sequence.padding) return;

  Eight state;
  if (inside && s.start) state = Eight::load(s.start, s.start.view.offset(n, head, key), channel);
  const int count = ceil_div(static_cast<int>(sequence.length), chunks.size);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Chunk chunk = chunks.of(n, sequence, s.reverse ? count - 1 - i : i);
    const cuda::BoxOrigin at = {chunk.slot, key, head, channel};
    const bool started = i > 0 || s.start;
    if (inside && started && s.states) state.store_planes(s.states, at, frame.planes);
    if (s.dots != nullptr) {
      const bool counts = inside && started && !s.without_others.include(chunk);
      const float dot =
          block_sum(counts ? state.dot(Eight::load_planes(s.others, at, frame.planes)) : 0);
      const int64_t matrix = int64_t{chunk.slot} * chunks.heads + head;
      if (thread() == 0) s.dots[matrix * blocks_each + blockIdx.x % blocks_each] = dot;
    }
    if (!inside || (i == count - 1 && !s.end)) continue;
    const ChunkDecay decay(frame, chunk, head);
    if (started) state.scale(decay.factor(decay.whole()));
    state.add(1, Eight::load(s.sums.pointer<float>(at)));
  }
  if (inside && s.end) state.store(s.end, s.end.view.offset(n, head, key), channel);
}

// A warp takes a token.
__global__ void __launch_bounds__(kPassThreads)
    join_kernel(const __grid_constant__ Frame frame, const __grid_constant__ Joining j) {
  begin_pass();
  const int group = j.sums_heads ? frame.chunks.heads : 1;
  const auto [chunk, first_head, index] =
      Block(frame.chunks, frame.chunks.heads / group, frame.chunks.size / kPassWarps);
  const int t = index * kPassWarps + thread() / cuda::kWarpSize;
  if (t >= chunk.length) return;
  const bool crosses = j.across && !j.without_across.include(chunk);
  const int lane = thread() % cuda::kWarpSize;
  const auto load = [&, &chunk = chunk](const Matrix& from, int head, int channel) {
    return Eight::load(from.pointer<float>(from.origin(chunk, head, t, channel)));
  };

  for (int channel = 8 * lane; j.out && channel < j.out.channels; channel += 8 * cuda::kWarpSize) {
    Eight sum;
#pragma unroll 4
    for (int i = 0; i < group; ++i) sum.add(1, load(j.within, first_head + i, channel));
#pragma unroll 1
    for (int head = first_head; crosses && head < first_head + group; ++head) {
      const ChunkDecay decay(frame, chunk, head);
      sum.add(scale_of(frame, j.weight) * decay.factor(decay.of(j.weight, t)),
              load(j.across, head, channel));
    }
    sum.store(j.out, j.out.view.offset(chunk.batch, chunk.token + t, first_head), channel);
  }

#pragma unroll 1
  for (int head = first_head; j.shares && head < first_head + group; ++head) {
    const int64_t row = j.partner.view.offset(chunk.batch, chunk.token + t, head);
    float dot = 0;
    for (int at = 8 * lane; crosses && at < j.partner.channels; at += 8 * cuda::kWarpSize) {
      dot += load(j.across, head, at).dot(Eight::load(j.partner, row, at));
    }
    const ChunkDecay decay(frame, chunk, head);
    dot = cuda::warp_sum(dot) * scale_of(frame, j.weight) * decay.slope(decay.of(j.weight, t));
    if (lane == 0) *j.shares.pointer<float>(j.shares.origin(chunk, head, t)) = dot;
  }
}

int64_t matrices(const Frame& frame) { return int64_t{frame.chunks.slots} * frame.chunks.heads; }

}  // namespace

void fill_levels(const Frame& frame, const View<3>& g, double* levels, const Context& context) {
  cuda::launch<levels_kernel>(context, {matrices(frame), cuda::kWarpSize, 0, true}, frame, g,
                              levels);
}

void close_gaps(const Frame& frame, const Gaps& gaps, const Context& context) {
  const int64_t blocks = lesser<int64_t>(frame.chunks.sequences.tokens / kSide + 1, 512);
  launch_pass<gaps_kernel>(context, blocks, frame.chunks.sequences, gaps, context.error_flag);
}

void stage(const Frame& frame, const Staging& staging, const Context& context) {
  const int64_t* size = staging.to.tensor.size;
  const auto eights = static_cast<int>(frame.chunks.size * size[3] / 8);
  const int64_t copies = frame.chunks.slots * size[2];
  // A small tensor's time is the length of one thread's work.
  const int block_eights = copies * eights < 1024 * kStagedEights ? kPassThreads : kStagedEights;
  const int blocks_each = ceil_div(eights, block_eights);
  launch_pass<stage_kernel>(context, copies * blocks_each, frame, staging, blocks_each,
                            block_eights);
}

void add_parts(float* sums, int parts, int64_t part_elements, const Context& context) {
  launch_pass<parts_kernel>(context,
                            ceil_div<int64_t>(part_elements, 4 * kPassThreads / kPartLanes), sums,
                            parts, part_elements);
}

void mask(const Frame& frame, const Masking& masking, const Context& context) {
  const int side = frame.chunks.size / kSide;
  const int squares = side * (side + 1) / 2;
  launch_pass<mask_kernel>(context, matrices(frame) * squares, frame, masking, squares);
}

int64_t scan_blocks(int64_t keys, int64_t values) {
  return ceil_div<int64_t>(keys * ceil_div<int64_t>(values, 8), kPassThreads);
}

void scan(const Frame& frame, const Scan& scan, const Context& context) {
  const int64_t blocks_each = scan_blocks(scan.keys, scan.end.channels);
  launch_pass<scan_kernel>(context, frame.chunks.sequences.count * frame.chunks.heads * blocks_each,
                           frame, scan, static_cast<unsigned>(blocks_each));
}

void join(const Frame& frame, const Joining& joining, const Context& context) {
  const int64_t outputs = joining.sums_heads ? frame.chunks.slots : matrices(frame);
  launch_pass<join_kernel>(context, outputs * (frame.chunks.size / kPassWarps), frame, joining);
}

}  // namespace dk::linear_attention::wide
