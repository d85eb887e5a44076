// The stream superposition and its gradients in float64. Every other kernel is tested against them.
#include "ops/superposition/kernels.h"
#include "platform/cpu/threads.h"

namespace dk::superposition {
namespace {

void mix(const Problem& p, int64_t index) {
  const RowIndex row = p.locate(index);
  double w[kStreams];
  p.load_weights(row, w);
  for (int64_t d = 0; d < p.channels; ++d) {
    double sum = 0;
    for (int s = 0; s < kStreams; ++s) {
      sum += w[s] * p.streams[s].load<double>(row.offset(p.streams[s], d));
    }
    p.output.store(row.offset(p.output, d), sum);
  }
}

void differentiate(const backward::Problem& p, int64_t group) {
  const Problem& f = p.forward;
  const RowIndex first = p.first_row(group);
  double w[kStreams];
  f.load_weights(first, w);
  double dots[kStreams] = {};
  for (RowIndex row = first; row.head < first.head + p.group_heads(); ++row.head) {
    for (int64_t d = 0; d < f.channels; ++d) {
      const auto grad = p.grad_output.load<double>(row.offset(p.grad_output, d));
      for (int s = 0; s < kStreams; ++s) {
        dots[s] += grad * f.streams[s].load<double>(row.offset(f.streams[s], d));
        const View<4>& out = p.grad_streams[s];
        if (out) out.store(row.offset(out, d), w[s] * grad);
      }
    }
  }
  if (p.grad_gates) p.store_grad_gates(first, w, dots);
}

constexpr int64_t kElementsPerTask = 4096;

// Calls `action` for each of `count` items of `size` elements.
template <bool kThreaded, class Action>
void for_each(const Context& context, int64_t count, int64_t size, Action action) {
  const int64_t share = kThreaded ? ceil_div(kElementsPerTask, size + 1) : count;
  const auto task = [&](int64_t index) {
    for (int64_t i = index * share; i < lesser((index + 1) * share, count); ++i) action(i);
  };
  if (!kThreaded) return task(0);
  cpu::parallel_for(context, ceil_div(count, share), task);
}

template <bool kThreaded>
void run(const Problem& p, const Context& context) {
  for_each<kThreaded>(context, p.rows(), p.channels, [&](int64_t row) { mix(p, row); });
}

template <bool kThreaded>
void run_backward(const backward::Problem& p, const Context& context) {
  for_each<kThreaded>(context, p.groups(), p.group_heads() * p.forward.channels,
                      [&](int64_t group) { differentiate(p, group); });
}

}  // namespace

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run<false>};
constinit const Kernel<backward::Problem> backward::kReference = {.name = "reference",
                                                                  .backend = Backend::kReference,
                                                                  .general = true,
                                                                  .run = run_backward<false>};

// The same, threaded.
constinit const Kernel<Problem> kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run<true>};
constinit const Kernel<backward::Problem> backward::kCpuGeneral = {
    .name = "cpu_general", .backend = Backend::kCpu, .general = true, .run = run_backward<true>};

}  // namespace dk::superposition
