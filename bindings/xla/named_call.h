// A call whose arguments come by name, as the attributes of an XLA custom call do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>

#include "common/call.h"

namespace dk::xla {

struct Refusal : std::runtime_error {
  Refusal(dk_status code, const std::string& message) : std::runtime_error(message), status(code) {}

  dk_status status;
};

// Throws the thread's last error as a Refusal.
void check(dk_status status);

struct Argument {
  std::string_view name;
  std::variant<bool, int64_t, double, std::string_view, dk_tensor> value;
  bool used = false;
};

// Gives a tensor the strides of row-major memory.
void make_dense(dk_tensor& tensor);
size_t dense_bytes(const dk_tensor& tensor);

// Takes the op, and a dk_call with the back end, the kernel and the flags that the arguments give.
using Action = std::function<void(const bindings::EntryPoints& op, dk_call& call)>;

// Fills the struct of the op that the argument "op" names, and hands it to `action`. Beside the
// op's own arguments, there may be "backend" and "invariant". They must be sorted by name.
void call_by_name(std::span<Argument> arguments, const Action& action);

// Whether this thread is within `call_by_name`, where there are no Python tensors to be had.
bool is_calling();

}  // namespace dk::xla
