// The entry points of the ops. A new op adds its two functions and an entry in `all_ops`.
#include "abi/ops.h"

#include <type_traits>

#include "abi/platforms.h"
#include "abi/staging.h"
#include "abi/status.h"
#include "core/dispatch.h"
#include "core/error.h"
#include "core/structs.h"
#include "ops/affine_matmul/kernels.h"
#include "ops/block_centroids/kernels.h"
#include "ops/block_topk/kernels.h"
#include "ops/causal_conv/kernels.h"
#include "ops/causal_conv_backward/kernels.h"
#include "ops/delta_rule/kernels.h"
#include "ops/delta_rule_backward/kernels.h"
#include "ops/delta_rule_summary/kernels.h"
#include "ops/gated_norm/kernels.h"
#include "ops/gated_norm_backward/kernels.h"
#include "ops/linear_attention/kernels.h"
#include "ops/linear_attention_backward/kernels.h"
#include "ops/mixer/kernels.h"
#include "ops/superposition/kernels.h"

namespace dk::abi {
namespace {

// An op's arguments at this library's sizes, which is what validation and outside kernels get.
template <class Args>
struct SizedArgs {
  explicit SizedArgs(const Args* given) : args(read_struct("args", given)) {}

  Args args;
};

// A backward pass points to its forward call, which is copied as well.
template <class Args>
requires requires(Args args) { args.forward; }
struct SizedArgs<Args> {
  explicit SizedArgs(const Args* given)
      : args(read_struct("args", given)), forward(read_struct("forward", args.forward)) {
    args.forward = &forward;
  }
  SizedArgs(const SizedArgs&) = delete;
  SizedArgs& operator=(const SizedArgs&) = delete;

  Args args;
  std::remove_cvref_t<decltype(*Args::forward)> forward;
};

// Validates a call and hands it to `action`, with the tensors' device current.
template <auto kValidate, class Args, class Action>
void with_call(const Args* given_args, const dk_call* given_call, Action action) {
  const SizedArgs<Args> sized(given_args);
  const Args& args = sized.args;
  const dk_call options = read_call(given_call);
  const auto problem = kValidate(args);
  const Call call = {&problem, &args, &options, make_context(options, problem.device)};
  [[maybe_unused]] const DeviceScope scope(problem.device);
  action(call);
}

template <auto kValidate, class Args>
void revalidate(const Call& call, void (*use)(void* self, const void* problem), void* self) {
  const auto problem = kValidate(*static_cast<const Args*>(call.args));
  use(self, &problem);
}

template <auto kValidate, class Args>
dk_status run_op(const Op& op, const Args* args, const dk_call* options) {
  return guard(op.name, [&] {
    const CallProfile profile;
    with_call<kValidate>(args, options, [&](const Call& call) {
      if (!needs_staging(op, call)) return dispatch(op, call, profile);
      dispatch_staged(op, call, revalidate<kValidate, Args>, profile);
    });
  });
}

template <auto kValidate, class Args>
dk_status plan_op(const Op& op, const Args* args, const dk_call* options, dk_plan* out) {
  return guard(op.name, [&] {
    check_struct("plan", out);
    with_call<kValidate>(args, options, [&](const Call& call) {
      write_struct(needs_staging(op, call) ? plan_staged(op, call, revalidate<kValidate, Args>)
                                           : plan(op, call),
                   out);
    });
  });
}

}  // namespace

std::span<Op* const> all_ops() {
  static constexpr Op* kOps[] = {&delta_rule::op,
                                 &delta_rule::backward::op,
                                 &delta_rule::summary::op,
                                 &causal_conv::op,
                                 &causal_conv::backward::op,
                                 &gated_norm::op,
                                 &gated_norm::backward::op,
                                 &affine_matmul::op,
                                 &mixer::op,
                                 &mixer::commit_op,
                                 &linear_attention::op,
                                 &linear_attention::backward::op,
                                 &block_centroids::op,
                                 &block_centroids::backward::op,
                                 &block_topk::op,
                                 &superposition::op,
                                 &superposition::backward::op};
  return kOps;
}

}  // namespace dk::abi

