#include "objects/state.h"

#include <array>
#include <bit>
#include <utility>

#include "abi/platforms.h"
#include "abi/status.h"
#include "core/arguments.h"
#include "core/describe.h"

namespace dk::objects {
namespace {

// Enough for decode. A model has a state for each layer, so they do not keep a prefill's.
constexpr size_t kLargestKeptWorkspace = size_t{4} << 20U;
constexpr const char* kBesideState = "beside a state object";

std::array<int64_t, 5> head_sizes(const dk_state_config& config) {
  return {config.key_heads, config.value_heads, config.key_dim, config.value_dim,
          config.conv_width};
}

void check_offset(int64_t offset) {
  if (offset < 0) fail(DK_ERROR_VALUE, "offset: expected 0 or more, got ", offset);
}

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

void transfer(const dk_state& state, const dk_tensor* recurrent, const dk_tensor* history,
              Transfer::Direction direction, void* stream) {
  require("recurrent", recurrent);
  require("history", history);
  Arguments arguments;
  const auto check = [&](const char* name, const dk_tensor* tensor, const Expected& expected) {
    View<4> unused;
    direction == Transfer::Direction::kIn ? arguments.input(unused, name, tensor, expected)
                                          : arguments.output(unused, name, tensor, expected);
  };
  const int64_t* sizes = state.recurrent.view().shape;
  check("recurrent", recurrent,
        {kFloating,
         state.config.state_layout == DK_STATE_VK ? "B, Hv, V, K" : "B, Hv, K, V",
         {sizes[0], sizes[1], sizes[2], sizes[3]}});
  sizes = state.history.view().shape;
  check("history", history, {kFloating, "B, C, W - 1", {sizes[0], sizes[1], sizes[2]}});
  const Transfer first("recurrent", *recurrent, direction, state.recurrent.view());
  const Transfer second("history", *history, direction, state.history.view());
  first.run(stream);
  second.run(stream);
}

// From a state on the same device. WebGPU drops both copies if it has no memory for the second.
void copy_within_device(const dk_state& to, const dk_state& from, void* stream) {
  const abi::DeviceScope scope(to.config.device);
  transfer(to, from.recurrent.get(), from.history.get(), Transfer::Direction::kIn, stream);
}

// An upload to WebGPU needs memory and cannot be taken back, so there it goes to a spare state.
void take_contents(const dk_state& state, const dk_tensor* recurrent, const dk_tensor* history,
                   void* stream) {
  if (state.config.device.type != DK_DEVICE_WEBGPU) {
    return transfer(state, recurrent, history, Transfer::Direction::kIn, stream);
  }
  const dk_state spare(state.config);
  transfer(spare, recurrent, history, Transfer::Direction::kIn, stream);
  copy_within_device(state, spare, stream);
}

}  // namespace

int64_t checked_channels(const dk_state_config& config) {
  const std::array sizes = head_sizes(config);
  for (const int64_t size : sizes) {
    if (size >= 1) continue;
    fail(DK_ERROR_SHAPE, "config: expected Hk, Hv, K, V and W of 1 or more, got ",
         describe_list(sizes));
  }
  if (config.value_heads % config.key_heads != 0) {
    fail(DK_ERROR_SHAPE, "config.key_heads: expected an Hk that divides Hv = ", config.value_heads,
         ", got ", config.key_heads);
  }
  if (config.batch < 1) {
    fail(DK_ERROR_SHAPE, "config.batch: expected 1 or more, got ", config.batch);
  }
  check_element_count(
      "config", std::array{config.batch, config.value_heads, config.key_dim, config.value_dim});
  const int64_t channels =
      2 * config.key_heads * config.key_dim + config.value_heads * config.value_dim;
  check_element_count("config", std::array{config.batch, channels, config.conv_width});
  return channels;
}

void check_same_heads(const char* name, const dk_state_config& given, const char* source,
                      const dk_state_config& expected) {
  if (head_sizes(given) == head_sizes(expected)) return;
  fail(DK_ERROR_SHAPE, name, ": expected the Hk, Hv, K, V and W of ", source, ", ",
       describe_list(head_sizes(expected)), ", got ", describe_list(head_sizes(given)));
}

}  // namespace dk::objects

namespace objects = dk::objects;
using dk::required;
using dk::abi::guard;

