// The launches that turn the scans' checkpoints into all gradients, one for each platform.
#pragma once

#include "ops/linear_attention/cuda/chunked/job.h"
#include "ops/linear_attention_backward/cuda/decay_sums.h"

namespace dk::linear_attention::chunked {

// What the Job does not have.
struct KeyOutputs {
  View<4> grad_q, grad_k;
  backward::DecaySums decay;  // A part for each tile of key channels
};

void launch_portable_gradients(const Job& job, const Context& context, const KeyOutputs& outputs);
void launch_hopper_gradients(const Job& job, const Context& context, const KeyOutputs& outputs);

// A shared v's gradient, from job.out with one for each head.
void launch_head_sums(const Job& job, const Context& context, const View<4>& grad_v);

}  // namespace dk::linear_attention::chunked
