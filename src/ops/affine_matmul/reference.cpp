// The affine matrix product in float64, one element at a time.
#include "ops/affine_matmul/kernels.h"

namespace dk::affine_matmul {
namespace {

uint32_t code_at(const Problem& p, int64_t row, int64_t column) {
  const int64_t word = column * p.bits / kWordBits;
  const int64_t shift = column * p.bits % kWordBits;
  uint32_t field = *p.weight.pointer<uint32_t>(row, word) >> shift;
  if (shift + p.bits > kWordBits) {
    field |= *p.weight.pointer<uint32_t>(row, word + 1) << (kWordBits - shift);
  }
  return field & ((1U << p.bits) - 1);
}

double weight_at(const Problem& p, int64_t row, int64_t column) {
  if (p.bits == 0) return p.weight.load<double>(p.weight.offset(row, column));
  const int64_t group = column >> p.group_shift;
  return p.scales.load<double>(p.scales.offset(row, group)) * code_at(p, row, column) +
         p.biases.load<double>(p.biases.offset(row, group));
}

void run(const Problem& p, const Context& /*context*/) { multiply_in_float64(p, 0, p.rows); }

}  // namespace

void multiply_in_float64(const Problem& p, int64_t first, int64_t end) {
  for (int64_t row = first; row < end; ++row) {
    for (int64_t token = 0; token < p.tokens; ++token) {
      double sum = 0;
      for (int64_t column = 0; column < p.depth; ++column) {
        sum += p.x.load<double>(p.x.offset(token, column)) * weight_at(p, row, column);
      }
      p.y.store(p.y.offset(token, row), sum);
    }
  }
}

constinit const Kernel<Problem> kReference = {
    .name = "reference", .backend = Backend::kReference, .general = true, .run = run};

}  // namespace dk::affine_matmul
