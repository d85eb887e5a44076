// The CPU kernels of linear attention's backward pass, for its table.
#pragma once

#include "ops/linear_attention/cpu/rows.h"
#include "ops/linear_attention_backward/cpu/schedule.h"

namespace dk::linear_attention::backward {

inline Verdict form_supports(const Problem& p, const Context& context, Form form) {
  return linear_attention::form_supports(
      p.forward, context, form,
      {true, static_cast<bool>(p.grad_history), static_cast<bool>(p.grad_final_state)});
}

DK_FOR_EACH_ISA(DK_DECLARE_ATTENTION_KERNELS)

extern const Kernel<Problem> kCpuGeneral;

}  // namespace dk::linear_attention::backward
