// The segment summary has no kernels of its own: each of its rows runs one of the delta rule's.
#pragma once

#include "core/op.h"
#include "ops/delta_rule_summary/problem.h"

namespace dk::delta_rule::summary {

// The op's name and table, for dispatch.
extern Op op;

}  // namespace dk::delta_rule::summary