using dk::abi::plan_op;
using dk::abi::run_op;

dk_status dk_delta_rule(const dk_delta_rule_args* args, const dk_call* call) {
  return run_op<dk::delta_rule::validate>(dk::delta_rule::op, args, call);
}

dk_status dk_delta_rule_plan(const dk_delta_rule_args* args, const dk_call* call, dk_plan* plan) {
  return plan_op<dk::delta_rule::validate>(dk::delta_rule::op, args, call, plan);
}

dk_status dk_delta_rule_backward(const dk_delta_rule_backward_args* args, const dk_call* call) {
  return run_op<dk::delta_rule::backward::validate>(dk::delta_rule::backward::op, args, call);
}

dk_status dk_delta_rule_backward_plan(const dk_delta_rule_backward_args* args, const dk_call* call,
                                      dk_plan* plan) {
  return plan_op<dk::delta_rule::backward::validate>(dk::delta_rule::backward::op, args, call,
                                                     plan);
}

dk_status dk_delta_rule_summary(const dk_delta_rule_summary_args* args, const dk_call* call) {
  return run_op<dk::delta_rule::summary::validate>(dk::delta_rule::summary::op, args, call);
}

dk_status dk_delta_rule_summary_plan(const dk_delta_rule_summary_args* args, const dk_call* call,
                                     dk_plan* plan) {
  return plan_op<dk::delta_rule::summary::validate>(dk::delta_rule::summary::op, args, call, plan);
}

dk_status dk_causal_conv(const dk_causal_conv_args* args, const dk_call* call) {
  return run_op<dk::causal_conv::validate>(dk::causal_conv::op, args, call);
}

dk_status dk_causal_conv_plan(const dk_causal_conv_args* args, const dk_call* call, dk_plan* plan) {
  return plan_op<dk::causal_conv::validate>(dk::causal_conv::op, args, call, plan);
}

dk_status dk_causal_conv_backward(const dk_causal_conv_backward_args* args, const dk_call* call) {
  return run_op<dk::causal_conv::backward::validate>(dk::causal_conv::backward::op, args, call);
}

dk_status dk_causal_conv_backward_plan(const dk_causal_conv_backward_args* args,
                                       const dk_call* call, dk_plan* plan) {
  return plan_op<dk::causal_conv::backward::validate>(dk::causal_conv::backward::op, args, call,
                                                      plan);
}

dk_status dk_gated_norm(const dk_gated_norm_args* args, const dk_call* call) {
  return run_op<dk::gated_norm::validate>(dk::gated_norm::op, args, call);
}

dk_status dk_gated_norm_plan(const dk_gated_norm_args* args, const dk_call* call, dk_plan* plan) {
  return plan_op<dk::gated_norm::validate>(dk::gated_norm::op, args, call, plan);
}

dk_status dk_gated_norm_backward(const dk_gated_norm_backward_args* args, const dk_call* call) {
  return run_op<dk::gated_norm::backward::validate>(dk::gated_norm::backward::op, args, call);
}

dk_status dk_gated_norm_backward_plan(const dk_gated_norm_backward_args* args, const dk_call* call,
                                      dk_plan* plan) {
  return plan_op<dk::gated_norm::backward::validate>(dk::gated_norm::backward::op, args, call,
                                                     plan);
}

dk_status dk_affine_matmul(const dk_affine_matmul_args* args, const dk_call* call) {
  return run_op<dk::affine_matmul::validate>(dk::affine_matmul::op, args, call);
}

dk_status dk_affine_matmul_plan(const dk_affine_matmul_args* args, const dk_call* call,
                                dk_plan* plan) {
  return plan_op<dk::affine_matmul::validate>(dk::affine_matmul::op, args, call, plan);
}

dk_status dk_linear_attention(const dk_linear_attention_args* args, const dk_call* call) {
  return run_op<dk::linear_attention::validate>(dk::linear_attention::op, args, call);
}

dk_status dk_linear_attention_plan(const dk_linear_attention_args* args, const dk_call* call,
                                   dk_plan* plan) {
  return plan_op<dk::linear_attention::validate>(dk::linear_attention::op, args, call, plan);
}

