// The table rows of the chunked tensor-core kernels, and the calls that they take.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ops/linear_attention/cuda/chunked/job.h"
#include "ops/linear_attention/cuda/common.h"
#include "ops/linear_attention/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::linear_attention {
namespace chunked {
namespace {

// Up to here, one pass over the state in fp32 is quicker than a chunk that is mostly padding.
constexpr int64_t kDecodeTokens = 4;

constexpr float kScanCost = 0.33F;  // See Pieces; measured on Hopper.

cuda::BoxedTensor boxed(const Problem& p, const View<4>& view, int64_t heads, int64_t channels) {
  return {view, {p.sequences.batch, p.sequences.tokens, heads, channels}, kPanelColumns};
}

int64_t value_heads(const Problem& p) { return p.shared_value ? 1 : p.heads; }

// Into how many pieces one kernel that scans and attends cuts each sequence, or 0 for two kernels.
// One moves half the bytes, but without pieces a call of few heads would leave most SMs idle.
int count_pieces(const Build& build, const Problem& p, const Context& context) {
  if (build.scan_and_attend == nullptr || p.key_dim > build.chunk) return 0;
  if (p.sequences.tokens <= int64_t{2} * build.chunk) return 1;
  const int64_t blocks =
      p.sequences.count * p.heads * ceil_div<int64_t>(p.value_dim, kPanelColumns);
  const int64_t room = cuda::device_info(context.device.index).multiprocessors / blocks;
  // The last piece could replace the state before the first has read it.
  if (p.final_state && p.final_state.data == p.initial_state.data) return room < 3 ? 1 : 0;
  return static_cast<int>(std::clamp<int64_t>(room, 1, Pieces::kMost));
}

template <const Build& kBuild>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return count_pieces(kBuild, p, context) > 0 ? 0
                                              : Job(p, context, kBuild.chunk).checkpoint_bytes();
}

template <const Build& kBuild>
void run(const Problem& p, const Context& context) {
  Job job(p, context, kBuild.chunk);
  if (const int pieces = count_pieces(kBuild, p, context); pieces > 0) {
    job.pieces = {pieces, kScanCost};
    kBuild.scan_and_attend(job, context);
  } else if (job.needs_scan(false)) {
    kBuild.scan(job, context);
    without_fallback([&] { kBuild.attend(job, context); });
  } else {
    kBuild.attend(job, context);
  }
}

Verdict forward_supports(const Problem& p, const Context& context) {
  if (p.history) return declines("it stores no history");
  const Verdict verdict = supports(p, {p.o});
  // An invariant call must not change its kernel with its length.
  const Sequences& sequences = p.sequences;
  const bool decodes = sequences.batch * sequences.tokens <= kDecodeTokens * sequences.count;
  if (verdict.kind != Verdict::kDeclines && decodes && !context.invariant) {
    constexpr const char* kReason = "the sequences have only a few tokens";
    return verdict.kind == Verdict::kAccepts ? defers(kReason) : declines(verdict.reason);
  }
  return verdict;
}

}  // namespace

Pieces::Pieces(int count, float scan_cost) : count(count) {
  const auto reached = [&](int piece) {
    return 1 - std::pow(1 - scan_cost, static_cast<float>(piece));
  };
  for (int piece = 1; piece < count; ++piece) begins[piece] = reached(piece) / reached(count);
}

Job::Job(const Problem& p, const Context& context, int chunk_tokens)
    : p(p),
      scans{{p.initial_state, p.final_state}, {}},
      out(p.o),
      out_heads(static_cast<int>(p.heads)),
      heads(out_heads),
      keys(static_cast<int>(p.key_dim)),
      values(static_cast<int>(p.value_dim)),
      chunk(chunk_tokens),
      chunks(static_cast<int>(p.sequences.tile_count(chunk))),
      scale(static_cast<float>(p.scale)),
      error_flag(context.error_flag) {
  sources[kQ] = boxed(p, p.q, heads, keys);
  sources[kK] = boxed(p, p.k, heads, keys);
  sources[kV] = boxed(p, p.v, value_heads(p), values);
  const int64_t state = p.key_dim * p.value_dim;
  sources[kStates] = {{context.workspace, DK_BFLOAT16, {heads * state, values, state, 1}},
                      {chunks, keys, heads, values},
                      kPanelColumns};
}

void Job::add_reverse(const View<4>& grad_o, const Scan& scan, const View<4>& grad_v) {
  sources[kGradO] = boxed(p, grad_o, heads, values);
  sources[kGradients] = sources[kStates];
  void*& data = sources[kGradients].view.data;
  if (data != nullptr) data = static_cast<char*>(data) + checkpoint_bytes();
  scans[1] = scan;
  out = grad_v;
  out_heads = static_cast<int>(value_heads(p));
  is_backward = true;
}

size_t Job::checkpoint_bytes() const {
  const size_t set = chunks * sources[kStates].view.stride[0] * sizeof(BFloat16);
  return round_up<size_t>(set, DK_WORKSPACE_ALIGNMENT) * (is_backward ? 2 : 1);
}

bool Job::needs_scan(bool reverse) const {
  const Scan& scan = scans[reverse ? 1 : 0];
  return (is_backward || !reverse) && (p.sequences.tokens > chunk || scan.from || scan.to);
}

Verdict supports(const Problem& p, std::initializer_list<View<4>> others) {
  const Sequences& sequences = p.sequences;
  if (p.q.dtype != DK_BFLOAT16) return declines("it takes only bf16");
  if (sequences.count == 0 || sequences.tokens == 0) return declines("there are no tokens");
  if (p.key_dim % 8 != 0 || p.value_dim % 8 != 0) return misses("K or V is not a multiple of 8");
  for (const auto& views : {{p.q, p.k, p.v}, others}) {
    for (const View<4>& view : views) {
      if (view && !view.has_aligned_rows(3, 16)) {
        return misses("the token tensors' rows are not all dense and aligned to 16 bytes");
      }
    }
  }
  constexpr int64_t kMaxCount = int64_t{1} << 29U;
  const int64_t panels = ceil_div<int64_t>(p.key_dim, kPanelColumns) *
                         ceil_div<int64_t>(p.value_dim, kPanelColumns) * p.heads;
  if (greater(sequences.tokens, greater(p.key_dim, p.value_dim)) > kMaxCount ||
      sequences.tile_count(kPortableChunk) > kMaxCount / panels) {
    return misses("there are more than 2^29 tokens in a row, or tiles");
  }
  return accepts();
}

Verdict on_hopper(Verdict portable, const Problem& p, const Context& context,
                  const View<4>& grad_o) {
  if (portable.kind != Verdict::kAccepts && portable.kind != Verdict::kDefers) return portable;
  if (context.invariant) return declines("its bits change with a split inside 128 tokens");
  Job job(p, {}, kHopperChunk);
  if (grad_o) job.add_reverse(grad_o, {}, {});
  for (const cuda::BoxedTensor& source : job.sources) {
    if (source.view && !source.is_addressable()) return declines("TMA cannot address a tensor");
  }
  return portable;
}

}  // namespace chunked

constinit const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = chunked::forward_supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::kPortableBuild>,
    .run = chunked::run<chunked::kPortableBuild>,
};

#ifdef DK_WITH_SM90
constinit const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports =
        [](const Problem& p, const Context& context) {
          return chunked::on_hopper(chunked::forward_supports(p, context), p, context, {});
        },
    .workspace_bytes = chunked::workspace_bytes<chunked::kHopperBuild>,
    .run = chunked::run<chunked::kHopperBuild>,
};
#endif

}  // namespace dk::linear_attention
