// A float64 matrix with the few operations that the references' formulas use.
#pragma once

#include <cstdint>
#include <vector>

namespace dk::delta_rule {

using Vector = std::vector<double>;

// Vectors already have their sizes, so nothing here allocates but the constructor.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns) : rows_(rows), columns_(columns), values_(rows * columns) {}

  double& at(int64_t i, int64_t j) { return values_[i * columns_ + j]; }

  // M <- Diag(left) M Diag(right)
  void scale(const Vector& left, const Vector& right);
  // M <- M + factor * x y^T
  void add_outer(double factor, const Vector& x, const Vector& y);
  void round_to_float();
  // result = M y
  void times(const Vector& y, Vector& result) const;
  // result = M^T x
  void transposed_times(const Vector& x, Vector& result) const;
  // The sums of M * other, element by element, over each row and over each column.
  void product_sums(const Matrix& other, Vector& row_sums, Vector& column_sums) const;

 private:
  int64_t rows_;
  int64_t columns_;
  Vector values_;  // Row after row.
};

}  // namespace dk::delta_rule
