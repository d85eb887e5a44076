// A tensor's values, and the layout that they get in memory when a kernel runs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/elements.h"

namespace dk::test {

using Integers = std::vector<int64_t>;

// Layouts of a [batch, token, ...] or [slot, ...] tensor. Gaps are filled with NaN.
enum class Layout {
  kDense,
  kProjection,    // A slice of wider rows, which keeps their alignment.
  kOddStride,     // Rows two elements longer than their contents.
  kOffByOne,      // Dense, but starting one element past an aligned address.
  kHeadsFirst,    // Axes 1 and 2 swapped.
  kChannelFirst,  // Axis 1 innermost.
  kReversed,      // Axis 1 runs backwards.
  kSpread,        // A gap after every element.
};

const char* name_of(Layout layout);
std::string text_of(const Integers& integers);

struct Tensor {
  dk_dtype dtype = 0;  // 0 when the tensor is absent
  Integers shape;
  std::vector<double> values;  // Row-major, whatever the strides. Each one fits `dtype` exactly.

  Integers strides;
  int64_t misalignment = 0;  // Elements between an aligned address and the lowest one in use.
  // The kernel sees `hidden` more indices at the start of this axis. Their memory is reserved but
  // never set or checked, which makes tensors of many gigabytes cheap.
  int hidden_axis = 0;
  int64_t hidden = 0;

  Tensor();
  Tensor(dk_dtype type, Integers sizes, double value = 0);
  // Out of line, as each test file would otherwise compile its own.
  Tensor(const Tensor&);
  Tensor(Tensor&&) noexcept;
  Tensor& operator=(const Tensor&);
  Tensor& operator=(Tensor&&) noexcept;
  ~Tensor();

  // Absent if `integers` is empty.
  static Tensor of(dk_dtype type, const Integers& integers);

  explicit operator bool() const { return dtype != 0; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(values.size()); }
  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }

  // Sets each value to `make(its row-major index)`, rounded to the dtype.
  template <class Make>
  void generate(Make make) {
    for (int64_t i = 0, count = size(); i < count; ++i) values[i] = make(i);
    round_to(dtype, values);
  }
  void fill(double value);
  // Sets the indices [begin, end) of `axis`.
  void fill(int axis, int64_t begin, int64_t end, double value);
  void scale(double factor);
  // Gives each row of the last axis this Euclidean length.
  void normalize_rows(double length = 1);

  // Dense copies. Those of an absent tensor are absent.
  [[nodiscard]] Tensor take(int axis, const Integers& indices) const;
  [[nodiscard]] Tensor slice(int axis, int64_t begin, int64_t end) const;
  [[nodiscard]] Tensor as(dk_dtype type) const;

  // `row_axis` is the axis whose stride kProjection and kOddStride widen.
  void lay_out(Layout layout, int row_axis = 1);
  // Sets one stride, and widens those of the axes before it to match.
  void set_stride(int axis, int64_t stride);
  // Repeats index 0 of `axis`, with stride 0.
  void broadcast(int axis);
};

double norm_of(const Tensor& tensor);

// The norm of the difference over the norm of `expected`, or over `least_norm` if that is larger.
// Infinite if either holds a NaN.
double relative_error(const Tensor& actual, const Tensor& expected, double least_norm = 0);

// Empty if the two have the same bits, all NaNs counting as one; else the first difference.
std::string bit_difference(const Tensor& actual, const Tensor& expected);

// Where the two are furthest apart, and their values there.
std::string worst_difference(const Tensor& actual, const Tensor& expected);

}  // namespace dk::test
