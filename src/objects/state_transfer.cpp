// Moves a state's contents and offset in and out.
#include "abi/platforms.h"
#include "abi/status.h"
#include "core/arguments.h"
#include "core/describe.h"
#include "objects/state.h"

namespace dk::objects {
namespace {

void check_offset(int64_t offset) {
  if (offset < 0) fail(DK_ERROR_VALUE, "offset: expected 0 or more, got ", offset);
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
}  // namespace dk::objects

namespace objects = dk::objects;
using dk::required;
using dk::abi::guard;

dk_status dk_state_set_offset(dk_state* state, int64_t offset) {
  return guard("state_set_offset", [&] {
    objects::check_offset(offset);
    required("state", state).offset = offset;
  });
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
