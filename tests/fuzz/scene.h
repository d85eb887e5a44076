// One call and all that it points to. A recipe describes a valid one, which `mutate` may then
// spoil.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "choices.h"
#include "deltakern/deltakern.h"

namespace dk::fuzz {

using Integers = std::vector<int64_t>;
using Field = const dk_tensor*&;  // Of an argument struct.

// A tensor argument. It gets its memory only after the mutations, so that the memory fits the view.
struct Tensor {
  Tensor& when(bool condition) {
    *field = condition ? &view : nullptr;
    return *this;
  }
  [[nodiscard]] bool present() const { return *field != nullptr; }
  [[nodiscard]] Integers shape() const { return {view.shape, view.shape + view.ndim}; }

  // Tame values have a size of 1/4 to 1 times `scale`, and are exact in every dtype.
  Tensor& scaled(double factor) { return scale = factor, *this; }
  Tensor& one_sided(double factor) { return both_signs = false, scaled(factor); }
  // An output that the call reads as well, or writes only in part.
  Tensor& updated() { return has_values = true, *this; }
  // An output that kernels need not agree on.
  Tensor& opaque(bool condition = true) { return compared = !condition, *this; }
  // Becomes the same view as `other`.
  void alias(Tensor& other);

  const dk_tensor** field = nullptr;
  dk_tensor view = {};
  bool written = false;
  bool has_values = true;  // Else it starts as NaN, and all of it must be written.
  bool compared = true;
  bool inspected = false;  // Validation reads it, so even a plan needs its memory.
  bool both_signs = true;
  double scale = 1;
  // Overrides the value at a row-major index.
  std::function<std::optional<int64_t>(int64_t index)> integer_at;

  Tensor* host = nullptr;  // Shares this one's memory, `shift` bytes on from its first element.
  int64_t shift = 0;       // Without a host: unused bytes in front.
  bool lacks_data = false;
  bool unreachable = false;  // Its byte_offset leads out of any memory.
};

// What is called.
struct Subject {
  const char* op = nullptr;  // Whose kernels `dk_call.kernel` may name.
  std::function<dk_status(const dk_call*)> run;
  std::function<dk_status(const dk_call*, dk_plan*)> plan;  // Optional.
  // Optional: makes the objects that `run` needs, once the tensors have their memory.
  std::function<dk_status()> prepare;
  std::shared_ptr<dk_state> state;  // Its two tensors count as outputs. It lends a workspace.
  std::shared_ptr<dk_layer> layer;
};

class Scene {
 public:
  explicit Scene(Choices& choices);

  // Sizes share a budget for their product, which bounds the work of a call.
  int64_t size();
  int64_t size_or_zero() { return choose.one_in(24) ? 0 : size(); }
  int64_t few(int64_t most);
  dk_dtype any_dtype();

  // Zeroed, and at times as long as a later version's.
  template <class Struct>
  Struct& make() {
    const bool longer = choose.one_in(16);
    std::vector<uint64_t>& words = structs.emplace_back(sizeof(Struct) / 8 + (longer ? 1 : 0));
    words[0] = words.size() * 8;
    if (longer) option(words.back(), 0);
    return *reinterpret_cast<Struct*>(words.data());
  }

  // A dtype of 0 is any floating one.
  Tensor& input(Field field, const Integers& shape, dk_dtype type = 0);
  Tensor& output(Field field, const Integers& shape, dk_dtype type = 0);
  Tensor& indices(Field field, const Integers& shape, const Integers& values);
  // An output with the shape of the tensor in `source`, present if that is.
  Tensor& gradient(Field field, Field source, dk_dtype type = 0);
  Tensor& optional_gradient(Field field, Field source);
  Tensor& of(Field field);

  template <class T, class Value>
  T option(T& field, Value value) {
    options.emplace_back(&field);
    return field = static_cast<T>(value);
  }
  void number(const double*& field, double value, bool present);
  template <class Struct>
  void link(const Struct*& field, const Struct& target, bool present = true) {
    field = present ? &target : nullptr;
    toggles.emplace_back([&field, &target] { field = field == nullptr ? &target : nullptr; });
  }

  template <class Args>
  void call(const char* op, dk_status (*run)(const Args*, const dk_call*),
            dk_status (*plan)(const Args*, const dk_call*, dk_plan*), const Args& args) {
    subject = {op, std::bind_front(run, &args), std::bind_front(plan, &args)};
  }

  Choices& choose;
  const dk_dtype dtype;   // Of the main inputs.
  const bool extreme;     // Sizes may be huge, so the call is only planned.
  const bool wild;        // Floating values are any bits.
  bool valid = !extreme;  // The library must accept the call.
  bool tame = !wild;      // Kernels must agree on it.
  Subject subject;

  std::deque<Tensor> tensors;
  std::deque<std::vector<uint64_t>> structs;
  std::vector<std::variant<int32_t*, int64_t*, uint64_t*, double*>> options;
  std::vector<std::function<void()>> toggles;

 private:
  int64_t spend(int64_t size);
  void lay_out(Tensor& tensor);
  Tensor& add(Field field, const Integers& shape, dk_dtype type, Tensor role);

  const bool dense_;
  int64_t budget_;
  std::deque<double> numbers_;
};

// Changes one tensor, index, option, pointer or struct size.
void mutate(Scene& scene);

// The largest power of two that keeps a tame vector of this size within the unit ball.
double unit_scale(int64_t size);

}  // namespace dk::fuzz
