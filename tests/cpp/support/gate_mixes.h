// Mixes of gates beyond the three named rules, which both passes of the delta rule must take.
#pragma once

#include "support/delta_rule_case.h"

namespace dk::test {

inline constexpr Rule kAbsentGates[] = {{},
                                        {.g = Gate::kPerHead},
                                        {.g = Gate::kPerChannel},
                                        {.beta = Gate::kPerHead},
                                        {.g = Gate::kPerChannel, .erase = Gate::kPerChannel},
                                        {.g = Gate::kPerChannel, .write = Gate::kPerChannel}};

inline constexpr Rule kMixedGateShapes[] = {
    {.g = Gate::kPerHead, .erase = Gate::kPerHead, .write = Gate::kPerHead},
    {.g = Gate::kPerHead, .erase = Gate::kPerChannel, .write = Gate::kPerChannel},
    {.g = Gate::kPerChannel, .erase = Gate::kPerHead, .write = Gate::kPerChannel},
    {.erase = Gate::kPerChannel, .write = Gate::kPerHead}};

}  // namespace dk::test
