// The ops of the library.
#pragma once

#include <span>

#include "core/op.h"

namespace dk::abi {

std::span<Op* const> all_ops();

}  // namespace dk::abi
