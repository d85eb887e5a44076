// Chooses between the two products.
#include "ops/affine_matmul/cpu/products.h"
#include "ops/affine_matmul/cpu/rows.h"

namespace dk::affine_matmul::DK_ISA {
namespace {

constexpr int64_t kMostGemvTokens = 10;

bool uses_gemv(const Problem& p, const Context& context) {
  return p.tokens <= kMostGemvTokens || context.invariant;
}

}  // namespace

size_t workspace_bytes(const Problem& p, const Context& context) {
  return uses_gemv(p, context) ? cpu::workspace_for(gemv_scratch_bytes(p)) : 0;
}

void run(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  uses_gemv(p, context) ? gemv(p, context) : gemm(p, context);
}

}  // namespace dk::affine_matmul::DK_ISA
