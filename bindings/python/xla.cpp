// What deltakern.jax needs: XLA's handlers, and a plan for arrays that do not exist yet.
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "xla/handler.h"
#include "xla/named_call.h"

namespace dk::python {
namespace {

std::string_view as_text(nb::handle text) { return {nb::borrow<nb::str>(text).c_str()}; }

// Stands in for arrays. Validation reads indices on the host, so they get values that always pass.
class Placeholders {
 public:
  explicit Placeholders(dk_device device) : device_(device) {}

  // `outline` is a dk_dtype and then the sizes.
  dk_tensor make(std::string_view name, const nb::tuple& outline) {
    dk_tensor tensor = {.device = device_,
                        .dtype = nb::cast<dk_dtype>(outline[0]),
                        .ndim = static_cast<int32_t>(outline.size()) - 1};
    if (tensor.ndim > DK_MAX_DIMS) throw nb::value_error("expected fewer axes");
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      tensor.shape[axis] = nb::cast<int64_t>(outline[axis + 1]);
    }
    if (device_.type == DK_DEVICE_CPU && name.ends_with("slots")) {
      tensor.data = &padding_slot_;  // With strides of 0.
      return tensor;
    }
    xla::make_dense(tensor);
    // Pages that are never written take no memory, and read as zeros.
    const size_t bytes = xla::dense_bytes(tensor) + 1;
    tensor.data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (tensor.data == MAP_FAILED) {
      raise(DK_ERROR_MEMORY, std::string(name) + ": an array larger than the address space");
    }
    const std::shared_ptr<void> mapping(tensor.data, [bytes](void* at) { munmap(at, bytes); });
    mappings_.push_back(mapping);
    return tensor;
  }

 private:
  dk_device device_;
  int64_t padding_slot_ = -1;
  std::vector<std::shared_ptr<void>> mappings_;
};

// _native.pyi describes it.
nb::tuple rehearse(const nb::dict& given, const nb::dict& aliases, int cuda_device) {
  Placeholders placeholders(cuda_device < 0 ? dk_device{DK_DEVICE_CPU, 0}
                                            : dk_device{DK_DEVICE_CUDA, cuda_device});
  std::vector<xla::Argument> arguments;
  for (const auto [key, value] : given) {
    xla::Argument& argument = arguments.emplace_back(xla::Argument{as_text(key), false});
    if (nb::isinstance<nb::tuple>(value)) {
      argument.value = placeholders.make(argument.name, nb::borrow<nb::tuple>(value));
    } else if (nb::isinstance<nb::str>(value)) {
      argument.value = as_text(value);
    } else if (nb::isinstance<nb::bool_>(value)) {
      argument.value = nb::cast<bool>(value);
    } else if (nb::isinstance<nb::int_>(value)) {
      argument.value = nb::cast<int64_t>(value);
    } else {
      argument.value = nb::cast<double>(value);
    }
  }
  for (const auto [alias, name] : aliases) {
    const auto source = std::ranges::find(arguments, as_text(name), &xla::Argument::name);
    if (source == arguments.end()) throw nb::key_error("an alias of no argument");
    arguments.push_back({as_text(alias), source->value});
  }
  std::ranges::sort(arguments, {}, &xla::Argument::name);

  dk_plan plan = {.struct_size = sizeof(dk_plan)};
  try {
    xla::call_by_name(arguments, [&](const bindings::EntryPoints& op, const dk_call& call) {
      xla::check(op.plan(op.args, &call, &plan));
    });
  } catch (const xla::Refusal& refusal) {
    raise(refusal.status, refusal.what());
  }
  return nb::make_tuple(plan.kernel, plan.workspace_bytes, plan.declined);
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("rehearse", rehearse);
  nb::dict handlers;
#ifdef DK_WITH_XLA
  handlers["cpu"] = nb::capsule(xla::cpu_handler());
  handlers["cuda"] = nb::capsule(xla::cuda_handler());
#endif
  module.attr("XLA_HANDLERS") = handlers;
  module.attr("WORKSPACE_ALIGNMENT") = int{DK_WORKSPACE_ALIGNMENT};
  nb::dict dtypes;
  dtypes["float32"] = int{DK_FLOAT32};
  dtypes["bfloat16"] = int{DK_BFLOAT16};
  dtypes["float16"] = int{DK_FLOAT16};
  dtypes["float64"] = int{DK_FLOAT64};
  dtypes["int32"] = int{DK_INT32};
  dtypes["int64"] = int{DK_INT64};
  dtypes["uint32"] = int{DK_UINT32};
  dtypes["bool"] = int{DK_BOOL};
  module.attr("DTYPES") = dtypes;
}

}  // namespace dk::python
