#include "ops/delta_rule_summary/kernels.h"

#include <algorithm>
#include <cstddef>

#include "ops/delta_rule/cpu/rows.h"
#include "ops/delta_rule/kernels.h"
#include "ops/delta_rule_summary/cuda/identity.h"

namespace dk::delta_rule::summary {
namespace {

size_t identity_bytes(const Problem& p) {
  return round_up<size_t>(sizeof(float) * p.key_dim * p.key_dim, DK_WORKSPACE_ALIGNMENT);
}

void write_identity(float* matrix, int64_t size, [[maybe_unused]] const Context& context) {
#ifdef DK_WITH_CUDA
  if (context.device.type == DK_DEVICE_CUDA) return launch_identity(matrix, size, context);
#endif
  std::fill_n(matrix, size * size, 0.0F);
  for (int64_t i = 0; i < size; ++i) matrix[i * size + i] = 1;
}

// Runs a row of the delta rule on both passes. The workspace holds the identity, and then what
// that row needs, which the passes use in turn.
class TwoPassRow final : public Row {
 public:
  constexpr explicit TwoPassRow(const Row* rule) : rule_(rule) {}

  [[nodiscard]] const char* name() const override { return rule_->name(); }
  [[nodiscard]] Backend backend() const override { return rule_->backend(); }
  [[nodiscard]] bool general() const override { return rule_->general(); }
  [[nodiscard]] const char* unavailable(dk_device device) const override {
    return rule_->unavailable(device);
  }

  [[nodiscard]] Verdict supports(const Call& call) const override {
    const Verdict first = rule_->supports(pass(passes(call).offset, call));
    if (first.kind == Verdict::kDeclines || first.kind == Verdict::kMisses) return first;
    const Verdict second = rule_->supports(pass(passes(call).transition, call));
    return second.kind == Verdict::kAccepts ? first : second;
  }

  [[nodiscard]] size_t workspace_bytes(const Call& call) const override {
    const Passes& both = passes(call);
    if (both.offset.sequences.count == 0) return 0;
    return identity_bytes(both.transition) +
           std::max(rule_->workspace_bytes(pass(both.offset, call)),
                    rule_->workspace_bytes(pass(both.transition, call)));
  }

  // Neither pass reads a result, so the next row can start over if a launch fails.
  void run(const Call& call) const override {
    Passes both = passes(call);
    if (both.offset.sequences.count == 0) return;
    auto* identity = static_cast<float*>(call.context.workspace);
    write_identity(identity, both.transition.key_dim, call.context);
    both.transition.initial_state.data = identity;
    Call inner = call;
    inner.context.workspace = reinterpret_cast<char*>(identity) + identity_bytes(both.transition);
    rule_->run(pass(both.offset, inner));
    rule_->run(pass(both.transition, inner));
  }

 private:
  static const Passes& passes(const Call& call) {
    return *static_cast<const Passes*>(call.problem);
  }
  static Call pass(const Problem& p, const Call& call) {
    return {.problem = &p, .options = call.options, .context = call.context};
  }

  const Row* rule_;
};

// Hides dk::row, so that DK_CPU_ROWS names these rows.
template <const Kernel<Problem>& kKernel>
constinit TwoPassRow row{&dk::row<kKernel>};

// The delta rule's order, less the decode kernel, which needs v and o.
// clang-format off
constexpr Row* kTable[] = {
#ifdef DK_WITH_CUDA
#ifdef DK_WITH_SM90
    &row<kCudaHopper>,
#endif
    &row<kCudaChunked>,
    &row<kCudaRecurrent>,
#endif
    DK_CPU_ROWS(kCpuGeneral),
    &row<kReference>,
};
// clang-format on

}  // namespace

constinit Op op = {.name = "delta_rule_summary", .built_in = kTable};

}  // namespace dk::delta_rule::summary
