// Decode with 4-bit weights on Hopper.
//
// A matrix takes only microseconds to read, so memory must stay busy from one launch to the next.
// A block's rows of W fit half of a multiprocessor's shared memory, where they arrive while the
// kernel before still works in the other half. What remains once x is known is kept short: the
// tensor cores take the codes as they are, and scales and biases apply to the sums.
#include <cstdint>
#include <initializer_list>

#include "ops/affine_matmul/cuda/steps.cuh"
#include "ops/affine_matmul/kernels.h"
#include "platform/cuda/fetch.cuh"
#include "platform/cuda/hopper.h"
#include "platform/cuda/launch.cuh"
#include "platform/cuda/ptx_copy.cuh"
#include "platform/cuda/ptx_global.cuh"
#include "platform/cuda/ptx_mma.cuh"
#include "platform/cuda/ptx_tma.cuh"
#include "platform/cuda/ptx_wgmma.cuh"
#include "platform/cuda/tiles.cuh"

namespace dk::affine_matmul {
namespace {

constexpr int kWarps = 16;
constexpr int kTileRows = 16;
constexpr int kMostTiles = 4;
constexpr int kMostTokens = 8;
constexpr int kStepBytes = kStepColumns / 2;

// A block's share of W, and where things lie in its shared memory, in bytes. Each stride keeps
// neighbouring rows in different banks.
struct Layout {
  int blocks;
  int rows;  // The first `longer` blocks have one more.
  int longer;
  int tiles;
  int parts;  // The warps of a tile, which share its steps.
  int part_steps;

  int codes, code_stride;
  int factors, factor_stride;  // [row][step]: the scale, and the bias less kOffset scales
  int x, x_stride;
  int terms;  // [step][kStepTerms]
  int sums;   // [token][warp][row of its tile]
  int bytes;
};

// Leads the shared memory.
struct alignas(128) Header {
  cuda::Barrier arrived[kMostTiles];
};

// Where a lane reads its next step, in bytes of shared memory.
struct Cursor {
  uint32_t codes, upper_factors, lower_factors, x, terms;
  int steps;  // That are left.
  int tile;
};

template <class Steps>
class Block {
  using T = typename Steps::Element;
  static constexpr int kColumnStepBytes = Steps::kVectors * 64;

 public:
  __device__ __forceinline__ Block(const Problem& p, const Layout& layout)
      : p_(p),
        layout_(layout),
        first_row_(int64_t{blockIdx.x} * layout.rows + lesser<int>(blockIdx.x, layout.longer)),
        rows_(layout.rows + (static_cast<int>(blockIdx.x) < layout.longer ? 1 : 0)),
        steps_(static_cast<int>(p.depth) / kStepColumns) {}

  // The factors are asked for first, or they would arrive behind all the codes.
  __device__ __forceinline__ void prefetch() const {
    const auto row = static_cast<int>(threadIdx.x);
    if (row >= rows_) return;
#pragma unroll 1
    for (int group = 0; group < p_.groups(); group += 32) {
      cuda::prefetch_to_l2(p_.scales.pointer<T>(first_row_ + row) + group);
      cuda::prefetch_to_l2(p_.biases.pointer<T>(first_row_ + row) + group);
    }
    if (p_.constant_weights) return;  // The codes then go straight to shared memory.
    cuda::prefetch_bytes(p_.weight.pointer<uint32_t>(first_row_ + row), steps_ * kStepBytes);
  }

  __device__ __forceinline__ void expect_codes() const {
    if (const auto tile = static_cast<int>(threadIdx.x); tile < layout_.tiles) {
      cuda::Barrier& arrived = header().arrived[tile];
      arrived.init(1);
      cuda::fence_async_proxy();
      cuda::arrive_expecting(arrived,
                             lesser(rows_ - tile * kTileRows, kTileRows) * steps_ * kStepBytes);
    }
    __syncthreads();
  }

  // A warp starts its lanes' copies one after the other, so each takes one row of every tile.
  __device__ __forceinline__ void start_loading_codes() const {
    static_assert(kWarps == kTileRows);
    const int row = lane_ * kTileRows + warp_;
    if (row >= rows_) return;
    cuda::load_bytes(at<char>(layout_.codes + row * layout_.code_stride),
                     p_.weight.pointer<uint32_t>(first_row_ + row), steps_ * kStepBytes,
                     header().arrived[lane_]);
  }

  // All of a pass's loads are in flight at once: a later one would queue behind the codes.
  __device__ __forceinline__ void load_factors() const {
    constexpr int kRowLanes = kWarps * cuda::kWarpSize / (kMostTiles * kTileRows);
    constexpr int kCount = 8;
    const auto own = static_cast<int>(threadIdx.x % kRowLanes);
    const int shift = p_.group_shift - kStepShift;
    const auto row = static_cast<int>(threadIdx.x / kRowLanes);
    if (row >= rows_) return;
    const T* scales = p_.scales.pointer<T>(first_row_ + row);
    const T* biases = p_.biases.pointer<T>(first_row_ + row);
    float2* to = at<float2>(layout_.factors + row * layout_.factor_stride);
#pragma unroll 1
    for (int first = own; first < steps_; first += kCount * kRowLanes) {
      Affine held[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const unsigned group = lesser(first + i * kRowLanes, steps_ - 1) >> shift;
        held[i] = {scales[group].bits, biases[group].bits};
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float scale = cuda::unpack_half<T>(held[i].scale, 0);
        const float bias = cuda::unpack_half<T>(held[i].bias, 0);
        const int step = first + i * kRowLanes;
        if (step < steps_) to[step] = make_float2(scale, bias - Steps::kOffset * scale);
      }
    }
  }

