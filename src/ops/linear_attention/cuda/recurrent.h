// The token-by-token scan in fp32.
#pragma once

#include <cstddef>

#include "core/kernel.h"
#include "ops/linear_attention/scan.h"

namespace dk::linear_attention::recurrent {

size_t workspace_bytes(const Problem& p, const Context& context, const Job& job);
void run(const Problem& p, const Context& context, const Job& job);

}  // namespace dk::linear_attention::recurrent
