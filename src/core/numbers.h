// Checks the real numbers among a call's options.
#pragma once

#include <cstdint>

namespace dk {

// Throws unless the number stays finite in float32, which most kernels compute in.
double read_finite(const char* name, double value);

// What is added under a square root: 1e-6 unless it is given.
double read_eps(const char* name, const double* given);

// The factor of the queries: 1 / sqrt(channels) unless it is given.
double read_scale(const double* given, int64_t channels);

}  // namespace dk
