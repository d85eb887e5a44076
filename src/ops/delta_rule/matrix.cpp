#include "ops/delta_rule/matrix.h"

#include <algorithm>
#include <numeric>

namespace dk::delta_rule {
namespace {

// Unlike std::inner_product, it need not wait for each addition before the next.
double dot(const double* x, const double* y, int64_t size) {
  return std::transform_reduce(x, x + size, y, 0.0);
}

}  // namespace

void Matrix::scale(const Vector& left, const Vector& right) {
  for (int64_t i = 0; i < rows_; ++i) {
    const double weight = left[i];
    for (int64_t j = 0; j < columns_; ++j) at(i, j) *= weight * right[j];
  }
}

void Matrix::add_outer(double factor, const Vector& x, const Vector& y) {
  for (int64_t i = 0; i < rows_; ++i) {
    const double weight = factor * x[i];
    for (int64_t j = 0; j < columns_; ++j) at(i, j) += weight * y[j];
  }
}

void Matrix::round_to_float() {
  for (double& value : values_) value = static_cast<float>(value);
}

void Matrix::times(const Vector& y, Vector& result) const {
  for (int64_t i = 0; i < rows_; ++i) result[i] = dot(&values_[i * columns_], y.data(), columns_);
}

void Matrix::transposed_times(const Vector& x, Vector& result) const {
  std::fill(result.begin(), result.end(), 0.0);
  for (int64_t i = 0; i < rows_; ++i) {
    const double weight = x[i];
    for (int64_t j = 0; j < columns_; ++j) result[j] += weight * values_[i * columns_ + j];
  }
}

void Matrix::product_sums(const Matrix& other, Vector& row_sums, Vector& column_sums) const {
  std::fill(column_sums.begin(), column_sums.end(), 0.0);
  for (int64_t i = 0; i < rows_; ++i) {
    const double* row = &values_[i * columns_];
    const double* other_row = &other.values_[i * columns_];
    row_sums[i] = dot(row, other_row, columns_);
    for (int64_t j = 0; j < columns_; ++j) column_sums[j] += row[j] * other_row[j];
  }
}

}  // namespace dk::delta_rule
