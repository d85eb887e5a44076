// The CPU kernels of linear attention, for its table.
#pragma once

#include "ops/linear_attention/cpu/schedule.h"
#include "platform/cpu/isa.h"

// In the namespace of this op or of its backward pass: an instruction set's three kernels.
#define DK_DECLARE_ATTENTION_KERNELS(isa)                                                        \
  namespace isa {                                                                                \
  extern const Steps kChunkSteps;                                                                \
  extern const Steps kRecurrentSteps;                                                            \
  inline constexpr auto kWide =                                                                  \
      vector_kernel<Problem, Form::kWide, kChunkSteps>("cpu_" #isa "_wide", cpu::isa##_missing); \
  inline constexpr auto kChunked = vector_kernel<Problem, Form::kChunked, kChunkSteps>(          \
      "cpu_" #isa "_chunked", cpu::isa##_missing);                                               \
  inline constexpr auto kRecurrent = vector_kernel<Problem, Form::kRecurrent, kRecurrentSteps>(  \
      "cpu_" #isa "_recurrent", cpu::isa##_missing);                                             \
  }

// In their tables: the rows of those kernels, then that of the general one.
#define DK_ATTENTION_ISA_ROWS(isa) &row<isa::kWide>, &row<isa::kChunked>, &row<isa::kRecurrent>,
#define DK_ATTENTION_CPU_ROWS(general) DK_FOR_EACH_ISA(DK_ATTENTION_ISA_ROWS) & row<general>

namespace dk::linear_attention {

// What a call asks of a vector kernel, beyond its forward inputs.
struct Demands {
  bool backward;
  bool history;
  bool last_state;  // The final state, or its gradient, is given.
};

Verdict form_supports(const Problem& p, const Context& context, Form form, Demands demands);

inline Verdict form_supports(const Problem& p, const Context& context, Form form) {
  return form_supports(p, context, form,
                       {false, static_cast<bool>(p.history), static_cast<bool>(p.final_state)});
}

// The functions that it calls are those beside `AnyProblem`.
template <class AnyProblem, Form kForm, const auto& kSteps>
constexpr Kernel<AnyProblem> vector_kernel(const char* name, const char* (*missing)(dk_device)) {
  return {
      .name = name,
      .backend = Backend::kCpu,
      .unavailable = missing,
      .supports = [](const AnyProblem& p, const Context& c) { return form_supports(p, c, kForm); },
      .workspace_bytes = [](const AnyProblem& p,
                            const Context&) { return scheduled_workspace_bytes(p, kForm, kSteps); },
      .run = [](const AnyProblem& p, const Context& c) { run_scheduled(p, c, kForm, kSteps); }};
}

DK_FOR_EACH_ISA(DK_DECLARE_ATTENTION_KERNELS)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::linear_attention