dk_status dk_linear_attention_backward(const dk_linear_attention_backward_args* args,
                                       const dk_call* call) {
  return run_op<dk::linear_attention::backward::validate>(dk::linear_attention::backward::op, args,
                                                          call);
}

dk_status dk_linear_attention_backward_plan(const dk_linear_attention_backward_args* args,
                                            const dk_call* call, dk_plan* plan) {
  return plan_op<dk::linear_attention::backward::validate>(dk::linear_attention::backward::op, args,
                                                           call, plan);
}

dk_status dk_mixer(const dk_mixer_args* args, const dk_call* call) {
  return run_op<dk::mixer::validate>(dk::mixer::op, args, call);
}

dk_status dk_mixer_plan(const dk_mixer_args* args, const dk_call* call, dk_plan* plan) {
  return plan_op<dk::mixer::validate>(dk::mixer::op, args, call, plan);
}

dk_status dk_mixer_commit(const dk_mixer_commit_args* args, const dk_call* call) {
  return run_op<dk::mixer::validate_commit>(dk::mixer::commit_op, args, call);
}

dk_status dk_mixer_commit_plan(const dk_mixer_commit_args* args, const dk_call* call,
                               dk_plan* plan) {
  return plan_op<dk::mixer::validate_commit>(dk::mixer::commit_op, args, call, plan);
}

dk_status dk_mixer_journal_width(int64_t key_heads, int64_t value_heads, int64_t key_dim,
                                 int64_t value_dim, int64_t decay_per_channel, int64_t* width) {
  return dk::abi::guard("mixer_journal_width", [&] {
    dk::check_pointer("width", width);
    *width = dk::mixer::journal_width(key_heads, value_heads, key_dim, value_dim,
                                      decay_per_channel != 0);
  });
}

dk_status dk_block_centroids(const dk_block_centroids_args* args, const dk_call* call) {
  return run_op<dk::block_centroids::validate>(dk::block_centroids::op, args, call);
}

dk_status dk_block_centroids_plan(const dk_block_centroids_args* args, const dk_call* call,
                                  dk_plan* plan) {
  return plan_op<dk::block_centroids::validate>(dk::block_centroids::op, args, call, plan);
}

dk_status dk_block_centroids_backward(const dk_block_centroids_backward_args* args,
                                      const dk_call* call) {
  return run_op<dk::block_centroids::backward::validate>(dk::block_centroids::backward::op, args,
                                                         call);
}

dk_status dk_block_centroids_backward_plan(const dk_block_centroids_backward_args* args,
                                           const dk_call* call, dk_plan* plan) {
  return plan_op<dk::block_centroids::backward::validate>(dk::block_centroids::backward::op, args,
                                                          call, plan);
}

dk_status dk_block_topk(const dk_block_topk_args* args, const dk_call* call) {
  return run_op<dk::block_topk::validate>(dk::block_topk::op, args, call);
}

dk_status dk_block_topk_plan(const dk_block_topk_args* args, const dk_call* call, dk_plan* plan) {
  return plan_op<dk::block_topk::validate>(dk::block_topk::op, args, call, plan);
}

dk_status dk_superposition(const dk_superposition_args* args, const dk_call* call) {
  return run_op<dk::superposition::validate>(dk::superposition::op, args, call);
}

dk_status dk_superposition_plan(const dk_superposition_args* args, const dk_call* call,
                                dk_plan* plan) {
  return plan_op<dk::superposition::validate>(dk::superposition::op, args, call, plan);
}

dk_status dk_superposition_backward(const dk_superposition_backward_args* args,
                                    const dk_call* call) {
  return run_op<dk::superposition::backward::validate>(dk::superposition::backward::op, args, call);
}

dk_status dk_superposition_backward_plan(const dk_superposition_backward_args* args,
                                         const dk_call* call, dk_plan* plan) {
  return plan_op<dk::superposition::backward::validate>(dk::superposition::backward::op, args, call,
                                                        plan);
}
