// Runs an op on a state's own tensors.
#include <bit>

#include "abi/status.h"
#include "core/arguments.h"
#include "objects/state.h"

namespace dk::objects {
namespace {

// Enough for decode. A model has a state for each layer, so they do not keep a prefill's.
constexpr size_t kLargestKeptWorkspace = size_t{4} << 20U;
constexpr const char* kBesideState = "beside a state object";

// Sets an option that the state decides.
template <class T>
void adopt(const char* name, T& option, T own) {
  if (option != 0 && option != own) {
    fail(DK_ERROR_VALUE, name, ": expected 0 or the state's ", own, ", got ", option);
  }
  option = own;
}

template <class Args>
void forbid_own_sequences(const Args& args) {
  forbid("cu_seqlens", args.cu_seqlens != nullptr, kBesideState);
  forbid("slots", args.slots != nullptr, kBesideState);
}

template <class Args>
void attach_in_place(Args& args, const Array& own) {
  forbid_own_sequences(args);
  forbid("initial_state", args.initial_state != nullptr, kBesideState);
  forbid("final_state", args.final_state != nullptr, kBesideState);
  args.initial_state = args.final_state = own.get();
}

// What a call adds to the offset. The op refuses a tensor that has no such axis.
int64_t tokens_of(const dk_tensor* tensor) {
  return tensor != nullptr && tensor->ndim > 1 && tensor->shape[1] > 0 ? tensor->shape[1] : 0;
}
int64_t tokens_of(const dk_causal_conv_args& /*args*/) { return 0; }
int64_t tokens_of(const dk_delta_rule_args& args) { return tokens_of(args.q); }
int64_t tokens_of(const dk_mixer_args& args) { return tokens_of(args.qkv); }

template <class Args>
Args attached(const dk_state* state, const Args* given) {
  Args args = read_struct("args", given);
  required("state", state).attach(args);
  return args;
}

template <auto kRun, auto kPlan, class Args>
dk_status advance(const char* subject, dk_state* state, const Args* given, const dk_call* options) {
  return abi::guard(subject, [&] {
    const Args args = attached(state, given);
    const int64_t offset = state->offset_after(tokens_of(args));
    dk_call call = read_call(options);
    const bool lends = call.workspace == nullptr;
    // Most calls fit what the state has kept, or need nothing, and so are never planned.
    Block borrowed = lends ? state->lend_workspace(0, call) : Block();
    dk_status status = kRun(&args, &call);
    if (status == DK_ERROR_WORKSPACE && lends) {
      dk_plan plan = {sizeof(dk_plan)};
      check_status(kPlan(&args, &call, &plan));
      borrowed = state->lend_workspace(plan.workspace_bytes, call);
      status = kRun(&args, &call);
    }
    check_status(status);
    state->offset = offset;
  });
}

template <auto kPlan, class Args>
dk_status plan_advance(const char* subject, const dk_state* state, const Args* given,
                       const dk_call* call, dk_plan* plan) {
  return abi::guard(subject, [&] {
    const Args args = attached(state, given);
    check_status(kPlan(&args, call, plan));
  });
}

}  // namespace
}  // namespace dk::objects

namespace objects = dk::objects;

int64_t dk_state::offset_after(int64_t tokens) const {
  int64_t sum = 0;
  if (!__builtin_add_overflow(offset, tokens, &sum)) return sum;
  dk::fail(DK_ERROR_VALUE, "offset: expected a count that does not overflow, got ", offset, " and ",
           tokens, " more tokens");
}

dk::Block dk_state::lend_workspace(size_t bytes, dk_call& call) {
  dk::Block large;
  if (bytes > objects::kLargestKeptWorkspace) {
    large = {config.device, bytes};
  } else if (bytes > (workspaces.empty() ? 0 : workspaces.back().size())) {
    workspaces.emplace_back(config.device, std::bit_ceil(bytes));
  }
  const dk::Block& block = large.size() > 0 || workspaces.empty() ? large : workspaces.back();
  call.workspace = block.data();
  call.workspace_bytes = block.size();
  return large;
}

void dk_state::attach(dk_causal_conv_args& args) const {
  dk::forbid("ring_positions", args.ring_positions != nullptr, objects::kBesideState);
  objects::attach_in_place(args, history);
}

void dk_state::attach(dk_delta_rule_args& args) const {
  objects::adopt("state_layout", args.state_layout, config.state_layout);
  objects::attach_in_place(args, recurrent);
}

void dk_state::attach(dk_mixer_args& args) const {
  objects::forbid_own_sequences(args);
  dk::forbid("state", args.state != nullptr, objects::kBesideState);
  dk::forbid("conv_state", args.conv_state != nullptr, objects::kBesideState);
  dk::forbid("journal", args.journal != nullptr, objects::kBesideState);
  dk::forbid("token_slots", args.token_slots != nullptr, objects::kBesideState);
  objects::adopt("state_layout", args.state_layout, config.state_layout);
  objects::adopt("key_heads", args.key_heads, config.key_heads);
  args.state = recurrent.get();
  args.conv_state = history.get();
}

dk_status dk_state_convolve(dk_state* state, const dk_causal_conv_args* args, const dk_call* call) {
  return objects::advance<dk_causal_conv, dk_causal_conv_plan>("state_convolve", state, args, call);
}

dk_status dk_state_convolve_plan(const dk_state* state, const dk_causal_conv_args* args,
                                 const dk_call* call, dk_plan* plan) {
  return objects::plan_advance<dk_causal_conv_plan>("state_convolve", state, args, call, plan);
}

dk_status dk_state_execute(dk_state* state, const dk_delta_rule_args* args, const dk_call* call) {
  return objects::advance<dk_delta_rule, dk_delta_rule_plan>("state_execute", state, args, call);
}

dk_status dk_state_execute_plan(const dk_state* state, const dk_delta_rule_args* args,
                                const dk_call* call, dk_plan* plan) {
  return objects::plan_advance<dk_delta_rule_plan>("state_execute", state, args, call, plan);
}

dk_status dk_state_mix(dk_state* state, const dk_mixer_args* args, const dk_call* call) {
  return objects::advance<dk_mixer, dk_mixer_plan>("state_mix", state, args, call);
}

dk_status dk_state_mix_plan(const dk_state* state, const dk_mixer_args* args, const dk_call* call,
                            dk_plan* plan) {
  return objects::plan_advance<dk_mixer_plan>("state_mix", state, args, call, plan);
}
