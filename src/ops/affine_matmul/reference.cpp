// The affine matrix product in float64, one element at a time.
#include "ops/affine_matmul/kernels.h"

namespace dk::affine_matmul {
namespace {

void run(const Problem& p, const Context& /*context*/) { multiply_in_float64(p, 0, p.rows); }

}  // namespace

void multiply_in_float64(const Problem& p, int64_t first, int64_t end) {
  for (int64_t row = first; row < end; ++row) {
    for (int64_t token = 0; token < p.tokens; ++token) {
      double sum = 0;
      for (int64_t column = 0; column < p.depth; ++column) {
        sum += p.x.load<double>(p.x.offset(token, column)) * p.element<double>(row, column);
      }
      p.y.store(p.y.offset(token, row), sum);
    }
  }
}

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::affine_matmul
