// The parts of a call, and the float64 reference threaded over them.
#include <algorithm>

#include "ops/gated_norm_backward/cpu/parts.h"
#include "ops/gated_norm_backward/cpu/rows.h"
#include "ops/gated_norm_backward/reference.h"
#include "platform/cpu/threads.h"

namespace dk::gated_norm::backward {
namespace {

constexpr int64_t kMostParts = 192;  // Most core counts divide it.
constexpr int64_t kLeastPartElements = 8192;
constexpr int64_t kLeastPartRows = 8;  // Fewer would cost less than their sums.

// In doubles. Parts share no cache line.
int64_t sums_stride(const Problem& p) {
  return round_up<int64_t>(2 * p.forward.channels, DK_WORKSPACE_ALIGNMENT / sizeof(double));
}

void run(const Problem& p, const Context& context) {
  cpu::parallel_for(context, part_count(p), [&](int64_t index) {
    const Part part = start_part(p, index, context.workspace);
    reference::run_rows(p, part.begin, part.end, part.sums);
  });
  finish_parts(p, context.workspace);
}

}  // namespace

int64_t part_count(const Problem& p) {
  const int64_t least_rows = std::max(kLeastPartElements / p.forward.channels, kLeastPartRows);
  return std::clamp<int64_t>(p.forward.rows / least_rows, 1, kMostParts);
}

size_t sums_bytes(const Problem& p, const Context& /*context*/) {
  return p.sums_rows() ? part_count(p) * sums_stride(p) * sizeof(double) : 0;
}

Part start_part(const Problem& p, int64_t index, void* workspace) {
  const int64_t count = part_count(p);
  const int64_t rows = p.forward.rows;
  const auto cut = [&](int64_t i) { return rows / count * i + std::min(i, rows % count); };
  Part part = {cut(index), cut(index + 1), nullptr};
  if (p.sums_rows()) {
    part.sums = static_cast<double*>(workspace) + index * sums_stride(p);
    std::fill_n(part.sums, 2 * p.forward.channels, 0.0);
  }
  return part;
}

void finish_parts(const Problem& p, void* workspace) {
  if (!p.sums_rows()) return;
  auto* total = static_cast<double*>(workspace);
  for (int64_t index = 1, count = part_count(p); index < count; ++index) {
    const double* sums = total + index * sums_stride(p);
    for (int64_t i = 0; i < 2 * p.forward.channels; ++i) total[i] += sums[i];
  }
  reference::store_sums(p, total);
}

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = sums_bytes,
                                               .run = run};

}  // namespace dk::gated_norm::backward
