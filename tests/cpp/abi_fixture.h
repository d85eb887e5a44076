// Tensors with literal contents, for tests that work on the ABI's structs field by field.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "deltakern/deltakern.hpp"

namespace dk::abi_test {

using deltakern::make;
using Shape = std::vector<int64_t>;
using Values = std::vector<double>;

// Owns float64 and int64 host tensors, and starts each test from the default settings.
class AbiFixture : public testing::Test {
 protected:
  static constexpr double kFill = 0.25;

  void SetUp() override {
    dk_set_backend("auto");
    dk_set_strict(0);
    dk_set_profiling(0);
    dk_reset_counters();
    dk_reset_fallbacks();
    dk_set_warning_handler(
        [](void* self, const char* text) {
          static_cast<AbiFixture*>(self)->warnings_.emplace_back(text);
        },
        this);
  }

  void TearDown() override {
    dk_set_backend(nullptr);
    dk_set_strict(-1);
    dk_set_profiling(0);
    dk_reset_fallbacks();
    dk_set_warning_handler(nullptr, nullptr);
  }

  // Elements that `values` leaves out are kFill.
  dk_tensor* reals(const Shape& shape, Values values = {}) {
    size_t count = 1;
    for (const int64_t size : shape) count *= size;
    values.resize(count, kFill);
    const double* data = reals_.emplace_back(std::move(values)).data();
    return &tensors_.emplace_back(deltakern::tensor(data, DK_FLOAT64, shape));
  }

  dk_tensor* indices(const std::vector<int64_t>& values, Shape shape = {}) {
    if (shape.empty()) shape = {static_cast<int64_t>(values.size())};
    const int64_t* data = indices_.emplace_back(values).data();
    return &tensors_.emplace_back(deltakern::tensor(data, DK_INT64, shape));
  }

  // Another view of a tensor's memory, starting `offset` elements in.
  dk_tensor* view(const dk_tensor* base, int64_t offset, const Shape& shape,
                  const Shape& strides = {}) {
    dk_tensor& tensor =
        tensors_.emplace_back(deltakern::tensor(base->data, base->dtype, shape, {}, strides));
    tensor.byte_offset = offset * 8;
    return &tensor;
  }

  // The fixture owns every tensor that the arguments point to.
  static dk_tensor& edit(const dk_tensor* tensor) { return *const_cast<dk_tensor*>(tensor); }

  // All of the memory that `tensor` was made over.
  [[nodiscard]] Values contents(const dk_tensor* tensor) const {
    for (const Values& values : reals_) {
      if (values.data() == tensor->data) return values;
    }
    return {};
  }

  // Claims another device, as float32, for tests in which no kernel reads the data.
  void relabel_tensors(dk_device device) {
    for (dk_tensor& tensor : tensors_) {
      tensor.device = device;
      if (tensor.dtype == DK_FLOAT64) tensor.dtype = DK_FLOAT32;
    }
  }

  // `action` fails with `status` and a message that has `text`, and changes no tensor.
  template <class Action>
  testing::AssertionResult fails(Action action, dk_status status, const std::string& text) {
    const std::deque<Values> before = reals_;
    const dk_status got = action();
    const std::string message = got == DK_OK ? "" : dk_last_error();
    if (got != status || message.find(text) == std::string::npos) {
      return testing::AssertionFailure() << "status " << got << ": " << message;
    }
    if (reals_ != before) return testing::AssertionFailure() << "a tensor changed: " << message;
    return testing::AssertionSuccess();
  }

  // B = 1, T = 3, D = 1: y is {1, 12, 23}.
  dk_causal_conv_args small_conv() {
    auto args = make<dk_causal_conv_args>();
    args.x = reals({1, 3, 1}, {1, 2, 3});
    args.weight = reals({1, 2}, {10, 1});
    args.y = reals({1, 3, 1});
    return args;
  }

  std::vector<std::string> warnings_;

 private:
  std::deque<Values> reals_;
  std::deque<std::vector<int64_t>> indices_;
  std::deque<dk_tensor> tensors_;
};

// Sets an environment variable for a scope.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value, 1);
  }
  ~ScopedVariable() { previous_.empty() ? unsetenv(name_) : setenv(name_, previous_.c_str(), 1); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::string previous_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace dk::abi_test
