#include "xla/named_call.h"

#include <algorithm>
#include <array>

namespace dk::xla {
namespace {

bool& calling() {
  thread_local bool inside = false;
  return inside;
}

std::string describe(const Argument* argument) {
  if (argument == nullptr) return "none";
  if (const auto* text = std::get_if<std::string_view>(&argument->value)) {
    return std::string("'").append(*text).append("'");
  }
  constexpr std::array kKinds = {"a bool", "an integer", "a float", "a string", "an array"};
  return kKinds.at(argument->value.index());
}

class NamedCall final : public bindings::Call {
 public:
  NamedCall(std::span<Argument> arguments, const Action& action)
      : arguments_(arguments), action_(action) {
    calling() = true;
  }
  ~NamedCall() override { calling() = false; }

  void read_and_run() {
    op_ = text("op");
    const auto ops = bindings::ops();
    const auto op = std::ranges::find_if(ops, [&](const auto& row) { return op_ == row.name; });
    if (op == ops.end()) refuse(DK_ERROR_VALUE, "op", "one that this library has");
    op->read_and_run(*this);
  }

  const dk_tensor* tensor(const char* name) override {
    return optional<dk_tensor>(name, "an array");
  }

  const double* number(const char* name) override {
    if (Argument* argument = find(name)) {
      if (const auto* whole = std::get_if<int64_t>(&argument->value)) {
        argument->value = static_cast<double>(*whole);
      }
    }
    return optional<double>(name, "a number");
  }

  int64_t integer(const char* name) override { return required<int64_t>(name, "an integer"); }
  bool flag(const char* name) override { return required<bool>(name, "True or False"); }

  int32_t choice(const char* name, std::initializer_list<const char*> values) override {
    const Argument* argument = find(name);
    const auto* given = argument ? std::get_if<std::string_view>(&argument->value) : nullptr;
    int32_t index = 0;
    for (const char* value : values) {
      if (given != nullptr && *given == value) return index;
      ++index;
    }
    refuse(DK_ERROR_VALUE, name, one_of(values));
  }

  void skip(const char* name) override { find(name); }

 private:
  void run(const bindings::EntryPoints& op) override {
    const std::string kernel = text("kernel");
    const std::string backend = text("backend");
    const bool* invariant = optional<bool>("invariant", "True or False");
    const dk_tensor* error_flag = tensor("error_flag");
    dk_call call = {
        .struct_size = sizeof(dk_call),
        .backend = find("backend") != nullptr ? backend.c_str() : nullptr,
        .kernel = find("kernel") != nullptr ? kernel.c_str() : nullptr,
        .error_flag = error_flag != nullptr ? static_cast<int32_t*>(error_flag->data) : nullptr,
        .flags = invariant != nullptr && *invariant ? uint64_t{DK_CALL_INVARIANT} : 0};
    for (const Argument& argument : arguments_) {
      if (!argument.used) refuse(DK_ERROR_VALUE, argument.name, "none");
    }
    action_(op, call);
  }

  Argument* find(std::string_view name) {
    const auto found = std::ranges::lower_bound(arguments_, name, {}, &Argument::name);
    if (found == arguments_.end() || found->name != name) return nullptr;
    found->used = true;
    return &*found;
  }

  template <class T>
  const T* optional(const char* name, const char* expected) {
    const Argument* argument = find(name);
    if (argument == nullptr) return nullptr;
    const T* value = std::get_if<T>(&argument->value);
    if (value == nullptr) refuse(DK_ERROR_DTYPE, name, expected);
    return value;
  }

  template <class T>
  T required(const char* name, const char* expected) {
    const T* value = optional<T>(name, expected);
    if (value == nullptr) refuse(DK_ERROR_DTYPE, name, expected);
    return *value;
  }

  std::string text(const char* name) {
    const auto* value = optional<std::string_view>(name, "a name");
    return value != nullptr ? std::string(*value) : "";
  }

  [[noreturn]] void refuse(dk_status status, std::string_view name, const std::string& expected) {
    throw Refusal(status, op_ + ": " + std::string(name) + ": expected " + expected + ", got " +
                              describe(find(name)));
  }

  std::span<Argument> arguments_;
  const Action& action_;
  std::string op_;
};

}  // namespace

void check(dk_status status) {
  if (status != DK_OK) throw Refusal(status, dk_last_error());
}

void make_dense(dk_tensor& tensor) {
  uint64_t stride = 1;  // May wrap; an op then refuses the shape.
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(tensor.shape[axis]);
  }
}

size_t dense_bytes(const dk_tensor& tensor) {
  size_t bytes = 4;
  if (tensor.dtype == DK_BOOL) bytes = 1;
  if (tensor.dtype == DK_BFLOAT16 || tensor.dtype == DK_FLOAT16) bytes = 2;
  if (tensor.dtype == DK_FLOAT64 || tensor.dtype == DK_INT64) bytes = 8;
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= static_cast<size_t>(tensor.shape[axis]);
  return bytes;
}

void call_by_name(std::span<Argument> arguments, const Action& action) {
  NamedCall(arguments, action).read_and_run();
}

bool is_calling() { return calling(); }

}  // namespace dk::xla
