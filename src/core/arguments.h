// Checks a call's tensors and turns them into views. Every message has the form
// "argument: expected ..., got ...", and is only built when a check fails.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/overlap.h"
#include "core/view.h"

namespace dk {

// The dtypes that an argument may have.
struct DTypes {
  uint32_t mask;
  const char* source = nullptr;  // The argument that it has to match, if any.
};

inline constexpr DTypes kFloating = {1U << DK_FLOAT32 | 1U << DK_BFLOAT16 | 1U << DK_FLOAT16 |
                                     1U << DK_FLOAT64};
inline constexpr DTypes kIndices = {1U << DK_INT32 | 1U << DK_INT64};
inline constexpr DTypes kFlags = {kIndices.mask | 1U << DK_BOOL};

template <int kRank>
DTypes dtype_of(const char* name, const View<kRank>& view) {
  return {1U << static_cast<uint32_t>(view.dtype), name};
}

inline constexpr int64_t kAnySize = -1;

// What a tensor must be. `axes` names its sizes, as in "B, T, D".
struct Expected {
  DTypes dtypes;
  const char* axes;
  std::initializer_list<int64_t> shape;
};

// The tensors of one call. Each fills a blank view, which stays absent if the tensor is, and may
// have more axes than it. Views are filled in place, as copying one just after writing it stalls.
class Arguments {
 public:
  template <int kRank>
  void input(View<kRank>& view, const char* name, const dk_tensor* tensor,
             const Expected& expected) {
    if (tensor == nullptr) return;
    view.data = add(name, *tensor, expected, view.stride);
    view.dtype = tensor->dtype;
  }

  // Must follow all inputs. It may be the same view as the input `in_place`.
  template <int kRank>
  void output(View<kRank>& view, const char* name, const dk_tensor* tensor,
              const Expected& expected, const char* in_place = nullptr) {
    const size_t earlier = count_;
    input(view, name, tensor, expected);
    if (count_ != earlier) check_writable(in_place);
  }

  // The device of every tensor so far.
  [[nodiscard]] dk_device device() const { return device_; }

  // Whether an output is the same view as its `in_place` input.
  [[nodiscard]] bool updates_in_place() const { return updates_in_place_; }

 private:
  // Returns the address of the first element.
  void* add(const char* name, const dk_tensor& tensor, const Expected& expected,
            std::span<int64_t> strides);
  void check_device(const char* name, const dk_tensor& tensor);
  void check_writable(const char* in_place);

  std::array<Footprint, 32> footprints_;  // The non-empty tensors. Left unset past `count_`.
  size_t count_ = 0;
  dk_device device_ = {};
  const char* device_source_ = nullptr;
  bool updates_in_place_ = false;
};

// Throws if `tensor` is absent.
void require(const char* name, const dk_tensor* tensor);

// Throws if `given`. `condition` says when the argument has no meaning, as in "without g".
void forbid(const char* name, bool given, const char* condition);

// The size of an axis of a checked tensor. Throws if it is below `least`.
int64_t size_at_least(const char* name, const dk_tensor& tensor, int axis, const char* axis_name,
                      int64_t least);

// Throws unless `value` is an index into `names`.
void check_enum(const char* name, int32_t value, std::initializer_list<const char*> names);

// Throws if an array of these sizes would be too large to index.
void check_element_count(const char* name, std::span<const int64_t> sizes);

}  // namespace dk