  // The first that load_x needs.
  [[nodiscard]] __device__ __forceinline__ cuda::Vector<T> fetch_x() const {
    return cuda::Vector<T>::load(p_.x.pointer<T>() +
                                 8 * lesser<int>(threadIdx.x, steps_ * kStepVectors - 1));
  }

  __device__ __forceinline__ void load_x(cuda::Vector<T> next) const {
    const int vectors = steps_ * kStepVectors;
    const auto tokens = static_cast<int>(p_.tokens);
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i - lane_ < vectors;
         i += kWarps * cuda::kWarpSize) {
      const T* from = p_.x.pointer<T>() + 8 * lesser(i, vectors - 1);
      if (i >= kWarps * cuda::kWarpSize) next = cuda::Vector<T>::load(from);
#pragma unroll 1
      for (int token = 0; token < tokens; ++token) {
        const cuda::Vector<T> eight = next;
        if (token + 1 < tokens) next = cuda::Vector<T>::load(from += p_.x.stride[0]);
        Steps::stage(eight, i < vectors, i, token, at<char>(layout_.x), layout_.x_stride,
                     at<float>(layout_.terms));
      }
    }
  }

  // Rows past the block's last repeat it.
  [[nodiscard]] __device__ __forceinline__ Cursor first_step() const {
    const int tile = warp_ / layout_.parts;
    const int first = (warp_ - tile * layout_.parts) * layout_.part_steps;
    const auto row = [&](int i) { return lesser(tile * kTileRows + i, rows_ - 1); };
    const int quad = lane_ / 4;
    Cursor c;
    c.codes = layout_.codes + row(lane_ % 16) * layout_.code_stride + lane_ / 16 * 16 +
              first * kStepBytes;
    c.upper_factors = layout_.factors + row(quad) * layout_.factor_stride + first * 8;
    c.lower_factors = layout_.factors + row(quad + 8) * layout_.factor_stride + first * 8;
    c.x = layout_.x + quad * layout_.x_stride + lane_ % 4 * 16 + first * kColumnStepBytes;
    c.terms = layout_.terms + lane_ % 4 * 8 + first * kStepTerms * 4;
    c.steps = tile < layout_.tiles ? lesser(layout_.part_steps, steps_ - first) : 0;
    c.tile = lesser(tile, layout_.tiles - 1);
    // Else the compiler does all this after the wait for x.
    for (uint32_t* offset : {&c.codes, &c.upper_factors, &c.lower_factors, &c.x, &c.terms})
      cuda::pin(*offset);
    return c;
  }

  // Columns past the last token's have sums that no one reads.
  __device__ __forceinline__ void multiply(Cursor c) const {
    const auto tokens = static_cast<int>(p_.tokens);
    const bool has_column = lane_ / 4 < tokens * Steps::kTokenColumns;
    Steps steps;
    cuda::Vector<T> x[Steps::kVectors] = {};
    header().arrived[c.tile].wait(0);
#pragma unroll 4
    for (int step = 0; step < c.steps; ++step) {
      uint32_t words[4];
      cuda::load_matrices<false>(words, at<char>(c.codes) + step * kStepBytes);
#pragma unroll
      for (int i = 0; i < Steps::kVectors; ++i) {
        if (has_column) x[i] = at<cuda::Vector<T>>(c.x)[(step * Steps::kVectors + i) * 4];
      }
      steps.step(words, x, {at<float2>(c.upper_factors)[step], at<float2>(c.lower_factors)[step]},
                 at<float2>(c.terms)[step * kStepTerms / 2]);
    }
    steps.finish([&](int token, int row, float total) {
      if (token < tokens) sums_of(token, warp_)[row] = total;
    });
  }

