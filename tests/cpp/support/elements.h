// Converts rows of doubles to and from the elements of a dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "deltakern/base.h"

namespace dk::test {

const char* name_of_dtype(dk_dtype dtype);
bool is_floating(dk_dtype dtype);

// `stride` is in elements.
void encode(std::span<const double> values, dk_dtype dtype, std::byte* row, int64_t stride);
void decode(const std::byte* row, int64_t stride, dk_dtype dtype, std::span<double> values);
void round_to(dk_dtype dtype, std::span<double> values);

}  // namespace dk::test
