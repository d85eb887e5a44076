#include "support/tensor.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>
#include <utility>

#include "core/dtype.h"
#include "core/error.h"

namespace dk::test {
namespace {

// Elements in one index of `axis`.
int64_t inner_size(const Integers& shape, int axis) {
  int64_t size = 1;
  for (size_t i = axis + 1; i < shape.size(); ++i) size *= shape[i];
  return size;
}

// Dense strides with the axes in `order`, outermost first.
Integers strides_in_order(const Integers& shape, const Integers& order) {
  Integers strides(shape.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return strides;
}

double rounded(double value, dk_dtype dtype) {
  round_to(dtype, {&value, 1});
  return value;
}

Integers range(int64_t begin, int64_t end) {
  Integers indices(end - begin);
  std::iota(indices.begin(), indices.end(), begin);
  return indices;
}

std::string difference_at(const Tensor& actual, const Tensor& expected, int64_t flat) {
  Integers index(actual.rank());
  for (int axis = 0; axis < actual.rank(); ++axis) {
    index[axis] = flat / inner_size(actual.shape, axis) % actual.shape[axis];
  }
  return concat(std::setprecision(9), actual.values[flat], " instead of ", expected.values[flat],
                " at ", text_of(index), " of ", text_of(actual.shape));
}

}  // namespace

const char* name_of(Layout layout) {
  constexpr const char* kNames[] = {"dense",       "projection",    "odd stride", "off by one",
                                    "heads first", "channel first", "reversed",   "spread"};
  return kNames[static_cast<int>(layout)];
}

std::string text_of(const Integers& integers) {
  constexpr size_t kMostShown = 12;
  std::string text = "[";
  for (size_t i = 0; i < std::min(integers.size(), kMostShown); ++i) {
    text += concat(i == 0 ? "" : ",", integers[i]);
  }
  return text + (integers.size() > kMostShown ? concat(",... ", integers.size(), " in all]") : "]");
}

Tensor::Tensor() = default;
Tensor::Tensor(const Tensor&) = default;
Tensor::Tensor(Tensor&&) noexcept = default;
Tensor& Tensor::operator=(const Tensor&) = default;
Tensor& Tensor::operator=(Tensor&&) noexcept = default;
Tensor::~Tensor() = default;

Tensor::Tensor(dk_dtype type, Integers sizes, double value)
    : dtype(type),
      shape(std::move(sizes)),
      values(inner_size(shape, -1), rounded(value, type)),
      strides(strides_in_order(shape, range(0, rank()))) {}

Tensor Tensor::of(dk_dtype type, const Integers& integers) {
  if (integers.empty()) return {};
  Tensor tensor(type, {static_cast<int64_t>(integers.size())});
  tensor.generate([&](int64_t i) { return static_cast<double>(integers[i]); });
  return tensor;
}

void Tensor::fill(double value) { values.assign(values.size(), rounded(value, dtype)); }

void Tensor::fill(int axis, int64_t begin, int64_t end, double value) {
  if (values.empty()) return;
  const int64_t inner = inner_size(shape, axis);
  for (int64_t outer = 0; outer < size(); outer += inner * shape[axis]) {
    std::fill_n(values.begin() + outer + begin * inner, (end - begin) * inner,
                rounded(value, dtype));
  }
}

void Tensor::scale(double factor) {
  generate([&](int64_t i) { return values[i] * factor; });
}

void Tensor::normalize_rows(double length) {
  for (int64_t start = 0; start < size(); start += shape.back()) {
    double* row = &values[start];
    const double norm = std::sqrt(std::inner_product(row, row + shape.back(), row, 0.0));
    if (norm == 0) continue;
    for (int64_t i = 0; i < shape.back(); ++i) row[i] *= length / norm;
  }
  round_to(dtype, values);
}

Tensor Tensor::take(int axis, const Integers& indices) const {
  if (!*this) return {};
  Integers sizes = shape;
  sizes[axis] = static_cast<int64_t>(indices.size());
  Tensor result(dtype, sizes);
  const int64_t inner = inner_size(shape, axis);
  auto out = result.values.begin();
  for (int64_t outer = 0; outer < size(); outer += inner * shape[axis]) {
    for (const int64_t i : indices) {
      out = std::copy_n(values.begin() + outer + i * inner, inner, out);
    }
  }
  return result;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  return take(axis, range(begin, end));
}

Tensor Tensor::as(dk_dtype type) const {
  if (!*this) return {};
  Tensor result(type, shape);
  result.values = values;
  round_to(type, result.values);
  return result;
}

void Tensor::lay_out(Layout layout, int row_axis) {
  if (!*this) return;
  Integers order = range(0, rank());
  if (layout == Layout::kHeadsFirst && rank() > 2) std::swap(order[1], order[2]);
  if (layout == Layout::kChannelFirst && rank() > 2) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  strides = strides_in_order(shape, order);
  misalignment = layout == Layout::kOffByOne ? 1 : 0;
  if (layout == Layout::kSpread) set_stride(rank() - 1, 2);
  if (rank() < 2) return;
  if (layout == Layout::kProjection) {
    set_stride(row_axis, 2 * strides[row_axis] + 8);
    misalignment = 8;
  }
  if (layout == Layout::kOddStride) set_stride(row_axis, strides[row_axis] + 2);
  if (layout == Layout::kReversed) strides[1] = -strides[1];
}

void Tensor::set_stride(int axis, int64_t stride) {
  if (!*this) return;
  for (; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
}

void Tensor::broadcast(int axis) {
  if (values.empty()) return;
  values = take(axis, Integers(shape[axis], 0)).values;
  strides[axis] = 0;
}

double norm_of(const Tensor& tensor) {
  const std::vector<double>& x = tensor.values;
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

double relative_error(const Tensor& actual, const Tensor& expected, double least_norm) {
  if (actual.shape != expected.shape) return INFINITY;
  double difference = 0;
  double norm = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double gap = actual.values[i] - expected.values[i];
    difference += gap * gap;
    norm += expected.values[i] * expected.values[i];
  }
  if (!std::isfinite(difference)) return INFINITY;
  return difference == 0 ? 0 : std::sqrt(difference / std::max(norm, least_norm * least_norm));
}

std::string bit_difference(const Tensor& actual, const Tensor& expected) {
  if (actual.shape != expected.shape) return worst_difference(actual, expected);
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double left = actual.values[i];
    const double right = expected.values[i];
    if (bit_cast<uint64_t>(left) != bit_cast<uint64_t>(right) &&
        !(std::isnan(left) && std::isnan(right))) {
      return difference_at(actual, expected, i);
    }
  }
  return {};
}

std::string worst_difference(const Tensor& actual, const Tensor& expected) {
  if (actual.shape != expected.shape) {
    return concat("shape ", text_of(actual.shape), " instead of ", text_of(expected.shape));
  }
  if (actual.values.empty()) return "no elements";
  int64_t worst = 0;
  double widest = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double gap = std::abs(actual.values[i] - expected.values[i]);
    if (std::isnan(gap)) return difference_at(actual, expected, i);
    if (gap > widest) {
      widest = gap;
      worst = i;
    }
  }
  return difference_at(actual, expected, worst);
}

}  // namespace dk::test
