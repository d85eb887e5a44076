// The rows of an op: the kernels registered from outside, then the built-in ones.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "core/op.h"
#include "deltakern/runtime.h"

namespace dk {

// An op's rows at one moment, best first. It keeps its outside kernels alive.
class Rows {
 public:
  using List = std::vector<std::shared_ptr<Row>>;

  explicit Rows(const Op& op) : built_in_(op.built_in) {
    if (op.has_outside.load(std::memory_order_acquire)) hold_outside(op);
  }

  [[nodiscard]] size_t size() const { return outside_count_ + built_in_.size(); }
  Row& operator[](size_t i) const {
    return i < outside_count_ ? *(*outside_)[i] : *built_in_[i - outside_count_];
  }

  // nullptr if there is none.
  [[nodiscard]] Row* find(const char* name) const;
  // Separated by commas.
  [[nodiscard]] std::string names() const;

 private:
  void hold_outside(const Op& op);

  std::span<Row* const> built_in_;
  std::shared_ptr<const List> outside_;
  size_t outside_count_ = 0;
};

// If this throws, the kernel's `release` is not called.
void register_kernel(Op& op, const dk_kernel& kernel);
void unregister_kernel(Op& op, const char* name);

}  // namespace dk
