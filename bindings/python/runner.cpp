// Runs an op on torch's plain tensors: makes its new results, calls it, and marks what it wrote.
// In Python, these loops would cost a decode step more than all of the library's checks.
#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings.h"
#include "call.h"

namespace dk::python {
namespace {

// Borrowed references.
class ArgumentList {
 public:
  void add(nb::handle item) { items_.at(count_++) = item.ptr(); }
  [[nodiscard]] Arguments items() const { return {items_.data(), count_}; }

 private:
  std::array<PyObject*, kMostArguments> items_;  // Left unset past `count_`.
  size_t count_ = 0;
};

class Maker {
 public:
  explicit Maker(const nb::tuple& fields)
      : result_(nb::cast<Py_ssize_t>(fields[0])), function_(fields[1]) {
    for (const nb::handle position : fields[2]) positions_.push_back(nb::cast<size_t>(position));
  }

  void make_if_new(const ArgumentList& arguments, nb::handle is_new, nb::list& outputs) const {
    if (!nb::bool_(checked(PySequence_GetItem(is_new.ptr(), result_)))) return;
    ArgumentList picked;
    for (const size_t position : positions_) picked.add(item(arguments.items(), position));
    const Arguments items = picked.items();
    outputs[result_] =
        checked(PyObject_Vectorcall(function_.ptr(), items.data(), items.size(), nullptr));
  }

 private:
  Py_ssize_t result_;
  nb::object function_;
  std::vector<size_t> positions_;
};

const bindings::Op& find_op(std::string_view name) {
  const auto found = std::ranges::find(bindings::ops(), name, &bindings::Op::name);
  if (found == bindings::ops().end()) throw nb::key_error("expected the name of an op");
  return *found;
}

// _native.pyi describes the arguments.
class Runner {
 public:
  Runner(const char* op, const nb::tuple& makers, nb::object mark_written)
      : op_(find_op(op)), mark_written_(std::move(mark_written)) {
    for (const nb::handle maker : makers) makers_.emplace_back(nb::cast<nb::tuple>(maker));
  }

  nb::list run(Framework& framework, const nb::tuple& inputs, const nb::tuple& options,
               nb::handle is_new, const nb::tuple& given, nb::handle kernel, nb::handle backend) {
    ArgumentList arguments;
    for (const nb::handle input : inputs) arguments.add(input);
    for (const nb::handle option : options) arguments.add(option);
    nb::list outputs(static_cast<nb::handle>(given));
    for (const Maker& maker : makers_) maker.make_if_new(arguments, is_new, outputs);
    for (const nb::handle output : outputs) arguments.add(output);
    arguments.add(kernel);
    op_.call(framework, arguments.items(), backend);

    nb::list written;
    for (const nb::handle tensor : given) {
      if (!tensor.is_none()) written.append(tensor);
    }
    if (written.size() != 0) mark_written_(written);
    issue_warnings();
    return outputs;
  }

 private:
  BoundOp op_;
  std::vector<Maker> makers_;
  nb::object mark_written_;
};

}  // namespace

void bind_runner(nb::module_& module) {
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const char*, nb::tuple, nb::object>())
      .def("run", &Runner::run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none());
}

}  // namespace dk::python
