// The table rows of the chunked tensor-core kernels, and the measured times that plan their calls.
#include "ops/delta_rule/cuda/chunked/builds.h"
#include "ops/delta_rule/kernels.h"
#include "platform/cuda/hopper.h"

namespace dk::delta_rule {
namespace chunked {
namespace {

using Variants = std::span<const Variant>;

// Times are from an H100, with K = 128.
Variants portable_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_portable<BFloat16, Gates::kPerHead>, 64, 38, 34}};
  static constexpr Variant kChannel[] = {
      {launch_portable<BFloat16, Gates::kPerChannel>, 64, 73, 70}};
  static constexpr Variant kHalf[] = {{launch_portable<Float16, Gates::kPerChannel>, 64, 80, 76}};
  if (p.q.dtype == DK_FLOAT16) return kHalf;
  return needs_channel_gates(p) ? kChannel : kHead;
}

template <Variants (*kVariants)(const Problem&)>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return make_plan({&p, 1}, context, kVariants(p)).workspace_bytes;
}

template <Variants (*kVariants)(const Problem&)>
void run(const Problem& p, const Context& context) {
  run_plan({&p, 1}, context, make_plan({&p, 1}, context, kVariants(p)));
}

#ifdef DK_WITH_SM90
Variants hopper_variants(const Problem& p) {
  static constexpr Variant kHead[] = {{launch_hopper<Gates::kPerHead, 64>, 64, 23, 20},
                                      {launch_hopper<Gates::kPerHead, 128>, 128, 34, 27, true}};
  static constexpr Variant kChannel[] = {{launch_hopper<Gates::kPerChannel, 64>, 64, 57, 42},
                                         {launch_hopper<Gates::kPerChannel, 128>, 128, 80, 68}};
  return needs_channel_gates(p) ? kChannel : kHead;
}
#endif

}  // namespace
}  // namespace chunked

const Kernel<Problem> kCudaChunked = {
    .name = "cuda_chunked",
    .backend = Backend::kCuda,
    .supports = chunked::supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::portable_variants>,
    .run = chunked::run<chunked::portable_variants>,
};

#ifdef DK_WITH_SM90
const Kernel<Problem> kCudaHopper = {
    .name = "cuda_hopper",
    .backend = Backend::kCuda,
    .unavailable = cuda::needs_hopper,
    .supports = chunked::hopper_supports,
    .workspace_bytes = chunked::workspace_bytes<chunked::hopper_variants>,
    .run = chunked::run<chunked::hopper_variants>,
};
#endif

}  // namespace dk::delta_rule