dk_state::dk_state(const dk_state_config& given) : config(given) {
  const int64_t channels = objects::checked_channels(config);
  dk::check_enum("config.state_layout", config.state_layout, {"DK_STATE_KV", "DK_STATE_VK"});
  config.device = dk::usable_device("config.device", config.device);
  if (config.dtype == 0) config.dtype = DK_FLOAT32;
  const dk_tensor empty = {.device = config.device, .dtype = config.dtype, .ndim = 1};
  dk::View<1> unused;
  dk::Arguments().input(unused, "config.dtype", &empty, {dk::kFloating, "", {0}});

  std::array shape = {config.batch, config.value_heads, config.key_dim, config.value_dim};
  if (config.state_layout == DK_STATE_VK) std::swap(shape[2], shape[3]);
  recurrent = {config.device, config.dtype == DK_FLOAT64 ? DK_FLOAT64 : DK_FLOAT32, shape};
  history = {config.device, config.dtype, {config.batch, channels, config.conv_width - 1}};
  recurrent.clear(nullptr);
  history.clear(nullptr);
  dk::synchronize(config.device, nullptr);  // The first call may come on any stream.
}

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

dk_status dk_state_create(const dk_state_config* config, dk_state** state) {
  return guard("state_create", [&] {
    dk_state*& out = required("state", state);
    out = new dk_state(dk::read_struct("config", config));
  });
}

void dk_state_destroy(dk_state* state) { delete state; }

dk_status dk_state_get_config(const dk_state* state, dk_state_config* config) {
  return guard("state_get_config", [&] {
    dk::check_struct("config", config);
    dk::write_struct(required("state", state).config, config);
  });
}

dk_status dk_state_get_offset(const dk_state* state, int64_t* offset) {
  return guard("state_get_offset",
               [&] { required("offset", offset) = required("state", state).offset; });
}

dk_status dk_state_set_offset(dk_state* state, int64_t offset) {
  return guard("state_set_offset", [&] {
    objects::check_offset(offset);
    required("state", state).offset = offset;
  });
}

dk_status dk_state_reset(dk_state* state, void* stream) {
  return guard("state_reset", [&] {
    const dk::abi::DeviceScope scope(required("state", state).config.device);  // Both or neither.
    state->recurrent.clear(stream);
    state->history.clear(stream);
    state->offset = 0;
  });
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

dk_status dk_state_copy(dk_state* to, const dk_state* from, void* stream) {
  return guard("state_copy", [&] {
    const dk_state_config& expected = required("to", to).config;
    const dk_state_config& given = required("from", from).config;
    objects::check_same_heads("from", given, "to", expected);
    if (given.batch != expected.batch || given.state_layout != expected.state_layout) {
      dk::fail(DK_ERROR_SHAPE, "from: expected the batch and state_layout of to, ", expected.batch,
               " and ", expected.state_layout, ", got ", given.batch, " and ", given.state_layout);
    }
    if (given.dtype != expected.dtype) {
      dk::fail(DK_ERROR_DTYPE, "from: expected the dtype of to (",
               dk::describe_dtype(expected.dtype), "), got ", dk::describe_dtype(given.dtype));
    }
    if (given.device.type == expected.device.type && given.device.index == expected.device.index) {
      objects::copy_within_device(*to, *from, stream);
    } else {
      objects::take_contents(*to, from->recurrent.get(), from->history.get(), stream);
    }
    to->offset = from->offset;
  });
}

dk_status dk_state_get_tensors(const dk_state* state, dk_tensor* recurrent, dk_tensor* history) {
  return guard("state_get_tensors", [&] {
    required("history", history);
    required("recurrent", recurrent) = required("state", state).recurrent.view();
    *history = state->history.view();
  });
}

dk_status dk_state_export(const dk_state* state, const dk_tensor* recurrent,
                          const dk_tensor* history, void* stream) {
  return guard("state_export", [&] {
    objects::transfer(required("state", state), recurrent, history, dk::Transfer::Direction::kOut,
                      stream);
  });
}

dk_status dk_state_import(dk_state* state, const dk_tensor* recurrent, const dk_tensor* history,
                          int64_t offset, void* stream) {
  return guard("state_import", [&] {
    objects::check_offset(offset);
    objects::take_contents(required("state", state), recurrent, history, stream);
    state->offset = offset;
  });
}
