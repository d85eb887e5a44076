// The delta rule on WebGPU. Both rows run rule.wgsl.
#include "ops/delta_rule/kernels.h"
#include "ops/delta_rule/webgpu/recurrence.h"

namespace dk::delta_rule {
namespace {

constexpr int64_t kGapTile = 16;

template <bool kVectors>
size_t workspace_bytes(const Problem& p, const Context& context) {
  return WebGpuRecurrence(p, context, kVectors).workspace_bytes();
}

template <bool kVectors>
void run(const Problem& p, const Context& context) {
  const WebGpuRecurrence recurrence(p, context, kVectors);
  const int64_t gap_tiles = p.sequences.cu_seqlens ? ceil_div(p.sequences.tokens, kGapTile) : 0;
  for (int64_t span = 0; span < recurrence.spans(); ++span) {
    recurrence.declare("ops/delta_rule/webgpu/rule.wgsl", span, context.workspace)
        .constant("GAP_TILE", kGapTile)
        .param("state_groups", recurrence.groups(span))
        .run(recurrence.groups(span) + (span == 0 ? gap_tiles : 0));
  }
}

}  // namespace

constinit const Kernel<Problem> kWebGpuVectors = {.name = "webgpu_vectors",
                                                  .backend = Backend::kWebGpu,
                                                  .supports = WebGpuRecurrence::supports_vectors,
                                                  .workspace_bytes = workspace_bytes<true>,
                                                  .run = run<true>};

constinit const Kernel<Problem> kWebGpuGeneral = {.name = "webgpu_general",
                                                  .backend = Backend::kWebGpu,
                                                  .general = true,
                                                  .supports = WebGpuRecurrence::supports,
                                                  .workspace_bytes = workspace_bytes<false>,
                                                  .run = run<false>};

}  // namespace dk::delta_rule
