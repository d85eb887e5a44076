// The walk on the host: in float64 as the reference, and in the inputs' precision as cpu_general.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/mixer/kernels.h"
#include "ops/mixer/walk.h"
#include "platform/cpu/sequences.h"
#include "platform/cpu/threads.h"

namespace dk::mixer {
namespace {

// Validation has left no faults to report.
struct OneThread {
  template <class Visit>
  void each(int64_t count, const Visit& visit) const {
    for (int64_t i = 0; i < count; ++i) visit(i);
  }
  void report(int32_t /*faults*/) const {}
};

int64_t worker_count(const Problem& p, const Context& context) {
  return std::min(p.rule.sequences.count * p.rule.key_heads, cpu::thread_count(context));
}

size_t workspace_bytes(const Problem& p, const Context& context) {
  return sizeof(double) * worker_count(p, context) * walk_scratch(p);
}

template <class Real>
void run_as(const Problem& p, const Context& context) {
  const int64_t groups = p.rule.key_heads;
  const int64_t workers = worker_count(p, context);
  cpu::zero_gaps(p.rule.sequences, p.rule.o, p.rule.value_heads, p.rule.value_dim);
  cpu::parallel_for(context, workers, [&](int64_t worker) {
    Real* scratch = static_cast<Real*>(context.workspace) + worker * walk_scratch(p);
    for (int64_t item = worker; item < p.rule.sequences.count * groups; item += workers) {
      Walk<Real, OneThread>(p, item / groups, item % groups, scratch, {}).run();
    }
  });
}

void run_general(const Problem& p, const Context& context) {
  const bool wide = (p.commits ? p.journal.dtype : p.qkv.dtype) == DK_FLOAT64;
  (wide ? run_as<double> : run_as<float>)(p, context);
}

// An invariant call must round as the states and the journal that it hands on do.
void run_reference(const Problem& p, const Context& context) {
  (context.invariant ? run_general : run_as<double>)(p, context);
}

}  // namespace

void zero_unused_outputs(const Problem& p) {
  cpu::zero_unused(p.rule.sequences, p.rule.o, p.rule.value_heads, p.rule.value_dim);
}

constinit const Kernel<Problem> kCpuGeneral = {.name = "cpu_general",
                                               .backend = Backend::kCpu,
                                               .general = true,
                                               .workspace_bytes = workspace_bytes,
                                               .run = run_general};

constinit const Kernel<Problem> kReference = {.name = "reference",
                                              .backend = Backend::kReference,
                                              .general = true,
                                              .workspace_bytes = workspace_bytes,
                                              .run = run_reference};

}  // namespace dk::mixer
