#include "call.h"

#include <atomic>
#include <cstring>
#include <memory>
#include <utility>

#include "tensor.h"

namespace dk::python {
namespace {

struct ThreadState {
  Call* call = nullptr;
  bool explaining = false;
};

ThreadState& thread_state() {
  thread_local ThreadState state;
  return state;
}

std::atomic<bool>& invariant_mode() {
  static std::atomic<bool> invariant = false;
  return invariant;
}

// Nullptr unless `value` is a string that C can hold.
const char* as_text(nb::handle value) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) PyErr_Clear();
  return text != nullptr && std::strlen(text) == static_cast<size_t>(size) ? text : nullptr;
}

[[noreturn]] void raise_plan(const char* op, const dk_plan& plan) {
  const nb::tuple fields = nb::make_tuple(op, plan.kernel, plan.workspace_bytes, plan.declined);
  const nb::object type = nb::module_::import_("deltakern._errors").attr("Planned");
  PyErr_SetObject(type.ptr(), fields.ptr());
  throw nb::python_error();
}

}  // namespace

void BoundOp::call(Framework& framework, Arguments arguments, nb::handle backend) const {
  const char* name = backend.is_none() ? nullptr : nb::cast<const char*>(backend);
  Call call(op_.name, framework, arguments, name, guess_);
  op_.read_and_run(call);
}

Call::Call(const char* op, Framework& framework, Arguments arguments, const char* backend,
           WorkspaceGuess& guess)
    : op_(op),
      framework_(framework),
      arguments_(arguments),
      backend_(backend),
      guess_(guess),
      outer_(std::exchange(thread_state().call, this)) {}

Call::~Call() { thread_state().call = outer_; }

nb::handle Call::next(const char* name) {
  const nb::handle value = item(arguments_, count_);
  names_.at(count_++) = name;
  return value;
}

// Refuses the argument that was read last.
void Call::refuse(dk_status status, const char* expected) const {
  const nb::handle value = arguments_[count_ - 1];
  raise(status, std::string(op_) + ": " + names_[count_ - 1] + ": expected " + expected + ", got " +
                    nb::repr(value).c_str());
}

const dk_tensor* Call::tensor(const char* name) {
  const nb::handle value = next(name);
  if (value.is_none()) return nullptr;
  DLTensor view;
  try {
    view = framework_.view(value, owners_);
  } catch (const nb::python_error& error) {
    const std::string reason = nb::str(error.value()).c_str();
    raise(DK_ERROR_DEVICE, std::string(op_) + ": " + name +
                               ": expected a tensor with memory on cpu or cuda, got one without: " +
                               reason.substr(0, reason.find('\n')));
  }
  dk_tensor& result = tensors_[count_ - 1];
  convert_tensor(op_, name, view, result);
  return &result;
}

const double* Call::number(const char* name) {
  const nb::handle value = next(name);
  if (value.is_none()) return nullptr;
  double& result = numbers_[count_ - 1];
  // A tensor would convert too, by a hidden synchronisation and without its gradient.
  const bool is_tensor = PyFloat_Check(value.ptr()) == 0 && nb::hasattr(value, "__dlpack__");
  if (is_tensor || !nb::try_cast(value, result)) refuse(DK_ERROR_DTYPE, "a number");
  return &result;
}

int64_t Call::integer(const char* name) {
  int64_t result = 0;
  if (!nb::try_cast(next(name), result)) refuse(DK_ERROR_DTYPE, "an integer");
  return result;
}

bool Call::flag(const char* name) {
  const nb::handle value = next(name);
  if (PyBool_Check(value.ptr()) == 0) refuse(DK_ERROR_DTYPE, "True or False");
  return value.ptr() == Py_True;
}

int32_t Call::choice(const char* name, std::initializer_list<const char*> values) {
  const char* text = as_text(next(name));
  int32_t index = 0;
  for (const char* value : values) {
    if (text != nullptr && std::strcmp(text, value) == 0) return index;
    ++index;
  }
  refuse(DK_ERROR_VALUE, one_of(values).c_str());
}

