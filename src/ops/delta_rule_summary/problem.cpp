#include "ops/delta_rule_summary/problem.h"

#include <utility>

#include "core/describe.h"
#include "core/error.h"
#include "core/sequence_checks.h"
#include "ops/delta_rule/inputs.h"

namespace dk::delta_rule::summary {
namespace {

constexpr DTypes kResultDTypes = {1U << DK_FLOAT32 | 1U << DK_FLOAT64};

// Kernels load a q whether or not they have outputs, so k stands in for it.
dk_delta_rule_args rule_args(const dk_delta_rule_summary_args& args) {
  return {.q = args.k,
          .k = args.k,
          .v = args.v,
          .g = args.g,
          .beta = args.beta,
          .erase = args.erase,
          .write = args.write,
          .a_log = args.a_log,
          .dt_bias = args.dt_bias,
          .cu_seqlens = args.cu_seqlens,
          .qk_eps = args.qk_eps,
          .lower_bound = args.lower_bound,
          .decay_form = args.decay_form,
          .gate_form = args.gate_form,
          .state_layout = args.state_layout,
          .head_order = args.head_order,
          .normalize_qk = args.normalize_qk};
}

void refuse_gates_on_columns(const dk_delta_rule_summary_args& args, const Problem& p) {
  constexpr const char* kReason = "each value channel would need a transition of its own";
  if (args.value_decay != nullptr) {
    fail(DK_ERROR_VALUE, "value_decay: expected none, as ", kReason, ", got one");
  }
  if (p.beta_per_channel) {
    fail(DK_ERROR_SHAPE, "beta: expected shape [B, T, Hv], as ", kReason, ", got ",
         describe_shape(*args.beta));
  }
}

Problem transition_pass(Problem p) {
  p.value_dim = p.key_dim;
  p.v = p.write = {};
  p.write_per_channel = false;
  // One identity serves every sequence and head.
  p.initial_state = {.dtype = DK_FLOAT32, .stride = {0, 0, p.key_dim, 1}};
  p.sequences.initial_slots = p.sequences.count;
  return p;
}

void read_result(const char* name, const dk_tensor* tensor, const char* axes, bool transposed,
                 Arguments& arguments, Problem& p) {
  require(name, tensor);
  const int64_t rows = transposed ? p.value_dim : p.key_dim;
  const int64_t columns = transposed ? p.key_dim : p.value_dim;
  arguments.output(p.final_state, name, tensor,
                   {kResultDTypes, axes, {p.sequences.count, p.value_heads, rows, columns}});
  if (transposed) std::swap(p.final_state.stride[2], p.final_state.stride[3]);
}

}  // namespace

Passes validate(const dk_delta_rule_summary_args& args) {
  Arguments arguments;
  Problem p;
  read_inputs(rule_args(args), "k", arguments, p);
  refuse_gates_on_columns(args, p);
  p.device = arguments.device();

  Passes passes = {.device = p.device, .offset = p, .transition = transition_pass(p)};
  const bool transposed = args.state_layout == DK_STATE_VK;
  read_result("transition", args.transition, "N, Hv, K, K", transposed, arguments,
              passes.transition);
  read_result("offset", args.offset, transposed ? "N, Hv, V, K" : "N, Hv, K, V", transposed,
              arguments, passes.offset);
  attach_states(passes.offset.sequences, arguments, nullptr, args.offset);
  passes.transition.sequences.final_slots = p.sequences.count;
  return passes;
}

}  // namespace dk::delta_rule::summary
