// The table rows of the backward pass on tensor cores: what they take, and their workspace.
#include <array>
#include <cstdlib>

#include "ops/delta_rule_backward/cuda/chunked/builds.h"
#include "ops/delta_rule_backward/kernels.h"
#include "platform/cuda/device.h"
#include "platform/cuda/hopper.h"

namespace dk::delta_rule::backward {
namespace {

using chunked::Variant;
using Variants = std::span<const Variant>;

// Where r goes, before the workspace has an address.
View<4> residuals_of(const delta_rule::Problem& p) {
  const int64_t row = p.value_heads * p.value_dim;
  return {nullptr, DK_BFLOAT16, {p.sequences.tokens * row, row, p.value_dim, 1}};
}

// The state's scan, and its gradient's.
std::array<delta_rule::Problem, 2> scans_of(const Problem& p) {
  std::array scans = {p.forward, p.forward};
  scans[0].o = residuals_of(p.forward);
  scans[1].v = p.grad_o;
  scans[1].o = p.grad_v;
  scans[1].write = {};
  scans[1].write_per_channel = false;
  scans[1].initial_state = p.grad_final_state;
  scans[1].final_state = p.grad_initial_state;
  return scans;
}

// Plans a call, and lays out its workspace from `base`, which is 0 when only the size is wanted.
class Layout {
 public:
  Layout(const Problem& p, const Context& context, Variants variants, uintptr_t base)
      : scans(scans_of(p)), plan(make_plan(scans, context, variants)), base_(base) {
    const delta_rule::Problem& f = p.forward;
    const cuda::DeviceInfo& device = cuda::device_info(context.device.index);
    take<char>(static_cast<int64_t>(plan.workspace_bytes));

    Trail& trail = work.trail;
    trail.tiles = f.sequences.tile_count(kTileTokens);
    const int64_t head_tiles = f.value_heads * trail.tiles;
    trail.states = take<char>(2 * head_tiles * Trail::state_bytes(f));
    if (f.normalize_qk) trail.norms = take<float>(head_tiles * kTileTokens * 2);
    plan.schedule.trail = trail;
    scans[0].o.data = take<BFloat16>(f.sequences.batch * scans[0].o.stride[0]);
    work.residuals = scans[0].o;
    if (p.grad_a_log || p.grad_dt_bias) {
      work.shares = take<float>(head_tiles * TileWork::share_channels(f) * 2);
    }

    const int64_t items = f.key_heads * trail.tiles;
    const int64_t waves =
        ceil_div<int64_t>(items, int64_t{kMostTilesPerBlock} * device.multiprocessors);
    work.blocks = static_cast<int>(lesser(items, waves * device.multiprocessors));
    const int room = device.shared_bytes - kTileFixedBytes;
    work.stages = lesser(2, room / kTileStageBytes);
    const int64_t sum_bytes = TileWork::sum_bytes(f);
    if (sum_bytes > room - work.stages * kTileStageBytes) {
      work.sums = take<float>(work.blocks * sum_bytes / 4);
    }
  }

  std::array<delta_rule::Problem, 2> scans;
  chunked::Plan plan;
  TileWork work;
  size_t bytes = 0;

 private:
  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = base_ + bytes;
    bytes += round_up<size_t>(count * sizeof(T), DK_WORKSPACE_ALIGNMENT);
    return reinterpret_cast<T*>(address);
  }

  uintptr_t base_;
};

template <Variants (*kVariants)(const Problem&)>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return Layout(p, context, kVariants(p), 0).bytes;
}

template <Variants (*kVariants)(const Problem&), auto kLaunchTiles>
void run(const Problem& p, const Context& context) {
  const Layout layout(p, context, kVariants(p), reinterpret_cast<uintptr_t>(context.workspace));
  run_plan(layout.scans, context, layout.plan);
  kLaunchTiles(p, context, layout.work);
  if (p.forward.write) finish_write(p, context);
  if (layout.work.shares != nullptr) finish_decay_parameters(p, context, layout.work);
}

template <Verdict (*kSupportsScan)(const delta_rule::Problem&, const Context&)>
Verdict supports(const Problem& p, const Context& context) {
  const delta_rule::Problem& f = p.forward;
  for (const delta_rule::Problem& scan : scans_of(p)) {
    const Verdict verdict = kSupportsScan(scan, context);
    if (verdict.kind != Verdict::kAccepts) return verdict;
  }
  if (f.q.dtype != DK_BFLOAT16) return misses("the inputs are not bf16");
  if (!p.grad_q.has_aligned_rows(3, 16) || !p.grad_k.has_aligned_rows(3, 16)) {
    return misses("the rows of grad_q and grad_k are not dense and aligned to 16 bytes");
  }
  const auto fits = [](const View<4>& gradient, bool per_channel) {
    return !gradient || (chunked::has_aligned_gate(gradient, per_channel) &&
                         std::abs(gradient.stride[1]) < chunked::kMaxCount / 2);
  };
  if (!fits(p.grad_g, f.g_per_channel) || !fits(p.grad_erase, f.erase_per_channel) ||
      !fits(p.grad_write, f.write_per_channel)) {
    return misses("the rows of a gate's gradient are not dense, aligned and under 2^29 apart");
  }
  if (f.sequences.batch * f.sequences.tokens > chunked::kMaxCount ||
      f.sequences.tile_count(kTileTokens) * f.key_heads > chunked::kMaxCount) {
    return misses("there are more than 2^30 tokens, or tiles");
  }
  return accepts();
}

// Times are from an H100, with K = 128, for the slower of the two scans.
Variants portable_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_portable_scans<Gates::kPerHead>, 64, 38, 36}};
  static constexpr Variant kChannel[] = {{launch_portable_scans<Gates::kPerChannel>, 64, 73, 70}};
  return chunked::needs_channel_gates(p.forward) ? kChannel : kHead;
}

#ifdef DK_WITH_SM90
Variants hopper_variants(const Problem& p) {
  static constexpr Variant kHead[] = {
      {launch_hopper_scans<Gates::kPerHead, 64>, 64, 25, 23},
      {launch_hopper_scans<Gates::kPerHead, 128>, 128, 38, 32, true}};
  static constexpr Variant kChannel[] = {
      {launch_hopper_scans<Gates::kPerChannel, 64>, 64, 57, 55},
      {launch_hopper_scans<Gates::kPerChannel, 128>, 128, 80, 76}};
  return chunked::needs_channel_gates(p.forward) ? kChannel : kHead;
}
#endif

}  // namespace

const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = supports<chunked::supports>,
    .workspace_bytes = workspace_bytes<portable_variants>,
    .run = run<portable_variants, launch_portable_tiles>,
};

#ifdef DK_WITH_SM90
const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = supports<chunked::hopper_supports>,
    .workspace_bytes = workspace_bytes<hopper_variants>,
    .run = run<hopper_variants, launch_hopper_tiles>,
};
#endif

}  // namespace dk::delta_rule::backward