int32_t* Call::read_error_flag() {
  const dk_tensor* flag = tensor("error_flag");
  if (flag == nullptr) return nullptr;
  if (flag->dtype != DK_INT32) refuse(DK_ERROR_DTYPE, "an int32 tensor");
  if (flag->ndim > 1 || (flag->ndim == 1 && flag->shape[0] != 1)) {
    refuse(DK_ERROR_SHAPE, "shape [] or [1]");
  }
  const dk_device device = tensors_[0].device;
  if (flag->device.type != device.type || flag->device.index != device.index) {
    refuse(DK_ERROR_DEVICE, "the device of the other tensors");
  }
  return reinterpret_cast<int32_t*>(static_cast<char*>(flag->data) + flag->byte_offset);
}

const char* Call::read_kernel() {
  const nb::handle value = next("kernel");
  if (value.is_none()) return nullptr;
  const char* name = as_text(value);
  if (name == nullptr) refuse(DK_ERROR_DTYPE, "a kernel's name");
  return name;
}

dk_plan Call::plan(const EntryPoints& op, const dk_call& call) {
  dk_plan result = {.struct_size = sizeof(dk_plan)};
  conclude(op.plan(op.args, &call, &result));
  return result;
}

// The framework's allocator hands freed memory only to later work on the same stream, and keeps it
// for a graph that is being captured, so the workspace can go as soon as the call returns.
void Call::provide_workspace(const EntryPoints& op, dk_call& call) {
  const size_t bytes = plan(op, call).workspace_bytes;
  guess_.note(bytes != 0);
  if (bytes == 0) return;
  size_t space = bytes + DK_WORKSPACE_ALIGNMENT;
  const nb::object buffer = owners_.emplace_back(framework_.allocate(arguments_[0], space));
  const DLTensor view = framework_.view(buffer, owners_);
  void* start = static_cast<char*>(view.data) + view.byte_offset;
  call.workspace = std::align(DK_WORKSPACE_ALIGNMENT, bytes, start, space);
  call.workspace_bytes = bytes;
}

void Call::conclude(dk_status status) {
  if (exception_) std::rethrow_exception(exception_);
  check(status);
}

void Call::run(const EntryPoints& op) {
  // The first argument of every op is a required tensor, and tells the device.
  if (arguments_[0] == Py_None) {
    raise(DK_ERROR_VALUE, std::string(op_) + ": " + names_[0] + ": expected a tensor, got none");
  }
  dk_call call = {.struct_size = sizeof(dk_call), .backend = backend_};
  call.error_flag = read_error_flag();
  call.kernel = read_kernel();
  call.flags = get_invariant() ? DK_CALL_INVARIANT : 0;
  dk_thread_pool pool = {};
  const dk_device device = tensors_[0].device;
  if (device.type == DK_DEVICE_CPU && framework_.threads().pool(pool)) call.thread_pool = &pool;
  if (thread_state().explaining) raise_plan(op_, plan(op, call));

  // A plan also raises what a Python kernel's `supports` does, before any kernel writes.
  if (guess_.needed() || has_python_kernels()) provide_workspace(op, call);
  if (device.type == DK_DEVICE_CUDA) call.stream = framework_.current_stream(device.index);
  const auto launch = [&] {
    // Also on CUDA, where a launch blocks once the queue is full.
    const nb::gil_scoped_release unlocked;
    return op.run(op.args, &call);
  };
  dk_status status = launch();
  // The guess was wrong, or another thread changed the choice since the plan.
  for (int retries = 2; status == DK_ERROR_WORKSPACE && retries > 0; --retries) {
    provide_workspace(op, call);
    status = launch();
  }
  if (status == DK_OK && !exception_) return;
  const std::string message = dk_last_error();  // A warning filter could call the library.
  issue_warnings();
  if (exception_) std::rethrow_exception(exception_);
  raise(status, message);
}

Call& Call::current() { return *thread_state().call; }

nb::dict Call::arguments() const {
  nb::dict result;
  for (size_t i = 0; i < count_; ++i) result[names_[i]] = nb::handle(arguments_[i]);
  return result;
}

void Call::keep_exception() {
  if (!exception_) exception_ = std::current_exception();
}

const char* Call::keep_text(std::string text) {
  text_ = std::move(text);
  return text_.c_str();
}

void set_invariant(bool invariant) { invariant_mode() = invariant; }
bool get_invariant() { return invariant_mode(); }

bool set_explaining(bool explaining) {
  return std::exchange(thread_state().explaining, explaining);
}

bool get_explaining() { return thread_state().explaining; }

}  // namespace dk::python