  __device__ __forceinline__ void store() const {
    static_assert(kMostTiles * kTileRows * kMostTokens == kWarps * cuda::kWarpSize);
    const auto row = static_cast<int>(threadIdx.x % (kMostTiles * kTileRows));
    const auto token = static_cast<int>(threadIdx.x / (kMostTiles * kTileRows));
    const int64_t offset = p_.y.offset(token, first_row_ + row);
    const float* parts = sums_of(token, row / kTileRows * layout_.parts) + row % kTileRows;
    __syncthreads();
    if (row >= rows_ || token >= p_.tokens) return;
    float sums[4] = {};
#pragma unroll
    for (int part = 0; part < kWarps; ++part) {
      if (part < layout_.parts) sums[part % 4] += parts[part * kTileRows];
    }
    p_.y.store(offset, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

 private:
  template <class Element>
  static __device__ __forceinline__ Element* at(uint32_t offset) {
    return reinterpret_cast<Element*>(cuda::dynamic_shared() + offset);
  }
  static __device__ __forceinline__ Header& header() { return *at<Header>(0); }
  [[nodiscard]] __device__ __forceinline__ float* sums_of(int token, int warp) const {
    return at<float>(layout_.sums) + (token * kWarps + warp) * kTileRows;
  }

  const Problem& p_;
  const Layout& layout_;
  int64_t first_row_;
  int rows_;
  int steps_;
  int warp_ = cuda::warp_index();
  int lane_ = cuda::lane_index();
};

template <class Steps>
__global__ void __launch_bounds__(kWarps* cuda::kWarpSize, 2)
    resident_kernel(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  cuda::allow_next_grid();
  const Block<Steps> block(p, layout);
  block.prefetch();
  block.expect_codes();
  if (p.constant_weights) block.start_loading_codes();
  const Cursor cursor = block.first_step();
  cuda::Vector<typename Steps::Element> x = {};
  if (!p.constant_weights) {
    cuda::wait_for_previous_grid();
    x = block.fetch_x();
    block.start_loading_codes();
  }
  block.load_factors();
  if (p.constant_weights) {
    cuda::wait_for_previous_grid();
    x = block.fetch_x();
  }
  block.load_x(x);
  __syncthreads();
  block.multiply(cursor);
  block.store();
}

bool uses_bytes(const Problem& p) { return p.tokens <= 2; }

Layout layout_for(const Problem& p, int64_t blocks) {
  const auto rows = static_cast<int>(ceil_div(p.rows, blocks));
  const auto depth = static_cast<int>(p.depth);
  Layout layout = {.blocks = static_cast<int>(blocks),
                   .rows = static_cast<int>(p.rows / blocks),
                   .longer = static_cast<int>(p.rows % blocks),
                   .tiles = ceil_div(rows, kTileRows),
                   .code_stride = depth / 2 + 16,
                   .factor_stride = (depth / kStepColumns | 1) * 8,
                   .x_stride = (depth / (uses_bytes(p) ? 64 : 32) | 1) * 64};
  layout.parts = kWarps / layout.tiles;
  layout.part_steps = ceil_div(depth / kStepColumns, layout.parts);
  layout.codes = sizeof(Header);
  layout.x = layout.codes + rows * layout.code_stride;
  layout.terms = layout.x + static_cast<int>(p.tokens) * (uses_bytes(p) ? 4 : 1) * layout.x_stride;
  layout.factors = layout.terms + depth / kStepColumns * kStepTerms * 4;
  layout.sums = layout.factors + rows * layout.factor_stride;
  layout.bytes = layout.sums + static_cast<int>(p.tokens) * kWarps * kTileRows * 4;
  return layout;
}

// The fewest blocks for each multiprocessor of which two fit it; no blocks if none do.
Layout layout_of(const Problem& p, const Context& context) {
  constexpr int kReservedBytes = 1024;  // The system's, for each block.
  const cuda::DeviceInfo& device = cuda::device_info(context.device.index);
  const int64_t wave = device.multiprocessors;
  for (int64_t blocks = round_up(ceil_div<int64_t>(p.rows, kMostTiles * kTileRows), wave);;
       blocks += wave) {
    const Layout layout = layout_for(p, lesser(blocks, ceil_div<int64_t>(p.rows, 8)));
    if (2 * layout.bytes + kReservedBytes <= device.shared_bytes) return layout;
    if (layout.tiles == 1) return {};
  }
}

Verdict supports(const Problem& p, const Context& context) {
  if (p.bits != 4 || p.group_shift < kStepShift)
    return declines("it takes 4 bits in groups of 64 or 128");
  if (p.tokens > kMostTokens) return declines("M is above 8");
  if (context.invariant) return declines("its sums depend on M");
  if (const Verdict shared = fits_tensor_cores(p); shared.kind != Verdict::kAccepts) return shared;
  if (p.depth > 1 << 16 || p.rows > 1 << 20 || layout_of(p, context).blocks == 0) {
    return declines("x and a tile of W do not fit shared memory");
  }
  return accepts();
}

void run(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  const Layout layout = layout_of(p, context);
  const cuda::LaunchShape shape = {layout.blocks, kWarps * cuda::kWarpSize, layout.bytes, true};
  const auto launch = [&]<class T>(T) {
    uses_bytes(p) ? cuda::launch<resident_kernel<ByteSteps<T>>>(context, shape, p, layout)
                  : cuda::launch<resident_kernel<FloatSteps<T>>>(context, shape, p, layout);
  };
  p.x.dtype == DK_BFLOAT16 ? launch(BFloat16{}) : launch(Float16{});
}

}  // namespace

constinit const Kernel<Problem> kCudaHopperGemv = {.name = "cuda_hopper_gemv",
                                                   .backend = Backend::kCuda,
                                                   .unavailable = cuda::needs_hopper,
                                                   .supports = supports,
                                                   .run = run};

}  // namespace dk::affine_matmul
