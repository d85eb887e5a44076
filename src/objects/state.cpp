// Makes, describes and resets a state.
#include "objects/state.h"

#include <array>
#include <utility>

#include "abi/platforms.h"
#include "abi/status.h"
#include "core/arguments.h"
#include "core/describe.h"

namespace dk::objects {
namespace {

std::array<int64_t, 5> head_sizes(const dk_state_config& config) {
  return {config.key_heads, config.value_heads, config.key_dim, config.value_dim,
          config.conv_width};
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

dk_status dk_state_reset(dk_state* state, void* stream) {
  return guard("state_reset", [&] {
    const dk::abi::DeviceScope scope(required("state", state).config.device);  // Both or neither.
    state->recurrent.clear(stream);
    state->history.clear(stream);
    state->offset = 0;
  });
}

dk_status dk_state_get_tensors(const dk_state* state, dk_tensor* recurrent, dk_tensor* history) {
  return guard("state_get_tensors", [&] {
    required("history", history);
    required("recurrent", recurrent) = required("state", state).recurrent.view();
    *history = state->history.view();
  });
}
