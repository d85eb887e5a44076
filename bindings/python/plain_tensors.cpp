// Tells whether torch tensors are no more than their memory. DLPack does not say, and asking from
// Python would be the largest cost of a decode step.
#include <utility>

#include "bindings.h"

namespace dk::python {
namespace {

constexpr int kSpecial = 0;
constexpr int kInference = 1;
constexpr int kTraining = 2;

class PlainTensors {
 public:
  PlainTensors(nb::object tensor_type, nb::object parameter_type, nb::object strided)
      : tensor_type_(std::move(tensor_type)),
        parameter_type_(std::move(parameter_type)),
        strided_(std::move(strided)),
        requires_grad_(tensor_type_.attr("requires_grad")),
        layout_(tensor_type_.attr("layout")),
        is_nested_(tensor_type_.attr("is_nested")),
        is_meta_(tensor_type_.attr("is_meta")),
        is_neg_(tensor_type_.attr("is_neg")) {}

  // _native.pyi describes the answers.
  [[nodiscard]] int classify(const nb::tuple& inputs, const nb::tuple& outputs,
                             bool wants_gradients) const {
    bool recorded = false;
    bool writes = false;
    for (const nb::handle tensor : inputs) {
      if (tensor.is_none()) continue;
      if (!is_plain(tensor)) return kSpecial;
      recorded = recorded || (wants_gradients && read(requires_grad_, tensor).is(Py_True));
    }
    for (const nb::handle tensor : outputs) {
      if (tensor.is_none()) continue;
      if (!is_among(inputs, tensor) && !is_plain(tensor)) return kSpecial;
      if (wants_gradients && read(requires_grad_, tensor).is(Py_True)) return kSpecial;
      writes = true;
    }
    // Any other tensor without memory is refused by name when the call reads it.
    const nb::object first = inputs[0];
    if (!first.is_none() && read(is_meta_, first).is(Py_True)) return kSpecial;
    if (!recorded) return kInference;
    return writes ? kSpecial : kTraining;
  }

 private:
  static bool is_among(const nb::tuple& tensors, nb::handle tensor) {
    for (const nb::handle other : tensors) {
      if (other.is(tensor)) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_plain(nb::handle tensor) const {
    if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return false;
    if (!read(layout_, tensor).is(strided_) || read(is_nested_, tensor).is(Py_True)) return false;
    return !checked(PyObject_CallOneArg(is_neg_.ptr(), tensor.ptr())).is(Py_True);
  }

  // An attribute through its descriptor, which saves looking the name up.
  static nb::object read(nb::handle descriptor, nb::handle tensor) {
    const descrgetfunc get = Py_TYPE(descriptor.ptr())->tp_descr_get;
    if (get == nullptr) throw nb::type_error("expected the tensor type to have descriptors");
    return checked(get(descriptor.ptr(), tensor.ptr(), nullptr));
  }

  nb::object tensor_type_, parameter_type_, strided_;
  nb::object requires_grad_, layout_, is_nested_, is_meta_, is_neg_;
};

}  // namespace

void bind_plain_tensors(nb::module_& module) {
  nb::class_<PlainTensors>(module, "PlainTensors")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def("classify", &PlainTensors::classify);
  module.attr("INFERENCE") = kInference;
  module.attr("TRAINING") = kTraining;
}

}  // namespace dk::python
